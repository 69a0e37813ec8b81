//! Nodes, certificates, and commands that need no cluster.

use std::net::UdpSocket;

use super::*;

#[test]
fn a_wrong_address_folder_or_certificate_is_named() {
    let grid = Cluster::start(&[&[]]);
    let taken = &grid.nodes.addresses()[0];
    let node = |flags: &str| format!("node --name x --credentials certs/node.pem {flags}");
    grid.exits(1, &node(&format!("--listen {taken} --data x"))).says("in use");
    grid.exits(1, &node("--listen 127.0.0.1:0 --data n1")).says("n1");
    grid.exits(2, &node("--listen 127.0.0.1:0 --data x --max-memory lots")).says("--max-memory");
    grid.exits(1, "node --name x --listen 127.0.0.1:0 --data x").says("node.pem");

    grid.ok("certs other").says("authority.pem");
    grid.exits(1, "status --credentials other/admin.pem").says("certificate");
    grid.exits(1, "status --credentials absent.pem").says("absent.pem");
    let silent = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap().to_string();
    grid.exits(1, &format!("status --address {address}")).says(&address);

    grid.ok("certs certs").says("Renewed");
    assert_eq!(grid.rows("status")[0]["state"], "up");
}

#[test]
fn a_node_logs_as_json_and_stops_cleanly_on_sigterm() {
    let mut grid = Cluster::start(&[&["--log-format", "json", "--label", "hot"]]);
    assert_eq!(grid.rows("status")[0]["labels"][0], "hot");
    assert!(grid.nodes.terminate("n1").unwrap().success());
    let log = std::fs::read_to_string(grid.nodes.folder().join("n1.log")).unwrap();
    let events: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(events.iter().any(|event| event["message"] == "stopping"), "{log}");
}

#[test]
fn with_no_cluster_a_command_says_how_to_get_one() {
    let home = tempfile::tempdir().unwrap();
    let alone = |line| {
        let mut command = Command::new(BINARY);
        command.env_clear().env("HOME", home.path()).args(words(line));
        command
    };
    exits(2, &mut alone("status")).says("wasmgrid dev");
    let silent = UdpSocket::bind("127.0.0.1:0").unwrap();
    exits(2, alone("status --address").arg(silent.local_addr().unwrap().to_string())).says("--credentials");
    assert!(exits(0, &mut alone("completions bash")).stdout.contains("--colocate-with"));
}

#[cfg(target_os = "linux")]
#[test]
fn jobs_run_on_a_node_that_is_short_of_address_space() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};

    let grid = Cluster::start(&[&["--max-memory", "4GiB"]]);
    let (node, bytes) = (Pid::from_raw(grid.nodes.pid("n1").unwrap() as i32), Some(256 << 30));
    prlimit(node, Resource::As, Rlimit { current: bytes, maximum: bytes }).unwrap();
    grid.ok("cache create accounts --columns 'id int, balance decimal(12,2)' --key id");
    grid.write("trials.wasm", include_bytes!("../../../../jobs/built/tests/trials.wasm"));
    let run = |job: &str| format!("run trials.wasm:{job} --cache accounts --affinity-key 1");
    assert_eq!(grid.rows(&run("exists --args 1"))[0]["result"], false);
    grid.exits(1, &run("misbehave --args '\"allocate\"' --memory 2GiB")).says("address space for only");
}
