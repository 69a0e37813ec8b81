//! The rewrites of a bound plan. There are no others, and the differential test exercises each.

mod decorrelate;
mod estimate;
mod infer;
mod keep;
mod order;
mod prune;
mod push;

use wasmgrid_expr::Expr;
use wasmgrid_model::CacheDef;
use wasmgrid_store::Snapshot;

use self::estimate::Estimator;
pub use self::estimate::FAMILY_ROWS;
use crate::plan::{ColumnSet, Labels, Plan};

/// What is known of a cache's rows.
pub struct Size {
    pub rows: u64,
    /// Whether they are all at hand wherever the query runs.
    pub everywhere: bool,
    /// Some of them.
    pub sample: Option<Snapshot>,
}

/// The facts that a plan is shaped by. They change its speed, and never its rows.
pub struct Facts<'a> {
    pub size: &'a dyn Fn(&CacheDef) -> Size,
    pub nodes: usize,
    /// The parameters of the run that it is planned for.
    pub parameters: &'a [Expr],
}

pub fn optimize(plan: Plan, wanted: &ColumnSet, labels: &mut Labels, facts: &Facts<'_>) -> Plan {
    let plan = decorrelate::decorrelate(plan, labels);
    let plan = keep::release_single_uses(plan);
    let plan = push::push_all(plan);
    let plan = infer::copy_constants(plan);
    let plan = prune::prune(plan, wanted);
    let plan = Estimator::new(facts, &plan).order(plan);
    let plan = prune::prune(plan, wanted);
    keep::keep_invariants(plan, labels)
}
