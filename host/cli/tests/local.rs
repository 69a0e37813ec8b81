//! `wasmgrid demo` and `wasmgrid dev`, which start nodes of their own.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStderr, Command, Output, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

/// Every `dev` wants the same few ports, and one that is stopped expects to find its own free again.
fn take_dev_ports() -> MutexGuard<'static, ()> {
    static PORTS: Mutex<()> = Mutex::new(());
    PORTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A home and a folder for temporary files, in one.
struct Home(TempDir);

/// A command that is still running, and is killed when this is dropped.
struct Running(Child, Lines<BufReader<ChildStderr>>);

impl Home {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_wasmgrid"));
        command.args(line.split(' ')).env_clear().current_dir(&self.0).stdin(Stdio::null());
        command.env("HOME", self.0.path()).env("TMPDIR", self.0.path());
        command
    }

    fn rows(&self, line: &str) -> Vec<Value> {
        let Output { status, stdout, stderr } = self.command(line).args(["--format", "json"]).output().unwrap();
        assert!(status.success(), "{line}: {}", String::from_utf8_lossy(&stderr));
        stdout.lines().map(|row| serde_json::from_str(&row.unwrap()).unwrap()).collect()
    }

    #[track_caller]
    fn refuses(&self, line: &str, cause: &str) {
        let Output { status, stderr, .. } = self.command(line).output().unwrap();
        let stderr = String::from_utf8_lossy(&stderr);
        assert!(matches!(status.code(), Some(1 | 2)) && stderr.contains(cause), "{line}: {status}, {stderr}");
    }

    /// Starts a command, and reads its messages up to one that starts with `until`.
    fn start(&self, line: &str, until: &str) -> Running {
        let mut child = self.command(line).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let messages = BufReader::new(child.stderr.take().unwrap()).lines();
        let mut running = Running(child, messages);
        let mut messages = running.1.by_ref().map(Result::unwrap).inspect(|message| println!("{message}"));
        assert!(messages.any(|message| message.starts_with(until)), "{line} ended early");
        running
    }

    fn files(&self) -> usize {
        std::fs::read_dir(&self.0).unwrap().count()
    }

    /// The processes that have this folder on their command line.
    fn processes(&self) -> usize {
        let listing = Command::new("ps").args(["-A", "-ww", "-o", "args="]).output().unwrap().stdout;
        String::from_utf8_lossy(&listing).lines().filter(|line| line.contains(self.0.path().to_str().unwrap())).count()
    }

    fn eventually(&self, holds: impl Fn(&Self) -> bool) -> bool {
        (0..600).any(|_| {
            std::thread::sleep(Duration::from_millis(50));
            holds(self)
        })
    }
}

impl Running {
    fn stop(mut self, signal: Signal) -> Option<i32> {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
        self.0.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn the_demo_agrees_three_ways_and_leaves_nothing() {
    let home = Home::new();
    let rows = home.rows("demo --customers 2000 --customers 5");
    let runs = [5, 2000].into_iter().flat_map(|size| ["pull", "broadcast", "partitions"].map(|way| (size, way)));
    assert_eq!(rows.len(), 6);
    for (row, (customers, approach)) in rows.iter().zip(runs) {
        assert_eq!((&row["customers"], &row["approach"]), (&json!(customers), &json!(approach)));
        assert_eq!(row["top"], json!(wasmgrid_workload::top_customers(customers, 10)));
    }
    let bytes = |at: usize| rows[at]["bytes"].as_u64().unwrap();
    // A pull gets sealed rows, which are a few bytes each. What a broadcast gets does not grow with them.
    assert!(bytes(3) > bytes(0) + 2000 * 3 * 2 && (1..=1000).contains(&bytes(4)), "{rows:?}");
    assert_eq!((home.files(), home.processes()), (0, 0));
    home.refuses("demo --customers 0", "--customers");
}

#[test]
fn a_demo_that_is_interrupted_or_killed_leaves_nothing() {
    let home = Home::new();
    let demo = home.start("demo --customers 1000000", "Loading");
    assert!(home.files() > 0 && home.processes() >= 3);
    assert_eq!(demo.stop(Signal::INT), Some(1));
    assert_eq!((home.files(), home.processes()), (0, 0));

    home.start("demo --customers 1000000", "Loading").stop(Signal::KILL);
    assert!(home.eventually(|home| home.files() == 0 && home.processes() == 0));
}

#[cfg(feature = "sql")]
#[test]
fn dev_prints_a_url_that_psql_takes_and_keeps_it() {
    let (_ports, home) = (take_dev_ports(), Home::new());
    let logins = [(); 2].map(|()| {
        let mut dev = home.start("dev --nodes 1", "For psql");
        let line = dev.1.next().unwrap().unwrap();
        let url = line.split('\'').nth(1).unwrap();
        let answer = Command::new("psql").args(["-XAtc", "select current_user", url]).output().unwrap();
        assert_eq!(answer.stdout, b"dev\n", "{answer:?}");
        assert_eq!(home.rows("user list"), [json!({"name": "dev", "role": "admin"})]);
        assert_eq!(dev.stop(Signal::TERM), Some(0));
        url.split('@').next().unwrap().to_owned()
    });
    assert_eq!(logins[0], logins[1]);
}

#[test]
fn dev_starts_a_memory_only_cache_empty_and_says_so() {
    let (_ports, home) = (take_dev_ports(), Home::new());
    std::fs::write(home.0.path().join("ids.csv"), "id\n47\n").unwrap();
    let dev = home.start("dev", "Ready");
    for line in ["kept", "logins --memory-only", "codes --memory-only --replicated"] {
        home.rows(&format!("load {line} ids.csv --key id"));
    }
    assert_eq!(dev.stop(Signal::TERM), Some(0));

    let mut dev = home.start("dev", "`logins` is memory-only, so it starts empty");
    assert!(dev.1.any(|message| message.unwrap().starts_with("Ready")));
    assert_eq!(["kept", "logins", "codes"].map(|cache| home.rows(&format!("scan {cache}")).len()), [1, 0, 0]);
    home.rows("load logins ids.csv");
    assert_eq!(home.rows("scan logins"), [json!({"id": 47})]);
}

#[test]
fn dev_is_found_with_no_flags_and_keeps_its_data_and_ports() {
    let (_ports, home) = (take_dev_ports(), Home::new());
    let addresses = || home.rows("status").iter().map(|node| node["address"].clone()).collect::<Vec<_>>();
    home.refuses("status", "wasmgrid dev");

    let dev = home.start("dev --data grid", "Ready");
    std::fs::write(home.0.path().join("notes.csv"), "id,text\n47,kept\n").unwrap();
    home.rows("load notes notes.csv --key id");
    let before = addresses();
    assert_eq!(before.len(), 3);
    home.refuses("dev --data grid", "already running");
    assert_eq!((dev.stop(Signal::INT), home.processes()), (Some(0), 0));

    home.refuses("status", "wasmgrid dev");
    home.refuses("dev --data grid --nodes 2", "remove-node");
    home.refuses("dev --data .", "other files");

    let dev = home.start("dev --data grid --nodes 4", "Ready");
    assert_eq!(home.rows("get notes 47"), [json!({"id": 47, "text": "kept"})]);
    assert_eq!((addresses().len(), &addresses()[..3]), (4, &before[..]));
    home.rows("remove-node n2");
    assert_eq!(dev.stop(Signal::TERM), Some(0));

    let dev = home.start("dev --data grid", "Ready");
    assert_eq!((addresses().len(), home.rows("scan notes").len()), (3, 1));
    dev.stop(Signal::KILL);
    assert!(home.eventually(|home| home.processes() == 0));
}
