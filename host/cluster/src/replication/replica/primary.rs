//! A primary's part: send entries, commit what every copy holds, and steer the in-sync set towards the wanted one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use wasmgrid_model::{ClusterMap, Entry, NodeId};
use wasmgrid_net::message::Append;

use super::transactions::Stays;
use super::transfers::Backlog;
use super::turns::Turns;
use super::writes::Numbered;
use super::{Action, Replica, Role};
use crate::membership::Owners;

const STALL_TIME_MAX: Duration = Duration::from_secs(5);
const RESEND_DELAY: Duration = Duration::from_millis(40);

#[derive(Default)]
pub(super) struct Primary {
    /// The epoch in which it took the lead.
    since: u64,
    /// When.
    pub began: Duration,
    pub turns: Turns,
    pub stays: Stays,
    /// The writes that are numbered and not yet committed, in order.
    pub numbered: VecDeque<Numbered>,
    /// The last entry on its own disk.
    stored: u64,
    /// Whether it has made every in-sync log equal its own, and committed it all.
    ready: bool,
    /// The copies that must hold an entry before it commits: the backups, and joiners that have begun to follow.
    pub followers: Vec<Follower>,
    /// The joiners that have not.
    pub backlogs: Vec<Backlog>,
    /// Once it has chosen one it serves no more, since the proposal may succeed at any moment.
    successor: Option<NodeId>,
    /// A joiner is stuck in this epoch, and only a new one frees it.
    pub wants_epoch: bool,
}

pub(super) struct Follower {
    pub node: NodeId,
    joining: bool,
    /// The last entry that it holds, once it has answered in this epoch.
    held: Option<u64>,
    /// The commit point that it was last sent.
    told: u64,
    /// When it last made progress, or had none to make.
    progressed: Duration,
    /// Set after a failure, until the log is sent again.
    resend_at: Option<Duration>,
}

impl Replica {
    /// Starts an epoch as primary. One that led the last epoch too keeps its writers, and has nothing to settle.
    pub(super) fn lead(&mut self, now: Duration, led: Option<Box<Primary>>) {
        let (epoch, last) = (self.owners.epoch, self.last().1);
        let new = || Box::new(Primary { since: epoch, began: now, stored: self.committed(), ..Primary::default() });
        let mut primary = led.unwrap_or_else(new);
        primary.followers = self.owners.backups().iter().map(|&node| Follower::new(node, now, None)).collect();
        (primary.backlogs, primary.successor, primary.wants_epoch) = (Vec::new(), None, false);
        for follower in &primary.followers {
            self.actions.push_back(Action::Send(follower.node, self.whole_log()));
        }
        if self.durable && primary.stored < last {
            self.actions.push_back(Action::Sync { epoch, seq: last });
        }
        self.role = Role::Primary(primary);
        self.advance();
    }

    pub fn is_primary(&self) -> bool {
        matches!(self.role, Role::Primary(_))
    }

    /// Whether its committed rows are the partition's, given a lease.
    pub fn is_serving(&self) -> bool {
        matches!(&self.role, Role::Primary(primary) if primary.ready && primary.successor.is_none())
    }

    pub fn is_resigning(&self) -> bool {
        matches!(&self.role, Role::Primary(primary) if primary.successor.is_some())
    }

    /// Whether there are enough copies to commit on.
    pub fn has_quorum(&self) -> bool {
        self.owners.wanted.len() < 3 || self.owners.in_sync.len() >= 2
    }

    /// Logs the next entry and sends it. From here it can only commit, or be of unknown outcome.
    pub(super) fn replicate(&mut self, now: Duration, entry: Arc<Entry>) {
        let (at, (epoch, seq), committed) = (self.at, entry.position(), self.committed());
        self.push(entry.clone(), committed);
        if self.durable {
            self.actions.push_back(Action::Sync { epoch, seq });
        }
        let Role::Primary(primary) = &mut self.role else { unreachable!("only a primary gives turns") };
        for follower in &mut primary.followers {
            if follower.held == Some(seq - 1) {
                follower.progressed = now;
            }
            if follower.resend_at.is_none() {
                follower.told = committed;
                let append = Append { at, epoch, committed, whole: false, entries: vec![entry.clone()] };
                self.actions.push_back(Action::Send(follower.node, append));
            }
        }
        primary.backlogs.retain_mut(|backlog| backlog.push(entry.clone()));
        self.advance();
    }

    /// A follower's answer to what was `sent`: its last entry, or `None` if it refused or did not answer.
    pub fn handle_held(&mut self, now: Duration, from: NodeId, (epoch, sent): (u64, u64), held: Option<u64>) {
        let Role::Primary(primary) = &mut self.role else { return };
        let Some(follower) = primary.followers.iter_mut().find(|f| f.node == from && epoch == self.owners.epoch) else {
            return;
        };
        if held < Some(sent) {
            follower.resend_at.get_or_insert(now + RESEND_DELAY);
            primary.wants_epoch |= follower.joining;
        }
        if held > follower.held {
            (follower.held, follower.progressed) = (held, now);
            self.advance();
        }
    }

    /// The answer to an [`Action::Sync`]. One from before it took the lead may be about entries that are gone.
    pub fn handle_stored(&mut self, epoch: u64, seq: u64) {
        if let Role::Primary(primary) = &mut self.role
            && epoch >= primary.since
        {
            primary.stored = primary.stored.max(seq);
            self.advance();
        }
    }

    /// Does what is due: sends the log again after a failure, sends the commit point to a backup that has gone quiet,
    /// and gives up on writes that take too long.
    pub fn tick(&mut self, now: Duration) {
        self.expire_transactions(now);
        let (committed, idle) = (self.committed(), self.log.entries.is_empty());
        let Role::Primary(primary) = &mut self.role else { return };
        let mut due = Vec::new();
        for follower in &mut primary.followers {
            if follower.resend_at.map_or(idle && follower.told < committed, |at| at <= now) {
                (follower.resend_at, follower.told) = (None, committed);
                due.push(follower.node);
            }
        }
        primary.abandon_overdue(now, &mut self.actions);
        for node in due {
            self.actions.push_back(Action::Send(node, self.whole_log()));
        }
    }

    /// Whether it has no use for `tick` and `steer` until something else happens to it.
    pub fn is_at_rest(&self) -> bool {
        let Role::Primary(primary) = &self.role else { return true };
        let committed = self.committed();
        let rests =
            |f: &Follower| f.held == Some(committed) && f.told == committed && f.resend_at.is_none() && !f.joining;
        let steers = primary.successor.is_some() || self.stamps.is_move_waiting();
        self.log.entries.is_empty() && primary.stays.is_empty() && !steers && primary.followers.iter().all(rests)
    }

    /// The in-sync set that it wants proposed, if it wants a new epoch.
    pub fn steer(&mut self, now: Duration, map: &ClusterMap) -> Option<Owners> {
        let (me, committed, last, owners) = (self.me, self.committed(), self.last().1, &self.owners);
        let Role::Primary(primary) = &mut self.role else { return None };
        primary.backlogs.retain(|backlog| map.is_up(backlog.node));
        let failed = |f: &Follower| !map.is_up(f.node) || f.held != Some(last) && now > f.progressed + STALL_TIME_MAX;
        let caught_up = |f: &Follower| !f.joining || f.held >= Some(committed);
        let sound = primary.followers.iter().filter(|f| !failed(f) && caught_up(f)).map(|follower| follower.node);
        let mut in_sync: Vec<NodeId> = std::iter::once(me).chain(sound).collect();

        let must = primary.wants_epoch || primary.followers.iter().any(failed) || in_sync != owners.in_sync;
        let stays = self.stamps.is_move_awaited(now) && map.members.get(&me).is_some_and(|member| !member.draining);
        if !must && !stays && owners.wanted.iter().all(|node| in_sync.contains(node)) {
            in_sync.retain(|node| *node == me || owners.wanted.contains(node));
        }
        if !must && !stays && primary.ready && primary.successor.is_none() {
            let can_lead = |node: &&NodeId| **node != me && in_sync.contains(node) && !map.members[node].draining;
            primary.successor = match map.members.get(&me) {
                Some(member) if member.draining => owners.wanted.iter().chain(&in_sync).find(can_lead).copied(),
                _ => owners.wanted.first().filter(can_lead).copied(),
            };
        }
        // Handing over only an empty log leaves no write with an unknown outcome.
        if let Some(successor) = primary.successor.filter(|_| !must && last == committed) {
            in_sync.sort_by_key(|&node| node != successor);
        }
        (must || in_sync != owners.in_sync).then_some(Owners { at: self.at, epoch: owners.epoch, in_sync })
    }

    /// Commits what every follower holds.
    fn advance(&mut self) {
        let (last, has_quorum) = (self.last().1, self.has_quorum());
        let Role::Primary(primary) = &mut self.role else { return };
        let own = if self.durable { primary.stored } else { last };
        let Some(held) = primary.followers.iter().try_fold(own, |least, follower| Some(least.min(follower.held?)))
        else {
            return;
        };
        let point = if has_quorum { held.max(self.state.last.1) } else { self.state.last.1 };
        let becomes_ready = !primary.ready && point == last;
        primary.ready |= becomes_ready;
        primary.answer_up_to(point, &mut self.actions);
        self.commit_to(point);
        if becomes_ready {
            self.restore_transactions();
        }
    }

    fn whole_log(&self) -> Append {
        let (at, epoch, committed) = (self.at, self.owners.epoch, self.committed());
        Append { at, epoch, committed, whole: true, entries: self.pending() }
    }
}

impl Follower {
    fn new(node: NodeId, now: Duration, held: Option<u64>) -> Self {
        Self { node, joining: false, held, told: 0, progressed: now, resend_at: None }
    }

    /// A joiner that holds all up to the entry `from`.
    pub fn joining(node: NodeId, now: Duration, from: u64) -> Self {
        Self { joining: true, ..Self::new(node, now, Some(from)) }
    }
}
