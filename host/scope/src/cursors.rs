//! The scans and queries that a job has begun and not finished.

use wasmgrid_model::{Error, Memory, Reservation, Result};
use wasmgrid_record::Batch;
use wasmgrid_store::{Condition, Cursor, Rows, Snapshot};

/// Scans, lookups and queries that one call may have open at once.
const CURSORS_MAX: usize = 64;

/// Open cursors, numbered from 1.
pub(crate) struct Cursors {
    open: Vec<Option<Source>>,
    memory: Memory,
}

/// Where the next rows come from.
pub(crate) enum Source {
    Scan(Box<Scan>),
    Query { batches: std::vec::IntoIter<Batch>, _memory: Reservation },
}

/// A scan across the stretches of a scope.
pub(crate) struct Scan {
    pub handle: usize,
    pub rows: Rows,
    pub conditions: Vec<Condition>,
    pub cursor: Cursor,
    /// The stretches that come after the cursor's.
    pub later: std::ops::Range<usize>,
    /// If the job writes, the snapshot of each stretch but the first, from when the scan began.
    pub pinned: Vec<Snapshot>,
}

impl Cursors {
    pub fn new(memory: &Memory) -> Self {
        Self { open: Vec::new(), memory: memory.clone() }
    }

    /// What the session counts against.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// A source that hands out these batches.
    pub fn of_batches(&self, batches: Vec<Batch>) -> Result<Source> {
        let mut memory = self.memory.reservation();
        memory.grow(batches.iter().map(|batch| batch.bytes() as u64).sum())?;
        Ok(Source::Query { batches: batches.into_iter(), _memory: memory })
    }

    pub fn keep(&mut self, source: Source) -> Result<u32> {
        let at = self.open.iter().position(Option::is_none).unwrap_or(self.open.len());
        if at == CURSORS_MAX {
            return Err(Error::refused(format!(
                "a call has at most {CURSORS_MAX} scans and queries open at once; finish or drop some first"
            )));
        }
        self.open.resize_with(self.open.len().max(at + 1), || None);
        self.open[at] = Some(source);
        Ok(at as u32 + 1)
    }

    pub fn take(&mut self, cursor: u32) -> Option<Source> {
        self.open.get_mut((cursor as usize).checked_sub(1)?)?.take()
    }
}
