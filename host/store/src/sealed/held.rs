//! A segment as a partition holds it: counted against the memory budget, and ready to be searched.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

use wasmgrid_model::{Reservation, Schema};

use super::order::Order;
use super::{Dead, Segment};
use crate::cell::{Cell, Owned, key_order};
use crate::encoding::GROUP;
use crate::part::{PartId, next_part_id};
use crate::picks::partition_point;
use crate::snapshot::Budget;

/// How far from its guess a search first looks among the fences.
const GUESS_REACH: usize = 8;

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
    /// The [`Cell::rank_above`] of the affinity key in the first of each [`GROUP`] of rows.
    fences: Box<[u64]>,
    /// A fraction of 2^64.
    fences_per_rank: u64,
    shared_bytes: usize,
    /// The decoded size of the cells that are not large, and of those that are.
    pub small_bytes: usize,
    pub large_bytes: usize,
    /// The average of the former.
    pub row_bytes: usize,
    reservation: Reservation,
}

impl Held {
    /// Takes a segment that has rows and passes [`Segment::check`].
    pub fn new(schema: &Schema, segment: Segment, budget: &Budget) -> Self {
        let (first, last) = (key_at(schema, &segment, 0), key_at(schema, &segment, segment.rows - 1));
        let (least, affinity) = (first[0].cell(), segment.key_column(schema.affinity));
        let shared_bytes = least.shared_bytes(last[0].cell());
        let fence = |row| affinity.with_cell(row, |cell| cell.rank_above(least, shared_bytes));
        let fences: Box<[u64]> = (0..segment.rows).step_by(GROUP).map(fence).collect();

        segment.packed().flat_map(|(_, packed)| &packed.large).for_each(|(_, large)| large.charge(&budget.large));
        let ends_bytes: usize = first.iter().chain(&last).map(Owned::heap_bytes).sum();
        let reservation = budget.take(size_of::<Fixed>() + segment.packed_bytes() + size_of_val(&*fences) + ends_bytes);
        let (small_bytes, large_bytes) = (segment.small_bytes(), segment.large_bytes());
        let row_bytes = small_bytes / segment.rows;
        let fences_per_rank = (u64::MAX / fences[fences.len() - 1].max(1)).saturating_mul(fences.len() as u64 - 1);
        let fixed = Fixed {
            first,
            last,
            fences,
            fences_per_rank,
            shared_bytes,
            small_bytes,
            large_bytes,
            row_bytes,
            reservation,
        };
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

    /// The row with this key, dead or alive. The `wanted` columns are about to be read.
    #[inline]
    pub fn find(&self, schema: &Schema, key: &[Cell<'_>], wanted: &[u16]) -> Option<usize> {
        // Most of a lookup's time goes in waiting for memory, so it asks for all that it will need at once.
        let mut rows = self.family_after(schema, key[0], |group| {
            let columns = schema.key.iter().chain(wanted).filter_map(|&at| self.segment.column(at));
            columns.for_each(|column| column.prefetch(group));
        });
        while !rows.is_empty() {
            let middle = rows.start + rows.len() / 2;
            match self.compare_rest(schema, middle, key) {
                Ordering::Less => rows.start = middle + 1,
                Ordering::Equal => return Some(middle),
                Ordering::Greater => rows.end = middle,
            }
        }
        None
    }

    /// The rows with this affinity key. If there are none, it is empty where they would be.
    pub fn family(&self, schema: &Schema, affinity: Cell<'_>) -> Range<usize> {
        self.family_after(schema, affinity, |_| {})
    }

    /// The same, after it has told `near` in which group of rows the family ends.
    #[inline]
    fn family_after(&self, schema: &Schema, affinity: Cell<'_>, near: impl FnOnce(usize)) -> Range<usize> {
        let (fixed, rows) = (&*self.fixed, self.segment.rows);
        if affinity < fixed.first[0].cell() {
            return 0..0;
        }
        if affinity > fixed.last[0].cell() {
            return rows..rows;
        }
        // The family starts in the group before the first of these, or with it, and ends in the one before their end.
        let ties = fixed.fences_at(affinity.rank_above(fixed.first[0].cell(), fixed.shared_bytes));
        near(ties.end - 1);
        let column = self.segment.key_column(schema.affinity);
        if let (Some(ints), Cell::Number(value)) = (column.ints(), affinity) {
            let last = ints.search_group(ties.end - 1, value as i64);
            return match ties.start {
                _ if ties.is_empty() => last,
                0 => 0..last.end,
                group => ints.search_group(group - 1, value as i64).start..last.end,
            };
        }
        let near = (ties.start * GROUP).saturating_sub(GROUP - 1)..rows.min(ties.end * GROUP);
        let start = partition_point(near.clone(), |row| column.compare(row, affinity).is_lt());
        let belongs = |row: usize| column.compare(row, affinity).is_eq();
        // Most families are small.
        let (mut known, mut reach, end) =
            (start, 1, if schema.key.len() == 1 { rows.min(start + 1) } else { near.end });
        while start + reach <= end && belongs(start + reach - 1) {
            (known, reach) = (start + reach, reach * 2);
        }
        start..partition_point(known..end.min(start + reach - 1), belongs)
    }

    /// How many rows come before a key, or before the first cells of one.
    pub fn rows_before(&self, schema: &Schema, key: &[Cell<'_>]) -> usize {
        partition_point(self.family(schema, key[0]), |row| self.compare_rest(schema, row, key).is_lt())
    }

    /// How a row's key compares with one that has the same affinity key.
    #[inline]
    fn compare_rest(&self, schema: &Schema, row: usize, key: &[Cell<'_>]) -> Ordering {
        for (&cell, &at) in key[1..].iter().zip(schema.key.iter().filter(|&&at| at != schema.affinity)) {
            let order = self.segment.key_column(at).compare(row, cell);
            if order.is_ne() {
                return order;
            }
        }
        Ordering::Equal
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

impl Fixed {
    /// The fences of this rank. Keys are often spread evenly, and then a guess spares the search most of its steps.
    #[inline]
    fn fences_at(&self, rank: u64) -> Range<usize> {
        let fences = &self.fences[..];
        let guess =
            ((u128::from(rank) * u128::from(self.fences_per_rank)) >> 64).min(fences.len() as u128 - 1) as usize;
        let mut near = guess.saturating_sub(GUESS_REACH)..fences.len().min(guess + GUESS_REACH);
        if fences[near.start] >= rank {
            near = 0..near.start;
        } else if fences[near.end - 1] < rank {
            near = near.end..fences.len();
        }
        let is_below = |fence: &u64| *fence < rank;
        // Counting loads them all at once.
        let few = near.len() <= 2 * GUESS_REACH;
        let below = near.start
            + if few {
                fences[near].iter().filter(|at| is_below(at)).count()
            } else {
                fences[near].partition_point(is_below)
            };
        match fences[below..] {
            [tie, next, ..] if tie == rank && next > rank => below..below + 1,
            [tie, ..] if tie == rank => below..below + fences[below..].partition_point(|&fence| fence == rank),
            _ => below..below,
        }
    }
}

fn key_at(schema: &Schema, segment: &Segment, row: usize) -> Box<[Owned]> {
    key_order(schema).map(|at| segment.key_column(at).with_cell(row, |cell| cell.owned())).collect()
}
