//! A join's condition, and the columns that it leaves in scope.

use std::rc::Rc;

use wasmgrid_expr::sqlparser::ast::JoinConstraint;
use wasmgrid_expr::{Expr, Function, SqlType, call, unify};
use wasmgrid_model::{Error, Result, SqlState};

use super::clause::{Found, attach, restrict};
use super::from::Source;
use super::names::{Names, find};
use super::{Binder, Field, parts, with_values};
use crate::plan::{ColumnSet, ExprExt, JoinKind, Plan, SortKey, conjuncts};

/// Whose rows a join keeps when they have no match.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Neither,
    Left,
    Right,
    Both,
}

impl Binder<'_> {
    pub(super) fn join(
        &mut self,
        left: Source,
        kept: Side,
        constraint: Option<&JoinConstraint>,
        right: Source,
    ) -> Result<Source> {
        let shared: Vec<String> = match constraint {
            None => Vec::new(),
            Some(JoinConstraint::None) => {
                return Err(Error::refused("a JOIN needs ON or USING; for all pairs, write CROSS JOIN")
                    .with_state(SqlState::SYNTAX_ERROR));
            }
            Some(JoinConstraint::Using(columns)) => {
                columns.iter().map(|it| Ok(parts(it)?.join("."))).collect::<Result<_>>()?
            }
            Some(JoinConstraint::Natural) => {
                let is_shared = |name: &String| right.1.fields.iter().any(|it| it.name.eq_ignore_ascii_case(name));
                left.1.fields.iter().map(|field| field.name.clone()).filter(is_shared).collect()
            }
            Some(JoinConstraint::On(condition)) => {
                let (names, mut found) = (Rc::new(left.1.beside(right.1)?), Found::default());
                let condition = self.within(&names, |binder| binder.clause("ON", &mut found).condition(condition))?;
                let mut names = Rc::unwrap_or_clone(names);
                return Ok((self.join_on([left.0, right.0], kept, found.steps, condition, &mut names)?, names));
            }
        };
        let (mut equalities, mut merged) = (Vec::new(), Vec::new());
        for name in &shared {
            let side = |names: &Names| {
                let missing = || {
                    Error::not_found(format!("USING names `{name}`, which one side of the join lacks"))
                        .with_state(SqlState::UNDEFINED_COLUMN)
                };
                find(&names.fields, name)?.cloned().ok_or_else(missing)
            };
            let (first, second) = (side(&left.1)?, side(&right.1)?);
            equalities.push(call("=", vec![first.value.clone(), second.value.clone()])?);
            let ty = unify([first.value.ty(), second.value.ty()], "USING")?;
            let is_converted = std::mem::discriminant(&first.value.ty()) != std::mem::discriminant(&ty);
            let field = first.meeting(&second);
            let value = match kept {
                Side::Right => widen(second.value, ty)?,
                // PostgreSQL shows the side that already has the common type.
                Side::Neither if is_converted => widen(second.value, ty)?,
                Side::Neither | Side::Left => widen(first.value, ty)?,
                Side::Both => {
                    Expr::Call(Function::Coalesce, vec![first.value.coerce(ty)?, second.value.coerce(ty)?], ty)
                }
            };
            merged.push(Field { value, ..field });
        }
        let mut names = left.1.beside(right.1)?;
        let plan = self.join_on([left.0, right.0], kept, Vec::new(), Expr::and(equalities), &mut names)?;
        let (plan, columns) = self.define(plan, merged.iter().map(|it| (it.name.clone(), it.value.clone())).collect());

        names.fields.retain(|field| !shared.iter().any(|name| field.name.eq_ignore_ascii_case(name)));
        names.fields.splice(..0, with_values(&merged, &columns));
        Ok((plan, names))
    }

    /// A join on a condition that has these steps for its subqueries.
    fn join_on(
        &mut self,
        [mut left, mut right]: [Plan; 2],
        kept: Side,
        steps: Vec<Plan>,
        condition: Expr,
        names: &mut Names,
    ) -> Result<Plan> {
        match kept {
            Side::Neither if steps.is_empty() => return Ok(left.join(JoinKind::Inner, right, conjuncts(condition))),
            Side::Neither => return Ok(restrict(left.join(JoinKind::Inner, right, Vec::new()), steps, condition)),
            Side::Right => std::mem::swap(&mut left, &mut right),
            Side::Left | Side::Both => {}
        }
        let mut of_pairs = Vec::new();
        for step in steps {
            let free = step.free();
            let uses = |plan: &Plan| !free.is_disjoint(&plan.column_set());
            match (uses(&left), uses(&right)) {
                _ if !of_pairs.is_empty() => of_pairs.push(step),
                (_, false) => left = attach(left, vec![step]),
                (false, true) => right = attach(right, vec![step]),
                (true, true) => of_pairs.push(step),
            }
        }
        Ok(match (kept, of_pairs.is_empty()) {
            (Side::Both, true) => left.join(JoinKind::Full, right, conjuncts(condition)),
            (Side::Both, false) => self.full_join_by_pairs([left, right], of_pairs, condition, names)?,
            (_, true) => left.join(JoinKind::Left, right, conjuncts(condition)),
            (_, false) => left.join(JoinKind::Left, restrict(right, of_pairs, condition), Vec::new()),
        })
    }

    /// A full join whose condition has a subquery over both sides. It joins by the rest of the condition, and tests each
    /// pair. One pair of each row that passed in none then stands for that row alone.
    fn full_join_by_pairs(
        &mut self,
        sides: [Plan; 2],
        steps: Vec<Plan>,
        condition: Expr,
        names: &mut Names,
    ) -> Result<Plan> {
        let own = sides.each_ref().map(Plan::column_set);
        let [(left, first), (right, second)] = sides.map(|side| self.numbered(side, Vec::new(), Vec::new()));
        let of_steps: ColumnSet = steps.iter().flat_map(Plan::column_set).collect();
        let (plain, mut tests): (Vec<_>, Vec<_>) =
            conjuncts(condition).into_iter().partition(|it| it.columns().is_disjoint(&of_steps));
        tests.splice(..0, [first, second].map(|number| number.expr().is_null().not()));
        let passed = self.labels.column("passed", SqlType::Bool);
        let test = Expr::Call(Function::Coalesce, vec![Expr::and(tests), Expr::bool(false)], SqlType::Bool);
        let mut plan = attach(left.join(JoinKind::Full, right, plain), steps).compute(vec![(passed, test)]);

        let is = |value: Expr, number| call("=", vec![value, Expr::int(number)]);
        let mut alone = Vec::new();
        for number in [first, second] {
            let order = vec![SortKey { value: passed.expr(), descending: true, nulls_first: false }];
            let place;
            (plan, place) = self.numbered(plan, vec![number.expr()], order);
            alone.push(Expr::and(vec![number.expr().is_null().not(), passed.expr().not(), is(place.expr(), 1)?]));
        }
        // A pair may have to stand for both of its rows.
        let (plan, copy) = self.repeat(plan, Expr::int(0), Expr::int(1));
        let shown = |side: usize| {
            let paired = Expr::and(vec![is(copy.expr(), 0)?, passed.expr()]);
            Ok(Expr::or(vec![paired, Expr::and(vec![is(copy.expr(), side as i64)?, alone[side].clone()])]))
        };
        let shown = (0..2).map(shown).collect::<Result<Vec<_>>>()?;
        let mut masked = std::collections::BTreeMap::new();
        for field in names.fields.iter_mut().chain(names.tables.iter_mut().flat_map(|table| &mut table.fields)) {
            let Expr::Column(id, ty) = field.value else { continue };
            let side = usize::from(own[1].contains(&id));
            let value = Expr::Call(Function::Case, vec![shown[side].clone(), field.value.clone(), Expr::null(ty)], ty);
            field.value =
                masked.entry(id).or_insert_with(|| (self.column_from(&field.name, ty, [&value]), value)).0.expr();
        }
        let keys = names.tables.iter_mut().flat_map(|table| &mut table.key);
        keys.for_each(|id| *id = masked.get(id).map_or(*id, |(column, _)| column.id));
        Ok(plan.filter(vec![Expr::or(shown)]).compute(masked.into_values().collect()))
    }
}

/// A value in the common type of two. A decimal keeps its own places.
fn widen(value: Expr, ty: SqlType) -> Result<Expr> {
    if matches!((value.ty(), ty), (SqlType::Numeric(_), SqlType::Numeric(_))) { Ok(value) } else { value.coerce(ty) }
}
