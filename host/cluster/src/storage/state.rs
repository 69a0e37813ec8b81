//! What a copy of a partition holds once its entries are committed.

use std::sync::Arc;

use wasmgrid_model::{CacheDef, Commit, Entry, EntryKind, Memory, Result, RowWrite};
use wasmgrid_store::{DAWN, Partition, Segment, Snapshot};

use super::kept::{Kept, KeptImage, Origin};
use super::{Answers, Decision, Due, Transactions};

/// The committed part of a copy.
pub(crate) struct State {
    pub store: Arc<Partition>,
    pub answers: Answers,
    pub transactions: Transactions,
    pub due: Due,
    /// Its rows change only through this.
    pub kept: Kept,
    /// The epoch and number of the last entry applied.
    pub last: (u64, u64),
    /// How many entries in a row were batches of a load, since its store last had upkeep.
    pub loads: u32,
    /// No row that expires later has been swept away. An image does not tell it, so there the horizon stands in.
    pub swept: i64,
}

/// A [`State`] at one moment, for a checkpoint or another node.
pub(crate) struct Image {
    pub snapshot: Snapshot,
    /// The answers, and then the horizon if any row has expired.
    pub answers: Vec<u8>,
    /// The transactions that it is part of, and then the keys that are due. It is empty in files of the first format.
    pub transactions: Vec<u8>,
    pub kept: KeptImage,
    pub last: (u64, u64),
}

impl State {
    pub fn new(memory: &Memory, caches: &[Arc<CacheDef>]) -> Self {
        let (store, kept, (answers, transactions)) =
            (Arc::new(Partition::new(memory)), Kept::new(memory), Default::default());
        let due = Due::default();
        let mut state = Self { store, answers, transactions, kept, due, last: (0, 0), loads: 0, swept: DAWN };
        state.set_caches(caches);
        state
    }

    /// Makes these the group's caches.
    pub fn set_caches(&mut self, caches: &[Arc<CacheDef>]) {
        self.store.set_caches(caches);
        self.due.set_caches(caches);
        self.kept.set_caches(caches, self.last.1);
    }

    pub fn apply(&mut self, entry: &Entry) {
        self.due.note(entry, &self.transactions);
        let (store, origin) = (&*self.store, Origin { seq: entry.seq, decided: None });
        match &entry.kind {
            EntryKind::Write { id, answer, changes } => {
                self.kept.apply(store, changes, origin);
                self.answers.remember(id, answer, entry.time);
            }
            EntryKind::Load { id, rows } => {
                // SAFETY: the bytes passed `Segment::read` before the entry was numbered, and again if they come from the
                // disk. A second look at each cell would double what a load costs a node.
                let segment = unsafe { Segment::read_trusted(&rows.segment) };
                self.kept.adopt(store, rows.cache, segment.expect("its primary checked it"), origin);
                self.answers.remember(id, &[], entry.time);
            }
            EntryKind::Prepare(preparation) => self.transactions.prepare(preparation.clone(), entry.memory_bytes()),
            EntryKind::Commit(commit) => {
                let Commit { id, others, write, answer, changes } = &**commit;
                self.kept.apply(store, changes, origin);
                self.answers.remember(write, answer, entry.time);
                if !others.is_empty() {
                    self.transactions.decide(*id, Decision { stamp: entry.stamp, others: others.clone() });
                }
            }
            EntryKind::Finish { id, committed } => {
                if let Some(prepared) = committed.and(self.transactions.find_prepared(*id)) {
                    self.kept.apply(store, &prepared.changes, Origin { decided: *committed, ..origin });
                }
                self.transactions.finish(*id, *committed);
            }
            EntryKind::Triggered { changes, .. } => self.kept.apply(store, changes, origin),
            EntryKind::Listed { .. } => {}
            EntryKind::Lapse { until, changes } => {
                store.reach_horizon(*until);
                if !changes.is_empty() {
                    self.swept = self.swept.max(*until);
                }
                self.kept.apply(store, changes, origin);
            }
            EntryKind::Forget(ids) => ids.iter().for_each(|&id| self.transactions.forget(id)),
            EntryKind::Rows(writes) => {
                for RowWrite { id, count, row } in writes {
                    row.with(|change| self.kept.apply(store, std::slice::from_ref(change), origin))
                        .expect("its primary checked it");
                    self.answers.remember(id, &count.to_le_bytes(), entry.time);
                }
            }
        }
        self.last = entry.position();
        self.loads = if entry.sealed().is_some() { self.loads.saturating_add(1) } else { 0 };
    }

    pub fn image(&self) -> Image {
        let (mut answers, horizon) = (self.answers.encode(), self.store.horizon());
        answers.extend(horizon.to_le_bytes().into_iter().filter(|_| horizon != DAWN));
        Image {
            snapshot: self.store.snapshot().stored(),
            answers,
            transactions: self.transactions.encode(&self.due.encode()),
            kept: self.kept.image(),
            last: self.last,
        }
    }

    /// Takes all that an [`Image`] holds beside its rows and the frames of its kept changes, which come first.
    pub fn restore(&mut self, last: (u64, u64), answers: &[u8], transactions: &[u8]) -> Result<()> {
        let (answers, horizon) = Answers::decode(answers)?;
        self.store.reach_horizon(horizon.try_into().map_or(DAWN, i64::from_le_bytes));
        self.swept = self.store.horizon();
        let (transactions, due) = Transactions::decode(transactions)?;
        self.due.restore(due)?;
        (self.answers, self.transactions) = (answers, transactions);
        self.last = last;
        self.kept.end_restore(last.1);
        Ok(())
    }
}
