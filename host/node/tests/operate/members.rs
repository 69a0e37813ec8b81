//! Nodes that leave, come back, lose their rows, or change their certificates and addresses.

use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use wasmgrid_client::{ErrorKind, Role};
use wasmgrid_net::issue_certificates;

use super::*;

/// Why a node will not run, whether it says so as it starts or once it has met the cluster.
async fn refusal(cluster: &mut TestCluster, node: usize) -> String {
    match cluster.try_restart(node).await {
        Ok(()) => cluster.ended(node).await.unwrap().to_string(),
        Err(error) => error.to_string(),
    }
}

#[tokio::test]
async fn a_removed_node_comes_back_only_with_an_empty_folder() {
    let mut cluster = TestCluster::start(4).await;
    let notes = fill(&cluster.grid(), notes_config()).await;
    cluster.kill(3).await;
    cluster.grid().with_timeout(PATIENCE).remove_node("n4").await.unwrap();
    let message = refusal(&mut cluster, 3).await;
    assert!(message.contains("was removed") && message.contains("empty data folder"), "{message}");
    assert_eq!(holders(&cluster).await, ["n1", "n2", "n3"]);

    std::fs::remove_dir_all(&cluster.config(3).data).unwrap();
    cluster.restart(3).await;
    cluster.settle().await;
    assert_eq!(holders(&cluster).await, ["n1", "n2", "n3", "n4"]);
    assert_whole(&notes).await;
}

#[tokio::test]
async fn a_wiped_node_cannot_take_its_old_name_until_that_is_removed() {
    let mut cluster = TestCluster::start(3).await;
    let notes = fill(&cluster.grid(), notes_config()).await;
    cluster.kill(2).await;
    std::fs::remove_dir_all(&cluster.config(2).data).unwrap();
    let message = refusal(&mut cluster, 2).await;
    assert!(message.contains("`n3` is in use") && message.contains("remove-node"), "{message}");

    cluster.grid().with_timeout(PATIENCE).remove_node("n3").await.unwrap();
    cluster.restart(2).await;
    cluster.settle().await;
    assert_eq!(holders(&cluster).await, ["n1", "n2", "n3"]);
    assert_whole(&notes).await;
}

#[tokio::test]
async fn lost_partitions_are_unavailable_until_recovered_and_the_rest_keep_their_rows() {
    let mut cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    let notes = fill(&grid, notes_config().backups(0).memory_only()).await;
    let is_lost = |id: &i64| notes.locate(*id).unwrap().primary() == Some("n2");
    let (lost, kept): (Vec<i64>, Vec<i64>) = (0..NOTES).partition(is_lost);
    cluster.restart(1).await;
    let error = notes.get(lost[0]).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Unavailable && error.message().contains("cache recover notes"), "{error}");
    assert_eq!(notes.len().await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(notes.get(kept[0]).await, Ok(Some(note(kept[0]))));

    assert!(grid.recover_cache("notes").await.unwrap().iter().all(|(_, source)| source.is_none()));
    assert_eq!(notes.len().await, Ok(kept.len() as u64));
    notes.put_all(lost.into_iter().map(note)).await.unwrap();
    assert_whole(&notes).await;
}

#[tokio::test]
async fn certificates_are_renewed_without_a_failed_request() {
    let mut cluster = TestCluster::start(3).await;
    let (notes, done) = (fill(&cluster.grid(), notes_config()).await, AtomicBool::new(false));
    let (file, old_reader) = (cluster.credentials_file(Role::Node), cluster.credentials(Role::Reader));
    let old = std::fs::read(&file).unwrap();
    assert!(issue_certificates(file.parent().unwrap()).unwrap().renewed);
    assert_ne!(std::fs::read(&file).unwrap(), old);
    let traffic = async {
        for id in (0..NOTES).cycle().take(1_000_000).take_while(|_| !done.load(Relaxed)) {
            notes.put(&note(id)).await.unwrap();
            assert_eq!(notes.get(id).await, Ok(Some(note(id))));
        }
    };
    let roll = async {
        for node in 0..3 {
            cluster.config(node).credentials = cluster.credentials(Role::Node);
            cluster.stop(node).await;
            cluster.restart(node).await;
            cluster.settle().await;
        }
        done.store(true, Relaxed);
    };
    tokio::join!(traffic, roll);
    for credentials in [old_reader, cluster.credentials(Role::Reader)] {
        assert_whole(&Grid::connect(cluster.addresses(), credentials).await.unwrap().cache("notes").await.unwrap())
            .await;
    }
}

/// A cluster whose nodes listen and meet at this host.
async fn serves_at(host: &str) {
    let cluster = TestCluster::start_with(3, |config| {
        let addresses = config.join.iter_mut().chain([&mut config.listen]);
        addresses.for_each(|address| *address = address.replace("127.0.0.1", host));
    })
    .await;
    assert_whole(&fill(&cluster.grid(), notes_config()).await).await;
    assert!(cluster.grid().map().members.values().all(|member| member.address.starts_with(host)));
}

#[tokio::test]
async fn addresses_may_be_host_names_and_ipv6() {
    serves_at("localhost").await;
    // Many containers have no IPv6, even on loopback.
    match UdpSocket::bind("[::1]:0") {
        Ok(_) => serves_at("[::1]").await,
        Err(error) => println!("IPv6 was not tried: {error}"),
    }
}

#[tokio::test]
async fn a_node_may_restart_at_another_address() {
    let mut cluster = TestCluster::start(3).await;
    let notes = fill(&cluster.grid(), notes_config().backups(0)).await;
    cluster.stop(2).await;
    let advertised = cluster.config(2).listen.replace("127.0.0.1", "localhost");
    cluster.config(2).advertise = Some(advertised.clone());
    cluster.restart(2).await;
    cluster.settle().await;
    assert_eq!(cluster.grid().refresh().await.unwrap().member_named("n3").unwrap().address, advertised);
    assert_whole(&notes).await;
}
