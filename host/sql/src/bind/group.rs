//! `GROUP BY`: its sets of keys, and what the rest of a `SELECT` may use once rows are grouped.

use wasmgrid_expr::sqlparser::ast::{self, GroupByExpr};
use wasmgrid_expr::{ColumnId, Expr, Function, SqlType, call};
use wasmgrid_model::{Error, Result, SqlState};

use super::clause::{Clause, Found, attach};
use super::names::find;
use super::select::take_needed;
use super::{Binder, Field, bare, quote, typed, unsupported};
use crate::limits::GROUPING_SETS_MAX;
use crate::plan::{Aggregate, AggregateCall, Aggregator, Column, Expand, ExprExt, JoinKind, Op, Phase, Plan, Series};

/// The keys, and the positions of those in each grouping set.
pub struct Sets {
    keys: Vec<Expr>,
    sets: Vec<Vec<usize>>,
    /// With several sets, the columns that stand for constant keys, each with the item of the select list that it is.
    constants: Option<Vec<(Option<usize>, Expr)>>,
}

impl Default for Sets {
    fn default() -> Self {
        Self { keys: Vec::new(), sets: vec![Vec::new()], constants: None }
    }
}

impl Sets {
    /// The sets of a `GROUP BY`, if there is one. `written` has the expressions of the clause's aliases.
    pub fn bind(
        mut clause: Clause<'_, '_>,
        group_by: &GroupByExpr,
        written: &[Option<&ast::Expr>],
    ) -> Result<Option<Self>> {
        let items = match group_by {
            GroupByExpr::Expressions(items, modifiers) if modifiers.is_empty() => items,
            other => return Err(unsupported(quote(other), "list the keys, within ROLLUP (…) or CUBE (…) if need be")),
        };
        let has_sets =
            |item: &ast::Expr| matches!(item, ast::Expr::GroupingSets(_) | ast::Expr::Rollup(_) | ast::Expr::Cube(_));
        let mut all = Self { constants: items.iter().any(has_sets).then(Vec::new), ..Self::default() };
        for item in items {
            let mut lists = |lists: &[Vec<ast::Expr>]| {
                lists.iter().map(|list| all.positions(&mut clause, list, written)).collect::<Result<Vec<_>>>()
            };
            let choices: Vec<Vec<usize>> = match item {
                ast::Expr::GroupingSets(sets) => lists(sets)?,
                ast::Expr::Rollup(levels) => {
                    let levels = lists(levels)?;
                    (0..=levels.len()).rev().map(|depth| levels[..depth].concat()).collect()
                }
                ast::Expr::Cube(sides) => {
                    let sides = lists(sides)?;
                    let chosen = |bits: usize| (0..sides.len().min(32)).filter(move |side| bits >> side & 1 == 1);
                    let count = (1usize << sides.len().min(32)).min(GROUPING_SETS_MAX + 1);
                    (0..count).map(|bits| chosen(bits).flat_map(|side| sides[side].clone()).collect()).collect()
                }
                key => lists(&[vec![key.clone()]])?,
            };
            if all.sets.len() * choices.len() > GROUPING_SETS_MAX {
                return Err(Error::refused(format!(
                    "GROUP BY has at most {GROUPING_SETS_MAX} grouping sets; split the query"
                ))
                .with_state(SqlState::PROGRAM_LIMIT_EXCEEDED));
            }
            all.sets = all.sets.iter().flat_map(|set| choices.iter().map(|more| [&set[..], more].concat())).collect();
        }
        Ok(Some(all).filter(|_| !items.is_empty()))
    }

    fn positions(
        &mut self,
        clause: &mut Clause<'_, '_>,
        items: &[ast::Expr],
        written: &[Option<&ast::Expr>],
    ) -> Result<Vec<usize>> {
        let (mut positions, outputs) = (Vec::new(), clause.aliases);
        for item in items {
            let inputs = clause.binder.scopes.last().map_or(&[][..], |names| &names.fields);
            let key = match bare(item) {
                ast::Expr::Tuple(items) => {
                    positions.extend(self.positions(clause, items, written)?);
                    continue;
                }
                ast::Expr::Identifier(name) if find(inputs, &name.value)?.is_some() => clause.bind(item)?,
                _ => clause.output_or_input(item, outputs)?,
            };
            let key = if is_constant(&key) { self.constant(clause, key, item, written)? } else { key };
            positions.push(self.position(key));
        }
        Ok(positions)
    }

    /// As in PostgreSQL, only the item of the select list that a constant key names is null in the sets that lack the key.
    fn constant(
        &mut self,
        clause: &mut Clause<'_, '_>,
        key: Expr,
        item: &ast::Expr,
        written: &[Option<&ast::Expr>],
    ) -> Result<Expr> {
        let Some(constants) = &mut self.constants else { return Ok(key) };
        let output = match bare(item) {
            ast::Expr::Identifier(name) => {
                clause.aliases.iter().position(|it| it.name.eq_ignore_ascii_case(&name.value))
            }
            ast::Expr::Value(it) if let ast::Value::Number(digits, _) = &it.value => {
                digits.parse::<usize>().ok().map(|at| at - 1)
            }
            item => written.iter().position(|other| other.map(bare) == Some(item)),
        };
        if let Some((_, column)) = constants.iter().find(|(other, _)| output.is_some() && *other == output) {
            return Ok(column.clone());
        }
        let key = typed(key)?;
        let column = clause.binder.labels.column("key", key.ty());
        constants.push((output, column.expr()));
        clause.add_step(Op::Compute(vec![(column, key)])).map(|()| column.expr())
    }

    pub fn replace_constants(&self, outputs: &mut [Field]) {
        for (output, column) in self.constants.iter().flatten() {
            output.iter().for_each(|&at| outputs[at].value = column.clone());
        }
    }

    fn position(&mut self, key: Expr) -> usize {
        self.keys.iter().position(|other| *other == key).unwrap_or_else(|| {
            self.keys.push(key);
            self.keys.len() - 1
        })
    }

    /// A condition on a set's number, which holds for the sets that have this key.
    fn having_key(&self, key: usize, number: Column) -> Expr {
        let sets = (0..).zip(&self.sets).filter(|(_, set)| set.contains(&key)).map(|(number, _)| Expr::int(number));
        Expr::Call(Function::InList, [number.expr()].into_iter().chain(sets).collect(), SqlType::Bool)
    }
}

impl Binder<'_> {
    /// Groups a plan's rows, and has the `later` expressions and the steps that are left use the groups' columns.
    pub(super) fn group(
        &mut self,
        plan: Plan,
        mut sets: Sets,
        found: &mut Found,
        mut later: Vec<&mut Expr>,
    ) -> Result<Plan> {
        let calls = std::mem::take(&mut found.aggregates);
        let reads = Op::Aggregate(Aggregate { keys: Vec::new(), calls: calls.clone(), phase: Phase::Whole });
        let early = take_needed(&mut found.steps, reads.exprs().into_iter().chain(&sets.keys));
        let used = sets.keys.iter().flat_map(Expr::columns).collect::<Vec<_>>();
        if early.iter().any(|step| matches!(step.op, Op::Window(_)))
            || calls.iter().any(|(it, _)| used.contains(&it.id))
        {
            return Err(Error::refused("GROUP BY cannot have an aggregate or a window; compute it in a subquery")
                .with_state(SqlState::GROUPING_ERROR));
        }
        let plan = attach(plan, early);
        let ungrouped = plan.column_set();
        // A subquery whose value was folded away may be an aggregate's, and use any column.
        let expanded =
            found.steps.iter().filter(|step| matches!(step.op, Op::Expand(_))).map(|step| step.columns[0].expr());
        let expanded: Vec<Expr> = expanded.collect();
        found.steps = take_needed(&mut found.steps, later.iter().map(|expr| &**expr).chain(&expanded));

        let mut rewrite = |change: &mut dyn FnMut(&Expr) -> Option<Expr>| {
            later.iter_mut().for_each(|expr| expr.replace(change));
            found.steps.iter_mut().for_each(|step| step.rewrite(&mut |expr| expr.replace(change)));
        };
        let mut strays = Vec::new();
        rewrite(&mut |expr| {
            let is_key = sets.keys.contains(expr);
            strays.extend(expr.as_column().filter(|id| !is_key && ungrouped.contains(id)).map(|id| (id, expr.clone())));
            is_key.then(|| expr.clone())
        });
        for (id, stray) in strays {
            self.check_determined(id, &sets)?;
            let position = sets.position(stray);
            sets.sets.iter_mut().for_each(|set| set.push(position));
        }

        let keys = sets.keys.iter().cloned().map(typed).collect::<Result<Vec<_>>>()?;
        let (plan, columns, number) = match sets.sets.len() {
            1 => self.aggregate(plan, keys, calls).map(|(plan, columns)| (plan, columns, None))?,
            _ => self.aggregate_sets(plan, &sets, keys, calls)?,
        };
        rewrite(&mut |expr| {
            sets.keys.iter().position(|key| key == expr && !is_constant(key)).map(|at| columns[at].expr())
        });
        let groupings = found.groupings.iter().map(|(column, of)| Ok((*column, grouping(&sets, of, number)?)));
        Ok(plan.compute(groupings.collect::<Result<_>>()?))
    }

    /// A column that is not a key may be used only if its cache's key is in every set.
    fn check_determined(&self, id: ColumnId, sets: &Sets) -> Result<()> {
        let is_grouped =
            |id: &ColumnId| sets.sets.iter().all(|set| set.iter().any(|&at| sets.keys[at].as_column() == Some(*id)));
        let mut tables = self.scopes.last().into_iter().flat_map(|names| &names.tables);
        match tables.find(|table| table.fields.iter().any(|field| field.value.as_column() == Some(id))) {
            Some(table) if !table.key.is_empty() && table.key.iter().all(is_grouped) => Ok(()),
            _ => Err(Error::refused(format!(
                "the column `{}` has many values in a group; add it to GROUP BY, or put it in an aggregate",
                self.labels.of(id)
            ))
            .with_state(SqlState::GROUPING_ERROR)),
        }
    }

    /// One row for each distinct value of the keys, and the columns that hold them.
    pub(super) fn aggregate(
        &mut self,
        plan: Plan,
        values: Vec<Expr>,
        mut calls: Vec<(Column, AggregateCall)>,
    ) -> Result<(Plan, Vec<Column>)> {
        let values = values.into_iter().map(|value| ("key".to_owned(), value));
        let (plan, values) = self.define(plan, values.collect());
        let (mut keys, mut columns) = (Vec::new(), Vec::new());
        for value in values {
            let (label, key) = (self.labels.of(value.id).to_owned(), value.expr().key()?);
            let column = *columns.push_mut(self.column_from(&label, value.ty, [&value.expr()]));
            if key == value.expr() {
                keys.push((column, key));
            } else {
                keys.push((self.labels.column(label, key.ty()), key));
                calls.push((column, AggregateCall::new(Aggregator::Any, [value.expr()])));
            }
        }
        Ok((plan.under(Op::Aggregate(Aggregate { keys, calls, phase: Phase::Whole })), columns))
    }

    /// Repeats each row for every set, with the keys that the set lacks null. Also gives the column of the sets' numbers.
    fn aggregate_sets(
        &mut self,
        plan: Plan,
        sets: &Sets,
        keys: Vec<Expr>,
        calls: Vec<(Column, AggregateCall)>,
    ) -> Result<(Plan, Vec<Column>, Option<Column>)> {
        let (plan, keys) = self.define(plan, keys.into_iter().map(|key| ("key".to_owned(), key)).collect());
        let (plan, number) = self.repeat(plan, Expr::int(0), Expr::int(sets.sets.len() as i64 - 1));
        let masked = |(at, key): (usize, &Column)| {
            Expr::Call(Function::Case, vec![sets.having_key(at, number), key.expr(), Expr::null(key.ty)], key.ty)
        };
        let keys = keys.iter().enumerate().map(masked).chain([number.expr()]).collect();
        let inner = |(column, call): &(Column, AggregateCall)| (self.labels.column("total", column.ty), call.clone());
        let inner: Vec<_> = calls.iter().map(inner).collect();
        let mut totals: Vec<_> =
            calls.iter().zip(&inner).map(|((to, call), (from, _))| (*to, call.or_empty(*from))).collect();
        let (mut plan, mut columns) = self.aggregate(plan, keys, inner)?;
        let mut number = columns.remove(sets.keys.len());

        // A set with no keys has its row even if there is no input.
        let empty: Vec<_> =
            (0..).zip(&sets.sets).filter(|(_, set)| set.is_empty()).map(|(at, _)| vec![Expr::int(at)]).collect();
        if !empty.is_empty() {
            let [wanted, either] = [(); 2].map(|()| self.labels.column("set", SqlType::Int));
            let both = vec![number.expr(), wanted.expr()];
            plan = plan.join(
                JoinKind::Full,
                Plan::new(Op::Values(vec![wanted], empty), []),
                vec![call("=", both.clone())?],
            );
            totals.push((either, Expr::Call(Function::Coalesce, both, SqlType::Int)));
            number = either;
        }
        Ok((plan.compute(totals), columns, Some(number)))
    }

    /// Each row once for every number from `first` to `last`, and the column of that number.
    pub(super) fn repeat(&mut self, plan: Plan, first: Expr, last: Expr) -> (Plan, Column) {
        let [value, ordinal] = [(); 2].map(|()| self.labels.column("number", SqlType::Int));
        (
            plan.under(Op::Expand(Expand {
                series: vec![Series { arguments: vec![first, last, Expr::int(1)], value }],
                ordinal,
            })),
            value,
        )
    }
}

/// Such a key cannot be told from the same value written elsewhere.
fn is_constant(key: &Expr) -> bool {
    key.columns().is_empty() && !key.is_volatile()
}

/// A bit for each argument, which is set where the row's grouping set leaves it out.
fn grouping(sets: &Sets, arguments: &[Expr], number: Option<Column>) -> Result<Expr> {
    arguments.iter().try_fold(Expr::int(0), |bits, argument| {
        let key = sets.keys.iter().position(|key| key == argument);
        let key = key.ok_or_else(|| {
            Error::refused("`grouping` takes only what is in its own query's GROUP BY")
                .with_state(SqlState::GROUPING_ERROR)
        })?;
        let Some(number) = number else { return Ok(bits) };
        let bit =
            Expr::Call(Function::Case, vec![sets.having_key(key, number), Expr::int(0), Expr::int(1)], SqlType::Int);
        call("+", vec![call("*", vec![bits, Expr::int(2)])?, bit])
    })
}
