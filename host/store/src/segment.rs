//! A table's rows, in segments of bounded size, so that no vector is ever large enough to be slow to grow.

use std::ops::Range;
use std::sync::Arc;

use wasmgrid_model::{Memory, Reservation, Schema};
use wasmgrid_record::{Batch, Column};

use crate::cell::{Cell, width};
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
/// A write that would need more nulls than this, to bring a column into the open segment, starts a new one.
const BACKFILL_BYTES_MAX: usize = 64 << 10;

pub(crate) struct Segments {
    list: Vec<Segment>,
    /// By position, whether any segment holds the column.
    used: Vec<bool>,
    /// The cells of all rows, and of the dead ones.
    pub written_bytes: usize,
    pub dead_bytes: usize,
    heap_bytes: usize,
    /// The part of `heap_bytes` that sealed segments have reserved for themselves.
    sealed_bytes: usize,
    memory: Memory,
}

#[derive(Default)]
pub(crate) struct Segment {
    /// The columns that the cache had when the segment was opened. Later ones are null here, and so is an empty one.
    columns: Arc<[Column]>,
    rows: usize,
    /// The bytes of a row in the columns that it holds, beside any text or bytes.
    width: usize,
    /// Set once it takes no more rows. A later generation of the table may then share the cells, and their memory.
    sealed: Option<Arc<Reservation>>,
    pub written_bytes: usize,
    pub dead_bytes: usize,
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
    pub fn new(memory: &Memory) -> Self {
        let (list, used, memory) = (Vec::new(), Vec::new(), memory.clone());
        Self { list, used, written_bytes: 0, dead_bytes: 0, heap_bytes: 0, sealed_bytes: 0, memory }
    }

    pub fn list(&self) -> &[Segment] {
        &self.list
    }

    /// The memory that it takes, beside [`Segments::sealed_bytes`].
    pub fn own_bytes(&self) -> usize {
        self.heap_bytes - self.sealed_bytes + self.list.capacity() * size_of::<Segment>() + self.used.capacity()
    }

    pub fn sealed_bytes(&self) -> usize {
        self.sealed_bytes
    }

    /// Whether the column may be anything but null in some row.
    #[inline]
    pub fn uses(&self, position: u16) -> bool {
        self.used.get(usize::from(position)).is_some_and(|&used| used)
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

    /// The id of the row that comes after this one, or will.
    #[inline]
    pub fn after(&self, row: RowId) -> RowId {
        if offset_of(row) + 1 < self.of(row).len() { row + 1 } else { row_id(segment_of(row) + 1, 0) }
    }

    /// The text and bytes in a row.
    pub fn data_bytes(&self, row: RowId) -> usize {
        let (offset, columns) = (offset_of(row), self.of(row).columns.iter());
        columns.filter(|column| !column.is_empty()).map(|column| column.data_bytes(offset..offset + 1)).sum()
    }

    /// Stamps a row as dead.
    pub fn kill(&mut self, row: RowId, deaths: u32) {
        self.mark(row, |segment| &mut segment.died, deaths);
        let bytes = self.of(row).width + self.data_bytes(row);
        self.list[segment_of(row)].dead_bytes += bytes;
        self.dead_bytes += bytes;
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

    /// Appends as many of the rows from `start` on as one segment takes, and returns their ids. The columns that are
    /// not at `positions` are null.
    pub fn append(&mut self, schema: &Schema, positions: &[u16], rows: &Batch, start: usize) -> Range<RowId> {
        let named = || positions.iter().map(|&at| usize::from(at)).zip(&rows.columns);
        let carried = self.make_open(schema, named());
        let number = self.list.len() - 1;
        let segment = &mut self.list[number];
        let offset = segment.rows;
        let count = (rows.len() - start).min(SEGMENT_ROWS_MAX - offset).min(SEGMENT_BYTES_MAX / segment.width.max(1));
        let (run, end, mut data_bytes) = (start..start + count, offset + count, 0);
        let columns = Arc::get_mut(&mut segment.columns).expect("only sealed cells are shared");
        for (at, source) in named() {
            let Some(column) = columns.get_mut(at).filter(|column| !(column.is_empty() && is_all_null(source))) else {
                continue;
            };
            data_bytes += source.data_bytes(run.clone());
            column.reserve(end - column.len(), source.data_bytes(run.clone()));
            pad(column, offset);
            column.extend_from(source, run.clone());
        }
        carried.into_iter().for_each(|at| pad(&mut columns[at], end));
        let mut row_width = 0;
        for (column, used) in columns.iter_mut().zip(&mut self.used).filter(|(column, _)| !column.is_empty()) {
            pad(column, end);
            (*used, row_width) = (true, row_width + width(column.ty()));
        }
        let added = end * row_width - offset * segment.width + data_bytes;
        (segment.rows, segment.width) = (end, row_width);
        segment.written_bytes += added;
        self.written_bytes += added;
        self.recount(number);
        row_id(number, offset)..row_id(number, end)
    }

    /// Appends a segment from [`Segment::share`], and returns its rows' ids.
    pub fn adopt(&mut self, segment: Segment) -> Range<RowId> {
        self.seal();
        self.used.resize(self.used.len().max(segment.columns.len()), false);
        self.used.iter_mut().zip(segment.columns.iter()).for_each(|(used, column)| *used |= !column.is_empty());
        self.written_bytes += segment.written_bytes;
        self.sealed_bytes += segment.cells_bytes();
        let (number, rows) = (self.list.len(), segment.rows);
        self.list.push(segment);
        self.recount(number);
        row_id(number, 0)..row_id(number, rows)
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

    /// Makes the last segment one that can take these columns. If the last had to make way for lack of some, returns
    /// the columns that it held: the new one holds them too, so that writes of different columns share a segment.
    fn make_open<'a>(&mut self, schema: &Schema, named: impl Iterator<Item = (usize, &'a Column)>) -> Vec<usize> {
        let mut carried = Vec::new();
        if let Some(last) = self.list.last().filter(|last| last.is_open(schema)) {
            let lacks = |at: usize| last.columns.get(at).is_some_and(Column::is_empty);
            let brought = named.filter(|&(at, source)| lacks(at) && !is_all_null(source));
            if last.rows * brought.map(|(_, source)| width(source.ty())).sum::<usize>() <= BACKFILL_BYTES_MAX {
                return carried;
            }
            carried.extend((0..last.columns.len()).filter(|&at| !lacks(at)));
        }
        self.seal();
        if self.list.is_empty() {
            self.list.reserve_exact(1);
        }
        self.used.resize(self.used.len().max(schema.columns.len()), false);
        let columns = schema.columns.iter().map(|column| Column::new(column.ty)).collect();
        self.list.push(Segment { columns, ..Segment::default() });
        carried
    }

    fn seal(&mut self) {
        let Some(last) = self.list.last_mut().filter(|last| last.sealed.is_none()) else { return };
        // A clone has no spare room.
        last.columns = last.columns.iter().cloned().collect();
        let mut reservation = self.memory.reservation();
        reservation.set(last.cells_bytes() as u64);
        self.sealed_bytes += last.cells_bytes();
        last.sealed = Some(Arc::new(reservation));
        self.recount(self.list.len() - 1);
    }

    fn recount(&mut self, number: usize) {
        let segment = &mut self.list[number];
        let marks = segment.died.0.capacity() + segment.older.0.capacity() + segment.sibling.0.capacity();
        let bytes = segment.cells_bytes()
            + segment.orders.iter().map(Order::heap_bytes).sum::<usize>()
            + marks * size_of::<u32>();
        self.heap_bytes = self.heap_bytes + bytes - std::mem::replace(&mut segment.heap_bytes, bytes);
    }
}

impl Segment {
    #[inline]
    pub fn len(&self) -> usize {
        self.rows
    }

    /// The column, unless it is null in all these rows.
    #[inline]
    pub fn column(&self, position: u16) -> Option<&Column> {
        self.columns.get(usize::from(position)).filter(|column| !column.is_empty())
    }

    pub fn is_sealed(&self) -> bool {
        self.sealed.is_some()
    }

    /// A sealed segment's cells, without its marks or indexes. Nothing is copied.
    pub fn share(&self) -> Self {
        let Self { rows, width, written_bytes, .. } = *self;
        let (columns, sealed) = (self.columns.clone(), self.sealed.clone());
        Self { columns, rows, width, sealed, written_bytes, ..Self::default() }
    }

    pub fn order(&self, position: u16) -> Option<&Order> {
        self.orders.iter().find(|order| order.position == position)
    }

    fn is_open(&self, schema: &Schema) -> bool {
        self.sealed.is_none()
            && self.columns.len() == schema.columns.len()
            && self.len() < SEGMENT_ROWS_MAX
            && self.heap_bytes < SEGMENT_BYTES_MAX
    }

    pub fn cells_bytes(&self) -> usize {
        size_of_val(&self.columns[..]) + self.columns.iter().map(Column::heap_bytes).sum::<usize>()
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

/// Whether a column, which has cells, has only nulls.
#[inline]
pub(crate) fn is_all_null(column: &Column) -> bool {
    column.is_null(0) && column.nulls().iter().map(|bits| bits.count_ones() as usize).sum::<usize>() == column.len()
}

/// Adds nulls until the column has this many cells.
#[inline]
fn pad(column: &mut Column, rows: usize) {
    if column.len() < rows {
        column.reserve(rows - column.len(), 0);
        column.extend_nulls(rows - column.len());
    }
}
