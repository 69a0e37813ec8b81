//! Ordered indexes. Each segment has its own: the offsets of its first rows, sorted by one column.
//!
//! Cells never change, so an order is right for every snapshot, and a write does not touch it. Readers filter the
//! rows that it does not cover yet, and upkeep extends it before those are many.

use std::ops::{Bound, RangeBounds};

use parking_lot::RwLock;
use wasmgrid_model::Schema;
use wasmgrid_record::{Column, Values};

use crate::cell::Cell;
use crate::segment::Segment;
use crate::table::Table;

/// An order may leave this many rows uncovered, or one in [`UNCOVERED_SHARE`] if that is more.
const UNCOVERED_ROWS: usize = 64;
const UNCOVERED_SHARE: usize = 128;

/// The two ends of a range of cells.
pub(crate) type Bounds<'a> = (Bound<Cell<'a>>, Bound<Cell<'a>>);

#[derive(Clone)]
pub(crate) struct Order {
    /// The column's position in the schema.
    pub position: u16,
    /// How many of the segment's rows it covers.
    pub covered: usize,
    /// Those of them that are not null.
    offsets: Vec<u16>,
}

/// The memory that an ordered index on this many rows takes, whatever the column's type.
pub fn index_bytes(rows: u64) -> u64 {
    // Until a compaction it also covers the dead rows, which may be half as many.
    rows * size_of::<u16>() as u64 * 3 / 2
}

impl Order {
    pub fn heap_bytes(&self) -> usize {
        size_of::<Self>() + self.offsets.capacity() * size_of::<u16>()
    }

    /// The covered rows whose cell is within bounds.
    pub fn between(&self, column: &Column, (low, high): Bounds<'_>) -> &[u16] {
        let cell = |offset: &u16| Cell::of(column, usize::from(*offset));
        let rest = &self.offsets[self.offsets.partition_point(|at| !(low, Bound::Unbounded).contains(&cell(at)))..];
        // Most ranges are short, and this keeps the second search among cells that are close together.
        let within = |at: &u16| (Bound::Unbounded, high).contains(&cell(at));
        let mut reach = 1;
        while rest.get(reach - 1).is_some_and(within) {
            reach *= 4;
        }
        &rest[..rest[..reach.min(rest.len())].partition_point(within)]
    }

    fn cover(&mut self, column: &Column) {
        match column.values() {
            Values::I64(cells) => self.merge(column, |offset| cells[offset]),
            _ => self.merge(column, |offset| Cell::of(column, offset)),
        }
    }

    fn merge<K: Ord + Copy>(&mut self, column: &Column, key: impl Fn(usize) -> K) {
        let uncovered = (self.covered..column.len()).filter(|&offset| !column.is_null(offset));
        let mut added: Vec<(K, u16)> = uncovered.map(|offset| (key(offset), offset as u16)).collect();
        added.sort_unstable_by_key(|&(key, _)| key);
        let mut merged = Vec::with_capacity(self.offsets.len() + added.len());
        let mut old = self.offsets.iter().copied().peekable();
        for (new_key, offset) in added {
            while let Some(before) = old.next_if(|&at| key(at.into()) <= new_key) {
                merged.push(before);
            }
            merged.push(offset);
        }
        merged.extend(old);
        (self.offsets, self.covered) = (merged, column.len());
    }
}

/// Whether a segment has too many rows that the order of this column does not cover.
pub(crate) fn lags(segment: &Segment, position: u16) -> bool {
    let covered = segment.order(position).map_or(0, |order| order.covered);
    segment.column(position).is_some() && segment.len() - covered > UNCOVERED_ROWS.max(covered / UNCOVERED_SHARE)
}

/// Extends the orders that the schema asks for, and drops the others. It sorts copies, with the lock released.
pub(crate) fn refresh(table: &RwLock<Table>, schema: &Schema) {
    let segments = table.read().segments.list().len();
    for number in 0..segments {
        let wanted = |order: &Order| schema.indexes.contains(&order.position);
        if !table.read().segments.list()[number].orders.iter().all(wanted) {
            change(table, number, |orders| orders.retain(wanted));
        }
        for &position in &schema.indexes {
            let copied = copy_lagging(&table.read().segments.list()[number], position);
            if let Some((mut order, column)) = copied {
                order.cover(&column);
                change(table, number, |orders| {
                    orders.retain(|other| other.position != position);
                    orders.push(order);
                });
            }
        }
    }
}

fn copy_lagging(segment: &Segment, position: u16) -> Option<(Order, Column)> {
    let column = segment.column(position).filter(|_| lags(segment, position))?;
    let order = segment.order(position).cloned().unwrap_or(Order { position, covered: 0, offsets: Vec::new() });
    Some((order, column.clone()))
}

fn change(table: &RwLock<Table>, segment: usize, change: impl FnOnce(&mut Vec<Order>)) {
    let mut table = table.write();
    table.segments.change_orders(segment, change);
    table.charge();
}
