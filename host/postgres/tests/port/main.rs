//! The port as a client sees it, message by message. `scripts/test-clients` checks it with real drivers.

mod calls;
mod client;
mod fuzz;
mod login;
mod protocol;

use std::net::TcpListener;

use wasmgrid_net::Role;
use wasmgrid_node::testing::TestCluster;

use self::client::Client;

/// A cluster with each node's port open.
struct Server {
    cluster: TestCluster,
    ports: Vec<String>,
}

#[test]
fn the_manual_shows_the_examples_that_are_run() {
    for example in [
        include_str!("../../clients/java/src/main/java/Example.java"),
        include_str!("../../clients/python/example.py"),
        include_str!("../../clients/node/example.js"),
        include_str!("../../clients/go/example/main.go"),
    ] {
        assert!(include_str!("../../../../docs/postgres.md").contains(example), "{example}");
    }
}

impl Server {
    async fn start(nodes: usize) -> Self {
        // Below the ports that the system hands out, so that no client takes one meanwhile.
        let address = || format!("127.0.0.1:{}", fastrand::u16(10_000..32_000));
        let free = || std::iter::repeat_with(address).take(1000).find(|address| TcpListener::bind(address).is_ok());
        let mut cluster = TestCluster::start_with(nodes, |config| config.postgres = free()).await;
        cluster.settle().await;
        let ports = (0..nodes).map(|node| cluster.config(node).postgres.clone().unwrap()).collect();
        Self { cluster, ports }
    }

    /// A connection with TLS, which shows this role's certificate if there is one.
    fn connect(&self, node: usize, role: Option<Role>) -> Client {
        Client::connect(&self.ports[node], &self.cluster.credentials_file(role.unwrap_or(Role::Reader)), role.is_some())
    }

    fn session(&self, role: Role) -> Client {
        let mut client = self.connect(0, Some(role));
        client.start_up(role.name());
        assert!(client.answers().ends_with("Z:I"));
        client
    }
}
