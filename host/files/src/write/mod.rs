//! Writes rows as CSV, JSON Lines or Parquet that loads back to the same rows.

pub(crate) mod csv;
mod json;

use std::io::Write;
use std::path::Path;

use anyhow::Context;
use wasmgrid_model::{ColumnDef, Result};
use wasmgrid_record::{Batch, ValueRef};
use wasmgrid_replace::{Access, Replacement};

use crate::{parquet, plain};

/// Text is written in pieces of about this size.
const BUFFER_BYTES: usize = 64 << 10;

/// A file of rows that is being written. It appears, or replaces the old one, only at [`Export::finish`].
pub struct Export {
    writer: Writer,
    file: Replacement,
    rows: u64,
}

/// The kinds of file that can be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileFormat {
    /// With a byte-order mark and a header.
    Csv,
    /// An object on each line.
    JsonLines,
    /// It needs the `parquet` feature.
    Parquet,
}

/// Turns rows into lines of text, for any sink.
pub struct RowEncoder {
    /// What goes before each column's value in JSON; none for CSV.
    prefixes: Option<Vec<Vec<u8>>>,
}

/// A value to write.
#[derive(Clone, Copy, Debug)]
pub enum Cell<'a> {
    /// One of a column.
    Value(ValueRef<'a>),
    /// A number, as JSON has it.
    Number(&'a str),
    /// An array or an object, as one line of valid JSON.
    Json(&'a str),
}

enum Writer {
    /// With the text that is yet to be written.
    Text(RowEncoder, Vec<u8>),
    Parquet(Box<parquet::Writer>),
}

impl FileFormat {
    /// The format that a file's name ends in: `.csv`, `.jsonl`, `.ndjson` or `.parquet`.
    pub fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "csv" => Some(Self::Csv),
            "jsonl" | "ndjson" => Some(Self::JsonLines),
            "parquet" => Some(Self::Parquet),
            _ => None,
        }
    }
}

impl Export {
    /// Starts a file of rows with these columns.
    pub fn create(path: &Path, format: FileFormat, columns: &[ColumnDef]) -> Result<Self> {
        let names = columns.iter().map(|column| &column.name);
        let start = || {
            let file = Replacement::start(path, Access::Usual)?;
            let writer = match format {
                FileFormat::Csv => {
                    // Without a byte-order mark, Excel does not read the file as UTF-8.
                    let mut text = "\u{feff}".into();
                    Writer::Text(RowEncoder::csv(names, &mut text), text)
                }
                FileFormat::JsonLines => Writer::Text(RowEncoder::json_lines(names), Vec::new()),
                FileFormat::Parquet => {
                    Writer::Parquet(Box::new(parquet::Writer::new(file.file().try_clone()?, columns)?))
                }
            };
            anyhow::Ok(Self { writer, file, rows: 0 })
        };
        start().context(cannot_write(path)).map_err(plain)
    }

    /// Where the file will be.
    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// Adds rows.
    pub fn write(&mut self, rows: &Batch) -> Result<()> {
        self.rows += rows.len() as u64;
        let written = match &mut self.writer {
            Writer::Text(encoder, text) => (0..rows.len()).try_for_each(|row| {
                encoder.push(text, rows.columns.iter().map(|column| Cell::Value(column.get(row))));
                if text.len() >= BUFFER_BYTES {
                    self.file.file().write_all(text)?;
                    text.clear();
                }
                Ok(())
            }),
            Writer::Parquet(writer) => writer.batch(rows),
        };
        written.with_context(|| cannot_write(self.path())).map_err(plain)
    }

    /// Writes whatever is left, and puts the file in its place, on the disk. Returns how many rows it has.
    pub fn finish(self) -> Result<u64> {
        let failed = cannot_write(self.path());
        let written = match self.writer {
            Writer::Text(_, text) => self.file.file().write_all(&text).map_err(Into::into),
            Writer::Parquet(writer) => writer.finish(),
        };
        written.and_then(|()| Ok(self.file.finish()?)).context(failed).map_err(plain)?;
        Ok(self.rows)
    }
}

impl RowEncoder {
    /// CSV that is safe in a spreadsheet. It adds the header to `out`.
    pub fn csv(names: impl IntoIterator<Item = impl AsRef<str>>, out: &mut Vec<u8>) -> Self {
        let names: Vec<_> = names.into_iter().collect();
        csv::write_row(out, names.iter().map(|name| Cell::Value(ValueRef::Text(name.as_ref()))));
        Self { prefixes: None }
    }

    /// JSON Lines. Decimals, bytes, dates, times and floats that are not finite are strings.
    pub fn json_lines(names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self { prefixes: Some(json::prefixes(names)) }
    }

    /// Adds a row to `out`, with a cell for each column.
    #[inline]
    pub fn push<'a>(&self, out: &mut Vec<u8>, cells: impl Iterator<Item = Cell<'a>>) {
        match &self.prefixes {
            Some(prefixes) => json::write_row(out, prefixes, cells),
            None => csv::write_row(out, cells),
        }
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
