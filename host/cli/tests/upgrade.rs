//! A rolling upgrade under load, to a build that `scripts/test-upgrade` gives a message and a file format more.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures::TryStreamExt;
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep, timeout};
use wasmgrid_client::{Cache, CacheConfig, Grid, Module, Record, Result, Role};
use wasmgrid_local::LocalCluster;
use wasmgrid_model::VERSION;

const THIS: &str = env!("CARGO_BIN_EXE_wasmgrid");
const JOBS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../jobs/built/tests/bare.wasm");
const NODES: [&str; 3] = ["n1", "n2", "n3"];
const PATIENCE: Duration = Duration::from_secs(60);
const WRITERS: i64 = 4;
/// What the next build logs when it gets the new message.
const NEW_MESSAGE: &str = "a renewal of the next version";
const FORMAT: u32 = 2;

#[derive(Record, Debug, PartialEq)]
struct Counter {
    #[key]
    id: i64,
    hits: i64,
}

#[derive(Record)]
struct Note {
    #[key]
    id: i64,
    text: String,
}

/// Inserts rows, has a job add to each, and reads it back. Returns their ids.
async fn work(grid: Grid, first: i64, stop: Arc<AtomicBool>) -> Result<Vec<i64>> {
    let (counters, hit) = (grid.cache::<Counter>("counters").await?, Module::from_file(JOBS)?.job("hit"));
    let mut done = Vec::new();
    for id in (first..).step_by(WRITERS as usize).take_while(|_| !stop.load(Relaxed)) {
        counters.insert(&Counter { id, hits: 1 }).await?;
        assert_eq!(grid.compute(["counters"]).affinity_call::<i64>(id, &hit, &()).await?, 2);
        assert_eq!(counters.get(id).await?, Some(Counter { id, hits: 2 }));
        done.push(id);
        sleep(Duration::from_millis(10)).await;
    }
    Ok(done)
}

/// Restarts a node from `binary`, changes the catalog, and returns the cluster's version.
async fn replace(cluster: &mut LocalCluster, name: &str, binary: &Path) -> u32 {
    assert!(block_in_place(|| cluster.terminate(name)).unwrap().success());
    cluster.use_binary(binary);
    cluster.restart(name).unwrap();
    cluster.settle().await.unwrap();
    let scratch = format!("c{}", cluster.grid().map().index);
    cluster.grid().create::<Note>(CacheConfig::new(scratch).partitions(2)).await.unwrap();
    cluster.grid().map().version
}

/// The names of a node's checkpoints, each with the format in its header.
fn checkpoints(cluster: &LocalCluster, name: &str) -> BTreeSet<(PathBuf, u32)> {
    let files = std::fs::read_dir(cluster.folder().join(name)).unwrap().filter_map(|entry| Some(entry.ok()?.path()));
    let format = |path: PathBuf| {
        let format = u32::from_le_bytes(*std::fs::read(&path).ok()?.get(8..)?.first_chunk()?);
        Some((path, format))
    };
    files
        .filter(|path| path.file_name().unwrap().to_string_lossy().starts_with("checkpoint-"))
        .filter_map(format)
        .collect()
}

/// Has every node write a checkpoint, as it does of a copy that has shrunk. Returns the formats of the new ones.
async fn checkpoint(cluster: &LocalCluster, notes: &Cache<Note>) -> BTreeSet<u32> {
    let (before, deadline) = (NODES.map(|name| checkpoints(cluster, name)), Instant::now() + PATIENCE);
    let note = |id| Note { id, text: std::iter::repeat_with(fastrand::alphanumeric).take(1000).collect() };
    loop {
        notes.put_all((0..500).map(note)).await.unwrap();
        sleep(Duration::from_millis(500)).await;
        notes.delete_all(1..500).await.unwrap();
        sleep(Duration::from_millis(1000)).await;
        let new: Vec<_> = NODES.iter().zip(&before).map(|(name, old)| &checkpoints(cluster, name) - old).collect();
        if new.iter().all(|files| !files.is_empty()) {
            return new.into_iter().flatten().map(|(_, format)| format).collect();
        }
        assert!(Instant::now() < deadline, "no checkpoint was written");
    }
}

fn has_had_new_message(cluster: &LocalCluster) -> bool {
    let log = |name| std::fs::read_to_string(cluster.folder().join(format!("{name}.log"))).unwrap();
    NODES.into_iter().any(|name| log(name).contains(NEW_MESSAGE))
}

/// All that a command of this build prints, which must succeed.
fn says(cluster: &LocalCluster, binary: &Path, arguments: &[&str]) -> String {
    let (mut command, settings) = (Command::new(binary), cluster.command(Role::Admin));
    command.envs(settings.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let output = block_in_place(|| command.args(arguments).output()).unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "scripts/test-upgrade makes the next build, and runs it"]
async fn nodes_are_upgraded_one_at_a_time_and_no_request_fails() {
    let (this, next) = (Path::new(THIS), &PathBuf::from(std::env::var_os("WASMGRID_NEXT").unwrap()));
    let mut cluster = LocalCluster::start(this, NODES.len()).await.unwrap();
    let grid = cluster.connect(Role::Admin).await.unwrap().with_timeout(PATIENCE);
    // Only its copies on other nodes carry this one through.
    let counters = grid.create::<Counter>(CacheConfig::new("counters").partitions(8).memory_only()).await.unwrap();
    let notes = grid.create::<Note>(CacheConfig::new("notes").partitions(1)).await.unwrap();
    let stop = Arc::new(AtomicBool::new(false));
    let workers: Vec<_> = (0..WRITERS).map(|first| tokio::spawn(work(grid.clone(), first, stop.clone()))).collect();

    for name in ["n1", "n2"] {
        assert_eq!(replace(&mut cluster, name, next).await, VERSION);
    }
    assert_eq!(checkpoint(&cluster, &notes).await, [FORMAT].into());
    assert!([this, next].iter().all(|it| says(&cluster, it, &["status"]).contains("has yet to reach n3")));

    // Until the last has it, a node can go back, and reads all that it wrote meanwhile.
    assert_eq!(replace(&mut cluster, "n1", this).await, VERSION);
    assert!(!std::fs::read_to_string(cluster.folder().join("n1.log")).unwrap().contains("corrupt"));
    assert_eq!(replace(&mut cluster, "n3", next).await, VERSION);
    assert!(!has_had_new_message(&cluster));

    assert_eq!(replace(&mut cluster, "n1", next).await, VERSION + 1);
    assert_eq!(checkpoint(&cluster, &notes).await, [FORMAT + 1].into());
    assert!(has_had_new_message(&cluster));
    assert!(says(&cluster, this, &["--format", "json", "get", "notes", "0"]).contains(r#""id":0"#));

    // Now it cannot, and nor can a node of this build join. The attempt harms nothing.
    assert!(block_in_place(|| cluster.terminate("n2")).unwrap().success());
    cluster.use_binary(this);
    cluster.restart("n2").unwrap();
    cluster.add_node(&[]).unwrap();
    for _ in 0..2 {
        let refusal = timeout(PATIENCE, cluster.next_exit()).await.unwrap();
        assert!(refusal.message().contains(&format!("upgraded to version {}", VERSION + 1)), "{refusal}");
    }
    cluster.use_binary(next);
    cluster.restart("n2").unwrap();
    cluster.settle().await.unwrap();

    stop.store(true, Relaxed);
    let done = futures::future::try_join_all(workers).await.unwrap().into_iter().collect::<Result<Vec<_>>>().unwrap();
    let done = BTreeSet::from_iter(done.concat());
    assert_eq!(counters.scan().map_ok(|row| row.id).try_collect::<BTreeSet<_>>().await.unwrap(), done);
    assert!(done.len() > 100 && notes.len().await == Ok(1));
    println!("{} rows were written, changed by a job and read through the upgrade", done.len());
}
