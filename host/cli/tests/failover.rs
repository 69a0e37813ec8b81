//! Real processes that are killed, frozen, stopped, and started on the wrong folders.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures::TryStreamExt;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use wasmgrid_client::{Cache, CacheConfig, Error, ErrorKind, Record, Role};
use wasmgrid_local::{LocalCluster, LocalNode};

const BINARY: &str = env!("CARGO_BIN_EXE_wasmgrid");
/// Long enough for any failover on a very busy machine.
const PATIENCE: Duration = Duration::from_secs(60);
const WRITERS: i64 = 4;

#[derive(Record, Debug, PartialEq)]
struct Entry {
    #[key]
    id: i64,
    note: String,
}

/// Each row's id, and how its insert ended.
type Outcomes = Vec<(i64, Result<(), Error>)>;

/// Callers that insert new rows and read them back. An insert that a retry applied twice would find its own row.
struct Writers {
    ledger: Cache<Entry>,
    stop: Arc<AtomicBool>,
    tasks: Vec<JoinHandle<Outcomes>>,
}

impl Writers {
    async fn start(cluster: &LocalCluster) -> Self {
        let grid = cluster.grid().with_timeout(PATIENCE);
        let ledger = grid.create::<Entry>(CacheConfig::new("ledger").partitions(8)).await.unwrap();
        let stop = Arc::new(AtomicBool::new(false));
        let tasks = (0..WRITERS).map(|first| tokio::spawn(write(ledger.clone(), first, stop.clone()))).collect();
        sleep(Duration::from_millis(300)).await;
        Self { ledger, stop, tasks }
    }

    /// What became of each row.
    async fn finish(self) -> (Cache<Entry>, Vec<(i64, Result<(), Error>)>) {
        self.stop.store(true, Relaxed);
        (self.ledger, futures::future::try_join_all(self.tasks).await.unwrap().concat())
    }
}

async fn write(ledger: Cache<Entry>, first: i64, stop: Arc<AtomicBool>) -> Vec<(i64, Result<(), Error>)> {
    let mut outcomes = Vec::new();
    for id in (first..).step_by(WRITERS as usize).take_while(|_| !stop.load(Relaxed)) {
        let entry = Entry { id, note: format!("entry {id}") };
        let outcome = ledger.insert(&entry).await;
        if outcome.is_ok() {
            assert_eq!(ledger.get(id).await.unwrap(), Some(entry));
        }
        outcomes.push((id, outcome));
        sleep(Duration::from_millis(5)).await;
    }
    outcomes
}

async fn stored(ledger: &Cache<Entry>) -> BTreeSet<i64> {
    ledger.scan().map_ok(|entry| entry.id).try_collect().await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn no_acknowledged_write_is_lost_to_kills_and_pauses() {
    let mut cluster = LocalCluster::start(BINARY, 3).await.unwrap();
    let writers = Writers::start(&cluster).await;
    cluster.kill("n1").unwrap();
    cluster.settle().await.unwrap();
    cluster.restart("n1").unwrap();
    cluster.settle().await.unwrap();
    cluster.pause("n2").unwrap();
    cluster.grid().settle(2, PATIENCE).await.unwrap();
    cluster.resume("n2").unwrap();
    cluster.settle().await.unwrap();
    ["n1", "n2", "n3"].into_iter().for_each(|name| cluster.kill(name).unwrap());
    ["n3", "n1", "n2"].into_iter().for_each(|name| cluster.restart(name).unwrap());
    cluster.settle().await.unwrap();

    let (ledger, outcomes) = writers.finish().await;
    let stored = stored(&ledger).await;
    assert!(stored.len() > 20);
    for (id, outcome) in outcomes {
        match outcome.as_ref().map_err(Error::kind) {
            Ok(()) => assert!(stored.contains(&id), "row {id} was acknowledged, and is gone"),
            Err(ErrorKind::Unavailable) => assert!(!stored.contains(&id), "row {id} was refused, and is there"),
            Err(kind) => assert_eq!(kind, ErrorKind::OutcomeUnknown, "{outcome:?}"),
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rolling_restart_fails_no_request() {
    let mut cluster = LocalCluster::start(BINARY, 3).await.unwrap();
    let writers = Writers::start(&cluster).await;
    for name in ["n1", "n2", "n3"] {
        assert!(tokio::task::block_in_place(|| cluster.terminate(name)).unwrap().success());
        let map = cluster.grid().refresh().await.unwrap();
        let node = map.member_named(name).unwrap().id;
        assert!(map.assignments().all(|(_, owners)| owners.primary() != Some(node)), "{name} did not hand over");
        cluster.restart(name).unwrap();
        cluster.settle().await.unwrap();
    }
    let (ledger, outcomes) = writers.finish().await;
    let written = outcomes.into_iter().map(|(id, outcome)| outcome.map(|()| id)).collect::<Result<_, _>>();
    assert_eq!(written, Ok(stored(&ledger).await));
}

fn on_free_port(name: &str) -> LocalNode {
    LocalNode::on_free_port(name, (0..1000).map(|_| fastrand::u16(10_000..32_000)), &[]).unwrap()
}

/// Why a node that should not start did not.
async fn refusal(cluster: &LocalCluster, name: &str, folder: &Path) -> String {
    let address = on_free_port(name).address;
    let mut node = Command::new(BINARY);
    node.args(["node", "--name", name, "--listen", &address, "--join", &cluster.addresses().join(",")]);
    node.arg("--data").arg(folder).arg("--credentials").arg(cluster.credentials_file(Role::Node));
    let ended = timeout(PATIENCE, tokio::process::Command::from(node).kill_on_drop(true).output()).await;
    let output = ended.expect("the node went on running").unwrap();
    assert_eq!(output.status.code(), Some(1));
    String::from_utf8(output.stderr).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_folder_or_name_that_is_not_the_nodes_is_refused_with_the_cause() {
    let cluster = LocalCluster::start(BINARY, 1).await.unwrap();
    let mut other = LocalCluster::start(BINARY, 1).await.unwrap();
    other.kill("n1").unwrap();
    for (folder, cause) in [
        (cluster.folder().join("n1"), "another process"),
        (cluster.folder().join("empty"), "name `n1` is in use"),
        (other.folder().join("n1"), "another cluster"),
    ] {
        let said = refusal(&cluster, "n1", &folder).await;
        assert!(said.contains(cause), "{said}");
    }
    std::fs::write(other.folder().join("n1/raft"), "not what it was").unwrap();
    let said = refusal(&other, "n1", &other.folder().join("n1")).await;
    assert!(said.contains("n1/raft is corrupt"), "{said}");
}

/// `scripts/keep-folder` makes these.
#[tokio::test(flavor = "multi_thread")]
async fn the_folders_of_earlier_formats_open() {
    let kept = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/folders")).unwrap();
    for archive in kept.map(|entry| entry.unwrap().path()) {
        let folder = tempfile::tempdir().unwrap();
        assert!(Command::new("tar").arg("-xzf").arg(&archive).current_dir(&folder).status().unwrap().success());
        let mut cluster = LocalCluster::open(BINARY, folder.path(), vec![on_free_port("n2")]).await.unwrap();
        cluster.settle().await.unwrap();
        let scan = cluster.command(Role::Reader).args(["scan", "things", "--format", "json"]).output().unwrap();
        let expected = std::fs::read_to_string(folder.path().join("things.json")).unwrap();
        let rows: BTreeSet<_> = str::from_utf8(&scan.stdout).unwrap().lines().collect();
        assert_eq!(rows, expected.lines().collect(), "{}: {scan:?}", archive.display());
    }
}
