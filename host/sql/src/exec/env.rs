//! What a running plan can reach: its query, its place in the cluster, and the outer row.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use wasmgrid_expr::{ColumnId, Expr};
use wasmgrid_model::{CacheDef, ClusterMap, Error, GroupId, Result};
use wasmgrid_record::Batch;
use wasmgrid_store::LocalTable;

use super::chunk::{Gathering, Kept};
use super::join::Table;
use super::{Rows, open_as, open_coded, positions};
use crate::budget::Budget;
use crate::error::fault;
use crate::plan::{Exchange, Plan};
use crate::write::{Edit, Edited};

/// How long a lane works before it lets others have the thread, and its query be stopped.
const TURN_MICROS: u64 = 2000;

/// One run of a query on one node, which its lanes share.
pub struct Run {
    pub budget: Budget,
    pub parameters: Vec<Expr>,
    /// When the query began, which is `now()` on every node.
    pub now_micros: i64,
    /// The rows taken from snapshots, before filtering.
    pub rows_read: AtomicU64,
    /// For a run on a thread that has other work: the time after which it fails with [`too_slow`], or pauses for good.
    pub hurry: Option<Duration>,
    pub(super) started: Instant,
    kept: Once<ColumnId, Kept>,
    /// The hash tables of kept rows, by the address of their join.
    pub(super) tables: Once<usize, Table>,
}

/// Where a lane finds its rows. A lane is one of the streams in which a node runs a stage.
#[async_trait]
pub trait Site: Send + Sync {
    /// Of a partitioned cache it gives all this lane's partitions, or only the one at this place among them.
    fn table(&self, cache: &Arc<CacheDef>, only: Option<usize>) -> Result<LocalTable>;

    /// In how many parts [`table`](Self::table) can give a group's rows.
    fn partitions(&self, _group: GroupId) -> usize {
        1
    }

    async fn view(&self, _name: &str) -> Result<Batch> {
        Err(fault("there are no views here"))
    }

    /// The map that `pg_catalog` describes.
    fn map(&self) -> Result<Arc<ClusterMap>> {
        Err(fault("there are no catalogs here"))
    }

    /// This lane's rows of a stage.
    async fn receive<'a>(&self, _exchange: &'a Exchange, _stage: &'a Plan, _env: &Env) -> Result<Rows<'a>> {
        Err(fault("there are no other nodes here"))
    }

    /// Stages an edit of any rows in the statement's transaction.
    async fn edit(&self, _cache: &CacheDef, _edit: &Edit, _rows: &Batch) -> Result<Edited> {
        Err(fault("there is no transaction here"))
    }

    /// The first of `count` identities in a row.
    async fn identities(&self, _cache: &CacheDef, _column: u16, _count: usize) -> Result<i64> {
        Err(fault("there are no identities here"))
    }

    /// See [`Edit::is_checked`].
    fn checks_writes(&self) -> bool {
        true
    }

    /// Whether it is the first lane of the cluster.
    fn is_first(&self) -> bool {
        true
    }
}

#[derive(Clone)]
pub struct Env {
    pub run: Arc<Run>,
    pub(super) site: Arc<dyn Site>,
    /// The values of the outer queries' columns.
    pub(super) outer: Vec<(ColumnId, Expr)>,
    /// The last round of each recursion that is under way.
    pub(super) rounds: Vec<(ColumnId, Arc<Kept>)>,
    /// Which of the lane's partitions is read, if they are taken one at a time.
    pub(super) partition: Option<usize>,
    /// When the lane last paused, in microseconds from the start.
    paused: Arc<AtomicU64>,
}

/// Values that the first lane to want each makes for all.
pub(super) struct Once<K, V>(Mutex<HashMap<K, Made<V>>>);

type Made<V> = Arc<OnceCell<Result<Arc<V>>>>;

pub fn now_micros() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as i64)
}

/// The end of a run in a hurry that needs more time. No user sees it.
pub fn too_slow() -> Error {
    Error::job_failed("the query is not short")
}

impl Run {
    pub fn new(budget: Budget, parameters: Vec<Expr>, now_micros: i64, hurry: Option<Duration>) -> Arc<Self> {
        let (kept, tables) = (Once(Mutex::default()), Once(Mutex::default()));
        Arc::new(Self {
            budget,
            parameters,
            now_micros,
            rows_read: AtomicU64::new(0),
            hurry,
            started: Instant::now(),
            kept,
            tables,
        })
    }
}

impl<K: Hash + Eq, V> Once<K, V> {
    pub async fn get(&self, key: K, make: impl Future<Output = Result<V>>) -> Result<Arc<V>> {
        let cell = self.0.lock().entry(key).or_default().clone();
        cell.get_or_init(|| async { make.await.map(Arc::new) }).await.clone()
    }
}

impl Env {
    pub fn new(run: Arc<Run>, site: Arc<dyn Site>) -> Self {
        let paused = Arc::new(AtomicU64::new(run.started.elapsed().as_micros() as u64));
        Self { run, site, outer: Vec::new(), rounds: Vec::new(), partition: None, paused }
    }

    pub fn budget(&self) -> &Budget {
        &self.run.budget
    }

    /// All of this lane's rows of a cache.
    pub fn table(&self, cache: &Arc<CacheDef>) -> Result<LocalTable> {
        self.site.table(cache, None)
    }

    /// An expression with the parameters and the outer row put in.
    pub fn resolve(&self, expr: &Expr) -> Result<Expr> {
        let outer = |id| self.outer.iter().rev().find(|(column, _)| *column == id).map(|(_, value)| value.clone());
        expr.resolve(&self.run.parameters, self.run.now_micros, &outer)
    }

    /// Gives way, if the lane has had its turn.
    pub async fn pause(&self) {
        let now = || self.run.started.elapsed().as_micros() as u64;
        let turn = self.run.hurry.map_or(TURN_MICROS, |limit| limit.as_micros() as u64);
        if now().saturating_sub(self.paused.load(Relaxed)) > turn {
            tokio::task::yield_now().await;
            self.paused.store(now(), Relaxed);
        }
    }

    /// These columns of a plan, which is run only if no lane of this node has done so.
    pub(super) async fn keep(&self, id: ColumnId, plan: &Plan, columns: &[ColumnId]) -> Result<Arc<Kept>> {
        self.run.kept.get(id, self.gather(plan, columns)).await
    }

    /// These columns of all of a plan's rows.
    async fn gather(&self, plan: &Plan, columns: &[ColumnId]) -> Result<Kept> {
        let types = positions(&plan.columns, columns.iter().copied())?.into_iter().map(|at| plan.columns[at].ty);
        Gathering::all(open_as(plan, columns, self).await?, self.budget()).await?.finish(types, self.budget())
    }

    /// All of a plan's rows, some of whose columns may be coded.
    pub(super) async fn gather_coded(&self, plan: &Plan) -> Result<Kept> {
        let types = plan.columns.iter().map(|column| column.ty);
        Gathering::all(open_coded(plan, self).await?, self.budget()).await?.finish(types, self.budget())
    }

    pub(super) fn work(&self, id: ColumnId) -> Result<Arc<Kept>> {
        let round = self.rounds.iter().rev().find(|(recursion, _)| *recursion == id);
        round.map(|(_, rows)| rows.clone()).ok_or_else(|| fault("a recursion is not under way"))
    }
}
