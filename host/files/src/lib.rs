//! Reads, checks, loads and writes CSV, JSON and Parquet. It prints nothing, and has no command line.
//!
//! A [`Load`] reads all of an [`Input`], and writes its first row only if all of it is sound:
//!
//! ```no_run
//! use wasmgrid_client::{CacheSpec, Grid, Result};
//! use wasmgrid_files::{Input, Load, Options, Progress};
//!
//! # async fn example(grid: Grid) -> Result<()> {
//! let wanted = CacheSpec { name: "customers".into(), key: vec!["id".into()], ..CacheSpec::default() };
//! let input = Input::open("customers.csv".as_ref())?;
//! let checked = Load::open(&grid, wanted).await?.check(input, Options::default(), Progress::default()).await?;
//! checked.write(Progress::default()).await?;
//! # Ok(())
//! # }
//! ```
//!
//! An [`Export`] writes a file that loads back to the same rows, and a [`RowEncoder`] gives the same text for any other
//! sink. [`parse_value`] and [`JsonRow`] read what a person typed as a load reads a cell. Messages name an option by
//! its flag, such as `--null`.
//!
//! Inside, `read` gives any format as chunks of columns. `infer` chooses types, if the cache is new. `check` converts
//! every cell through `value` and keeps the rows in a `spool`, from which `load` sends them.

mod check;
mod chunk;
mod faults;
mod infer;
mod load;
mod options;
#[cfg_attr(not(feature = "parquet"), path = "parquet/absent.rs")]
mod parquet;
mod progress;
mod read;
mod spelling;
mod spool;
#[cfg(test)]
mod tests;
mod value;
mod write;

pub use load::{CheckedLoad, Load};
pub use options::{DateOrder, DecimalSeparator, Delimiter, Encoding, Options};
pub use progress::{Progress, Stage};
pub use read::Input;
pub use value::{JsonRow, parse_value};
use wasmgrid_model::{Error, ErrorKind};
pub use write::{Cell, Export, FileFormat, RowEncoder};

/// An error as callers get it: its whole chain as the message, and the cluster's kind if the cause is there.
fn plain(error: anyhow::Error) -> Error {
    let kind = error.chain().find_map(|cause| cause.downcast_ref::<Error>()).map_or(ErrorKind::Refused, Error::kind);
    Error::new(kind, format!("{error:#}"))
}
