//! A call's time limit and its cancelling.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use wasmgrid_model::{Error, Result};

use crate::limits::CALLER_STALL_MAX;
use crate::workers;

/// Says when a call must stop.
#[derive(Clone)]
pub struct Watch {
    started: Instant,
    timeout: Duration,
    stop: CancellationToken,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    /// Why it was stopped, unless a user cancelled it.
    cause: OnceLock<Error>,
    pauses: Mutex<Pauses>,
}

/// The time for which some of the call's instances have waited for its caller.
#[derive(Default)]
struct Pauses {
    waiting: usize,
    /// When the first of those began.
    since: Option<Instant>,
    ended: Duration,
}

/// One such wait, until it is dropped.
struct Pause<'a>(&'a Mutex<Pauses>);

impl Watch {
    /// A watch that starts now, and runs out after `timeout` or when `stop` is cancelled.
    pub fn start(timeout: Duration, stop: CancellationToken) -> Self {
        Self { started: Instant::now(), timeout, stop, shared: Arc::default() }
    }

    /// Makes the call fail with this error.
    pub fn stop(&self, cause: Error) {
        self.shared.cause.get_or_init(|| cause);
        self.stop.cancel();
    }

    /// Fails once the call must stop. Long work on a guest's thread calls this often, which also lets other calls pass.
    pub fn check(&self) -> Result<()> {
        let now = Instant::now();
        if self.stop.is_cancelled() {
            return Err(self.cause());
        }
        if now - self.started >= self.timeout && self.time_left().is_none() {
            return Err(self.timed_out());
        }
        workers::make_way(now.into_std())
    }

    /// Awaits `work`, unless the call must stop first.
    pub async fn guard<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        // In a block, so that work that is ready at once sets no timer.
        let time_up = async {
            while let Some(left) = self.time_left() {
                tokio::time::sleep(left).await;
            }
        };
        tokio::select! {
            biased;
            outcome = work => outcome,
            error = self.cancelled() => Err(error),
            () = time_up => Err(self.timed_out()),
        }
    }

    /// As [`Watch::guard`], for a wait that is the caller's doing. The time limit stands still meanwhile.
    pub async fn excuse<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let _pause = Pause::start(&self.shared.pauses);
        tokio::select! {
            biased;
            outcome = work => outcome,
            error = self.cancelled() => Err(error),
            () = tokio::time::sleep(CALLER_STALL_MAX) => {
                Err(Error::job_failed(format!("its caller took none of its rows for {CALLER_STALL_MAX:?}")))
            }
        }
    }

    /// As [`Watch::guard`], from a guest's thread. Other calls go on meanwhile.
    pub fn wait<T>(&self, runtime: &Handle, work: impl Future<Output = Result<T>>) -> Result<T> {
        block_on(runtime, self.guard(work))
    }

    /// Returns, with the error to fail with, when the call is cancelled.
    pub async fn cancelled(&self) -> Error {
        self.stop.cancelled().await;
        self.cause()
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.stop.is_cancelled()
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.timeout
    }

    pub(crate) fn restarted(&self) -> Self {
        Self { started: Instant::now() - self.shared.pauses.lock().total(), ..self.clone() }
    }

    fn time_left(&self) -> Option<Duration> {
        let paused = self.shared.pauses.lock().total();
        self.timeout.checked_sub(self.started.elapsed().saturating_sub(paused)).filter(|left| !left.is_zero())
    }

    fn cause(&self) -> Error {
        self.shared.cause.get().cloned().unwrap_or_else(|| Error::job_failed("it was cancelled"))
    }

    fn timed_out(&self) -> Error {
        Error::job_failed(format!("it ran past its time limit of {:?}; raise it with --timeout", self.timeout))
    }
}

impl Pauses {
    fn total(&self) -> Duration {
        self.ended + self.since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

impl<'a> Pause<'a> {
    fn start(pauses: &'a Mutex<Pauses>) -> Self {
        let mut state = pauses.lock();
        state.waiting += 1;
        state.since.get_or_insert_with(Instant::now);
        Self(pauses)
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.waiting -= 1;
        if state.waiting == 0 {
            (state.ended, state.since) = (state.total(), None);
        }
    }
}

/// Awaits `work` from a guest's thread, while other calls go on. It must end when the call is stopped.
pub fn block_on<T>(runtime: &Handle, work: impl Future<Output = Result<T>>) -> Result<T> {
    workers::prepare_to_wait()?;
    runtime.block_on(work)
}
