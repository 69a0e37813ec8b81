//! From a syntax tree to a plan, with PostgreSQL's meaning.
//!
//! Each node of the tree is taken apart field by field, so a clause is either given its meaning or refused, and one
//! that a newer parser adds does not compile until it is one or the other.

mod aggregate;
mod clause;
mod from;
mod group;
mod join;
mod names;
mod query;
mod select;
mod sets;
mod window;
mod with;

use std::collections::HashMap;
use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;

use wasmgrid_expr::sqlparser::ast;
use wasmgrid_expr::{ColumnId, Expr, Numeric, SqlType, cast};
use wasmgrid_model::limits::COLUMNS_MAX;
use wasmgrid_model::{CacheDef, ColumnDef, Error, Result};

use self::names::Names;
use self::with::Cte;
use crate::parse::Spelling;
use crate::plan::{AggregateCall, Column, ColumnSet, ExprExt, Labels, Plan};

/// All that a query can name. Names are in lower case.
pub trait Catalog {
    fn cache(&mut self, name: &str) -> Result<Arc<CacheDef>>;
    /// The columns of a view in `sys`.
    fn view(&mut self, name: &str) -> Result<Vec<ColumnDef>>;
}

/// A query whose names and types are resolved.
pub struct Bound {
    pub plan: Plan,
    /// The result's columns, each with a name that no other has.
    pub result: Vec<(String, Column)>,
    pub labels: Labels,
}

pub fn bind(
    query: &ast::Query,
    spelling: &Spelling,
    parameters: &[SqlType],
    catalog: &mut dyn Catalog,
) -> Result<Bound> {
    let (labels, scopes, ctes, levels_used, outer_aggregates, whole, queries, steps) = Default::default();
    let mut binder = Binder {
        catalog,
        spelling,
        parameters,
        labels,
        scopes,
        ctes,
        levels_used,
        outer_aggregates,
        whole,
        queries,
        steps,
        collations: 0,
        collates_columns: false,
    };
    let mut relation = binder.query(query)?;
    if !(1..=COLUMNS_MAX).contains(&relation.fields.len()) {
        return Err(Error::refused(format!("a result has 1 to {COLUMNS_MAX} columns; name those that you need")));
    }
    for field in &mut relation.fields {
        if field.value.as_column().is_some_and(|id| binder.whole.contains(&id)) {
            field.value = cast(field.value.clone(), SqlType::Int)?;
        }
    }
    let names = result_names(&relation.fields);
    let (plan, columns) = binder.settle(relation, None)?;
    if !plan.free().is_empty() {
        return Err(unsupported("this use of a function that returns rows", "call it in FROM"));
    }
    Ok(Bound { plan, result: names.into_iter().zip(columns).collect(), labels: binder.labels })
}

struct Binder<'a> {
    catalog: &'a mut dyn Catalog,
    spelling: &'a Spelling,
    parameters: &'a [SqlType],
    labels: Labels,
    /// The columns that each query can see, from the outermost in.
    scopes: Vec<Rc<Names>>,
    ctes: Vec<Rc<Cte>>,
    /// The scope that each name was found in, in the order of finding.
    levels_used: Vec<usize>,
    /// The aggregates over only an outer query's columns, which are that query's, each with its scope.
    outer_aggregates: Vec<(usize, (Column, AggregateCall))>,
    /// The columns that come from a sum of ints. They are decimals, as in PostgreSQL, except in the result.
    whole: ColumnSet,
    /// How many queries have been bound, some of them more than once.
    queries: usize,
    /// How many windows and random values have become steps.
    steps: usize,
    /// See [`Scope::collations`](wasmgrid_expr::Scope::collations).
    collations: usize,
    /// Whether an item of a `FROM` or `WITH` has had a `COLLATE`, which any column of text may then be under.
    collates_columns: bool,
}

/// A plan and the names of its values.
struct Relation {
    plan: Plan,
    fields: Vec<Field>,
}

#[derive(Clone)]
struct Field {
    /// In the case that its cache or alias gave it.
    name: String,
    table: Option<String>,
    /// A column, or a literal that has no type yet.
    value: Expr,
}

impl Binder<'_> {
    /// A column for a value that is made from these.
    fn column_from<'e>(&mut self, label: &str, ty: SqlType, sources: impl IntoIterator<Item = &'e Expr>) -> Column {
        let column = self.labels.column(label, ty);
        if matches!(ty, SqlType::Numeric(Numeric { scale: 0, .. })) {
            let mut decimals = Vec::new();
            sources.into_iter().for_each(|source| decimal_columns(source, &mut decimals));
            if !decimals.is_empty() && decimals.iter().all(|id| self.whole.contains(id)) {
                self.whole.insert(column.id);
            }
        }
        column
    }

    /// The plan with a column for each of these values.
    fn define(&mut self, plan: Plan, values: Vec<(String, Expr)>) -> (Plan, Vec<Column>) {
        let (present, mut computed) = (plan.column_set(), Vec::<(Column, Expr)>::new());
        let mut define = |(label, value): (String, Expr)| match value {
            Expr::Column(id, ty) if present.contains(&id) => Column { id, ty },
            _ => computed.push_mut((self.column_from(&label, value.ty(), [&value]), value)).0,
        };
        let columns = values.into_iter().map(&mut define).collect();
        (plan.compute(computed), columns)
    }

    /// Makes each field a column: of these types, or of its own, where a literal with none is text.
    fn settle(&mut self, relation: Relation, types: Option<&[SqlType]>) -> Result<(Plan, Vec<Column>)> {
        let typed = |(at, field): (usize, Field)| match types {
            Some(types) => Ok((field.name, field.value.coerce(types[at])?)),
            None => Ok((field.name, typed(field.value)?)),
        };
        let values = relation.fields.into_iter().enumerate().map(typed).collect::<Result<_>>()?;
        Ok(self.define(relation.plan, values))
    }

    /// Does some binding with these names as the innermost scope.
    fn within<T>(&mut self, names: &Rc<Names>, bind: impl FnOnce(&mut Self) -> T) -> T {
        self.scopes.push(names.clone());
        let bound = bind(self);
        self.scopes.pop();
        bound
    }
}

/// The fields, with these columns as their values.
fn with_values(fields: &[Field], columns: &[Column]) -> Vec<Field> {
    fields.iter().zip(columns).map(|(field, column)| Field { value: column.expr(), ..field.clone() }).collect()
}

/// A literal that nothing has given a type is text.
fn typed(value: Expr) -> Result<Expr> {
    if value.ty() == SqlType::Unknown { value.coerce(SqlType::Text) } else { Ok(value) }
}

fn decimal_columns(expr: &Expr, found: &mut Vec<ColumnId>) {
    match expr {
        Expr::Column(id, SqlType::Numeric(_)) => found.push(*id),
        Expr::Call(_, arguments, _) => arguments.iter().for_each(|argument| decimal_columns(argument, found)),
        _ => {}
    }
}

/// Fields of one name get their tables' in front or, where that does not tell them apart, a number behind.
fn result_names(fields: &[Field]) -> Vec<String> {
    let qualify = |field: &Field| {
        let is_twin = |other: &Field| other.name.eq_ignore_ascii_case(&field.name) && other.table != field.table;
        match &field.table {
            Some(table) if fields.iter().any(is_twin) => format!("{table}.{}", field.name),
            _ => field.name.clone(),
        }
    };
    let names: Vec<String> = fields.iter().map(qualify).collect();
    let mut uses: HashMap<String, usize> = names.iter().map(|name| (name.to_ascii_lowercase(), 0)).collect();
    let number = |name: String| loop {
        let count = uses.entry(name.to_ascii_lowercase()).or_default();
        *count += 1;
        let numbered = format!("{name}_{count}");
        let count = *count;
        match count {
            1 => return name,
            _ if !uses.contains_key(&numbered.to_ascii_lowercase()) => return numbered,
            _ => {}
        }
    };
    names.into_iter().map(number).collect()
}

fn unsupported(construct: impl Display, instead: &str) -> Error {
    Error::refused(format!("{construct} is not supported; {instead}"))
}

/// Refuses the first of these constructs that is present.
fn refuse_any(constructs: &[(bool, &str)]) -> Result<()> {
    match constructs.iter().find(|(present, _)| *present) {
        Some((_, construct)) => Err(unsupported(construct, "write the query as for PostgreSQL, without it")),
        None => Ok(()),
    }
}

/// The start of a piece of the query, for a message.
fn quote(syntax: impl Display) -> String {
    const SHOWN_MAX: usize = 60;
    let text = syntax.to_string();
    match text.char_indices().nth(SHOWN_MAX) {
        Some((end, _)) => format!("`{}…`", &text[..end]),
        None => format!("`{text}`"),
    }
}

/// The parts of a dotted name.
fn parts(name: &ast::ObjectName) -> Result<Vec<&str>> {
    let parts = name.0.iter().map(|part| part.as_ident().map(|ident| &*ident.value)).collect::<Option<_>>();
    parts.ok_or_else(|| unsupported(quote(name), "write a plain name"))
}

/// An expression without the parentheses around it.
fn bare(mut expr: &ast::Expr) -> &ast::Expr {
    while let ast::Expr::Nested(inner) = expr {
        expr = inner;
    }
    expr
}
