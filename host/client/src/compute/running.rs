//! Listing and cancelling the jobs and queries that are running.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::try_join_all;
use wasmgrid_model::{Error, Member, Result};
use wasmgrid_net::message::{CallId, CallInfo, CallKind, JobRequest, JobResponse, Response, unexpected};
use wasmgrid_routing::{Policy, Route};

use crate::Grid;

/// A job, query or transaction, as [`Grid::running_calls`] found it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunningCall {
    /// What [`Grid::cancel`] takes.
    pub id: CallId,
    /// Which of those it is.
    pub kind: CallKind,
    /// The job's name, the start of the query, or where the transaction stands.
    pub what: String,
    /// The names of the nodes that work on it.
    pub nodes: Vec<String>,
    /// The longest that one of them has.
    pub elapsed: Duration,
    /// Whether it holds or awaits a transaction's locks, as a job over several affinity keys does.
    pub is_transaction: bool,
    /// The transactions whose locks it waits for.
    pub waits_for: Vec<CallId>,
}

impl Grid {
    /// The jobs, queries and transactions that are running or queued on any node that is up, the oldest first.
    pub async fn running_calls(&self) -> Result<Vec<RunningCall>> {
        let mut calls = BTreeMap::new();
        for (node, response) in self.ask_every_node(|| JobRequest::List).await? {
            let JobResponse::Calls(pieces) = response else { return Err(unexpected()) };
            for CallInfo { id, kind, what, elapsed_micros, waits_for } in pieces {
                let (nodes, elapsed, is_transaction) = (Vec::new(), Duration::ZERO, kind == CallKind::Transaction);
                let new =
                    RunningCall { id, kind, what: what.clone(), nodes, elapsed, is_transaction, waits_for: Vec::new() };
                let call = calls.entry(id).or_insert(new);
                // A job over several keys is a transaction too, and is shown as the job.
                if call.kind == CallKind::Transaction && (kind != call.kind || !waits_for.is_empty()) {
                    (call.kind, call.what) = (kind, what);
                }
                call.is_transaction |= is_transaction;
                add(&mut call.nodes, [node.clone()]);
                add(&mut call.waits_for, waits_for);
                call.elapsed = call.elapsed.max(Duration::from_micros(elapsed_micros));
            }
        }
        let mut calls: Vec<RunningCall> = calls.into_values().collect();
        calls.sort_by_key(|call| Reverse(call.elapsed));
        Ok(calls)
    }

    /// Stops a job or query on every node, or rolls back a transaction that is not committing.
    /// It needs a writer's credentials.
    pub async fn cancel(&self, id: CallId) -> Result<()> {
        let answers = self.ask_every_node(|| JobRequest::Cancel(id)).await?;
        if answers.iter().any(|(_, answer)| matches!(answer, JobResponse::Cancelled(true))) {
            return Ok(());
        }
        Err(Error::not_found(format!("no call {id} is running; it may have ended. `wasmgrid ps` lists those that are")))
    }

    /// The name and answer of each node that is up.
    pub(super) async fn ask_every_node(&self, request: impl Fn() -> JobRequest) -> Result<Vec<(String, JobResponse)>> {
        let (map, request) = (self.refresh().await?, &request);
        let ask = |member: &Member| {
            let (node, name) = (member.id, member.name.clone());
            async move {
                match self.router.call(Route::Node(node), Policy::READ, |_| request()).await {
                    Ok(Response::Job(response)) => Ok(Some((name, *response))),
                    Ok(_) => Err(unexpected()),
                    Err(_) if !self.map().is_up(node) => Ok(None),
                    Err(error) => Err(error),
                }
            }
        };
        let asked: Vec<_> = map.members.values().filter(|member| member.up).map(ask).collect();
        Ok(try_join_all(asked).await?.into_iter().flatten().collect())
    }
}

fn add<T: Ord>(set: &mut Vec<T>, more: impl IntoIterator<Item = T>) {
    set.extend(more);
    set.sort_unstable();
    set.dedup();
}
