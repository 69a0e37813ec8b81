//! The Rust client of wasmgrid.

mod admin;
mod follower;
mod grid;
mod loader;
#[doc(hidden)]
pub mod routing;
mod settings;
mod untyped;

pub use admin::NodeStatus;
pub use grid::Grid;
pub use loader::{LoadFailure, UntypedLoader};
pub use untyped::{Found, Owners, UntypedCache};
pub use wasmgrid_model::{CacheDef, CacheSpec, ChangeKind, ClusterMap, ColumnDef, Error, ErrorKind, Result, Schema};
pub use wasmgrid_net::message::{Alteration, CopyReport, NodeReport};
pub use wasmgrid_net::{Credentials, Role};
pub use wasmgrid_record::{Batch, Column, Date, Decimal, Timestamp, Type, Value, ValueRef};
