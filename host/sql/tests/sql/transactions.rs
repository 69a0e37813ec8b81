//! Queries within transactions that write.

use std::time::Duration;

use futures::TryStreamExt;
use futures::future::try_join_all;
use tokio::time::timeout;
use wasmgrid_client::{ChangeKind, Transaction};

use super::*;

struct Tables {
    grid: Grid,
    /// The ids 0 to 9, each with the value 1.
    spread: UntypedCache,
    /// The id 0, with the value 1.
    copied: UntypedCache,
    _cluster: TestCluster,
}

fn numbers(name: &str) -> CacheSpec {
    spec(name, "id int, value int", "id")
}

fn row(id: i64, value: impl std::fmt::Display) -> Batch {
    batch(&numbers(""), [format!("{id},{value}")])
}

async fn tables() -> Tables {
    let cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    let spread = fill(&grid, &numbers("spread"), (0..10).map(|id| format!("{id},1"))).await;
    let copied = fill(&grid, &replicated(numbers("copied")), ["0,1"]).await;
    Tables { grid, spread, copied, _cluster: cluster }
}

async fn one(tx: &Transaction, text: &str) -> Result<String, Error> {
    Ok(lines(tx.sql(text).fetch().await?.batch()).remove(0))
}

#[tokio::test]
async fn a_query_sees_its_transactions_writes_so_far_on_every_node_and_nobody_else_does() {
    let Tables { grid, spread, copied, _cluster } = tables().await;
    let total = "select sum(s.value * c.value) from spread s, copied c";
    let outcome = grid.transaction(async |tx| {
        tx.write(&spread, ChangeKind::Put, &[0, 1], row(10, 5)).await?;
        tx.write(&spread, ChangeKind::Delete, &[0], Batch { columns: row(0, 0).columns[..1].into() }).await?;
        tx.write(&copied, ChangeKind::Put, &[0, 1], row(0, 2)).await?;
        assert_eq!((one(&tx, total).await?, answer(grid.sql(total)).await), ("28".into(), vec!["10".into()]));
        assert_eq!(one(&tx, "select count(*) from spread where id in (0, 10)").await?, "1");
        assert_eq!(one(&tx, "select count(*) from copied where id = 0 and id = 1").await?, "0");

        let rows = tx.sql("select id from spread").stream().await?;
        tx.write(&spread, ChangeKind::Put, &[0, 1], row(11, 1)).await?;
        assert_eq!(one(&tx, "select count(*) from spread").await?, "11");
        assert_eq!(rows.map_ok(|rows| rows.len()).try_collect::<Vec<_>>().await?.iter().sum::<usize>(), 10);
        Ok(())
    });
    outcome.await.unwrap();
    assert_eq!(answer(grid.sql(total)).await, ["30"]);
}

#[tokio::test]
async fn a_query_locks_the_keys_that_it_names_or_else_all_that_could_be_written() {
    let Tables { grid, spread, _cluster, .. } = tables().await;
    let put = |id| spread.write(ChangeKind::Put, &[0, 1], row(id, 1));
    let waits = async |id| timeout(Duration::from_millis(500), put(id)).await.is_err();
    let outcome = grid.transaction(async |tx| {
        one(&tx, "select value from spread where id = 3").await?;
        try_join_all((4..30).map(put)).await?;
        assert!(waits(3).await);
        one(&tx, "select count(*) from spread where value > 1").await?;
        assert!(waits(77).await);
        Ok(())
    });
    outcome.await.unwrap();
}

#[tokio::test]
async fn transactions_that_each_add_a_row_after_the_last_get_different_ones() {
    let Tables { grid, spread, _cluster, .. } = tables().await;
    let append = || {
        grid.transaction(async |tx| {
            let next = one(&tx, "select max(id) + 1 from spread").await?;
            tx.write(&spread, ChangeKind::Put, &[0, 1], row(next.parse().unwrap(), 1)).await
        })
    };
    try_join_all((0..8).map(|_| append())).await.unwrap();
    assert_eq!(answer(grid.sql("select count(*), max(id) from spread")).await, ["18 17"]);
}
