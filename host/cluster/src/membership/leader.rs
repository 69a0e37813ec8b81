//! The Raft leader's duties: granting leases, and noticing nodes that have gone silent.

use std::collections::BTreeMap;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::raft::linearizable_read::LinearizerOption;
use wasmgrid_model::{ClusterMap, NodeId, Result};
use wasmgrid_net::message::{Edition, Lease, Renewal, Room};

use super::Membership;
use super::command::{Command, was_removed};
use super::lease::note_if_tight;
use super::propose::no_leader;

/// Longer than any lease.
const SILENCE_MAX: Duration = Duration::from_secs(2);
/// A node that is down for longer is replaced.
const DOWN_TIME_MAX: Duration = Duration::from_secs(10);
/// A leader that was itself held up this long cannot blame others for their silence.
const STALL_TIME_MAX: Duration = Duration::from_millis(500);
const CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// Heartbeats that are brought forward go to at most one node in this time, after a first burst.
const HASTE_TIME_PER_NODE: Duration = Duration::from_millis(1);
const HASTE_BURST: Duration = Duration::from_millis(50);

/// What a leader has observed in one term. It is told the time and does no I/O.
#[derive(Default)]
pub(super) struct Silences {
    term: u64,
    checked: Duration,
    nodes: BTreeMap<NodeId, Heard>,
    tight: BTreeMap<NodeId, Room>,
    /// How often `tight` has changed.
    tight_changes: u64,
    /// When the heartbeats that urgent renewals have brought forward will have been paid for.
    hastened_until: Duration,
}

struct Heard {
    /// When it was last heard, or changed state.
    since: Duration,
    /// Whether it was up then, and in which incarnation.
    state: (bool, u64),
    /// A command about it is on its way. Meanwhile it gets no lease.
    condemned: bool,
}

impl Silences {
    fn enter(&mut self, term: u64) {
        if self.term != term {
            tracing::info!(term, "this node now leads the cluster");
            *self = Self { term, ..Self::default() };
        }
    }

    /// Notes a renewal's arrival, and says whether it may be granted.
    fn hear(&mut self, now: Duration, term: u64, node: NodeId, room: Room) -> bool {
        self.enter(term);
        self.tight_changes += u64::from(note_if_tight(&mut self.tight, node, room));
        self.nodes.get_mut(&node).is_none_or(|heard| {
            heard.since = now;
            !heard.condemned
        })
    }

    fn may_hasten(&mut self, now: Duration) -> bool {
        let may = self.hastened_until <= now + HASTE_BURST;
        if may {
            self.hastened_until = self.hastened_until.max(now) + HASTE_TIME_PER_NODE * self.nodes.len() as u32;
        }
        may
    }

    fn tight_since(&self, known: Edition) -> Option<(Edition, Vec<(NodeId, Room)>)> {
        let edition = (self.term, self.tight_changes);
        (edition != known).then(|| (edition, self.tight.iter().map(|(&node, &room)| (node, room)).collect()))
    }

    /// What to propose about silent nodes. Call [`Self::settled`] once each has succeeded or failed for good.
    fn check(&mut self, now: Duration, term: u64, map: &ClusterMap) -> Vec<(NodeId, Command)> {
        self.enter(term);
        let stalled = now - std::mem::replace(&mut self.checked, now) > STALL_TIME_MAX;
        self.nodes.retain(|node, _| map.members.contains_key(node));
        let mut commands = Vec::new();
        for (&node, member) in &map.members {
            let state = (member.up, member.incarnation);
            let heard = self.nodes.entry(node).or_insert(Heard { since: now, state, condemned: false });
            if stalled || heard.state != state {
                (heard.since, heard.state) = (now, state);
            }
            let silence = now - heard.since;
            let command = match member.up {
                _ if heard.condemned => continue,
                true if silence >= SILENCE_MAX => Command::Down { node, term },
                false if silence >= DOWN_TIME_MAX && !member.absent => Command::Absent(node),
                _ => continue,
            };
            heard.condemned = true;
            commands.push((node, command));
        }
        commands
    }

    fn settled(&mut self, term: u64, node: NodeId) {
        if let Some(heard) = self.nodes.get_mut(&node).filter(|_| self.term == term) {
            heard.condemned = false;
        }
    }
}

impl Membership {
    /// Grants a lease once a majority has answered a heartbeat that left after the request came. All the renewals that
    /// wait share Raft's next one, since a heartbeat goes to every node.
    pub(super) async fn grant(&self, Renewal { node, room, clock, is_urgent, tight_known }: Renewal) -> Result<Lease> {
        let (term, arrived) = (self.leading_term().ok_or_else(no_leader)?, self.clock().now());
        if !self.0.silences.lock().hear(arrived, term, node, room) {
            return Ok(Lease::Down);
        }
        self.0.clocks.lock().hear(arrived, node, clock);
        let hastens = is_urgent && self.0.silences.lock().may_hasten(arrived);
        let confirmed = self.0.raft.ensure_linearizable(LinearizerOption::new(Some(Duration::ZERO), hastens));
        confirmed.await.map_err(|_| no_leader())?;
        // In a later term another leader may have come between, and the arrival is not on record.
        if self.leading_term() != Some(term) {
            return Err(no_leader());
        }
        let (map, now) = (self.0.committed.borrow().clone(), self.clock().now());
        if map.removed.contains(&node) {
            return Err(was_removed());
        }
        if !map.is_up(node) {
            return Ok(Lease::Down);
        }
        let (tight, time) = (self.0.silences.lock().tight_since(tight_known), self.0.clocks.lock().give(now, &map));
        Ok(Lease::Granted { index: map.index, tight, held_micros: (now - arrived).as_micros() as u64, time })
    }

    pub(super) async fn watch_silences(self) {
        let mut metrics = self.0.raft.server_metrics();
        loop {
            let Some(term) = self.leading_term() else {
                if metrics.changed().await.is_err() {
                    return;
                }
                continue;
            };
            let map = self.0.committed.borrow().clone();
            let commands = self.0.silences.lock().check(self.clock().now(), term, &map);
            for (node, command) in commands {
                let this = self.clone();
                self.0.env.vital.spawn("marking a node down", async move {
                    // A failure may still commit, so the node stays condemned for what is left of the term.
                    while this.leading_term() == Some(term) && this.commit(command.clone()).await.is_err() {
                        if !this.0.committed.borrow().members.contains_key(&node) {
                            return;
                        }
                        tokio::time::sleep(CHECK_INTERVAL).await;
                    }
                    if this.leading_term() == Some(term) {
                        this.0.silences.lock().settled(term, node);
                    }
                });
            }
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
    }

    pub(super) fn leading_term(&self) -> Option<u64> {
        let metrics = self.0.raft.server_metrics();
        let metrics = metrics.borrow_watched();
        (metrics.state.is_leader() && metrics.current_leader == Some(self.id().0))
            .then_some(metrics.vote.leader_id.term)
    }
}

#[cfg(test)]
mod tests {
    use wasmgrid_model::Member;

    use super::*;

    const NODE: NodeId = NodeId(1);
    const ROOM: Room = Room { memory_bytes: u64::MAX, disk_bytes: u64::MAX, delete_bytes: u64::MAX };

    /// The first time in `times`, in milliseconds, at which the leader condemns the node.
    fn condemned_at(silences: &mut Silences, term: u64, times: std::ops::Range<u64>) -> Option<u64> {
        let members = [(NODE, Member { id: NODE, up: true, ..Member::default() })].into();
        let map = ClusterMap { members, ..ClusterMap::default() };
        times.step_by(50).find(|&ms| !silences.check(Duration::from_millis(ms), term, &map).is_empty())
    }

    #[test]
    fn a_node_gets_no_lease_from_its_silence_until_the_verdict_is_settled() {
        let mut silences = Silences::default();
        assert_eq!(condemned_at(&mut silences, 1, 0..1000), None);
        assert!(silences.hear(Duration::from_millis(1000), 1, NODE, ROOM));
        assert_eq!(condemned_at(&mut silences, 1, 1000..9000), Some(3000));
        assert!(!silences.hear(Duration::from_millis(3001), 1, NODE, ROOM));
        silences.settled(1, NODE);
        assert!(silences.hear(Duration::from_millis(3002), 1, NODE, ROOM));
    }

    #[test]
    fn a_new_term_or_a_stall_restarts_the_timers() {
        let mut silences = Silences::default();
        assert_eq!(condemned_at(&mut silences, 1, 0..1900), None);
        assert_eq!(condemned_at(&mut silences, 2, 1900..3800), None);
        assert_eq!(condemned_at(&mut silences, 2, 5000..9000), Some(7000));
    }
}
