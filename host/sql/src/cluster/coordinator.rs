//! A plan's run over the cluster, from its locks to its last row.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::try_join_all;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};
use wasmgrid_client::Transaction;
use wasmgrid_model::{Error, NodeId, Result, SqlState};
use wasmgrid_net::message::{AsOf, CallId, SqlRequest, SqlResponse, unexpected};
use wasmgrid_net::{Responses, StreamChoice};
use wasmgrid_routing::until_lost;
use wasmgrid_store::BATCH_BYTES;

use super::ask::{Ask, cancelled};
use super::explain::{self, Measures};
use super::locks::Locks;
use super::outcome::{self, Lot, Outcome};
use super::planned::Planned;
use super::share::{Joined, Share, as_read};
use super::{Engine, QUERIES_MAX};
use crate::error::{fault, panicked};
use crate::exec::{Chunk, Rows};
use crate::parse::Mode;
use crate::threads::THREADS;

/// A query holds its snapshots, so it does not wait for ever on a reader that has stopped.
pub const READER_WAIT_MAX: Duration = Duration::from_secs(600);
/// Rows wait to be handed over until there are this many. A query that has given none can be run again if it loses a node.
pub const LOT_ROWS: usize = 8192;

struct Coordinator {
    engine: Arc<Engine>,
    plan: Arc<Planned>,
    ask: Ask,
    within: Option<Transaction>,
    reader: mpsc::Sender<Result<Lot>>,
}

/// Starts a plan on SQL's threads, and returns with its first rows. A write has by then done all its work.
pub async fn start(
    engine: &Arc<Engine>,
    plan: &Arc<Planned>,
    ask: &Ask,
    within: Option<&Transaction>,
) -> Result<Outcome> {
    let (reader, mut lots) = mpsc::channel(1);
    let (engine, ask, within) = (engine.clone(), ask.clone(), within.cloned());
    THREADS.spawn(Coordinator { engine, plan: plan.clone(), ask, within: within.clone(), reader }.run());
    let first = lots.recv().await.unwrap_or_else(|| Err(fault("a query ended without a word")))?;
    Ok(Outcome::of(plan, first.total.unwrap_or(0), outcome::Rows::starting(first, lots, within)))
}

pub fn reader_is_slow() -> Error {
    Error::job_failed(format!("the query's reader took no rows for {READER_WAIT_MAX:?}"))
}

impl Coordinator {
    async fn run(self) {
        let run = async {
            let _place = self.engine.room.try_acquire().map_err(|_| {
                Error::unavailable(format!(
                    "the node already runs its limit of {QUERIES_MAX} queries; send fewer at once"
                ))
            })?;
            let id = CallId::random();
            let unlisted = (self.engine.list)(id, self.ask.text.trim_start())?;
            tokio::select! {
                biased;
                () = self.reader.closed() => Err(cancelled()),
                () = self.ask.caller.cancel.cancelled() => Err(cancelled()),
                () = unlisted => {
                    Err(Error::job_failed(format!("query {id} was cancelled")).with_state(SqlState::QUERY_CANCELED))
                }
                last = self.coordinate(id) => last,
            }
        };
        let last = AssertUnwindSafe(run).catch_unwind().await.unwrap_or_else(|payload| Err(panicked(payload)));
        let _ = self.reader.send(last).await;
    }

    /// Hands over the rows, and returns the last of them.
    async fn coordinate(&self, id: CallId) -> Result<Lot> {
        let Self { engine, plan, ask, within, .. } = self;
        let mut clock = Clock { ask, left: ask.caller.timeout.saturating_sub(ask.started.elapsed()) };
        let (mut as_of, mut locks) = (ask.as_of, Locks::default());
        if let Some(transaction) = within {
            (as_of, locks) = (AsOf::Within(transaction.attempt()), Locks::of(plan, &engine.cluster.map(), ask)?);
            clock.within(locks.take(transaction)).await?;
        }
        let map = engine.cluster.map();
        let mut terms = plan.terms(id, engine.cluster.id(), &map, ask, as_of)?;
        // It keeps the snapshot until the query ends.
        let mut router = engine.grid.router().reading(as_of);
        if plan.is_spread(&terms) {
            router = router.at_snapshot().await?;
            terms.as_of = router.as_of();
        }
        let share = Joined::new(engine, terms, plan.plan.clone(), map.clone(), plan.has_joins(as_of), within.clone())?;
        let run = async {
            let measures = match plan.mode {
                Mode::Run => {
                    let (rows, _joins) = clock.within(open(plan, &share)).await?;
                    return self.hand_over(rows, &share, &mut clock).await;
                }
                Mode::Analyze => Some(clock.within(measure(plan, &share)).await?),
                Mode::Explain => None,
            };
            let lines = Chunk::of_batch(explain::explain(engine, &map, plan, &share.terms, &ask.parameters, measures)?);
            Ok(Lot { total: Some(lines.rows as u64), parts: vec![lines.into()], held: share.run.budget.nothing() })
        };
        let last = tokio::select! {
            biased;
            error = share.end() => Err(error),
            outcome = run => outcome,
            error = until_lost(engine.cluster.watch_map(), &map, others(&share)) => Err(error),
        }?;
        if let (Some(transaction), Some(write), Some(1..)) = (within, plan.write_in_lanes(), last.total) {
            for at in locks.exclusive().filter(|at| at.group == write.cache.group).collect::<Vec<_>>() {
                transaction.note_written(at).await?;
            }
        }
        Ok(last)
    }

    /// A write hands over nothing until it has ended, as it may yet fail.
    async fn hand_over(&self, mut rows: Rows<'_>, share: &Share, clock: &mut Clock<'_>) -> Result<Lot> {
        let empty = || Lot { parts: Vec::new(), held: share.run.budget.nothing(), total: None };
        let (mut lot, mut total, mut waiting_rows, mut waiting_bytes) = (empty(), 0, 0, 0);
        while let Some(chunk) = clock.within(rows.next()).await? {
            total += chunk.rows as u64;
            for slice in chunk.slices(BATCH_BYTES).filter(|slice| !slice.columns.is_empty()) {
                (waiting_rows, waiting_bytes) = (waiting_rows + slice.rows, waiting_bytes + slice.copied_bytes());
                if self.plan.writes() {
                    lot.held.grow(slice.bytes())?;
                    lot.parts.push(slice.compact().into());
                    continue;
                }
                lot.parts.push(slice.into());
                if waiting_rows >= LOT_ROWS || waiting_bytes >= BATCH_BYTES {
                    let sent = timeout(READER_WAIT_MAX, self.reader.send(Ok(std::mem::replace(&mut lot, empty()))));
                    sent.await.map_err(|_| reader_is_slow())?.map_err(|_| cancelled())?;
                    (waiting_rows, waiting_bytes) = (0, 0);
                }
            }
        }
        Ok(Lot { total: Some(total), ..lot })
    }
}

/// The query's rows, and the calls that keep the other nodes in it.
async fn open<'a>(plan: &'a Planned, share: &Arc<Share>) -> Result<(Rows<'a>, Vec<Responses>)> {
    let has_joins = plan.has_joins(share.terms.as_of);
    let nodes = if has_joins { others(share) } else { Vec::new() };
    let pin = async { if has_joins || plan.reads_on_coordinator { share.pin().await } else { Ok(()) } };
    let (joins, ()) = tokio::try_join!(try_join_all(nodes.into_iter().map(|node| join(share, node))), pin)?;
    Ok((plan.output.open(&plan.plan, &super::lane::Lane::env(share, None)).await?, joins))
}

/// Runs a query for its figures alone.
async fn measure(plan: &Planned, share: &Arc<Share>) -> Result<Measures> {
    let (started, mut rows) = (Instant::now(), 0);
    let (mut result, _joins) = open(plan, share).await?;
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

/// The time that a query has left to work. It stands still while the query waits for its reader.
struct Clock<'a> {
    ask: &'a Ask,
    left: Duration,
}

impl Clock<'_> {
    async fn within<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let started = Instant::now();
        let outcome = timeout(self.left, work).await;
        match (outcome, self.left.checked_sub(started.elapsed())) {
            (Ok(outcome), Some(left)) => {
                self.left = left;
                outcome
            }
            _ => Err(self.ask.out_of_time()),
        }
    }
}
