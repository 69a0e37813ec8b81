//! A job's code.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use wasmgrid_model::{ClusterMap, Deployment, Error, Result};
use wasmgrid_net::message::{JobInfo, MODULE_BYTES_MAX, ModuleHash, Origin};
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

/// One job of a [`Module`], or of one that is deployed.
#[derive(Clone, Debug)]
pub struct Job {
    code: Code,
    name: Option<Arc<str>>,
}

#[derive(Clone, Debug)]
enum Code {
    Module(Module),
    Named(Arc<str>),
}

/// A job that goes by name, as one map has it.
#[derive(PartialEq)]
pub(super) struct Deployed {
    pub deployment: Arc<Deployment>,
    /// Its place among the module's jobs.
    pub at: usize,
}

/// The code that a call runs.
pub(super) struct Version<'a> {
    pub info: &'a JobInfo,
    pub hash: ModuleHash,
    pub origin: Origin,
    /// Empty for a deployed module, which no node asks its caller for.
    pub source: Arc<[u8]>,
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
        Job { code: Code::Module(self.clone()), name: Some(name.into()) }
    }

    /// The module's job. A call of it fails if the module has several.
    pub fn only_job(&self) -> Job {
        Job { code: Code::Module(self.clone()), name: None }
    }

    pub(super) fn hash(&self) -> ModuleHash {
        self.0.hash
    }

    /// The component.
    pub fn bytes(&self) -> &Arc<[u8]> {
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
    /// The job `NAME:FUNCTION` of a module that is [deployed](Grid::deploy), or with just `NAME` its only job.
    ///
    /// Each call runs the version that has the name when the call is made.
    pub fn named(job: &str) -> Self {
        let (module, name) = job.split_once(':').map_or((job, None), |(module, name)| (module, Some(name.into())));
        Self { code: Code::Named(module.into()), name }
    }

    /// Where its module is in this map, if it goes by name.
    pub(super) fn find(&self, map: &ClusterMap) -> Result<Option<Deployed>> {
        let Code::Named(module) = &self.code else { return Ok(None) };
        let deployment = map.deployment_named(module)?.clone();
        let at = JobInfo::find(&deployment.jobs, self.name.as_deref())?;
        Ok(Some(Deployed { deployment, at }))
    }

    /// What a call needs of it, given what [`Job::find`] gave. For a new module, the node at `route` is asked.
    pub(super) async fn version<'a>(
        &'a self,
        found: Option<&'a Deployed>,
        grid: &Grid,
        route: Route,
    ) -> Result<Version<'a>> {
        match (&self.code, found) {
            (Code::Module(module), _) => {
                let jobs = module.jobs(grid, route).await?;
                let info = &jobs[JobInfo::find(jobs, self.name.as_deref())?];
                Ok(Version { info, hash: module.hash(), origin: Origin::Caller, source: module.bytes().clone() })
            }
            (Code::Named(_), found) => {
                let Deployed { deployment, at } = found.expect("a name is found, or is an error");
                let (hash, origin) = (ModuleHash(deployment.module), Origin::Named(deployment.id));
                Ok(Version { info: &deployment.jobs[*at], hash, origin, source: Arc::default() })
            }
        }
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Module({})", self.0.hash)
    }
}
