//! The threads that queries run on. They do not exist before the first query.

use std::num::NonZero;
use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};

/// Planning recurses as deep as the query is. Only the pages that it touches take memory.
const STACK_BYTES: usize = 32 << 20;
/// Slow expressions that are evaluated at once. Others wait their turn, and can be stopped meanwhile.
const SLOW_THREADS_MAX: usize = 64;

/// One for each core, and more for slow expressions. They give way to gets, heartbeats and short jobs.
pub static THREADS: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(cores()).max_blocking_threads(SLOW_THREADS_MAX);
    builder.thread_name("sql").thread_stack_size(STACK_BYTES).enable_time();
    #[cfg(feature = "cluster")]
    builder.on_thread_start(wasmgrid_cluster::lower_priority);
    builder.build().expect("the process can start threads")
});

/// Does some work there, and stops it if it is no longer awaited. A panic in it is its error.
#[cfg(feature = "cluster")]
pub async fn aside<T: Send + 'static>(
    work: impl Future<Output = wasmgrid_model::Result<T>> + Send + 'static,
) -> wasmgrid_model::Result<T> {
    let outcome = tokio_util::task::AbortOnDropHandle::new(THREADS.spawn(work)).await;
    outcome.unwrap_or_else(|error| Err(crate::error::panicked(error.try_into_panic().unwrap_or(Box::new(())))))
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}
