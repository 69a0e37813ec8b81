//! A client's query, planned for any placement of its partitions.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{LogicalPlan, UserDefinedLogicalNode};
use datafusion::physical_planner::{DefaultPhysicalPlanner, ExtensionPlanner, PhysicalPlanner};
use datafusion::prelude::SessionConfig;
use wasmgrid_model::{CacheDef, ClusterMap, GroupId, NodeId, PartitionId, Result};
use wasmgrid_net::message::{CallId, SqlQuery, SqlTerms};

use super::fold::{Leaf, fold};
use super::leaf::{LeafExec, parts};
use super::{Engine, stages, sys};
use crate::access::Access;
use crate::error::{Fused, unwrap};
use crate::logical::{Logical, Name, is_recursive};
use crate::output::Output;
use crate::parse::Mode;
use crate::plans::Source;
use crate::scan::ScanExec;
use crate::session::{self, Exec, SINGLE};
use crate::table::CacheTable;

/// An index that finds at most this many rows has them brought to the coordinator, with no stages.
const FOUND_ROWS_MAX: u64 = 4096;
/// If no cache has more rows than this, the coordinator merges the partial totals, sparing them a shuffle.
const MERGED_ROWS_MAX: u64 = 200_000;
/// The rows of a cache of which the coordinator holds no copy.
const UNKNOWN_ROWS: u64 = 1_000_000;

pub struct Plan {
    /// Its leaves are [`LeafExec`]s. It is shared, so only copies of it may be executed.
    pub exec: Exec,
    pub mode: Mode,
    pub output: Output,
    /// A line about each join.
    pub joins: Vec<String>,
    /// Whether it has many streams, and so can be cut into stages.
    pub wide: bool,
    /// Whether it may read one partition more than once.
    pub rereads: bool,
    caches: Vec<Arc<CacheDef>>,
}

impl Plan {
    /// Plans a query, or finds it planned.
    pub async fn of(
        engine: &Engine,
        map: &ClusterMap,
        query: &SqlQuery,
        parameters: &[ScalarValue],
    ) -> Result<Arc<Self>> {
        let source = Source::new(&query.text, parameters);
        let is_current = |plan: &Arc<Self>| plan.caches.iter().all(|cache| map.caches.get(&cache.id) == Some(cache));
        if let Some(plan) = engine.plans.get(&source).filter(|plan| is_current(plan) && !query.assume_large) {
            return Ok(plan);
        }
        let logical = Logical::new(&query.text, parameters, &mut |name| -> Result<Arc<dyn TableProvider>> {
            match name {
                Name::Cache(name) => {
                    let cache = map.cache_named(name)?;
                    let rows = estimate_rows(engine, map, cache)?;
                    Ok(Arc::new(CacheTable::new(
                        cache.clone(),
                        if query.assume_large { rows + UNKNOWN_ROWS * 100 } else { rows },
                    )))
                }
                Name::View(name) => Ok(Arc::new(sys::View::new(name, engine.grid.clone())?)),
            }
        })?;
        let reusable = logical.reusable && !query.assume_large;
        let plan = Arc::new(Self::new(engine, map, logical, parameters).await.map_err(unwrap)?);
        if reusable {
            engine.plans.keep(source, plan.clone());
        }
        Ok(plan)
    }

    async fn new(engine: &Engine, map: &ClusterMap, logical: Logical, parameters: &[ScalarValue]) -> Fused<Self> {
        static SHUFFLED: LazyLock<SessionState> = LazyLock::new(|| state(stages::CONFIG.clone()));
        static MERGED: LazyLock<SessionState> =
            LazyLock::new(|| state(stages::CONFIG.clone().with_repartition_aggregations(false)));

        // A recursive query runs parts of its plan again and again, which stages cannot do.
        let recursive = is_recursive(&logical.plan);
        let widest = widest_scan(engine, map, &logical.plan, parameters)?.filter(|_| !recursive);
        let state: &SessionState = match widest {
            None => &SINGLE,
            Some(..=MERGED_ROWS_MAX) => &MERGED,
            Some(_) => &SHUFFLED,
        };
        let (folded, joins) = fold(logical.plan, map)?;
        let planner = DefaultPhysicalPlanner::with_extension_planners(vec![Arc::new(Leaves)]);
        let exec = planner.create_physical_plan(&folded, state).await?;
        let rereads = recursive || parts::<LeafExec>(&exec).iter().filter(|leaf| leaf.group.is_some()).count() > 1;
        let output = Output::new(logical.names, &exec.schema());
        Ok(Self { exec, mode: logical.mode, output, joins, wide: widest.is_some(), rereads, caches: logical.caches })
    }

    /// Which node reads which partition, for this run. It fails, naming the partition, if one has no primary.
    pub fn terms(
        &self,
        id: CallId,
        here: NodeId,
        map: &ClusterMap,
        query: &SqlQuery,
        parameters: &[ScalarValue],
    ) -> Result<SqlTerms> {
        let (mut partitions, mut replicated) = (BTreeSet::new(), BTreeSet::<GroupId>::new());
        for scan in self.scans() {
            let group = map.group(scan.cache.group)?;
            match &scan.bind(parameters).map_err(unwrap)?.access.keys {
                _ if group.replicated => drop(replicated.insert(group.id)),
                Some(keys) => partitions.extend(keys.iter().map(|key| group.locate(key.as_ref()))),
                None => {
                    partitions.extend((0..group.partition_count()).map(|number| PartitionId::new(group.id, number)))
                }
            }
        }
        let mut nodes = BTreeMap::<NodeId, Vec<PartitionId>>::new();
        for at in partitions {
            nodes.entry(map.primary(at)?.id).or_default().push(at);
        }
        // The engine runs a stage of one task on the coordinator. With a second, the owner gets its work.
        if nodes.len() < 2 {
            nodes.entry(here).or_default();
        }
        Ok(SqlTerms {
            id,
            parameters: query.parameters.clone(),
            memory_bytes: query.memory_bytes,
            nodes: nodes.into_iter().collect(),
            replicated: replicated.into_iter().collect(),
        })
    }

    pub fn scans(&self) -> impl Iterator<Item = &ScanExec> {
        parts::<LeafExec>(&self.exec).into_iter().flat_map(|leaf| parts::<ScanExec>(&leaf.plan))
    }
}

/// The index that a scan would use and about how many rows it would find, judged by a partition on this node.
pub fn sample_index(engine: &Engine, map: &ClusterMap, cache: &CacheDef, access: &Access) -> Option<(u16, u64)> {
    let group = map.group(cache.group).ok().filter(|_| !cache.schema.indexes.is_empty())?;
    let own = (0..).zip(&group.partitions).filter(|(_, owners)| owners.primary() == Some(engine.cluster.id()));
    let mut samples = own.filter_map(|(number, _)| engine.cluster.try_pin(PartitionId::new(group.id, number)));
    let sample = samples.find(|snapshot| snapshot.len(cache.id) > 0)?;
    let index = access.index(cache, &sample).ok()??;
    Some((index.column, index.rows * u64::from(group.partition_count())))
}

fn state(config: SessionConfig) -> SessionState {
    session::state(SessionStateBuilder::new().with_default_features(), config)
}

/// A cache's rows, judged by the copies on this node.
fn estimate_rows(engine: &Engine, map: &ClusterMap, cache: &CacheDef) -> Result<u64> {
    let copies = engine.cluster.copies(Some(cache.group));
    let rows: u64 =
        copies.iter().flat_map(|copy| &copy.rows).filter(|(id, _)| *id == cache.id).map(|(_, rows)| rows).sum();
    let partitions = u64::from(map.group(cache.group)?.partition_count());
    Ok((rows * partitions).checked_div(copies.len() as u64).unwrap_or(UNKNOWN_ROWS))
}

/// The rows of the largest partitioned cache that the plan reads other than by key or by a selective index.
fn widest_scan(
    engine: &Engine,
    map: &ClusterMap,
    plan: &LogicalPlan,
    parameters: &[ScalarValue],
) -> Fused<Option<u64>> {
    let mut widest = None;
    plan.apply(|node| {
        if let LogicalPlan::TableScan(scan) = node
            && let Some(table) = CacheTable::of(scan)
            && map.group(table.cache.group).is_ok_and(|group| !group.replicated)
        {
            let bound = table.plan_scan(scan.projection.as_ref(), &scan.filters)?.bind(parameters)?;
            let found = || sample_index(engine, map, &table.cache, &bound.access);
            if bound.access.keys.is_none() && found().is_none_or(|(_, rows)| rows > FOUND_ROWS_MAX) {
                widest = widest.max(Some(table.rows));
            }
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(widest)
}

/// Plans each [`Leaf`] by itself, as one stream.
struct Leaves;

#[async_trait]
impl ExtensionPlanner for Leaves {
    async fn plan_extension(
        &self,
        _: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        _: &[Exec],
        session: &dyn Session,
        _: &PhysicalPlanningContext,
    ) -> Fused<Option<Exec>> {
        let Some(leaf) = node.as_any().downcast_ref::<Leaf>() else { return Ok(None) };
        let plan = session::single_stream(&leaf.plan).await?;
        Ok(Some(Arc::new(LeafExec::new(leaf.number, leaf.group, plan, session.config().target_partitions()))))
    }
}
