//! The affinity keys for which a partition's triggers have yet to run.
//!
//! Every copy works them out from the entries that it applies: a change makes its key due, and the trigger's own entry
//! strikes it off. That entry is numbered in the key's turn, so no change can come between the run and it.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use smallvec::SmallVec;
use tokio::sync::oneshot;
use wasmgrid_model::{CacheDef, Change, Entry, EntryKind, Error, Result};
use wasmgrid_net::message::Backlog;
use wasmgrid_record::{Column, Value, ValueRef, cells};
use wasmgrid_store::Segment;

use super::Transactions;

/// What a key takes in its set, beside its own bytes.
const KEY_OVERHEAD_BYTES: usize = 40;

/// A list for each trigger of the group's caches.
#[derive(Default)]
pub(crate) struct Due(Vec<DueKeys>);

pub(crate) struct DueKeys {
    pub trigger: u32,
    /// Entries that were numbered by an earlier map than this are from before the trigger.
    since: u64,
    cache: Arc<CacheDef>,
    /// Whether the keys that had rows before the trigger have all been made due.
    is_listed: bool,
    pending: BTreeSet<Key>,
    /// Those whose last run on this node failed. To any other copy, they are pending.
    failing: BTreeSet<Key>,
    error: String,
    bytes: usize,
    /// Dropped when a key becomes pending.
    waiter: Option<oneshot::Sender<()>>,
    packed: Vec<u8>,
}

/// One value, as cells.
type Key = SmallVec<[u8; 16]>;

impl Due {
    /// Follows the triggers of these caches.
    pub fn set_caches(&mut self, caches: &[Arc<CacheDef>]) {
        let mut old = std::mem::take(&mut self.0);
        for cache in caches {
            for &(trigger, since) in &cache.triggers {
                let kept = old.extract_if(.., |list| list.trigger == trigger).next();
                self.0.push(kept.unwrap_or_else(|| DueKeys::new(trigger, since, cache.clone())));
            }
        }
    }

    pub fn lists(&self) -> &[DueKeys] {
        &self.0
    }

    pub fn of(&mut self, trigger: u32) -> Option<&mut DueKeys> {
        self.0.iter_mut().find(|list| list.trigger == trigger)
    }

    /// Comes before an entry is applied.
    #[inline]
    pub fn note(&mut self, entry: &Entry, transactions: &Transactions) {
        for list in self.0.iter_mut().filter(|list| entry.stamp.map_index >= list.since) {
            list.note(entry, transactions);
        }
    }

    /// Roughly the memory that it takes.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.0.iter().map(|list| list.bytes).sum()
    }

    /// In postcard, each trigger's id, whether its keys are listed, and the keys as cells. No bytes if there is none.
    pub fn encode(&self) -> Vec<u8> {
        let keys = |list: &DueKeys| list.pending.iter().chain(&list.failing).flatten().copied().collect::<Vec<u8>>();
        let lists: Vec<_> = self.0.iter().map(|list| (list.trigger, list.is_listed, keys(list))).collect();
        if lists.is_empty() {
            Vec::new()
        } else {
            postcard::to_stdvec(&lists).expect("lists of known length always encode")
        }
    }

    /// Takes up what was encoded of the triggers that it follows.
    pub fn restore(&mut self, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let lists: Vec<(u32, bool, &[u8])> = postcard::from_bytes(bytes)
            .map_err(|_| Error::refused("the keys that are due for triggers are damaged"))?;
        for (trigger, is_listed, keys) in lists {
            self.of(trigger).into_iter().for_each(|list| list.add_listed(keys, is_listed));
        }
        Ok(())
    }
}

impl DueKeys {
    pub fn backlog(&self) -> Backlog {
        let (pending, failing) = (self.pending.len() as u64, self.failing.len() as u64);
        let error = (failing > 0).then(|| self.error.clone());
        Backlog { partitions: 1, is_starting: !self.is_listed, pending, failing, error }
    }

    /// Some of the pending or the `failing` keys: the next after this one, or else the first.
    pub fn next(&mut self, failing: bool, after: ValueRef<'_>, count: usize) -> Vec<Value> {
        let after = self.pack(after);
        let keys = if failing { &self.failing } else { &self.pending };
        let in_turn = keys.range::<Key, _>((Excluded(&after), Unbounded)).chain(keys.range::<Key, _>(..=&after));
        in_turn.take(count).flat_map(|key| values(key)).map(ValueRef::to_value).collect()
    }

    /// Ends when a key is pending.
    pub fn when_pending(&mut self) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        self.waiter = self.pending.is_empty().then_some(sender);
        receiver
    }

    /// Keeps a key whose run has failed out of the way of the others, until it changes again.
    pub fn set_aside(&mut self, key: ValueRef<'_>, error: &Error) {
        self.error = format!("affinity key {}: {error}", key.quoted());
        let key = self.pack(key);
        self.failing.extend(self.pending.take(&key));
    }

    fn new(trigger: u32, since: u64, cache: Arc<CacheDef>) -> Self {
        let (is_listed, pending, failing, error, bytes, waiter, packed) = Default::default();
        Self { trigger, since, cache, is_listed, pending, failing, error, bytes, waiter, packed }
    }

    fn note(&mut self, entry: &Entry, transactions: &Transactions) {
        let id = self.cache.id;
        match &entry.kind {
            EntryKind::Triggered { trigger, keys, .. } if *trigger == self.trigger => {
                values(keys).for_each(|key| self.strike_off(key));
            }
            EntryKind::Listed { trigger, keys, is_last } if *trigger == self.trigger => self.add_listed(keys, *is_last),
            EntryKind::Prepare(_) => {}
            EntryKind::Finish { id, committed } => {
                let prepared = committed.and(transactions.find_prepared(*id));
                prepared.iter().flat_map(|prepared| &prepared.changes).for_each(|change| self.add_change(change));
            }
            EntryKind::Rows(_) => {
                for row in entry.rows().filter(|row| row.cache() == Ok(id)) {
                    row.with(|change| self.add_change(change)).expect("its primary checked it");
                }
            }
            EntryKind::Load { rows, .. } if rows.cache == id => {
                let schema = &self.cache.schema;
                let keys = Segment::read(&rows.segment).and_then(|segment| segment.rows(schema, &[schema.affinity]));
                self.add_column(&keys.expect("its primary checked it").columns[0]);
            }
            _ => entry.changes().iter().for_each(|change| self.add_change(change)),
        }
    }

    fn add_listed(&mut self, keys: &[u8], is_last: bool) {
        values(keys).for_each(|key| self.add(key));
        self.is_listed |= is_last;
    }

    fn add_change(&mut self, change: &Change) {
        if let Some(keys) = change.column(self.cache.schema.affinity).filter(|_| change.cache == self.cache.id) {
            self.add_column(keys);
        }
    }

    fn add_column(&mut self, keys: &Column) {
        let starts = (0..keys.len()).filter(|&row| row == 0 || keys.get(row) != keys.get(row - 1));
        starts.for_each(|row| self.add(keys.get(row)));
    }

    fn add(&mut self, key: ValueRef<'_>) {
        let key = self.pack(key);
        let (bytes, was_failing) = (KEY_OVERHEAD_BYTES + key.len(), self.failing.remove(&key));
        if self.pending.insert(key) && !was_failing {
            self.bytes += bytes;
        }
        self.waiter = None;
    }

    fn strike_off(&mut self, key: ValueRef<'_>) {
        let key = self.pack(key);
        if self.pending.remove(&key) || self.failing.remove(&key) {
            self.bytes -= KEY_OVERHEAD_BYTES + key.len();
        }
    }

    fn pack(&mut self, key: ValueRef<'_>) -> Key {
        self.packed.clear();
        cells::push(&mut self.packed, key);
        Key::from_slice(&self.packed)
    }
}

fn values(cells: &[u8]) -> impl Iterator<Item = ValueRef<'_>> {
    cells::Reader::new(cells).flatten()
}
