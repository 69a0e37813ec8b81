//! A query covers each partition exactly once while nodes come and go, or it fails.

use std::time::Duration;

use futures::StreamExt;
use tokio_util::sync::CancellationToken;
use wasmgrid_client::{CacheSpec, ErrorKind, Grid};

use crate::{STAR, answer, eventually, failure, fill, lines, reference, spec, star_report};

const CUSTOMERS: i64 = 2000;

/// Asks until it is stopped, and returns how many answers came. Each must be right.
async fn keep_asking(grid: Grid, stop: CancellationToken) -> usize {
    let shuffled = "select count(*), sum(a.id) from customers a join customers b on a.name = b.name";
    let (report, pairs) = (star_report(CUSTOMERS), vec![format!("{CUSTOMERS} {}", CUSTOMERS * (CUSTOMERS + 1) / 2)]);
    let mut answers = 0;
    while !stop.is_cancelled() {
        for (query, expected) in [(grid.sql(STAR), &report), (grid.sql(shuffled).assume_large(true), &pairs)] {
            match query.fetch().await {
                Ok(rows) => assert_eq!(&lines(rows.batch()), expected),
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
                    continue;
                }
            }
            answers += 1;
        }
    }
    answers
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn answers_stay_right_through_a_crash_a_restart_and_a_new_node() {
    let (mut cluster, stop) = (reference(CUSTOMERS).await, CancellationToken::new());
    let asking = tokio::spawn(keep_asking(cluster.grid(), stop.clone()));
    tokio::time::sleep(Duration::from_millis(300)).await;
    cluster.kill(1).await;
    let patient = cluster.grid().with_timeout(Duration::from_secs(60));
    assert_eq!(answer(patient.sql(STAR)).await, star_report(CUSTOMERS));
    cluster.restart(1).await;
    cluster.add_node(&[]).await;
    cluster.settle().await;
    stop.cancel();
    assert!(asking.await.unwrap() > 0);
    assert_eq!(answer(patient.sql(STAR)).await, star_report(CUSTOMERS));
}

#[tokio::test]
async fn a_result_that_loses_a_node_ends_in_an_error_and_a_lost_partition_is_named() {
    let mut cluster = reference(10_000).await;
    let grid = cluster.grid();
    fill(&grid, &CacheSpec { backups: Some(0), ..spec("frail", "id int", "id") }, (0..50).map(|id| id.to_string()))
        .await;

    let mut parts = grid.sql("select * from invoices, genres, countries").stream().await.unwrap();
    cluster.kill(2).await;
    let error = loop {
        if let Err(error) = parts.next().await.expect("it does not just end") {
            break error;
        }
    };
    assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");

    // It never settles once the node is replaced, as the lost partitions' copies stay pending.
    eventually("the node is down", async || {
        grid.status().await.is_ok_and(|nodes| nodes.iter().any(|node| !node.member.up))
    })
    .await;
    let error = failure(grid.with_timeout(Duration::from_secs(1)).sql("select count(*) from frail")).await;
    assert!(error.kind() == ErrorKind::Unavailable && error.message().contains("of `frail`"), "{error}");
}
