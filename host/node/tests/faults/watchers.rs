//! The watchers of a random run. Replaying a feed must give exactly its cache, with each change once, and a near cache
//! must be as fresh as it says.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use wasmgrid_client::{Alteration, Batch, Cache, Effect, Position, Record, UntypedCache, UntypedEvent};
use wasmgrid_model::{CacheSpec, ChangeKind, ErrorKind, Result};

use crate::journal;
use crate::process::Outcome;
use crate::sim::{CLIENTS, Sim};
use crate::tables::{Table, spec};

/// A cache that each writer has its own keys of, and only ever gives higher values.
const RISING: &str = "rising";
const WRITERS: i64 = 2;
const KEYS_EACH: i64 = 3;
/// Caches of the other callers: durable, memory-only, replicated and colocated ones, and those of jobs and transactions.
const OTHERS: [&str; 7] = ["durable", "volatile", "everywhere", "balances", "counters", "accounts", "left"];
const FILTER: &str = "value % 3 <> 0";
const KEEP: Duration = Duration::from_secs(3600);
const NEAR_AGE_MAX: Duration = Duration::from_secs(2);

pub struct Watchers {
    replays: Vec<(Watched, Arc<Mutex<Replay>>)>,
    written: Arc<Mutex<Written>>,
    stop_writing: CancellationToken,
    writers: Vec<Outcome<()>>,
}

#[derive(Clone, Copy, Debug)]
struct Watched {
    cache: &'static str,
    filtered: bool,
}

type Row = Vec<String>;

/// What a watcher has made of its feed, up to its last position.
#[derive(Default)]
struct Replay {
    /// By their keys.
    rows: BTreeMap<Row, Row>,
    puts: Vec<Row>,
    position: Option<Position>,
    /// How often its feed ended, so that it had to start again.
    endings: usize,
}

/// For each key of [`RISING`], the values that were tried, each with the time at which it was acknowledged.
type Written = BTreeMap<i64, Vec<(i64, Option<Instant>)>>;

#[derive(Record)]
pub struct Number {
    #[key]
    pub id: i64,
    pub value: i64,
}

impl Watchers {
    /// Has the caches keep their changes, while they are being written, and sets the watchers going.
    pub fn start(sim: &mut Sim) -> Self {
        sim.create(CacheSpec { keep_changes: Some(KEEP), ..spec(RISING) });
        for cache in OTHERS {
            sim.run(|grid| async move { grid.alter_cache(cache, Alteration::SetKeepChanges(Some(KEEP))).await })
                .unwrap();
        }
        let (replays, written, stop_writing, writers) = Default::default();
        let mut watchers = Self { replays, written, stop_writing, writers };
        let whole = OTHERS.into_iter().chain([RISING]).map(|cache| Watched { cache, filtered: false });
        let filtered = [RISING, "durable"].map(|cache| Watched { cache, filtered: true });
        for watched in whole.chain(filtered.into_iter().filter(|_| cfg!(feature = "sql"))) {
            let (replay, random) = (Arc::<Mutex<Replay>>::default(), sim.random.fork());
            let (client, shared) = (CLIENTS[sim.random.usize(..CLIENTS.len())], replay.clone());
            drop(sim.spawn(client, |grid| async move {
                watch(grid.untyped(watched.cache).await.unwrap(), watched, &shared, random).await
            }));
            watchers.replays.push((watched, replay));
        }
        // From here on, every write of `RISING` is a change, and none is an initial row.
        sim.pass_until(|_| watchers.replays.iter().all(|(_, replay)| replay.lock().position.is_some()));
        for writer in 0..WRITERS {
            let (written, stop, random) = (watchers.written.clone(), watchers.stop_writing.clone(), sim.random.fork());
            let write = |grid| async move {
                write(Table::open(&grid, RISING).await.unwrap(), writer, &written, &stop, random).await
            };
            watchers.writers.push(sim.spawn(CLIENTS[0], write));
        }
        let cache = sim.run(|grid| async move { grid.cache::<Number>(RISING).await }).unwrap();
        let (written, stop) = (watchers.written.clone(), watchers.stop_writing.clone());
        watchers.writers.push(sim.spawn(CLIENTS[0], |_| async move {
            stop.run_until_cancelled(read_near(cache, &written)).await.unwrap_or(())
        }));
        watchers
    }

    pub fn stop_writing(&mut self, sim: &mut Sim) {
        self.stop_writing.cancel();
        self.writers.drain(..).for_each(|writer| sim.wait(writer));
    }

    /// Only the feeds of the `lost` groups may have ended.
    pub fn check_at_rest(&self, sim: &mut Sim, lost: &[String]) {
        let is_equal = |(_, replay): &(Watched, Arc<Mutex<Replay>>), rows: &Vec<Row>| {
            let mut replayed = Vec::from_iter(replay.lock().rows.values().cloned());
            replayed.sort();
            replayed == *rows
        };
        let scans: Vec<_> = self
            .replays
            .iter()
            .map(|&(watched, _)| {
                sim.run(|grid| async move { scan(grid.untyped(watched.cache).await?, watched).await }).unwrap()
            })
            .collect();
        // Long enough for a position, so that a change too many would be in the replay too.
        sim.pass(Duration::from_secs(1));
        let deadline = sim.now + Duration::from_secs(30);
        sim.pass_until(|sim| {
            sim.now > deadline || self.replays.iter().zip(&scans).all(|(replay, rows)| is_equal(replay, rows))
        });
        let map = sim.grid(CLIENTS[0]).map();
        for (pair @ (watched, replay), rows) in self.replays.iter().zip(&scans) {
            assert!(is_equal(pair, rows), "{watched:?} replays to {:?}, and holds {rows:?}", replay.lock().rows);
            let group = &map.groups[&map.cache_named(watched.cache).unwrap().group].name;
            if !lost.contains(group) {
                assert_eq!(replay.lock().endings, 0, "the feed of {watched:?} ended, though nothing was lost");
                if watched.cache == RISING {
                    check_each_once(*watched, &replay.lock().puts, &self.written.lock());
                }
            }
        }
    }
}

/// Each key's puts are those that were acknowledged and some that were tried, once each and in order.
fn check_each_once(watched: Watched, puts: &[Row], written: &Written) {
    for (id, tried) in written {
        let seen: Vec<i64> =
            puts.iter().filter(|row| row[0] == id.to_string()).map(|row| row[1].parse().unwrap()).collect();
        let tried = tried.iter().filter(|(value, _)| !watched.filtered || value % 3 != 0);
        // A put that was given up on may land after a later one.
        let (acknowledged, unknown): (Vec<_>, Vec<_>) = tried.partition(|(_, acknowledged)| acknowledged.is_some());
        let is_unknown = |value: &&i64| unknown.iter().any(|(other, _)| other == *value);
        let is_once = |value: &i64| seen.iter().filter(|other| *other == value).count() == 1;
        let is_exact = seen.iter().filter(|value| !is_unknown(value)).eq(acknowledged.iter().map(|(value, _)| value));
        assert!(
            is_exact && seen.iter().all(is_once),
            "{watched:?} gave {seen:?} for {id}, which had {:?}",
            written[id]
        );
    }
}

/// Follows a feed for ever. Now and then it dies, and goes on from the text of its last position.
async fn watch(cache: UntypedCache, watched: Watched, replay: &Mutex<Replay>, mut random: fastrand::Rng) {
    loop {
        let Err(error) = watch_once(&cache, watched, replay, &mut random).await else { continue };
        journal::note(format_args!("op watch {} failed: {error}", watched.cache));
        if error.kind() != ErrorKind::Unavailable {
            assert!(error.message().contains("has ended"), "a watcher failed as {:?}: {error}", error.kind());
            let replay = &mut *replay.lock();
            *replay = Replay { endings: replay.endings + 1, ..Replay::default() };
        }
        sleep(Duration::from_millis(300)).await;
    }
}

async fn watch_once(
    cache: &UntypedCache,
    watched: Watched,
    replay: &Mutex<Replay>,
    random: &mut fastrand::Rng,
) -> Result<()> {
    let position = replay.lock().position.as_ref().map(|position| position.to_string().parse().unwrap());
    let watch = position.map_or_else(|| cache.watch().initial(), |position| cache.watch().from(position));
    let mut events = if watched.filtered { watch.filter(FILTER) } else { watch }.start().await?;
    let mut unconfirmed = Vec::new();
    while let Some(event) = events.try_next().await? {
        match event {
            UntypedEvent::Changes(changed) => unconfirmed.extend(changed.effects.into_iter().zip(texts(&changed.rows))),
            UntypedEvent::Position(position) => {
                let replay = &mut *replay.lock();
                unconfirmed.drain(..).for_each(|(effect, row)| replay.apply(cache, effect, row));
                replay.position = Some(position);
            }
        }
        if random.u8(..24) == 0 {
            break;
        }
    }
    Ok(())
}

impl Replay {
    fn apply(&mut self, cache: &UntypedCache, effect: Effect, row: Row) {
        let key = cache.schema().key.iter().map(|&at| row[usize::from(at)].clone()).collect();
        if effect == Effect::Put {
            self.puts.push(row.clone());
            self.rows.insert(key, row);
        } else {
            assert_eq!(
                self.rows.remove(&key),
                Some(row),
                "a removal in `{}` lacks the last row",
                cache.definition().name
            );
        }
    }
}

/// Puts one of its keys, or all of them in a transaction over several partitions.
async fn write(
    table: Table,
    writer: i64,
    written: &Mutex<Written>,
    stop: &CancellationToken,
    mut random: fastrand::Rng,
) {
    let (first, mut value) = (writer * KEYS_EACH, 0);
    while stop.run_until_cancelled(sleep(Duration::from_millis(random.u64(..500)))).await.is_some() {
        value += 1;
        let one = first + random.i64(0..KEYS_EACH);
        let ids = if random.bool() { one..one + 1 } else { first..first + KEYS_EACH };
        let outcome = table.write(ChangeKind::Put, &Vec::from_iter(ids.clone().map(|id| [id, value]))).await;
        if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable) {
            let acknowledged = outcome.is_ok().then(Instant::now);
            ids.for_each(|id| written.lock().entry(id).or_default().push((value, acknowledged)));
        }
    }
}

/// Whatever it answers has every write that was acknowledged longer ago than its age.
async fn read_near(cache: Cache<Number>, written: &Mutex<Written>) {
    let Ok(near) = cache.near(NEAR_AGE_MAX).open().await else { return };
    // A recovery goes back to older rows, and comes only once the writers have stopped.
    loop {
        sleep(Duration::from_millis(50)).await;
        for (&id, tried) in written.lock().iter() {
            let (age, got) = (near.age(), near.get(id));
            assert_eq!(got.is_ok(), age <= NEAR_AGE_MAX, "a near cache that is {age:?} old");
            let due =
                tried.iter().rev().find(|(_, at)| at.is_some_and(|at| at.elapsed() > age)).map(|(value, _)| *value);
            if let Ok(got) = got.map(|row| row.map(|row| row.value)) {
                let is_late = tried.iter().any(|&(value, at)| at.is_none() && Some(value) == got);
                assert!(
                    got >= due || is_late,
                    "a near cache that is {age:?} old has {got:?} for {id}, and not {due:?}"
                );
            }
        }
    }
}

async fn scan(cache: UntypedCache, watched: Watched) -> Result<Vec<Row>> {
    let batches: Vec<Batch> = cache.scan(&cache.schema().all()).try_collect().await?;
    let passes = |row: &Row| !watched.filtered || row[1].parse::<i64>().unwrap() % 3 != 0;
    let mut rows: Vec<Row> = batches.iter().flat_map(texts).filter(passes).collect();
    rows.sort();
    Ok(rows)
}

fn texts(rows: &Batch) -> Vec<Row> {
    (0..rows.len()).map(|row| rows.row(row).iter().map(ToString::to_string).collect()).collect()
}
