//! A table's rows, in pages of bounded size, so that no vector is ever large enough to be slow to grow.

use std::ops::Range;

use smallvec::SmallVec;
use wasmgrid_model::{Memory, Schema};
use wasmgrid_record::{Batch, Column};

use crate::cell::{Cell, Keys, is_all_null, key_order, width};
use crate::cells::{Cells, LARGE_BYTES_MIN, Large, Stored, has_large};
use crate::part::{NONE, PART_ROWS_MAX, Part, PartId, Place, RowId, next_part_id, offset_of, page_of, row_id};
use crate::picks::Picks;

/// A page this large takes no more writes. One write can add little enough that a column stays far below 2 GiB.
const PAGE_BYTES_MAX: usize = 8 << 20;
/// Writes are refused past this, which leaves ids for those already on their way.
pub(crate) const PAGES_MAX: usize = 60_000;
/// A write that would need more nulls than this, to bring a column into the open page, starts a new one.
const BACKFILL_BYTES_MAX: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Pages {
    list: Vec<Page>,
    /// By position, whether any page holds the column.
    used: SmallVec<[bool; 16]>,
    /// The cells of all rows, of the dead ones, and the large ones among all.
    pub written_bytes: usize,
    pub dead_bytes: usize,
    pub large_bytes: usize,
    heap_bytes: usize,
}

#[derive(Default)]
pub(crate) struct Page {
    pub id: PartId,
    /// The columns that the cache had when the page was opened. Later ones are null here, and so is an empty one.
    columns: Box<[Cells]>,
    /// The positions of those that are not empty.
    held: SmallVec<[u16; 12]>,
    rows: usize,
    /// The bytes of a row in the columns that it holds, beside any text or bytes.
    width: usize,
    /// How many rows of the table had died before this one did.
    pub died: Marks,
    /// The version of the same key before this one.
    pub older: Marks,
    /// For a key's first version: the first version of the key before it with the same affinity key.
    pub sibling: Marks,
    heap_bytes: usize,
}

/// A number for each row, which is [`NONE`] and takes no memory until set.
#[derive(Default)]
pub(crate) struct Marks(Vec<u32>);

/// Rows on their way into a table. The columns that it does not name are null.
#[derive(Clone, Copy)]
pub(crate) enum Written<'a> {
    Batch(&'a [u16], &'a Batch),
    Cells(&'a [u16], &'a [Cells]),
}

impl Pages {
    pub fn list(&self) -> &[Page] {
        &self.list
    }

    /// The memory that it takes, without the large cells.
    pub fn heap_bytes(&self) -> usize {
        self.heap_bytes + self.list.capacity() * size_of::<Page>()
    }

    /// Whether the column may be anything but null in some row.
    #[inline]
    pub fn uses(&self, position: u16) -> bool {
        self.used.get(usize::from(position)).is_some_and(|&used| used)
    }

    #[inline]
    pub fn of(&self, row: RowId) -> &Page {
        &self.list[page_of(row)]
    }

    #[inline]
    pub fn place(&self, row: RowId) -> Place<'_> {
        Place { part: Part::Page(self.of(row)), offset: offset_of(row) }
    }

    /// A cell of the key.
    #[inline]
    pub fn cell(&self, position: u16, row: RowId) -> Cell<'_> {
        Cell::of(&self.of(row).columns[usize::from(position)].column, offset_of(row))
    }

    #[inline]
    pub fn key<'a>(&'a self, schema: &'a Schema, row: RowId) -> impl Iterator<Item = Cell<'a>> + Clone {
        let columns = &self.of(row).columns;
        key_order(schema).map(move |at| Cell::of(&columns[usize::from(at)].column, offset_of(row)))
    }

    #[inline]
    pub fn has_key(&self, schema: &Schema, row: RowId, key: &[Cell<'_>]) -> bool {
        self.key(schema, row).zip(key).all(|(own, other)| own == *other)
    }

    #[inline]
    pub fn died(&self, row: RowId) -> u32 {
        self.of(row).died.get(offset_of(row))
    }

    /// Calls `visit` with each stretch of the listed rows that lies in one page.
    #[inline]
    pub fn for_each_piece(&self, rows: &[RowId], mut visit: impl FnMut(Part<'_>, Picks<'_>)) {
        if let [only] = &self.list[..] {
            return visit(Part::Page(only), Picks::list(rows));
        }
        for rows in rows.chunk_by(|&a, &b| page_of(a) == page_of(b)) {
            visit(Part::Page(self.of(rows[0])), Picks::List { rows, base: row_id(page_of(rows[0]), 0) });
        }
    }

    /// Stamps a row as dead.
    pub fn kill(&mut self, row: RowId, deaths: u32) {
        self.mark(row, |page| &mut page.died, deaths);
        self.dead_bytes += self.of(row).row_bytes(offset_of(row));
    }

    /// Sets one of a row's marks.
    #[inline]
    pub fn mark(&mut self, row: RowId, which: impl Fn(&mut Page) -> &mut Marks, value: u32) {
        let page = &mut self.list[page_of(row)];
        if offset_of(row) >= which(page).0.len() {
            let rows = page.len();
            let marks = &mut which(page).0;
            let grows = marks.capacity() < rows;
            if grows {
                marks.reserve_exact(rows.max(marks.len() + marks.len() / 4).min(PART_ROWS_MAX) - marks.len());
            }
            marks.resize(rows, NONE);
            if grows {
                self.recount(page_of(row));
            }
        }
        which(&mut self.list[page_of(row)]).0[offset_of(row)] = value;
    }

    /// Appends as many of the rows from `start` on as one page takes, and returns their ids. New large cells count
    /// against `memory`.
    pub fn append(&mut self, schema: &Schema, rows: Written<'_>, start: usize, memory: &Memory) -> Range<RowId> {
        if let Written::Batch(positions, batch) = rows
            && let Some(row) = self.append_single(schema, positions, batch)
        {
            return row..row + 1;
        }
        let carried = self.make_open(schema, rows);
        let number = self.list.len() - 1;
        let page = &mut self.list[number];
        let offset = page.rows;
        let count = (rows.len() - start).min(PART_ROWS_MAX - offset).min(PAGE_BYTES_MAX / page.width.max(1));
        let (run, end, mut data_bytes) = (start..start + count, offset + count, 0);
        for (at, source, large) in rows.columns() {
            let Some(cells) = page.columns.get_mut(usize::from(at)) else { continue };
            if cells.column.is_empty() && is_all_null(source) {
                continue;
            }
            let parts = large.is_empty() && has_large(source, run.clone()) && !schema.key.contains(&at);
            cells.column.reserve(end - cells.column.len(), if parts { 0 } else { source.data_bytes(run.clone()) });
            pad(&mut cells.column, offset);
            let first_large = cells.large.len();
            if parts {
                cells.extend_parting(source, run.clone());
            } else {
                cells.extend(Some(Stored::Plain(source, large)), &Picks::Run(run.clone()));
            }
            data_bytes += cells.column.data_bytes(offset..end);
            for (_, large) in &cells.large[first_large..] {
                large.charge(memory);
                data_bytes += large.len();
                self.large_bytes += large.len();
            }
        }
        carried.into_iter().for_each(|at| pad(&mut page.columns[at].column, end));
        let mut row_width = 0;
        page.held.clear();
        for (at, cells) in (0..).zip(&mut page.columns).filter(|(_, cells)| !cells.column.is_empty()) {
            pad(&mut cells.column, end);
            page.held.push(at);
            (self.used[usize::from(at)], row_width) = (true, row_width + width(cells.column.ty()));
        }
        self.written_bytes += end * row_width - offset * page.width + data_bytes;
        (page.rows, page.width) = (end, row_width);
        self.recount(number);
        row_id(number, offset)..row_id(number, end)
    }

    /// The same in a fraction of the time, if the batch is one small row with just the columns that the open page has.
    #[inline]
    fn append_single(&mut self, schema: &Schema, positions: &[u16], batch: &Batch) -> Option<RowId> {
        let (number, page) = self.list.iter_mut().enumerate().next_back().filter(|(_, page)| page.is_open(schema))?;
        if batch.len() != 1 || positions != &page.held[..] {
            return None;
        }
        let data_bytes: usize = batch.columns.iter().map(|column| column.data_bytes(0..1)).sum();
        if data_bytes >= LARGE_BYTES_MIN {
            return None;
        }
        let mut heap_bytes = page.heap_bytes;
        for (&at, source) in positions.iter().zip(&batch.columns) {
            let column = &mut page.columns[usize::from(at)].column;
            heap_bytes -= column.heap_bytes();
            column.reserve(1, data_bytes);
            column.push(source.get(0)).expect("a checked cell fits its column");
            heap_bytes += column.heap_bytes();
        }
        self.heap_bytes += heap_bytes - std::mem::replace(&mut page.heap_bytes, heap_bytes);
        self.written_bytes += page.width + data_bytes;
        page.rows += 1;
        Some(row_id(number, page.rows - 1))
    }

    /// Makes the last page one that can take these columns. If the last had to make way for lack of some, returns
    /// the columns that it held: the new one holds them too, so that writes of different columns share a page.
    fn make_open(&mut self, schema: &Schema, rows: Written<'_>) -> Vec<usize> {
        let mut carried = Vec::new();
        if let Some(last) = self.list.last().filter(|last| last.is_open(schema)) {
            let lacks = |at: usize| last.columns.get(at).is_some_and(|cells| cells.column.is_empty());
            let brought = rows.columns().filter(|&(at, source, _)| lacks(at.into()) && !is_all_null(source));
            if last.rows * brought.map(|(_, source, _)| width(source.ty())).sum::<usize>() <= BACKFILL_BYTES_MAX {
                return carried;
            }
            carried.extend((0..last.columns.len()).filter(|&at| !lacks(at)));
        }
        if self.list.is_empty() {
            self.list.reserve_exact(1);
        }
        self.used.resize(self.used.len().max(schema.columns.len()), false);
        let columns = schema.columns.iter().map(|column| Cells::new(column.ty)).collect();
        self.list.push(Page { id: next_part_id(), columns, ..Page::default() });
        carried
    }

    fn recount(&mut self, number: usize) {
        let page = &mut self.list[number];
        let marks = page.died.0.capacity() + page.older.0.capacity() + page.sibling.0.capacity();
        let cells = size_of_val(&*page.columns) + page.columns.iter().map(Cells::heap_bytes).sum::<usize>();
        let bytes = cells + marks * size_of::<u32>();
        self.heap_bytes = self.heap_bytes + bytes - std::mem::replace(&mut page.heap_bytes, bytes);
    }
}

impl Page {
    #[inline]
    pub fn len(&self) -> usize {
        self.rows
    }

    /// The column, unless it is null in all these rows.
    #[inline]
    pub fn column(&self, position: u16) -> Option<&Cells> {
        self.columns.get(usize::from(position)).filter(|cells| !cells.column.is_empty())
    }

    pub fn row_bytes(&self, offset: usize) -> usize {
        let filled = self.columns.iter().filter(|cells| !cells.column.is_empty());
        let bytes = |cells: &Cells| {
            cells.column.data_bytes(offset..offset + 1) + cells.stored().large_bytes(&Picks::one(offset))
        };
        self.width + filled.map(bytes).sum::<usize>()
    }

    fn is_open(&self, schema: &Schema) -> bool {
        self.columns.len() == schema.columns.len() && self.len() < PART_ROWS_MAX && self.heap_bytes < PAGE_BYTES_MAX
    }
}

impl Marks {
    #[inline]
    pub fn get(&self, offset: usize) -> u32 {
        self.0.get(offset).copied().unwrap_or(NONE)
    }

    /// The marks of these rows. It may end early: the rest are [`NONE`].
    pub fn among(&self, rows: Range<usize>) -> &[u32] {
        &self.0[rows.start.min(self.0.len())..rows.end.min(self.0.len())]
    }
}

impl<'a> Written<'a> {
    #[inline]
    pub fn len(self) -> usize {
        self.column(0).0.len()
    }

    #[inline]
    pub fn keys(self, schema: &Schema) -> Keys<'a> {
        Keys::among(schema, self.positions(), |at| self.column(at).0)
    }

    #[inline]
    fn positions(self) -> &'a [u16] {
        let (Self::Batch(positions, _) | Self::Cells(positions, _)) = self;
        positions
    }

    #[inline]
    fn column(self, at: usize) -> (&'a Column, &'a [(u32, Large)]) {
        match self {
            Self::Batch(_, batch) => (&batch.columns[at], &[]),
            Self::Cells(_, cells) => (&cells[at].column, &cells[at].large),
        }
    }

    #[inline]
    fn columns(self) -> impl Iterator<Item = (u16, &'a Column, &'a [(u32, Large)])> {
        self.positions().iter().enumerate().map(move |(at, &position)| {
            let (column, large) = self.column(at);
            (position, column, large)
        })
    }
}

/// Adds nulls until the column has this many cells.
#[inline]
fn pad(column: &mut Column, rows: usize) {
    if column.len() < rows {
        column.reserve(rows - column.len(), 0);
        column.extend_nulls(rows - column.len());
    }
}
