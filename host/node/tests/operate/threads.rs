//! Nodes with many I/O threads.

#![cfg(target_os = "linux")]

use std::net::TcpListener;

use futures::future::join_all;
use wasmgrid_client::Role;
use wasmgrid_node::{Node, NodeConfig};

use super::metrics::figure;
use super::*;

const THREADS: usize = 8;

async fn start(metrics: Option<&str>) -> TestCluster {
    let adjust = |config: &mut NodeConfig| {
        config.io_threads = Some(THREADS);
        config.metrics = metrics.filter(|_| config.name == "n1").map(str::to_owned);
    };
    TestCluster::start_with(3, adjust).await
}

#[tokio::test]
async fn writers_on_every_thread_lose_nothing_through_a_crash_and_a_return() {
    let mut cluster = start(None).await;
    let notes = fill(&cluster.grid(), notes_config().partitions(32).backups(1)).await;
    let mut clients = Vec::new();
    for _ in 0..THREADS {
        clients.push(cluster.connect(Role::Writer).await.with_timeout(PATIENCE).cache::<Note>("notes").await.unwrap());
    }
    // Each reads through another connection than it wrote by.
    let work = async |client: usize| {
        for id in (0..60).map(|n| 1000 * (client as i64 + 1) + n) {
            clients[client].insert(&note(id)).await.unwrap();
            assert_eq!(clients[(client + 1) % THREADS].get(id).await.unwrap(), Some(note(id)));
            assert!(clients[(client + 2) % THREADS].delete(id).await.unwrap());
        }
    };
    let crash = async {
        eventually("writes are under way", async || notes.len().await.unwrap() > NOTES as u64).await;
        cluster.restart(1).await;
    };
    tokio::join!(join_all((0..THREADS).map(work)), crash);
    cluster.settle().await;
    cluster.stop(0).await;
    assert_whole(&notes).await;
}

#[tokio::test]
async fn the_threads_share_the_requests_and_no_second_node_shares_their_port() {
    const GETS: usize = 200;
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let mut cluster = start(Some(&address)).await;
    let notes = fill(&cluster.grid(), notes_config()).await;
    let here = (0..NOTES).find(|&id| notes.locate(id).unwrap().primary() == Some("n1")).unwrap();
    let served = async |thread| figure(&address, &format!(r#"io_requests_total{{thread="{thread}"}}"#)).await;
    let before = join_all((0..THREADS).map(served)).await;

    // One client, as a busy server would have it. Its threads are played by this one.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2 * THREADS).enable_all().build().unwrap();
    let grid = runtime.spawn(Grid::connect(cluster.addresses(), cluster.credentials(Role::Reader))).await.unwrap();
    let notes = grid.unwrap().with_timeout(PATIENCE).cache::<Note>("notes").await.unwrap();
    for thread in 0..THREADS {
        wasmgrid_model::number_thread(thread);
        assert!(join_all((0..GETS).map(|_| notes.get(here))).await.into_iter().all(|row| row == Ok(Some(note(here)))));
    }
    runtime.shutdown_background();
    for (thread, before) in before.into_iter().enumerate() {
        let share = (served(thread).await - before) as usize;
        assert!((GETS..GETS * 3 / 2).contains(&share), "thread {thread} served {share}");
    }

    let folder = tempfile::tempdir().unwrap();
    let second = NodeConfig { data: folder.path().into(), metrics: None, ..cluster.config(0).clone() };
    assert!(Node::start(second).await.err().unwrap().message().contains("in use"));
}
