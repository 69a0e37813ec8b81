//! The map, the catalog and the cluster.

pub use wasmgrid_model::Alteration;
use wasmgrid_model::{CacheId, CacheSpec, Definition, GroupId, MapUpdate, NodeId, PartitionId, RestoreStep};

/// A request that any node can serve. Changes are answered by `Done`, once every node that is up has applied them.
#[derive(Clone, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum AdminRequest {
    /// Asks for the map. Answered by [`AdminResponse::Map`], or an error before `init`.
    Map {
        /// The index of the map that the caller has, or 0.
        known: u64,
    },
    /// Asks the node about itself. Answered by [`AdminResponse::Report`].
    Report,
    /// Asks the node about the requests that it has served. Answered by [`AdminResponse::Traffic`].
    Traffic,
    /// Asks the node about its copies of a group, or of all. Answered by [`AdminResponse::Copies`].
    Copies(Option<GroupId>),
    /// Forms the cluster, unless it is formed already.
    Init,
    /// Creates a cache. A retry may find it there already.
    CreateCache(Box<CacheSpec>),
    /// Drops a cache. Harmless to repeat.
    DropCache(CacheId),
    /// Makes all these changes to the catalog, or none. A repeat has the same random id, and is harmless.
    Define(u64, Vec<Definition>),
    /// Takes this many identities of a cache's column, in a row. Answered by [`AdminResponse::Identities`].
    Identities(CacheId, u16, u64),
    /// Takes a step of the restore with this id. Harmless to repeat.
    Restore(u64, RestoreStep),
    /// Restarts a group's unavailable partitions from the best copies left. Answered by [`AdminResponse::Recovered`].
    Recover(GroupId),
    /// Starts moving a node's copies away. It leaves the map when none is left. Harmless to repeat.
    RemoveNode(NodeId),
    /// Adds a user. Harmless to repeat.
    AddUser {
        /// The name to log in with.
        name: String,
        /// What the user may do.
        role: crate::Role,
        /// As a [`Verifier`](crate::Verifier) prints.
        verifier: String,
    },
    /// Drops the user with this name. Harmless to repeat.
    DropUser(String),
    /// Stops the statement of the PostgreSQL session with this key, or fails if the node does not have that.
    Interrupt(u64),
}

/// The answer to an [`AdminRequest`].
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum AdminResponse {
    /// The node's view of the cluster.
    Map {
        /// The cluster's id.
        cluster: u64,
        /// What is new since the caller's map, if anything.
        map: Option<MapUpdate>,
        /// Whether the node holds a lease. Without one, its map may be old.
        leased: bool,
        /// The node's time, in microseconds since 1970.
        time: u64,
    },
    /// The node's figures.
    Report(NodeReport),
    /// Rising times in microseconds, each with how many requests of clients took longer than the last and at most that.
    Traffic(Vec<(u64, u64)>),
    /// The node's copies.
    Copies(Vec<CopyReport>),
    /// The first of the identities.
    Identities(i64),
    /// The partitions recovered, each with the node whose copy it goes on from, or none if it starts empty.
    Recovered(Vec<(u32, Option<NodeId>)>),
}

/// A node's figures.
#[derive(Clone, Debug, Default, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct NodeReport {
    /// Whether it holds a lease, without which it serves nothing.
    pub leased: bool,
    /// Whether it leads Raft.
    pub leader: bool,
    /// Modules that it has received since it started.
    pub modules_received: u64,
    /// The ids of the deployed jobs that it has yet to compile and store.
    pub deployments_lacking: Vec<u32>,
    /// Each trigger's id, and its backlog in the partitions that the node serves.
    pub triggers: Vec<(u32, Backlog)>,
    /// The memory that it counts as used.
    pub memory_bytes: u64,
    /// Its `--max-memory`.
    pub memory_bytes_max: u64,
    /// What its disk still has room for.
    pub disk_room_bytes: u64,
    /// When its certificate expires, in seconds since 1970.
    pub certificate_expires: i64,
    /// The bytes that it has received from other nodes, as QUIC counted them.
    pub peer_bytes_received: u64,
    /// How far its clock is ahead of the cluster's time, once it knows that.
    pub clock_ahead_micros: Option<i64>,
}

/// One copy of a partition.
#[derive(Clone, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct CopyReport {
    /// The partition.
    pub at: PartitionId,
    /// The epoch and number of its last record.
    pub last: (u64, u64),
    /// The rows of each cache.
    pub rows: Vec<(CacheId, u64)>,
    /// The memory that it takes.
    pub bytes: u64,
    /// Snapshots taken for readers since the node started.
    pub reads: u64,
    /// Records committed since the node started.
    pub writes: u64,
}

/// The affinity keys for which a trigger has yet to run, in some partitions.
#[derive(Clone, Debug, Default, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Backlog {
    /// How many partitions that is.
    pub partitions: u32,
    /// Whether any has keys from before the trigger was made that are not counted yet.
    pub is_starting: bool,
    /// The keys that wait for a run.
    pub pending: u64,
    /// Those, beside them, whose last run failed.
    pub failing: u64,
    /// Why one did.
    pub error: Option<String>,
}

impl Backlog {
    /// Adds that of other partitions.
    pub fn add(&mut self, other: &Self) {
        self.partitions += other.partitions;
        self.is_starting |= other.is_starting;
        self.pending += other.pending;
        self.failing += other.failing;
        self.error = self.error.take().or_else(|| other.error.clone());
    }
}
