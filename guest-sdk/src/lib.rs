//! Write jobs that run where the rows are.
//!
//! A job is a function that takes a [`Context`], or a [`Transaction`] if it writes. It sees the rows of its *scope*
//! (some affinity keys, or whole partitions) and the replicated caches. `wasmgrid job new` makes a crate for it.
//!
//! ```
//! use wasmgrid_sdk::{Context, Decimal, Record, Result, export, job};
//!
//! #[derive(Record)]
//! struct Invoice {
//!     total: Decimal,
//! }
//!
//! #[job(reduce = add)]
//! fn revenue(cx: &Context) -> Result<Decimal> {
//!     Ok(cx.cache::<Invoice>("invoices")?.scan().map(|invoice| invoice.total).sum())
//! }
//!
//! fn add(parts: Vec<Decimal>) -> Decimal {
//!     parts.iter().sum()
//! }
//!
//! export!(revenue);
//! # fn main() {}
//! ```

mod cache;
mod columns;
mod context;
mod emit;
mod error;
mod filter;
mod finite;
mod fold;
mod host;
#[allow(missing_docs, reason = "only the macros use it")]
mod job;
mod lane;
mod row;
mod scan;
mod sql;
mod sums;
#[cfg(all(feature = "testing", not(target_family = "wasm")))]
pub mod testing;
mod text;

pub use cache::{Cache, CacheMut};
pub use columns::Columns;
pub use context::{Access, Context, Transaction};
pub use error::{Error, ErrorKind, Result};
pub use filter::{Col, Condition, Filtered, col};
pub use job::Job;
pub use row::{Row, Shape};
pub use scan::{Batches, Scan};
pub use sql::Query;
pub use text::Text;
pub use wasmgrid_macros::{SdkRecord as Record, job};
pub use wasmgrid_record as record;
pub use wasmgrid_record::{AffinityKey, AsValue, Date, Decimal, Field, Key, Record, Timestamp, Uuid, Value, ValueRef};

/// The standard map with a faster hasher. Make one with `HashMap::default()`.
pub type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;

/// The standard set with a faster hasher. Make one with `HashSet::default()`.
pub type HashSet<T> = std::collections::HashSet<T, foldhash::fast::RandomState>;

/// Lists the module's jobs. A crate has one such list, at its top level.
#[macro_export]
macro_rules! export {
    ($($job:path),+ $(,)?) => {
        const _: () = {
            const JOBS: &[$crate::__private::Entry] = &[$(<$job as $crate::Job>::ENTRY),+];

            #[allow(dead_code)]
            struct Module;

            impl $crate::__private::Module for Module {
                const JOBS: &[$crate::__private::Entry] = JOBS;
            }

            // Also keeps the compiler from calling the jobs unused in a native build.
            assert!($crate::__private::names_differ(JOBS), "two of these jobs have the same name");

            #[cfg(target_family = "wasm")]
            $crate::__private::bindings::export_module!(Module);
        };
    };
}

/// What the macros expand to.
#[doc(hidden)]
pub mod __private {
    #[cfg(target_family = "wasm")]
    pub use crate::host::wasm::bindings;
    pub use crate::job::*;
}

#[cfg(doctest)]
#[doc = include_str!("../../docs/jobs.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../../docs/emit.md")]
struct Emitting;
