//! Starting and stopping a node.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Builder, Handle, Runtime};
use wasmgrid_client::Grid;
use wasmgrid_cluster::storage::ModuleFiles;
use wasmgrid_cluster::{Clock, Cluster, ClusterConfig, Env, Folder};
use wasmgrid_model::{Error, Memory, Result};
use wasmgrid_net::{Credentials, Endpoint, Handler, IO_THREADS_MAX, Server};
use wasmgrid_routing::Router;

use crate::backstop::{self, Allocator};
use crate::cgroup;
use crate::http::Listener;
use crate::jobs::Jobs;
use crate::platform::Platform;
use crate::postgres::{self, Port};
use crate::requests::Requests;
use crate::serve::{Dispatcher, Services};

/// How long a planned stop waits for the scans, jobs and queries under way.
const DRAIN_TIME_MAX: Duration = Duration::from_secs(30);
const MEMORY_BYTES_MIN: u64 = 16 << 20;

/// A node's settings.
#[derive(Clone, Debug)]
pub struct NodeConfig {
    /// Its name, unique in the cluster.
    pub name: String,
    /// Where it listens, as `host:port`.
    pub listen: String,
    /// Where others reach it, if not where it listens.
    pub advertise: Option<String>,
    /// The nodes that form the cluster, or through which it joins.
    pub join: Vec<String>,
    /// Its data folder.
    pub data: PathBuf,
    /// The node certificate.
    pub credentials: Credentials,
    /// Its labels.
    pub labels: Vec<String>,
    /// The zone that it is in.
    pub zone: Option<String>,
    /// Its memory budget in bytes; by default [`default_max_memory`].
    pub max_memory: Option<u64>,
    /// Where it serves its metrics and probes, as `host:port`.
    pub metrics: Option<String>,
    /// Where it serves PostgreSQL's clients, as `host:port`.
    pub postgres: Option<String>,
    /// How many threads serve requests; by default one for every two cores.
    pub io_threads: Option<usize>,
}

/// A running node. Its tasks live as long as the runtime that started it.
pub struct Node {
    cluster: Cluster,
    endpoint: Endpoint,
    jobs: Jobs,
    postgres: Option<Arc<Port>>,
}

impl Node {
    /// Starts a node. It serves once it has joined its cluster, or `init` has formed one.
    pub async fn start(config: NodeConfig) -> Result<Self> {
        // First, so that a second process on one folder is told so even if it also has the same port.
        let volume = Arc::new(Folder::open(&config.data)?);
        let endpoint = listen(&config)?;
        let platform = Platform::machine(&config.data);
        Self::assemble(config, endpoint, Env::new(volume, Clock::system()), platform).await
    }

    /// Starts a node on a simulated network, disk and clock.
    pub async fn start_on(config: NodeConfig, endpoint: Endpoint, env: Env) -> Result<Self> {
        Self::assemble(config, endpoint, env, Platform::simulation()).await
    }

    async fn assemble(config: NodeConfig, endpoint: Endpoint, env: Env, platform: Platform) -> Result<Self> {
        let address = advertised(&config, endpoint.local_address())?;
        let memory = Memory::new(config.max_memory.unwrap_or_else(default_max_memory));
        if memory.max() < MEMORY_BYTES_MIN {
            return Err(Error::refused(format!("--max-memory must be at least {} MiB", MEMORY_BYTES_MIN >> 20)));
        }
        let scrapes = match &config.metrics {
            Some(address) => Some(Listener::bind(address).await?),
            None => None,
        };
        let listener = match &config.postgres {
            Some(address) => Some(postgres::Listener::bind(address, &config.credentials).await?),
            None => None,
        };
        let NodeConfig { name, labels, zone, join, .. } = config;
        join.iter().try_for_each(|address| check_address("--join", address))?;
        let settings = ClusterConfig { name, address, labels, zone, join, memory: memory.clone() };
        let vital = env.vital.clone();
        let module_files = ModuleFiles::new(env.clone());
        let cluster = Cluster::start(settings, &endpoint, env).await?;
        let membership = cluster.membership().clone();
        let time = move || membership.time().ok();
        let grid = Grid::from_router(Router::for_node(cluster.pool().clone(), cluster.watch_map(), time));
        let services = Services { cluster: cluster.clone(), grid, calls: Default::default(), watchers: Arc::default() };
        vital.spawn("breaking deadlocks", crate::transactions::break_deadlocks(services.clone()));
        vital.spawn("settling transactions", crate::transactions::sweep(services.clone()));
        let jobs = Jobs::new(services.clone(), &platform, module_files);
        vital.spawn("keeping the deployed jobs", jobs.clone().keep_deployed());
        vital.spawn("running triggers", jobs.clone().run_triggers(endpoint.io_threads().cloned().collect()));
        let requests = Requests::new(endpoint.io_threads().len(), scrapes.is_some());
        let dispatcher =
            Arc::new(Dispatcher::new(services.clone(), jobs.clone(), config.credentials.expires(), requests));
        let handler: Arc<dyn Handler> = dispatcher.clone();
        let open = |listener| dispatcher.postgres.get_or_init(|| postgres::open(listener, &dispatcher, &endpoint));
        let postgres = listener.map(open).cloned();
        if let Some(listener) = scrapes {
            vital.spawn("serving metrics", listener.serve(dispatcher, endpoint.clone()));
        }
        cluster.pool().set_local(cluster.id(), &handler);
        let server = Server { node: cluster.id(), maps: cluster.watch_map(), memory, handler }.run(endpoint.clone());
        vital.clone().spawn("accepting connections", async move {
            server.await;
            vital.fail(Error::unavailable("the node's UDP socket has closed; start the node again"));
        });
        Ok(Self { cluster, endpoint, jobs, postgres })
    }

    /// From now on, stops the largest job or query whenever the process holds a fifth more than the node's budget.
    /// This suits a node that has its process to itself.
    pub fn watch_memory(&self, allocator: Allocator) -> Result<()> {
        backstop::start(self.cluster.name(), self.cluster.memory(), allocator, self.jobs.guest_bytes())
    }

    /// The address that it listens on.
    pub fn local_address(&self) -> SocketAddr {
        self.endpoint.local_address()
    }

    /// The runtime of each thread that serves requests.
    pub fn io_threads(&self) -> impl Iterator<Item = &Handle> {
        self.endpoint.io_threads()
    }

    /// Returns when the node has met a fault that it cannot go on from, or has stopped. The process should then end.
    pub async fn failed(&self) -> Error {
        self.cluster.failed().await
    }

    /// Hands its primaries to other nodes, lets the calls under way finish, and stops serving.
    pub async fn stop(&self) {
        if let Some(port) = &self.postgres {
            port.stop().await;
        }
        self.cluster.hand_over().await;
        let _ = tokio::time::timeout(DRAIN_TIME_MAX, self.endpoint.idle()).await;
        self.cluster.stop().await;
        self.endpoint.close().await;
    }
}

/// The runtime to start a node on. It runs Raft and leases, and is also the I/O thread of a node that has just one.
pub fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

/// Three quarters of the memory of the machine or, if it has less, the container or systemd unit.
pub fn default_max_memory() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    system.total_memory().min(cgroup::memory_limit().unwrap_or(u64::MAX)) / 4 * 3
}

fn listen(config: &NodeConfig) -> Result<Endpoint> {
    /// The other half is for long jobs, queries and the kernel's share of the network.
    const CORES_PER_THREAD: usize = 2;
    let bind = |threads| Endpoint::bind_with_threads(&config.listen, &config.credentials, threads);
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    match (config.io_threads, (cores / CORES_PER_THREAD).min(IO_THREADS_MAX)) {
        (Some(threads), _) => bind(threads),
        (None, threads @ 2..) if cfg!(target_os = "linux") => {
            bind(threads).or_else(|error| bind(1).inspect(|_| tracing::warn!(%error, "serving on one I/O thread")))
        }
        (None, _) => bind(1),
    }
}

fn advertised(config: &NodeConfig, bound: SocketAddr) -> Result<String> {
    match (&config.advertise, config.listen.rsplit_once(':')) {
        (Some(address), _) => check_address("--advertise", address).map(|()| address.clone()),
        (None, Some((host, _))) if !bound.ip().is_unspecified() => Ok(format!("{host}:{}", bound.port())),
        _ => Err(Error::refused(format!(
            "others cannot reach this node at {}; add --advertise HOST:PORT",
            config.listen
        ))),
    }
}

fn check_address(flag: &str, address: &str) -> Result<()> {
    let wildcard = address.parse::<SocketAddr>().is_ok_and(|address| address.ip().is_unspecified());
    match address.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && !wildcard && port.parse::<u16>().is_ok_and(|port| port > 0) => Ok(()),
        _ => {
            Err(Error::refused(format!("{flag} {address:?} is not a node's address; write HOST:PORT, or [IPV6]:PORT")))
        }
    }
}
