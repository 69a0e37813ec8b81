//! The memory of one query on one node.

use std::fmt;
use std::sync::{Arc, LazyLock};

use datafusion::common::DataFusionError;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::memory_pool::{MemoryLimit, MemoryPool, MemoryReservation};
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use parking_lot::Mutex;
use wasmgrid_model::{Error, Memory, Reservation};

use crate::error::{Fused, unwrap};

/// Holds DataFusion's hash tables, sorts and buffers to the query's limit, and charges them to the node.
#[derive(Debug)]
pub struct Budget {
    bytes_max: u64,
    held: Mutex<Reservation>,
    /// Why more was last refused. DataFusion answers a refusal by trying to spill, and reports only that failure.
    refusal: Mutex<Option<Error>>,
}

/// An environment that writes no files.
pub static DISKLESS: LazyLock<Arc<RuntimeEnv>> = LazyLock::new(|| {
    let disk = DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled);
    RuntimeEnvBuilder::new().with_disk_manager_builder(disk).build_arc().expect("it touches nothing that can fail")
});

impl Budget {
    pub fn new(memory: &Memory, bytes_max: u64) -> Arc<Self> {
        Arc::new(Self { bytes_max, held: Mutex::new(memory.reservation()), refusal: Mutex::default() })
    }

    /// An environment whose operators draw on this budget.
    pub fn environment(self: &Arc<Self>) -> Arc<RuntimeEnv> {
        Arc::new(RuntimeEnv { memory_pool: self.clone(), ..RuntimeEnv::clone(&DISKLESS) })
    }

    /// The error of a query that ran under this budget, as the user gets it.
    pub fn explain(&self, error: DataFusionError) -> Error {
        match (error.find_root(), &*self.refusal.lock()) {
            (DataFusionError::ResourcesExhausted(_), Some(refusal)) => refusal.clone(),
            _ => unwrap(error),
        }
    }

    fn take(&self, bytes: u64) -> Result<(), Error> {
        let mut held = self.held.lock();
        if held.bytes().saturating_add(bytes) > self.bytes_max {
            return Err(Error::job_failed(format!(
                "the query needs more than its memory limit of {:.1} MiB on one node; raise --memory, or have it \
                 sort, group and join fewer rows",
                self.bytes_max as f64 / f64::from(1 << 20)
            )));
        }
        held.grow(bytes)
    }
}

impl MemoryPool for Budget {
    fn name(&self) -> &str {
        "query"
    }

    fn grow(&self, _: &MemoryReservation, bytes: usize) {
        let mut held = self.held.lock();
        let total = held.bytes() + bytes as u64;
        held.set(total);
    }

    fn shrink(&self, _: &MemoryReservation, bytes: usize) {
        let mut held = self.held.lock();
        let total = held.bytes().saturating_sub(bytes as u64);
        held.set(total);
    }

    fn try_grow(&self, _: &MemoryReservation, bytes: usize) -> Fused<()> {
        self.take(bytes as u64)
            .map_err(|error| DataFusionError::ResourcesExhausted(self.refusal.lock().insert(error).to_string()))
    }

    fn reserved(&self) -> usize {
        self.held.lock().bytes() as usize
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.bytes_max as usize)
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a query's {} bytes", self.bytes_max)
    }
}
