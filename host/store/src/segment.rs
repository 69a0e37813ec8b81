//! A table's rows, in segments of bounded size, so that no vector is ever large enough to be slow to grow.

use std::ops::Range;

use wasmgrid_model::Schema;
use wasmgrid_record::{Batch, Column};

use crate::cell::Cell;
use crate::order::Order;

/// A row's segment in the high half and its offset there in the low half. Later rows have higher ids.
pub(crate) type RowId = u32;

/// No row; and the stamp of a row that has not died.
pub(crate) const NONE: u32 = u32::MAX;

const OFFSET_BITS: u32 = 16;
const SEGMENT_ROWS_MAX: usize = 1 << OFFSET_BITS;
/// A segment this large takes no more writes. One write can add little enough that a column stays far below 2 GiB.
const SEGMENT_BYTES_MAX: usize = 8 << 20;
/// Writes are refused past this, which leaves ids for those already on their way.
pub(crate) const SEGMENTS_MAX: usize = 60_000;

#[derive(Default)]
pub(crate) struct Segments {
    list: Vec<Segment>,
    heap_bytes: usize,
}

#[derive(Default)]
pub(crate) struct Segment {
    /// The columns that the cache had when the segment was opened. Later ones are null here.
    pub columns: Vec<Column>,
    /// How many rows of the table had died before this one did.
    pub died: Marks,
    /// The version of the same key before this one.
    pub older: Marks,
    /// For a key's first version: the first version of the key before it with the same affinity key.
    pub sibling: Marks,
    pub orders: Vec<Order>,
    heap_bytes: usize,
}

/// A number for each row, which is [`NONE`] and takes no memory until set.
#[derive(Default)]
pub(crate) struct Marks(Vec<u32>);

#[inline]
pub(crate) fn row_id(segment: usize, offset: usize) -> RowId {
    ((segment << OFFSET_BITS) + offset) as RowId
}

#[inline]
pub(crate) fn segment_of(row: RowId) -> usize {
    (row >> OFFSET_BITS) as usize
}

#[inline]
pub(crate) fn offset_of(row: RowId) -> usize {
    row as usize % SEGMENT_ROWS_MAX
}

impl Segments {
    pub fn list(&self) -> &[Segment] {
        &self.list
    }

    pub fn heap_bytes(&self) -> usize {
        self.heap_bytes + self.list.capacity() * size_of::<Segment>()
    }

    #[inline]
    pub fn of(&self, row: RowId) -> &Segment {
        &self.list[segment_of(row)]
    }

    /// A cell of the key.
    #[inline]
    pub fn cell(&self, position: u16, row: RowId) -> Cell<'_> {
        Cell::of(&self.of(row).columns[usize::from(position)], offset_of(row))
    }

    #[inline]
    pub fn key<'a>(&'a self, schema: &'a Schema, row: RowId) -> impl Iterator<Item = Cell<'a>> + Clone {
        let columns = &self.of(row).columns;
        schema.key.iter().map(move |&at| Cell::of(&columns[usize::from(at)], offset_of(row)))
    }

    #[inline]
    pub fn has_key<'a>(&self, schema: &Schema, row: RowId, key: impl Iterator<Item = Cell<'a>>) -> bool {
        self.key(schema, row).zip(key).all(|(own, other)| own == other)
    }

    #[inline]
    pub fn died(&self, row: RowId) -> u32 {
        self.of(row).died.get(offset_of(row))
    }

    /// Whether `row` was appended right after `before`.
    #[inline]
    pub fn follows(&self, row: RowId, before: RowId) -> bool {
        row == before + 1 || row == row_id(segment_of(before) + 1, 0) && offset_of(before) + 1 == self.of(before).len()
    }

    /// The text and bytes in a row.
    pub fn data_bytes(&self, row: RowId) -> usize {
        let offset = offset_of(row);
        self.of(row).columns.iter().map(|column| column.data_bytes(offset..offset + 1)).sum()
    }

    /// Sets one of a row's marks.
    #[inline]
    pub fn mark(&mut self, row: RowId, which: impl Fn(&mut Segment) -> &mut Marks, value: u32) {
        let segment = &mut self.list[segment_of(row)];
        if offset_of(row) >= which(segment).0.len() {
            let rows = segment.len();
            let marks = &mut which(segment).0;
            let grows = marks.capacity() < rows;
            if grows {
                marks.reserve_exact(rows.max(marks.len() + marks.len() / 4).min(SEGMENT_ROWS_MAX) - marks.len());
            }
            marks.resize(rows, NONE);
            if grows {
                self.recount(segment_of(row));
            }
        }
        which(&mut self.list[segment_of(row)]).0[offset_of(row)] = value;
    }

    /// Changes a segment's ordered indexes.
    pub fn change_orders(&mut self, segment: usize, change: impl FnOnce(&mut Vec<Order>)) {
        change(&mut self.list[segment].orders);
        self.recount(segment);
    }

    /// Appends as many of the whole rows from `start` on as one segment takes, and returns their ids.
    pub fn append(&mut self, schema: &Schema, positions: &[u16], rows: &Batch, start: usize) -> Range<RowId> {
        if !self.list.last().is_some_and(|last| last.is_open(schema)) {
            self.open(schema);
        }
        let number = self.list.len() - 1;
        let segment = &mut self.list[number];
        let offset = segment.len();
        let run = start..rows.len().min(start + SEGMENT_ROWS_MAX - offset);
        for (&at, source) in positions.iter().zip(&rows.columns) {
            if let Some(column) = segment.columns.get_mut(usize::from(at)) {
                column.reserve(run.len(), source.data_bytes(run.clone()));
                column.extend_from(source, run.clone());
            }
        }
        self.recount(number);
        row_id(number, offset)..row_id(number, offset + run.len())
    }

    /// Appends to `out` one column of the listed rows. [`NONE`] gives a null.
    pub fn gather(&self, position: u16, rows: &[RowId], out: &mut Column) {
        for run in rows.chunk_by(|&a, &b| segment_of(a) == segment_of(b)) {
            match self.list.get(segment_of(run[0])).and_then(|segment| segment.column(position)) {
                Some(column) => out.gather(column, run.iter().map(|&row| offset_of(row))),
                None => out.extend_nulls(run.len()),
            }
        }
    }

    fn open(&mut self, schema: &Schema) {
        if let Some(last) = self.list.last_mut() {
            // A clone has no spare room.
            last.columns = last.columns.clone();
            self.recount(self.list.len() - 1);
        } else {
            self.list.reserve_exact(1);
        }
        let columns = schema.columns.iter().map(|column| Column::new(column.ty)).collect();
        self.list.push(Segment { columns, ..Segment::default() });
    }

    fn recount(&mut self, number: usize) {
        let segment = &mut self.list[number];
        let marks = segment.died.0.capacity() + segment.older.0.capacity() + segment.sibling.0.capacity();
        let bytes = size_of_val(&segment.columns[..])
            + segment.columns.iter().map(Column::heap_bytes).sum::<usize>()
            + segment.orders.iter().map(Order::heap_bytes).sum::<usize>()
            + marks * size_of::<u32>();
        self.heap_bytes = self.heap_bytes + bytes - std::mem::replace(&mut segment.heap_bytes, bytes);
    }
}

impl Segment {
    #[inline]
    pub fn len(&self) -> usize {
        self.columns[0].len()
    }

    /// The column, unless it was added after these rows were written.
    #[inline]
    pub fn column(&self, position: u16) -> Option<&Column> {
        self.columns.get(usize::from(position))
    }

    pub fn order(&self, position: u16) -> Option<&Order> {
        self.orders.iter().find(|order| order.position == position)
    }

    fn is_open(&self, schema: &Schema) -> bool {
        self.columns.len() == schema.columns.len()
            && self.len() < SEGMENT_ROWS_MAX
            && self.heap_bytes < SEGMENT_BYTES_MAX
    }
}

impl Marks {
    #[inline]
    pub fn get(&self, offset: usize) -> u32 {
        self.0.get(offset).copied().unwrap_or(NONE)
    }

    /// The marks of `count` rows from `offset` on. It may end early: the rest are [`NONE`].
    pub fn set_among(&self, offset: usize, count: usize) -> &[u32] {
        &self.0[offset.min(self.0.len())..(offset + count).min(self.0.len())]
    }
}
