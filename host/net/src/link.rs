//! The calling side of one connection.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::Mutex;
use quinn::{Connection, ReadError, SendStream};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use wasmgrid_model::{Error, LogicalClock, Result};

use crate::Target;
use crate::endpoint::tls_refusal;
use crate::frame::{Broken, FrameReader, Header, Kind, decode, encode};
use crate::message::{Request, Response};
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

enum Source {
    One(oneshot::Receiver<Answer>, Waiting),
    Many(mpsc::UnboundedReceiver<Answer>, Option<Waiting>),
    /// The node takes the end of the sending half for the caller's going away.
    Own {
        reader: Box<FrameReader>,
        link: Arc<Link>,
        _sending: SendStream,
    },
}

pub(crate) struct Answer {
    pub response: Result<Response>,
    pub last: bool,
    /// Back-pressure, where there is no QUIC to give it.
    pub _permit: Option<OwnedSemaphorePermit>,
}

enum Waiter {
    One(oneshot::Sender<Answer>),
    Many(mpsc::UnboundedSender<Answer>),
}

/// A call's place on the shared stream.
struct Waiting {
    link: Arc<Link>,
    call: u32,
}

/// A connection to a node, which closes when this is dropped.
pub(crate) struct Link {
    connection: Connection,
    outbox: Arc<Outbox>,
    inbox: Arc<Inbox>,
    next_call: AtomicU32,
}

struct Inbox {
    address: String,
    /// None once the stream has broken.
    waiters: Mutex<Option<HashMap<u32, Waiter>>>,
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
        let (sending, receiving) = connection.open_bi().await.map_err(|_| not_sent(address))?;
        let _ = sending.set_priority(1);
        let waiters = Mutex::new(Some(HashMap::default()));
        let inbox = Arc::new(Inbox { address: address.into(), waiters, newest_index, clock });
        tokio::spawn(inbox.clone().deliver(FrameReader::new(receiving)));
        Ok(Arc::new(Self { connection, outbox: Outbox::start(sending), inbox, next_call: AtomicU32::new(0) }))
    }

    pub fn is_broken(&self) -> bool {
        self.inbox.waiters.lock().is_none()
    }

    /// Sends a request. With no stream given, it has one answer and its size picks the stream.
    pub async fn send(
        self: Arc<Self>,
        target: Target<'_>,
        request: &Request,
        stream: Option<StreamChoice>,
    ) -> Result<Responses> {
        let (call, stamp) = (self.next_call.fetch_add(1, Relaxed), self.inbox.clock.now());
        let header = Header { kind: Kind::Request, call, map_index: target.map_index, to: target.node, stamp };
        if !self.outbox.has_room() {
            self.outbox.room().await;
        }
        let mut frame = Vec::new();
        let shared = encode(request, |message| {
            if stream.unwrap_or(StreamChoice::for_bytes(message.len())) == StreamChoice::Shared {
                return Some(self.send_shared(header, message, stream.is_some()));
            }
            header.write(message, &mut frame);
            None
        })?;
        let source = match shared {
            Some(source) => source?,
            None => Box::pin(self.send_own(frame)).await?,
        };
        Ok(Responses { source: Some(source) })
    }

    fn send_shared(self: &Arc<Self>, header: Header, message: &[u8], many: bool) -> Result<Source> {
        let waiting = Waiting { link: self.clone(), call: header.call };
        let (waiter, source) = if many {
            let (sender, receiver) = mpsc::unbounded_channel();
            (Waiter::Many(sender), Source::Many(receiver, Some(waiting)))
        } else {
            let (sender, receiver) = oneshot::channel();
            (Waiter::One(sender), Source::One(receiver, waiting))
        };
        let listening = self.inbox.waiters.lock().as_mut().map(|waiters| waiters.insert(header.call, waiter)).is_some();
        if listening && self.outbox.push(header, message) { Ok(source) } else { Err(not_sent(&self.inbox.address)) }
    }

    async fn send_own(self: Arc<Self>, frame: Vec<u8>) -> Result<Source> {
        // A node acts on whole frames only, so a failure here has changed nothing.
        let (mut sending, receiving) = self.connection.open_bi().await.map_err(|_| not_sent(&self.inbox.address))?;
        sending.write_chunk(frame.into()).await.map_err(|_| not_sent(&self.inbox.address))?;
        Ok(Source::Own { reader: Box::new(FrameReader::new(receiving)), link: self, _sending: sending })
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.outbox.close();
        self.connection.close(0u32.into(), b"");
    }
}

impl Inbox {
    async fn deliver(self: Arc<Self>, mut reader: FrameReader) {
        let error = loop {
            let (call, answer) = match self.read(&mut reader).await {
                Ok(read) => read,
                Err(error) => break error,
            };
            let mut waiters = self.waiters.lock();
            let Some(waiters) = waiters.as_mut() else { return };
            match waiters.get(&call) {
                Some(Waiter::Many(sender)) if !answer.last => drop(sender.send(answer)),
                _ => waiters.remove(&call).into_iter().zip([answer]).for_each(|(waiter, answer)| waiter.tell(answer)),
            }
        };
        // In the order of the requests, so that a simulation repeats.
        let waiters: BTreeMap<_, _> = self.waiters.lock().take().into_iter().flatten().collect();
        for waiter in waiters.into_values() {
            waiter.tell(Answer::last(Err(error.clone())));
        }
    }

    async fn read(&self, reader: &mut FrameReader) -> Result<(u32, Answer)> {
        let (header, _) = reader.header().await.map_err(|broken| self.explain(broken))?;
        let response = reader.message(|bytes| match header.kind {
            Kind::Failed => decode::<Error>(bytes).map(Err),
            _ => decode::<Response>(bytes).map(Ok),
        });
        let response = response.await.and_then(|decoded| decoded.map_err(Broken::Malformed));
        let response = response.map_err(|broken| self.explain(broken))?;
        self.newest_index.fetch_max(header.map_index, Relaxed);
        self.clock.observe(header.stamp);
        Ok((header.call, Answer { response, last: header.kind != Kind::Item, _permit: None }))
    }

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

impl Waiter {
    fn tell(self, answer: Answer) {
        match self {
            Self::One(sender) => drop(sender.send(answer)),
            Self::Many(sender) => drop(sender.send(answer)),
        }
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        let unanswered = self.link.inbox.waiters.lock().as_mut().and_then(|waiters| waiters.remove(&self.call));
        if unanswered.is_some() {
            self.link.outbox.push(Header::bare(Kind::Cancel, self.call), &[]);
        }
    }
}

impl Answer {
    pub fn last(response: Result<Response>) -> Self {
        Self { response, last: true, _permit: None }
    }
}

impl Responses {
    pub(crate) fn local(answers: mpsc::UnboundedReceiver<Answer>) -> Self {
        Self { source: Some(Source::Many(answers, None)) }
    }

    /// The next answer, or `None` after the last. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Option<Response>> {
        let answer = match &mut self.source {
            None => return Ok(None),
            Some(Source::One(receiver, _waiting)) => receiver.await.ok(),
            Some(Source::Many(receiver, _waiting)) => receiver.recv().await,
            Some(Source::Own { reader, link, .. }) => {
                Some(link.inbox.read(reader).await.map_or_else(|error| Answer::last(Err(error)), |(_, answer)| answer))
            }
        };
        let answer = answer.unwrap_or_else(|| Answer::last(Err(Error::unanswered("the connection was shut down"))));
        if answer.last {
            self.source = None;
        }
        answer.response.map(Some)
    }
}

fn not_sent(address: &str) -> Error {
    Error::transient(format!("the connection to the node at {address} was lost"))
}
