//! Keeps an I/O thread awake for a moment after a lone request.
//!
//! Waking a sleeping thread, and the core under it, takes longer than serving a get. A caller's next request is
//! often only microseconds away, so the thread polls for it, and offers its core to other threads between polls.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use wasmgrid_net::message::{PeerRequest, Request};

const LINGER_TIME: Duration = Duration::from_micros(300);
/// Requests that arrive this many at a time share the cost of waking, and the cores have better things to do.
const BURST_REQUESTS: u32 = 4;
/// An offer that is taken for this long shows that other work wants the core. A thread that sleeps can interrupt
/// such work, and one that polls cannot.
const CROWDED_TIME: Duration = Duration::from_micros(500);
const BUSY_PAUSE: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(crate) struct Linger {
    requests: AtomicU32,
    woken: Notify,
}

impl Linger {
    /// Notes a request. Heartbeats do not count, so an idle node sleeps.
    pub fn note(&self, request: &Request) {
        let idle_talk = matches!(request, Request::Peer(request) if !matches!(**request, PeerRequest::Replicate(_)));
        if !idle_talk && self.requests.fetch_add(1, Relaxed) == 0 {
            self.woken.notify_one();
        }
    }

    pub async fn run(self: Arc<Self>) {
        loop {
            self.woken.notified().await;
            if self.poll_until_quiet().await == Ended::Busy {
                tokio::time::sleep(BUSY_PAUSE).await;
                self.requests.store(0, Relaxed);
            }
        }
    }

    async fn poll_until_quiet(&self) -> Ended {
        let mut until = Instant::now();
        loop {
            // This polls the sockets, and runs every task that is ready.
            tokio::task::yield_now().await;
            let now = Instant::now();
            match self.requests.swap(0, Relaxed) {
                0 if now >= until => return Ended::Quiet,
                0 => {}
                1..BURST_REQUESTS => until = now + LINGER_TIME,
                _ => return Ended::Busy,
            }
            std::thread::yield_now();
            if now.elapsed() > CROWDED_TIME {
                return Ended::Busy;
            }
        }
    }
}

#[derive(PartialEq)]
enum Ended {
    Quiet,
    Busy,
}
