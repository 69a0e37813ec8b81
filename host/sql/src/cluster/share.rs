//! One node's share in one query: its snapshots, its memory and its stages.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;
use wasmgrid_client::{Grid, Transaction};
use wasmgrid_cluster::Wanted;
use wasmgrid_expr::Expr;
use wasmgrid_model::{ClusterMap, Enlisted, Error, NodeId, PartitionId, Result, Retry};
use wasmgrid_net::message::{Response, SqlRequest, SqlTerms};
use wasmgrid_net::{Responses, StreamChoice, Target};
use wasmgrid_store::Snapshot;

use super::Engine;
use super::outlet::{Outlet, Reader};
use crate::budget::Budget;
use crate::error::fault;
use crate::exec::Run;
use crate::plan::{Op, Plan, Route};
use crate::threads::THREADS;

pub struct Share {
    pub terms: SqlTerms,
    pub plan: Arc<Plan>,
    pub run: Arc<Run>,
    /// Whether the other nodes have joined. If not, each is read once, and that request tells it the terms.
    has_joins: bool,
    ended: CancellationToken,
    pub engine: Arc<Engine>,
    /// On the coordinator, the transaction that the statement is part of.
    pub transaction: Option<Transaction>,
    pub map: Arc<ClusterMap>,
    /// Taken once, so that all scans of a partition see the same rows.
    pinned: OnceCell<()>,
    snapshots: Mutex<HashMap<PartitionId, Snapshot>>,
    /// The stages that run here. They all start when the first is read, by which time every node has joined.
    outlets: OnceLock<HashMap<u32, Arc<Outlet>>>,
    failure: OnceLock<Error>,
    bytes_sent: AtomicU64,
    _enlisted: Enlisted,
}

/// Keeps a share open. Dropping it stops the query on this node, and frees what that holds.
pub struct Joined(Arc<Share>);

impl Joined {
    /// With `has_joins`, other nodes' requests can find it.
    pub fn new(
        engine: &Arc<Engine>,
        terms: SqlTerms,
        plan: Arc<Plan>,
        map: Arc<ClusterMap>,
        has_joins: bool,
        transaction: Option<Transaction>,
    ) -> Result<Self> {
        let budget = Budget::new(engine.cluster.memory(), terms.memory_bytes);
        let run = Run::new(budget.clone(), unpack(&terms.parameters)?, terms.now_micros, None);
        let share = Arc::new_cyclic(|share: &Weak<Share>| {
            let share = share.clone();
            let stop = move |error| share.upgrade().into_iter().for_each(|share| share.fail(Error::clone(&error)));
            Share {
                terms,
                plan,
                run,
                has_joins,
                ended: CancellationToken::new(),
                engine: engine.clone(),
                transaction,
                map,
                pinned: OnceCell::new(),
                snapshots: Mutex::default(),
                outlets: OnceLock::new(),
                failure: OnceLock::new(),
                bytes_sent: AtomicU64::default(),
                _enlisted: engine.cluster.memory().enlist(move || budget.taken(), stop),
            }
        });
        if has_joins {
            engine.shares.lock().insert(share.terms.id.0, share.clone());
        }
        Ok(Self(share))
    }

    /// The share of a node that is sent the terms.
    pub fn sent(engine: &Arc<Engine>, terms: SqlTerms, has_joins: bool) -> Result<Self> {
        let plan = Arc::new(postcard::from_bytes(&terms.plan).map_err(fault)?);
        Self::new(engine, terms, plan, engine.cluster.map(), has_joins, None)
    }
}

impl Deref for Joined {
    type Target = Arc<Share>;

    fn deref(&self) -> &Arc<Share> {
        &self.0
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        if self.has_joins {
            self.engine.shares.lock().remove(&self.terms.id.0);
        }
        self.ended.cancel();
        self.snapshots.lock().clear();
    }
}

impl Share {
    /// This node.
    pub fn here(&self) -> NodeId {
        self.engine.cluster.id()
    }

    pub fn grid(&self) -> &Grid {
        &self.engine.grid
    }

    /// This node's place among those that run the query's lanes.
    pub fn position(&self) -> Option<usize> {
        self.terms.nodes.iter().position(|(node, _)| *node == self.here())
    }

    /// The partitions that this node reads.
    pub fn partitions(&self) -> &[PartitionId] {
        self.position().map_or(&[], |own| &self.terms.nodes[own].1)
    }

    /// Takes the snapshots of those partitions and of the replicated caches, unless that is done.
    pub async fn pin(&self) -> Result<()> {
        let cluster = &self.engine.cluster;
        let pin = || async {
            let (partitions, replicated) = (self.partitions(), &self.terms.replicated);
            let pinned = cluster.pin_as_of(self.terms.as_of, Wanted { partitions, key: None, replicated }).await?;
            let all = partitions.iter().copied().chain(replicated.iter().map(|&group| PartitionId::new(group, 0)));
            self.snapshots.lock().extend(all.zip(pinned.into_iter().map(|pinned| pinned.rows)));
            Ok::<_, Error>(())
        };
        self.pinned.get_or_try_init(pin).await.copied()
    }

    pub fn snapshots(&self, partitions: &[PartitionId]) -> Result<Vec<Snapshot>> {
        let pinned = self.snapshots.lock();
        partitions.iter().map(|at| pinned.get(at).cloned().ok_or_else(|| self.why_ended())).collect()
    }

    /// How many queues a stage has on each node.
    pub fn queues(&self, route: &Route) -> usize {
        let (nodes, lanes) = (self.terms.nodes.len(), self.terms.lanes as usize);
        match route {
            Route::Gather => 1,
            Route::Merge(_) => lanes,
            Route::Broadcast => nodes,
            Route::Hash(_) => nodes * lanes,
        }
    }

    /// One queue of a stage that runs here.
    pub fn read(self: &Arc<Self>, stage: u32, queue: usize) -> Result<Reader> {
        self.outlets
            .get_or_init(|| self.start())
            .get(&stage)
            .ok_or_else(|| fault("a stage does not run here"))?
            .read(queue)
    }

    fn start(self: &Arc<Self>) -> HashMap<u32, Arc<Outlet>> {
        let mut outlets = HashMap::new();
        for node in self.plan.nodes() {
            let Op::Exchange(exchange) = &node.op else { continue };
            let lanes: Vec<Option<usize>> = match exchange.spread {
                true if self.position().is_some() => (0..self.terms.lanes as usize).map(Some).collect(),
                false if self.terms.coordinator == self.here() => vec![None],
                _ => continue,
            };
            outlets.entry(exchange.stage).or_insert_with(|| {
                let outlet = Outlet::new(self.queues(&exchange.route), lanes.len());
                for lane in lanes {
                    THREADS.spawn(super::lane::Lane::produce(self.clone(), exchange.stage, lane, outlet.clone()));
                }
                outlet
            });
        }
        outlets
    }

    /// The terms, if a node that is read has not been told them.
    pub fn terms_for_read(&self) -> Option<SqlTerms> {
        (!self.has_joins).then(|| self.terms.clone())
    }

    /// Sends another node a request that has one answer.
    pub async fn call(&self, node: NodeId, request: SqlRequest) -> Result<Response> {
        self.engine.cluster.pool().call(self.target(node)?, request).await.map_err(as_read)
    }

    /// Sends another node a request that has many.
    pub async fn open(&self, node: NodeId, request: SqlRequest, stream: StreamChoice) -> Result<Responses> {
        self.engine.cluster.pool().open(self.target(node)?, request, stream).await.map_err(as_read)
    }

    /// Counts bytes of plans or rows that go to another node.
    pub fn count_sent(&self, bytes: usize) {
        self.bytes_sent.fetch_add(bytes as u64, Relaxed);
    }

    /// The rows read and the bytes sent so far.
    pub fn work(&self) -> (u64, u64) {
        (self.run.rows_read.load(Relaxed), self.bytes_sent.load(Relaxed))
    }

    /// Ends the query on this node, for this reason.
    fn fail(&self, error: Error) {
        self.failure.get_or_init(|| error);
        self.ended.cancel();
    }

    /// Ends with an error once the query is over on this node.
    pub async fn end(&self) -> Error {
        self.ended.cancelled().await;
        self.why_ended()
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

/// Reads a query's parameters as they travel.
pub fn unpack(packed: &[u8]) -> Result<Vec<Expr>> {
    postcard::from_bytes(packed).map_err(fault)
}

/// The error of a request for a query that the node no longer works on.
pub fn ended(node: &str) -> Error {
    Error::transient(format!("node {node} has lost its part in the query; run it again"))
}

/// A query changes nothing, so a request that went unanswered has no outcome to be unsure of.
pub fn as_read(error: Error) -> Error {
    if error.retry() == Retry::Soon { Error::transient(error.message()) } else { error }
}
