//! `CREATE VIEW`. The catalog keeps the query's text, and what that may see of each table.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use wasmgrid_expr::sqlparser::ast::{self, CreateTableOptions, TableFactor, Visit, Visitor};
use wasmgrid_model::lexer::{self, Token};
use wasmgrid_model::{Definition, Error, Result, SqlState, ViewColumn, ViewDef, ViewUse};

use super::{Definer, refuse_any};
use crate::bind::parts;

/// The tables that a query names.
#[derive(Default)]
struct Tables {
    names: BTreeSet<String>,
    /// Whether it renames some table's columns by their places.
    renames: bool,
}

impl Definer<'_> {
    pub(super) async fn create_view(&mut self, view: ast::CreateView) -> Result<()> {
        let ast::CreateView {
            or_alter,
            or_replace,
            materialized,
            secure,
            name,
            name_before_not_exists: _,
            columns,
            query,
            options,
            cluster_by,
            comment,
            with_no_schema_binding,
            if_not_exists,
            temporary,
            copy_grants,
            to,
            params,
        } = view;
        let is_foreign = or_alter || secure || with_no_schema_binding || copy_grants || !cluster_by.is_empty();
        let has_options = options != CreateTableOptions::None || comment.is_some() || to.is_some() || params.is_some();
        refuse_any(&[
            (materialized, "MATERIALIZED"),
            (temporary, "TEMPORARY"),
            (is_foreign || has_options, "an option of a view"),
            (columns.iter().any(|it| it.data_type.is_some() || it.options.is_some()), "a type for a view's column"),
        ])?;
        let (name, text) = (self.relation(&name)?, self.query_text());
        let names: Vec<String> = columns.iter().map(|column| self.name(&column.name)).collect();
        let (columns, uses) = (self.view_columns(names).await?, self.uses(&query, text));
        let view = ViewDef { id: 0, name: name.clone(), query: text.into(), columns, uses };
        let defined = self.grid.define(vec![Definition::SetView { view, replace: or_replace }]).await;
        self.created(defined, &name, if_not_exists).map(drop)
    }

    /// The query's columns, the first of them under these names.
    async fn view_columns(&self, names: Vec<String>) -> Result<Vec<ViewColumn>> {
        let (query, mut columns) = (self.prepare_query().await?, Vec::<ViewColumn>::new());
        if names.len() > query.columns().len() {
            let message =
                format!("the view names {} columns, but its query has {}", names.len(), query.columns().len());
            return Err(Error::refused(message).with_state(SqlState::SYNTAX_ERROR));
        }
        for (at, column) in query.columns().iter().enumerate() {
            let name = names.get(at).unwrap_or(&column.name).clone();
            if columns.iter().any(|other| other.name.eq_ignore_ascii_case(&name)) {
                let message = format!("the view has two columns named `{name}`; rename one with AS");
                return Err(Error::refused(message).with_state(SqlState::DUPLICATE_COLUMN));
            }
            columns.push(ViewColumn { name, oid: column.ty.oid(), modifier: column.ty.modifier });
        }
        Ok(columns)
    }

    /// A column counts as used if the query has its name anywhere, or takes columns without naming them. That may hold
    /// on to one that it does not need, but never misses one.
    fn uses(&self, query: &ast::Query, text: &str) -> Vec<ViewUse> {
        let (mut tables, tokens) = (Tables::default(), Vec::from_iter(lexer::tokens(text)));
        let _ = query.visit(&mut tables);
        let takes_all = tables.renames || takes_unnamed(&tokens);
        let words: BTreeSet<String> = tokens.iter().map(as_name).collect();
        let used = |name: &String| {
            let (relation, mut columns): (_, Vec<String>) = match (self.map.find_cache(name), self.map.find_view(name))
            {
                (Some(cache), _) => (&cache.name, cache.schema.shown().map(|(_, it)| it.name.clone()).collect()),
                (_, view) => (&view?.name, view?.columns.iter().map(|it| it.name.clone()).collect()),
            };
            columns.retain(|column| takes_all || words.contains(&column.to_ascii_lowercase()));
            Some(ViewUse { relation: relation.clone(), columns })
        };
        tables.names.iter().filter_map(used).collect()
    }
}

/// Whether there is a natural join, or a `*` that neither multiplies nor is the argument of `count`.
fn takes_unnamed(tokens: &[Token<'_>]) -> bool {
    let ends_item = |token: &Token<'_>| token.is(",") || token.is("from");
    let is_star = |three: &[Token<'_>]| three[1].is("*") && (three[0].is(".") || ends_item(&three[2]));
    tokens.iter().any(|token| token.is("natural") || token.is("table")) || tokens.windows(3).any(is_star)
}

fn as_name(token: &Token<'_>) -> String {
    let quoted = token.text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    quoted.map_or_else(|| token.text.into(), |name| name.replace("\"\"", "\"")).to_ascii_lowercase()
}

impl Visitor for Tables {
    type Break = ();

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<()> {
        if let TableFactor::Table { alias: Some(alias), args: None, .. }
        | TableFactor::NestedJoin { alias: Some(alias), .. } = factor
        {
            self.renames |= !alias.columns.is_empty();
        }
        if let TableFactor::Table { name, args: None, .. } = factor
            && let Ok([name] | ["public", name]) = parts(name).as_deref()
        {
            self.names.insert((*name).into());
        }
        ControlFlow::Continue(())
    }
}
