//! Which parts of the log are still needed, and so which partitions are due a checkpoint. No I/O.

use std::collections::{BTreeMap, VecDeque};

use wasmgrid_model::PartitionId;

use super::Ticket;
use super::checkpoint::Stored;

/// The log may always grow to this, so that a small data set is not written over and over.
const LOG_BYTES_MIN: u64 = 4 << 20;
/// And to this for each partition in it, since a checkpoint costs two syncs however small it is.
const LOG_BYTES_PER_PARTITION: u64 = 32 << 10;
/// But neither lets it take more than the disk's size over this.
const DISK_SHARE: u64 = 32;
/// Beyond that it is kept to the checkpoints' size over this. Being a ratio, it makes a load's checkpoints cost a
/// multiple of its size, not the square.
const LOG_SHARE: u64 = 2;

/// What the disk holds, or will once the queue is written.
#[derive(Default)]
pub(super) struct Ledger {
    copies: BTreeMap<PartitionId, Copy>,
    /// The last ticket given out. Tickets rise by the size of what is logged, so they measure the log.
    pub last: Ticket,
}

#[derive(Default)]
struct Copy {
    checkpoint: Option<Stored>,
    /// The records after the checkpoint: their numbers, and where they are.
    records: VecDeque<(u64, Ticket)>,
}

impl Ledger {
    /// The ticket for something of this size.
    pub fn issue(&mut self, bytes: u64) -> Ticket {
        self.last += bytes.max(1);
        self.last
    }

    /// Notes a record, in place of any from its number on.
    pub fn append(&mut self, at: PartitionId, seq: u64, ticket: Ticket) {
        let copy = self.copies.entry(at).or_default();
        copy.truncate(seq.saturating_sub(1));
        copy.records.push_back((seq, ticket));
    }

    pub fn truncate(&mut self, at: PartitionId, after: u64) {
        self.copies.entry(at).and_modify(|copy| copy.truncate(after));
    }

    /// Forgets a copy, and returns its checkpoint.
    pub fn remove(&mut self, at: PartitionId) -> Option<Stored> {
        self.copies.remove(&at)?.checkpoint
    }

    /// Notes a checkpoint, and returns the one that it replaces.
    pub fn rebase(&mut self, checkpoint: Stored) -> Option<Stored> {
        let copy = self.copies.entry(checkpoint.at).or_default();
        copy.records.retain(|&(seq, _)| seq > checkpoint.last.1);
        copy.checkpoint.replace(checkpoint)
    }

    /// Where the oldest record of a copy is.
    pub fn oldest_of(&self, at: PartitionId) -> Option<Ticket> {
        self.copies.get(&at)?.oldest()
    }

    /// Notes that a copy's records were logged again.
    pub fn moved(&mut self, at: PartitionId, to: Ticket) {
        self.copies.entry(at).or_default().records.iter_mut().for_each(|(_, ticket)| *ticket = to);
    }

    /// The log before this is not needed.
    pub fn oldest(&self) -> Ticket {
        self.copies.values().filter_map(Copy::oldest).min().unwrap_or(self.last)
    }

    pub fn largest_checkpoint_bytes(&self) -> u64 {
        self.checkpoint_sizes().max().unwrap_or(0)
    }

    /// The copies that hold on to the older half of a log that is too long, oldest first. On a full disk any log is
    /// too long, since only a checkpoint frees what was deleted.
    pub fn due(&self, disk_bytes: u64, disk_full: bool) -> Vec<PartitionId> {
        let mut logged: Vec<_> = self.copies.iter().filter_map(|(&at, copy)| Some((copy.oldest()?, at))).collect();
        let floor = LOG_BYTES_MIN.max(logged.len() as u64 * LOG_BYTES_PER_PARTITION).min(disk_bytes / DISK_SHARE);
        let limit = floor.max(self.checkpoint_sizes().sum::<u64>() / LOG_SHARE);
        if !disk_full {
            if self.last - self.oldest() <= limit {
                return Vec::new();
            }
            logged.retain(|&(oldest, _)| self.last - oldest > limit / 2);
        }
        logged.sort_unstable();
        logged.into_iter().map(|(_, at)| at).collect()
    }

    fn checkpoint_sizes(&self) -> impl Iterator<Item = u64> {
        self.copies.values().filter_map(|copy| Some(copy.checkpoint?.bytes))
    }
}

impl Copy {
    fn oldest(&self) -> Option<Ticket> {
        self.records.front().map(|&(_, ticket)| ticket)
    }

    fn truncate(&mut self, after: u64) {
        while self.records.pop_back_if(|(seq, _)| *seq > after).is_some() {}
    }
}
