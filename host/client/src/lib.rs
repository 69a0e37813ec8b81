//! The Rust client of wasmgrid.

mod admin;
mod cache;
mod compute;
mod config;
mod follower;
mod grid;
mod loader;
#[doc(hidden)]
pub mod routing;
mod row;
mod scan;
mod settings;
mod sql;
mod untyped;
mod verify;

pub use admin::NodeStatus;
pub use cache::{Cache, Loader};
pub use compute::*;
pub use config::CacheConfig;
pub use grid::Grid;
pub use loader::{LoadFailure, UntypedLoader};
pub use row::{CacheRow, Keyed};
pub use sql::*;
pub use untyped::{Found, Owners, UntypedCache};
pub use verify::*;
pub use wasmgrid_macros::ClientRecord as Record;
pub use wasmgrid_model::{
    CacheDef, CacheSpec, ChangeKind, ClusterMap, ColumnDef, Error, ErrorKind, Member, Result, Schema,
};
pub use wasmgrid_net::message::{Alteration, CopyReport, NodeReport};
pub use wasmgrid_net::{Credentials, Role};
#[doc(hidden)]
pub use wasmgrid_record as record;
pub use wasmgrid_record::{
    AffinityKey, AsValue, Batch, Column, Date, Decimal, Field, FieldType, Key, Record, Timestamp, Type, Value, ValueRef,
};
