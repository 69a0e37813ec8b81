//! A local copy of a cache, which follows its feed.
//!
//! Its age needs no common clock. It notes its own time, and asks the primaries for their newest changes, which they
//! tell only under a lease. Once it has applied those, it has every write that was acknowledged by the time noted.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use parking_lot::RwLock;
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use wasmgrid_model::{Effect, Error, ErrorKind, Result};
use wasmgrid_net::message::{FeedRequest, Watched};
use wasmgrid_record::{Key, cells};

use super::reader::ask_places;
use super::{ChangedRows, Position, UntypedEvent};
use crate::{Cache, CacheRow, UntypedCache};

/// A copy is confirmed this many times within the age that is allowed, but between these bounds.
const PROBES_PER_AGE: u32 = 4;
const PROBE_GAP_MIN: Duration = Duration::from_millis(1);
const PROBE_GAP_MAX: Duration = Duration::from_secs(1);
/// Answers that wait for a feed that is behind.
const UNREACHED_MAX: usize = 64;
/// The pause after a failure doubles between these.
const RETRY_DELAY_MIN: Duration = Duration::from_millis(10);
const RETRY_DELAY_MAX: Duration = Duration::from_secs(2);
/// Gets wait for no more changes than this.
const ROWS_PER_LOCK: usize = 256;

/// What to copy of a cache. It does nothing until [`open`](Near::open).
#[must_use = "nothing is copied until `open`"]
pub struct Near<T> {
    cache: Cache<T>,
    max_age: Duration,
    filter: Option<String>,
}

/// A copy of a cache, or of the rows that match a filter, in this process. Clones share it.
///
/// A get makes no round trip. It has every write that was acknowledged longer ago than the age that is allowed, or it
/// fails. A task keeps the copy new until the last clone is dropped, and fetches it afresh if its feed ends.
pub struct NearCache<T> {
    cache: Cache<T>,
    max_age: Duration,
    shared: Arc<Shared>,
    _task: Arc<Task>,
}

struct Shared {
    copy: RwLock<Local>,
    /// Tells of each change of the copy's age or fault.
    changed: Notify,
    /// Calls for a probe before it is due.
    hurry: Notify,
}

struct Local {
    rows: Rows,
    /// It has every write that was acknowledged by then.
    fresh_at: Instant,
    /// What last kept it from following the feed, if that has not been mended.
    fault: Option<Error>,
}

/// The cells of each row, by those of its key.
type Rows = HashMap<Box<[u8]>, Box<[u8]>>;

struct Task(AbortHandle);

/// Keeps a copy new.
struct Keeper {
    cache: UntypedCache,
    /// Those of the fields, then any others of the key.
    columns: Vec<u16>,
    fields: usize,
    filter: Option<String>,
    probe_gap: Duration,
    shared: Arc<Shared>,
}

type Events = BoxStream<'static, Result<UntypedEvent>>;

impl<T: CacheRow> Cache<T> {
    /// A [`NearCache`] that answers from a copy at most this old. The cache must keep its changes.
    pub fn near(&self, max_age: Duration) -> Near<T> {
        Near { cache: self.clone(), max_age, filter: None }
    }
}

impl<T: CacheRow> Near<T> {
    /// Only the rows for which this condition in SQL is true. A get finds no others.
    pub fn filter(mut self, condition: impl Into<String>) -> Self {
        self.filter = Some(condition.into());
        self
    }

    /// Copies the rows, and returns once the copy has caught up.
    pub async fn open(self) -> Result<NearCache<T>> {
        let (Self { cache, max_age, filter }, mut columns) = (self, Vec::new());
        let (untyped, fields) = (cache.untyped().clone(), cache.columns().len());
        if untyped.schema().has_hidden_key() {
            let name = &untyped.definition().name;
            return Err(Error::refused(format!("`{name}` has no key to get rows by; give it one, or watch it")));
        }
        columns.extend(cache.columns());
        columns.extend(untyped.schema().key.iter().filter(|at| !cache.columns().contains(at)));
        let copy = RwLock::new(Local { rows: Rows::new(), fresh_at: Instant::now(), fault: None });
        let shared = Arc::new(Shared { copy, changed: Notify::new(), hurry: Notify::new() });
        let probe_gap = (max_age / PROBES_PER_AGE).clamp(PROBE_GAP_MIN, PROBE_GAP_MAX);
        let keeper = Keeper { cache: untyped, columns, fields, filter, probe_gap, shared: shared.clone() };
        let fetched = keeper.fetch().await?;
        let task = Arc::new(Task(tokio::spawn(keeper.run(fetched)).abort_handle()));
        let near = NearCache { cache, max_age, shared, _task: task };
        near.sync().await.map(|()| near)
    }
}

impl<T: CacheRow> NearCache<T> {
    /// The row with this key, if the copy has one. It fails with [`ErrorKind::Unavailable`] if the copy is too old.
    pub fn get(&self, key: impl Key) -> Result<Option<T>> {
        let (key, copy) = (self.cache.untyped().pack_key(&key)?, self.shared.copy.read());
        self.check(&copy)?;
        let read = |row: &[u8]| T::from_cells(&mut cells::Reader::new(row)).map_err(|error| self.cache.misread(error));
        copy.rows.get(&key[..]).map(|row| read(row)).transpose()
    }

    /// How many rows the copy holds. It fails as [`get`](Self::get) does.
    pub fn len(&self) -> Result<u64> {
        let copy = self.shared.copy.read();
        self.check(&copy).map(|()| copy.rows.len() as u64)
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.len()? == 0)
    }

    /// The copy has every write that was acknowledged longer ago than this, and usually all but the last few.
    pub fn age(&self) -> Duration {
        self.shared.copy.read().fresh_at.elapsed()
    }

    /// The same copy, for a caller who allows another age. It is confirmed no more often than before.
    pub fn with_max_age(&self, max_age: Duration) -> Self {
        Self { max_age, ..self.clone() }
    }

    /// Waits until the copy has every write acknowledged before this call, such as the caller's own.
    pub async fn sync(&self) -> Result<()> {
        let (called, limit) = (Instant::now(), self.cache.untyped().grid.timeout());
        loop {
            let changed = self.shared.changed.notified();
            {
                let copy = self.shared.copy.read();
                // A clock may not have moved since a probe that left before the call.
                if copy.fresh_at > called {
                    return Ok(());
                }
                copy.check_alive()?;
            }
            self.shared.hurry.notify_one();
            if timeout_at(called + limit, changed).await.is_err() {
                return Err(self.behind(&self.shared.copy.read(), format!("has not caught up in {limit:?}")));
            }
        }
    }

    #[inline]
    fn check(&self, copy: &Local) -> Result<()> {
        copy.check_alive()?;
        match copy.fresh_at.elapsed() {
            age if age > self.max_age => {
                Err(self.behind(copy, format!("is {age:.1?} old, past its {:?}", self.max_age)))
            }
            _ => Ok(()),
        }
    }

    #[cold]
    fn behind(&self, copy: &Local, state: String) -> Error {
        let name = &self.cache.untyped().definition().name;
        let cause = copy.fault.as_ref().map_or("check `wasmgrid status`", Error::message);
        Error::unavailable(format!("the near cache of `{name}` {state}; get from the cache itself, or wait: {cause}"))
    }
}

impl Local {
    /// Refuses once the cache has been dropped.
    #[inline]
    fn check_alive(&self) -> Result<()> {
        self.fault.as_ref().filter(|fault| fault.kind() == ErrorKind::NotFound).cloned().map_or(Ok(()), Err)
    }
}

impl Keeper {
    async fn run(self, (mut events, mut position): (Events, Position)) {
        loop {
            let (mut fault, mut delay) = (self.follow(events, &mut position).await, RETRY_DELAY_MIN);
            (events, position) = loop {
                let kind = fault.kind();
                self.change(|copy| copy.fault = Some(fault));
                if kind == ErrorKind::NotFound {
                    return;
                }
                sleep(delay).await;
                delay = RETRY_DELAY_MAX.min(2 * delay);
                let started = match kind {
                    ErrorKind::Unavailable => {
                        self.watch().from(position.clone()).start().await.map(|events| (events, position.clone()))
                    }
                    _ => self.fetch().await,
                };
                match started {
                    Ok(started) => break started,
                    Err(error) => fault = error,
                }
            };
            self.change(|copy| copy.fault = None);
        }
    }

    fn watch(&self) -> super::Watch<UntypedCache> {
        let mut watch = self.cache.watch().columns(&self.columns).frequent_positions();
        watch.options.filter = self.filter.clone();
        watch
    }

    /// Puts a snapshot in the place of the copy, once it is whole. Gives the feed that goes on from there.
    async fn fetch(&self) -> Result<(Events, Position)> {
        let (began, mut rows) = (Instant::now(), Rows::new());
        let mut events = self.watch().initial().start().await?;
        loop {
            match events.try_next().await?.ok_or_else(ended)? {
                UntypedEvent::Changes(changed) => self.apply(&changed, 0..changed.effects.len(), &mut rows),
                UntypedEvent::Position(position) => {
                    // The old rows are freed outside the lock.
                    self.change(|copy| (std::mem::swap(&mut copy.rows, &mut rows), copy.fresh_at = began).0);
                    return Ok((events, position));
                }
            }
        }
    }

    /// Applies the feed and confirms the copy's age, until the feed fails.
    async fn follow(&self, mut events: Events, position: &mut Position) -> Error {
        let (mut probes, mut unreached) = (std::pin::pin!(self.probes(position.generation)), VecDeque::new());
        loop {
            tokio::select! {
                biased;
                Some(probe) = probes.next(), if unreached.len() < UNREACHED_MAX => unreached.extend(probe),
                event = events.next() => match event.unwrap_or_else(|| Err(ended())) {
                    Ok(UntypedEvent::Position(reached)) => *position = reached,
                    Ok(UntypedEvent::Changes(changed)) => {
                        for start in (0..changed.effects.len()).step_by(ROWS_PER_LOCK) {
                            let some = start..changed.effects.len().min(start + ROWS_PER_LOCK);
                            self.apply(&changed, some, &mut self.shared.copy.write().rows);
                        }
                    }
                    Err(error) => return error,
                },
            }
            let is_reached =
                |(_, newest): &mut (Instant, Vec<u64>)| newest.iter().zip(&position.entries).all(|(a, b)| a <= b);
            while let Some((asked, _)) = unreached.pop_front_if(is_reached) {
                self.change(|copy| copy.fresh_at = asked);
            }
        }
    }

    /// When each probe left, and each partition's newest change. One that fails gives nothing: the feed tells why.
    fn probes(&self, generation: u32) -> impl futures::Stream<Item = Option<(Instant, Vec<u64>)>> {
        let columns = Some(self.cache.schema().key.clone());
        let watched = Watched { cache: self.cache.definition().id, generation, columns, filter: None };
        stream::repeat(watched).then(async |watched| {
            let _ = timeout(self.probe_gap, self.shared.hurry.notified()).await;
            let (asked, request) =
                (Instant::now(), move |partitions| FeedRequest::Newest { watched: watched.clone(), partitions });
            Some((asked, ask_places(&self.cache.grid.router, &self.cache, request).await.ok()?))
        })
    }

    fn apply(&self, changed: &ChangedRows, some: std::ops::Range<usize>, rows: &mut Rows) {
        let place = |at: &u16| self.columns.iter().position(|column| column == at);
        let (cells, key) = (&changed.rows.columns, Vec::from_iter(self.cache.schema().key.iter().filter_map(place)));
        let mut packed = Vec::new();
        for row in some {
            packed.clear();
            key.iter().for_each(|&at| cells::push(&mut packed, cells[at].get(row)));
            if changed.effects[row] != Effect::Put {
                rows.remove(&packed[..]);
                continue;
            }
            let key_bytes = packed.len();
            cells[..self.fields].iter().for_each(|column| cells::push(&mut packed, column.get(row)));
            rows.insert(packed[..key_bytes].into(), packed[key_bytes..].into());
        }
    }

    fn change(&self, change: impl FnOnce(&mut Local)) {
        change(&mut self.shared.copy.write());
        self.shared.changed.notify_waiters();
    }
}

impl<T> Clone for NearCache<T> {
    fn clone(&self) -> Self {
        Self {
            cache: self.cache.clone(),
            max_age: self.max_age,
            shared: self.shared.clone(),
            _task: self._task.clone(),
        }
    }
}

impl<T> fmt::Debug for NearCache<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NearCache").field("cache", &self.cache).field("max_age", &self.max_age).finish()
    }
}

impl<T> fmt::Debug for Near<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Near").field("cache", &self.cache).field("filter", &self.filter).finish()
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

fn ended() -> Error {
    Error::unavailable("the feed has ended")
}
