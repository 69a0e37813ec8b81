//! `wasmgrid job`, and finding the component that a JOB argument names.

mod build;
mod new;
mod python;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use serde_json::json;
use wasmgrid_client::{Deployment, Job, Module};

use crate::output::{Format, note};
use crate::session::Session;

macro_rules! bundled {
    ($($name:literal),*) => {
        [$(($name, include_bytes!(concat!("../../../../jobs/built/", $name, ".wasm")))),*]
    };
}

static BUNDLED: [(&str, &[u8]); 6] =
    bundled!("credit", "customer-summary", "local-sql", "star-report", "top-customers", "transfer");

/// Make, build and deploy jobs
#[derive(clap::Args)]
#[command(after_help = "Examples:
  wasmgrid job new reports
  wasmgrid job build reports
  wasmgrid job deploy reports --name shop
  wasmgrid run shop --cache invoices --broadcast")]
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
        /// Make a job and a test in Python instead
        #[arg(long)]
        python: bool,
    },
    /// Build a crate or a Python file into a component
    #[command(after_help = "Examples:\n  wasmgrid job build reports --output reports.wasm")]
    Build {
        /// The crate's folder, or the .py file
        #[arg(default_value = ".")]
        dir: PathBuf,
        /// Where to write the component [default: DIR/target/NAME.wasm, or beside the .py file]
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Give a module a name in the cluster, in place of any that had the name
    #[command(after_help = "Examples:\n  wasmgrid job deploy reports --name shop")]
    Deploy {
        /// A .wasm or .py file, a job crate's folder (built first) or a bundled example
        job: String,
        /// What `run` and SQL's CALL will know it by
        #[arg(long)]
        name: String,
    },
    /// List the deployed jobs
    #[command(after_help = "Examples:\n  wasmgrid job list")]
    List,
    /// Free the name of a deployed job
    #[command(after_help = "Examples:\n  wasmgrid job drop shop")]
    Drop {
        /// Its name
        name: String,
    },
}

/// Runs a subcommand of `job`.
pub async fn run(args: Args, session: &Session) -> Result<()> {
    match args.command {
        Command::New { dir, python: true } => {
            new::create_python(&dir)?;
            let dir = dir.display();
            note(format_args!("Made {dir}. Edit jobs.py there, and test it with `pytest`."));
            note(format_args!("Run it with: wasmgrid run {dir}/jobs.py --cache invoices --broadcast"));
            Ok(())
        }
        Command::New { dir, .. } => {
            new::create(&dir)?;
            let dir = dir.display();
            note(format_args!("Made {dir}. Edit src/lib.rs there, and test it with `cargo test`."));
            note(format_args!("Run it with: wasmgrid run {dir} --cache invoices --broadcast"));
            Ok(())
        }
        Command::Build { dir, output } => {
            let (built, folder) = match python::is_python(&dir) {
                true => (python::build(&dir)?, dir.with_file_name("")),
                false => (build::build(&dir)?, dir.join("target")),
            };
            let file = output.unwrap_or_else(|| folder.join(&built.file_name));
            write_file(&file, &built.component)?;
            let mut output = session.output(["file", "bytes"]);
            output.row(&[json!(file.display().to_string()), json!(built.component.len())])?;
            Ok(output.finish()?)
        }
        Command::Deploy { job, name } => {
            Deployment::check_name(&name)?;
            let (module, grid) = (module(&job)?, session.connect().await?);
            grid.deploy(&name, &module).await?;
            print(grid.map().find_deployment(&name), session)
        }
        Command::List => print(&session.connect().await?.deployments().await?, session),
        Command::Drop { name } => {
            session.connect().await?.drop_deployment(&name).await?;
            note(format_args!("Dropped `{name}`."));
            Ok(())
        }
    }
}

/// The job that `JOB[:FUNCTION]` names. A path comes first, and may have a colon of its own; then a deployed name.
pub async fn find(spec: &str, session: &Session) -> Result<Job> {
    let (source, function) = match spec.rsplit_once(':') {
        Some((source, function)) if !Path::new(spec).exists() && !function.contains('/') => (source, Some(function)),
        _ => (spec, None),
    };
    if !is_path(source) && Deployment::check_name(source).is_ok() {
        match session.connect().await?.map().deployment_named(source) {
            Ok(_) => return Ok(Job::named(spec)),
            Err(error) if bundled(source).is_none() && !Path::new(source).is_dir() => {
                bail!("{error}. And {}", unknown(source))
            }
            Err(_) => {}
        }
    }
    let module = module(source)?;
    Ok(function.map_or_else(|| module.only_job(), |name| module.job(name)))
}

/// The module that `source` names: a file, a crate's folder, which is built first, or a bundled example.
fn module(source: &str) -> Result<Module> {
    let path = Path::new(source);
    Ok(match bundled(source) {
        Some(component) if !is_path(source) => Module::from_bytes(component)?,
        _ if path.is_file() && python::is_python(path) => Module::from_bytes(python::build(path)?.component)?,
        _ if path.is_file() => Module::from_file(path)?,
        _ if path.is_dir() => Module::from_bytes(build::build(path)?.component)?,
        _ => bail!(unknown(source)),
    })
}

fn is_path(source: &str) -> bool {
    Path::new(source).is_file() || Path::new(source).join("Cargo.toml").is_file()
}

fn unknown(source: &str) -> String {
    let names = BUNDLED.map(|(name, _)| name).join(", ");
    format!("`{source}` is not a file, a job crate's folder or a bundled job; those are {names}")
}

fn print<'a>(deployments: impl IntoIterator<Item = &'a Arc<Deployment>>, session: &Session) -> Result<()> {
    /// Enough for a person to tell versions apart.
    const HASH_SHOWN: usize = 12;
    let mut output = session.output(["name", "functions", "hash", "bytes"]);
    for deployment in deployments {
        let (names, hash): (Vec<&str>, _) = (deployment.jobs.iter().map(|job| &*job.name).collect(), deployment.hash());
        let functions = if session.format == Format::Json { json!(names) } else { json!(names.join(", ")) };
        let hash = if session.format == Format::Table { &hash[..HASH_SHOWN] } else { &hash };
        output.row(&[json!(deployment.name), functions, json!(hash), json!(deployment.bytes)])?;
    }
    Ok(output.finish()?)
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
