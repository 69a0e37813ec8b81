//! One copy of one partition.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};

use parking_lot::Mutex;
use wasmgrid_model::{CacheDef, CacheId, Change, Memory, Result};
use wasmgrid_record::Column;

use crate::expiry::{DAWN, Soonest, Times, indexed};
use crate::layers::Layers;
use crate::snapshot::{Budget, View};
use crate::{Segment, Snapshot, check, index_bytes};

/// The rows of one partition, across all caches of its group.
pub struct Partition {
    /// The newest snapshot, which a write changes in place unless a reader shares it.
    pub(crate) view: Mutex<Arc<View>>,
    /// Held for the whole of an upkeep.
    pub(crate) upkeeping: Mutex<()>,
    pub(crate) horizon: AtomicI64,
    pub(crate) expires: AtomicBool,
}

impl Partition {
    /// A partition with no caches. Its rows count against `memory` for as long as it or a snapshot holds them.
    pub fn new(memory: &Memory) -> Self {
        let budget = Arc::new(Budget { memory: memory.clone(), large: memory.tallied() });
        let view = View { caches: Vec::new(), upkept: Arc::default(), layers: Vec::new(), budget };
        Self {
            view: Mutex::new(Arc::new(view)),
            upkeeping: Mutex::new(()),
            horizon: DAWN.into(),
            expires: false.into(),
        }
    }

    /// Makes these the group's caches: adds the new ones, drops those left out, and follows changes to the others.
    pub fn set_caches(&self, caches: &[Arc<CacheDef>]) {
        let mut view = self.view.lock();
        if view.caches == caches {
            return;
        }
        let mut caches = caches.to_vec();
        caches.sort_unstable_by_key(|cache| cache.id);
        let carry_over = |cache: &Arc<CacheDef>| {
            let Some(at) = view.position(cache.id) else { return Layers::default() };
            let mut layers = view.layers[at].clone();
            if view.caches[at].expire_column != cache.expire_column {
                layers.soonest = Soonest::UNKNOWN;
            }
            layers.fit_recency(cache, 0, &view.budget);
            layers
        };
        let (layers, upkept) = (caches.iter().map(carry_over).collect(), caches.iter().map(indexed).collect());
        self.expires.store(caches.iter().any(|cache| cache.expire_column.is_some()), Relaxed);
        *view = Arc::new(View { caches, upkept, layers, budget: view.budget.clone() });
    }

    /// Refuses changes that insert an existing key, leave a `not null` column out of a new row, or leave a child
    /// row without a parent once all are applied. Returns how many rows they write or remove.
    ///
    /// The changes must have passed [`Change::check`], and nothing else may write their affinity keys until they
    /// are applied.
    pub fn check(&self, changes: &[Change]) -> Result<u64> {
        check::check(self.snapshot(), changes)
    }

    /// About the most memory that applying these changes adds, with the cells that their rows keep.
    pub fn growth(&self, changes: &[Change]) -> u64 {
        let snapshot = self.snapshot();
        let growth = |change: &Change| {
            snapshot.open(change.cache).map_or(0, |(cache, layers)| layers.growth(&cache.schema, change))
        };
        changes.iter().map(growth).sum::<usize>() as u64
    }

    /// Applies changes that passed [`Change::check`]. A snapshot has all of them or none. Those to caches that the
    /// partition does not have are skipped.
    pub fn apply(&self, changes: &[Change]) {
        let mut view = self.view.lock();
        let view = Arc::make_mut(&mut view);
        for change in changes.iter().filter(|change| !change.is_void()) {
            let Some(at) = view.position(change.cache) else { continue };
            view.layers[at].note_expiries(&view.caches[at], change);
            view.layers[at].note_uses(&view.caches[at], change, &view.budget);
            view.layers[at].change_or_seal(&view.caches[at].schema, change, &view.budget);
        }
    }

    /// Takes in the live rows of a segment as they are encoded. They replace whole any rows with their keys. It is
    /// skipped if the partition does not have the cache.
    ///
    /// A segment that was read from bytes must have passed [`Segment::check`].
    pub fn adopt(&self, cache: CacheId, segment: Segment) {
        let mut view = self.view.lock();
        let view = Arc::make_mut(&mut view);
        if let Some(at) = view.position(cache) {
            view.layers[at].note_sealed_expiries(&view.caches[at], &segment);
            view.layers[at].note_sealed_uses(&view.caches[at], &segment, &view.budget);
            view.layers[at].adopt(&view.caches[at].schema, segment, &view.budget);
        }
    }

    /// About the memory that adopting a checked segment adds, if that does just what a put of its rows with this many
    /// columns would, and the put would be allowed. `affinities` is its affinity column.
    pub fn growth_by(&self, cache: CacheId, columns: usize, segment: &Segment, affinities: &Column) -> Option<u64> {
        /// What marks the row that each may replace.
        const MARK_BYTES: u64 = 8;
        let snapshot = self.snapshot();
        let CacheDef { schema, parent, allow_orphans, .. } = &**snapshot.cache(cache).ok()?;
        let has_parents = |parent| snapshot.lacking(parent, affinities).is_ok_and(|lacking| lacking.is_empty());
        let fits = columns == schema.columns.len()
            && segment.plain_bytes() <= snapshot.0.budget.segment_bytes()
            && (*allow_orphans || parent.is_none_or(has_parents));
        let rows = segment.len() as u64;
        fits.then(|| segment.bytes() as u64 + rows * MARK_BYTES + schema.indexes.len() as u64 * index_bytes(rows))
    }

    /// The partition as it is now, without the rows that have expired by its [horizon](Self::horizon).
    pub fn snapshot(&self) -> Snapshot {
        let view = self.view.lock().clone();
        Snapshot(view, Times { judged: self.horizon(), writes: DAWN })
    }

    /// The memory that its rows and indexes take. Of what only snapshots and drafts hold, just large cells count.
    pub fn bytes(&self) -> u64 {
        let view = self.view.lock();
        view.layers.iter().map(Layers::heap_bytes).sum::<u64>() + view.budget.large.tally()
    }

    /// The decoded size of the segments that it makes.
    pub fn segment_bytes(&self) -> u64 {
        self.view.lock().budget.segment_bytes() as u64
    }

    /// About what [`Partition::bytes`] would be without the dead rows, and so what a new copy takes.
    pub fn live_bytes(&self) -> u64 {
        self.view.lock().layers.iter().map(Layers::live_bytes).sum()
    }
}
