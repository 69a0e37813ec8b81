//! From a syntax tree to a plan, with PostgreSQL's meaning.
//!
//! Each node of the tree is taken apart field by field, so a clause is either given its meaning or refused, and one
//! that a newer parser adds does not compile until it is one or the other.

mod aggregate;
mod clause;
mod expand;
mod from;
mod group;
mod insert;
mod join;
mod names;
mod parameters;
mod query;
mod select;
mod sets;
mod system;
mod view;
mod window;
mod with;
mod write;

use std::collections::HashMap;
use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;

use wasmgrid_expr::sqlparser::ast;
use wasmgrid_expr::{
    ColumnId, Expr, InForce, Numeric, PgKind, PgType, Places, ResultColumn, Session, SqlType, cast, exported,
};
use wasmgrid_model::limits::COLUMNS_MAX;
use wasmgrid_model::{CacheDef, ClusterMap, ColumnDef, Error, Result, SqlState, ViewDef};

use self::clause::Found;
use self::names::Names;
pub use self::parameters::Parameters;
pub use self::system::Assumed;
use self::view::Expansion;
use self::with::Cte;
use crate::parse::Spelling;
use crate::plan::{AggregateCall, Column, ColumnSet, ExprExt, Labels, Plan};
use crate::system::{column_number, table_oid};
use crate::write::Write;

/// All that a query can name. Names are in lower case.
pub trait Catalog {
    fn cache(&mut self, name: &str) -> Result<Arc<CacheDef>>;
    /// The columns of a view in `sys`.
    fn view(&mut self, name: &str) -> Result<Vec<ColumnDef>>;

    /// The map that `pg_catalog` describes. A job has none.
    fn map(&self) -> Option<&ClusterMap> {
        None
    }

    /// The view that a user has created with this name, if any.
    fn created_view(&mut self, name: &str) -> Option<Arc<ViewDef>> {
        self.map()?.find_view(name).cloned()
    }

    fn session(&self) -> &Session {
        Session::usual()
    }
}

/// A query whose names and types are resolved.
pub struct Bound {
    pub plan: Plan,
    pub shown: Shown,
    /// What is done with the plan's rows, unless they are the result.
    pub write: Option<Write>,
    pub assumed: Assumed,
    pub labels: Labels,
}

/// The columns of a result.
#[derive(Default)]
pub struct Shown {
    /// Each with a name that no other has.
    pub result: Vec<(String, Column)>,
    /// The same, as PostgreSQL's clients are told of them.
    pub described: Vec<ResultColumn>,
}

impl Shown {
    fn columns(&self) -> Vec<Column> {
        self.result.iter().map(|(_, column)| *column).collect()
    }
}

pub fn bind(
    query: &ast::Query,
    spelling: &Spelling,
    parameters: &Parameters,
    catalog: &mut dyn Catalog,
) -> Result<Bound> {
    let mut binder = Binder::new(catalog, spelling, parameters);
    let (plan, write, shown) = match binder.write(query)? {
        Some((plan, write, shown)) => (plan, Some(write), shown),
        None => binder.query(query).and_then(|it| binder.shown(it)).map(|(plan, shown)| (plan, None, shown))?,
    };
    if !plan.free().is_empty() {
        return Err(unsupported("this use of a function that returns rows", "call it in FROM"));
    }
    Ok(Bound { plan, shown, write, assumed: binder.assumed, labels: binder.labels })
}

struct Binder<'a> {
    catalog: &'a mut dyn Catalog,
    spelling: &'a Spelling,
    parameters: &'a Parameters,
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
    /// See [`Scope::declared`](wasmgrid_expr::Scope::declared).
    given: Option<PgType>,
    assumed: Assumed,
    /// What the catalogs' functions have put into the plan.
    listed_bytes: usize,
    views: Expansion,
    _zone: InForce,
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
    declared: Declared,
}

/// What PostgreSQL's clients are told of a field.
#[derive(Clone, Copy, Default)]
struct Declared {
    /// With none, it is the widest that is held as the value is.
    ty: Option<PgType>,
    /// The OID of the table whose column it is, and its number there.
    origin: (u32, i16),
    /// Whether its name was written without quotes, which PostgreSQL puts in lower case.
    is_folded: bool,
}

/// A value, and the type that PostgreSQL gives it.
type Typed = (Expr, PgType);

impl Field {
    fn new(name: impl Into<String>, value: Expr) -> Self {
        Self { name: name.into(), table: None, value, declared: Declared::default() }
    }

    fn typed(name: impl Into<String>, (value, ty): Typed) -> Self {
        Self { declared: Declared { ty: Some(ty), ..Declared::default() }, ..Self::new(name, value) }
    }

    /// The field for the column at a position in a cache.
    fn of_column(cache: &CacheDef, position: u16, value: Expr) -> Self {
        let column = cache.schema.column(position);
        let mut field = Self::typed(&column.name, (value, PgType::of_column(column)));
        field.declared.origin = (table_oid(cache), column_number(&cache.schema, position));
        field
    }

    fn pg_type(&self) -> PgType {
        self.declared.ty.map_or(PgType::of(self.value.ty()), |ty| ty.fitted(self.value.ty()))
    }

    /// The first of two fields whose values meet in one column.
    fn meeting(&self, other: &Self) -> Self {
        let declared = Declared { ty: Some(self.pg_type().common(other.pg_type())), origin: (0, 0), ..self.declared };
        Self { table: None, declared, ..self.clone() }
    }

    fn rename(&mut self, name: &ast::Ident, spelling: &Spelling) {
        (self.name, self.declared.is_folded) = (spelling.of(name), name.quote_style.is_none());
    }
}

impl<'a> Binder<'a> {
    /// The session's time zone is in force on this thread while it lives, for every cast that is made meanwhile.
    fn new(catalog: &'a mut dyn Catalog, spelling: &'a Spelling, parameters: &'a Parameters) -> Self {
        let (labels, scopes, ctes, levels_used, outer_aggregates, whole, queries, steps) = Default::default();
        let zone = catalog.session().zone;
        Self {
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
            given: None,
            assumed: Assumed::of(zone),
            listed_bytes: 0,
            views: Expansion::default(),
            _zone: zone.enter(),
        }
    }

    /// A relation's rows as a result.
    fn shown(&mut self, mut relation: Relation) -> Result<(Plan, Shown)> {
        if !(1..=COLUMNS_MAX).contains(&relation.fields.len()) {
            let message = format!("a result has 1 to {COLUMNS_MAX} columns; name those that you need");
            return Err(Error::refused(message).with_state(SqlState::PROGRAM_LIMIT_EXCEEDED));
        }
        let described = relation.fields.iter_mut().map(|field| self.describe(field)).collect::<Result<_>>()?;
        let names = result_names(&relation.fields);
        let (plan, columns) = self.settle(relation, None)?;
        Ok((plan, Shown { result: names.into_iter().zip(columns).collect(), described }))
    }

    /// Gives a field the value that it has in a result.
    fn describe(&mut self, field: &mut Field) -> Result<ResultColumn> {
        /// More places than a column is declared with: those of a bare `numeric`.
        const LOOSE_PLACES_MIN: u8 = 10;
        if field.value.as_column().is_some_and(|id| self.whole.contains(&id)) {
            field.value = cast(field.value.clone(), SqlType::Int)?;
        }
        let (mut ty, (table, column)) = (field.pg_type(), field.declared.origin);
        (field.value, ty) = exported(field.value.clone(), ty, &mut self.clause("SELECT", &mut Found::default()))?;
        let numeric = if let SqlType::Numeric(numeric) = field.value.ty() { Some(numeric) } else { None };
        Ok(ResultColumn {
            name: if field.declared.is_folded { field.name.to_ascii_lowercase() } else { field.name.clone() },
            ty: if numeric.is_some_and(|it| it.places == Places::Mean) { PgKind::Float8.into() } else { ty },
            table,
            column,
            is_loose: numeric.is_some_and(|it| it.places == Places::Varying && it.scale >= LOOSE_PLACES_MIN),
        })
    }

    /// A value as `INSERT` or `UPDATE` puts it into a column. A parameter that has no type yet gets the column's.
    fn assign(&mut self, value: Expr, column: &ColumnDef) -> Result<Expr> {
        let value = wasmgrid_expr::assign(value, column)?;
        self.parameters.note(&value, &[PgType::of_column(column)]);
        Ok(value)
    }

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
        // Its places, and so the result's type, would depend on its value.
        Expr::Parameter(_, SqlType::Numeric(_)) => found.push(ColumnId(u32::MAX)),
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
    Error::refused(format!("{construct} is not supported; {instead}")).with_state(SqlState::FEATURE_NOT_SUPPORTED)
}

/// Refuses the first of these constructs that is present.
fn refuse_any(constructs: &[(bool, &str)]) -> Result<()> {
    match constructs.iter().find(|(present, _)| *present) {
        Some((_, construct)) => Err(unsupported(construct, "write the query as for PostgreSQL, without it")),
        None => Ok(()),
    }
}

/// The start of a piece of the query, for a message.
pub fn quote(syntax: impl Display) -> String {
    const SHOWN_MAX: usize = 60;
    let text = syntax.to_string();
    match text.char_indices().nth(SHOWN_MAX) {
        Some((end, _)) => format!("`{}…`", &text[..end]),
        None => format!("`{text}`"),
    }
}

/// The parts of a dotted name.
pub fn parts(name: &ast::ObjectName) -> Result<Vec<&str>> {
    let parts = name.0.iter().map(|part| part.as_ident().map(|ident| &*ident.value)).collect::<Option<_>>();
    parts.ok_or_else(|| unsupported(quote(name), "write a plain name"))
}

/// An expression without the parentheses around it.
pub fn bare(mut expr: &ast::Expr) -> &ast::Expr {
    while let ast::Expr::Nested(inner) = expr {
        expr = inner;
    }
    expr
}
