//! Keeps Raft's membership in step with the map: every member a learner, and one, three or five of them voters.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::{BasicNode, ChangeMembers};
use tokio::time::{sleep, timeout};
use wasmgrid_model::{ClusterMap, Member, NodeId};

use super::Membership;
use super::command::{Command, is_unused};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
const STEP_TIME_MAX: Duration = Duration::from_secs(5);

impl Membership {
    pub(super) async fn keep_voters(self) {
        let mut maps = self.0.committed.clone();
        loop {
            let map = maps.borrow_and_update().clone();
            if self.is_leader() && map.cluster != 0 {
                let _ = timeout(STEP_TIME_MAX, self.step_membership(&map)).await;
            }
            if let Ok(Err(_)) = timeout(CHECK_INTERVAL, maps.changed()).await {
                return;
            }
        }
    }

    /// Whether the voters are those that the map calls for.
    pub(super) fn has_its_voters(&self) -> bool {
        let (voters, settled) = self.voters();
        settled && choose_voters(&self.map(), &voters, self.id()).len() == voters.len()
    }

    /// Returns once another voter leads, or if none could.
    pub(super) async fn pass_raft_lead(&self) {
        while self.is_leader() {
            let map = self.map();
            let fit = |node: &&NodeId| map.members.get(node).is_some_and(|member| member.state() == "up");
            let Some(&successor) = self.voters().0.iter().find(fit).filter(|&&node| node != self.id()) else { return };
            let _ = self.0.raft.trigger().transfer_leader(successor.0).await;
            sleep(Duration::from_millis(100)).await;
        }
    }

    /// Makes one change. Each raises the map's index, which brings on the next.
    async fn step_membership(&self, map: &ClusterMap) {
        let raft = &self.0.raft;
        let known: BTreeSet<u64> = raft
            .server_metrics()
            .borrow_watched()
            .membership_config
            .membership()
            .nodes()
            .map(|(&node, _)| node)
            .collect();
        let (voters, settled) = self.voters();
        let chosen = choose_voters(map, &voters, self.id());
        let gone = |node: &&u64| !map.members.contains_key(&NodeId(**node)) && !voters.contains(&NodeId(**node));
        let new = map.members.values().filter(|member| !known.contains(&member.id.0));
        let new: BTreeMap<u64, BasicNode> = new.map(|member| (member.id.0, BasicNode::new(&member.address))).collect();
        let outcome = if !new.is_empty() {
            raft.change_membership(ChangeMembers::AddNodes(new), true).await
        } else if !settled || chosen != voters {
            if !chosen.contains(&self.id()) && settled {
                self.pass_raft_lead().await;
            }
            raft.change_membership(ChangeMembers::ReplaceAllVoters(chosen.iter().map(|node| node.0).collect()), true)
                .await
        } else if let Some(&node) = known.iter().find(gone) {
            raft.change_membership(ChangeMembers::RemoveNodes([node].into()), false).await
        } else {
            let done = |member: &&Member| member.leaving && !voters.contains(&member.id) && is_unused(map, member.id);
            if let Some(member) = map.members.values().find(done) {
                let _ = self.commit(Command::Remove(member.id)).await;
            }
            return;
        };
        if let Err(error) = outcome {
            tracing::debug!("a change of Raft's membership will be tried again: {error}");
        }
    }

    /// The voters, and whether no change of them is under way.
    fn voters(&self) -> (BTreeSet<NodeId>, bool) {
        let metrics = self.0.raft.server_metrics();
        let metrics = metrics.borrow_watched();
        let membership = metrics.membership_config.membership();
        let settled = membership.get_joint_config().len() == 1
            && metrics.membership_config == metrics.committed_membership_config;
        (membership.voter_ids().map(NodeId).collect(), settled)
    }
}

/// Spreads the voters over the zones, keeps those that can stay, and makes a voter only of a node that is up.
fn choose_voters(map: &ClusterMap, voters: &BTreeSet<NodeId>, leader: NodeId) -> BTreeSet<NodeId> {
    let mut fit: Vec<&Member> =
        map.members.values().filter(|member| !member.leaving && (member.up || voters.contains(&member.id))).collect();
    fit.sort_by_key(|member| {
        (member.absent, !voters.contains(&member.id), !member.up, member.id != leader, &member.name)
    });
    let mut earlier = BTreeMap::<_, usize>::new();
    let mut turns = BTreeMap::new();
    for member in &fit {
        let count = earlier.entry(&member.zone).or_default();
        turns.insert(member.id, std::mem::replace(count, *count + 1));
    }
    fit.sort_by_key(|member| (member.absent, turns[&member.id]));
    // Of five, one zone would have the majority, and of three it has not.
    if let [a, b, c, _, fifth, ..] = fit[..]
        && turns[&fifth.id] > 1
        && [a, b, c].iter().all(|member| member.up && turns[&member.id] == 0)
    {
        return [a.id, b.id, c.id].into();
    }
    let staying = map.members.values().filter(|member| !member.leaving).count();
    let count_among = |nodes: usize| [5, 3, 1].into_iter().find(|&count| count <= nodes);
    match count_among(fit.len()) {
        // A node that is down for now is no reason to have fewer voters. A change that was cut short leaves too many.
        Some(count) if count >= voters.len() || staying < voters.len() || Some(count) == count_among(staying) => {
            fit[..count].iter().map(|member| member.id).collect()
        }
        _ => voters.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a node: `u`p, `d`own, `a`bsent or `l`eaving, and a capital is a voter.
    fn choose(nodes: &str) -> Vec<u64> {
        choose_in(nodes, "")
    }

    /// `zones` has a letter for each node too.
    fn choose_in(nodes: &str, zones: &str) -> Vec<u64> {
        let (mut map, mut voters) = (ClusterMap::default(), BTreeSet::new());
        for (id, letter) in (0..).map(NodeId).zip(nodes.chars()) {
            let is = |states: &str| states.contains(letter.to_ascii_lowercase());
            let member = Member {
                id,
                name: id.to_string(),
                zone: zones.chars().nth(id.0 as usize).map(String::from),
                up: is("ul"),
                absent: is("a"),
                leaving: is("l"),
                ..Member::default()
            };
            map.members.insert(id, member);
            voters.extend(letter.is_uppercase().then_some(id));
        }
        choose_voters(&map, &voters, NodeId(0)).into_iter().map(|node| node.0).collect()
    }

    #[test]
    fn voters_number_one_three_or_five() {
        assert_eq!(choose("Uu"), [0]);
        assert_eq!(choose("Uud"), [0]);
        assert_eq!(choose("Uuuu"), [0, 1, 2]);
        assert_eq!(choose("UUUuuu"), [0, 1, 2, 3, 4]);
        assert_eq!(choose("UUDu"), [0, 1, 2]);
        assert_eq!(choose("UUAu"), [0, 1, 3]);
        assert_eq!(choose("UUA"), [0, 1, 2]);
        assert_eq!(choose("LUUu"), [1, 2, 3]);
        assert_eq!(choose("UULd"), [0, 1, 2]);
        assert_eq!(choose("UUL"), [0]);
    }

    #[test]
    fn no_zone_of_three_has_most_of_the_voters() {
        assert_eq!(choose_in("UUUu", "aabc"), [0, 2, 3]);
        assert_eq!(choose_in("UUUUUu", "aaabbc"), [0, 1, 3, 4, 5]);
        assert_eq!(choose_in("UUuUUU", "aaabbc"), [0, 1, 3, 4, 5]);
        assert_eq!(choose_in("UUUUU", "aaabc"), [0, 3, 4]);
        assert_eq!(choose_in("UuuUU", "aaabc"), [0, 3, 4]);
    }

    #[test]
    fn a_change_of_voters_that_was_cut_short_still_ends_without_the_node_that_leaves() {
        assert_eq!(choose("UULUu"), [0, 1, 3]);
        assert_eq!(choose("UUUULUu"), [0, 1, 2, 3, 5]);
        assert_eq!(choose("UUUU"), [0, 1, 2]);
    }
}
