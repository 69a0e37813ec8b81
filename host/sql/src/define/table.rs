//! `CREATE TABLE`.

use wasmgrid_expr::sqlparser::ast::helpers::stmt_create_table::CreateTableBuilder;
use wasmgrid_expr::sqlparser::ast::{self, CreateTableOptions, SqlOption};
use wasmgrid_model::{CacheSpec, Definition, Error, ErrorKind, Result, SqlState};

use super::column::holding;
use super::{Definer, quoted, refuse_any, unsupported};
use crate::bind::quote;
use crate::cluster::Outcome;

impl Definer<'_> {
    pub(super) async fn create_table(&mut self, table: ast::CreateTable) -> Result<Outcome> {
        let (name, has_query, if_not_exists) =
            (self.relation(&table.name)?, table.query.is_some(), table.if_not_exists);
        let mut outcome = Outcome::done(if has_query { "CREATE TABLE AS" } else { "CREATE TABLE" });
        if !self.created(self.map.check_free(&name), &name, if_not_exists)? {
            return Ok(outcome);
        }
        let spec = self.spec(name.clone(), table).await?;
        let names: Vec<String> = spec.columns.iter().map(|column| quoted(&column.name)).collect();
        let defined = self.grid.define(vec![Definition::CreateCache(Box::new(spec))]).await;
        if self.created(defined, &name, if_not_exists)? && has_query {
            (outcome.command, outcome.count) = ("SELECT", self.fill(&name, &names).await?);
        }
        Ok(outcome)
    }

    async fn spec(&self, name: String, table: ast::CreateTable) -> Result<CacheSpec> {
        let (syntax, mut constraints, options, has_query) = plain_parts(table)?;
        let mut spec = CacheSpec { name, ..CacheSpec::default() };
        for column in syntax {
            let (column, more) = self.column(column)?;
            spec.columns.push(column);
            constraints.extend(more);
        }
        if has_query {
            let query = self.prepare_query().await?;
            let columns = query.columns().iter().map(|column| holding(column.name.clone(), column.ty));
            spec.columns = columns.collect::<Result<_>>()?;
        }
        for option in &options {
            let (name, value) = self.setting(option)?;
            spec.set(name, &value)?;
        }
        self.set_keys(&mut spec, constraints)?;
        Ok(spec)
    }

    /// The name and text of one item of a `WITH`.
    pub(super) fn setting<'o>(&self, option: &'o SqlOption) -> Result<(&'o str, String)> {
        let refusal = || unsupported(format_args!("{} as a setting", quote(option)), "write name = 'value'");
        let SqlOption::KeyValue { key, value } = option else { return Err(refusal()) };
        let text = match value {
            ast::Expr::Identifier(word) => self.name(word),
            ast::Expr::Value(literal) => literal.value.clone().into_string().unwrap_or_else(|| literal.to_string()),
            _ => return Err(refusal()),
        };
        Ok((&key.value, text))
    }

    /// Inserts the query's rows into the new table, or drops that again.
    async fn fill(&self, name: &str, columns: &[String]) -> Result<Option<u64>> {
        let cache = self.grid.map().cache_named(name)?.id;
        let insert = format!("insert into {} ({}) {}", quoted(name), columns.join(", "), self.query_text());
        let cause = match self.sql(&insert).await {
            Ok(outcome) => return Ok(outcome.count),
            Err(cause) => cause,
        };
        Err(match self.grid.define(vec![Definition::DropCache(cache)]).await {
            Ok(()) if cause.kind() == ErrorKind::OutcomeUnknown => cause.with_kind(ErrorKind::Unavailable),
            Ok(()) => cause,
            Err(_) => cause.with_kind(ErrorKind::Partial).context(format_args!("`{name}` was created, but not filled")),
        })
    }
}

/// The columns, constraints and settings, and whether it has a query.
type Parts = (Vec<ast::ColumnDef>, Vec<ast::TableConstraint>, Vec<SqlOption>, bool);

/// Any other clause is refused.
fn plain_parts(mut table: ast::CreateTable) -> Result<Parts> {
    refuse_any(&[
        (table.temporary, "TEMPORARY"),
        (table.or_replace, "OR REPLACE, for a table,"),
        (table.like.is_some(), "LIKE"),
        (table.inherits.is_some(), "INHERITS"),
        (table.partition_by.is_some() || table.partition_of.is_some(), "PARTITION"),
    ])?;
    let (columns, constraints) = (std::mem::take(&mut table.columns), std::mem::take(&mut table.constraints));
    let (options, query) = (std::mem::take(&mut table.table_options), table.query.take());
    let plain = CreateTableBuilder::new(table.name.clone()).if_not_exists(table.if_not_exists).build();
    let options = match options {
        _ if table != plain => return Err(unsupported(quote(table), "write columns, keys, WITH (…) and AS only")),
        CreateTableOptions::None => Vec::new(),
        CreateTableOptions::With(options) => options,
        other => return Err(unsupported(quote(other), "write settings in WITH (…)")),
    };
    if query.is_some() && !(columns.is_empty() && constraints.is_empty()) {
        let message = "CREATE TABLE AS takes its columns from its query; give it a key with WITH (key = 'column')";
        return Err(Error::refused(message).with_state(SqlState::SYNTAX_ERROR));
    }
    Ok((columns, constraints, options, query.is_some()))
}
