//! `wasmgrid watch`.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use wasmgrid_client::Role;

use crate::Cluster;

/// Positions come about once a second, so this bounds each wait.
const LINES_MAX: usize = 60;

struct Watcher {
    process: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Watcher {
    fn start(grid: &Cluster, flags: &str) -> Self {
        let mut command = grid.command(Role::Reader, &format!("watch stock --format json {flags}"));
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        Self { lines: BufReader::new(process.stdout.take().unwrap()).lines(), process }
    }

    fn lines(&mut self) -> impl Iterator<Item = Value> {
        self.lines.by_ref().take(LINES_MAX).map(|line| serde_json::from_str(&line.unwrap()).unwrap())
    }

    fn next(&mut self, field: &str) -> Value {
        self.lines().find(|line| line.get(field).is_some()).unwrap()
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

#[test]
fn a_watcher_that_is_stopped_goes_on_from_its_last_line_until_a_truncate() {
    let grid = Cluster::start(&[&[]]);
    grid.ok("cache create stock --columns 'id int, count int, note text' --key id");
    grid.exits(1, "watch stock").says("wasmgrid cache alter stock --keep-changes");
    grid.exits(2, "watch stock --from AQID").says("no position");
    grid.ok(r#"put stock '{"id": 1, "count": 5, "note": "bolts"}'"#);
    grid.ok("cache alter stock --keep-changes 10m");
    let change = |change, count| json!({ "change": change, "row": { "id": 1, "count": count, "note": "bolts" } });

    let mut watcher = Watcher::start(&grid, "--initial");
    assert_eq!(watcher.lines().next(), Some(change("put", 5)));
    grid.ok(r#"put stock '{"id": 1, "count": 4}'"#);
    assert_eq!(watcher.next("change"), change("put", 4));
    kill_process(Pid::from_child(&watcher.process), Signal::TERM).unwrap();
    let last = watcher.lines().last().unwrap();
    assert!(watcher.process.wait().unwrap().success());

    grid.ok("delete stock 1");
    let from = format!("--from {}", last["position"].as_str().unwrap());
    let mut watcher = Watcher::start(&grid, &from);
    assert_eq!(watcher.next("change"), change("delete", 4));
    grid.runtime.block_on(async { grid.nodes.grid().untyped("stock").await?.truncate().await }).unwrap();
    assert!(watcher.lines().all(|line| line.get("position").is_some()));
    assert_eq!(watcher.process.wait().unwrap().code(), Some(1));
    grid.exits(1, &format!("watch stock {from} --format csv")).says("was truncated").says("The last position is");
}
