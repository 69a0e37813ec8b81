//! Statements over the whole cluster.

mod ask;
mod call;
mod coordinator;
mod direct;
mod edits;
mod entry;
mod explain;
mod lane;
mod layout;
mod literals;
mod locks;
mod outcome;
mod outlet;
mod piecewise;
mod place;
mod place_joins;
mod planned;
mod remote;
mod share;
mod short;
mod statement;
mod sys;
mod transaction;
mod truncate;
mod wire;

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use wasmgrid_client::Grid;
use wasmgrid_cluster::Cluster;
use wasmgrid_expr::Session;
use wasmgrid_model::{Error, Result};
use wasmgrid_net::Reply;
use wasmgrid_net::message::{CallId, Response, SqlRequest, SqlResponse};

pub use self::ask::Caller;
pub use self::outcome::{Outcome, Part, Rows};
use self::planned::Planned;
use self::share::{Joined, Share};
pub use self::statement::Statement;
pub use self::transaction::Transaction;
use crate::error::panicked;
use crate::plans::Plans;
use crate::threads::THREADS;

/// The queries that one node coordinates at once.
const QUERIES_MAX: usize = 256;

/// Lists a running statement by its id and text, until the future is dropped. That ends if the statement is cancelled.
type List = dyn Fn(CallId, &str) -> Result<BoxFuture<'static, ()>> + Send + Sync;

/// A node's SQL: it coordinates clients' statements, and does its share of those that other nodes coordinate.
pub struct Engine {
    cluster: Cluster,
    grid: Grid,
    list: Box<List>,
    /// That of the grid's own clients.
    session: Arc<Session>,
    plans: Plans<Arc<Planned>>,
    /// For texts whose literals were lifted, the plan if it has a direct form.
    shapes: Plans<Option<Arc<Planned>>>,
    statements: Plans<Arc<Statement>>,
    /// The queries that this node has joined.
    shares: Mutex<HashMap<u64, Arc<Share>>>,
    room: Semaphore,
}

impl Engine {
    /// An engine that takes no threads and next to no memory until its first request.
    pub fn new(cluster: Cluster, grid: Grid, list: Box<List>) -> Arc<Self> {
        let (session, plans, shapes, statements, shares) = Default::default();
        let room = Semaphore::new(QUERIES_MAX);
        Arc::new(Self { cluster, grid, list, session, plans, shapes, statements, shares, room })
    }

    /// Starts serving a request: a client's statement, or a part of one from the node that coordinates it or works on it.
    pub fn serve(self: &Arc<Self>, request: SqlRequest, reply: Reply) {
        let engine = self.clone();
        match request {
            SqlRequest::Query(query) => self.serve_client(query, reply),
            SqlRequest::Edit(edit) if edit.rows.len() <= edits::FEW_ROWS => {
                let mut edit = Box::pin(async move { edits::serve(&engine, edit).await });
                // One that need not wait gets no task.
                match edit.as_mut().now_or_never() {
                    Some(outcome) => reply.finish(outcome),
                    None => drop(tokio::spawn(async move { reply.finish(edit.await) })),
                }
            }
            request => {
                let runtime =
                    if matches!(request, SqlRequest::Short(_)) { &Handle::current() } else { THREADS.handle() };
                runtime.spawn(async move {
                    let outcome = while_wanted(&reply, engine.answer(request, &reply)).await;
                    reply.finish(outcome);
                });
            }
        }
    }

    async fn answer(self: &Arc<Self>, request: SqlRequest, reply: &Reply) -> Result<Response> {
        match request {
            SqlRequest::Query(_) => Err(Error::refused("a client's query is coordinated, not served")),
            SqlRequest::Edit(edit) => edits::serve(self, edit).await,
            SqlRequest::Join(terms) => {
                let joined = Joined::sent(self, terms, true)?;
                joined.pin().await?;
                reply.send(Response::Done).await?;
                std::future::pending().await
            }
            SqlRequest::Read { query, stage, queue, terms } => {
                let alone = terms.map(|terms| Joined::sent(self, terms, false)).transpose()?;
                let share = alone.as_deref().cloned().map_or_else(|| self.share(query), Ok)?;
                wire::send(&share, share.read(stage, queue as usize)?, reply).await
            }
            SqlRequest::Short(terms) => short::serve(self, &terms).await,
            SqlRequest::Work(id) => {
                let (rows_read, bytes_sent) = self.share(id)?.work();
                Ok(SqlResponse::Work { rows_read, bytes_sent }.into())
            }
        }
    }

    pub(crate) fn grid(&self) -> &Grid {
        &self.grid
    }

    fn share(&self, id: CallId) -> Result<Arc<Share>> {
        self.shares.lock().get(&id.0).cloned().ok_or_else(|| share::ended(self.cluster.name()))
    }
}

/// Does some work until its caller goes away. A panic in it is that caller's error.
async fn while_wanted<T>(reply: &Reply, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        () = reply.cancelled() => Err(Error::job_failed("the query's caller went away")),
        outcome = AssertUnwindSafe(work).catch_unwind() => outcome.unwrap_or_else(|payload| Err(panicked(payload))),
    }
}
