//! One node's share of the cluster: it starts and stops the three parts, and passes each call to its part.

use std::sync::Arc;

use tokio::sync::watch;
use tokio::time::timeout;
use wasmgrid_model::{
    CacheId, Change, ClusterMap, Error, GroupId, Guard, Member, Memory, NodeId, PackedRow, PartitionId, Result,
    SealedRows, Stamp, WriteId,
};
use wasmgrid_net::message::{AsOf, Backlog, CopyReport, Hold, OneGet, PeerRequest, Room};
use wasmgrid_net::{Endpoint, Pool, Reply};
use wasmgrid_record::ValueRef;
use wasmgrid_store::Snapshot;

use crate::membership::STOP_STEP_TIME_MAX;
use crate::replication::Replication;
use crate::storage::{Disk, Recovery};
use crate::{Agenda, Begun, Clock, Env, Feed, Membership, Participant, Pinned, Wanted};

/// What a node is told about itself.
pub struct ClusterConfig {
    /// Its name.
    pub name: String,
    /// Where others reach it.
    pub address: String,
    /// Its labels.
    pub labels: Vec<String>,
    /// The zone that it is in.
    pub zone: Option<String>,
    /// The nodes that form the cluster, or through which it joins.
    pub join: Vec<String>,
    /// Its memory budget.
    pub memory: Memory,
}

/// One node's share of the cluster. Clones are handles to the same.
#[derive(Clone)]
pub struct Cluster(Arc<Parts>);

struct Parts {
    membership: Membership,
    replication: Replication,
    disk: Disk,
    pool: Pool,
    memory: Memory,
    clock: Clock,
}

impl Cluster {
    /// Reads the folder and starts taking part. It serves once it has joined and holds a lease.
    pub async fn start(config: ClusterConfig, endpoint: &Endpoint, env: Env) -> Result<Self> {
        let ClusterConfig { name, address, labels, zone, join, memory } = config;
        let (me, pool, clock) =
            (Member { name, address, labels, zone, ..Member::default() }, Pool::new(endpoint), env.clock);
        let membership = Membership::start(me, join, endpoint, pool.clone(), env.clone()).await?;
        let (disk, Recovery { copies, damaged, log_lost }) =
            Disk::open(env.clone(), &membership.map(), &memory, !membership.is_bound()).await?;
        let vital = env.vital.clone();
        let replication =
            Replication::start(membership.clone(), (disk.clone(), copies), endpoint, pool.clone(), memory.clone(), env);
        membership.spawn_duties();
        let cluster = Self(Arc::new(Parts { membership, replication, disk, pool, memory, clock }));
        vital.spawn("joining the cluster", cluster.clone().take_part(damaged, log_lost));
        Ok(cluster)
    }

    /// The members and the catalog, as an operator changes them.
    pub fn membership(&self) -> &Membership {
        &self.0.membership
    }

    /// This node's id.
    pub fn id(&self) -> NodeId {
        self.0.membership.id()
    }

    /// This node's name.
    pub fn name(&self) -> &str {
        self.0.membership.name()
    }

    /// The map.
    pub fn map(&self) -> Arc<ClusterMap> {
        self.0.membership.map()
    }

    /// The map, as it changes.
    pub fn watch_map(&self) -> watch::Receiver<Arc<ClusterMap>> {
        self.0.membership.watch_map()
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
        self.0.clock
    }

    /// The cluster's time, by which rows expire, in microseconds since 1970.
    pub fn time(&self) -> Result<i64> {
        self.0.membership.time()
    }

    /// How many rows this node has removed as expired, and how many it has evicted.
    pub fn rows_removed(&self) -> (u64, u64) {
        self.0.replication.rows_removed()
    }

    /// How much more this node can take.
    pub fn room(&self) -> Room {
        self.0.replication.room()
    }

    /// This node's copies of a group, or of all.
    pub fn copies(&self, group: Option<GroupId>) -> Vec<CopyReport> {
        self.0.replication.copies(group)
    }

    /// How many partitions this node has taken over from a primary that went down.
    pub fn failovers(&self) -> u64 {
        self.0.replication.failovers()
    }

    /// The latest rows of a partition, if this node can serve it right now and no transaction is committing there.
    /// Some may have just expired, so they suit only an estimate.
    pub fn try_pin(&self, at: PartitionId) -> Option<Snapshot> {
        self.0.replication.try_pin(at, None)
    }

    /// Adds the cells of a get's row to `row`, or returns false if that needs a wait or fails.
    #[inline]
    pub fn try_get(&self, get: OneGet<'_>, row: &mut Vec<u8>) -> bool {
        self.0.replication.try_get(get, row)
    }

    /// As [`Cluster::pin_key`], if that would not have to wait.
    pub fn try_pin_key(&self, at: PartitionId, affinity: ValueRef<'_>) -> Option<Snapshot> {
        self.0.replication.judge_at_once(self.0.replication.try_pin(at, Some(affinity))?, Some(affinity))
    }

    /// The latest rows of one affinity key, on its primary. With `None` it has those of each key in the partition,
    /// though not of all at one moment.
    pub async fn pin_key(&self, at: PartitionId, affinity: Option<ValueRef<'_>>) -> Result<Snapshot> {
        self.0.replication.pin_key(at, affinity).await
    }

    /// The wanted partitions and then the wanted replicated caches, all as they are at one moment.
    pub async fn pin_as_of(&self, as_of: AsOf, wanted: Wanted<'_>) -> Result<Vec<Pinned>> {
        self.0.replication.pin_as_of(as_of, wanted).await
    }

    /// As [`Cluster::pin_as_of`], for these partitions of one group.
    pub async fn pin_all(&self, as_of: AsOf, group: GroupId, numbers: &[u32]) -> Result<Vec<Snapshot>> {
        if numbers.len() > self.map().group(group)?.partitions.len() {
            return Err(Error::refused("a request lists more partitions than its group has"));
        }
        let partitions = &numbers.iter().map(|&number| PartitionId::new(group, number)).collect::<Vec<_>>();
        let pinned = self.pin_as_of(as_of, Wanted { partitions, ..Wanted::default() }).await?;
        Ok(pinned.into_iter().map(|pinned| pinned.rows).collect())
    }

    /// The latest rows of these replicated caches, and the highest stamp with which a write that rests on them may
    /// commit. Whatever changes them gets a higher one. That stamp lies further ahead with each `attempt`, from 0.
    pub async fn pin_for_writer(&self, replicated: &[GroupId], attempt: u32) -> Result<(Vec<Pinned>, Stamp)> {
        self.0.replication.pin_for_writer(replicated, attempt).await
    }

    /// Keeps old rows for a reader, without blocking.
    pub fn serve_hold(&self, hold: Hold, reply: Reply) {
        tokio::spawn(self.0.replication.clone().serve_hold(hold, reply));
    }

    /// Applies a change once, and returns how many rows it wrote or removed.
    pub fn write(&self, number: u32, id: WriteId, change: Change) -> impl Future<Output = Result<u64>> {
        self.0.replication.write(number, id, change)
    }

    /// The same for one row, without blocking. `reply` gets the answer.
    pub fn serve_write(&self, id: WriteId, row: PackedRow, guard: Option<Guard>, reply: Reply) {
        self.0.replication.serve_write(id, row, guard, reply);
    }

    /// Puts rows that a loader has sealed, once.
    pub async fn load(&self, number: u32, id: WriteId, rows: SealedRows) -> Result<()> {
        self.0.replication.load(number, id, rows).await
    }

    /// Waits for the turn to write the rows of one affinity key, or with `None` a whole partition.
    /// Those who wait too long behind it are told `holder`.
    pub async fn begin(
        &self,
        at: PartitionId,
        affinity: Option<ValueRef<'_>>,
        id: WriteId,
        holder: &str,
    ) -> Result<Begun> {
        self.0.replication.begin(at, affinity, id, holder).await
    }

    /// A trigger's keys in a partition that this node leads.
    pub fn agenda(&self, at: PartitionId, trigger: u32) -> Agenda<'_> {
        Agenda { replication: &self.0.replication, at, trigger }
    }

    /// Each trigger's id, and its backlog in the partitions that this node serves.
    pub fn backlogs(&self) -> Vec<(u32, Backlog)> {
        self.0.replication.backlogs()
    }

    /// This node's part in transactions.
    pub fn transactions(&self) -> Participant<'_> {
        Participant(&self.0.replication)
    }

    /// The changes of a cache that this node's primaries keep, while its feed has this generation.
    pub fn feed(&self, cache: CacheId, generation: u32) -> Feed<'_> {
        Feed { replication: &self.0.replication, cache, generation }
    }

    /// Returns once the node has handed its partitions over, and waits only for the calls under way.
    pub async fn stopping(&self) {
        self.0.replication.stopping().await;
    }

    /// Serves another node's request, without blocking.
    pub fn serve_peer(&self, request: PeerRequest, reply: Reply) {
        if let Some((request, reply)) = self.0.replication.serve(request, reply) {
            let membership = self.0.membership.clone();
            tokio::spawn(async move {
                let outcome = membership.answer(request, &reply).await;
                reply.finish(outcome);
            });
        }
    }

    /// Returns when the node has met a fault that it cannot go on from.
    pub async fn failed(&self) -> Error {
        tokio::select! {
            error = self.0.membership.failed() => error,
            error = self.0.disk.failed() => error,
        }
    }

    /// Gives away the primaries that another node can take, and the lead of Raft.
    pub async fn hand_over(&self) {
        self.0.membership.hand_over().await;
        self.0.replication.end_holds();
    }

    /// Stops serving, and closes the log.
    pub async fn stop(&self) {
        self.0.membership.stop().await;
        let _ = timeout(STOP_STEP_TIME_MAX, self.0.disk.close()).await;
    }

    /// Joins or rejoins, then starts the work of a member.
    async fn take_part(self, damaged: Vec<PartitionId>, log_lost: bool) {
        let Parts { membership, replication, disk, .. } = &*self.0;
        let enter = async {
            membership.enter((!log_lost).then(|| damaged.clone())).await?;
            for &at in &damaged {
                disk.remove(at);
            }
            disk.forget_losses().await
        };
        let entered = tokio::select! {
            entered = enter => entered,
            error = membership.foreign_seeds() => Err(error),
        };
        if let Err(error) = entered {
            return membership.fail(error);
        }
        tracing::info!(node = self.name(), "joined the cluster");
        replication.activate();
        let replication = replication.clone();
        membership.keep_lease(move || replication.room());
        membership.fail(membership.foreign_seeds().await);
    }
}
