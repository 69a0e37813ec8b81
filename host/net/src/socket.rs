//! The UDP socket under QUIC, which keeps its thread awake during a quick exchange.
//!
//! Waking a sleeping thread, and the core under it, takes longer than serving a get. So while packets follow each other
//! closely, the thread polls for the next one instead of sleeping, and offers its core to other threads between polls.

use std::cell::Cell;
use std::io::{self, ErrorKind::WouldBlock, IoSliceMut};
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use quinn::udp::{RecvMeta, Transmit, UdpSocketState};
use quinn::{AsyncUdpSocket, UdpPoller};
use tokio::io::Interest;

/// Packets follow closely if no more than this is between them, and so this is how long the thread polls. It spans
/// several requests, since a caller comes to each node only now and then.
const CLOSE: Duration = Duration::from_millis(1);
/// More at once is a burst, whose requests share the cost of waking. The cores then have better things to do.
const LONE_BYTES_MAX: usize = 512;
/// So many packets must have come closely before the thread polls. Heartbeats never do, so an idle node sleeps.
const STREAK_MIN: u32 = 16;
/// A thread counts as busy until it has taken in packets this many times with no burst of several.
const BUSY_RECEIPTS: u8 = 8;
const BUFFER_BYTES: usize = 4 << 20;

thread_local! {
    /// Whether the thread has run a job since its last packet.
    static RAN_JOB: Cell<bool> = const { Cell::new(false) };
    /// What is left of [`BUSY_RECEIPTS`].
    static BUSY_FOR: Cell<u8> = const { Cell::new(0) };
}

#[derive(Debug)]
pub(crate) struct Socket {
    io: tokio::net::UdpSocket,
    state: UdpSocketState,
    /// Whether the system may hand over a run of packets as one.
    merges: bool,
    /// None on a client, whose threads are its program's.
    pace: Option<Mutex<Pace>>,
}

/// How closely packets have lately followed each other.
#[derive(Debug)]
struct Pace {
    last: Instant,
    streak: u32,
    /// Whether the last packet has yet to be served.
    fresh: bool,
}

/// Waits for room to send, for one connection.
struct Writable {
    socket: Arc<Socket>,
    waiting: Option<Pin<Box<dyn Future<Output = io::Result<()>> + Send + Sync>>>,
}

/// Has this thread poll between bursts too. A job costs the node far more than its caller, so it is the node that
/// callers wait for, and a core that sleeps is slow to come back.
pub fn note_job_in_place() {
    RAN_JOB.set(true);
}

/// Whether this is a node's thread, and packets have lately been queueing up for it.
pub(crate) fn is_thread_busy() -> bool {
    BUSY_FOR.get() > 0
}

/// A socket that is not bound yet.
pub(crate) fn open(address: SocketAddr) -> io::Result<socket2::Socket> {
    let socket = socket2::Socket::new(socket2::Domain::for_address(address), socket2::Type::DGRAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // The system may grant less, which costs only speed.
    let _ = socket.set_recv_buffer_size(BUFFER_BYTES);
    let _ = socket.set_send_buffer_size(BUFFER_BYTES);
    Ok(socket)
}

impl Socket {
    /// Hands a bound socket to the current runtime.
    pub fn new(socket: socket2::Socket, shares_port: bool, serves: bool) -> io::Result<Arc<Self>> {
        let state = UdpSocketState::new((&socket).into())?;
        if shares_port {
            crate::port::keep_packets_apart(&socket);
        }
        let pace = serves.then(|| Mutex::new(Pace { last: Instant::now(), streak: 0, fresh: false }));
        Ok(Arc::new(Self { io: tokio::net::UdpSocket::from_std(socket.into())?, state, merges: !shares_port, pace }))
    }

    /// How many packets it took in. A short batch shows that none is left, which spares a system call to find that out.
    fn receive(&self, buffers: &mut [IoSliceMut<'_>], metas: &mut [RecvMeta]) -> usize {
        let mut received = 0;
        let _ = self.io.try_io(Interest::READABLE, || {
            received = self.state.recv((&self.io).into(), buffers, metas)?;
            if received < buffers.len() { Err(WouldBlock.into()) } else { Ok(()) }
        });
        received
    }

    /// Has the task polled again once the thread has nothing else to do, if a packet is likely by then.
    fn linger(&self, cx: &mut Context<'_>) {
        let Some(mut pace) = self.pace.as_ref().map(Mutex::lock).filter(|pace| pace.streak >= STREAK_MIN) else {
            return;
        };
        if !std::mem::take(&mut pace.fresh) {
            std::thread::yield_now();
            // Also when other work took the core for long: a thread that sleeps can interrupt that, and this cannot.
            if pace.last.elapsed() > CLOSE {
                pace.streak = 0;
            }
        }
        let _ = pin!(tokio::task::yield_now()).poll(cx);
    }
}

impl Pace {
    fn note(&mut self, now: Instant, packets: &[RecvMeta]) {
        let bytes: usize = packets.iter().map(|packet| packet.len).sum();
        let is_queue = packets.len() > 1 && bytes > LONE_BYTES_MAX;
        BUSY_FOR.set(if is_queue { BUSY_RECEIPTS } else { BUSY_FOR.get().saturating_sub(1) });
        let is_worth_it = RAN_JOB.take() || bytes <= LONE_BYTES_MAX;
        self.streak = if now - self.last < CLOSE && is_worth_it { self.streak.saturating_add(1) } else { 0 };
        (self.last, self.fresh) = (now, true);
    }
}

impl AsyncUdpSocket for Socket {
    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        while self.io.poll_recv_ready(cx)?.is_ready() {
            let received = self.receive(buffers, metas);
            if received > 0 {
                if let Some(pace) = &self.pace {
                    pace.lock().note(Instant::now(), &metas[..received]);
                }
                return Poll::Ready(Ok(received));
            }
        }
        self.linger(cx);
        Poll::Pending
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        self.io.try_io(Interest::WRITABLE, || self.state.send((&self.io).into(), transmit))
    }

    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Writable { socket: self, waiting: None })
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.io.local_addr()
    }

    fn may_fragment(&self) -> bool {
        self.state.may_fragment()
    }

    fn max_transmit_segments(&self) -> usize {
        self.state.max_gso_segments()
    }

    fn max_receive_segments(&self) -> usize {
        if self.merges { self.state.gro_segments() } else { 1 }
    }
}

impl UdpPoller for Writable {
    fn poll_writable(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { socket, waiting } = self.get_mut();
        if socket.io.try_io(Interest::WRITABLE, || Ok(())).is_err() {
            let socket = socket.clone();
            let room = waiting.get_or_insert_with(|| Box::pin(async move { socket.io.writable().await }));
            let outcome = ready!(room.as_mut().poll(cx));
            *waiting = None;
            return Poll::Ready(outcome);
        }
        Poll::Ready(Ok(()))
    }
}

impl std::fmt::Debug for Writable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Writable").finish_non_exhaustive()
    }
}
