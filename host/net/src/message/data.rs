//! Reads and writes of rows.

use wasmgrid_model::{CacheId, Change, Error, PackedRow, WriteId};
use wasmgrid_record::Batch;

use super::AsOf;

/// A read or write, sent to the primary of the partitions that it names.
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum DataRequest {
    /// Looks up keys. Answered by [`DataResponse::Found`].
    Get {
        /// The cache.
        cache: CacheId,
        /// The columns wanted.
        columns: Vec<u16>,
        /// The key columns, in key order.
        keys: Batch,
        /// The moment.
        as_of: AsOf,
    },
    /// Applies one change to each of some partitions, each by itself. Answered by [`DataResponse::Written`].
    Write {
        /// The same on every attempt.
        id: WriteId,
        /// Each partition's number, and its change.
        changes: Vec<(u32, Change)>,
    },
    /// Applies a change to one row. Answered by [`DataResponse::WroteOne`].
    WriteOne {
        /// The same on every attempt.
        id: WriteId,
        /// The change.
        row: PackedRow,
    },
}

/// The answer to a [`DataRequest`].
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum DataResponse {
    /// The rows that exist, in the order of their keys.
    Found {
        /// For each key, whether it has a row.
        found: Vec<bool>,
        /// A row for each key that has one.
        rows: Batch,
    },
    /// For each change, how many rows it wrote or removed.
    Written(Vec<Result<u64, Error>>),
    /// How many rows it wrote or removed.
    WroteOne(u64),
}
