//! A transaction as SQL runs it: of one statement, or of several from `BEGIN` on.

use std::sync::Arc;

use wasmgrid_client::{Grid, OpenTransaction};
use wasmgrid_model::{Error, ErrorKind, GroupId, Result, SqlState, TransactionId};
use wasmgrid_net::message::{AsOf, CallId, Lent, Stay};
use wasmgrid_routing::{Attempts, Router};

use super::Engine;
use super::ask::Ask;

/// A transaction that lasts until it is committed or dropped. Once a statement has failed, it can only be dropped.
pub struct Transaction {
    grid: Grid,
    id: TransactionId,
    began_micros: i64,
    reach: Reach,
    failure: Option<Error>,
    is_fresh: bool,
    checks_writes: bool,
    pub(super) has_written: bool,
    pub(super) has_defined: bool,
}

/// Each is taken by the first statement that needs it.
enum Reach {
    Snapshot(Option<Router>),
    Locks(Option<OpenTransaction>),
}

impl Engine {
    /// Begins a transaction, with no round trip. One that is read-only reads one snapshot, and takes no locks.
    /// It takes the age of one that was lost, so that a caller who tries again wins in the end.
    pub fn begin(self: &Arc<Self>, read_only: bool, after: Option<TransactionId>) -> Transaction {
        let began_micros = self.now_micros();
        let id = after.map_or_else(|| TransactionId::new(began_micros as u64, CallId::random().0), TransactionId::next);
        let reach = if read_only { Reach::Snapshot(None) } else { Reach::Locks(None) };
        Transaction::new(self, TransactionId { interactive: true, ..id }, began_micros, reach)
    }
}

impl Transaction {
    fn new(engine: &Engine, id: TransactionId, began_micros: i64, reach: Reach) -> Self {
        let (grid, has_written, has_defined) = (engine.grid.clone(), false, false);
        Self {
            grid,
            id,
            began_micros,
            reach,
            failure: None,
            is_fresh: true,
            checks_writes: true,
            has_written,
            has_defined,
        }
    }

    /// Goes on with a client's transaction, for one statement.
    pub(super) fn borrow(engine: &Engine, lent: Lent) -> Result<Self> {
        let (id, has_written) = (lent.id, lent.stays.iter().any(|stay| stay.written));
        let reach = Reach::Locks(Some(engine.grid.borrow(lent)?));
        Ok(Self { is_fresh: false, has_written, ..Self::new(engine, id, id.began as i64, reach) })
    }

    pub(super) async fn give_back(self) -> Result<Vec<Stay>> {
        if let Reach::Locks(Some(open)) = self.reach { open.give_back().await } else { Ok(Vec::new()) }
    }

    /// Leaves taken keys and orphans for the commit to find. That is quicker, and as good if no user acts in between.
    pub fn checked_at_commit(self) -> Self {
        Self { checks_writes: false, ..self }
    }

    /// Commits it.
    pub async fn commit(&mut self) -> Result<()> {
        self.check()?;
        let open = if let Reach::Locks(open) = &mut self.reach { open.take() } else { None };
        let outcome = if let Some(open) = open { open.commit().await } else { Ok(()) };
        self.failure = Some(outcome.clone().err().unwrap_or_else(|| Error::refused("the transaction has ended")));
        outcome
    }

    /// Whether it has written or removed any row.
    pub fn has_written(&self) -> bool {
        self.has_written
    }

    /// Whether it has changed the catalog, which no rollback undoes.
    pub fn has_defined(&self) -> bool {
        self.has_defined
    }

    /// Whether no statement has read or written in it.
    pub fn is_fresh(&self) -> bool {
        self.is_fresh
    }

    /// What the next transaction should be begun `after`, if this one has had a conflict.
    pub fn lost(&self) -> Option<TransactionId> {
        self.failure.as_ref().filter(|error| error.kind() == ErrorKind::Conflict).map(|_| self.id)
    }

    pub(super) fn began_micros(&self) -> i64 {
        self.began_micros
    }

    pub(super) fn checks_writes(&self) -> bool {
        self.checks_writes
    }

    pub(super) fn is_read_only(&self) -> bool {
        matches!(self.reach, Reach::Snapshot(_))
    }

    /// The groups in which it has locks.
    pub(super) fn locked_groups(&self) -> Vec<GroupId> {
        if let Reach::Locks(Some(open)) = &self.reach { open.groups() } else { Vec::new() }
    }

    /// Fails if it has.
    pub(super) fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// The moment of a read-only one.
    pub(super) async fn snapshot(&mut self) -> Result<AsOf> {
        self.is_fresh = false;
        match &mut self.reach {
            Reach::Snapshot(Some(router)) => Ok(router.as_of()),
            Reach::Snapshot(none) => Ok(none.insert(self.grid.router().at_lasting_snapshot().await?).as_of()),
            Reach::Locks(_) => Ok(AsOf::Now),
        }
    }

    /// Does a statement's work. If that is its first, nobody has seen anything of it, so it starts over after a conflict.
    pub(super) async fn run<T, F>(&mut self, ask: &Ask, work: impl Fn(wasmgrid_client::Transaction) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut attempts = Attempts::new(0, 0, self.grid.timeout());
        let outcome = loop {
            match self.attempt(ask, &work).await {
                Err(error) if error.kind() == ErrorKind::Conflict && self.is_fresh => {
                    if let Err(error) = Box::pin(ask.guard(attempts.lost(error))).await {
                        break Err(error);
                    }
                    self.id = self.id.next();
                }
                outcome => break outcome,
            }
        };
        (self.is_fresh, self.failure) = (false, outcome.as_ref().err().cloned());
        outcome
    }

    /// Does a statement's work as a transaction of its own, until that commits.
    pub(super) async fn run_alone<T, F>(
        engine: &Engine,
        ask: &Ask,
        work: impl Fn(wasmgrid_client::Transaction) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut attempts = Attempts::new(CallId::random().0, ask.now_micros as u64, engine.grid.timeout());
        loop {
            let mut own = Self::new(engine, attempts.id(), ask.now_micros, Reach::Locks(None));
            let outcome = match own.attempt(ask, &work).await {
                Ok(value) => own.commit().await.map(|()| value),
                failed => failed,
            };
            match outcome {
                Err(error) if error.kind() == ErrorKind::Conflict => ask.guard(attempts.lost(error)).await?,
                outcome => return outcome,
            }
        }
    }

    /// After a failure it has no locks.
    async fn attempt<T, F>(&mut self, ask: &Ask, work: &impl Fn(wasmgrid_client::Transaction) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let Reach::Locks(slot) = &mut self.reach else { return Err(read_only("a write")) };
        let open = slot.take().unwrap_or_else(|| self.grid.attempt(self.id));
        let activity = open.activity().map_err(|it| it.with_state(SqlState::IDLE_IN_TRANSACTION_SESSION_TIMEOUT))?;
        let error = match ask.guard(work(wasmgrid_client::Transaction::clone(&open))).await {
            Ok(value) => {
                *slot = Some(open);
                return Ok(value);
            }
            Err(error) => error.into_conflict(),
        };
        drop(activity);
        if error.kind() == ErrorKind::Conflict || error.state() == SqlState::QUERY_CANCELED {
            return Err(error);
        }
        // The error counts only if all that the statement read stood together.
        Err(Box::pin(open.rollback()).await.err().filter(|lost| lost.kind() == ErrorKind::Conflict).unwrap_or(error))
    }
}

pub fn read_only(command: &str) -> Error {
    Error::refused(format!("{command} cannot run in a read-only transaction or on a snapshot"))
        .with_state(SqlState::READ_ONLY_SQL_TRANSACTION)
}
