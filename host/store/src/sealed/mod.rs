//! The sealed part of a cache: runs of segments, each sorted by affinity key and key, and never changed.

mod format;
mod held;
mod matches;
mod order;
mod runs;
mod seal;
mod segment;

pub(crate) use held::Held;
pub(crate) use matches::ascend;
pub use order::index_bytes;
pub(crate) use runs::{Run, Runs};
pub(crate) use seal::{seal, seal_batch, sorted_rows};
pub(crate) use segment::Dead;
pub use segment::{SEGMENT_BYTES, Segment};
