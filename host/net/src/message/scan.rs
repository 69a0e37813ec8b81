//! Reads of whole partitions.

use wasmgrid_model::CacheId;
use wasmgrid_record::{Batch, Column};

use super::AsOf;
use crate::Role;

/// A read of whole partitions, sent to their primary, which pins them all before it answers.
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum ScanRequest {
    /// Streams rows, one partition after another. Answered by [`ScanResponse::Segment`] and [`ScanResponse::Rows`], and
    /// then `Done`.
    Rows {
        /// Caches of one group, each with the columns wanted, of which there is at least one.
        caches: Vec<(CacheId, Vec<u16>)>,
        /// A condition in SQL on the rows, as a watcher has.
        filter: Option<String>,
        /// The partitions.
        partitions: Vec<u32>,
        /// The moment.
        as_of: AsOf,
    },
    /// Counts rows. Answered by [`ScanResponse::Len`].
    Len {
        /// The cache.
        cache: CacheId,
        /// The partitions.
        partitions: Vec<u32>,
        /// The moment.
        as_of: AsOf,
    },
    /// Checks that rows are placed with their parents. Answered by any [`ScanResponse::Faults`], and then
    /// [`ScanResponse::Verified`].
    Verify {
        /// The cache whose rows are checked.
        child: CacheId,
        /// Its column that holds a parent row's affinity key.
        column: u16,
        /// The cache of the parent rows.
        parent: CacheId,
        /// The child's partitions.
        partitions: Vec<u32>,
        /// The moment.
        as_of: AsOf,
    },
    /// Asks which affinity keys have no row. Answered by [`ScanResponse::Lacking`].
    Lacking {
        /// The cache.
        cache: CacheId,
        /// Each partition's number, and the affinity keys to look for there.
        values: Vec<(u32, Column)>,
        /// The moment.
        as_of: AsOf,
    },
}

/// The answer to a [`ScanRequest`].
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum ScanResponse {
    /// Some rows of one cache in one partition.
    Rows {
        /// The partition.
        partition: u32,
        /// The cache.
        cache: CacheId,
        /// The rows, which are none only if `last` is set, or the filter has passed none.
        rows: Batch,
        /// Whether the partition has no more, in any of the caches.
        last: bool,
    },
    /// Some more, as a sealed segment without dead rows, which has only the columns wanted.
    Segment {
        /// The partition.
        partition: u32,
        /// The cache.
        cache: CacheId,
        /// The segment's bytes.
        bytes: Vec<u8>,
    },
    /// How many rows the partitions have together.
    Len(u64),
    /// Some faulty rows of one partition.
    Faults {
        /// The partition.
        partition: u32,
        /// Their key columns, in key order.
        keys: Batch,
        /// For each, the partition where its parent row belongs, and whether that row exists.
        parents: Vec<(u32, bool)>,
    },
    /// All the partitions have been checked.
    Verified {
        /// How many rows they have.
        rows: u64,
        /// How many of those are null in the column, and so name no parent.
        nulls: u64,
    },
    /// For each partition asked about, the positions of the affinity keys that have no row, in order.
    Lacking(Vec<Vec<u32>>),
}

impl ScanRequest {
    /// The least role that may send it.
    pub fn role_needed(&self) -> Role {
        match self {
            Self::Rows { .. } | Self::Len { .. } | Self::Verify { .. } | Self::Lacking { .. } => Role::Reader,
        }
    }
}
