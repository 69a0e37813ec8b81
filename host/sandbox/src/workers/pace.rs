//! Learns how long work takes, so that short work wakes few threads.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::SHARE_TIME;

/// How long one kind of work has lately taken, in nanoseconds.
#[derive(Debug)]
pub(crate) struct Pace(pub(super) AtomicU64);

impl Pace {
    pub(super) fn expected(&self) -> Duration {
        Duration::from_nanos(self.0.load(Relaxed))
    }

    /// Does some of the work, and times it. A run that was held up once counts for little.
    pub fn time<T>(&self, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = work();
        let nanos = start.elapsed().min(SHARE_TIME).as_nanos() as u64;
        self.0.store(nanos.min(2 * self.0.load(Relaxed)).max(1), Relaxed);
        result
    }
}

impl Default for Pace {
    fn default() -> Self {
        Self(AtomicU64::new(SHARE_TIME.as_nanos() as u64))
    }
}
