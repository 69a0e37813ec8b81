//! Accepts connections, and keeps the list of sessions by which they are cancelled and ended.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use wasmgrid_cluster::Cluster;
use wasmgrid_model::{ClusterMap, Error, Reservation, Result, SqlState, User};
use wasmgrid_net::message::AdminRequest;
use wasmgrid_net::{Credentials, Target, secret_bytes};
use wasmgrid_sql::Engine;

use crate::limits::{CONNECTIONS_MAX, LOGIN_PENALTY, LOGINS_MAX};
use crate::login::{self, Tls};

/// What a connection takes with its TLS state, its task and ordinary buffers.
const CONNECTION_BYTES: u64 = 96 << 10;
/// A machine that has vanished is noticed after this, and nine probes.
const KEEP_ALIVE: (Duration, Duration) = (Duration::from_secs(30), Duration::from_secs(3));
/// How long a planned stop waits for the statements and transactions under way.
const DRAIN_TIME_MAX: Duration = Duration::from_secs(5);

/// Is told how long each statement took, and whether it succeeded.
pub type Observer = Box<dyn Fn(Duration, bool) + Send + Sync>;

/// An address that is bound, and not yet served.
pub struct Listener {
    socket: TcpListener,
    tls: Tls,
}

/// A node's open port.
pub struct Port {
    pub(crate) cluster: Cluster,
    pub(crate) engine: Arc<Engine>,
    pub(crate) tls: Tls,
    pub(crate) observer: Option<Observer>,
    pub(crate) failed_logins: AtomicU64,
    sessions: Mutex<HashMap<u64, Arc<Remote>>>,
    connections_max: usize,
    closing: CancellationToken,
}

/// What other tasks can see of a session, and do to it.
#[derive(Default)]
pub(crate) struct Remote {
    /// None for a certificate's holder.
    user: Option<User>,
    /// Whether it has work of its client's, which alone can be cancelled.
    pub is_busy: AtomicBool,
    pub is_in_transaction: AtomicBool,
    pub cancel: Mutex<CancellationToken>,
    ended: CancellationToken,
    cause: OnceLock<Error>,
}

/// A session's place in the list, until it is dropped.
pub(crate) struct Seat {
    pub port: Arc<Port>,
    /// Its process id and secret, as a request to cancel has them.
    pub key: u64,
    pub remote: Arc<Remote>,
    _memory: Reservation,
}

impl Listener {
    /// Takes `host:port`, for a node with these credentials.
    pub async fn bind(address: &str, credentials: &Credentials) -> Result<Self> {
        let socket = TcpListener::bind(address).await.map_err(|error| {
            Error::refused(format!("cannot serve PostgreSQL at {address}: {error}; give --postgres a free HOST:PORT"))
        })?;
        Ok(Self { socket, tls: Tls::new(credentials)? })
    }

    /// Serves connections on these threads in turn, for as long as the current runtime lives.
    pub fn serve(
        self,
        cluster: Cluster,
        engine: Arc<Engine>,
        threads: Vec<Handle>,
        observer: Option<Observer>,
    ) -> Arc<Port> {
        let (failed_logins, sessions, closing) = Default::default();
        // The node's own files must never find the process out of descriptors.
        let connections_max = CONNECTIONS_MAX.min(allow_most_files() / 2);
        let Self { socket, tls } = self;
        let port = Arc::new(Port { cluster, engine, tls, observer, failed_logins, sessions, connections_max, closing });
        tokio::spawn(port.closing.clone().run_until_cancelled_owned(port.clone().accept(socket, threads)));
        tokio::spawn(port.clone().follow_users());
        port
    }
}

impl Port {
    /// How many connections have logged in and not ended.
    pub fn connections(&self) -> usize {
        self.sessions.lock().len()
    }

    /// How many logins have been refused for their name or password.
    pub fn failed_logins(&self) -> u64 {
        self.failed_logins.load(Relaxed)
    }

    /// Stops the statement of the session with this key, and says whether this node has that session.
    pub fn cancel(&self, key: u64) -> bool {
        let remote = self.sessions.lock().get(&key).cloned();
        if let Some(busy) = remote.as_ref().filter(|it| it.is_busy.load(Relaxed)) {
            busy.cancel.lock().cancel();
        }
        remote.is_some()
    }

    /// Accepts no more connections, and ends each as soon as it is between transactions, or else after a while.
    pub async fn stop(&self) {
        self.closing.cancel();
        let cause =
            || Error::unavailable("the node is stopping; connect to another").with_state(SqlState::ADMIN_SHUTDOWN);
        let drained = async {
            while self.connections() > 0 {
                self.end(|it| !it.is_busy.load(Relaxed) && !it.is_in_transaction.load(Relaxed), cause);
                sleep(Duration::from_millis(5)).await;
            }
        };
        if timeout(DRAIN_TIME_MAX, drained).await.is_err() {
            self.end(|_| true, cause);
        }
    }

    /// The same as `cancel`, on whichever node has the session: a load balancer may send the request to any.
    pub(crate) async fn cancel_anywhere(&self, key: u64) -> bool {
        if self.cancel(key) {
            return true;
        }
        let map = self.cluster.map();
        let others = map.members.values().filter(|member| member.up && member.id != self.cluster.id());
        let tell = |target| timeout(LOGIN_PENALTY, self.cluster.pool().call(target, AdminRequest::Interrupt(key)));
        let calls: Vec<_> = others.map(|member| Target::member(member, map.index)).map(tell).collect();
        join_all(calls).await.iter().any(|answer| matches!(answer, Ok(Ok(_))))
    }

    /// Lists a session that has logged in, if there is room.
    pub(crate) fn seat(self: &Arc<Self>, user: Option<User>) -> Result<Seat> {
        let mut memory = self.cluster.memory().reservation();
        memory.grow(CONNECTION_BYTES)?;
        // A process id is positive.
        let (key, remote) =
            (u64::from_le_bytes(secret_bytes()) >> 1 | 1 << 32, Arc::new(Remote { user, ..Remote::default() }));
        let mut sessions = self.sessions.lock();
        if sessions.len() >= self.connections_max {
            let message =
                format!("the node has its limit of {} connections; use a pool, or another node", sessions.len());
            return Err(Error::unavailable(message).with_state(SqlState::TOO_MANY_CONNECTIONS));
        }
        sessions.insert(key, remote.clone());
        drop(sessions);
        // The user may have been dropped during the login.
        if !remote.is_known(&self.cluster.map()) {
            remote.end(dropped());
        }
        Ok(Seat { port: self.clone(), key, remote, _memory: memory })
    }

    async fn accept(self: Arc<Self>, socket: TcpListener, threads: Vec<Handle>) {
        let places = Arc::new(Semaphore::new(LOGINS_MAX.min(self.connections_max / 4)));
        for turn in (0..threads.len()).cycle() {
            let Ok(place) = places.clone().acquire_owned().await else { return };
            let Ok(stream) = socket.accept().await.and_then(|(stream, _)| tuned(stream)) else {
                sleep(Duration::from_millis(10)).await;
                continue;
            };
            let port = self.clone();
            threads[turn].spawn(async move {
                let Ok(stream) = TcpStream::from_std(stream) else { return };
                let session = Box::pin(login::log_in(&port, stream)).await;
                drop(place);
                if let Some(session) = session {
                    Box::pin(session.run()).await;
                }
            });
        }
    }

    async fn follow_users(self: Arc<Self>) {
        let mut maps = self.cluster.watch_map();
        while maps.changed().await.is_ok() {
            self.end(|remote| !remote.is_known(&self.cluster.map()), dropped);
        }
    }

    fn end(&self, is_due: impl Fn(&Remote) -> bool, cause: impl Fn() -> Error) {
        self.sessions.lock().values().filter(|remote| is_due(remote)).for_each(|remote| remote.end(cause()));
    }
}

impl Remote {
    /// Returns when the session must end, with the cause.
    pub async fn ended(&self) -> Option<Error> {
        self.ended.cancelled().await;
        self.cause.get().cloned()
    }

    fn end(&self, cause: Error) {
        let _ = self.cause.set(cause);
        self.ended.cancel();
    }

    fn is_known(&self, map: &ClusterMap) -> bool {
        self.user.as_ref().is_none_or(|user| map.users.get(&user.name).is_some_and(|it| it.verifier == user.verifier))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.remote.cancel.lock().cancel();
        self.port.sessions.lock().remove(&self.key);
    }
}

fn dropped() -> Error {
    Error::refused("the connection's user has been dropped").with_state(SqlState::ADMIN_SHUTDOWN)
}

fn tuned(stream: TcpStream) -> std::io::Result<std::net::TcpStream> {
    stream.set_nodelay(true)?;
    SockRef::from(&stream)
        .set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEP_ALIVE.0).with_interval(KEEP_ALIVE.1))?;
    stream.into_std()
}

/// Raises the process's limit on open files as far as it may, and gives it.
fn allow_most_files() -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |files| files as usize)
}
