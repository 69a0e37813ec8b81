//! The commands, as a user runs them, against real node processes.

mod admin;
mod emitted;
mod expiry;
mod files;
mod jobs;
#[cfg(all(feature = "sql", feature = "parquet"))]
mod manual;
mod names;
mod rows;
#[cfg(feature = "sql")]
mod sql;
mod watch;

use std::process::{Command, Stdio};

use serde_json::Value;
use tokio::runtime::Runtime;
use wasmgrid_client::Role;
use wasmgrid_local::LocalCluster;

const BINARY: &str = env!("CARGO_BIN_EXE_wasmgrid");

struct Cluster {
    nodes: LocalCluster,
    runtime: Runtime,
}

/// What a command printed.
struct Printed {
    stdout: String,
    stderr: String,
}

impl Cluster {
    fn start(flags: &[&[&str]]) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        Self { nodes: runtime.block_on(LocalCluster::start_with(BINARY, flags)).unwrap(), runtime }
    }

    /// A command line, run in the cluster's folder.
    fn command(&self, role: Role, line: &str) -> Command {
        let mut command = self.nodes.command(role);
        command.current_dir(self.nodes.folder()).args(words(line));
        command
    }

    #[track_caller]
    fn exits(&self, code: i32, line: &str) -> Printed {
        exits(code, &mut self.command(Role::Admin, line))
    }

    #[track_caller]
    fn ok(&self, line: &str) -> Printed {
        self.exits(0, line)
    }

    /// The rows that it prints, in the order of their text.
    #[track_caller]
    fn rows(&self, line: &str) -> Vec<Value> {
        let stdout = self.ok(&format!("{line} --format json")).stdout;
        let mut lines: Vec<&str> = stdout.lines().collect();
        lines.sort_unstable();
        lines.into_iter().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.nodes.folder().join(name), content).unwrap();
    }
}

impl Printed {
    #[track_caller]
    fn says(self, part: &str) -> Self {
        assert!(self.stderr.contains(part), "{part:?} is not in: {}", self.stderr);
        self
    }
}

/// Splits a line at its spaces, except between single quotes.
fn words(line: &str) -> Vec<&str> {
    let parts = line.split('\'').enumerate();
    parts.flat_map(|(at, part)| if at % 2 == 1 { vec![part] } else { part.split_whitespace().collect() }).collect()
}

#[track_caller]
fn exits(code: i32, command: &mut Command) -> Printed {
    let output = command.stdout(Stdio::piped()).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    let printed = Printed { stdout: text(output.stdout), stderr: text(output.stderr) };
    assert_eq!(output.status.code(), Some(code), "{command:?}: {}", printed.stderr);
    printed
}
