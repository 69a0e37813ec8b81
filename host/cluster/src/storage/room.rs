//! How a disk's free space is shared out. Writes stop first and deletes next, so that the checkpoints that free a full
//! disk always have room.

use super::ledger::Ledger;
use super::{Space, Ticket};

/// Writes leave a tenth of the disk free, within these bounds, beside what checkpoints need. Deletes may use half of
/// that, and checkpoints a further quarter. The rest is for Raft and for writes that other nodes have admitted.
const RESERVE_BYTES_MIN: u64 = 4 << 20;
const RESERVE_BYTES_MAX: u64 = 256 << 20;
/// The log is kept in about this many files, of at most `LOG_FILE_BYTES_MAX`.
const LOG_FILES: u64 = 4;
const LOG_FILE_BYTES_MAX: u64 = 64 << 20;

/// The disk as last measured.
#[derive(Default)]
pub(super) struct Room {
    pub disk_bytes: u64,
    free_bytes: u64,
    reserve_bytes: u64,
    /// The tickets at which writes must stop, and deletes.
    writes_end: Ticket,
    deletes_end: Ticket,
    log_file_bytes: u64,
}

impl Room {
    /// `space` was measured when the log was synced up to `written`.
    pub fn new(space: Space, written: Ticket, ledger: &Ledger) -> Self {
        let Space { free_bytes, total_bytes: disk_bytes } = space;
        let reserve_bytes = (disk_bytes / 10).clamp(RESERVE_BYTES_MIN, RESERVE_BYTES_MAX);
        let needed_bytes = ledger.checkpoints_need_bytes();
        // An entry takes room in the log, and then again in a checkpoint.
        let until = |kept: u64| free_bytes.saturating_sub(kept + needed_bytes) / 2;
        // Where others have filled the disk, deletes are what makes the next checkpoint small enough.
        let few =
            (reserve_bytes / 8).saturating_sub(ledger.log_bytes()).min(free_bytes.saturating_sub(reserve_bytes / 4));
        let (writes_end, deletes_end) = (written + until(reserve_bytes), written + until(reserve_bytes / 2).max(few));
        let log_file_bytes = (ledger.log_bytes_max(disk_bytes) / LOG_FILES).min(LOG_FILE_BYTES_MAX);
        Self { disk_bytes, free_bytes, reserve_bytes, writes_end, deletes_end, log_file_bytes }
    }

    /// The bytes that writes may still log after the ticket `last`, and deletes.
    pub fn left(&self, last: Ticket) -> (u64, u64) {
        (self.writes_end.saturating_sub(last), self.deletes_end.saturating_sub(last))
    }

    pub fn is_nearly_full(&self, last: Ticket) -> bool {
        self.left(last).0 < self.reserve_bytes / 4
    }

    /// The bytes that the checkpoints of new copies may take.
    pub fn for_new_copies(&self) -> u64 {
        self.free_bytes.saturating_sub(self.reserve_bytes / 2)
    }

    /// What a checkpoint must leave free.
    pub fn spare_bytes(&self) -> u64 {
        self.reserve_bytes / 4
    }

    /// The size at which the log goes on in a new file. Only whole files are freed, so a full disk gets small ones.
    pub fn log_file_bytes(&self, last: Ticket) -> u64 {
        if self.is_nearly_full(last) { self.log_file_bytes.min(self.reserve_bytes / 16) } else { self.log_file_bytes }
    }
}
