//! The memory of one query on one node.

use std::sync::Arc;

use parking_lot::Mutex;
use wasmgrid_model::{Error, Memory, Reservation, Result, SqlState};

/// Holds a query to its limit, and charges what it takes to the node. Clones share the count.
#[derive(Clone, Debug)]
pub struct Budget {
    bytes_max: u64,
    taken: Arc<Mutex<Reservation>>,
}

/// A part of a budget, given back when dropped.
#[derive(Debug)]
pub struct Held {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    pub fn new(memory: &Memory, bytes_max: u64) -> Self {
        Self { bytes_max, taken: Arc::new(Mutex::new(memory.reservation())) }
    }

    pub fn nothing(&self) -> Held {
        Held { budget: self.clone(), bytes: 0 }
    }

    /// Takes this much, before it is allocated.
    pub fn hold(&self, bytes: usize) -> Result<Held> {
        let mut held = self.nothing();
        held.grow(bytes).map(|()| held)
    }

    pub fn taken(&self) -> u64 {
        self.taken.lock().bytes()
    }
}

impl Held {
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        self.set(self.bytes.saturating_add(bytes))
    }

    pub fn set(&mut self, bytes: usize) -> Result<()> {
        if bytes == self.bytes {
            return Ok(());
        }
        let mut taken = self.budget.taken.lock();
        let total = (taken.bytes() - self.bytes as u64).saturating_add(bytes as u64);
        if bytes < self.bytes {
            taken.set(total);
        } else if total <= self.budget.bytes_max {
            taken.grow((bytes - self.bytes) as u64)?;
        } else {
            return Err(Error::job_failed(format!(
                "the query needs more than its memory limit of {:.1} MiB on one node; raise --memory, or have it sort, \
                 group and join fewer rows",
                self.budget.bytes_max as f64 / f64::from(1 << 20)
            ))
            .with_state(SqlState::OUT_OF_MEMORY));
        }
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // Giving back cannot fail.
        let _ = self.set(0);
    }
}
