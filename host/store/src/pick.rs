//! Which rows of a table a scan reads.

use std::ops::{Bound, Range, RangeBounds};

use wasmgrid_model::{CacheDef, Error, Result, Schema};
use wasmgrid_record::{Column, Value, Values};

use crate::cell::{Cell, single};
use crate::order::Bounds;
use crate::segment::{NONE, RowId, Segment, offset_of, row_id, segment_of};
use crate::table::{Extent, Table};

/// How many rows are tested one by one before the lock is released.
const PICK_ROWS: usize = 4096;
/// Fewer live rows in a row than this are gathered one by one.
const RUN_ROWS_MIN: usize = 32;
/// An index that finds more than one row in this many is slower than testing them all.
const INDEX_SHARE: usize = 4;

/// Which rows a scan reads.
#[derive(Clone, Debug, PartialEq)]
pub enum Rows {
    /// All of them.
    All,
    /// All of them, with those of each affinity key one after another.
    Grouped,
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

/// [`Rows`], with each value as a column of one cell.
#[derive(Default)]
pub(crate) struct Filter {
    pub affinity: Option<Column>,
    range: Option<(u16, Bound<Column>, Bound<Column>)>,
}

/// Chooses rows of a locked table.
pub(crate) struct Picker<'a> {
    pub table: &'a Table,
    pub extent: Extent,
    pub filter: &'a Filter,
}

impl Picker<'_> {
    /// Picks among the keys of a family from `next` on, and returns where to go on.
    pub fn members(&self, schema: &Schema, mut next: RowId, picked: &mut Vec<RowId>) -> RowId {
        for _ in 0..PICK_ROWS {
            if next == NONE {
                break;
            }
            picked.extend(self.table.next_member(schema, &mut next, self.extent));
        }
        if let Some((position, bounds)) = self.filter.bounds() {
            let column = |row| self.table.segments.of(row).column(position);
            picked.retain(|&row| column(row).is_some_and(|column| is_within(column, row, bounds)));
        }
        // The chain runs from new to old, and memory is read faster forwards.
        picked.reverse();
        next
    }

    /// Picks whole families, in the order of their first rows from `next` on, and returns where to go on.
    /// `member` is the rest of a family that was too large to finish, or [`NONE`].
    pub fn families(&self, schema: &Schema, mut next: RowId, member: &mut RowId, picked: &mut Vec<RowId>) -> RowId {
        let segments = &self.table.segments;
        for _ in 0..PICK_ROWS {
            if *member != NONE {
                picked.extend(self.table.next_member(schema, member, self.extent));
                continue;
            }
            if next >= self.extent.end {
                return NONE;
            }
            let (segment, offset) = (segments.of(next), offset_of(next));
            if segment.sibling.get(offset) == NONE && segment.older.get(offset) == NONE {
                *member = self.table.first_member(schema, segments.cell(schema.affinity, next));
            }
            next = segments.after(next);
        }
        next
    }

    /// Chooses among the rows of one segment from `next` on, and returns where to go on.
    pub fn in_order(&self, next: RowId, run: &mut Range<RowId>, picked: &mut Vec<RowId>, may_run: bool) -> RowId {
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
        } else if may_run && let Some(long) = self.long_run(segment, next..end) {
            *run = long;
            run.end
        } else {
            let stop = end.min(next + PICK_ROWS as RowId);
            self.filter.pick(segment, next..stop, picked);
            picked.retain(alive);
            stop
        };
        match stop {
            _ if stop >= self.extent.end => NONE,
            _ if stop >= end => row_id(number + 1, 0),
            _ => stop,
        }
    }

    /// The first live rows among `rows`, if all of them are wanted and they are enough to copy as one piece.
    fn long_run(&self, segment: &Segment, rows: Range<RowId>) -> Option<Range<RowId>> {
        if self.filter.range.is_some() {
            return None;
        }
        let is_dead = |&died: &u32| died < self.extent.deaths;
        let stamps = segment.died.set_among(offset_of(rows.start), rows.len());
        let dead = stamps.iter().take_while(|died| is_dead(died)).count();
        let start = rows.start + dead as RowId;
        match stamps[dead..].iter().position(is_dead) {
            None => Some(start..rows.end),
            Some(alive) => (alive >= RUN_ROWS_MIN).then(|| start..start + alive as RowId),
        }
    }
}

impl Filter {
    pub fn new(cache: &CacheDef, rows: &Rows) -> Result<Self> {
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
            Rows::All | Rows::Grouped => Self::default(),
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

    /// Adds those of a run of the segment's rows that are in the range, dead or alive.
    fn pick(&self, segment: &Segment, rows: Range<RowId>, picked: &mut Vec<RowId>) {
        let Some((position, bounds)) = self.bounds() else { return picked.extend(rows) };
        let Some(column) = segment.column(position) else { return };
        let Values::I64(cells) = column.values() else {
            return picked.extend(rows.filter(|&row| is_within(column, row, bounds)));
        };
        let end = |bound, unbounded: i64, inward: i128| match bound {
            Bound::Included(Cell::Number(number)) => number,
            Bound::Excluded(Cell::Number(number)) => number + inward,
            _ => i128::from(unbounded),
        };
        let (low, high) = (end(bounds.0, i64::MIN, 1), end(bounds.1, i64::MAX, -1));
        if low <= high {
            // One comparison, whose outcome is the same for most rows.
            let within = |cell: i64| cell.wrapping_sub(low as i64) as u64 <= (high - low) as u64;
            let matches = cells[offset_of(rows.start)..].iter().zip(rows).filter(|&(&cell, _)| within(cell));
            picked.extend(matches.map(|(_, row)| row).filter(|&row| !column.is_null(offset_of(row))));
        }
    }

    /// What the segment's index finds, and how many rows it covers, if it has one that is worth using.
    pub fn search<'a>(&self, segment: &'a Segment) -> Option<(&'a [u16], usize)> {
        let (position, bounds) = self.bounds()?;
        let order = segment.order(position)?;
        let found = order.between(segment.column(position)?, bounds);
        (found.len() <= order.covered / INDEX_SHARE).then_some((found, order.covered))
    }
}

#[inline]
fn is_within(column: &Column, row: RowId, bounds: Bounds<'_>) -> bool {
    bounds.contains(&Cell::of(column, offset_of(row))) && !column.is_null(offset_of(row))
}

pub(crate) fn check_position(cache: &CacheDef, position: u16) -> Result<()> {
    if usize::from(position) < cache.schema.columns.len() {
        return Ok(());
    }
    Err(Error::refused(format!("`{}` has no column at position {position}", cache.name)))
}
