//! A short query that reads one partition.

use futures::FutureExt;
use wasmgrid_cluster::Wanted;
use wasmgrid_model::{ClusterMap, PartitionId};
use wasmgrid_record::Value;

use super::lane::{OnlyLane, result};
use super::may_be_short;
use crate::budget::Budget;
use crate::cluster::Engine;
use crate::cluster::ask::Ask;
use crate::cluster::planned::{Planned, access};
use crate::exec::Chunk;

/// The result, if this node is the primary of all that the query reads and it comes quickly.
pub fn from_partition(engine: &Engine, plan: &Planned, ask: &Ask) -> Option<Chunk> {
    let (cluster, map) = (&engine.cluster, engine.cluster.map());
    let (at, key, is_sole) = only_keys(plan, &map, ask)?;
    map.primary(at).ok().filter(|primary| primary.id == cluster.id())?;
    let wanted =
        Wanted { partitions: &[at], key: key.as_ref().filter(|_| is_sole).map(Value::as_ref), replicated: &[] };
    let pinned = cluster.pin_as_of(ask.as_of, wanted).now_or_never()?.ok()?.pop()?;
    let (budget, lane) = (Budget::new(cluster.memory(), ask.caller.memory_bytes), vec![(at.group, pinned.rows)]);
    result(plan, &OnlyLane::Snapshots { all: lane, is_first: true }.env(budget, ask.parameters.clone(), ask.now_micros))
}

/// The one partition that a quick plan reads in this run, and an affinity key that it names there.
pub fn only_partition(plan: &Planned, map: &ClusterMap, ask: &Ask) -> Option<(PartitionId, Option<Value>)> {
    only_keys(plan, map, ask).map(|(at, key, _)| (at, key))
}

/// The same, and whether it reads no other key.
fn only_keys(plan: &Planned, map: &ClusterMap, ask: &Ask) -> Option<(PartitionId, Option<Value>, bool)> {
    let (mut only, mut named, mut is_sole) = (None, None, true);
    let mut is_only = |at: PartitionId| *only.get_or_insert(at) == at;
    for scan in plan.plan.scans().take_while(|_| plan.shortness.is_quick && may_be_short(ask)) {
        let group = map.group(scan.cache.group).ok().filter(|group| !group.replicated)?;
        let is_within = if group.partition_count() == 1 {
            is_only(PartitionId::new(group.id, 0))
        } else {
            let mut keys = access(scan, &ask.parameters, ask.now_micros).ok()?.keys?;
            let is_within = keys.iter().all(|key| is_only(group.locate(key.as_ref())));
            let before = std::mem::replace(&mut named, keys.pop());
            is_sole &= keys.is_empty() && (before.is_none() || before == named);
            is_within
        };
        if !is_within {
            return None;
        }
    }
    Some((only?, named, is_sole))
}
