//! Variances, correlations and regressions, from sums of squared distances to the mean, which do not cancel.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Float64Type, Int64Type};
use arrow_array::{Array, ArrayRef, BinaryViewArray, Float64Array};
use arrow_schema::DataType;
use serde::{Deserialize, Serialize};
use wasmgrid_expr::SqlType;
use wasmgrid_model::{Error, Result};

use super::Accumulator;
use crate::error::fault;
use crate::plan::Statistic;

pub struct Moments {
    statistic: Statistic,
    /// What 1 is in the units that a decimal `y` is stored in.
    unit: f64,
    groups: Vec<Summary>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Summary {
    rows: f64,
    /// What an exact `y` is counted from, so that large values that are close together lose no digits.
    origin: i128,
    y: Axis,
    x: Axis,
    products: f64,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Axis {
    sum: f64,
    mean: f64,
    squares: f64,
}

impl Moments {
    pub fn new(statistic: Statistic, y: SqlType) -> Self {
        let scale = if let SqlType::Numeric(numeric) = y { numeric.scale } else { 0 };
        Self { statistic, unit: 10f64.powi(scale.into()), groups: Vec::new() }
    }
}

impl Axis {
    fn of(value: f64) -> Self {
        Self { sum: value, mean: value, squares: if value.is_finite() { 0.0 } else { f64::NAN } }
    }

    fn add(&mut self, other: Self, distance: f64, share: f64, weight: f64) {
        self.sum += other.sum;
        self.mean += distance * share;
        self.squares += other.squares + distance * distance * weight;
    }
}

impl Summary {
    fn add(&mut self, other: Self) {
        if self.rows == 0.0 {
            *self = other;
        } else if other.rows > 0.0 {
            let shift =
                other.origin.checked_sub(self.origin).map_or(other.origin as f64 - self.origin as f64, |it| it as f64);
            let (along_y, along_x) = (shift + (other.y.mean - self.y.mean), other.x.mean - self.x.mean);
            let share = other.rows / (self.rows + other.rows);
            let weight = self.rows * share;
            self.y.add(other.y, along_y, share, weight);
            self.x.add(other.x, along_x, share, weight);
            self.products += other.products + along_x * along_y * weight;
            self.rows += other.rows;
        }
    }

    fn value(&self, statistic: Statistic, unit: f64) -> Option<f64> {
        let Self { rows, y, x, products, .. } = Some(*self).filter(|it| it.rows > 0.0)?;
        let over = |total: f64, sample: bool| {
            Some(rows - f64::from(sample)).filter(|rows| *rows > 0.0).map(|rows| total / rows)
        };
        let slope = (x.squares != 0.0).then(|| products / x.squares);
        match statistic {
            Statistic::Variance { sample } => over(y.squares / unit / unit, sample),
            Statistic::Deviation { sample } => over(y.squares, sample).map(|variance| variance.sqrt() / unit),
            Statistic::Covariance { sample } => over(products, sample),
            Statistic::Correlation => {
                slope.filter(|_| y.squares != 0.0).map(|_| products / (x.squares.sqrt() * y.squares.sqrt()))
            }
            Statistic::Slope => slope,
            Statistic::Intercept => slope.map(|slope| (y.sum - x.sum * slope) / rows),
            Statistic::Determination => {
                slope.map(|slope| if y.squares == 0.0 { 1.0 } else { slope * (products / y.squares) })
            }
            Statistic::MeanX => Some(x.sum / rows),
            Statistic::MeanY => Some(y.sum / rows),
            Statistic::SquaresX => Some(x.squares),
            Statistic::SquaresY => Some(y.squares),
            Statistic::Products => Some(products),
        }
    }
}

impl Accumulator for Moments {
    fn update(&mut self, arguments: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.groups.resize(count, Summary::default());
        for (row, &group) in groups.iter().enumerate().filter(|(row, _)| arguments.iter().all(|it| it.is_valid(*row))) {
            let (origin, y) = match arguments[0].data_type() {
                DataType::Int64 => (arguments[0].as_primitive::<Int64Type>().value(row).into(), 0.0),
                DataType::Float64 => (0, arguments[0].as_primitive::<Float64Type>().value(row)),
                _ => (arguments[0].as_primitive::<Decimal128Type>().value(row), 0.0),
            };
            let (y, x) =
                (Axis::of(y), Axis::of(arguments.get(1).map_or(0.0, |x| x.as_primitive::<Float64Type>().value(row))));
            self.groups[group].add(Summary { rows: 1.0, origin, y, x, products: y.squares + x.squares });
        }
        Ok(())
    }

    fn merge(&mut self, states: &ArrayRef, groups: &[usize], count: usize) -> Result<()> {
        self.groups.resize(count, Summary::default());
        for (state, &group) in states.as_binary_view().iter().flatten().zip(groups) {
            self.groups[group].add(postcard::from_bytes(state).map_err(fault)?);
        }
        Ok(())
    }

    fn states(mut self: Box<Self>, count: usize) -> Result<ArrayRef> {
        self.groups.resize(count, Summary::default());
        let states = self.groups.iter().map(|summary| postcard::to_stdvec(summary).map(Some).map_err(fault));
        Ok(Arc::new(states.collect::<Result<BinaryViewArray>>()?))
    }

    fn finish(mut self: Box<Self>, count: usize) -> Result<ArrayRef> {
        self.groups.resize(count, Summary::default());
        // An infinite input gives NaN, so this is from finite ones.
        if self
            .groups
            .iter()
            .any(|it| it.y.squares.is_infinite() || it.x.squares.is_infinite() || it.products.is_infinite())
        {
            return Err(Error::job_failed(
                "arithmetic overflow: a sum of squares is too large for a float; scale the values down",
            ));
        }
        Ok(Arc::new(
            self.groups.iter().map(|summary| summary.value(self.statistic, self.unit)).collect::<Float64Array>(),
        ))
    }

    fn bytes(&self, count: usize) -> usize {
        2 * count * size_of::<Summary>()
    }
}
