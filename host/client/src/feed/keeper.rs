//! Keeps a near cache's copy new, and knows its age.
//!
//! The age needs no common clock. The keeper notes its own time, and asks the primaries for their newest changes, which
//! they tell only under a lease. Once it has applied those, the copy has every write that was acknowledged by then.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use parking_lot::RwLock;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use wasmgrid_model::{Effect, Error, ErrorKind, Result};
use wasmgrid_net::message::{FeedRequest, Watched};
use wasmgrid_record::{ValueRef, cells};

use super::reader::{Places, ask_places};
use super::{ChangedRows, Position, UntypedEvent, Watch};
use crate::UntypedCache;

/// Answers that wait for a feed that is behind.
const UNREACHED_MAX: usize = 64;
/// The pause after a failure doubles between these.
const RETRY_DELAY_MIN: Duration = Duration::from_millis(10);
const RETRY_DELAY_MAX: Duration = Duration::from_secs(2);
/// Gets wait for no more changes than this.
const ROWS_PER_LOCK: usize = 256;

pub(super) struct Keeper {
    pub cache: UntypedCache,
    /// The columns of the caller's fields.
    pub fields: Vec<u16>,
    pub filter: Option<String>,
    pub probe_gap: Duration,
    pub shared: Arc<Shared>,
}

/// What a keeper shares with the handles to its copy.
pub(super) struct Shared {
    pub copy: RwLock<Local>,
    /// Tells of each change of the copy's age or fault.
    pub changed: Notify,
    /// Calls for a probe before it is due.
    pub hurry: Notify,
}

pub(super) struct Local {
    pub rows: Rows,
    /// It has every write that was acknowledged by then.
    pub fresh_at: Instant,
    /// If rows expire: the cluster's time in microseconds, and when that was heard.
    time: Option<(i64, Instant)>,
    /// What last kept it from following the feed, if that has not been mended.
    pub fault: Option<Error>,
    /// Why it never will again.
    pub end: Option<Error>,
}

/// By the cells of its key, when each row expires, and the cells of its fields.
type Rows = HashMap<Box<[u8]>, (i64, Box<[u8]>)>;

/// A feed that goes on from the copy.
pub(super) struct Following {
    events: BoxStream<'static, Result<UntypedEvent>>,
    position: Position,
    /// The one that the cache had when the copy was fetched.
    expire_column: Option<u16>,
}

impl Shared {
    pub fn new() -> Arc<Self> {
        let copy =
            RwLock::new(Local { rows: Rows::new(), fresh_at: Instant::now(), time: None, fault: None, end: None });
        Arc::new(Self { copy, changed: Notify::new(), hurry: Notify::new() })
    }

    fn change(&self, change: impl FnOnce(&mut Local)) {
        change(&mut self.copy.write());
        self.changed.notify_waiters();
    }
}

impl Local {
    /// The time at or before which a row has expired, though the feed may tell of that only later.
    #[inline]
    pub fn horizon(&self, now: Instant) -> Option<i64> {
        self.time.map(|(micros, heard)| micros.saturating_add(now.saturating_duration_since(heard).as_micros() as i64))
    }
}

impl Keeper {
    /// Ends only once the cache, or a column that it needs, has been dropped.
    pub async fn run(self, mut following: Following) {
        loop {
            let (mut fault, mut delay) = (self.follow(&mut following).await, RETRY_DELAY_MIN);
            loop {
                let may_resume = fault.kind() == ErrorKind::Unavailable;
                self.shared.change(|copy| copy.fault = Some(fault));
                sleep(delay).await;
                delay = RETRY_DELAY_MAX.min(2 * delay);
                let started = if may_resume {
                    let watch = self.watch(following.expire_column).from(following.position.clone());
                    watch.start().await.map(|events| following.events = events)
                } else {
                    self.fetch().await.map(|fetched| following = fetched)
                };
                match started {
                    Ok(()) => break,
                    Err(error) if !may_resume && error.kind() == ErrorKind::NotFound => {
                        return self.shared.change(|copy| copy.end = Some(error));
                    }
                    Err(error) => fault = error,
                }
            }
            self.shared.change(|copy| copy.fault = None);
        }
    }

    /// Puts a snapshot in the place of the copy, once it is whole.
    pub async fn fetch(&self) -> Result<Following> {
        let (began, mut rows) = (Instant::now(), Rows::new());
        let expire_column = self.cache.grid.refresh().await?.cache(self.cache.definition().id)?.expire_column;
        let mut events = self.watch(expire_column).initial().start().await?;
        loop {
            match events.try_next().await?.ok_or_else(ended)? {
                UntypedEvent::Changes(changed) => {
                    self.apply(&changed, 0..changed.effects.len(), expire_column, &mut rows)
                }
                UntypedEvent::Position(position) => {
                    self.shared.change(|copy| {
                        // The old rows are freed outside the lock.
                        std::mem::swap(&mut copy.rows, &mut rows);
                        copy.fresh_at = began;
                    });
                    return Ok(Following { events, position, expire_column });
                }
            }
        }
    }

    fn watch(&self, expire_column: Option<u16>) -> Watch<UntypedCache> {
        let others = self.cache.schema().key.iter().chain(&expire_column).filter(|at| !self.fields.contains(at));
        let columns: Vec<u16> = self.fields.iter().chain(others).copied().collect();
        let mut watch = self.cache.watch().columns(&columns).frequent_positions();
        watch.options.filter = self.filter.clone();
        watch
    }

    /// Applies the feed and confirms the copy's age, until the feed fails.
    async fn follow(&self, Following { events, position, expire_column }: &mut Following) -> Error {
        let (mut probes, mut unreached) = (std::pin::pin!(self.probes(position.generation)), VecDeque::new());
        loop {
            tokio::select! {
                biased;
                Some((asked, Places { entries, expiry })) = probes.next(), if unreached.len() < UNREACHED_MAX => {
                    if expiry.map(|(column, _)| column) != *expire_column {
                        return Error::refused("the cache's expiry column has changed");
                    }
                    let (now, copy) = (Instant::now(), &mut *self.shared.copy.write());
                    // It never goes back, so no row returns.
                    copy.time = expiry.map(|(_, time)| (copy.horizon(now).map_or(time, |old| old.max(time)), now));
                    unreached.push_back((asked, entries));
                }
                event = events.next() => match event.unwrap_or_else(|| Err(ended())) {
                    Ok(UntypedEvent::Position(reached)) => *position = reached,
                    Ok(UntypedEvent::Changes(changed)) => {
                        for start in (0..changed.effects.len()).step_by(ROWS_PER_LOCK) {
                            let some = start..changed.effects.len().min(start + ROWS_PER_LOCK);
                            self.apply(&changed, some, *expire_column, &mut self.shared.copy.write().rows);
                        }
                    }
                    Err(error) => return error,
                },
            }
            let is_reached =
                |(_, newest): &mut (Instant, Vec<u64>)| newest.iter().zip(&position.entries).all(|(a, b)| a <= b);
            while let Some((asked, _)) = unreached.pop_front_if(is_reached) {
                self.shared.change(|copy| copy.fresh_at = asked);
            }
        }
    }

    /// When each probe left, and each partition's newest change. One that fails is left out: the feed tells why.
    fn probes(&self, generation: u32) -> impl Stream<Item = (Instant, Places)> {
        let columns = Some(self.cache.schema().key.clone());
        let watched = Watched { cache: self.cache.definition().id, generation, columns, filter: None };
        stream::repeat(watched).filter_map(move |watched| async move {
            let _ = timeout(self.probe_gap, self.shared.hurry.notified()).await;
            let request = move |partitions| FeedRequest::Newest { watched: watched.clone(), partitions };
            Some((Instant::now(), ask_places(&self.cache.grid.router, &self.cache, request).await.ok()?))
        })
    }

    fn apply(&self, changed: &ChangedRows, some: Range<usize>, expire_column: Option<u16>, rows: &mut Rows) {
        let column = |at: u16| Some(&changed.rows.columns[changed.columns.iter().position(|&other| other == at)?]);
        let key = Vec::from_iter(self.cache.schema().key.iter().filter_map(|&at| column(at)));
        let (expiries, mut packed) = (expire_column.and_then(column), Vec::new());
        for row in some {
            packed.clear();
            key.iter().for_each(|column| cells::push(&mut packed, column.get(row)));
            if changed.effects[row] != Effect::Put {
                rows.remove(&packed[..]);
                continue;
            }
            let expiry = match expiries.map(|column| column.get(row)) {
                Some(ValueRef::Timestamp(time)) => time.micros(),
                _ => i64::MAX,
            };
            let key_bytes = packed.len();
            changed.rows.columns[..self.fields.len()]
                .iter()
                .for_each(|column| cells::push(&mut packed, column.get(row)));
            rows.insert(packed[..key_bytes].into(), (expiry, packed[key_bytes..].into()));
        }
    }
}

fn ended() -> Error {
    Error::unavailable("the feed has ended")
}
