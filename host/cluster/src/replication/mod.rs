//! The copies of partitions on this node: reads, writes, backups and transfers. It goes by the map and the lease of
//! [`Membership`], and keeps what must last in a [`Disk`].

mod copies;
mod defaults;
mod driver;
mod eviction;
mod expiry;
mod feed;
mod guarded;
mod holds;
mod lanes;
mod links;
mod loads;
mod puts;
mod reads;
mod replica;
mod snapshots;
mod steering;
mod sweeper;
mod syncs;
mod transactions;
mod transfer;
mod triggers;
mod upkeep;
mod writes;

use std::sync::Arc;

use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use wasmgrid_model::{ClusterMap, LogicalClock, Memory, NodeId};
use wasmgrid_net::message::PeerRequest;
use wasmgrid_net::{Endpoint, Pool, Reply};

use self::copies::Copies;
use self::eviction::Pressure;
use self::expiry::Told;
pub use self::feed::Feed;
use self::holds::Holds;
use self::lanes::Lane;
pub use self::replica::Chore;
pub use self::snapshots::{Pinned, Wanted};
use self::sweeper::Removed;
pub use self::transactions::{Binding, Bound, Editing, Participant};
pub use self::triggers::Agenda;
pub use self::writes::{Begun, Turn};
use crate::storage::{Disk, Recovered};
use crate::{Clock, Env, Membership};

/// The copies on this node. Clones are handles to the same.
#[derive(Clone)]
pub(crate) struct Replication(Arc<Parts>);

struct Parts {
    membership: Membership,
    env: Env,
    memory: Memory,
    disk: Disk,
    lanes: Vec<Lane>,
    pool: Pool,
    copies: Copies,
    holds: Holds,
    told: Told,
    removed: Removed,
    pressure: Pressure,
    /// Told when a transaction comes to wait for a younger one.
    spared: Notify,
    /// Ends the readers' holds.
    stopping: CancellationToken,
}

impl Replication {
    /// Takes over the copies that the disk held. They take no part until [`Replication::activate`].
    pub fn start(
        membership: Membership,
        (disk, recovered): (Disk, Vec<Recovered>),
        endpoint: &Endpoint,
        pool: Pool,
        memory: Memory,
        env: Env,
    ) -> Self {
        let (lanes, copies) = (Pool::for_each_thread(endpoint).into_iter().map(Lane::new).collect(), Copies::default());
        let (holds, stopping) = (Holds::new(endpoint.logical_clock()), CancellationToken::new());
        let (told, removed, pressure) = Default::default();
        let replication = Self(Arc::new(Parts {
            membership,
            env,
            memory,
            disk,
            lanes,
            pool,
            copies,
            holds,
            told,
            removed,
            pressure,
            spared: Notify::new(),
            stopping,
        }));
        replication.adopt(recovered);
        replication.start_lanes();
        replication.spawn_in(0, "following the map", replication.clone().follow_map());
        replication
    }

    /// Starts the work of an owner, now that the map knows of this start.
    pub fn activate(&self) {
        self.activate_copies();
        self.spawn_in(0, "keeping the partitions' owners in step", self.clone().steer_primaries());
        self.spawn_in(0, "compacting", self.clone().keep_up());
        self.spawn_in(0, "removing expired rows", self.clone().sweep_expired());
        self.spawn_in(0, "evicting", self.clone().evict());
        self.spawn_in(0, "writing checkpoints", self.clone().write_checkpoints());
        self.spawn_in(0, "trimming the kept changes", self.clone().trim_changes());
        self.spawn_in(0, "fetching copies", self.clone().fetch_copies());
    }

    /// Serves another node's request without blocking, or hands it back if it is not about copies.
    pub fn serve(&self, request: PeerRequest, reply: Reply) -> Option<(PeerRequest, Reply)> {
        match request {
            // Here and not in a task, because entries must be taken in the order that they came.
            PeerRequest::Replicate(appends) => self.serve_replicate(appends, reply),
            PeerRequest::Compare { copies, spare_bytes } => reply.finish(Ok(self.serve_compare(copies, spare_bytes))),
            PeerRequest::Fetch(joinings) => drop(tokio::spawn(self.clone().serve_fetch(joinings, reply))),
            PeerRequest::Follow(copies) => reply.finish(Ok(self.serve_follow(copies))),
            PeerRequest::CommitPoint(at, stamp, time) => {
                let replication = self.clone();
                tokio::spawn(async move { reply.finish(replication.commit_point(at, stamp, time).await) });
            }
            PeerRequest::Staged(id, at) => {
                let replication = self.clone();
                tokio::spawn(async move { reply.finish(Participant(&replication).serve_staged(id, at).await) });
            }
            other => return Some((other, reply)),
        }
        None
    }

    fn id(&self) -> NodeId {
        self.0.membership.id()
    }

    fn map(&self) -> Arc<ClusterMap> {
        self.0.membership.map()
    }

    fn memory(&self) -> &Memory {
        &self.0.memory
    }

    fn logical_clock(&self) -> &LogicalClock {
        self.0.holds.clock()
    }

    fn clock(&self) -> Clock {
        self.0.env.clock
    }
}
