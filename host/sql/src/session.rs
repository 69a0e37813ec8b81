//! DataFusion's settings, and the threads that queries run on. Nothing here exists before the first query.

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::{Arc, LazyLock};

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SessionState, SessionStateBuilder, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion::prelude::SessionConfig;
use tokio::runtime::{Builder, Runtime};
use wasmgrid_store::arrow::UTC;

use crate::budget::DISKLESS;
use crate::error::Fused;
use crate::exact;

/// Planning recurses as deep as the query is. Only the pages that it touches take memory.
const STACK_BYTES: usize = 32 << 20;

/// A physical plan.
pub type Exec = Arc<dyn ExecutionPlan>;

/// The threads that queries run on, one for each core. They give way to gets, heartbeats and short jobs.
pub static THREADS: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(cores()).thread_name("sql").thread_stack_size(STACK_BYTES).enable_time();
    #[cfg(feature = "cluster")]
    builder.on_thread_start(wasmgrid_cluster::lower_priority);
    builder.build().expect("the process can start threads")
});

/// Plans queries, and parts of queries, that run as one stream.
pub static SINGLE: LazyLock<SessionState> =
    LazyLock::new(|| state(SessionStateBuilder::new().with_default_features(), config(1)));

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

/// The settings of a plan that runs as this many streams on each node. Every node makes its own from here.
pub fn config(streams: usize) -> SessionConfig {
    let mut config = SessionConfig::new().with_target_partitions(streams).with_create_default_catalog_and_schema(false);
    let options = config.options_mut();
    options.sql_parser.parse_float_as_decimal = true;
    options.sql_parser.map_string_types_to_utf8view = false;
    options.execution.time_zone = Some(UTC.to_owned());
    options.execution.skip_physical_aggregate_schema_check = true;
    // A stream holds only its share of a dense range of keys, which an array still serves better than a hash table.
    options.execution.perfect_hash_join_min_key_density = 0.1;
    // These two put state into a plan, which could then be neither run again nor cut into stages.
    options.optimizer.enable_physical_uncorrelated_scalar_subquery = false;
    options.optimizer.enable_dynamic_filter_pushdown = false;
    options.optimizer.enable_join_dynamic_filter_pushdown = false;
    options.optimizer.enable_topk_dynamic_filter_pushdown = false;
    options.optimizer.enable_aggregate_dynamic_filter_pushdown = false;
    config
}

/// Adds our rules and functions to a builder that has DataFusion's.
pub fn state(defaults: SessionStateBuilder, config: SessionConfig) -> SessionState {
    let mut builder = defaults.with_config(config).with_analyzer_rules(exact::rules());
    builder.scalar_functions().get_or_insert_default().extend(exact::functions());
    builder.runtime_env().get_or_insert_with(|| DISKLESS.clone());
    let mut state = builder.build();
    state.mark_start_execution();
    state
}

/// What a plan is executed in. It has no functions, as a plan holds its own.
pub fn context(config: SessionConfig, environment: Arc<RuntimeEnv>) -> Arc<TaskContext> {
    let (scalar, higher, aggregate, window) = (HashMap::new(), HashMap::new(), HashMap::new(), HashMap::new());
    Arc::new(TaskContext::new(None, String::new(), config, scalar, higher, aggregate, window, environment))
}

/// The physical plan of an optimized logical one, as one stream.
pub async fn single_stream(plan: &LogicalPlan) -> Fused<Exec> {
    with_pauses(DefaultPhysicalPlanner::default().create_physical_plan(plan, &*SINGLE).await?)
}

/// Has each join pause now and then. One can turn a batch into endless others, which no limit or cancel would stop.
pub fn with_pauses(plan: Exec) -> Fused<Exec> {
    Ok(plan.transform_up(|node| Ok(pause(node)))?.data)
}

/// The node under a pause, if it is a join.
pub fn pause(node: Exec) -> Transformed<Exec> {
    if is_join(&node) { Transformed::yes(Arc::new(CooperativeExec::new(node))) } else { Transformed::no(node) }
}

pub fn is_join(node: &Exec) -> bool {
    node.is::<HashJoinExec>() || node.is::<NestedLoopJoinExec>() || node.is::<CrossJoinExec>()
}
