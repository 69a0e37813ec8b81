//! The two sides of the race, and PostgreSQL's own clients, by which both are driven.

use std::io::Write;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use wasmgrid_benches::{Bench, binary};
use wasmgrid_client::Role;
use wasmgrid_local::LocalCluster;

use crate::server::{Server, program};

/// Durability is PostgreSQL's default. It is given memory for all the rows, as the grid has.
const SETTINGS: &str = "listen_addresses=127.0.0.1 unix_socket_directories= log_min_messages=fatal ssl=on \
    ssl_cert_file=../node.pem ssl_key_file=../node.pem shared_buffers=2GB work_mem=256MB max_wal_size=8GB";

/// Where a side is reached.
pub struct Url(String);

/// Nodes, of which the first has its port open.
pub fn grid(nodes: usize) -> (Bench, Url) {
    let (address, runtime) =
        (format!("127.0.0.1:{}", free_port()), tokio::runtime::Builder::new_current_thread().enable_all().build());
    let (runtime, open) = (runtime.unwrap(), ["--postgres", &address]);
    let flags: Vec<&[&str]> = (0..nodes).map(|node| if node == 0 { &open[..] } else { &[] }).collect();
    let bench = Bench { cluster: runtime.block_on(LocalCluster::start_with(binary(), &flags)).unwrap(), runtime };
    let password = bench.run(bench.grid().add_user("bench", Role::Admin));
    (bench, Url(format!("postgresql://bench:{password}@{address}/wasmgrid?sslmode=require")))
}

/// A primary, and a standby that has each commit on its disk before that is acknowledged.
pub fn postgres(certificate: &Path) -> ([Server; 2], Url) {
    let (password, port) = (format!("{:x}", fastrand::u128(..)), free_port());
    let url = Url(format!("postgresql://bench:{password}@127.0.0.1:{port}/postgres?sslmode=require"));
    let [mut primary, mut standby] = [Server::create("scram-sha-256", "bench", &password), Server::empty()];
    for server in [&primary, &standby] {
        server.write("node.pem", &std::fs::read(certificate).unwrap());
    }
    primary.start(port, &format!("{SETTINGS} synchronous_standby_names=*"));
    let is_ready = || program("pg_isready").args(["--quiet", "--dbname", &url.0]).status().unwrap().success();
    assert!((0..600).inspect(|_| std::thread::sleep(Duration::from_millis(100))).any(|_| is_ready()));
    let options = ["--pgdata=data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--dbname", &url.0];
    assert!(standby.command("pg_basebackup").args(options).status().unwrap().success());
    standby.start(free_port(), SETTINGS);
    ([primary, standby], url)
}

impl Url {
    /// Runs statements and psql's commands, and gives what they print.
    pub fn psql(&self, script: &str) -> String {
        run(program("psql").args(["-XAtq", "--set=ON_ERROR_STOP=1", &self.0]), script)
    }

    /// Runs pgbench with these options. With `--file=-` it runs the script.
    pub fn pgbench(&self, options: &str, script: &str) -> String {
        run(program("pgbench").args(options.split(' ')).arg(&self.0), script)
    }

    /// The mean seconds that a statement takes, with all its rows received.
    pub fn seconds(&self, statement: &str, runs: u32) -> f64 {
        let report = self.pgbench(&format!("--no-vacuum --file=- --transactions={runs}"), statement);
        figure(&report, "latency average = ") / 1000.0
    }
}

/// The number that follows a label.
pub fn figure(report: &str, label: &str) -> f64 {
    let number = report.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
    number.unwrap_or_else(|| panic!("there is no `{label}` in {report}"))
}

fn run(command: &mut Command, input: &str) -> String {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn free_port() -> u16 {
    let mut ports = std::iter::repeat_with(|| fastrand::u16(10_000..32_000)).take(1000);
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}
