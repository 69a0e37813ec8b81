//! Runs the statements that are about the session.

use std::sync::Arc;

use pgwire::messages::response::EmptyQueryResponse;
use wasmgrid_expr::{Constant, Expr, PgKind, ResultColumn};
use wasmgrid_model::{Result, SqlState};

use super::Session;
use super::results::Cursor;
use crate::command::{Argument, Call, Command};
use crate::refused;
use crate::settings::spelt;

/// The columns of the rows that a command gives.
pub fn columns(command: &Command) -> Arc<[ResultColumn]> {
    let names = match command {
        Command::Show(Some(name)) => vec![spelt(name)],
        Command::Show(None) => vec!["name", "setting"],
        Command::Calls(calls) => calls.iter().map(|(name, _)| &**name).collect(),
        _ => return Arc::default(),
    };
    names
        .into_iter()
        .map(|name| ResultColumn { name: name.into(), ty: PgKind::Text.into(), table: 0, column: 0, is_loose: false })
        .collect()
}

impl Session {
    /// Gives its result, unless it has sent that.
    pub(super) async fn command(
        &mut self,
        command: &Command,
        parameters: &[Expr],
        is_last: bool,
    ) -> Result<Option<Cursor>> {
        let tag = match command {
            Command::Empty => {
                self.wire.send(EmptyQueryResponse::new());
                return Ok(None);
            }
            Command::Copy(copy) => return Box::pin(self.copy(copy, is_last)).await.map(Some),
            Command::Show(_) | Command::Calls(_) => return self.show(command, parameters).map(Some),
            Command::Begin(tag, is_read_only) => self.begin(*is_read_only).map(|()| *tag)?,
            Command::End { commit, chain } => self.end(*commit, *chain).await?,
            Command::Savepoint(name) => self.savepoint(name).map(|()| "SAVEPOINT")?,
            Command::Release(name) => self.release(name).map(|()| "RELEASE")?,
            Command::RollbackTo(name) => self.roll_back_to(name).map(|()| "ROLLBACK")?,
            Command::Set { name, value, is_local } => {
                if *is_local && is_last && !self.block.is_open() {
                    self.notice("WARNING", SqlState::NO_ACTIVE_SQL_TRANSACTION, "this SET has no effect outside BEGIN");
                }
                self.set(name, value.as_deref(), *is_local).map(|()| "SET")?
            }
            Command::Reset(Some(name)) => self.set(name, None, false).map(|()| "RESET")?,
            Command::Reset(None) => self.reset().map(|()| "RESET")?,
            Command::Deallocate(Some(name)) => {
                self.prepared(name)?;
                self.statements.remove(name);
                "DEALLOCATE"
            }
            Command::Deallocate(None) => {
                self.statements.retain(|name, _| name.is_empty());
                "DEALLOCATE ALL"
            }
            Command::Close(Some(name)) => self.take_portal(name).map(|_| "CLOSE CURSOR")?,
            Command::Close(None) => {
                self.portals.clear();
                "CLOSE CURSOR ALL"
            }
            Command::DiscardAll => self.discard().map(|()| "DISCARD ALL")?,
            Command::Nothing(tag) => tag,
        };
        Ok(Some(Cursor::done(tag, None)))
    }

    /// No value is the one that the connection began with.
    fn set(&mut self, name: &str, value: Option<&str>, is_local: bool) -> Result<()> {
        let value = value.unwrap_or_else(|| self.initial.get(name).unwrap_or_default());
        let (mut now, mut after) = (self.settings.clone(), self.block.after.clone());
        now.set(name, value)?;
        if !is_local && after.is(&self.settings) {
            after = now.clone();
        } else if !is_local {
            after.set(name, value)?;
        }
        self.change_settings(&now).map(|()| self.block.after = after)
    }

    fn reset(&mut self) -> Result<()> {
        let mut settings = self.initial.clone();
        settings.set_read_only(self.settings.is_read_only);
        self.change_settings(&settings).map(|()| self.block.after = settings)
    }

    fn discard(&mut self) -> Result<()> {
        if self.block.is_open() {
            return Err(refused(SqlState::ACTIVE_SQL_TRANSACTION, "DISCARD ALL cannot run in a transaction; end it"));
        }
        self.statements.retain(|name, _| name.is_empty());
        self.portals.clear();
        self.reset()
    }

    fn show(&mut self, command: &Command, parameters: &[Expr]) -> Result<Cursor> {
        let (tag, cells) = match command {
            Command::Calls(calls) => {
                ("SELECT", calls.iter().map(|(_, call)| Ok(vec![self.call(call, parameters)?])).collect::<Result<_>>()?)
            }
            Command::Show(Some(name)) => ("SHOW", vec![vec![self.settings.get(name)?.to_owned()]]),
            _ => {
                let all = self.settings.session.settings.iter();
                let (names, values) = all.map(|(name, value)| (spelt(name).to_owned(), value.clone())).unzip();
                ("SHOW", vec![names, values])
            }
        };
        Ok(Cursor::of_text(tag, columns(command), cells))
    }

    fn call(&mut self, call: &Call, parameters: &[Expr]) -> Result<String> {
        let text = |argument: &Argument| match argument {
            Argument::Text(text) => Ok(Some(text.clone())),
            Argument::Parameter(at) => match parameters.get(usize::from(*at)) {
                Some(Expr::Constant(Constant::Text(text), _)) => Ok(Some(text.to_string())),
                Some(Expr::Constant(Constant::Null, _)) => Ok(None),
                _ => Err(refused(SqlState::DATATYPE_MISMATCH, format!("bind text to ${}", at + 1))),
            },
        };
        let (Call::Get(name) | Call::Set { name, .. }) = call else { return Ok(String::new()) };
        let name = text(name)?.unwrap_or_default();
        if let Call::Set { value, is_local, .. } = call {
            self.set(&name, text(value)?.as_deref(), *is_local)?;
        }
        self.settings.get(&name).map(String::from)
    }
}
