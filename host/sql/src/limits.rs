//! Bounds on every query.

/// A query's text.
pub const QUERY_BYTES_MAX: usize = 1 << 20;
/// Its words and symbols, apart from literals and commas. This bounds how deep its syntax tree can be.
pub const WORDS_MAX: usize = 16_384;
/// Parentheses and subqueries within each other.
pub const NESTING_MAX: usize = 50;
/// Operators and calls on the way from an expression to one of its values.
pub const EXPRESSION_DEPTH_MAX: usize = 256;
/// Its tables and `SELECT`s, counting a common table expression's at each use.
pub const RELATIONS_MAX: usize = 256;
/// Its parameters.
pub const PARAMETERS_MAX: usize = 4096;
/// The text that one function builds from one batch of rows.
pub const BUILT_BYTES_MAX: u64 = 256 << 20;
/// The text that one function builds from constants, since every row may get a copy.
pub const CONSTANT_BYTES_MAX: u64 = 1 << 20;
