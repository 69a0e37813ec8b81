//! Raft, leases, replication, logs, checkpoints and rebalancing.
//!
//! Raft holds the map, and rows go from primary to backups. A read is served by a primary that holds a lease;
//! a write commits once every in-sync copy has it. [`Cluster`] is one node's share of all that, in three parts:
//!
//! | Folder | Owns | May use |
//! | --- | --- | --- |
//! | `storage` | The node's files: the log, checkpoints and its identity | |
//! | `membership` | Raft, the map and leases | `storage` |
//! | `replication` | The copies of partitions: reads, writes and transfers | both |

mod background;
mod cluster;
mod env;
mod membership;
mod peer;
mod replication;
pub mod storage;
mod vital;

pub use background::{background, lower_priority};
pub use cluster::{Cluster, ClusterConfig};
pub use env::{Clock, Env};
pub use membership::Membership;
pub use replication::{Agenda, Begun, Binding, Bound, Chore, Editing, Feed, Participant, Pinned, Turn, Wanted};
pub use storage::{Chunk, Folder, KeptChange, Stretch, Volume, Wake};
pub use vital::Vital;
