//! Where the answers to a request go.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, mpsc, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::{TaskTracker, TaskTrackerToken};
use wasmgrid_model::{ClusterMap, Error, LogicalClock, NodeId, Reservation, Result, Stamp};

use crate::calls::Answer;
use crate::frame::{Context, Header, Kind, encode, encode_last};
use crate::link::LocalAnswer;
use crate::message::{Request, Response};
use crate::outbox::Outbox;
use crate::{Responses, Role};

/// Past this many unanswered calls, a stream is not read until some finish.
const STREAM_CALLS_MAX: usize = 4096;
const LOCAL_ANSWERS_MAX: usize = 4;

/// Where the answers to a request go. Dropping it unfinished tells the caller that the outcome is unknown.
pub struct Reply {
    role: Role,
    sink: Sink,
    finished: bool,
    observer: Option<Box<dyn FnOnce(bool) + Send + Sync>>,
}

enum Sink {
    Remote { stream: Arc<ServedStream>, call: Call, long: Option<TaskTrackerToken>, _memory: Option<Reservation> },
    Local { answers: mpsc::UnboundedSender<LocalAnswer>, room: Arc<Semaphore> },
}

/// A call, as its answers name it.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub number: u32,
    /// Whether it named this node, and so is of this cluster and shares its logical time.
    pub named: bool,
}

/// A stream being served.
pub(crate) struct ServedStream {
    pub outbox: Arc<Outbox>,
    pub clock: LogicalClock,
    pub gone: CancellationToken,
    /// The map's index as last read, which spares each request the lock that all threads would share.
    maps: Mutex<(u64, watch::Receiver<Arc<ClusterMap>>)>,
    /// Each call's token is made when first needed, which for a short job is never.
    cancellable: Mutex<HashMap<u32, Option<CancellationToken>>>,
    long_calls: TaskTracker,
    calls: AtomicUsize,
    call_ended: Notify,
}

impl Reply {
    pub(crate) fn remote(
        role: Role,
        stream: &Arc<ServedStream>,
        call: Call,
        request: &Request,
        memory: Option<Reservation>,
    ) -> Self {
        stream.calls.fetch_add(1, Relaxed);
        // The most frequent requests are over too soon to be worth cancelling.
        let long = (!matches!(request, Request::Data(_) | Request::Peer(_))).then(|| {
            stream.cancellable.lock().insert(call.number, None);
            stream.long_calls.token()
        });
        let sink = Sink::Remote { stream: stream.clone(), call, long, _memory: memory };
        Self { role, sink, finished: false, observer: None }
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
            Sink::Remote { stream, call, .. } => {
                stream.outbox.room().await;
                if stream.token(call.number).is_some_and(|token| token.is_cancelled()) {
                    return Err(caller_gone());
                }
                encode(&response, |bytes| stream.push(Kind::Item, *call, bytes))?.then_some(()).ok_or_else(caller_gone)
            }
            Sink::Local { answers, room } => {
                let permit = room.clone().acquire_owned().await.ok();
                answers.send((Answer { response: Ok(response), last: false }, permit)).map_err(|_| caller_gone())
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
            Sink::Remote { stream, call, .. } => {
                stream.token(call.number).as_ref().unwrap_or(&stream.gone).cancelled().await;
            }
            Sink::Local { answers, .. } => answers.closed().await,
        }
    }

    fn end(&mut self, outcome: Result<Response>) {
        self.finished = true;
        if let Some(observer) = self.observer.take() {
            observer(outcome.is_ok());
        }
        match &self.sink {
            Sink::Remote { stream, call, long, .. } => {
                let push = |response| encode_last(&response, |kind, bytes| stream.push(kind, *call, bytes));
                if let Err(error) = outcome.and_then(push) {
                    stream.fail(*call, &error);
                }
                if long.is_some() {
                    stream.cancellable.lock().remove(&call.number);
                }
                if stream.calls.fetch_sub(1, Relaxed) >= STREAM_CALLS_MAX {
                    stream.call_ended.notify_one();
                }
            }
            Sink::Local { answers, .. } => drop(answers.send((Answer::last(outcome), None))),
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

impl ServedStream {
    pub fn new(
        outbox: Arc<Outbox>,
        mut maps: watch::Receiver<Arc<ClusterMap>>,
        clock: LogicalClock,
        long_calls: TaskTracker,
    ) -> Self {
        let index = maps.borrow_and_update().index;
        let (gone, cancellable, calls, call_ended) = Default::default();
        Self { outbox, clock, gone, maps: Mutex::new((index, maps)), cancellable, long_calls, calls, call_ended }
    }

    /// The index of the node's map.
    pub fn map_index(&self) -> u64 {
        let (index, maps) = &mut *self.maps.lock();
        if maps.has_changed().unwrap_or(true) {
            *index = maps.borrow_and_update().index;
        }
        *index
    }

    /// Queues an answer, or returns false if the stream is closed.
    pub fn push(&self, kind: Kind, call: Call, message: &[u8]) -> bool {
        let stamp = if call.named { self.clock.now() } else { Stamp::default() };
        let context = Context { map_index: self.map_index(), to: NodeId::ANY, stamp };
        self.outbox.push(Header { kind, call: call.number, context }, message)
    }

    pub fn fail(&self, call: Call, error: &Error) {
        let _ = encode(error, |bytes| self.push(Kind::Failed, call, bytes));
    }

    /// What tells of a call's being cancelled, if it can be.
    pub fn token(&self, call: u32) -> Option<CancellationToken> {
        Some(self.cancellable.lock().get_mut(&call)?.get_or_insert_with(|| self.gone.child_token()).clone())
    }

    /// Back-pressure on a caller that asks faster than it is served, or than it reads.
    pub async fn room(&self) {
        while self.calls.load(Relaxed) >= STREAM_CALLS_MAX {
            self.call_ended.notified().await;
        }
        self.outbox.room().await;
    }
}

fn caller_gone() -> Error {
    Error::unavailable("the caller has gone away")
}
