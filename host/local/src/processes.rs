//! The node processes of a local cluster.

use std::fs::{self, File};
use std::io;
use std::net::UdpSocket;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use wasmgrid_client::{Error, Result, Role};
use wasmgrid_model::unknown_name;

use super::janitor::Janitor;

/// The end of a log that an error quotes.
const LOG_LINES_SHOWN: usize = 3;

/// One node of a [`LocalCluster`](super::LocalCluster).
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct LocalNode {
    /// Its name, which its folder and log bear too.
    pub name: String,
    /// Where it listens.
    pub address: String,
    /// Further flags for `wasmgrid node`.
    #[serde(skip)]
    pub flags: Vec<String>,
}

pub(super) struct Processes {
    pub(super) binary: PathBuf,
    pub(super) folder: PathBuf,
    pub(super) nodes: Vec<LocalNode>,
    running: Vec<(String, Child)>,
    janitor: Janitor,
}

impl LocalNode {
    /// A node on loopback, at the first of `ports` that is free and that none of `others` has.
    pub fn on_free_port(name: &str, ports: impl IntoIterator<Item = u16>, others: &[Self]) -> Result<Self> {
        let is_free =
            |address: &String| others.iter().all(|other| other.address != *address) && UdpSocket::bind(address).is_ok();
        let address = ports.into_iter().map(|port| format!("127.0.0.1:{port}")).find(is_free);
        let address = address.ok_or_else(|| Error::unavailable("found no free UDP port on 127.0.0.1 for a node"))?;
        Ok(Self { name: name.to_owned(), address, flags: Vec::new() })
    }
}

impl Processes {
    pub(super) fn new(binary: &Path, folder: &Path, temporary: bool) -> Result<Self> {
        let janitor = Janitor::start(temporary.then_some(folder)).map_err(failed("start /bin/sh"))?;
        Ok(Self { binary: binary.into(), folder: folder.into(), nodes: Vec::new(), running: Vec::new(), janitor })
    }

    pub(super) fn addresses(&self) -> Vec<String> {
        self.nodes.iter().map(|node| node.address.clone()).collect()
    }

    pub(super) fn count(&self) -> usize {
        self.running.len()
    }

    pub(super) fn log_file(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}.log"))
    }

    pub(super) fn start(&mut self, name: &str) -> Result<()> {
        let names = self.nodes.iter().map(|node| &*node.name);
        let node = self.nodes.iter().find(|node| node.name == name).ok_or_else(|| unknown_name("node", name, names))?;
        let log = File::options().create(true).append(true).open(self.log_file(name));
        let log = log.map_err(failed(&format!("open {}", self.log_file(name).display())))?;
        let mut command = Command::new(&self.binary);
        command.args(["node", "--name", name, "--listen", &node.address, "--join", &self.addresses().join(",")]);
        command.arg("--data").arg(self.folder.join(name));
        command.arg("--credentials").arg(super::credentials_file(&self.folder, Role::Node)).args(&node.flags);
        // Settings that the shell has for some other node could open these to the network.
        for setting in ["ADVERTISE", "METRICS", "POSTGRES", "LABEL", "ZONE"] {
            command.env_remove(format!("WASMGRID_{setting}"));
        }
        // In a group of its own: on Ctrl-C all nodes would otherwise try to hand their partitions to each other.
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        let child = command.spawn().map_err(failed(&format!("run {}", self.binary.display())))?;
        self.running.push((name.to_owned(), child));
        self.tell_janitor();
        Ok(())
    }

    pub(super) fn pid(&self, name: &str) -> Result<u32> {
        Ok(self.running[self.position(name)?].1.id())
    }

    pub(super) fn signal(&self, name: &str, signal: Signal) -> Result<()> {
        let pid = Pid::from_child(&self.running[self.position(name)?].1);
        kill_process(pid, signal).map_err(io::Error::from).map_err(failed(&format!("signal node {name}")))
    }

    /// Waits for a node that has been told to end.
    pub(super) fn wait(&mut self, name: &str) -> Result<ExitStatus> {
        let (_, mut child) = self.running.remove(self.position(name)?);
        let status = child.wait().map_err(failed(&format!("wait for node {name}")));
        self.tell_janitor();
        status
    }

    /// The first node found to have ended by itself, as an error that quotes its log. It is reported once.
    pub(super) fn check(&mut self) -> Result<()> {
        let ended = self.running.iter_mut().find_map(|(name, child)| child.try_wait().ok()?.map(|_| name.clone()));
        let Some(name) = ended else { return Ok(()) };
        let status = self.wait(&name)?;
        let log = fs::read(self.log_file(&name)).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let lines: Vec<&str> = log.lines().collect();
        let last = lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n");
        Err(Error::unavailable(format!("node {name} ended ({status}); its log ends with:\n{last}")))
    }

    fn position(&self, name: &str) -> Result<usize> {
        let names = self.running.iter().map(|(name, _)| name.as_str());
        names.clone().position(|other| other == name).ok_or_else(|| unknown_name("running node", name, names))
    }

    fn tell_janitor(&mut self) {
        self.janitor.guard(self.running.iter().map(|(_, child)| child.id()));
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        // All at once, or the last would take the others for failed.
        for (_, child) in &mut self.running {
            let _ = child.kill();
        }
        for (_, mut child) in self.running.drain(..) {
            let _ = child.wait();
        }
        self.tell_janitor();
    }
}

pub(super) fn failed(what: &str) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::unavailable(format!("cannot {what}: {error}"))
}
