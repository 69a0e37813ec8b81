//! A node's memory budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::consumers::Consumers;
use crate::{Enlisted, Error, Result};

/// Counts what rows, indexes, pinned snapshots, jobs, queries and buffers take. Clones share the count.
#[derive(Clone, Debug)]
pub struct Memory {
    budget: Arc<Budget>,
    /// What was reserved through this handle and its clones, if it is [`Memory::tallied`].
    tally: Option<Arc<AtomicU64>>,
}

#[derive(Debug)]
struct Budget {
    used: AtomicU64,
    max: u64,
    consumers: Arc<Consumers>,
    /// The tally of all handles [`Memory::for_changes`].
    changes: Arc<AtomicU64>,
}

/// A share of [`Memory`], given back when dropped.
#[derive(Debug)]
pub struct Reservation {
    memory: Memory,
    bytes: u64,
}

impl Memory {
    /// A budget of this many bytes.
    pub fn new(max: u64) -> Self {
        let (used, consumers, changes) = Default::default();
        Self { budget: Arc::new(Budget { used, max, consumers, changes }), tally: None }
    }

    /// A budget that never runs out.
    pub fn unlimited() -> Self {
        Self::new(u64::MAX)
    }

    /// The bytes in use.
    pub fn used(&self) -> u64 {
        self.budget.used.load(Relaxed)
    }

    /// The budget.
    pub fn max(&self) -> u64 {
        self.budget.max
    }

    /// The part of a budget that writes may fill: four fifths, so that a full node can still run jobs and deletes.
    pub fn writable(max: u64) -> u64 {
        max / 5 * 4
    }

    /// What writes may still add.
    pub fn room_for_writes(&self) -> u64 {
        Self::writable(self.max()).saturating_sub(self.used())
    }

    /// An empty share.
    pub fn reservation(&self) -> Reservation {
        Reservation { memory: self.clone(), bytes: 0 }
    }

    /// The same budget, through a handle that also keeps a [`tally`](Memory::tally) of its own: for one job or query.
    pub fn tallied(&self) -> Self {
        Self { budget: self.budget.clone(), tally: Some(Arc::default()) }
    }

    /// The same budget, through a handle whose [`tally`](Memory::tally) is that of all the node's kept changes.
    pub fn for_changes(&self) -> Self {
        Self { budget: self.budget.clone(), tally: Some(self.budget.changes.clone()) }
    }

    /// The bytes reserved through this [`tallied`](Memory::tallied) handle and its clones.
    pub fn tally(&self) -> u64 {
        self.tally.as_ref().map_or(0, |tally| tally.load(Relaxed))
    }

    /// Lists a job or query among those that a node stops, the largest first, when it really holds far more than was
    /// reserved. `size` says how much it holds, and `stop` is called at most once, with the error that it should
    /// fail with. Both are called on another thread, and must not block. Drop the guard once its memory is free.
    pub fn enlist(
        &self,
        size: impl Fn() -> u64 + Send + Sync + 'static,
        stop: impl Fn(Error) + Send + Sync + 'static,
    ) -> Enlisted {
        self.budget.consumers.add(size, stop)
    }

    /// The jobs and queries that are [enlisted](Memory::enlist).
    pub fn consumers(&self) -> &Consumers {
        &self.budget.consumers
    }
}

impl Reservation {
    /// The bytes that it holds.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Takes more, unless that would pass the budget.
    pub fn grow(&mut self, bytes: u64) -> Result<()> {
        let Budget { used, max, .. } = &*self.memory.budget;
        if used.fetch_update(Relaxed, Relaxed, |used| used.checked_add(bytes).filter(|total| total <= max)).is_err() {
            return Err(Error::unavailable(format!(
                "the node is out of memory (its --max-memory is {} MiB); try again later, delete rows, or add nodes",
                max >> 20
            )));
        }
        self.note(self.bytes + bytes);
        Ok(())
    }

    /// Holds exactly this much, even past the budget: for memory that is already taken.
    pub fn set(&mut self, bytes: u64) {
        if bytes != self.bytes {
            self.memory.budget.used.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
            self.note(bytes);
        }
    }

    fn note(&mut self, bytes: u64) {
        if let Some(tally) = &self.memory.tally {
            tally.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
        }
        self.bytes = bytes;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_is_refused_past_the_budget_and_returns_when_dropped() {
        let memory = Memory::new(100);
        let mut share = memory.reservation();
        share.grow(70).unwrap();
        assert_eq!(memory.room_for_writes(), 10);
        assert!(memory.reservation().grow(31).is_err());
        share.set(20);
        assert_eq!(memory.used(), 20);
        drop(share);
        assert_eq!(memory.used(), 0);
    }

    #[test]
    fn a_tally_counts_its_own_part_of_the_budget() {
        let memory = Memory::new(100);
        let query = memory.tallied();
        let (mut ours, mut theirs) = (query.clone().reservation(), memory.reservation());
        ours.grow(30).unwrap();
        theirs.grow(60).unwrap();
        assert!(ours.grow(11).is_err());
        assert_eq!((query.tally(), query.used()), (30, 90));
        drop(ours);
        assert_eq!((query.tally(), memory.used()), (0, 60));
    }
}
