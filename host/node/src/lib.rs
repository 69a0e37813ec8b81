//! A wasmgrid node: puts the parts together and serves requests.

mod admin;
mod data;
mod jobs;
mod linger;
mod metrics;
mod node;
mod roles;
mod scan;
mod serve;
mod sql;
pub mod testing;

pub use node::{Node, NodeConfig, default_max_memory, runtime};
pub(crate) use serve::Services;
