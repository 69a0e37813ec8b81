//! A partition's columns, indexes and snapshots. No I/O.
//!
//! Each cache of a [`Partition`] has a table to which rows are only ever appended. A write appends the new version
//! of a row and stamps the old one as dead, so a [`Snapshot`] is just a table, a length and a count of deaths.
//! [`Partition::upkeep`] makes a new table once enough are dead; snapshots keep the old one alive.
//! A writer job works in a [`Draft`], a private table laid over a snapshot.

#[cfg(feature = "arrow")]
pub mod arrow;
mod cell;
mod check;
mod cursor;
mod draft;
mod order;
mod partition;
mod pick;
mod query;
mod segment;
mod slots;
mod snapshot;
mod successor;
mod table;
mod upkeep;
mod widen;

pub use cursor::Cursor;
pub use draft::Draft;
pub use order::index_bytes;
pub use partition::Partition;
pub use pick::Rows;
pub use query::{LocalQuery, LocalTable};
pub use snapshot::Snapshot;

/// About the most that one [`Cursor::fill`] appends. A larger row comes by itself.
pub const BATCH_BYTES: usize = 1 << 20;
