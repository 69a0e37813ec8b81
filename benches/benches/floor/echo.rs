//! Stand-ins for nodes, which do nothing but move a request's bytes over the real transport.

use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use tokio::sync::{mpsc, watch};
use wasmgrid_model::{CacheId, ChangeKind, GroupId, Memory, NodeId, PackedRow, PartitionId, WriteId};
use wasmgrid_net::message::{DataRequest, DataResponse, OneGet, Request};
use wasmgrid_net::{Credentials, Endpoint, Handler, Pool, Reply, Role, Server, Target};
use wasmgrid_record::{Type, ValueRef, cells};

use crate::NODES;

/// A customer, as the workload has them.
const ROW: [(Type, ValueRef<'_>); 4] = [
    (Type::Int, ValueRef::Int(47_000)),
    (Type::Text, ValueRef::Text("Customer-47000")),
    (Type::Text, ValueRef::Text("India")),
    (Type::Text, ValueRef::Text("IN")),
];

/// Calls stand-ins.
pub struct Echoes {
    pool: Pool,
    addresses: Vec<String>,
}

/// A stand-in's process, which ends when its input does.
pub struct EchoProcess(Child);

struct Echo {
    row: Vec<u8>,
    /// The puts that wait to be sent to each other node, with their sizes.
    backups: Vec<mpsc::UnboundedSender<(usize, Reply)>>,
}

impl Echoes {
    pub fn new(certs: &Path, addresses: Vec<String>) -> Self {
        Self { pool: Pool::new(&Endpoint::client(&credentials(certs, Role::Writer)).expect("a socket")), addresses }
    }

    /// One hop, there and back.
    pub async fn get(&self, id: i64) {
        self.call(id, get(ValueRef::Int(id))).await;
    }

    /// Two hops.
    pub async fn put(&self, id: i64) {
        let row = PackedRow::new(CacheId(1), ChangeKind::Put, (0..).zip(ROW).map(|(at, (ty, cell))| (at, ty, cell)));
        self.call(id, DataRequest::WriteOne { id: WriteId::Auto { caller: 1, stamp: 1 }, row }.into()).await;
    }

    async fn call(&self, id: i64, request: Request) {
        let target = Target::seed(&self.addresses[id as usize % NODES]);
        let mut answers = match self.pool.try_send(target, &request) {
            Some(answers) => answers,
            None => Box::pin(self.pool.start(target, request)).await.expect("a connection"),
        };
        answers.next().await.expect("an echo");
    }
}

impl EchoProcess {
    /// Starts a set of them, and gives their addresses.
    pub fn start(certs: &Path) -> io::Result<(Vec<Self>, Vec<String>)> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("echo").arg(certs).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut all = (0..NODES).map(|_| command.spawn().map(Self)).collect::<io::Result<Vec<_>>>()?;
        let address = |one: &mut Self| BufReader::new(one.0.stdout.take()?).lines().next()?.ok();
        let addresses: Vec<String> = all.iter_mut().map(|one| address(one).expect("an address")).collect();
        for one in &mut all {
            writeln!(one.0.stdin.as_mut().expect("a pipe"), "{}", addresses.join(" "))?;
        }
        Ok((all, addresses))
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    /// What the process does: says its address, hears those of all, and serves.
    pub async fn run(certs: &Path) -> io::Result<()> {
        let endpoint = listen(certs);
        println!("{}", endpoint.local_address());
        let addresses = io::stdin().lines().next().unwrap_or(Ok(String::new()))?;
        serve(endpoint, addresses.split(' '));
        Ok(tokio::task::spawn_blocking(|| _ = io::stdin().lines().count()).await?)
    }
}

impl Drop for EchoProcess {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

pub fn listen(certs: &Path) -> Endpoint {
    Endpoint::bind("127.0.0.1:0", &credentials(certs, Role::Node)).expect("a port")
}

/// Starts answering, with the others among `addresses` as backups.
pub fn serve<'a>(endpoint: Endpoint, addresses: impl Iterator<Item = &'a str>) {
    let (pool, own) = (Pool::new(&endpoint), endpoint.local_address().to_string());
    let link = |address: &str| {
        let (sender, puts) = mpsc::unbounded_channel();
        tokio::spawn(replicate(pool.clone(), address.to_owned(), puts));
        sender
    };
    let mut echo = Echo { row: Vec::new(), backups: addresses.filter(|&address| address != own).map(link).collect() };
    ROW.iter().for_each(|&(_, cell)| cells::push(&mut echo.row, cell));
    let (maps, memory) = (watch::channel(Arc::default()).1, Memory::unlimited());
    tokio::spawn(Server { node: NodeId(1), maps, memory, handler: Arc::new(echo) }.run(endpoint));
}

impl Handler for Echo {
    fn handle(&self, request: Request, reply: Reply) {
        if let Request::Data(DataRequest::WriteOne { row, .. }) = request {
            let _ = self.backups[fastrand::usize(..self.backups.len())].send((row.bytes(), reply));
        }
    }

    fn get_at_once(&self, _: Role, _: OneGet<'_>, row: &mut Vec<u8>) -> bool {
        row.extend_from_slice(&self.row);
        true
    }
}

/// Sends a backup as many bytes as have queued up, in one message, and answers their puts when it has answered.
async fn replicate(pool: Pool, address: String, mut puts: mpsc::UnboundedReceiver<(usize, Reply)>) {
    let mut batch = Vec::new();
    while puts.recv_many(&mut batch, usize::MAX).await > 0 {
        let request = get(ValueRef::Bytes(&vec![0; batch.iter().map(|(bytes, _)| bytes).sum()]));
        let mut answers = pool.start(Target::seed(&address), request).await.expect("a connection");
        let batch = std::mem::take(&mut batch);
        tokio::spawn(async move {
            let held = answers.next().await;
            batch.into_iter().for_each(|(_, reply)| {
                reply.finish(held.as_ref().map(|_| DataResponse::Written(1)).map_err(Clone::clone))
            });
        });
    }
}

fn get(key: ValueRef<'_>) -> Request {
    OneGet::pack(PartitionId::new(GroupId(1), 0), CacheId(1), &[0, 1, 2, 3], [key].into_iter())
}

fn credentials(certs: &Path, role: Role) -> Credentials {
    Credentials::from_file(certs.join(format!("{role}.pem"))).expect("credentials")
}
