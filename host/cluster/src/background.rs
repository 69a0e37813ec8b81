//! A few low-priority threads, for work that must not delay requests or heartbeats.

use std::panic::resume_unwind;
use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};

const THREADS_MAX: usize = 8;

static THREADS: LazyLock<Runtime> = LazyLock::new(|| {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut builder = Builder::new_current_thread();
    builder.max_blocking_threads(cores.clamp(2, THREADS_MAX)).thread_name("background").on_thread_start(lower_priority);
    builder.build().expect("a runtime with no drivers needs nothing from the system")
});

/// Runs `work` on a low-priority thread.
pub async fn background<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    THREADS.spawn_blocking(work).await.unwrap_or_else(|error| resume_unwind(error.into_panic()))
}

/// Makes the calling thread yield to the I/O threads. Only Linux has priorities per thread.
pub fn lower_priority() {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), 10);
}
