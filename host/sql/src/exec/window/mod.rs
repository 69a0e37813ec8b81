//! Window functions. All rows are sorted by partition and order, and each call then makes one column.

mod frames;
mod totals;

use std::ops::Range;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, ArrayRef, Float64Array, Int64Array, UInt32Array};
use wasmgrid_expr::SqlType;
use wasmgrid_model::{Error, Result};

pub use self::frames::boundary;
use self::frames::{Span, spans};
use super::chunk::{Gathering, Kept, concat, take};
use super::evaluate::{Evaluated, Evaluator};
use super::rows::Ready;
use super::sort::Order;
use super::{Chunk, Env, Rows};
use crate::error::fault;
use crate::plan::{Column, Plan, Window, WindowCall, WindowFunction};

/// What a call takes for each row while it is worked out.
const CALL_ROW_BYTES: usize = 96;

/// Sorted rows, and where their partitions and runs of equal order lie.
struct Sorted<'a> {
    chunk: Chunk,
    columns: &'a [Column],
    order: Order,
    partitions: Vec<Range<usize>>,
    peers: Vec<Range<usize>>,
    env: &'a Env,
}

/// Where a row is.
struct Position {
    row: usize,
    partition: Range<usize>,
    /// The number of its run of peers, and the numbers of all the runs in its partition.
    run: usize,
    runs: Range<usize>,
}

pub async fn open<'a>(input: &'a Plan, window: &Window, env: &Env) -> Result<Rows<'a>> {
    let keys = window.partition.iter().chain(window.order.iter().map(|key| &key.value)).collect();
    let all = Gathering::all(Box::new(Evaluated::open(input, keys, env).await?), env.budget()).await?;
    let Kept { chunk, mut held } = all.finish([], env.budget())?;
    if chunk.rows == 0 {
        return Ok(Ready::of(chunk, held));
    }
    let (order, width) = (Order::of(&window.order), input.columns.len());
    let positions = order.within(window.partition.len()).sort(&chunk.columns[width..], chunk.rows, env.budget())?;
    let _working = env.budget().hold(chunk.rows * CALL_ROW_BYTES)?;
    let columns = chunk.columns.into_iter().map(|array| take(&array, &positions, env.budget()));
    let mut chunk = Chunk { columns: columns.collect::<Result<_>>()?, rows: chunk.rows };
    let keys = chunk.columns.split_off(width);
    let (partitions, peers) = (runs(&keys[..window.partition.len()], chunk.rows)?, runs(&keys, chunk.rows)?);
    let sorted = Sorted { chunk, columns: &input.columns, order, partitions, peers, env };
    let mut results = Vec::new();
    for (column, call) in &window.calls {
        let result = results.push_mut(sorted.call(call, column.ty).await?);
        held.grow(Chunk { columns: vec![result.clone()], rows: sorted.chunk.rows }.bytes())?;
    }
    Ok(Ready::of(sorted.chunk.with(results), held))
}

/// The runs of rows with equal keys.
fn runs(keys: &[ArrayRef], rows: usize) -> Result<Vec<Range<usize>>> {
    if keys.is_empty() {
        Ok(std::iter::once(0..rows).collect())
    } else {
        Ok(arrow_ord::partition::partition(keys).map_err(fault)?.ranges())
    }
}

impl Sorted<'_> {
    fn positions(&self) -> impl Iterator<Item = Position> {
        let mut next_run = 0;
        self.partitions.iter().flat_map(move |partition| {
            let runs =
                next_run..next_run + self.peers[next_run..].iter().take_while(|run| run.end <= partition.end).count();
            next_run = runs.end;
            runs.clone().flat_map(move |run| {
                let runs = runs.clone();
                self.peers[run].clone().map(move |row| Position {
                    row,
                    partition: partition.clone(),
                    run,
                    runs: runs.clone(),
                })
            })
        })
    }

    async fn call(&self, call: &WindowCall, ty: SqlType) -> Result<ArrayRef> {
        let mut evaluator = Evaluator::new(&call.arguments, self.columns, self.env)?;
        let arguments = evaluator.values(&self.chunk).await?;
        let ints = |of: &dyn Fn(Position) -> usize| {
            Arc::new(Int64Array::from_iter_values(self.positions().map(|at| of(at) as i64)))
        };
        let shares = |of: &dyn Fn(&Position) -> (usize, usize)| {
            let share = |(part, whole): (usize, usize)| part as f64 / whole.max(1) as f64;
            Arc::new(Float64Array::from_iter_values(self.positions().map(|at| share(of(&at)))))
        };
        let before = |at: &Position| self.peers[at.run].start - at.partition.start;
        Ok(match call.function {
            WindowFunction::RowNumber => ints(&|at| at.row - at.partition.start + 1),
            WindowFunction::Rank => ints(&|at| before(&at) + 1),
            WindowFunction::DenseRank => ints(&|at| at.run - at.runs.start + 1),
            WindowFunction::PercentRank => shares(&|at| (before(at), at.partition.len() - 1)),
            WindowFunction::CumulativeDistribution => {
                shares(&|at| (self.peers[at.run].end - at.partition.start, at.partition.len()))
            }
            WindowFunction::Tile => {
                Arc::new(self.positions().map(|at| tile(&arguments[0], &at)).collect::<Result<Int64Array>>()?)
            }
            WindowFunction::Shift { ahead, ignore_nulls } => self.shifted(&arguments, ahead, ignore_nulls)?,
            WindowFunction::Nth { from_end, ignore_nulls } => {
                self.nth(&arguments, &spans(self, &call.frame).await?, from_end, ignore_nulls)?
            }
            WindowFunction::Aggregate(function) => {
                let (spans, first) =
                    (spans(self, &call.frame).await?, call.arguments.first().map(wasmgrid_expr::Expr::ty));
                totals::totals(function, (&arguments, first), &spans, ty, self.env).await?
            }
        })
    }

    fn shifted(&self, arguments: &[ArrayRef], ahead: bool, ignore_nulls: bool) -> Result<ArrayRef> {
        let (counted, distances) =
            (Counted::new(&arguments[0], ignore_nulls), arguments[1].as_primitive::<Int64Type>());
        let source = |Position { row, partition, .. }| {
            let distance = distances.is_valid(row).then(|| distances.value(row))?;
            let skipped = (distance.unsigned_abs() as usize).saturating_sub(1);
            let found = match distance {
                0 => Some(row as u32),
                _ if ahead == (distance > 0) => counted.within(row + 1..partition.end).get(skipped).copied(),
                _ => counted.within(partition.start..row).iter().nth_back(skipped).copied(),
            };
            // The defaults come after the values.
            Some(found.unwrap_or((self.chunk.rows + row) as u32))
        };
        take(
            &concat(&[arguments[0].clone(), arguments[2].clone()])?,
            &self.positions().map(source).collect(),
            self.env.budget(),
        )
    }

    fn nth(&self, arguments: &[ArrayRef], spans: &[Span], from_end: bool, ignore_nulls: bool) -> Result<ArrayRef> {
        let counted = Counted::new(&arguments[0], ignore_nulls);
        let source = |(span, place): (&Span, Option<i64>)| {
            let Some(place) = place else { return Ok(None) };
            let skipped =
                usize::try_from(place.saturating_sub(1)).map_err(|_| Error::job_failed("`nth_value` counts from 1"))?;
            let [first, second, third] = span.ranges().map(|range| counted.within(range));
            let mut rows = first.iter().chain(second).chain(third);
            Ok(if from_end { rows.nth_back(skipped) } else { rows.nth(skipped) }.copied())
        };
        let sources =
            spans.iter().zip(arguments[1].as_primitive::<Int64Type>()).map(source).collect::<Result<UInt32Array>>()?;
        take(&arguments[0], &sources, self.env.budget())
    }
}

/// The larger tiles come first. Their number is that of the partition's first row in which it is not null.
fn tile(counts: &ArrayRef, at: &Position) -> Result<Option<i64>> {
    let Some(first) = (at.partition.start..=at.row).find(|row| counts.is_valid(*row)) else { return Ok(None) };
    let tiles = usize::try_from(counts.as_primitive::<Int64Type>().value(first)).ok().filter(|tiles| *tiles > 0);
    let tiles = tiles.ok_or_else(|| Error::job_failed("`ntile` takes a number above 0"))?;
    let (size, larger, row) = (at.partition.len() / tiles, at.partition.len() % tiles, at.row - first);
    let in_larger = larger * (size + 1);
    Ok(Some(1 + if row < in_larger { row / (size + 1) } else { larger + (row - in_larger) / size } as i64))
}

/// The rows that count when stepping from one to another.
struct Counted {
    rows: Vec<u32>,
    all: bool,
}

impl Counted {
    fn new(values: &ArrayRef, ignore_nulls: bool) -> Self {
        let rows = (0..values.len() as u32).filter(|&row| !ignore_nulls || values.is_valid(row as usize)).collect();
        Self { rows, all: !ignore_nulls }
    }

    fn within(&self, range: Range<usize>) -> &[u32] {
        let before = |end: usize| if self.all { end } else { self.rows.partition_point(|row| (*row as usize) < end) };
        &self.rows[before(range.start)..before(range.end)]
    }
}
