//! Groups kept to the nodes that bear a label.

use wasmgrid_client::ErrorKind;

use super::*;

async fn relabel(cluster: &mut TestCluster, node: usize, labels: &[&str]) {
    cluster.config(node).labels = labels.iter().map(|&label| label.into()).collect();
    cluster.stop(node).await;
    cluster.restart(node).await;
}

async fn await_holders(cluster: &TestCluster, names: &[&str]) {
    eventually(&format!("just {names:?} have copies"), async || holders(cluster).await == names).await;
}

#[tokio::test]
async fn rows_follow_their_label_and_the_last_copy_stays() {
    let hot_first =
        |config: &mut wasmgrid_node::NodeConfig| config.labels.extend((config.name == "n1").then(|| "hot".into()));
    let mut cluster = TestCluster::start_with(3, hot_first).await;
    let grid = cluster.grid();
    let error = grid.create::<Note>(notes_config().on_nodes("hto")).await.map(drop).unwrap_err();
    assert!(error.kind() == ErrorKind::NotFound && error.message().contains("hot"), "{error}");
    let notes = fill(&grid, notes_config().on_nodes("hot")).await;
    let child = fill(&grid, CacheConfig::new("copies").affinity("id").colocate_with("notes")).await;
    assert_eq!(holders(&cluster).await, ["n1"]);
    assert!(grid.remove_node("n1").await.unwrap_err().message().contains("hot"));

    cluster.add_node(&["hot"]).await;
    await_holders(&cluster, &["n1", "n4"]).await;
    relabel(&mut cluster, 1, &["hot", "big"]).await;
    await_holders(&cluster, &["n1", "n2", "n4"]).await;
    grid.remove_node("n4").await.unwrap();
    cluster.kill(3).await;
    relabel(&mut cluster, 0, &[]).await;
    await_holders(&cluster, &["n2"]).await;

    relabel(&mut cluster, 1, &[]).await;
    assert_whole(&notes).await;
    notes.put(&note(1)).await.unwrap();
    assert_eq!(holders(&cluster).await, ["n2"]);

    relabel(&mut cluster, 2, &["hot"]).await;
    await_holders(&cluster, &["n3"]).await;
    assert_whole(&notes).await;
    assert_whole(&child).await;
}
