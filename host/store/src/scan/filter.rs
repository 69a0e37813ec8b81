//! A scan's conditions, and the rows of a segment that they leave to be looked at.

use std::ops::{Bound, Range};

use memchr::memmem::Finder;
use wasmgrid_model::{CacheDef, Error, Result, Schema};
use wasmgrid_record::{Type, Value};

use super::test::{Check, Kind, Span};
use super::{Condition, Rows, Test};
use crate::cell::{Cell, Owned};
use crate::sealed::{Held, Run};

/// An index that finds more than one row in this many is slower than testing them all.
const INDEX_SHARE: usize = 16;

#[derive(Default)]
pub(super) struct Filter {
    /// The one affinity key that is wanted.
    pub affinity: Option<Owned>,
    pub checks: Vec<Check>,
}

/// The rows of a segment that may pass, dead or alive.
pub(super) enum Candidates<'a> {
    Run(Range<usize>),
    /// In no order.
    Indexed(&'a [u16]),
}

impl Filter {
    pub fn new(cache: &CacheDef, rows: &Rows, conditions: &[Condition]) -> Result<Self> {
        let (mut checks, schema) = (Vec::new(), &cache.schema);
        let affinity = match rows {
            Rows::All | Rows::Grouped => None,
            Rows::Affinity(value) => Some(value),
            Rows::Range { column, low, high, affinity } => {
                checks.push(compile(cache, *column, &Test::Range { low: low.clone(), high: high.clone() })?);
                affinity.as_ref()
            }
        };
        for condition in conditions {
            checks.push(compile(cache, condition.column, &condition.test)?);
        }
        Ok(Self { affinity: affinity.map(|value| cell(cache, schema.affinity, value)).transpose()?, checks })
    }

    /// The segments of a run that may have the wanted affinity keys.
    pub fn segments(&self, schema: &Schema, run: &Run) -> Range<usize> {
        let starting_by = |cell: Cell<'_>| run.segments.partition_point(|held| held.fixed.first[0].cell() <= cell);
        if let Some(affinity) = &self.affinity {
            return run.segments_before(&[affinity.cell()])..starting_by(affinity.cell());
        }
        self.spans(schema.affinity).fold(0..run.segments.len(), |within, span| {
            let end = span.high.as_ref().map_or(within.end, |high| starting_by(high.cell()));
            within.start.max(run.segments_before(&[span.low.cell()]))..within.end.min(end)
        })
    }

    pub fn candidates<'a>(&self, schema: &Schema, held: &'a Held) -> Candidates<'a> {
        if self.checks.iter().any(|check| check.excludes(held.segment.column(check.position))) {
            return Candidates::Run(0..0);
        }
        let mut rows = self.affinity.as_ref().map_or(0..held.segment.rows, |key| held.family(schema, key.cell()));
        for span in self.spans(schema.affinity) {
            rows.start = rows.start.max(held.rows_before(schema, &[span.low.cell()]));
            rows.end =
                span.high.as_ref().map_or(rows.end, |high| rows.end.min(held.rows_before(schema, &[high.cell()])));
        }
        let search = |check: &Check| {
            let (order, span) = (held.order(check.position)?, check.span.as_ref()?);
            Some(order.between(
                held.segment.column(check.position)?,
                span.low.cell(),
                span.high.as_ref().map(Owned::cell),
            ))
        };
        // What an index finds is tested again, and the affinity key is not among the tests.
        let searches = self.checks.iter().filter(|_| self.affinity.is_none());
        match searches.filter_map(search).min_by_key(|found| found.len()) {
            Some(found) if found.len() <= rows.len() / INDEX_SHARE => Candidates::Indexed(found),
            _ => Candidates::Run(rows.start..rows.end.max(rows.start)),
        }
    }

    fn spans(&self, position: u16) -> impl Iterator<Item = &Span> {
        self.checks.iter().filter(move |check| check.position == position).filter_map(|check| check.span.as_ref())
    }
}

pub(super) fn check_position(cache: &CacheDef, position: u16) -> Result<()> {
    cache.schema.check_positions(&[position]).map_err(|error| error.context(format_args!("cache `{}`", cache.name)))
}

fn compile(cache: &CacheDef, position: u16, test: &Test) -> Result<Check> {
    check_position(cache, position)?;
    let column = cache.schema.column(position);
    let cells = |values: &[Value]| {
        let mut cells = values.iter().map(|value| cell(cache, position, value)).collect::<Result<Vec<_>>>()?;
        cells.sort_unstable();
        cells.dedup();
        Ok::<_, Error>(cells)
    };
    let (kind, span) = match test {
        Test::Range { low, high } => (Kind::Span, Some(span(cache, position, low, high)?)),
        Test::In(values) => {
            let cells = cells(values)?;
            let ends = cells.first().zip(cells.last());
            let span = ends.map(|(low, high)| Span { low: low.clone(), high: successor(high.clone()) });
            (if let [Owned::Number(_)] = cells[..] { Kind::Span } else { Kind::Among(cells, true) }, span)
        }
        Test::NotIn(values) => (Kind::Among(cells(values)?, false), None),
        Test::Null => (Kind::Null, None),
        Test::NotNull => (Kind::NotNull, None),
        _ if column.ty != Type::Text => {
            let (name, ty) = (&column.name, column.ty);
            return Err(Error::refused(format!(
                "column `{name}` of `{}` is {ty}, so it has no text to search",
                cache.name
            )));
        }
        Test::Prefix(text) => {
            let mut high = text.clone().into_bytes();
            // No byte of UTF-8 is as high.
            high.push(u8::MAX);
            let span = Span { low: Owned::Bytes(text.clone().into_bytes()), high: Some(Owned::Bytes(high)) };
            (Kind::Prefix(text.clone().into_bytes()), Some(span))
        }
        Test::Suffix(text) => (Kind::Suffix(text.clone().into_bytes()), None),
        Test::Contains(text) if text.is_empty() => (Kind::NotNull, None),
        Test::Contains(text) => (Kind::Contains(Box::new(Finder::new(text).into_owned())), None),
    };
    Ok(Check { position, kind, span })
}

fn span(cache: &CacheDef, position: u16, low: &Bound<Value>, high: &Bound<Value>) -> Result<Span> {
    let low = match (low, cache.schema.column(position).ty) {
        (Bound::Included(value), _) => cell(cache, position, value)?,
        (Bound::Excluded(value), _) => match successor(cell(cache, position, value)?) {
            Some(low) => low,
            None => return Ok(Span { low: Owned::Number(i128::MAX), high: Some(Owned::Number(i128::MAX)) }),
        },
        (Bound::Unbounded, Type::Text | Type::Bytes) => Owned::Bytes(Vec::new()),
        (Bound::Unbounded, _) => Owned::Number(i128::MIN),
    };
    let high = match high {
        Bound::Included(value) => successor(cell(cache, position, value)?),
        Bound::Excluded(value) => Some(cell(cache, position, value)?),
        Bound::Unbounded => None,
    };
    Ok(Span { low, high })
}

/// The last uuid has none.
fn successor(cell: Owned) -> Option<Owned> {
    match cell {
        Owned::Number(number) => number.checked_add(1).map(Owned::Number),
        Owned::Bytes(bytes) => Some(Owned::Bytes([&bytes[..], &[0]].concat())),
    }
}

/// A value as a cell of a column, if it fits.
fn cell(cache: &CacheDef, position: u16, value: &Value) -> Result<Owned> {
    let column = cache.schema.column(position);
    let cell = Cell::from_value(column.ty, value.as_ref()).map(Cell::owned);
    cell.map_err(|error| error.context(format_args!("column `{}` of `{}`", column.name, cache.name)))
}
