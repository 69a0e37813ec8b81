//! What a node takes from its machine, and a simulation replaces.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};
use wasmgrid_model::{Error, Result};

use crate::Vital;
use crate::storage::{Urgency, Volume, blocking};

/// A node's folder, clock and process.
#[derive(Clone)]
pub struct Env {
    /// The folder.
    pub volume: Arc<dyn Volume>,
    /// The clock.
    pub clock: Clock,
    /// What ends the node.
    pub vital: Vital,
}

/// Tells the time for leases and for the stamps of writes.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    simulated: Option<Simulated>,
}

#[derive(Clone, Copy, Debug)]
struct Simulated {
    /// A moment by tokio's clock, and what the calendar said then.
    start: (tokio::time::Instant, u64),
    jump_every: Duration,
    jump_micros: i64,
}

/// It runs on while the machine sleeps, so a lease cannot outlive a suspension.
#[cfg(target_os = "linux")]
const STEADY: ClockId = ClockId::Boottime;
#[cfg(not(target_os = "linux"))]
const STEADY: ClockId = ClockId::Monotonic;

impl Env {
    /// For one start of a node.
    pub fn new(volume: Arc<dyn Volume>, clock: Clock) -> Self {
        Self { volume, clock, vital: Vital::default() }
    }

    /// Runs blocking work off the I/O runtime.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        urgency: Urgency,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        blocking(&*self.volume, urgency, move || Ok(work()))
            .await
            .map_err(|error| Error::unavailable(error.to_string()))?
    }
}

impl Clock {
    /// The machine's clock.
    pub fn system() -> Self {
        Self { simulated: None }
    }

    /// Follows tokio's clock, starting now at this many microseconds since 1970.
    pub fn simulated(wall_micros: u64) -> Self {
        let start = (tokio::time::Instant::now(), wall_micros);
        Self { simulated: Some(Simulated { start, jump_every: Duration::MAX, jump_micros: 0 }) }
    }

    /// The same simulated clock, whose time of day by turns jumps this far and back.
    pub fn jumping(self, jump_every: Duration, jump_micros: i64) -> Self {
        Self { simulated: self.simulated.map(|simulated| Simulated { jump_every, jump_micros, ..simulated }) }
    }

    /// The time since some moment in the past. It never goes back.
    pub fn now(&self) -> Duration {
        match self.simulated {
            Some(Simulated { start: (start, _), .. }) => start.elapsed(),
            None => clock_gettime(STEADY).try_into().unwrap_or_default(),
        }
    }

    /// Microseconds since 1970.
    pub fn wall_micros(&self) -> u64 {
        match self.simulated {
            Some(Simulated { start: (start, wall), jump_every, jump_micros }) => {
                let elapsed = start.elapsed().as_micros();
                let is_away = elapsed / jump_every.as_micros() % 2 == 1;
                (wall + elapsed as u64).saturating_add_signed(if is_away { jump_micros } else { 0 })
            }
            None => SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64,
        }
    }
}
