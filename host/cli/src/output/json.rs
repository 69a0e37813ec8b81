//! Rows as JSON Lines.

use std::io;

use wasmgrid_record::ValueRef;

use super::Cell;

/// A cell as JSON. Decimals, bytes, dates, times and floats that are not finite are strings.
pub fn json(value: ValueRef<'_>) -> serde_json::Value {
    serde_json::to_value(value).expect("every cell has a JSON form")
}

/// What goes before each column's value: `"a":`, `,"b":`.
pub(super) fn prefixes(names: &[String]) -> Vec<Vec<u8>> {
    let prefix = |(at, name): (usize, &String)| {
        format!("{}{}:", if at == 0 { "" } else { "," }, serde_json::Value::from(name.as_str())).into_bytes()
    };
    names.iter().enumerate().map(prefix).collect()
}

/// Writes one object.
#[inline]
pub(super) fn write_row<'a>(
    out: &mut Vec<u8>,
    prefixes: &[Vec<u8>],
    cells: impl Iterator<Item = Cell<'a>>,
) -> io::Result<()> {
    out.push(b'{');
    for (prefix, cell) in prefixes.iter().zip(cells) {
        out.extend_from_slice(prefix);
        match cell {
            Cell::Number(json) | Cell::Json(json) => out.extend_from_slice(json.as_bytes()),
            Cell::Value(value) => serde_json::to_writer(&mut *out, &value)?,
        }
    }
    out.extend_from_slice(b"}\n");
    Ok(())
}
