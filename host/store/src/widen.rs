//! Puts that leave columns out: the rows keep their other cells, which takes more memory than the put shows.

use wasmgrid_model::{Change, ChangeKind, Schema};
use wasmgrid_record::{Batch, Type};

use crate::BATCH_BYTES;
use crate::cell::{Keys, width};
use crate::segment::{NONE, RowId};
use crate::snapshot::Layers;
use crate::table::{Extent, Table};

/// The table that a draft lies over, and the moment at which it sees it.
pub(crate) type Beneath<'a> = Option<(&'a Table, Extent)>;

/// Where a put finds the cells that it leaves out. A new row has [`NONE`].
#[derive(Clone, Copy)]
struct Old {
    row: RowId,
    beneath: bool,
}

impl Table {
    /// Writes `rows`, whose columns are at `positions`. The other columns keep their values, or are null. A draft
    /// hides the rows `beneath` that it replaces. `scratch` spares a caller that keeps it some allocations.
    pub fn put(&mut self, schema: &Schema, positions: &[u16], rows: &Batch, beneath: Beneath<'_>, scratch: &mut Batch) {
        let used = |at| self.segments.uses(at) || beneath.is_some_and(|(table, _)| table.segments.uses(at));
        let (keys, kept) = (Keys::within(schema, positions, rows), left_out(schema, positions, used));
        if kept.is_empty() {
            if beneath.is_some() {
                (0..keys.rows()).for_each(|row| _ = self.take_old(schema, &keys, row, beneath));
            }
            return self.replace(schema, positions, rows);
        }
        let columns = [positions, &kept].concat();
        let kept_types = kept.iter().map(|&at| schema.column(at).ty);
        let types = rows.columns.iter().map(|column| column.ty()).chain(kept_types);
        if !scratch.columns.iter().map(|column| column.ty()).eq(types.clone()) {
            *scratch = Batch::new(types.clone());
        }
        let row_width = types.map(width).sum();
        // Without this, a small write that names one large row many times would copy it each time.
        let last = keys.last_of_each();
        let mut rest = &last[..];
        while !rest.is_empty() {
            let old = self.take_batch(schema, &keys, rest, row_width, beneath);
            let (now, later) = rest.split_at(old.len());
            scratch.truncate(0);
            let (named, others) = scratch.columns.split_at_mut(positions.len());
            named.iter_mut().zip(&rows.columns).for_each(|(out, source)| out.gather_from(source, now));
            for run in old.chunk_by(|a, b| a.beneath == b.beneath) {
                let ids: Vec<RowId> = run.iter().map(|old| old.row).collect();
                let segments = &self.holder(run[0], beneath).segments;
                kept.iter().zip(&mut *others).for_each(|(&at, out)| segments.gather(at, &ids, out));
            }
            self.replace(schema, &columns, scratch);
            rest = later;
        }
    }

    /// [`Table::take_old`] for as many of the listed keys as make a batch.
    fn take_batch(
        &mut self,
        schema: &Schema,
        keys: &Keys<'_>,
        rows: &[u32],
        row_width: usize,
        beneath: Beneath<'_>,
    ) -> Vec<Old> {
        let mut bytes = 0;
        let take = |&row: &u32| {
            (bytes < BATCH_BYTES).then(|| {
                let old = self.take_old(schema, keys, row as usize, beneath);
                let data_bytes =
                    if old.row == NONE { 0 } else { self.holder(old, beneath).segments.data_bytes(old.row) };
                bytes += row_width + data_bytes;
                old
            })
        };
        rows.iter().map_while(take).collect()
    }

    /// The live version of a key that is about to be replaced. One that lies beneath is hidden.
    fn take_old(&mut self, schema: &Schema, keys: &Keys<'_>, row: usize, beneath: Beneath<'_>) -> Old {
        if let Some(row) = self.find(schema, keys.cells(row), self.extent) {
            return Old { row, beneath: false };
        }
        let found = beneath.and_then(|(table, extent)| table.find(schema, keys.cells(row), extent));
        let found = found.filter(|&row| !self.hides(row, self.extent));
        found.inspect(|&row| self.hide(row));
        Old { row: found.unwrap_or(NONE), beneath: found.is_some() }
    }

    fn holder<'a>(&'a self, old: Old, beneath: Beneath<'a>) -> &'a Self {
        beneath.filter(|_| old.beneath).map_or(self, |(table, _)| table)
    }
}

impl Layers {
    /// The columns that may be anything but null in some row.
    pub fn used_columns(&self, schema: &Schema) -> Vec<u16> {
        self.left_out(schema, &[])
    }

    /// The bytes of a put's rows in all the columns that are in use, beside any text or bytes that it leaves out.
    pub fn widened_bytes(&self, schema: &Schema, change: &Change) -> usize {
        widened_bytes(schema, change, &self.left_out(schema, &change.columns))
    }

    /// About the most memory that a change adds until the next compaction.
    pub fn growth(&self, schema: &Schema, change: &Change) -> usize {
        if change.kind == ChangeKind::Delete {
            return 0;
        }
        let kept = self.left_out(schema, &change.columns);
        let mut bytes = widened_bytes(schema, change, &kept) + change.rows.len() * index_row_bytes(schema);
        if kept.iter().any(|&at| matches!(schema.column(at).ty, Type::Text | Type::Bytes)) {
            let keys = Keys::within(schema, &change.columns, &change.rows);
            let data_bytes = |table: &Table, row| table.segments.data_bytes(row);
            let old = |row: u32| self.find(schema, keys.cells(row as usize), data_bytes);
            bytes += keys.last_of_each().into_iter().filter_map(old).sum::<usize>();
        }
        bytes
    }

    fn left_out(&self, schema: &Schema, positions: &[u16]) -> Vec<u16> {
        if positions.len() == schema.columns.len() {
            return Vec::new();
        }
        let (draft, base) = (self.draft.as_ref().map(|draft| draft.table.read()), self.base.table.read());
        left_out(schema, positions, |at| {
            base.segments.uses(at) || draft.as_ref().is_some_and(|draft| draft.segments.uses(at))
        })
    }
}

/// About what a row costs beside its cells: its marks, and its places in the key and affinity indexes.
pub(crate) fn index_row_bytes(schema: &Schema) -> usize {
    if schema.key.len() == 1 { 12 } else { 28 }
}

fn widened_bytes(schema: &Schema, change: &Change, kept: &[u16]) -> usize {
    change.rows.bytes() + change.rows.len() * kept.iter().map(|&at| width(schema.column(at).ty)).sum::<usize>()
}

/// The columns that are in use, and not at `positions`.
fn left_out(schema: &Schema, positions: &[u16], used: impl Fn(u16) -> bool) -> Vec<u16> {
    let count = schema.columns.len();
    if positions.iter().filter(|&&at| usize::from(at) < count).count() == count {
        return Vec::new();
    }
    (0..count as u16).filter(|&at| used(at) && !positions.contains(&at)).collect()
}
