//! A call's time limit and its cancelling.

use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use wasmgrid_model::{Error, Result};

use crate::workers;

/// Says when a call must stop.
#[derive(Clone)]
pub struct Watch {
    started: Instant,
    timeout: Duration,
    stop: CancellationToken,
}

impl Watch {
    /// A watch that starts now, and runs out after `timeout` or when `stop` is cancelled.
    pub fn start(timeout: Duration, stop: CancellationToken) -> Self {
        Self { started: Instant::now(), timeout, stop }
    }

    /// Fails once the call must stop. Long work on a guest's thread calls this often, which also lets other calls pass.
    pub fn check(&self) -> Result<()> {
        let now = Instant::now();
        if self.stop.is_cancelled() {
            return Err(cancelled());
        }
        if now - self.started >= self.timeout {
            return Err(self.timed_out());
        }
        workers::make_way(now)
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
        if !workers::on_worker() {
            return Err(Error::refused("a job cannot wait on a node that has no threads for jobs"));
        }
        workers::step_aside()?;
        runtime.block_on(self.guard(work))
    }

    /// Returns, with the error to fail with, when the call is cancelled.
    pub async fn cancelled(&self) -> Error {
        self.stop.cancelled().await;
        cancelled()
    }

    pub(crate) fn restarted(&self) -> Self {
        Self::start(self.timeout, self.stop.clone())
    }

    fn timed_out(&self) -> Error {
        Error::job_failed(format!("it ran past its time limit of {:?}; raise it with --timeout", self.timeout))
    }
}

fn cancelled() -> Error {
    Error::job_failed("it was cancelled")
}
