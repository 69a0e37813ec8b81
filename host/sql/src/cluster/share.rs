//! One node's share in one query: its snapshots, its memory and its tasks.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use datafusion::common::internal_datafusion_err;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion_distributed::Worker;
use futures::future::try_join_all;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use wasmgrid_model::{ClusterMap, Error, NodeId, PartitionId, Result, Retry};
use wasmgrid_net::message::{Response, SqlRequest, SqlTerms};
use wasmgrid_net::{Call, Lane, Target};
use wasmgrid_record::cells;
use wasmgrid_store::{LocalTable, Snapshot};

use super::{Engine, leaf, stages};
use crate::budget::Budget;
use crate::error::{Fused, wrap};
use crate::parameters::{Parameters, scalar};
use crate::scan::{ScanExec, Sources};
use crate::session::{Exec, THREADS};

type Pins = HashMap<PartitionId, Snapshot>;

/// Every plan of the query that runs on this node finds it in its context.
pub struct Share {
    pub terms: SqlTerms,
    pub budget: Arc<Budget>,
    pub environment: Arc<RuntimeEnv>,
    pub ended: CancellationToken,
    engine: Arc<Engine>,
    map: Arc<ClusterMap>,
    parameters: Parameters,
    /// Taken once, so that all scans of a partition see the same rows.
    pins: tokio::sync::Mutex<Option<Arc<Pins>>>,
    worker: Mutex<Option<Worker>>,
    failure: OnceLock<Error>,
    rows_read: Arc<AtomicU64>,
    bytes_sent: AtomicU64,
}

/// Keeps a share open. Dropping it stops the query on this node, and frees what that holds.
pub struct Joined {
    share: Arc<Share>,
    listed: bool,
}

impl Joined {
    /// A share that other nodes' requests can find.
    pub fn new(engine: &Arc<Engine>, terms: SqlTerms, map: Arc<ClusterMap>) -> Result<Self> {
        let mut joined = Self::unlisted(engine, terms, map)?;
        engine.shares.lock().insert(joined.terms.id.0, joined.share.clone());
        joined.listed = true;
        Ok(joined)
    }

    pub fn unlisted(engine: &Arc<Engine>, terms: SqlTerms, map: Arc<ClusterMap>) -> Result<Self> {
        let budget = Budget::new(engine.cluster.memory(), terms.memory_bytes);
        let share = Share {
            parameters: unpack(&terms.parameters)?,
            terms,
            environment: budget.environment(),
            budget,
            ended: CancellationToken::new(),
            engine: engine.clone(),
            map,
            pins: Default::default(),
            worker: Mutex::default(),
            failure: OnceLock::new(),
            rows_read: Arc::default(),
            bytes_sent: AtomicU64::default(),
        };
        Ok(Self { share: Arc::new(share), listed: false })
    }
}

impl Deref for Joined {
    type Target = Arc<Share>;

    fn deref(&self) -> &Arc<Share> {
        &self.share
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        if self.listed {
            self.engine.shares.lock().remove(&self.terms.id.0);
        }
        self.ended.cancel();
        // The worker's tasks refer back to the share.
        let worker = self.worker.lock().take();
        if worker.is_some() {
            THREADS.spawn(sweep(Arc::downgrade(&self.share)));
        }
        if let Ok(mut pins) = self.pins.try_lock() {
            *pins = None;
        }
    }
}

impl Share {
    /// The share that a plan is being executed for.
    pub fn of(context: &TaskContext) -> Fused<Arc<Self>> {
        context.session_config().get_extension().ok_or_else(|| internal_datafusion_err!("a plan has no query"))
    }

    /// This node.
    pub fn here(&self) -> NodeId {
        self.engine.cluster.id()
    }

    /// The snapshots of this node's partitions, and of the replicated caches.
    pub async fn pins(&self) -> Result<Arc<Pins>> {
        let mut pins = self.pins.lock().await;
        self.check_open()?;
        if let Some(pins) = &*pins {
            return Ok(pins.clone());
        }
        let cluster = &self.engine.cluster;
        let own = self
            .terms
            .nodes
            .iter()
            .filter(|(node, _)| *node == self.here())
            .flat_map(|(_, own)| own.chunk_by(|a, b| a.group == b.group));
        let primaries = own.map(async |run: &[PartitionId]| {
            let numbers: Vec<u32> = run.iter().map(|at| at.number).collect();
            Ok::<_, Error>(run.iter().copied().zip(cluster.pin_all(run[0].group, &numbers).await?).collect::<Vec<_>>())
        });
        let copies = self
            .terms
            .replicated
            .iter()
            .map(async |&group| Ok((PartitionId::new(group, 0), cluster.pin_replicated(group).await?)));
        let (primaries, copies) = (primaries.collect::<Vec<_>>(), copies.collect::<Vec<_>>());
        let (primaries, copies) = tokio::try_join!(try_join_all(primaries), try_join_all(copies))?;
        Ok(pins.insert(Arc::new(primaries.into_iter().flatten().chain(copies).collect())).clone())
    }

    /// Runs a leaf's plan here, over these partitions and the replicated caches.
    pub async fn run(&self, plan: &Exec, partitions: &[PartitionId]) -> Fused<SendableRecordBatchStream> {
        let pins = self.pins().await.map_err(wrap)?;
        let pinned = |at: &PartitionId| {
            pins.get(at).cloned().ok_or_else(|| internal_datafusion_err!("{} is not pinned", self.map.describe(*at)))
        };
        let table = |scan: &ScanExec| {
            let whole = [PartitionId::new(scan.cache.group, 0)];
            let wanted = if self.terms.replicated.contains(&scan.cache.group) { &whole[..] } else { partitions };
            Ok(LocalTable {
                cache: scan.cache.clone(),
                snapshots: wanted.iter().map(pinned).collect::<Fused<_>>()?,
                affinity: None,
            })
        };
        let tables = leaf::parts::<ScanExec>(plan).into_iter().map(table).collect::<Fused<_>>()?;
        let sources = Sources { tables, parameters: self.parameters.clone(), rows_read: self.rows_read.clone() };
        sources.run(plan, self.environment.clone())
    }

    /// The datafusion-distributed worker that holds this node's tasks.
    pub fn worker(self: &Arc<Self>) -> Fused<Worker> {
        let mut worker = self.worker.lock();
        self.check_open().map_err(wrap)?;
        Ok(worker.get_or_insert_with(|| stages::worker(self.clone())).clone())
    }

    /// Sends another node a request that has one answer.
    pub async fn call(&self, node: NodeId, request: SqlRequest) -> Result<Response> {
        self.engine.cluster.pool().call(self.target(node)?, request).await.map_err(as_read)
    }

    /// Sends another node a request that has many.
    pub async fn open(&self, node: NodeId, request: SqlRequest, lane: Lane) -> Result<Call> {
        self.engine.cluster.pool().open(self.target(node)?, request, lane).await.map_err(as_read)
    }

    /// Counts bytes of plans or rows that go to another node.
    pub fn count_sent(&self, bytes: usize) {
        self.bytes_sent.fetch_add(bytes as u64, Relaxed);
    }

    /// The rows read and the bytes sent so far.
    pub fn work(&self) -> (u64, u64) {
        (self.rows_read.load(Relaxed), self.bytes_sent.load(Relaxed))
    }

    /// Ends the query on this node, for this reason.
    pub fn fail(&self, error: Error) {
        self.failure.get_or_init(|| error);
        self.ended.cancel();
    }

    /// Ends with an error once the query is over on this node.
    pub async fn end(&self) -> Error {
        self.ended.cancelled().await;
        self.why_ended()
    }

    /// Fails if it is over already.
    pub fn check_open(&self) -> Result<()> {
        if self.ended.is_cancelled() { Err(self.why_ended()) } else { Ok(()) }
    }

    fn why_ended(&self) -> Error {
        self.failure.get().cloned().unwrap_or_else(|| ended(self.engine.cluster.name()))
    }

    fn target(&self, node: NodeId) -> Result<Target<'_>> {
        let member =
            self.map.members.get(&node).ok_or_else(|| Error::transient("one of the query's nodes was removed"))?;
        Ok(Target::member(member, self.map.index))
    }
}

/// A worker's cache leaves its tasks to crossbeam's collector, which an idle node would never run again.
async fn sweep(share: Weak<Share>) {
    const EVERY: Duration = Duration::from_millis(50);
    const SWEEPS_MAX: usize = 1200;
    for _ in 0..SWEEPS_MAX {
        tokio::time::sleep(EVERY).await;
        if share.strong_count() == 0 {
            return;
        }
        crossbeam_epoch::pin().flush();
    }
}

/// Reads a query's parameters as they travel.
pub fn unpack(packed: &[u8]) -> Result<Parameters> {
    cells::Reader::new(packed).map(|value| scalar(value?)).collect()
}

/// The error of a request for a query that the node no longer works on.
pub fn ended(node: &str) -> Error {
    Error::transient(format!("node {node} has lost its part in the query; run it again"))
}

/// A query changes nothing, so a request that went unanswered has no outcome to be unsure of.
pub fn as_read(error: Error) -> Error {
    if error.retry() == Retry::Soon { Error::transient(error.message()) } else { error }
}
