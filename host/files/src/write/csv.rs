//! Rows as CSV that is safe in a spreadsheet and loads back unchanged.
//!
//! A null is an empty cell and empty text is `""`, which the csv crate's writer cannot tell apart.

use std::io::Write;

use wasmgrid_record::ValueRef;

use super::Cell;

/// Whether text needs an apostrophe before it, lest a spreadsheet run it as a formula.
///
/// Apostrophes that are there already do not count, so `load` can always take exactly one away.
pub fn is_formula(text: &str) -> bool {
    text.trim_start_matches(['\'', ' ']).starts_with(['=', '+', '-', '@', '\t', '\r', '\n'])
}

/// Whether text must be quoted. A spreadsheet may split at any of these delimiters, and drop spaces around a bare cell.
pub fn needs_quotes(text: &str) -> bool {
    text.trim().len() < text.len().max(1) || text.bytes().any(|byte| b"\",;|\t\r\n".contains(&byte))
}

#[inline]
pub(super) fn write_row<'a>(out: &mut Vec<u8>, cells: impl Iterator<Item = Cell<'a>>) {
    for (at, cell) in cells.enumerate() {
        if at > 0 {
            out.push(b',');
        }
        match cell {
            Cell::Value(ValueRef::Null) => {}
            Cell::Value(ValueRef::Text(text)) => write_text(out, text),
            Cell::Value(ValueRef::Int(int)) => out.extend_from_slice(itoa::Buffer::new().format(int).as_bytes()),
            Cell::Value(value) => write!(out, "{value}").expect("a vector takes every byte"),
            Cell::Number(number) => out.extend_from_slice(number.as_bytes()),
            Cell::Json(json) => write_text(out, json),
        }
    }
    out.push(b'\n');
}

fn write_text(out: &mut Vec<u8>, text: &str) {
    let guard: &[u8] = if is_formula(text) { b"'" } else { b"" };
    if !needs_quotes(text) {
        out.extend_from_slice(guard);
        return out.extend_from_slice(text.as_bytes());
    }
    out.push(b'"');
    out.extend_from_slice(guard);
    let start = out.len();
    out.resize(start + 2 * text.len(), 0);
    let (_, _, written) = csv_core::quote(text.as_bytes(), &mut out[start..], b'"', b'"', true);
    out.truncate(start + written);
    out.push(b'"');
}
