//! A hundred nodes.

use std::time::Duration;

use wasmgrid_client::Module;
use wasmgrid_model::{CacheSpec, ChangeKind, ColumnDef};

use crate::journal;
use crate::sim::{CLIENTS, Sim};
use crate::tables::spec;
use crate::traffic::JOBS;

const SECOND: Duration = Duration::from_secs(1);
const ROWS: i64 = 2000;

fn total(sim: &mut Sim) -> i64 {
    let ask = |grid: wasmgrid_client::Grid| async move {
        let job = Module::from_file(JOBS)?.job("total");
        grid.compute(["counters"]).broadcast(&job, &()).reduce::<serde_json::Value>().await
    };
    sim.run(ask).unwrap()["hits"].as_i64().unwrap()
}

/// The bytes that the nodes send each other in a second, divided by their number, once links have been idle a while.
fn idle_rate(sim: &mut Sim) -> u64 {
    sim.pass(41 * SECOND);
    let before = sim.network.bytes_sent(&CLIENTS);
    sim.pass(6 * SECOND);
    (sim.network.bytes_sent(&CLIENTS) - before) / 6 / sim.nodes().len() as u64
}

#[test]
fn a_hundred_nodes_idle_cheaply_share_the_merging_and_fail_over() {
    let mut sim = Sim::new(1, 3);
    let columns = ColumnDef::parse_list("id int, hits int").unwrap();
    let table = sim.create(CacheSpec { columns, partitions: Some(300), ..spec("counters") });
    let (rows, writer) = (Vec::from_iter((0..ROWS).map(|id| [id, 1])), table.clone());
    sim.run(|_| async move { writer.write(ChangeKind::Put, &rows).await }).unwrap();

    let rates = [25, 100].map(|count| {
        (sim.nodes().len()..count).for_each(|_| _ = sim.add_node());
        sim.settle();
        // Each has another coordinator, so that many pairs of nodes have met.
        (0..10).for_each(|_| assert_eq!(total(&mut sim), ROWS));
        idle_rate(&mut sim)
    });
    println!("idle, 25 and 100 nodes send {rates:?} bytes a second each");
    assert!(rates[1] < 10_000 && rates[1] < rates[0] + rates[0] / 8, "{rates:?}");
    assert!(!journal::text().contains(r#"state="down""#), "a node lost its lease as the cluster grew");

    // A broadcast is under way as the leader and a primary crash.
    let (leader, primary) = (sim.leader(), sim.owners(&table, 0)[0]);
    let crashed = sim.now;
    [leader, primary].into_iter().for_each(|node| sim.crash(node));
    assert_eq!(total(&mut sim), ROWS);
    assert_eq!(sim.put(&table, 0, 2), Ok(1));
    println!("they serve every row again {:?} after the crash", sim.now - crashed);
    assert!(sim.now - crashed < 6 * SECOND);
    sim.pass(11 * SECOND);
    sim.settle();
    assert_eq!(total(&mut sim), ROWS + 1);

    let journal = journal::text();
    let merged =
        journal.lines().filter_map(|line| line.split_once("merged ")?.1.strip_suffix(" results")?.parse().ok());
    assert!((10..=16).contains(&merged.max().unwrap_or(0)));
}
