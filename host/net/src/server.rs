//! The answering side: accepts connections, reads requests and hands them on.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use quinn::{Connection, Incoming};
use rustls::pki_types::CertificateDer;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::TaskTracker;
use wasmgrid_model::{ClusterMap, Error, Memory, NodeId, Reservation, Result, Stamp};

use crate::endpoint::{STREAMS_AT_FIRST, Station};
use crate::frame::{Broken, Context, FrameReader, Kind, decode_request};
use crate::link::{InUse, Link};
use crate::message::{OneGet, Request};
use crate::outbox::Outbox;
use crate::reply::{Call, ServedStream};
use crate::{Endpoint, FRAME_BYTES_MAX, Reply, Role, credentials};

const CONNECTIONS_MAX: usize = 10_000;
const STREAMS_MAX: u32 = 4096;
/// A larger request counts against the node's memory until it is answered.
const UNCOUNTED_BYTES_MAX: usize = 4 << 10;
const MAP_WAIT_MAX: Duration = Duration::from_secs(1);

/// Serves requests: a node, or a stand-in for one in a test.
pub trait Handler: Send + Sync + 'static {
    /// Called on an I/O thread, in the order of each stream. It must not block.
    fn handle(&self, request: Request, reply: Reply);

    /// Answers a get where it lies in its packet, by adding the row's cells to `row`, or none if there is no such row.
    /// If it would have to wait or fail it returns false, and the get goes to [`Handler::handle`].
    fn get_at_once(&self, _role: Role, _get: OneGet<'_>, _row: &mut Vec<u8>) -> bool {
        false
    }
}

/// What an endpoint needs to answer calls.
pub struct Server {
    /// The node that this is.
    pub node: NodeId,
    /// Its map, which a request waits to see reach the sender's.
    pub maps: watch::Receiver<Arc<ClusterMap>>,
    /// What large requests are counted against.
    pub memory: Memory,
    /// Who serves the requests.
    pub handler: Arc<dyn Handler>,
}

/// Reads the requests of one stream.
struct Reading {
    server: Arc<Server>,
    role: Role,
    _in_use: Option<Arc<InUse>>,
    stream: Arc<ServedStream>,
    /// The count of the thread that it is on.
    requests: Arc<AtomicU64>,
    /// The last context that was found to be in order. A request with the same needs no check.
    checked: Context,
    /// The last map that was waited for in vain.
    unreached: u64,
    /// Buffers for gets.
    columns: Vec<u16>,
    row: Vec<u8>,
}

impl Server {
    /// Answers calls until the endpoint is closed.
    pub async fn run(self, endpoint: Endpoint) {
        let (server, mut accepting) = (Arc::new(self), JoinSet::new());
        endpoint.server.get_or_init(|| Arc::downgrade(&server));
        for station in endpoint.stations.iter() {
            accepting.spawn_on(server.clone().accept(endpoint.clone(), station.clone()), &station.runtime);
        }
        accepting.join_next().await;
    }

    async fn accept(self: Arc<Self>, endpoint: Endpoint, station: Station) {
        while let Some(incoming) = station.quic.accept().await {
            if endpoint.stations.iter().map(|any| any.quic.open_connections()).sum::<usize>() >= CONNECTIONS_MAX {
                incoming.refuse();
                continue;
            }
            tokio::spawn(self.clone().serve_connection(endpoint.clone(), station.clone(), incoming));
        }
    }

    async fn serve_connection(self: Arc<Self>, endpoint: Endpoint, station: Station, incoming: Incoming) {
        let Ok(connection) = incoming.await else { return };
        let Some(role) = role_of(&connection) else { return };
        let serving = self.serve_streams(endpoint.clone(), station.requests, role, connection.clone(), Weak::new());
        if role == Role::Node {
            endpoint.count(&connection);
            tokio::join!(serving, station.offers.hold(&connection));
        } else {
            serving.await;
        }
    }

    /// [Offers](crate::offers) the connection of `link` to the node that it calls, if that has the higher id.
    pub(crate) fn offer(endpoint: &Endpoint, from: &Station, link: &Link, to: NodeId) {
        let Some(server) = endpoint.server.get().and_then(Weak::upgrade).filter(|server| server.node < to) else {
            return;
        };
        let (connection, in_use) = link.connection();
        if let Some(role @ Role::Node) = role_of(&connection) {
            connection.set_max_concurrent_bi_streams(STREAMS_AT_FIRST.into());
            tokio::spawn(server.serve_streams(endpoint.clone(), from.requests.clone(), role, connection, in_use));
        }
    }

    async fn serve_streams(
        self: Arc<Self>,
        endpoint: Endpoint,
        requests: Arc<AtomicU64>,
        role: Role,
        connection: Connection,
        in_use: Weak<InUse>,
    ) {
        let (streams, mut allowed) = (TaskTracker::new(), STREAMS_AT_FIRST);
        while let Ok((sending, receiving)) = connection.accept_bi().await {
            // The first stream is the shared one.
            let _ = sending.set_priority((sending.id().index() == 0).into());
            let (clock, long_calls) = (endpoint.logical_clock().clone(), endpoint.long_calls.mine().clone());
            let stream = Arc::new(ServedStream::new(Outbox::start(sending), self.maps.clone(), clock, long_calls));
            let (server, requests, (checked, unreached, columns, row)) =
                (self.clone(), requests.clone(), Default::default());
            let reading =
                Reading { server, role, _in_use: in_use.upgrade(), stream, requests, checked, unreached, columns, row };
            streams.spawn(reading.run(FrameReader::new(receiving)));
            if streams.len() as u32 > allowed / 2 && allowed < STREAMS_MAX {
                allowed *= 2;
                connection.set_max_concurrent_bi_streams(allowed.into());
            }
        }
    }
}

impl Reading {
    async fn run(mut self, mut reader: FrameReader) {
        let _gone = self.stream.gone.clone().drop_guard();
        let broken = loop {
            self.stream.room().await;
            if let Err(broken) = self.serve_frame(&mut reader).await {
                break broken;
            }
        };
        if let Broken::Malformed(error) = broken {
            self.stream.fail(Call { number: u32::MAX, named: false }, &error);
        }
        self.stream.outbox.close();
    }

    async fn serve_frame(&mut self, reader: &mut FrameReader) -> Result<(), Broken> {
        let (header, len) = reader.header().await?;
        if !matches!(header.kind, Kind::Request | Kind::Get) {
            self.stream.token(header.call).inspect(|token| token.cancel());
            return reader.skip().await;
        }
        self.requests.fetch_add(1, Relaxed);
        let call = Call { number: header.call, named: header.context.to == self.server.node };
        let checked = if header.context == self.checked { Ok(()) } else { Box::pin(self.check(header.context)).await };
        let served = match checked.and_then(|()| self.reserve(len)) {
            Ok(memory) => reader.message(|bytes| self.serve(header.kind, call, bytes, memory)).await?,
            Err(error) => reader.skip().await.map(|()| Err(error))?,
        };
        if let Err(error) = served {
            self.stream.fail(call, &error);
        }
        Ok(())
    }

    /// A panic fails only this request, whose reply it drops. The others on the stream go on.
    fn serve(&mut self, kind: Kind, call: Call, bytes: &[u8], memory: Option<Reservation>) -> Result<()> {
        if kind == Kind::Get && catch_unwind(AssertUnwindSafe(|| self.get_at_once(call, bytes))).unwrap_or(false) {
            return Ok(());
        }
        let request = decode_request(kind, bytes)?;
        let reply = Reply::remote(self.role, &self.stream, call, &request, memory);
        let _ = catch_unwind(AssertUnwindSafe(|| self.server.handler.handle(request, reply)));
        Ok(())
    }

    fn get_at_once(&mut self, call: Call, bytes: &[u8]) -> bool {
        let Ok(get) = OneGet::read(bytes, &mut self.columns) else { return false };
        self.row.clear();
        let answered =
            self.server.handler.get_at_once(self.role, get, &mut self.row) && self.row.len() <= FRAME_BYTES_MAX;
        if answered {
            self.stream.push(Kind::Row, call, &self.row);
        }
        if self.row.capacity() > UNCOUNTED_BYTES_MAX {
            self.row = Vec::new();
        }
        answered
    }

    fn reserve(&self, len: usize) -> Result<Option<Reservation>> {
        if len <= UNCOUNTED_BYTES_MAX {
            return Ok(None);
        }
        let mut memory = self.server.memory.reservation();
        match self.role {
            // A record that its primary has numbered cannot be refused.
            Role::Node => memory.set(len as u64),
            _ => memory.grow(len as u64)?,
        }
        Ok(Some(memory))
    }

    /// Refuses a request that is for another node, and catches up with its sender's map and logical time.
    async fn check(&mut self, context: Context) -> Result<()> {
        let Context { map_index, to, stamp } = context;
        if to != NodeId::ANY && to != self.server.node {
            return Err(Error::transient("another node now listens at the address of the one that was called"));
        }
        if to != NodeId::ANY && !self.hear(stamp) {
            // A client whose clock is far ahead is believed once the map that its stamp names is known to exist.
            self.reach(stamp.map_index).await?;
            self.stream.clock.reach_map(stamp.map_index);
            self.hear(stamp).then_some(()).ok_or_else(behind)?;
        }
        self.reach(map_index).await?;
        self.checked = context;
        Ok(())
    }

    /// Takes a caller's logical time, unless it is a client's that this node has no reason to believe yet.
    fn hear(&self, stamp: Stamp) -> bool {
        if self.role == Role::Node {
            self.stream.clock.observe(stamp);
            return true;
        }
        self.stream.clock.observe_if_plausible(stamp)
    }

    /// Waits for the sender's map. Once that has failed, the requests queued behind fail at once.
    async fn reach(&mut self, index: u64) -> Result<()> {
        let current = self.stream.map_index();
        if current >= index {
            return Ok(());
        }
        if current >= self.unreached {
            let mut maps = self.server.maps.clone();
            let reached = tokio::time::timeout(MAP_WAIT_MAX, maps.wait_for(|map| map.index >= index));
            if reached.await.is_ok_and(|map| map.is_ok()) {
                return Ok(());
            }
            self.unreached = index;
        }
        Err(behind())
    }
}

fn role_of(connection: &Connection) -> Option<Role> {
    let chain = connection.peer_identity()?.downcast::<Vec<CertificateDer<'static>>>().ok()?;
    credentials::inspect(chain.first()?).map(|(role, _)| role)
}

fn behind() -> Error {
    Error::transient("a node is behind the rest of the cluster; check `wasmgrid status`")
}
