//! What a node does differently on a machine and in a simulation.

use std::path::{Path, PathBuf};

pub(crate) struct Platform {
    /// Where modules are kept, if anywhere.
    pub modules: Option<PathBuf>,
    /// The cores that guests run on. With none they run on the calling task.
    pub job_cores: usize,
    /// Whether an I/O thread polls for a moment after a lone request.
    pub lingers: bool,
}

impl Platform {
    pub fn machine(data: &Path) -> Self {
        let job_cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self { modules: Some(data.join("modules")), job_cores, lingers: true }
    }

    /// Threads would race a simulation's clock, and polling would stop it.
    pub fn simulation() -> Self {
        Self { modules: None, job_cores: 0, lingers: false }
    }
}
