//! The calls that wait on a connection's shared stream, and the answers that have come for them.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use wasmgrid_model::{Error, Result};

use crate::message::Response;

/// An answer that takes this long is never [prompt](crate::Responses::prompt), and one that takes half as long always is.
pub const PROMPT_TIME_MAX: Duration = Duration::from_millis(20);
const PROMPT_TICKS: u64 = 2;

pub(crate) struct Answer {
    pub response: Result<Response>,
    pub last: bool,
}

#[derive(Default)]
pub(crate) struct Calls {
    state: Mutex<State>,
    /// Starts the ticks.
    timed: Notify,
}

#[derive(Default)]
struct State {
    open: HashMap<u32, Call>,
    last_number: u32,
    broken: bool,
    /// One timer serves all calls. It ticks until the latest of them is due.
    tick: u64,
    last_due: u64,
}

#[derive(Default)]
struct Call {
    /// The answers that its caller has yet to take. Most calls have one, which then needs no allocation.
    first: Option<Answer>,
    more: VecDeque<Answer>,
    ended: bool,
    waker: Option<Waker>,
    /// The tick at which its caller stops hoping for a prompt answer.
    due: Option<u64>,
}

impl Answer {
    pub fn last(response: Result<Response>) -> Self {
        Self { response, last: true }
    }
}

impl Calls {
    pub fn is_broken(&self) -> bool {
        self.state.lock().broken
    }

    pub fn is_empty(&self) -> bool {
        self.state.lock().open.is_empty()
    }

    /// The number of a new call, unless the stream has broken.
    pub fn begin(&self) -> Option<u32> {
        let state = &mut *self.state.lock();
        while !state.broken {
            // The highest number is for failures of the whole stream.
            state.last_number = (state.last_number + 1) % u32::MAX;
            if let Entry::Vacant(free) = state.open.entry(state.last_number) {
                free.insert(Call::default());
                return Some(state.last_number);
            }
        }
        None
    }

    /// Forgets a call whose caller has gone. Returns whether the node may still be working on it.
    pub fn abandon(&self, number: u32) -> bool {
        let call = self.state.lock().open.remove(&number);
        call.is_some_and(|call| !call.ended)
    }

    pub fn tell(&self, number: u32, answer: Answer) {
        let waker = self.state.lock().open.get_mut(&number).and_then(|call| call.add(answer));
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// Ends every call, and takes no more.
    pub fn fail(&self, error: &Error) {
        self.state.lock().broken = true;
        self.wake(|call| call.add(Answer::last(Err(error.clone()))));
    }

    /// A call's next answer. The call is forgotten with its last.
    pub fn poll_next(&self, number: u32, cx: &Context<'_>) -> Poll<Answer> {
        let mut state = self.state.lock();
        let Entry::Occupied(mut open) = state.open.entry(number) else {
            unreachable!("only its caller removes a call")
        };
        let call = open.get_mut();
        let Some(answer) = std::mem::replace(&mut call.first, call.more.pop_front()) else { return call.wait(cx) };
        if answer.last {
            open.remove();
        }
        Poll::Ready(answer)
    }

    /// The same, but only for a prompt and final success. Anything else gives `None`, and stays to be read.
    pub fn poll_prompt(&self, number: u32, cx: &Context<'_>) -> Poll<Option<Response>> {
        let State { open, tick, last_due, .. } = &mut *self.state.lock();
        let call = open.get_mut(&number).expect("only its caller removes a call");
        match call.first {
            Some(Answer { response: Ok(_), last: true }) => {
                Poll::Ready(open.remove(&number).and_then(|call| call.first?.response.ok()))
            }
            None if *tick < *call.due.get_or_insert(*tick + PROMPT_TICKS) => {
                if std::mem::replace(last_due, *tick + PROMPT_TICKS) <= *tick {
                    self.timed.notify_one();
                }
                call.wait(cx)
            }
            _ => Poll::Ready(None),
        }
    }

    /// Wakes the callers whose answers are not prompt.
    pub async fn keep_time(&self) -> std::convert::Infallible {
        loop {
            while self.is_untimed() {
                self.timed.notified().await;
            }
            tokio::time::sleep(PROMPT_TIME_MAX / PROMPT_TICKS as u32).await;
            let tick = self.advance();
            self.wake(|call| call.waker.take_if(|_| call.due == Some(tick)));
        }
    }

    fn is_untimed(&self) -> bool {
        let state = self.state.lock();
        state.last_due <= state.tick
    }

    fn advance(&self) -> u64 {
        let mut state = self.state.lock();
        state.tick += 1;
        state.tick
    }

    fn wake(&self, mut pick: impl FnMut(&mut Call) -> Option<Waker>) {
        let mut state = self.state.lock();
        let mut woken: Vec<_> =
            state.open.iter_mut().filter_map(|(&number, call)| Some((number, pick(call)?))).collect();
        drop(state);
        // In the order of the requests, so that a simulation repeats.
        woken.sort_unstable_by_key(|(number, _)| *number);
        woken.into_iter().for_each(|(_, waker)| waker.wake());
    }
}

impl Call {
    /// Returns whom to wake.
    fn add(&mut self, answer: Answer) -> Option<Waker> {
        if self.ended {
            return None;
        }
        self.ended = answer.last;
        match self.first {
            None => self.first = Some(answer),
            Some(_) => self.more.push_back(answer),
        }
        self.waker.take()
    }

    fn wait<T>(&mut self, cx: &Context<'_>) -> Poll<T> {
        if !self.waker.as_ref().is_some_and(|waker| waker.will_wake(cx.waker())) {
            self.waker = Some(cx.waker().clone());
        }
        Poll::Pending
    }
}
