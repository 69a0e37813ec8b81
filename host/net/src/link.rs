//! The calling side of one connection.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use quinn::{Connection, ReadError, SendStream};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use wasmgrid_model::{Error, LogicalClock, Result};

use crate::Target;
use crate::calls::{Answer, Calls};
use crate::endpoint::tls_refusal;
use crate::frame::{Broken, Context, FrameReader, Header, Kind, decode_answer, encode_request};
use crate::message::{Request, Response};
use crate::offers::{Offers, Opened};
use crate::outbox::Outbox;

/// A larger request gets its own stream, so that it does not hold up small ones.
const SHARED_BYTES_MAX: usize = 32 << 10;

/// Which stream a request and its answers travel on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamChoice {
    /// With the connection's other calls, which the node starts in order. Answers have no back-pressure.
    Shared,
    /// By itself, with back-pressure.
    Own,
}

/// The answers to a request. Dropping it cancels the request.
pub struct Responses {
    /// None once the last answer has been given out.
    source: Option<Source>,
}

/// An answer from this node itself, with the back-pressure that QUIC would give.
pub(crate) type LocalAnswer = (Answer, Option<OwnedSemaphorePermit>);

enum Source {
    Shared(Waiting),
    Own(Box<OwnStream>),
    Local(mpsc::UnboundedReceiver<LocalAnswer>),
}

/// A call's place on the shared stream.
struct Waiting {
    link: Arc<Link>,
    call: u32,
    answered: bool,
}

struct OwnStream {
    reader: FrameReader,
    link: Arc<Link>,
    /// The node takes the end of this half for the caller's going away.
    _sending: SendStream,
}

/// A way to call a node.
pub(crate) struct Link {
    connection: Connection,
    /// None if the other node made the connection.
    made: Option<(SocketAddr, Arc<InUse>)>,
    outbox: Arc<Outbox>,
    inbox: Arc<Inbox>,
}

/// Closes a connection once neither its maker nor the other end has a stream of calls on it.
pub(crate) struct InUse(Connection);

struct Inbox {
    address: String,
    calls: Calls,
    newest_index: Arc<AtomicU64>,
    clock: LogicalClock,
}

impl StreamChoice {
    /// The one that suits a request of this size.
    pub fn for_bytes(bytes: usize) -> Self {
        if bytes <= SHARED_BYTES_MAX { Self::Shared } else { Self::Own }
    }
}

impl Link {
    pub async fn start(
        connection: Connection,
        address: &str,
        newest_index: Arc<AtomicU64>,
        clock: LogicalClock,
    ) -> Result<Arc<Self>> {
        let made = (connection.remote_address(), Arc::new(InUse(connection.clone())));
        let opened = Opened::on(connection).await.ok_or_else(|| not_sent(address))?;
        let inbox = Inbox { address: address.into(), calls: Calls::default(), newest_index, clock };
        Ok(Self::over(opened, Some(made), inbox))
    }

    /// A link over the connection that the other node has offered. There is none while this one has calls under way,
    /// which later ones must not overtake.
    pub fn replacement(&self, offers: &Offers) -> Option<Arc<Self>> {
        let (to, _) = self.made.as_ref().filter(|_| self.inbox.calls.is_empty())?;
        let (offered, Inbox { address, newest_index, clock, .. }) = (offers.take(*to)?, &*self.inbox);
        let (address, newest_index, clock) = (address.clone(), newest_index.clone(), clock.clone());
        Some(Self::over(offered, None, Inbox { address, calls: Calls::default(), newest_index, clock }))
    }

    fn over(opened: Opened, made: Option<(SocketAddr, Arc<InUse>)>, inbox: Inbox) -> Arc<Self> {
        let (Opened { connection, stream: (sending, receiving) }, inbox) = (opened, Arc::new(inbox));
        let _ = sending.set_priority(1);
        tokio::spawn(inbox.clone().run(FrameReader::new(receiving)));
        Arc::new(Self { connection, made, outbox: Outbox::start(sending), inbox })
    }

    /// Its connection, and what keeps that open.
    pub fn connection(&self) -> (Connection, Weak<InUse>) {
        (self.connection.clone(), self.made.as_ref().map_or_else(Weak::new, |(_, in_use)| Arc::downgrade(in_use)))
    }

    pub fn is_broken(&self) -> bool {
        self.inbox.calls.is_broken()
    }

    /// Sends a small request, if that needs no waiting.
    pub fn try_send(self: Arc<Self>, target: Target<'_>, request: &Request) -> Option<Responses> {
        let send = |kind, message: &[u8]| {
            let fits = StreamChoice::for_bytes(message.len()) == StreamChoice::Shared && self.outbox.has_room();
            if fits { self.send_shared(target, kind, message) } else { None }
        };
        encode_request(request, send).ok()?
    }

    /// Sends a request. With no stream given, its size picks one.
    pub async fn send(
        self: Arc<Self>,
        target: Target<'_>,
        request: &Request,
        stream: Option<StreamChoice>,
    ) -> Result<Responses> {
        self.outbox.room().await;
        let mut frame = Vec::new();
        let shared = encode_request(request, |kind, message| {
            if stream.unwrap_or(StreamChoice::for_bytes(message.len())) == StreamChoice::Shared {
                return Some(self.clone().send_shared(target, kind, message));
            }
            self.header(target, kind, 0).write(message, &mut Context::default(), &mut frame);
            None
        })?;
        let sent = match shared {
            Some(sent) => sent,
            None => Box::pin(self.send_own(frame)).await,
        };
        sent.ok_or_else(|| not_sent(target.address))
    }

    fn header(&self, target: Target<'_>, kind: Kind, call: u32) -> Header {
        let context = Context { map_index: target.map_index, to: target.node, stamp: self.inbox.clock.now() };
        Header { kind, call, context }
    }

    fn send_shared(self: Arc<Self>, target: Target<'_>, kind: Kind, message: &[u8]) -> Option<Responses> {
        let call = self.inbox.calls.begin()?;
        let sent = self.outbox.push(self.header(target, kind, call), message);
        let waiting = Waiting { link: self, call, answered: false };
        sent.then(|| Responses { source: Some(Source::Shared(waiting)) })
    }

    async fn send_own(self: Arc<Self>, frame: Vec<u8>) -> Option<Responses> {
        // A node acts on whole frames only, so a failure here has changed nothing.
        let (mut sending, receiving) = self.connection.open_bi().await.ok()?;
        sending.write_chunk(frame.into()).await.ok()?;
        let stream = OwnStream { reader: FrameReader::new(receiving), link: self, _sending: sending };
        Some(Responses { source: Some(Source::Own(Box::new(stream))) })
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.outbox.close();
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        self.0.close(0u32.into(), b"");
    }
}

impl Inbox {
    async fn run(self: Arc<Self>, mut reader: FrameReader) {
        // Also when the runtime ends, since the callers may be on another.
        let mut ending = Ending(&self.calls, shut_down());
        let deliver = async {
            loop {
                match self.read(&mut reader).await {
                    Ok((call, answer)) => self.calls.tell(call, answer),
                    Err(error) => return error,
                }
            }
        };
        tokio::select! {
            biased;
            error = deliver => ending.1 = error,
            never = self.calls.keep_time() => match never {},
        }
        drop(ending);
    }

    async fn read(&self, reader: &mut FrameReader) -> Result<(u32, Answer)> {
        let (header, _) = reader.header().await.map_err(|broken| self.explain(broken))?;
        let response = reader.message(|bytes| decode_answer(header.kind, bytes)).await;
        let response = response.and_then(|decoded| decoded.map_err(Broken::Malformed));
        let response = response.map_err(|broken| self.explain(broken))?;
        if header.context.map_index > self.newest_index.load(Relaxed) {
            self.newest_index.fetch_max(header.context.map_index, Relaxed);
        }
        self.clock.observe(header.context.stamp);
        Ok((header.call, Answer { response, last: header.kind != Kind::Item }))
    }

    #[cold]
    fn explain(&self, broken: Broken) -> Error {
        let cause = match broken {
            Broken::Lost(ReadError::ConnectionLost(error)) => match tls_refusal(&self.address, &error) {
                Some(refusal) => return refusal,
                None => error.to_string(),
            },
            Broken::Lost(error) => error.to_string(),
            Broken::Malformed(error) => error.to_string(),
            Broken::Ended => "it ended the stream".to_owned(),
        };
        Error::unanswered(format!("the node at {} stopped answering: {cause}", self.address))
    }
}

/// Fails the calls when it is dropped.
struct Ending<'a>(&'a Calls, Error);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.fail(&self.1);
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        if !self.answered && self.link.inbox.calls.abandon(self.call) {
            self.link.outbox.push(Header::bare(Kind::Cancel, self.call), &[]);
        }
    }
}

impl Responses {
    pub(crate) fn local(answers: mpsc::UnboundedReceiver<LocalAnswer>) -> Self {
        Self { source: Some(Source::Local(answers)) }
    }

    /// The next answer, or `None` after the last. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Option<Response>> {
        let answer = match &mut self.source {
            None => return Ok(None),
            Some(Source::Shared(Waiting { link, call, .. })) => {
                poll_fn(|cx| link.inbox.calls.poll_next(*call, cx)).await
            }
            Some(Source::Own(stream)) => {
                let read = stream.link.inbox.read(&mut stream.reader).await;
                read.map_or_else(|error| Answer::last(Err(error)), |(_, answer)| answer)
            }
            Some(Source::Local(answers)) => {
                answers.recv().await.map_or_else(|| Answer::last(Err(shut_down())), |(answer, _permit)| answer)
            }
        };
        if answer.last {
            self.end();
        }
        answer.response.map(Some)
    }

    /// The answer, if it is the only one, is no error, and comes on the shared stream within
    /// [`PROMPT_TIME_MAX`](crate::PROMPT_TIME_MAX). Otherwise nothing has been read. It costs no timer.
    pub async fn prompt(&mut self) -> Option<Response> {
        let Some(Source::Shared(Waiting { link, call, .. })) = &self.source else { return None };
        let response = poll_fn(|cx| link.inbox.calls.poll_prompt(*call, cx)).await?;
        self.end();
        Some(response)
    }

    fn end(&mut self) {
        if let Some(Source::Shared(mut waiting)) = self.source.take() {
            waiting.answered = true;
            drop(waiting);
        }
    }
}

fn not_sent(address: &str) -> Error {
    Error::transient(format!("the connection to the node at {address} was lost"))
}

fn shut_down() -> Error {
    Error::unanswered("the connection was shut down")
}
