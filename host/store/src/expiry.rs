//! Rows that expire. Times are microseconds since 1970.
//!
//! The store reads no clock. A [`Snapshot`] has a time, and hides the rows that expire by then, through the [`Cutoff`]
//! of the layers that it opens. The rows stay stored until a change removes them, so upkeep and copies know nothing of this.

use std::borrow::Cow;
use std::ops::{Bound, RangeInclusive};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use wasmgrid_model::{CacheDef, CacheId, Change, ChangeKind, Result};
use wasmgrid_record::{Batch, Column, Timestamp, Type, Value, ValueRef, Values};

use crate::cell::{Cell, Keys};
use crate::check::keys_of;
use crate::layers::Layers;
use crate::part::{Part, Place};
use crate::picks::Picks;
use crate::sealed::Held;
use crate::{Cursor, Partition, Rows, Segment, Snapshot};

/// The expiry of a row that has none.
pub const NEVER: i64 = i64::MAX;
/// The time by which no row has expired.
pub const DAWN: i64 = i64::MIN;
/// How far ahead a survey looks.
const SURVEY_MICROS: i64 = 2_000_000;
/// A survey that finds more rows than this learns only that some are due.
const SURVEY_ROWS_MAX: usize = 4096;

/// Which rows a reader must not see.
#[derive(Clone, Copy)]
pub(crate) struct Cutoff {
    column: u16,
    /// No live row expires before this.
    soonest: i64,
    time: i64,
}

/// A time before which no live row of a cache expires. Writes lower it, and a survey raises it.
#[derive(Clone, Copy)]
pub(crate) struct Soonest {
    bound: i64,
    /// The same for the rows written since the last survey began.
    lately: i64,
}

impl Snapshot {
    /// The time by which it judges its rows. That of [`Partition::snapshot`] is the partition's horizon.
    pub fn time(&self) -> i64 {
        self.1.judged
    }

    /// The same rows, judged by this time, which is also when a [`Draft`](crate::Draft) over them writes.
    pub fn at(self, time: i64) -> Self {
        Self(self.0, Times { judged: time, writes: time })
    }

    /// The same, judged as before, for a draft that writes at this time.
    pub fn writing_at(self, time: i64) -> Self {
        Self(self.0, Times { writes: time, ..self.1 })
    }

    /// A change with the expiry that its cache gives a write now, if this snapshot is a writer's.
    #[inline]
    pub fn with_expiry<'a>(&self, change: &'a Change) -> Cow<'a, Change> {
        let (now, mut change) = (self.1.writes, Cow::Borrowed(change));
        if now != DAWN
            && let Ok(cache) = self.cache(change.cache)
            && cache.expiry_for(change.kind, &change.columns, now).is_some()
        {
            change.to_mut().add_expiry(cache, now);
        }
        change
    }

    /// All the rows that are stored, expired or not.
    pub fn stored(&self) -> Self {
        self.clone().at(DAWN)
    }

    /// Whether any of its caches has an expiry column.
    pub fn expires(&self) -> bool {
        self.0.caches.iter().any(|cache| cache.expire_column.is_some())
    }

    /// Whether a stored row may have expired by `time`.
    pub fn may_be_due(&self, time: i64) -> bool {
        self.0.caches.iter().zip(&self.0.layers).any(|(cache, layers)| layers.cutoff_at(cache, time).is_some())
    }

    /// The last expiry up to `until` among the rows that it shows, of one affinity key or of all.
    pub fn last_due(&self, affinity: Option<ValueRef<'_>>, until: i64) -> Option<i64> {
        let last = |(cache, layers): (&Arc<CacheDef>, &Layers)| {
            let due =
                |affinity| layers.due(cache, &[cache.expire_column?], self.time().saturating_add(1)..=until, affinity);
            // A value of another type is no key of this cache, so it cannot narrow the search.
            let mut cursor = due(affinity)?.or_else(|_| due(None).expect("only the key differs")).ok()?;
            let (mut rows, mut last, mut more) = (cursor.batch(), None, true);
            while more {
                rows.truncate(0);
                more = cursor.fill(&mut rows, usize::MAX);
                last = last.max(times(&rows.columns[0]).max());
            }
            last
        };
        self.0.caches.iter().zip(&self.0.layers).filter_map(last).max()
    }

    /// The keys of a cache's stored rows that have expired by `until`, if there may be any. An index finds them.
    pub fn due_keys(&self, cache: CacheId, until: i64) -> Option<Cursor> {
        let (cache, layers) = self.open_stored(cache).ok()?;
        layers.due(cache, &cache.schema.key, DAWN..=until, None)?.ok()
    }

    /// Of the stored rows that a checked change names, those whose expiry lies `within` some times: the change that
    /// removes them, and the range of their expiries.
    pub fn expiring(&self, change: &Change, within: RangeInclusive<i64>) -> Option<(Change, RangeInclusive<i64>)> {
        const KEYS_PER_LOCK: usize = 1024;
        let (cache, layers) = self.open_stored(change.cache).ok()?;
        let Cutoff { column, .. } = layers.cutoff_at(cache, *within.end())?;
        let keys = Keys::within(&cache.schema, &change.columns, &change.rows);
        let (mut rows, mut first, mut last) = (Vec::new(), NEVER, DAWN);
        for start in (0..keys.rows()).step_by(KEYS_PER_LOCK) {
            let reader = layers.read();
            for row in start..keys.rows().min(start + KEYS_PER_LOCK) {
                let expiry = reader.find(&cache.schema, &keys.key(row)).map_or(NEVER, |place| place.expiry(column));
                if expiry != NEVER && within.contains(&expiry) {
                    rows.push(row as u32);
                    (first, last) = (first.min(expiry), last.max(expiry));
                }
            }
        }
        (!rows.is_empty()).then(|| (keys_of(cache, change, ChangeKind::Expire, &rows), first..=last))
    }

    /// The first expiry that these logged changes overwrite, in a row that they do not first remove as expired.
    pub fn first_renewed(&self, changes: &[Change]) -> Option<i64> {
        let (removals, rest) = changes.split_at(changes.iter().take_while(|it| it.kind == ChangeKind::Expire).count());
        let rows = if removals.is_empty() { self.stored() } else { self.stored().overlaid(removals) };
        let renewed = |change: &Change| {
            let column = self.cache(change.cache).ok()?.expire_column.filter(|_| change.kind.adds())?;
            change.column(column).and_then(|_| rows.expiring(change, DAWN..=NEVER)).map(|(_, times)| *times.start())
        };
        rest.iter().filter_map(renewed).min()
    }

    /// The removal that must come before a change, so that it does not build on rows that this snapshot hides.
    pub fn in_the_way(&self, change: &Change) -> Option<Change> {
        self.expiring(change, DAWN..=self.time()).map(|(removal, _)| removal)
    }
}

/// The times of a [`Snapshot`].
#[derive(Clone, Copy)]
pub(crate) struct Times {
    pub judged: i64,
    /// [`DAWN`] unless it is for a writer.
    pub writes: i64,
}

impl Partition {
    /// Whether any of its caches has an expiry column.
    #[inline]
    pub fn expires(&self) -> bool {
        self.expires.load(Relaxed)
    }

    /// The time by which its snapshots and checks judge rows. It never falls.
    #[inline]
    pub fn horizon(&self) -> i64 {
        self.horizon.load(SeqCst)
    }

    /// Moves the horizon up to this time.
    pub fn reach_horizon(&self, time: i64) {
        self.horizon.fetch_max(time, SeqCst);
    }

    /// Finds out when the next rows expire, so that no reader need look for any until then. Call it about once a second,
    /// from one task.
    pub fn survey(&self, now: i64) {
        let until = now.saturating_add(SURVEY_MICROS);
        let rows = self.snapshot();
        let due = |(cache, layers): (&Arc<CacheDef>, &Layers)| layers.cutoff_at(cache, until).map(|_| cache.id);
        let ids: Vec<CacheId> = rows.0.caches.iter().zip(&rows.0.layers).filter_map(due).collect();
        drop(rows);
        for id in ids {
            let begin = |cache: &Arc<CacheDef>, layers: &mut Layers| {
                layers.soonest.lately = NEVER;
                (cache.clone(), layers.clone())
            };
            if let Some(first) = self.change(id, begin).and_then(|(cache, layers)| layers.first_due(&cache, until)) {
                self.change(id, |_, layers| layers.soonest.bound = first.min(layers.soonest.lately));
            }
        }
    }
}

impl Layers {
    /// The same rows, as a reader sees them at this time.
    #[inline]
    pub fn judged(&self, cache: &CacheDef, time: i64) -> Cow<'_, Self> {
        match self.cutoff_at(cache, time) {
            None => Cow::Borrowed(self),
            cutoff => Cow::Owned(Self { cutoff, ..self.clone() }),
        }
    }

    /// How many rows have not expired by this time.
    pub fn len_at(&self, cache: &Arc<CacheDef>, time: i64) -> u64 {
        self.len - self.due(cache, &[], DAWN..=time, None).and_then(Result::ok).map_or(0, Cursor::count)
    }

    /// Takes note of the expiries that a change writes.
    #[inline]
    pub fn note_expiries(&mut self, cache: &CacheDef, change: &Change) {
        if let Some(cells) = cache.expire_column.and_then(|column| change.column(column)) {
            self.soonest.lower(times(cells).min().unwrap_or(NEVER));
        }
    }

    /// The same for a segment.
    pub fn note_sealed_expiries(&mut self, cache: &CacheDef, segment: &Segment) {
        if let Some(packed) = cache.expire_column.and_then(|column| segment.column(column)) {
            self.soonest.lower(packed.summary.least as i64);
        }
    }

    #[inline]
    fn cutoff_at(&self, cache: &CacheDef, time: i64) -> Option<Cutoff> {
        let (column, soonest) = (cache.expire_column?, self.soonest.bound);
        (soonest <= time && soonest != NEVER).then_some(Cutoff { column, soonest, time: time.min(NEVER - 1) })
    }

    /// A scan of the rows whose expiry lies within some times, unless it is plain that there are none.
    fn due(
        &self,
        cache: &Arc<CacheDef>,
        columns: &[u16],
        within: RangeInclusive<i64>,
        affinity: Option<ValueRef<'_>>,
    ) -> Option<Result<Cursor>> {
        let Cutoff { column, soonest, time } = self.cutoff_at(cache, *within.end()).filter(|_| !within.is_empty())?;
        let bound = |time| Timestamp::from_micros(time).map(|time| Bound::Included(Value::Timestamp(time)));
        let low = bound(soonest.max(*within.start())).unwrap_or(Bound::Unbounded);
        let high = bound(time).or((time > 0).then_some(Bound::Unbounded))?;
        let rows = Rows::Range { column, low, high, affinity: affinity.map(ValueRef::to_value) };
        Some(Cursor::new(cache, self, columns, &rows, &[]))
    }

    /// When the first row expires, or `until` if that is sooner. None if finding out would take long.
    fn first_due(&self, cache: &Arc<CacheDef>, until: i64) -> Option<i64> {
        if self.len == 0 {
            return Some(NEVER);
        }
        let mut cursor = self.due(cache, &[cache.expire_column?], DAWN..=until, None)?.ok()?;
        let mut rows = Batch::new([Type::Timestamp]);
        let more = cursor.fill(&mut rows, SURVEY_ROWS_MAX);
        (!more).then(|| times(&rows.columns[0]).min().unwrap_or(until))
    }
}

impl Soonest {
    /// For rows that were written under another expiry column.
    pub const UNKNOWN: Self = Self { bound: DAWN + 1, lately: DAWN + 1 };

    fn lower(&mut self, time: i64) {
        (self.bound, self.lately) = (self.bound.min(time), self.lately.min(time));
    }
}

impl Default for Soonest {
    fn default() -> Self {
        Self { bound: NEVER, lately: NEVER }
    }
}

impl Cutoff {
    #[inline]
    pub fn hides(self, place: Place<'_>) -> bool {
        place.expiry(self.column) <= self.time
    }

    /// The rows of a segment that it hides, and perhaps some that are dead anyway.
    pub fn hidden_in(self, held: &Held) -> Vec<u16> {
        let packed = held.segment.column(self.column).filter(|packed| packed.summary.least <= self.time.into());
        let Some(packed) = packed else { return Vec::new() };
        if let Some(order) = held.order(self.column) {
            let (low, high) = (Cell::Number(self.soonest.into()), Cell::Number(i128::from(self.time) + 1));
            return order.between(packed, low, Some(high)).to_vec();
        }
        let mut cells = Column::with_capacity(Type::Timestamp, held.segment.rows);
        Part::Sealed(held).read(self.column, &Picks::Run(0..held.segment.rows), &mut cells);
        (0..cells.len()).filter(|&row| expiry_of(cells.get(row)) <= self.time).map(|row| row as u16).collect()
    }
}

impl Place<'_> {
    #[inline]
    pub fn expiry(self, column: u16) -> i64 {
        self.with_value(column, expiry_of)
    }
}

/// The cache as upkeep sees it: with an ordered index on its expiry column, by which the rows that are due are found.
pub(crate) fn indexed(cache: &Arc<CacheDef>) -> Arc<CacheDef> {
    let mut cache = cache.clone();
    if let Some(column) = cache.expire_column.filter(|column| !cache.schema.indexes.contains(column)) {
        Arc::make_mut(&mut cache).schema.indexes.push(column);
    }
    cache
}

#[inline]
fn expiry_of(value: ValueRef<'_>) -> i64 {
    if let ValueRef::Timestamp(time) = value { time.micros() } else { NEVER }
}

/// The cells of a timestamp column that are not null.
fn times(cells: &Column) -> impl Iterator<Item = i64> {
    let all = if let Values::I64(all) = cells.values() { &all[..] } else { &[] };
    all.iter().enumerate().filter(|&(row, _)| !cells.is_null(row)).map(|(_, &time)| time)
}
