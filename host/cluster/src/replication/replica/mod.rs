//! One copy of a partition in the replication protocol. It is told the time and does no I/O: it asks for [`Action`]s.

mod backup;
mod primary;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use wasmgrid_model::{Assignment, NodeId, PartitionId, Record};
use wasmgrid_net::message::Append;

use self::primary::Primary;
use crate::storage::State;

pub(crate) struct Replica {
    at: PartitionId,
    me: NodeId,
    durable: bool,
    pub state: State,
    /// The records past the committed ones, without gaps.
    log: VecDeque<Arc<Record>>,
    log_bytes: usize,
    owners: Assignment,
    role: Role,
    /// Raised whenever it gains or loses the lead.
    reign: u64,
    actions: VecDeque<Action>,
}

enum Role {
    /// Not in sync, and not getting there. Its rows are kept in case all better copies are lost.
    Outside,
    /// `matched` once its log is known to be a prefix of this epoch's primary's.
    Backup {
        matched: bool,
    },
    Primary(Primary),
}

/// What the replica needs done, in order.
#[derive(Debug, PartialEq)]
pub(crate) enum Action {
    /// Send this, then call `handle_held`.
    Send(NodeId, Append),
    /// Write the record to the log on disk.
    Log { record: Arc<Record>, committed: u64 },
    /// Drop the records past this one from the log on disk.
    Truncate { after: u64 },
    /// Call `handle_stored` once all that was logged so far is synced.
    Sync { reign: u64, seq: u64 },
}

impl Replica {
    /// A copy that takes no part until it is told its owners.
    pub fn new(at: PartitionId, me: NodeId, durable: bool, state: State, log: Vec<Arc<Record>>) -> Self {
        let log_bytes = log.iter().map(|record| record.bytes()).sum();
        let (owners, actions) = Default::default();
        Self { at, me, durable, state, log: log.into(), log_bytes, owners, role: Role::Outside, reign: 0, actions }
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

    pub fn reign(&self) -> u64 {
        self.reign
    }

    pub fn committed(&self) -> u64 {
        self.state.last.1
    }

    /// The epoch and number of the last record, committed or not.
    pub fn last(&self) -> (u64, u64) {
        self.log.back().map_or(self.state.last, |record| (record.epoch, record.seq))
    }

    /// The memory that it takes beside the store's.
    pub fn bytes(&self) -> usize {
        self.log_bytes + self.state.answers.bytes() + self.backlog_bytes()
    }

    /// Takes up its part in a new epoch.
    pub fn set_owners(&mut self, now: Duration, owners: &Assignment) {
        if owners.epoch == self.owners.epoch {
            return;
        }
        self.owners = owners.clone();
        let led = match std::mem::replace(&mut self.role, Role::Outside) {
            Role::Primary(primary) => Some(primary),
            _ => None,
        };
        let leads = owners.primary() == Some(self.me);
        self.reign += u64::from(leads != led.is_some());
        if leads {
            self.lead(now, led);
        } else if owners.in_sync.contains(&self.me) {
            self.role = Role::Backup { matched: false };
        }
    }

    fn push(&mut self, record: Arc<Record>, committed: u64) {
        if self.durable {
            self.actions.push_back(Action::Log { record: record.clone(), committed });
        }
        self.log_bytes += record.bytes();
        self.log.push_back(record);
    }

    fn commit_to(&mut self, seq: u64) {
        while let Some(record) = self.log.pop_front_if(|record| record.seq <= seq) {
            self.log_bytes -= record.bytes();
            self.state.apply(&record);
        }
    }
}
