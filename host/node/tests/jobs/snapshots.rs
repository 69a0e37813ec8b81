//! Every kind of reader sees the whole cluster at one moment.

use futures::TryStreamExt;
use wasmgrid_client::Role;

use super::*;

#[tokio::test]
async fn no_reader_sees_a_put_without_the_one_that_came_before_it() {
    let bank = Bank::open().await;
    let (reader, total) = (bank.cluster.connect(Role::Reader).await, bank.job("total"));
    let (accounts, compute) = (reader.cache::<Account>("accounts").await.unwrap(), reader.compute(["accounts"]));
    // Money is put in one account before it is taken from the next, so at any moment there is at most 1 too much.
    let write = async {
        let mut balances: Vec<i64> = (0..ACCOUNTS).collect();
        for (turn, change) in [1, -1].into_iter().cycle().enumerate() {
            let id = turn % balances.len();
            balances[id] += change;
            bank.accounts.put(&Account { id: id as i64, balance: balances[id].into() }).await.unwrap();
        }
    };
    let read = async |way: usize| {
        for _ in 0..40 {
            let seen: Decimal = match way {
                0 | 1 => compute.broadcast(&total, &()).reduce().await.unwrap(),
                2 => {
                    let parts = compute.each_partition(&total, &()).parts::<Decimal>();
                    parts.try_collect::<Vec<_>>().await.unwrap().iter().map(|part| part.result).sum()
                }
                _ => accounts.scan().try_collect::<Vec<_>>().await.unwrap().iter().map(|row| row.balance).sum(),
            };
            let extra = seen - opening_total();
            assert!(extra == Decimal::from(0) || extra == Decimal::from(1), "way {way} found {extra} too much");
        }
    };
    tokio::select! {
        () = write => {}
        _ = futures::future::join_all((0..4).map(read)) => {}
    }
}

#[tokio::test]
async fn a_read_only_transaction_sees_no_later_write_in_any_way() {
    let bank = Bank::open().await;
    let rates = bank.grid.create::<Account>(CacheConfig::new("rates").replicated()).await.unwrap();
    bank.entries.put(&Entry { number: 1, account: 7 }).await.unwrap();
    let snapshot = bank.cluster.connect(Role::Reader).await.snapshot().await.unwrap();
    bank.compute.each_partition(&bank.job("bonus"), &()).reduce::<Decimal>().await.unwrap();
    bank.entries.delete((1, 7)).await.unwrap();
    bank.accounts.delete(7).await.unwrap();
    rates.put(&Account { id: 0, balance: 1.into() }).await.unwrap();

    assert_eq!(snapshot.get(&bank.accounts, 7).await.unwrap().unwrap().balance, Decimal::from(7));
    assert!(snapshot.get(&rates, 0).await.unwrap().is_none());
    assert_eq!((snapshot.len(&bank.accounts).await, snapshot.len(&rates).await), (Ok(ACCOUNTS as u64), Ok(0)));
    assert_eq!(snapshot.scan(&bank.entries).try_collect::<Vec<_>>().await.unwrap().len(), 1);
    let checked = snapshot.verify("entries", "number", "accounts").await.unwrap().finish().await.unwrap();
    assert_eq!((checked.rows, checked.no_parent), (1, 0));
    let compute = snapshot.compute(["accounts"]);
    assert_eq!(compute.broadcast(&bank.job("total"), &()).reduce().await, Ok(opening_total()));
    for key in 0..6 {
        assert_eq!(compute.affinity_call(key, &bank.job("total"), &()).await, Ok(Decimal::from(key)));
        assert_eq!(compute.affinity_call(key, &bank.job("count"), "rates").await, Ok(0));
    }
    assert_fails(compute.affinity_run(1, &bank.job("bonus"), &()).await, ErrorKind::Refused, "only for reading");

    let later = bank.grid.create::<Account>(CacheConfig::new("later")).await.unwrap();
    assert_fails(snapshot.len(&later).await, ErrorKind::Unavailable, "of `later`");
}

#[tokio::test]
async fn a_writer_runs_again_if_a_replicated_cache_that_it_read_is_written_before_it_commits() {
    let bank = Bank::open().await;
    let rates = bank.grid.create::<Account>(CacheConfig::new("rates").replicated()).await.unwrap();
    let ((compute, mut lines), job) = (bank.logging(), bank.job("copy_rate"));
    // The first call on a node opens the cache as it runs, and the second finds it pinned.
    for rate in [1, 3] {
        rates.put(&Account { id: 0, balance: rate.into() }).await.unwrap();
        while lines.try_recv().is_ok() {}
        let change = async {
            lines.recv().await.unwrap();
            rates.put(&Account { id: 0, balance: (rate + 1).into() }).await.unwrap();
            let snapshot = bank.grid.snapshot().await.unwrap();
            snapshot.get(&bank.accounts, 50).await.unwrap().unwrap().balance
        };
        let (copied, seen) = tokio::join!(compute.affinity_call::<Decimal>(50, &job, &1500), change);
        // On a slow machine the job may commit first. Then the snapshot that has the new rate has its write too.
        let copied = copied.unwrap();
        assert!(copied == Decimal::from(rate + 1) || seen == copied, "copied {copied}, and a snapshot had {seen}");
    }
}
