//! Queries over the whole cluster.

mod channel;
mod codec;
mod coordinator;
mod explain;
mod fold;
mod leaf;
mod plan;
mod share;
mod stages;
mod sys;
mod wire;

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use datafusion_distributed::MaybeEncoded;
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use wasmgrid_client::Grid;
use wasmgrid_cluster::Cluster;
use wasmgrid_model::{Error, PartitionId, Result};
use wasmgrid_net::Reply;
use wasmgrid_net::message::{CallId, Response, SqlQuery, SqlRequest, SqlResponse, SqlTerms};

use self::plan::Plan;
use self::share::{Joined, Share};
use crate::error::{panicked, unwrap};
use crate::plans::Plans;
use crate::session::THREADS;

/// The queries that one node coordinates at once.
const QUERIES_MAX: usize = 256;

/// A node's SQL: it coordinates clients' queries, and does its share of those that other nodes coordinate.
pub struct Engine {
    cluster: Cluster,
    grid: Grid,
    plans: Plans<Arc<Plan>>,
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
        THREADS.spawn(async move {
            let outcome = while_wanted(&reply, engine.answer(request, &reply)).await;
            reply.finish(outcome);
        });
    }

    async fn answer(self: &Arc<Self>, request: SqlRequest, reply: &Reply) -> Result<Response> {
        match request {
            SqlRequest::Query(_) => Err(Error::refused("a client's query is coordinated, not served")),
            SqlRequest::Join(terms) => {
                let joined = Joined::new(self, terms, self.cluster.map())?;
                joined.pins().await?;
                reply.send(Response::Done).await?;
                std::future::pending().await
            }
            SqlRequest::Task { key, tasks, plan } => {
                let share = self.share(key.query)?;
                channel::start(&share, key, tasks, MaybeEncoded::Encoded(plan)).await.map_err(unwrap)?;
                Ok(Response::Done)
            }
            SqlRequest::Execute { key, output, head } => {
                let share = self.share(key.query)?;
                let rows = channel::execute(&share, key, output, head).await.map_err(unwrap)?;
                wire::send(&share, rows, reply).await
            }
            SqlRequest::Leaf { terms, plan, partitions } => self.run_leaf(terms, &plan, &partitions, reply).await,
            SqlRequest::Work(id) => {
                let (rows_read, bytes_sent) = self.share(id)?.work();
                Ok(SqlResponse::Work { rows_read, bytes_sent }.into())
            }
        }
    }

    async fn run_leaf(
        self: &Arc<Self>,
        terms: SqlTerms,
        plan: &[u8],
        partitions: &[PartitionId],
        reply: &Reply,
    ) -> Result<Response> {
        // A query that reads each partition just once saves the round trip of joining.
        let alone;
        let share = match self.share(terms.id) {
            Ok(share) => share,
            Err(_) => {
                alone = Joined::unlisted(self, terms, self.cluster.map())?;
                Arc::clone(&alone)
            }
        };
        let plan = codec::decode(plan).map_err(unwrap)?;
        let rows = share.run(&plan, partitions).await.map_err(unwrap)?;
        wire::send(&share, rows, reply).await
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
