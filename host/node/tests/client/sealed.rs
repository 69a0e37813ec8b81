//! Loads and scans that are large enough for their rows to travel as sealed segments.

use std::collections::BTreeMap;

use futures::TryStreamExt;
use wasmgrid_client::{Alteration, Cache, CacheConfig, ChangeKind, ColumnDef, ErrorKind, Grid, Parcel, Record, Type};
use wasmgrid_node::testing::TestCluster;

use crate::{Customer, customer, fails, invoice, invoices, seeded};

const ROWS: i64 = 6000;

async fn create(grid: &Grid, name: &str, partitions: u32) -> Cache<Customer> {
    grid.create(CacheConfig::new(name).partitions(partitions).backups(1)).await.unwrap()
}

async fn load(cache: &Cache<Customer>, rows: impl IntoIterator<Item = Customer>) -> u64 {
    let mut loader = cache.loader();
    for row in rows {
        loader.put(&row).await.unwrap();
    }
    loader.finish().await.unwrap()
}

async fn sorted(cache: &Cache<Customer>) -> Vec<Customer> {
    let mut rows: Vec<Customer> = cache.scan().try_collect().await.unwrap();
    rows.sort_by_key(|row| row.id);
    rows
}

async fn parcels(grid: &Grid, name: &str) -> Vec<Parcel> {
    let cache = grid.untyped(name).await.unwrap();
    let wanted = vec![(cache.definition().clone(), cache.schema().all())];
    grid.scan_parcels(wanted, 0..cache.partition_count()).map_ok(|(_, parcel)| parcel).try_collect().await.unwrap()
}

#[tokio::test]
async fn loads_replace_rows_wherever_they_lie_and_outlast_a_restart_and_a_move() {
    let (mut cluster, mut random) = (TestCluster::start(3).await, seeded());
    let (cache, mut model) = (create(&cluster.grid(), "customers", 2).await, BTreeMap::new());
    for round in 0..3 {
        let version = |id, n| Customer { id, name: format!("{round}.{n}") };
        let rows: Vec<_> = (0..ROWS).map(|n| version(random.i64(0..2 * ROWS), n)).collect();
        assert_eq!(load(&cache, rows.clone()).await, ROWS as u64);
        let few: Vec<_> = (0..50).map(|n| version(random.i64(0..2 * ROWS), -n)).collect();
        cache.put_all(&few).await.unwrap();
        model.extend(rows.into_iter().chain(few).map(|row| (row.id, row)));
        cache.delete(model.pop_first().unwrap().0).await.unwrap();
        assert!(sorted(&cache).await.iter().eq(model.values()), "round {round}");
    }
    cluster.add_node(&[]).await;
    cluster.settle().await;
    for node in 0..3 {
        cluster.kill(node).await;
        cluster.restart(node).await;
        cluster.settle().await;
        assert!(sorted(&cache).await.iter().eq(model.values()), "without node {node}");
    }
}

#[tokio::test]
async fn a_load_obeys_the_parent_rule_and_keeps_a_column_that_it_does_not_know() {
    #[derive(Debug, PartialEq, Record)]
    struct Starred {
        #[key]
        id: i64,
        stars: Option<i64>,
    }
    let cluster = TestCluster::start(1).await;
    let grid = cluster.grid();
    let (customers, invoices) = (create(&grid, "customers", 1).await, invoices(&grid).await);
    load(&customers, (0..ROWS).filter(|&id| id != 4321).map(customer)).await;
    let mut loader = invoices.loader();
    for id in 0..ROWS {
        loader.put(&invoice(id, id)).await.unwrap();
    }
    fails(loader.flush().await, ErrorKind::Refused, &["customer_id = 4321", "6000 failed"]);
    assert_eq!(loader.failures()[0].rows.len(), ROWS as usize);

    grid.alter_cache("customers", Alteration::AddColumn(ColumnDef::new("stars", Type::Int))).await.unwrap();
    let (starred, row) = (grid.cache::<Starred>("customers").await.unwrap(), Starred { id: 7, stars: Some(5) });
    starred.put(&row).await.unwrap();
    load(&customers, (0..ROWS).map(customer)).await;
    assert_eq!((starred.get(7).await, customers.len().await), (Ok(Some(row)), Ok(ROWS as u64)));
}

#[tokio::test]
async fn parcels_fill_another_cache_and_hold_no_deleted_row() {
    let cluster = TestCluster::start(1).await;
    let grid = cluster.grid();
    let source = create(&grid, "source", 2).await;
    load(&source, (0..ROWS).map(customer)).await;
    assert!(parcels(&grid, "source").await.iter().all(|parcel| matches!(parcel, Parcel::Sealed(_))));
    source.delete(5).await.unwrap();
    let parcels = parcels(&grid, "source").await;
    assert!(parcels.iter().all(|parcel| !matches!(parcel, Parcel::Sealed(segment) if segment.dead() > 0)));

    for (name, partitions) in [("alike", 2), ("other", 3)] {
        let target = create(&grid, name, partitions).await;
        let mut loader = grid.untyped(name).await.unwrap().loader(ChangeKind::Put, &[0, 1]);
        for parcel in parcels.clone() {
            loader.send_parcel(parcel).await.unwrap();
        }
        assert_eq!(loader.finish().await, Ok(ROWS as u64 - 1));
        assert_eq!(sorted(&target).await, sorted(&source).await);
    }
}
