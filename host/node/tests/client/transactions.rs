//! `Grid::transaction`.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use futures::TryStreamExt;
use futures::future::try_join_all;
use tokio::sync::{Barrier, Notify, oneshot};
use wasmgrid_client::{CacheConfig, Error, ErrorKind, Record, Role, Transaction};
use wasmgrid_node::testing::TestCluster;

use crate::{Customer, customer, customers, fails, invoice, invoices, seeded};

#[derive(Clone, Copy, Debug, PartialEq, Record)]
struct Pair {
    #[key]
    id: i64,
    left: Option<i64>,
    right: Option<i64>,
}

#[derive(Record)]
struct Left {
    #[key]
    id: i64,
    left: Option<i64>,
}

fn pair(id: i64, value: i64) -> Pair {
    Pair { id, left: Some(value), right: Some(value) }
}

#[tokio::test]
async fn a_transaction_sees_its_own_writes_and_commits_all_or_none() {
    let (cluster, mut random) = (TestCluster::start(3).await, seeded());
    let grid = cluster.grid();
    let pairs = grid.create::<Pair>(CacheConfig::new("pairs").partitions(3).memory_only()).await.unwrap();
    let (lefts, mut committed) = (grid.cache::<Left>("pairs").await.unwrap(), BTreeMap::new());
    for _ in 0..60 {
        let (steps, commits): (Vec<_>, _) =
            ((0..12).map(|_| (random.u8(..5), random.i64(0..6), random.i64(0..100))).collect(), random.bool());
        let outcome = grid.transaction(async |tx| {
            let mut rows = committed.clone();
            for &(kind, id, value) in &steps {
                match kind {
                    0 => assert_eq!(tx.get(&pairs, id).await?, rows.get(&id).copied()),
                    1 => assert_eq!(tx.delete(&pairs, id).await?, rows.remove(&id).is_some()),
                    2 => {
                        tx.put(&pairs, &pair(id, value)).await?;
                        rows.insert(id, pair(id, value));
                    }
                    3 => {
                        tx.put(&lefts, &Left { id, left: Some(value) }).await?;
                        rows.entry(id).or_insert(Pair { id, left: None, right: None }).left = Some(value);
                    }
                    _ => {
                        let inserted = tx.insert(&pairs, &pair(id, value)).await.map_err(|error| error.kind());
                        assert_eq!(inserted.err(), rows.contains_key(&id).then_some(ErrorKind::AlreadyExists));
                        rows.entry(id).or_insert(pair(id, value));
                    }
                }
            }
            if commits { Ok(rows) } else { Err(Error::refused("changed my mind")) }
        });
        match outcome.await {
            Ok(rows) => committed = rows,
            Err(error) => assert_eq!(error, Error::refused("changed my mind")),
        }
        assert_eq!(
            pairs.get_all(0..6).await.unwrap(),
            (0..6).map(|id| committed.get(&id).copied()).collect::<Vec<_>>()
        );
    }
}

#[tokio::test]
async fn the_parent_row_rule_is_checked_at_the_commit_in_every_partition() {
    let cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    let (customers, invoices) = (customers(&grid).await, invoices(&grid).await);
    let everywhere = grid.create::<Customer>(CacheConfig::new("everywhere").replicated()).await.unwrap();
    let children_first = async |parents: i64| {
        let work = async |tx: Transaction| {
            tx.put(&everywhere, &customer(parents)).await?;
            tx.put_all(&invoices, (0..20).map(|id| invoice(id, id))).await?;
            tx.put_all(&customers, (0..parents).map(customer)).await
        };
        grid.transaction(work).await
    };
    let counts =
        async || [customers.len().await.unwrap(), invoices.len().await.unwrap(), everywhere.len().await.unwrap()];
    fails(children_first(19).await, ErrorKind::Refused, &["customer_id = 19"]);
    assert_eq!(counts().await, [0, 0, 0]);
    children_first(20).await.unwrap();
    assert_eq!(counts().await, [20, 20, 1]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn transactions_that_lock_in_any_order_lose_no_update_beside_plain_puts() {
    let cluster = TestCluster::start(3).await;
    let (grid, mut random) = (cluster.grid(), seeded());
    let pairs = grid.create::<Pair>(CacheConfig::new("pairs").partitions(4).memory_only()).await.unwrap();
    pairs.put_all((0..4).map(|id| pair(id, 0))).await.unwrap();
    let lefts = grid.cache::<Left>("pairs").await.unwrap();
    let caller = |mut random: fastrand::Rng| {
        let (grid, pairs, lefts) = (grid.clone(), pairs.clone(), lefts.clone());
        tokio::spawn(async move {
            for _ in 0..20 {
                let mut ids = [0, 1, 2, 3];
                random.shuffle(&mut ids);
                let add = async |tx: Transaction| {
                    for id in ids.into_iter().take(3) {
                        let row = tx.get(&pairs, id).await?.unwrap();
                        tx.put(&pairs, &Pair { right: row.right.map(|right| right + 1), ..row }).await?;
                    }
                    Ok(())
                };
                grid.transaction(add).await.unwrap();
                lefts.put(&Left { id: ids[0], left: None }).await.unwrap();
            }
        })
    };
    try_join_all((0..12).map(|_| caller(random.fork()))).await.unwrap();
    let rows: Vec<Pair> = pairs.scan().try_collect().await.unwrap();
    assert_eq!(rows.iter().filter_map(|row| row.right).sum::<i64>(), 12 * 20 * 3);
}

#[tokio::test]
async fn two_that_each_read_what_the_other_writes_do_not_both_commit() {
    let cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    let pairs = grid.create::<Pair>(CacheConfig::new("on_call")).await.unwrap();
    pairs.put_all([pair(0, 1), pair(1, 1)]).await.unwrap();
    let (both_have_read, attempts) = (Barrier::new(2), AtomicU32::new(0));
    let leave = async |me: i64| {
        let work = async |tx: Transaction| {
            let other_stays = tx.get(&pairs, 1 - me).await?.is_some();
            if attempts.fetch_add(1, Relaxed) < 2 {
                both_have_read.wait().await;
            }
            if other_stays { tx.delete(&pairs, me).await } else { Ok(false) }
        };
        grid.transaction(work).await
    };
    let (first, second) = tokio::try_join!(leave(0), leave(1)).unwrap();
    assert_eq!((first != second, pairs.len().await.unwrap()), (true, 1));
}

#[tokio::test]
async fn ps_shows_who_waits_for_whom_and_cancel_rolls_back_for_good() {
    let cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    let (customers, go_on) = (customers(&grid).await, Notify::new());
    let (locked, has_locked) = oneshot::channel();
    let mut locked = Some(locked);
    let holder = grid.transaction(|tx| {
        let (locked, customers, go_on) = (locked.take().expect("one attempt"), &customers, &go_on);
        async move {
            tx.insert(customers, &customer(1)).await?;
            locked.send(tx.id()).unwrap();
            go_on.notified().await;
            Ok(())
        }
    });
    let others = async {
        let id = has_locked.await.unwrap();
        // Neither a reader nor a writer of another key waits.
        assert_eq!(customers.get(1).await.unwrap(), None);
        customers.put_all((2..50).map(customer)).await.unwrap();
        let waiter = grid.transaction(async |tx| tx.get(&customers, 1).await);
        let cancel = async {
            for _ in 0..400 {
                if grid.running_calls().await.unwrap().iter().any(|call| call.waits_for == [id]) {
                    return grid.cancel(id).await.unwrap();
                }
                tokio::time::sleep(Duration::from_millis(25)).await;
            }
            panic!("nobody is shown to wait");
        };
        assert_eq!(tokio::join!(waiter, cancel).0, Ok(None));
        go_on.notify_one();
    };
    fails(tokio::join!(holder, others).0, ErrorKind::JobFailed, &["cancelled"]);
    assert_eq!(customers.get(1).await.unwrap(), None);
}

#[tokio::test]
async fn misuse_is_refused_and_changes_nothing() {
    let cluster = TestCluster::start(1).await;
    let grid = cluster.grid();
    let customers = customers(&grid).await;
    let kept = grid.transaction(async |tx| Ok(tx)).await.unwrap();
    fails(kept.put(&customers, &customer(1)).await, ErrorKind::Refused, &["has ended"]);

    let dropped = grid.transaction(async |tx| {
        tx.put(&customers, &customer(1)).await?;
        assert!(futures::FutureExt::now_or_never(tx.get(&customers, 1)).is_none());
        Ok(())
    });
    fails(dropped.await, ErrorKind::Refused, &["dropped"]);

    let reader = cluster.connect(Role::Reader).await;
    fails(reader.transaction(async |tx| tx.put(&customers, &customer(1)).await).await, ErrorKind::Refused, &["writer"]);

    let large = Customer { id: 1, name: "x".repeat(3 << 20) };
    let too_much = grid.transaction(async |tx| {
        for _ in 0..14 {
            tx.put(&customers, &large).await?;
        }
        Ok(())
    });
    fails(too_much.await, ErrorKind::Refused, &["40 MiB"]);
    assert_eq!(customers.len().await.unwrap(), 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_million_small_rows_fit_in_one_transaction() {
    let cluster = TestCluster::start(3).await;
    let grid = cluster.grid().with_timeout(Duration::from_secs(60));
    let pairs = grid.create::<Pair>(CacheConfig::new("pairs").backups(1)).await.unwrap();
    let all = async |tx: Transaction| {
        for id in 0..1_000_000 {
            tx.put(&pairs, &pair(id, id)).await?;
        }
        tx.get(&pairs, 7).await
    };
    assert_eq!(grid.transaction(all).await, Ok(Some(pair(7, 7))));
    assert_eq!(pairs.len().await.unwrap(), 1_000_000);
}
