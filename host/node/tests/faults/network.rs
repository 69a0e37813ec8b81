//! A network in memory that loses, delays, repeats and cuts off packets.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use quinn::udp::{RecvMeta, Transmit};
use quinn::{AsyncUdpSocket, UdpPoller};

/// What a socket holds while its process is paused.
const INBOX_PACKETS_MAX: usize = 512;

/// A machine, by its number. Nodes and clients each have their own.
pub type Host = u8;

/// How bad the whole network is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weather {
    /// The share of packets that are lost.
    pub lost: f64,
    /// The share that are late, and the share that also arrive a second time.
    pub late: f64,
    pub delay_max: Duration,
}

#[derive(Clone, Debug)]
pub struct Network(Arc<Mutex<Wires>>);

#[derive(Debug)]
struct Wires {
    random: fastrand::Rng,
    now: Duration,
    weather: Weather,
    /// Each stops packets from the first host to the second. One may be there several times.
    cuts: Vec<(Host, Host)>,
    inboxes: BTreeMap<Host, Inbox>,
    /// By when they arrive, then by when they were sent.
    late: BTreeMap<(Duration, u64), Packet>,
    counter: u64,
    /// Of every packet that was sent.
    digest: DefaultHasher,
    /// The bytes that each host has sent to each other.
    sent: BTreeMap<(Host, Host), u64>,
}

#[derive(Debug, Default)]
struct Inbox {
    socket: u64,
    port: u16,
    packets: VecDeque<Packet>,
    reader: Option<Waker>,
}

#[derive(Clone, Debug)]
struct Packet {
    from: SocketAddr,
    to: SocketAddr,
    bytes: Vec<u8>,
}

#[derive(Debug)]
struct Socket {
    network: Network,
    address: SocketAddr,
    number: u64,
}

/// The two addresses that a host can listen at. Nothing is ever sent to them through the operating system.
pub fn addresses(host: Host) -> [SocketAddr; 2] {
    [7400, 7401].map(|port| SocketAddr::from(([127, 0, 0, host], port)))
}

fn host_at(address: SocketAddr) -> Host {
    let IpAddr::V4(ip) = address.ip() else { panic!("the simulated network has only IPv4") };
    ip.octets()[3]
}

impl Network {
    pub fn new(seed: u64) -> Self {
        let (now, weather, cuts, inboxes, late, counter, digest, sent) = Default::default();
        let random = fastrand::Rng::with_seed(seed);
        Self(Arc::new(Mutex::new(Wires { random, now, weather, cuts, inboxes, late, counter, digest, sent })))
    }

    pub fn bind(&self, address: SocketAddr) -> Arc<dyn AsyncUdpSocket> {
        let mut wires = self.0.lock();
        wires.counter += 1;
        let number = wires.counter;
        wires.inboxes.insert(host_at(address), Inbox { socket: number, port: address.port(), ..Inbox::default() });
        Arc::new(Socket { network: self.clone(), address, number })
    }

    /// Silences a host's socket, so that a process that is being dropped says no goodbyes.
    pub fn unplug(&self, host: Host) {
        let inbox = self.0.lock().inboxes.remove(&host);
        drop(inbox);
    }

    /// Stops packets from the first of each pair to the second.
    pub fn cut(&self, links: &[(Host, Host)]) {
        self.0.lock().cuts.extend(links);
    }

    /// Undoes one [`Network::cut`].
    pub fn mend(&self, links: &[(Host, Host)]) {
        let cuts = &mut self.0.lock().cuts;
        for link in links {
            let found = cuts.iter().position(|cut| cut == link).expect("the link was cut");
            cuts.swap_remove(found);
        }
    }

    pub fn set_weather(&self, weather: Weather) {
        self.0.lock().weather = weather;
    }

    /// Tells two runs apart that differ in the time, way or size of any packet.
    pub fn digest(&self) -> u64 {
        self.0.lock().digest.finish()
    }

    /// The bytes of all packets so far, but those from or to these hosts.
    pub fn bytes_sent(&self, except: &[Host]) -> u64 {
        let wires = self.0.lock();
        wires.sent.iter().filter(|((from, to), _)| !except.contains(from) && !except.contains(to)).map(|it| it.1).sum()
    }

    /// Delivers the late packets that are due.
    pub fn advance(&self, now: Duration) {
        let mut wires = self.0.lock();
        wires.now = now;
        while let Some(due) = wires.late.first_entry().filter(|first| first.key().0 <= now) {
            let packet = due.remove();
            wires.deliver(packet);
        }
    }
}

/// The links from one side to the other.
pub fn links_from(side: &[Host], other: &[Host]) -> Vec<(Host, Host)> {
    side.iter().flat_map(|&from| other.iter().map(move |&to| (from, to))).collect()
}

/// The links between two sides, both ways.
pub fn links_between(side: &[Host], other: &[Host]) -> Vec<(Host, Host)> {
    [links_from(side, other), links_from(other, side)].concat()
}

impl Wires {
    fn send(&mut self, packet: Packet) {
        let Weather { lost, late, delay_max } = self.weather;
        (self.now, packet.from, packet.to, packet.bytes.len()).hash(&mut self.digest);
        *self.sent.entry((host_at(packet.from), host_at(packet.to))).or_default() += packet.bytes.len() as u64;
        tracing::trace!(from = %packet.from, to = %packet.to, bytes = packet.bytes.len(), "a packet");
        if self.cuts.contains(&(host_at(packet.from), host_at(packet.to))) || self.random.f64() < lost {
            return;
        }
        if self.random.f64() < late {
            self.counter += 1;
            self.late.insert((self.now + delay_max.mul_f64(self.random.f64()), self.counter), packet.clone());
            if self.random.f64() >= late {
                return;
            }
        }
        self.deliver(packet);
    }

    fn deliver(&mut self, packet: Packet) {
        let inbox = self.inboxes.get_mut(&host_at(packet.to)).filter(|inbox| inbox.port == packet.to.port());
        if let Some(inbox) = inbox.filter(|inbox| inbox.packets.len() < INBOX_PACKETS_MAX) {
            inbox.packets.push_back(packet);
            inbox.reader.iter().for_each(Waker::wake_by_ref);
        }
    }

    fn inbox(&mut self, socket: &Socket) -> Option<&mut Inbox> {
        self.inboxes.get_mut(&host_at(socket.address)).filter(|inbox| inbox.socket == socket.number)
    }
}

impl AsyncUdpSocket for Socket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(AlwaysWritable)
    }

    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        let mut wires = self.network.0.lock();
        if wires.inbox(self).is_some() {
            wires.send(Packet { from: self.address, to: transmit.destination, bytes: transmit.contents.to_vec() });
        }
        Ok(())
    }

    fn poll_recv(
        &self,
        cx: &mut Context,
        buffers: &mut [IoSliceMut],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let mut wires = self.network.0.lock();
        let Some(inbox) = wires.inbox(self) else { return Poll::Pending };
        let Some(Packet { from, bytes, .. }) = inbox.packets.pop_front() else {
            inbox.reader = Some(cx.waker().clone());
            return Poll::Pending;
        };
        buffers[0][..bytes.len()].copy_from_slice(&bytes);
        meta[0] = RecvMeta::default();
        (meta[0].addr, meta[0].len, meta[0].stride) = (from, bytes.len(), bytes.len());
        Poll::Ready(Ok(1))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.address)
    }
}

#[derive(Debug)]
struct AlwaysWritable;

impl UdpPoller for AlwaysWritable {
    fn poll_writable(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
