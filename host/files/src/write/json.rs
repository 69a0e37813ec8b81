//! Rows as JSON Lines.

use super::Cell;

/// What goes before each column's value: `"a":`, `,"b":`.
pub(super) fn prefixes(names: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<Vec<u8>> {
    let quoted = names.into_iter().map(|name| serde_json::Value::from(name.as_ref()));
    quoted.enumerate().map(|(at, name)| format!("{}{name}:", if at == 0 { "" } else { "," }).into_bytes()).collect()
}

/// Writes one object.
#[inline]
pub(super) fn write_row<'a>(out: &mut Vec<u8>, prefixes: &[Vec<u8>], cells: impl Iterator<Item = Cell<'a>>) {
    out.push(b'{');
    for (prefix, cell) in prefixes.iter().zip(cells) {
        out.extend_from_slice(prefix);
        match cell {
            Cell::Number(json) | Cell::Json(json) => out.extend_from_slice(json.as_bytes()),
            Cell::Value(value) => serde_json::to_writer(&mut *out, &value).expect("every cell has a JSON form"),
        }
    }
    out.extend_from_slice(b"}\n");
}
