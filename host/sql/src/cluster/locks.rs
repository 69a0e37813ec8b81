//! The locks that a plan needs within a transaction.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};
use wasmgrid_client::Transaction;
use wasmgrid_model::{ClusterMap, Group, PartitionId, Result, affinity_hash};
use wasmgrid_net::message::LockedRead;

use super::ask::Ask;
use super::planned::{Planned, access};
use crate::parse::Mode;

const LOCKS_AT_ONCE: usize = 64;

/// What is locked in each partition.
#[derive(Default)]
pub struct Locks(BTreeMap<PartitionId, Lock>);

struct Lock {
    /// The hashes of the affinity keys, or none for all.
    keys: Option<BTreeSet<u64>>,
    exclusive: bool,
}

impl Locks {
    /// Those for one run. What it may write is locked as for that from the start.
    pub fn of(plan: &Planned, map: &ClusterMap, ask: &Ask) -> Result<Self> {
        let mut locks = Self::default();
        for scan in plan.plan.scans().filter(|_| plan.mode != Mode::Explain) {
            let group = map.group(scan.cache.group)?;
            let Some(keys) = access(scan, &ask.parameters, ask.now_micros)?.keys else {
                locks.add_all(group, scan.exclusive);
                continue;
            };
            for key in &keys {
                let lock = locks.entry(group.locate(key.as_ref()), scan.exclusive);
                lock.keys.iter_mut().for_each(|hashes| _ = hashes.insert(affinity_hash(key.as_ref())));
            }
            // Each node pins a replicated cache, even to read none of it.
            if group.replicated {
                locks.entry(PartitionId::new(group.id, 0), false);
            }
        }
        if let Some(write) = plan.write_in_lanes().filter(|write| write.is_insert()) {
            locks.add_all(map.group(write.cache.group)?, true);
        }
        Ok(locks)
    }

    /// Takes them.
    pub async fn take(&self, transaction: &Transaction) -> Result<()> {
        // Two that share a lock and both go on to write cannot both commit, so a retry shares none.
        let is_retry = transaction.attempt().attempt > 0;
        let (mut gates, mut others) = (Vec::new(), Vec::new());
        for (&at, Lock { keys, exclusive }) in &self.0 {
            // Those that lock all of a group queue at its first partition, and do not each get half.
            let list = if keys.is_none() && at.number == 0 { &mut gates } else { &mut others };
            let keys = keys.as_ref().map(|keys| keys.iter().copied().collect());
            list.push(transaction.lock(at, LockedRead::Lock { keys, exclusive: *exclusive || is_retry }));
        }
        for gate in gates {
            gate.await?;
        }
        stream::iter(others).buffer_unordered(LOCKS_AT_ONCE).try_collect::<Vec<_>>().await.map(drop)
    }

    /// The partitions in which rows are locked as for a write.
    pub fn exclusive(&self) -> impl Iterator<Item = PartitionId> {
        self.0.iter().filter(|(_, lock)| lock.exclusive).map(|(&at, _)| at)
    }

    fn add_all(&mut self, group: &Group, exclusive: bool) {
        for number in 0..group.partition_count() {
            self.entry(PartitionId::new(group.id, number), exclusive).keys = None;
        }
    }

    fn entry(&mut self, at: PartitionId, exclusive: bool) -> &mut Lock {
        let lock = self.0.entry(at).or_insert(Lock { keys: Some(BTreeSet::new()), exclusive });
        lock.exclusive |= exclusive;
        lock
    }
}
