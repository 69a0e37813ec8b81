//! Queries over the whole cluster.

mod coordinator;
mod explain;
mod lane;
mod layout;
mod locks;
mod outlet;
mod piecewise;
mod place;
mod place_joins;
mod planned;
mod share;
mod short;
mod sys;
mod wire;

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use wasmgrid_client::Grid;
use wasmgrid_cluster::Cluster;
use wasmgrid_model::{Error, Result};
use wasmgrid_net::Reply;
use wasmgrid_net::message::{CallId, Response, SqlQuery, SqlRequest, SqlResponse};

use self::planned::Planned;
use self::share::{Joined, Share};
use crate::error::panicked;
use crate::plans::Plans;
use crate::threads::THREADS;

/// The queries that one node coordinates at once.
const QUERIES_MAX: usize = 256;

/// A node's SQL: it coordinates clients' queries, and does its share of those that other nodes coordinate.
pub struct Engine {
    cluster: Cluster,
    grid: Grid,
    plans: Plans<Arc<Planned>>,
    /// The queries that this node has joined.
    shares: Mutex<HashMap<u64, Arc<Share>>>,
    room: Semaphore,
}

impl Engine {
    /// An engine that takes no threads and next to no memory until its first request.
    pub fn new(cluster: Cluster, grid: Grid) -> Arc<Self> {
        let (plans, shares) = (Plans::default(), Mutex::default());
        Arc::new(Self { cluster, grid, plans, shares, room: Semaphore::new(QUERIES_MAX) })
    }

    /// Answers a query on this thread if it has been planned and turns out to be short. Any other goes to `otherwise`.
    pub fn try_short(
        self: &Arc<Self>,
        query: SqlQuery,
        reply: Reply,
        otherwise: impl FnOnce(SqlQuery, Reply) + Send + 'static,
    ) {
        let map = self.cluster.map();
        let parameters = short::may_be_short(&query).then(|| share::unpack(&query.parameters).ok()).flatten();
        let Some((plan, parameters)) = parameters.and_then(|it| Some((Planned::kept(self, &map, &query, &it)?, it)))
        else {
            return otherwise(query, reply);
        };
        if let Some(rows) = short::from_partition(self, &map, &plan, &query, &parameters) {
            // A client that wants one answer has been told already.
            let home = if query.wants_one_answer { None } else { short::home(&plan, &map, &query, &parameters) };
            return reply.finish(Ok(plan.answer(rows, home)));
        }
        if !plan.shortness.take_turn() {
            return otherwise(query, reply);
        }
        let engine = self.clone();
        tokio::spawn(async move {
            match short::from_all_nodes(&engine, &map, &plan, &query, &parameters).await {
                Some((rows, home)) => reply.finish(Ok(plan.answer(rows, home))),
                None => otherwise(query, reply),
            }
        });
    }

    /// Starts coordinating a client's query, which stops if `cancelled` ends first.
    pub fn query(
        self: &Arc<Self>,
        id: CallId,
        query: SqlQuery,
        reply: Reply,
        cancelled: impl Future<Output = ()> + Send + 'static,
    ) {
        let engine = self.clone();
        THREADS.spawn(async move {
            let run = async {
                let _place = engine.room.try_acquire().map_err(|_| {
                    Error::unavailable(format!(
                        "the node already runs its limit of {QUERIES_MAX} queries; send fewer at once"
                    ))
                })?;
                tokio::select! {
                    outcome = coordinator::coordinate(&engine, id, &query, &reply) => outcome,
                    () = cancelled => Err(Error::job_failed(format!("query {id} was cancelled"))),
                }
            };
            let outcome = while_wanted(&reply, run).await;
            reply.finish(outcome);
        });
    }

    /// Starts serving a request from a node that coordinates a query, or works on one.
    pub fn serve(self: &Arc<Self>, request: SqlRequest, reply: Reply) {
        let engine = self.clone();
        let runtime = if matches!(request, SqlRequest::Short(_)) { &Handle::current() } else { THREADS.handle() };
        runtime.spawn(async move {
            let outcome = while_wanted(&reply, engine.answer(request, &reply)).await;
            reply.finish(outcome);
        });
    }

    async fn answer(self: &Arc<Self>, request: SqlRequest, reply: &Reply) -> Result<Response> {
        match request {
            SqlRequest::Query(_) => Err(Error::refused("a client's query is coordinated, not served")),
            SqlRequest::Locks(query) => Ok(SqlResponse::Locks(locks::of(self, &query)?).into()),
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

    fn share(&self, id: CallId) -> Result<Arc<Share>> {
        self.shares.lock().get(&id.0).cloned().ok_or_else(|| share::ended(self.cluster.name()))
    }
}

/// Does some work until its caller goes away. A panic in it is that caller's error.
async fn while_wanted(reply: &Reply, work: impl Future<Output = Result<Response>>) -> Result<Response> {
    tokio::select! {
        biased;
        () = reply.cancelled() => Err(Error::job_failed("the query's caller went away")),
        outcome = AssertUnwindSafe(work).catch_unwind() => outcome.unwrap_or_else(|payload| Err(panicked(payload))),
    }
}
