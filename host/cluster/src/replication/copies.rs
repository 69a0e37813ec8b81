//! The copies on this node, kept in step with the map.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use wasmgrid_model::{Assignment, CacheDef, ClusterMap, Group, GroupId, NodeId, PartitionId, differing};
use wasmgrid_net::message::CopyReport;

use super::Replication;
use super::driver::LocalCopy;
use super::replica::Replica;
use crate::storage::Recovered;
use crate::storage::State;

#[derive(Default)]
pub(super) struct Copies {
    table: [Shard; 32],
    /// The map that the copies follow, locked while they take up another. None until the restart has been
    /// committed, since until then the map may count on copies that are gone.
    pub followed: Mutex<Option<Arc<ClusterMap>>>,
    /// Calls for steering before it is due.
    pub stirred: Notify,
    /// Whether stores are being compacted, so that memory may soon be free.
    pub compacting: AtomicBool,
    promotions: AtomicU64,
}

/// Some of the copies, with a lock and cache lines of their own, so that the I/O threads seldom meet.
#[derive(Default)]
#[repr(align(128))]
struct Shard(RwLock<BTreeMap<PartitionId, Arc<LocalCopy>>>);

impl Copies {
    fn shard(&self, at: PartitionId) -> &RwLock<BTreeMap<PartitionId, Arc<LocalCopy>>> {
        &self.table[at.group.0.wrapping_add(at.number) as usize % self.table.len()].0
    }
}

impl Replication {
    /// This node's copies of a group, or of all.
    pub fn copies(&self, group: Option<GroupId>) -> Vec<CopyReport> {
        let report = |copy: Arc<LocalCopy>| {
            let driven = copy.driven.lock();
            let (store, last, writes) = (&driven.replica.state.store, driven.replica.last(), driven.replica.writes);
            let snapshot = store.snapshot();
            let rows = snapshot.caches().iter().map(|cache| (cache.id, snapshot.len(cache.id))).collect();
            CopyReport { at: copy.at, last, rows, bytes: store.bytes(), reads: driven.reads, writes }
        };
        self.copies_where(|copy| group.is_none_or(|group| copy.at.group == group)).into_iter().map(report).collect()
    }

    /// How many partitions this node has taken over from a primary that went down.
    pub fn failovers(&self) -> u64 {
        self.0.copies.promotions.load(Relaxed)
    }

    pub(super) fn copy(&self, at: PartitionId) -> Option<Arc<LocalCopy>> {
        self.0.copies.shard(at).read().get(&at).cloned()
    }

    pub(super) fn copies_where(&self, wanted: impl Fn(&LocalCopy) -> bool) -> Vec<Arc<LocalCopy>> {
        let mut copies = Vec::new();
        for Shard(shard) in &self.0.copies.table {
            copies.extend(shard.read().iter().filter(|(_, copy)| wanted(copy)).map(|(&at, copy)| (at, copy.clone())));
        }
        // By a key at hand, since the copies themselves are all over memory.
        copies.sort_by_key(|(at, _)| *at);
        copies.into_iter().map(|(_, copy)| copy).collect()
    }

    pub(super) fn adopt(&self, recovered: Vec<Recovered>) {
        recovered.into_iter().for_each(|recovered| _ = self.add_copy(recovered, true));
    }

    /// Lets the copies take their parts, now that the map knows of this start.
    pub(super) fn activate_copies(&self) {
        let (mut followed, map) = (self.0.copies.followed.lock(), self.0.membership.applied());
        self.logical_clock().reach_map(map.index);
        self.reconcile(&ClusterMap::default(), &map);
        *followed = Some(map);
    }

    /// Publishes each map once the copies have taken it up.
    pub(super) async fn follow_map(self) {
        let mut applied = self.0.membership.watch_applied();
        loop {
            let map = {
                let mut followed = self.0.copies.followed.lock();
                let map = applied.borrow_and_update().clone();
                // Before any copy leads by this map, so that it stamps above all that its predecessor has served.
                self.logical_clock().reach_map(map.index);
                if let Some(old) = followed.as_mut() {
                    self.reconcile(old, &map);
                    log_members(old, &map);
                    *old = map.clone();
                }
                map
            };
            self.0.membership.publish(map);
            self.0.copies.stirred.notify_one();
            if applied.changed().await.is_err() {
                return;
            }
        }
    }

    /// Only the partitions that have changed are looked at, unless the members have.
    fn reconcile(&self, old: &ClusterMap, map: &ClusterMap) {
        let group_of = |(id, new): (_, Option<&Arc<CacheDef>>)| new.or(old.caches.get(id)).map(|cache| cache.group);
        let mut changed: BTreeSet<GroupId> = differing(&old.caches, &map.caches).filter_map(group_of).collect();
        changed.extend(differing(&old.groups, &map.groups).map(|(id, _)| id));
        // Which nodes are up, or stopping, is what a primary steers by.
        if old.members != map.members {
            changed.extend(map.groups.keys());
        }
        for group in changed.iter().filter_map(|id| map.groups.get(id)) {
            let caches: Vec<_> = map.caches_of(group.id).cloned().collect();
            let is_same = old.members == map.members && old.caches_of(group.id).eq(&caches);
            for (number, owners) in (0..).zip(&group.partitions) {
                let at = PartitionId::new(group.id, number);
                if !is_same || !old.assignment(at).is_ok_and(|old| old == owners) {
                    self.reconcile_copy(at, group, owners, &caches, map);
                }
            }
        }
        // At a start, the disk may have copies of groups that no map here has known.
        if old.index == 0 || changed.iter().any(|id| !map.groups.contains_key(id)) {
            let dropped = self.copies_where(|copy| !map.groups.contains_key(&copy.at.group));
            dropped.iter().for_each(|copy| self.remove_copy(copy));
        }
    }

    fn reconcile_copy(
        &self,
        at: PartitionId,
        group: &Group,
        owners: &Assignment,
        caches: &[Arc<CacheDef>],
        map: &ClusterMap,
    ) {
        let needed = owners.in_sync.contains(&self.id()) || owners.wanted.contains(&self.id());
        let copy = match self.copy(at) {
            Some(copy) if !needed && owners.wanted.iter().all(|node| owners.in_sync.contains(node)) => {
                return self.remove_copy(&copy);
            }
            Some(copy) => copy,
            // An in-sync copy that the log has no trace of is one that never got an entry.
            None if needed => {
                let empty = Recovered { at, state: State::new(self.memory(), caches), pending: Vec::new() };
                self.add_copy(empty, !group.memory_only)
            }
            None => return,
        };
        self.drive(&copy, |driven| {
            let deposed = driven.replica.owners().primary().is_some_and(|old| old != self.id() && !map.is_up(old));
            if deposed && owners.primary() == Some(self.id()) {
                self.0.copies.promotions.fetch_add(1, Relaxed);
            }
            if driven.replica.owners().epoch != owners.epoch {
                let names = |nodes: &[NodeId]| nodes.iter().map(|&node| map.name_of(node)).collect::<Vec<_>>().join(",");
                tracing::debug!(epoch = owners.epoch, in_sync = names(&owners.in_sync), last = ?driven.replica.last(), "{}", map.describe(at));
            }
            driven.replica.state.set_caches(caches);
            driven.replica.set_owners(self.clock().now(), owners);
        });
        copy.written.store(true, Relaxed);
    }

    fn add_copy(&self, recovered: Recovered, durable: bool) -> Arc<LocalCopy> {
        let at = recovered.at;
        let copy = LocalCopy::new(at, Replica::new(recovered, self.id(), durable, self.memory(), &self.0.holds));
        self.0.copies.shard(at).write().insert(copy.at, copy.clone());
        copy
    }

    fn remove_copy(&self, copy: &Arc<LocalCopy>) {
        self.0.copies.shard(copy.at).write().remove(&copy.at);
        self.drive(copy, |driven| driven.replica.retire(self.clock().now()));
    }
}

fn log_members(old: &ClusterMap, map: &ClusterMap) {
    for member in map.members.values() {
        if old.members.get(&member.id).is_some_and(|old| old.state() != member.state()) {
            tracing::info!(node = member.name, state = member.state(), "a node has changed state");
        }
    }
}
