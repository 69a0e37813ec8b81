//! Prepared statements.

use std::sync::Arc;

use parking_lot::Mutex;
use wasmgrid_expr::{Expr, PgType, ResultColumn, SqlType};
use wasmgrid_model::lexer::Kind;
use wasmgrid_model::{Error, Result, SqlState};

use super::ask::{Ask, Caller};
use super::call::describe_call;
use super::entry::Run;
use super::outcome::Outcome;
use super::planned::{Described, Planned, describe};
use super::{Engine, Transaction};
use crate::plans::Source;
use crate::threads::aside;

/// A statement whose parameters and result have their types. It outlasts changes to the catalog that leave those as
/// they are.
pub struct Statement {
    text: Arc<str>,
    /// None for one that is not planned, but run from its text.
    described: Option<Described>,
    is_call: bool,
    /// The plan that it last ran by, and the types of the values that it had then.
    last: Mutex<Option<(Vec<SqlType>, Arc<Planned>)>>,
}

impl Statement {
    /// As it was given.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The type of each parameter.
    pub fn parameters(&self) -> &[PgType] {
        self.described.as_ref().map_or(&[], |it| &it.parameters)
    }

    /// Its result's columns, or none if it gives no rows.
    pub fn columns(&self) -> &Arc<[ResultColumn]> {
        static NONE: std::sync::LazyLock<Arc<[ResultColumn]>> = std::sync::LazyLock::new(Arc::default);
        self.described.as_ref().map_or(&NONE, |it| &it.columns)
    }

    /// Whether it only inserts one row, so that [`Engine::execute_many`] is quicker than a run for each.
    pub fn is_batchable(&self) -> bool {
        self.described.as_ref().is_some_and(|it| it.is_batchable)
    }
}

impl Described {
    /// Refuses a result of other types than its client has been told.
    pub fn check_columns(&self, now: &[ResultColumn]) -> Result<()> {
        if now.iter().map(|it| it.ty).eq(self.columns.iter().map(|it| it.ty)) {
            return Ok(());
        }
        // Drivers know these words, and then prepare the statement again.
        Err(Error::refused("cached plan must not change result type").with_state(SqlState::FEATURE_NOT_SUPPORTED))
    }
}

impl Engine {
    /// Checks a statement, and finds the types of those parameters for which none is given.
    pub async fn prepare(
        self: &Arc<Self>,
        text: &str,
        types: &[Option<PgType>],
        caller: &Caller,
    ) -> Result<Arc<Statement>> {
        let (last, kind) = (Mutex::default(), Kind::of(text));
        let is_call = kind == Kind::Call;
        if matches!(kind, Kind::Define | Kind::Session) {
            return Ok(Arc::new(Statement { text: text.into(), described: None, is_call, last }));
        }
        let mut key = text.as_bytes().to_vec();
        types.iter().for_each(|ty| key.extend([[0xff; 4], ty.map_or(0, |ty| ty.oid()).to_le_bytes()].as_flattened()));
        let source = Source::new(key, &[]).within(&caller.session, &[]);
        let holds = |it: &Arc<Statement>| {
            it.described.as_ref().is_some_and(|it| it.catalog_index == self.cluster.map().catalog_index)
        };
        if let Some(statement) = self.statements.get(&source).filter(holds) {
            return Ok(statement);
        }
        let (engine, text, types, session) =
            (self.clone(), Arc::<str>::from(text), types.to_vec(), caller.session.clone());
        let statement = aside(async move {
            let describe = if is_call { describe_call } else { describe };
            let described = Some(describe(&engine, &text, &types, &session)?);
            Ok(Arc::new(Statement { text, described, is_call, last }))
        });
        statement.await.inspect(|statement| self.statements.keep(source, statement.clone()))
    }

    /// Runs a statement, with a constant for each parameter.
    pub async fn execute(
        self: &Arc<Self>,
        statement: &Statement,
        parameters: Vec<Expr>,
        caller: &Caller,
        within: Option<&mut Transaction>,
    ) -> Result<Outcome> {
        let ask = Ask::new(self, statement.text.clone(), parameters, caller.clone(), within.as_deref())?;
        let Some(described) = &statement.described else { return Box::pin(self.define(ask, within)).await };
        if statement.is_call {
            return Box::pin(self.call(ask, Some(described), within)).await;
        }
        let outcome = self.perform(self.plan_prepared(statement, described, ask).await?, within).await?;
        Ok(Outcome { columns: described.columns.clone(), ..outcome })
    }

    /// Runs a statement that [`is_batchable`](Statement::is_batchable) for each set of parameters, all or none.
    pub async fn execute_many(
        self: &Arc<Self>,
        statement: &Statement,
        sets: Vec<Vec<Expr>>,
        caller: &Caller,
        within: Option<&mut Transaction>,
    ) -> Result<()> {
        let Some(transaction) = within else {
            let mut own = self.begin(false, None).checked_at_commit();
            Box::pin(self.execute_many(statement, sets, caller, Some(&mut own))).await?;
            return own.commit().await;
        };
        let described = statement.described.as_ref().filter(|it| it.is_batchable);
        let described = described.ok_or_else(|| Error::refused("only an INSERT of one row can be run as a batch"))?;
        let mut gathered: Option<Run> = None;
        for parameters in sets {
            let ask = Ask::new(self, statement.text.clone(), parameters, caller.clone(), Some(transaction))?;
            let run = self.plan_prepared(statement, described, ask).await?;
            run.permit(Some(transaction))?;
            let is_alike = |first: &Run| first.direct().zip(run.direct()).is_some_and(|(a, b)| a.0.cache == b.0.cache);
            let first = gathered.as_mut().filter(|first| is_alike(first)).and_then(|first| first.keyed.as_mut());
            if let (Some(first), Some(next)) = (first, &run.keyed) {
                first.row.extend_from(&next.row, 0..1);
            } else if let Some(earlier) = gathered.replace(run) {
                self.insert_gathered(earlier, transaction).await?;
            }
            tokio::task::consume_budget().await;
        }
        if let Some(last) = gathered { self.insert_gathered(last, transaction).await } else { Ok(()) }
    }

    /// Runs an insert to whose direct form more rows may have been added.
    async fn insert_gathered(self: &Arc<Self>, run: Run, transaction: &mut Transaction) -> Result<()> {
        let Some((direct, keyed)) = run.direct().filter(|(_, keyed)| keyed.row.len() > 1) else {
            return Box::pin(self.perform(run, Some(transaction))).await.map(drop);
        };
        let (edit, rows) = direct.complete(self, keyed, run.ask.now_micros).await?;
        self.insert_all(&direct.cache, edit.clone(), rows.into_owned(), &run.ask, transaction).await
    }

    async fn plan_prepared(
        self: &Arc<Self>,
        statement: &Statement,
        described: &Described,
        mut ask: Ask,
    ) -> Result<Run> {
        // A client may declare more parameters than the text has.
        ask.parameters.truncate(described.parameters_used);
        let types = || ask.parameters.iter().map(Expr::ty);
        let last =
            statement.last.lock().as_ref().filter(|(then, _)| types().eq(then.iter().copied())).map(|it| it.1.clone());
        if let Some(plan) = last.filter(|plan| plan.holds(self, &ask) && !plan.is_stale()) {
            return Ok(Run::new(plan, ask));
        }
        let declared = &described.parameters[..described.parameters_used];
        let plan = Box::pin(self.plan(&ask, declared)).await?;
        if described.catalog_index != self.cluster.map().catalog_index {
            let given: Vec<_> = described.parameters.iter().copied().map(Some).collect();
            let again = Box::pin(self.prepare(&ask.text, &given, &ask.caller)).await?;
            described.check_columns(again.columns())?;
        }
        *statement.last.lock() = Some((types().collect(), plan.clone()));
        Ok(Run::new(plan, ask))
    }
}
