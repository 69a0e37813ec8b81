//! Opens an input, in whatever format, and reads it from the top as often as it is asked to.

mod csv;
pub mod json;
mod split;
mod text;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::mpsc;

use anyhow::{Context, Result, bail};
use flate2::bufread::MultiGzDecoder;
use futures::{Stream, TryStreamExt};
use wasmgrid_model::{ColumnDef, Error};
use wasmgrid_record::Batch;

use self::csv::Csv;
use self::json::Json;
use self::text::Text;
use crate::chunk::{Chunk, Field, Kind, Lines, Rows};
use crate::progress::{Meter, Metered};
use crate::spool::{Spool, no_room};
use crate::{Options, Progress, Stage, parquet, plain};

const READ_BYTES: usize = 128 << 10;

/// Rows to load: CSV, TSV, JSON Lines or a JSON array, with or without gzip; Parquet; or batches.
pub struct Input {
    /// What messages call it.
    pub(crate) name: String,
    /// Hears of each reading.
    pub(crate) progress: Progress,
    source: Source,
}

enum Source {
    Text { file: File, gzip: bool, json: Option<bool> },
    Parquet(File),
    Rows(Vec<ColumnDef>, Spool),
}

type Chunks<'a> = Box<dyn Iterator<Item = Result<Chunk>> + Send + 'a>;

impl Input {
    /// Opens a file, whose format is known by its first bytes and its name. A pipe is copied to a temporary file.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let name = path.display().to_string();
        let opened = File::open(path).and_then(|file| Ok((file.metadata()?.file_type(), file)));
        match opened.map_err(|error| Error::refused(format!("cannot open {name}: {error}")))? {
            (kind, _) if kind.is_dir() => Err(Error::refused(format!("{name} is a folder; name one file in it"))),
            (kind, file) if kind.is_file() => Self::of_file(name, file).map_err(plain),
            (_, pipe) => Self::from_reader(&name, pipe),
        }
    }

    /// Copies all of `reader` to a temporary file, and takes it for a file with this name.
    pub fn from_reader(name: &str, reader: impl Read) -> Result<Self, Error> {
        to_temporary_file(reader).and_then(|file| Self::of_file(name.to_owned(), file)).map_err(plain)
    }

    /// Takes all of `batches`, which have these columns. Messages call them `name`.
    pub async fn from_batches(
        name: &str,
        columns: Vec<ColumnDef>,
        batches: impl Stream<Item = Result<Batch, Error>>,
        progress: Progress,
    ) -> Result<Self, Error> {
        let (mut batches, mut spool) = (std::pin::pin!(batches), Spool::default());
        let mut meter = progress.start(Stage::Receiving, None);
        while let Some(batch) = batches.try_next().await? {
            batch.check()?;
            if !batch.columns.iter().map(|cells| cells.ty()).eq(columns.iter().map(|column| column.ty)) {
                return Err(Error::refused(format!("a batch of {name} has other types than its columns")));
            }
            meter.add(batch.bytes());
            spool.push(Rows { lines: Lines::run(spool.rows + 1, batch.len()), batch }).map_err(plain)?;
        }
        Ok(Self { name: name.to_owned(), progress: Progress::default(), source: Source::Rows(columns, spool) })
    }

    fn of_file(name: String, file: File) -> Result<Self> {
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
        Ok(Self { name, progress: Progress::default(), source })
    }

    /// What its rows are counted in.
    pub(crate) fn unit(&self) -> &'static str {
        if matches!(self.source, Source::Text { .. }) { "line" } else { "row" }
    }

    /// Hands each chunk to `visit`, until that returns false. Another thread reads ahead.
    pub(crate) fn read(
        &self,
        key: &[String],
        options: &Options,
        stage: Stage,
        mut visit: impl FnMut(Chunk) -> Result<bool>,
    ) -> Result<()> {
        let (sender, receiver) = mpsc::sync_channel(2);
        std::thread::scope(|scope| {
            let reader = scope.spawn(move || {
                let meter = self.progress.start(stage, Some(self.bytes()?));
                for chunk in self.chunks(key, options, meter)? {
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

    fn chunks(&self, key: &[String], options: &Options, mut meter: Meter) -> Result<Chunks<'_>> {
        match &self.source {
            Source::Text { file, gzip, json } => {
                let mut file = file.try_clone()?;
                file.rewind()?;
                let mut bytes: Box<dyn BufRead + Send> =
                    Box::new(BufReader::with_capacity(READ_BYTES, Metered(file, meter)));
                if *gzip {
                    bytes = Box::new(BufReader::with_capacity(READ_BYTES, MultiGzDecoder::new(bytes)));
                }
                let text = Text::new(bytes, options.encoding.map_or(encoding_rs::UTF_8, |encoding| encoding.0));
                Ok(text_chunks(text, *json, key, options).unwrap_or_else(|(line, cause)| {
                    let mut chunk = Chunk::default();
                    chunk.faults.add(line, cause);
                    Box::new([Ok(chunk)].into_iter())
                }))
            }
            Source::Parquet(file) => Ok(Box::new(parquet::read(file.try_clone()?, meter)?)),
            Source::Rows(columns, spool) => {
                let field =
                    |column: &ColumnDef| Field { name: column.name.clone(), line: 1, kind: Kind::Typed(column.ty) };
                let empty = move || Chunk::new(columns.iter().map(field).collect(), true);
                let chunks = spool.iter().map(move |rows| {
                    let rows = rows?.into_owned();
                    meter.add(rows.batch.bytes());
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

fn to_temporary_file(mut from: impl Read) -> Result<File> {
    let mut file = tempfile::tempfile().with_context(no_room)?;
    io::copy(&mut from, &mut file).with_context(no_room)?;
    Ok(file)
}
