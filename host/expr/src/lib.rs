//! SQL's types and scalar expressions, with the meaning that PostgreSQL 15 gives them.
//!
//! Take `total * 2 > $1`. [`Dialect`] parses it. [`bind`] asks a [`Scope`] for the column and the parameter, picks an
//! overload for each operator, puts in the casts, and folds constants; that gives an [`Expr`], in which every type is
//! known. [`Expr::resolve`] puts in the parameter's value. A [`Program`] then evaluates it over Arrow arrays.
//!
//! Beside its [`SqlType`], binding works out an expression's [`PgType`], which is what PostgreSQL's clients are told.
//!
//! Whatever cannot be given PostgreSQL's answer is refused: by `Refused` while binding, and by `JobFailed` later.

mod assign;
mod bind;
mod cast;
mod coerce;
mod columns;
mod constant;
mod dialect;
mod display;
mod eval;
mod expr;
mod fold;
mod functions;
pub mod numeric;
mod pattern;
mod pg_type;
mod regex;
mod session;
mod text_form;
mod text_out;
mod time;
mod types;

pub use sqlparser;
use wasmgrid_model::Error;

pub use crate::assign::{assign, read_parameter};
pub use crate::bind::{Scope, Usage, before_cast, bind, bind_declared, column_name, exported};
pub use crate::cast::Conversion;
pub use crate::coerce::{cast, compare_rows, unify};
pub use crate::columns::{INLINE_BYTES_MAX, from_column, from_column_as, from_stored, to_column};
pub use crate::constant::{Constant, array_of};
pub use crate::dialect::Dialect;
pub use crate::eval::{Meter, Program, Stop};
pub use crate::expr::{ColumnId, Comparison, Expr, Function};
pub use crate::functions::{Builtin, Sought, call, look_up, quote_name, reserved_words, unknown_function};
pub use crate::pg_type::{PgKind, PgType, ResultColumn};
pub use crate::session::Session;
pub use crate::text_out::{
    write_date, write_decimal, write_float, write_real, write_text, write_timestamp, write_uuid,
};
pub use crate::time::{InForce, Zone};
pub use crate::types::{Element, Numeric, Places, SqlType};

/// The error for a value that an expression cannot take or give.
#[cold]
fn fail(message: impl Into<String>) -> Error {
    Error::job_failed(message)
}

/// The start of something that the user wrote, short enough for a message.
fn brief(text: impl std::fmt::Display) -> String {
    const CHARS_MAX: usize = 60;
    let mut text = text.to_string();
    if let Some((end, _)) = text.char_indices().nth(CHARS_MAX) {
        text.replace_range(end.., "…");
    }
    text
}
