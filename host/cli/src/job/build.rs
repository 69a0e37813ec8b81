//! Compiling a crate to a component.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, iter};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use wit_component::DecodedWasm;

const TARGET: &str = "wasm32-wasip2";
/// Names the `bin` folder of the Rust toolchain that builds jobs, if it is not the one on the path.
const TOOLCHAIN_VARIABLE: &str = "WASMGRID_GUEST_TOOLCHAIN";

/// A crate's component.
pub struct Built {
    /// The library's name, with `.wasm`.
    pub file_name: OsString,
    /// The component's bytes.
    pub component: Vec<u8>,
}

/// Builds the crate in `folder`, unless Cargo finds it fresh. The compiler's messages go to stderr.
pub fn build(folder: &Path) -> Result<Built> {
    let shown = folder.display();
    ensure!(folder.join("Cargo.toml").is_file(), "{shown} has no Cargo.toml; `wasmgrid job new DIR` makes a job crate");
    check_target(folder)?;
    let file = compile(folder)?;
    let component = fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?;
    let has_jobs = exports_jobs(&component).with_context(|| format!("{} is not a component", file.display()))?;
    ensure!(has_jobs, "{shown} does not make a module of jobs; it must list them in `export!`");
    Ok(Built { file_name: file.file_name().unwrap_or_default().to_owned(), component })
}

fn check_target(folder: &Path) -> Result<()> {
    let output = tool("rustc", folder)?.args(["--print", "target-libdir", "--target", TARGET]).output();
    let output = output.with_context(|| missing("rustc"))?;
    ensure!(output.status.success(), "rustc failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    if Path::new(String::from_utf8_lossy(&output.stdout).trim()).is_dir() {
        return Ok(());
    }
    match toolchain() {
        Some(bin) => bail!("the toolchain in {TOOLCHAIN_VARIABLE} ({}) lacks the target {TARGET}", bin.display()),
        None => bail!("Rust's WebAssembly target is not installed; run: rustup target add {TARGET}"),
    }
}

/// Returns the component's file.
fn compile(folder: &Path) -> Result<PathBuf> {
    // As flags rather than profile settings, these hold whatever the crate's manifest says.
    let flags = format!(r#"target.{TARGET}.rustflags = ["-Ctarget-feature=+simd128", "-Coverflow-checks=on"]"#);
    let mut cargo = tool("cargo", folder)?;
    cargo.args(["rustc", "--lib", "--crate-type", "cdylib", "--release", "--target", TARGET, "--config", &flags]);
    // These would replace the flags above, and are meant for the host.
    cargo.env_remove("RUSTFLAGS").env_remove("CARGO_ENCODED_RUSTFLAGS");
    cargo.args(["--message-format", "json-render-diagnostics"]).stderr(Stdio::inherit());
    let output = cargo.output().with_context(|| missing("cargo"))?;
    ensure!(output.status.success(), "{} did not compile", folder.display());

    #[derive(Deserialize)]
    struct Message {
        filenames: Vec<PathBuf>,
    }
    // The crate itself is built last, after any dependency that is a `cdylib` too.
    let messages = output.stdout.rsplit(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok());
    let mut files = messages.flat_map(|message: Message| message.filenames);
    files.find(|file| file.extension().is_some_and(|extension| extension == "wasm")).context("Cargo made no .wasm file")
}

fn exports_jobs(component: &[u8]) -> Result<bool> {
    let DecodedWasm::Component(types, world) = wit_component::decode(component)? else { return Ok(false) };
    Ok(types.worlds[world].exports.keys().any(|key| types.name_world_key(key).starts_with("wasmgrid:job/jobs@")))
}

fn toolchain() -> Option<PathBuf> {
    env::var_os(TOOLCHAIN_VARIABLE).filter(|bin| !bin.is_empty()).map(PathBuf::from)
}

/// Runs in the crate's folder, so that its toolchain file and Cargo settings apply.
fn tool(name: &str, folder: &Path) -> Result<Command> {
    let bin = toolchain().map(std::path::absolute).transpose()?;
    let mut command = Command::new(bin.as_deref().unwrap_or(Path::new("")).join(name));
    if let Some(bin) = bin {
        let path = env::var_os("PATH").unwrap_or_default();
        command.env("RUSTC", bin.join("rustc"));
        command.env("PATH", env::join_paths(iter::once(bin).chain(env::split_paths(&path)))?);
    }
    command.current_dir(folder).stdin(Stdio::null());
    Ok(command)
}

fn missing(tool: &str) -> String {
    match toolchain() {
        Some(bin) => {
            format!("cannot run {tool} from {TOOLCHAIN_VARIABLE} ({}); set it to a `bin` folder", bin.display())
        }
        None => format!("cannot run {tool}; building a job needs Rust, from https://rustup.rs"),
    }
}
