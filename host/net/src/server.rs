//! The answering side: accepts connections, reads requests and hands them on.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use quinn::{Connection, Incoming, RecvStream, SendStream};
use rustls::pki_types::CertificateDer;
use tokio::sync::{Notify, Semaphore, mpsc, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::{TaskTracker, TaskTrackerToken};
use wasmgrid_model::{ClusterMap, Error, LogicalClock, Memory, NodeId, Reservation, Result, Stamp};

use crate::endpoint::STREAMS_AT_FIRST;
use crate::frame::{Broken, Encode, FrameReader, Header, Kind, decode, encode};
use crate::link::Answer;
use crate::message::{Request, Response};
use crate::outbox::Outbox;
use crate::{Endpoint, Responses, Role, credentials};

const CONNECTIONS_MAX: usize = 10_000;
const STREAMS_MAX: u32 = 4096;
/// Past this many unanswered calls, a stream is not read until some finish.
const STREAM_CALLS_MAX: usize = 4096;
/// A larger request counts against the node's memory until it is answered.
const UNCOUNTED_BYTES_MAX: usize = 4 << 10;
const MAP_WAIT_MAX: Duration = Duration::from_secs(1);
const LOCAL_ANSWERS_MAX: usize = 4;

/// Serves requests: a node, or a stand-in for one in a test.
pub trait Handler: Send + Sync + 'static {
    /// Called on the I/O runtime, in the order of each stream. It must not block.
    fn handle(&self, request: Request, reply: Reply);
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

/// Where the answers to a request go. Dropping it unfinished tells the caller that the outcome is unknown.
pub struct Reply {
    role: Role,
    sink: Sink,
    finished: bool,
    observer: Option<Box<dyn FnOnce(bool) + Send + Sync>>,
}

enum Sink {
    Remote { stream: Arc<ServedStream>, call: Call, cancel: Option<CancellationToken>, _memory: Option<Reservation> },
    Local { answers: mpsc::UnboundedSender<Answer>, room: Arc<Semaphore> },
}

/// A call, as its answers name it.
#[derive(Clone, Copy)]
struct Call {
    number: u32,
    /// Whether it named this node, and so is of this cluster and shares its logical time.
    named: bool,
}

/// A stream being served.
struct ServedStream {
    outbox: Arc<Outbox>,
    maps: watch::Receiver<Arc<ClusterMap>>,
    clock: LogicalClock,
    gone: CancellationToken,
    cancellable: Mutex<HashMap<u32, (CancellationToken, TaskTrackerToken)>>,
    long_calls: TaskTracker,
    calls: AtomicUsize,
    call_ended: Notify,
}

impl Server {
    /// Answers calls until the endpoint is closed.
    pub async fn run(self, endpoint: Endpoint) {
        let server = Arc::new(self);
        while let Some(incoming) = endpoint.quic.accept().await {
            if endpoint.quic.open_connections() >= CONNECTIONS_MAX {
                incoming.refuse();
                continue;
            }
            tokio::spawn(server.clone().serve_connection(endpoint.clone(), incoming));
        }
    }

    async fn serve_connection(self: Arc<Self>, endpoint: Endpoint, incoming: Incoming) {
        let Ok(connection) = incoming.await else { return };
        let Some(role) = role_of(&connection) else { return };
        if role == Role::Node {
            endpoint.count(&connection);
        }
        let (streams, mut allowed) = (TaskTracker::new(), STREAMS_AT_FIRST);
        while let Ok((sending, receiving)) = connection.accept_bi().await {
            streams.spawn(self.clone().serve_stream(role, endpoint.clone(), sending, receiving));
            if streams.len() as u32 > allowed / 2 && allowed < STREAMS_MAX {
                allowed *= 2;
                connection.set_max_concurrent_bi_streams(allowed.into());
            }
        }
    }

    async fn serve_stream(self: Arc<Self>, role: Role, endpoint: Endpoint, sending: SendStream, receiving: RecvStream) {
        // The first stream is the shared one.
        let _ = sending.set_priority((sending.id().index() == 0).into());
        let stream = Arc::new(ServedStream {
            outbox: Outbox::start(sending),
            maps: self.maps.clone(),
            clock: endpoint.logical_clock().clone(),
            gone: CancellationToken::new(),
            cancellable: Mutex::default(),
            long_calls: endpoint.long_calls,
            calls: AtomicUsize::new(0),
            call_ended: Notify::new(),
        });
        let _gone = stream.gone.clone().drop_guard();
        let mut reader = FrameReader::new(receiving);
        let mut unreached = 0;
        let broken = loop {
            stream.room().await;
            if let Err(broken) = self.serve_frame(role, &stream, &mut reader, &mut unreached).await {
                break broken;
            }
        };
        if let Broken::Malformed(error) = broken {
            let _ = stream.push(Kind::Failed, Call { number: u32::MAX, named: false }, &error);
        }
        stream.outbox.close();
    }

    async fn serve_frame(
        &self,
        role: Role,
        stream: &Arc<ServedStream>,
        reader: &mut FrameReader,
        unreached: &mut u64,
    ) -> Result<(), Broken> {
        let (header, len) = reader.header().await?;
        if header.kind != Kind::Request {
            stream.cancellable.lock().get(&header.call).inspect(|(token, _)| token.cancel());
            return reader.skip().await;
        }
        let call = Call { number: header.call, named: header.to == self.node };
        let admitted = match self.admit(role, header, len) {
            Ok(memory) if !call.named || stream.hear(role, header.stamp) => {
                self.reach(header.map_index, unreached).await.map(|()| memory)
            }
            Ok(memory) => Box::pin(self.reach_stamp(stream, header, unreached)).await.map(|()| memory),
            Err(error) => Err(error),
        };
        let outcome = match admitted {
            Ok(memory) => reader.message(decode::<Request>).await?.map(|request| (request, memory)),
            Err(error) => reader.skip().await.map(|()| Err(error))?,
        };
        match outcome {
            Ok((request, memory)) => {
                let reply = Reply::remote(role, stream, call, &request, memory);
                // A panic drops the reply, which fails this request. The others on the stream go on.
                let _ = catch_unwind(AssertUnwindSafe(|| self.handler.handle(request, reply)));
            }
            Err(error) => drop(stream.push(Kind::Failed, call, &error)),
        }
        Ok(())
    }

    fn admit(&self, role: Role, header: Header, len: usize) -> Result<Option<Reservation>> {
        if header.to != NodeId::ANY && header.to != self.node {
            return Err(Error::transient("another node now listens at the address of the one that was called"));
        }
        if len <= UNCOUNTED_BYTES_MAX {
            return Ok(None);
        }
        let mut memory = self.memory.reservation();
        match role {
            // A record that its primary has numbered cannot be refused.
            Role::Node => memory.set(len as u64),
            _ => memory.grow(len as u64)?,
        }
        Ok(Some(memory))
    }

    /// Waits for the sender's map. Once that has failed, the requests queued behind fail at once.
    async fn reach(&self, index: u64, unreached: &mut u64) -> Result<()> {
        let current = self.maps.borrow().index;
        if current >= index {
            return Ok(());
        }
        if current >= *unreached {
            let mut maps = self.maps.clone();
            let reached = Box::pin(tokio::time::timeout(MAP_WAIT_MAX, maps.wait_for(|map| map.index >= index)));
            if reached.await.is_ok_and(|map| map.is_ok()) {
                return Ok(());
            }
            *unreached = index;
        }
        Err(behind())
    }

    /// Believes a client whose clock is far ahead once the map that its stamp names is known to exist.
    async fn reach_stamp(&self, stream: &ServedStream, header: Header, unreached: &mut u64) -> Result<()> {
        self.reach(header.map_index.max(header.stamp.map_index), unreached).await?;
        stream.clock.reach_map(header.stamp.map_index);
        if stream.clock.observe_if_plausible(header.stamp) { Ok(()) } else { Err(behind()) }
    }
}

impl ServedStream {
    /// Takes a caller's logical time, unless it is a client's that this node has no reason to believe yet.
    fn hear(&self, role: Role, stamp: Stamp) -> bool {
        if role == Role::Node {
            self.clock.observe(stamp);
            return true;
        }
        self.clock.observe_if_plausible(stamp)
    }

    fn push(&self, kind: Kind, call: Call, message: &impl Encode) -> Result<()> {
        let stamp = if call.named { self.clock.now() } else { Stamp::default() };
        let header = Header { map_index: self.maps.borrow().index, stamp, ..Header::bare(kind, call.number) };
        if encode(message, |bytes| self.outbox.push(header, bytes))? { Ok(()) } else { Err(caller_gone()) }
    }

    /// Back-pressure on a caller that asks faster than it is served, or than it reads.
    async fn room(&self) {
        while self.calls.load(Relaxed) >= STREAM_CALLS_MAX {
            self.call_ended.notified().await;
        }
        self.outbox.room().await;
    }
}

impl Reply {
    fn remote(
        role: Role,
        stream: &Arc<ServedStream>,
        call: Call,
        request: &Request,
        memory: Option<Reservation>,
    ) -> Self {
        stream.calls.fetch_add(1, Relaxed);
        // The most frequent requests are over too soon to be worth cancelling.
        let cancel = (!matches!(request, Request::Data(_) | Request::Peer(_))).then(|| {
            let token = stream.gone.child_token();
            stream.cancellable.lock().insert(call.number, (token.clone(), stream.long_calls.token()));
            token
        });
        Self {
            role,
            sink: Sink::Remote { stream: stream.clone(), call, cancel, _memory: memory },
            finished: false,
            observer: None,
        }
    }

    pub(crate) fn local() -> (Self, Responses) {
        let (answers, receiver) = mpsc::unbounded_channel();
        let sink = Sink::Local { answers, room: Arc::new(Semaphore::new(LOCAL_ANSWERS_MAX)) };
        (Self { role: Role::Node, sink, finished: false, observer: None }, Responses::local(receiver))
    }

    /// The caller's role.
    pub fn role(&self) -> Role {
        self.role
    }

    /// Has `observer` told, when the call ends, whether it succeeded.
    pub fn observe(&mut self, observer: impl FnOnce(bool) + Send + Sync + 'static) {
        self.observer = Some(Box::new(observer));
    }

    /// Sends an answer that is not the last, waiting while the caller is behind. Fails once the caller has gone.
    pub async fn send(&self, response: impl Into<Response>) -> Result<()> {
        let response = response.into();
        match &self.sink {
            Sink::Remote { stream, call, cancel, .. } => {
                stream.outbox.room().await;
                if cancel.as_ref().is_some_and(CancellationToken::is_cancelled) {
                    return Err(caller_gone());
                }
                stream.push(Kind::Item, *call, &response)
            }
            Sink::Local { answers, room } => {
                let permit = room.clone().acquire_owned().await.ok();
                answers.send(Answer { response: Ok(response), last: false, _permit: permit }).map_err(|_| caller_gone())
            }
        }
    }

    /// Sends the last answer.
    pub fn finish(mut self, outcome: Result<impl Into<Response>>) {
        self.end(outcome.map(Into::into));
    }

    /// Ends the call with an error.
    pub fn fail(mut self, error: Error) {
        self.end(Err(error));
    }

    /// Returns once the caller has cancelled or gone away.
    pub async fn cancelled(&self) {
        match &self.sink {
            Sink::Remote { stream, cancel, .. } => cancel.as_ref().unwrap_or(&stream.gone).cancelled().await,
            Sink::Local { answers, .. } => answers.closed().await,
        }
    }

    fn end(&mut self, outcome: Result<Response>) {
        self.finished = true;
        if let Some(observer) = self.observer.take() {
            observer(outcome.is_ok());
        }
        match &self.sink {
            Sink::Remote { stream, call, cancel, .. } => {
                if let Err(error) = outcome.and_then(|response| stream.push(Kind::Last, *call, &response)) {
                    let _ = stream.push(Kind::Failed, *call, &error);
                }
                if cancel.is_some() {
                    stream.cancellable.lock().remove(&call.number);
                }
                if stream.calls.fetch_sub(1, Relaxed) >= STREAM_CALLS_MAX {
                    stream.call_ended.notify_one();
                }
            }
            Sink::Local { answers, .. } => drop(answers.send(Answer::last(outcome))),
        }
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        if !self.finished {
            self.end(Err(Error::unanswered("the node gave up on the request; see its log")));
        }
    }
}

fn role_of(connection: &Connection) -> Option<Role> {
    let chain = connection.peer_identity()?.downcast::<Vec<CertificateDer<'static>>>().ok()?;
    credentials::inspect(chain.first()?).map(|(role, _)| role)
}

fn behind() -> Error {
    Error::transient("a node is behind the rest of the cluster; check `wasmgrid status`")
}

fn caller_gone() -> Error {
    Error::unavailable("the caller has gone away")
}
