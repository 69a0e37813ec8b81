//! The formats of `COPY`: text, CSV and binary. Nothing here does I/O.

mod records;
mod rows;
mod write;

pub use self::records::unescape;
pub use self::rows::Reader;
pub use self::write::Writer;

/// How the binary format begins, before its flags and the length of its extension.
const SIGNATURE: &[u8; 11] = b"PGCOPY\n\xff\r\n\0";
/// The letters that stand for control characters after a backslash.
const ESCAPES: [(u8, u8); 6] = [(b'b', 8), (b'f', 12), (b'n', b'\n'), (b'r', b'\r'), (b't', b'\t'), (b'v', 11)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Text,
    Csv,
    Binary,
}

/// A format and its options.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    pub format: Format,
    pub delimiter: u8,
    pub null: String,
    pub has_header: bool,
    pub matches_header: bool,
    pub quote: u8,
    pub escape: u8,
    /// This and the next two name columns, or all of them by `*`.
    pub always_quoted: Vec<String>,
    pub never_null: Vec<String>,
    pub null_in_quotes: Vec<String>,
}

impl Layout {
    /// With the format's defaults.
    pub fn new(format: Format) -> Self {
        let (delimiter, null) = if format == Format::Csv { (b',', String::new()) } else { (b'\t', "\\N".into()) };
        let (has_header, matches_header, always_quoted, never_null, null_in_quotes) = Default::default();
        let (quote, escape) = (b'"', b'"');
        Self {
            format,
            delimiter,
            null,
            has_header,
            matches_header,
            quote,
            escape,
            always_quoted,
            never_null,
            null_in_quotes,
        }
    }

    /// Whether what it writes could be read in two ways.
    pub fn is_ambiguous(&self) -> bool {
        let null_has = |byte| self.null.as_bytes().contains(&byte);
        [self.delimiter, b'\n', b'\r'].into_iter().any(null_has)
            || match self.format {
                Format::Csv => self.delimiter == self.quote || null_has(self.quote),
                _ => matches!(self.delimiter, b'\\' | b'.' | b'a'..=b'z' | b'0'..=b'9'),
            }
    }
}

/// Which of the `columns` an option has `named`.
fn chosen(named: &[String], columns: &[&str]) -> wasmgrid_model::Result<Vec<bool>> {
    let means = |name: &str, column: &str| name == "*" || name.eq_ignore_ascii_case(column);
    if let Some(name) = named.iter().find(|name| !columns.iter().any(|column| means(name, column))) {
        let message = format!("an option names the column `{}`, which the COPY does not have", crate::brief(name));
        return Err(crate::refused(wasmgrid_model::SqlState::INVALID_COLUMN_REFERENCE, message));
    }
    Ok(columns.iter().map(|column| named.iter().any(|name| means(name, column))).collect())
}
