//! Joins in a plan.

use serde::{Deserialize, Serialize};
use wasmgrid_expr::{Comparison, Expr, Function};

use super::{Column, ColumnSet, ExprExt};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Join {
    pub kind: JoinKind,
    pub condition: Vec<Expr>,
    pub method: Method,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum JoinKind {
    Inner,
    Left,
    Full,
    /// The left rows that have a match.
    Semi,
    /// Those that have none.
    Anti,
    /// Every left row, with whether it has a match. With a test it is SQL's `ANY`: true if the test is true for some
    /// match, or else null if it is null for some.
    Mark(Column, Option<Expr>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Method {
    /// Holds the right side in a hash table, and streams the left past it.
    BuildRight,
    BuildLeft,
    /// Runs the right side once for each distinct value of these left columns, or for each row if it is volatile.
    Apply(Vec<Column>),
}

/// An equality that a hash table can answer.
pub struct JoinKey {
    /// Both are in the form that `Expr::key` gives.
    pub left: Expr,
    pub right: Expr,
    pub nulls_match: bool,
}

impl JoinKind {
    /// Whether its rows have the columns of both sides.
    pub fn pairs(&self) -> bool {
        matches!(self, Self::Inner | Self::Left | Self::Full)
    }
}

impl JoinKey {
    /// The key that a condition is, if it equates a value of the `right` columns alone with one of none of them.
    pub fn of(condition: &Expr, right: &ColumnSet) -> Option<Self> {
        let Expr::Call(function @ (Function::Compare(Comparison::Eq) | Function::Same), sides, _) = condition else {
            return None;
        };
        let (first, second) = (sides[0].columns(), sides[1].columns());
        let fits = |left: &ColumnSet, other: &ColumnSet| {
            left.is_disjoint(right) && !other.is_empty() && other.is_subset(right)
        };
        let (left, right) = match () {
            () if condition.is_volatile() => return None,
            () if fits(&first, &second) => (&sides[0], &sides[1]),
            () if fits(&second, &first) => (&sides[1], &sides[0]),
            () => return None,
        };
        let nulls_match = *function == Function::Same;
        Some(Self { left: left.clone().key().ok()?, right: right.clone().key().ok()?, nulls_match })
    }
}
