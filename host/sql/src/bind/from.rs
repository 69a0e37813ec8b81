//! `FROM`: tables, subqueries and functions that return rows.

use std::rc::Rc;

use wasmgrid_expr::sqlparser::ast::{self, JoinConstraint, JoinOperator, TableFactor};
use wasmgrid_expr::{ColumnId, PgType, SqlType};
use wasmgrid_model::{ColumnDef, Error, ErrorKind, Result, SqlState};

use super::aggregate::plain_arguments;
use super::clause::{Found, attach};
use super::join::Side;
use super::names::Names;
use super::{Binder, Field, Relation, parts, quote, refuse_any, unsupported, with_values};
use crate::plan::{Column, JoinKind, Op, Plan, Scan};

/// A guess, for the order of joins.
const SYS_VIEW_ROWS: f64 = 100.0;

pub type Source = (Plan, Names);

impl Binder<'_> {
    pub(super) fn from(&mut self, items: &[ast::TableWithJoins]) -> Result<Source> {
        let Some((first, others)) = items.split_first() else { return Ok((Plan::one_row(), Names::default())) };
        let (mut plan, mut names) = self.joins(first, &Names::default())?;
        for item in others {
            let (right, more) = self.joins(item, &names)?;
            (plan, names) = (plan.join(JoinKind::Inner, right, Vec::new()), names.beside(more)?);
        }
        Ok((plan, names))
    }

    /// `earlier` is what a lateral item may refer to.
    fn joins(&mut self, item: &ast::TableWithJoins, earlier: &Names) -> Result<Source> {
        let mut left = self.factor(&item.relation, earlier)?;
        for join in &item.joins {
            let (kept, constraint) = match &join.join_operator {
                _ if join.global => return Err(unsupported("GLOBAL JOIN", "write JOIN")),
                JoinOperator::CrossJoin(JoinConstraint::None) => (Side::Neither, None),
                JoinOperator::Join(on) | JoinOperator::Inner(on) => (Side::Neither, Some(on)),
                JoinOperator::Left(on) | JoinOperator::LeftOuter(on) => (Side::Left, Some(on)),
                JoinOperator::Right(on) | JoinOperator::RightOuter(on) => (Side::Right, Some(on)),
                JoinOperator::FullOuter(on) => (Side::Both, Some(on)),
                _ => return Err(unsupported(quote(join.to_string().trim()), "use an inner or outer join, or EXISTS")),
            };
            let right = self.factor(&join.relation, &earlier.clone().beside(left.1.clone())?)?;
            if matches!(kept, Side::Right | Side::Both) && !right.0.free().is_disjoint(&left.0.column_set()) {
                return Err(Error::refused(
                    "the right side of a RIGHT or FULL JOIN cannot refer to the left; use LEFT JOIN",
                )
                .with_state(SqlState::INVALID_COLUMN_REFERENCE));
            }
            left = self.join(left, kept, constraint, right)?;
        }
        Ok(left)
    }

    fn factor(&mut self, factor: &TableFactor, earlier: &Names) -> Result<Source> {
        let before = self.collations;
        let source = self.factor_rows(factor, earlier);
        self.collates_columns |= self.collations > before;
        source
    }

    fn factor_rows(&mut self, factor: &TableFactor, earlier: &Names) -> Result<Source> {
        let lateral = || Rc::new(earlier.clone());
        let (name, alias, relation, key) = match factor {
            TableFactor::Table {
                name,
                alias,
                args,
                with_hints,
                version,
                with_ordinality,
                partitions,
                json_path,
                sample,
                index_hints,
            } => {
                refuse_sample(sample.is_some())?;
                let hinted = !(with_hints.is_empty() && index_hints.is_empty() && partitions.is_empty());
                let versioned =
                    version.is_some() || json_path.is_some() || args.as_ref().is_some_and(|it| it.settings.is_some());
                refuse_any(&[(hinted || versioned || *with_ordinality && args.is_none(), &quote(factor))])?;
                if let Some(args) = args {
                    let (name, arguments) = (parts(name)?.join("."), plain_arguments(&args.args)?);
                    return self.within(&lateral(), |it| it.table_function(&name, &arguments, *with_ordinality, alias));
                }
                let path = parts(name)?;
                let name = path.last().map(|last| (*last).to_owned()).unwrap_or_default();
                let (relation, key) =
                    self.named_or_view(&path, alias.as_ref().map_or(&name, |alias| &alias.name.value))?;
                (Some(name), alias, relation, key)
            }
            TableFactor::Derived { lateral: is_lateral, subquery, alias, sample } => {
                refuse_sample(sample.is_some())?;
                let visible = if *is_lateral { lateral() } else { Rc::default() };
                (None, alias, self.within(&visible, |binder| binder.query(subquery))?, Vec::new())
            }
            TableFactor::Function { lateral: _, name, args, with_ordinality, alias } => {
                let (name, arguments) = (parts(name)?.join("."), plain_arguments(args)?);
                return self.within(&lateral(), |it| it.table_function(&name, &arguments, *with_ordinality, alias));
            }
            TableFactor::UNNEST {
                alias,
                array_exprs,
                with_offset: false,
                with_offset_alias: None,
                with_ordinality,
            } => {
                let arguments: Vec<&ast::Expr> = array_exprs.iter().collect();
                return self.within(&lateral(), |it| it.table_function("unnest", &arguments, *with_ordinality, alias));
            }
            TableFactor::NestedJoin { table_with_joins, alias } => {
                let (plan, names) = self.joins(table_with_joins, earlier)?;
                if alias.is_none() {
                    return Ok((plan, names));
                }
                (None, alias, Relation { plan, fields: names.fields }, Vec::new())
            }
            _ => return Err(unsupported(format_args!("{} in FROM", quote(factor)), "name a cache or a subquery")),
        };
        self.source(name, alias.as_ref(), relation, key)
    }

    fn source(
        &mut self,
        name: Option<String>,
        alias: Option<&ast::TableAlias>,
        relation: Relation,
        key: Vec<ColumnId>,
    ) -> Result<Source> {
        let fields = relation.fields.clone();
        let (plan, columns) = self.settle(relation, None)?;
        let mut fields = with_values(&fields, &columns);
        alias.iter().try_for_each(|alias| self.rename(&mut fields, alias))?;
        Ok((plan, Names::of_table(alias.map(|alias| alias.name.value.clone()).or(name), fields, key)))
    }

    /// Gives the first fields the names that an alias lists.
    pub(super) fn rename(&self, fields: &mut [Field], alias: &ast::TableAlias) -> Result<()> {
        let ast::TableAlias { explicit: _, name, columns, at } = alias;
        refuse_any(&[(at.is_some() || columns.iter().any(|column| column.data_type.is_some()), &quote(alias))])?;
        if columns.len() > fields.len() {
            return Err(Error::refused(format!(
                "`{}` has {} columns, but {} are named",
                name.value,
                fields.len(),
                columns.len()
            ))
            .with_state(SqlState::INVALID_COLUMN_REFERENCE));
        }
        fields.iter_mut().zip(columns).for_each(|(field, column)| field.rename(&column.name, self.spelling));
        Ok(())
    }

    /// A common table expression, a cache with its key, or a view.
    pub(super) fn named(&mut self, path: &[&str], alias: &str) -> Result<(Relation, Vec<ColumnId>)> {
        if let [name] = path
            && let Some(relation) = self.cte(name)?
        {
            return Ok((relation, Vec::new()));
        }
        if let Some(relation) = self.system_table(path, alias)? {
            return Ok((relation, Vec::new()));
        }
        match path {
            [name] | ["public", name] => {
                let cache = self.catalog.cache(name).map_err(no_table)?;
                let column = |it: &ColumnDef| self.labels.column(format!("{alias}.{}", it.name), SqlType::of(it));
                let columns: Vec<Column> = cache.schema.columns.iter().map(column).collect();
                let field = |at: u16| Field::of_column(&cache, at, columns[usize::from(at)].expr());
                let fields = cache.schema.all().into_iter().map(field).collect();
                let key = cache.schema.key.iter().map(|&at| columns[usize::from(at)].id).collect();
                let read = cache.schema.stored().into_iter().map(|at| (columns[usize::from(at)], at)).collect();
                let scan = Scan { cache, read, filters: Vec::new(), exclusive: false };
                Ok((Relation { plan: Plan::new(Op::Scan(scan), []), fields }, key))
            }
            ["sys", name] => {
                let declared = self.catalog.view(name).map_err(no_table)?;
                let (fields, columns) =
                    self.declare(alias, declared.iter().map(|it| (&*it.name, PgType::of_column(it))));
                let plan = Plan { rows: SYS_VIEW_ROWS, ..Plan::new(Op::View(format!("sys.{name}"), columns), []) };
                Ok((Relation { plan, fields }, Vec::new()))
            }
            _ => Err(Error::not_found(format!("no table {}; name a cache, or a view in `sys`", quote(path.join("."))))
                .with_state(SqlState::UNDEFINED_TABLE)),
        }
    }

    fn table_function(
        &mut self,
        name: &str,
        arguments: &[&ast::Expr],
        numbered: bool,
        alias: &Option<ast::TableAlias>,
    ) -> Result<Source> {
        let mut found = Found::default();
        let mut clause = self.clause("FROM", &mut found);
        let arguments = arguments.iter().map(|argument| clause.typed(argument)).collect::<Result<_>>()?;
        let name = name.trim_start_matches("pg_catalog.").trim_start_matches("information_schema.");
        let (expand, mut fields) = self.expansion(name, arguments)?;
        if let ([only], Some(alias)) = (&mut fields[..], alias)
            && only.name == name
        {
            only.rename(&alias.name, self.spelling);
        }
        fields.extend(numbered.then(|| Field::new("ordinality", expand.ordinal.expr())));
        let plan = attach(Plan::one_row(), found.steps).under(Op::Expand(expand));
        self.source(Some(name.to_owned()), alias.as_ref(), Relation { plan, fields }, Vec::new())
    }
}

fn no_table(error: Error) -> Error {
    if error.kind() == ErrorKind::NotFound && error.state() != SqlState::WRONG_OBJECT_TYPE {
        error.with_state(SqlState::UNDEFINED_TABLE)
    } else {
        error
    }
}

fn refuse_sample(present: bool) -> Result<()> {
    if present { Err(unsupported("TABLESAMPLE", "filter with `where random() < 0.1`")) } else { Ok(()) }
}
