//! `generate_series` and `unnest`, for each row of an input.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Int64Type, IntervalMonthDayNanoType, TimestampMicrosecondType};
use arrow_array::{Array, ArrayRef, Decimal128Array, Int64Array, TimestampMicrosecondArray, UInt32Array};
use arrow_schema::DataType;
use async_trait::async_trait;
use wasmgrid_expr::add_interval;
use wasmgrid_model::{Error, Result};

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
    arguments: Vec<ArrayRef>,
    /// The row of the chunk that is being expanded, and how far.
    row: usize,
    series: Option<Series>,
    env: Env,
}

/// Numbers, times or the positions of an array's elements.
struct Series {
    next: Option<i128>,
    last: i128,
    /// For times, only its sign counts.
    step: i128,
    given: i64,
}

pub async fn open<'a>(plan: &'a Plan, expand: &Expand, env: &Env) -> Result<Rows<'a>> {
    let given = &plan.inputs[0].columns;
    // An array that is only unnested must not be copied for each of its elements.
    let (passed, mut columns): (Vec<usize>, Vec<Column>) =
        given.iter().copied().enumerate().filter(|(_, it)| plan.columns.contains(it)).unzip();
    columns.extend([expand.value, expand.ordinal]);
    let input = Evaluated::open(&plan.inputs[0], expand.arguments.iter().collect(), env).await?;
    let (chunk, arguments, env) = (Chunk::default(), Vec::new(), env.clone());
    Selected::of(
        Box::new(Expanding { input, passed, chunk, arguments, row: 0, series: None, env }),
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
        let (mut rows, mut values, mut ordinals) = (Vec::new(), Vec::new(), Vec::new());
        while self.row < self.chunk.rows && rows.len() < CHUNK_ROWS {
            let mut series = self.series.take().map_or_else(|| self.start(), Ok)?;
            let interval = self.arguments.get(2).and_then(|steps| steps.as_primitive_opt::<IntervalMonthDayNanoType>());
            while rows.len() < CHUNK_ROWS
                && let Some(value) =
                    series.next.filter(|next| if series.step > 0 { *next <= series.last } else { *next >= series.last })
            {
                series.given += 1;
                rows.push(self.row as u32);
                values.push(value);
                ordinals.push(series.given);
                series.next = match interval {
                    Some(steps) => Some(add_interval(value as i64, steps.value(self.row))?.into()),
                    None => value.checked_add(series.step),
                };
            }
            if rows.len() < CHUNK_ROWS {
                self.row += 1;
            } else {
                self.series = Some(series);
            }
        }
        if rows.is_empty() {
            return Ok(None);
        }
        let more = [self.values(values)?, Arc::new(Int64Array::from(ordinals))];
        Ok(Some(self.chunk.take(&rows.into(), self.env.budget())?.with(more)))
    }

    fn start(&self) -> Result<Series> {
        let row = self.row;
        if self.arguments.iter().any(|argument| argument.is_null(row)) {
            return Ok(Series { next: None, last: 0, step: 1, given: 0 });
        }
        if let Some(lists) = self.arguments[0].as_list_opt::<i32>() {
            let offsets = lists.value_offsets();
            return Ok(Series {
                next: Some(offsets[row].into()),
                last: i128::from(offsets[row + 1]) - 1,
                step: 1,
                given: 0,
            });
        }
        let [first, last, step] = [0, 1, 2].map(|at| match (&self.arguments[at], self.arguments[at].data_type()) {
            (array, DataType::Int64) => array.as_primitive::<Int64Type>().value(row).into(),
            (array, DataType::Decimal128(..)) => array.as_primitive::<Decimal128Type>().value(row),
            (array, DataType::Interval(_)) => length(array.as_primitive::<IntervalMonthDayNanoType>().value(row)),
            (array, _) => array.as_primitive::<TimestampMicrosecondType>().value(row).into(),
        });
        if step == 0 {
            return Err(Error::job_failed("the step of `generate_series` must not be zero"));
        }
        Ok(Series { next: Some(first), last, step, given: 0 })
    }

    fn values(&self, values: Vec<i128>) -> Result<ArrayRef> {
        let (source, narrow) = (&self.arguments[0], values.iter().map(|value| *value as i64));
        Ok(match source.data_type().clone() {
            DataType::List(_) => {
                let positions = UInt32Array::from_iter_values(narrow.map(|at| at as u32));
                take(source.as_list::<i32>().values(), &positions, self.env.budget())?
            }
            DataType::Int64 => Arc::new(Int64Array::from_iter_values(narrow)),
            ty @ DataType::Decimal128(..) => Arc::new(Decimal128Array::from(values).with_data_type(ty)),
            ty => Arc::new(TimestampMicrosecondArray::from_iter_values(narrow).with_data_type(ty)),
        })
    }
}
