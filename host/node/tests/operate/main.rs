//! What an operator relies on: roles, limits, changes to a serving cluster, and its figures.

mod alter;
mod labels;
mod members;
mod memory;
mod metrics;
mod roles;
mod threads;
mod vital;

use std::collections::BTreeSet;
use std::time::Duration;

use futures::TryStreamExt;
use wasmgrid_client::{Cache, CacheConfig, Grid, Record};
use wasmgrid_node::testing::TestCluster;

const NOTES: i64 = 100;
/// Long enough for any failover on a very busy machine.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Record)]
struct Note {
    #[key]
    id: i64,
    text: String,
}

fn note(id: i64) -> Note {
    Note { id, text: format!("note {id}") }
}

fn notes_config() -> CacheConfig {
    CacheConfig::new("notes").partitions(8)
}

/// Creates a cache of [`NOTES`] notes.
async fn fill(grid: &Grid, config: CacheConfig) -> Cache<Note> {
    let notes = grid.with_timeout(PATIENCE).create::<Note>(config).await.unwrap();
    notes.put_all((0..NOTES).map(note)).await.unwrap();
    notes
}

async fn assert_whole(notes: &Cache<Note>) {
    let mut found: Vec<Note> = notes.scan().try_collect().await.unwrap();
    found.sort_by_key(|note| note.id);
    assert_eq!(found, (0..NOTES).map(note).collect::<Vec<_>>());
}

/// The names of the nodes that have an in-sync copy of any partition.
async fn holders(cluster: &TestCluster) -> Vec<String> {
    let map = cluster.grid().refresh().await.unwrap();
    let nodes = map.assignments().flat_map(|(_, owners)| &owners.in_sync);
    nodes.map(|&node| map.name_of(node).to_owned()).collect::<BTreeSet<_>>().into_iter().collect()
}

async fn eventually(what: &str, holds: impl AsyncFn() -> bool) {
    let wait = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::time::timeout(PATIENCE, wait).await.unwrap_or_else(|_| panic!("it never came true that {what}"));
}
