//! A real cluster inside one process, for tests. Everything here panics on failure.

use std::net::UdpSocket;
use std::path::PathBuf;
use std::thread::JoinHandle;
use std::time::Duration;

use tempfile::TempDir;
use tokio::sync::oneshot;
use wasmgrid_client::Grid;
use wasmgrid_model::{Error, Result};
use wasmgrid_net::{Credentials, Role, issue_certificates};

use crate::{Node, NodeConfig};

const WAIT_MAX: Duration = Duration::from_secs(90);

/// Nodes `n1`, `n2`, …, each on its own runtime and folder, over loopback QUIC. Methods count them from 0.
pub struct TestCluster {
    nodes: Vec<Slot>,
    grid: Option<Grid>,
    folder: TempDir,
}

struct Slot {
    config: NodeConfig,
    running: Option<Running>,
}

/// Dropping it ends the node as a crash would.
struct Running {
    end: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<Option<Error>>>,
}

impl TestCluster {
    /// Starts and forms a cluster.
    pub async fn start(nodes: usize) -> Self {
        Self::start_with(nodes, |_| {}).await
    }

    /// The same, with `adjust` applied to each node's settings.
    pub async fn start_with(nodes: usize, adjust: impl Fn(&mut NodeConfig)) -> Self {
        let mut cluster = Self { nodes: Vec::new(), grid: None, folder: TempDir::new().unwrap() };
        issue_certificates(&cluster.folder.path().join("certs")).unwrap();
        let addresses: Vec<String> = (0..nodes).map(|_| free_address()).collect();
        for address in &addresses {
            let mut config = cluster.next_config(address.clone(), addresses.clone());
            adjust(&mut config);
            cluster.add_node_with(config).await.unwrap();
        }
        cluster.grid = Some(Grid::init(cluster.addresses(), cluster.credentials(Role::Admin)).await.unwrap());
        cluster
    }

    /// An admin's connection.
    pub fn grid(&self) -> Grid {
        self.grid.clone().unwrap()
    }

    /// A new connection in this role.
    pub async fn connect(&self, role: Role) -> Grid {
        Grid::connect(self.addresses(), self.credentials(role)).await.unwrap()
    }

    /// Every node's address, running or not.
    pub fn addresses(&self) -> Vec<String> {
        self.nodes.iter().map(|slot| slot.config.listen.clone()).collect()
    }

    /// The file of a role's credentials.
    pub fn credentials_file(&self, role: Role) -> PathBuf {
        self.folder.path().join(format!("certs/{role}.pem"))
    }

    /// A role's credentials.
    pub fn credentials(&self, role: Role) -> Credentials {
        Credentials::from_file(self.credentials_file(role)).unwrap()
    }

    /// A node's settings, which its next start will use.
    pub fn config(&mut self, node: usize) -> &mut NodeConfig {
        &mut self.nodes[node].config
    }

    /// Ends a node without warning.
    pub async fn kill(&mut self, node: usize) {
        let running = self.nodes[node].running.take();
        tokio::task::spawn_blocking(move || drop(running)).await.unwrap();
    }

    /// Stops a node as SIGTERM does.
    pub async fn stop(&mut self, node: usize) {
        let running = self.nodes[node].running.as_mut().unwrap();
        running.end.take().unwrap().send(()).unwrap();
        assert_eq!(self.ended(node).await, None);
    }

    /// Waits for a node to end by itself, and returns the fault that ended it.
    pub async fn ended(&mut self, node: usize) -> Option<Error> {
        let mut running = self.nodes[node].running.take().unwrap();
        let thread = running.thread.take().unwrap();
        let joined = tokio::time::timeout(WAIT_MAX, tokio::task::spawn_blocking(move || thread.join()));
        joined.await.unwrap().unwrap().unwrap()
    }

    /// Starts a node again from its folder, first killing it if it runs.
    pub async fn restart(&mut self, node: usize) {
        self.try_restart(node).await.unwrap();
    }

    /// The same, for a start that may be refused.
    pub async fn try_restart(&mut self, node: usize) -> Result<()> {
        self.kill(node).await;
        self.nodes[node].running = Some(Running::start(self.nodes[node].config.clone()).await?);
        Ok(())
    }

    /// Starts one more node, which joins by itself.
    pub async fn add_node(&mut self, labels: &[&str]) {
        let labels = labels.iter().map(|&label| label.into()).collect();
        self.add_node_with(NodeConfig { labels, ..self.next_config(free_address(), self.addresses()) }).await.unwrap();
    }

    /// Waits until just the running nodes are up, each in its latest incarnation, and no copy is pending.
    pub async fn settle(&self) {
        let (grid, running) = (self.grid(), self.nodes.iter().filter(|slot| slot.running.is_some()).count());
        let settled = async {
            // A node that has restarted is still up in the map, but has no lease until the map knows.
            let leased = |nodes: Vec<wasmgrid_client::NodeStatus>| {
                nodes.iter().flat_map(|node| &node.report).filter(|report| report.leased).count()
            };
            while grid.status().await.map_or(0, leased) != running {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            grid.settle(running, WAIT_MAX).await
        };
        tokio::time::timeout(2 * WAIT_MAX, settled).await.unwrap().unwrap();
    }

    async fn add_node_with(&mut self, config: NodeConfig) -> Result<()> {
        self.nodes.push(Slot { config, running: None });
        self.try_restart(self.nodes.len() - 1).await
    }

    fn next_config(&self, listen: String, join: Vec<String>) -> NodeConfig {
        let name = format!("n{}", self.nodes.len() + 1);
        let (data, credentials) = (self.folder.path().join(&name), self.credentials(Role::Node));
        NodeConfig {
            name,
            listen,
            advertise: None,
            join,
            data,
            credentials,
            labels: Vec::new(),
            zone: None,
            max_memory: None,
            metrics: None,
            postgres: None,
            io_threads: None,
        }
    }
}

impl Running {
    async fn start(config: NodeConfig) -> Result<Self> {
        let ((end, ended), (report, started)) = (oneshot::channel(), oneshot::channel());
        let life = async move {
            let node = Node::start(config).await;
            let _ = report.send(node.as_ref().map(drop).map_err(Error::clone));
            let node = node.ok()?;
            tokio::select! {
                error = node.failed() => return Some(error),
                planned = ended => if planned.is_ok() { node.stop().await },
            }
            None
        };
        let thread = std::thread::spawn(move || crate::runtime().unwrap().block_on(life));
        let running = Self { end: Some(end), thread: Some(thread) };
        started.await.unwrap().map(|()| running)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.end = None;
        self.thread.take().map(JoinHandle::join);
    }
}

/// A port that is free now. It is below those that the system hands out, so no client takes it meanwhile.
fn free_address() -> String {
    let address = || format!("127.0.0.1:{}", fastrand::u16(10_000..32_000));
    std::iter::repeat_with(address).take(1000).find(|address| UdpSocket::bind(address).is_ok()).unwrap()
}
