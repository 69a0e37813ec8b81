//! Has datafusion-distributed cut a plan into stages, with one task on each of the query's nodes.

use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::internal_datafusion_err;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_expr::OrderingRequirements;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::prelude::SessionConfig;
use datafusion_distributed::{
    DesiredTaskCountEvent, DesiredTaskCountEventResponse, DistributedConfig, DistributedExt, DistributedTaskContext,
    NetworkBoundaryExt, RouteTasksEvent, RouteTasksEventResponse, SessionStateBuilderExt, Worker,
    WorkerPlanRewriteEvent, WorkerPlanRewriteEventResponse, WorkerQueryContext,
};

use super::channel::{Channels, url};
use super::codec::Codec;
use super::leaf::LeafExec;
use super::share::Share;
use crate::budget::DISKLESS;
use crate::error::Fused;
use crate::session::{self, Exec};

/// More streams on a node would each cost a call to every other node, at every shuffle.
const STREAMS_MAX: usize = 16;
/// The smaller side of a join goes whole to every node up to this size, which leaves the other side where it is.
const BROADCAST_BYTES_MAX: usize = 16 << 20;
const BROADCAST_ROWS_MAX: usize = 512 << 10;

/// The settings of a plan that is spread over the cluster.
pub static CONFIG: LazyLock<SessionConfig> = LazyLock::new(|| {
    // With one stream, DataFusion takes a node's rows for all there are, and finishes an aggregate in every task.
    let mut config = session::config(session::cores().clamp(2, STREAMS_MAX));
    let options = config.options_mut();
    options.optimizer.hash_join_single_partition_threshold = BROADCAST_BYTES_MAX;
    options.optimizer.hash_join_single_partition_threshold_rows = BROADCAST_ROWS_MAX;
    let mut distributed = DistributedConfig::default();
    distributed.collect_metrics = false;
    // Each task reads its own node's partitions, so it must run every branch of a union.
    distributed.children_isolator_unions = false;
    config
        .with_distributed_option_extension(distributed)
        .with_distributed_user_codec(Codec)
        .with_distributed_channel_resolver(Channels)
        .with_distributed_worker_plan_rewrite_handler(prepare_task)
});

/// Does nothing but cut plans.
static CUTTER: LazyLock<SessionState> = LazyLock::new(|| {
    let config = CONFIG
        .clone()
        .with_distributed_desired_task_count_handler(every_node)
        .with_distributed_route_tasks_handler(route);
    let builder = SessionStateBuilder::new().with_config(config).with_runtime_env(DISKLESS.clone());
    builder.with_query_planner(Arc::new(Given)).with_distributed_planner().build()
});

/// The plan in stages, and the settings to execute it with.
pub async fn cut(plan: Exec, share: &Arc<Share>) -> Fused<(Exec, SessionConfig)> {
    let mut state = CUTTER.clone();
    let config = state.config_mut();
    config.set_distributed_max_tasks_per_stage(share.terms.nodes.len())?;
    config.set_extension(share.clone());
    config.set_extension(Arc::new(plan));
    let staged = state.query_planner().create_physical_plan(&LogicalPlanBuilder::empty(false).build()?, &state).await?;
    Ok((staged, state.config().clone()))
}

/// Has the joins that the coordinator runs itself pause. Each worker does the same for its task's.
pub fn with_pauses(plan: Exec) -> Fused<Exec> {
    let own = |node: Exec| {
        let next = if node.is_network_boundary() { TreeNodeRecursion::Jump } else { TreeNodeRecursion::Continue };
        Ok(Transformed::new(node, false, next))
    };
    Ok(plan.transform_down_up(own, |node| Ok(session::pause(node)))?.data)
}

/// A worker for one query's tasks on this node.
pub fn worker(share: Arc<Share>) -> Worker {
    let environment = share.environment.clone();
    let session = move |mut context: WorkerQueryContext| {
        // No setting comes from the coordinator. Nor is the worker's link to itself kept, which would never be freed.
        let mut config = CONFIG.clone().with_extension(share.clone());
        let given = context.builder.config().as_ref().and_then(|given| given.get_extension::<DistributedTaskContext>());
        let state = given.ok_or_else(|| internal_datafusion_err!("a task has no number")).map(|task| {
            config.set_extension(task);
            session::state(context.builder, config)
        });
        std::future::ready(state)
    };
    Worker::from_session_builder(session).with_runtime_env(environment)
}

fn prepare_task(event: WorkerPlanRewriteEvent<'_>) -> Fused<WorkerPlanRewriteEventResponse> {
    session::with_pauses(event.plan.transform_up(sort_for_window)?.data).map(WorkerPlanRewriteEventResponse::new)
}

/// The planner does not sort by a column that a filter has made constant. A task whose filter is in an earlier stage
/// does not know that, so its window would refuse its input.
fn sort_for_window(node: Exec) -> Fused<Transformed<Exec>> {
    let is_window = node.is::<BoundedWindowAggExec>() || node.is::<WindowAggExec>();
    let needed = node.required_input_ordering().pop().flatten().filter(|_| is_window);
    let Some(needed) = needed.map(OrderingRequirements::into_single) else { return Ok(Transformed::no(node)) };
    node.map_children(|input| {
        if input.equivalence_properties().ordering_satisfy_requirement(needed.clone())? {
            return Ok(Transformed::no(input));
        }
        Ok(Transformed::yes(Arc::new(SortExec::new(needed.clone().into(), input).with_preserve_partitioning(true))))
    })
}

fn every_node(event: DesiredTaskCountEvent<'_>) -> Option<Fused<DesiredTaskCountEventResponse>> {
    let (leaf, share) = (event.plan.downcast_ref::<LeafExec>()?, event.session_config.get_extension::<Share>()?);
    Some(Ok(DesiredTaskCountEventResponse::desired(if leaf.group.is_some() { share.terms.nodes.len() } else { 1 })))
}

/// Task `n` runs on the query's node `n`, where [`LeafExec`] expects it, and a stage of one task runs here.
fn route(event: RouteTasksEvent<'_>) -> Option<Fused<RouteTasksEventResponse>> {
    Some(Share::of(&event.task_ctx).map(|share| {
        RouteTasksEventResponse::new(match event.task_count {
            1 => vec![url(share.here())],
            tasks => share.terms.nodes.iter().take(tasks).map(|(node, _)| url(*node)).collect(),
        })
    }))
}

/// datafusion-distributed cuts only what a planner gives it. This one gives the plan in the session's settings.
#[derive(Debug)]
struct Given;

#[async_trait]
impl QueryPlanner for Given {
    async fn create_physical_plan(&self, _: &LogicalPlan, session: &dyn Session) -> Fused<Exec> {
        let plan = session.config().get_extension::<Exec>().map(|plan| Exec::clone(&plan));
        plan.ok_or_else(|| internal_datafusion_err!("there is no plan to cut"))
    }
}
