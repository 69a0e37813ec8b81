//! What a query must have locked to run within a transaction. The transaction's caller takes the locks.

use std::collections::{BTreeMap, BTreeSet};

use wasmgrid_expr::Expr;
use wasmgrid_model::{ClusterMap, Error, PartitionId, Result, affinity_hash};
use wasmgrid_net::message::{AsOf, SqlLock, SqlQuery};

use super::Engine;
use super::planned::{Planned, access};
use super::share::unpack;
use crate::exec::now_micros;
use crate::parse::Mode;

/// The locks for a run that starts now.
pub fn of(engine: &Engine, query: &SqlQuery) -> Result<Vec<SqlLock>> {
    let (parameters, map) = (unpack(&query.parameters)?, engine.cluster.map());
    needed(&*Planned::of(engine, &map, query, &parameters)?, &map, &parameters, now_micros())
}

/// Refuses a run within a transaction that would read other rows than were locked for it.
pub fn check(plan: &Planned, map: &ClusterMap, query: &SqlQuery, parameters: &[Expr], now_micros: i64) -> Result<()> {
    if matches!(query.as_of, AsOf::Within(_)) && needed(plan, map, parameters, now_micros)? != query.locked {
        return Err(Error::conflict("what the query reads changed while its locks were taken; run it again"));
    }
    Ok(())
}

fn needed(plan: &Planned, map: &ClusterMap, parameters: &[Expr], now_micros: i64) -> Result<Vec<SqlLock>> {
    let mut locks = BTreeMap::<PartitionId, Option<BTreeSet<u64>>>::new();
    for scan in plan.plan.scans().filter(|_| plan.mode != Mode::Explain) {
        let group = map.group(scan.cache.group)?;
        // Keys that follow the time will be others when the query runs.
        let soon = access(scan, parameters, now_micros + 1)?.keys;
        match access(scan, parameters, now_micros)?.keys.filter(|keys| Some(keys) == soon.as_ref()) {
            Some(keys) => {
                for key in &keys {
                    let locked = locks.entry(group.locate(key.as_ref())).or_insert_with(|| Some(BTreeSet::new()));
                    locked.iter_mut().for_each(|hashes| _ = hashes.insert(affinity_hash(key.as_ref())));
                }
                // Each node pins a replicated cache, even to read none of it.
                if group.replicated {
                    locks.entry(PartitionId::new(group.id, 0)).or_insert_with(|| Some(BTreeSet::new()));
                }
            }
            None => locks.extend((0..group.partition_count()).map(|number| (PartitionId::new(group.id, number), None))),
        }
    }
    Ok(locks.into_iter().map(|(at, keys)| SqlLock { at, keys: keys.map(Vec::from_iter) }).collect())
}
