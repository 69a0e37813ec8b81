//! A node's lease, without which it serves nothing, and the room that nodes tell each other of.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use wasmgrid_model::{ErrorKind, NodeId, Result};
use wasmgrid_net::message::{self, Edition, PeerRequest, PeerResponse, Renewal, Room, unexpected};

use super::Membership;
use super::command::Command;
use super::propose::no_leader;
use crate::peer::ask;

const RENEW_INTERVAL: Duration = Duration::from_millis(200);
/// Counted from when the node asked, and a tenth shorter than the leader's patience, to allow for clock drift.
const LEASE_TIME: Duration = Duration::from_millis(1800);
/// With less of its lease left, a node has missed a renewal.
const URGENT_TIME: Duration = Duration::from_millis(1200);
/// How far its map may trail the leader's while a node keeps its lease. Taking a change up costs a few syncs.
pub(super) const LAG_TIME_MAX: Duration = Duration::from_secs(6);
/// With this much room a node can take nearly any write, so nobody needs telling.
const AMPLE_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub(super) struct Lease {
    until_micros: AtomicU64,
    /// When it asked for the last renewal whose index it has reached.
    current_at_micros: AtomicU64,
    given_up: AtomicBool,
    /// The other nodes that are short of room.
    tight: Mutex<BTreeMap<NodeId, Room>>,
    /// Those that the leader last told of. What backups say goes only into `tight`, until the next renewal.
    told: Mutex<(Edition, Vec<(NodeId, Room)>)>,
    /// Whether there are any, which spares writes the lock.
    any_tight: AtomicBool,
}

impl Lease {
    /// Takes a renewal whose index the node has reached.
    fn begin(&self, asked: Duration) {
        self.current_at_micros.fetch_max(asked.as_micros() as u64, SeqCst);
        self.until_micros.fetch_max((asked + LEASE_TIME).as_micros() as u64, SeqCst);
    }

    /// Takes a renewal whose index the node may not have reached, as its disk may be slow. That is safe while the lease
    /// is unbroken: a partition is taken from a primary only once its lease has run out.
    fn prolong(&self, now: Duration, asked: Duration) {
        if now < self.until() {
            let current_at = Duration::from_micros(self.current_at_micros.load(SeqCst));
            let until = (asked + LEASE_TIME).min(current_at + LAG_TIME_MAX);
            self.until_micros.fetch_max(until.as_micros() as u64, SeqCst);
        }
    }

    fn change_tight(&self, change: impl FnOnce(&mut BTreeMap<NodeId, Room>)) {
        let mut tight = self.tight.lock();
        change(&mut tight);
        self.any_tight.store(!tight.is_empty(), SeqCst);
    }

    fn hear_tight(&self, news: Option<(Edition, Vec<(NodeId, Room)>)>) {
        let mut told = self.told.lock();
        if let Some(news) = news {
            *told = news;
        }
        self.change_tight(|tight| *tight = told.1.iter().copied().collect());
    }

    fn until(&self) -> Duration {
        Duration::from_micros(self.until_micros.load(SeqCst))
    }
}

impl Membership {
    /// Whether this node holds a lease.
    pub fn is_leased(&self) -> bool {
        self.under_lease(|| Some(())).is_some()
    }

    /// What `look` saw, if one lease covers all of it. The node had reached the leader's map when that lease began, so
    /// `look` cannot see as its own a partition that another node is serving.
    pub(crate) fn under_lease<T>(&self, look: impl FnOnce() -> Option<T>) -> Option<T> {
        let until = self.0.lease.until();
        look().filter(|_| self.clock().now() < until && !self.0.lease.given_up.load(SeqCst))
    }

    /// Says whether it had one.
    pub(super) fn give_up_lease(&self) -> bool {
        let had = self.is_leased();
        self.0.lease.given_up.store(true, SeqCst);
        had
    }

    /// Keeps the lease, and with each renewal tells the leader this node's `room`.
    pub(crate) fn keep_lease(&self, room: impl Fn() -> Room + Send + 'static) {
        self.0.env.vital.spawn("renewing the lease", self.clone().renew_lease(room));
    }

    async fn renew_lease(self, room: impl Fn() -> Room) {
        while !self.0.lease.given_up.load(SeqCst) {
            // Renewals overlap, so that one lost on its way to a dead leader delays no other.
            let (this, room) = (self.clone(), room());
            self.0.env.vital.spawn("renewing the lease", async move {
                if let Ok(Err(error)) = timeout(LAG_TIME_MAX, this.renew_once(room)).await
                    && error.kind() == ErrorKind::NotFound
                {
                    this.fail(error);
                }
            });
            sleep(if self.is_urgent() { RENEW_INTERVAL / 4 } else { RENEW_INTERVAL }).await;
        }
    }

    fn is_urgent(&self) -> bool {
        self.0.lease.until() < self.clock().now() + URGENT_TIME
    }

    async fn renew_once(&self, room: Room) -> Result<()> {
        let (asked, node, tight_known) = (self.clock().now(), self.id(), self.0.lease.told.lock().0);
        let renewal = Renewal { node, room, clock: self.read_clock(), is_urgent: self.is_urgent(), tight_known };
        let leader = self.leader().and_then(|leader| self.0.addresses.of(leader)).ok_or_else(no_leader)?;
        let answer = if leader.node == node {
            self.grant(renewal).await?
        } else {
            match ask(&self.0.control_pool, leader.target(), PeerRequest::Renew(renewal), LEASE_TIME / 2).await? {
                Some(PeerResponse::Lease(answer)) => answer,
                _ => return Err(unexpected()),
            }
        };
        match answer {
            message::Lease::Granted { index, tight, held_micros, time } => {
                self.set_time(asked + Duration::from_micros(held_micros), time);
                self.0.lease.hear_tight(tight);
                self.0.lease.prolong(self.clock().now(), asked);
                self.reach(index).await;
                self.0.lease.begin(asked);
            }
            message::Lease::Down if self.0.lease.given_up.load(SeqCst) => {}
            message::Lease::Down => drop(self.propose(Command::Up(node), LEASE_TIME).await?),
        }
        Ok(())
    }

    /// A node's room, if it was last heard to be short of it.
    pub(crate) fn tight_room(&self, node: NodeId) -> Option<Room> {
        let lease = &self.0.lease;
        if lease.any_tight.load(SeqCst) { lease.tight.lock().get(&node).copied() } else { None }
    }

    pub(crate) fn note_room(&self, node: NodeId, room: Room) {
        if is_tight(room) || self.0.lease.any_tight.load(SeqCst) {
            self.0.lease.change_tight(|tight| _ = note_if_tight(tight, node, room));
        }
    }
}

/// Says whether that is news. How much there is of what is ample is none.
pub(super) fn note_if_tight(tight: &mut BTreeMap<NodeId, Room>, node: NodeId, room: Room) -> bool {
    if !is_tight(room) {
        return tight.remove(&node).is_some();
    }
    let [memory_bytes, disk_bytes, delete_bytes] =
        [room.memory_bytes, room.disk_bytes, room.delete_bytes].map(|it| if it < AMPLE_BYTES { it } else { u64::MAX });
    let room = Room { memory_bytes, disk_bytes, delete_bytes };
    tight.insert(node, room) != Some(room)
}

fn is_tight(room: Room) -> bool {
    room.memory_bytes.min(room.disk_bytes) < AMPLE_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unbroken_lease_runs_ahead_of_the_map_and_not_for_long() {
        let (lease, second) = (Lease::default(), Duration::from_secs);
        lease.prolong(second(1), second(1));
        assert_eq!(lease.until(), Duration::ZERO);
        lease.begin(second(1));
        lease.prolong(second(2), second(2));
        assert_eq!(lease.until(), second(2) + LEASE_TIME);
        lease.prolong(second(4), second(3));
        assert_eq!(lease.until(), second(2) + LEASE_TIME);

        lease.begin(second(10));
        (11..30).for_each(|now| lease.prolong(second(now), second(now)));
        assert_eq!(lease.until(), second(10) + LAG_TIME_MAX);
    }
}
