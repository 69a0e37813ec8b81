//! Where `scan`, `sql` and `run` send their rows: standard output, or a CSV, JSON Lines or Parquet file.

use std::path::PathBuf;

use anyhow::Result;
use wasmgrid_files::FileFormat;
use wasmgrid_model::ColumnDef;
use wasmgrid_record::Batch;

use crate::exit::Usage;
use crate::output::{Output, count, note};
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
pub enum Export {
    Printed(Output),
    File(wasmgrid_files::Export),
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
        let Some(path) = &self.output else {
            return Ok(Export::Printed(session.output(columns.iter().map(|column| &column.name))));
        };
        let advice = "end its name in .csv, .jsonl or .parquet, to pick the format";
        let format = FileFormat::of(path).ok_or_else(|| Usage(format!("cannot write {}: {advice}", path.display())))?;
        Ok(Export::File(wasmgrid_files::Export::create(path, format, columns)?))
    }
}

impl Export {
    /// As [`Export::batch`], on another thread: a pager may hold the write up, and connections need tending meanwhile.
    pub async fn send(mut self, rows: Batch) -> Result<Self> {
        tokio::task::spawn_blocking(move || self.batch(&rows).map(|()| self)).await?
    }

    /// Adds rows.
    pub fn batch(&mut self, rows: &Batch) -> Result<()> {
        match self {
            Self::Printed(output) => Ok(output.batch(rows)?),
            Self::File(file) => Ok(file.write(rows)?),
        }
    }

    /// Writes whatever is left, and puts the file in its place.
    pub fn finish(self) -> Result<()> {
        match self {
            Self::Printed(output) => output.finish()?,
            Self::File(file) => {
                let path = file.path().to_owned();
                note(format_args!("Wrote {} to {}.", count(file.finish()?, "row"), path.display()));
            }
        }
        Ok(())
    }
}
