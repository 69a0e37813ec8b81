//! Bounds on every query.

/// A query's text.
pub const QUERY_BYTES_MAX: usize = 1 << 20;
/// That of a statement that writes, whose values may be long. It has no more tokens than the longest query can.
pub const WRITE_TEXT_BYTES_MAX: usize = 16 << 20;
/// Its words and symbols, apart from literals and commas, and all but the longest row of a `VALUES`.
/// This bounds how deep its syntax tree can be.
pub const WORDS_MAX: usize = 16_384;
/// Parentheses and subqueries within each other.
pub const NESTING_MAX: usize = 50;
/// Operators and calls on the way from an expression to one of its values.
pub const EXPRESSION_DEPTH_MAX: usize = 256;
/// Its tables and `SELECT`s, counting a common table expression's at each use.
pub const RELATIONS_MAX: usize = 256;
/// Its calls of window functions, and random values that are drawn apart. With its relations, they bound its plan's depth.
pub const WINDOWS_MAX: usize = 256;
/// Its parameters.
pub const PARAMETERS_MAX: usize = 65_535;
/// The columns of all the tables in one `FROM`.
pub const FROM_COLUMNS_MAX: usize = 16_384;
/// The grouping sets of one `GROUP BY`.
pub const GROUPING_SETS_MAX: usize = 4096;
/// The text that an operator's expressions build from one row, and that an aggregate builds for one group.
pub const BUILT_BYTES_MAX: usize = 256 << 20;
