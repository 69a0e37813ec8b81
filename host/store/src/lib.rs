//! A partition's columns, indexes and snapshots. No I/O.
//!
//! Each cache of a [`Partition`] has sealed [`Segment`]s, which are sorted and encoded, and over them a small table
//! to which rows are only ever appended. A write appends the new version of a row and stamps the old one as dead,
//! wherever it lies, so a [`Snapshot`] is just those parts and how far the table had come. [`Partition::upkeep`] seals
//! the table and merges segments; snapshots keep the old ones alive. A writer job works in a [`Draft`], one more
//! table laid over a snapshot.

#[cfg(feature = "arrow")]
pub mod arrow;
mod cell;
mod cells;
mod check;
mod draft;
mod encoding;
mod expiry;
mod guard;
mod layers;
mod mutable;
mod part;
mod partition;
mod picks;
mod point;
mod query;
mod recency;
mod scan;
mod sealed;
mod snapshot;
mod upkeep;
mod vector;
mod write;

pub use cells::gather;
pub use draft::Draft;
pub use expiry::{DAWN, NEVER};
pub use part::PART_ROWS_MAX as SEGMENT_ROWS;
pub use partition::Partition;
pub use query::{LocalQuery, LocalTable, LocalWrites};
pub use recency::Cold;
pub use scan::{Condition, Cursor, Rows, Test};
pub use sealed::{SEGMENT_BYTES, Segment, index_bytes};
pub use snapshot::Snapshot;

/// About the most that one [`Cursor::fill`] appends. A larger row comes by itself.
pub const BATCH_BYTES: usize = 1 << 20;
