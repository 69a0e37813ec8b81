//! The reference workload's published results, and the tutorial.

#[allow(dead_code, reason = "its `main` is for people")]
#[path = "../../../client/examples/tutorial.rs"]
mod tutorial;

use serde_json::{Value, json};
use wasmgrid_node::testing::TestCluster;
use wasmgrid_workload::{Approach, StarLine, TopTen};

use crate::bundled;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn three_nodes_give_the_published_results_every_way() {
    let cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    wasmgrid_workload::create(&grid, true).await.unwrap();
    wasmgrid_workload::load_dimensions(&grid).await.unwrap();
    let compute = grid.compute(["customers", "invoices"]);

    wasmgrid_workload::load(&grid, 1..=10_000).await.unwrap();
    let report: Vec<StarLine> = compute.broadcast(&bundled("star-report").only_job(), &()).reduce().await.unwrap();
    assert_eq!(report, wasmgrid_workload::star_report(10_000));
    let summary: Value = compute.affinity_call(47, &bundled("customer-summary").only_job(), &()).await.unwrap();
    assert_eq!(summary, json!({"name": "Customer-47", "country": "India", "invoices": 3, "revenue": "1606.00"}));

    wasmgrid_workload::load(&grid, 10_001..=100_000).await.unwrap();
    let top_ten = TopTen::open(&grid, &bundled("top-customers")).await.unwrap();
    let right = wasmgrid_workload::top_customers(100_000, 10);
    for approach in [Approach::Pull, Approach::PullRows, Approach::Broadcast, Approach::Partitions] {
        assert_eq!(top_ten.ask(approach).await.unwrap(), right, "{approach}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_tutorial_runs_and_leaves_nothing() {
    let cluster = TestCluster::start(3).await;
    tutorial::run(&cluster.grid()).await.unwrap();
    assert!(cluster.grid().refresh().await.unwrap().caches.is_empty());
}

#[test]
fn the_tutorial_page_quotes_its_program() {
    let words = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let program = words(include_str!("../../../client/examples/tutorial.rs"));
    let blocks: Vec<&str> = include_str!("../../../../docs/tutorial.md").split("```rust\n").skip(1).collect();
    assert!(!blocks.is_empty());
    for block in blocks {
        for passage in block.split("```").next().unwrap().split("\n\n") {
            assert!(program.contains(&words(passage)), "not in the program:\n{passage}");
        }
    }
}
