//! A local copy of a cache, which follows its feed.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout_at};
use wasmgrid_model::{Error, Result};
use wasmgrid_record::{Key, Value, ValueError, ValueRef, cells};

use super::keeper::{Keeper, Local, Shared};
use crate::{Cache, CacheRow, UntypedCache};

/// A copy is confirmed this many times within the age that is allowed, but between these bounds.
const PROBES_PER_AGE: u32 = 4;
const PROBE_GAP_MIN: Duration = Duration::from_millis(1);
const PROBE_GAP_MAX: Duration = Duration::from_secs(1);

/// What to copy of a cache. It does nothing until [`open`](Near::open).
#[must_use = "nothing is copied until `open`"]
pub struct Near<T> {
    cache: UntypedCache,
    fields: Vec<u16>,
    read: Read<T>,
    max_age: Duration,
    filter: Option<String>,
}

/// A copy of a cache, or of the rows that match a filter, in this process. Clones share it.
///
/// A get makes no round trip. It has every write that was acknowledged longer ago than the age that is allowed, or it
/// fails. A task keeps the copy new until the last clone is dropped, and fetches it afresh if its feed ends.
pub struct NearCache<T> {
    cache: UntypedCache,
    read: Read<T>,
    max_age: Duration,
    shared: Arc<Shared>,
    _task: Arc<Task>,
}

struct Task(AbortHandle);

type Read<T> = fn(&mut cells::Reader<'_>) -> Result<T, ValueError>;

impl<T: CacheRow> Cache<T> {
    /// A [`NearCache`] that answers from a copy at most this old. The cache must keep its changes.
    pub fn near(&self, max_age: Duration) -> Near<T> {
        Near {
            cache: self.untyped().clone(),
            fields: self.columns().to_vec(),
            read: T::from_cells,
            max_age,
            filter: None,
        }
    }
}

impl UntypedCache {
    /// As [`Cache::near`]. A row has a value for each of these columns.
    pub fn near(&self, columns: &[u16], max_age: Duration) -> Near<Vec<Value>> {
        let read: Read<_> = |cells| cells.map(|cell| cell.map(ValueRef::to_value)).collect();
        Near { cache: self.clone(), fields: columns.to_vec(), read, max_age, filter: None }
    }
}

impl<T> Near<T> {
    /// Only the rows for which this condition in SQL is true. A get finds no others.
    pub fn filter(mut self, condition: impl Into<String>) -> Self {
        self.filter = Some(condition.into());
        self
    }

    /// Copies the rows, and returns once the copy has caught up.
    pub async fn open(self) -> Result<NearCache<T>> {
        let Self { cache, fields, read, max_age, filter } = self;
        let (untyped, shared) = (cache.clone(), Shared::new());
        if untyped.schema().has_hidden_key() {
            let name = &untyped.definition().name;
            return Err(Error::refused(format!("`{name}` has no key to get rows by; give it one, or watch it")));
        }
        let probe_gap = (max_age / PROBES_PER_AGE).clamp(PROBE_GAP_MIN, PROBE_GAP_MAX);
        let keeper = Keeper { cache: untyped, fields, filter, probe_gap, shared: shared.clone() };
        let fetched = keeper.fetch().await?;
        let task = Arc::new(Task(tokio::spawn(keeper.run(fetched)).abort_handle()));
        let near = NearCache { cache, read, max_age, shared, _task: task };
        near.sync().await.map(|()| near)
    }
}

impl<T> NearCache<T> {
    /// The row with this key, if the copy has one. It fails with [`Unavailable`](crate::ErrorKind::Unavailable) if the copy is too old.
    pub fn get(&self, key: impl Key) -> Result<Option<T>> {
        let (key, copy) = (self.cache.pack_key(&key)?, self.shared.copy.read());
        let horizon = self.check(&copy)?;
        let read = |row: &[u8]| (self.read)(&mut cells::Reader::new(row)).map_err(|error| self.cache.misread(error));
        copy.rows.get(&key[..]).filter(|(expiry, _)| Some(*expiry) > horizon).map(|(_, row)| read(row)).transpose()
    }

    /// How many rows the copy holds. It fails as [`get`](Self::get) does.
    pub fn len(&self) -> Result<u64> {
        let copy = self.shared.copy.read();
        let alive = |horizon| copy.rows.values().filter(|(expiry, _)| *expiry > horizon).count();
        Ok(self.check(&copy)?.map_or(copy.rows.len(), alive) as u64)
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
        let (called, limit) = (Instant::now(), self.cache.grid.timeout());
        loop {
            let changed = self.shared.changed.notified();
            {
                let copy = self.shared.copy.read();
                // A clock may not have moved since a probe that left before the call.
                if copy.fresh_at > called {
                    return Ok(());
                }
                copy.end.clone().map_or(Ok(()), Err)?;
            }
            self.shared.hurry.notify_one();
            if timeout_at(called + limit, changed).await.is_err() {
                return Err(self.behind(&self.shared.copy.read(), format!("has not caught up in {limit:?}")));
            }
        }
    }

    /// Refuses a copy that is too old. Otherwise gives the time by which its rows expire, if they do.
    #[inline]
    fn check(&self, copy: &Local) -> Result<Option<i64>> {
        let now = Instant::now();
        match (&copy.end, now - copy.fresh_at) {
            (Some(end), _) => Err(end.clone()),
            (None, age) if age > self.max_age => {
                Err(self.behind(copy, format!("is {age:.1?} old, past its {:?}", self.max_age)))
            }
            _ => Ok(copy.horizon(now)),
        }
    }

    #[cold]
    fn behind(&self, copy: &Local, state: String) -> Error {
        let name = &self.cache.definition().name;
        let cause = copy.fault.as_ref().map_or("check `wasmgrid status`", Error::message);
        Error::unavailable(format!("the near cache of `{name}` {state}; get from the cache itself, or wait: {cause}"))
    }
}

impl<T> Clone for NearCache<T> {
    fn clone(&self) -> Self {
        Self {
            cache: self.cache.clone(),
            read: self.read,
            max_age: self.max_age,
            shared: self.shared.clone(),
            _task: self._task.clone(),
        }
    }
}

impl<T> fmt::Debug for NearCache<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NearCache")
            .field("cache", &self.cache.definition().name)
            .field("max_age", &self.max_age)
            .finish()
    }
}

impl<T> fmt::Debug for Near<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Near").field("cache", &self.cache.definition().name).field("filter", &self.filter).finish()
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}
