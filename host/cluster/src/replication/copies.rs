//! The copies on this node, kept in step with the map.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use wasmgrid_model::{Assignment, CacheDef, ClusterMap, Group, GroupId, NodeId, PartitionId, Record};
use wasmgrid_net::message::CopyReport;

use super::Replication;
use super::copy::Copy;
use super::links::Links;
use super::replica::Replica;
use crate::storage::Recovered;
use crate::storage::State;

#[derive(Default)]
pub(super) struct Copies {
    table: RwLock<BTreeMap<PartitionId, Arc<Copy>>>,
    /// The map that the copies follow, locked while they take up another. None until the restart has been
    /// committed, since until then the map may count on copies that are gone.
    pub followed: Mutex<Option<Arc<ClusterMap>>>,
    pub links: Links,
    /// Calls for tending before it is due.
    pub stirred: Notify,
    promotions: AtomicU64,
}

impl Replication {
    /// This node's copies of a group, or of all.
    pub fn copies(&self, group: Option<GroupId>) -> Vec<CopyReport> {
        let report = |copy: Arc<Copy>| {
            let inner = copy.inner.lock();
            let (store, last) = (&inner.replica.state.store, inner.replica.last());
            let snapshot = store.snapshot();
            let rows = snapshot.caches().iter().map(|cache| (cache.id, snapshot.len(cache.id))).collect();
            CopyReport { at: copy.at, last, rows, bytes: store.bytes(), reads: inner.reads, writes: inner.writes }
        };
        self.copies_where(|copy| group.is_none_or(|group| copy.at.group == group)).into_iter().map(report).collect()
    }

    /// How many partitions this node has taken over from a primary that went down.
    pub fn failovers(&self) -> u64 {
        self.0.copies.promotions.load(Relaxed)
    }

    pub(super) fn copy(&self, at: PartitionId) -> Option<Arc<Copy>> {
        self.0.copies.table.read().get(&at).cloned()
    }

    pub(super) fn copies_where(&self, wanted: impl Fn(&Copy) -> bool) -> Vec<Arc<Copy>> {
        self.0.copies.table.read().values().filter(|copy| wanted(copy)).cloned().collect()
    }

    pub(super) fn adopt(&self, recovered: Vec<Recovered>) {
        for Recovered { at, state, pending } in recovered {
            self.add_copy(at, true, state, pending);
        }
    }

    /// Lets the copies take their parts, now that the map knows of this start.
    pub(super) fn activate_copies(&self) {
        let (mut followed, map) = (self.0.copies.followed.lock(), self.0.membership.applied());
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

    fn reconcile(&self, old: &ClusterMap, map: &ClusterMap) {
        let (old_caches, caches) = (caches_by_group(old), caches_by_group(map));
        for (id, group) in &map.groups {
            let same =
                old.groups.get(id).is_some_and(|old| Arc::ptr_eq(old, group)) && old_caches.get(id) == caches.get(id);
            // Which nodes are up, or stopping, is what a primary steers by.
            if !same || old.members != map.members {
                for (number, owners) in (0..).zip(&group.partitions) {
                    self.reconcile_copy(PartitionId::new(*id, number), group, owners, &caches[id], map);
                }
            }
        }
        self.copies_where(|copy| !map.groups.contains_key(&copy.at.group))
            .iter()
            .for_each(|copy| self.remove_copy(copy));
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
            // An in-sync copy that the log has no trace of is one that never got a record.
            None if needed => self.add_copy(at, !group.memory_only, State::new(self.memory(), caches), Vec::new()),
            None => return,
        };
        self.drive(&copy, |inner| {
            let deposed = inner.replica.owners().primary().is_some_and(|old| old != self.id() && !map.is_up(old));
            if deposed && owners.primary() == Some(self.id()) {
                self.0.copies.promotions.fetch_add(1, Relaxed);
            }
            if inner.replica.owners().epoch != owners.epoch {
                let names = |nodes: &[NodeId]| nodes.iter().map(|&node| map.name_of(node)).collect::<Vec<_>>().join(",");
                tracing::debug!(epoch = owners.epoch, in_sync = names(&owners.in_sync), last = ?inner.replica.last(), "{}", map.describe(at));
            }
            inner.replica.state.store.set_caches(caches);
            inner.replica.set_owners(self.clock().now(), owners);
        });
        copy.written.store(true, Relaxed);
    }

    fn add_copy(&self, at: PartitionId, durable: bool, state: State, log: Vec<Arc<Record>>) -> Arc<Copy> {
        let copy = Copy::new(at, Replica::new(at, self.id(), durable, state, log), self.memory().reservation());
        self.0.copies.table.write().insert(at, copy.clone());
        copy
    }

    fn remove_copy(&self, copy: &Arc<Copy>) {
        self.0.copies.table.write().remove(&copy.at);
        self.drive(copy, |inner| {
            inner.replica.set_owners(self.clock().now(), &Assignment { epoch: u64::MAX, ..Assignment::default() });
            inner.removed = true;
            if inner.replica.is_durable() {
                self.0.disk.remove(copy.at);
            }
        });
    }
}

fn caches_by_group(map: &ClusterMap) -> BTreeMap<GroupId, Vec<Arc<CacheDef>>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    map.caches.values().for_each(|cache| groups.entry(cache.group).or_default().push(cache.clone()));
    groups
}

fn log_members(old: &ClusterMap, map: &ClusterMap) {
    for member in map.members.values() {
        if old.members.get(&member.id).is_some_and(|old| old.state() != member.state()) {
            tracing::info!(node = member.name, state = member.state(), "a node has changed state");
        }
    }
}
