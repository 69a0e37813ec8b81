//! Transactions. A caller takes steps in partitions, and then asks one of them, the *home*, to commit.

use wasmgrid_model::{CacheId, Change, Error, PartitionId, Stamp, TransactionId, WriteId};
use wasmgrid_record::{Batch, Column};

use crate::Role;

/// A request about one attempt at a transaction.
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct TransactionRequest {
    /// The attempt.
    pub id: TransactionId,
    /// The partition whose primary gets the request.
    pub at: PartitionId,
    /// What it is to do.
    pub act: Act,
}

/// What a [`TransactionRequest`] asks for.
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum Act {
    /// Answered by [`TransactionResponse::Stepped`]. It must not be repeated if it goes unanswered.
    Step(Step),
    /// Says that the caller is still there, for these partitions of the node. Answered by `Done`.
    Keep(Vec<PartitionId>),
    /// Gives up the locks, unless it is committing. With a ticket, it fails if they were not held without a break.
    Release(Option<Ticket>),
    /// Commits, with this partition as the home. Answered by [`TransactionResponse::Verdict`].
    Commit {
        /// The same on every repeat.
        write: WriteId,
        /// Its part here.
        own: Share,
        /// Its parts in all the other partitions in which it took a step.
        others: Vec<(PartitionId, Share)>,
    },
    /// From the home. Answered by [`TransactionResponse::Verdict`].
    Prepare {
        /// The partition that decides.
        home: PartitionId,
        /// Its part here.
        share: Share,
    },
    /// From the home: the stamp of the commit, or none to abort. Answered by `Done`.
    Finish(Option<Stamp>),
    /// Asks the home, which aborts what it is not deciding. Answered by [`TransactionResponse::Outcome`].
    Ask,
    /// Asks a node who waits for whom in all its partitions. Answered by [`TransactionResponse::Waits`].
    Waits,
    /// Rolls it back here to end a deadlock, unless it is committing. Answered by `Done`.
    Deadlocked,
}

/// Locks and keeps changes, and then locks and reads.
#[derive(Clone, Debug, Default, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Step {
    /// What the first step in this partition was answered.
    pub ticket: Option<Ticket>,
    /// Changes to keep until the commit.
    pub changes: Vec<Change>,
    /// What to read after them.
    pub read: Option<LockedRead>,
}

/// What a [`Step`] reads.
#[derive(Clone, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum LockedRead {
    /// One row, as the transaction has left it.
    Row {
        /// The cache.
        cache: CacheId,
        /// The columns wanted.
        columns: Vec<u16>,
        /// The key columns, in key order.
        key: Batch,
        /// Whether to lock it as for a write.
        exclusive: bool,
    },
    /// The committed rows of these affinity keys, in all caches, locked as for a write.
    Families(Column),
    /// Only takes a lock, for a statement.
    Lock {
        /// The hashes of the affinity keys, or none for the whole partition.
        keys: Option<Vec<u64>>,
        /// Whether it is as for a write.
        exclusive: bool,
    },
}

/// Shows that locks have been held without a break: no two stays of a transaction in a partition get the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Ticket {
    /// The epoch of its first step.
    pub epoch: u64,
    /// Its turn there.
    pub turn: u64,
}

/// An attempt, as its caller hands it to a node for one statement.
#[derive(Clone, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Lent {
    /// The attempt.
    pub id: TransactionId,
    /// Where it has taken steps.
    pub stays: Vec<Stay>,
}

/// A partition in which a transaction has taken a step.
#[derive(Clone, Copy, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Stay {
    /// The partition.
    pub at: PartitionId,
    /// Its locks.
    pub ticket: Ticket,
    /// Whether it has changes there.
    pub written: bool,
}

/// A transaction's part in one partition, as it commits.
#[derive(Clone, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Share {
    /// Its locks.
    pub ticket: Ticket,
    /// Its changes since its last step. The commit does not wait for their locks.
    pub changes: Vec<Change>,
}

/// The answer to a [`TransactionRequest`].
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum TransactionResponse {
    /// The step is taken.
    Stepped {
        /// To be shown from now on.
        ticket: Ticket,
        /// The rows that were read, as puts.
        found: Vec<Change>,
    },
    /// How many rows it writes or removes, now that it is committed or prepared. An error here is certain: this attempt
    /// never commits.
    Verdict(Result<u64, Error>),
    /// The stamp of the commit, or none if there never will be one.
    Outcome(Option<Stamp>),
    /// The waits for locks on a node.
    Waits(Vec<Wait>),
}

/// One transaction's wait for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Wait {
    /// The one that waits.
    pub waiter: TransactionId,
    /// The one that has the lock, or will have it first. It is not committing.
    pub holder: TransactionId,
    /// Where.
    pub at: PartitionId,
}

impl Wait {
    /// Whether it could be part of a deadlock that this partition's node must find.
    pub fn is_for_younger(&self) -> bool {
        self.holder.age() > self.waiter.age()
    }
}

impl TransactionRequest {
    /// The least role that may send it. Even a shared lock can hold up writers.
    pub fn role_needed(&self) -> Role {
        match self.act {
            Act::Step(_) | Act::Keep(_) | Act::Release(_) | Act::Commit { .. } => Role::Writer,
            Act::Prepare { .. } | Act::Finish(_) | Act::Ask | Act::Waits | Act::Deadlocked => Role::Node,
        }
    }
}
