//! The session's transaction: one that `BEGIN` opened, or the implicit one of the statements that came together.

use pgwire::messages::response::TransactionStatus;
use wasmgrid_expr::Expr;
use wasmgrid_model::{Reservation, Result, SqlState, TransactionId};
use wasmgrid_net::Role;
use wasmgrid_sql::{Statement, Transaction};

use super::Session;
use super::results::Cursor;
use crate::command::{self, Command};
use crate::limits::SAVEPOINTS_MAX;
use crate::settings::Settings;
use crate::{brief, refused, unsupported};

pub struct Block {
    is_explicit: bool,
    has_failed: bool,
    /// Begun by the first statement that needs it.
    pub work: Option<Transaction>,
    /// Counts the statements that may have changed rows, or that failed. The engine cannot undo either.
    pub changes: u64,
    /// Whether work that has been dropped had DDL.
    has_defined: bool,
    /// The last transaction that had a conflict, whose age the next one takes.
    lost: Option<TransactionId>,
    /// The settings after a rollback.
    before: Settings,
    /// Those after a commit, which lack what `SET LOCAL` did.
    pub after: Settings,
    savepoints: Vec<Savepoint>,
}

struct Savepoint {
    name: String,
    changes: u64,
    had_work: bool,
    settings: Settings,
    after: Settings,
    _memory: Reservation,
}

/// A statement for the engine.
pub enum Ask<'a> {
    Text(&'a str),
    Prepared(&'a Statement, Vec<Expr>),
}

impl Block {
    pub fn new(settings: Settings) -> Self {
        let (is_explicit, has_failed, work, changes, has_defined, lost, savepoints) = Default::default();
        let (before, after) = (settings.clone(), settings);
        Self { is_explicit, has_failed, work, changes, has_defined, lost, before, after, savepoints }
    }

    pub fn is_open(&self) -> bool {
        self.is_explicit || self.work.is_some()
    }

    pub fn status(&self) -> TransactionStatus {
        match (self.is_explicit, self.has_failed) {
            (false, _) => TransactionStatus::Idle,
            (true, false) => TransactionStatus::Transaction,
            (true, true) => TransactionStatus::Error,
        }
    }

    /// After a failure, refuses all but the commands that end it. None is a statement of the engine's.
    pub fn admit(&self, command: Option<&Command>) -> Result<()> {
        if self.has_failed && !command.is_some_and(Command::ends_failure) {
            let message = "current transaction is aborted by an earlier error; end it with ROLLBACK";
            return Err(refused(SqlState::IN_FAILED_SQL_TRANSACTION, message));
        }
        Ok(())
    }

    /// Rolls back the engine's part.
    fn drop_work(&mut self) {
        if let Some(work) = self.work.take() {
            self.has_defined |= work.has_defined();
            self.lost = work.lost();
        }
    }

    fn find(&self, name: &str) -> Result<usize> {
        self.require_explicit("a savepoint")?;
        self.savepoints.iter().rposition(|savepoint| savepoint.name == name).ok_or_else(|| {
            refused(SqlState::INVALID_SAVEPOINT_SPECIFICATION, format!("there is no savepoint `{}`", brief(name)))
        })
    }

    fn require_explicit(&self, what: &str) -> Result<()> {
        let outside = || refused(SqlState::NO_ACTIVE_SQL_TRANSACTION, format!("{what} needs a transaction; BEGIN one"));
        if self.is_explicit { Ok(()) } else { Err(outside()) }
    }
}

impl Session {
    /// Runs a statement in the transaction. If it `is_last` of an implicit one that has no other, it needs none.
    pub(super) async fn ask_engine(&mut self, ask: Ask<'_>, is_last: bool) -> Result<Cursor> {
        self.begin_work(is_last);
        self.block.changes += 1;
        let (engine, caller, work) = (&self.seat.port.engine, &self.caller, self.block.work.as_mut());
        let (text, outcome) = match ask {
            Ask::Text(text) => (text, self.wire.unless_gone(Box::pin(engine.run(text, caller, work))).await?),
            Ask::Prepared(statement, parameters) => (
                statement.text(),
                self.wire.unless_gone(Box::pin(engine.execute(statement, parameters, caller, work))).await?,
            ),
        };
        let Block { work, changes, savepoints, .. } = &mut self.block;
        let is_untouched = |work: &Transaction| !work.has_written() && !work.has_defined();
        if !savepoints.is_empty() && (command::is_select(text) || work.as_ref().is_none_or(is_untouched)) {
            *changes -= 1;
        }
        outcome.notices.iter().for_each(|notice| self.notice("NOTICE", SqlState::SUCCESSFUL_COMPLETION, notice));
        Ok(Cursor::of(outcome))
    }

    /// Makes sure that there is `work`, unless one statement is all that is left of an implicit transaction.
    pub(super) fn begin_work(&mut self, is_last: bool) {
        let block = &mut self.block;
        if block.work.is_none() && (block.is_explicit || !is_last || self.settings.is_read_only) {
            let is_read_only = self.settings.is_read_only || self.caller.role == Role::Reader;
            block.work = Some(self.seat.port.engine.begin(is_read_only, block.lost.take()));
        }
    }

    pub(super) fn begin(&mut self, is_read_only: Option<bool>) -> Result<()> {
        if std::mem::replace(&mut self.block.is_explicit, true) {
            self.notice("WARNING", SqlState::ACTIVE_SQL_TRANSACTION, "there is already a transaction in progress");
        }
        let mut settings = self.settings.clone();
        settings.set_read_only(is_read_only.unwrap_or(settings.is_read_only));
        self.change_settings(&settings)
    }

    /// Takes new settings for the rest of the transaction, unless it is too late for them.
    pub(super) fn change_settings(&mut self, settings: &Settings) -> Result<()> {
        let has_begun = self.block.work.is_some() || !self.block.savepoints.is_empty();
        if has_begun && settings.is_read_only != self.settings.is_read_only {
            let message = "READ ONLY and READ WRITE must be set before the transaction's first statement";
            return Err(refused(SqlState::ACTIVE_SQL_TRANSACTION, message));
        }
        self.adopt(settings);
        Ok(())
    }

    /// `COMMIT` or `ROLLBACK`. It gives the one that it was.
    pub(super) async fn end(&mut self, commit: bool, chain: bool) -> Result<&'static str> {
        if chain {
            self.block.require_explicit("AND CHAIN")?;
        } else if !self.block.is_explicit {
            self.notice("WARNING", SqlState::NO_ACTIVE_SQL_TRANSACTION, "there is no transaction in progress");
        }
        let (commit, was_read_only) = (commit && !self.block.has_failed, self.settings.is_read_only);
        if commit {
            self.commit().await?;
        } else {
            self.close_block(false);
        }
        if chain {
            self.begin(Some(was_read_only))?;
        }
        Ok(if commit { "COMMIT" } else { "ROLLBACK" })
    }

    /// Commits, unless `BEGIN` has opened the transaction.
    pub(super) async fn end_implicit(&mut self) -> Result<()> {
        if self.block.is_explicit { Ok(()) } else { self.commit().await }
    }

    pub(super) fn fail_block(&mut self) {
        if !self.block.is_explicit {
            return self.close_block(false);
        }
        self.block.has_failed = true;
        // Nobody need wait for its locks until the client says ROLLBACK.
        if self.block.savepoints.is_empty() {
            self.block.drop_work();
        }
    }

    pub(super) fn savepoint(&mut self, name: &str) -> Result<()> {
        let block = &mut self.block;
        block.require_explicit("a savepoint")?;
        if block.savepoints.len() >= SAVEPOINTS_MAX {
            let message = format!("a transaction has at most {SAVEPOINTS_MAX} savepoints; RELEASE some");
            return Err(refused(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        let mut memory = self.seat.port.cluster.memory().reservation();
        memory.grow((name.len() + 2 * self.settings.bytes()) as u64)?;
        let (changes, had_work, settings, after) =
            (block.changes, block.work.is_some(), self.settings.clone(), block.after.clone());
        block.savepoints.push(Savepoint { name: name.into(), changes, had_work, settings, after, _memory: memory });
        Ok(())
    }

    pub(super) fn release(&mut self, name: &str) -> Result<()> {
        self.block.find(name).map(|at| self.block.savepoints.truncate(at))
    }

    /// The engine undoes all of a transaction or none, so this works where either is right.
    pub(super) fn roll_back_to(&mut self, name: &str) -> Result<()> {
        let at = self.block.find(name)?;
        let Savepoint { changes, had_work, ref settings, ref after, .. } = self.block.savepoints[at];
        let (settings, after) = (settings.clone(), after.clone());
        if changes != self.block.changes {
            if had_work {
                let what = "ROLLBACK TO past a write or a failed statement";
                return Err(unsupported(what, "roll back the whole transaction, or use ON CONFLICT"));
            }
            self.block.drop_work();
            self.portals.clear();
        }
        self.block.savepoints.truncate(at + 1);
        (self.block.has_failed, self.block.changes, self.block.after) = (false, changes, after);
        self.adopt(&settings);
        self.warn_of_ddl(true);
        Ok(())
    }

    async fn commit(&mut self) -> Result<()> {
        self.portals.clear();
        let outcome = match &mut self.block.work {
            Some(work) => Box::pin(work.commit()).await,
            None => Ok(()),
        };
        self.close_block(outcome.is_ok());
        outcome
    }

    fn close_block(&mut self, is_committed: bool) {
        self.portals.clear();
        self.block.drop_work();
        self.warn_of_ddl(!is_committed);
        let block = &mut self.block;
        (block.is_explicit, block.has_failed) = (false, false);
        block.savepoints.clear();
        if !(block.before.is(&block.after) && block.before.is(&self.settings)) {
            let mut settings = if is_committed { &block.after } else { &block.before }.clone();
            settings.between_transactions();
            (block.before, block.after) = (settings.clone(), settings.clone());
            self.adopt(&settings);
        }
    }

    fn warn_of_ddl(&mut self, is_rolled_back: bool) {
        if std::mem::take(&mut self.block.has_defined) && is_rolled_back {
            let message = "CREATE, ALTER and DROP take effect at once, so those of this transaction stay";
            self.notice("WARNING", SqlState::WARNING, message);
        }
    }
}
