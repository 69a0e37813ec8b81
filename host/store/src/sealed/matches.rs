//! Finds many sorted keys in the sealed runs at once, by walking both in step. A search for each would cost far more.

use std::cmp::Ordering;
use std::ops::Range;

use wasmgrid_model::Schema;
use wasmgrid_record::{Column, Values};

use crate::cell::{Cell, Owned, key_order};
use crate::layers::Reader;
use crate::picks::{Picks, partition_point};

/// Where the runs have more than this many rows for each key, searching is faster.
const ROWS_PER_KEY_MAX: usize = 32;

impl Reader<'_> {
    /// For each row of `keys`, whether a live sealed row starts with it; none if they are too few for this to pay.
    /// The columns are the first of the key, in [`key_order`], and their rows ascend.
    pub fn sealed_matches(&self, schema: &Schema, keys: &[&Column]) -> Option<Vec<bool>> {
        let count = keys[0].len();
        if self.runs.rows > count * ROWS_PER_KEY_MAX {
            return None;
        }
        let against = |row: usize, end: &[Owned]| cells(keys, row).cmp(end.iter().map(Owned::cell).take(keys.len()));
        let (mut found, mut theirs) =
            (vec![false; count], Vec::from_iter(keys.iter().map(|key| Column::new(key.ty()))));
        for held in self.runs.segments() {
            let start = partition_point(0..count, |row| against(row, &held.fixed.first).is_lt());
            let ours = start..partition_point(start..count, |row| against(row, &held.fixed.last).is_le());
            if ours.is_empty() {
                continue;
            }
            let alive = self.dead_in(held).map(|dead| dead.alive(0..held.segment.rows));
            let picks = alive.as_deref().map_or(Picks::Run(0..held.segment.rows), Picks::list);
            for (at, out) in key_order(schema).zip(&mut theirs) {
                out.truncate(0);
                held.segment.key_column(at).read(&picks, out);
            }
            mark(keys, ours, &theirs.iter().collect::<Vec<_>>(), &mut found);
        }
        Some(found)
    }
}

/// Whether the rows ascend, with no two alike if `strictly`.
pub(crate) fn ascend(keys: &[&Column], strictly: bool) -> bool {
    let (rows, most) = (1..keys[0].len(), if strictly { Ordering::Less } else { Ordering::Equal });
    match Ints::of(keys) {
        Some(keys) => rows.fold(true, |so_far, row| so_far & (keys.at(row - 1).cmp(&keys.at(row)) <= most)),
        None => rows.into_iter().all(|row| cells(keys, row - 1).cmp(cells(keys, row)) <= most),
    }
}

/// Keys of one or two ints, as most are, which compare without a branch.
#[derive(Clone, Copy)]
struct Ints<'a>(&'a [i64], &'a [i64]);

impl<'a> Ints<'a> {
    fn of(keys: &[&'a Column]) -> Option<Self> {
        match (keys[0].values(), keys[keys.len() - 1].values()) {
            (Values::I64(first), Values::I64(last)) if keys.len() <= 2 => Some(Self(first, last)),
            _ => None,
        }
    }

    #[inline]
    fn at(self, row: usize) -> i128 {
        i128::from(self.0[row]) << 64 | i128::from((self.1[row] ^ i64::MIN) as u64)
    }
}

fn cells<'a>(keys: &[&'a Column], row: usize) -> impl Iterator<Item = Cell<'a>> {
    keys.iter().map(move |column| Cell::of(column, row))
}

/// Marks those of `rows` of `ours` that `theirs` has too.
fn mark(ours: &[&Column], rows: Range<usize>, theirs: &[&Column], found: &mut [bool]) {
    let count = theirs[0].len();
    match Ints::of(ours).zip(Ints::of(theirs)) {
        Some((ours, theirs)) => walk(rows, count, found, |a, b| ours.at(a).cmp(&theirs.at(b))),
        None => walk(rows, count, found, |a, b| cells(ours, a).cmp(cells(theirs, b))),
    }
}

#[inline]
fn walk(mut ours: Range<usize>, count: usize, found: &mut [bool], compare: impl Fn(usize, usize) -> Ordering) {
    let mut other = 0;
    while ours.start < ours.end && other < count {
        let order = compare(ours.start, other);
        found[ours.start] |= order.is_eq();
        ours.start += usize::from(order.is_le());
        other += usize::from(order.is_gt());
    }
}
