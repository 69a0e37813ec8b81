//! How a copy that is outside gets in sync. The joiner says which entries it has. If the primary has committed one of
//! them, and still has all that came after, the joiner goes on from there; otherwise it fetches a snapshot. Either
//! way it then follows the log.
//!
//! An epoch has one primary, which gives each number once. So two copies that have an entry with the same epoch and
//! number agree on it, and on all before it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use wasmgrid_model::{Entry, NodeId};
use wasmgrid_net::message::{Append, Way};

use super::backup::needed_bytes;
use super::primary::{Follower, Primary};
use super::{Action, Log, Replica, Role};
use crate::storage::{Image, State};

/// The entries kept for a joiner until it follows. Past this it starts again.
const BACKLOG_BYTES_MAX: usize = 64 << 20;
/// The entries kept for a copy that is away: the size of the store over `HISTORY_SHARE`, within these bounds.
const HISTORY_BYTES_MIN: usize = 64 << 10;
const HISTORY_BYTES_MAX: usize = 16 << 20;
const HISTORY_SHARE: usize = 4;
/// None are kept once the room for writes is under the budget over this.
const HISTORY_ROOM_SHARE: u64 = 8;
/// How many of its uncommitted entries a joiner names.
const NAMED_ENTRIES_MAX: usize = 64;

/// The last committed entries, kept while a wanted copy is missing.
#[derive(Default)]
pub(super) struct History {
    /// Each with the epoch and number of the one before it.
    entries: VecDeque<((u64, u64), Arc<Entry>)>,
    pub bytes: usize,
}

/// The entries that a joiner will need.
pub(super) struct Backlog {
    pub node: NodeId,
    /// The last entry that it has, or is getting in a snapshot.
    from: u64,
    entries: Vec<Arc<Entry>>,
    bytes: usize,
}

/// The joiner's side.
impl Replica {
    /// The epochs and numbers of entries from which it could go on, in order.
    pub fn positions(&self) -> Vec<(u64, u64)> {
        let skipped = self.log.entries.len().saturating_sub(NAMED_ENTRIES_MAX);
        let pending = self.log.entries.iter().skip(skipped).map(|entry| entry.position());
        std::iter::once(self.state.last).chain(pending).collect()
    }

    /// Goes on from one of its positions, which the primary of this epoch has committed, unless that is over.
    pub fn resume(&mut self, epoch: u64, from: (u64, u64)) -> bool {
        let fits = self.is_outside_in(epoch) && self.positions().contains(&from);
        if fits {
            self.truncate(from.1);
            self.commit_to(from.1);
            self.role = Role::Backup { matched: true };
        }
        fits
    }

    /// Replaces all that it has with a snapshot fetched in this epoch, unless that is over.
    pub fn install(&mut self, epoch: u64, state: State) -> bool {
        let fits = self.is_outside_in(epoch);
        if fits {
            (self.state, self.log, self.role) = (state, Log::default(), Role::Backup { matched: true });
            self.stamps.start_over();
        }
        fits
    }

    /// Gives up its old rows to make room for a snapshot, unless this epoch is over.
    pub fn discard(&mut self, epoch: u64) {
        if self.is_outside_in(epoch) {
            (self.state, self.log) = (State::new(&self.memory, self.state.store.snapshot().caches()), Log::default());
            self.actions.extend(self.durable.then_some(Action::Erase));
        }
    }

    fn is_outside_in(&self, epoch: u64) -> bool {
        self.owners.epoch == epoch && matches!(self.role, Role::Outside)
    }
}

/// The primary's side.
impl Replica {
    /// Tells a joiner how to get in sync, given its `positions` and the memory that it can spare.
    pub fn handle_compare(
        &mut self,
        node: NodeId,
        epoch: u64,
        positions: &[(u64, u64)],
        spare_bytes: u64,
    ) -> Option<Way> {
        self.welcome(node, epoch)?;
        let largest = self.log.entries.iter().map(|entry| needed_bytes(entry)).max().unwrap_or(0);
        let shared = positions.iter().rev().find_map(|&from| Some((from, self.committed_after(from)?)));
        match shared {
            Some((from, missed))
                if missed.iter().map(|entry| needed_bytes(entry)).fold(largest, u64::max) <= spare_bytes =>
            {
                self.open_backlog(node, epoch, from.1, missed);
                Some(Way::Log { from })
            }
            _ => Some(Way::Snapshot { bytes: self.state.store.live_bytes() + self.state.kept.bytes() + largest }),
        }
    }

    /// Gives a joiner its snapshot, and keeps the later entries for it.
    pub fn handle_fetch(&mut self, node: NodeId, epoch: u64) -> Option<Image> {
        self.open_backlog(node, epoch, self.committed(), Vec::new())?;
        Some(self.state.image())
    }

    /// A joiner has stored all up to `from`: from now until the epoch ends, nothing commits without it.
    pub fn handle_follow(&mut self, now: Duration, node: NodeId, epoch: u64, from: u64) {
        let (at, committed) = (self.at, self.committed());
        let Some(primary) = self.welcome(node, epoch) else { return };
        let backlog = primary.backlogs.extract_if(.., |backlog| backlog.node == node).last();
        let Some(backlog) = backlog.filter(|backlog| backlog.from == from) else {
            primary.wants_epoch = true;
            return;
        };
        primary.followers.push(Follower::joining(node, now, from));
        self.stamps.note_joiner(now);
        for entry in backlog.entries {
            self.actions
                .push_back(Action::Send(node, Append { at, epoch, committed, whole: false, entries: vec![entry] }));
        }
    }

    /// Lets go of the entries that it keeps for a copy that is away, which will then need a snapshot.
    pub fn forget_history(&mut self) {
        self.history = History::default();
    }

    pub(super) fn is_a_copy_missing(&self) -> bool {
        let in_sync = |node: &NodeId| self.owners.in_sync.contains(node);
        in_sync(&self.me) && !self.owners.wanted.iter().all(in_sync)
    }

    /// Backups keep it too, since one of them may lead by the time that the copy is back.
    pub(super) fn keep_in_history(&mut self, before: (u64, u64), entry: Arc<Entry>) {
        if !self.is_a_copy_missing() || self.memory.room_for_writes() < self.memory.max() / HISTORY_ROOM_SHARE {
            return self.forget_history();
        }
        let History { entries, bytes } = &mut self.history;
        *bytes += entry.bytes();
        entries.push_back((before, entry));
        if *bytes > HISTORY_BYTES_MIN {
            let limit = (self.state.store.bytes() as usize / HISTORY_SHARE).clamp(HISTORY_BYTES_MIN, HISTORY_BYTES_MAX);
            while let Some((_, oldest)) = entries.pop_front_if(|_| *bytes > limit) {
                *bytes -= oldest.bytes();
            }
        }
    }

    pub(super) fn backlog_bytes(&self) -> usize {
        let Role::Primary(primary) = &self.role else { return 0 };
        primary.backlogs.iter().map(|backlog| backlog.bytes).max().unwrap_or(0)
    }

    /// The committed entries after this one, if it committed this one and still has them all.
    pub(super) fn committed_after(&self, position: (u64, u64)) -> Option<Vec<Arc<Entry>>> {
        let kept = &self.history.entries;
        let start = kept.len().checked_sub(self.committed().checked_sub(position.1)? as usize)?;
        let same = kept.get(start).map_or(self.state.last, |(before, _)| *before) == position;
        same.then(|| kept.range(start..).map(|(_, entry)| entry.clone()).collect())
    }

    /// Itself as the primary that this node may join. One that is being counted on must not start again.
    fn welcome(&mut self, node: NodeId, epoch: u64) -> Option<&mut Primary> {
        let Role::Primary(primary) = &mut self.role else { return None };
        (epoch == self.owners.epoch && primary.followers.iter().all(|follower| follower.node != node))
            .then_some(primary)
    }

    fn open_backlog(&mut self, node: NodeId, epoch: u64, from: u64, mut entries: Vec<Arc<Entry>>) -> Option<()> {
        entries.extend(self.log.entries.iter().cloned());
        let bytes = entries.iter().map(|entry| entry.bytes()).sum();
        let primary = self.welcome(node, epoch)?;
        primary.backlogs.retain(|backlog| backlog.node != node);
        primary.backlogs.push(Backlog { node, from, entries, bytes });
        Some(())
    }
}

impl Backlog {
    /// Says whether it is still small enough to keep.
    pub fn push(&mut self, entry: Arc<Entry>) -> bool {
        self.bytes += entry.bytes();
        self.entries.push(entry);
        self.bytes <= BACKLOG_BYTES_MAX
    }
}
