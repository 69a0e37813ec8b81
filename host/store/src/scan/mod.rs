//! Reading a snapshot's rows, a batch at a time.

#[cfg(feature = "arrow")]
mod arrays;
mod cursor;
mod filter;
mod stream;
mod test;
mod weave;

use std::ops::Bound;

pub use cursor::Cursor;
use wasmgrid_record::Value;

/// Which rows a scan reads.
#[derive(Clone, Debug, PartialEq)]
pub enum Rows {
    /// All of them, in no order.
    All,
    /// All of them, in the order of their affinity keys.
    Grouped,
    /// Those with this affinity key, found by index.
    Affinity(Value),
    /// Those that pass a [`Test::Range`].
    Range {
        /// The column's position in the schema.
        column: u16,
        /// The low end.
        low: Bound<Value>,
        /// The high end.
        high: Bound<Value>,
        /// If given, only rows with this affinity key count.
        affinity: Option<Value>,
    },
}

/// What one cell of a row must be for a scan to read the row.
#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    /// The column's position in the schema.
    pub column: u16,
    /// What is asked of the cell.
    pub test: Test,
}

/// A question about a cell. A null passes only [`Test::Null`].
///
/// The values must fit the column, and not be null. Text compares by its bytes, and floats by IEEE 754's total order,
/// except that the two zeros are equal.
#[derive(Clone, Debug, PartialEq)]
pub enum Test {
    /// It is within bounds. An ordered index on the column makes this faster and changes no answer.
    Range {
        /// The low end.
        low: Bound<Value>,
        /// The high end.
        high: Bound<Value>,
    },
    /// It is one of these.
    In(Vec<Value>),
    /// It is none of these.
    NotIn(Vec<Value>),
    /// It is null.
    Null,
    /// It is not null.
    NotNull,
    /// It is text that starts with this.
    Prefix(String),
    /// It is text that ends with this.
    Suffix(String),
    /// It is text with this in it.
    Contains(String),
}
