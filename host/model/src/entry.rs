//! The entries of a partition's log.

use std::sync::Arc;

use crate::{Change, ChangeKind, Locks, PackedRow, PartitionId, SealedRows, TransactionId, WriteId};

/// One numbered, atomic step of a partition: the unit of replication and of the log.
#[derive(
    Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct Entry {
    /// The epoch in which it was numbered.
    pub epoch: u64,
    /// Its place in the partition's log, from 1.
    pub seq: u64,
    /// The primary's logical time when it was numbered. It never falls along a log, and many entries share one.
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
    /// A promise to apply a transaction's changes if its home commits it, and to keep its locks until then.
    Prepare(Arc<Preparation>),
    /// A transaction's commit, in its home. The entry's stamp is the transaction's.
    Commit(Box<Commit>),
    /// The end of a prepared transaction.
    Finish {
        /// The transaction.
        id: TransactionId,
        /// The stamp of its commit, or none if it is aborted.
        committed: Option<Stamp>,
    },
    /// Commits that every partition of theirs has applied, so that nobody will ask about them.
    Forget(Vec<TransactionId>),
    /// Writes of one row each, to different affinity keys, which arrived together.
    Rows(Vec<RowWrite>),
    /// A batch of a load, which its primary has checked.
    Load {
        /// Its id.
        id: WriteId,
        /// The rows, which replace whole any with their keys.
        rows: SealedRows,
    },
    /// A trigger's runs for some affinity keys, which are then no longer due.
    Triggered {
        /// The trigger, which these changes do not set off.
        trigger: u32,
        /// The keys, as cells.
        keys: Vec<u8>,
        /// What the runs change, in order.
        changes: Vec<Change>,
    },
    /// Some of the affinity keys that had rows before a trigger was made, which become due.
    Listed {
        /// The trigger.
        trigger: u32,
        /// The keys, as cells.
        keys: Vec<u8>,
        /// Whether there are no more.
        is_last: bool,
    },
    /// What a primary does by itself about old rows.
    Lapse {
        /// The rows that expire by this time, in microseconds since 1970, are gone for good.
        until: i64,
        /// The rows that it removes, as expired or evicted.
        changes: Vec<Change>,
    },
}

/// One of the writes in [`EntryKind::Rows`].
#[derive(
    Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct RowWrite {
    /// Its id.
    pub id: WriteId,
    /// What a retry of it is told: how many rows it writes or removes, or its [`Ruling::word`](crate::Ruling::word).
    pub count: u64,
    /// What it changes.
    pub row: PackedRow,
}

/// What [`EntryKind::Prepare`] promises.
#[derive(
    Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct Preparation {
    /// The transaction.
    pub id: TransactionId,
    /// The partition that decides it.
    pub home: PartitionId,
    /// What it holds here.
    pub locks: Locks,
    /// What it changes here, in order.
    pub changes: Vec<Change>,
}

/// What [`EntryKind::Commit`] decides.
#[derive(
    Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct Commit {
    /// The transaction.
    pub id: TransactionId,
    /// The partitions that have prepared it.
    pub others: Vec<PartitionId>,
    /// The id of the request to commit.
    pub write: WriteId,
    /// What a retry of that is told.
    pub answer: Vec<u8>,
    /// What it changes here, in order.
    pub changes: Vec<Change>,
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
    /// The index of the newest map that had been heard of.
    pub map_index: u64,
    /// Rises within that, as snapshots are read.
    pub counter: u64,
}

impl Entry {
    /// Its epoch and number.
    pub fn position(&self) -> (u64, u64) {
        (self.epoch, self.seq)
    }

    /// The changes that it carries, beside its [`rows`](Entry::rows) and its [`sealed`](Entry::sealed) ones.
    pub fn changes(&self) -> &[Change] {
        self.kind.changes()
    }

    /// The packed rows that it carries.
    pub fn rows(&self) -> impl Iterator<Item = &PackedRow> {
        let writes = if let EntryKind::Rows(writes) = &self.kind { &writes[..] } else { &[] };
        writes.iter().map(|write| &write.row)
    }

    /// The sealed rows that it carries.
    pub fn sealed(&self) -> Option<&SealedRows> {
        if let EntryKind::Load { rows, .. } = &self.kind { Some(rows) } else { None }
    }

    /// Roughly the bytes that it takes, in memory or on disk.
    pub fn bytes(&self) -> usize {
        const OVERHEAD_BYTES: usize = 96;
        let changes = |bytes: fn(&Change) -> usize| self.changes().iter().map(bytes).sum::<usize>();
        OVERHEAD_BYTES
            + match &self.kind {
                EntryKind::Write { answer, .. } => answer.len() + changes(|change| change.rows.bytes()),
                EntryKind::Prepare(preparation) => preparation.locks.bytes() + changes(Change::message_bytes),
                EntryKind::Commit(commit) => {
                    commit.answer.len() + size_of_val(&*commit.others) + changes(Change::message_bytes)
                }
                EntryKind::Load { rows, .. } => rows.segment.len(),
                EntryKind::Triggered { keys, .. } | EntryKind::Listed { keys, .. } => {
                    keys.len() + changes(Change::message_bytes)
                }
                EntryKind::Lapse { .. } => changes(Change::message_bytes),
                EntryKind::Finish { .. } => 0,
                EntryKind::Forget(ids) => size_of_val(&**ids),
                EntryKind::Rows(writes) => writes.iter().map(RowWrite::bytes).sum(),
            }
    }

    /// The memory that a copy needs for it: in its log, and then in its store.
    pub fn memory_bytes(&self) -> u64 {
        self.bytes() as u64 + self.growth_bytes
    }
}

impl Preparation {
    /// Whether it empties a cache, and so holds every key.
    pub fn truncates(&self) -> bool {
        self.changes.iter().any(|change| change.kind == ChangeKind::Truncate)
    }
}

impl EntryKind {
    /// See [`Entry::changes`].
    pub fn changes(&self) -> &[Change] {
        match self {
            Self::Write { changes, .. } | Self::Triggered { changes, .. } | Self::Lapse { changes, .. } => changes,
            Self::Prepare(preparation) => &preparation.changes,
            Self::Commit(commit) => &commit.changes,
            Self::Finish { .. } | Self::Forget(_) | Self::Rows(_) | Self::Load { .. } | Self::Listed { .. } => &[],
        }
    }
}

impl RowWrite {
    fn bytes(&self) -> usize {
        let id_bytes = if let WriteId::Chosen { id, .. } = &self.id { id.len() } else { 0 };
        size_of::<Self>() + id_bytes + self.row.bytes()
    }
}

impl Stamp {
    /// The lowest stamp above this one.
    pub fn next(self) -> Self {
        Self { counter: self.counter + 1, ..self }
    }
}
