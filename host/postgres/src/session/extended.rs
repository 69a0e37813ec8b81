//! The extended protocol: prepared statements, and the portals that run them.

use std::sync::Arc;

use pgwire::messages::data::{NoData, ParameterDescription};
use pgwire::messages::extendedquery::{
    Bind, BindComplete, Close, CloseComplete, Describe, Execute, Parse, ParseComplete,
};
use wasmgrid_expr::{Expr, PgKind, PgType, ResultColumn};
use wasmgrid_model::{Reservation, Result, SqlState, count};
use wasmgrid_sql::Statement;

use super::block::Ask;
use super::results::{Cursor, Formats};
use super::{Session, commands};
use crate::command::{self, Command};
use crate::limits::{PORTALS_MAX, STATEMENTS_MAX};
use crate::{brief, refused, unsupported, value};

/// The types that say that the server is to choose.
const NO_TYPE: [u32; 2] = [0, 705];
/// A portal whose parameters take no more is counted as part of its connection.
pub const SMALL_BYTES: usize = 512;

pub struct Prepared {
    body: Body,
    /// As the client gave them.
    oids: Vec<u32>,
    parameters: Vec<PgType>,
    columns: Arc<[ResultColumn]>,
    _memory: Reservation,
}

enum Body {
    Engine(Arc<Statement>),
    Session(Command),
}

/// A prepared statement with its parameters. It lasts at most as long as its transaction.
pub struct Portal {
    pub name: String,
    prepared: Arc<Prepared>,
    formats: Formats,
    /// Taken when it runs.
    parameters: Option<Vec<Expr>>,
    cursor: Option<Cursor>,
    /// For parameters that are large, and then for the rows that wait.
    memory: Option<Reservation>,
}

impl Body {
    fn command(&self) -> Option<&Command> {
        if let Self::Session(command) = self { Some(command) } else { None }
    }
}

impl Session {
    pub(super) async fn parse(&mut self, Parse { name, query, type_oids, .. }: Parse) -> Result<()> {
        let name = name.unwrap_or_default();
        let old = if name.is_empty() { self.statements.remove("") } else { None };
        if self.statements.contains_key(&name) {
            let message = format!("prepared statement \"{}\" already exists", brief(&name));
            return Err(refused(SqlState::DUPLICATE_PREPARED_STATEMENT, message));
        }
        if !name.is_empty() && self.statements.len() >= STATEMENTS_MAX {
            let message = format!("a connection has at most {STATEMENTS_MAX} prepared statements; close some");
            return Err(refused(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        let mut statements = command::statements(&query);
        let text = statements.next().unwrap_or_default();
        if statements.next().is_some() {
            return Err(refused(SqlState::SYNTAX_ERROR, "a prepared statement is one statement; send each by itself"));
        }
        // Some drivers parse each row of a batch.
        let is_again = |old: &Arc<Prepared>| matches!(&old.body, Body::Engine(it) if self.is_batching(it) && it.text() == text && old.oids == type_oids);
        let prepared = match old.filter(is_again) {
            Some(old) => old,
            None => Arc::new(self.prepare(text, type_oids, name.len()).await?),
        };
        self.statements.insert(name, prepared);
        self.wire.send(ParseComplete::new());
        Ok(())
    }

    async fn prepare(&mut self, text: &str, oids: Vec<u32>, name_bytes: usize) -> Result<Prepared> {
        /// About what a plan takes, for each byte of its text and besides.
        const PLAN_BYTES: (usize, usize) = (32, 2 << 10);
        self.run_batch().await?;
        let command = Command::parse(text)?;
        self.block.admit(command.as_ref())?;
        let given = |&oid: &u32| match PgType::from_oid(oid) {
            None if !NO_TYPE.contains(&oid) => {
                Err(unsupported(&format!("a parameter of type {oid}"), "send it as text"))
            }
            ty => Ok(ty),
        };
        let given = oids.iter().map(given).collect::<Result<Vec<_>>>()?;
        let (parameters, columns, body) = match command {
            Some(command) => {
                let ty = |at| given.get(at).copied().flatten().unwrap_or(PgKind::Text.into());
                (
                    (0..command.parameters().max(given.len())).map(ty).collect(),
                    commands::columns(&command),
                    Body::Session(command),
                )
            }
            None => {
                let statement =
                    self.wire.unless_gone(Box::pin(self.seat.port.engine.prepare(text, &given, &self.caller))).await?;
                (statement.parameters().to_vec(), statement.columns().clone(), Body::Engine(statement))
            }
        };
        let bytes = PLAN_BYTES.0 * (text.len() + oids.len()) + PLAN_BYTES.1 + name_bytes + 256 * columns.len();
        Ok(Prepared { body, oids, parameters, columns, _memory: self.reserve(bytes)? })
    }

    pub(super) fn bind(&mut self, bind: Bind) -> Result<()> {
        let prepared = self.prepared(bind.statement_name.as_deref().unwrap_or_default())?.clone();
        self.block.admit(prepared.body.command())?;
        let name = bind.portal_name.unwrap_or_default();
        self.make_room_for_portal(&name)?;
        let (wanted, given) = (prepared.parameters.len(), bind.parameters.len());
        if wanted != given {
            let message = format!("the statement takes {}, but got {given}", count(wanted, "parameter"));
            return Err(refused(SqlState::PROTOCOL_VIOLATION, message));
        }
        // An array's elements grow the most.
        let weight = |(bytes, ty): (&Option<bytes::Bytes>, &PgType)| {
            size_of::<Expr>() + bytes.as_ref().map_or(0, |it| it.len() * if ty.is_array { 32 } else { 1 })
        };
        let bytes = name.len() + bind.parameters.iter().zip(&prepared.parameters).map(weight).sum::<usize>();
        let memory = (bytes > SMALL_BYTES).then(|| self.reserve(bytes)).transpose()?;
        let (codes, zone) = (Formats::new(bind.parameter_format_codes, given)?, self.settings.session.zone);
        let mut parameters = Vec::with_capacity(given);
        for (at, (bytes, ty)) in bind.parameters.iter().zip(&prepared.parameters).enumerate() {
            let value = value::read(bytes.as_deref(), codes.is_binary(at), *ty, zone);
            parameters.push(value.map_err(|error| error.context(format_args!("parameter ${}", at + 1)))?);
        }
        let formats = Formats::new(bind.result_column_format_codes, prepared.columns.len())?;
        self.portals.push(Portal { name, prepared, formats, parameters: Some(parameters), cursor: None, memory });
        self.wire.send(BindComplete::new());
        Ok(())
    }

    pub(super) fn describe(&mut self, Describe { target_type, name, .. }: Describe) -> Result<()> {
        let name = name.unwrap_or_default();
        let portal = self.is_portal(target_type)?.then(|| self.take_portal(&name)).transpose()?;
        let prepared = portal.as_ref().map_or_else(|| self.prepared(&name), |it| Ok(&it.prepared))?.clone();
        if portal.is_none() {
            self.wire.send(ParameterDescription::new(prepared.parameters.iter().map(|ty| ty.oid()).collect()));
        }
        match (&*prepared.columns, &portal) {
            ([], _) => self.wire.send(NoData::new()),
            (columns, Some(portal)) => self.describe_rows(columns, &portal.formats),
            (columns, None) => self.describe_rows(columns, &Formats::TEXT),
        }
        self.portals.extend(portal);
        Ok(())
    }

    pub(super) async fn execute(&mut self, Execute { name, max_rows, .. }: Execute) -> Result<()> {
        let mut portal = self.take_portal(name.as_deref().unwrap_or_default())?;
        self.block.admit(portal.prepared.body.command())?;
        // A client that waits for the answer has sent a Sync or a Flush.
        let is_last = !self.block.is_open() && self.wire.peek().await? == b'S';
        let (started, limit) = (self.start(), if max_rows > 0 { max_rows as u64 } else { u64::MAX });
        let outcome = self.run_portal(&mut portal, limit, is_last).await;
        self.observe(started, outcome.is_ok());
        outcome?;
        if let Some(cursor) = portal.cursor.as_ref().filter(|_| !is_last && limit < u64::MAX) {
            portal.memory = Some(self.reserve(portal.name.len() + cursor.bytes())?);
        }
        self.portals.push(portal);
        Ok(())
    }

    async fn run_portal(&mut self, portal: &mut Portal, limit: u64, is_last: bool) -> Result<()> {
        match (portal.parameters.take(), &portal.prepared.body) {
            (Some(parameters), Body::Engine(statement)) if self.suits_batch(statement, is_last) => {
                return self.add_to_batch(statement, parameters, portal.memory.take()).await;
            }
            (Some(parameters), body) => {
                self.run_batch().await?;
                portal.cursor = match body {
                    Body::Engine(statement) => {
                        Some(self.ask_engine(Ask::Prepared(statement, parameters), is_last).await?)
                    }
                    Body::Session(command) => self.command(command, &parameters, is_last).await?,
                };
            }
            (None, _) if portal.prepared.columns.is_empty() => {
                return Err(refused(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, "the portal has run; bind it again"));
            }
            (None, _) => self.run_batch().await?,
        }
        match &mut portal.cursor {
            Some(cursor) => self.send_result(cursor, &portal.formats, limit).await,
            None => Ok(()),
        }
    }

    pub(super) fn close(&mut self, Close { target_type, name, .. }: Close) -> Result<()> {
        let name = name.unwrap_or_default();
        if self.is_portal(target_type)? {
            self.portals.retain(|portal| portal.name != name);
        } else {
            self.statements.remove(&name);
        }
        self.wire.send(CloseComplete::new());
        Ok(())
    }

    pub(super) fn prepared(&self, name: &str) -> Result<&Arc<Prepared>> {
        self.statements.get(name).ok_or_else(|| {
            let message = format!("prepared statement \"{}\" does not exist", brief(name));
            refused(SqlState::INVALID_SQL_STATEMENT_NAME, message)
        })
    }

    pub(super) fn take_portal(&mut self, name: &str) -> Result<Portal> {
        let at = self.portals.iter().position(|portal| portal.name == name).ok_or_else(|| {
            let message = format!("portal \"{}\" does not exist; one ends with its transaction", brief(name));
            refused(SqlState::INVALID_CURSOR_NAME, message)
        })?;
        Ok(self.portals.swap_remove(at))
    }

    pub(super) fn reserve(&self, bytes: usize) -> Result<Reservation> {
        let mut memory = self.seat.port.cluster.memory().reservation();
        memory.grow(bytes as u64).map(|()| memory).map_err(|error| error.with_state(SqlState::OUT_OF_MEMORY))
    }

    fn make_room_for_portal(&mut self, name: &str) -> Result<()> {
        if name.is_empty() {
            self.portals.retain(|portal| !portal.name.is_empty());
        } else if self.portals.iter().any(|portal| portal.name == name) {
            return Err(refused(SqlState::DUPLICATE_CURSOR, format!("portal \"{}\" already exists", brief(name))));
        } else if self.portals.len() >= PORTALS_MAX {
            // A client need not close one that it has read to its end.
            let spent = self.portals.iter().position(|it| it.cursor.as_ref().is_some_and(Cursor::is_spent));
            let message = format!("a connection has at most {PORTALS_MAX} open portals; close some");
            self.portals.swap_remove(spent.ok_or_else(|| refused(SqlState::PROGRAM_LIMIT_EXCEEDED, message))?);
        }
        Ok(())
    }

    fn is_portal(&mut self, target: u8) -> Result<bool> {
        match target {
            b'P' | b'S' => Ok(target == b'P'),
            _ => Err(self.wire.violated("a message names neither a statement nor a portal")),
        }
    }
}
