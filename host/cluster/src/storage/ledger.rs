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
    accounts: BTreeMap<PartitionId, Account>,
    /// The last ticket given out. Tickets rise by the size of what is logged, so they measure the log.
    pub last: Ticket,
}

/// What it holds of one copy.
#[derive(Default)]
struct Account {
    checkpoint: Option<Stored>,
    /// The entries after the checkpoint: their numbers, and where they are.
    entries: VecDeque<(u64, Ticket)>,
    /// Whether it is due a checkpoint however short the log is.
    hastened: bool,
}

impl Ledger {
    /// The ticket for something of this size.
    pub fn issue(&mut self, bytes: u64) -> Ticket {
        self.last += bytes.max(1);
        self.last
    }

    /// Notes an entry, in place of any from its number on.
    pub fn append(&mut self, at: PartitionId, seq: u64, ticket: Ticket) {
        let account = self.accounts.entry(at).or_default();
        account.truncate(seq.saturating_sub(1));
        account.entries.push_back((seq, ticket));
    }

    pub fn truncate(&mut self, at: PartitionId, after: u64) {
        self.accounts.entry(at).and_modify(|account| account.truncate(after));
    }

    /// Forgets a copy, and returns its checkpoint.
    pub fn remove(&mut self, at: PartitionId) -> Option<Stored> {
        self.accounts.remove(&at)?.checkpoint
    }

    /// Notes a checkpoint, and returns the one that it replaces.
    pub fn rebase(&mut self, checkpoint: Stored) -> Option<Stored> {
        let account = self.accounts.entry(checkpoint.at).or_default();
        account.entries.retain(|&(seq, _)| seq > checkpoint.last.1);
        account.entries.shrink_to_fit();
        account.checkpoint.replace(checkpoint)
    }

    pub fn hasten(&mut self, at: PartitionId) {
        self.accounts.entry(at).and_modify(|account| account.hastened = true);
    }

    /// The log before this is not needed.
    pub fn oldest(&self) -> Ticket {
        self.accounts.values().filter_map(Account::oldest).min().unwrap_or(self.last + 1)
    }

    /// The room that it takes to checkpoint every copy, one at a time. The log goes only once most are done, so until
    /// then its rows are on the disk twice.
    pub fn checkpoints_need_bytes(&self) -> u64 {
        self.checkpoint_sizes().max().unwrap_or(0) + self.log_bytes()
    }

    /// How long the log may be.
    pub fn log_bytes_max(&self, disk_bytes: u64) -> u64 {
        let logged = self.accounts.values().filter_map(Account::oldest).count() as u64;
        let floor = LOG_BYTES_MIN.max(logged * LOG_BYTES_PER_PARTITION).min(disk_bytes / DISK_SHARE);
        floor.max(self.checkpoint_sizes().sum::<u64>() / LOG_SHARE)
    }

    pub fn log_bytes(&self) -> u64 {
        self.last + 1 - self.oldest()
    }

    /// The copies that were hastened, each once, then those that hold on to the older half of a log that is too long,
    /// oldest first. On a full disk any log is too long, since only a checkpoint frees what was deleted.
    pub fn take_due(&mut self, disk_bytes: u64, disk_full: bool) -> Vec<PartitionId> {
        let limit = if disk_full { 0 } else { self.log_bytes_max(disk_bytes) };
        let before = if self.log_bytes() > limit { self.last + 1 - limit / 2 } else { 0 };
        let urgency = |(&at, account): (&PartitionId, &mut Account)| {
            let hastened = std::mem::take(&mut account.hastened).then_some(0);
            Some((hastened.or(account.oldest().filter(|&oldest| oldest < before))?, at))
        };
        let mut due: Vec<_> = self.accounts.iter_mut().filter_map(urgency).collect();
        due.sort_unstable();
        due.into_iter().map(|(_, at)| at).collect()
    }

    fn checkpoint_sizes(&self) -> impl Iterator<Item = u64> {
        self.accounts.values().filter_map(|account| Some(account.checkpoint?.bytes))
    }
}

impl Account {
    fn oldest(&self) -> Option<Ticket> {
        self.entries.front().map(|&(_, ticket)| ticket)
    }

    fn truncate(&mut self, after: u64) {
        while self.entries.pop_back_if(|(seq, _)| *seq > after).is_some() {}
    }
}
