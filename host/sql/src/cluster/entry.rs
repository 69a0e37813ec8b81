//! The way in for every statement: from its text to a plan, and on to the quickest way to run that.

use std::sync::Arc;

use wasmgrid_expr::{PgType, ResultColumn};
use wasmgrid_model::lexer::Kind;
use wasmgrid_model::{CacheDef, Error, GroupId, Result, SqlState, WriteId, timestamp_at};
use wasmgrid_net::Role;
use wasmgrid_net::message::AsOf;
use wasmgrid_record::Batch;
use wasmgrid_routing::{Policy, Route};

use super::ask::{Ask, Caller};
use super::direct::{Direct, Keyed};
use super::edits::{self, Editor};
use super::outcome::{Outcome, Rows};
use super::planned::Planned;
use super::transaction::read_only;
use super::{Engine, Transaction, coordinator, literals, short, truncate};
use crate::parse::{self, Mode};
use crate::plans::Source;
use crate::threads::aside;
use crate::write::{Action, Edit, Edited};

/// A statement that is ready to run.
pub struct Run {
    pub plan: Arc<Planned>,
    /// Given if the plan's direct form will do.
    pub keyed: Option<Keyed>,
    pub ask: Ask,
}

impl Engine {
    /// Runs one statement that has no parameters.
    pub async fn run(
        self: &Arc<Self>,
        text: &str,
        caller: &Caller,
        within: Option<&mut Transaction>,
    ) -> Result<Outcome> {
        let ask = Ask::new(self, text.into(), Vec::new(), caller.clone(), within.as_deref())?;
        match Kind::of(text) {
            Kind::Call => Box::pin(self.call(ask, None, within)).await,
            Kind::Define | Kind::Session => Box::pin(self.define(ask, within)).await,
            Kind::Query | Kind::Write => self.perform(self.plan_text(ask).await?, within).await,
        }
    }

    /// Inserts rows that have these columns, as `INSERT` would.
    pub async fn insert(
        self: &Arc<Self>,
        cache: &Arc<CacheDef>,
        columns: &[u16],
        mut rows: Batch,
        caller: &Caller,
        within: &mut Transaction,
    ) -> Result<()> {
        let ask = Ask::new(self, "COPY".into(), Vec::new(), caller.clone(), Some(within))?;
        permit_write("COPY FROM", &ask, Some(within))?;
        let (mut columns, count) = (columns.to_vec(), rows.len());
        cache.schema.check_batch(&columns, &rows)?;
        let now = timestamp_at(ask.now_micros as u64);
        self.grid.router().complete(cache, &mut columns, &mut rows, count, now).await?;
        if let Some(&lacking) = cache.schema.key.iter().find(|at| !columns.contains(at)) {
            return if count == 0 { Ok(()) } else { Err(cache.null_in(lacking)) };
        }
        let action = Action::Insert { returning: None, conflict: None };
        let edit = Edit { cache: cache.id, columns, action, is_checked: ask.checks_writes };
        self.insert_all(cache, edit, rows, &ask, within).await
    }

    /// Applies an edit to many rows, away from the I/O thread.
    pub(super) async fn insert_all(
        self: &Arc<Self>,
        cache: &Arc<CacheDef>,
        edit: Edit,
        rows: Batch,
        ask: &Ask,
        within: &mut Transaction,
    ) -> Result<()> {
        let (has_rows, work) = (!rows.is_empty(), Arc::new((self.clone(), cache.clone(), edit, rows)));
        let stage = |transaction| {
            let work = work.clone();
            aside(async move { edits::stage(&work.0, &work.1, &work.2, &work.3, Editor::Caller(&transaction)).await })
        };
        within.run(ask, stage).await.map(|_| within.has_written |= has_rows)
    }

    /// Runs a statement that neither reads nor writes rows.
    pub(super) async fn define(self: &Arc<Self>, ask: Ask, within: Option<&mut Transaction>) -> Result<Outcome> {
        let command = parse::first_word(&ask.text);
        if Kind::of(&ask.text) == Kind::Session {
            return Err(parse::of_session(&command));
        }
        ask.caller.require(Role::Admin, &command)?;
        if ask.as_of != AsOf::Now || within.as_ref().is_some_and(|it| it.is_read_only()) {
            return Err(read_only(&command));
        }
        if let Some(transaction) = &within {
            transaction.check()?;
            if transaction.has_written {
                let message = format!(
                    "{command} takes effect at once, so it cannot follow writes in a transaction; commit first"
                );
                return Err(Error::refused(message).with_state(SqlState::ACTIVE_SQL_TRANSACTION));
            }
        }
        let locked = within.as_ref().map(|it| it.locked_groups()).unwrap_or_default();
        let outcome = aside(change_catalog(self.clone(), ask, locked)).await?;
        within.into_iter().for_each(|transaction| transaction.has_defined = true);
        Ok(outcome)
    }

    pub(super) async fn plan_text(self: &Arc<Self>, mut ask: Ask) -> Result<Run> {
        if ask.parameters.is_empty()
            && !ask.assume_large
            && let Some((shape, parameters)) = literals::lift(&ask.text)
        {
            let text = std::mem::replace(&mut ask.text, shape.into());
            ask.parameters = parameters;
            if let Some(plan) = self.plan_shape(&ask).await
                && let keyed @ Some(_) = plan.keyed(&ask)
            {
                return Ok(Run { plan, keyed, ask });
            }
            (ask.text, ask.parameters) = (text, Vec::new());
        }
        Ok(Run::new(self.plan(&ask, &[]).await?, ask))
    }

    /// Finds the plan for a run, or makes it. Its parameters were declared with these types, if with any.
    pub(super) async fn plan(self: &Arc<Self>, ask: &Ask, declared: &[PgType]) -> Result<Arc<Planned>> {
        let source = source(ask, declared);
        if let Some(plan) = self.plans.get(&source).filter(|plan| !ask.assume_large && plan.holds(self, ask)) {
            return Ok(plan);
        }
        let plan = Box::pin(self.plan_anew(ask, declared)).await?;
        if !ask.assume_large {
            self.plans.keep(source, plan.clone());
        }
        Ok(plan)
    }

    /// The plan of a text whose literals were lifted, if it has a direct form.
    async fn plan_shape(self: &Arc<Self>, ask: &Ask) -> Option<Arc<Planned>> {
        let source = source(ask, &[]);
        match self.shapes.get(&source) {
            Some(known) if known.as_ref().is_none_or(|plan| plan.holds(self, ask)) => known,
            _ => {
                let plan = Box::pin(self.plan_anew(ask, &[])).await.ok().filter(|plan| plan.direct.is_some());
                self.shapes.keep(source, plan.clone());
                plan
            }
        }
    }

    async fn plan_anew(self: &Arc<Self>, ask: &Ask, declared: &[PgType]) -> Result<Arc<Planned>> {
        let (engine, own, declared) = (self.clone(), ask.clone(), declared.to_vec());
        ask.guard(aside(async move { Planned::new(&engine, &own, &declared).map(Arc::new) })).await
    }

    /// Runs a query or a write.
    pub(super) async fn perform(self: &Arc<Self>, mut run: Run, within: Option<&mut Transaction>) -> Result<Outcome> {
        run.permit(within.as_deref())?;
        let Some(transaction) = within else {
            if !run.plan.writes() {
                return self.read(&run).await;
            }
            return match self.write_alone(&run, None).await? {
                Some(outcome) => Ok(outcome),
                None => Box::pin(Transaction::run_alone(self, &run.ask, |it| self.within(&run, it))).await,
            };
        };
        if run.plan.is_apart() {
            return Box::pin(self.read(&run)).await;
        }
        if transaction.is_read_only() {
            run.ask.as_of = transaction.snapshot().await?;
            return Box::pin(self.read(&run)).await.map_err(Error::into_conflict);
        }
        let outcome = transaction.run(&run.ask, |it| self.within(&run, it)).await?;
        transaction.has_written |= outcome.count.is_some_and(|count| count > 0) || !run.plan.emptied.is_empty();
        Ok(outcome)
    }

    /// Commits a client's write under its own id, if a repeat would find that where the first attempt left it.
    pub(super) async fn write_for_client(&self, run: &Run, write: Option<&WriteId>) -> Result<Option<Outcome>> {
        run.permit(None)?;
        if write.is_none() || !run.direct().is_some_and(|(direct, _)| direct.is_repeatable()) {
            return Ok(None);
        }
        self.write_alone(run, write).await
    }

    /// None if it needs a transaction.
    async fn write_alone(&self, run: &Run, client: Option<&WriteId>) -> Result<Option<Outcome>> {
        let Some((direct, keyed)) = run.direct() else { return Ok(None) };
        if run.may_overflow_result() {
            return Ok(None);
        }
        Ok(direct.commit(self, keyed, run.ask.now_micros, client).await?.map(|edited| run.outcome(edited)))
    }

    /// A query that takes no locks.
    async fn read(self: &Arc<Self>, run: &Run) -> Result<Outcome> {
        let Run { plan, ask, .. } = run;
        if let Some((direct, keyed)) = run.direct()
            && let Some(parts) = direct.read(self, keyed, ask.as_of, None).await?
        {
            return Ok(Outcome::of(plan, 0, Rows::all(parts)));
        }
        if let Some(rows) = short::from_partition(self, plan, ask) {
            return Ok(Outcome::of(plan, 0, Rows::all(vec![rows.into()])));
        }
        Box::pin(self.read_widely(plan, ask)).await
    }

    async fn read_widely(self: &Arc<Self>, plan: &Arc<Planned>, ask: &Ask) -> Result<Outcome> {
        if let Some((rows, near)) = short::from_all_nodes(self, plan, ask).await {
            return Ok(Outcome { near, ..Outcome::of(plan, 0, Rows::all(vec![rows.into()])) });
        }
        if ask.is_remote {
            return coordinator::start(self, plan, ask, None).await;
        }
        let (router, here) = (self.grid.router().reading(ask.as_of), Route::Node(self.cluster.id()));
        ask.guard(
            router.retry(here, Policy::READ.running(ask.caller.timeout), |_| coordinator::start(self, plan, ask, None)),
        )
        .await
    }

    /// One attempt at a statement, within a transaction that takes locks.
    async fn within(self: &Arc<Self>, run: &Run, transaction: wasmgrid_client::Transaction) -> Result<Outcome> {
        let outcome = self.work_within(run, transaction).await?;
        if run.may_overflow_result() {
            outcome.check_ranges()?;
        }
        Ok(outcome)
    }

    async fn work_within(self: &Arc<Self>, run: &Run, transaction: wasmgrid_client::Transaction) -> Result<Outcome> {
        let Run { plan, ask, .. } = run;
        match run.direct() {
            Some((direct, keyed)) if plan.writes() => {
                return Ok(run.outcome(direct.stage(self, keyed, ask.now_micros, &transaction).await?));
            }
            Some((direct, keyed)) => {
                if let Some(parts) = direct.read(self, keyed, AsOf::Now, Some(&transaction)).await? {
                    return Ok(Outcome::of(plan, 0, Rows::all(parts)));
                }
            }
            None if !plan.emptied.is_empty() => {
                Box::pin(truncate::stage(self, &plan.emptied, &transaction)).await?;
                return Ok(Outcome::done(plan.command()));
            }
            None => {}
        }
        Box::pin(coordinator::start(self, plan, ask, Some(&transaction))).await
    }
}

impl Run {
    pub fn new(plan: Arc<Planned>, ask: Ask) -> Self {
        Self { keyed: plan.keyed(&ask), plan, ask }
    }

    pub fn direct(&self) -> Option<(&Direct, &Keyed)> {
        self.plan.direct.as_ref().zip(self.keyed.as_ref())
    }

    pub fn permit(&self, within: Option<&Transaction>) -> Result<()> {
        match self.plan.command() {
            command if self.plan.writes() => permit_write(command, &self.ask, within),
            _ if self.plan.locks_rows && self.plan.mode != Mode::Explain => {
                permit_write("FOR UPDATE", &self.ask, within)
            }
            _ => within.map_or(Ok(()), Transaction::check),
        }
    }

    /// Whether it writes, and computes a result that its caller could not be sent. That must show before the commit.
    fn may_overflow_result(&self) -> bool {
        let is_narrow = |column: &ResultColumn| column.table == 0 && !column.ty.kind.holds(i64::MAX);
        !self.ask.is_remote && self.plan.output.described.iter().any(is_narrow) && self.plan.writes()
    }

    fn outcome(&self, edited: Edited) -> Outcome {
        let (count, columns) = (edited.count, &self.plan.output.columns);
        let parts = Vec::from_iter((!edited.returned.is_empty()).then(|| edited.into_chunk(columns).into()));
        Outcome::of(&self.plan, count, Rows::all(parts))
    }
}

fn permit_write(command: &str, ask: &Ask, within: Option<&Transaction>) -> Result<()> {
    ask.caller.require(Role::Writer, command)?;
    if ask.as_of != AsOf::Now || within.is_some_and(Transaction::is_read_only) {
        return Err(read_only(command));
    }
    within.map_or(Ok(()), Transaction::check)
}

fn source(ask: &Ask, declared: &[PgType]) -> Source {
    Source::new(&*ask.text, &ask.parameters).within(&ask.caller.session, declared)
}

async fn change_catalog(engine: Arc<Engine>, ask: Ask, locked: Vec<GroupId>) -> Result<Outcome> {
    let (statement, spelling, parameters) = parse::statement(&ask.text)?;
    if parameters > 0 {
        let message = format!("{} takes no parameters; write the values out", parse::first_word(&ask.text));
        return Err(Error::refused(message).with_state(SqlState::FEATURE_NOT_SUPPORTED));
    }
    crate::define::run(&engine, statement, &spelling, &ask.text, &ask.caller, &locked).await
}
