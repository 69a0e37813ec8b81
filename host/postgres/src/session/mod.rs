//! A connection that has logged in: takes its messages in order, and answers each.

mod batch;
mod block;
mod commands;
mod copy;
mod extended;
mod results;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use foldhash::HashMap;
use pgwire::messages::PgWireFrontendMessage as Frontend;
use pgwire::messages::response::{ReadyForQuery, TransactionStatus};
use pgwire::messages::startup::{BackendKeyData, ParameterStatus, SecretKey};
use tokio_util::sync::CancellationToken;
use wasmgrid_model::{Error, Result, SqlState};
use wasmgrid_net::Role;
use wasmgrid_sql::Caller;

use self::batch::Batch;
use self::block::Block;
use self::extended::{Portal, Prepared};
use self::results::{Cursor, Formats};
use crate::command::{self, Command};
use crate::port::Seat;
use crate::refused;
use crate::settings::Settings;
use crate::wire::Wire;

pub struct Session {
    wire: Wire,
    seat: Seat,
    /// Follows `settings`.
    caller: Caller,
    settings: Settings,
    /// What `RESET` goes back to.
    initial: Settings,
    /// What the client has been told.
    told: Option<Settings>,
    block: Block,
    statements: HashMap<String, Arc<Prepared>>,
    portals: Vec<Portal>,
    batch: Option<Batch>,
    /// After an error in the extended protocol, messages are dropped up to the next Sync.
    is_skipping: bool,
}

impl Session {
    pub fn new(wire: Wire, seat: Seat, role: Role, settings: Settings) -> Self {
        let mut session = Self {
            wire,
            seat,
            caller: Caller::new(role),
            settings: settings.clone(),
            initial: settings.clone(),
            told: None,
            block: Block::new(settings),
            statements: HashMap::default(),
            portals: Vec::new(),
            batch: None,
            is_skipping: false,
        };
        session.follow_settings();
        session.renew_cancel();
        session
    }

    /// Serves the client until either side ends the connection. What it has not committed is then rolled back.
    pub async fn run(mut self: Box<Self>) {
        let remote = self.seat.remote.clone();
        let cause = tokio::select! {
            biased;
            cause = remote.ended() => cause,
            outcome = self.serve() => outcome.err(),
        };
        self.forget_batch();
        self.into_wire().close(cause).await;
    }

    fn into_wire(self) -> Wire {
        self.wire
    }

    async fn serve(&mut self) -> Result<()> {
        let key = self.seat.key;
        self.wire.send(BackendKeyData::new((key >> 32) as i32, SecretKey::I32(key as i32)));
        self.ready().await?;
        loop {
            let tag = self.await_message().await?;
            let mut outcome = match self.wire.receive().await {
                Ok(Frontend::Terminate(_)) => return Ok(()),
                Ok(Frontend::Sync(_)) => self.sync().await,
                _ if self.is_skipping && !self.wire.is_broken => continue,
                Ok(message) => self.answer(message).await,
                Err(error) => Err(error),
            };
            if outcome.is_ok() && self.wire.is_full() {
                outcome = self.flush().await;
            }
            let is_last = matches!(tag, b'S' | b'Q');
            match outcome {
                Err(error) if self.wire.is_broken => return Err(error),
                Err(error) => self.fail(error, is_last).await?,
                Ok(()) => {}
            }
            if is_last {
                self.ready().await?;
            }
        }
    }

    /// Gives the type of the next message. While there is none, the session is idle.
    async fn await_message(&mut self) -> Result<u8> {
        if let Some(tag) = self.wire.next_tag() {
            return Ok(tag);
        }
        self.seat.remote.is_busy.store(false, Relaxed);
        let (limit, state) = match self.block.is_open() {
            true => (self.settings.idle_in_transaction_timeout, SqlState::IDLE_IN_TRANSACTION_SESSION_TIMEOUT),
            false => (self.settings.idle_timeout, SqlState::IDLE_SESSION_TIMEOUT),
        };
        let tag = match limit {
            None => self.wire.peek().await?,
            Some(limit) => tokio::time::timeout(limit, self.wire.peek())
                .await
                .map_err(|_| refused(state, format!("the connection was idle past its limit of {limit:?}")))??,
        };
        if self.caller.cancel.is_cancelled() {
            self.renew_cancel();
        }
        self.seat.remote.is_busy.store(true, Relaxed);
        self.seat.remote.is_in_transaction.store(true, Relaxed);
        Ok(tag)
    }

    async fn answer(&mut self, message: Frontend) -> Result<()> {
        match message {
            Frontend::Parse(parse) => self.parse(parse).await,
            Frontend::Bind(bind) => self.bind(bind),
            Frontend::Describe(describe) => self.describe(describe),
            Frontend::Execute(execute) => self.execute(execute).await,
            Frontend::Close(close) => self.run_batch().await.and_then(|()| self.close(close)),
            Frontend::Query(query) => self.query(&query.query).await,
            Frontend::Flush(_) => self.flush().await,
            // The rest of a COPY that has failed.
            Frontend::CopyData(_) | Frontend::CopyDone(_) | Frontend::CopyFail(_) => Ok(()),
            _ => Err(self.wire.violated("a message is not one that a client sends after its login")),
        }
    }

    /// The simple protocol. Its statements are one transaction, unless they say otherwise.
    async fn query(&mut self, text: &str) -> Result<()> {
        self.run_batch().await?;
        self.statements.remove("");
        self.portals.retain(|portal| !portal.name.is_empty());
        let mut statements = command::statements(text);
        let mut next = statements.next().or(Some(""));
        while let Some(text) = next {
            next = statements.next();
            let started = self.start();
            let outcome = self.simple_statement(text, next.is_none()).await;
            self.observe(started, outcome.is_ok());
            outcome?;
            if self.wire.is_full() {
                self.wire.flush().await?;
            }
            tokio::task::consume_budget().await;
        }
        self.end_implicit().await
    }

    async fn simple_statement(&mut self, text: &str, is_last: bool) -> Result<()> {
        let command = Command::parse(text)?;
        self.block.admit(command.as_ref())?;
        let cursor = match command {
            Some(command) => self.command(&command, &[], is_last).await?,
            None => Some(self.ask_engine(block::Ask::Text(text), is_last).await?),
        };
        let Some(mut cursor): Option<Cursor> = cursor else { return Ok(()) };
        if !cursor.columns.is_empty() {
            self.describe_rows(&cursor.columns, &Formats::TEXT);
        }
        self.send_result(&mut cursor, &Formats::TEXT, u64::MAX).await
    }

    async fn sync(&mut self) -> Result<()> {
        self.is_skipping = false;
        self.run_batch().await?;
        self.end_implicit().await
    }

    async fn flush(&mut self) -> Result<()> {
        self.run_batch().await?;
        self.wire.flush().await
    }

    /// Tells the client of an error, which its transaction does not survive.
    async fn fail(&mut self, error: Error, is_last: bool) -> Result<()> {
        // What came before it has to have happened, or else failed first.
        let mut error = self.run_batch().await.err().unwrap_or(error);
        if self.caller.cancel.is_cancelled() {
            self.renew_cancel();
            if error.state() == SqlState::QUERY_CANCELED {
                error = cancelled();
            }
        }
        self.wire.send_error("ERROR", &error);
        self.fail_block();
        self.is_skipping = !is_last;
        if is_last { Ok(()) } else { self.wire.flush().await }
    }

    async fn ready(&mut self) -> Result<()> {
        if self.told.as_ref().is_none_or(|told| !told.is(&self.settings)) {
            let told = self.told.replace(self.settings.clone());
            for (name, value) in self.settings.reported() {
                if told.as_ref().is_none_or(|told| told.get(name) != Ok(value)) {
                    self.wire.send(ParameterStatus::new(name.into(), value.into()));
                }
            }
        }
        let status = self.block.status();
        let is_in_transaction = !matches!(status, TransactionStatus::Idle) || self.wire.next_tag().is_some();
        self.wire.send(ReadyForQuery::new(status));
        self.wire.flush().await?;
        self.seat.remote.is_in_transaction.store(is_in_transaction, Relaxed);
        Ok(())
    }

    fn notice(&mut self, level: &str, state: SqlState, message: &str) {
        if self.settings.shows(level) {
            self.wire.send_notice(level, state, message);
        }
    }

    fn adopt(&mut self, settings: &Settings) {
        if !self.settings.is(settings) {
            self.settings = settings.clone();
            self.follow_settings();
        }
    }

    fn follow_settings(&mut self) {
        let Self { caller, settings, .. } = self;
        caller.session = Arc::new(settings.session.clone());
        caller.timeout = settings.statement_timeout.unwrap_or(Caller::TIMEOUT_MAX).min(Caller::TIMEOUT_MAX);
        // PostgreSQL would spill to disk, so a low `work_mem` must not fail a query.
        caller.memory_bytes = settings.work_bytes.max(Caller::new(caller.role).memory_bytes);
    }

    fn renew_cancel(&mut self) {
        self.caller.cancel = CancellationToken::new();
        *self.seat.remote.cancel.lock() = self.caller.cancel.clone();
    }

    /// The time, if the node counts statements.
    fn start(&self) -> Option<Instant> {
        self.seat.port.observer.as_ref().map(|_| Instant::now())
    }

    fn observe(&self, started: Option<Instant>, succeeded: bool) {
        if let Some((observer, started)) = self.seat.port.observer.as_ref().zip(started) {
            observer(started.elapsed(), succeeded);
        }
    }
}

fn cancelled() -> Error {
    Error::job_failed("canceling statement due to user request").with_state(SqlState::QUERY_CANCELED)
}
