//! A client's query, from its text to its last row.

use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use tokio::time::{Instant, timeout};
use wasmgrid_model::{Error, NodeId, Result};
use wasmgrid_net::message::{CallId, Response, SqlHome, SqlQuery, SqlRequest, SqlResponse, unexpected};
use wasmgrid_net::{Reply, Responses, StreamChoice};
use wasmgrid_routing::until_lost;
use wasmgrid_store::BATCH_BYTES;

use super::explain::{self, Measures};
use super::planned::Planned;
use super::share::{Joined, Share, as_read, unpack};
use super::{Engine, short};
use crate::exec::Rows;
use crate::parse::Mode;

pub const TIMEOUT_MAX: Duration = Duration::from_secs(24 * 3600);
/// A query holds its snapshots, so it does not wait for ever on a reader that has stopped.
const READER_WAIT_MAX: Duration = Duration::from_secs(600);
/// A query's parameters, which travel to all its nodes.
const PARAMETER_BYTES_MAX: usize = 16 << 20;
/// Rows wait to be sent until there are this many. A query that has sent none can be run again if it loses a node.
const MESSAGE_ROWS: usize = 8192;

/// Sends a query's rows, and returns the last of them.
pub async fn coordinate(engine: &Arc<Engine>, id: CallId, query: &SqlQuery, reply: &Reply) -> Result<Response> {
    let mut clock = Clock::new(Duration::from_micros(query.timeout_micros))?;
    if query.parameters.len() > PARAMETER_BYTES_MAX {
        return Err(Error::refused(format!("a query's parameters take at most {} MiB", PARAMETER_BYTES_MAX >> 20)));
    }
    let (parameters, map) = (unpack(&query.parameters)?, engine.cluster.map());
    let plan = clock.within(async { Planned::of(engine, &map, query, &parameters) }).await?;
    let home = short::home(&plan, &map, query, &parameters);
    if let Some(rows) = short::from_partition(engine, &map, &plan, query, &parameters) {
        return Ok(plan.answer(rows, home));
    }
    let mut terms = plan.terms(id, engine.cluster.id(), &map, query, &parameters)?;
    // It keeps the snapshot until the query ends.
    let mut router = engine.grid.router().reading(query.as_of);
    if plan.is_spread(&terms) {
        router = router.at_snapshot().await?;
        terms.as_of = router.as_of();
    }
    let share = Joined::new(engine, terms, plan.plan.clone(), map.clone(), plan.has_joins(query.as_of))?;
    let run = async {
        let measures = match plan.mode {
            Mode::Run => {
                let (rows, _joins) = clock.within(start(&plan, &share)).await?;
                return send(rows, &plan, (query, home), &mut clock, reply).await;
            }
            Mode::Analyze => Some(clock.within(measure(&plan, &share)).await?),
            Mode::Explain => None,
        };
        explain::explain(engine, &map, &plan, &share.terms, &parameters, measures)
    };
    tokio::select! {
        biased;
        error = share.end() => Err(error),
        outcome = run => outcome,
        error = until_lost(engine.cluster.watch_map(), &map, others(&share)) => Err(error),
    }
}

/// The query's rows, and the calls that keep the other nodes in it.
async fn start<'a>(plan: &'a Planned, share: &Arc<Share>) -> Result<(Rows<'a>, Vec<Responses>)> {
    let has_joins = plan.has_joins(share.terms.as_of);
    let nodes = if has_joins { others(share) } else { Vec::new() };
    let pin = async { if has_joins || plan.reads_on_coordinator { share.pin().await } else { Ok(()) } };
    let (joins, ()) = tokio::try_join!(try_join_all(nodes.into_iter().map(|node| join(share, node))), pin)?;
    Ok((plan.output.open(&plan.plan, &super::lane::Lane::env(share, None)).await?, joins))
}

/// Runs a query for its figures alone.
async fn measure(plan: &Planned, share: &Arc<Share>) -> Result<Measures> {
    let (started, mut rows) = (Instant::now(), 0);
    let (mut result, _joins) = start(plan, share).await?;
    while let Some(chunk) = result.next().await? {
        rows += chunk.rows as u64;
    }
    let (elapsed, (mut rows_read, mut bytes_moved)) = (started.elapsed(), share.work());
    for node in others(share) {
        let response = share.call(node, SqlRequest::Work(share.terms.id)).await?.into_sql()?;
        let SqlResponse::Work { rows_read: rows, bytes_sent } = response else { return Err(unexpected()) };
        (rows_read, bytes_moved) = (rows_read + rows, bytes_moved + bytes_sent);
    }
    Ok(Measures { rows, elapsed, rows_read, bytes_moved })
}

async fn join(share: &Share, node: NodeId) -> Result<Responses> {
    share.count_sent(share.terms.plan.len());
    let mut call = share.open(node, SqlRequest::Join(share.terms.clone()), StreamChoice::Shared).await?;
    call.next().await.map_err(as_read)?.ok_or_else(unexpected)?;
    Ok(call)
}

fn others(share: &Share) -> Vec<NodeId> {
    share.terms.nodes.iter().map(|(node, _)| *node).filter(|node| *node != share.here()).collect()
}

async fn send(
    mut rows: Rows<'_>,
    plan: &Planned,
    (query, mut home): (&SqlQuery, Option<SqlHome>),
    clock: &mut Clock,
    reply: &Reply,
) -> Result<Response> {
    let (mut names, mut waiting) = (plan.output.names.clone(), plan.output.empty());
    while let Some(chunk) = clock.within(rows.next()).await? {
        for slice in chunk.slices(BATCH_BYTES) {
            plan.output.append(&mut waiting, &slice)?;
            if waiting.len() >= MESSAGE_ROWS || waiting.bytes() >= BATCH_BYTES {
                if query.wants_one_answer {
                    return Ok(SqlResponse::Long.into());
                }
                home = None;
                let (names, rows) = (std::mem::take(&mut names), std::mem::replace(&mut waiting, plan.output.empty()));
                let sent = timeout(READER_WAIT_MAX, reply.send(SqlResponse::Rows { names, rows, home })).await;
                sent.map_err(|_| {
                    Error::job_failed(format!("the query's reader took no rows for {READER_WAIT_MAX:?}"))
                })??;
            }
        }
    }
    Ok(SqlResponse::Rows { names, rows: waiting, home }.into())
}

/// The time that a query has left to work. It stands still while the query waits for its reader.
struct Clock {
    limit: Duration,
    left: Duration,
}

impl Clock {
    fn new(limit: Duration) -> Result<Self> {
        if limit.is_zero() || limit > TIMEOUT_MAX {
            return Err(Error::refused(format!("a query's time limit is above 0 and at most 24 hours, not {limit:?}")));
        }
        Ok(Self { limit, left: limit })
    }

    async fn within<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let started = Instant::now();
        let outcome = timeout(self.left, work).await;
        match (outcome, self.left.checked_sub(started.elapsed())) {
            (Ok(outcome), Some(left)) => {
                self.left = left;
                outcome
            }
            _ => Err(Error::job_failed(format!(
                "the query ran past its time limit of {:?}; raise --timeout",
                self.limit
            ))),
        }
    }
}
