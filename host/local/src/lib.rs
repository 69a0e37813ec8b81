//! A cluster of real `wasmgrid node` processes on loopback, for `wasmgrid dev`, the demo, tests and benchmarks.

pub mod dev;
mod janitor;
mod processes;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use rustix::process::Signal;
use tokio::time::{Instant, sleep};
use wasmgrid_client::{Credentials, Error, ErrorKind, Grid, Result, Role};

pub use processes::LocalNode;
use processes::{Processes, failed};

/// How long nodes may take to form a cluster, or to move its copies. It allows for a machine that is very busy.
const SETTLE_TIME_MAX: Duration = Duration::from_secs(120);
/// How often a wait looks again.
const LOOK_EVERY: Duration = Duration::from_millis(25);
/// Below the ports that the system hands to clients, so that none takes a node's while it is down.
const PORTS: std::ops::Range<u16> = 10_000..32_000;
/// Ports tried for one node.
const PORT_TRIES_MAX: usize = 1000;

/// A cluster of real `wasmgrid node` processes on loopback.
///
/// Its processes end when it is dropped, or when this process ends in any way.
pub struct LocalCluster {
    grid: Grid,
    processes: Processes,
}

/// The file of a role's credentials, for the local cluster in `folder`.
pub fn credentials_file(folder: &Path, role: Role) -> PathBuf {
    folder.join("certs").join(format!("{role}.pem"))
}

impl LocalCluster {
    /// Starts nodes `n1`, `n2` and so on from `binary`, in a temporary folder that goes with them. All are up on return.
    pub async fn start(binary: impl AsRef<Path>, nodes: usize) -> Result<Self> {
        Self::start_with(binary, &vec![[].as_slice(); nodes]).await
    }

    /// As [`LocalCluster::start`], with a list of further `wasmgrid node` flags for each node.
    pub async fn start_with(binary: impl AsRef<Path>, flags: &[&[&str]]) -> Result<Self> {
        let folder =
            tempfile::Builder::new().prefix("wasmgrid-").tempdir().map_err(failed("make a temporary folder"))?;
        let mut processes = Processes::new(binary.as_ref(), folder.path(), true)?;
        // From here on it is the janitor's to remove.
        let _ = folder.keep();
        for flags in flags {
            processes.nodes.push(next_node(&processes.nodes, flags)?);
        }
        let mut cluster = Self::launch(processes).await?;
        cluster.settle().await?;
        Ok(cluster)
    }

    /// Starts these nodes in `folder`, which is kept, on the data that they left there.
    ///
    /// All are up on return, but partitions may be lost, as those of a memory-only group are, and copies pending.
    pub async fn open(binary: impl AsRef<Path>, folder: &Path, nodes: Vec<LocalNode>) -> Result<Self> {
        let mut processes = Processes::new(binary.as_ref(), folder, false)?;
        processes.nodes = nodes;
        Self::launch(processes).await
    }

    /// An admin's connection.
    pub fn grid(&self) -> &Grid {
        &self.grid
    }

    /// A connection of its own, in this role.
    pub async fn connect(&self, role: Role) -> Result<Grid> {
        Grid::connect(self.addresses(), Credentials::from_file(self.credentials_file(role))?).await
    }

    /// The addresses of all its nodes, running or not.
    pub fn addresses(&self) -> Vec<String> {
        self.processes.addresses()
    }

    /// The file of a role's credentials.
    pub fn credentials_file(&self, role: Role) -> PathBuf {
        credentials_file(self.folder(), role)
    }

    /// The folder that holds `certs`, and a folder and a log named after each node.
    pub fn folder(&self) -> &Path {
        &self.processes.folder
    }

    /// A `wasmgrid` command that talks to this cluster in this role.
    pub fn command(&self, role: Role) -> Command {
        let mut command = Command::new(&self.processes.binary);
        command.env("WASMGRID_ADDRESS", self.addresses().join(","));
        command.env("WASMGRID_CREDENTIALS", self.credentials_file(role));
        command
    }

    /// A running node's process id.
    pub fn pid(&self, name: &str) -> Result<u32> {
        self.processes.pid(name)
    }

    /// Ends a node as a crash would.
    pub fn kill(&mut self, name: &str) -> Result<()> {
        self.processes.signal(name, Signal::KILL)?;
        self.processes.wait(name).map(drop)
    }

    /// Asks a node to hand over its partitions and stop, and blocks until it has.
    pub fn terminate(&mut self, name: &str) -> Result<ExitStatus> {
        self.processes.signal(name, Signal::TERM)?;
        self.processes.wait(name)
    }

    /// Freezes a node until [`LocalCluster::resume`].
    pub fn pause(&self, name: &str) -> Result<()> {
        self.processes.signal(name, Signal::STOP)
    }

    /// Lets a paused node go on.
    pub fn resume(&self, name: &str) -> Result<()> {
        self.processes.signal(name, Signal::CONT)
    }

    /// Starts a node again from its folder, killing it first if it runs. It does not wait for it to be up.
    pub fn restart(&mut self, name: &str) -> Result<()> {
        if self.pid(name).is_ok() {
            self.kill(name)?;
        }
        self.processes.start(name)
    }

    /// Has every later start and command use another build of `wasmgrid`.
    pub fn use_binary(&mut self, binary: impl AsRef<Path>) {
        self.processes.binary = binary.as_ref().into();
    }

    /// Starts one more node with these further flags, and returns its name. It does not wait for it to be up.
    pub fn add_node(&mut self, flags: &[&str]) -> Result<String> {
        let node = next_node(&self.processes.nodes, flags)?;
        let name = node.name.clone();
        self.processes.nodes.push(node);
        self.processes.start(&name).map(|()| name)
    }

    /// Waits until just the running nodes are up, and no copy is pending. It fails at once if a node ends.
    pub async fn settle(&mut self) -> Result<()> {
        let settled = self.grid.settle(self.processes.count(), SETTLE_TIME_MAX);
        unless_one_ends(&mut self.processes, settled).await
    }

    /// Resolves when a node ends by itself, with an error that quotes its log.
    pub async fn next_exit(&mut self) -> Error {
        first_exit(&mut self.processes).await
    }

    /// How many nodes are running, or paused.
    pub fn running(&self) -> usize {
        self.processes.count()
    }

    async fn launch(mut processes: Processes) -> Result<Self> {
        let admin = credentials_file(&processes.folder, Role::Admin);
        // For a folder that is kept, this renews them.
        wasmgrid_net::issue_certificates(admin.parent().expect("the file is in a folder"))?;
        for node in processes.nodes.clone() {
            processes.start(&node.name)?;
        }
        let (addresses, start) = (processes.addresses(), Instant::now());
        let formed = async {
            loop {
                sleep(LOOK_EVERY).await;
                match Grid::init(&addresses, Credentials::from_file(&admin)?).await {
                    Err(error) if error.kind() != ErrorKind::Refused && start.elapsed() < SETTLE_TIME_MAX => {}
                    formed => return formed,
                }
            }
        };
        let grid = unless_one_ends(&mut processes, formed).await?;
        let nodes = processes.count();
        unless_one_ends(&mut processes, all_up(&grid, nodes)).await?;
        Ok(Self { grid, processes })
    }
}

/// Waits until so many nodes hold a lease, by when the map knows what each has lost.
async fn all_up(grid: &Grid, nodes: usize) -> Result<()> {
    let start = Instant::now();
    loop {
        let up = grid.status().await.map_or(0, |all| all.iter().filter(|node| node.state() != "down").count());
        if up >= nodes {
            return Ok(());
        }
        if start.elapsed() > SETTLE_TIME_MAX {
            return Err(Error::unavailable(format!("only {up} of {nodes} nodes came up; see their logs")));
        }
        sleep(LOOK_EVERY).await;
    }
}

fn next_node(others: &[LocalNode], flags: &[&str]) -> Result<LocalNode> {
    let ports = std::iter::repeat_with(|| fastrand::u16(PORTS)).take(PORT_TRIES_MAX);
    let node = LocalNode::on_free_port(&format!("n{}", others.len() + 1), ports, others)?;
    Ok(LocalNode { flags: flags.iter().map(|&flag| flag.to_owned()).collect(), ..node })
}

async fn unless_one_ends<T>(processes: &mut Processes, wait: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        outcome = wait => outcome,
        error = first_exit(processes) => Err(error),
    }
}

async fn first_exit(processes: &mut Processes) -> Error {
    loop {
        if let Err(error) = processes.check() {
            return error;
        }
        sleep(LOOK_EVERY).await;
    }
}
