//! Schemas, the affinity hash, the cluster map, placement and errors. No I/O.

mod affinity;
mod caches;
mod catalog;
mod consumers;
mod entry;
mod error;
mod fields;
mod ids;
pub mod limits;
mod map;
mod memory;
mod names;
mod packed;
mod placement;
mod restore;
mod schema;
mod transaction;
mod turn;
mod write;

pub use affinity::{affinity_hash, partition_of};
pub use caches::Caches;
pub use catalog::{CacheDef, CacheSpec};
pub use consumers::{Consumers, Enlisted};
pub use entry::{Commit, Entry, EntryKind, Preparation, Stamp};
pub use error::{Error, ErrorKind, Result, Retry};
pub use ids::{CacheId, GroupId, NodeId, PartitionId};
pub use map::{Assignment, ClusterMap, Group, Member};
pub use memory::{Memory, Reservation};
pub use names::{count, list_numbers, unknown_name};
pub use packed::PackedRow;
pub use placement::{candidates, place};
pub use restore::RestoreStep;
pub use schema::{ColumnDef, Schema};
pub use transaction::{Age, Changes, Locks, TransactionId};
pub use turn::let_others_run;
pub use write::{Change, ChangeKind, WriteId};
