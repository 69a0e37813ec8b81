//! A backup's part: hold what the primary sends, and apply what it has committed.

use wasmgrid_model::{Entry, Memory};
use wasmgrid_net::message::Append;

use super::{Replica, Role};

/// To hold what a primary has admitted, a node passes its budget by up to the budget over this.
const OVERDRAFT_SHARE: u64 = 10;
/// Past that it still holds an entry that adds up to this many times its own size.
const WIDENING_MIN: u64 = 3;

impl Replica {
    /// Returns the last entry held, to be acknowledged once synced, or `None` to refuse. It stops early at an entry
    /// for which it has no room.
    pub fn handle_append(&mut self, append: Append) -> Option<u64> {
        let Role::Backup { matched } = self.role else { return None };
        if append.epoch != self.owners.epoch || !(matched || append.whole) {
            return None;
        }
        if !matched {
            self.drop_what_primary_lacks(&append);
        }
        // An in-sync copy holds all that is committed, so a whole log always connects.
        let next = append.entries.first().map_or(append.committed + 1, |entry| entry.seq);
        if next > self.last().1 + 1 {
            return None;
        }
        self.role = Role::Backup { matched: true };
        self.commit_to(append.committed);
        for entry in append.entries {
            if entry.seq > self.last().1 {
                // Primaries admit by the room that they last heard of, so several together can send too much.
                self.count_memory();
                if needed_bytes(&entry) > Self::spare_bytes(&self.memory) {
                    break;
                }
                let committed = append.committed.min(entry.seq);
                self.push(entry, committed);
                self.commit_to(committed);
            }
        }
        Some(self.last().1)
    }

    /// How much more the backups on a node with this budget would hold.
    pub fn spare_bytes(memory: &Memory) -> u64 {
        memory.max().saturating_add(memory.max() / OVERDRAFT_SHARE).saturating_sub(memory.used())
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

    fn drop_what_primary_lacks(&mut self, whole: &Append) {
        let primary_has = |seq: u64, epoch: u64| match seq.checked_sub(whole.committed + 1) {
            Some(at) => whole.entries.get(at as usize).is_some_and(|entry| entry.epoch == epoch),
            None => true,
        };
        if let Some(first) = self.log.entries.iter().find(|entry| !primary_has(entry.seq, entry.epoch)) {
            self.truncate(first.seq - 1);
        }
    }
}

/// The spare memory that a backup must have to hold an entry. Refusing one that adds little more than it has brought
/// would save little, and nodes that are full of each other's entries would then wait for each other.
pub(super) fn needed_bytes(entry: &Entry) -> u64 {
    if entry.growth_bytes > WIDENING_MIN * entry.bytes() as u64 { entry.growth_bytes } else { 0 }
}
