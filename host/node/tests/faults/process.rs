//! A simulated process: a runtime whose clock moves only when it is given a turn.

use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;
use tokio::time::{Instant, advance, sleep_until};

use crate::journal;

pub struct Process {
    name: String,
    runtime: Runtime,
    /// When it started, by its own clock and by the simulation's.
    started: (Instant, Duration),
    /// How fast its clock runs.
    pace: f64,
    /// The simulation's time at the end of its last turn.
    reached: Duration,
}

/// The result of a task, once it has one.
pub type Outcome<T> = oneshot::Receiver<T>;

impl Process {
    pub fn new(name: &str, now: Duration, pace: f64) -> Self {
        // Tasks that other processes wake always go first. Otherwise their place depends on how many polls there have been.
        let runtime =
            Builder::new_current_thread().global_queue_interval(1).enable_time().start_paused(true).build().unwrap();
        let started = (runtime.block_on(async { Instant::now() }), now);
        Self { name: name.to_owned(), runtime, started, pace, reached: now }
    }

    pub fn spawn<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) -> Outcome<T> {
        let (sender, outcome) = oneshot::channel();
        self.runtime.spawn(async move { drop(sender.send(task.await)) });
        outcome
    }

    /// Runs from `from` until `to`. If it has missed turns, it finds that its clock has jumped, as after SIGCONT.
    pub fn take_turn(&mut self, from: Duration, to: Duration) {
        journal::turn(&self.name, from);
        let own = |time: Duration| self.started.0 + (time - self.started.1).mul_f64(self.pace);
        self.runtime.block_on(async {
            if self.reached < from {
                advance(own(from).saturating_duration_since(Instant::now())).await;
            }
            sleep_until(own(to)).await;
        });
        self.reached = to;
    }
}
