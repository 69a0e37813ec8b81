//! An aggregate over each row's frame. No value is ever taken back out of a total, which floats would not survive.

use arrow_array::{ArrayRef, UInt32Array};
use wasmgrid_expr::SqlType;
use wasmgrid_model::Result;

use super::frames::Span;
use crate::exec::SLICE_BYTES_MAX;
use crate::exec::aggregate::{Accumulator, accumulator, holistic};
use crate::exec::chunk::take;
use crate::exec::sort::Order;
use crate::exec::{CHUNK_ROWS, Chunk, Env};
use crate::plan::Aggregator;

/// Frames are added up row by row if that takes each row at most this often.
const DIRECT_READS_MAX: usize = 8;

/// The arguments come with the type of the first.
pub async fn totals(
    function: Aggregator,
    (arguments, first): (&[ArrayRef], Option<SqlType>),
    spans: &[Span],
    ty: SqlType,
    env: &Env,
) -> Result<ArrayRef> {
    // Rows in a row that have the same frame share its value.
    let frames: Vec<&[Span]> = spans.chunk_by(|a, b| a == b).collect();
    let of_row: UInt32Array =
        (0..).zip(&frames).flat_map(|(number, rows)| std::iter::repeat_n(number, rows.len())).collect();
    let ranges = frames.iter().enumerate().flat_map(|(frame, rows)| rows[0].ranges().map(|range| (frame, range)));
    let ranges: Vec<_> = ranges.filter(|(_, range)| !range.is_empty()).collect();
    let reads: usize = ranges.iter().map(|(_, range)| range.len()).sum();
    let arguments = Chunk { columns: arguments.to_vec(), rows: spans.len() };
    if function.is_holistic() {
        let _held = env.budget().hold(reads.saturating_mul(4))?;
        let sizes: Vec<usize> =
            frames.iter().map(|rows| rows[0].ranges().iter().map(ExactSizeIterator::len).sum()).collect();
        let mut members: Vec<u32> =
            ranges.into_iter().flat_map(|(_, range)| range.start as u32..range.end as u32).collect();
        if function == Aggregator::PercentileContinuous {
            let keys = [with_one_nan(&arguments.columns[0])];
            let (compare, mut rest) = (Order::default().within(1).comparator(&keys, &keys)?, &mut members[..]);
            for size in &sizes {
                rest.split_off_mut(..*size)
                    .unwrap_or_default()
                    .sort_unstable_by(|a, b| compare(*a as usize, *b as usize));
                env.pause().await;
            }
        }
        return take(
            &holistic(function, &arguments.columns, &members, &sizes, ty, env.budget())?,
            &of_row,
            env.budget(),
        );
    }
    let mut totals = Totals { of_frames: accumulator(function, first, env.budget())?, frames: frames.len(), env };
    let _held = env.budget().hold(2 * totals.of_frames.bytes(spans.len()))?;
    if reads <= DIRECT_READS_MAX * spans.len() {
        totals
            .add(&arguments, false, ranges.into_iter().flat_map(|(frame, range)| range.map(move |row| (row, frame))))
            .await?;
    } else {
        totals.add_by_levels(arguments, ranges, || accumulator(function, first, env.budget())).await?;
    }
    take(&totals.of_frames.finish(frames.len())?, &of_row, env.budget())
}

/// Floats with every NaN the greatest.
fn with_one_nan(floats: &ArrayRef) -> ArrayRef {
    use arrow_array::cast::AsArray;
    use arrow_array::types::Float64Type;
    std::sync::Arc::new(
        floats.as_primitive::<Float64Type>().unary::<_, Float64Type>(|it| if it.is_nan() { f64::NAN } else { it }),
    )
}

struct Totals<'a> {
    of_frames: Box<dyn Accumulator>,
    frames: usize,
    env: &'a Env,
}

impl Totals<'_> {
    /// Adds rows of values, or of states, each to the frame that it is paired with.
    async fn add(
        &mut self,
        level: &Chunk,
        states: bool,
        mut pairs: impl Iterator<Item = (usize, usize)> + Send,
    ) -> Result<()> {
        loop {
            self.env.pause().await;
            let (rows, frames): (Vec<u32>, Vec<usize>) =
                pairs.by_ref().take(CHUNK_ROWS).map(|(row, frame)| (row as u32, frame)).unzip();
            if rows.is_empty() {
                return Ok(());
            }
            let mut frames = &frames[..];
            for slice in level.take(&rows.into(), self.env.budget())?.slices(SLICE_BYTES_MAX) {
                let frames = frames.split_off(..slice.rows).unwrap_or_default();
                match states {
                    true => self.of_frames.merge(&slice.columns[0], frames, self.frames)?,
                    false => self.of_frames.update(&slice.columns, frames, self.frames)?,
                }
            }
        }
    }

    /// Each level has a state for every two rows of the one below. A range takes at most its two ends from each.
    async fn add_by_levels(
        &mut self,
        mut level: Chunk,
        mut ranges: Vec<(usize, std::ops::Range<usize>)>,
        fresh: impl Fn() -> Result<Box<dyn Accumulator>>,
    ) -> Result<()> {
        let mut states = false;
        loop {
            let mut ends = Vec::new();
            for (frame, range) in &mut ranges {
                ends.extend((range.start % 2 == 1).then_some((range.start, *frame)));
                ends.extend((range.end % 2 == 1).then_some((range.end - 1, *frame)));
                *range = range.start.div_ceil(2)..range.end / 2;
            }
            self.add(&level, states, ends.into_iter()).await?;
            ranges.retain(|(_, range)| !range.is_empty());
            if ranges.is_empty() {
                return Ok(());
            }
            let mut above = Totals { of_frames: fresh()?, frames: level.rows.div_ceil(2), env: self.env };
            above.add(&level, states, (0..level.rows).map(|row| (row, row / 2))).await?;
            (level, states) =
                (Chunk { columns: vec![above.of_frames.states(above.frames)?], rows: above.frames }, true);
        }
    }
}
