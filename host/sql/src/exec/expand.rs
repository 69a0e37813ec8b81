//! `generate_series` and `unnest`, for each row of an input.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Int64Type, IntervalMonthDayNanoType, TimestampMicrosecondType};
use arrow_array::{
    Array, ArrayRef, Decimal128Array, Int64Array, TimestampMicrosecondArray, UInt32Array, new_null_array,
};
use arrow_buffer::{IntervalMonthDayNano, NullBufferBuilder};
use arrow_schema::DataType;
use async_trait::async_trait;
use wasmgrid_expr::Zone;
use wasmgrid_model::{Error, Result, SqlState};

use super::aggregate::length;
use super::chunk::take;
use super::evaluate::Evaluated;
use super::rows::Selected;
use super::{CHUNK_ROWS, Chunk, Env, Operator, Rows};
use crate::plan::{Column, Expand, Plan, ids};

struct Expanding<'a> {
    input: Evaluated<'a>,
    /// The input's columns that are repeated.
    passed: Vec<usize>,
    chunk: Chunk,
    /// Those of all the functions, and how many each has.
    arguments: Vec<ArrayRef>,
    widths: Vec<usize>,
    /// The row of the chunk that is being expanded, how far each function is, and the rows that it has given.
    row: usize,
    series: Vec<Series>,
    given: i64,
    env: Env,
}

/// Numbers, times or the positions of an array's elements.
struct Series {
    next: Option<i128>,
    last: i128,
    /// For times, only its sign counts.
    step: i128,
    interval: Option<(IntervalMonthDayNano, Zone)>,
}

/// One function's cells of a chunk.
struct Cells {
    values: Vec<i128>,
    valid: NullBufferBuilder,
}

pub async fn open<'a>(plan: &'a Plan, expand: &Expand, env: &Env) -> Result<Rows<'a>> {
    let given = &plan.inputs[0].columns;
    // An array that is only unnested must not be copied for each of its elements.
    let (passed, mut columns): (Vec<usize>, Vec<Column>) =
        given.iter().copied().enumerate().filter(|(_, it)| plan.columns.contains(it)).unzip();
    columns.extend(expand.series.iter().map(|it| it.value).chain([expand.ordinal]));
    let input =
        Evaluated::open(&plan.inputs[0], expand.series.iter().flat_map(|it| &it.arguments).collect(), env).await?;
    let widths = expand.series.iter().map(|it| it.arguments.len()).collect();
    let (chunk, arguments, env) = (Chunk::default(), Vec::new(), env.clone());
    Selected::of(
        Box::new(Expanding { input, passed, chunk, arguments, widths, row: 0, series: Vec::new(), given: 0, env }),
        &columns,
        &ids(&plan.columns),
    )
}

#[async_trait]
impl Operator for Expanding<'_> {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        loop {
            self.env.pause().await;
            if let Some(chunk) = self.fill()? {
                return Ok(Some(chunk));
            }
            let Some((chunk, arguments)) = self.input.next().await? else { return Ok(None) };
            (self.chunk, self.arguments, self.row) = (chunk.select(&self.passed), arguments, 0);
        }
    }
}

impl Expanding<'_> {
    fn fill(&mut self) -> Result<Option<Chunk>> {
        let mut rest = &self.arguments[..];
        let functions: Vec<&[ArrayRef]> = self.widths.iter().filter_map(|width| rest.split_off(..*width)).collect();
        let mut all: Vec<_> =
            functions.iter().map(|_| Cells { values: Vec::new(), valid: NullBufferBuilder::new(0) }).collect();
        let (mut rows, mut ordinals) = (Vec::new(), Vec::new());
        while self.row < self.chunk.rows && rows.len() < CHUNK_ROWS {
            if self.series.is_empty() {
                self.given = 0;
                for arguments in &functions {
                    self.series.push(Series::start(arguments, self.row)?);
                }
            }
            self.series.iter_mut().zip(&mut all).try_for_each(|(series, cells)| series.fill(&mut cells.values))?;
            let end = all.iter().map(|cells| cells.values.len()).max().unwrap_or(0);
            all.iter_mut().for_each(|cells| cells.pad(end));
            let count = (end - rows.len()) as i64;
            ordinals.extend(self.given + 1..=self.given + count);
            self.given += count;
            rows.resize(end, self.row as u32);
            if end < CHUNK_ROWS {
                self.row += 1;
                self.series.clear();
            }
        }
        if rows.is_empty() {
            return Ok(None);
        }
        let values = all.into_iter().zip(functions).map(|(cells, arguments)| cells.finish(&arguments[0], &self.env));
        let mut more = values.collect::<Result<Vec<_>>>()?;
        more.push(Arc::new(Int64Array::from(ordinals)));
        Ok(Some(self.chunk.take(&rows.into(), self.env.budget())?.with(more)))
    }
}

impl Series {
    fn start(arguments: &[ArrayRef], row: usize) -> Result<Self> {
        let none = Self { next: None, last: 0, step: 1, interval: None };
        if arguments.iter().any(|argument| argument.is_null(row)) {
            return Ok(none);
        }
        if let Some(lists) = arguments[0].as_list_opt::<i32>() {
            let offsets = lists.value_offsets();
            return Ok(Self { next: Some(offsets[row].into()), last: i128::from(offsets[row + 1]) - 1, ..none });
        }
        let [first, last, step] = [0, 1, 2].map(|at| match (&arguments[at], arguments[at].data_type()) {
            (array, DataType::Int64) => array.as_primitive::<Int64Type>().value(row).into(),
            (array, DataType::Decimal128(..)) => array.as_primitive::<Decimal128Type>().value(row),
            (array, DataType::Interval(_)) => length(array.as_primitive::<IntervalMonthDayNanoType>().value(row)),
            (array, _) => array.as_primitive::<TimestampMicrosecondType>().value(row).into(),
        });
        if step == 0 {
            let message = "the step of `generate_series` must not be zero";
            return Err(Error::job_failed(message).with_state(SqlState::INVALID_PARAMETER_VALUE));
        }
        let zone = arguments.get(3).map_or(Ok(Zone::UTC), |names| Zone::named(names.as_string_view().value(row)))?;
        let interval =
            arguments[2].as_primitive_opt::<IntervalMonthDayNanoType>().map(|steps| (steps.value(row), zone));
        Ok(Self { next: Some(first), last, step, interval })
    }

    /// Adds values until it ends, or there are enough for a chunk.
    fn fill(&mut self, values: &mut Vec<i128>) -> Result<()> {
        while values.len() < CHUNK_ROWS
            && let Some(value) =
                self.next.filter(|next| if self.step > 0 { *next <= self.last } else { *next >= self.last })
        {
            values.push(value);
            self.next = match self.interval {
                Some((step, zone)) => Some(zone.add_interval(value as i64, step)?.into()),
                None => value.checked_add(self.step),
            };
        }
        Ok(())
    }
}

impl Cells {
    /// Adds nulls, up to this many cells.
    fn pad(&mut self, end: usize) {
        self.valid.append_n_non_nulls(self.values.len() - self.valid.len());
        if self.values.len() < end {
            self.valid.append_n_nulls(end - self.values.len());
            self.values.resize(end, 0);
        }
    }

    fn finish(mut self, source: &ArrayRef, env: &Env) -> Result<ArrayRef> {
        let (valid, narrow) = (self.valid.finish(), self.values.iter().map(|value| *value as i64));
        Ok(match source.data_type().clone() {
            DataType::List(field) if source.as_list::<i32>().values().is_empty() => {
                new_null_array(field.data_type(), self.values.len())
            }
            DataType::List(_) => {
                let positions = UInt32Array::new(narrow.map(|at| at as u32).collect(), valid);
                take(source.as_list::<i32>().values(), &positions, env.budget())?
            }
            DataType::Int64 => Arc::new(Int64Array::new(narrow.collect(), valid)),
            ty @ DataType::Decimal128(..) => {
                Arc::new(Decimal128Array::new(self.values.into(), valid).with_data_type(ty))
            }
            ty => Arc::new(TimestampMicrosecondArray::new(narrow.collect(), valid).with_data_type(ty)),
        })
    }
}
