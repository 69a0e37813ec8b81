//! The aggregates that need all the rows of a group, in order.

use std::sync::Arc;

use arrow_array::builder::BinaryViewBuilder;
use arrow_array::cast::AsArray;
use arrow_array::types::{Float64Type, UInt32Type};
use arrow_array::{Array, ArrayRef, Float64Array, ListArray, UInt32Array, new_null_array};
use arrow_buffer::{NullBuffer, OffsetBuffer};
use arrow_schema::DataType;
use wasmgrid_expr::SqlType;
use wasmgrid_model::{Error, Result, SqlState};

use super::Accumulator;
use crate::budget::Budget;
use crate::error::fault;
use crate::exec::chunk::{Gathering, take};
use crate::exec::sort::Order;
use crate::exec::{Chunk, Env};
use crate::limits::BUILT_BYTES_MAX;
use crate::plan::Aggregator;

pub struct Collected {
    function: Aggregator,
    arguments: usize,
    order: Order,
    ty: SqlType,
    /// The arguments, the group and the keys of the order.
    rows: Gathering,
    budget: Budget,
}

impl Collected {
    pub fn new(function: Aggregator, arguments: usize, order: Order, ty: SqlType, env: &Env) -> Self {
        Self { function, arguments, order, ty, rows: Gathering::new(env.budget()), budget: env.budget().clone() }
    }
}

impl Accumulator for Collected {
    fn update(&mut self, values: &[ArrayRef], groups: &[usize], _: usize) -> Result<()> {
        let mut columns = values.to_vec();
        columns
            .insert(self.arguments, Arc::new(UInt32Array::from_iter_values(groups.iter().map(|group| *group as u32))));
        self.rows.push(Chunk { columns, rows: groups.len() })
    }

    fn finish(self: Box<Self>, count: usize) -> Result<ArrayRef> {
        let kept = self.rows.finish([], &self.budget)?;
        if kept.chunk.rows == 0 {
            return Ok(new_null_array(&self.ty.arrow(), count));
        }
        let (arguments, keys) = kept.chunk.columns.split_at(self.arguments);
        let order = self.order.within(1).sort(keys, kept.chunk.rows, &self.budget)?;
        let mut sizes = vec![0; count];
        keys[0].as_primitive::<UInt32Type>().values().iter().for_each(|&group| sizes[group as usize] += 1);
        holistic(self.function, arguments, order.values(), &sizes, self.ty, &self.budget)
    }

    fn bytes(&self, count: usize) -> usize {
        count * 24
    }
}

/// The value for each group. `members` lists the rows of the groups in order, and `sizes` how many each has.
pub fn holistic(
    function: Aggregator,
    arguments: &[ArrayRef],
    members: &[u32],
    sizes: &[usize],
    ty: SqlType,
    budget: &Budget,
) -> Result<ArrayRef> {
    let _held = budget.hold(members.len() * 4 + sizes.len() * 40)?;
    let counts = &arguments[usize::from(function == Aggregator::Array)];
    let mut rest = members.iter().copied();
    let group = |size: &usize| rest.by_ref().take(*size).filter(|&row| counts.is_valid(row as usize)).collect();
    let groups: Vec<Vec<u32>> = sizes.iter().map(group).collect();
    let picked = |rows: Result<UInt32Array>| take(&arguments[0], &rows?, budget);
    match function {
        Aggregator::Concatenate => concatenate(arguments, &groups, budget),
        Aggregator::Array => {
            let DataType::List(field) = ty.arrow() else { return Err(fault("an array has no elements' type")) };
            let elements = UInt32Array::from(groups.concat());
            let _held = budget.hold(elements.len() * 16)?;
            i32::try_from(elements.len())
                .map_err(|_| Error::job_failed("`array_agg` takes fewer than 2^31 values; filter them"))?;
            let (offsets, nulls) =
                (OffsetBuffer::from_lengths(groups.iter().map(Vec::len)), groups.iter().map(|it| !it.is_empty()));
            Ok(Arc::new(
                ListArray::try_new(field, offsets, picked(Ok(elements))?, Some(NullBuffer::from_iter(nulls)))
                    .map_err(fault)?,
            ))
        }
        Aggregator::PercentileContinuous => {
            let values = arguments[0].as_primitive::<Float64Type>();
            let between = |rows: &[u32], fraction: f64| {
                let place = fraction * (rows.len() - 1) as f64;
                let [low, high] = [place.floor(), place.ceil()].map(|at| values.value(rows[at as usize] as usize));
                if place == place.floor() { low } else { low + (place - place.floor()) * (high - low) }
            };
            let each =
                groups.iter().map(|rows| Ok(fraction(&arguments[1], rows)?.map(|fraction| between(rows, fraction))));
            Ok(Arc::new(each.collect::<Result<Float64Array>>()?))
        }
        Aggregator::PercentileDiscrete => {
            let at = |rows: &[u32], fraction: f64| rows[((fraction * rows.len() as f64).ceil() as usize).max(1) - 1];
            picked(
                groups
                    .iter()
                    .map(|rows| Ok(fraction(&arguments[1], rows)?.map(|fraction| at(rows, fraction))))
                    .collect(),
            )
        }
        Aggregator::Mode => {
            let compare = Order::default().within(1).comparator(&arguments[1..], &arguments[1..])?;
            let commonest = |rows: &Vec<u32>| {
                let runs = rows.chunk_by(|a, b| compare(*a as usize, *b as usize).is_eq());
                runs.min_by_key(|run| std::cmp::Reverse(run.len())).map(|run| run[0])
            };
            picked(Ok(groups.iter().map(commonest).collect()))
        }
        _ => Err(fault("an aggregate does not need all its rows")),
    }
}

/// A group's fraction, unless that is null or the group is empty.
fn fraction(fractions: &ArrayRef, rows: &[u32]) -> Result<Option<f64>> {
    let row = rows.first().map(|row| *row as usize).filter(|row| fractions.is_valid(*row));
    match row.map(|row| fractions.as_primitive::<Float64Type>().value(row)) {
        Some(fraction) if !(0.0..=1.0).contains(&fraction) => {
            Err(Error::job_failed(format!("a percentile is between 0 and 1, not {fraction}"))
                .with_state(SqlState::NUMERIC_VALUE_OUT_OF_RANGE))
        }
        fraction => Ok(fraction),
    }
}

fn concatenate(arguments: &[ArrayRef], groups: &[Vec<u32>], budget: &Budget) -> Result<ArrayRef> {
    let as_bytes = |array: &ArrayRef| {
        array.as_string_view_opt().map_or_else(|| array.as_binary_view().clone(), |text| text.clone().to_binary_view())
    };
    let (values, separators) = (as_bytes(&arguments[0]), as_bytes(&arguments[1]));
    let (mut all, mut held) = (BinaryViewBuilder::with_capacity(groups.len()), budget.nothing());
    for rows in groups {
        let separator = |row| if separators.is_valid(row) { separators.value(row) } else { &[][..] };
        let pieces = rows.iter().flat_map(|&row| [separator(row as usize), values.value(row as usize)]).skip(1);
        let bytes: usize = pieces.clone().map(<[u8]>::len).sum();
        if bytes > BUILT_BYTES_MAX {
            let message =
                format!("`string_agg` builds at most {} MiB of text for a group; ask for less", BUILT_BYTES_MAX >> 20);
            return Err(Error::job_failed(message));
        }
        held.grow(bytes)?;
        let (_copy, mut joined) = (budget.hold(bytes)?, Vec::with_capacity(bytes));
        pieces.for_each(|piece| joined.extend_from_slice(piece));
        all.append_option((!rows.is_empty()).then_some(joined));
    }
    Ok(match arguments[0].data_type() {
        DataType::Utf8View => Arc::new(all.finish().to_string_view().map_err(fault)?),
        _ => Arc::new(all.finish()),
    })
}
