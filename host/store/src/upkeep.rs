//! Compaction and index builds, done beside the writes.

use std::sync::Arc;

use wasmgrid_model::{CacheDef, CacheId, Memory};

use crate::successor::Successor;
use crate::table::{Table, Version};
use crate::{Partition, order};

/// Less dead data than this is not worth a compaction.
const DEAD_BYTES_MIN: usize = 8 << 10;
/// A table is compacted once one byte in this many is dead.
const DEAD_SHARE: usize = 3;
/// The same, on a node that is nearly full, where deletes must free room soon.
const DEAD_SHARE_WHEN_FULL: usize = 32;
/// A compaction holds writes back once it is this few bytes behind them,
const CATCH_UP_BYTES: usize = 64 << 10;
/// or after this many rounds, if they come faster than it copies.
const CATCH_UP_ROUNDS_MAX: usize = 16;

impl Partition {
    /// Whether [`Partition::upkeep`] has work to do.
    pub fn needs_upkeep(&self) -> bool {
        let view = self.view.lock();
        view.layers.iter().filter(|layers| layers.base.extent.end > 0).any(|layers| {
            let table = layers.base.table.read();
            table.unsorted || is_wasteful(&table, &view.memory)
        })
    }

    /// Does [`Partition::compact`], and brings ordered indexes up to date. It takes time in proportion to the rows,
    /// but holds reads and writes back for only a batch at a time.
    pub fn upkeep(&self) {
        self.compact();
        let _alone = self.upkeeping.lock();
        self.ids().0.into_iter().for_each(|id| _ = self.sort(id));
    }

    /// Compacts the caches with many dead rows, as far as there is memory for, and says whether it did any.
    pub fn compact(&self) -> bool {
        let _alone = self.upkeeping.lock();
        let (ids, memory) = self.ids();
        ids.into_iter().filter_map(|id| self.compact_cache(id, &memory)).count() > 0
    }

    fn ids(&self) -> (Vec<CacheId>, Memory) {
        let view = self.view.lock();
        (view.caches.iter().map(|cache| cache.id).collect(), view.memory.clone())
    }

    fn current(&self, cache: CacheId) -> Option<(Arc<CacheDef>, Version)> {
        let view = self.view.lock();
        view.position(cache).map(|at| (view.caches[at].clone(), view.layers[at].base.clone()))
    }

    fn sort(&self, id: CacheId) -> Option<()> {
        let table = self.current(id)?.1.table;
        if table.read().unsorted {
            // Cleared before the schema is read, so that a write or an index added from here on sets it again.
            table.write().unsorted = false;
            order::refresh(&table, &self.current(id)?.0.schema);
        }
        Some(())
    }

    /// Gives up if the cache is dropped meanwhile.
    fn compact_cache(&self, id: CacheId, memory: &Memory) -> Option<()> {
        let (cache, first) = self.current(id).filter(|(_, version)| is_wasteful(&version.table.read(), memory))?;
        let mut copy = Successor::plan(&cache.schema, &first, memory)?;
        let table = first.table;
        let is_same = |version: &Version| Arc::ptr_eq(&version.table, &table);
        for round in 0..CATCH_UP_ROUNDS_MAX {
            let (cache, source) = self.current(id).filter(|(_, source)| is_same(source))?;
            let changed = |table: &Table| table.segments.written_bytes + table.segments.dead_bytes;
            let before = changed(&source.table.read());
            copy.catch_up(&cache, &source);
            if round == 0 {
                order::refresh(&copy.version.table, &cache.schema);
            }
            if changed(&source.table.read()) - before <= CATCH_UP_BYTES {
                break;
            }
        }
        let mut view = self.view.lock();
        let at = view.position(id).filter(|&at| is_same(&view.layers[at].base))?;
        copy.catch_up(&view.caches[at], &view.layers[at].base);
        if copy.version.extent.end > 0 {
            // The indexes may have changed meanwhile.
            copy.version.table.write().unsorted = true;
        }
        // The old table is freed with `table`, after the lock is released.
        Arc::make_mut(&mut view).layers[at].base = copy.version;
        Some(())
    }
}

fn is_wasteful(table: &Table, memory: &Memory) -> bool {
    let (written_bytes, dead_bytes) = (table.segments.written_bytes, table.segments.dead_bytes);
    let is_dead = |share| dead_bytes * share >= written_bytes;
    let nearly_full = || memory.room_for_writes() < memory.max() / 16;
    dead_bytes >= DEAD_BYTES_MIN && (is_dead(DEAD_SHARE) || is_dead(DEAD_SHARE_WHEN_FULL) && nearly_full())
}
