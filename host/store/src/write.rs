//! Puts and deletes, for a partition, an overlay and a draft alike.

use std::sync::Arc;

use smallvec::SmallVec;
use wasmgrid_model::{Change, ChangeKind, Schema};
use wasmgrid_record::{Batch, Type};

use crate::cell::{Cell, Keys, width};
use crate::cells::{Cells, Stored};
use crate::encoding::Effort;
use crate::layers::{Layers, Reader};
use crate::mutable::{Extent, Table, Version, Written};
use crate::part::Place;
use crate::picks::Picks;
use crate::sealed::{Held, Runs, seal_batch};
use crate::snapshot::Budget;
use crate::{BATCH_BYTES, SEGMENT_BYTES, Segment};

/// A put of this many rows, or of a segment's bytes, is sealed at once.
const SEALED_ROWS_MIN: usize = 16_384;
/// A table keeps no more room than this for the next put that leaves columns out.
const SCRATCH_BYTES_MAX: usize = 4 << 10;

type Positions = SmallVec<[u16; 16]>;

/// The highest table of some [`Layers`], while it is written.
pub(crate) struct Writer<'a, 'b> {
    schema: &'a Schema,
    table: &'a mut Table,
    beneath: &'a Reader<'b>,
    len: &'a mut u64,
    budget: &'a Budget,
}

impl Layers {
    /// Makes a checked change.
    pub fn change(&mut self, schema: &Schema, change: &Change, budget: &Budget) {
        let Change { columns, rows, .. } = change;
        match change.kind {
            ChangeKind::Put | ChangeKind::Insert => self.write(schema, budget, |writer| writer.put(columns, rows)),
            ChangeKind::Delete | ChangeKind::Expire | ChangeKind::Evict => {
                self.write(schema, budget, |writer| writer.delete(&Keys::within(schema, columns, rows)))
            }
            ChangeKind::Truncate => *self = Self { truncations: self.truncations + 1, ..Self::default() },
        }
    }

    /// The same, but a large put of whole rows is sealed at once.
    pub fn change_or_seal(&mut self, schema: &Schema, change: &Change, budget: &Budget) {
        let Change { columns, rows, .. } = change;
        let is_large = rows.len() >= SEALED_ROWS_MIN || rows.len() > 1 && rows.bytes() >= SEGMENT_BYTES;
        let is_known = || columns.iter().all(|&at| usize::from(at) < schema.columns.len());
        if !change.kind.adds() || !is_large || !is_known() || !self.left_out(schema, columns).is_empty() {
            return self.change(schema, change, budget);
        }
        for segment in seal_batch(schema, columns, rows, budget.segment_bytes(), Effort::Hasty) {
            self.adopt(schema, segment, budget);
        }
    }

    /// See [`Partition::adopt`](crate::Partition::adopt).
    pub fn adopt(&mut self, schema: &Schema, segment: Segment, budget: &Budget) {
        if segment.is_empty() {
            return;
        }
        let held = Held::new(schema, segment, budget);
        let overlaps = self.runs().list.iter().any(|run| run.place_for(&held).is_none());
        if overlaps || self.tables.iter().any(|version| version.extent.live > 0) {
            let alive = held.segment.dead.as_ref().map(|dead| dead.alive(0..held.segment.rows));
            let picks = alive.as_deref().map_or(Picks::Run(0..held.segment.rows), Picks::list);
            let (positions, mut keys) = held.segment.keys(schema, &picks);
            let suspects = self.maybe_alive(schema, &Keys::within(schema, &positions, &keys));
            if let Some(rows) = suspects {
                let mut few = keys.empty_like();
                few.gather_from(&keys, &rows);
                keys = few;
            }
            self.write(schema, budget, |writer| writer.delete(&Keys::within(schema, &positions, &keys)));
        }
        self.len += held.segment.len() as u64;
        self.sealed = Some(Arc::new(self.runs().rebuilt(|held| Some(held.clone()), vec![Arc::new(held)])));
    }

    /// Those of some sorted keys that may have a live row, unless it is no faster to tell than to look each up.
    fn maybe_alive(&self, schema: &Schema, keys: &Keys<'_>) -> Option<Vec<u32>> {
        let reader = self.read();
        let sealed = reader.sealed_matches(schema, keys.columns())?;
        let is_written = |row| {
            reader
                .tables
                .iter()
                .any(|(table, extent)| extent.live > 0 && table.find(schema, &keys.key(row), *extent).is_some())
        };
        Some((0..keys.rows()).filter(|&row| sealed[row] || is_written(row)).map(|row| row as u32).collect())
    }

    /// Writes to the highest table, which is a new one unless that is open. Only the newest layers may be written.
    #[inline]
    pub fn write(&mut self, schema: &Schema, budget: &Budget, write: impl FnOnce(&mut Writer<'_, '_>)) {
        if !std::mem::replace(&mut self.open, true) {
            self.tables.push(Version::new(&budget.memory));
        }
        let (top, lower) = self.tables.split_last_mut().expect("a table is open");
        let mut table = top.table.write();
        let beneath = Reader::new(self.sealed.as_deref().unwrap_or(Runs::NONE), lower);
        write(&mut Writer { schema, table: &mut table, beneath: &beneath, len: &mut self.len, budget });
        table.charge();
        top.extent = table.extent;
        drop((beneath, table));
        if top.extent == Extent::default() {
            self.tables.pop();
            self.open = false;
        }
    }

    /// The bytes of a put's rows in all the columns that are in use, beside any text or bytes that it leaves out.
    pub fn widened_bytes(&self, schema: &Schema, change: &Change) -> usize {
        widened_bytes(schema, change, &self.left_out(schema, &change.columns))
    }

    /// About the most memory that a change adds until it is sealed.
    pub fn growth(&self, schema: &Schema, change: &Change) -> usize {
        if !change.kind.adds() {
            return 0;
        }
        // Its marks, and its places in the key and affinity indexes.
        let index_bytes = if schema.key.len() == 1 { 12 } else { 28 };
        let mut kept = self.left_out(schema, &change.columns);
        let bytes = widened_bytes(schema, change, &kept) + change.rows.len() * index_bytes;
        kept.retain(|at| matches!(schema.column(*at).ty, Type::Text | Type::Bytes));
        if kept.is_empty() {
            return bytes;
        }
        let (keys, reader) = (Keys::within(schema, &change.columns, &change.rows), self.read());
        let old = keys.last_of_each().into_iter().filter_map(|row| reader.find(schema, &keys.key(row as usize)));
        bytes + old.map(|place| kept_bytes(place, &kept)).sum::<usize>()
    }

    fn left_out(&self, schema: &Schema, positions: &[u16]) -> Positions {
        if positions.len() == schema.columns.len() {
            return Positions::new();
        }
        let reader = self.read();
        left_out(schema, positions, |at| reader.uses(at))
    }
}

impl Writer<'_, '_> {
    /// Writes `rows`, whose columns are at `positions`. The other columns keep their values, or are null.
    pub fn put(&mut self, positions: &[u16], rows: &Batch) {
        let kept = left_out(self.schema, positions, |at| self.table.pages.uses(at) || self.beneath.uses(at));
        if kept.is_empty() {
            return self.replace(positions, rows);
        }
        let columns: Positions = positions.iter().chain(&kept).copied().collect();
        let kept_types = kept.iter().map(|&at| self.schema.column(at).ty);
        let types = rows.columns.iter().map(|column| column.ty()).chain(kept_types);
        let mut scratch = std::mem::take(&mut self.table.scratch);
        if !scratch.iter().map(|cells| cells.column.ty()).eq(types.clone()) {
            scratch = types.clone().map(Cells::new).collect();
        }
        let (keys, row_width) = (Keys::within(self.schema, positions, rows), types.map(width).sum::<usize>());
        // Without this, a small write that names one wide row many times would copy it each time.
        let last = keys.last_of_each();
        let mut rest = &last[..];
        while !rest.is_empty() {
            let (named, others) = scratch.split_at_mut(positions.len());
            let (mut count, mut bytes) = (0, 0);
            while count < rest.len() && bytes < BATCH_BYTES {
                bytes += row_width + self.take_old(&keys.key(rest[count] as usize), &kept, others);
                count += 1;
            }
            let now = rest.split_off(..count).expect("no more were counted");
            named.iter_mut().zip(&rows.columns).for_each(|(out, source)| out.column.gather_from(source, now));
            self.append(Written::Cells(&columns, &scratch), false);
            scratch.iter_mut().for_each(Cells::clear);
        }
        if scratch.iter().map(Cells::heap_bytes).sum::<usize>() <= SCRATCH_BYTES_MAX {
            self.table.scratch = scratch;
        }
    }

    /// Writes `rows`, whose columns are at `positions`. The other columns are null.
    pub fn replace(&mut self, positions: &[u16], rows: &Batch) {
        self.append(Written::Batch(positions, rows), !self.beneath.is_empty());
    }

    /// Removes the rows with these keys.
    pub fn delete(&mut self, keys: &Keys<'_>) {
        for row in 0..keys.rows() {
            let key = keys.key(row);
            if self.table.remove(self.schema, &key) {
                *self.len -= 1;
            } else {
                self.hide(&key);
            }
        }
    }

    /// Appends whole rows. Unless it `hides`, none of their keys may be alive beneath.
    fn append(&mut self, rows: Written<'_>, hides: bool) {
        let (keys, mut done) = (rows.keys(self.schema), 0);
        while done < rows.len() {
            let ids = self.table.pages.append(self.schema, rows, done, &self.budget.large);
            for row in ids.clone() {
                let key = keys.key(done);
                if !self.table.link(self.schema, row, &key) {
                    *self.len += 1;
                    if hides {
                        self.hide(&key);
                    }
                }
                done += 1;
            }
            self.table.extent.end = ids.end;
        }
    }

    /// Appends to `out` the `kept` cells of a row that is about to be replaced, or nulls, and returns their text and
    /// bytes. A row that lies beneath is hidden.
    fn take_old(&mut self, key: &[Cell<'_>], kept: &[u16], out: &mut [Cells]) -> usize {
        let old = match self.table.find(self.schema, key, self.table.extent) {
            Some(row) => Some(self.table.pages.place(row)),
            None => self.hide(key),
        };
        let (picks, mut bytes) = (Picks::one(old.map_or(0, |old| old.offset)), 0);
        for (&at, out) in kept.iter().zip(out) {
            out.extend(old.and_then(|old| old.part.column(at)), &picks);
            bytes += out.column.data_bytes(out.column.len() - 1..out.column.len());
        }
        bytes
    }

    /// Hides the row beneath that has this key, if one is alive.
    #[inline]
    fn hide(&mut self, key: &[Cell<'_>]) -> Option<Place<'_>> {
        let place = self.beneath.find_where(self.schema, key, &[], |place| self.table.hide(place))?;
        *self.len -= 1;
        Some(place)
    }
}

/// The text and bytes that a new version of a row copies from these columns.
fn kept_bytes(place: Place<'_>, kept: &[u16]) -> usize {
    let bytes = |stored: Stored<'_>| stored.small_bytes(&Picks::one(place.offset));
    kept.iter().filter_map(|&at| place.part.column(at)).map(bytes).sum()
}

fn widened_bytes(schema: &Schema, change: &Change, kept: &[u16]) -> usize {
    change.rows.bytes() + change.rows.len() * kept.iter().map(|&at| width(schema.column(at).ty)).sum::<usize>()
}

/// The columns that are in use, and not at `positions`.
fn left_out(schema: &Schema, positions: &[u16], used: impl Fn(u16) -> bool) -> Positions {
    let count = schema.columns.len();
    if positions.iter().filter(|&&at| usize::from(at) < count).count() == count {
        return Positions::new();
    }
    (0..count as u16).filter(|&at| used(at) && !positions.contains(&at) && !schema.column(at).is_dropped()).collect()
}
