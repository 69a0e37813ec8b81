//! Keeps a connection to each node that is called.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock, Weak};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::SetOnce;
use wasmgrid_model::{LogicalClock, Member, NodeId, PerThread, Result};

use crate::endpoint::Station;
use crate::link::Link;
use crate::message::{Request, Response, unexpected};
use crate::port::{self, Aim};
use crate::{Endpoint, Handler, Reply, Responses, Server, StreamChoice};

/// A client has a connection to each node for every two threads of its runtime, up to this many.
const CLIENT_CONNECTIONS_MAX: usize = 8;
/// A node that calls more nodes than this hangs up on those that it has not called for a while. Keeping every pair's
/// connections alive would take traffic by the square of the nodes.
const IDLE_LINKS_MAX: usize = 16;
const IDLE_TIME_MIN: Duration = Duration::from_secs(20);

/// Calls nodes, connecting when needed. Clones share their connections.
///
/// An error of kind `Unavailable` means that the request never left. One of kind `OutcomeUnknown` means that it
/// may have arrived. Only connecting has a time limit of its own.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

/// Whom a request is for.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    /// Where it listens.
    pub address: &'a str,
    /// Any other node at that address refuses the request.
    pub node: NodeId,
    /// A connection to an earlier incarnation is not used. 0 if unknown.
    pub incarnation: u64,
    /// The node first waits until its map is this new.
    pub map_index: u64,
}

struct Shared {
    endpoint: Endpoint,
    sets: PerThread<Set>,
    newest_index: Arc<AtomicU64>,
    local: OnceLock<(NodeId, Weak<dyn Handler>)>,
}

/// A connection to each node, from one socket to one of theirs.
struct Set {
    from: Station,
    aim: Aim,
    /// Whether two nodes' calls to each other share a connection.
    is_two_way: bool,
    slots: Arc<Slots>,
}

type Slots = Mutex<HashMap<String, Slot>>;

struct Slot {
    node: NodeId,
    incarnation: u64,
    was_used: bool,
    link: Arc<SetOnce<Result<Arc<Link>>>>,
}

impl<'a> Target<'a> {
    /// A member of the map with this index.
    pub fn member(member: &'a Member, map_index: u64) -> Self {
        Self { address: &member.address, node: member.id, incarnation: member.incarnation, map_index }
    }

    /// Whichever node listens at `address`.
    pub fn seed(address: &'a str) -> Self {
        Self { address, node: NodeId::ANY, incarnation: 0, map_index: 0 }
    }
}

impl Pool {
    /// A pool in which busy threads have connections of their own, to different I/O threads of each node.
    pub fn new(endpoint: &Endpoint) -> Self {
        let stations = endpoint.io_stations();
        let workers = stations[0].runtime.metrics().num_workers();
        let count = if endpoint.accepts { stations.len() } else { (workers / 2).clamp(1, CLIENT_CONNECTIONS_MAX) };
        let first = take_turns(count);
        Self::of(
            endpoint,
            PerThread::new(count, |at| Set::new(&stations[at % stations.len()], Aim::Thread(first + at))),
        )
    }

    /// A pool for each I/O thread, with one connection to each node, which lives on that thread. The other node's
    /// pool of this kind comes to use the same connection.
    pub fn for_each_thread(endpoint: &Endpoint) -> Vec<Self> {
        let set = |at, from| Set { is_two_way: true, ..Set::new(from, Aim::Thread(at)) };
        let pool = |(at, from)| Self::of(endpoint, PerThread::new(1, |_| set(at, from)));
        endpoint.io_stations().iter().enumerate().map(pool).collect()
    }

    /// A pool for Raft and leases. It keeps clear of the I/O threads, at each end that has several.
    pub fn control(endpoint: &Endpoint) -> Self {
        Self::of(endpoint, PerThread::new(1, |_| Set::new(&endpoint.stations[0], Aim::Control)))
    }

    fn of(endpoint: &Endpoint, sets: PerThread<Set>) -> Self {
        for set in sets.iter().filter(|_| endpoint.accepts) {
            set.from.runtime.spawn(drop_idle_links(Arc::downgrade(&set.slots)));
        }
        let (newest_index, local) = Default::default();
        Self(Arc::new(Shared { endpoint: endpoint.clone(), sets, newest_index, local }))
    }

    /// Where the calling thread's connections live.
    pub fn runtime(&self) -> &Handle {
        &self.0.sets.mine().from.runtime
    }

    /// From now on, requests for `node` go straight to `handler`.
    pub fn set_local(&self, node: NodeId, handler: &Arc<dyn Handler>) {
        self.0.local.get_or_init(|| (node, Arc::downgrade(handler)));
    }

    /// Whether requests for this node go straight to its handler.
    pub fn is_local(&self, node: NodeId) -> bool {
        self.0.local.get().is_some_and(|(local, _)| *local == node)
    }

    /// Connects ahead of a request, so that a time limit on the answer does not cut a slow name lookup short.
    pub async fn connect(&self, target: Target<'_>) -> Result<()> {
        self.link(target).await.map(drop)
    }

    /// Sends a request that has one answer.
    pub async fn call(&self, target: Target<'_>, request: impl Into<Request>) -> Result<Response> {
        self.start(target, request.into()).await?.next().await?.ok_or_else(unexpected)
    }

    /// Sends a request on the stream that suits its size.
    pub async fn start(&self, target: Target<'_>, request: Request) -> Result<Responses> {
        self.send(target, request, None).await
    }

    /// Sends a request that may have many answers.
    pub async fn open(
        &self,
        target: Target<'_>,
        request: impl Into<Request>,
        stream: StreamChoice,
    ) -> Result<Responses> {
        self.send(target, request.into(), Some(stream)).await
    }

    /// As [`Pool::start`], unless the request is large, or would have to wait for a connection or for room.
    pub fn try_send(&self, target: Target<'_>, request: &Request) -> Option<Responses> {
        if self.is_local(target.node) {
            return None;
        }
        let mut slots = self.set(target).slots.lock();
        let link = slots.get_mut(target.address)?.serving(target)?.get()?.as_ref().ok()?.clone();
        drop(slots);
        link.try_send(target, request)
    }

    /// The newest map that an answer has told of.
    pub fn newest_index(&self) -> u64 {
        self.0.newest_index.load(Relaxed)
    }

    /// The logical clock that its messages carry.
    pub fn logical_clock(&self) -> &LogicalClock {
        self.0.endpoint.logical_clock()
    }

    /// The bytes that the endpoint has received from nodes, as QUIC counted them.
    pub fn bytes_received(&self) -> u64 {
        self.0.endpoint.bytes_received()
    }

    /// Makes the next call connect afresh, as after an outage QUIC can wait seconds to retransmit. Calls under way go on.
    pub fn reset(&self, address: &str) {
        for set in self.0.sets.iter() {
            let mut slots = set.slots.lock();
            if slots.get(address).is_some_and(|slot| slot.link.initialized()) {
                slots.remove(address);
            }
        }
    }

    async fn send(&self, target: Target<'_>, request: Request, stream: Option<StreamChoice>) -> Result<Responses> {
        if let Some((_, handler)) = self.0.local.get().filter(|(node, _)| *node == target.node)
            && let Some(handler) = handler.upgrade()
        {
            let (reply, call) = Reply::local();
            handler.handle(request, reply);
            return Ok(call);
        }
        self.link(target).await?.send(target, &request, stream).await
    }

    async fn link(&self, target: Target<'_>) -> Result<Arc<Link>> {
        let slot = self.slot(target);
        match slot.get() {
            Some(link) => link.clone(),
            None => slot.wait().await.clone(),
        }
    }

    /// Requests to seeds are few, and keep to one connection, which [`Pool::connect`] can then make ahead.
    fn set(&self, target: Target<'_>) -> &Set {
        let first = || self.0.sets.iter().next().expect("a pool has a set");
        if target.node == NodeId::ANY { first() } else { self.0.sets.mine() }
    }

    fn slot(&self, target: Target<'_>) -> Arc<SetOnce<Result<Arc<Link>>>> {
        let set = self.set(target);
        let mut slots = set.slots.lock();
        let failed = |link: &Result<Arc<Link>>| link.as_ref().map_or(true, |link| link.is_broken());
        if let Some(link) = slots.get_mut(target.address).and_then(|slot| slot.serving(target))
            && !link.get().is_some_and(failed)
        {
            let replace = |link: &Link| {
                let _entered = set.from.runtime.enter();
                link.replacement(&set.from.offers)
            };
            if let Some(offered) = link.get().filter(|_| set.is_two_way).and_then(|own| replace(own.as_ref().ok()?)) {
                *link = Arc::new(SetOnce::new_with(Some(Ok(offered))));
            }
            return link.clone();
        }
        let link = Arc::new(SetOnce::new());
        let address = target.address.to_owned();
        let Target { node, incarnation, .. } = target;
        slots.insert(address.clone(), Slot { node, incarnation, was_used: true, link: link.clone() });
        // In a task of its own, so that a caller who gives up does not undo the handshake.
        let (endpoint, newest_index, done) = (self.0.endpoint.clone(), self.0.newest_index.clone(), link.clone());
        let (from, aim, is_two_way) = (set.from.clone(), set.aim, set.is_two_way);
        set.from.runtime.spawn(async move {
            let clock = endpoint.logical_clock().clone();
            let started = async {
                Link::start(endpoint.connect(&from, &address, aim).await?, &address, newest_index, clock).await
            };
            let started = started.await;
            if is_two_way && let Ok(link) = &started {
                from.offers.doubt(link.connection().0.remote_address());
                Server::offer(&endpoint, &from, link, node);
            }
            let _ = done.set(started);
        });
        link
    }
}

impl Set {
    fn new(from: &Station, aim: Aim) -> Self {
        Self { from: from.clone(), aim, is_two_way: false, slots: Arc::default() }
    }
}

impl Slot {
    /// Its link, unless that is to another node than `target`, or to an earlier incarnation.
    fn serving(&mut self, target: Target<'_>) -> Option<&mut Arc<SetOnce<Result<Arc<Link>>>>> {
        if self.node == NodeId::ANY || self.incarnation == 0 {
            (self.node, self.incarnation) = (target.node, target.incarnation);
        }
        self.was_used = true;
        let outlived = target.incarnation != 0 && (self.node != target.node || self.incarnation < target.incarnation);
        (!outlived).then_some(&mut self.link)
    }
}

/// A link closes once the calls that are under way on it have ended.
async fn drop_idle_links(slots: Weak<Slots>) {
    loop {
        tokio::time::sleep(IDLE_TIME_MIN).await;
        let Some(slots) = slots.upgrade() else { return };
        let mut slots = slots.lock();
        let are_few = slots.len() <= IDLE_LINKS_MAX;
        let mut idle: Vec<_> = slots.extract_if(|_, slot| !std::mem::take(&mut slot.was_used) && !are_few).collect();
        drop(slots);
        // They close in one order, so that a simulation repeats.
        idle.sort_by(|(a, _), (b, _)| a.cmp(b));
    }
}

/// The first of `count` I/O threads. A process takes them in turn, from a start that is its own.
fn take_turns(count: usize) -> usize {
    static NEXT: LazyLock<AtomicUsize> = LazyLock::new(|| usize::from(u16::from_le_bytes(port::random())).into());
    NEXT.fetch_add(count, Relaxed)
}
