//! One trigger's task in one partition. It takes the keys that are due a *lot* at a time: in one turn it runs the job for
//! each, and one entry commits all their writes.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};
use wasmgrid_cluster::{Agenda, Turn};
use wasmgrid_model::{CacheId, Change, Definition, Error, PartitionId, Result, Retry, Trigger, let_others_run};
use wasmgrid_net::message::{Backlog, CallId};
use wasmgrid_record::{Value, cells};
use wasmgrid_store::{Cursor, Rows};

use super::Crew;
use super::runs::{Runs, merge};
use crate::jobs::Shared;

/// A lot ends at this many keys, once its runs have taken this long, or with this much written.
const LOT_KEYS_MAX: usize = 128;
const LOT_TIME: Duration = Duration::from_millis(2);
const LOT_BYTES: usize = 256 << 10;
/// A small lot waits this long for more. Those of all partitions then set out together, and share a message and a sync.
const LINGER: Duration = Duration::from_millis(1);
/// The wait for a turn. For a lone key it doubles, up to the most, until the key is had.
const PATIENCE_MIN: Duration = Duration::from_millis(50);
const PATIENCE_MAX: Duration = Duration::from_millis(3200);
/// The pause after a failure. It doubles while keys go on failing.
const PAUSE_MIN: Duration = Duration::from_millis(100);
const PAUSE_MAX: Duration = Duration::from_secs(2);
/// The pause after failing keys is longer by this many times what they took.
const PAUSE_TIMES: u32 = 4;
/// The rows from before the trigger whose keys are made due at a time, once fewer than this are pending.
const LISTED_MAX: usize = 2048;

pub(super) struct Worker {
    shared: Arc<Shared>,
    crew: Arc<Crew>,
    trigger: u32,
    at: PartitionId,
    /// The rows from before the trigger that it has yet to list.
    unlisted: Option<Cursor>,
    /// For the pending keys, and for the failing ones.
    rounds: [Round; 2],
    retries: Retries,
}

/// Its way round some keys, so that each has its turn.
struct Round {
    last: Value,
    lot_keys: usize,
    patience: Duration,
}

struct Retries {
    failing: u64,
    due: Instant,
    pause: Duration,
}

/// What the runs of a lot came to.
#[derive(Default)]
struct Ran {
    /// How many of its keys were tried.
    tried: usize,
    /// Those that succeeded, as cells.
    keys: Vec<u8>,
    changes: Vec<Change>,
    /// Caches that the last run wrote, and that the catalog must first be told of.
    undeclared: Vec<CacheId>,
}

impl Worker {
    pub fn new(shared: Arc<Shared>, crew: Arc<Crew>, trigger: u32, at: PartitionId) -> Self {
        let rounds = [(); 2].map(|()| Round { last: Value::Null, lot_keys: LOT_KEYS_MAX, patience: PATIENCE_MIN });
        let retries = Retries { failing: 0, due: Instant::now(), pause: PAUSE_MIN };
        Self { shared, crew, trigger, at, unlisted: None, rounds, retries }
    }

    pub async fn work(mut self) {
        let shared = self.shared.clone();
        let agenda = shared.services.cluster.agenda(self.at, self.trigger);
        loop {
            if let Err(error) = self.step(&agenda).await {
                tracing::debug!(%error, "a trigger is held up");
                sleep(PAUSE_MIN).await;
            }
        }
    }

    async fn step(&mut self, agenda: &Agenda<'_>) -> Result<()> {
        let Backlog { is_starting, pending, failing, .. } = agenda.backlog().await?;
        if is_starting && pending < LISTED_MAX as u64 {
            return self.list_more(agenda).await;
        }
        if self.retries.are_due(failing) {
            let began = Instant::now();
            self.run_lot(agenda, true).await?;
            self.retries.put_off(began.elapsed());
            if pending == 0 {
                return Ok(());
            }
        }
        match pending as usize {
            0 if failing == 0 => {
                self.rounds[0].patience = PATIENCE_MIN;
                return agenda.when_pending().await;
            }
            0 => return timeout_at(self.retries.due, agenda.when_pending()).await.unwrap_or(Ok(())),
            1..LOT_KEYS_MAX => sleep(LINGER).await,
            _ => let_others_run().await,
        }
        self.run_lot(agenda, false).await
    }

    async fn list_more(&mut self, agenda: &Agenda<'_>) -> Result<()> {
        let mut cursor = match self.unlisted.take() {
            Some(cursor) => cursor,
            None => {
                let (rows, map) = (agenda.rows_so_far().await?, self.shared.services.cluster.map());
                let cache = rows.cache(map.trigger(self.trigger)?.cache)?;
                rows.scan(cache.id, &[cache.schema.affinity], Rows::Grouped)?
            }
        };
        let (mut rows, mut keys) = (cursor.batch(), Vec::new());
        let more = cursor.fill(&mut rows, LISTED_MAX);
        let column = &rows.columns[0];
        let starts = (0..column.len()).filter(|&row| row == 0 || column.get(row) != column.get(row - 1));
        starts.for_each(|row| cells::push(&mut keys, column.get(row)));
        // Tried until it commits, since starting over would run the job again for every key before these.
        while agenda.list(keys.clone(), !more).await.is_err() {
            sleep(PAUSE_MIN).await;
        }
        self.unlisted = more.then_some(cursor);
        Ok(())
    }

    async fn run_lot(&mut self, agenda: &Agenda<'_>, failing: bool) -> Result<()> {
        let (shared, round) = (&*self.shared, &mut self.rounds[usize::from(failing)]);
        let map = shared.services.cluster.map();
        let trigger = map.trigger(self.trigger)?;
        let module = shared.kept(map.deployment(trigger.deployment)?.module).await?;
        let running = self.crew.running.acquire().await;
        let keys = agenda.next(failing, round.last.as_ref(), round.lot_keys).await?;
        let Some(turn) = round.take_turn(agenda, trigger, &keys).await? else { return Ok(()) };
        let runs = Runs::start(shared, module, trigger, self.at, turn.snapshot()).await?;
        let ran = run_each(shared, &runs, agenda, trigger, &keys).await?;
        drop(running);
        if !ran.undeclared.is_empty() {
            drop((turn, runs));
            return declare(shared, &self.crew, trigger.id, ran.undeclared).await;
        }
        let stamp_max = runs.node.stamp_max(|| turn.next_stamp()).await?;
        drop(runs);
        let committed =
            if ran.keys.is_empty() { Ok(()) } else { turn.up_to(stamp_max).commit(ran.changes, ran.keys).await };
        match committed {
            Err(error) if error.retry() != Retry::No => return Err(error),
            // Which key's writes are refused shows when each goes alone.
            Err(_) if ran.tried > 1 => round.lot_keys = 1,
            committed => {
                if let Err(error) = committed {
                    agenda.set_aside(keys[0].as_ref(), &error).await?;
                }
                round.pass(&keys, ran.tried);
            }
        }
        Ok(())
    }
}

impl Round {
    /// None if there are no keys, or another writer holds on to one. The others must not wait long behind that.
    async fn take_turn(&mut self, agenda: &Agenda<'_>, trigger: &Trigger, keys: &[Value]) -> Result<Option<Turn>> {
        let patience = match keys {
            [] => return Ok(None),
            [_] => self.patience,
            _ => PATIENCE_MIN,
        };
        if let Ok(turn) = timeout(patience, agenda.begin(keys, &format!("trigger `{}`", trigger.name))).await {
            return turn.map(Some);
        }
        if let [held] = keys {
            (self.last, self.patience) = (held.clone(), PATIENCE_MAX.min(2 * patience));
        }
        self.lot_keys = 1;
        Ok(None)
    }

    /// Goes on past the first of a lot's keys.
    fn pass(&mut self, keys: &[Value], tried: usize) {
        self.last = keys[tried - 1].clone();
        self.lot_keys = LOT_KEYS_MAX.min(2 * if tried < keys.len() { tried } else { self.lot_keys });
    }
}

impl Retries {
    /// Whether it is time to try failing keys again, now that there are this many.
    fn are_due(&mut self, failing: u64) -> bool {
        let now = Instant::now();
        match std::mem::replace(&mut self.failing, failing) {
            0 => (self.due, self.pause) = (now + PAUSE_MIN, PAUSE_MIN),
            // The cause may have gone.
            before if failing < before => (self.due, self.pause) = (now, PAUSE_MIN),
            _ => {}
        }
        failing > 0 && now >= self.due
    }

    fn put_off(&mut self, took: Duration) {
        self.pause = PAUSE_MAX.min(2 * self.pause);
        self.due = Instant::now() + self.pause + PAUSE_TIMES * took;
    }
}

/// Runs the job for the first of these keys, and for more until the lot is full.
async fn run_each(
    shared: &Shared,
    runs: &Runs<'_>,
    agenda: &Agenda<'_>,
    trigger: &Trigger,
    keys: &[Value],
) -> Result<Ran> {
    let (mut ran, began, mut bytes) = (Ran::default(), Instant::now(), 0);
    let check = |changes: Vec<Change>| {
        let new: Vec<_> = changes.iter().map(|change| change.cache).filter(|id| !trigger.writes.contains(id)).collect();
        if !new.is_empty() {
            shared.services.cluster.map().trigger_writing(trigger.id, &new)?;
        }
        Ok::<_, Error>((changes, new))
    };
    for key in keys {
        ran.tried += 1;
        match runs.run(key).await.and_then(check) {
            Ok((_, undeclared)) if !undeclared.is_empty() => return Ok(Ran { undeclared, ..ran }),
            Ok((changes, _)) => {
                bytes += changes.iter().map(|change| change.rows.bytes()).sum::<usize>();
                cells::push(&mut ran.keys, key.as_ref());
                merge(&mut ran.changes, changes);
            }
            Err(error) => agenda.set_aside(key.as_ref(), &error).await?,
        }
        if bytes > LOT_BYTES || began.elapsed() > LOT_TIME {
            break;
        }
    }
    Ok(ran)
}

/// Has the catalog, which alone can rule out a circle, note that a trigger writes these caches.
async fn declare(shared: &Shared, crew: &Crew, trigger: u32, caches: Vec<CacheId>) -> Result<()> {
    let (cluster, _declaring) = (&shared.services.cluster, crew.declaring.lock().await);
    let known = cluster.map().trigger(trigger)?.clone();
    if caches.iter().all(|cache| known.writes.contains(cache)) {
        return Ok(());
    }
    cluster.membership().define(CallId::random().0, vec![Definition::TriggerWrites(trigger, caches)]).await
}
