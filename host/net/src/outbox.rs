//! Gathers the frames of many senders into few writes.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use quinn::SendStream;
use tokio::sync::Notify;

use crate::frame::Header;

/// Senders that can wait do so past this.
const WAITING_BYTES_MAX: usize = 256 << 10;

/// The sending half of a lane. Any thread may push; one task writes.
#[derive(Default)]
pub(crate) struct Outbox {
    state: Mutex<State>,
    drained: Notify,
}

#[derive(Default)]
struct State {
    bytes: Vec<u8>,
    writer: Option<Waker>,
    closed: bool,
}

impl Outbox {
    pub fn start(stream: SendStream) -> Arc<Self> {
        let outbox = Arc::new(Self::default());
        tokio::spawn(outbox.clone().write(stream));
        outbox
    }

    /// Queues a frame, or returns false if the lane is closed.
    pub fn push(&self, header: Header, message: &[u8]) -> bool {
        self.update(|state| {
            if !state.closed {
                header.write(message, &mut state.bytes);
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
            let_others_run().await;
            let bytes = std::mem::take(&mut self.state.lock().bytes);
            if bytes.len() >= WAITING_BYTES_MAX {
                self.drained.notify_waiters();
            }
            if bytes.is_empty() || stream.write_chunk(bytes.into()).await.is_err() {
                return self.close();
            }
        }
    }
}

/// Goes to the back of the run queue, so that tasks that are ready add their frames to this write.
/// `yield_now` would also poll the sockets, at a system call each time.
async fn let_others_run() {
    let mut yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
