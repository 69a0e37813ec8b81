//! The rows of each row's frame.

use std::cmp::Ordering;
use std::ops::Range;

use arrow_array::cast::AsArray;
use wasmgrid_model::{Error, Result};

use super::{Position, Sorted};
use crate::exec::evaluate::{Evaluator, constants, count};
use crate::plan::{Bound, Exclusion, Frame};

/// The rows before those that are excluded, the current row if it is spared, and the rows after.
#[derive(Clone, Copy, PartialEq)]
pub struct Span([[u32; 2]; 3]);

impl Span {
    pub fn ranges(&self) -> [Range<usize>; 3] {
        self.0.map(|[start, end]| start as usize..end as usize)
    }
}

/// A bound whose offset is known.
enum Reach {
    Unbounded,
    Rows(i128),
    Groups(i128),
    /// Compares a row's key with another row's limit.
    Range(Box<dyn Fn(usize, usize) -> Ordering + Send + Sync>),
}

pub(super) async fn spans(sorted: &Sorted<'_>, frame: &Frame) -> Result<Vec<Span>> {
    let (start, end) = (reach(sorted, &frame.start).await?, reach(sorted, &frame.end).await?);
    let span = |at: Position| {
        let first = edge(sorted, &start, &at, false);
        let last = edge(sorted, &end, &at, true).max(first);
        let (own, peers) = (at.row..at.row + 1, sorted.peers[at.run].clone());
        let (excluded, spared) = match frame.exclusion {
            Exclusion::Nothing => (last..last, 0..0),
            Exclusion::CurrentRow => (own, 0..0),
            Exclusion::Group => (peers, 0..0),
            Exclusion::Ties => (peers, own),
        };
        let clip = |range: Range<usize>| [range.start, range.end].map(|row| row.clamp(first, last) as u32);
        Span([clip(first..excluded.start), clip(spared), clip(excluded.end..last)])
    };
    Ok(sorted.positions().map(span).collect())
}

async fn reach(sorted: &Sorted<'_>, bound: &Bound) -> Result<Reach> {
    const OFFSET: &str = "the offset of a window's frame";
    let invalid = || Error::job_failed(format!("{OFFSET} must not be negative or null"));
    Ok(match bound {
        Bound::Unbounded => Reach::Unbounded,
        Bound::Rows { offset, ahead } | Bound::Groups { offset, ahead } => {
            let offset =
                count(offset, OFFSET, sorted.env).await?.ok_or_else(invalid)? as i128 * if *ahead { 1 } else { -1 };
            if matches!(bound, Bound::Rows { .. }) { Reach::Rows(offset) } else { Reach::Groups(offset) }
        }
        Bound::Range { key, limit, valid } => {
            if constants([valid], sorted.env).await?[0].as_boolean().true_count() == 0 {
                return Err(invalid());
            }
            let values = Evaluator::new([key, limit], sorted.columns, sorted.env)?.values(&sorted.chunk).await?;
            Reach::Range(Box::new(sorted.order.comparator(&values[..1], &values[1..])?))
        }
    })
}

/// The first row of a frame, or the one after its last.
fn edge(sorted: &Sorted<'_>, reach: &Reach, at: &Position, is_end: bool) -> usize {
    let moved = |from: usize, offset: i128, within: &Range<usize>| {
        (from as i128 + offset + i128::from(is_end)).clamp(within.start as i128, within.end as i128) as usize
    };
    match reach {
        Reach::Unbounded if is_end => at.partition.end,
        Reach::Unbounded => at.partition.start,
        Reach::Rows(offset) => moved(at.row, *offset, &at.partition),
        Reach::Groups(offset) => match moved(at.run, *offset, &at.runs) {
            run if run == at.runs.end => at.partition.end,
            run => sorted.peers[run].start,
        },
        Reach::Range(compare) => boundary(at.partition.clone(), |row| {
            if is_end { compare(row, at.row).is_le() } else { compare(row, at.row).is_lt() }
        }),
    }
}

/// The first of some rows that is not `before`, where all that are come first.
pub fn boundary(mut rows: Range<usize>, before: impl Fn(usize) -> bool) -> usize {
    while !rows.is_empty() {
        let middle = rows.start + rows.len() / 2;
        rows = if before(middle) { middle + 1..rows.end } else { rows.start..middle };
    }
    rows.start
}
