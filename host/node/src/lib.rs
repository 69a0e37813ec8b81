//! A wasmgrid node: puts the parts together and serves requests.

mod admin;
mod backstop;
mod cgroup;
mod data;
mod feed;
mod http;
mod jobs;
mod metrics;
mod node;
mod platform;
mod postgres;
mod requests;
mod roles;
mod scan;
mod serve;
mod sql;
#[cfg(feature = "testing")]
pub mod testing;
mod transactions;

pub use backstop::Allocator;
pub use node::{Node, NodeConfig, default_max_memory, runtime};
pub(crate) use serve::Services;
