//! `wasmgrid job`, and finding the component that a JOB argument names.

mod build;
mod new;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde_json::json;

use crate::output::note;
use crate::session::Session;

macro_rules! bundled {
    ($($name:literal),*) => {
        [$(($name, include_bytes!(concat!("../../../../jobs/built/", $name, ".wasm")))),*]
    };
}

static BUNDLED: [(&str, &[u8]); 6] =
    bundled!("credit", "customer-summary", "local-sql", "star-report", "top-customers", "transfer");

/// Make and build a crate of jobs
#[derive(clap::Args)]
#[command(after_help = "Examples:
  wasmgrid job new reports
  wasmgrid job build reports
  wasmgrid run reports --cache invoices --broadcast")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Make a crate with a job, a test, and its own copy of the SDK
    #[command(after_help = "Examples:\n  wasmgrid job new reports && cd reports && cargo test")]
    New {
        /// A folder that is empty or does not exist; the crate takes its name
        dir: PathBuf,
    },
    /// Build a crate into an optimised component
    #[command(after_help = "Examples:\n  wasmgrid job build reports --output reports.wasm")]
    Build {
        /// The crate's folder
        #[arg(default_value = ".")]
        dir: PathBuf,
        /// Where to write the component [default: DIR/target/NAME.wasm]
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

/// Runs `job new` or `job build`.
pub async fn run(args: Args, session: &Session) -> Result<()> {
    match args.command {
        Command::New { dir } => {
            new::create(&dir)?;
            let dir = dir.display();
            note(format_args!("Made {dir}. Edit src/lib.rs there, and test it with `cargo test`."));
            note(format_args!("Run it with: wasmgrid run {dir} --cache invoices --broadcast"));
            Ok(())
        }
        Command::Build { dir, output } => {
            let built = build::build(&dir)?;
            let file = output.unwrap_or_else(|| dir.join("target").join(&built.file_name));
            write_file(&file, &built.component)?;
            let mut output = session.output(["file", "bytes"]);
            output.row(&[json!(file.display().to_string()), json!(built.component.len())])?;
            Ok(output.finish()?)
        }
    }
}

/// The component that `source` names: a crate's folder, which is built first, or a bundled example.
pub fn component(source: &str) -> Result<Vec<u8>> {
    let folder = Path::new(source);
    match bundled(source) {
        Some(component) if !folder.join("Cargo.toml").is_file() => Ok(component.to_vec()),
        _ if folder.is_dir() => Ok(build::build(folder)?.component),
        _ => {
            let names = BUNDLED.map(|(name, _)| name).join(", ");
            bail!("`{source}` is not a file, a job crate's folder or a bundled job; those are {names}")
        }
    }
}

/// The bundled example with this name, whatever the current folder holds.
pub fn bundled(name: &str) -> Option<&'static [u8]> {
    BUNDLED.iter().find(|(known, _)| *known == name).map(|(_, component)| *component)
}

fn write_file(file: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let write = || {
        file.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(file, contents)
    };
    write().with_context(|| format!("cannot write {}", file.display()))
}
