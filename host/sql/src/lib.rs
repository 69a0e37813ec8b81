//! SQL over the grid, on DataFusion.
//!
//! Every query goes the same first steps. `parse` refuses what is not a `SELECT` or is too large. `logical` resolves
//! its names and has DataFusion optimize it, after `exact` has made its arithmetic fail rather than wrap. Each cache
//! that it reads becomes a `ScanExec`, which holds no rows: it finds its snapshots and the query's parameters when it
//! is executed, so one plan serves many runs.
//!
//! A job's query stops there: [`run_local`] runs the plan on the job's own thread and snapshots.
//!
//! A client's query goes on in `cluster`, behind the feature of that name. `fold` turns each largest part of the plan
//! that needs no rows from another partition into a leaf. datafusion-distributed cuts the rest into stages, and
//! `channel` carries their plans and rows over the nodes' QUIC connections.

mod access;
mod budget;
#[cfg(feature = "cluster")]
mod cluster;
mod error;
mod exact;
mod limits;
mod local;
mod logical;
mod output;
mod parameters;
mod parse;
mod plans;
mod scan;
mod session;
mod table;

#[cfg(feature = "cluster")]
pub use cluster::Engine;
pub use local::run_local;
pub use wasmgrid_store::{LocalQuery, LocalTable};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/sql.md")]
struct Manual;
