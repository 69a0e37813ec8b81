//! Broadcasts over more nodes than one may merge.

use std::collections::BTreeSet;

use futures::TryStreamExt;
use wasmgrid_client::Output;

use super::*;

const NODES: usize = 18;

#[tokio::test(flavor = "multi_thread")]
async fn relays_pass_on_results_rows_and_failures() {
    let bank = Bank::of(NODES, 2 * NODES as u32).await;
    bank.grid.deploy("trials", &bank.trials).await.unwrap();
    for job in [bank.job("total"), Job::named("trials:total")] {
        for call in [bank.compute.broadcast(&job, &()), bank.compute.each_partition(&job, &())] {
            let total = call.reduce_in_detail::<Decimal>().await.unwrap();
            assert_eq!((total.result, total.rows_read), (opening_total(), ACCOUNTS as u64));
            assert_eq!(BTreeSet::from_iter(total.nodes).len(), NODES);
        }
    }

    let spread = built("tests/emitter").job("spread");
    let mut outputs: Vec<Output<usize>> =
        bank.compute.broadcast(&spread, &50).outputs(true).try_collect().await.unwrap();
    let Some(Output::Result(total)) = outputs.pop() else { panic!("the result is not last") };
    let rows = outputs.iter().map(|output| if let Output::Rows(rows) = output { rows.len() } else { usize::MAX });
    assert_eq!([total.result, total.rows_emitted as usize, rows.sum()], [50 * ACCOUNTS as usize; 3]);

    assert_fails(bank.compute.broadcast(&spread, &1).reduce::<i64>().await, ErrorKind::JobFailed, "nobody asked for");
    bank.await_no_calls().await;
}
