//! Runs statements one after another, and keeps the transaction that `BEGIN` opens.

use anyhow::{Result, bail};
use futures::TryStreamExt;
use serde_json::json;
use wasmgrid_client::{Grid, OpenTransaction, Query, Role, Snapshot};
use wasmgrid_model::Error;
use wasmgrid_model::lexer::{Kind, tokens};

use super::Limits;
use crate::export::Destination;
use crate::output::{count, note};
use crate::session::Session;
use crate::signal::stop_requested;

pub struct Console<'a> {
    grid: Grid,
    role: Role,
    limits: Limits,
    session: &'a Session,
    open: Option<Open>,
    /// Whether the transaction has changed the catalog.
    has_defined: bool,
}

enum Open {
    Writing(OpenTransaction),
    Reading(Snapshot),
    /// It has been rolled back, and what follows in it must not run by itself.
    Failed,
}

/// What a statement did.
pub enum Done {
    Rows(usize),
    Changed(String, u64),
    Command(String),
}

enum Control {
    Begin { read_only: bool },
    Commit,
    Rollback,
}

impl<'a> Console<'a> {
    pub async fn connect(limits: Limits, session: &'a Session) -> Result<Self> {
        let (grid, role) = (session.connect().await?, session.cluster()?.1.role());
        Ok(Self { grid, role, limits, session, open: None, has_defined: false })
    }

    pub fn grid(&self) -> &Grid {
        &self.grid
    }

    pub fn is_in_transaction(&self) -> bool {
        self.open.is_some()
    }

    /// Runs one statement, and writes its rows as they come. Ctrl-C stops it.
    pub async fn run(&mut self, text: &str, values: &[Option<&str>], destination: &Destination) -> Result<Done> {
        if let Some(control) = Control::of(text) {
            return self.control(control).await.map(|command| Done::Command(command.into()));
        }
        let query = match &self.open {
            None => self.grid.sql(text),
            Some(Open::Writing(transaction)) => transaction.sql(text),
            Some(Open::Reading(snapshot)) => snapshot.sql(text),
            Some(Open::Failed) => bail!("the transaction has failed, and is rolled back; end it with ROLLBACK"),
        };
        let query = values.iter().copied().fold(self.limits.apply(query), Query::bind);
        let stopped = match (Kind::of(text), &self.open) {
            (Kind::Write | Kind::Call, None) | (Kind::Define, _) => {
                "interrupted; the statement may or may not have been applied"
            }
            _ => "interrupted; the query was stopped",
        };
        let done = tokio::select! {
            biased;
            () = stop_requested()? => Err(Error::job_failed(stopped).into()),
            done = print(query, destination, self.session) => done,
        };
        self.has_defined |= done.is_ok() && self.open.is_some() && Kind::of(text) == Kind::Define;
        if done.is_err() && self.open.is_some() {
            self.roll_back().await;
            self.open = Some(Open::Failed);
        }
        done
    }

    /// Ends the transaction, and frees its locks at once.
    pub async fn roll_back(&mut self) {
        if let Some(Open::Writing(transaction)) = self.open.take() {
            // Whatever it says, nothing is committed.
            let _ = transaction.rollback().await;
        }
        if std::mem::take(&mut self.has_defined) {
            note("The transaction's changes to the catalog stay, as they took effect at once.");
        }
    }

    async fn control(&mut self, control: Control) -> Result<&'static str> {
        match (control, self.open.take()) {
            (Control::Begin { read_only }, None) => {
                self.open = Some(match read_only || self.role < Role::Writer {
                    true => Open::Reading(self.grid.snapshot().await?),
                    false => Open::Writing(self.grid.begin()),
                });
                Ok("BEGIN")
            }
            (Control::Begin { .. }, open) => {
                self.open = open;
                note("A transaction is open already.");
                Ok("BEGIN")
            }
            (Control::Commit, Some(Open::Failed)) => bail!("the transaction had failed, so nothing was committed"),
            (Control::Commit, open) => {
                self.has_defined = false;
                if let Some(Open::Writing(transaction)) = open {
                    transaction.commit().await?;
                }
                Ok("COMMIT")
            }
            (Control::Rollback, open) => {
                self.open = open;
                self.roll_back().await;
                Ok("ROLLBACK")
            }
        }
    }
}

impl Done {
    /// Tells a program. The rows of a query have done that.
    pub fn report(self, session: &Session) -> Result<()> {
        if let Self::Changed(command, rows) = self {
            let mut output = session.output(["command", "rows"]);
            output.row(&[json!(command), json!(rows)])?;
            output.finish()?;
        }
        Ok(())
    }

    /// For a person.
    pub fn describe(&self) -> String {
        match self {
            Self::Rows(rows) => count(*rows, "row"),
            Self::Changed(command, rows) => format!("{command} of {}", count(*rows, "row")),
            Self::Command(command) => command.clone(),
        }
    }
}

impl Control {
    /// None for any other statement, and for forms such as `ROLLBACK TO`, which the cluster refuses.
    fn of(text: &str) -> Option<Self> {
        const MODES: &str =
            "isolation level serializable repeatable read committed uncommitted write only not deferrable ,";
        if Kind::of(text) != Kind::Session {
            return None;
        }
        let words = tokens(text).map(|token| token.text.to_ascii_lowercase());
        let words: Vec<_> = words.filter(|word| !matches!(&**word, "work" | "transaction" | ";")).collect();
        match (&*words[0], &words[1..]) {
            ("begin" | "start", modes) if modes.iter().all(|word| MODES.split(' ').any(|mode| mode == word)) => {
                Some(Self::Begin { read_only: modes.iter().any(|word| word == "only") })
            }
            ("commit" | "end", []) => Some(Self::Commit),
            ("rollback" | "abort", []) => Some(Self::Rollback),
            _ => None,
        }
    }
}

async fn print(query: Query, destination: &Destination, session: &Session) -> Result<Done> {
    let mut parts = query.stream().await?;
    parts.notices().iter().for_each(note);
    if parts.columns().is_empty() {
        let command = parts.command().to_owned();
        return Ok(parts.rows_changed().map_or(Done::Command(command.clone()), |rows| Done::Changed(command, rows)));
    }
    let (mut out, mut rows) = (destination.open(session, parts.columns())?, 0);
    while let Some(part) = parts.try_next().await? {
        rows += part.len();
        out.batch(part.batch())?;
    }
    out.finish().map(|()| Done::Rows(rows))
}
