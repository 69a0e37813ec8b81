//! The loader.

use futures::TryStreamExt;
use wasmgrid_client::{CacheConfig, ErrorKind};
use wasmgrid_node::testing::TestCluster;

use crate::{Customer, Invoice, customer, customers, fails, invoice, invoices};

#[tokio::test]
async fn the_last_row_of_each_key_wins_across_batches() {
    let cluster = TestCluster::start(3).await;
    let cache = customers(&cluster.grid()).await;
    let version = |id, round: usize| Customer { id, name: format!("{round:0>2000}") };
    let mut loader = cache.loader();
    for round in 0..100 {
        for id in 0..50 {
            loader.put(&version(id, round)).await.unwrap();
        }
    }
    assert_eq!(loader.finish().await.unwrap(), 5000);
    assert_eq!(cache.get_all(0..50).await.unwrap(), (0..50).map(|id| Some(version(id, 99))).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_loader_holds_a_bounded_amount_and_large_partitions_scan_whole() {
    let cluster = TestCluster::start(1).await;
    let config = CacheConfig::new("large").partitions(1).memory_only();
    let cache = cluster.grid().create::<Customer>(config).await.unwrap();
    let mut loader = cache.loader();
    for id in 0..200 {
        loader.put(&Customer { id, name: "x".repeat(100_000) }).await.unwrap();
        assert!(id as u64 - loader.written().min(id as u64) < 50, "{id} rows taken, {} written", loader.written());
    }
    loader.finish().await.unwrap();
    let mut ids: Vec<i64> = cache.scan().map_ok(|row| row.id).try_collect().await.unwrap();
    ids.sort_unstable();
    assert_eq!(ids, (0..200).collect::<Vec<_>>());
}

#[tokio::test]
async fn every_failed_batch_is_reported_with_its_rows() {
    let cluster = TestCluster::start(3).await;
    let (customers, invoices) = (customers(&cluster.grid()).await, invoices(&cluster.grid()).await);
    let has_parent = |id: &i64| customers.locate(id).unwrap().partition() >= 2;
    customers.put_all((0..100).filter(has_parent).map(customer)).await.unwrap();

    let mut loader = invoices.loader();
    let misfit = Invoice { total: "0.001".parse().unwrap(), ..invoice(1, 1) };
    fails(loader.put(&misfit).await, ErrorKind::Refused, &["`total`"]);
    for id in 0..100 {
        loader.put(&invoice(id, id)).await.unwrap();
    }
    let error = fails(loader.flush().await, ErrorKind::Partial, &["partitions 0-1", "customers"]);

    let failed = loader.failures().iter().flat_map(|failure| loader.rows_of(failure).unwrap());
    let mut failed: Vec<i64> = failed.map(|row| row.customer_id).collect();
    failed.sort_unstable();
    assert_eq!(failed, (0..100).filter(|id| !has_parent(id)).collect::<Vec<_>>());
    assert_eq!(loader.written(), 100 - failed.len() as u64);
    assert_eq!(invoices.len().await.unwrap(), loader.written());
    assert_eq!(loader.put(&invoice(200, 5)).await.unwrap_err(), error);
}

#[tokio::test]
async fn a_load_that_wrote_nothing_is_not_partial() {
    let cluster = TestCluster::start(1).await;
    customers(&cluster.grid()).await;
    let mut loader = invoices(&cluster.grid()).await.loader();
    loader.put(&invoice(1, 1)).await.unwrap();
    fails(loader.finish().await, ErrorKind::Refused, &["0 applied"]);
}
