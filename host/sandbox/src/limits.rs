//! Bounds on what a job may take.

use std::time::Duration;

/// The size of a result, as JSON.
pub const RESULT_BYTES_MAX: usize = 8 << 20;
/// The size of a writer's result, which its partition keeps for retries.
pub const WRITER_RESULT_BYTES_MAX: usize = 64 << 10;
/// The size of the result of a query that a job runs.
pub const QUERY_RESULT_BYTES_MAX: usize = 64 << 20;
/// What a call may log on one node.
pub const LOG_BYTES_MAX: usize = 1 << 20;
/// What each line counts for, beside its text.
pub const LOG_LINE_OVERHEAD_BYTES: usize = 32;
/// How much of a job's error or panic message reaches the caller.
pub const MESSAGE_BYTES_MAX: usize = 8 << 10;
/// The random bytes that a guest may ask for at once.
pub const RANDOM_BYTES_MAX: u32 = 65_536;

/// The machine stack that a guest's frames may take.
pub const GUEST_STACK_BYTES: usize = 1 << 20;
/// A worker's stack: the guest's frames, and those of a query that it runs.
pub const THREAD_STACK_BYTES: usize = 16 << 20;
/// All instances together may take one part in this many of the node's memory.
pub const GUESTS_MEMORY_DIVISOR: u64 = 2;
/// Short calls that run at once, however many cores there are.
pub const SEATS_MAX: usize = 64;

/// Calls that have given up their seat and run on threads of their own. One request may have a few for each core.
pub const fn long_calls_max(cores: usize) -> usize {
    88 + 4 * cores
}

/// Jobs in a module.
pub const JOBS_MAX: usize = 1024;
/// How long a node waits for a module that it has asked for.
pub const MODULE_ARRIVAL_TIME_MAX: Duration = Duration::from_secs(20);
/// How long calls wait for a module to compile.
pub const COMPILE_TIME_MAX: Duration = Duration::from_secs(60);
/// How long a module may take to list its jobs.
pub const LIST_TIME_MAX: Duration = Duration::from_secs(5);
/// Modules that are being compiled at once.
pub const COMPILES_MAX: usize = 2;
/// Modules that a node is waiting for or compiling.
pub const MODULES_ARRIVING_MAX: usize = 64;
/// Modules kept in memory.
pub const MODULES_IN_MEMORY_MAX: usize = 128;
/// Those modules may take one part in this many of the node's memory.
pub const MODULES_MEMORY_DIVISOR: u64 = 16;
/// The size of the modules kept on disk, with their compiled code.
pub const MODULES_ON_DISK_BYTES_MAX: u64 = 512 << 20;
