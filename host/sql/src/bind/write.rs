//! `UPDATE` and `DELETE`, and what they share with `INSERT`.

use std::rc::Rc;
use std::sync::Arc;

use wasmgrid_expr::sqlparser::ast::{self, AssignmentTarget, FromTable, SetExpr, Statement, TableFactor};
use wasmgrid_expr::sqlparser::parser::Parser;
use wasmgrid_expr::{Dialect, Expr, Function, SqlType, before_cast};
use wasmgrid_model::{CacheDef, ColumnDef, ColumnDefault, Error, Result, SqlState};
use wasmgrid_record::Value;

use super::clause::{Found, attach, restrict};
use super::names::Names;
use super::query::Unsorted;
use super::{Binder, Relation, Shown, Typed, bare, parts, quote, refuse_any, unsupported};
use crate::plan::{Column, ExprExt, JoinKind, Op, Plan};
use crate::write::{Action, Edit, Extra, Write};

/// A statement's query, what it does with the rows, and what it returns.
pub type Written = (Plan, Write, Shown);

/// A scan of the cache that a statement writes.
pub struct Target {
    pub cache: Arc<CacheDef>,
    pub plan: Plan,
    pub names: Names,
    /// Each stored column, with its position.
    pub read: Vec<(Column, u16)>,
}

/// The columns that a `SET` names, each with its new value.
pub type Set = Vec<(u16, Column)>;

impl Binder<'_> {
    /// None if the statement is a query.
    pub(super) fn write(&mut self, query: &ast::Query) -> Result<Option<Written>> {
        let (SetExpr::Insert(statement) | SetExpr::Update(statement) | SetExpr::Delete(statement)) = &*query.body
        else {
            return Ok(None);
        };
        let is_cut = query.order_by.is_some() || query.limit_clause.is_some() || query.fetch.is_some();
        refuse_any(&[(is_cut || !query.locks.is_empty(), "ORDER BY, LIMIT or FOR after a write")])?;
        let mut bound = None;
        let relation = self.query_with(query, |binder, _, _| {
            let (plan, write, shown) = match statement {
                Statement::Insert(insert) => binder.insert(insert)?,
                Statement::Update(update) => binder.update(update)?,
                Statement::Delete(delete) => binder.delete(delete)?,
                other => return Err(unsupported(quote(other), "write INSERT, UPDATE or DELETE")),
            };
            bound = Some((write, shown));
            Ok(Unsorted { relation: Relation { plan, fields: Vec::new() }, order: Vec::new() })
        })?;
        if !self.outer_aggregates.is_empty() {
            let message = "a subquery cannot aggregate the rows that are being written; give it a FROM of its own";
            return Err(Error::refused(message).with_state(SqlState::GROUPING_ERROR));
        }
        Ok(bound.map(|(write, shown)| (relation.plan, write, shown)))
    }

    fn update(&mut self, update: &ast::Update) -> Result<Written> {
        let ast::Update {
            update_token: _,
            optimizer_hints: _,
            table,
            assignments,
            from,
            selection,
            returning,
            output,
            or,
            order_by,
            limit,
        } = update;
        refuse_any(&[(output.is_some(), "OUTPUT"), (or.is_some(), "UPDATE OR")])?;
        refuse_limit(!order_by.is_empty() || limit.is_some())?;
        let from = match from {
            None => &[][..],
            Some(ast::UpdateTableFromKind::AfterSet(from)) => from,
            Some(ast::UpdateTableFromKind::BeforeSet(_)) => return Err(unsupported("FROM before SET", "put it after")),
        };
        let target = self.target_item(table)?;
        let (plan, names) = self.chosen(&target, from, selection.as_ref())?;
        let (plan, mut set) = self.set(plan, &names, &target.cache, assignments, returning.is_some())?;
        let schema = &target.cache.schema;
        set.retain(|&(at, value)| !schema.key.contains(&at) || value != target.column(at));
        let (plan, shown) = self.returning(plan, target.after(names, &set), returning.as_deref())?;

        let moves = set.iter().any(|(at, _)| schema.key.contains(at));
        let columns = if moves { schema.stored() } else { target.key_and(&set) };
        let mut given = target.values(&columns, &set);
        given.extend(schema.key.iter().filter(|_| moves).map(|&at| target.column(at)));
        let extra = if moves { Extra::OldKey } else { Extra::Nothing };
        Ok((plan, target.write(columns, Action::Put, given, extra, &shown), shown))
    }

    fn delete(&mut self, delete: &ast::Delete) -> Result<Written> {
        let ast::Delete {
            delete_token: _,
            optimizer_hints: _,
            tables,
            from,
            using,
            selection,
            returning,
            output,
            order_by,
            limit,
        } = delete;
        refuse_any(&[(output.is_some(), "OUTPUT")])?;
        refuse_limit(!order_by.is_empty() || limit.is_some())?;
        let target = match (&tables[..], from) {
            ([], FromTable::WithFromKeyword(from)) if from.len() == 1 => self.target_item(&from[0])?,
            _ => return Err(unsupported("this form of DELETE", "write DELETE FROM one table, and USING for others")),
        };
        let (plan, names) = self.chosen(&target, using.as_deref().unwrap_or_default(), selection.as_ref())?;
        let (plan, shown) = self.returning(plan, names, returning.as_deref())?;
        let key = target.cache.schema.key.clone();
        let given = target.values(&key, &[]);
        Ok((plan, target.write(key, Action::Delete, given, Extra::Nothing, &shown), shown))
    }

    fn target_item(&mut self, item: &ast::TableWithJoins) -> Result<Target> {
        if let (TableFactor::Table { name, alias, .. }, []) = (&item.relation, &item.joins[..]) {
            let plain = alias.iter().fold(name.to_string(), |name, alias| format!("{name} {alias}"));
            if item.relation.to_string() == plain && alias.iter().all(|it| it.columns.is_empty() && it.at.is_none()) {
                return self.target(name, alias.as_ref().map(|alias| &*alias.name.value));
            }
        }
        Err(unsupported(format_args!("a write to {}", quote(item)), "name one table, and others in FROM or USING"))
    }

    pub(super) fn target(&mut self, name: &ast::ObjectName, alias: Option<&str>) -> Result<Target> {
        let no_table = || {
            Error::refused(format!("{} is a view, which cannot be written; write its tables", quote(name)))
                .with_state(SqlState::FEATURE_NOT_SUPPORTED)
        };
        // No `WITH` query of that name hides it.
        let path = match parts(name)?[..] {
            [table] => vec!["public", table],
            ref path => path.to_vec(),
        };
        let alias = alias.unwrap_or(path[path.len() - 1]);
        let (Relation { mut plan, fields }, key) = self.named(&path, alias)?;
        let (Op::Scan(scan), false) = (&mut plan.op, key.is_empty()) else { return Err(no_table()) };
        scan.exclusive = true;
        let (cache, read) = (scan.cache.clone(), scan.read.clone());
        Ok(Target { cache, plan, names: Names::of_table(Some(alias.to_owned()), fields, key), read })
    }

    /// The rows to write, each once, beside a row of the other tables that it matches.
    fn chosen(
        &mut self,
        target: &Target,
        others: &[ast::TableWithJoins],
        condition: Option<&ast::Expr>,
    ) -> Result<(Plan, Names)> {
        let (mut plan, mut names) = (target.plan.clone(), target.names.clone());
        if !others.is_empty() {
            let (right, more) = self.from(others)?;
            (plan, names) = (plan.join(JoinKind::Inner, right, Vec::new()), names.beside(more)?);
        }
        plan = self.filtered(plan, &names, condition)?;
        if !others.is_empty() {
            plan = self.first_of_each(plan, &target.values(&target.cache.schema.key, &[]), Vec::new())?;
        }
        Ok((plan, names))
    }

    pub(super) fn filtered(&mut self, plan: Plan, names: &Names, condition: Option<&ast::Expr>) -> Result<Plan> {
        let (Some(condition), mut found) = (condition, Found::default()) else { return Ok(plan) };
        let condition =
            self.within(&Rc::new(names.clone()), |it| it.clause("WHERE", &mut found).condition(condition))?;
        Ok(restrict(plan, found.steps, condition))
    }

    pub(super) fn set<'s>(
        &mut self,
        plan: Plan,
        names: &Names,
        cache: &CacheDef,
        assignments: impl IntoIterator<Item = &'s ast::Assignment>,
        returns: bool,
    ) -> Result<(Plan, Set)> {
        let (mut targets, mut cells) = (Vec::new(), Vec::new());
        for ast::Assignment { target, value } in assignments {
            match (target, value) {
                (AssignmentTarget::ColumnName(name), value) => drop((targets.push(name), cells.push(value))),
                (AssignmentTarget::Tuple(listed), ast::Expr::Tuple(values)) if listed.len() == values.len() => {
                    targets.extend(listed);
                    cells.extend(values);
                }
                _ => return Err(unsupported(format_args!("SET {}", quote(target)), "give each column its own value")),
            }
        }
        let (mut positions, mut found) = (positions(cache, targets, SqlState::SYNTAX_ERROR)?, Found::default());
        let mut values: Vec<_> = self.within(&Rc::new(names.clone()), |binder| {
            let value = |(&at, cell): (&u16, &ast::Expr)| {
                let column = cache.schema.column(at);
                let value = binder.cell(cell, column, "SET", &mut found)?.ok_or_else(|| {
                    unsupported(format_args!("SET {} = DEFAULT, of a generated value,", column.name), "give the value")
                })?;
                Ok((column.name.clone(), value))
            };
            positions.iter().zip(cells).map(value).collect::<Result<_>>()
        })?;
        if returns && let Some((at, end)) = self.expiry(cache, &positions)? {
            positions.push(at);
            values.push((cache.schema.column(at).name.clone(), end));
        }
        let (plan, columns) = self.define(attach(plan, found.steps), values);
        Ok((plan, positions.into_iter().zip(columns).collect()))
    }

    /// The expiry that a cache gives a write of these columns, for a statement that must know it before the primary does.
    pub(super) fn expiry(&mut self, cache: &CacheDef, named: &[u16]) -> Result<Option<(u16, Expr)>> {
        let Some((at, after)) = cache.expire_column.filter(|at| !named.contains(at)).zip(cache.expire_after) else {
            return Ok(None);
        };
        let (column, seconds, micros) = (cache.schema.column(at), after.as_secs(), after.subsec_micros());
        let zone = if SqlType::of(column) == SqlType::Timestamp { " at time zone 'UTC'" } else { "" };
        let text = format!("(now() + interval '{seconds}.{micros:06} seconds'){zone}");
        let end =
            Parser::new(&Dialect).try_with_sql(&text).and_then(|mut it| it.parse_expr()).expect("it is well formed");
        let end = self.within(&Rc::default(), |binder| binder.cell(&end, column, "SET", &mut Found::default()))?;
        Ok(end.map(|end| (at, end)))
    }

    /// A value for a column, or `DEFAULT`. None if it is to be generated.
    pub(super) fn cell(
        &mut self,
        cell: &ast::Expr,
        column: &ColumnDef,
        clause: &'static str,
        found: &mut Found,
    ) -> Result<Option<Expr>> {
        if matches!(bare(cell), ast::Expr::Identifier(word) if word.value == "default" && word.quote_style.is_none()) {
            return self.default_of(column);
        }
        let value = self.clause(clause, found).typed(cell)?;
        self.given(value, column).map(Some)
    }

    /// A value that the statement gives a column.
    pub(super) fn given(&mut self, (value, ty): Typed, column: &ColumnDef) -> Result<Expr> {
        if let Some(ColumnDefault::Identity { always: true, .. }) = column.default {
            let message =
                format!("the column `{}` is GENERATED ALWAYS, so it takes no value; leave it out", column.name);
            return Err(Error::refused(message).with_state(SqlState::GENERATED_ALWAYS));
        }
        let value = before_cast(value, ty, SqlType::of(column), &mut self.clause("SET", &mut Found::default()))?;
        self.assign(value, column)
    }

    /// None if each row is to get a value of its own.
    pub(super) fn default_of(&mut self, column: &ColumnDef) -> Result<Option<Expr>> {
        let ty = SqlType::of(column);
        Ok(Some(match &column.default {
            None => Expr::null(ty),
            Some(ColumnDefault::Constant(text)) => match Expr::value(Value::parse(column.ty, text)?.as_ref())? {
                Expr::Constant(constant, _) if ty == SqlType::Timestamp => Expr::Constant(constant, ty),
                value => self.assign(value, column)?,
            },
            Some(ColumnDefault::Now | ColumnDefault::Today) => {
                self.assign(Expr::Call(Function::Now, Vec::new(), SqlType::TimestampTz), column)?
            }
            Some(ColumnDefault::RandomUuid | ColumnDefault::Identity { .. }) => return Ok(None),
        }))
    }

    /// The plan with the values of a `RETURNING`.
    pub(super) fn returning(
        &mut self,
        plan: Plan,
        names: Names,
        items: Option<&[ast::SelectItem]>,
    ) -> Result<(Plan, Shown)> {
        let (Some(items), mut found) = (items, Found::default()) else { return Ok((plan, Shown::default())) };
        let (fields, _) =
            self.within(&Rc::new(names), |binder| binder.clause("RETURNING", &mut found).select_list(items))?;
        self.shown(Relation { plan: attach(plan, found.steps), fields })
    }
}

impl Target {
    pub fn column(&self, position: u16) -> Column {
        self.read.iter().find(|(_, at)| *at == position).expect("a scan has every stored column").0
    }

    /// The values of these columns once some are set.
    pub fn values(&self, columns: &[u16], set: &[(u16, Column)]) -> Vec<Column> {
        let value = |&at: &u16| set.iter().find(|(other, _)| *other == at).map_or_else(|| self.column(at), |it| it.1);
        columns.iter().map(value).collect()
    }

    /// The key's columns, and then those that are set.
    pub fn key_and(&self, set: &Set) -> Vec<u16> {
        self.cache.schema.key.iter().chain(set.iter().map(|(at, _)| at)).copied().collect()
    }

    /// The same names, for the row once some of its columns are set.
    pub fn after(&self, mut names: Names, set: &Set) -> Names {
        for field in names.fields.iter_mut().chain(names.tables.iter_mut().flat_map(|table| &mut table.fields)) {
            if let Some((_, value)) = set.iter().find(|(at, _)| field.value.as_column() == Some(self.column(*at).id)) {
                field.value = value.expr();
            }
        }
        names
    }

    pub fn write(&self, columns: Vec<u16>, action: Action, given: Vec<Column>, extra: Extra, shown: &Shown) -> Write {
        let edit = Edit { cache: self.cache.id, columns, action, is_checked: true };
        Write { cache: self.cache.clone(), edit, given, extra, returned: shown.columns() }
    }
}

/// The positions of the columns with these names. `twice` is the code for one that is repeated.
pub fn positions<'a>(
    cache: &CacheDef,
    names: impl IntoIterator<Item = &'a ast::ObjectName>,
    twice: SqlState,
) -> Result<Vec<u16>> {
    let mut positions = Vec::new();
    for name in names {
        let position = cache.schema.position(&parts(name)?.join("."))?;
        if positions.contains(&position) {
            return Err(Error::refused(format!("the column {} is written twice", quote(name))).with_state(twice));
        }
        positions.push(position);
    }
    Ok(positions)
}

fn refuse_limit(present: bool) -> Result<()> {
    let instead = "choose the rows with `where key in (select … limit …)`";
    if present { Err(unsupported("ORDER BY or LIMIT in UPDATE or DELETE", instead)) } else { Ok(()) }
}
