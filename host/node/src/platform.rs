//! What a node does differently on a machine and in a simulation.

use std::path::{Path, PathBuf};

pub(crate) struct Platform {
    /// Where modules are kept, if anywhere.
    pub modules: Option<PathBuf>,
    /// The cores that guests run on. With none they run on the calling task.
    pub job_cores: usize,
}

impl Platform {
    pub fn machine(data: &Path) -> Self {
        let job_cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self { modules: Some(data.join("modules")), job_cores }
    }

    /// Threads would race a simulation's clock.
    pub fn simulation() -> Self {
        Self { modules: None, job_cores: 0 }
    }
}
