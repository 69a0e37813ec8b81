//! Declared types, defaults and made keys, for each way of writing; and handles that outlive a change of their cache.

use std::collections::BTreeSet;

use futures::TryStreamExt;
use futures::future::try_join_all;
use wasmgrid_client::{
    Alteration, Cache, CacheRow, CacheSpec, ColumnDef, ErrorKind, Grid, Record, Result, Role, Timestamp, Uuid,
};
use wasmgrid_model::SqlState;
use wasmgrid_node::testing::TestCluster;

use crate::fails;

#[derive(Clone, Debug, PartialEq, Record)]
struct Named {
    id: i64,
    name: String,
}

#[derive(Clone, Debug, PartialEq, Record)]
struct Name {
    name: String,
}

#[derive(Clone, Debug, PartialEq, Record)]
struct Person {
    id: i64,
    name: String,
    tier: Option<String>,
    joined: Timestamp,
    token: Uuid,
    number: i64,
}

fn named(id: i64, name: &str) -> Named {
    Named { id, name: name.into() }
}

/// With no key, the cache gets a hidden one.
async fn create<T: CacheRow>(grid: &Grid, name: &str, columns: &str, key: Option<&str>) -> Cache<T> {
    let (columns, key) = (ColumnDef::parse_list(columns).unwrap(), Vec::from_iter(key.map(String::from)));
    let (hidden_key, partitions) = (key.is_empty(), Some(2));
    let spec = CacheSpec { name: name.into(), columns, key, hidden_key, partitions, ..CacheSpec::default() };
    grid.create_untyped(&spec).await.unwrap();
    grid.cache(name).await.unwrap()
}

async fn all<T: CacheRow + Send + 'static>(grid: &Grid, name: &str) -> Vec<T> {
    grid.cache(name).await.unwrap().scan().try_collect().await.unwrap()
}

async fn load<T: CacheRow>(cache: &Cache<T>, rows: &[T]) -> Result<u64> {
    let mut loader = cache.loader();
    for row in rows {
        loader.put(row).await?;
    }
    loader.finish().await
}

#[tokio::test]
async fn every_writer_keeps_to_a_declared_type() {
    let cluster = TestCluster::start(1).await;
    let grid = cluster.grid();
    let cache: Cache<Named> = create(&grid, "names", "id smallint, name varchar(3)", Some("id")).await;
    let (too_long, too_large) = (SqlState::STRING_DATA_RIGHT_TRUNCATION, SqlState::NUMERIC_VALUE_OUT_OF_RANGE);
    for (row, state) in [(named(1, "abcd"), too_long), (named(32_768, "a"), too_large), (named(-32_769, ""), too_large)]
    {
        let rows: Vec<_> = (2..9).map(|id| named(id, "ok")).chain([row.clone()]).collect();
        let within = grid.transaction(async |tx| tx.put(&cache, &row).await).await;
        for outcome in [cache.put(&row).await, cache.insert(&row).await, cache.put_all(&rows).await, within] {
            assert_eq!(fails(outcome, ErrorKind::Refused, &["of `names`"]).state(), state);
        }
    }
    assert_eq!(cache.len().await, Ok(0));
    cache.put_all([named(32_767, "äöü"), named(-32_768, "")]).await.unwrap();
    assert_eq!(cache.delete(1 << 40).await, Ok(false));

    // A segment that was sealed for a wider cache reaches the node as it is.
    let wide: Cache<Named> = create(&grid, "wide", "id int, name text", Some("id")).await;
    load(&wide, &Vec::from_iter((0..3000).map(|id| named(id, "abcd")))).await.unwrap();
    let mut parcels = grid.scan_parcels(vec![(wide.untyped().definition().clone(), vec![0, 1])], [0]);
    let (_, parcel) = parcels.try_next().await.unwrap().unwrap();
    assert!(matches!(parcel, wasmgrid_client::Parcel::Sealed(_)));
    let mut loader = cache.untyped().loader(wasmgrid_client::ChangeKind::Put, &[0, 1]);
    let sent = loader.send_parcel(parcel).await;
    fails(sent.and(loader.finish().await), ErrorKind::Refused, &["too long for character varying(3)"]);
}

#[tokio::test]
async fn new_rows_get_defaults_that_every_copy_keeps() {
    let mut cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    let columns = "id int, name text, tier text default 'basic', joined timestamp not null default now(), \
                   token uuid not null default gen_random_uuid(), number serial";
    let people: Cache<Person> = create(&grid, "people", columns, Some("id")).await;
    let names = grid.cache::<Named>("people").await.unwrap();
    names.put(&named(1, "put")).await.unwrap();
    let first = Person { tier: None, ..people.get(1).await.unwrap().unwrap() };
    people.put(&first).await.unwrap();
    names.insert(&named(2, "insert")).await.unwrap();
    names.put_all((1..9).map(|id| named(id, "put_all"))).await.unwrap();
    load(&names, &Vec::from_iter((1..40).map(|id| named(id, "load")))).await.unwrap();
    let within = grid.transaction(async |tx| {
        tx.put(&names, &named(50, "new")).await?;
        let seen = tx.get(&people, 50).await?.unwrap();
        tx.put(&names, &named(50, "again")).await?;
        let old = tx.get(&people, 2).await?.unwrap();
        tx.delete(&people, 2).await?;
        tx.put(&names, &named(2, "anew")).await?;
        Ok((seen, old))
    });
    let (seen, old) = within.await.unwrap();
    assert_eq!(people.get(50).await.unwrap(), Some(Person { name: "again".into(), ..seen }));
    assert_ne!(people.get(2).await.unwrap().unwrap().token, old.token);
    assert_eq!(people.get(1).await.unwrap(), Some(Person { name: "load".into(), ..first }));

    let mut rows: Vec<Person> = all(&grid, "people").await;
    rows.sort_by_key(|row| row.id);
    assert!(rows[1..].iter().all(|row| row.tier.as_deref() == Some("basic")));
    assert_eq!(BTreeSet::from_iter(rows.iter().map(|row| row.token)).len(), 40);
    assert_eq!(BTreeSet::from_iter(rows.iter().map(|row| row.number)).len(), 40);
    let primary: usize = people.locate(1).unwrap().primary().unwrap()[1..].parse().unwrap();
    cluster.stop(primary - 1).await;
    assert_eq!(
        people.get_all(rows.iter().map(|row| row.id)).await.unwrap().into_iter().flatten().collect::<Vec<_>>(),
        rows
    );
}

#[tokio::test]
async fn made_keys_never_repeat_between_clients_or_after_a_restart() {
    let mut cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    create::<Name>(&grid, "serial", "id serial, name text", Some("id")).await;
    create::<Name>(&grid, "random", "id uuid default gen_random_uuid(), name text", Some("id")).await;
    let keyless: Cache<Name> = create(&grid, "keyless", "name text", None).await;
    assert_eq!(keyless.untyped().schema().all(), [0]);
    let write = async |cluster: &TestCluster, name: &str| {
        let (grid, row) = (cluster.connect(Role::Writer).await, Name { name: "same".into() });
        let cache = grid.cache::<Name>(name).await?;
        cache.put(&row).await?;
        cache.put_all([&row, &row, &row]).await?;
        grid.transaction(async |tx| tx.insert(&cache, &row).await).await?;
        load(&cache, &vec![row; 95]).await
    };
    for round in 1..=2 {
        let names = ["serial", "serial", "serial", "random", "keyless", "keyless"];
        try_join_all(names.map(|name| write(&cluster, name))).await.unwrap();
        for (name, writers) in [("serial", 3), ("random", 1), ("keyless", 2)] {
            assert_eq!(all::<Name>(&grid, name).await.len(), round * writers * 100, "{name}");
        }
        for node in (0..3).filter(|_| round == 1) {
            cluster.kill(node).await;
            cluster.restart(node).await;
            cluster.settle().await;
        }
    }

    // A made key does not replace a row whose writer chose it, and does not wrap around.
    let taken: Cache<Named> = create(&grid, "taken", "id smallserial, name text", Some("id")).await;
    taken.put(&named(1, "chosen")).await.unwrap();
    let (unkeyed, row) = (grid.cache::<Name>("taken").await.unwrap(), Name { name: String::new() });
    assert_eq!(unkeyed.put(&row).await.unwrap_err().state(), SqlState::UNIQUE_VIOLATION);
    let too_many = unkeyed.put_all(vec![row; 32_767]).await.unwrap_err();
    assert_eq!(too_many.state(), SqlState::SEQUENCE_GENERATOR_LIMIT_EXCEEDED);
}

#[tokio::test]
async fn an_open_handle_never_meets_another_column_and_a_dropped_one_stays_gone() {
    let mut cluster = TestCluster::start(1).await;
    let grid = cluster.grid();
    let old: Cache<Named> = create(&grid, "before", "id int, name text", Some("id")).await;
    load(&old, &Vec::from_iter((0..3000).map(|id| named(id, "secret")))).await.unwrap();
    old.put(&named(-1, "secret")).await.unwrap();
    grid.alter_cache("before", Alteration::Rename("after".into())).await.unwrap();
    grid.alter_cache("after", Alteration::RenameColumn { from: "name".into(), to: "label".into() }).await.unwrap();
    assert_eq!(old.get(-1).await, Ok(Some(named(-1, "secret"))));
    fails(grid.alter_cache("after", Alteration::DropColumn("id".into())).await, ErrorKind::Refused, &["key"]);
    grid.alter_cache("after", Alteration::DropColumn("label".into())).await.unwrap();
    grid.alter_cache(
        "after",
        Alteration::AddColumn(ColumnDef::parse_list("name text default 'new'").unwrap().remove(0)),
    )
    .await
    .unwrap();
    fails(old.get(1).await, ErrorKind::NotFound, &["`label` was dropped"]);
    fails(old.put(&named(1, "x")).await, ErrorKind::NotFound, &["`label` was dropped"]);
    fails(old.scan().try_collect::<Vec<_>>().await, ErrorKind::NotFound, &["`label` was dropped"]);

    #[derive(Record)]
    struct Maybe {
        name: Option<String>,
    }
    cluster.kill(0).await;
    cluster.restart(0).await;
    cluster.settle().await;
    let rows: Vec<Maybe> = all(&grid, "after").await;
    assert!(rows.len() == 3001 && rows.iter().all(|row| row.name.is_none()));
}

#[tokio::test]
async fn a_truncation_is_part_of_its_transaction() {
    let mut cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    let (customers, invoices) = (crate::customers(&grid).await, crate::invoices(&grid).await);
    customers.put_all((0..50).map(crate::customer)).await.unwrap();
    invoices.put(&crate::invoice(1, 7)).await.unwrap();
    assert_eq!(customers.truncate().await.unwrap_err().state(), SqlState::FOREIGN_KEY_VIOLATION);
    let replace = async |commits: bool| {
        let work = grid.transaction(async |tx| {
            tx.put(&customers, &crate::customer(60)).await?;
            tx.truncate(customers.untyped()).await?;
            tx.truncate(invoices.untyped()).await?;
            assert_eq!((tx.get(&customers, 7).await?, tx.get(&customers, 60).await?), (None, None));
            tx.insert(&customers, &crate::customer(8)).await?;
            if commits { Ok(()) } else { Err(wasmgrid_client::Error::refused("second thoughts")) }
        });
        assert_eq!(work.await.is_ok(), commits);
        (customers.len().await.unwrap(), invoices.len().await.unwrap())
    };
    assert_eq!((replace(false).await, replace(true).await), ((50, 1), (1, 0)));
    cluster.kill(0).await;
    cluster.restart(0).await;
    cluster.settle().await;
    assert_eq!(all::<crate::Customer>(&grid, "customers").await, [crate::customer(8)]);
}
