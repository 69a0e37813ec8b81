//! The page that Prometheus reads.

use std::net::TcpListener;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use wasmgrid_client::Role;

use super::*;

/// The whole answer, or nothing if the node hangs up.
async fn fetch(address: &str, request: &[u8]) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(address).await.unwrap(), String::new());
    if stream.write_all(request).await.is_ok() {
        let _ = stream.read_to_string(&mut answer).await;
    }
    answer
}

pub async fn figure(address: &str, name: &str) -> f64 {
    let page = fetch(address, b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n").await;
    assert!(page.starts_with("HTTP/1.1 200 OK\r\n") && page.ends_with("# EOF\n"), "{page}");
    let value = page.lines().find_map(|line| line.strip_prefix(&format!("wasmgrid_{name} ")));
    value.unwrap_or_else(|| panic!("no {name} in {page}")).parse().unwrap()
}

#[tokio::test]
async fn the_figures_follow_requests_and_failures() {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let first =
        |config: &mut wasmgrid_node::NodeConfig| config.metrics = (config.name == "n1").then(|| address.clone());
    let mut cluster = TestCluster::start_with(3, first).await;
    let notes = fill(&cluster.grid(), notes_config()).await;
    let here = (0..NOTES).find(|&id| notes.locate(id).unwrap().primary() == Some("n1")).unwrap();
    let failures = figure(&address, r#"request_failures_total{kind="write"}"#).await;
    notes.get(here).await.unwrap();
    cluster.connect(Role::Reader).await.cache("notes").await.unwrap().put(&note(here)).await.unwrap_err();
    assert_eq!(figure(&address, r#"request_seconds_count{kind="get"}"#).await, 1.0);
    assert_eq!(figure(&address, r#"request_failures_total{kind="write"}"#).await, failures + 1.0);
    assert_eq!(figure(&address, "primary_partitions").await + figure(&address, "backup_partitions").await, 8.0);
    assert!(figure(&address, "memory_used_bytes").await > 0.0);
    eventually("every row is counted", async || figure(&address, r#"rows{cache="notes"}"#).await == NOTES as f64).await;

    assert!(fetch(&address, b"GET / HTTP/1.1\r\n\r\n").await.starts_with("HTTP/1.1 404"));
    let flooded = fetch(&address, &[b'x'; 100_000]).await;
    assert!(flooded.is_empty() || flooded.starts_with("HTTP/1.1 431"), "{flooded}");
    cluster.kill(1).await;
    eventually("a node is counted as down", async || figure(&address, "nodes_down").await == 1.0).await;
    assert_eq!(figure(&address, "unavailable_partitions").await, 0.0);
    assert!(figure(&address, "failovers_total").await > 0.0);

    cluster.config(1).metrics = Some(address.clone());
    assert!(cluster.try_restart(1).await.unwrap_err().message().contains(&address));
}

#[tokio::test]
async fn a_node_is_ready_only_while_it_serves() {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let first =
        |config: &mut wasmgrid_node::NodeConfig| config.metrics = (config.name == "n1").then(|| address.clone());
    let mut cluster = TestCluster::start_with(3, first).await;
    let says = async |page: &str, status: &str| {
        let answer = fetch(&address, format!("GET /{page} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes()).await;
        answer.starts_with(&format!("HTTP/1.1 {status}"))
    };
    fill(&cluster.grid(), notes_config()).await;
    eventually("it is ready", async || says("ready", "200").await).await;
    cluster.kill(1).await;
    cluster.kill(2).await;
    eventually("it is not", async || says("ready", "503").await).await;
    assert!(says("health", "200").await);
    cluster.try_restart(1).await.unwrap();
    eventually("it is ready again", async || says("ready", "200").await).await;
}
