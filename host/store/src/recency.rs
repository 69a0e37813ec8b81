//! When each row of a cache that evicts was last read or written, near enough, and which rows to drop by that.
//!
//! Rows move as they are sealed and merged, so the times are kept apart from them, by a hash of the key and without the
//! key. A row has two slots in one cache line and is as old as the older. Slots are shared, which can only make a row
//! seem younger than it is. Time is counted in *ticks*, each of which lasts until a share of the rows have been used.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, Ordering::Relaxed};

use foldhash::quality::FixedState;
use wasmgrid_model::{CacheDef, CacheId, Change, ChangeKind, Reservation};

use crate::cell::{Cell, Keys, hash_with};
use crate::check::keys_of;
use crate::layers::Layers;
use crate::picks::Picks;
use crate::snapshot::Budget;
use crate::{Cursor, Segment, Snapshot};

const LINE_SLOTS: usize = 32;
/// With more, too many of the rows that are due to go would hide behind others.
const LINE_ROWS_MAX: u64 = 6;
/// A tick lasts until one row has been used for this many lines, which is a 50th to a 100th of the rows.
const LINES_PER_USE: usize = 16;
/// Each time that this many ticks have passed, all older slots are made just this old, so that none wraps around.
const AGE_MAX: u16 = 1 << 14;

pub(crate) struct Recency {
    /// A power of two of them, picked by a hash's highest bits.
    lines: Box<[Line]>,
    tick: AtomicU16,
    /// The rows used in this tick. Threads may lose each other's counts, which only makes it longer.
    uses: AtomicU32,
    /// Whether the rows of an affinity key have ever been read together. That marks the slots of the affinity key.
    has_families: AtomicBool,
    _reservation: Reservation,
}

#[derive(Default)]
#[repr(align(64))]
struct Line([AtomicU16; LINE_SLOTS]);

/// Rows that have gone unused for longest.
pub struct Cold {
    /// The change that evicts them.
    pub change: Change,
    /// The last tick in which one of them was used.
    pub tick: u16,
}

impl Snapshot {
    /// The decoded size of a cache's stored rows, and their number.
    pub fn size(&self, cache: CacheId) -> (u64, u64) {
        self.open_stored(cache).map_or((0, 0), |(_, layers)| {
            let sizes = layers.read().sizes();
            (sizes.written_bytes.saturating_sub(sizes.dead_bytes) as u64, layers.len)
        })
    }

    /// This many of the rows of a cache that evicts. It reads every key, twice.
    pub fn coldest(&self, cache: CacheId, count: usize) -> Option<Cold> {
        let (cache, layers) = self.open_stored(cache).ok()?;
        let (schema, recency) = (&cache.schema, layers.recency.as_deref()?);
        let batches = || Cursor::all(cache, layers, schema.key.clone()).batches();
        let (now, mut ages) = (recency.tick.load(Relaxed), Vec::with_capacity(layers.len as usize));
        for rows in batches() {
            let keys = Keys::within(schema, &schema.key, &rows);
            ages.extend((0..rows.len()).map(|row| recency.ages(&keys, row, now)));
        }
        let count = Some(count.min(ages.len())).filter(|&count| count > 0)?;
        let youngest = *ages.clone().select_nth_unstable(ages.len() - count).1;
        let mut ties = count - ages.iter().filter(|&&age| age > youngest).count();
        let mut goes = ages.into_iter().map(|age| {
            let takes_tie = age == youngest && ties > 0;
            ties -= usize::from(takes_tie);
            age > youngest || takes_tie
        });
        let mut keys = cache.key_batch();
        for rows in batches() {
            let picked: Vec<u32> = (0..rows.len() as u32).filter(|_| goes.next() == Some(true)).collect();
            keys.gather_from(&rows, &picked);
        }
        let change = Change { cache: cache.id, kind: ChangeKind::Evict, columns: schema.key.clone(), rows: keys };
        Some(Cold { change, tick: now.wrapping_sub(youngest.0) })
    }

    /// Those of the rows of a [`Cold`] change that have not been used since its `tick`, if there are any.
    pub fn still_cold(&self, change: &Change, tick: u16) -> Option<Change> {
        let (cache, layers) = self.open_stored(change.cache).ok()?;
        let (recency, keys) = (layers.recency.as_deref()?, Keys::within(&cache.schema, &change.columns, &change.rows));
        let now = recency.tick.load(Relaxed);
        let is_cold = |&row: &u32| recency.ages(&keys, row as usize, now).0 >= now.wrapping_sub(tick);
        let rows: Vec<u32> = (0..keys.rows() as u32).filter(is_cold).collect();
        (!rows.is_empty()).then(|| keys_of(cache, change, ChangeKind::Evict, &rows))
    }
}

impl Layers {
    /// Notes that the row with this key has been read.
    #[inline]
    pub fn note_read(&self, key: &[Cell<'_>]) {
        if let Some(recency) = &self.recency {
            recency.mark(key.iter().copied());
        }
    }

    /// Notes that the rows with this affinity key are being read.
    pub fn note_family_read(&self, affinity: Cell<'_>) {
        if let Some(recency) = &self.recency {
            if !recency.has_families.load(Relaxed) {
                recency.has_families.store(true, Relaxed);
            }
            recency.mark([affinity]);
        }
    }

    /// Notes that a change is about to write its rows.
    #[inline]
    pub fn note_uses(&mut self, cache: &CacheDef, change: &Change, budget: &Budget) {
        if cache.evict_above.is_some() && change.kind.adds() {
            self.mark_all(cache, &Keys::within(&cache.schema, &change.columns, &change.rows), budget);
        }
    }

    /// The same for a segment.
    pub fn note_sealed_uses(&mut self, cache: &CacheDef, segment: &Segment, budget: &Budget) {
        if cache.evict_above.is_some() {
            let (positions, keys) = segment.keys(&cache.schema, &Picks::Run(0..segment.rows));
            self.mark_all(cache, &Keys::within(&cache.schema, &positions, &keys), budget);
        }
    }

    /// Keeps times for the rows that it has and `more`, if the cache evicts, and otherwise none.
    pub fn fit_recency(&mut self, cache: &CacheDef, more: usize, budget: &Budget) {
        let lines = (self.len + more as u64).div_ceil(LINE_ROWS_MAX).next_power_of_two() as usize;
        if cache.evict_above.is_none() {
            self.recency = None;
        } else if self.recency.as_ref().is_none_or(|recency| recency.lines.len() < lines) {
            self.recency = Some(Arc::new(Recency::new(lines, self.recency.as_deref(), budget)));
        }
    }

    fn mark_all(&mut self, cache: &CacheDef, keys: &Keys<'_>, budget: &Budget) {
        self.fit_recency(cache, keys.rows(), budget);
        if let Some(recency) = &self.recency {
            (0..keys.rows()).for_each(|row| recency.mark(keys.cells(row)));
        }
    }
}

impl Recency {
    /// It knows all that a `smaller` one does.
    fn new(count: usize, smaller: Option<&Self>, budget: &Budget) -> Self {
        let copy = |at: usize| match smaller {
            Some(old) => Line(old.lines[at / (count / old.lines.len())].0.each_ref().map(|it| it.load(Relaxed).into())),
            None => Line::default(),
        };
        Self {
            lines: (0..count).map(copy).collect(),
            tick: smaller.map_or(1, |old| old.tick.load(Relaxed)).into(),
            uses: 0.into(),
            has_families: smaller.is_some_and(|old| old.has_families.load(Relaxed)).into(),
            _reservation: budget.take(count * size_of::<Line>()),
        }
    }

    #[inline]
    fn mark<'a>(&self, key: impl IntoIterator<Item = Cell<'a>>) {
        let (slots, tick) = (self.slots(key), self.tick.load(Relaxed));
        if slots.iter().all(|slot| slot.load(Relaxed) == tick) {
            return;
        }
        slots.iter().for_each(|slot| slot.store(tick, Relaxed));
        let uses = self.uses.load(Relaxed) + 1;
        let is_over = uses as usize > self.lines.len() / LINES_PER_USE;
        self.uses.store(if is_over { 0 } else { uses }, Relaxed);
        if is_over {
            self.advance(tick);
        }
    }

    fn advance(&self, tick: u16) {
        let next = tick.wrapping_add(1);
        if self.tick.compare_exchange(tick, next, Relaxed, Relaxed).is_ok() && next.is_multiple_of(AGE_MAX) {
            let slots = self.lines.iter().flat_map(|line| &line.0);
            slots.filter(|slot| age(slot, next) > AGE_MAX).for_each(|it| it.store(next.wrapping_sub(AGE_MAX), Relaxed));
        }
    }

    /// The ticks since a row was used in any way, and since it was used by its key.
    fn ages(&self, keys: &Keys<'_>, row: usize, now: u16) -> (u16, u16) {
        let older = |[first, second]: [&AtomicU16; 2]| age(first, now).max(age(second, now));
        let own = older(self.slots(keys.cells(row)));
        let family = self.has_families.load(Relaxed).then(|| older(self.slots(keys.cells(row).take(1))));
        (family.map_or(own, |family| family.min(own)), own)
    }

    /// The hash is the same in every process, so that a simulation repeats.
    #[inline]
    fn slots<'a>(&self, key: impl IntoIterator<Item = Cell<'a>>) -> [&AtomicU16; 2] {
        let hash = hash_with(FixedState::default().build_hasher(), key);
        let Line(slots) = &self.lines[((u128::from(hash) * self.lines.len() as u128) >> u64::BITS) as usize];
        let (half, low) = (LINE_SLOTS / 2, hash as usize);
        [&slots[low % half], &slots[half + low / half % half]]
    }
}

/// A slot that has been marked since the tick `now` has no age.
fn age(slot: &AtomicU16, now: u16) -> u16 {
    Some(now.wrapping_sub(slot.load(Relaxed))).filter(|&age| age <= 3 * AGE_MAX).unwrap_or(0)
}
