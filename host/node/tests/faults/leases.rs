//! Clients that take, renew and read rows which expire, and add to a counter, while faults rage.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::TryStreamExt;
use tokio::time::sleep;
use wasmgrid_client::{
    Cache, CacheConfig, Condition, Error, ErrorKind, Grid, Record, Result, Timestamp, Transaction, Value, Verdict,
};

use crate::process::Outcome;
use crate::sim::{CLIENTS, Sim};
use crate::tables::spec;

const LIFE: Duration = Duration::from_millis(400);
/// Keys below this are taken again and again, and renewed. Each of the others is written once.
const RENEWED_KEYS: i64 = 4;
const WORKERS: usize = 3;

/// A row's `holder` is never used again, so it tells one life of a key from the next.
#[derive(Clone, Debug, Record)]
struct Lease {
    #[key]
    id: i64,
    holder: Option<i64>,
    ends: Option<Timestamp>,
}

#[derive(Record)]
struct Claim {
    #[key]
    id: i64,
    holder: Option<i64>,
}

#[derive(Record)]
struct Renewal {
    #[key]
    id: i64,
}

pub struct Leases {
    seen: Arc<Mutex<Seen>>,
    workers: Vec<Outcome<()>>,
}

/// What the requests that have ended have shown.
#[derive(Clone, Default)]
struct Seen {
    /// By key and holder, with the expiry.
    lives: BTreeMap<(i64, Option<i64>), Option<Timestamp>>,
    missed: BTreeSet<(i64, Option<i64>)>,
    sums: BTreeSet<i64>,
    /// The adds that have begun and were not refused.
    adds: i64,
    last_number: i64,
    is_over: bool,
}

struct Worker {
    grid: Grid,
    leases: Cache<Lease>,
    claims: Cache<Claim>,
    renewals: Cache<Renewal>,
    seen: Arc<Mutex<Seen>>,
    random: fastrand::Rng,
}

impl Leases {
    pub fn start(sim: &mut Sim, replicated: bool) -> Self {
        let config = CacheConfig::new("leases").expire_column("ends").expire_after(LIFE);
        let config = if replicated { config.replicated() } else { config.partitions(3) };
        sim.run(|grid| async move { grid.create::<Lease>(config).await }).unwrap();
        sim.create(spec("sums"));
        let seen = Arc::<Mutex<Seen>>::default();
        let workers = (0..WORKERS).map(|number| {
            let (seen, random) = (seen.clone(), sim.random.fork());
            sim.spawn(CLIENTS[number % CLIENTS.len()], |grid| async move {
                let caches = tokio::try_join!(biased; grid.cache("leases"), grid.cache("leases"), grid.cache("leases"));
                let Ok((leases, claims, renewals)) = caches else { return };
                Worker { grid, leases, claims, renewals, seen, random }.work().await;
            })
        });
        Self { workers: workers.collect(), seen }
    }

    /// Returns how many lives were seen to end.
    pub fn stop(self, sim: &mut Sim) -> usize {
        self.seen.lock().unwrap().is_over = true;
        self.workers.into_iter().for_each(|worker| sim.wait(worker));
        self.seen.lock().unwrap().missed.len()
    }
}

impl Worker {
    async fn work(mut self) {
        while !self.seen.lock().unwrap().is_over {
            // A failure shows nothing.
            let _ = self.step().await;
            sleep(Duration::from_millis(self.random.u64(..60))).await;
        }
    }

    async fn step(&mut self) -> Result<()> {
        let (id, before) = (self.random.i64(0..RENEWED_KEYS), self.seen.lock().unwrap().clone());
        let found = match self.random.u8(..12) {
            0 | 1 => return self.claim(id).await,
            2 => return self.claim(self.next_number()).await,
            3 => return self.add().await,
            4 => return self.renewals.put_if(&Renewal { id }, &Condition::present()).await.map(drop),
            5 => return self.renew_slowly(id).await,
            6 => self.leases.get(id).await?,
            7 => {
                let leases = &self.leases;
                self.grid.transaction(|tx: Transaction| async move { tx.get(leases, id).await }).await?
            }
            _ => {
                let rows: Vec<Lease> = self.leases.scan().try_collect().await?;
                before.check_one_time(&rows);
                self.seen.lock().unwrap().note(&before, &rows, |_| true);
                return Ok(());
            }
        };
        self.seen.lock().unwrap().note(&before, found.as_slice(), |key| key == id);
        Ok(())
    }

    async fn claim(&self, id: i64) -> Result<()> {
        let holder = Some(self.next_number());
        if let Verdict::Unmet(found) = self.claims.put_if(&Claim { id, holder }, &Condition::absent()).await? {
            assert_ne!(found.expect("a row is in the way").holder, holder, "a retry met its own write");
        }
        Ok(())
    }

    /// Often the row expires meanwhile.
    async fn renew_slowly(&self, id: i64) -> Result<()> {
        let renew = |tx: Transaction| async move {
            if tx.get(&self.leases, id).await?.is_some() {
                sleep(LIFE / 3).await;
                tx.put(&self.renewals, &Renewal { id }).await?;
                tx.put(&self.claims, &Claim { id: -1 - id, holder: None }).await?;
            }
            Ok::<_, Error>(())
        };
        self.grid.transaction(renew).await
    }

    async fn add(&self) -> Result<()> {
        let counters = self.grid.untyped("sums").await?;
        self.seen.lock().unwrap().adds += 1;
        let sum = counters.add(&[Value::Int(1)], "value", &Value::Int(1)).await;
        let seen = &mut *self.seen.lock().unwrap();
        match sum {
            Ok(Value::Int(sum)) => {
                assert!(sum <= seen.adds && seen.sums.insert(sum), "the sum {sum} after {} adds", seen.adds);
            }
            Ok(other) => panic!("{other:?} is no sum"),
            Err(error) => seen.adds -= i64::from(error.kind() != ErrorKind::OutcomeUnknown),
        }
        Ok(())
    }

    fn next_number(&self) -> i64 {
        let seen = &mut *self.seen.lock().unwrap();
        seen.last_number += 1;
        RENEWED_KEYS + seen.last_number
    }
}

impl Seen {
    /// Takes the rows that a read of some keys found, which began when `before` was known.
    fn note(&mut self, before: &Self, rows: &[Lease], was_read: impl Fn(i64) -> bool) {
        for row in rows.iter().filter(|row| row.id >= 0) {
            assert!(row.holder.is_some(), "{row:?} was renewed after it had gone");
            assert!(!before.missed.contains(&(row.id, row.holder)), "{row:?} came back");
            self.lives.insert((row.id, row.holder), row.ends);
        }
        let is_missed = |life: &&(i64, _)| was_read(life.0) && rows.iter().all(|row| (row.id, row.holder) != **life);
        self.missed.extend(before.lives.keys().filter(is_missed));
    }

    /// A scan that began now shows no row that expires as early as one that it leaves out.
    fn check_one_time(&self, rows: &[Lease]) {
        let gone = self.lives.iter().filter(|((id, _), _)| *id >= RENEWED_KEYS && rows.iter().all(|row| row.id != *id));
        let latest = gone.map(|(_, ends)| *ends).max().flatten();
        assert!(rows.iter().all(|row| row.ends > latest), "a scan left out a row of {latest:?}, but has {rows:?}");
    }
}
