//! The macros of `wasmgrid-sdk` and `wasmgrid-client`. Use them through those crates.

mod job;
mod record;

use proc_macro::TokenStream;
use quote::quote;
use syn::{Error, parse_macro_input};

/// Defines the derive for a crate that re-exports `wasmgrid_record` as `record`, so that its users need no other.
macro_rules! record_derive {
    ($function:ident, $name:ident, $via:ident) => {
        /// Makes a struct a record: each field stands for the column of its name.
        ///
        /// | On a field | Meaning |
        /// | --- | --- |
        /// | `#[key]` | It is in the key. Mark all of the key, in key order, or none of it. |
        /// | `#[affinity]` | It places the rows. Beside `#[key]` fields it is part of the key. |
        /// | `#[index]` | A cache created from the struct gets an index on it. |
        /// | `#[column("Name")]` | The column has this name. |
        /// | `#[decimal(12, 2)]` | The column has this precision and scale. Without it, a new one has 38 and 9. |
        #[proc_macro_derive($name, attributes(key, affinity, index, column, decimal))]
        pub fn $function(input: TokenStream) -> TokenStream {
            let expanded = record::derive(&parse_macro_input!(input), &quote!(::$via::record));
            expanded.unwrap_or_else(Error::into_compile_error).into()
        }
    };
}

record_derive!(sdk_record, SdkRecord, wasmgrid_sdk);
record_derive!(client_record, ClientRecord, wasmgrid_client);

/// Makes a function a job, which `export!` can list. It stays an ordinary function too.
///
/// It takes `&Context` to read or `&Transaction` to write, then at most one argument, and returns a `Result`. The
/// argument and the result are serde types.
///
/// With `#[job(reduce = merge)]` the cluster merges the results by `fn merge(parts: Vec<T>) -> T`. Adding
/// `finish = last` passes the total through `fn last(total: T) -> U`. Either may take a reference to the job's
/// argument as a second parameter, and may return a `Result`.
///
/// `#[job(emits = Line)]` declares that the rows which it passes to `emit` have the columns of the record `Line`.
#[proc_macro_attribute]
pub fn job(options: TokenStream, function: TokenStream) -> TokenStream {
    let function = parse_macro_input!(function);
    let entry = job::entry(options.into(), &function).unwrap_or_else(|error| job::failed(&function, error));
    quote!(#function #entry).into()
}
