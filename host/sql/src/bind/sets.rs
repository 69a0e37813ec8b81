//! `UNION`, `INTERSECT` and `EXCEPT`.

use wasmgrid_expr::sqlparser::ast::{SetOperator, SetQuantifier};
use wasmgrid_expr::{Expr, SqlType, call, unify};
use wasmgrid_model::{Error, Result, SqlState};

use super::{Binder, Field, Relation, unsupported, with_values};
use crate::plan::{AggregateCall, Aggregator, Column, Op, Plan, Renaming, ids};

impl Binder<'_> {
    pub(super) fn set_operation(
        &mut self,
        mut left: Relation,
        operator: SetOperator,
        quantifier: SetQuantifier,
        mut right: Relation,
    ) -> Result<Relation> {
        let all = keeps_repeats(quantifier)?;
        let fields: Vec<Field> = meeting(&left, &right);
        if operator != SetOperator::Union {
            // Each side gets a column of its own to be counted by.
            let (some, none) = (Expr::bool(true), Expr::null(SqlType::Bool));
            let tag = |value: &Expr| Field::new("side", value.clone());
            left.fields.extend([tag(&some), tag(&none)]);
            right.fields.extend([tag(&none), tag(&some)]);
        }
        let types = common_types(&left, &right, &operator.to_string())?;
        let (inputs, renaming) = self.unite([left, right], &types)?;
        let columns = renaming.columns.clone();
        let (plan, (values, sides)) = (Plan::new(Op::Union(renaming), inputs), columns.split_at(fields.len()));
        if operator == SetOperator::Union && all {
            return Ok(Relation { plan, fields: with_values(&fields, values) });
        }
        let count = |side: &Column| {
            (self.labels.column("count", SqlType::Int), AggregateCall::new(Aggregator::Count, [side.expr()]))
        };
        let calls: Vec<_> = sides.iter().map(count).collect();
        let counts: Vec<Expr> = calls.iter().map(|(count, _)| count.expr()).collect();
        let (plan, values) = self.aggregate(plan, values.iter().map(|value| value.expr()).collect(), calls)?;
        let compare = |how, side: usize| call(how, vec![counts[side].clone(), Expr::int(0)]);
        let plan = match (operator, all) {
            (SetOperator::Union, _) => plan,
            (SetOperator::Intersect, true) => self.repeat(plan, Expr::int(1), call("least", counts)?).0,
            (SetOperator::Intersect, false) => plan.filter(vec![compare(">", 0)?, compare(">", 1)?]),
            (SetOperator::Except, true) => self.repeat(plan, Expr::int(1), call("-", counts)?).0,
            (SetOperator::Except, false) => plan.filter(vec![compare("=", 1)?]),
            (SetOperator::Minus, _) => return Err(unsupported("MINUS", "write EXCEPT")),
        };
        Ok(Relation { plan, fields: with_values(&fields, &values) })
    }

    /// The plans of both sides with columns of these types, and new columns that take either's.
    pub(super) fn unite(&mut self, [left, right]: [Relation; 2], types: &[SqlType]) -> Result<([Plan; 2], Renaming)> {
        let column = |((left, right), ty): ((&Field, &Field), &SqlType)| {
            self.column_from(&left.name, *ty, [&left.value, &right.value])
        };
        let columns = left.fields.iter().zip(&right.fields).zip(types).map(column).collect();
        let ((left, first), (right, second)) = (self.settle(left, Some(types))?, self.settle(right, Some(types))?);
        Ok(([left, right], Renaming { columns, sources: vec![ids(&first), ids(&second)] }))
    }
}

/// The fields of two sides that are united.
pub fn meeting(left: &Relation, right: &Relation) -> Vec<Field> {
    left.fields.iter().zip(&right.fields).map(|(left, right)| left.meeting(right)).collect()
}

pub fn keeps_repeats(quantifier: SetQuantifier) -> Result<bool> {
    match quantifier {
        SetQuantifier::All => Ok(true),
        SetQuantifier::None | SetQuantifier::Distinct => Ok(false),
        SetQuantifier::ByName | SetQuantifier::AllByName | SetQuantifier::DistinctByName => {
            Err(unsupported("BY NAME", "list the columns of both sides in the same order"))
        }
    }
}

pub fn common_types(left: &Relation, right: &Relation, construct: &str) -> Result<Vec<SqlType>> {
    if left.fields.len() != right.fields.len() {
        return Err(Error::refused(format!("the two sides of {construct} differ in their number of columns"))
            .with_state(SqlState::SYNTAX_ERROR));
    }
    left.fields.iter().zip(&right.fields).map(|(a, b)| unify([a.value.ty(), b.value.ty()], construct)).collect()
}
