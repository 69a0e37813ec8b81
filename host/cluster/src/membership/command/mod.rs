//! The changes that nodes ask for, and what each does to the map. Each is harmless to repeat.
//!
//! Only the leader applies them, and logs [the result](super::decide). The logs of folder format 1 hold the commands
//! themselves, which every node still applies.

mod catalog;
mod restore;

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wasmgrid_model::limits::NODES_MAX;
use wasmgrid_model::{
    Alteration, Assignment, CacheId, CacheSpec, ClusterMap, ColumnDef, Definition, Error, ErrorKind, Group, Member,
    NodeId, PartitionId, RestoreStep, Result, candidates, check_version, place,
};

use self::catalog::{alter_cache, create_cache, drop_cache};
use super::decide::Decision;

const SALT_BITS: u32 = u32::BITS;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Command {
    /// Adds a member, as down. The first founds the cluster.
    Join(Member),
    /// A node has started. It has lost these copies, or with `None` all, and its memory-only ones.
    Restart {
        member: Member,
        lost: Option<Vec<PartitionId>>,
    },
    Up(NodeId),
    /// The leader of `term` has seen the node's lease run out.
    Down {
        node: NodeId,
        term: u64,
    },
    /// The node has been down long enough to be replaced.
    Absent(NodeId),
    /// The node is about to stop, and hands over its primaries.
    Drain {
        node: NodeId,
        incarnation: u64,
    },
    /// The node has given up its lease for good.
    Stop {
        node: NodeId,
        incarnation: u64,
    },
    Leave(NodeId),
    Remove(NodeId),
    /// From primaries.
    SetOwners(Vec<Owners>),
    /// The node cannot get this copy from its primary, so another should.
    Unreachable {
        at: PartitionId,
        node: NodeId,
    },
    Recover(Vec<Owners>),
    /// `last_id` is the proposer's, so that a repeat knows its own work.
    CreateCache {
        spec: Box<CacheSpec>,
        last_id: u32,
    },
    DropCache(CacheId),
    /// This and the next are found in the logs of earlier releases.
    AddColumn(CacheId, ColumnDef),
    SetIndex {
        cache: CacheId,
        column: String,
        indexed: bool,
    },
    /// A step of the restore with this id.
    Restore(u64, RestoreStep),
    /// The steps of the request with this id.
    Define(u64, Vec<Definition>),
    TakeIdentities {
        cache: CacheId,
        column: u16,
        first: i64,
        count: u64,
    },
    AddUser(wasmgrid_model::User),
    DropUser(String),
    /// What Raft logs. No node asks for it.
    Decided(Decision),
}

/// A new in-sync set, which holds only if the epoch is still this one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Owners {
    pub at: PartitionId,
    pub epoch: u64,
    pub in_sync: Vec<NodeId>,
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl Command {
    /// Applies an entry written in `term`. An error leaves the map as it was.
    pub fn apply(self, map: &mut ClusterMap, term: u64) -> Result<()> {
        let changes_catalog =
            matches!(self, Self::CreateCache { .. } | Self::DropCache(_) | Self::Restore(..) | Self::Define(..));
        match self {
            Self::Join(member) => join(map, member)?,
            Self::Restart { member, lost } => restart(map, member, lost)?,
            Self::Up(node) => change_member(map, node, |member| (member.up, member.absent) = (true, false))?,
            Self::Down { node, term: observed } => change_member(map, node, |member| member.up &= observed != term)?,
            Self::Absent(node) => change_member(map, node, |member| member.absent = !member.up)?,
            Self::Drain { node, incarnation } => {
                change_member(map, node, |member| member.draining |= member.incarnation == incarnation)?;
            }
            Self::Stop { node, incarnation } => {
                change_member(map, node, |member| member.up &= member.incarnation != incarnation)?;
            }
            Self::Leave(node) => leave(map, node)?,
            Self::Remove(node) => {
                if is_unused(map, node) && map.members.remove(&node).is_some() {
                    map.removed.insert(node);
                }
            }
            Self::SetOwners(all) => all.into_iter().for_each(|owners| set_owners(map, owners)),
            Self::Unreachable { at, node } => replace_unreachable(map, at, node)?,
            Self::Recover(all) => all.into_iter().for_each(|owners| recover(map, owners)),
            Self::CreateCache { spec, last_id } => create_cache(map, &spec, last_id)?,
            Self::Decided(_) => return Err(Error::refused("only a leader decides")),
            Self::AddUser(user) => user.add_to(map)?,
            Self::DropUser(name) => drop(map.users.remove(&name)),
            Self::Restore(id, step) => restore::apply(map, id, step)?,
            Self::DropCache(cache) => drop_cache(map, cache)?,
            Self::AddColumn(cache, column) => alter_cache(map, cache, Alteration::AddColumn(column))?,
            Self::SetIndex { cache, column, indexed: true } => alter_cache(map, cache, Alteration::AddIndex(column))?,
            Self::SetIndex { cache, column, .. } => alter_cache(map, cache, Alteration::DropIndex(column))?,
            Self::Define(id, steps) => catalog::define(map, id, steps)?,
            Self::TakeIdentities { cache, column, first, count } => {
                catalog::take_identities(map, cache, column, first, count)?
            }
        }
        if changes_catalog {
            map.catalog_index = map.index;
        }
        promote(map);
        restart_empty(map);
        map.raise_version();
        Ok(())
    }
}

/// Whether no partition is on the node, or wanted there.
pub(crate) fn is_unused(map: &ClusterMap, node: NodeId) -> bool {
    map.assignments().all(|(_, owners)| !owners.in_sync.contains(&node) && !owners.wanted.contains(&node))
}

/// A count of starts with random low bits, so that a folder put back from the start before last is not taken for a
/// repeat of the last.
pub(crate) fn next_incarnation(last: u64, salt: u32) -> u64 {
    ((last >> SALT_BITS) + 1) << SALT_BITS | u64::from(salt)
}

pub(crate) fn was_removed() -> Error {
    Error::not_found("this node was removed from its cluster; to add it again, start it with an empty data folder")
}

fn join(map: &mut ClusterMap, member: Member) -> Result<()> {
    if map.removed.contains(&member.id) {
        return Err(was_removed());
    }
    check_version(member.version, map.version)?;
    if map.members.contains_key(&member.id) {
        return Ok(());
    }
    if let Ok(Member { name, address, .. }) = map.member_named(&member.name) {
        return Err(Error::new(
            ErrorKind::AlreadyExists,
            format!(
                "the name `{name}` is in use by the node at {address}; pick another, or if that node's folder is gone, \
             run `wasmgrid remove-node {name}` first"
            ),
        ));
    }
    if map.members.len() >= NODES_MAX {
        return Err(Error::refused(format!("a cluster has at most {NODES_MAX} nodes")));
    }
    if map.cluster == 0 {
        map.cluster = member.id.0;
    }
    map.members.insert(member.id, Member { incarnation: 0, up: false, absent: true, ..member });
    Ok(())
}

fn restart(map: &mut ClusterMap, member: Member, lost: Option<Vec<PartitionId>>) -> Result<()> {
    let node = member.id;
    let known = map.members.get(&node).ok_or_else(was_removed)?.incarnation;
    if known == member.incarnation {
        return Ok(());
    }
    check_version(member.version, map.version)?;
    if known >> SALT_BITS >= member.incarnation >> SALT_BITS {
        return Err(Error::refused(
            "this data folder is an old copy of the node's, and would bring back old data; \
             remove the node with `wasmgrid remove-node`, then start it with an empty folder",
        ));
    }
    let lost = lost.map(|list| list.into_iter().collect::<foldhash::HashSet<_>>());
    for group in map.groups.values_mut().map(Arc::make_mut) {
        for (number, owners) in (0..).zip(&mut group.partitions) {
            // A wanted copy counts too: its primary may be about to add what the node held before.
            owners.epoch += u64::from(owners.in_sync.contains(&node) || owners.wanted.contains(&node));
            if group.memory_only || lost.as_ref().is_none_or(|lost| lost.contains(&PartitionId::new(group.id, number)))
            {
                owners.in_sync.retain(|&other| other != node);
            }
        }
    }
    change_member(map, node, |old| {
        *old = Member { up: true, absent: false, draining: false, leaving: old.leaving, ..member }
    })
}

fn leave(map: &mut ClusterMap, node: NodeId) -> Result<()> {
    let Some(member) = map.members.get(&node) else { return Ok(()) };
    if map.members.values().all(|other| other.id == node || other.leaving) {
        return Err(Error::refused(format!("`{}` is the last node, so it cannot be removed", member.name)));
    }
    let held = |group: &Group| group.partitions.iter().any(|owners| owners.wanted.contains(&node));
    let alone = |group: &Group| candidates(group, &map.members).iter().all(|other| other.id == node || other.absent);
    if let Some(group) = map.groups.values().find(|group| held(group) && alone(group)) {
        let label = group.label.as_ref().map_or(String::new(), |label| format!(" with the label `{label}`"));
        return Err(Error::refused(format!(
            "no other node can take `{}` from `{}`; start a node{label} first, or drop the cache",
            group.name, member.name
        )));
    }
    change_member(map, node, |member| member.leaving = true)
}

/// Changes a member, then places every group again if that could matter.
fn change_member(map: &mut ClusterMap, node: NodeId, change: impl FnOnce(&mut Member)) -> Result<()> {
    let member = map.members.get_mut(&node).ok_or_else(was_removed)?;
    let placed_by = |member: &Member| {
        (member.absent, member.leaving, member.labels.clone(), member.address.clone(), member.zone.clone())
    };
    let before = placed_by(member);
    change(member);
    if placed_by(member) != before {
        for group in map.groups.values_mut() {
            for (wanted, owners) in place(group, &map.members).into_iter().zip(&mut Arc::make_mut(group).partitions) {
                // A node deletes a copy that is no longer wanted, so no proposal to add it may still succeed.
                owners.epoch += u64::from(owners.wanted != wanted);
                owners.wanted = wanted;
            }
        }
    }
    Ok(())
}

/// Wherever the primary is down, gives the lead to an in-sync copy that is up.
fn promote(map: &mut ClusterMap) {
    if map.members.values().all(|member| member.up) {
        return;
    }
    let successor = |owners: &Assignment| {
        let primary = owners.primary().filter(|&primary| !map.is_up(primary))?;
        let up = owners.in_sync.iter().filter(|&&node| node != primary && map.is_up(node));
        up.min_by_key(|&node| {
            (map.members[node].draining, owners.wanted.iter().position(|wanted| wanted == node).unwrap_or(usize::MAX))
        })
        .copied()
    };
    let promotions: Vec<_> = map.assignments().filter_map(|(at, owners)| Some((at, successor(owners)?))).collect();
    for (at, node) in promotions {
        change_owners(map, at, |owners| owners.in_sync.sort_by_key(|&other| other != node));
    }
}

/// Starts a partition again with no rows, if it has no copy left that is up and all its caches evict.
fn restart_empty(map: &mut ClusterMap) {
    let evicts = |group: &&Arc<Group>| group.memory_only && map.caches_of(group.id).all(|it| it.evict_above.is_some());
    let mut restarts = Vec::new();
    for group in map.groups.values().filter(evicts) {
        let others: Vec<NodeId> = candidates(group, &map.members).iter().map(|member| member.id).collect();
        for (number, owners) in (0..).zip(&group.partitions) {
            let can_lead = |node: &&NodeId| map.is_up(**node) && !map.members[*node].draining;
            if !owners.in_sync.iter().any(|&node| map.is_up(node))
                && let Some(&node) = owners.wanted.iter().chain(&others).find(can_lead)
            {
                restarts.push(Owners {
                    at: PartitionId::new(group.id, number),
                    epoch: owners.epoch,
                    in_sync: vec![node],
                });
            }
        }
    }
    for owners in restarts {
        let at = owners.at;
        recover(map, owners);
        change_owners(map, at, |owners| owners.emptied = owners.epoch + 1);
    }
}

fn change_owners(map: &mut ClusterMap, at: PartitionId, change: impl FnOnce(&mut Assignment)) {
    if let Some(group) = map.groups.get_mut(&at.group) {
        let owners = &mut Arc::make_mut(group).partitions[at.number as usize];
        change(owners);
        owners.epoch += 1;
    }
}

fn set_owners(map: &mut ClusterMap, Owners { at, epoch, in_sync }: Owners) {
    if map.assignment(at).is_ok_and(|owners| owners.epoch == epoch) {
        // A successor that has gone down gets nothing, but the new epoch lets the primary that resigned serve again.
        let primary = map.assignment(at).ok().and_then(Assignment::primary);
        let valid = in_sync.first().is_some_and(|&first| Some(first) == primary || map.is_up(first));
        change_owners(map, at, |owners| owners.in_sync = if valid { in_sync } else { owners.in_sync.clone() });
    }
}

fn replace_unreachable(map: &mut ClusterMap, at: PartitionId, node: NodeId) -> Result<()> {
    let (group, owners) = (map.group(at.group)?, map.assignment(at)?);
    let load = |id: &NodeId| group.partitions.iter().filter(|owners| owners.wanted.contains(id)).count();
    let others =
        candidates(group, &map.members).into_iter().filter(|other| other.up && !owners.wanted.contains(&other.id));
    let zone = |id: &NodeId| map.members.get(id).and_then(|member| member.zone.as_ref());
    let doubles =
        |id: &NodeId| zone(id).is_some() && owners.wanted.iter().any(|it| *it != node && zone(it) == zone(id));
    if let Some(other) = others.map(|other| other.id).min_by_key(|id| (doubles(id), load(id)))
        && owners.wanted.contains(&node)
        && !owners.in_sync.contains(&node)
    {
        change_owners(map, at, |owners| {
            owners.wanted.retain(|&wanted| wanted != node);
            owners.wanted.push(other);
        });
    }
    Ok(())
}

fn recover(map: &mut ClusterMap, Owners { at, epoch, in_sync }: Owners) {
    let still_lost = map.assignment(at).is_ok_and(|owners| owners.epoch == epoch) && map.primary(at).is_err();
    if still_lost && in_sync.iter().all(|&node| map.is_up(node)) {
        change_owners(map, at, |owners| owners.in_sync = in_sync);
        // Changes that watchers have seen may be gone, and their entries' numbers will be given again.
        let watched: Vec<_> = map.caches_of(at.group).filter(|cache| cache.keep_changes.is_some()).cloned().collect();
        for mut cache in watched {
            Arc::make_mut(&mut cache).feed_generation = cache.feed_generation.wrapping_add(1);
            map.caches.insert(cache);
        }
    }
}

#[cfg(test)]
mod decisions;
#[cfg(test)]
mod tests;
