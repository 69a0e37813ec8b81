//! What a copy of a partition holds once its records are committed.

use std::sync::Arc;

use wasmgrid_model::{CacheDef, Memory, Record};
use wasmgrid_store::{Partition, Snapshot};

use super::Answers;

/// The committed part of a copy.
pub(crate) struct State {
    pub store: Arc<Partition>,
    pub answers: Answers,
    /// The epoch and number of the last record applied.
    pub last: (u64, u64),
}

/// A [`State`] at one moment, for a checkpoint or another node.
pub(crate) struct Image {
    pub snapshot: Snapshot,
    pub answers: Vec<u8>,
    pub last: (u64, u64),
}

impl State {
    pub fn new(memory: &Memory, caches: &[Arc<CacheDef>]) -> Self {
        let store = Arc::new(Partition::new(memory));
        store.set_caches(caches);
        Self { store, answers: Answers::default(), last: (0, 0) }
    }

    pub fn apply(&mut self, record: &Record) {
        self.store.apply(&record.changes);
        self.answers.remember(record);
        self.last = (record.epoch, record.seq);
    }

    pub fn image(&self) -> Image {
        Image { snapshot: self.store.snapshot(), answers: self.answers.encode(), last: self.last }
    }
}
