//! A part of a query that runs where its rows are.

use std::fmt;
use std::sync::{Arc, OnceLock};

use datafusion::common::Statistics;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, StatisticsArgs, StatisticsContext,
};
use datafusion_distributed::DistributedTaskContext;
use futures::{StreamExt, TryStreamExt, stream};
use wasmgrid_model::{GroupId, NodeId, PartitionId};
use wasmgrid_net::message::SqlRequest;

use super::codec;
use super::share::Share;
use super::wire::{self, Batches};
use crate::error::{Fused, wrap};
use crate::scan::{childless, leaf_properties};
use crate::session::Exec;

/// A plan whose rows for a set of partitions are its rows for each, put together.
///
/// Its streams, in all the tasks of its stage, deal the query's partitions among them. Each runs the plan here for
/// the partitions that are here and has their owners run it for the rest, so it is right in any task on any node.
#[derive(Debug)]
pub struct LeafExec {
    /// Its number in `EXPLAIN`.
    pub number: usize,
    /// The group whose partitions it reads, unless it reads only replicated caches.
    pub group: Option<GroupId>,
    pub plan: Exec,
    encoded: OnceLock<Vec<u8>>,
    statistics: OnceLock<Arc<Statistics>>,
    properties: Arc<PlanProperties>,
}

impl LeafExec {
    pub fn new(number: usize, group: Option<GroupId>, plan: Exec, streams: usize) -> Self {
        let properties = leaf_properties(plan.schema(), streams);
        Self { number, group, plan, encoded: OnceLock::new(), statistics: OnceLock::new(), properties }
    }

    pub fn streams(&self) -> usize {
        self.properties.partitioning.partition_count()
    }

    /// Its plan, as it travels.
    pub fn encoded(&self) -> Fused<Vec<u8>> {
        if let Some(bytes) = self.encoded.get() {
            return Ok(bytes.clone());
        }
        let bytes = codec::encode(self.plan.clone())?;
        Ok(self.encoded.get_or_init(|| bytes).clone())
    }

    /// What one stream of one task reads, by node.
    fn dealt(&self, share: &Share, task: &DistributedTaskContext, stream: usize) -> Vec<(NodeId, Vec<PartitionId>)> {
        let Some(group) = self.group else {
            return Vec::from_iter((task.task_index == 0 && stream == 0).then(|| (share.here(), Vec::new())));
        };
        let of_stream = |(node, partitions): &(NodeId, Vec<PartitionId>)| {
            let own = partitions.iter().filter(|at| at.group == group).skip(stream).step_by(self.streams());
            (*node, own.copied().collect::<Vec<_>>())
        };
        let nodes = share.terms.nodes.iter().skip(task.task_index).step_by(task.task_count);
        nodes.map(of_stream).filter(|(_, partitions)| !partitions.is_empty()).collect()
    }

    fn read(&self, share: Arc<Share>, node: NodeId, partitions: Vec<PartitionId>) -> Fused<Batches> {
        if node != share.here() {
            let (terms, plan) = (share.terms.clone(), self.encoded()?);
            share.count_sent(plan.len());
            return Ok(wire::receive(share, node, SqlRequest::Leaf { terms, plan, partitions }));
        }
        let plan = self.plan.clone();
        let rows = async move {
            let rows = share.run(&plan, &partitions).await?;
            // The engine's background tasks may outlive the query by a while, and must not go on working for it.
            Fused::Ok(rows.map(move |batch| share.check_open().map_err(wrap).and(batch)))
        };
        Ok(stream::once(rows).try_flatten().boxed())
    }
}

impl ExecutionPlan for LeafExec {
    childless!();

    fn execute(&self, stream: usize, context: Arc<TaskContext>) -> Fused<SendableRecordBatchStream> {
        let share = Share::of(&context)?;
        let dealt = self.dealt(&share, &DistributedTaskContext::from_ctx(&context), stream);
        let reads = dealt.into_iter().map(|(node, partitions)| self.read(share.clone(), node, partitions));
        let rows = stream::select_all(reads.collect::<Fused<Vec<_>>>()?);
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows)))
    }

    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], _: &StatisticsArgs) -> Fused<Arc<Statistics>> {
        if let Some(statistics) = self.statistics.get() {
            return Ok(statistics.clone());
        }
        let of_plan = StatisticsContext::new().compute(&*self.plan, &StatisticsArgs::new())?;
        // What is exact for one run of the plan is not for all of them together.
        Ok(self.statistics.get_or_init(|| Arc::new(Statistics::clone(&of_plan).to_inexact())).clone())
    }
}

impl DisplayAs for LeafExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LeafExec: leaf {}", self.number)
    }
}

/// The nodes of one type in a plan.
pub fn parts<T: ExecutionPlan>(plan: &Exec) -> Vec<&T> {
    let (mut found, mut waiting) = (Vec::new(), vec![plan]);
    while let Some(node) = waiting.pop() {
        found.extend(node.downcast_ref::<T>());
        waiting.extend(node.children().into_iter().rev());
    }
    found
}
