//! One node's share of the cluster: its parts, and how it starts and stops.

use std::sync::Arc;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use tokio::sync::{Notify, SetOnce, watch};
use tokio::time::timeout;
use wasmgrid_model::{ClusterMap, Error, Member, Memory, NodeId, Result};
use wasmgrid_net::{Endpoint, Pool};

use crate::command::{Command, next_incarnation};
use crate::copies::Copies;
use crate::disk::{Disk, Identity, Urgency};
use crate::leader::Office;
use crate::lease::Lease;
use crate::raft::{self, Raft};
use crate::{Clock, Env};

/// How long each step of a planned stop may take before the node goes on without it.
const HANDOVER_TIME_MAX: Duration = Duration::from_secs(10);
const STOP_STEP_TIME_MAX: Duration = Duration::from_secs(2);

/// What a node is told about itself.
pub struct ClusterConfig {
    /// Its name.
    pub name: String,
    /// Where others reach it.
    pub address: String,
    /// Its labels.
    pub labels: Vec<String>,
    /// The nodes that form the cluster, or through which it joins.
    pub join: Vec<String>,
    /// Its memory budget.
    pub memory: Memory,
}

/// One node's share of the cluster. Clones are handles to the same.
#[derive(Clone)]
pub struct Cluster(pub(crate) Arc<Parts>);

pub(crate) struct Parts {
    pub me: Member,
    pub seeds: Vec<String>,
    pub env: Env,
    pub memory: Memory,
    pub identity: tokio::sync::Mutex<Identity>,
    /// The cluster that the folder belongs to.
    pub bound: SetOnce<u64>,
    /// Tells a node that is not bound to look again.
    pub nudge: Notify,
    /// Each kind of traffic has its own connections, so that rows never delay a heartbeat.
    pub control_pool: Pool,
    pub replication_pool: Pool,
    pub pool: Pool,
    pub raft: Raft,
    /// The map as Raft has applied it.
    pub applied: watch::Receiver<Arc<ClusterMap>>,
    /// The map as the copies have taken it up, which is the one that requests go by.
    pub maps: watch::Sender<Arc<ClusterMap>>,
    pub disk: Disk,
    pub copies: Copies,
    pub lease: Lease,
    pub office: parking_lot::Mutex<Office>,
    pub failure: SetOnce<Error>,
}

impl Cluster {
    /// Reads the folder and starts taking part. It serves once it has joined and holds a lease.
    pub async fn start(config: ClusterConfig, endpoint: &Endpoint, env: Env) -> Result<Self> {
        let ClusterConfig { name, address, labels, join, memory } = config;
        let mut me = Member { name, address, labels, ..Member::default() };
        me.check()?;
        let identity = next_identity(&env, &me.name).await?;
        (me.id, me.incarnation) = (identity.node, identity.incarnation);
        let (fresh, control_pool) = (identity.cluster.is_none(), Pool::new(endpoint));
        let (raft, applied) = raft::start(me.id, env.volume.clone(), fresh, control_pool.clone()).await?;
        let map = applied.borrow().clone();
        let (disk, recovery) = Disk::open(env.volume.clone(), &map, &memory, fresh).await?;
        let cluster = Self(Arc::new(Parts {
            me,
            seeds: join,
            env,
            memory,
            bound: SetOnce::new_with(identity.cluster),
            identity: identity.into(),
            nudge: Notify::new(),
            control_pool,
            replication_pool: Pool::new(endpoint),
            pool: Pool::new(endpoint),
            raft,
            applied,
            maps: watch::Sender::new(map),
            disk,
            copies: Copies::default(),
            lease: Lease::default(),
            office: Default::default(),
            failure: SetOnce::new(),
        }));
        cluster.adopt(recovery.copies);
        tokio::spawn(cluster.clone().follow_map());
        tokio::spawn(cluster.clone().watch_silences());
        tokio::spawn(cluster.clone().keep_voters());
        tokio::spawn(cluster.clone().take_part(recovery.damaged, recovery.log_lost));
        Ok(cluster)
    }

    /// This node's id.
    pub fn id(&self) -> NodeId {
        self.0.me.id
    }

    /// This node's name.
    pub fn name(&self) -> &str {
        &self.0.me.name
    }

    /// The map.
    pub fn map(&self) -> Arc<ClusterMap> {
        self.0.maps.borrow().clone()
    }

    /// The map, as it changes.
    pub fn watch_map(&self) -> watch::Receiver<Arc<ClusterMap>> {
        self.0.maps.subscribe()
    }

    /// Connections for calls that this node coordinates.
    pub fn pool(&self) -> &Pool {
        &self.0.pool
    }

    /// This node's memory budget.
    pub fn memory(&self) -> &Memory {
        &self.0.memory
    }

    /// This node's clock.
    pub fn clock(&self) -> Clock {
        self.0.env.clock
    }

    /// Returns when the node has met a fault that it cannot go on from.
    pub async fn failed(&self) -> Error {
        let raft_stopped = async {
            let mut metrics = self.0.raft.server_metrics();
            while metrics.changed().await.is_ok() {}
            let state = self.0.raft.metrics().borrow_watched().running_state.clone();
            Error::unavailable(format!(
                "Raft has stopped: {}",
                state.err().map_or(String::new(), |error| error.to_string())
            ))
        };
        tokio::select! {
            error = self.0.failure.wait() => error.clone(),
            error = self.0.disk.failed() => error,
            error = raft_stopped => error,
        }
    }

    /// Gives away the primaries that another node can take, and the lead of Raft.
    pub async fn hand_over(&self) {
        let (node, incarnation) = (self.id(), self.0.me.incarnation);
        if !self.is_leased() || self.propose(Command::Drain { node, incarnation }, STOP_STEP_TIME_MAX).await.is_err() {
            return;
        }
        let mut maps = self.watch_map();
        let handed_over = maps.wait_for(|map| {
            let can_lead = |other: &NodeId| map.is_up(*other) && !map.members[other].draining;
            !map.assignments()
                .any(|(_, owners)| owners.primary() == Some(node) && owners.backups().iter().any(can_lead))
        });
        let _ = timeout(HANDOVER_TIME_MAX, handed_over).await;
        let _ = timeout(STOP_STEP_TIME_MAX, self.pass_raft_lead()).await;
    }

    /// Stops serving, and says so, which spares the others waiting for its lease to run out.
    pub async fn stop(&self) {
        let (node, incarnation) = (self.id(), self.0.me.incarnation);
        if self.give_up_lease() {
            let _ = self.propose(Command::Stop { node, incarnation }, STOP_STEP_TIME_MAX).await;
        }
        let _ = timeout(STOP_STEP_TIME_MAX, self.0.disk.close()).await;
    }

    pub(crate) fn fail(&self, error: Error) {
        let _ = self.0.failure.set(error);
    }

    /// Returns once the map is this new.
    pub(crate) async fn reach(&self, index: u64) {
        let _ = self.watch_map().wait_for(|map| map.index >= index).await;
    }
}

/// Loads or makes the folder's identity, and counts this start in it.
async fn next_identity(env: &Env, name: &str) -> Result<Identity> {
    let (volume, name, new_id) = (env.volume.clone(), name.to_owned(), NodeId(fastrand::u64(1..)));
    let salt = fastrand::u32(..);
    let work = move || {
        let new = || Identity { node: new_id, name: name.clone(), cluster: None, incarnation: 0 };
        let mut identity = Identity::load(&*volume)?.unwrap_or_else(new);
        if identity.name != name && identity.cluster.is_some() {
            return Err(Error::refused(format!(
                "the data folder {} belongs to node `{}`; start it under that name, or give `{name}` its own folder",
                volume.path("").display(),
                identity.name
            )));
        }
        (identity.name, identity.incarnation) = (name, next_incarnation(identity.incarnation, salt));
        identity.save(&*volume).map(|()| identity)
    };
    env.run(Urgency::Now, work).await
}
