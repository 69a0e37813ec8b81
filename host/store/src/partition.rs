//! One copy of one partition.

use std::sync::Arc;

use parking_lot::Mutex;
use wasmgrid_model::{CacheDef, Change, ChangeKind, Memory, Result};
use wasmgrid_record::Batch;

use crate::cell::Keys;
use crate::snapshot::{Layers, View};
use crate::table::Version;
use crate::{Snapshot, check};

/// The rows of one partition, across all caches of its group.
pub struct Partition {
    /// The newest snapshot, which a write changes in place unless a reader shares it.
    pub(crate) view: Mutex<Arc<View>>,
    /// Held for the whole of an upkeep.
    pub(crate) upkeeping: Mutex<()>,
}

impl Partition {
    /// A partition with no caches. Its rows count against `memory` for as long as it or a snapshot holds them.
    pub fn new(memory: &Memory) -> Self {
        let view = View { caches: Vec::new(), layers: Vec::new(), memory: memory.clone() };
        Self { view: Mutex::new(Arc::new(view)), upkeeping: Mutex::new(()) }
    }

    /// Makes these the group's caches: adds the new ones, drops those left out, and follows added columns and indexes.
    pub fn set_caches(&self, caches: &[Arc<CacheDef>]) {
        let mut view = self.view.lock();
        if view.caches == caches {
            return;
        }
        let mut caches = caches.to_vec();
        caches.sort_unstable_by_key(|cache| cache.id);
        let carry_over = |cache: &Arc<CacheDef>| {
            let Some(at) = view.position(cache.id) else { return Layers { base: Version::empty(), draft: None } };
            let layers = view.layers[at].clone();
            if layers.base.extent.end > 0 && view.caches[at].schema.indexes != cache.schema.indexes {
                layers.base.table.write().unsorted = true;
            }
            layers
        };
        let layers = caches.iter().map(carry_over).collect();
        *view = Arc::new(View { caches, layers, memory: view.memory.clone() });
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
        for change in changes.iter().filter(|change| !change.rows.is_empty()) {
            let Some(at) = view.position(change.cache) else { continue };
            let (schema, Change { columns, rows, .. }) = (&view.caches[at].schema, change);
            view.layers[at].base.write(&view.memory, |table| match change.kind {
                ChangeKind::Put | ChangeKind::Insert => table.put(schema, columns, rows, None, &mut Batch::new([])),
                ChangeKind::Delete => table.delete(schema, &Keys::within(schema, columns, rows)),
            });
        }
    }

    /// The partition as it is now.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot(self.view.lock().clone())
    }

    /// The memory that its rows and indexes take, without what only snapshots still hold.
    pub fn bytes(&self) -> u64 {
        self.view.lock().layers.iter().map(|layers| layers.base.table.read().heap_bytes()).sum()
    }

    /// About what [`Partition::bytes`] would be without the dead rows, and so what a new copy takes.
    pub fn live_bytes(&self) -> u64 {
        let live = |layers: &Layers| {
            let table = layers.base.table.read();
            let (written, dead) = (table.segments.written_bytes, table.segments.dead_bytes);
            (table.heap_bytes() as f64 * written.saturating_sub(dead) as f64 / written.max(1) as f64) as u64
        };
        self.view.lock().layers.iter().map(live).sum()
    }
}
