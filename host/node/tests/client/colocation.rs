//! Declared colocation, the parent-row rule, and replicated caches.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures::TryStreamExt;
use tokio::time::sleep;
use wasmgrid_client::{AffinityKey, CacheConfig, ErrorKind, Keyed, Record, Result};
use wasmgrid_node::testing::TestCluster;
use wasmgrid_workload::StarLine;

use crate::{Invoice, bundled, customer, customers, fails, invoice, invoices, seeded};

#[derive(Clone, Debug, PartialEq, Record)]
struct Unmarked {
    number: i32,
    customer_id: i32,
}

#[tokio::test]
async fn the_three_declarations_put_customer_47_in_one_place() {
    let cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    let child = |name| CacheConfig::new(name).colocate_with("customers");
    let (customers, on_the_type) = (customers(&grid).await, invoices(&grid).await);
    let at_the_call = grid.create::<Keyed<String, i64, Unmarked>>(child("at-the-call")).await.unwrap();
    let config = child("on-the-cache").key(["number", "customer_id"]).affinity("customer_id");
    let on_the_cache = grid.create::<Unmarked>(config).await.unwrap();

    let (key, row) = (AffinityKey::new("first".to_owned(), 47), Unmarked { number: 471, customer_id: 47 });
    customers.put(&customer(47)).await.unwrap();
    on_the_type.put(&invoice(471, 47)).await.unwrap();
    at_the_call.put(&Keyed::new(key.clone(), row.clone())).await.unwrap();
    on_the_cache.put(&row).await.unwrap();

    let home = customers.locate(47).unwrap();
    assert_eq!((home.primary().is_some(), home.backups().len()), (true, 1));
    for owners in [on_the_type.locate((471, 47)), at_the_call.locate(&key), on_the_cache.locate((471, 47))] {
        assert_eq!(owners.unwrap(), home);
    }
    let number = home.partition();
    assert_eq!(on_the_type.scan_partition(number).try_collect::<Vec<_>>().await.unwrap(), [invoice(471, 47)]);
    let keyed: Vec<_> = at_the_call.scan_partition(number).try_collect().await.unwrap();
    assert_eq!(keyed, [Keyed::new(key, row.clone())]);
    assert_eq!(on_the_cache.scan_partition(number).try_collect::<Vec<_>>().await.unwrap(), [row]);
    fails(at_the_call.get("first").await, ErrorKind::Refused, &["key, affinity"]);
}

#[tokio::test]
async fn a_child_needs_its_parent_unless_orphans_are_allowed() {
    let cluster = TestCluster::start(1).await;
    let grid = cluster.grid();
    let (customers, invoices) = (customers(&grid).await, invoices(&grid).await);
    fails(invoices.put(&invoice(11, 1)).await, ErrorKind::Refused, &["customers", "customer_id"]);
    customers.put(&customer(1)).await.unwrap();
    invoices.put(&invoice(11, 1)).await.unwrap();
    fails(customers.delete(1).await, ErrorKind::Refused, &["invoices"]);
    assert!(invoices.delete((11, 1)).await.unwrap());

    let config = CacheConfig::new("loose").colocate_with("customers").allow_orphans();
    grid.create::<Invoice>(config).await.unwrap().put_all([invoice(11, 1), invoice(21, 2)]).await.unwrap();
    assert!(customers.delete(1).await.unwrap());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn loading_deleting_and_failover_at_once_make_no_orphan() {
    const CUSTOMERS: i64 = 24;
    let mut cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    let (customers, invoices) = (customers(&grid).await, invoices(&grid).await);
    let (stop, mut seeds) = (AtomicBool::new(false), seeded());
    let orphans = async || -> Result<Vec<i64>> {
        let wanted =
            [customers.untyped(), invoices.untyped()].map(|c| (c.definition().clone(), vec![c.schema().affinity]));
        let batches: Vec<_> = grid.scan_group(wanted.to_vec(), 0..8).try_collect().await?;
        let ids_in = |cache| {
            let batches = batches.iter().filter(move |(id, _)| *id == cache).map(|(_, rows)| rows);
            batches.flat_map(|rows| (0..rows.len()).map(|row| rows.row(row)[0].to_string().parse().unwrap())).collect()
        };
        let (parents, children): (BTreeSet<i64>, BTreeSet<i64>) = (ids_in(wanted[0].0.id), ids_in(wanted[1].0.id));
        Ok(children.difference(&parents).copied().collect())
    };
    let load = async |mut random: fastrand::Rng| {
        let mut loaded = 0;
        while !stop.load(Relaxed) {
            let (id, mut loader) = (random.i64(0..CUSTOMERS), invoices.loader());
            customers.put(&customer(id)).await.ok();
            loader.put(&invoice(1, id)).await.unwrap();
            loaded += loader.finish().await.unwrap_or(0);
        }
        loaded
    };
    let delete = async |mut random: fastrand::Rng| {
        let mut deleted = 0;
        while !stop.load(Relaxed) {
            let id = random.i64(0..CUSTOMERS);
            let (_, parent) = tokio::join!(invoices.delete((1, id)), customers.delete(id));
            deleted += u64::from(parent == Ok(true));
        }
        deleted
    };
    let look = async {
        while !stop.load(Relaxed) {
            assert_eq!(orphans().await.unwrap_or_default(), [0; 0]);
            sleep(Duration::from_millis(20)).await;
        }
    };
    let fail_over = async {
        sleep(Duration::from_millis(500)).await;
        cluster.kill(1).await;
        cluster.settle().await;
        sleep(Duration::from_millis(500)).await;
        stop.store(true, Relaxed);
    };
    let (loaded, more, deleted, ..) =
        tokio::join!(load(seeds.fork()), load(seeds.fork()), delete(seeds.fork()), look, fail_over);
    assert!(loaded + more > 0 && deleted > 0, "{loaded} and {more} loaded, {deleted} deleted");
    assert_eq!(orphans().await.unwrap(), [0; 0]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_late_joiner_holds_the_replicated_caches_and_jobs_read_their_newest_rows() {
    #[derive(Record)]
    struct Named {
        code: String,
        name: String,
    }

    let mut cluster = TestCluster::start(2).await;
    let grid = cluster.grid();
    wasmgrid_workload::create(&grid, false).await.unwrap();
    wasmgrid_workload::load(&grid, 1..=600).await.unwrap();
    wasmgrid_workload::load_dimensions(&grid).await.unwrap();
    cluster.add_node(&[]).await;
    cluster.settle().await;

    let genres = grid.cache::<Named>("genres").await.unwrap();
    let copies = grid.copies(Some(genres.untyped().definition().group)).await.unwrap();
    assert_eq!(copies.iter().map(|(_, copies)| copies[0].rows[0].1).collect::<Vec<_>>(), [10; 3]);

    let job = bundled("star-report").only_job();
    let right = wasmgrid_workload::star_report(600);
    for round in 0..5 {
        let rename = |name: &str| format!("{name} {round}");
        let rows = wasmgrid_workload::GENRES.map(|(code, name)| Named { code: code.into(), name: rename(name) });
        genres.put_all(rows).await.unwrap();
        let report = grid.compute(["invoices"]).broadcast(&job, &()).reduce_in_detail::<Vec<StarLine>>().await.unwrap();
        assert_eq!(report.nodes.len(), 3);
        let renamed: Vec<_> =
            right.iter().map(|line| StarLine { genre: rename(&line.genre), ..line.clone() }).collect();
        assert_eq!(report.result, renamed);
    }
}
