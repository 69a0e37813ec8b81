//! `CREATE`, `DROP` and `ALTER`. A statement becomes a list of changes to the catalog, which Raft makes as one.
//!
//! A clause is either given PostgreSQL's meaning or refused, and never passed over.

mod alter;
mod column;
mod drop;
mod index;
mod keys;
mod table;
mod view;

use std::fmt::Display;
use std::sync::Arc;

use futures::future::BoxFuture;
use wasmgrid_client::Grid;
use wasmgrid_expr::sqlparser::ast::{self, SetExpr, Statement};
use wasmgrid_model::{ClusterMap, Error, GroupId, Result, SqlState, lexer};

use crate::bind::quote;
use crate::cluster::{Caller, Engine, Outcome};
use crate::parse::{Spelling, parse};

/// One statement, as it is being carried out.
struct Definer<'a> {
    engine: &'a Arc<Engine>,
    grid: &'a Grid,
    /// The catalog as the statement found it. Raft checks again whatever a race could make untrue.
    map: Arc<ClusterMap>,
    caller: &'a Caller,
    spelling: &'a Spelling,
    text: &'a str,
    /// The groups in which the caller's transaction has locks.
    locked: &'a [GroupId],
    notices: Vec<String>,
}

/// Carries out the statement that `text` has parsed to, for a caller who may. It is boxed, as it runs statements itself.
pub fn run<'a>(
    engine: &'a Arc<Engine>,
    statement: Statement,
    spelling: &'a Spelling,
    text: &'a str,
    caller: &'a Caller,
    locked: &'a [GroupId],
) -> BoxFuture<'a, Result<Outcome>> {
    let grid = engine.grid();
    let mut definer = Definer { engine, grid, map: grid.map(), caller, spelling, text, locked, notices: Vec::new() };
    Box::pin(async move {
        let mut outcome = definer.carry_out(statement).await?;
        outcome.notices = definer.notices;
        Ok(outcome)
    })
}

impl<'a> Definer<'a> {
    async fn carry_out(&mut self, statement: Statement) -> Result<Outcome> {
        let command = match statement {
            Statement::CreateTable(table) => return self.create_table(table).await,
            Statement::CreateIndex(index) => self.create_index(index).await.map(|()| "CREATE INDEX"),
            Statement::CreateView(view) => self.create_view(view).await.map(|()| "CREATE VIEW"),
            Statement::AlterTable(change) => self.alter_table(change).await.map(|()| "ALTER TABLE"),
            Statement::Drop { object_type, if_exists, names, cascade, restrict: _, purge, temporary, table } => {
                refuse_any(&[(purge || temporary || table.is_some(), "this form of DROP")])?;
                self.drop_all(object_type, &names, if_exists, cascade).await
            }
            _ => {
                let start: Vec<_> = lexer::tokens(self.text).take(2).map(|token| token.text.to_uppercase()).collect();
                Err(unsupported(
                    quote(start.join(" ")),
                    "there are CREATE and DROP of a TABLE, INDEX or VIEW, and ALTER TABLE",
                ))
            }
        };
        command.map(Outcome::done)
    }

    /// A new name, in lower case unless it is in quotes.
    fn name(&self, name: &ast::Ident) -> String {
        if name.quote_style.is_some() { self.spelling.of(name) } else { name.value.clone() }
    }

    /// The name of a table, view or index, which is in the one schema that takes them.
    fn relation(&self, name: &ast::ObjectName) -> Result<String> {
        match name.0.iter().map(ast::ObjectNamePart::as_ident).collect::<Option<Vec<_>>>().as_deref() {
            Some([name]) => Ok(self.name(name)),
            Some([schema, name]) if schema.value == "public" => Ok(self.name(name)),
            _ => {
                let message =
                    format!("{} is not in `public`, the only schema for tables; leave the schema out", quote(name));
                Err(Error::not_found(message).with_state(SqlState::INVALID_SCHEMA_NAME))
            }
        }
    }

    /// The query that follows the statement's `AS`, as it was written.
    fn query_text(&self) -> &'a str {
        let (text, mut depth) = (lexer::split(self.text).all().next().unwrap_or_default(), 0);
        let mut tokens = lexer::tokens(text).skip_while(|token| {
            depth += i32::from(token.is("(")) - i32::from(token.is(")"));
            depth > 0 || !token.is("as")
        });
        tokens.nth(1).map_or("", |first| text[first.start..].trim_end())
    }

    /// That query, bound. It must only read.
    async fn prepare_query(&self) -> Result<Arc<crate::Statement>> {
        let text = self.query_text();
        if matches!(*parse(text)?.query.body, SetExpr::Insert(_) | SetExpr::Update(_) | SetExpr::Delete(_)) {
            return Err(unsupported("a write after AS", "write a SELECT"));
        }
        self.engine.prepare(text, &[], self.caller).await
    }

    /// The outcome of creating something, which with `IF NOT EXISTS` may have been there. Says whether it is new.
    fn created(&mut self, outcome: Result<()>, name: &str, if_not_exists: bool) -> Result<bool> {
        match outcome {
            Err(error)
                if if_not_exists
                    && error.state() == SqlState::DUPLICATE_TABLE
                    && self.grid.map().check_free(name).is_err() =>
            {
                self.notices.push(format!("`{name}` already exists, skipping"));
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
    }

    /// Runs a statement on the caller's behalf, as a transaction of its own.
    async fn sql(&self, text: &str) -> Result<Outcome> {
        self.engine.run(text, self.caller, None).await
    }
}

fn unsupported(construct: impl Display, instead: &str) -> Error {
    Error::refused(format!("{construct} is not supported; {instead}")).with_state(SqlState::FEATURE_NOT_SUPPORTED)
}

/// Refuses the first of these constructs that is present.
fn refuse_any(constructs: &[(bool, &str)]) -> Result<()> {
    match constructs.iter().find(|(present, _)| *present) {
        Some((_, construct)) => Err(unsupported(construct, "leave it out")),
        None => Ok(()),
    }
}

fn invalid(message: impl Into<String>) -> Error {
    Error::refused(message).with_state(SqlState::INVALID_TABLE_DEFINITION)
}

/// A name as SQL.
fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
