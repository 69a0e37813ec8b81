//! The four calls, their scopes and their snapshots.

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};
use serde_json::{Value, json};
use wasmgrid_client::{Part, Role};
use wasmgrid_workload::{self as workload, StarLine};

use super::*;

fn assert_covers_once<T>(parts: &[Part<T>]) {
    let mut covered: Vec<u32> = parts.iter().flat_map(|part| part.partitions.clone()).collect();
    covered.sort_unstable();
    assert_eq!(covered, Vec::from_iter(0..PARTITIONS));
}

#[tokio::test]
async fn the_reference_workload_gives_its_known_values() {
    let cluster = TestCluster::start(3).await;
    let grid = cluster.grid().clone();
    workload::create(&grid, true).await.unwrap();
    workload::load_dimensions(&grid).await.unwrap();
    workload::load(&grid, 1..=10_000).await.unwrap();
    let (compute, star) = (grid.compute(["customers", "invoices"]), built("star-report").only_job());
    for call in [compute.broadcast(&star, &()), compute.each_partition(&star, &())] {
        let lines: Vec<StarLine> = call.reduce().await.unwrap();
        assert_eq!(
            (&*lines[0].country, &*lines[0].genre, lines[0].revenue),
            ("United Kingdom", "Jazz", 178_479.into())
        );
        assert_eq!(lines.iter().map(|line| line.revenue).sum::<Decimal>(), 1_744_150.into());
    }

    workload::load(&grid, 10_001..=100_000).await.unwrap();
    let ids = [97379, 49251, 95843, 47715, 87651, 72867, 10883, 95011, 9635, 92067];
    let totals = [2668, 2664, 2641, 2634, 2620, 2614, 2608, 2607, 2606, 2606];
    let line = |(id, total)| json!({ "customer_id": id, "total": format!("{total}.00") });
    let (right, top) = (Value::from_iter(ids.into_iter().zip(totals).map(line)), built("top-customers").only_job());
    for call in [compute.broadcast(&top, &()), compute.each_partition(&top, &())] {
        let whole = call.reduce_in_detail::<Value>().await.unwrap();
        assert_eq!((&whole.result, whole.nodes.len(), whole.rows_read), (&right, 3, 300_000));
    }
    // A connection's upkeep, or a retransmission, can fall within any one call.
    let mut least = u64::MAX;
    for _ in 0..5 {
        let before = grid.bytes_received();
        compute.broadcast(&top, &()).reduce::<Value>().await.unwrap();
        least = least.min(grid.bytes_received() - before);
    }
    assert!(least <= 1000, "a broadcast brought {least} bytes");

    let summary: Value = compute.affinity_call(47, &built("customer-summary").only_job(), &()).await.unwrap();
    assert_eq!(summary, json!({ "name": "Customer-47", "country": "India", "invoices": 3, "revenue": "1606.00" }));
}

#[tokio::test]
async fn many_first_calls_bring_each_node_the_module_once_and_it_keeps_it() {
    let mut bank = Bank::open().await;
    let received = async |grid: &Grid| -> Vec<u64> {
        grid.status().await.unwrap().iter().map(|node| node.report.as_ref().unwrap().modules_received).collect()
    };
    let call = |_| async {
        let (client, total) = (bank.cluster.connect(Role::Reader).await, built("tests/trials").job("total"));
        try_join_all((0..8).map(|_| client.compute(["accounts"]).broadcast(&total, &()).reduce::<Decimal>())).await
    };
    assert_eq!(try_join_all((0..8).map(call)).await.unwrap().concat(), [opening_total(); 64]);
    assert_eq!(received(&bank.grid).await, [1, 1, 1]);

    bank.cluster.kill(0).await;
    bank.cluster.restart(0).await;
    bank.cluster.settle().await;
    assert_eq!(bank.gain().await, 0.into());
    assert_eq!(received(&bank.grid).await, [0, 1, 1]);
}

#[tokio::test]
async fn each_call_sees_its_scope_and_nothing_else() {
    let bank = Bank::open().await;
    let (compute, total, exists) = (&bank.compute, bank.job("total"), bank.job("exists"));
    for (call, results) in [(compute.broadcast(&total, &()), 3), (compute.each_partition(&total, &()), PARTITIONS)] {
        let parts: Vec<Part<Decimal>> = call.parts().try_collect().await.unwrap();
        assert_covers_once(&parts);
        assert_eq!((parts.len() as u32, parts.iter().map(|part| part.result).sum()), (results, opening_total()));
    }
    let place = |id: i64| bank.accounts.locate(id).unwrap().partition();
    let (beside, apart): (Vec<i64>, Vec<i64>) =
        (0..ACCOUNTS).filter(|&id| id != 47).partition(|&id| place(id) == place(47));
    let in_partition: Decimal = compute.partition_call(place(47), &total, &()).await.unwrap();
    assert_eq!(in_partition, (47 + beside.iter().sum::<i64>()).into());
    assert_eq!(compute.affinity_call(47, &total, &()).await, Ok(Decimal::from(47)));

    assert_eq!(compute.affinity_call(4747, &exists, &4747).await, Ok(false));
    assert_eq!(compute.partition_call(place(47), &exists, &beside[0]).await, Ok(true));
    assert_fails(compute.affinity_run(47, &exists, &beside[0]).await, ErrorKind::JobFailed, "outside this job's scope");
    assert_fails(compute.partition_call::<bool>(place(47), &exists, &apart[0]).await, ErrorKind::JobFailed, "scope");

    let (between, bounds) = (bank.job("between"), ("10", "13"));
    let found: Vec<Part<Vec<i64>>> = compute.broadcast(&between, &bounds).parts().try_collect().await.unwrap();
    let mut found: Vec<i64> = found.into_iter().flat_map(|part| part.result).collect();
    found.sort_unstable();
    assert_eq!(found, [10, 11, 12]);
    assert_eq!(compute.affinity_call(11, &between, &bounds).await, Ok([11]));
    for _ in 0..3 {
        assert_eq!(compute.affinity_call(47, &bank.job("calls"), &()).await, Ok(1));
    }
}

#[tokio::test]
async fn a_job_that_is_called_often_sees_the_latest_rows_and_nothing_of_its_earlier_calls() {
    let bank = Bank::open().await;
    let (compute, total, calls) = (&bank.compute, bank.job("total"), bank.job("calls"));
    for round in 0..100_i64 {
        bank.accounts.put(&Account { id: 1, balance: round.into() }).await.unwrap();
        assert_eq!(compute.affinity_call(1, &total, &()).await, Ok(Decimal::from(round)));
        assert_eq!(compute.affinity_call(1, &calls, &()).await, Ok(1));
        assert_eq!(compute.affinity_call(1, &bank.job("exists"), &1).await, Ok(true));
        assert_fails(compute.affinity_run(1, &bank.job("exists"), &2).await, ErrorKind::JobFailed, "outside");
    }
}

#[tokio::test]
async fn a_job_reads_replicated_caches_as_last_written_and_no_other_group() {
    let bank = Bank::open().await;
    let rates = bank.grid.create::<Account>(CacheConfig::new("rates").replicated()).await.unwrap();
    bank.grid.create::<Account>(CacheConfig::new("others")).await.unwrap();
    let count = async |key: i64, cache| bank.compute.affinity_call::<i64>(key, &bank.job("count"), cache).await;
    for id in 0..30 {
        rates.put(&Account { id, balance: 1.into() }).await.unwrap();
        assert_eq!(count(id, "RATES").await, Ok(id + 1));
    }
    assert_fails(count(1, "others").await, ErrorKind::JobFailed, "`others` is not colocated");
    assert_fails(count(1, "rats").await, ErrorKind::JobFailed, "`rates`");
    bank.grid.drop_cache("rates").await.unwrap();
    assert_eq!(count(1, "accounts").await, Ok(1));
}

#[tokio::test]
async fn a_call_goes_by_name_when_another_client_has_made_the_cache_again() {
    let bank = Bank::open().await;
    let (other, total) = (bank.cluster.connect(Role::Reader).await, bank.job("total"));
    bank.grid.drop_cache("entries").await.unwrap();
    bank.grid.drop_cache("accounts").await.unwrap();
    bank.grid.create::<Account>(CacheConfig::new("accounts")).await.unwrap();
    assert_eq!(other.compute(["accounts"]).broadcast(&total, &()).reduce().await, Ok(Decimal::from(0)));
}

#[tokio::test]
async fn a_snapshot_holds_while_its_rows_are_written_and_its_partitions_move() {
    let mut bank = Bank::open().await;
    let (compute, mut lines) = bank.logging();
    let reading = tokio::spawn(compute.broadcast(&bank.job("total_after"), &8000).parts().try_collect::<Vec<_>>());
    for _ in 0..3 {
        assert_eq!(lines.recv().await.unwrap().text, "begun");
    }
    bank.compute.each_partition(&bank.job("bonus"), &()).reduce::<Decimal>().await.unwrap();
    bank.cluster.add_node(&[]).await;
    bank.cluster.settle().await;
    let parts: Vec<Part<Decimal>> = reading.await.unwrap().unwrap();
    assert_covers_once(&parts);
    assert_eq!(parts.iter().map(|part| part.result).sum::<Decimal>(), opening_total());
    assert_eq!(bank.gain().await, ACCOUNTS.into());
}

#[tokio::test]
async fn a_broadcast_covers_every_partition_once_though_a_node_dies_under_it() {
    let mut bank = Bank::open().await;
    let (compute, mut lines) = bank.logging();
    let reading = tokio::spawn(compute.broadcast(&bank.job("total_after"), &500).parts().collect::<Vec<_>>());
    for _ in 0..3 {
        lines.recv().await.unwrap();
    }
    bank.cluster.kill(1).await;
    let parts: Vec<Part<Decimal>> = reading.await.unwrap().into_iter().map(Result::unwrap).collect();
    assert_covers_once(&parts);
    assert_eq!(parts.iter().map(|part| part.result).sum::<Decimal>(), opening_total());
}
