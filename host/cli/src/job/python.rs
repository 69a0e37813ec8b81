//! Making a module of a Python file.

use std::env;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::build::Built;
use super::write_file;

/// The guest library: paths within it, and their contents.
static LIBRARY: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/python.rs"));
/// Names the Python whose packages a job may import, if it is not `python3` on the path.
const PYTHON_VARIABLE: &str = "WASMGRID_PYTHON";

pub fn is_python(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "py")
}

/// The builder's messages go to stderr.
pub fn build(file: &Path) -> Result<Built> {
    let library = tempfile::tempdir().context("cannot make a temporary folder")?;
    LIBRARY.iter().try_for_each(|(path, text)| write_file(&library.path().join(path), text))?;
    let python = env::var_os(PYTHON_VARIABLE).filter(|name| !name.is_empty()).unwrap_or_else(|| "python3".into());
    let mut builder = Command::new(&python);
    builder.arg("-P").arg(library.path().join("_build.py")).arg(file).stdin(Stdio::null()).stderr(Stdio::inherit());
    let needs = format!("it takes Python 3.11 or later, on the path or named by {PYTHON_VARIABLE}");
    let output = builder.output().with_context(|| format!("cannot run {}; {needs}", python.display()))?;
    // An older one does not know the flag.
    ensure!(output.status.code() != Some(2), "{} did not build; {needs}", file.display());
    ensure!(output.status.success(), "{} did not build", file.display());
    Ok(Built {
        file_name: file.with_extension("wasm").file_name().unwrap_or_default().into(),
        component: output.stdout,
    })
}
