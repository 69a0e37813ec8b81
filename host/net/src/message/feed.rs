//! A cache's change feed. A place in it is a partition's number with that of an entry, which every copy agrees on.

use wasmgrid_model::{CacheDef, CacheId, Effect, Stamp};
use wasmgrid_record::Batch;

/// A question about the changes that some partitions keep, sent to their primary.
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum FeedRequest {
    /// Asks for each partition's last entry in a snapshot. Answered by [`FeedResponse::Places`].
    Start {
        /// What will be followed from there.
        watched: Watched,
        /// The partitions.
        partitions: Vec<u32>,
        /// The snapshot, which the caller has had the nodes hold.
        snapshot: Stamp,
    },
    /// Asks whether `Follow` could go on from these places. Answered by `Done`.
    Check {
        /// What would be followed.
        watched: Watched,
        /// The places.
        after: Vec<(u32, u64)>,
    },
    /// Asks for the changes after these places, now and as they commit. Answered by [`FeedResponse::Begun`], and then
    /// by changes. It ends with `Done` after about a mebibyte, so that a caller who does not ask again is sent no more,
    /// and when the nodes, the owners or the cache change.
    Follow {
        /// What is followed.
        watched: Watched,
        /// The places, in the order in which to serve them.
        after: Vec<(u32, u64)>,
        /// The snapshot at which the feed began. A transaction that is in it may finish after those places.
        snapshot: Stamp,
    },
    /// Asks for places that are past every change acknowledged so far. Answered by [`FeedResponse::Places`].
    Newest {
        /// What is followed.
        watched: Watched,
        /// The partitions.
        partitions: Vec<u32>,
    },
}

/// What a watcher wants of a cache.
#[derive(Clone, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Watched {
    /// The cache.
    pub cache: CacheId,
    /// Its [`CacheDef::feed_generation`] when the feed began.
    pub generation: u32,
    /// The columns wanted, or none for all that the cache has at the time.
    pub columns: Option<Vec<u16>>,
    /// A condition in SQL.
    pub filter: Option<String>,
}

/// The answer to a [`FeedRequest`].
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum FeedResponse {
    /// Where some partitions stand.
    Places {
        /// A place in each that was asked about.
        places: Vec<(u32, u64)>,
        /// For [`FeedRequest::Newest`], if the cache's rows expire: its expiry column, and the cluster's time.
        expiry: Option<(u16, i64)>,
    },
    /// The places are kept, and the changes that follow are of the cache as it is defined here.
    Begun(Box<CacheDef>),
    /// Puts, as a sealed segment that has only the columns wanted.
    Segment(Vec<u8>),
    /// Changes, in order.
    Changes {
        /// What happened to each row.
        effects: Vec<Effect>,
        /// The rows.
        rows: Batch,
        /// The places that have been reached. If there are none, an entry may be only partly sent.
        through: Vec<(u32, u64)>,
    },
}
