//! What a copy of a partition holds once its entries are committed.

use std::sync::Arc;

use wasmgrid_model::{CacheDef, Entry, EntryKind, Memory, Result};
use wasmgrid_store::{Partition, Snapshot};

use super::Answers;

/// The committed part of a copy.
pub(crate) struct State {
    pub store: Arc<Partition>,
    pub answers: Answers,
    /// The epoch and number of the last entry applied.
    pub last: (u64, u64),
}

/// A [`State`] at one moment, for a checkpoint or another node.
pub(crate) struct Image {
    pub snapshot: Snapshot,
    pub answers: Vec<u8>,
    /// The transactions that it is part of, encoded. It is empty in files of the first format.
    pub transactions: Vec<u8>,
    pub last: (u64, u64),
}

impl State {
    pub fn new(memory: &Memory, caches: &[Arc<CacheDef>]) -> Self {
        let store = Arc::new(Partition::new(memory));
        store.set_caches(caches);
        Self { store, answers: Answers::default(), last: (0, 0) }
    }

    pub fn apply(&mut self, entry: &Entry) {
        let EntryKind::Write { id, answer, changes } = &entry.kind;
        self.store.apply(changes);
        self.answers.remember(id, answer, entry.time);
        self.last = entry.position();
    }

    pub fn image(&self) -> Image {
        Image {
            snapshot: self.store.snapshot(),
            answers: self.answers.encode(),
            transactions: Vec::new(),
            last: self.last,
        }
    }

    /// Takes all that an [`Image`] holds beside its rows.
    pub fn restore(&mut self, last: (u64, u64), answers: &[u8], _transactions: &[u8]) -> Result<()> {
        (self.answers, self.last) = (Answers::decode(answers)?, last);
        Ok(())
    }
}
