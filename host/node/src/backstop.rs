//! Stops the largest job or query when the process really holds far more than the node's budget.
//!
//! Reservations cover what code knows that it will allocate. This covers the rest, by the allocator's own count. It
//! looks from a thread of its own, and only while a job or query runs, so gets and puts pay nothing for it.

use std::thread;
use std::time::Duration;

use wasmgrid_model::{Error, Memory, Result};

/// A core fills a few megabytes of fresh pages in this time.
const LOOK_INTERVAL: Duration = Duration::from_millis(2);
/// A node may pass its budget by a quarter. Stopping work at a fifth leaves it time to end.
const EXCESS_DIVISOR: u64 = 5;
/// What a node of any size needs beside its budget, for its runtime, the compiler and the planner.
const EXCESS_BYTES_MIN: u64 = 48 << 20;
/// While stopped work is ending, more is stopped only if the process grows by another such part of the budget.
const GROWTH_DIVISOR: u64 = 32;

/// The process's allocator.
#[derive(Clone, Copy)]
pub struct Allocator {
    /// The bytes that it has from the system.
    pub held: fn() -> u64,
    /// Makes it hand back those that are free.
    pub release: fn(),
}

struct Backstop<Held, Release> {
    node: String,
    memory: Memory,
    held: Held,
    release: Release,
    held_at_last_stop: u64,
}

/// Watches for as long as the process lives. `guests` gives the size of the jobs' own memories, which are not on the heap.
pub(crate) fn start(
    node: &str,
    memory: &Memory,
    allocator: Allocator,
    guests: impl Fn() -> u64 + Send + 'static,
) -> Result<()> {
    let (held, release) = (move || (allocator.held)() + guests(), allocator.release);
    let mut backstop = Backstop { node: node.into(), memory: memory.clone(), held, release, held_at_last_stop: 0 };
    let watch = move || {
        loop {
            backstop.memory.consumers().park_while_none();
            thread::sleep(LOOK_INTERVAL);
            backstop.look();
        }
    };
    let started = thread::Builder::new().name("backstop".into()).spawn(watch);
    started.map(drop).map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))
}

impl<Held: Fn() -> u64, Release: Fn()> Backstop<Held, Release> {
    fn look(&mut self) {
        let (max, consumers) = (self.memory.max(), self.memory.consumers());
        let mut limit = max.saturating_add(EXCESS_BYTES_MIN.max(max / EXCESS_DIVISOR));
        if consumers.is_stopping() {
            limit = limit.max(self.held_at_last_stop + max / GROWTH_DIVISOR);
        }
        if (self.held)() <= limit {
            return;
        }
        (self.release)();
        let held = (self.held)();
        if held > limit
            && let Some(reserved) = consumers.stop_largest(self.error())
        {
            self.held_at_last_stop = held;
            tracing::warn!(held, max, reserved, "out of memory, so the largest job or query was stopped");
        }
    }

    fn error(&self) -> Error {
        Error::unavailable(format!(
            "node {} ran out of memory (its --max-memory is {} MiB), and this was its largest job or query; make it \
             hold less, run fewer at once, or raise --max-memory",
            self.node,
            self.memory.max() >> 20
        ))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn work_is_stopped_one_at_a_time_and_only_for_memory_that_is_in_use() {
        let (memory, (sender, stopped)) = (Memory::new(1000 << 20), mpsc::channel());
        let enlist = |size: u64| {
            let sender = sender.clone();
            memory.enlist(move || size, move |_| sender.send(size).unwrap())
        };
        let [_small, _other, medium, large] = [1, 2, 3, 4].map(enlist);
        let (used, free) = (Cell::new(0), Cell::new(0));
        let (held, release) = (|| (used.get() + free.get()) << 20, || free.set(0));
        let mut backstop = Backstop { node: "n1".into(), memory: memory.clone(), held, release, held_at_last_stop: 0 };
        let mut stops_at = |mebibytes: u64, unreleased: u64| {
            used.set(mebibytes);
            free.set(unreleased);
            backstop.look();
            stopped.try_recv().ok()
        };
        assert_eq!(stops_at(1200, 500), None);
        assert_eq!(stops_at(1201, 0), Some(4));
        assert_eq!(stops_at(1220, 0), None);
        assert_eq!(stops_at(1240, 0), Some(3));
        drop((large, medium));
        assert_eq!(stops_at(1100, 0), None);
        assert_eq!(stops_at(1201, 0), Some(2));
    }
}
