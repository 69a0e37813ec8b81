//! A whole query: its body, its order and its limit.

use std::rc::Rc;

use wasmgrid_expr::sqlparser::ast::{self, LimitClause, OrderByKind, SetExpr};
use wasmgrid_expr::{Expr, SqlType, cast, unify};
use wasmgrid_model::{Error, Result, SqlState};

use super::clause::{Clause, Found, attach, depending};
use super::names::{Names, find};
use super::{Binder, Field, Relation, Typed, bare, quote, refuse_any, typed, unsupported, with_values};
use crate::limits::RELATIONS_MAX;
use crate::plan::{Column, Limit, Op, Plan, SortKey};

/// The rows of a query's body, and the order that they are still to be put in.
pub struct Unsorted {
    pub relation: Relation,
    pub order: Vec<SortKey>,
}

/// An item of `ORDER BY`, before its value is in the form of a key.
#[derive(Clone, PartialEq)]
pub struct Ordering {
    pub value: Expr,
    pub descending: bool,
    pub nulls_first: bool,
}

impl Ordering {
    pub fn new(item: &ast::OrderByExpr, bind: impl FnOnce(&ast::Expr) -> Result<Expr>) -> Result<Self> {
        let ast::OrderByExpr { expr, options: ast::OrderByOptions { asc, nulls_first }, with_fill } = item;
        refuse_any(&[(with_fill.is_some(), "WITH FILL")])?;
        let descending = *asc == Some(false);
        Ok(Self { value: typed(bind(expr)?)?, descending, nulls_first: nulls_first.unwrap_or(descending) })
    }

    /// The same order, of another value.
    pub fn of(&self, value: Expr) -> Result<SortKey> {
        Ok(SortKey { value: value.key()?, descending: self.descending, nulls_first: self.nulls_first })
    }

    pub fn key(&self) -> Result<SortKey> {
        self.of(self.value.clone())
    }
}

impl Binder<'_> {
    pub(super) fn query(&mut self, query: &ast::Query) -> Result<Relation> {
        self.query_with(query, |binder, body, order| binder.body(body, order))
    }

    /// A query whose body is bound in another way.
    pub(super) fn query_with(
        &mut self,
        query: &ast::Query,
        bind_body: impl FnOnce(&mut Self, &SetExpr, &[ast::OrderByExpr]) -> Result<Unsorted>,
    ) -> Result<Relation> {
        let ast::Query {
            with,
            body,
            order_by,
            limit_clause,
            fetch,
            locks,
            for_clause,
            settings,
            format_clause,
            pipe_operators,
        } = query;
        refuse_any(&[
            (for_clause.is_some(), "FOR XML or FOR JSON"),
            (settings.is_some(), "SETTINGS"),
            (format_clause.is_some(), "FORMAT"),
            (!pipe_operators.is_empty(), "`|>`"),
        ])?;
        self.queries += 1;
        if self.queries > 8 * RELATIONS_MAX {
            return Err(Error::refused("the query's recursions nest too deep; split it")
                .with_state(SqlState::PROGRAM_LIMIT_EXCEEDED));
        }
        let order = match order_by {
            None => &[][..],
            Some(ast::OrderBy { kind: OrderByKind::Expressions(items), interpolate: None }) => items,
            Some(other) => return Err(unsupported(quote(other), "list the columns to order by")),
        };
        let outer_ctes = self.ctes.len();
        with.iter().try_for_each(|with| self.with(with))?;
        let Unsorted { relation: Relation { mut plan, fields }, order } = bind_body(self, body, order)?;
        locks.iter().try_for_each(|lock| self.lock(&mut plan, lock))?;
        let mut found = Found::default();
        let limit = self.within(&Rc::default(), |it| it.clause("LIMIT", &mut found).limit(limit_clause, fetch))?;
        let ties = fetch.as_ref().is_some_and(|fetch| fetch.with_ties);
        if !order.is_empty() {
            plan = plan.under(Op::Sort(order.clone(), limit.clone().filter(|_| !ties && found.steps.is_empty())));
        } else if ties {
            return Err(Error::refused("WITH TIES needs an ORDER BY").with_state(SqlState::SYNTAX_ERROR));
        }
        if let Some(limit) = limit {
            plan = depending(plan.under(Op::Limit(limit, if ties { order } else { Vec::new() })), found.steps);
        }
        self.ctes.truncate(outer_ctes);
        self.parameters.note_plan(&plan);
        Ok(Relation { plan, fields })
    }

    /// `FOR UPDATE`. A transaction has what `FOR SHARE` asks for on all that it reads.
    fn lock(&self, plan: &mut Plan, ast::LockClause { lock_type, of, nonblock }: &ast::LockClause) -> Result<()> {
        if let Some(nonblock) = nonblock {
            return Err(unsupported(nonblock, "leave it out, and wait for the rows"));
        }
        let of = of.as_ref().map(|table| format!("{table}.").replace('"', ""));
        let is_named = |node: &Plan| match (&node.op, &of) {
            (Op::Scan(scan), Some(of)) => self.labels.of(scan.read[0].0.id).starts_with(of),
            _ => false,
        };
        if *lock_type == ast::LockType::Update {
            // A name that is no cache's is a subquery's.
            let is_all = !plan.nodes().any(is_named);
            lock_scans(plan, &|node| is_all || is_named(node));
        }
        Ok(())
    }

    pub(super) fn body(&mut self, body: &SetExpr, order: &[ast::OrderByExpr]) -> Result<Unsorted> {
        let relation = match body {
            SetExpr::Select(select) => return self.select(select, order),
            SetExpr::Query(query) => self.query(query)?,
            SetExpr::SetOperation { left, op, set_quantifier, right } => {
                let (left, right) = (self.body(left, &[])?.relation, self.body(right, &[])?.relation);
                self.set_operation(left, *op, *set_quantifier, right)?
            }
            SetExpr::Values(values) => self.values(values)?,
            SetExpr::Table(_) => return Err(unsupported("TABLE", "write `select * from`")),
            SetExpr::Insert(_) | SetExpr::Update(_) | SetExpr::Delete(_) | SetExpr::Merge(_) => {
                return Err(unsupported(
                    "a write within WITH or a subquery",
                    "run it as a statement of its own, in one transaction",
                ));
            }
        };
        if order.is_empty() {
            return Ok(Unsorted { relation, order: Vec::new() });
        }
        let fields = relation.fields.clone();
        let (plan, columns) = self.settle(relation, None)?;
        let (fields, mut found) = (with_values(&fields, &columns), Found::default());
        let names = Rc::new(Names { fields: fields.clone(), tables: Vec::new() });
        let order = self.within(&names, |binder| binder.clause("ORDER BY", &mut found).order(order, &fields))?;
        let values = order.iter().map(|item| ("order".to_owned(), item.value.clone())).collect();
        let (plan, columns) = self.define(attach(plan, found.steps), values);
        Ok(Unsorted { relation: Relation { plan, fields }, order: sort_keys(&order, &columns)? })
    }

    fn values(&mut self, values: &ast::Values) -> Result<Relation> {
        let ast::Values { explicit_row, value_keyword, rows } = values;
        refuse_any(&[(*explicit_row, "VALUES ROW"), (*value_keyword, "VALUE")])?;
        let mut found = Found::default();
        let rows = self.within(&Rc::default(), |binder| {
            let mut clause = binder.clause("VALUES", &mut found);
            let row = |row: &ast::Parens<Vec<ast::Expr>>| row.content.iter().map(|cell| clause.typed(cell)).collect();
            rows.iter().map(row).collect::<Result<Vec<Vec<Typed>>>>()
        })?;
        let width = rows.first().map_or(0, Vec::len);
        if rows.iter().any(|row| row.len() != width) {
            return Err(Error::refused("the rows of VALUES differ in length; give each the same columns")
                .with_state(SqlState::SYNTAX_ERROR));
        }
        let column = |at: usize| {
            Ok(self.labels.column(format!("column{}", at + 1), unify(rows.iter().map(|row| row[at].0.ty()), "VALUES")?))
        };
        let columns = (0..width).map(column).collect::<Result<Vec<_>>>()?;
        let field = |(at, it): (usize, &Column)| {
            let ty = rows.iter().fold(rows[0][at].1, |common, row| common.common(row[at].1));
            Field::typed(self.labels.of(it.id), (it.expr(), ty))
        };
        let fields = columns.iter().enumerate().map(field).collect();
        let coerce =
            |row: Vec<Typed>| row.into_iter().zip(&columns).map(|((cell, _), it)| cell.coerce(it.ty)).collect();
        let rows = rows.into_iter().map(coerce).collect::<Result<_>>()?;
        Ok(Relation { plan: depending(Plan::new(Op::Values(columns, rows), []), found.steps), fields })
    }
}

fn lock_scans(plan: &mut Plan, is_chosen: &dyn Fn(&Plan) -> bool) {
    if let (true, Op::Scan(scan)) = (is_chosen(plan), &mut plan.op) {
        scan.exclusive = true;
    }
    plan.inputs.iter_mut().for_each(|input| lock_scans(input, is_chosen));
}

/// The orders, of the columns that hold their values.
pub fn sort_keys(order: &[Ordering], columns: &[Column]) -> Result<Vec<SortKey>> {
    order.iter().zip(columns).map(|(item, column)| item.of(column.expr())).collect()
}

impl Clause<'_, '_> {
    pub fn order(&mut self, items: &[ast::OrderByExpr], outputs: &[Field]) -> Result<Vec<Ordering>> {
        items.iter().map(|item| Ordering::new(item, |expr| self.output_or_input(expr, outputs))).collect()
    }

    /// A number is a position in the select list, and a bare name is first looked for there.
    pub fn output_or_input(&mut self, expr: &ast::Expr, outputs: &[Field]) -> Result<Expr> {
        let position = |digits: &str| outputs.get(digits.parse::<usize>().ok()?.checked_sub(1)?);
        let no_position = || {
            Error::refused(format!(
                "{} {} is not a position in the select list; write 1 to {}",
                self.name,
                quote(expr),
                outputs.len()
            ))
            .with_state(SqlState::INVALID_COLUMN_REFERENCE)
        };
        let is_number =
            |expr: &ast::Expr| matches!(bare(expr), ast::Expr::Value(it) if matches!(it.value, ast::Value::Number(..)));
        let output = match bare(expr) {
            ast::Expr::Identifier(name) => find(outputs, &name.value)?,
            ast::Expr::Value(literal) => match &literal.value {
                ast::Value::Number(digits, _) => Some(position(digits).ok_or_else(no_position)?),
                ast::Value::SingleQuotedString(_) => return Err(no_position()),
                _ => None,
            },
            ast::Expr::UnaryOp { op: ast::UnaryOperator::Minus, expr } if is_number(expr) => return Err(no_position()),
            _ => None,
        };
        output.map_or_else(|| self.bind(expr), |field| Ok(field.value.clone()))
    }

    fn limit(&mut self, clause: &Option<LimitClause>, fetch: &Option<ast::Fetch>) -> Result<Option<Limit>> {
        let (mut count, offset) = match clause {
            None if fetch.is_none() => return Ok(None),
            None => (None, None),
            Some(LimitClause::LimitOffset { limit, offset, limit_by }) => {
                refuse_any(&[(!limit_by.is_empty(), "LIMIT BY")])?;
                let offset = offset.as_ref().map(|ast::Offset { value, rows: _ }| value);
                (
                    limit.as_ref().map(|count| self.count(count)).transpose()?,
                    offset.map(|it| self.count(it)).transpose()?,
                )
            }
            Some(LimitClause::OffsetCommaLimit { .. }) => {
                return Err(unsupported("LIMIT a, b", "write LIMIT b OFFSET a"));
            }
        };
        if let Some(ast::Fetch { with_ties: _, percent, quantity }) = fetch {
            refuse_any(&[(*percent, "FETCH … PERCENT"), (count.is_some(), "FETCH beside LIMIT")])?;
            count = Some(quantity.as_ref().map_or(Ok(Expr::int(1)), |count| self.count(count))?);
        }
        Ok(Some(Limit { offset: offset.unwrap_or(Expr::int(0)), count: count.unwrap_or(Expr::null(SqlType::Int)) }))
    }

    /// A number of rows, which is the same for all the rows that it counts.
    pub fn count(&mut self, expr: &ast::Expr) -> Result<Expr> {
        let value = self.bind(expr)?;
        match value.ty() {
            _ if value.is_volatile() => Err(unsupported(format_args!("random() in {}", self.name), "bind a value")),
            SqlType::Unknown | SqlType::Int | SqlType::Numeric(_) | SqlType::Float => cast(value, SqlType::Int),
            other => Err(Error::refused(format!("{} takes a number, not {other}", self.name))
                .with_state(SqlState::DATATYPE_MISMATCH)),
        }
    }
}
