//! What nodes say to each other about Raft, leases and replication.

use std::sync::Arc;

use wasmgrid_model::{CacheId, Change, Entry, NodeId, PartitionId, Stamp, TransactionId};

/// A request that only a node may send.
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum PeerRequest {
    /// Asks who is there. Answered by [`PeerResponse::Hello`].
    Hello,
    /// Tells a node of the same cluster where nodes listen. Answered by [`PeerResponse::Addresses`].
    Addresses {
        /// The sender's cluster.
        cluster: u64,
        /// All that the sender knows, its own among them.
        known: Vec<Location>,
    },
    /// Tells the lowest-named node to found the cluster.
    Found,
    /// One of openraft's calls, as JSON. Answered by [`PeerResponse::Raft`].
    Raft(String),
    /// Asks the leader to commit a command, given as JSON. Answered by [`PeerResponse::Applied`].
    Propose {
        /// The command.
        command: String,
        /// Whether a node that is not the leader should pass it on.
        forward: bool,
    },
    /// Asks the leader for a lease. Answered by [`PeerResponse::Lease`].
    Renew(Renewal),
    /// Does nothing, which shows that the receiver has reached the sender's map.
    Ping,
    /// Entries for backups. Answered by [`PeerResponse::Held`].
    Replicate(Vec<Append>),
    /// Asks a primary how to get these copies in sync. Answered by [`PeerResponse::Ways`].
    Compare {
        /// Each with the epochs and numbers of entries from which it could go on.
        copies: Vec<(Joining, Vec<(u64, u64)>)>,
        /// The memory that the node can spare for entries.
        spare_bytes: u64,
    },
    /// Asks a primary for snapshots. Each that it still gives is a [`PeerResponse::Copying`], any number of
    /// [`PeerResponse::Segment`] and [`PeerResponse::KeptChanges`], and a [`PeerResponse::Copied`].
    Fetch(Vec<Joining>),
    /// Tells a primary that each copy is stored up to an entry, and the log can follow.
    Follow(Vec<(Joining, u64)>),
    /// Asks a primary to commit all of the snapshot with this stamp and time. Answered by
    /// [`PeerResponse::CommitPoint`].
    CommitPoint(PartitionId, Stamp, i64),
    /// Asks a primary what a transaction sees there. Answered by [`PeerResponse::Staged`].
    Staged(TransactionId, PartitionId),
}

/// The answer to a [`PeerRequest`].
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum PeerResponse {
    /// Who is there.
    Hello {
        /// Its id.
        node: NodeId,
        /// Its name.
        name: String,
        /// The cluster that it is bound to.
        cluster: Option<u64>,
    },
    /// Where nodes listen.
    Addresses(Vec<Location>),
    /// openraft's answer, as JSON.
    Raft(String),
    /// The command was applied at this index.
    Applied(u64),
    /// The leader's answer to a renewal.
    Lease(Lease),
    /// What the backup holds.
    Held {
        /// For each [`Append`], the last entry that it holds, or none if it refused.
        last: Vec<Option<u64>>,
        /// Its room.
        room: Room,
    },
    /// For each copy that was compared, how it gets in sync, or none if its epoch is over.
    Ways(Vec<Option<Way>>),
    /// The start of a copy.
    Copying {
        /// Which.
        joining: Joining,
        /// The map that its rows need.
        map_index: u64,
    },
    /// The next bytes of what the next answer that is no piece ends.
    Piece(Vec<u8>),
    /// The pieces before this are a sealed segment of this cache.
    Segment(CacheId),
    /// The pieces before this are a frame of kept changes, as checkpoints hold them.
    KeptChanges,
    /// The end of a copy. The pieces before this are its answers and then its transactions, as checkpoints hold them.
    Copied {
        /// The epoch and number of the last entry in it.
        last: (u64, u64),
        /// The length of the answers.
        answers_bytes: u64,
    },
    /// How far the primary has committed.
    CommitPoint {
        /// Its epoch.
        epoch: u64,
        /// The last entry committed.
        seq: u64,
        /// No entry that it had committed when it was asked has a higher stamp.
        newest: Stamp,
    },
    /// What a transaction sees.
    Staged {
        /// The primary's epoch.
        epoch: u64,
        /// The last entry committed.
        seq: u64,
        /// The transaction's changes.
        changes: Vec<Change>,
    },
}

/// Where a node listens since one of its starts.
#[derive(Clone, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Location {
    /// The node.
    pub node: NodeId,
    /// The start.
    pub incarnation: u64,
    /// The address, as `host:port`.
    pub address: String,
}

impl Location {
    /// Where the map has a member.
    pub fn of(member: &wasmgrid_model::Member) -> Self {
        Self { node: member.id, incarnation: member.incarnation, address: member.address.clone() }
    }

    /// The node, for a request that needs no particular map.
    pub fn target(&self) -> crate::Target<'_> {
        crate::Target { address: &self.address, node: self.node, incarnation: self.incarnation, map_index: 0 }
    }
}

/// A node's request for a lease.
#[derive(Clone, Copy, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Renewal {
    /// Who asks.
    pub node: NodeId,
    /// Its room.
    pub room: Room,
    /// Its clock.
    pub clock: ClockReading,
    /// Whether its lease has run out, or soon will.
    pub is_urgent: bool,
    /// The edition of the list of tight nodes that it has.
    pub tight_known: Edition,
}

/// A leader's term, and how often its list of the nodes that are short of room has changed in that.
pub type Edition = (u64, u64);

/// The leader's answer to a renewal.
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum Lease {
    /// Valid once the node has applied this index.
    Granted {
        /// The leader's read index.
        index: u64,
        /// The nodes that are short of room, unless the node has that list.
        tight: Option<(Edition, Vec<(NodeId, Room)>)>,
        /// How long the leader held the request before it read the time.
        held_micros: u64,
        /// The cluster's time.
        time: TimeGiven,
    },
    /// The node is down, and must commit that it is up first.
    Down,
}

/// Clocks that are no further apart than this agree.
pub const CLOCK_SPREAD_MICROS_MAX: i64 = 1_000_000;

/// What a node knows of the time, in microseconds since 1970.
#[derive(Clone, Copy, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct ClockReading {
    /// Its time of day.
    pub own: i64,
    /// The cluster's time, counted on from when it last heard that.
    pub running: Option<i64>,
    /// The latest time by which it knows that rows have expired.
    pub floor: i64,
}

/// What a leader makes of the nodes' [`ClockReading`]s.
#[derive(Clone, Copy, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct TimeGiven {
    /// The cluster's time, once it has heard enough of them.
    pub time: Option<i64>,
    /// The highest of their floors.
    pub floor: i64,
}

/// How much more a node can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Room {
    /// In memory.
    pub memory_bytes: u64,
    /// On disk.
    pub disk_bytes: u64,
    /// On disk, of deletes.
    pub delete_bytes: u64,
}

/// A run of a partition's log, from its primary.
#[derive(Clone, Debug, PartialEq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Append {
    /// The partition.
    pub at: PartitionId,
    /// The primary's epoch.
    pub epoch: u64,
    /// The last entry that the primary has committed.
    pub committed: u64,
    /// Whether `entries` is all of the primary's log past `committed`, so that the backup can make its own equal.
    pub whole: bool,
    /// The entries, without gaps.
    // No entry is in a message twice, so rkyv need not keep tables of the pointers that it has seen.
    #[rkyv(with = rkyv::with::Map<rkyv::with::Unshare>)]
    pub entries: Vec<Arc<Entry>>,
}

impl Append {
    /// Its epoch, and the number of its last entry or 0.
    pub fn end(&self) -> (u64, u64) {
        (self.epoch, self.entries.last().map_or(0, |entry| entry.seq))
    }
}

/// A node that is getting a copy of a partition.
#[derive(Clone, Copy, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Joining {
    /// The partition.
    pub at: PartitionId,
    /// The epoch in which it began.
    pub epoch: u64,
    /// The node.
    pub node: NodeId,
}

/// How a copy gets in sync.
#[derive(Clone, Copy, Debug, PartialEq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum Way {
    /// It keeps what it has, and the primary's log gives it the rest.
    Log {
        /// The epoch and number of the last entry that it keeps.
        from: (u64, u64),
    },
    /// It fetches a snapshot.
    Snapshot {
        /// About the memory that it needs for that.
        bytes: u64,
    },
}
