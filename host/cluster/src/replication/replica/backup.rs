//! A backup's part: hold what the primary sends, and apply what it has committed.

use wasmgrid_net::message::Append;

use super::{Action, Replica, Role};
use crate::storage::State;

impl Replica {
    /// Returns the last record held, to be acknowledged once synced, or `None` to refuse.
    pub fn handle_append(&mut self, append: Append) -> Option<u64> {
        let Role::Backup { matched } = self.role else { return None };
        if append.epoch != self.owners.epoch || !(matched || append.whole) {
            return None;
        }
        if !matched {
            self.drop_what_primary_lacks(&append);
        }
        // An in-sync copy holds all that is committed, so a whole log always connects.
        let next = append.records.first().map_or(append.committed + 1, |record| record.seq);
        if next > self.last().1 + 1 {
            return None;
        }
        self.role = Role::Backup { matched: true };
        for record in append.records {
            if record.seq > self.last().1 {
                let committed = append.committed.min(record.seq);
                self.push(record, committed);
            }
        }
        self.commit_to(append.committed);
        Some(self.last().1)
    }

    /// Catches up with a commit point that the primary gave, and says whether it could.
    pub fn reach(&mut self, epoch: u64, seq: u64) -> bool {
        let reached = self.is_following(epoch) && self.last().1 >= seq;
        if reached {
            self.commit_to(seq);
        }
        reached
    }

    /// Whether its log is a prefix of the primary's in this epoch.
    pub fn is_following(&self, epoch: u64) -> bool {
        self.owners.epoch == epoch && matches!(self.role, Role::Backup { matched: true })
    }

    /// Replaces an outside copy with one fetched in this epoch, unless that is over.
    pub fn install(&mut self, epoch: u64, state: State) -> bool {
        let fits = self.owners.epoch == epoch && matches!(self.role, Role::Outside);
        if fits {
            (self.state, self.role, self.log_bytes) = (state, Role::Backup { matched: true }, 0);
            self.log.clear();
        }
        fits
    }

    fn drop_what_primary_lacks(&mut self, whole: &Append) {
        let primary_has = |seq: u64, epoch: u64| match seq.checked_sub(whole.committed + 1) {
            Some(at) => whole.records.get(at as usize).is_some_and(|record| record.epoch == epoch),
            None => true,
        };
        if let Some(first) = self.log.iter().position(|record| !primary_has(record.seq, record.epoch)) {
            self.log_bytes -= self.log.drain(first..).map(|record| record.bytes()).sum::<usize>();
            if self.durable {
                self.actions.push_back(Action::Truncate { after: self.last().1 });
            }
        }
    }
}
