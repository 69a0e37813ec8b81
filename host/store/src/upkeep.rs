//! Compaction and index builds, done beside the writes.

use std::sync::Arc;

use wasmgrid_model::{CacheDef, CacheId, Memory};
use wasmgrid_record::Batch;

use crate::cell::Keys;
use crate::table::{Extent, Table, Version};
use crate::{Cursor, Partition, order};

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
/// Deletes that a compaction replays per hold of the lock. Few, as keys may be long.
const DELETES_PER_LOCK: usize = 256;

impl Partition {
    /// Whether [`Partition::upkeep`] has work to do.
    pub fn needs_upkeep(&self) -> bool {
        let view = self.view.lock();
        view.layers.iter().filter(|layers| layers.base.extent.end > 0).any(|layers| {
            let table = layers.base.table.read();
            table.unsorted || is_wasteful(&table, &view.memory)
        })
    }

    /// Compacts the caches with many dead rows, and brings ordered indexes up to date. It takes time in proportion
    /// to the rows, but holds reads and writes back for only a batch at a time.
    pub fn upkeep(&self) {
        let _alone = self.upkeeping.lock();
        let (ids, memory): (Vec<CacheId>, _) = {
            let view = self.view.lock();
            (view.caches.iter().map(|cache| cache.id).collect(), view.memory.clone())
        };
        for id in ids {
            if self.current(id).is_some_and(|(_, version)| is_wasteful(&version.table.read(), &memory)) {
                self.compact(id, &memory);
            }
            self.sort(id);
        }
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
    fn compact(&self, id: CacheId, memory: &Memory) -> Option<()> {
        let mut copy = Successor { version: Version::empty(), reached: Extent::default(), memory };
        let table = self.current(id)?.1.table;
        let is_same = |version: &Version| Arc::ptr_eq(&version.table, &table);
        for round in 0..CATCH_UP_ROUNDS_MAX {
            let (cache, source) = self.current(id).filter(|(_, source)| is_same(source))?;
            let changed = |table: &Table| table.written_bytes + table.dead_bytes;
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

/// The next generation of a table, while it is being made.
struct Successor<'a> {
    version: Version,
    /// The moment in the old table that it equals.
    reached: Extent,
    memory: &'a Memory,
}

impl Successor<'_> {
    /// Makes it equal to `source`: first the deletes since last time, then the rows written since that still live.
    fn catch_up(&mut self, cache: &Arc<CacheDef>, source: &Version) {
        let schema = &cache.schema;
        if self.version.extent.live > 0 {
            let end = source.extent.deletes as usize;
            for start in (self.reached.deletes as usize..end).step_by(DELETES_PER_LOCK) {
                let mut keys = Batch::new(schema.key.iter().map(|&at| schema.column(at).ty));
                let old = source.table.read();
                for (&at, out) in schema.key.iter().zip(&mut keys.columns) {
                    old.segments.gather(at, &old.deleted[start..end.min(start + DELETES_PER_LOCK)], out);
                }
                drop(old);
                self.version.write(self.memory, |table| table.delete(schema, &Keys::new(&keys.columns)));
            }
        }
        let all = schema.all();
        for rows in Cursor::since(cache, source, self.reached.end, all.clone()).batches() {
            self.version.write(self.memory, |table| table.put(schema, &all, &rows));
        }
        self.reached = source.extent;
    }
}

fn is_wasteful(table: &Table, memory: &Memory) -> bool {
    let is_dead = |share| table.dead_bytes * share >= table.written_bytes;
    let nearly_full = || memory.room_for_writes() < memory.max() / 16;
    table.dead_bytes >= DEAD_BYTES_MIN && (is_dead(DEAD_SHARE) || is_dead(DEAD_SHARE_WHEN_FULL) && nearly_full())
}
