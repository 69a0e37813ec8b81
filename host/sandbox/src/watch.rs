//! A call's time limit and its cancelling.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use wasmgrid_model::{Error, Result};

use crate::workers;

/// Says when a call must stop.
#[derive(Clone)]
pub struct Watch {
    started: Instant,
    timeout: Duration,
    stop: CancellationToken,
    /// Why it was stopped, unless a user cancelled it.
    cause: Arc<OnceLock<Error>>,
}

impl Watch {
    /// A watch that starts now, and runs out after `timeout` or when `stop` is cancelled.
    pub fn start(timeout: Duration, stop: CancellationToken) -> Self {
        Self { started: Instant::now(), timeout, stop, cause: Arc::default() }
    }

    /// Makes the call fail with this error.
    pub fn stop(&self, cause: Error) {
        self.cause.get_or_init(|| cause);
        self.stop.cancel();
    }

    /// Fails once the call must stop. Long work on a guest's thread calls this often, which also lets other calls pass.
    pub fn check(&self) -> Result<()> {
        let now = Instant::now();
        if self.stop.is_cancelled() {
            return Err(self.cause());
        }
        if now - self.started >= self.timeout {
            return Err(self.timed_out());
        }
        workers::make_way(now.into_std())
    }

    /// Awaits `work`, unless the call must stop first.
    pub async fn guard<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        // In a block, so that work that is ready at once sets no timer.
        let time_up = async { tokio::time::sleep(self.timeout.saturating_sub(self.started.elapsed())).await };
        tokio::select! {
            biased;
            outcome = work => outcome,
            error = self.cancelled() => Err(error),
            () = time_up => Err(self.timed_out()),
        }
    }

    /// As [`Watch::guard`], from a guest's thread. Other calls go on meanwhile.
    pub fn wait<T>(&self, runtime: &Handle, work: impl Future<Output = Result<T>>) -> Result<T> {
        workers::prepare_to_wait()?;
        runtime.block_on(self.guard(work))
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
        Self { started: Instant::now(), ..self.clone() }
    }

    fn cause(&self) -> Error {
        self.cause.get().cloned().unwrap_or_else(|| Error::job_failed("it was cancelled"))
    }

    fn timed_out(&self) -> Error {
        Error::job_failed(format!("it ran past its time limit of {:?}; raise it with --timeout", self.timeout))
    }
}
