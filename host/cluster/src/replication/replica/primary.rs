//! A primary's part: number records, commit what every copy holds, and steer the in-sync set towards the wanted one.

use std::sync::Arc;
use std::time::Duration;

use wasmgrid_model::{Change, ClusterMap, NodeId, Record, WriteId};
use wasmgrid_net::message::Append;

use super::{Action, Replica, Role};
use crate::membership::Owners;
use crate::storage::Image;

const STALL_TIME_MAX: Duration = Duration::from_secs(5);
const RESEND_DELAY: Duration = Duration::from_millis(40);
/// Past this, writes wait. With one more write on top, the log still fits in one message.
const LOG_BYTES_MAX: usize = 16 << 20;
/// The writes kept for a node while it fetches its copy. Past this it starts again.
const BACKLOG_BYTES_MAX: usize = 64 << 20;

pub(super) struct Primary {
    /// The copies that must hold a record before it commits: the backups, and joiners that have their snapshot.
    followers: Vec<Follower>,
    fetching: Vec<Fetching>,
    /// The last record on its own disk.
    stored: u64,
    /// Whether it has made every in-sync log equal its own, and committed it all.
    ready: bool,
    /// Once it has chosen one it serves no more, since the proposal may succeed at any moment.
    successor: Option<NodeId>,
    /// A joiner is stuck in this epoch, and only a new one frees it.
    wants_epoch: bool,
}

struct Follower {
    node: NodeId,
    joining: bool,
    /// The last record that it holds, once it has answered in this epoch.
    held: Option<u64>,
    /// The commit point that it was last sent.
    told: u64,
    /// When it last made progress, or had none to make.
    progressed: Duration,
    /// Set after a failure, until the log is sent again.
    resend_at: Option<Duration>,
}

struct Fetching {
    node: NodeId,
    /// The last record in its snapshot.
    from: u64,
    backlog: Vec<Arc<Record>>,
    backlog_bytes: usize,
}

impl Replica {
    /// Starts an epoch as primary. One that led the last epoch too has nothing to settle before serving.
    pub(super) fn lead(&mut self, now: Duration, led: Option<Primary>) {
        let followers = self.owners.backups().iter().map(|&node| Follower::new(node, now, None)).collect();
        let (stored, ready) = led.map_or((self.committed(), false), |led| (led.stored, led.ready));
        self.role = Role::Primary(Primary {
            followers,
            fetching: Vec::new(),
            stored,
            ready,
            successor: None,
            wants_epoch: false,
        });
        for node in self.owners.backups().to_vec() {
            self.actions.push_back(Action::Send(node, self.whole_log()));
        }
        if self.durable && stored < self.last().1 {
            self.actions.push_back(Action::Sync { reign: self.reign, seq: self.last().1 });
        }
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

    pub fn has_log_room(&self) -> bool {
        self.log_bytes < LOG_BYTES_MAX
    }

    /// Numbers a write. From here it can only commit, or be of unknown outcome.
    pub fn number(&mut self, now: Duration, time: u64, id: WriteId, answer: Vec<u8>, changes: Vec<Change>) -> u64 {
        let (at, epoch, committed, seq) = (self.at, self.owners.epoch, self.committed(), self.last().1 + 1);
        let record = Arc::new(Record { epoch, seq, time, id, answer, changes });
        self.push(record.clone(), committed);
        if self.durable {
            self.actions.push_back(Action::Sync { reign: self.reign, seq });
        }
        let Role::Primary(primary) = &mut self.role else { unreachable!("only a serving primary is asked to number") };
        for follower in &mut primary.followers {
            if follower.held == Some(seq - 1) {
                follower.progressed = now;
            }
            if follower.resend_at.is_none() {
                follower.told = committed;
                let append = Append { at, epoch, committed, whole: false, records: vec![record.clone()] };
                self.actions.push_back(Action::Send(follower.node, append));
            }
        }
        primary.fetching.retain_mut(|fetching| {
            fetching.backlog.push(record.clone());
            fetching.backlog_bytes += record.bytes();
            fetching.backlog_bytes <= BACKLOG_BYTES_MAX
        });
        self.advance();
        seq
    }

    /// A follower's answer to what was sent in `epoch`: its last record, or `None` if it refused or did not answer.
    pub fn handle_held(&mut self, now: Duration, from: NodeId, epoch: u64, held: Option<u64>) {
        let Role::Primary(primary) = &mut self.role else { return };
        let Some(follower) = primary.followers.iter_mut().find(|f| f.node == from && epoch == self.owners.epoch) else {
            return;
        };
        if held > follower.held {
            (follower.held, follower.progressed) = (held, now);
            self.advance();
        } else if held.is_none() {
            follower.resend_at.get_or_insert(now + RESEND_DELAY);
            primary.wants_epoch |= follower.joining;
        }
    }

    pub fn handle_stored(&mut self, reign: u64, seq: u64) {
        if let Role::Primary(primary) = &mut self.role
            && reign == self.reign
        {
            primary.stored = primary.stored.max(seq);
            self.advance();
        }
    }

    /// Gives a joiner its snapshot, and keeps the later records for it.
    pub fn handle_fetch(&mut self, node: NodeId, epoch: u64) -> Option<Image> {
        let Role::Primary(primary) = &mut self.role else { return None };
        // One that is being counted on must not swap its log for a snapshot.
        if epoch != self.owners.epoch || primary.followers.iter().any(|follower| follower.node == node) {
            return None;
        }
        primary.fetching.retain(|fetching| fetching.node != node);
        let backlog = self.log.iter().cloned().collect();
        primary.fetching.push(Fetching { node, from: self.state.last.1, backlog, backlog_bytes: self.log_bytes });
        Some(self.state.image())
    }

    /// A joiner has stored its snapshot: from now until the epoch ends, nothing commits without it.
    pub fn handle_follow(&mut self, now: Duration, node: NodeId, epoch: u64, from: u64) {
        let Role::Primary(primary) = &mut self.role else { return };
        if epoch != self.owners.epoch || primary.followers.iter().any(|follower| follower.node == node) {
            return;
        }
        let fetched = primary.fetching.extract_if(.., |fetching| fetching.node == node).last();
        let Some(fetched) = fetched.filter(|fetched| fetched.from == from) else {
            primary.wants_epoch = true;
            return;
        };
        primary.followers.push(Follower { joining: true, ..Follower::new(node, now, Some(from)) });
        for record in fetched.backlog {
            let append =
                Append { at: self.at, epoch, committed: self.state.last.1, whole: false, records: vec![record] };
            self.actions.push_back(Action::Send(node, append));
        }
    }

    /// Sends what is due: the log again after a failure, and the commit point to a backup that has gone quiet.
    pub fn tick(&mut self, now: Duration) {
        let (committed, idle) = (self.committed(), self.log.is_empty());
        let Role::Primary(primary) = &mut self.role else { return };
        let mut due = Vec::new();
        for follower in &mut primary.followers {
            if follower.resend_at.map_or(idle && follower.told < committed, |at| at <= now) {
                (follower.resend_at, follower.told) = (None, committed);
                due.push(follower.node);
            }
        }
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
        self.log.is_empty() && primary.successor.is_none() && primary.followers.iter().all(rests)
    }

    /// The in-sync set that it wants proposed, if it wants a new epoch.
    pub fn steer(&mut self, now: Duration, map: &ClusterMap) -> Option<Owners> {
        let (me, committed, last, owners) = (self.me, self.committed(), self.last().1, &self.owners);
        let Role::Primary(primary) = &mut self.role else { return None };
        primary.fetching.retain(|fetching| map.is_up(fetching.node));
        let failed = |f: &Follower| !map.is_up(f.node) || f.held != Some(last) && now > f.progressed + STALL_TIME_MAX;
        let caught_up = |f: &Follower| !f.joining || f.held >= Some(committed);
        let sound = primary.followers.iter().filter(|f| !failed(f) && caught_up(f)).map(|follower| follower.node);
        let mut in_sync: Vec<NodeId> = std::iter::once(me).chain(sound).collect();

        let must = primary.wants_epoch || primary.followers.iter().any(failed) || in_sync != owners.in_sync;
        if !must && owners.wanted.iter().all(|node| in_sync.contains(node)) {
            in_sync.retain(|node| *node == me || owners.wanted.contains(node));
        }
        if !must && primary.ready && primary.successor.is_none() {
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

    pub(super) fn backlog_bytes(&self) -> usize {
        let Role::Primary(primary) = &self.role else { return 0 };
        primary.fetching.iter().map(|fetching| fetching.backlog_bytes).max().unwrap_or(0)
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
        primary.ready |= point == last;
        self.commit_to(point);
    }

    fn whole_log(&self) -> Append {
        let records = self.log.iter().cloned().collect();
        Append { at: self.at, epoch: self.owners.epoch, committed: self.committed(), whole: true, records }
    }
}

impl Follower {
    fn new(node: NodeId, now: Duration, held: Option<u64>) -> Self {
        Self { node, joining: false, held, told: 0, progressed: now, resend_at: None }
    }
}
