//! The Rust client of wasmgrid, a data grid that ships code to the data.
//!
//! Connect a [`Grid`], then open a [`Cache`] of structs that derive [`Record`](derive@Record), run jobs through
//! [`Grid::compute`], or query with [`Grid::sql`]. Every failure is an [`Error`], whose [`ErrorKind`] says what to do.
//!
//! ```no_run
//! use wasmgrid_client::{CacheConfig, Credentials, Decimal, Grid, Module, Record};
//!
//! #[derive(Record)]
//! struct Invoice {
//!     #[key]
//!     invoice_id: i64,
//!     #[affinity]
//!     customer_id: i64,
//!     total: Decimal,
//! }
//!
//! # async fn example() -> wasmgrid_client::Result<()> {
//! let grid = Grid::connect(["127.0.0.1:7401"], Credentials::from_file("admin.pem")?).await?;
//! let invoices = grid.get_or_create::<Invoice>(CacheConfig::new("invoices").colocate_with("customers")).await?;
//! invoices.put(&Invoice { invoice_id: 471, customer_id: 47, total: "12.50".parse()? }).await?;
//!
//! let job = Module::from_file("top_customers.wasm")?.job("top_customers");
//! let args = serde_json::json!({"n": 10});
//! let top: serde_json::Value = grid.compute(["invoices"]).broadcast(&job, &args).reduce().await?;
//! # Ok(())
//! # }
//! ```

mod admin;
mod cache;
mod compute;
mod conditional;
mod config;
mod feed;
mod grid;
mod health;
mod homes;
mod keys;
mod loader;
mod one;
mod parcel;
mod restore;
mod row;
mod scan;
mod settings;
mod snapshot;
mod sql;
#[cfg(test)]
mod tests;
mod transaction;
mod untyped;
mod users;
mod verify;

pub use admin::NodeStatus;
pub use cache::{Cache, Loader};
pub use compute::*;
pub use conditional::{Condition, Verdict};
pub use config::CacheConfig;
pub use feed::{ChangedRows, Event, Near, NearCache, Position, UntypedEvent, Watch};
pub use grid::Grid;
pub use health::Health;
pub use loader::{LoadFailure, UntypedLoader};
pub use parcel::Parcel;
pub use restore::Restore;
pub use row::{CacheRow, Keyed};
pub use snapshot::Snapshot;
pub use sql::*;
pub use transaction::{OpenTransaction, Stepped, Transaction};
pub use untyped::{Found, Owners, UntypedCache};
pub use verify::*;
pub use wasmgrid_macros::ClientRecord as Record;
pub use wasmgrid_model::{
    CacheDef, CacheSpec, ChangeKind, ClusterMap, ColumnDef, ColumnDefault, Declared, Definition, Effect, Error,
    ErrorKind, IndexDef, Member, Result, Schema,
};
pub use wasmgrid_net::message::{Alteration, CopyReport, NodeReport};
pub use wasmgrid_net::{Credentials, Role};
#[doc(hidden)]
pub use wasmgrid_record as record;
pub use wasmgrid_record::{
    AffinityKey, AsValue, Batch, Column, Date, Decimal, Field, FieldType, Key, Record, Timestamp, Type, Uuid, Value,
    ValueRef,
};
pub use wasmgrid_store::Segment;

/// Bytes for an id. They are the system's, as two programs may seed a generator of their own alike.
fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("TLS has used the system's random source");
    bytes
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/client.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/transactions.md")]
struct Transactions;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/feed.md")]
struct Feed;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/deploy.md")]
struct Deploying;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/expiry.md")]
struct Expiry;
