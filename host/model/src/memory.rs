//! A node's memory budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::{Error, Result};

/// Counts what rows, indexes, pinned snapshots, jobs, queries and buffers take. Clones share the count.
#[derive(Clone, Debug)]
pub struct Memory {
    used: Arc<AtomicU64>,
    max: u64,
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
        Self { used: Arc::default(), max }
    }

    /// A budget that never runs out.
    pub fn unlimited() -> Self {
        Self::new(u64::MAX)
    }

    /// The bytes in use.
    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    /// The budget.
    pub fn max(&self) -> u64 {
        self.max
    }

    /// The part of a budget that writes may fill: four fifths, so that a full node can still run jobs and deletes.
    pub fn writable(max: u64) -> u64 {
        max / 5 * 4
    }

    /// What writes may still add.
    pub fn room_for_writes(&self) -> u64 {
        Self::writable(self.max).saturating_sub(self.used())
    }

    /// An empty share.
    pub fn reservation(&self) -> Reservation {
        Reservation { memory: self.clone(), bytes: 0 }
    }
}

impl Reservation {
    /// The bytes that it holds.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Takes more, unless that would pass the budget.
    pub fn grow(&mut self, bytes: u64) -> Result<()> {
        let Memory { used, max } = &self.memory;
        if used.fetch_update(Relaxed, Relaxed, |used| used.checked_add(bytes).filter(|total| total <= max)).is_err() {
            return Err(Error::unavailable(format!(
                "the node is out of memory (its --max-memory is {} MiB); try again later, delete rows, or add nodes",
                max >> 20
            )));
        }
        self.bytes += bytes;
        Ok(())
    }

    /// Holds exactly this much, even past the budget: for memory that is already taken.
    pub fn set(&mut self, bytes: u64) {
        if bytes != self.bytes {
            self.memory.used.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
            self.bytes = bytes;
        }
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
}
