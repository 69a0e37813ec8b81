//! Who runs a statement, and one run of it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use wasmgrid_client::Query;
use wasmgrid_expr::{Expr, Session};
use wasmgrid_model::{Error, Result, SqlState};
use wasmgrid_net::Role;
use wasmgrid_net::message::AsOf;

use super::Engine;
use super::Transaction;
use crate::exec::now_micros;

/// A statement's parameters, which travel to all its nodes.
const PARAMETER_BYTES_MAX: usize = 16 << 20;

/// Who runs a statement, and within what limits.
#[derive(Clone)]
pub struct Caller {
    /// What it may do.
    pub role: Role,
    /// Its user, time zone and settings.
    pub session: Arc<Session>,
    /// How long a statement may work, apart from waiting for its reader.
    pub timeout: Duration,
    /// The memory that a statement may take on each node.
    pub memory_bytes: u64,
    /// Stops a statement, unless it is committing. One whose future is dropped instead may commit unseen.
    pub cancel: CancellationToken,
}

/// One run of a statement.
#[derive(Clone)]
pub struct Ask {
    pub text: Arc<str>,
    pub parameters: Vec<Expr>,
    pub caller: Caller,
    pub as_of: AsOf,
    /// When its transaction began, which is `now()`.
    pub now_micros: i64,
    pub started: Instant,
    /// Whether a write looks for taken keys and orphans, or the commit follows at once and does.
    pub checks_writes: bool,
    pub assume_large: bool,
    /// Whether a client of the grid's own protocol asks, which repeats what fails.
    pub is_remote: bool,
}

impl Caller {
    /// The longest time limit.
    pub const TIMEOUT_MAX: Duration = Duration::from_secs(24 * 3600);

    /// One with the default session and limits.
    pub fn new(role: Role) -> Self {
        Self::in_session(role, Arc::default())
    }

    pub(super) fn in_session(role: Role, session: Arc<Session>) -> Self {
        let (timeout, memory_bytes) = (Query::TIMEOUT_DEFAULT, Query::MEMORY_BYTES_DEFAULT);
        Self { role, session, timeout, memory_bytes, cancel: CancellationToken::new() }
    }

    /// Refuses a command unless it has this role, or a higher.
    pub(crate) fn require(&self, needed: Role, command: &str) -> Result<()> {
        if self.role >= needed {
            return Ok(());
        }
        let message = format!(
            "{command} is not allowed with the role {}; connect with {needed}.pem, or as a user with the role {needed}",
            self.role
        );
        Err(Error::refused(message).with_state(SqlState::INSUFFICIENT_PRIVILEGE))
    }
}

impl Engine {
    /// What `now()` gives: the cluster's time, by which rows expire, once this node knows it.
    pub(super) fn now_micros(&self) -> i64 {
        self.cluster.time().unwrap_or_else(|_| now_micros())
    }
}

impl Ask {
    pub fn new(
        engine: &Engine,
        text: Arc<str>,
        parameters: Vec<Expr>,
        caller: Caller,
        within: Option<&Transaction>,
    ) -> Result<Self> {
        let limit = caller.timeout;
        if limit.is_zero() || limit > Caller::TIMEOUT_MAX {
            return Err(Error::refused(format!("a query's time limit is above 0 and at most 24 hours, not {limit:?}")));
        }
        let ask = Self {
            text,
            parameters,
            caller,
            as_of: AsOf::Now,
            now_micros: within.map_or_else(|| engine.now_micros(), Transaction::began_micros),
            started: Instant::now(),
            checks_writes: within.is_some_and(Transaction::checks_writes),
            assume_large: false,
            is_remote: false,
        };
        if ask.parameter_bytes() > PARAMETER_BYTES_MAX {
            let message = format!("a query's parameters take at most {} MiB", PARAMETER_BYTES_MAX >> 20);
            return Err(Error::refused(message).with_state(SqlState::PROGRAM_LIMIT_EXCEEDED));
        }
        Ok(ask)
    }

    pub fn parameter_bytes(&self) -> usize {
        self.parameters.iter().map(|it| if let Expr::Constant(value, _) = it { value.bytes() } else { 0 }).sum()
    }

    /// Does some of its work, unless it is cancelled or out of time first.
    pub async fn guard<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            outcome = work => outcome,
            () = self.caller.cancel.cancelled() => Err(cancelled()),
            () = sleep_until(self.started + self.caller.timeout) => Err(self.out_of_time()),
        }
    }

    pub fn out_of_time(&self) -> Error {
        let setting = if self.is_remote { "--timeout" } else { "statement_timeout" };
        Error::job_failed(format!("the query ran past its time limit of {:?}; raise {setting}", self.caller.timeout))
            .with_state(SqlState::QUERY_CANCELED)
    }
}

pub fn cancelled() -> Error {
    Error::job_failed("the statement was cancelled").with_state(SqlState::QUERY_CANCELED)
}
