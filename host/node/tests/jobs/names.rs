//! Jobs that are deployed, and called by name.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures::TryStreamExt;
use wasmgrid_client::Role;

use super::*;

/// The smallest module, whose `hit` counts in `counters`, and a `version` of it that differs only in its hash.
pub fn bare(version: u8) -> Module {
    let custom_section = [0, 2, 1, b'a' + version];
    Module::from_bytes([&built("tests/bare").bytes()[..], &custom_section].concat()).unwrap()
}

#[derive(Debug, Record)]
pub struct Counter {
    #[key]
    pub id: i64,
    pub hits: i64,
}

async fn hit(grid: &Grid, id: i64) -> Result<i64> {
    grid.compute(["counters"]).affinity_call(id, &Job::named("count:hit"), &()).await
}

async fn total(grid: &Grid) -> Result<i64> {
    let total: serde_json::Value =
        grid.compute(["counters"]).broadcast(&Job::named("COUNT:total"), &()).reduce().await?;
    Ok(total["hits"].as_i64().unwrap())
}

async fn modules_received(grid: &Grid) -> Vec<u64> {
    grid.status().await.unwrap().into_iter().map(|node| node.report.unwrap().modules_received).collect()
}

async fn await_taken_in(cluster: &TestCluster) {
    cluster.settle().await;
    let has_all =
        |node: &wasmgrid_client::NodeStatus| node.report.as_ref().is_none_or(|it| it.deployments_lacking.is_empty());
    eventually(async || cluster.grid().status().await.unwrap().iter().all(has_all)).await;
}

#[tokio::test]
async fn a_name_switches_at_once_also_for_a_client_with_an_old_map() {
    let Bank { cluster, grid, trials, .. } = Bank::open().await;
    let (reader, writer) = (cluster.connect(Role::Reader).await, cluster.connect(Role::Writer).await);
    assert_fails(writer.deploy("bank", &trials).await, ErrorKind::Refused, "admin.pem");
    assert_fails(grid.deploy("no:colon", &trials).await, ErrorKind::Refused, "cannot name");
    assert!(grid.deploy("bank", &Module::from_bytes(&b"junk"[..]).unwrap()).await.is_err());
    grid.deploy("bank", &trials).await.unwrap();

    let (reading, writing) = (reader.compute(["accounts"]), writer.compute(["accounts"]));
    let (total, bonus) = (Job::named("bank:total"), Job::named("bank:bonus"));
    assert_eq!(reading.affinity_call::<Decimal>(7, &total, &()).await.unwrap(), 7.into());
    assert_fails(reading.affinity_run(7, &bonus, &()).await, ErrorKind::Refused, "writer.pem");
    assert_eq!(writing.each_partition(&bonus, &()).reduce::<Decimal>().await.unwrap(), ACCOUNTS.into());
    let parts: Vec<_> = reading.broadcast(&total, &()).parts::<Decimal>().try_collect().await.unwrap();
    assert_eq!(parts.iter().map(|part| part.result).sum::<Decimal>(), opening_total() + Decimal::from(ACCOUNTS));
    assert_fails(reading.affinity_run(7, &Job::named("bank:totl"), &()).await, ErrorKind::NotFound, "`total`");
    assert_fails(reading.affinity_run(7, &Job::named("bank"), &()).await, ErrorKind::Refused, "name the one");

    // This module's `total` reads a cache that is not there.
    grid.deploy("bank", &bare(0)).await.unwrap();
    assert_fails(reading.affinity_run(7, &total, &()).await, ErrorKind::JobFailed, "counters");
    let parts = writing.broadcast(&total, &()).parts::<Decimal>().try_collect::<Vec<_>>().await;
    assert_fails(parts, ErrorKind::JobFailed, "counters");
    grid.drop_deployment("bank").await.unwrap();
    grid.deploy("bank", &trials).await.unwrap();
    assert_eq!(writing.affinity_call::<Decimal>(7, &total, &()).await.unwrap(), 8.into());

    assert_fails(writer.drop_deployment("bank").await, ErrorKind::Refused, "admin.pem");
    grid.drop_deployment("bank").await.unwrap();
    assert_fails(writing.affinity_run(7, &total, &()).await, ErrorKind::NotFound, "job");
    assert_fails(grid.drop_deployment("bank").await, ErrorKind::NotFound, "no deployed job `bank`");
    assert!(grid.deployments().await.unwrap().is_empty());
}

#[tokio::test]
async fn deploying_under_load_fails_no_call_and_no_call_waits_for_a_module() {
    let cluster = TestCluster::start(3).await;
    let (grid, caller, done) = (cluster.grid(), cluster.connect(Role::Writer).await, AtomicBool::new(false));
    grid.create::<Counter>(CacheConfig::new("counters").partitions(6)).await.unwrap();
    grid.deploy("count", &bare(0)).await.unwrap();
    let deploy = async {
        for version in 1..=2 {
            grid.deploy("count", &bare(version)).await.unwrap();
            assert_eq!(modules_received(&grid).await, [u64::from(version) + 1; 3]);
        }
        done.store(true, Relaxed);
    };
    let call = async {
        for calls in (1..100_000).take_while(|_| !done.load(Relaxed)) {
            hit(&caller, calls % 20).await.unwrap();
            assert_eq!(total(&caller).await.unwrap(), calls);
        }
    };
    tokio::join!(deploy, call);
    assert_eq!(modules_received(&grid).await, [3; 3]);
}

#[tokio::test]
async fn a_module_reaches_nodes_that_were_away_and_outlives_restarts_and_damage() {
    let mut cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    grid.create::<Counter>(CacheConfig::new("counters").partitions(8)).await.unwrap();
    cluster.stop(2).await;
    grid.deploy("count", &bare(0)).await.unwrap();
    hit(&grid, 1).await.unwrap();
    cluster.restart(2).await;
    cluster.add_node(&[]).await;
    await_taken_in(&cluster).await;

    // Only the last node's copy is left, and nobody's compiled code.
    let name = format!("job-{}", grid.deployments().await.unwrap()[0].hash());
    for node in 0..4 {
        cluster.kill(node).await;
        std::fs::remove_dir_all(cluster.config(node).data.join("modules")).unwrap();
    }
    std::fs::write(cluster.config(0).data.join(&name), "damaged").unwrap();
    (1..3).for_each(|node| std::fs::remove_file(cluster.config(node).data.join(&name)).unwrap());
    for node in 0..4 {
        cluster.restart(node).await;
    }
    await_taken_in(&cluster).await;
    assert_eq!(total(&grid).await.unwrap(), 1);
    assert_eq!(std::fs::read(cluster.config(0).data.join(&name)).unwrap(), **bare(0).bytes());
}
