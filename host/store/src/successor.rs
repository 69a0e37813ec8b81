//! The next generation of a table, while a compaction makes it.
//!
//! It copies the live rows of the segments with the most dead ones, as many as there is memory for, and shares the
//! other segments with the old table. So a table that fills its node can still be compacted, a part at a time.

use std::collections::BTreeSet;
use std::sync::Arc;

use wasmgrid_model::{CacheDef, Memory, Reservation, Schema};
use wasmgrid_record::Batch;

use crate::Cursor;
use crate::cell::Keys;
use crate::segment::{RowId, Segment, row_id};
use crate::snapshot::Layers;
use crate::table::{Extent, Version};
use crate::widen::index_row_bytes;

/// Deletes that are replayed per hold of the lock. Few, as keys may be long.
const DELETES_PER_LOCK: usize = 256;
/// A segment with less than this is copied though no row of it is dead, so that small ones merge.
const SMALL_SEGMENT_BYTES: usize = 256 << 10;
/// A compaction copies as much as half the room for writes, and at least the budget over this.
const COPY_SHARE_MIN: u64 = 16;
/// It may pass the budget by the budget over this, since nothing else frees a full node.
const OVERDRAFT_SHARE: u64 = 5;

pub(crate) struct Successor<'a> {
    pub version: Version,
    /// The moment in the old table that it equals.
    reached: Extent,
    /// The old table's segments that it has yet to share.
    shared: BTreeSet<usize>,
    /// What it has yet to allocate of `planned_bytes`.
    reserved: Reservation,
    planned_bytes: u64,
    shared_bytes: u64,
    memory: &'a Memory,
}

impl<'a> Successor<'a> {
    /// Chooses what to copy, and reserves the memory. Gives none if there is too little to free anything.
    pub fn plan(schema: &Schema, source: &Version, memory: &'a Memory) -> Option<Self> {
        let table = source.table.read();
        let list = table.segments.list();
        let live_bytes = |segment: &Segment| segment.written_bytes.saturating_sub(segment.dead_bytes) as u64;
        let can_share =
            |&number: &usize| list[number].is_sealed() && row_id(number, list[number].len()) <= source.extent.end;
        let (mut sealed, open): (Vec<usize>, Vec<usize>) = (0..list.len()).partition(can_share);
        sealed.sort_by_key(|&number| live_bytes(&list[number]) * 1024 / list[number].written_bytes.max(1) as u64);

        let budget = (memory.room_for_writes() / 2).max(memory.max() / COPY_SHARE_MIN);
        let mut copied: u64 = open.iter().map(|&number| live_bytes(&list[number])).sum();
        let (mut shared, mut rows) = (BTreeSet::new(), source.extent.live as usize);
        for (rank, number) in sealed.into_iter().enumerate() {
            let (segment, bytes) = (&list[number], live_bytes(&list[number]));
            let gains = segment.dead_bytes > 0 || segment.written_bytes < SMALL_SEGMENT_BYTES;
            if gains && (rank == 0 || bytes == 0 || copied + bytes <= budget) {
                copied += bytes;
            } else {
                shared.insert(number);
                rows += segment.len() * segment.dead_bytes / segment.written_bytes.max(1);
            }
        }
        let planned_bytes = copied + (rows * index_row_bytes(schema)) as u64;
        let ceiling = memory.max().saturating_add(memory.max() / OVERDRAFT_SHARE);
        // A node is past the ceiling only if it was started with too small a budget, and then must still shrink.
        if ceiling.checked_sub(memory.used()).is_some_and(|spare| spare < planned_bytes) {
            return None;
        }
        let mut reserved = memory.reservation();
        reserved.set(planned_bytes);
        Some(Self {
            version: Version::empty(),
            reached: Extent::default(),
            shared,
            reserved,
            planned_bytes,
            shared_bytes: 0,
            memory,
        })
    }

    /// Makes it equal to `source`: first the deletes since last time, then the rows written since that still live.
    pub fn catch_up(&mut self, cache: &Arc<CacheDef>, source: &Version) {
        if self.version.extent.live > 0 {
            self.repeat_deletes(&cache.schema, source);
        }
        let mut from = self.reached.end;
        for number in std::mem::take(&mut self.shared) {
            self.copy(cache, source, from, row_id(number, 0));
            self.share(&cache.schema, source, number);
            from = row_id(number + 1, 0);
        }
        self.copy(cache, source, from, source.extent.end);
        self.planned_bytes = 0;
        self.reserved.set(0);
        self.reached = source.extent;
    }

    fn repeat_deletes(&mut self, schema: &Schema, source: &Version) {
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

    /// Copies the live rows with ids from `from` up to `end`.
    fn copy(&mut self, cache: &Arc<CacheDef>, source: &Version, from: RowId, end: RowId) {
        let part = Version { table: source.table.clone(), extent: Extent { end, ..source.extent } };
        let columns = Layers { base: part.clone(), draft: None }.used_columns(&cache.schema);
        for rows in Cursor::since(cache, &part, from, columns.clone()).batches() {
            self.version.write(self.memory, |table| table.replace(&cache.schema, &columns, &rows));
            self.count();
        }
    }

    /// Takes in a segment as it is.
    fn share(&mut self, schema: &Schema, source: &Version, number: usize) {
        let (segment, alive) = {
            let table = source.table.read();
            let segment = &table.segments.list()[number];
            let alive = (0..segment.len()).map(|offset| segment.died.get(offset) >= source.extent.deaths);
            (segment.share(), alive.collect::<Vec<_>>())
        };
        self.shared_bytes += segment.cells_bytes() as u64;
        self.version.write(self.memory, |table| table.adopt(schema, segment, &alive));
        self.count();
    }

    /// Gives back the part of the reservation that the table now counts itself.
    fn count(&mut self) {
        let allocated = self.version.table.read().heap_bytes() - self.shared_bytes;
        self.reserved.set(self.planned_bytes.saturating_sub(allocated));
    }
}
