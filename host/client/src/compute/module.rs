//! A job's code.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use wasmgrid_model::{Error, Result, unknown_name};
use wasmgrid_net::message::{JobInfo, MODULE_BYTES_MAX, ModuleHash};
use wasmgrid_routing::{Route, describe_module};

use crate::Grid;

/// A WebAssembly component with one or more jobs, known to the cluster by the hash of its bytes.
///
/// The bytes go only to a node that asks for them. Keep one `Module` for many calls: its first call takes an extra
/// round trip, to learn what it exports. Clones are cheap and share that.
#[derive(Clone)]
pub struct Module(Arc<Shared>);

struct Shared {
    hash: ModuleHash,
    bytes: Arc<[u8]>,
    jobs: OnceLock<Vec<JobInfo>>,
}

/// One job of a [`Module`].
#[derive(Clone, Debug)]
pub struct Job {
    pub(super) module: Module,
    name: Option<Arc<str>>,
}

impl Module {
    /// Reads a component, such as `wasmgrid job build` makes.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        use std::io::Read;
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        std::fs::File::open(path)
            .and_then(|file| file.take(MODULE_BYTES_MAX as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| Error::not_found(format!("cannot read the component {}: {error}", path.display())))?;
        Self::from_bytes(bytes)
    }

    /// A component that is already in memory. Only its size is checked here; the first node to get it checks the rest.
    pub fn from_bytes(bytes: impl Into<Arc<[u8]>>) -> Result<Self> {
        let bytes = bytes.into();
        Ok(Self(Arc::new(Shared { hash: ModuleHash::of(&bytes)?, bytes, jobs: OnceLock::new() })))
    }

    /// The job with this name. A call of one that the module lacks fails with the nearest names.
    pub fn job(&self, name: &str) -> Job {
        Job { module: self.clone(), name: Some(name.into()) }
    }

    /// The module's job. A call of it fails if the module has several.
    pub fn only_job(&self) -> Job {
        Job { module: self.clone(), name: None }
    }

    pub(super) fn hash(&self) -> ModuleHash {
        self.0.hash
    }

    pub(super) fn bytes(&self) -> &Arc<[u8]> {
        &self.0.bytes
    }

    async fn jobs(&self, grid: &Grid, route: Route) -> Result<&[JobInfo]> {
        if let Some(jobs) = self.0.jobs.get() {
            return Ok(jobs);
        }
        // Boxed, to keep the future of every later call small.
        let jobs = Box::pin(describe_module(&grid.router, route, self.hash(), self.bytes())).await?;
        Ok(self.0.jobs.get_or_init(|| jobs))
    }
}

impl Job {
    /// What the module says of this job. The first time, the node at `route` is asked.
    pub(super) async fn info(&self, grid: &Grid, route: Route) -> Result<&JobInfo> {
        let jobs = self.module.jobs(grid, route).await?;
        let names = || jobs.iter().map(|job| &*job.name);
        match (self.name.as_deref(), jobs) {
            (Some(name), _) => {
                jobs.iter().find(|job| job.name == name).ok_or_else(|| unknown_name("job", name, names()))
            }
            (None, [only]) => Ok(only),
            (None, _) => Err(Error::refused(format!(
                "the module has {} jobs, so name the one to run: {}",
                jobs.len(),
                names().collect::<Vec<_>>().join(", ")
            ))),
        }
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Module({})", self.0.hash)
    }
}
