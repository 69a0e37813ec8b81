//! Reading a snapshot's rows, a batch at a time.

use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use wasmgrid_model::{CacheDef, Error, Result, Schema};
use wasmgrid_record::{Batch, Column, Type, Value};

use crate::BATCH_BYTES;
use crate::cell::{Cell, single, width};
use crate::order::Bounds;
use crate::segment::{NONE, RowId, Segment, Segments, offset_of, row_id, segment_of};
use crate::snapshot::Layers;
use crate::table::{Extent, Table, Version};

/// How many rows are tested one by one before the lock is released.
const PICK_ROWS: usize = 4096;
/// An index that finds more than one row in this many is slower than testing them all.
const INDEX_SHARE: usize = 4;

/// Which rows a scan reads.
#[derive(Clone, Debug, PartialEq)]
pub enum Rows {
    /// All of them.
    All,
    /// Those with this affinity key, found by index.
    Affinity(Value),
    /// Those whose cell in a column is within bounds, which a null never is. An ordered index on the column makes
    /// this faster and changes no answer.
    ///
    /// The bounds must fit the column. Text compares by its bytes, and floats by IEEE 754's total order, except
    /// that the two zeros are equal.
    Range {
        /// The column's position in the schema.
        column: u16,
        /// The low end.
        low: Bound<Value>,
        /// The high end.
        high: Bound<Value>,
        /// If given, only rows with this affinity key count.
        affinity: Option<Value>,
    },
}

/// A scan in progress. It holds its snapshot's rows, but no lock between calls.
pub struct Cursor {
    cache: Arc<CacheDef>,
    columns: Vec<u16>,
    filter: Filter,
    /// The table being read.
    version: Version,
    /// A draft, which hides some of that table's rows and is read after it.
    draft: Option<Version>,
    /// The next row to consider, if that is known yet; [`NONE`] at the end.
    next: Option<RowId>,
    /// Rows chosen but not yet copied: a run within one segment, or a list.
    run: Range<RowId>,
    picked: Vec<RowId>,
    copied: usize,
}

/// [`Rows`], with each value as a column of one cell.
#[derive(Default)]
struct Filter {
    affinity: Option<Column>,
    range: Option<(u16, Bound<Column>, Bound<Column>)>,
}

impl Cursor {
    pub(crate) fn new(cache: &Arc<CacheDef>, layers: &Layers, columns: &[u16], rows: &Rows) -> Result<Self> {
        columns.iter().try_for_each(|&at| check_position(cache, at))?;
        Ok(Self { filter: Filter::new(cache, rows)?, ..Self::all(cache, layers, columns.to_vec()) })
    }

    pub(crate) fn all(cache: &Arc<CacheDef>, layers: &Layers, columns: Vec<u16>) -> Self {
        Self {
            cache: cache.clone(),
            columns,
            filter: Filter::default(),
            version: layers.base.clone(),
            draft: layers.draft.clone(),
            next: None,
            run: 0..0,
            picked: Vec::new(),
            copied: 0,
        }
    }

    /// The whole rows of one table that are alive at `version`, from the id `start` on.
    pub(crate) fn since(cache: &Arc<CacheDef>, version: &Version, start: RowId, columns: Vec<u16>) -> Self {
        Self { next: Some(start), ..Self::all(cache, &Layers { base: version.clone(), draft: None }, columns) }
    }

    /// A batch with no rows, of the types that [`Cursor::fill`] appends.
    pub fn batch(&self) -> Batch {
        Batch::new(self.columns.iter().map(|&at| self.cache.schema.column(at).ty))
    }

    /// Appends up to `rows_max` more rows to `out`, and up to about [`BATCH_BYTES`]. Returns whether there may be
    /// more. Panics unless `out` has the types of the scan's columns.
    pub fn fill(&mut self, out: &mut Batch, rows_max: usize) -> bool {
        assert_eq!(out.columns.len(), self.columns.len(), "a batch of other columns than the scan's");
        let (mut rows_left, bytes_max) = (rows_max, out.bytes() + BATCH_BYTES);
        while self.choose() {
            let bytes_left = bytes_max.saturating_sub(out.bytes());
            if rows_left == 0 || bytes_left < BATCH_BYTES / 2 {
                return true;
            }
            rows_left -= self.copy(out, rows_left, bytes_left);
        }
        false
    }

    /// The rest of the rows, in batches that are not empty.
    pub fn batches(mut self) -> impl Iterator<Item = Batch> + Send + 'static {
        std::iter::from_fn(move || {
            let mut batch = self.batch();
            self.fill(&mut batch, usize::MAX);
            (!batch.is_empty()).then_some(batch)
        })
    }

    /// How many rows are left, without copying them.
    pub fn count(mut self) -> u64 {
        let mut count = 0;
        while self.choose() {
            count += (self.run.len() + self.picked.len() - self.copied) as u64;
            (self.run, self.copied) = (0..0, self.picked.len());
        }
        count
    }

    /// See [`Snapshot::rows_examined`](crate::Snapshot::rows_examined).
    pub(crate) fn rows_examined(&self) -> u64 {
        let table = self.version.table.read();
        let in_segment = |segment: &Segment| match self.filter.search(segment) {
            Some((found, covered)) => found.len() + segment.len() - covered,
            None => segment.len(),
        };
        let rows = match &self.filter.affinity {
            Some(affinity) => table.members(&self.cache.schema, Cell::of(affinity, 0)) as usize,
            None => table.segments.list().iter().map(in_segment).sum(),
        };
        rows as u64 + self.draft.as_ref().map_or(0, |draft| u64::from(draft.extent.live))
    }

    /// Chooses more rows unless some wait to be copied. Returns false at the end.
    fn choose(&mut self) -> bool {
        while self.run.is_empty() && self.copied == self.picked.len() {
            if self.next == Some(NONE) {
                let Some(draft) = self.draft.take() else { return false };
                (self.version, self.next) = (draft, None);
            }
            self.picked.clear();
            self.copied = 0;
            let draft = self.draft.as_ref().filter(|draft| draft.extent.hidden > 0);
            let draft = draft.map(|draft| (draft.table.read(), draft.extent));
            let table = self.version.table.read();
            let picker = Picker { table: &table, extent: self.version.extent, filter: &self.filter };
            self.next = Some(match &self.filter.affinity {
                Some(affinity) => {
                    let schema = &self.cache.schema;
                    let next = self.next.unwrap_or_else(|| table.first_member(schema, Cell::of(affinity, 0)));
                    picker.members(schema, next, &mut self.picked)
                }
                None => picker.in_order(self.next.unwrap_or(0), &mut self.run, &mut self.picked, draft.is_none()),
            });
            if let Some((draft, extent)) = &draft {
                self.picked.retain(|&row| !draft.hides(row, *extent));
            }
        }
        true
    }

    /// Copies at least one of the chosen rows, and returns how many.
    fn copy(&mut self, out: &mut Batch, rows_max: usize, bytes_max: usize) -> usize {
        let table = self.version.table.read();
        let row_width: usize = out.columns.iter().map(|column| width(column.ty())).sum();
        let mut count =
            rows_max.min(bytes_max / row_width.max(1)).min(self.run.len() + self.picked.len() - self.copied);
        while count > 1 && count * row_width + self.data_bytes(&table.segments, count) > bytes_max {
            count = count * 3 / 4;
        }
        let targets = self.columns.iter().zip(&mut out.columns);
        if self.run.is_empty() {
            let rows = &self.picked[self.copied..][..count];
            targets.for_each(|(&at, out)| table.segments.gather(at, rows, out));
            self.copied += count;
            return count;
        }
        let (segment, start) = (table.segments.of(self.run.start), offset_of(self.run.start));
        for (&at, out) in targets {
            match segment.column(at) {
                Some(column) => out.extend_from(column, start..start + count),
                None => out.extend_nulls(count),
            }
        }
        self.run.start += count as RowId;
        count
    }

    /// The text and bytes in the next `count` chosen rows.
    fn data_bytes(&self, segments: &Segments, count: usize) -> usize {
        let in_column = |at: u16| {
            let from = |row: RowId, count: usize| {
                let offsets = offset_of(row)..offset_of(row) + count;
                segments.of(row).column(at).map_or(0, |column| column.data_bytes(offsets))
            };
            if self.run.is_empty() {
                self.picked[self.copied..][..count].iter().map(|&row| from(row, 1)).sum()
            } else {
                from(self.run.start, count)
            }
        };
        let varies = |at: &u16| matches!(self.cache.schema.column(*at).ty, Type::Text | Type::Bytes);
        self.columns.iter().copied().filter(varies).map(in_column).sum()
    }
}

/// Chooses rows of a locked table.
struct Picker<'a> {
    table: &'a Table,
    extent: Extent,
    filter: &'a Filter,
}

impl Picker<'_> {
    /// Picks among the keys of a family from `next` on, and returns where to go on.
    fn members(&self, schema: &Schema, mut next: RowId, picked: &mut Vec<RowId>) -> RowId {
        for _ in 0..PICK_ROWS {
            if next == NONE {
                break;
            }
            picked.extend(self.table.next_member(schema, &mut next, self.extent));
        }
        self.keep_in_range(picked);
        // The chain runs from new to old, and memory is read faster forwards.
        picked.reverse();
        next
    }

    /// Chooses among the rows of one segment from `next` on, and returns where to go on.
    fn in_order(&self, next: RowId, run: &mut Range<RowId>, picked: &mut Vec<RowId>, may_run: bool) -> RowId {
        if next >= self.extent.end {
            return NONE;
        }
        let (number, segment) = (segment_of(next), self.table.segments.of(next));
        let end = row_id(number, segment.len()).min(self.extent.end);
        let alive = |row: &RowId| segment.died.get(offset_of(*row)) >= self.extent.deaths;
        let searched = if offset_of(next) == 0 { self.filter.search(segment) } else { None };
        let stop = if let Some((found, covered)) = searched {
            picked.extend(found.iter().map(|&at| row_id(number, at.into())).filter(|row| *row < end && alive(row)));
            row_id(number, covered)
        } else if may_run && self.filter.range.is_none() && (self.extent.deaths == 0 || segment.died.is_empty()) {
            *run = next..end;
            end
        } else {
            let stop = end.min(next + PICK_ROWS as RowId);
            picked.extend(next..stop);
            self.keep_in_range(picked);
            picked.retain(alive);
            stop
        };
        match stop {
            _ if stop >= self.extent.end => NONE,
            _ if stop >= end => row_id(number + 1, 0),
            _ => stop,
        }
    }

    fn keep_in_range(&self, picked: &mut Vec<RowId>) {
        let Some((position, bounds)) = self.filter.bounds() else { return };
        picked.retain(|&row| {
            let (column, offset) = (self.table.segments.of(row).column(position), offset_of(row));
            column.is_some_and(|column| bounds.contains(&Cell::of(column, offset)) && !column.is_null(offset))
        });
    }
}

impl Filter {
    fn new(cache: &CacheDef, rows: &Rows) -> Result<Self> {
        let cell = |at: u16, value: &Value| {
            let column = cache.schema.column(at);
            let cell = match value {
                Value::Null => Err(Error::refused("rows cannot be looked up by null")),
                _ => single(column.ty, value.as_ref()).map_err(Error::from),
            };
            cell.map_err(|error| error.context(format_args!("column `{}` of `{}`", column.name, cache.name)))
        };
        let affinity_cell = |value| cell(cache.schema.affinity, value);
        Ok(match rows {
            Rows::All => Self::default(),
            Rows::Affinity(value) => Self { affinity: Some(affinity_cell(value)?), range: None },
            Rows::Range { column, low, high, affinity } => {
                check_position(cache, *column)?;
                let bound = |bound: &Bound<Value>| match bound {
                    Bound::Included(value) => cell(*column, value).map(Bound::Included),
                    Bound::Excluded(value) => cell(*column, value).map(Bound::Excluded),
                    Bound::Unbounded => Ok(Bound::Unbounded),
                };
                let range = Some((*column, bound(low)?, bound(high)?));
                Self { affinity: affinity.as_ref().map(affinity_cell).transpose()?, range }
            }
        })
    }

    fn bounds(&self) -> Option<(u16, Bounds<'_>)> {
        let (position, low, high) = self.range.as_ref()?;
        let cell = |column| Cell::of(column, 0);
        Some((*position, (low.as_ref().map(cell), high.as_ref().map(cell))))
    }

    /// What the segment's index finds, and how many rows it covers, if it has one that is worth using.
    fn search<'a>(&self, segment: &'a Segment) -> Option<(&'a [u16], usize)> {
        let (position, bounds) = self.bounds()?;
        let order = segment.order(position)?;
        let found = order.between(segment.column(position)?, bounds);
        (found.len() <= order.covered / INDEX_SHARE).then_some((found, order.covered))
    }
}

fn check_position(cache: &CacheDef, position: u16) -> Result<()> {
    if usize::from(position) < cache.schema.columns.len() {
        return Ok(());
    }
    Err(Error::refused(format!("`{}` has no column at position {position}", cache.name)))
}
