//! One copy of a partition, as a machine that is told the time and does no I/O: it asks for [`Action`]s.
//!
//! | File | Its part |
//! | --- | --- |
//! | `turns`, `keys` | Which writers may go, and which must wait |
//! | `transactions` | A transaction's way from its first lock to its end |
//! | `writes` | A write's way from its turn, through admission, to its commit |
//! | `primary`, `backup` | The log, as each sends or holds it |
//! | `transfers` | How a copy that is outside gets in sync |
//! | `views` | Which entries belong in a snapshot, and what the copy held by then |
//! | `horizon` | The time by which its rows have expired for good |

mod backup;
mod horizon;
mod keys;
mod primary;
#[cfg(test)]
mod tests;
mod transactions;
mod transfers;
mod turns;
mod views;
mod writes;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use wasmgrid_model::{Assignment, Entry, EntryKind, Memory, NodeId, PartitionId, Reservation};
use wasmgrid_net::message::Append;

pub(super) use self::keys::{Keys, Mode};
use self::primary::Primary;
pub use self::transactions::Chore;
pub(super) use self::transactions::{Broken, Listed, OPEN_MAX};
use self::transfers::History;
pub(super) use self::turns::TurnId;
use self::views::Stamps;
pub(super) use self::writes::{Refusal, Write};
use super::holds::Holds;
use crate::storage::{Recovered, State};

pub(super) struct Replica {
    at: PartitionId,
    me: NodeId,
    durable: bool,
    pub state: State,
    /// How many writes it has applied.
    pub writes: u64,
    log: Log,
    history: History,
    owners: Assignment,
    role: Role,
    stamps: Stamps,
    last_turn: TurnId,
    actions: VecDeque<Action>,
    memory: Memory,
    reserved: Reservation,
}

enum Role {
    /// Not in sync, and not getting there. Its rows are kept in case all better copies are lost.
    Outside,
    /// `matched` once its log is known to be a prefix of this epoch's primary's.
    Backup {
        matched: bool,
    },
    Primary(Box<Primary>),
}

/// What the replica needs done, in order.
#[derive(Debug, PartialEq)]
pub(super) enum Action {
    /// Send this, then call `handle_held`.
    Send(NodeId, Append),
    /// Write the entry to the log on disk.
    Log { entry: Arc<Entry>, committed: u64 },
    /// Drop the entries past this one from the log on disk.
    Truncate { after: u64 },
    /// Drop all that the disk has of this copy.
    Erase,
    /// Call `handle_stored` once all that was logged so far is synced.
    Sync { epoch: u64, seq: u64 },
    /// What this writer waited for has happened: its turn has come, or its write has committed.
    Proceed(TurnId),
    /// It will not hear of either.
    Abandon(TurnId),
}

/// The entries past the committed ones, without gaps.
#[derive(Default)]
struct Log {
    entries: VecDeque<Arc<Entry>>,
    bytes: usize,
    /// What applying them will add to the store.
    growth_bytes: u64,
    /// The highest that any has moved the horizon to.
    horizon: Option<i64>,
}

impl Replica {
    /// A copy that takes no part until it is told its owners.
    pub fn new(
        Recovered { at, state, pending }: Recovered,
        me: NodeId,
        durable: bool,
        memory: &Memory,
        holds: &Holds,
    ) -> Self {
        let mut log = Log::default();
        pending.into_iter().for_each(|entry| log.push(entry));
        let (history, owners, writes, last_turn, actions) = Default::default();
        let (role, reserved, memory, stamps) =
            (Role::Outside, memory.reservation(), memory.clone(), Stamps::new(holds));
        let mut replica = Self {
            at,
            me,
            durable,
            state,
            writes,
            log,
            history,
            owners,
            role,
            stamps,
            last_turn,
            actions,
            memory,
            reserved,
        };
        replica.count_memory();
        replica
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn owners(&self) -> &Assignment {
        &self.owners
    }

    pub fn is_durable(&self) -> bool {
        self.durable
    }

    pub fn committed(&self) -> u64 {
        self.state.last.1
    }

    /// The epoch and number of the last entry, committed or not.
    pub fn last(&self) -> (u64, u64) {
        self.log.entries.back().map_or(self.state.last, |entry| entry.position())
    }

    /// The entries that are not committed yet.
    pub fn pending(&self) -> Vec<Arc<Entry>> {
        self.log.entries.iter().cloned().collect()
    }

    /// Brings the memory budget up to date with what it takes beside the store, or has promised to the store.
    pub fn count_memory(&mut self) {
        let bytes = self.log.bytes
            + self.state.answers.bytes()
            + self.state.due.bytes()
            + self.history.bytes
            + self.backlog_bytes();
        self.reserved.set(bytes as u64 + self.log.growth_bytes + self.state.transactions.bytes());
    }

    /// Takes up its part by a new map.
    pub fn set_owners(&mut self, now: Duration, owners: &Assignment) {
        if owners.epoch == self.owners.epoch {
            return;
        }
        if self.owners.epoch == 0 {
            self.stamps.start_over();
        }
        // Its rows are older than writes that were lost, so they must not come back.
        let is_void = owners.emptied > self.owners.emptied && self.last().0 < owners.emptied;
        self.owners = owners.clone();
        let mut led = match std::mem::replace(&mut self.role, Role::Outside) {
            Role::Primary(primary) => Some(primary),
            _ => None,
        };
        if is_void {
            self.actions.extend(led.take().iter().flat_map(|led| led.turns.all()).map(Action::Abandon));
            self.state = State::new(&self.memory, self.state.store.snapshot().caches());
            (self.log, self.history) = Default::default();
            self.stamps.start_over();
        }
        if !self.is_a_copy_missing() {
            self.forget_history();
        }
        if owners.primary() == Some(self.me) {
            return self.lead(now, led);
        }
        self.actions.extend(led.iter().flat_map(|led| led.turns.all()).map(Action::Abandon));
        if owners.in_sync.contains(&self.me) {
            self.role = Role::Backup { matched: false };
        }
    }

    /// Ends its part for good, as the node gives the copy up.
    pub fn retire(&mut self, now: Duration) {
        self.set_owners(now, &Assignment { epoch: u64::MAX, ..Assignment::default() });
        self.actions.extend(self.durable.then_some(Action::Erase));
    }

    pub fn is_retired(&self) -> bool {
        self.owners.epoch == u64::MAX
    }

    fn push(&mut self, entry: Arc<Entry>, committed: u64) {
        if self.durable {
            self.actions.push_back(Action::Log { entry: entry.clone(), committed });
        }
        self.log.push(entry);
    }

    /// Drops the entries after this one, none of which is committed.
    fn truncate(&mut self, after: u64) {
        if self.last().1 > after {
            let kept = std::mem::take(&mut self.log).entries.into_iter().filter(|entry| entry.seq <= after);
            kept.for_each(|entry| self.log.push(entry));
            self.actions.extend(self.durable.then_some(Action::Truncate { after }));
        }
    }

    fn commit_to(&mut self, seq: u64) {
        while let Some(entry) = self.log.pop_up_to(seq) {
            let before = self.state.last;
            self.keep_view(entry.stamp);
            self.note_renewals(&entry);
            self.state.apply(&entry);
            self.writes += entry.rows().count().max(1) as u64;
            self.note_applied(&entry);
            self.keep_in_history(before, entry);
        }
    }
}

impl Log {
    fn push(&mut self, entry: Arc<Entry>) {
        self.bytes += entry.bytes();
        self.growth_bytes += entry.growth_bytes;
        if let EntryKind::Lapse { until, .. } = entry.kind {
            self.horizon = self.horizon.max(Some(until));
        }
        self.entries.push_back(entry);
    }

    fn pop_up_to(&mut self, seq: u64) -> Option<Arc<Entry>> {
        let entry = self.entries.pop_front_if(|entry| entry.seq <= seq)?;
        self.bytes -= entry.bytes();
        self.growth_bytes -= entry.growth_bytes;
        Some(entry)
    }
}
