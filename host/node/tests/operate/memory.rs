//! Full nodes, and clients that take too much or read too little.

use futures::future::{join_all, try_join_all};
use futures::{StreamExt, stream};
use wasmgrid_client::{Alteration, Error, ErrorKind, Role};

use super::*;

const MEMORY_BYTES: u64 = 32 << 20;
const BLOB_BYTES: usize = 100_000;

async fn small_cluster(nodes: usize) -> TestCluster {
    TestCluster::start_with(nodes, |config| config.max_memory = Some(MEMORY_BYTES)).await
}

fn blob(id: i64) -> Note {
    Note { id, text: "x".repeat(BLOB_BYTES) }
}

async fn create_blobs(grid: &Grid) -> Cache<Note> {
    grid.with_timeout(PATIENCE).create(CacheConfig::new("blobs").partitions(16).memory_only()).await.unwrap()
}

/// Writes until it is refused, and returns how many rows it wrote.
async fn fill_up(blobs: &Cache<Note>) -> i64 {
    for id in 0..(MEMORY_BYTES / BLOB_BYTES as u64) as i64 {
        if let Err(error) = blobs.put(&blob(id)).await {
            assert_for_memory(&error);
            return id;
        }
    }
    panic!("more than --max-memory was written");
}

#[track_caller]
fn assert_for_memory(error: &Error) {
    assert!(error.kind() == ErrorKind::Unavailable && error.message().contains("memory"), "{error:?}");
}

/// The most that any node uses.
async fn used(grid: &Grid) -> u64 {
    grid.status().await.unwrap().iter().map(|node| node.report.as_ref().unwrap().memory_bytes).max().unwrap()
}

#[tokio::test]
async fn a_full_cluster_refuses_writes_serves_the_rest_and_recovers() {
    let cluster = small_cluster(3).await;
    let grid = cluster.grid();
    let (notes, blobs) = (fill(&grid, notes_config()).await, create_blobs(&grid).await);
    let count = fill_up(&blobs).await;
    assert!(count as u64 * BLOB_BYTES as u64 > MEMORY_BYTES / 2, "full after {count} rows");
    assert!(used(&grid).await <= MEMORY_BYTES);
    assert_whole(&notes).await;
    assert_eq!((blobs.get(0).await, blobs.get(count).await), (Ok(Some(blob(0))), Ok(None)));
    assert_eq!(blobs.scan().try_fold(0, async |rows, _| Ok(rows + 1)).await, Ok(count));

    assert_eq!(blobs.delete_all(0..count / 5).await, Ok(count as u64 / 5));
    eventually("deletes make room", async || blobs.put_all((0..count / 10).map(blob)).await.is_ok()).await;
    fill_up(&blobs).await;
    grid.drop_cache("blobs").await.unwrap();
    eventually("a drop frees the memory", async || used(&grid).await < MEMORY_BYTES / 10).await;
    assert!(grid.status().await.unwrap().iter().all(|node| node.state() == "up"));
}

#[tokio::test]
async fn an_index_that_would_not_fit_leaves_the_cache_as_it_was() {
    let cluster = small_cluster(1).await;
    let grid = cluster.grid();
    let notes = grid.with_timeout(PATIENCE).create::<Note>(notes_config().memory_only()).await.unwrap();
    notes.put_all((0..100_000).map(note)).await.unwrap();
    fill_up(&create_blobs(&grid).await).await;
    let add = async || grid.alter_cache("notes", Alteration::AddIndex("text".into())).await;
    let indexes = async || grid.refresh().await.unwrap().cache_named("notes").unwrap().schema.indexes.clone();
    assert_for_memory(&add().await.unwrap_err());
    assert!(indexes().await.is_empty());
    grid.drop_cache("blobs").await.unwrap();
    eventually("the index fits", async || add().await.is_ok()).await;
    assert_eq!(indexes().await, [1]);
}

#[tokio::test]
async fn scans_that_are_not_read_hold_back_only_themselves() {
    let cluster = TestCluster::start(1).await;
    let (grid, slow) = (cluster.grid(), cluster.connect(Role::Reader).await);
    let blobs = create_blobs(&grid).await;
    blobs.put_all((0..200).map(blob)).await.unwrap();
    let (at_rest, theirs) = (used(&grid).await, slow.cache::<Note>("blobs").await.unwrap());
    let mut scans: Vec<_> = (0..8).map(|_| theirs.scan()).collect();
    try_join_all(scans.iter_mut().map(TryStreamExt::try_next)).await.unwrap();

    assert_eq!(theirs.get(7).await, Ok(Some(blob(7))));
    assert_eq!(blobs.delete_all(0..200).await, Ok(200));
    // Each scan is of 20 MB.
    assert!(slow.bytes_received() < 8 * 10_000_000, "{} bytes were sent unasked", slow.bytes_received());
    assert!(used(&grid).await < at_rest + 8 * (3 << 20));
    assert_eq!(scans.pop().unwrap().map(Result::unwrap).count().await, 199);
    drop(scans);
    eventually("abandoned scans let go of their rows", async || used(&grid).await < at_rest / 10).await;
}

#[tokio::test]
async fn a_flood_of_writes_is_held_back_or_refused() {
    let cluster = small_cluster(3).await;
    let grid = cluster.grid();
    let (notes, blobs) = (fill(&grid, notes_config()).await, create_blobs(&grid).await);
    let greedy = cluster.connect(Role::Writer).await.with_timeout(PATIENCE).cache::<Note>("blobs").await.unwrap();
    let flood = join_all((0..1000).map(async |id| greedy.put(&blob(id)).await));
    let (outcomes, ()) = tokio::join!(flood, assert_whole(&notes));
    outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).for_each(assert_for_memory);
    assert_eq!(blobs.len().await, Ok(outcomes.iter().flatten().count() as u64));
    cluster.settle().await;
    assert!(used(&grid).await <= MEMORY_BYTES * 5 / 4, "{} bytes are in use", used(&grid).await);
}

#[tokio::test]
async fn a_node_holds_a_thousand_connections() {
    let cluster = TestCluster::start(1).await;
    fill(&cluster.grid(), notes_config()).await;
    // They share a socket, as the usual limit on open files is about a thousand.
    let endpoint = wasmgrid_net::Endpoint::client(&cluster.credentials(Role::Reader)).unwrap();
    let connect =
        async |_| Grid::over(&endpoint, cluster.addresses()).await?.with_timeout(PATIENCE).cache("notes").await;
    let clients: Vec<Cache<Note>> = stream::iter(0..1000).map(connect).buffered(8).try_collect().await.unwrap();
    let found = try_join_all(clients.iter().map(|notes| notes.get(7))).await.unwrap();
    assert_eq!(found, vec![Some(note(7)); 1000]);
}
