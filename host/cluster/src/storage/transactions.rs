//! The transactions that a partition's log has left open: those that it has prepared, and those that it has decided
//! and whose other partitions may not know yet.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use wasmgrid_model::{Error, PartitionId, Preparation, Result, Stamp, TransactionId};

const DECISION_BYTES: usize = 128;

#[derive(Default)]
pub(crate) struct Transactions {
    prepared: BTreeMap<TransactionId, Waiting>,
    decided: BTreeMap<TransactionId, Decision>,
    bytes: u64,
}

/// A transaction whose changes this partition applies if its home commits it.
pub(crate) struct Prepared {
    preparation: Arc<Preparation>,
    outcome: watch::Receiver<Outcome>,
}

/// A commit, of which this partition is the home.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Decision {
    pub stamp: Stamp,
    pub others: Vec<PartitionId>,
}

struct Waiting {
    prepared: Arc<Prepared>,
    outcome: watch::Sender<Outcome>,
    /// With what applying it will add.
    bytes: u64,
}

/// Once it is known: the commit's stamp, or none for an abort.
type Outcome = Option<Option<Stamp>>;
/// As a checkpoint has them.
type Stored = (Vec<(Arc<Preparation>, u64)>, BTreeMap<TransactionId, Decision>);

impl Transactions {
    pub fn prepared(&self) -> impl Iterator<Item = &Arc<Prepared>> {
        self.prepared.values().map(|waiting| &waiting.prepared)
    }

    pub fn is_any_prepared(&self) -> bool {
        !self.prepared.is_empty()
    }

    pub fn find_prepared(&self, id: TransactionId) -> Option<&Arc<Prepared>> {
        self.prepared.get(&id).map(|waiting| &waiting.prepared)
    }

    pub fn decided(&self) -> &BTreeMap<TransactionId, Decision> {
        &self.decided
    }

    /// The memory that they take, or have promised to the store.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn prepare(&mut self, preparation: Arc<Preparation>, bytes: u64) {
        let (id, (sender, outcome)) = (preparation.id, watch::channel(None));
        let waiting = Waiting { prepared: Arc::new(Prepared { preparation, outcome }), outcome: sender, bytes };
        self.bytes += bytes;
        self.bytes -= self.prepared.insert(id, waiting).map_or(0, |old| old.bytes);
    }

    /// Tells those who wait for a prepared transaction how it ended.
    pub fn finish(&mut self, id: TransactionId, committed: Option<Stamp>) {
        if let Some(waiting) = self.prepared.remove(&id) {
            self.bytes -= waiting.bytes;
            waiting.outcome.send_replace(Some(committed));
        }
    }

    pub fn decide(&mut self, id: TransactionId, decision: Decision) {
        self.bytes += decision.bytes();
        self.bytes -= self.decided.insert(id, decision).map_or(0, |old| old.bytes());
    }

    pub fn forget(&mut self, id: TransactionId) {
        self.bytes -= self.decided.remove(&id).map_or(0, |decision| decision.bytes());
    }

    /// With `more` after them. No bytes at all if there is neither.
    pub fn encode(&self, more: &[u8]) -> Vec<u8> {
        if self.prepared.is_empty() && self.decided.is_empty() && more.is_empty() {
            return Vec::new();
        }
        let prepared: Vec<_> = self.prepared.values().map(|one| (&one.prepared.preparation, one.bytes)).collect();
        let own = postcard::to_stdvec(&(prepared, &self.decided)).expect("lists of known length always encode");
        [&own, more].concat()
    }

    /// Also gives the bytes after them.
    pub fn decode(bytes: &[u8]) -> Result<(Self, &[u8])> {
        let mut transactions = Self::default();
        if bytes.is_empty() {
            return Ok((transactions, bytes));
        }
        let ((prepared, decided), more): (Stored, _) =
            postcard::take_from_bytes(bytes).map_err(|_| Error::refused("the open transactions are damaged"))?;
        prepared.into_iter().for_each(|(preparation, bytes)| transactions.prepare(preparation, bytes));
        decided.into_iter().for_each(|(id, decision)| transactions.decide(id, decision));
        Ok((transactions, more))
    }
}

impl Prepared {
    /// Whether it may change the rows of the affinity key with this hash.
    pub fn writes(&self, affinity_hash: u64) -> bool {
        !self.changes.is_empty() && (self.locks.exclusive.binary_search(&affinity_hash).is_ok() || self.truncates())
    }

    /// Its outcome, if this copy has applied that.
    pub fn finished(&self) -> Option<Option<Stamp>> {
        *self.outcome.borrow()
    }

    /// Waits for the stamp of its commit, or none if it is aborted. It fails if this copy is given up first.
    pub async fn outcome(&self) -> Result<Option<Stamp>> {
        let _ = self.outcome.clone().wait_for(Option::is_some).await;
        self.finished().ok_or_else(|| Error::transient("the partition moved while a transaction was committing in it"))
    }
}

impl Deref for Prepared {
    type Target = Preparation;

    fn deref(&self) -> &Preparation {
        &self.preparation
    }
}

impl Decision {
    fn bytes(&self) -> u64 {
        (DECISION_BYTES + size_of_val(&*self.others)) as u64
    }
}

#[cfg(test)]
mod tests {
    use wasmgrid_model::{Commit, EntryKind, GroupId, Locks, WriteId};

    use super::*;

    const ID: TransactionId = TransactionId { began: 7, call: 8, attempt: 9, interactive: true };
    const STAMP: Stamp = Stamp { map_index: 3, counter: 4 };
    const OTHER: PartitionId = PartitionId { group: GroupId(10), number: 11 };
    const PREPARATION: [u8; 12] = [7, 8, 9, 1, 10, 11, 1, 1, 12, 1, 13, 0];

    fn preparation() -> Preparation {
        let locks = Locks { scanned: true, shared: vec![12], exclusive: vec![13] };
        Preparation { id: ID, home: OTHER, locks, changes: Vec::new() }
    }

    #[test]
    fn the_entries_of_a_transaction_keep_their_form_in_the_log() {
        let write = WriteId::Auto { caller: 14, stamp: 15 };
        let commit = Commit { id: ID, others: vec![OTHER], write, answer: vec![16], changes: Vec::new() };
        for (kind, bytes) in [
            (EntryKind::Prepare(preparation().into()), [&[1][..], &PREPARATION].concat()),
            (EntryKind::Commit(commit.into()), vec![2, 7, 8, 9, 1, 1, 10, 11, 0, 14, 15, 1, 16, 0]),
            (EntryKind::Finish { id: ID, committed: Some(STAMP) }, vec![3, 7, 8, 9, 1, 1, 3, 4]),
            (EntryKind::Forget(vec![ID]), vec![4, 1, 7, 8, 9, 1]),
        ] {
            assert_eq!(postcard::from_bytes::<EntryKind>(&bytes).unwrap(), kind);
        }
    }

    #[test]
    fn open_transactions_keep_their_form_in_a_checkpoint() {
        let bytes = [&[1][..], &PREPARATION, &[100, 1, 7, 8, 9, 1, 3, 4, 1, 10, 11]].concat();
        let (transactions, _) = Transactions::decode(&bytes).unwrap();
        assert_eq!(***transactions.find_prepared(ID).unwrap(), preparation());
        let Decision { stamp, others } = &transactions.decided()[&ID];
        assert_eq!((*stamp, &others[..]), (STAMP, &[OTHER][..]));
        assert_eq!(transactions.encode(&[]), bytes);
    }
}
