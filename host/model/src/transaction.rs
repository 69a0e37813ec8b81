//! Transactions: their names, their locks, and the changes that they gather.

use std::cmp::Reverse;

use crate::{Change, Error, Result, limits};

/// One attempt at a transaction.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub struct TransactionId {
    /// When its first attempt began, in microseconds since 1970. It only decides who waits for whom.
    pub began: u64,
    /// Random, and the same for all its attempts. `ps` and `cancel` know it by this.
    pub call: u64,
    /// How many attempts came before.
    pub attempt: u32,
    /// Whether its caller cannot simply run it again, as after SQL's `BEGIN`. It then gives way only in a deadlock.
    pub interactive: bool,
}

/// A transaction's place among those that want the same lock. The lower is the older, and goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Age(Reverse<u32>, u64, u64, Reverse<u32>);

/// The locks of a transaction in one partition. A key is known by its affinity hash, and each list rises.
#[derive(
    Clone,
    Debug,
    Default,
    PartialEq,
    serde::Serialize,
    serde::Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub struct Locks {
    /// Whether it has read the whole partition.
    pub scanned: bool,
    /// The keys that it has read.
    pub shared: Vec<u64>,
    /// The keys that it may write.
    pub exclusive: Vec<u64>,
}

/// Changes to one partition, in order within each cache, and merged where they are alike.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    list: Vec<Change>,
    bytes: usize,
}

impl TransactionId {
    /// The first attempt at a transaction that can be run again.
    pub const fn new(began: u64, call: u64) -> Self {
        Self { began, call, attempt: 0, interactive: false }
    }

    /// Its age, which a retry keeps, so that it comes to be the oldest.
    pub fn age(self) -> Age {
        /// One whose clock ran ahead would stay young, so this many lost attempts outrank any time. Were it each
        /// attempt, two transactions could wound each other by turns.
        const ATTEMPTS_PER_RANK: u32 = 8;
        Age(Reverse(self.attempt / ATTEMPTS_PER_RANK), self.began, self.call, Reverse(self.attempt))
    }

    /// The attempt after this one.
    pub fn next(self) -> Self {
        Self { attempt: self.attempt.saturating_add(1), ..self }
    }
}

impl Locks {
    /// What a log takes for them.
    pub fn bytes(&self) -> usize {
        size_of::<u64>() * (self.shared.len() + self.exclusive.len())
    }
}

impl Changes {
    /// Adds a checked change. Returns its position in [`Changes::as_slice`], and where its rows start there.
    pub fn push(&mut self, change: Change) -> (usize, usize) {
        // Changes to different caches commute, since the parent-row rule is checked after them all.
        let last = self.list.iter().rposition(|other| other.cache == change.cache);
        match last.filter(|&at| (self.list[at].kind, &self.list[at].columns) == (change.kind, &change.columns)) {
            Some(at) => {
                let rows = &mut self.list[at].rows;
                let (start, bytes) = (rows.len(), rows.bytes());
                rows.extend_from(&change.rows, 0..change.rows.len());
                self.bytes += rows.bytes() - bytes;
                (at, start)
            }
            None => {
                self.bytes += change.message_bytes();
                self.list.push(change);
                (self.list.len() - 1, 0)
            }
        }
    }

    /// The changes.
    pub fn as_slice(&self) -> &[Change] {
        &self.list
    }

    /// About what they take in a message.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Gives the changes up, and is empty again.
    pub fn take(&mut self) -> Vec<Change> {
        std::mem::take(self).list
    }

    /// Refuses what is too much for one partition, with `more_bytes` on top.
    pub fn check_room(&self, more_bytes: usize) -> Result<()> {
        if self.bytes + more_bytes <= limits::TRANSACTION_PARTITION_BYTES_MAX {
            return Ok(());
        }
        Err(Error::refused(format!(
            "the transaction's writes and locks pass the limit of {} MiB per partition; split it, or use a loader",
            limits::TRANSACTION_PARTITION_BYTES_MAX >> 20
        )))
    }
}

#[cfg(test)]
mod tests {
    use wasmgrid_record::{Batch, Type, ValueRef};

    use super::*;
    use crate::{CacheId, ChangeKind};

    #[test]
    fn a_transaction_that_keeps_losing_outranks_one_from_any_earlier_time() {
        let (early, mut late) = (TransactionId::new(0, 1), TransactionId::new(u64::MAX, 2));
        assert!(early.age() < late.next().age() && late.next().age() < late.age());
        (0..8).for_each(|_| late = late.next());
        assert!(late.age() < early.age());
    }

    #[test]
    fn a_change_merges_only_with_the_last_of_its_cache() {
        let change = |cache, kind| {
            let mut rows = Batch::new([Type::Int]);
            rows.columns[0].push(ValueRef::Int(1)).unwrap();
            Change { cache: CacheId(cache), kind, columns: vec![0], rows }
        };
        let (put, delete, mut changes) = (ChangeKind::Put, ChangeKind::Delete, Changes::default());
        let places = [(1, put), (2, put), (1, put), (1, delete), (1, put)].map(|(c, k)| changes.push(change(c, k)));
        assert_eq!(places, [(0, 0), (1, 0), (0, 1), (2, 0), (3, 0)]);
    }
}
