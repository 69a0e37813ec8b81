//! Who is in the cluster and who owns what: Raft, the map, leases, and forming. It knows nothing of rows.

mod addresses;
mod admin;
mod command;
mod decide;
mod forming;
mod identities;
mod leader;
mod lease;
mod patience;
mod propose;
mod published;
mod raft;
mod recent;
mod time;
mod voters;

use std::sync::Arc;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use tokio::sync::{Notify, SetOnce, watch};
use tokio::time::timeout;
use wasmgrid_model::{ClusterMap, Error, MapUpdate, Member, NodeId, Result, VERSION, check_version};
use wasmgrid_net::message::{PeerRequest, PeerResponse, Response, unexpected};
use wasmgrid_net::{Endpoint, Pool, Reply};

use self::addresses::Addresses;
pub(crate) use self::command::{Command, Owners};
use self::command::{next_incarnation, was_removed};
use self::decide::Agenda;
use self::leader::Silences;
use self::lease::Lease;
use self::patience::with_signs_of_life;
pub(crate) use self::propose::PROPOSE_TIME_MAX;
use self::published::Published;
use self::raft::{Raft, Started};
use self::recent::Recent;
use self::time::{Clocks, Time};
use crate::storage::{Identity, Urgency};
use crate::{Clock, Env};

/// How long each step of a planned stop may take before the node goes on without it.
const HANDOVER_TIME_MAX: Duration = Duration::from_secs(10);
pub(crate) const STOP_STEP_TIME_MAX: Duration = Duration::from_secs(2);

/// This node as a member of its cluster. Clones are handles to the same.
#[derive(Clone)]
pub struct Membership(Arc<Parts>);

struct Parts {
    me: Member,
    seeds: Vec<String>,
    env: Env,
    identity: tokio::sync::Mutex<Identity>,
    /// The cluster that the folder belongs to.
    bound: SetOnce<u64>,
    /// Tells a node that is not bound to look again.
    nudge: Notify,
    /// For Raft and leases alone, so that rows never delay a heartbeat.
    control_pool: Pool,
    pool: Pool,
    raft: Raft,
    /// Whether Raft is storing a vote.
    voting: watch::Receiver<bool>,
    addresses: Addresses,
    /// The map as Raft has applied it, which a leader goes by.
    committed: watch::Receiver<Arc<ClusterMap>>,
    /// The map once it is also on this node's disk, which the copies go by.
    stored: watch::Receiver<Arc<ClusterMap>>,
    /// The map as the copies have taken it up, which is the one that requests go by.
    maps: Published,
    recent: Recent,
    agenda: Agenda,
    lease: Lease,
    silences: parking_lot::Mutex<Silences>,
    time: Time,
    clocks: parking_lot::Mutex<Clocks>,
    identities: identities::Supply,
}

impl Membership {
    /// Reads who this node is, and starts Raft. `pool` is for the calls that it coordinates.
    pub(crate) async fn start(
        mut me: Member,
        seeds: Vec<String>,
        endpoint: &Endpoint,
        pool: Pool,
        env: Env,
    ) -> Result<Self> {
        me.check()?;
        let identity = next_identity(&env, &me.name).await?;
        (me.id, me.incarnation, me.version) = (identity.node, identity.incarnation, VERSION);
        let (fresh, control_pool) = (identity.cluster.is_none(), Pool::control(endpoint));
        let Started { raft, committed, stored, recent, voting, addresses } =
            raft::start(&me, &env, fresh, control_pool.clone()).await?;
        let map = stored.borrow().clone();
        Ok(Self(Arc::new(Parts {
            me,
            seeds,
            env,
            bound: SetOnce::new_with(identity.cluster),
            identity: identity.into(),
            nudge: Notify::new(),
            control_pool,
            pool,
            raft,
            voting,
            addresses,
            committed,
            stored,
            maps: Published::new(map, endpoint.io_threads().len()),
            recent,
            agenda: Agenda::default(),
            lease: Lease::default(),
            silences: Default::default(),
            time: Time::default(),
            clocks: Default::default(),
            identities: Default::default(),
        })))
    }

    /// Starts the work that it does whenever it leads Raft, or cannot find the leader.
    pub(crate) fn spawn_duties(&self) {
        let vital = &self.0.env.vital;
        vital.spawn("deciding changes", self.clone().keep_deciding());
        vital.spawn("noting the version", self.clone().note_versions());
        vital.spawn("watching for silent nodes", self.clone().watch_silences());
        vital.spawn("choosing the voters", self.clone().keep_voters());
        vital.spawn("exchanging addresses", self.clone().exchange_addresses());
    }

    pub(crate) fn id(&self) -> NodeId {
        self.0.me.id
    }

    pub(crate) fn name(&self) -> &str {
        &self.0.me.name
    }

    /// Whether the folder belongs to a cluster.
    pub(crate) fn is_bound(&self) -> bool {
        self.0.bound.initialized()
    }

    /// The map that requests go by.
    pub(crate) fn map(&self) -> Arc<ClusterMap> {
        self.0.maps.get()
    }

    pub(crate) fn watch_map(&self) -> watch::Receiver<Arc<ClusterMap>> {
        self.0.maps.subscribe()
    }

    /// What brings a client's map with the index `known` up to `map`, if that is newer.
    pub fn update(&self, known: u64, map: &ClusterMap) -> Option<MapUpdate> {
        self.0.recent.update(known, map)
    }

    /// Returns once the map is this new.
    pub(crate) async fn reach(&self, index: u64) {
        let _ = self.watch_map().wait_for(|map| map.index >= index).await;
    }

    /// The map as Raft has applied and stored it, which the copies may not have taken up yet.
    pub(crate) fn applied(&self) -> Arc<ClusterMap> {
        self.0.stored.borrow().clone()
    }

    pub(crate) fn watch_applied(&self) -> watch::Receiver<Arc<ClusterMap>> {
        self.0.stored.clone()
    }

    /// Lets requests go by an applied map, now that the copies have taken it up.
    pub(crate) fn publish(&self, map: Arc<ClusterMap>) {
        if map.removed.contains(&self.id()) {
            self.fail(was_removed());
        }
        self.0.maps.set(map);
    }

    /// Answers another node's request about membership.
    pub(crate) async fn answer(&self, request: PeerRequest, reply: &Reply) -> Result<Response> {
        Ok(match request {
            PeerRequest::Hello => {
                PeerResponse::Hello { node: self.id(), name: self.name().into(), cluster: self.0.bound.get().copied() }
                    .into()
            }
            PeerRequest::Addresses { cluster, known } => {
                PeerResponse::Addresses(self.serve_addresses(cluster, known)?).into()
            }
            PeerRequest::Found => self.found().await.map(|()| Response::Done)?,
            PeerRequest::Ping => {
                self.0.nudge.notify_one();
                Response::Done
            }
            PeerRequest::Raft(message) => {
                let voting = *self.0.voting.borrow();
                let answer = Box::pin(raft::network::serve(&self.0.raft, voting, &message));
                PeerResponse::Raft(with_signs_of_life(reply, answer).await?).into()
            }
            PeerRequest::Propose { command, forward } => {
                let index = Box::pin(self.serve_proposal(&command, forward));
                PeerResponse::Applied(with_signs_of_life(reply, index).await?).into()
            }
            PeerRequest::Renew(renewal) => PeerResponse::Lease(self.grant(renewal).await?).into(),
            _ => return Err(unexpected()),
        })
    }

    /// Ends the node, with this cause.
    pub(crate) fn fail(&self, error: Error) {
        self.0.env.vital.fail(error);
    }

    /// Returns when the node has met a fault that it cannot go on from.
    pub(crate) async fn failed(&self) -> Error {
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
            biased;
            error = self.0.env.vital.failed() => error,
            error = raft_stopped => error,
        }
    }

    /// Gives away the primaries that another node can take, and the lead of Raft.
    pub(crate) async fn hand_over(&self) {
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
    pub(crate) async fn stop(&self) {
        let (node, incarnation) = (self.id(), self.0.me.incarnation);
        if self.give_up_lease() {
            let _ = self.propose(Command::Stop { node, incarnation }, STOP_STEP_TIME_MAX).await;
        }
    }

    fn check_cluster(&self, cluster: u64) -> Result<()> {
        if self.0.bound.get() == Some(&cluster) {
            return Ok(());
        }
        Err(Error::transient(format!("node `{}` is not in that cluster", self.name())))
    }

    fn clock(&self) -> Clock {
        self.0.env.clock
    }
}

/// Loads or makes the folder's identity, and counts this start in it.
async fn next_identity(env: &Env, name: &str) -> Result<Identity> {
    let (volume, name, new_id) = (env.volume.clone(), name.to_owned(), NodeId(fastrand::u64(1..)));
    let salt = fastrand::u32(..);
    let work = move || {
        let new = || Identity { node: new_id, name: name.clone(), cluster: None, incarnation: 0, version: 0 };
        let mut identity = Identity::load(&*volume)?.unwrap_or_else(new);
        check_version(VERSION, identity.version)?;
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
