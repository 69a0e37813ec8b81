//! Columns and indexes added while a cache serves.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use wasmgrid_client::{Alteration, ColumnDef, ErrorKind, Type};

use super::*;

#[derive(Debug, PartialEq, Record)]
struct Starred {
    #[key]
    id: i64,
    text: String,
    stars: Option<i64>,
}

#[tokio::test]
async fn old_clients_keep_working_and_leave_an_added_column_alone() {
    let mut cluster = TestCluster::start(3).await;
    let grid = cluster.grid().with_timeout(PATIENCE);
    let (old, done) = (fill(&grid, notes_config()).await, AtomicBool::new(false));
    let stars = ColumnDef::new("stars", Type::Int);
    let rewrite = async {
        for id in (0..NOTES).cycle().take(100_000).take_while(|_| !done.load(Relaxed)) {
            old.put(&note(id)).await.unwrap();
        }
    };
    let widen = async {
        let required = grid.alter_cache("notes", Alteration::AddColumn(ColumnDef { nullable: false, ..stars.clone() }));
        assert_eq!(required.await.unwrap_err().kind(), ErrorKind::Refused);
        grid.alter_cache("notes", Alteration::AddColumn(stars.clone())).await.unwrap();
        grid.alter_cache("notes", Alteration::AddIndex("stars".into())).await.unwrap();
        let new = grid.cache::<Starred>("notes").await.unwrap();
        new.put(&Starred { id: 7, text: note(7).text, stars: Some(5) }).await.unwrap();
        done.store(true, Relaxed);
        new
    };
    let ((), new) = tokio::join!(rewrite, widen);
    old.put(&note(7)).await.unwrap();

    let assert_kept = async || {
        assert_whole(&old).await;
        let stars = new.get_all([7, 8]).await.unwrap().into_iter().map(|row| row.unwrap().stars);
        assert_eq!(stars.collect::<Vec<_>>(), [Some(5), None]);
    };
    assert_kept().await;
    for node in 0..3 {
        cluster.kill(node).await;
    }
    for node in 0..3 {
        cluster.restart(node).await;
    }
    cluster.settle().await;
    assert_kept().await;
}
