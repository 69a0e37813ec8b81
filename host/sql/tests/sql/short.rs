//! Small queries that are asked again and again, and so are answered where they arrive.

use wasmgrid_client::{Alteration, ChangeKind};
use wasmgrid_node::testing::TestCluster;

use crate::{answer, batch, failure, fill, spec};

const BY_KEY: &str = "select item, 100 / x from items where owner = $1 order by item";

#[tokio::test]
async fn rows_that_every_node_has_count_once() {
    let cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    fill(&grid, &spec("items", "id int", "id"), (0..20).map(|id| id.to_string())).await;
    for _ in 0..40 {
        assert_eq!(answer(grid.sql("select count(*) from (select id from items union all select 1) t")).await, ["21"]);
    }
}

#[tokio::test]
async fn a_repeated_query_sees_each_write_and_any_size_of_result() {
    let cluster = TestCluster::start(3).await;
    let (grid, items) = (cluster.grid(), spec("items", "owner int, item int, x int", "owner,item"));
    let cache = fill(&grid, &items, (0..20_000).map(|item| format!("0,{item},1"))).await;
    grid.alter_cache("items", Alteration::AddIndex("x".into())).await.unwrap();
    for round in 2..6 {
        for owner in 1..12 {
            let rows = batch(&items, [format!("{owner},1,{round}"), format!("{owner},2,50")]);
            cache.write(ChangeKind::Put, &cache.schema().all(), rows).await.unwrap();
            assert_eq!(answer(grid.sql(BY_KEY).bind(owner)).await, [format!("1 {}", 100 / round), "2 2".into()]);
            let some = grid.sql("select owner from items where owner in (1, 2, 3, 11) and x = $1 order by 1 desc");
            let owners: Vec<_> = [11, 3, 2, 1].iter().filter(|it| **it <= owner).map(i64::to_string).collect();
            assert_eq!(answer(some.bind(round)).await, owners);
            let count = grid.sql("select count(*) from items where owner in (4, 5, 6, 7) and x = $1").bind(round);
            assert_eq!(answer(count).await, [(owner - 3).clamp(0, 4).to_string()]);
        }
        assert_eq!(grid.sql(BY_KEY).bind(0).fetch().await.unwrap().len(), 20_000);
        assert_eq!(answer(grid.sql(BY_KEY).bind(99)).await, [""; 0]);
    }
    cache.write(ChangeKind::Put, &cache.schema().all(), batch(&items, ["3,1,0"])).await.unwrap();
    assert!(failure(grid.sql(BY_KEY).bind(3)).await.message().contains("division by zero"));

    // What the client has learnt of the text is now wrong, which costs it only a hop.
    grid.drop_cache("items").await.unwrap();
    assert!(failure(grid.sql(BY_KEY).bind(3)).await.message().contains("items"));
    fill(&grid, &spec("items", "owner int, item int, x int", "item,owner"), ["3,8,25", "3,9,20"]).await;
    assert_eq!(answer(grid.sql(BY_KEY).bind(3)).await, ["8 4", "9 5"]);
}
