//! The aggregates that keep one small value for each group.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Date32Type, Decimal128Type, Decimal256Type, Float64Type, Int64Type};
use arrow_array::types::{IntervalMonthDayNanoType, Time64MicrosecondType, TimestampMicrosecondType};
use arrow_array::{Array, ArrayRef, ArrowPrimitiveType, Decimal128Array, Decimal256Array, Int64Array, PrimitiveArray};
use arrow_array::{UInt32Array, new_null_array};
use arrow_buffer::{IntervalMonthDayNano, NullBuffer, i256};
use arrow_row::{OwnedRow, RowConverter, SortField};
use arrow_schema::DataType;
use wasmgrid_expr::SqlType;
use wasmgrid_model::{Error, Result, SqlState};
use wasmgrid_record::Decimal;

use super::Accumulator;
use super::moments::Moments;
use crate::budget::{Budget, Held};
use crate::error::fault;
use crate::exec::Chunk;
use crate::exec::chunk::{Gathering, take};
use crate::plan::Aggregator;

/// The accumulator of an aggregate that is not holistic, whose first argument has this type.
pub fn accumulator(function: Aggregator, argument: Option<SqlType>, budget: &Budget) -> Result<Box<dyn Accumulator>> {
    let ty = argument.unwrap_or(SqlType::Int);
    let wanted = if function == Aggregator::Min { Ordering::Less } else { Ordering::Greater };
    Ok(match (function, ty) {
        (Aggregator::Count, _) => Box::new(Count(Vec::new())),
        (Aggregator::Sum, SqlType::Int) => Box::new(ExactSum::new(0)),
        (Aggregator::Sum, SqlType::Numeric(numeric)) => Box::new(ExactSum::new(numeric.scale)),
        (Aggregator::Sum, SqlType::Float) => fold::<Float64Type>(ty, |a, b| {
            Some(a + b).filter(|sum| sum.is_finite() || !(a.is_finite() && b.is_finite()))
        }),
        (Aggregator::Sum, _) => fold::<IntervalMonthDayNanoType>(ty, IntervalMonthDayNano::checked_add),
        (Aggregator::BitAnd, _) => fold::<Int64Type>(ty, |a, b| Some(a & b)),
        (Aggregator::BitOr, _) => fold::<Int64Type>(ty, |a, b| Some(a | b)),
        (Aggregator::BitXor, _) => fold::<Int64Type>(ty, |a, b| Some(a ^ b)),
        (Aggregator::Moments(statistic), _) => Box::new(Moments::new(statistic, ty)),
        (Aggregator::Any, _) => {
            Box::new(Any { ty, rows: Vec::new(), values: Gathering::new(budget), budget: budget.clone() })
        }
        (Aggregator::Min | Aggregator::Max, _) => match ty {
            SqlType::Int => extreme::<Int64Type>(ty, wanted, |a, b| a.cmp(&b)),
            SqlType::Numeric(_) => extreme::<Decimal128Type>(ty, wanted, |a, b| a.cmp(&b)),
            SqlType::Date => extreme::<Date32Type>(ty, wanted, |a, b| a.cmp(&b)),
            SqlType::Time => extreme::<Time64MicrosecondType>(ty, wanted, |a, b| a.cmp(&b)),
            SqlType::Timestamp | SqlType::TimestampTz => {
                extreme::<TimestampMicrosecondType>(ty, wanted, |a, b| a.cmp(&b))
            }
            SqlType::Float => {
                extreme::<Float64Type>(ty, wanted, |a, b| a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan())))
            }
            SqlType::Interval => extreme::<IntervalMonthDayNanoType>(ty, wanted, |a, b| length(a).cmp(&length(b))),
            _ => {
                let converter = RowConverter::new(vec![SortField::new(ty.arrow())]).map_err(fault)?;
                Box::new(Extreme { ty, wanted, converter, best: Vec::new(), bytes: 0, held: budget.nothing() })
            }
        },
        _ => return Err(fault("an aggregate needs all its rows")),
    })
}

/// An interval in microseconds, with months of 30 days.
pub fn length(interval: IntervalMonthDayNano) -> i128 {
    (i128::from(interval.months) * 30 + i128::from(interval.days)) * 86_400_000_000 + i128::from(interval.nanoseconds)
}

/// Calls `each` with the group and value of every row that is not null.
fn each_value<T: ArrowPrimitiveType>(array: &ArrayRef, groups: &[usize], mut each: impl FnMut(usize, T::Native)) {
    let values = array.as_primitive::<T>().values();
    match array.nulls().filter(|nulls| nulls.null_count() > 0) {
        None => groups.iter().zip(values).for_each(|(group, value)| each(*group, *value)),
        Some(nulls) => nulls.valid_indices().for_each(|row| each(groups[row], values[row])),
    }
}

fn overflow() -> Error {
    Error::job_failed("arithmetic overflow: a sum is too large for its type; cast its terms to float")
        .with_state(SqlState::NUMERIC_VALUE_OUT_OF_RANGE)
}

struct Count(Vec<i64>);

impl Accumulator for Count {
    fn update(&mut self, arguments: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.0.resize(count, 0);
        match arguments.first().and_then(|argument| argument.nulls()) {
            nulls if count == 1 => self.0[0] += (groups.len() - nulls.map_or(0, NullBuffer::null_count)) as i64,
            None => groups.iter().for_each(|&group| self.0[group] += 1),
            Some(nulls) => nulls.valid_indices().for_each(|row| self.0[groups[row]] += 1),
        }
        Ok(())
    }

    fn merge(&mut self, states: &ArrayRef, groups: &[usize], count: usize) -> Result<()> {
        self.0.resize(count, 0);
        each_value::<Int64Type>(states, groups, |group, rows| self.0[group] += rows);
        Ok(())
    }

    fn finish(mut self: Box<Self>, count: usize) -> Result<ArrayRef> {
        self.0.resize(count, 0);
        Ok(Arc::new(Int64Array::from(self.0)))
    }

    fn bytes(&self, count: usize) -> usize {
        count * 8
    }
}

/// A sum that fails only if its total does not fit, in whatever order its terms come.
struct ExactSum {
    scale: u8,
    low: Vec<i128>,
    /// What has been taken out of the groups whose sums left 128 bits on the way.
    carried: HashMap<usize, i256>,
    seen: Vec<bool>,
}

impl ExactSum {
    fn new(scale: u8) -> Self {
        Self { scale, low: Vec::new(), carried: HashMap::new(), seen: Vec::new() }
    }

    fn resize(&mut self, count: usize) {
        self.low.resize(count, 0);
        self.seen.resize(count, false);
    }

    #[inline]
    fn add(&mut self, group: usize, term: i128) {
        self.seen[group] = true;
        match self.low[group].checked_add(term) {
            Some(sum) => self.low[group] = sum,
            None => self.carry(group, i256::from_i128(term)),
        }
    }

    #[cold]
    fn carry(&mut self, group: usize, term: i256) {
        let carried = self.carried.entry(group).or_default();
        *carried = carried.wrapping_add(term);
        self.seen[group] = true;
    }

    fn total(&self, group: usize) -> i256 {
        let carried = if self.carried.is_empty() { None } else { self.carried.get(&group) };
        i256::from_i128(self.low[group]).wrapping_add(carried.copied().unwrap_or_default())
    }
}

impl Accumulator for ExactSum {
    fn update(&mut self, arguments: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.resize(count);
        let terms = &arguments[0];
        match terms.data_type() {
            DataType::Int64 => each_value::<Int64Type>(terms, groups, |group, term| self.add(group, term.into())),
            DataType::Decimal128(..) => {
                each_value::<Decimal128Type>(terms, groups, |group, term| self.add(group, term))
            }
            _ => each_value::<Decimal256Type>(terms, groups, |group, term| match term.to_i128() {
                Some(term) => self.add(group, term),
                None => self.carry(group, term),
            }),
        }
        Ok(())
    }

    fn states(mut self: Box<Self>, count: usize) -> Result<ArrayRef> {
        self.resize(count);
        let totals: Vec<i256> = (0..count).map(|group| self.total(group)).collect();
        Ok(Arc::new(Decimal256Array::new(totals.into(), Some(self.seen.into()))))
    }

    fn finish(mut self: Box<Self>, count: usize) -> Result<ArrayRef> {
        self.resize(count);
        let limit = 10u128.pow(Decimal::DIGITS_MAX.into());
        let fitting =
            |group| self.total(group).to_i128().filter(|total| total.unsigned_abs() < limit).ok_or_else(overflow);
        let totals = (0..count).map(fitting).collect::<Result<Vec<i128>>>()?;
        let ty = DataType::Decimal128(Decimal::DIGITS_MAX, self.scale as i8);
        Ok(Arc::new(Decimal128Array::new(totals.into(), present(self.seen)).with_data_type(ty)))
    }

    fn bytes(&self, count: usize) -> usize {
        count * 17 + self.carried.capacity() * 48
    }
}

fn present(seen: Vec<bool>) -> Option<NullBuffer> {
    seen.contains(&false).then(|| seen.into())
}

/// Combines each group's values two at a time. It fails where `combine` gives nothing.
struct Fold<T: ArrowPrimitiveType, F> {
    ty: SqlType,
    combine: F,
    values: Vec<T::Native>,
    seen: Vec<bool>,
}

fn fold<T: ArrowPrimitiveType>(
    ty: SqlType,
    combine: impl Fn(T::Native, T::Native) -> Option<T::Native> + Send + 'static,
) -> Box<dyn Accumulator> {
    Box::new(Fold::<T, _> { ty, combine, values: Vec::new(), seen: Vec::new() })
}

fn extreme<T: ArrowPrimitiveType>(
    ty: SqlType,
    wanted: Ordering,
    compare: impl Fn(T::Native, T::Native) -> Ordering + Send + 'static,
) -> Box<dyn Accumulator> {
    fold::<T>(ty, move |best, other| Some(if compare(best, other) == wanted { best } else { other }))
}

impl<T: ArrowPrimitiveType, F: Fn(T::Native, T::Native) -> Option<T::Native> + Send> Accumulator for Fold<T, F> {
    fn update(&mut self, arguments: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.values.resize(count, T::Native::default());
        self.seen.resize(count, false);
        let mut fits = true;
        each_value::<T>(&arguments[0], groups, |group, value| {
            let combined = if self.seen[group] { (self.combine)(self.values[group], value) } else { Some(value) };
            (self.values[group], self.seen[group]) = (combined.unwrap_or_default(), true);
            fits &= combined.is_some();
        });
        if fits { Ok(()) } else { Err(overflow()) }
    }

    fn finish(mut self: Box<Self>, count: usize) -> Result<ArrayRef> {
        self.values.resize(count, T::Native::default());
        self.seen.resize(count, false);
        Ok(Arc::new(PrimitiveArray::<T>::new(self.values.into(), present(self.seen)).with_data_type(self.ty.arrow())))
    }

    fn bytes(&self, count: usize) -> usize {
        count * (size_of::<T::Native>() + 1)
    }
}

/// The least or greatest of values of any other type, in the form in which they compare as bytes.
struct Extreme {
    ty: SqlType,
    wanted: Ordering,
    converter: RowConverter,
    best: Vec<Option<OwnedRow>>,
    bytes: usize,
    held: Held,
}

impl Accumulator for Extreme {
    fn update(&mut self, arguments: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.best.resize(count, None);
        let rows = self.converter.convert_columns(&arguments[..1]).map_err(fault)?;
        for (at, row) in rows.iter().enumerate().filter(|(at, _)| arguments[0].is_valid(*at)) {
            let best = &mut self.best[groups[at]];
            if best.as_ref().is_none_or(|best| row.cmp(&best.row()) == self.wanted) {
                self.bytes += row.data().len();
                self.bytes -= best.replace(row.owned()).map_or(0, |old| old.row().data().len());
            }
        }
        // They are there twice at the end.
        self.held.set(2 * self.bytes)
    }

    fn finish(mut self: Box<Self>, count: usize) -> Result<ArrayRef> {
        self.best.resize(count, None);
        let null = self.converter.convert_columns(&[new_null_array(&self.ty.arrow(), 1)]).map_err(fault)?;
        let rows = self.best.iter().map(|best| best.as_ref().map_or(null.row(0), OwnedRow::row));
        Ok(self.converter.convert_rows(rows).map_err(fault)?.remove(0))
    }

    fn bytes(&self, count: usize) -> usize {
        count * (size_of::<Option<OwnedRow>>() + 16)
    }
}

/// The first value of each group, null or not.
struct Any {
    ty: SqlType,
    /// Where each group's is among the values.
    rows: Vec<Option<u32>>,
    values: Gathering,
    budget: Budget,
}

impl Accumulator for Any {
    fn update(&mut self, arguments: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.rows.resize(count, None);
        let mut firsts = Vec::new();
        for (row, &group) in (0..).zip(groups) {
            self.rows[group].get_or_insert_with(|| {
                firsts.push(row);
                (self.values.rows + firsts.len() - 1) as u32
            });
        }
        if firsts.is_empty() {
            return Ok(());
        }
        self.values
            .push(Chunk { rows: firsts.len(), columns: vec![take(&arguments[0], &firsts.into(), &self.budget)?] })
    }

    fn finish(mut self: Box<Self>, count: usize) -> Result<ArrayRef> {
        if self.values.rows == 0 {
            return Ok(new_null_array(&self.ty.arrow(), count));
        }
        self.rows.resize(count, None);
        take(&self.values.finish([], &self.budget)?.chunk.columns[0], &UInt32Array::from(self.rows), &self.budget)
    }

    fn bytes(&self, count: usize) -> usize {
        count * 8
    }
}
