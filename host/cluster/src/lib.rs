//! Raft, leases, replication, logs, checkpoints and rebalancing.
//!
//! Raft holds the map, and rows go from primary to backups. A read is served by a primary that holds a lease;
//! a write commits once every in-sync copy has it. [`Cluster`] is one node's share of all that.

mod admin;
mod answers;
mod background;
mod cluster;
mod command;
mod copies;
mod copy;
pub mod disk;
mod env;
mod forming;
mod leader;
mod lease;
mod links;
mod locks;
mod peer;
mod propose;
mod raft;
mod reads;
mod replica;
mod state;
mod tending;
mod transfer;
mod voters;
mod writes;

pub use background::{background, lower_priority};
pub use cluster::{Cluster, ClusterConfig};
pub use disk::{Folder, Volume};
pub use env::{Clock, Env};
pub use writes::{Begun, Turn};
