//! A statement from a client of the grid's own protocol.

use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, TryStreamExt};
use tokio::time::timeout;
use wasmgrid_expr::Expr;
use wasmgrid_model::lexer::Kind;
use wasmgrid_model::{PartitionId, Result};
use wasmgrid_net::message::{AsOf, Response, SqlDone, SqlHome, SqlQuery, SqlResponse};
use wasmgrid_net::{Reply, Role};
use wasmgrid_record::{Batch, ValueRef, cells};
use wasmgrid_store::BATCH_BYTES;

use super::ask::{Ask, Caller};
use super::coordinator::{LOT_ROWS, READER_WAIT_MAX, reader_is_slow};
use super::entry::Run;
use super::outcome::{Outcome, Part};
use super::{Engine, Transaction, call, short, while_wanted};
use crate::exec::Chunk;
use crate::threads::THREADS;

/// A result of more rows is put into messages away from the I/O thread.
const FEW_ROWS: usize = 1024;

enum Answer {
    Whole(SqlResponse),
    Rows(Box<Sending>),
}

/// A result on its way to the client.
struct Sending {
    outcome: Outcome,
    /// The client's transaction, which is given back with the first rows.
    borrowed: Option<Transaction>,
    home: Option<SqlHome>,
    wants_one_answer: bool,
    is_first: bool,
    waiting: Batch,
}

impl Engine {
    /// Starts on a client's statement. One that has no need to wait is answered before this returns.
    pub(super) fn serve_client(self: &Arc<Self>, query: SqlQuery, reply: Reply) {
        let mut start = Box::pin(start(self.clone(), query, reply.role()));
        match start.as_mut().now_or_never() {
            Some(answer) => finish(answer, reply),
            None => drop(tokio::spawn(async move { finish(while_wanted(&reply, start).await, reply) })),
        }
    }
}

async fn start(engine: Arc<Engine>, query: SqlQuery, role: Role) -> Result<Answer> {
    let SqlQuery {
        text,
        parameters,
        timeout_micros,
        memory_bytes,
        assume_large,
        within,
        write,
        as_of,
        wants_one_answer,
    } = query;
    let values = cells::Reader::new(&parameters).map(|value| Expr::value(value?)).collect::<Result<_>>()?;
    let timeout = Duration::from_micros(timeout_micros);
    let caller = Caller { timeout, memory_bytes, ..Caller::in_session(role, engine.session.clone()) };
    let mut borrowed = within.map(|lent| Transaction::borrow(&engine, lent)).transpose()?;
    let ask = Ask {
        as_of,
        assume_large,
        is_remote: true,
        ..Ask::new(&engine, text.into(), values, caller, borrowed.as_ref())?
    };
    let mut home = None;
    let outcome = match Kind::of(&ask.text) {
        Kind::Call if borrowed.is_some() => return Err(call::in_transaction()),
        Kind::Call => return Ok(Answer::Whole(SqlResponse::Call(Box::pin(engine.work_out_call(&ask, &[])).await?.0))),
        Kind::Define | Kind::Session => Box::pin(engine.define(ask, borrowed.as_mut())).await?,
        Kind::Query | Kind::Write => {
            let run = engine.plan_text(ask).await?;
            // What has taken effect cannot be asked for again in another way.
            if wants_one_answer && run.keyed.is_none() && (borrowed.is_some() || run.plan.writes()) {
                if let Some(borrowed) = borrowed {
                    borrowed.give_back().await?;
                }
                return Ok(Answer::Whole(SqlResponse::Long));
            }
            if !wants_one_answer && (run.keyed.is_some() || borrowed.is_none()) {
                home = find_home(&engine, &run, &parameters);
            }
            if run.plan.writes() && borrowed.is_none() && as_of == AsOf::Now {
                match Box::pin(engine.write_for_client(&run, write.as_ref())).await? {
                    Some(outcome) => outcome,
                    None => return Ok(Answer::Whole(SqlResponse::NeedsTransaction)),
                }
            } else {
                engine.perform(run, borrowed.as_mut()).await?
            }
        }
    };
    let near = outcome.near.filter(|_| !wants_one_answer).map(|partition| SqlHome { partition, parameter: None });
    let waiting = outcome.plan.as_ref().map_or_else(Batch::default, |plan| plan.result().empty());
    let mut sending = Sending { outcome, borrowed, home: home.or(near), wants_one_answer, is_first: true, waiting };
    let Some(parts) = sending.outcome.rows.take_few(FEW_ROWS) else {
        return Ok(Answer::Rows(Box::new(sending)));
    };
    parts.into_iter().try_for_each(|part| sending.add(part))?;
    sending.message().await.map(Answer::Whole)
}

fn finish(answer: Result<Answer>, reply: Reply) {
    match answer {
        Ok(Answer::Rows(sending)) => drop(THREADS.spawn(async move {
            let last = while_wanted(&reply, sending.send(&reply)).await;
            reply.finish(last);
        })),
        Ok(Answer::Whole(response)) => reply.finish(Ok(response)),
        Err(error) => reply.fail(error),
    }
}

/// Where the client should send this text next time.
fn find_home(engine: &Engine, run: &Run, parameters: &[u8]) -> Option<SqlHome> {
    let home = |partition: PartitionId, key: Option<ValueRef<'_>>| {
        let parameter = cells::Reader::new(parameters).position(|value| key.is_some() && value.ok() == key);
        SqlHome { partition, parameter: parameter.map(|number| number as u32) }
    };
    let map = engine.cluster.map();
    let Some((direct, keyed)) = run.direct() else {
        let (partition, key) = short::only_partition(&run.plan, &map, &run.ask)?;
        return Some(home(partition, key.as_ref().map(|key| key.as_ref())));
    };
    let key = direct.affinity(keyed);
    Some(home(map.group(direct.cache.group).ok()?.locate(key), Some(key))).filter(|_| direct.is_repeatable())
}

impl Sending {
    /// Sends the rows as fast as the client takes them, and returns the last of them.
    async fn send(mut self: Box<Self>, reply: &Reply) -> Result<Response> {
        while let Some(part) = self.outcome.rows.try_next().await? {
            self.add(part)?;
            if self.waiting.len() >= LOT_ROWS || self.waiting.bytes() >= BATCH_BYTES {
                if self.wants_one_answer {
                    return Ok(SqlResponse::Long.into());
                }
                self.home = None;
                timeout(READER_WAIT_MAX, reply.send(self.message().await?)).await.map_err(|_| reader_is_slow())??;
            }
        }
        self.message().await.map(Response::from)
    }

    fn add(&mut self, part: Part) -> Result<()> {
        match (part, &self.outcome.plan) {
            (Part::Arrays { columns, rows }, Some(plan)) if rows > 0 => {
                plan.result().append(&mut self.waiting, &Chunk { columns, rows })
            }
            (Part::Row(row), _) => {
                cells::Reader::new(&row).zip(&mut self.waiting.columns).try_for_each(|(value, to)| Ok(to.push(value?)?))
            }
            _ => Ok(()),
        }
    }

    /// The rows that are waiting.
    async fn message(&mut self) -> Result<SqlResponse> {
        let (empty, mut names, mut done) = (self.waiting.empty_like(), Vec::new(), None);
        if std::mem::take(&mut self.is_first) {
            let Outcome { command, count, notices, plan, .. } = &mut self.outcome;
            names = plan.as_ref().map_or_else(Vec::new, |plan| plan.result().names.clone());
            if *command != "SELECT" || self.borrowed.is_some() {
                let stays = if let Some(it) = self.borrowed.take() { it.give_back().await? } else { Vec::new() };
                let (command, count, notices) = ((*command).to_owned(), *count, std::mem::take(notices));
                done = Some(Box::new(SqlDone { command, count, notices, stays }));
            }
        }
        Ok(SqlResponse::Rows { names, rows: std::mem::replace(&mut self.waiting, empty), home: self.home, done })
    }
}
