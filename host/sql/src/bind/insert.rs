//! `INSERT`, with `ON CONFLICT`.

use std::collections::BTreeSet;
use std::rc::Rc;

use wasmgrid_expr::sqlparser::ast::{
    self, AssignmentTarget, ConflictTarget, OnConflictAction, OnInsert, SetExpr, TableObject,
};
use wasmgrid_expr::{Expr, SqlType};
use wasmgrid_model::{CacheDef, ChangeKind, ColumnDef, Error, Result, SqlState};

use super::clause::{Found, depending};
use super::write::{Target, Written, positions};
use super::{Binder, Field, Relation, parts, quote, refuse_any, unsupported};
use crate::plan::{Column, Op, Plan};
use crate::write::{Action, Conflict, Extra, Recipe, Revision};

/// The rows that a statement gives: one row of cells, and the plan over whose rows those are computed.
struct Given {
    cells: Vec<Cell>,
    /// None for one row of `VALUES`, which is kept whole so that it needs no operators.
    plan: Option<Plan>,
    /// The subqueries in `VALUES`.
    found: Found,
}

struct Cell {
    position: u16,
    value: Expr,
    /// Whether to generate a value in its place, if any row does.
    generate: Option<Expr>,
}

/// The plan of the rows with their defaults; the columns that they write; the value of each, followed by whether to
/// generate one for each of the last list.
type Completed = (Plan, Vec<u16>, Vec<Column>, Vec<u16>);

impl Cell {
    /// With no value, one is generated.
    fn new(cache: &CacheDef, position: u16, value: Option<Expr>) -> Self {
        let generate = value.is_none().then(|| Expr::bool(true));
        Self { position, value: value.unwrap_or(Expr::null(SqlType::of(cache.schema.column(position)))), generate }
    }
}

impl Binder<'_> {
    pub(super) fn insert(&mut self, insert: &ast::Insert) -> Result<Written> {
        let (name, alias) = plain_target(insert)?;
        let target = self.target(name, alias)?;
        let mut given = self.given_rows(&target.cache, &insert.columns, insert.source.as_deref())?;
        // Otherwise the column would be returned as null, get its default, or be refused.
        let is_filled = |column: &ColumnDef| column.default.is_some() || !column.nullable;
        let is_needed = insert.returning.is_some()
            || target.cache.expire_column.is_some_and(|at| is_filled(target.cache.schema.column(at)));
        let named: Vec<u16> = given.cells.iter().map(|cell| cell.position).collect();
        if is_needed && let Some((at, end)) = self.expiry(&target.cache, &named)? {
            given.cells.push(Cell::new(&target.cache, at, Some(end)));
        }
        let (plan, columns, values, generated) = self.completed(&target.cache, given)?;
        let returning = insert.returning.as_deref();
        let (new_row, shown) = self.returning(target.plan.clone(), target.names.clone(), returning)?;
        let mut recipe = recipe(&new_row, shown.columns(), "the RETURNING of an INSERT")?;
        let read = recipe.read(&target.read);
        let conflict = match &insert.on {
            None => None,
            Some(OnInsert::OnConflict(conflict)) => Some(self.conflict(&target, name, conflict, returning)?),
            Some(other) => return Err(unsupported(quote(other.to_string().trim()), "write ON CONFLICT")),
        };
        let action = Action::Insert { returning: returning.map(|_| (recipe, read)), conflict };
        let extra = if generated.is_empty() { Extra::Nothing } else { Extra::Generated(generated) };
        Ok((plan, target.write(columns, action, values, extra, &shown), shown))
    }

    fn given_rows(
        &mut self,
        cache: &CacheDef,
        names: &[ast::ObjectName],
        source: Option<&ast::Query>,
    ) -> Result<Given> {
        let mut found = Found::default();
        let Some(source) = source else { return Ok(Given { cells: Vec::new(), plan: None, found }) };
        let listed = positions(cache, names, SqlState::DUPLICATE_COLUMN)?;
        let Some(values) = plain_values(source) else {
            let Relation { plan, fields } = self.query(source)?;
            let columns = filled(cache, listed, fields.len())?;
            let cell = |(field, at): (Field, u16)| {
                let ty = field.pg_type();
                Ok(Cell::new(cache, at, Some(self.given((field.value, ty), cache.schema.column(at))?)))
            };
            let cells = fields.into_iter().zip(columns).map(cell).collect::<Result<_>>()?;
            return Ok(Given { cells, plan: Some(plan), found });
        };
        let columns = filled(cache, listed, values.first().map_or(0, |row| row.content.len()))?;
        let mut rows: Vec<Vec<Option<Expr>>> = self.within(&Rc::default(), |binder| {
            let row = |row: &ast::Parens<Vec<ast::Expr>>| {
                if row.content.len() != columns.len() {
                    let message = "the rows of VALUES differ in length; give each the same columns";
                    return Err(Error::refused(message).with_state(SqlState::SYNTAX_ERROR));
                }
                let cells = row.content.iter().zip(&columns);
                cells.map(|(cell, &at)| binder.cell(cell, cache.schema.column(at), "VALUES", &mut found)).collect()
            };
            values.iter().map(row).collect::<Result<_>>()
        })?;
        if let [row] = &mut rows[..] {
            let cells = row.drain(..).zip(columns).map(|(value, at)| Cell::new(cache, at, value)).collect();
            return Ok(Given { cells, plan: None, found });
        }
        let (plan, cells) = self.several_rows(cache, &columns, rows);
        Ok(Given { cells, plan: Some(plan), found })
    }

    /// Rows in which no value stands for one to be generated, as `VALUES` with a column for each cell and each mask.
    fn several_rows(&mut self, cache: &CacheDef, positions: &[u16], rows: Vec<Vec<Option<Expr>>>) -> (Plan, Vec<Cell>) {
        let column =
            |&at: &u16| self.labels.column(&*cache.schema.column(at).name, SqlType::of(cache.schema.column(at)));
        let mut columns: Vec<Column> = positions.iter().map(column).collect();
        let cell = |(&position, column): (&u16, &Column)| Cell { position, value: column.expr(), generate: None };
        let mut cells: Vec<Cell> = positions.iter().zip(&columns).map(cell).collect();
        let masked: Vec<usize> = (0..cells.len()).filter(|&at| rows.iter().any(|row| row[at].is_none())).collect();
        for &at in &masked {
            cells[at].generate = Some(columns.push_mut(self.labels.column("generate", SqlType::Bool)).expr());
        }
        let row = |row: Vec<Option<Expr>>| {
            let masks: Vec<Expr> = masked.iter().map(|&at| Expr::bool(row[at].is_none())).collect();
            row.into_iter().zip(&columns).map(|(it, column)| it.unwrap_or(Expr::null(column.ty))).chain(masks).collect()
        };
        let rows = rows.into_iter().map(row).collect();
        (Plan::new(Op::Values(columns, rows), []), cells)
    }

    fn completed(&mut self, cache: &CacheDef, given: Given) -> Result<Completed> {
        let (schema, Given { mut cells, plan, found }) = (&cache.schema, given);
        for at in schema.stored() {
            let column = schema.column(at);
            if (column.default.is_some() || !column.nullable) && cells.iter().all(|cell| cell.position != at) {
                cells.push(Cell::new(cache, at, self.default_of(column)?));
            }
        }
        let positions = cells.iter().map(|cell| cell.position).collect();
        let generated = cells.iter().filter(|cell| cell.generate.is_some()).map(|cell| cell.position).collect();
        let masks: Vec<_> =
            cells.iter_mut().filter_map(|it| Some(("generate".to_owned(), it.generate.take()?))).collect();
        let row = cells.into_iter().map(|cell| (schema.column(cell.position).name.clone(), cell.value)).chain(masks);
        let (plan, values) = match plan {
            Some(plan) => self.define(plan, row.collect()),
            None => {
                let (values, row): (Vec<_>, _) = row.map(|(name, it)| (self.labels.column(name, it.ty()), it)).unzip();
                (Plan::new(Op::Values(values.clone(), vec![row]), []), values)
            }
        };
        Ok((depending(plan, found.steps), positions, values, generated))
    }

    fn conflict(
        &mut self,
        target: &Target,
        name: &ast::ObjectName,
        ast::OnConflict { conflict_target, action }: &ast::OnConflict,
        returning: Option<&[ast::SelectItem]>,
    ) -> Result<Conflict> {
        let cache = &target.cache;
        conflict_target.iter().try_for_each(|named| check_is_key(cache, named))?;
        let OnConflictAction::DoUpdate(ast::DoUpdate { assignments, selection }) = action else {
            return Ok(Conflict::Skip);
        };
        if conflict_target.is_none() {
            let message = "ON CONFLICT DO UPDATE needs the key's columns, as in ON CONFLICT (id) DO UPDATE";
            return Err(Error::refused(message).with_state(SqlState::SYNTAX_ERROR));
        }
        let excluded = self.target(name, Some("excluded"))?;
        let names = target.names.clone().beside(excluded.names.clone())?;
        let plan = self.filtered(target.plan.clone(), &names, selection.as_ref())?;
        let assignments = assignments.iter().filter(|it| !keeps_key(cache, it));
        let (plan, set) = self.set(plan, &names, cache, assignments, returning.is_some())?;
        if set.iter().any(|(at, _)| cache.schema.key.contains(at)) {
            return Err(unsupported("a change of the key in ON CONFLICT DO UPDATE", "use UPDATE"));
        }
        let (plan, shown) = self.returning(plan, target.after(target.names.clone(), &set), returning)?;
        let columns = target.key_and(&set);
        let mut recipe = recipe(&plan, [target.values(&columns, &set), shown.columns()].concat(), "ON CONFLICT")?;
        let (stored, given) = (recipe.read(&target.read), recipe.read(&excluded.read));
        Ok(Conflict::Revise(Revision { recipe, stored, given, kind: ChangeKind::Put, columns }))
    }
}

/// The table's name and alias, unless the statement has a clause that PostgreSQL has not.
fn plain_target(insert: &ast::Insert) -> Result<(&ast::ObjectName, Option<&str>)> {
    let ast::Insert {
        insert_token: _,
        optimizer_hints: _,
        // These are bound by the caller.
        columns: _,
        source: _,
        on: _,
        returning: _,
        table,
        table_alias,
        or,
        ignore,
        into,
        overwrite,
        assignments,
        partitioned,
        after_columns,
        has_table_keyword,
        output,
        replace_into,
        priority,
        insert_alias,
        settings,
        format_clause,
        multi_table_insert_type,
        multi_table_into_clauses,
        multi_table_when_clauses,
        multi_table_else_clause,
    } = insert;
    let is_multiple = multi_table_insert_type.is_some()
        || multi_table_else_clause.is_some()
        || !(multi_table_into_clauses.is_empty() && multi_table_when_clauses.is_empty());
    refuse_any(&[
        (or.is_some() || *ignore || *replace_into, "INSERT OR, for ON CONFLICT,"),
        (!into || *overwrite || *has_table_keyword || priority.is_some(), "a word other than INTO after INSERT"),
        (!assignments.is_empty(), "INSERT … SET"),
        (partitioned.is_some() || !after_columns.is_empty(), "PARTITION"),
        (output.is_some(), "OUTPUT"),
        (insert_alias.is_some() || settings.is_some() || format_clause.is_some(), "this clause after the rows"),
        (is_multiple, "an INSERT into several tables"),
    ])?;
    let TableObject::TableName(name) = table else { return Err(unsupported(quote(table), "name a table")) };
    Ok((name, table_alias.as_ref().map(|it| &*it.alias.value)))
}

/// The rows of a query that is only `VALUES`, whose cells then take their types from their columns.
fn plain_values(query: &ast::Query) -> Option<&[ast::Parens<Vec<ast::Expr>>]> {
    match query {
        ast::Query {
            with: None,
            body,
            order_by: None,
            limit_clause: None,
            fetch: None,
            locks,
            for_clause: None,
            settings: None,
            format_clause: None,
            pipe_operators,
        } if locks.is_empty() && pipe_operators.is_empty() => match &**body {
            SetExpr::Values(ast::Values { explicit_row: false, value_keyword: false, rows }) => Some(rows),
            _ => None,
        },
        _ => None,
    }
}

/// The columns that this many values go to.
fn filled(cache: &CacheDef, listed: Vec<u16>, width: usize) -> Result<Vec<u16>> {
    let columns = if listed.is_empty() { cache.schema.all().into_iter().take(width).collect() } else { listed };
    if columns.len() != width {
        let message = format!("INSERT gives {width} values for {} columns of `{}`", columns.len(), cache.name);
        return Err(Error::refused(message).with_state(SqlState::SYNTAX_ERROR));
    }
    Ok(columns)
}

/// Whether it is `id = excluded.id` for a key column, as programs write that set every column.
fn keeps_key(cache: &CacheDef, assignment: &ast::Assignment) -> bool {
    let (AssignmentTarget::ColumnName(name), ast::Expr::CompoundIdentifier(value)) =
        (&assignment.target, &assignment.value)
    else {
        return false;
    };
    let [table, column] = &value[..] else { return false };
    let is_key = cache.schema.find(&column.value).is_some_and(|at| cache.schema.key.contains(&at));
    is_key && table.value == "excluded" && parts(name).is_ok_and(|name| name == [&*column.value])
}

fn check_is_key(cache: &CacheDef, named: &ConflictTarget) -> Result<()> {
    let schema = &cache.schema;
    let (is_key, state) = match named {
        ConflictTarget::Columns(names) => {
            let named = names.iter().map(|name| schema.position(&name.value)).collect::<Result<BTreeSet<_>>>()?;
            (named == schema.key.iter().copied().collect(), SqlState::INVALID_COLUMN_REFERENCE)
        }
        ConflictTarget::OnConstraint(name) => {
            let is_key = !schema.has_hidden_key() && parts(name)?.join(".").eq_ignore_ascii_case(&cache.key_name());
            (is_key, SqlState::UNDEFINED_OBJECT)
        }
    };
    if is_key {
        return Ok(());
    }
    let message = format!("ON CONFLICT must name the primary key of `{}`, as nothing else is unique", cache.name);
    Err(Error::refused(message).with_state(state))
}

/// A plan over the target's scan as a recipe, since it is run on rows that no scan has found.
fn recipe(plan: &Plan, output: Vec<Column>, clause: &str) -> Result<Recipe> {
    match Recipe::of(plan, output) {
        (recipe, Plan { op: Op::Scan(_), .. }) => Ok(recipe),
        _ => Err(unsupported(format_args!("a subquery in {clause}"), "compute its value among the inserted ones")),
    }
}
