//! Forming a cluster, joining one, and rejoining after a restart.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use openraft::BasicNode;
use tokio::time::{sleep, timeout};
use wasmgrid_model::{Error, NodeId, PartitionId, Result, Retry};
use wasmgrid_net::Target;
use wasmgrid_net::message::{PeerRequest, PeerResponse, unexpected};

use super::Membership;
use super::command::Command;
use super::propose::PROPOSE_TIME_MAX;
use crate::peer::ask;
use crate::storage::{Identity, Urgency};

const HELLO_TIME_MAX: Duration = Duration::from_secs(3);
const LOOK_INTERVAL: Duration = Duration::from_millis(250);
const FORM_TIME_MAX: Duration = Duration::from_secs(8);

/// A node of the `--join` list.
struct Seed<'a> {
    address: &'a str,
    node: NodeId,
    name: String,
    cluster: Option<u64>,
}

impl Membership {
    /// Forms the cluster from the `--join` nodes, unless one of them is in a cluster already.
    pub async fn init(&self) -> Result<()> {
        let mut founders = vec![self.id()];
        if !self.0.bound.initialized() {
            let seeds = self.greet().collect::<Vec<_>>().await.into_iter().collect::<Result<Vec<_>>>();
            let mut seeds = seeds.map_err(|error| error.context("every node in --join must be running for `init`"))?;
            seeds.sort_by(|a, b| (&a.name, a.node).cmp(&(&b.name, b.node)));
            if seeds.iter().all(|seed| seed.cluster.is_none()) {
                self.found_on_first(&seeds).await?;
                founders.extend(seeds.iter().map(|seed| seed.node));
            }
            self.0.nudge.notify_one();
        }
        let formed = async {
            while !(self.is_leased() && founders.iter().all(|&node| self.map().is_up(node)) && self.has_its_voters()) {
                sleep(Duration::from_millis(2)).await;
            }
        };
        let stuck = "the cluster has not finished forming; see `wasmgrid status` and the nodes' logs";
        timeout(FORM_TIME_MAX, formed).await.map_err(|_| Error::transient(stuck))
    }

    /// Every node picks the same founder, so two `init`s cannot make two clusters.
    async fn found_on_first(&self, seeds: &[Seed<'_>]) -> Result<()> {
        if let Some([a, b]) = seeds.array_windows().find(|[a, b]| a.name == b.name && a.node != b.node) {
            let (name, first, second) = (&a.name, a.address, b.address);
            return Err(Error::refused(format!(
                "the nodes at {first} and {second} are both named `{name}`; rename one"
            )));
        }
        let Some(first) = seeds.first() else { return self.found().await };
        let tell = |seed: &Seed<'_>, request| {
            let (pool, address, node) = (self.0.control_pool.clone(), seed.address.to_owned(), seed.node);
            async move { ask(&pool, Target { node, ..Target::seed(&address) }, request, HELLO_TIME_MAX).await }
        };
        tell(first, PeerRequest::Found).await?;
        futures::future::join_all(seeds.iter().map(|seed| tell(seed, PeerRequest::Ping))).await;
        Ok(())
    }

    /// A cluster's id is its founder's, so a founder that crashes here knows to carry on.
    pub(super) async fn found(&self) -> Result<()> {
        self.bind(self.id().0).await
    }

    /// Joins or rejoins. From then on the map knows of this start, and that the node has lost the copies in `lost`,
    /// or with `None` all.
    pub(crate) async fn enter(&self, lost: Option<Vec<PartitionId>>) -> Result<()> {
        let cluster = tokio::select! {
            biased;
            cluster = self.0.bound.wait() => *cluster,
            cluster = self.look_for_cluster() => self.bind(cluster).await.map(|()| cluster)?,
        };
        let me = &self.0.me;
        if cluster == me.id.0 && self.0.raft.is_initialized().await.is_ok_and(|initialized| !initialized) {
            let started = self.0.raft.initialize(BTreeMap::from([(me.id.0, BasicNode::new(&me.address))])).await;
            started.map_err(|error| Error::unavailable(format!("cannot found the cluster: {error}")))?;
        }
        if !self.map().members.contains_key(&me.id) {
            self.insist(Command::Join(me.clone())).await?;
        }
        self.insist(Command::Restart { member: me.clone(), lost }).await
    }

    /// Proposes until there is a majority to answer.
    async fn insist(&self, command: Command) -> Result<()> {
        loop {
            match self.propose(command.clone(), PROPOSE_TIME_MAX).await {
                Err(error) if error.retry() == Retry::Soon => tracing::warn!("waiting to join the cluster: {error}"),
                outcome => return outcome.map(drop),
            }
        }
    }

    async fn look_for_cluster(&self) -> u64 {
        tracing::info!(node = self.name(), "looking for its cluster; run `wasmgrid init` once to form a new one");
        loop {
            let round = async {
                let mut seeds = self.greet();
                while let Some(seed) = seeds.next().await {
                    if let Ok(Seed { cluster: Some(cluster), .. }) = seed {
                        return cluster;
                    }
                }
                std::future::pending().await
            };
            tokio::select! {
                cluster = round => return cluster,
                _ = timeout(LOOK_INTERVAL, self.0.nudge.notified()) => {}
            }
        }
    }

    /// Returns only if the folder is of one cluster and the `--join` nodes are all of another.
    pub(crate) async fn foreign_seeds(&self) -> Error {
        let ours = *self.0.bound.wait().await;
        let seeds = self.greet().collect::<Vec<_>>().await;
        let bound: Vec<&Seed<'_>> =
            seeds.iter().flatten().filter(|seed| seed.node != self.id() && seed.cluster.is_some()).collect();
        match bound.first() {
            Some(other) if bound.iter().all(|seed| seed.cluster != Some(ours)) => Error::refused(format!(
                "the data folder {} belongs to another cluster than the node at {}; correct --join, or start with an empty folder",
                self.0.env.volume.path("").display(),
                other.address
            )),
            _ => std::future::pending().await,
        }
    }

    fn greet(&self) -> FuturesUnordered<impl Future<Output = Result<Seed<'_>>>> {
        self.0.seeds.iter().map(|address| self.hello(address)).collect()
    }

    async fn hello<'a>(&self, address: &'a str) -> Result<Seed<'a>> {
        match ask(&self.0.control_pool, Target::seed(address), PeerRequest::Hello, HELLO_TIME_MAX).await? {
            Some(PeerResponse::Hello { node, name, cluster }) => Ok(Seed { address, node, name, cluster }),
            _ => Err(unexpected()),
        }
    }

    async fn bind(&self, cluster: u64) -> Result<()> {
        let mut identity = self.0.identity.lock().await;
        if *identity.cluster.get_or_insert(cluster) != cluster {
            return Err(Error::refused(format!("node `{}` has joined another cluster", self.name())));
        }
        self.save(identity.clone()).await?;
        let _ = self.0.bound.set(cluster);
        Ok(())
    }

    /// Keeps the cluster's version in the first file that a node reads, so that an earlier release stops there.
    pub(super) async fn note_versions(self) {
        let (mut maps, mut noted) = (self.watch_applied(), self.0.identity.lock().await.version);
        while let Ok(version) = maps.wait_for(|map| map.version > noted).await.map(|map| map.version) {
            tracing::info!(version, "every node has this version");
            let mut identity = self.0.identity.lock().await;
            (identity.version, noted) = (version, version);
            if let Err(error) = self.save(identity.clone()).await {
                tracing::warn!("the cluster's version will be noted at the next start: {error}");
            }
        }
    }

    async fn save(&self, identity: Identity) -> Result<()> {
        let volume = self.0.env.volume.clone();
        self.0.env.run(Urgency::Now, move || identity.save(&*volume)).await
    }
}
