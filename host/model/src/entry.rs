//! The entries of a partition's log.

use crate::{Change, WriteId};

/// One numbered, atomic step of a partition: the unit of replication and of the log.
#[derive(
    Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct Entry {
    /// The epoch in which it was numbered.
    pub epoch: u64,
    /// Its place in the partition's log, from 1.
    pub seq: u64,
    /// Above that of the entry before it, unless both come from a log of the first format.
    pub stamp: Stamp,
    /// The primary's time in microseconds, by which all copies forget old answers alike.
    pub time: u64,
    /// About the memory that applying it takes, which each copy reserves while it holds the entry.
    pub growth_bytes: u64,
    /// What it does.
    pub kind: EntryKind,
}

/// What an [`Entry`] does. The log on disk knows a kind by its position here, so new ones go last.
#[derive(
    Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub enum EntryKind {
    /// A write within one partition, which commits in one step.
    Write {
        /// Its id.
        id: WriteId,
        /// What a retry of it is told.
        answer: Vec<u8>,
        /// What it changes, in order.
        changes: Vec<Change>,
    },
}

/// A logical time, which owes nothing to any clock.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub struct Stamp {
    /// The index of a map in which the stamper was the primary.
    pub map_index: u64,
    /// Rises within that.
    pub counter: u64,
}

impl Entry {
    /// Its epoch and number.
    pub fn position(&self) -> (u64, u64) {
        (self.epoch, self.seq)
    }

    /// What applying it changes in the rows.
    pub fn changes(&self) -> &[Change] {
        let EntryKind::Write { changes, .. } = &self.kind;
        changes
    }

    /// Roughly the bytes that it takes, in memory or on disk.
    pub fn bytes(&self) -> usize {
        const OVERHEAD_BYTES: usize = 96;
        let EntryKind::Write { answer, changes, .. } = &self.kind;
        OVERHEAD_BYTES + answer.len() + changes.iter().map(|change| change.rows.bytes()).sum::<usize>()
    }

    /// The memory that a copy needs for it: in its log, and then in its store.
    pub fn memory_bytes(&self) -> u64 {
        self.bytes() as u64 + self.growth_bytes
    }
}

impl Stamp {
    /// The lowest stamp above this one.
    pub fn next(self) -> Self {
        Self { counter: self.counter + 1, ..self }
    }
}
