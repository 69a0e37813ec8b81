//! The rows that a run emits. A writer's are all held until it has committed.

use wasmgrid_model::{Emitted, Reservation, Result};

use crate::Session;

/// A reader's rows are held up to this size too. A short run then needs no thread that may wait, and can be repeated.
const READER_HELD_BYTES_MAX: u64 = 64 << 10;

/// Emitted rows that have not left the node.
#[derive(Debug, Default)]
pub struct Held {
    /// The rows. None of these is empty.
    pub batches: Vec<Emitted>,
    /// How many rows the run has emitted, with those that have left.
    pub count: u64,
    memory: Option<Reservation>,
}

impl Session {
    /// Takes rows for the caller. A failure must end the run, since they are lost.
    pub fn emit(&mut self, mut rows: Emitted) -> Result<()> {
        rows.check()?;
        let Held { batches, count, memory } = &mut self.held;
        let (surroundings, scope) = (&self.view.surroundings, &self.view.scope);
        let memory = memory.get_or_insert_with(|| self.cursors.memory().reservation());
        surroundings.admit_rows(&mut rows, memory.bytes())?;
        if rows.rows.is_empty() {
            return Ok(());
        }
        memory.grow(rows.bytes() as u64)?;
        *count += rows.rows.len() as u64;
        batches.push(rows);
        if !scope.writes && memory.bytes() > READER_HELD_BYTES_MAX {
            let partitions = || scope.partitions.iter().map(|(number, _)| *number).collect();
            batches.drain(..).try_for_each(|rows| surroundings.send_rows(partitions(), rows))?;
            memory.set(0);
        }
        Ok(())
    }

    /// The emitted rows that have not been sent, for when the run has succeeded.
    pub fn take_held(&mut self) -> Held {
        std::mem::take(&mut self.held)
    }
}
