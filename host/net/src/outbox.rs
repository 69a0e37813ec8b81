//! Gathers the frames of many senders into few writes.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use quinn::SendStream;
use tokio::sync::Notify;
use wasmgrid_model::let_others_run;

use crate::endpoint::PACKET_BYTES_MAX;
use crate::frame::{Context, Header, Kind};
use crate::socket::is_thread_busy;

/// Senders that can wait do so past this.
const WAITING_BYTES_MAX: usize = 256 << 10;

/// The sending half of a stream. Any thread may push; one task writes.
#[derive(Default)]
pub(crate) struct Outbox {
    state: Mutex<State>,
    drained: Notify,
}

#[derive(Default)]
struct State {
    bytes: Vec<u8>,
    /// How many frames those are, rows aside, and how many the last write had.
    frames: usize,
    frames_before: usize,
    /// The bytes of the last write, as a guess at those of the next.
    bytes_before: usize,
    context: Context,
    writer: Option<Waker>,
    closed: bool,
}

impl Outbox {
    pub fn start(stream: SendStream) -> Arc<Self> {
        let outbox = Arc::new(Self::default());
        tokio::spawn(outbox.clone().write(stream));
        outbox
    }

    /// Queues a frame, or returns false if the stream is closed.
    pub fn push(&self, header: Header, message: &[u8]) -> bool {
        self.update(|state| {
            if !state.closed {
                if state.bytes.is_empty() {
                    state.bytes.reserve(2 * state.bytes_before.min(PACKET_BYTES_MAX.into()));
                }
                header.write(message, &mut state.context, &mut state.bytes);
                // Gets are answered as their packet is read, so no more answers are about to follow.
                state.frames += usize::from(header.kind != Kind::Row);
            }
            !state.closed
        })
    }

    /// Takes no more frames, and ends the stream after those that it has.
    pub fn close(&self) {
        self.update(|state| state.closed = true);
        self.drained.notify_waiters();
    }

    pub fn has_room(&self) -> bool {
        let state = self.state.lock();
        state.closed || state.bytes.len() < WAITING_BYTES_MAX
    }

    /// Waits until the receiver has caught up.
    pub async fn room(&self) {
        while !self.has_room() {
            let drained = self.drained.notified();
            if !self.has_room() {
                drained.await;
            }
        }
    }

    fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let (result, writer) = (change(&mut state), state.writer.take());
        drop(state);
        if let Some(writer) = writer {
            writer.wake();
        }
        result
    }

    async fn write(self: Arc<Self>, mut stream: SendStream) {
        loop {
            poll_fn(|cx| {
                let mut state = self.state.lock();
                if state.closed || !state.bytes.is_empty() {
                    return Poll::Ready(());
                }
                state.writer = Some(cx.waker().clone());
                Poll::Pending
            })
            .await;
            self.gather().await;
            let bytes = self.state.lock().take();
            if bytes.len() >= WAITING_BYTES_MAX {
                self.drained.notify_waiters();
            }
            if bytes.is_empty() || stream.write_chunk(bytes.into()).await.is_err() {
                return self.close();
            }
        }
    }

    /// Lets tasks that are ready add their frames to this write. On a busy stream it also waits for those that the
    /// packets already received will make ready: one turn takes the packets in, and a second serves them.
    async fn gather(&self) {
        let_others_run().await;
        for _ in 0..2 {
            if self.state.lock().expects_more() {
                tokio::task::yield_now().await;
            }
        }
    }
}

impl State {
    /// A lone caller never waits, and a full packet has nothing to gain. On a busy node a single frame waits too, as
    /// another stream of its connection may share the packet.
    fn expects_more(&self) -> bool {
        let is_busy = self.frames.max(self.frames_before) > 1 || self.frames > 0 && is_thread_busy();
        is_busy && self.bytes.len() < PACKET_BYTES_MAX.into()
    }

    fn take(&mut self) -> Vec<u8> {
        self.frames_before = std::mem::take(&mut self.frames);
        self.bytes_before = self.bytes.len();
        std::mem::take(&mut self.bytes)
    }
}
