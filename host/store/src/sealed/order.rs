//! Ordered indexes. Each segment has its own: the offsets of its rows, sorted by one column.
//!
//! Cells never change, so an order is right for every snapshot, and a write does not touch it.

use wasmgrid_model::Reservation;
use wasmgrid_record::Column;

use super::{Segment, sorted_rows};
use crate::cell::Cell;
use crate::cells::Stored;
use crate::encoding::Packed;
use crate::picks::Picks;
use crate::snapshot::Budget;

pub(crate) struct Order {
    /// The column's position in the schema.
    pub position: u16,
    /// Of the rows where it is not null.
    offsets: Box<[u16]>,
    reservation: Reservation,
}

/// The memory that an ordered index on this many rows takes, whatever the column's type.
pub fn index_bytes(rows: u64) -> u64 {
    // Until a compaction it also covers the dead rows, which may be half as many.
    rows * size_of::<u16>() as u64 * 3 / 2
}

impl Order {
    /// Sorts by a column that the segment has.
    pub fn new(segment: &Segment, position: u16, budget: &Budget) -> Self {
        let packed = segment.column(position).expect("only a column with cells is indexed");
        let mut column = Column::new(packed.ty);
        Stored::Packed(packed).read(&Picks::Run(0..segment.rows), &mut column);
        let rows = sorted_rows(&[&column]).into_iter().filter(|&row| !column.is_null(row as usize));
        let offsets: Box<[u16]> = rows.map(|row| row as u16).collect();
        Self { position, reservation: budget.take(size_of::<Self>() + size_of_val(&*offsets)), offsets }
    }

    pub fn heap_bytes(&self) -> u64 {
        self.reservation.bytes()
    }

    /// The rows whose cell is at least `low` and below `high`.
    pub fn between(&self, column: &Packed, low: Cell<'_>, high: Option<Cell<'_>>) -> &[u16] {
        let is_below = |&row: &u16, end: Cell<'_>| match column.large.binary_search_by_key(&row.into(), |(row, _)| *row)
        {
            Ok(at) => Cell::of(column.large[at].1.cell(), 0) < end,
            Err(_) => column.compare(row.into(), end).is_lt(),
        };
        let rest = &self.offsets[self.offsets.partition_point(|row| is_below(row, low))..];
        let Some(high) = high else { return rest };
        // Most ranges are short.
        let mut reach = 1;
        while rest.get(reach - 1).is_some_and(|row| is_below(row, high)) {
            reach *= 4;
        }
        &rest[..rest[..(reach - 1).min(rest.len())].partition_point(|row| is_below(row, high))]
    }
}
