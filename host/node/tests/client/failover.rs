//! What callers see when nodes die or leave.

use std::time::Duration;

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};
use wasmgrid_client::{Cache, CacheConfig, ErrorKind, Grid, Role};
use wasmgrid_model::list_numbers;
use wasmgrid_node::testing::TestCluster;

use crate::{Customer, customer, customers, fails};

/// The place in the test cluster of the node that leads a key.
fn leader_of(cluster: &TestCluster, grid: &Grid, cache: &Cache<Customer>, id: i64) -> usize {
    let (map, owners) = (grid.map(), cache.locate(id).unwrap());
    let address = &map.member_named(owners.primary().unwrap()).unwrap().address;
    cluster.addresses().iter().position(|other| other == address).unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn requests_sent_to_a_dead_primary_succeed_and_inserts_apply_once() {
    let mut cluster = TestCluster::start(3).await;
    let grid = cluster.connect(Role::Admin).await.with_timeout(Duration::from_secs(60));
    let cache = customers(&grid).await;
    cache.put_all((0..100).map(customer)).await.unwrap();
    let (victim, before) = (leader_of(&cluster, &grid, &cache, 1), cache.locate(1).unwrap());

    // An insert that was applied but not answered would fail on its retry, were it not recognised.
    let cache = &cache;
    let inserts = try_join_all((1..=16).map(|caller| async move {
        for id in (0..50).map(|n| 1000 * caller + n) {
            cache.insert(&customer(id)).await?;
        }
        wasmgrid_client::Result::Ok(())
    }));
    let reads = async {
        while cache.len().await.unwrap() < 200 {}
        cluster.kill(victim).await;
        let scan = cache.scan().try_filter(|row| std::future::ready(row.id < 100)).try_collect::<Vec<_>>();
        tokio::try_join!(cache.get(1), cache.get_all(0..100), cache.put_all((0..100).map(customer)), scan)
    };
    let (_, (one, all, (), scanned)) = tokio::try_join!(inserts, reads).unwrap();
    assert_eq!((one, all.iter().flatten().count(), scanned.len()), (Some(customer(1)), 100, 100));
    assert_eq!(cache.len().await.unwrap(), 900);
    assert_eq!(cache.locate(1).unwrap().primary(), Some(before.backups()[0]));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn partitions_without_a_copy_are_named_and_the_rest_are_served() {
    let mut cluster = TestCluster::start(3).await;
    let grid = cluster.connect(Role::Admin).await;
    let cache = grid.create::<Customer>(CacheConfig::new("lonely").partitions(9).backups(0)).await.unwrap();
    cache.put_all((0..100).map(customer)).await.unwrap();
    let victim = leader_of(&cluster, &grid, &cache, 1);
    let (lost, kept): (Vec<i64>, Vec<i64>) = (0..100).partition(|&id| leader_of(&cluster, &grid, &cache, id) == victim);
    let missing = list_numbers(lost.iter().map(|id| cache.locate(id).unwrap().partition()));
    cluster.kill(victim).await;
    cluster.settle().await;

    grid.refresh().await.unwrap();
    assert_eq!(cache.get(kept[0]).await.unwrap(), Some(customer(kept[0])));
    let cache = cache.with_timeout(Duration::from_millis(1500));
    let (one, row) = (format!("partition {} of `lonely`", cache.locate(1).unwrap().partition()), customer(1));
    let (scan, put_all) = (cache.scan().try_collect::<Vec<_>>(), cache.put_all((0..100).map(customer)));
    let (get, put, len, scan, put_all) = tokio::join!(cache.get(1), cache.put(&row), cache.len(), scan, put_all);
    fails(get, ErrorKind::Unavailable, &[&one, "cache recover"]);
    fails(put, ErrorKind::Unavailable, &[&one]);
    fails(len, ErrorKind::Unavailable, &[&missing]);
    fails(scan, ErrorKind::Unavailable, &[&missing]);
    fails(put_all, ErrorKind::Unavailable, &["of `lonely`", "cache recover"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn without_a_majority_writes_fail_and_status_still_answers() {
    let mut cluster = TestCluster::start(3).await;
    let grid = cluster.connect(Role::Admin).await;
    let cache = customers(&grid).await;
    cache.put(&customer(1)).await.unwrap();
    let primary = leader_of(&cluster, &grid, &cache, 1);
    for other in (0..3).filter(|&other| other != primary) {
        cluster.kill(other).await;
    }
    let outcome = cache.with_timeout(Duration::from_secs(3)).put(&customer(1)).await;
    assert!(matches!(outcome.as_ref().unwrap_err().kind(), ErrorKind::OutcomeUnknown | ErrorKind::Unavailable));

    let status = cluster.connect(Role::Reader).await.status().await.unwrap();
    assert_eq!(status.iter().filter(|node| node.report.is_some()).count(), 1);
    assert!(status.iter().all(|node| node.state() == "down"), "{status:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_scan_that_loses_a_partition_midway_says_so_and_repeats_nothing() {
    const ROWS: i64 = 640;
    let mut cluster = TestCluster::start(3).await;
    let grid = cluster.connect(Role::Admin).await;
    let config = CacheConfig::new("large").partitions(1).backups(1).memory_only();
    let cache = grid.create::<Customer>(config).await.unwrap();
    let mut loader = cache.loader();
    for id in 0..ROWS {
        loader.put(&Customer { id, name: "x".repeat(100_000) }).await.unwrap();
    }
    loader.finish().await.unwrap();

    let mut scan = cache.scan().map_ok(|row| row.id);
    let mut items = vec![scan.next().await.unwrap()];
    cluster.kill(leader_of(&cluster, &grid, &cache, 1)).await;
    items.extend(scan.collect::<Vec<_>>().await);
    fails(items.pop().unwrap(), ErrorKind::Unavailable, &["partition 0 of `large`"]);
    let mut ids: Vec<i64> = items.into_iter().map(Result::unwrap).collect();
    ids.sort_unstable();
    assert!(ids.is_sorted_by(|a, b| a < b));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn remove_node_returns_once_the_node_has_left_with_its_rows_moved() {
    let mut cluster = TestCluster::start(4).await;
    let grid = cluster.grid();
    let cache = grid.create::<Customer>(CacheConfig::new("lonely").partitions(8).backups(0)).await.unwrap();
    cache.put_all((0..100).map(customer)).await.unwrap();
    let (victim, name) =
        (leader_of(&cluster, &grid, &cache, 1), cache.locate(1).unwrap().primary().unwrap().to_owned());

    fails(grid.remove_node("nobody").await, ErrorKind::NotFound, &[&name]);
    grid.remove_node(&name).await.unwrap();
    assert!(grid.map().member_named(&name).is_err());
    cluster.kill(victim).await;
    assert_eq!(cache.len().await.unwrap(), 100);
}
