//! The cluster map: members, catalog, and who owns each partition.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use wasmgrid_record::{Column, ValueRef};

use crate::names::check_name;
use crate::{
    CacheDef, CacheId, Caches, Deployment, Error, GroupId, NodeId, PartitionId, Result, SqlState, Trigger, User,
    ViewDef, affinity_hash, partition_of, unknown_name,
};

/// What Raft agrees on. Every node and client works from a copy.
#[derive(
    Clone,
    Debug,
    Default,
    PartialEq,
    Eq,
    serde::Serialize,
    serde::Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub struct ClusterMap {
    /// The cluster's random id; 0 before `init`.
    pub cluster: u64,
    /// The index of the last Raft entry applied. A higher one is a newer map.
    pub index: u64,
    /// The [version](crate::VERSION) that every node has, and so the newest whose messages and files may be used.
    #[serde(default)]
    pub version: u32,
    /// The nodes.
    pub members: BTreeMap<NodeId, Member>,
    /// Nodes that were removed, and may not return.
    pub removed: BTreeSet<NodeId>,
    /// The groups.
    pub groups: BTreeMap<GroupId, Arc<Group>>,
    /// The caches. A parent's id is below its children's.
    pub caches: Caches,
    /// The highest id given to anything in the catalog. A group has its first cache's number.
    pub last_id: u32,
    /// The caches that are not whole yet, each with the random id of the restore that is filling it.
    #[serde(default)]
    pub restoring: BTreeMap<CacheId, u64>,
    /// The views, by their names in lower case.
    #[serde(default)]
    pub views: BTreeMap<String, Arc<ViewDef>>,
    /// The users, by name.
    #[serde(default)]
    pub users: BTreeMap<String, User>,
    /// The last identity handed out, for each column that has had one. It is no part of a cache's definition, so that
    /// taking some disturbs no plan and no copy.
    #[serde(default)]
    pub identities: BTreeMap<CacheId, BTreeMap<u16, i64>>,
    /// The `index` at which a cache or view last changed.
    #[serde(default)]
    pub catalog_index: u64,
    /// The ids of the latest requests to change the catalog, by which a repeat is known. Only nodes have them.
    #[serde(default)]
    #[rkyv(with = rkyv::with::Skip)]
    pub definitions: Vec<u64>,
    /// The modules that have names, by id.
    #[serde(default)]
    pub deployments: BTreeMap<u32, Arc<Deployment>>,
    /// The triggers, by id.
    #[serde(default)]
    pub triggers: BTreeMap<u32, Arc<Trigger>>,
}

/// A node of the cluster.
#[derive(
    Clone,
    Debug,
    Default,
    PartialEq,
    Eq,
    serde::Serialize,
    serde::Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub struct Member {
    /// Its id.
    pub id: NodeId,
    /// Its name, unique in the cluster.
    pub name: String,
    /// Where others reach it, as `host:port`.
    pub address: String,
    /// Its labels.
    pub labels: Vec<String>,
    /// The zone that it is in.
    #[serde(default)]
    pub zone: Option<String>,
    /// The [version](crate::VERSION) of its build.
    #[serde(default)]
    pub version: u32,
    /// Rises with each of its starts.
    pub incarnation: u64,
    /// Whether it may hold a lease.
    pub up: bool,
    /// Down for so long that other nodes take over its copies.
    pub absent: bool,
    /// Handing over its primaries before it stops.
    pub draining: bool,
    /// Handing over all its copies before it is removed.
    pub leaving: bool,
}

/// A cache and its children, which share their partitions.
#[derive(
    Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct Group {
    /// Its id.
    pub id: GroupId,
    /// Its first cache's name.
    pub name: String,
    /// Whether it is one partition, wanted on every node.
    pub replicated: bool,
    /// Copies wanted beside the primary, unless it is replicated.
    pub backups: u32,
    /// Whether it skips the disk.
    pub memory_only: bool,
    /// The label of the nodes that it keeps to.
    pub label: Option<String>,
    /// The owners of each partition.
    pub partitions: Vec<Assignment>,
}

/// Who holds a partition, and who should.
#[derive(
    Clone,
    Debug,
    Default,
    PartialEq,
    Eq,
    serde::Serialize,
    serde::Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub struct Assignment {
    /// Raised by every change to the fields below.
    pub epoch: u64,
    /// The copies that hold every committed write, the primary first. With none, the partition is lost.
    pub in_sync: Vec<NodeId>,
    /// Where its copies should be, the primary first.
    pub wanted: Vec<NodeId>,
    /// The epoch in which it last started again with no rows, or 0. A copy from before that counts for nothing.
    #[serde(default)]
    pub emptied: u64,
}

impl ClusterMap {
    /// The cache with this name, if any, whole or not.
    pub fn find_cache(&self, name: &str) -> Option<&Arc<CacheDef>> {
        self.caches.find(name)
    }

    /// The cache with this name, or an error with the nearest names. One that is being restored is refused.
    pub fn cache_named(&self, name: &str) -> Result<&Arc<CacheDef>> {
        let unknown = || match self.find_view(name) {
            Some(view) => Error::not_found(format!("`{}` is a view, which only a query can read", view.name))
                .with_state(SqlState::WRONG_OBJECT_TYPE),
            None => unknown_name("cache", name, self.whole_caches().map(|cache| &*cache.name)),
        };
        let cache = self.find_cache(name).ok_or_else(unknown)?;
        self.check_whole(cache).map(|()| cache)
    }

    /// The cache with this id, unless it was dropped.
    pub fn cache(&self, id: CacheId) -> Result<&Arc<CacheDef>> {
        self.caches.get(&id).ok_or_else(dropped)
    }

    /// The group with this id, unless it was dropped.
    pub fn group(&self, id: GroupId) -> Result<&Arc<Group>> {
        self.groups.get(&id).ok_or_else(dropped)
    }

    /// The caches of a group, parents before their children.
    pub fn caches_of(&self, group: GroupId) -> impl Iterator<Item = &Arc<CacheDef>> {
        self.caches.of(group)
    }

    /// The one group that all these caches are in.
    pub fn common_group(&self, names: &[impl AsRef<str>]) -> Result<&Arc<Group>> {
        let caches = names.iter().map(|name| self.cache_named(name.as_ref())).collect::<Result<Vec<_>>>()?;
        let first = caches.first().ok_or_else(|| Error::refused("a call names at least one cache"))?;
        match caches.iter().find(|cache| cache.group != first.group) {
            None => self.group(first.group),
            Some(other) => Err(Error::refused(format!(
                "`{}` and `{}` are not colocated, so one call cannot name both; create one with `--colocate-with` the \
                 other, or leave out a replicated cache, which every job can read",
                first.name, other.name
            ))),
        }
    }

    /// The node with this name, or an error with the nearest names.
    pub fn member_named(&self, name: &str) -> Result<&Member> {
        let found = self.members.values().find(|member| member.name.eq_ignore_ascii_case(name));
        found.ok_or_else(|| unknown_name("node", name, self.members.values().map(|member| &*member.name)))
    }

    /// A node's name, for messages.
    pub fn name_of(&self, node: NodeId) -> &str {
        self.members.get(&node).map_or("(removed)", |member| &member.name)
    }

    /// Whether the node is a member, and up.
    pub fn is_up(&self, node: NodeId) -> bool {
        self.members.get(&node).is_some_and(|member| member.up)
    }

    /// The owners of a partition.
    pub fn assignment(&self, at: PartitionId) -> Result<&Assignment> {
        self.group(at.group)?.assignment(at.number)
    }

    /// Every partition with its owners.
    pub fn assignments(&self) -> impl Iterator<Item = (PartitionId, &Assignment)> {
        self.groups.values().flat_map(|group| {
            (0..).zip(&group.partitions).map(|(number, owners)| (PartitionId::new(group.id, number), owners))
        })
    }

    /// The node that serves a partition, or an error that names the partition and says why none does.
    pub fn primary(&self, at: PartitionId) -> Result<&Member> {
        let owners = self.assignment(at)?;
        let primary = owners.primary().and_then(|node| self.members.get(&node));
        primary.filter(|member| member.up).ok_or_else(|| {
            let recover = format!("`wasmgrid cache recover {} --accept-data-loss`", self.groups[&at.group].name);
            let holders: Vec<&str> = owners.in_sync.iter().map(|&node| self.name_of(node)).collect();
            let partition = self.describe(at);
            if holders.is_empty() {
                return Error::unavailable(format!("{partition} has lost every copy; to go on without them, run {recover}"));
            }
            Error::transient(format!(
                "{partition} is unavailable: its only up-to-date copies are on nodes that are down ({}); start one, or run {recover}",
                holders.join(", ")
            ))
        })
    }

    /// A partition as messages name it.
    pub fn describe(&self, at: PartitionId) -> String {
        let group = self.groups.get(&at.group).map_or("(dropped)", |group| &group.name);
        format!("partition {} of `{group}`", at.number)
    }
}

impl Member {
    /// Refuses a name or label that is not plain.
    pub fn check(&self) -> Result<()> {
        check_name("node", &self.name, ".")?;
        self.zone.iter().try_for_each(|zone| check_name("zone", zone, "."))?;
        self.labels.iter().try_for_each(|label| check_name("label", label, ".="))
    }

    /// `up`, `down` or `leaving`.
    pub fn state(&self) -> &'static str {
        match (self.up, self.leaving || self.draining) {
            (false, _) => "down",
            (true, true) => "leaving",
            (true, false) => "up",
        }
    }
}

impl Group {
    /// How many partitions it has.
    #[inline]
    pub fn partition_count(&self) -> u32 {
        self.partitions.len() as u32
    }

    /// The partition of the rows with this affinity key.
    #[inline]
    pub fn locate(&self, affinity: ValueRef<'_>) -> PartitionId {
        PartitionId::new(self.id, partition_of(affinity, self.partition_count()))
    }

    /// The partition that commits a job over these affinity keys, in whatever order they come. None if there are none.
    pub fn locate_home(&self, keys: &Column) -> Option<PartitionId> {
        (0..keys.len()).map(|row| keys.get(row)).min_by_key(|&key| affinity_hash(key)).map(|key| self.locate(key))
    }

    /// The owners of a partition, or an error that gives the range.
    pub fn assignment(&self, number: u32) -> Result<&Assignment> {
        self.partitions.get(number as usize).ok_or_else(|| {
            Error::refused(format!(
                "`{}` has no partition {number}; it has 0 to {}",
                self.name,
                self.partitions.len() - 1
            ))
        })
    }
}

impl Assignment {
    /// The primary, unless the partition is lost.
    #[inline]
    pub fn primary(&self) -> Option<NodeId> {
        self.in_sync.first().copied()
    }

    /// The in-sync copies beside the primary.
    pub fn backups(&self) -> &[NodeId] {
        self.in_sync.get(1..).unwrap_or_default()
    }

    /// Whether `node` has yet to gain or give up its copy, or to take or hand over the lead.
    pub fn is_pending_on(&self, node: NodeId) -> bool {
        let lead = |nodes: &[NodeId]| nodes.first() == Some(&node);
        self.in_sync.contains(&node) != self.wanted.contains(&node) || lead(&self.wanted) && !lead(&self.in_sync)
    }
}

fn dropped() -> Error {
    Error::not_found("the cache was dropped; if it has been made again, open it again")
        .with_state(SqlState::UNDEFINED_TABLE)
}
