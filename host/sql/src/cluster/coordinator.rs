//! A client's query, from its text to its last row.

use std::sync::Arc;
use std::time::Duration;

use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::execute_stream;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::prelude::SessionConfig;
use futures::TryStreamExt;
use futures::future::try_join_all;
use tokio::time::{Instant, timeout};
use wasmgrid_model::{ClusterMap, Error, NodeId, Result};
use wasmgrid_net::message::{CallId, Response, SqlQuery, SqlRequest, SqlResponse, unexpected};
use wasmgrid_net::{Call, Lane, Reply};
use wasmgrid_store::BATCH_BYTES;

use super::explain::{self, Measures};
use super::plan::Plan;
use super::share::{Joined, Share, as_read, unpack};
use super::{Engine, stages};
use crate::error::unwrap;
use crate::output::slices;
use crate::parse::Mode;
use crate::session::{self, Exec, SINGLE};

const TIMEOUT_MAX: Duration = Duration::from_secs(24 * 3600);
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
    let plan = clock.within(Plan::of(engine, &map, query, &parameters)).await?;
    let terms = plan.terms(id, engine.cluster.id(), &map, query, &parameters)?;
    let share = Joined::new(engine, terms, map.clone())?;
    let run = async {
        let mut run = clock.within(Run::new(&plan, &share)).await?;
        if plan.mode == Mode::Run {
            let rows = clock.within(run.start()).await?;
            return send(rows, &plan, &share, &mut clock, reply).await;
        }
        let measures = match plan.mode {
            Mode::Analyze => Some(clock.within(run.measure()).await?),
            _ => None,
        };
        explain::explain(engine, &map, &plan, &run.exec, &share.terms, &parameters, measures)
    };
    tokio::select! {
        biased;
        error = share.end() => Err(error),
        outcome = run => outcome,
        error = lost_node(engine, &map, &share) => Err(error),
    }
}

/// One run of a plan.
struct Run<'a> {
    share: &'a Arc<Share>,
    exec: Exec,
    config: SessionConfig,
    /// Whether the other nodes must join before it starts.
    gathers: bool,
    /// The calls that keep them in it.
    joins: Vec<Call>,
}

impl<'a> Run<'a> {
    async fn new(plan: &Plan, share: &'a Arc<Share>) -> Result<Self> {
        let exec = reset_plan_states(plan.exec.clone()).map_err(unwrap)?;
        let (exec, config) = match plan.wide && share.terms.nodes.len() > 1 {
            true => stages::cut(exec, share).await.map_err(unwrap)?,
            false => (exec, SINGLE.config().clone().with_extension(share.clone())),
        };
        Ok(Self {
            share,
            exec,
            config,
            gathers: plan.wide || plan.rereads || plan.mode == Mode::Analyze,
            joins: Vec::new(),
        })
    }

    async fn start(&mut self) -> Result<SendableRecordBatchStream> {
        let share = self.share;
        if self.gathers {
            let joins = others(share).into_iter().map(|node| join(share, node));
            (self.joins, _) = tokio::try_join!(try_join_all(joins), share.pins())?;
        }
        let exec = stages::with_pauses(self.exec.clone()).map_err(unwrap)?;
        execute_stream(exec, session::context(self.config.clone(), share.environment.clone())).map_err(unwrap)
    }

    /// Runs it for its figures alone.
    async fn measure(&mut self) -> Result<Measures> {
        let (started, share) = (Instant::now(), self.share);
        let count = self.start().await?.try_fold(0, async |rows, batch| Ok(rows + batch.num_rows() as u64));
        let rows = count.await.map_err(|error| share.budget.explain(error))?;
        let (elapsed, (mut rows_read, mut bytes_moved)) = (started.elapsed(), share.work());
        for node in others(share) {
            let response = share.call(node, SqlRequest::Work(share.terms.id)).await?.into_sql()?;
            let SqlResponse::Work { rows_read: rows, bytes_sent } = response else { return Err(unexpected()) };
            (rows_read, bytes_moved) = (rows_read + rows, bytes_moved + bytes_sent);
        }
        Ok(Measures { rows, elapsed, rows_read, bytes_moved })
    }
}

async fn join(share: &Share, node: NodeId) -> Result<Call> {
    let mut call = share.open(node, SqlRequest::Join(share.terms.clone()), Lane::Shared).await?;
    call.next().await.map_err(as_read)?.ok_or_else(unexpected)?;
    Ok(call)
}

fn others(share: &Share) -> Vec<NodeId> {
    share.terms.nodes.iter().map(|(node, _)| *node).filter(|node| *node != share.here()).collect()
}

async fn send(
    mut rows: SendableRecordBatchStream,
    plan: &Plan,
    share: &Share,
    clock: &mut Clock,
    reply: &Reply,
) -> Result<Response> {
    let (mut names, mut waiting) = (plan.output.names.clone(), plan.output.empty());
    while let Some(batch) =
        clock.within(async { rows.try_next().await.map_err(|error| share.budget.explain(error)) }).await?
    {
        for slice in slices(batch) {
            plan.output.append(&mut waiting, &slice)?;
            if waiting.len() >= MESSAGE_ROWS || waiting.bytes() >= BATCH_BYTES {
                let (names, rows) = (std::mem::take(&mut names), std::mem::replace(&mut waiting, plan.output.empty()));
                let sent = timeout(READER_WAIT_MAX, reply.send(SqlResponse::Rows { names, rows })).await;
                sent.map_err(|_| {
                    Error::job_failed(format!("the query's reader took no rows for {READER_WAIT_MAX:?}"))
                })??;
            }
        }
    }
    Ok(SqlResponse::Rows { names, rows: waiting }.into())
}

/// Ends once the map says that one of the query's nodes is gone, which its connection can take much longer to show.
async fn lost_node(engine: &Engine, then: &ClusterMap, share: &Share) -> Error {
    let (nodes, mut maps) = (others(share), engine.cluster.watch_map());
    let life =
        |map: &ClusterMap, node| map.members.get(node).filter(|member| member.up).map(|member| member.incarnation);
    loop {
        let now = maps.borrow_and_update().clone();
        if let Some(&node) = nodes.iter().find(|node| life(&now, node) != life(then, node)) {
            return Error::transient(format!("node {} went down during the query; run it again", then.name_of(node)));
        }
        if maps.changed().await.is_err() {
            return Error::transient("the query's node is stopping; run it again");
        }
    }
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
