//! The difference between two maps, which is what Raft logs and clients are sent.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::{
    Assignment, CacheDef, CacheId, ClusterMap, Deployment, Group, GroupId, Member, NodeId, Trigger, User, ViewDef,
};

/// What one entry did to the map. Applying it decides nothing, so every release gets the same map from it.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct MapChange {
    index: u64,
    cluster: u64,
    version: u32,
    last_id: u32,
    catalog_index: u64,
    members: Edits<NodeId, Member>,
    removed: Vec<NodeId>,
    groups: Edits<GroupId, GroupChange>,
    /// The nodes that `groups` names, by their places here.
    nodes: Vec<NodeId>,
    caches: Edits<CacheId, Arc<CacheDef>>,
    restoring: Edits<CacheId, u64>,
    views: Edits<String, Arc<ViewDef>>,
    users: Edits<String, User>,
    identities: Edits<CacheId, BTreeMap<u16, i64>>,
    deployments: Edits<u32, Arc<Deployment>>,
    triggers: Edits<u32, Arc<Trigger>>,
    /// The new ones, and how many are kept.
    #[rkyv(with = rkyv::with::Skip)]
    definitions: (Vec<u64>, usize),
}

/// What brings a client's map up to date.
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum MapUpdate {
    /// The map.
    Whole(Box<ClusterMap>),
    /// The map's index, and every change up to that since the map which the client named.
    Changes(u64, Vec<Arc<MapChange>>),
}

/// Keys with their new values, or none if they are gone.
type Edits<K, V> = Vec<(K, Option<V>)>;

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
struct GroupChange {
    /// The group, with no partitions.
    settings: Group,
    /// Each changed partition's number, epoch, in-sync nodes, wanted nodes and `emptied`. A new group has all, in order.
    owners: Vec<Row>,
}

type Row = (u32, u64, Vec<u16>, Vec<u16>, u64);

impl MapChange {
    /// What turns `old` into `new`.
    pub fn between(old: &ClusterMap, new: &ClusterMap) -> Self {
        // With no `..`, so that a new field cannot be forgotten.
        let &ClusterMap {
            index,
            cluster,
            version,
            last_id,
            catalog_index,
            ref members,
            ref removed,
            ref groups,
            ref caches,
            ref restoring,
            ref views,
            ref users,
            ref identities,
            ref deployments,
            ref triggers,
            ref definitions,
        } = new;
        let mut nodes = Vec::new();
        let group = |(id, new): (GroupId, Option<Arc<Group>>)| {
            (id, new.map(|new| GroupChange::between(old.groups.get(&id), &new, &mut nodes)))
        };
        let known = definitions.iter().rposition(|id| old.definitions.last() == Some(id)).map_or(0, |at| at + 1);
        Self {
            index,
            cluster,
            version,
            last_id,
            catalog_index,
            members: edits(&old.members, members),
            removed: removed.difference(&old.removed).copied().collect(),
            groups: edits(&old.groups, groups).into_iter().map(group).collect(),
            nodes,
            caches: edits(&old.caches, caches),
            restoring: edits(&old.restoring, restoring),
            views: edits(&old.views, views),
            users: edits(&old.users, users),
            identities: edits(&old.identities, identities),
            deployments: edits(&old.deployments, deployments),
            triggers: edits(&old.triggers, triggers),
            definitions: (definitions[known..].to_vec(), definitions.len()),
        }
    }

    /// The index of the map that it gives.
    pub fn index(&self) -> u64 {
        self.index
    }

    /// Changes the map from which it was worked out.
    pub fn apply(&self, map: &mut ClusterMap) {
        (map.index, map.cluster, map.version) = (self.index, self.cluster, self.version);
        (map.last_id, map.catalog_index) = (self.last_id, self.catalog_index);
        edit(&mut map.members, &self.members);
        map.removed.extend(&self.removed);
        for (id, change) in &self.groups {
            let old = map.groups.remove(id);
            map.groups.extend(change.as_ref().map(|change| (*id, change.apply(old, &self.nodes))));
        }
        for (id, cache) in &self.caches {
            match cache {
                Some(cache) => map.caches.insert(cache.clone()),
                None => map.caches.remove(*id),
            }
        }
        edit(&mut map.restoring, &self.restoring);
        edit(&mut map.views, &self.views);
        edit(&mut map.users, &self.users);
        edit(&mut map.identities, &self.identities);
        edit(&mut map.deployments, &self.deployments);
        edit(&mut map.triggers, &self.triggers);
        let (added, kept) = &self.definitions;
        map.definitions.extend(added);
        map.definitions.drain(..map.definitions.len().saturating_sub(*kept));
    }
}

impl MapUpdate {
    /// The map that it gives, unless `old` is as new. `old` may be newer than the one that the client named.
    pub fn apply(self, old: &ClusterMap) -> Option<ClusterMap> {
        match self {
            Self::Whole(map) => (map.index > old.index).then_some(*map),
            Self::Changes(index, changes) => (index > old.index).then(|| {
                let mut map = old.clone();
                changes.iter().filter(|change| change.index > old.index).for_each(|change| change.apply(&mut map));
                ClusterMap { index, ..map }
            }),
        }
    }
}

impl GroupChange {
    fn between(old: Option<&Arc<Group>>, new: &Group, nodes: &mut Vec<NodeId>) -> Self {
        let mut place = |node: &NodeId| {
            nodes.iter().position(|known| known == node).unwrap_or_else(|| {
                nodes.push(*node);
                nodes.len() - 1
            }) as u16
        };
        let changed = (0..).zip(&new.partitions).filter(|&(number, owners): &(u32, _)| {
            old.is_none_or(|old| old.partitions.get(number as usize) != Some(owners))
        });
        let row = |(number, Assignment { epoch, in_sync, wanted, emptied }): (u32, &Assignment)| {
            (
                number,
                *epoch,
                in_sync.iter().map(&mut place).collect(),
                wanted.iter().map(&mut place).collect(),
                *emptied,
            )
        };
        let settings = Group { name: new.name.clone(), label: new.label.clone(), partitions: Vec::new(), ..*new };
        Self { settings, owners: changed.map(row).collect() }
    }

    fn apply(&self, old: Option<Arc<Group>>, nodes: &[NodeId]) -> Arc<Group> {
        let mut partitions = old.map_or_else(Vec::new, |old| Arc::unwrap_or_clone(old).partitions);
        let named = |places: &[u16]| places.iter().filter_map(|&at| nodes.get(usize::from(at)).copied()).collect();
        for &(number, epoch, ref in_sync, ref wanted, emptied) in &self.owners {
            let owners = Assignment { epoch, in_sync: named(in_sync), wanted: named(wanted), emptied };
            match partitions.get_mut(number as usize) {
                Some(old) => *old = owners,
                None => partitions.push(owners),
            }
        }
        Arc::new(Group { partitions, ..self.settings.clone() })
    }
}

/// The keys whose values differ, in one walk of both. Values that share an `Arc` are not looked into.
pub fn differing<'a, K: Ord, V: Eq>(
    old: &'a BTreeMap<K, V>,
    new: &'a BTreeMap<K, V>,
) -> impl Iterator<Item = (&'a K, Option<&'a V>)> {
    let (mut old, mut new) = (old.iter().peekable(), new.iter().peekable());
    std::iter::from_fn(move || {
        loop {
            if let Some((gone, _)) = old.next_if(|(key, _)| new.peek().is_none_or(|(next, _)| key < next)) {
                return Some((gone, None));
            }
            let (key, value) = new.next()?;
            if old.next_if(|(known, _)| *known == key).is_none_or(|(_, was)| was != value) {
                return Some((key, Some(value)));
            }
        }
    })
}

fn edits<K: Ord + Clone, V: Eq + Clone>(old: &BTreeMap<K, V>, new: &BTreeMap<K, V>) -> Edits<K, V> {
    differing(old, new).map(|(key, value)| (key.clone(), value.cloned())).collect()
}

fn edit<K: Ord + Clone, V: Clone>(map: &mut BTreeMap<K, V>, edits: &Edits<K, V>) {
    for (key, value) in edits {
        match value {
            Some(value) => map.insert(key.clone(), value.clone()),
            None => map.remove(key),
        };
    }
}
