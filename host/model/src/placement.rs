//! Decides where a group's copies should be: rendezvous hashing with bounded load, starting from where they are.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{Group, Member, NodeId};

/// The nodes that may hold the group's copies.
pub fn candidates<'a>(group: &Group, members: &'a BTreeMap<NodeId, Member>) -> Vec<&'a Member> {
    let labelled = |member: &Member| group.label.as_ref().is_none_or(|label| member.labels.contains(label));
    let mut nodes: Vec<&Member> = members.values().filter(|member| !member.leaving && labelled(member)).collect();
    nodes.sort_by_key(|member| &member.name);
    nodes
}

/// The wanted owners of each partition, primary first. With no node to put them on, they stay as they are.
///
/// Copies avoid sharing a zone, or for nodes in none, a host. Within that, nodes' copies differ by at most one, and so do their primaries.
pub fn place(group: &Group, members: &BTreeMap<NodeId, Member>) -> Vec<Vec<NodeId>> {
    let candidates = candidates(group, members);
    let copies = if group.replicated { candidates.len() } else { candidates.len().min(group.backups as usize + 1) };
    let (absent, nodes): (Vec<&Member>, Vec<&Member>) = candidates.into_iter().partition(|member| member.absent);
    if nodes.is_empty() {
        return group.partitions.iter().map(|owners| owners.wanted.clone()).collect();
    }
    let mut plan = Plan::new(group, &nodes, copies.min(nodes.len()));
    plan.fill();
    plan.balance_copies();
    plan.choose_primaries();
    while plan.shift_a_primary() {}
    // Absent nodes make up the number, so that losing nodes does not lower how many copies a write needs.
    let owners = |set: &Vec<usize>| {
        set.iter().map(|&node| nodes[node].id).chain(absent.iter().map(|member| member.id)).take(copies).collect()
    };
    plan.sets.iter().map(owners).collect()
}

/// Nodes are known here by their position in `nodes`.
struct Plan<'a> {
    group: &'a Group,
    nodes: &'a [&'a Member],
    /// For each node, the first node in its zone or on its host.
    hosts: Vec<usize>,
    copies: usize,
    sets: Vec<Vec<usize>>,
    load: Vec<usize>,
}

impl<'a> Plan<'a> {
    /// Keeps the copies that can stay.
    fn new(group: &'a Group, nodes: &'a [&'a Member], copies: usize) -> Self {
        let host =
            |member: &'a Member| member.zone.as_ref().ok_or(member.address.rsplit_once(':').map(|(host, _)| host));
        let hosts: Vec<usize> =
            nodes.iter().filter_map(|node| nodes.iter().position(|other| host(other) == host(node))).collect();
        let host_count = hosts.iter().enumerate().filter(|&(node, &first)| node == first).count();
        let mut plan = Self { group, nodes, hosts, copies, sets: Vec::new(), load: vec![0; nodes.len()] };
        for owners in &group.partitions {
            let mut set = Vec::new();
            let mut doubles_allowed = copies.saturating_sub(host_count);
            for node in owners.wanted.iter().filter_map(|id| nodes.iter().position(|node| node.id == *id)) {
                let double = plan.sharing(&set, node) > 0;
                if set.len() < copies && (!double || doubles_allowed > 0) {
                    doubles_allowed -= usize::from(double);
                    set.push(node);
                    plan.load[node] += 1;
                }
            }
            plan.sets.push(set);
        }
        plan
    }

    /// How many other nodes of `set` are on this node's host.
    fn sharing(&self, set: &[usize], node: usize) -> usize {
        set.iter().filter(|&&other| other != node && self.hosts[other] == self.hosts[node]).count()
    }

    /// How much a partition likes a node: first for holding it already, then by their hash.
    fn liking(&self, partition: usize, node: usize) -> (bool, u64) {
        let member = self.nodes[node];
        let seed = u64::from(self.group.id.0) << 32 | partition as u64;
        (self.group.partitions[partition].in_sync.contains(&member.id), xxh3_64_with_seed(member.name.as_bytes(), seed))
    }

    fn fill(&mut self) {
        for partition in 0..self.sets.len() {
            while self.sets[partition].len() < self.copies {
                let set = &self.sets[partition];
                let rank =
                    |&node: &usize| (self.sharing(set, node), self.load[node], Reverse(self.liking(partition, node)));
                let Some(node) = (0..self.nodes.len()).filter(|node| !set.contains(node)).min_by_key(rank) else {
                    break;
                };
                self.sets[partition].push(node);
                self.load[node] += 1;
            }
        }
    }

    /// Moves copies from the fullest nodes to the emptiest, one at a time, so no more move than must.
    fn balance_copies(&mut self) {
        while let Some((partition, from, to)) = self.best_move() {
            self.sets[partition].retain(|&node| node != from);
            self.sets[partition].push(to);
            self.load[from] -= 1;
            self.load[to] += 1;
        }
    }

    fn best_move(&self) -> Option<(usize, usize, usize)> {
        let mut by_load: Vec<usize> = (0..self.nodes.len()).collect();
        by_load.sort_by_key(|&node| self.load[node]);
        let pairs = by_load.iter().flat_map(|&to| {
            by_load
                .iter()
                .rev()
                .take_while(move |&&from| self.load[from] > self.load[to] + 1)
                .map(move |&from| (from, to))
        });
        pairs.into_iter().find_map(|(from, to)| {
            let movable = |&partition: &usize| {
                let set = &self.sets[partition];
                let left_behind = usize::from(self.hosts[from] == self.hosts[to]);
                set.contains(&from)
                    && !set.contains(&to)
                    && self.sharing(set, to) - left_behind <= self.sharing(set, from)
            };
            let partition = (0..self.sets.len()).filter(movable).max_by_key(|&partition| self.liking(partition, to))?;
            Some((partition, from, to))
        })
    }

    fn choose_primaries(&mut self) {
        let mut leads = vec![0usize; self.nodes.len()];
        for partition in 0..self.sets.len() {
            let (owners, set) = (&self.group.partitions[partition], &self.sets[partition]);
            let rank = |&at: &usize| {
                let (node, id) = (set[at], self.nodes[set[at]].id);
                (
                    owners.wanted.first() != Some(&id),
                    owners.primary() != Some(id),
                    leads[node],
                    Reverse(self.liking(partition, node)),
                )
            };
            let best = (0..set.len()).min_by_key(rank).unwrap_or(0);
            leads[set[best]] += 1;
            self.sets[partition].swap(0, best);
        }
    }

    /// Passes one lead from a node that has many to one that has few, along a chain of shared partitions if need be.
    fn shift_a_primary(&mut self) -> bool {
        let mut led = vec![Vec::new(); self.nodes.len()];
        self.sets.iter().enumerate().for_each(|(partition, set)| led[set[0]].push(partition));
        let mut busiest: Vec<usize> = (0..self.nodes.len()).collect();
        busiest.sort_by_key(|&node| Reverse(led[node].len()));
        let fewest = busiest.last().map_or(0, |&node| led[node].len());
        for start in busiest.into_iter().take_while(|&node| led[node].len() > fewest + 1) {
            let mut reached_by: Vec<Option<usize>> = vec![None; self.nodes.len()];
            let mut queue = VecDeque::from([start]);
            while let Some(mut node) = queue.pop_front() {
                if led[node].len() + 1 < led[start].len() {
                    while let Some(partition) = reached_by[node] {
                        let set = &mut self.sets[partition];
                        let at = set.iter().position(|&other| other == node).unwrap_or(0);
                        set.swap(0, at);
                        node = set[at];
                    }
                    return true;
                }
                for &partition in &led[node] {
                    for &next in self.sets[partition].iter().filter(|&&next| next != start) {
                        if reached_by[next].is_none() {
                            reached_by[next] = Some(partition);
                            queue.push_back(next);
                        }
                    }
                }
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Assignment, GroupId};

    fn members(count: u64, hosts: u64) -> BTreeMap<NodeId, Member> {
        let member = |n| Member {
            id: NodeId(n),
            name: format!("n{n}"),
            address: format!("h{}:{n}", n % hosts),
            ..Member::default()
        };
        (1..=count).map(|n| (NodeId(n), member(n))).collect()
    }

    fn group(partitions: usize, backups: u32) -> Group {
        let partitions = vec![Assignment::default(); partitions];
        Group {
            id: GroupId(1),
            name: "g".into(),
            replicated: false,
            backups,
            memory_only: false,
            label: None,
            partitions,
        }
    }

    /// Places the group, and returns how many copies had to be made.
    fn settle(group: &mut Group, members: &BTreeMap<NodeId, Member>) -> usize {
        let mut made = 0;
        for (wanted, owners) in place(group, members).into_iter().zip(&mut group.partitions) {
            made += wanted.iter().filter(|node| !owners.in_sync.contains(node)).count();
            *owners = Assignment { epoch: 0, in_sync: wanted.clone(), wanted, emptied: 0 };
        }
        made
    }

    fn spread(group: &Group, members: &BTreeMap<NodeId, Member>, take: usize) -> usize {
        let count = |id| {
            group.partitions.iter().filter(|owners| owners.wanted.iter().take(take).any(|node| node == id)).count()
        };
        members.keys().map(count).max().unwrap() - members.keys().map(count).min().unwrap()
    }

    #[test]
    fn placement_stays_balanced_and_moves_little_as_nodes_join() {
        for seed in 0..150 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (partitions, backups, hosts) = (random.usize(1..100), random.u32(0..3), [1, 100][random.usize(..2)]);
            let mut group = group(partitions, backups);
            for count in random.u64(1..6)..=random.u64(6..12) {
                let (members, first) = (members(count, hosts), group.partitions[0].wanted.is_empty());
                let made = settle(&mut group, &members);
                let copies = count.min(u64::from(backups) + 1) as usize;
                assert!(group.partitions.iter().all(|owners| owners.wanted.len() == copies), "seed {seed}");
                assert!(spread(&group, &members, 1) <= 1 && spread(&group, &members, copies) <= 1, "seed {seed}");
                assert!(first || made <= (partitions * copies).div_ceil(count as usize), "seed {seed}: {made} moved");
                let before = group.clone();
                settle(&mut group, &members);
                assert_eq!(group, before, "seed {seed}");
            }
        }
    }

    #[test]
    fn copies_leave_a_shared_host_once_there_is_another() {
        let (mut group, mut members) = (group(32, 1), members(3, 1));
        settle(&mut group, &members);
        members.insert(
            NodeId(4),
            Member { id: NodeId(4), name: "n4".into(), address: "other:1".into(), ..Member::default() },
        );
        settle(&mut group, &members);
        assert!(group.partitions.iter().all(|owners| owners.wanted.contains(&NodeId(4))));
        assert_eq!(spread(&group, &members, 1), 0);
    }

    #[test]
    fn no_partition_is_all_in_one_zone() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut group, mut members) = (group(random.usize(1..70), random.u32(1..4)), BTreeMap::new());
            for (id, member) in self::members(random.u64(3..12), 100) {
                let zone = if id.0 <= 3 { id.0 } else { random.u64(1..=3) };
                members.insert(id, Member { zone: Some(zone.to_string()), ..member });
                settle(&mut group, &members);
            }
            for owners in &group.partitions {
                let zones = std::collections::BTreeSet::from_iter(owners.wanted.iter().map(|id| &members[id].zone));
                assert_eq!(zones.len(), owners.wanted.len().min(3), "seed {seed}");
            }
        }
    }

    #[test]
    fn an_absent_node_is_replaced_only_if_another_can_take_its_place() {
        let mut members = members(3, 1);
        let (mut two, mut three) = (group(8, 1), group(8, 2));
        members.get_mut(&NodeId(2)).unwrap().absent = true;
        settle(&mut two, &members);
        settle(&mut three, &members);
        assert!(two.partitions.iter().all(|owners| !owners.wanted.contains(&NodeId(2))));
        assert!(three.partitions.iter().all(|owners| owners.wanted[2] == NodeId(2)));
    }

    #[test]
    fn a_group_stays_put_when_no_node_bears_its_label() {
        let mut members = members(3, 1);
        let mut group = Group { label: Some("hot".into()), ..group(4, 2) };
        members.get_mut(&NodeId(3)).unwrap().labels.push("hot".into());
        settle(&mut group, &members);
        members.get_mut(&NodeId(3)).unwrap().labels.clear();
        settle(&mut group, &members);
        assert!(group.partitions.iter().all(|owners| owners.wanted == [NodeId(3)]));
    }
}
