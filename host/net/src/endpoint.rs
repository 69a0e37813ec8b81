//! A UDP port that speaks QUIC with mutual TLS.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{AsyncUdpSocket, Connection, ConnectionError, TokioRuntime, TransportConfig};
use quinn_proto::HashedConnectionIdGenerator;
use ring::hmac;
use rustls::server::WebPkiClientVerifier;
use tokio::runtime::Handle;
use tokio_util::task::TaskTracker;
use wasmgrid_model::{Error, LogicalClock, PerThread, Result, VERSION, versions_spoken};

use crate::authority::NODE_NAME;
use crate::offers::Offers;
use crate::port::{self, Aim, Ids};
use crate::socket::Socket;
use crate::{Credentials, Role, Server, threads};

/// The most I/O threads that a node can have.
pub const IO_THREADS_MAX: usize = 64;
/// The system's resolver turns to its second name server after 5 s.
const LOOKUP_TIME_MAX: Duration = Duration::from_secs(12);
const CONNECT_TIME_MAX: Duration = Duration::from_secs(2);
const IDLE_TIME_MAX_MS: u32 = 10_000;
const KEEP_ALIVE: Duration = Duration::from_secs(3);
/// Ten of these, which quinn sends in one system call, must fit a UDP datagram. Smaller paths are found by probing.
pub(crate) const PACKET_BYTES_MAX: u16 = 6000;
/// Ten packets, as usual, but of that size. With room for just one, a sender waits 25 ms for its acknowledgement.
const FIRST_WINDOW_BYTES: u64 = 10 * PACKET_BYTES_MAX as u64;
/// quinn sets memory aside for every stream that it allows, so a connection starts with few and gains more with use.
pub(crate) const STREAMS_AT_FIRST: u32 = 16;
const STREAM_WINDOW_BYTES: u32 = 1 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 4 << 20;
/// An acknowledgement rides on the next request or answer, unless more than this many packets come first. With more,
/// a sender whose window has shrunk after losses would often wait 25 ms for one.
const UNACKNOWLEDGED_PACKETS_MAX: u32 = 3;

/// One UDP port, for calling nodes and, on a node, for being called. Clones share it.
#[derive(Clone)]
pub struct Endpoint {
    /// The first is for Raft and leases, and each I/O thread has one of the others. If it is alone it is for everything.
    pub(crate) stations: Arc<[Station]>,
    calling: quinn::ClientConfig,
    pub(crate) accepts: bool,
    /// Holds a token for each scan, job and query being answered.
    pub(crate) long_calls: Arc<PerThread<TaskTracker>>,
    /// Also answers the calls that come back on a connection that was offered.
    pub(crate) server: Arc<OnceLock<Weak<Server>>>,
    traffic: Arc<Mutex<Traffic>>,
    clock: LogicalClock,
}

/// A socket, and the runtime on which it and its connections live.
#[derive(Clone)]
pub(crate) struct Station {
    pub quic: quinn::Endpoint,
    pub runtime: Handle,
    /// How many have arrived.
    pub requests: Arc<AtomicU64>,
    pub offers: Arc<Offers>,
}

/// Connections with nodes, for counting bytes.
#[derive(Default)]
struct Traffic {
    open: Vec<Connection>,
    closed_bytes: u64,
}

impl Endpoint {
    /// An endpoint that only calls, over IPv6 and IPv4 where the machine has both.
    pub fn client(credentials: &Credentials) -> Result<Self> {
        let socket = port::take((Ipv6Addr::UNSPECIFIED, 0).into());
        let socket = socket.or_else(|_| port::take((Ipv4Addr::UNSPECIFIED, 0).into()));
        let socket = socket.and_then(|socket| Socket::new(socket, false, false));
        let socket = socket.map_err(|error| Error::unavailable(format!("cannot open a UDP socket: {error}")))?;
        Self::with_socket(socket, credentials, false)
    }

    /// A node's endpoint, listening at `host:port`, on the current runtime alone.
    pub fn bind(address: &str, credentials: &Credentials) -> Result<Self> {
        Self::bind_with_threads(address, credentials, 1)
    }

    /// The same, with this many I/O threads. If they are several, they are started here, and the current runtime keeps
    /// only the connections of a [control pool](crate::Pool::control).
    pub fn bind_with_threads(address: &str, credentials: &Credentials, threads: usize) -> Result<Self> {
        if !(1..=IO_THREADS_MAX).contains(&threads) {
            return Err(Error::refused(format!("--io-threads must be from 1 to {IO_THREADS_MAX}")));
        }
        let resolved = address.to_socket_addrs().and_then(|mut all| all.next().ok_or(io::ErrorKind::NotFound.into()));
        let first = port::take(resolved.map_err(|error| bad_address(address, &error))?).map_err(|error| {
            Error::refused(format!("cannot listen on {address}: {error}; pick a free UDP port on this machine"))
        })?;
        let sockets = spread(first, threads).map_err(|error| {
            Error::refused(format!("cannot serve {address} on {threads} I/O threads: {error}; try --io-threads 1"))
        })?;
        Self::new(sockets, credentials, true)
    }

    /// An endpoint over any socket, such as a simulated one. It answers calls if `accept` is set.
    pub fn with_socket(socket: Arc<dyn AsyncUdpSocket>, credentials: &Credentials, accept: bool) -> Result<Self> {
        Self::new(vec![(socket, Handle::current())], credentials, accept)
    }

    fn new(sockets: Vec<(Arc<dyn AsyncUdpSocket>, Handle)>, credentials: &Credentials, accepts: bool) -> Result<Self> {
        if accepts {
            credentials.role().require(Role::Node)?;
        }
        let long_calls = Arc::new(PerThread::new(sockets.len(), |_| TaskTracker::new()));
        let build = || -> Result<_, Box<dyn std::error::Error>> {
            let ((calling, serving), mut stations) = (configs(credentials)?, Vec::new());
            for (number, (socket, runtime)) in (0..).zip(sockets) {
                let config = endpoint_config(credentials, socket.local_addr()?, number)?;
                let (serving, entered) = (accepts.then(|| serving.clone()), runtime.enter());
                let quic = quinn::Endpoint::new_with_abstract_socket(config, serving, socket, Arc::new(TokioRuntime))?;
                drop(entered);
                stations.push(Station { quic, runtime, requests: Arc::default(), offers: Arc::default() });
            }
            let (server, traffic, clock) = Default::default();
            Ok(Self { stations: stations.into(), calling, accepts, long_calls, server, traffic, clock })
        };
        build().map_err(|error| Error::refused(format!("cannot use these credentials: {error}")))
    }

    /// The logical clock that its messages carry, which suits one cluster only.
    pub fn logical_clock(&self) -> &LogicalClock {
        &self.clock
    }

    /// The address that it is bound to.
    pub fn local_address(&self) -> SocketAddr {
        self.stations[0].quic.local_addr().expect("a bound socket has an address")
    }

    /// The runtime of each I/O thread.
    pub fn io_threads(&self) -> impl ExactSizeIterator<Item = &Handle> {
        self.io_stations().iter().map(|station| &station.runtime)
    }

    /// How many requests have arrived on each I/O thread.
    pub fn requests_by_thread(&self) -> Vec<u64> {
        self.io_stations().iter().map(|station| station.requests.load(Relaxed)).collect()
    }

    /// Returns once no scan, job or query is being answered.
    pub async fn idle(&self) {
        self.long_calls.iter().for_each(|calls| _ = calls.close());
        while let Some(busy) = self.long_calls.iter().find(|calls| !calls.is_empty()) {
            busy.wait().await;
        }
    }

    /// Closes every connection, and gives the notices a moment to leave.
    pub async fn close(&self) {
        self.stations.iter().for_each(|station| station.quic.close(0u32.into(), b""));
        for station in self.stations.iter() {
            let _ = tokio::time::timeout(Duration::from_millis(1), station.quic.wait_idle()).await;
        }
    }

    /// The bytes that have come from nodes, as QUIC counted them.
    pub fn bytes_received(&self) -> u64 {
        let traffic = self.traffic.lock();
        traffic.closed_bytes + traffic.open.iter().map(|connection| connection.stats().udp_rx.bytes).sum::<u64>()
    }

    pub(crate) fn count(&self, connection: &Connection) {
        let Traffic { open, closed_bytes } = &mut *self.traffic.lock();
        *closed_bytes +=
            open.extract_if(.., |old| old.close_reason().is_some()).map(|old| old.stats().udp_rx.bytes).sum::<u64>();
        open.push(connection.clone());
    }

    pub(crate) fn io_stations(&self) -> &[Station] {
        &self.stations[usize::from(self.stations.len() > 1)..]
    }

    /// Call this on the runtime of `from`.
    pub(crate) async fn connect(&self, from: &Station, address: &str, aim: Aim) -> Result<Connection> {
        self.connect_after(from, address, aim, tokio::net::lookup_host(address)).await
    }

    /// Tries all of a name's addresses at once, since nothing says when a UDP port is closed.
    pub(crate) async fn connect_after(
        &self,
        from: &Station,
        address: &str,
        aim: Aim,
        lookup: impl Future<Output = io::Result<impl Iterator<Item = SocketAddr>>>,
    ) -> Result<Connection> {
        let mut config = self.calling.clone();
        config.initial_dst_cid_provider(Arc::new(move || aim.first_id()));
        let silent = || io::Error::other(format!("no name server answered within {LOOKUP_TIME_MAX:?}"));
        let resolved = tokio::time::timeout(LOOKUP_TIME_MAX, lookup).await.unwrap_or_else(|_| Err(silent()));
        let resolved = resolved.map_err(|error| bad_address(address, &error))?;
        let attempt = async {
            let mut attempts: tokio::task::JoinSet<_> =
                resolved.filter_map(|to| from.quic.connect_with(config.clone(), to, NODE_NAME).ok()).collect();
            let mut failure = Error::transient(format!("cannot reach {address} from {}", self.local_address()));
            while let Some(Ok(outcome)) = attempts.join_next().await {
                match outcome {
                    Ok(connection) => return Ok(connection),
                    Err(error) => {
                        let lost = || Error::transient(format!("cannot connect to {address}: {error}"));
                        failure = tls_refusal(address, &error).unwrap_or_else(lost);
                    }
                }
            }
            Err(failure)
        };
        let connection = tokio::time::timeout(CONNECT_TIME_MAX, attempt).await.map_err(|_| {
            Error::transient(format!("no node answers at {address}; check that it runs and that UDP can reach it"))
        })??;
        self.count(&connection);
        Ok(connection)
    }
}

/// Says why, if TLS is what ended a connection.
pub(crate) fn tls_refusal(address: &str, error: &ConnectionError) -> Option<Error> {
    const TLS_ALERTS: std::ops::Range<u64> = 0x100..0x200;
    const NO_APPLICATION_PROTOCOL: u64 = 0x100 + 120;
    let code = u64::from(match error {
        ConnectionError::TransportError(error) => error.code,
        ConnectionError::ConnectionClosed(close) => close.error_code,
        _ => return None,
    });
    TLS_ALERTS.contains(&code).then(|| {
        Error::refused(if code == NO_APPLICATION_PROTOCOL {
            format!(
                "the node at {address} does not speak this protocol version (wasmgrid/{VERSION}); run one release on \
                 both sides, or two that follow each other"
            )
        } else {
            format!(
                "the node at {address} has a certificate of another cluster, or one of the two has expired; \
                 use credentials from the same `wasmgrid certs` folder ({error})"
            )
        })
    })
}

fn bad_address(address: &str, error: &io::Error) -> Error {
    if error.kind() == io::ErrorKind::InvalidInput {
        return Error::refused(format!("{address:?} is not an address; write HOST:PORT, or [IPV6]:PORT"));
    }
    Error::transient(format!("cannot resolve {address}: {error}; check the name, and this machine's DNS"))
}

/// The sockets of a node's port, each on its runtime.
fn spread(first: socket2::Socket, threads: usize) -> io::Result<Vec<(Arc<dyn AsyncUdpSocket>, Handle)>> {
    let shared = threads > 1;
    let others = if shared { port::share(&first, threads)? } else { Vec::new() };
    let runtimes = if shared { threads::start(threads)? } else { Vec::new() };
    let place = |(socket, runtime): (_, Handle)| {
        let _entered = runtime.enter();
        Ok((Socket::new(socket, shared, true)? as Arc<dyn AsyncUdpSocket>, runtime.clone()))
    };
    [(first, Handle::current())].into_iter().chain(others.into_iter().zip(runtimes)).map(place).collect()
}

/// Both keys survive a restart, so that peers are told at once that their old connections are gone.
fn endpoint_config(
    credentials: &Credentials,
    local: SocketAddr,
    socket: u8,
) -> Result<quinn::EndpointConfig, quinn::ConfigError> {
    let secret = hmac::Key::new(hmac::HMAC_SHA256, credentials.key.secret_der());
    let derive = |purpose: &str| hmac::sign(&secret, format!("{purpose} {local}").as_bytes());
    let id_key = u64::from_le_bytes(*derive("connection ids").as_ref().first_chunk().expect("a 32-byte digest"));
    let mut config = quinn::EndpointConfig::new(Arc::new(hmac::Key::new(hmac::HMAC_SHA256, derive("resets").as_ref())));
    config.cid_generator(move || Box::new(Ids { socket, signed: HashedConnectionIdGenerator::from_key(id_key) }));
    config.max_udp_payload_size(PACKET_BYTES_MAX)?;
    Ok(config)
}

fn configs(
    credentials: &Credentials,
) -> Result<(quinn::ClientConfig, quinn::ServerConfig), Box<dyn std::error::Error>> {
    let (provider, roots) = (crate::credentials::provider(), credentials.roots()?);
    let chain = vec![credentials.certificate.clone()];
    let protocols: Vec<Vec<u8>> = versions_spoken().map(|version| format!("wasmgrid/{version}").into()).collect();

    let mut tls = rustls::ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_root_certificates(roots.clone())
        .with_client_auth_cert(chain.clone(), credentials.key.clone_key())?;
    tls.alpn_protocols = protocols.clone();
    tls.resumption = rustls::client::Resumption::disabled();
    let mut client = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls)?));
    // No cap across streams on this side: an answer that its caller is slow to read must not stall the others.
    let mut calling = transport();
    calling.keep_alive_interval(Some(KEEP_ALIVE)).max_concurrent_bidi_streams(0u32.into());
    client.transport_config(Arc::new(calling));

    let mut tls = rustls::ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(WebPkiClientVerifier::builder_with_provider(roots, provider).build()?)
        .with_single_cert(chain, credentials.key.clone_key())?;
    tls.alpn_protocols = protocols;
    tls.send_tls13_tickets = 0;
    let mut server = quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));
    let mut serving = transport();
    serving.receive_window(CONNECTION_WINDOW_BYTES.into()).max_concurrent_bidi_streams(STREAMS_AT_FIRST.into());
    server.transport_config(Arc::new(serving));
    Ok((client, server))
}

fn transport() -> TransportConfig {
    let mut probing = quinn::MtuDiscoveryConfig::default();
    probing.upper_bound(PACKET_BYTES_MAX);
    let mut congestion = quinn::congestion::CubicConfig::default();
    congestion.initial_window(FIRST_WINDOW_BYTES);
    let mut acknowledging = quinn::AckFrequencyConfig::default();
    acknowledging.ack_eliciting_threshold(UNACKNOWLEDGED_PACKETS_MAX.into()).reordering_threshold(1u32.into());
    let mut config = TransportConfig::default();
    config
        .ack_frequency_config(Some(acknowledging))
        .congestion_controller_factory(Arc::new(congestion))
        .initial_rtt(Duration::from_millis(10))
        .max_idle_timeout(Some(quinn::VarInt::from_u32(IDLE_TIME_MAX_MS).into()))
        .mtu_discovery_config(Some(probing))
        .max_concurrent_uni_streams(0u32.into())
        .datagram_receive_buffer_size(None)
        .stream_receive_window(STREAM_WINDOW_BYTES.into())
        .send_window(CONNECTION_WINDOW_BYTES.into());
    config
}
