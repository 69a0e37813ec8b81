//! Where `scan` and `sql` send their rows: standard output, or a CSV, JSON Lines or Parquet file.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use wasmgrid_model::ColumnDef;
use wasmgrid_record::Batch;
use wasmgrid_replace::{Access, Replacement};

use crate::exit::Usage;
use crate::output::{Format, Output, count, note};
use crate::parquet;
use crate::session::Session;
use crate::signal::stop_requested;

/// The `--output` flag.
#[derive(Clone, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Destination {
    /// Write the rows to a .csv, .jsonl or .parquet file, which is replaced only once all of them are there
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

/// Rows on their way out. A file appears only at [`Export::finish`].
pub struct Export {
    writer: Writer,
    file: Option<Replacement>,
    rows: u64,
}

enum Writer {
    Text(Output),
    Parquet(Box<parquet::Writer>),
}

impl Destination {
    /// Runs the work that writes the rows. Ctrl-C drops it, so that no half-written file is left behind.
    pub async fn unless_stopped(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let Some(path) = &self.output else { return work.await };
        tokio::select! {
            done = work => done,
            () = stop_requested()? => anyhow::bail!("stopped; {} was not written", path.display()),
        }
    }

    /// Starts writing rows with these columns.
    pub fn open(&self, session: &Session, columns: &[ColumnDef]) -> Result<Export> {
        match &self.output {
            Some(path) => Export::to_file(path, columns).with_context(|| cannot_write(path)),
            None => {
                let writer = Writer::Text(session.output(columns.iter().map(|column| &column.name)));
                Ok(Export { writer, file: None, rows: 0 })
            }
        }
    }
}

impl Export {
    /// As [`Export::batch`], on another thread: a pager may hold the write up, and connections need tending meanwhile.
    pub async fn send(mut self, rows: Batch) -> Result<Self> {
        tokio::task::spawn_blocking(move || self.batch(&rows).map(|()| self)).await?
    }

    /// Starts a file, in the format that its name's ending gives.
    pub fn to_file(path: &Path, columns: &[ColumnDef]) -> Result<Self> {
        let format = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("csv") => Some(Format::Csv),
            Some("jsonl" | "ndjson") => Some(Format::Json),
            Some("parquet") => None,
            _ => return Err(Usage("end its name in .csv, .jsonl or .parquet, to pick the format".into()).into()),
        };
        let replacement = Replacement::start(path, Access::Usual)?;
        let mut file = replacement.file().try_clone()?;
        if format == Some(Format::Csv) {
            // Without a byte-order mark, Excel does not read the file as UTF-8.
            file.write_all("\u{feff}".as_bytes())?;
        }
        let writer = match format {
            Some(format) => {
                Writer::Text(Output::new(Box::new(file), format, columns.iter().map(|column| &column.name)))
            }
            None => Writer::Parquet(Box::new(parquet::Writer::new(file, columns)?)),
        };
        Ok(Self { writer, file: Some(replacement), rows: 0 })
    }

    /// Adds rows.
    pub fn batch(&mut self, rows: &Batch) -> Result<()> {
        self.rows += rows.len() as u64;
        let written = match &mut self.writer {
            Writer::Text(output) => output.batch(rows).map_err(Into::into),
            Writer::Parquet(writer) => writer.batch(rows),
        };
        match &self.file {
            Some(file) => written.with_context(|| cannot_write(file.path())),
            None => written,
        }
    }

    /// Writes whatever is left, and puts the file in its place.
    pub fn finish(self) -> Result<()> {
        let done =
            self.file.as_ref().map(|file| format!("Wrote {} to {}.", count(self.rows, "row"), file.path().display()));
        self.close()?;
        done.into_iter().for_each(note);
        Ok(())
    }

    /// As [`Export::finish`], without a word.
    pub fn close(self) -> Result<()> {
        let written = match self.writer {
            Writer::Text(output) => output.finish().map_err(Into::into),
            Writer::Parquet(writer) => writer.finish(),
        };
        let Some(file) = self.file else { return written };
        let failed = cannot_write(file.path());
        written.and_then(|()| Ok(file.finish()?)).context(failed)
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
