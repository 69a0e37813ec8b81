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
/// The same through WASI, whose callers know of no limit.
pub const WASI_RANDOM_BYTES_MAX: u32 = 16 << 20;
/// The streams and timers of WASI that an instance may hold at once.
pub const WASI_HANDLES_MAX: usize = 1024;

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

/// The longest call that runs where its request arrives, however many come at once: about what a hand-off costs.
pub const SHORT_TIME: Duration = Duration::from_micros(40);
/// A call with less time than this goes to a worker, since a run in place is not held to its time limit.
pub const IN_PLACE_TIMEOUT_MIN: Duration = Duration::from_millis(10);
/// What a memory may grow by at once in place. Filling it cannot be interrupted.
pub const IN_PLACE_GROWTH_BYTES_MAX: u64 = 4 << 20;

/// Warm instances may take one part in this many of the node's memory.
pub const WARM_MEMORY_DIVISOR: u64 = 16;
/// Warm instances of all modules together.
pub const WARM_INSTANCES_MAX: u64 = 512;
/// The same, on a node that is short of address space.
pub const WARM_INSTANCES_CRAMPED_MAX: u64 = 8;
/// A module whose memory starts larger than this gets a new instance for each call.
pub const WARM_MEMORY_BYTES_MAX: usize = 64 << 20;
/// How much of its first memory, and of what that grew by, is wiped for the next call rather than given back.
pub const WIPED_BYTES_MAX: usize = 16 << 20;
/// How long a warm instance is kept unused.
pub const WARM_IDLE_MAX: Duration = Duration::from_secs(10);

/// A component's core instances: the guest's own, and the shims that toolchains add.
pub const CORE_INSTANCES_MAX: usize = 32;
/// A component's tables.
pub const TABLES_MAX: usize = 4;
/// The elements of each.
pub const TABLE_ELEMENTS_MAX: usize = 100_000;
/// Jobs in a module.
pub const JOBS_MAX: usize = 1024;
/// The columns that they declare for the rows that they emit, together.
pub const DECLARED_COLUMNS_MAX: usize = 4096;
/// How long a call waits for a caller who takes none of its rows.
pub const CALLER_STALL_MAX: Duration = Duration::from_secs(600);
/// How long a node waits for a module that it has asked for.
pub const MODULE_ARRIVAL_TIME_MAX: Duration = Duration::from_secs(20);
/// How long calls wait for a module to compile.
pub const COMPILE_TIME_MAX: Duration = Duration::from_secs(180);
/// How long a module may take to list its jobs.
pub const LIST_TIME_MAX: Duration = Duration::from_secs(5);
/// The same, for one that first takes in a script.
pub const PREPARE_TIME_MAX: Duration = Duration::from_secs(30);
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
