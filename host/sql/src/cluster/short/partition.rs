//! A short query that reads one partition.

use futures::FutureExt;
use wasmgrid_cluster::Wanted;
use wasmgrid_expr::Expr;
use wasmgrid_model::{ClusterMap, PartitionId};
use wasmgrid_net::message::{SqlHome, SqlQuery};
use wasmgrid_record::{Batch, Value, cells};

use super::lane::{OnlyLane, result};
use super::may_be_short;
use crate::budget::Budget;
use crate::cluster::Engine;
use crate::cluster::planned::{Planned, access};
use crate::exec::now_micros;

/// The result, if this node is the primary of all that the query reads and it comes quickly.
pub fn from_partition(
    engine: &Engine,
    map: &ClusterMap,
    plan: &Planned,
    query: &SqlQuery,
    parameters: &[Expr],
) -> Option<Batch> {
    let (cluster, now_micros) = (&engine.cluster, now_micros());
    let (at, _) = only_partition(plan, map, parameters, now_micros).filter(|_| may_be_short(query))?;
    map.primary(at).ok().filter(|primary| primary.id == cluster.id())?;
    let wanted = Wanted { partitions: &[at], ..Wanted::default() };
    let pinned = cluster.pin_as_of(query.as_of, wanted).now_or_never()?.ok()?.pop()?;
    let budget = Budget::new(cluster.memory(), query.memory_bytes);
    result(plan, &OnlyLane::Snapshots(vec![(at.group, pinned.rows)]).env(budget, parameters.to_vec(), now_micros))
}

/// Where a client should send this query's text next time.
pub fn home(plan: &Planned, map: &ClusterMap, query: &SqlQuery, parameters: &[Expr]) -> Option<SqlHome> {
    let (partition, key) = only_partition(plan, map, parameters, now_micros()).filter(|_| may_be_short(query))?;
    let is_key = |value: Result<_, _>| value.is_ok_and(|value| key.as_ref().is_some_and(|key| key.as_ref() == value));
    let parameter = cells::Reader::new(&query.parameters).position(is_key);
    Some(SqlHome { partition, parameter: parameter.map(|number| number as u32) })
}

/// The one partition that a quick plan reads in this run, and an affinity key that it names there.
fn only_partition(
    plan: &Planned,
    map: &ClusterMap,
    parameters: &[Expr],
    now_micros: i64,
) -> Option<(PartitionId, Option<Value>)> {
    let (mut only, mut named) = (None, None);
    let mut is_only = |at: PartitionId| *only.get_or_insert(at) == at;
    for scan in plan.plan.scans().take_while(|_| plan.shortness.is_quick) {
        let group = map.group(scan.cache.group).ok().filter(|group| !group.replicated)?;
        let is_within = if group.partition_count() == 1 {
            is_only(PartitionId::new(group.id, 0))
        } else {
            let mut keys = access(scan, parameters, now_micros).ok()?.keys?;
            let is_within = keys.iter().all(|key| is_only(group.locate(key.as_ref())));
            named = keys.pop();
            is_within
        };
        if !is_within {
            return None;
        }
    }
    Some((only?, named))
}
