//! SQL over the grid, with the meaning that it has in PostgreSQL.
//!
//! Every query goes the same first steps. `parse` refuses what is too large. `bind` makes a `plan`
//! of it, with the expressions of `wasmgrid-expr`, and `optimize` rewrites that. A plan holds no rows and no parameter's
//! value, so one serves many runs. `exec` runs it over Arrow arrays, reserving memory before it takes any.
//!
//! A statement that writes is a query too, whose rows `write` turns into changes.
//!
//! A job's query stops there: [`run_local`] runs the plan on the job's own thread and snapshots.
//!
//! A client's query goes on in `cluster`, behind the feature of that name. `place` puts an exchange wherever an operator
//! needs rows from another partition. Every node gets that same plan, and runs the parts below the exchanges on its own rows.

mod access;
mod bind;
mod budget;
#[cfg(feature = "cluster")]
mod cluster;
#[cfg(feature = "cluster")]
mod define;
mod error;
mod exec;
#[cfg(feature = "cluster")]
mod filter;
mod limits;
mod local;
mod optimize;
mod output;
mod parse;
mod plan;
mod plans;
mod prepare;
mod system;
mod threads;
mod write;

#[cfg(feature = "cluster")]
pub use cluster::{Caller, Engine, Outcome, Part, Rows, Statement, Transaction};
#[cfg(feature = "cluster")]
pub use filter::RowFilter;
pub use local::run_local;
pub use wasmgrid_model::lexer::Kind;
pub use wasmgrid_store::{LocalQuery, LocalTable, LocalWrites};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/sql.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/sql-writes.md")]
struct Writes;
