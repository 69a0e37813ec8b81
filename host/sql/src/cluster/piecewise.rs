//! Has colocated joins, and groups by the affinity key, run for one partition at a time.
//!
//! Their tables then stay small, and as a partition's sealed rows are in the order of that key, they mostly need no hashing.

use std::sync::Arc;

use wasmgrid_model::{ClusterMap, Group};

use crate::plan::{Method, Op, Phase, Plan};

/// Starting the operators again for each partition pays from about this many rows in one.
const PARTITION_ROWS_MIN: f64 = 1000.0;

/// Changes a plan that has its exchanges.
pub fn split(plan: &mut Plan, map: &ClusterMap) {
    let gains = match &plan.op {
        Op::Join(_) => !is_kept(&plan.inputs[1]),
        op => matches!(op, Op::Aggregate(_)),
    };
    let is_large = |group: &&Arc<Group>| {
        plan.nodes().any(|node| node.rows >= PARTITION_ROWS_MIN * f64::from(group.partition_count()))
    };
    match gains.then(|| home(plan, map)).flatten().filter(is_large) {
        Some(group) => {
            split_kept(plan, map);
            *plan = std::mem::replace(plan, Plan::one_row()).under(Op::EachPartition(group.id));
        }
        None => plan.inputs.iter_mut().for_each(|input| split(input, map)),
    }
}

fn split_kept(plan: &mut Plan, map: &ClusterMap) {
    if is_kept(plan) { split(plan, map) } else { plan.inputs.iter_mut().for_each(|input| split_kept(input, map)) }
}

/// The group over whose partitions a plan's rows are those of each partition in turn. Where the rows that a join or an
/// aggregate needs together could be in different partitions, placement has put an exchange below it.
fn home<'a>(plan: &Plan, map: &'a ClusterMap) -> Option<&'a Arc<Group>> {
    let input = |at: usize| home(&plan.inputs[at], map);
    match &plan.op {
        Op::Scan(scan) => map.group(scan.cache.group).ok().filter(|group| !group.replicated),
        Op::Filter(_) | Op::Compute(_) => input(0),
        Op::Aggregate(aggregate) if aggregate.phase == Phase::Whole => input(0),
        Op::Join(join) => match join.method {
            Method::BuildRight if is_kept(&plan.inputs[1]) => input(0),
            Method::BuildRight | Method::BuildLeft => {
                input(0).filter(|left| input(1).is_some_and(|it| it.id == left.id))
            }
            Method::Apply(_) => None,
        },
        _ => None,
    }
}

fn is_kept(plan: &Plan) -> bool {
    matches!(plan.op, Op::Keep(..))
}
