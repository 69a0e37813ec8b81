//! Aggregates and windows in a plan.

use serde::{Deserialize, Serialize};
use wasmgrid_expr::{Expr, Function, SqlType};

use super::{Column, SortKey};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Aggregate {
    /// In the form that `Expr::key` gives. With none, there is one group, even of no rows.
    pub keys: Vec<(Column, Expr)>,
    pub calls: Vec<(Column, AggregateCall)>,
    pub phase: Phase,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    Whole,
    /// Gives each call's state in place of its value, and may give a group more than once, or none.
    Partial,
    /// Merges those states. Each call's one argument is its state, under the type of the argument that it had.
    Final,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AggregateCall {
    pub function: Aggregator,
    pub arguments: Vec<Expr>,
    /// If any, only one row for each of their values counts.
    pub distinct: Vec<Expr>,
    pub order: Vec<SortKey>,
}

/// All but `Any` and `Array` pass over the rows whose first argument is null.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Aggregator {
    Count,
    Sum,
    Min,
    Max,
    /// The value of one of the rows.
    Any,
    BitAnd,
    BitOr,
    BitXor,
    Moments(Statistic),
    /// Takes a value and the separator before it.
    Concatenate,
    /// Takes a value and whether to include it.
    Array,
    /// These two take a value and a fraction.
    PercentileContinuous,
    PercentileDiscrete,
    /// Takes a value and its key.
    Mode,
}

/// What is wanted of the moments of `y`, or of `y` and `x`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Statistic {
    Variance { sample: bool },
    Deviation { sample: bool },
    Covariance { sample: bool },
    Correlation,
    Slope,
    Intercept,
    Determination,
    MeanX,
    MeanY,
    SquaresX,
    SquaresY,
    Products,
}

impl Aggregator {
    /// Whether it needs all the rows of a group at once.
    pub fn is_holistic(self) -> bool {
        matches!(
            self,
            Self::Concatenate | Self::Array | Self::PercentileContinuous | Self::PercentileDiscrete | Self::Mode
        )
    }
}

impl AggregateCall {
    pub fn new(function: Aggregator, arguments: impl Into<Vec<Expr>>) -> Self {
        Self { function, arguments: arguments.into(), distinct: Vec::new(), order: Vec::new() }
    }

    /// Whether the order of the rows cannot change its value.
    pub fn is_orderless(&self) -> bool {
        match self.function {
            Aggregator::Count | Aggregator::BitAnd | Aggregator::BitOr | Aggregator::BitXor => true,
            Aggregator::Sum | Aggregator::Min | Aggregator::Max => self.arguments[0].ty() != SqlType::Float,
            _ => false,
        }
    }

    /// Its value, given a column that has it or is null for a group with no rows.
    pub fn or_empty(&self, column: Column) -> Expr {
        match self.function {
            Aggregator::Count => Expr::Call(Function::Coalesce, vec![column.expr(), Expr::int(0)], column.ty),
            _ => column.expr(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Window {
    /// In the form that `Expr::key` gives.
    pub partition: Vec<Expr>,
    pub order: Vec<SortKey>,
    pub calls: Vec<(Column, WindowCall)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WindowCall {
    pub function: WindowFunction,
    pub arguments: Vec<Expr>,
    pub frame: Frame,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum WindowFunction {
    RowNumber,
    Rank,
    DenseRank,
    PercentRank,
    CumulativeDistribution,
    Tile,
    /// Takes a value, a distance and a default.
    Shift {
        ahead: bool,
        ignore_nulls: bool,
    },
    /// Takes a value and its place in the frame.
    Nth {
        from_end: bool,
        ignore_nulls: bool,
    },
    Aggregate(Aggregator),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Frame {
    pub start: Bound,
    pub end: Bound,
    pub exclusion: Exclusion,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Bound {
    Unbounded,
    Rows {
        offset: Expr,
        ahead: bool,
    },
    /// Counts runs of rows that the order does not tell apart.
    Groups {
        offset: Expr,
        ahead: bool,
    },
    /// Reaches as far as the rows whose `key` is the current row's `limit`. `valid` says that the offset is not negative.
    Range {
        key: Expr,
        limit: Expr,
        valid: Expr,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Exclusion {
    Nothing,
    CurrentRow,
    Group,
    Ties,
}

impl Default for Frame {
    fn default() -> Self {
        let end = Bound::Groups { offset: Expr::int(0), ahead: true };
        Self { start: Bound::Unbounded, end, exclusion: Exclusion::Nothing }
    }
}
