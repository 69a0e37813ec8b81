//! The rows of one stage on one node, waiting for their readers.

use std::collections::VecDeque;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::Notify;
use wasmgrid_model::{Error, Result};

use crate::budget::{Budget, Held};
use crate::error::fault;
use crate::exec::{Chunk, Operator};

/// The lanes wait while every queue has this many chunks. They never wait while a reader does, so no circle of waits can form.
const QUEUED_MAX: usize = 3;

pub struct Outlet {
    state: Mutex<State>,
    changed: Notify,
}

struct State {
    /// None once its reader has gone.
    queues: Vec<Option<Queue>>,
    lanes_running: usize,
    failure: Option<Error>,
}

#[derive(Default)]
struct Queue {
    chunks: VecDeque<Arc<(Chunk, Held)>>,
    has_reader: bool,
}

/// Reads one queue.
pub struct Reader(Arc<Outlet>, usize);

impl Outlet {
    pub fn new(queues: usize, lanes: usize) -> Arc<Self> {
        let queues = (0..queues).map(|_| Some(Queue::default())).collect();
        Arc::new(Self {
            state: Mutex::new(State { queues, lanes_running: lanes, failure: None }),
            changed: Notify::new(),
        })
    }

    /// Adds rows to some of the queues.
    pub fn push(&self, queues: std::ops::Range<usize>, chunk: Chunk, budget: &Budget) -> Result<()> {
        let held = budget.hold(chunk.bytes() + 256)?;
        let rows = Arc::new((chunk.compact(), held));
        self.state.lock().queues[queues].iter_mut().flatten().for_each(|queue| queue.chunks.push_back(rows.clone()));
        self.changed.notify_waiters();
        Ok(())
    }

    /// Waits until a reader is short of rows. False if none wants any more.
    pub async fn is_wanted(&self) -> bool {
        self.wait_for(|state| match state.queues.iter().flatten().map(|queue| queue.chunks.len()).min() {
            Some(least) if state.failure.is_none() => (least < QUEUED_MAX).then_some(true),
            _ => Some(false),
        })
        .await
    }

    /// Ends one lane.
    pub fn finish(&self, outcome: Result<()>) {
        let mut state = self.state.lock();
        state.lanes_running -= 1;
        state.failure = state.failure.take().or(outcome.err());
        self.changed.notify_waiters();
    }

    /// A queue is read once, since a second reader would miss rows.
    pub fn read(self: &Arc<Self>, queue: usize) -> Result<Reader> {
        match self.state.lock().queues.get_mut(queue) {
            Some(Some(unread)) if !unread.has_reader => unread.has_reader = true,
            _ => return Err(fault("a stage's rows were asked for twice")),
        }
        Ok(Reader(self.clone(), queue))
    }

    async fn wait_for<T>(&self, mut ready: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(value) = ready(&mut self.state.lock()) {
                return value;
            }
            changed.await;
        }
    }
}

#[async_trait]
impl Operator for Reader {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        let (outlet, queue) = (&self.0, self.1);
        let next = outlet.wait_for(|state| match (&state.failure, state.queues[queue].as_mut()?.chunks.pop_front()) {
            (Some(failure), _) => Some(Err(failure.clone())),
            (None, None) => (state.lanes_running == 0).then_some(Ok(None)),
            (None, Some(rows)) => Some(Ok(Some(rows.0.clone()))),
        });
        let next = next.await;
        outlet.changed.notify_waiters();
        next
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.0.state.lock().queues[self.1] = None;
        self.0.changed.notify_waiters();
    }
}
