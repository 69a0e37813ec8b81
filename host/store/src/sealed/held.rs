//! A segment as a partition holds it: counted against the memory budget, and ready to be searched.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

use wasmgrid_model::{Reservation, Schema};

use super::order::Order;
use super::{Dead, Segment};
use crate::cell::{Cell, Owned, key_order};
use crate::part::{PartId, next_part_id};
use crate::snapshot::Budget;

/// A search finds its place among every so many rows before it decodes any.
const FENCE_ROWS: usize = 32;

/// It never changes. One with more dead rows or other indexes takes its place, and shares its id and cells.
pub(crate) struct Held {
    pub id: PartId,
    pub segment: Segment,
    pub fixed: Arc<Fixed>,
    orders: Vec<Arc<Order>>,
    /// The decoded size of the dead rows.
    pub dead_bytes: usize,
    reservation: Reservation,
}

/// What follows from a segment's cells.
pub(crate) struct Fixed {
    /// The least key and the greatest, dead or alive.
    pub first: Box<[Owned]>,
    pub last: Box<[Owned]>,
    /// The [`Cell::rank_above`] of the affinity key in the first of each [`FENCE_ROWS`] rows.
    fences: Box<[u64]>,
    shared_bytes: usize,
    /// The decoded size of the cells that are not large, and of those that are.
    pub small_bytes: usize,
    pub large_bytes: usize,
    reservation: Reservation,
}

impl Held {
    /// Takes a segment that has rows and passes [`Segment::check`].
    pub fn new(schema: &Schema, segment: Segment, budget: &Budget) -> Self {
        let (first, last) = (key_at(schema, &segment, 0), key_at(schema, &segment, segment.rows - 1));
        let (least, affinity) = (first[0].cell(), segment.key_column(schema.affinity));
        let shared_bytes = least.shared_bytes(last[0].cell());
        let fence = |row| affinity.with_cell(row, |cell| cell.rank_above(least, shared_bytes));
        let fences: Box<[u64]> = (0..segment.rows).step_by(FENCE_ROWS).map(fence).collect();

        segment.packed().flat_map(|(_, packed)| &packed.large).for_each(|(_, large)| large.charge(&budget.large));
        let ends_bytes: usize = first.iter().chain(&last).map(Owned::heap_bytes).sum();
        let reservation = budget.take(size_of::<Fixed>() + segment.packed_bytes() + size_of_val(&*fences) + ends_bytes);
        let (small_bytes, large_bytes) = (segment.small_bytes(), segment.large_bytes());
        let fixed = Fixed { first, last, fences, shared_bytes, small_bytes, large_bytes, reservation };
        Self::assemble(next_part_id(), segment, Arc::new(fixed), Vec::new(), budget)
    }

    /// The same rows, of which these are dead.
    pub fn with_dead(&self, dead: Dead, budget: &Budget) -> Self {
        let segment = Segment { dead: Some(Arc::new(dead)), ..self.segment.clone() };
        Self::assemble(self.id, segment, self.fixed.clone(), self.orders.clone(), budget)
    }

    /// The same rows, with the ordered indexes that the schema asks for.
    pub fn with_indexes(&self, schema: &Schema, budget: &Budget) -> Self {
        let order = |at| match self.orders.iter().find(|order| order.position == at) {
            Some(order) => order.clone(),
            None => Arc::new(Order::new(&self.segment, at, budget)),
        };
        let orders = self.wanted_indexes(schema).map(order).collect();
        Self::assemble(self.id, self.segment.clone(), self.fixed.clone(), orders, budget)
    }

    pub fn has_indexes(&self, schema: &Schema) -> bool {
        self.wanted_indexes(schema).eq(self.orders.iter().map(|order| order.position))
    }

    pub fn order(&self, position: u16) -> Option<&Order> {
        self.orders.iter().find(|order| order.position == position).map(|order| &**order)
    }

    /// A copy of its dead rows, to add to.
    pub fn dead(&self) -> Dead {
        self.segment.dead.as_deref().cloned().unwrap_or_else(|| Dead::none(self.segment.rows))
    }

    /// Its memory, without the large cells.
    pub fn heap_bytes(&self) -> u64 {
        let orders: u64 = self.orders.iter().map(|order| order.heap_bytes()).sum();
        self.reservation.bytes() + self.fixed.reservation.bytes() + orders
    }

    /// The decoded size of all its rows.
    pub fn plain_bytes(&self) -> usize {
        self.fixed.small_bytes + self.fixed.large_bytes
    }

    pub fn key(&self, schema: &Schema, row: usize) -> Box<[Owned]> {
        key_at(schema, &self.segment, row)
    }

    /// The row with this key, dead or alive.
    #[inline]
    pub fn find(&self, schema: &Schema, key: &[Cell<'_>]) -> Option<usize> {
        let row = self.rows_before(schema, key);
        (row < self.segment.rows && self.compare(schema, row, key).is_eq()).then_some(row)
    }

    /// The rows with this affinity key.
    #[inline]
    pub fn family(&self, schema: &Schema, affinity: Cell<'_>) -> Range<usize> {
        let (start, column) = (self.rows_before(schema, &[affinity]), self.segment.key_column(schema.affinity));
        let belongs = |row: usize| column.compare(row, affinity).is_eq();
        // Most families are small.
        let (mut known, mut reach) = (start, 1);
        while start + reach <= self.segment.rows && belongs(start + reach - 1) {
            (known, reach) = (start + reach, reach * 2);
        }
        start..partition_point(known..self.segment.rows.min(start + reach - 1), belongs)
    }

    /// How many rows come before a key, or before the first cells of one.
    #[inline]
    pub fn rows_before(&self, schema: &Schema, key: &[Cell<'_>]) -> usize {
        let (Fixed { first, last, fences, shared_bytes, .. }, affinity) = (&*self.fixed, key[0]);
        if affinity < first[0].cell() {
            return 0;
        }
        if affinity > last[0].cell() {
            return self.segment.rows;
        }
        let rank = affinity.rank_above(first[0].cell(), *shared_bytes);
        let below = fences.partition_point(|&fence| fence < rank);
        let ties = if fences.get(below) == Some(&rank) { fences[below..].partition_point(|&at| at == rank) } else { 0 };
        let rows =
            (below * FENCE_ROWS).saturating_sub(FENCE_ROWS - 1)..self.segment.rows.min((below + ties) * FENCE_ROWS);
        let column = self.segment.key_column(schema.affinity);
        partition_point(rows, |row| match column.compare(row, affinity) {
            Ordering::Equal if key.len() > 1 => self.compare(schema, row, key).is_lt(),
            order => order.is_lt(),
        })
    }

    #[inline]
    fn compare(&self, schema: &Schema, row: usize, key: &[Cell<'_>]) -> Ordering {
        let mut orders = key_order(schema).zip(key).map(|(at, &cell)| self.segment.key_column(at).compare(row, cell));
        orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    }

    /// The rows are in the order of the affinity column already.
    fn wanted_indexes(&self, schema: &Schema) -> impl Iterator<Item = u16> {
        schema.indexes.iter().copied().filter(|&at| at != schema.affinity && self.segment.column(at).is_some())
    }

    fn assemble(id: PartId, segment: Segment, fixed: Arc<Fixed>, orders: Vec<Arc<Order>>, budget: &Budget) -> Self {
        let large = segment.packed().flat_map(|(_, packed)| &packed.large);
        let dead_large = large.filter(|(row, _)| segment.is_dead(*row as usize)).map(|(_, large)| large.len());
        let dead_bytes = fixed.small_bytes * segment.dead() / segment.rows + dead_large.sum::<usize>();
        let reservation = budget.take(size_of::<Self>() + segment.dead.as_ref().map_or(0, |dead| dead.bits.len()));
        Self { id, segment, fixed, orders, dead_bytes, reservation }
    }
}

fn key_at(schema: &Schema, segment: &Segment, row: usize) -> Box<[Owned]> {
    key_order(schema).map(|at| segment.key_column(at).with_cell(row, |cell| cell.owned())).collect()
}

/// The first of the rows of which `is_before` does not hold.
#[inline]
fn partition_point(mut rows: Range<usize>, is_before: impl Fn(usize) -> bool) -> usize {
    while rows.start < rows.end {
        let middle = rows.start + (rows.end - rows.start) / 2;
        rows = std::hint::select_unpredictable(is_before(middle), middle + 1..rows.end, rows.start..middle);
    }
    rows.start
}
