//! Opens an input, in whatever format, and reads it from the top as often as it is asked to.

mod csv;
pub mod json;
mod record;
mod text;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::mpsc;

use anyhow::{Context, Result, bail};
use encoding_rs::Encoding;
use flate2::bufread::MultiGzDecoder;
use indicatif::ProgressBar;
use wasmgrid_model::ColumnDef;

use self::csv::Csv;
use self::json::Json;
use self::text::Text;
use super::Options;
use super::chunk::{Chunk, Field, Kind};
use super::spool::{Spool, no_room};
use crate::output::progress;
use crate::parquet;

const READ_BYTES: usize = 128 << 10;

/// Rows to load.
pub struct Input {
    /// What messages call it.
    pub name: String,
    source: Source,
}

enum Source {
    Text { file: File, gzip: bool, json: Option<bool> },
    Parquet(File),
    Rows(Vec<ColumnDef>, Spool),
}

type Chunks<'a> = Box<dyn Iterator<Item = Result<Chunk>> + Send + 'a>;

impl Input {
    /// Opens a file, or standard input for `-`. What cannot be read twice is copied to a temporary file.
    pub fn open(path: &Path) -> Result<Self> {
        let (name, file) = if path == Path::new("-") {
            ("standard input".to_owned(), copy(io::stdin().lock())?)
        } else {
            let name = path.display().to_string();
            let file = File::open(path).with_context(|| format!("cannot open {name}"))?;
            match file.metadata()?.file_type() {
                kind if kind.is_dir() => bail!("{name} is a folder; name one file in it"),
                kind if kind.is_file() => (name, file),
                _ => (name, copy(file)?),
            }
        };
        let mut magic = [0; 4];
        file.read_at(&mut magic, 0).with_context(|| format!("cannot read {name}"))?;
        let lower = name.to_ascii_lowercase();
        let ending = lower.trim_end_matches(".gz").rsplit('.').next();
        let json = match ending {
            Some("json" | "jsonl" | "ndjson") => Some(true),
            Some("csv" | "tsv") => Some(false),
            _ => None,
        };
        let source = match &magic {
            b"PK\x03\x04" | b"\xd0\xcf\x11\xe0" => bail!("{name} is a workbook or an archive; save its table as CSV"),
            b"PARE" if ending == Some("parquet") => bail!("{name} is encrypted; write it again without encryption"),
            b"PAR1" if json.is_none() => Source::Parquet(file),
            _ => Source::Text { file, gzip: magic.starts_with(b"\x1f\x8b"), json },
        };
        Ok(Self { name, source })
    }

    /// The rows that a query gave.
    pub fn of_query(columns: Vec<ColumnDef>, rows: Spool) -> Self {
        Self { name: "the query's result".into(), source: Source::Rows(columns, rows) }
    }

    /// What its rows are counted in.
    pub fn unit(&self) -> &'static str {
        if matches!(self.source, Source::Text { .. }) { "line" } else { "row" }
    }

    /// Hands each chunk to `visit`, until that returns false. Another thread reads ahead.
    pub fn read(
        &self,
        key: &[String],
        options: &Options,
        label: &'static str,
        mut visit: impl FnMut(Chunk) -> Result<bool>,
    ) -> Result<()> {
        let (sender, receiver) = mpsc::sync_channel(2);
        std::thread::scope(|scope| {
            let reader = scope.spawn(move || {
                let bar = progress(Some(self.bytes()?), label);
                for chunk in self.chunks(key, options, &bar)? {
                    if sender.send(chunk?).is_err() {
                        break;
                    }
                }
                anyhow::Ok(())
            });
            for chunk in receiver {
                if !visit(chunk)? {
                    break;
                }
            }
            // The Parquet library panics on some damaged files.
            let read = reader.join().unwrap_or_else(|_| bail!("it is damaged"));
            read.with_context(|| format!("cannot read {}", self.name))
        })
    }

    fn bytes(&self) -> io::Result<u64> {
        match &self.source {
            Source::Text { file, .. } | Source::Parquet(file) => Ok(file.metadata()?.len()),
            Source::Rows(_, rows) => Ok(rows.bytes),
        }
    }

    fn chunks(&self, key: &[String], options: &Options, bar: &ProgressBar) -> Result<Chunks<'_>> {
        let bar = bar.clone();
        match &self.source {
            Source::Text { file, gzip, json } => {
                let mut file = file.try_clone()?;
                file.rewind()?;
                let mut bytes: Box<dyn BufRead + Send> =
                    Box::new(BufReader::with_capacity(READ_BYTES, bar.wrap_read(file)));
                if *gzip {
                    bytes = Box::new(BufReader::with_capacity(READ_BYTES, MultiGzDecoder::new(bytes)));
                }
                let text = Text::new(bytes, options.encoding.unwrap_or(encoding_rs::UTF_8));
                Ok(text_chunks(text, *json, key, options).unwrap_or_else(|(line, cause)| {
                    let mut chunk = Chunk::default();
                    chunk.faults.add(line, cause);
                    Box::new([Ok(chunk)].into_iter())
                }))
            }
            Source::Parquet(file) => Ok(Box::new(parquet::read(file.try_clone()?, bar)?)),
            Source::Rows(columns, spool) => {
                let field =
                    |column: &ColumnDef| Field { name: column.name.clone(), line: 1, kind: Kind::Typed(column.ty) };
                let empty = move || Chunk::new(columns.iter().map(field).collect(), true);
                let chunks = spool.iter().map(move |rows| {
                    let rows = rows?.into_owned();
                    bar.inc(rows.batch.bytes() as u64);
                    Ok(Chunk { rows, ..empty() })
                });
                Ok(Box::new([Ok(empty())].into_iter().chain(chunks)))
            }
        }
    }
}

fn text_chunks(
    mut text: Text,
    json: Option<bool>,
    key: &[String],
    options: &Options,
) -> Result<Chunks<'static>, (u64, String)> {
    text.fill()?;
    let start = text.rest().trim_start();
    if start.chars().take(2).any(|c| c == '\0') {
        return Err((1, "the text has NUL bytes; if it is UTF-16, pass --encoding utf-16le or utf-16be".into()));
    }
    if options.delimiter.is_none() && json.unwrap_or_else(|| start.starts_with(['{', '['])) {
        if start.is_empty() {
            return Err((1, "the file is empty".into()));
        }
        return Ok(Box::new(Json::new(text).map(Ok)));
    }
    Ok(Box::new(Csv::open(text, key, options)?.map(Ok)))
}

fn copy(mut from: impl Read) -> Result<File> {
    let mut file = tempfile::tempfile().with_context(no_room)?;
    io::copy(&mut from, &mut file).with_context(no_room)?;
    Ok(file)
}

/// Reads the value of `--encoding`.
pub fn parse_encoding(label: &str) -> Result<&'static Encoding, String> {
    Encoding::for_label_no_replacement(label.as_bytes())
        .ok_or_else(|| "use a name such as utf-8, utf-16le, windows-1252, iso-8859-2, shift_jis or gbk".into())
}

/// Reads the value of `--delimiter`.
pub fn parse_delimiter(text: &str) -> Result<u8, String> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        &[byte] if !b"\"\r\n".contains(&byte) => Ok(byte),
        _ => Err("use `tab`, or one ASCII character that is not a quote or a line break".into()),
    }
}
