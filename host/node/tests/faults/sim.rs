//! A simulated cluster with its clients, and the things that can be done to it.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::Duration;

use tokio::sync::oneshot;
use wasmgrid_client::Grid;
use wasmgrid_cluster::storage::SimulatedDisk;
use wasmgrid_cluster::{Clock, Env};
use wasmgrid_model::Result;
use wasmgrid_net::{Credentials, Endpoint, Role};
use wasmgrid_node::{Node, NodeConfig};

use crate::network::{Host, Network, addresses, links_between};
use crate::process::{Outcome, Process};
use crate::{certificates, entropy, journal};

/// How far each process runs in its turn. A packet takes up to this long.
const TURN: Duration = Duration::from_millis(5);
/// How long a request, or the cluster's settling, may take before it counts as stuck.
const PATIENCE: Duration = Duration::from_secs(90);
/// How much faster or slower than true a clock may run. Leases allow for more.
const DRIFT_MAX: f64 = 0.03;
/// The wall clocks start at a time in 2030, and differ by up to this much.
const SKEW_MICROS_MAX: u64 = 2_000_000;
const WALL_START_MICROS: u64 = 1_900_000_000_000_000;
/// So small that a few dozen records call for a checkpoint.
const DISK_BYTES_CLAIMED: u64 = 128 << 10;

/// The clients' machines. Nodes have the numbers from 1.
pub const CLIENTS: [Host; 2] = [101, 102];

static CREDENTIALS: LazyLock<[Credentials; 2]> = LazyLock::new(|| certificates::issue([Role::Node, Role::Admin]));

pub struct Sim {
    pub seed: u64,
    pub random: fastrand::Rng,
    pub network: Network,
    pub now: Duration,
    jumping_clocks: bool,
    founders: Host,
    machines: BTreeMap<Host, Machine>,
    clients: BTreeMap<Host, Process>,
    grids: BTreeMap<Host, Grid>,
}

struct Machine {
    /// The `--join` list of its last start.
    seeds: Vec<String>,
    disk: SimulatedDisk,
    /// Whether it listens at its second address.
    moved: bool,
    /// How far its time of day is off at each start, unless that is left to chance.
    clock_error_micros: Option<i64>,
    running: Option<Running>,
    /// Whether it was told to leave, after which it may end by itself.
    dismissed: bool,
}

struct Running {
    process: Process,
    paused: bool,
    stop: Option<oneshot::Sender<()>>,
    exit: Outcome<Result<()>>,
}

pub fn name(node: Host) -> String {
    format!("n{node}")
}

pub fn host_named(name: &str) -> Host {
    name[1..].parse().unwrap()
}

impl Sim {
    /// A formed cluster.
    pub fn new(seed: u64, nodes: Host) -> Self {
        Self::with_clocks(seed, nodes, false)
    }

    /// The same, perhaps of nodes whose time of day jumps.
    pub fn with_clocks(seed: u64, nodes: Host, jumping_clocks: bool) -> Self {
        journal::begin();
        let mut random = fastrand::Rng::with_seed(seed);
        entropy::seed(seed);
        fastrand::seed(random.u64(..));
        let network = Network::new(random.u64(..));
        let (machines, grids, now) = Default::default();
        let clients = CLIENTS.map(|host| (host, Process::new(&format!("c{host}"), now, 1.0))).into();
        let mut sim = Self { seed, random, network, now, jumping_clocks, founders: nodes, machines, clients, grids };
        for _ in 0..nodes {
            sim.add_node();
        }
        for client in CLIENTS {
            let (socket, seeds) = (sim.network.bind(addresses(client)[0]), sim.seeds());
            // A client finds a founder at either address, as it would by a host name.
            let anywhere: Vec<_> = (1..=nodes).flat_map(addresses).map(|address| address.to_string()).collect();
            let connected = sim.clients[&client].spawn(async move {
                let endpoint = Endpoint::with_socket(socket, &CREDENTIALS[1], false)?;
                Grid::init_over(&endpoint, seeds).await?;
                Grid::over(&endpoint, anywhere).await
            });
            let grid = sim.wait(connected).expect("the cluster forms");
            sim.grids.insert(client, grid);
        }
        sim.settle();
        sim
    }

    /// The nodes that have not been told to leave, running or not.
    pub fn nodes(&self) -> Vec<Host> {
        self.machines.iter().filter(|(_, machine)| !machine.dismissed).map(|(&host, _)| host).collect()
    }

    /// Every machine but these.
    pub fn others(&self, side: &[Host]) -> Vec<Host> {
        self.machines.keys().copied().chain(CLIENTS).filter(|host| !side.contains(host)).collect()
    }

    pub fn is_running(&self, node: Host) -> bool {
        self.machines[&node].running.is_some()
    }

    pub fn disk(&self, node: Host) -> SimulatedDisk {
        self.machines[&node].disk.clone()
    }

    /// Starts a node with an empty disk.
    pub fn add_node(&mut self) -> Host {
        let node = self.machines.len() as Host + 1;
        let disk = SimulatedDisk::new(self.random.u64(..));
        disk.claim_size(DISK_BYTES_CLAIMED);
        self.machines.insert(
            node,
            Machine {
                disk,
                seeds: Vec::new(),
                moved: false,
                clock_error_micros: None,
                running: None,
                dismissed: false,
            },
        );
        self.start(node);
        node
    }

    /// Starts a node, unless it runs.
    pub fn start(&mut self, node: Host) {
        if self.is_running(node) {
            return;
        }
        self.note(format_args!("start n{node}"));
        self.machines.get_mut(&node).unwrap().seeds = self.seeds();
        let config = NodeConfig {
            zone: None,
            name: name(node),
            listen: self.address(node).to_string(),
            advertise: None,
            join: self.seeds(),
            data: "simulated".into(),
            credentials: CREDENTIALS[0].clone(),
            labels: Vec::new(),
            max_memory: Some(1 << 30),
            metrics: None,
            postgres: None,
            io_threads: None,
        };
        let error = self.machines[&node].clock_error_micros.unwrap_or(self.random.u64(..SKEW_MICROS_MAX) as i64);
        let wall = (WALL_START_MICROS + self.now.as_micros() as u64).saturating_add_signed(error);
        let process = Process::new(&config.name, self.now, 1.0 + DRIFT_MAX * (2.0 * self.random.f64() - 1.0));
        let (socket, volume) = (self.network.bind(self.address(node)), self.disk(node).mount());
        let (jump_every, jump_micros) = self.clock_jumps();
        let (stop, stopped) = oneshot::channel();
        let exit = process.spawn(async move {
            let endpoint = Endpoint::with_socket(socket, &config.credentials, true)?;
            let clock = Clock::simulated(wall).jumping(jump_every, jump_micros);
            let node = Node::start_on(config, endpoint, Env::new(volume, clock)).await?;
            tokio::select! {
                error = node.failed() => return Err(error),
                _ = stopped => {}
            }
            node.stop().await;
            Ok(())
        });
        self.machine(node).running = Some(Running { process, paused: false, stop: Some(stop), exit });
    }

    /// Ends a node's process at once. What it wrote stays.
    pub fn kill(&mut self, node: Host) {
        self.note(format_args!("kill n{node}"));
        self.network.unplug(node);
        self.disk(node).unmount();
        self.machine(node).running = None;
    }

    /// Cuts a node's power, which loses some of what it had not synced.
    pub fn crash(&mut self, node: Host) {
        self.kill(node);
        self.note(format_args!("cut the power of n{node}"));
        self.disk(node).cut_power();
    }

    /// Asks a node to hand over and end, as SIGTERM does.
    pub fn stop(&mut self, node: Host) {
        self.note(format_args!("stop n{node}"));
        self.machine(node).running.iter_mut().for_each(|running| running.stop = None);
    }

    /// Gives a node another address, from its next start. Nodes that start later have that in their `--join`.
    pub fn change_address(&mut self, node: Host) {
        self.machine(node).moved ^= true;
        self.note(format_args!("n{node} moves to {}", self.address(node)));
    }

    /// Cuts the power of all nodes, and starts them again with their clocks this many seconds off.
    pub fn restart_with_clocks(&mut self, errors: &[i64]) {
        self.nodes().into_iter().for_each(|node| self.crash(node));
        for (node, seconds) in self.nodes().into_iter().zip(errors) {
            self.machine(node).clock_error_micros = Some(seconds * 1_000_000);
            self.start(node);
        }
        self.settle();
    }

    pub fn set_paused(&mut self, node: Host, paused: bool) {
        self.note(format_args!("{} n{node}", if paused { "pause" } else { "resume" }));
        self.machine(node).running.iter_mut().for_each(|running| running.paused = paused);
    }

    /// Cuts these machines off from all others, and returns the links to mend.
    pub fn isolate(&mut self, side: &[Host]) -> Vec<(Host, Host)> {
        self.note(format_args!("isolate {side:?}"));
        let links = links_between(side, &self.others(side));
        self.network.cut(&links);
        links
    }

    /// Begins to remove a node, and keeps asking until it has left.
    pub fn dismiss(&mut self, node: Host) -> Outcome<()> {
        self.note(format_args!("remove n{node}"));
        self.machine(node).dismissed = true;
        self.spawn(CLIENTS[0], move |grid| async move {
            while grid.map().member_named(&name(node)).is_ok() {
                if let Err(error) = grid.remove_node(&name(node)).await {
                    journal::note(error);
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
            }
        })
    }

    /// Waits until every node that runs is up, and every copy is where it is wanted.
    pub fn settle(&mut self) {
        let up = self.nodes().into_iter().filter(|&node| self.is_running(node)).count();
        if let Err(error) = self.run(move |grid| async move { grid.settle(up, PATIENCE / 2).await }) {
            panic!("{error}\n{}", self.describe_map());
        }
    }

    /// The node that leads Raft.
    pub fn leader(&mut self) -> Host {
        let status = self.run(|grid| async move { grid.status().await }).unwrap();
        let leader = status.iter().find(|node| node.report.as_ref().is_some_and(|report| report.leader));
        host_named(&leader.expect("a leader").member.name)
    }

    pub fn grid(&self, client: Host) -> Grid {
        self.grids[&client].clone()
    }

    /// Starts a task on a client.
    pub fn spawn<F>(&self, client: Host, task: impl FnOnce(Grid) -> F) -> Outcome<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.clients[&client].spawn(task(self.grid(client)))
    }

    /// Runs a task on the first client, to its end.
    pub fn run<F: Future<Output: Send> + Send + 'static>(&mut self, task: impl FnOnce(Grid) -> F) -> F::Output {
        let outcome = self.spawn(CLIENTS[0], task);
        self.wait(outcome)
    }

    pub fn wait<T>(&mut self, mut outcome: Outcome<T>) -> T {
        let mut result = None;
        self.pass_until(|_| {
            result = outcome.try_recv().ok();
            result.is_some()
        });
        result.unwrap()
    }

    pub fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.step();
        }
    }

    pub fn pass_until(&mut self, mut done: impl FnMut(&Self) -> bool) {
        let end = self.now + PATIENCE;
        while !done(self) {
            assert!(self.now < end, "nothing came of waiting {PATIENCE:?}\n{}", self.describe_map());
            self.step();
        }
    }

    pub fn note(&self, line: impl Display) {
        journal::turn("==", self.now);
        journal::note(line);
    }

    /// Tells two runs apart that differ in any packet, request, answer, fault or log line.
    pub fn digest(&self) -> u64 {
        let mut digest = DefaultHasher::new();
        (self.network.digest(), journal::text()).hash(&mut digest);
        digest.finish()
    }

    fn step(&mut self) {
        let (from, to) = (self.now, self.now + TURN);
        self.network.advance(from);
        self.clients.values_mut().for_each(|client| client.take_turn(from, to));
        let mut ended = Vec::new();
        for (&node, machine) in &mut self.machines {
            let Some(running) = machine.running.as_mut().filter(|running| !running.paused) else { continue };
            running.process.take_turn(from, to);
            match running.exit.try_recv() {
                _ if machine.disk.is_failing() => ended.push((node, true)),
                Ok(Err(error)) if !machine.dismissed => panic!("n{node} ended: {error}"),
                Ok(_) => ended.push((node, false)),
                Err(_) => {}
            }
        }
        self.now = to;
        assert!(!journal::has_panicked(), "a task panicked");
        for (node, power_cut) in ended {
            if power_cut { self.crash(node) } else { self.kill(node) }
        }
    }

    /// How often, and how far, a starting node's time of day is to jump away and back.
    fn clock_jumps(&mut self) -> (Duration, i64) {
        let seconds = if self.jumping_clocks { self.random.choice([0, 5, 600, 3 * 86_400]).unwrap() } else { 0 };
        (Duration::from_millis(self.random.u64(500..6000)), seconds * [-1_000_000, 1_000_000][self.random.usize(..2)])
    }

    fn machine(&mut self, node: Host) -> &mut Machine {
        self.machines.get_mut(&node).unwrap()
    }

    fn address(&self, node: Host) -> SocketAddr {
        addresses(node)[usize::from(self.machines.get(&node).is_some_and(|machine| machine.moved))]
    }

    /// Whether every address in a node's `--join` list has been left since it started.
    pub fn has_only_dead_seeds(&self, node: Host) -> bool {
        self.seeds().iter().all(|seed| !self.machines[&node].seeds.contains(seed))
    }

    fn seeds(&self) -> Vec<String> {
        (1..=self.founders).map(|node| self.address(node).to_string()).collect()
    }

    fn describe_map(&self) -> String {
        let Some(map) = self.grids.get(&CLIENTS[0]).map(Grid::map) else { return String::new() };
        let names = |nodes: &[_]| nodes.iter().map(|&node| map.name_of(node)).collect::<Vec<_>>().join(" ");
        let partitions = map.assignments().map(|(at, owners)| {
            let (in_sync, wanted) = (names(&owners.in_sync), names(&owners.wanted));
            format!("{}: epoch {}, in sync [{in_sync}], wanted [{wanted}]\n", map.describe(at), owners.epoch)
        });
        map.members.values().map(|member| format!("{member:?}\n")).chain(partitions).collect()
    }
}

impl Drop for Sim {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}\nseed {} failed", journal::text(), self.seed);
        } else if std::env::var_os("WASMGRID_LOG").is_some() {
            eprintln!("{}", journal::text());
        }
        for host in self.others(&[]) {
            self.network.unplug(host);
        }
        self.machines.values().for_each(|machine| machine.disk.unmount());
    }
}
