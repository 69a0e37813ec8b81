//! Reads CSV, TSV and their kin.

use std::collections::HashSet;

use wasmgrid_model::count;
use wasmgrid_model::limits::COLUMNS_MAX;
use wasmgrid_record::ValueRef;

use super::split::{SplitCell, SplitRow, Splitter};
use super::text::Text;
use crate::Options;
use crate::chunk::{CHUNK_BYTES, CHUNK_CELLS, Chunk, Field, Kind, loose};
use crate::write::csv::{is_formula, needs_quotes};

/// How many lines may stand above the header.
const TITLE_LINES_MAX: usize = 100;

/// The rows below the header.
pub struct Csv {
    splitter: Splitter,
    fields: Vec<Field>,
    delimiter: u8,
    null: Option<String>,
    /// Whether the header has quotes that it does not need, as when a program quotes everything.
    eager_quotes: bool,
    done: bool,
}

impl Csv {
    /// Reads up to the header, which is the first line that names the `key` columns.
    pub fn open(mut text: Text, key: &[String], options: &Options) -> Result<Self, (u64, String)> {
        let (offset, header) = find_header(text.rest(), key);
        let padded = has_padding(header);
        let delimiter = match options.delimiter {
            Some(delimiter) => delimiter.0,
            None if header.contains(DELIMITERS) => sniff(header).map_err(|cause| (text.line, cause))?,
            None => b',',
        };
        text.consume(offset);
        let mut splitter = Splitter::new(text, delimiter);
        splitter.padded = padded;
        let header = splitter.next()?.ok_or((1, "the file is empty; it needs a header line at least".to_owned()))?;
        if header.badly_quoted.is_some() {
            return Err((header.line, "a name in the header goes on after its closing quote".into()));
        }
        if header.len() > COLUMNS_MAX {
            return Err((header.line, format!("the header has more than {COLUMNS_MAX} columns")));
        }
        let field =
            |cell: SplitCell<'_>| Field { name: unguard(cell.text).trim().into(), line: header.line, kind: Kind::Csv };
        let fields = header.cells().map(field).collect();
        let eager_quotes = header.cells().any(|cell| cell.quoted && !needs_quotes(cell.text));
        Ok(Self { splitter, fields, delimiter, null: options.null.clone(), eager_quotes, done: false })
    }

    fn fill(&mut self, chunk: &mut Chunk) -> Result<(), (u64, String)> {
        let mut bytes = 0;
        for _ in 0..CHUNK_CELLS / self.fields.len() {
            let Some(row) = self.splitter.next()? else {
                self.done = true;
                break;
            };
            // Where every cell has quotes, they cannot set empty text apart from null.
            let quotes_count = !(self.eager_quotes && row.cells().all(|cell| cell.quoted));
            let is_bare = |cell: SplitCell<'_>| !(cell.quoted && quotes_count);
            if row.cells().all(|cell| is_bare(cell) && cell.text.trim_start().is_empty()) {
                continue;
            }
            if row.len() != self.fields.len() || row.badly_quoted.is_some() {
                chunk.faults.add(row.line, malformed(&row, &self.fields, self.delimiter));
                continue;
            }
            for (cell, column) in row.cells().zip(&mut chunk.rows.batch.columns) {
                if (cell.text.is_empty() || self.null.as_deref() == Some(cell.text)) && is_bare(cell) {
                    column.push_null();
                } else {
                    column.push(ValueRef::Text(unguard(cell.text))).map_err(|error| (row.line, error.to_string()))?;
                }
            }
            chunk.rows.lines.push(row.line);
            bytes += row.bytes();
            if bytes >= CHUNK_BYTES {
                break;
            }
        }
        Ok(())
    }
}

impl Iterator for Csv {
    type Item = Chunk;

    fn next(&mut self) -> Option<Chunk> {
        if self.done {
            return None;
        }
        let mut chunk = Chunk::new(self.fields.clone(), self.delimiter == b',');
        if let Err((line, cause)) = self.fill(&mut chunk) {
            chunk.faults.add(line, cause);
            self.done = true;
        }
        Some(chunk)
    }
}

const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];

/// The first line that names all of the key, or else some of it, and its offset. Failing that it is the first line, of
/// which the caller will complain.
fn find_header<'a>(text: &'a str, key: &[String]) -> (usize, &'a str) {
    let mut offset = 0;
    let lines = text.split(['\r', '\n']).map(|line| {
        offset += line.len() + 1;
        (offset - line.len() - 1, line)
    });
    let lines: Vec<_> = lines.filter(|(_, line)| !line.trim().is_empty()).take(TITLE_LINES_MAX + 1).collect();
    let key: Vec<String> = key.iter().map(|name| loose(name)).collect();
    let named = |line: &str| {
        let cells: HashSet<String> = line.split(DELIMITERS).map(loose).collect();
        key.iter().filter(|name| cells.contains(*name)).count()
    };
    // A line that starts inside quotes is the rest of a name with a line break in it.
    let is_open = |text: &str| text.matches('"').count() % 2 == 1;
    let naming = |count| {
        lines.iter().find(|(offset, line)| named(line) >= count && !(is_open(line) && is_open(&text[..*offset])))
    };
    naming(key.len()).or_else(|| naming(1)).or(lines.first()).copied().unwrap_or((text.len(), ""))
}

/// Only the header is sniffed: its names are plain, where the rows may be full of commas and semicolons.
fn sniff(header: &str) -> Result<u8, String> {
    let sniffed = csv_nose::Sniffer::new().sniff_bytes(header.as_bytes());
    let unclear = |error| format!("the delimiter is not clear ({error}); name it with --delimiter");
    sniffed.map(|metadata| metadata.dialect.delimiter).map_err(unclear)
}

/// Whether a space follows every delimiter, as in `id, name, total`.
fn has_padding(header: &str) -> bool {
    let mut unquoted = header.split('"').step_by(2).flat_map(|part| part.split(DELIMITERS).skip(1)).peekable();
    unquoted.peek().is_some() && unquoted.all(|after| after.starts_with(' '))
}

/// Takes away the apostrophe that keeps a spreadsheet from running text.
#[inline]
fn unguard(text: &str) -> &str {
    text.strip_prefix('\'').filter(|rest| is_formula(rest)).unwrap_or(text)
}

#[cold]
fn malformed(row: &SplitRow<'_>, fields: &[Field], delimiter: u8) -> String {
    let shown = |at: usize| row.cells().nth(at).map(|cell| ValueRef::Text(cell.text).quoted()).unwrap_or_default();
    let name = |at: usize| fields.get(at).map_or_else(|| (at + 1).to_string(), |field| format!("`{}`", field.name));
    if let Some(at) = row.badly_quoted {
        return format!("a quote in column {} is not closed, or not doubled; the cell reads {}", name(at), shown(at));
    }
    let (cells, wanted, delimiter) = (count(row.len(), "cell"), fields.len(), char::from(delimiter));
    if row.len() < wanted {
        let last = shown(row.len() - 1);
        return format!("{cells} where the header has {wanted}: the row ends at {last}, before {}", name(row.len()));
    }
    format!(
        "{cells} where the header has {wanted}: {} is extra; put quotes around a cell with {delimiter:?}",
        shown(wanted)
    )
}
