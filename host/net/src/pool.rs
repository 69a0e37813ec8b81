//! Keeps a connection to each node that is called.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::SetOnce;
use wasmgrid_model::{LogicalClock, Member, NodeId, Result};

use crate::link::Link;
use crate::message::{Request, Response, unexpected};
use crate::{Endpoint, Handler, Reply, Responses, StreamChoice};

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
    /// Connections live on the I/O runtime, whichever thread first needs them.
    runtime: Handle,
    slots: Mutex<HashMap<String, Slot>>,
    newest_index: Arc<AtomicU64>,
    local: OnceLock<(NodeId, Weak<dyn Handler>)>,
}

struct Slot {
    node: NodeId,
    incarnation: u64,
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
    /// A pool with no connections yet.
    pub fn new(endpoint: &Endpoint) -> Self {
        let (slots, newest_index, local) = Default::default();
        Self(Arc::new(Shared { endpoint: endpoint.clone(), runtime: Handle::current(), slots, newest_index, local }))
    }

    /// From now on, requests for `node` go straight to `handler`.
    pub fn set_local(&self, node: NodeId, handler: &Arc<dyn Handler>) {
        self.0.local.get_or_init(|| (node, Arc::downgrade(handler)));
    }

    /// Connects ahead of a request, so that a time limit on the answer does not cut a slow name lookup short.
    pub async fn connect(&self, target: Target<'_>) -> Result<()> {
        self.link(target).await.map(drop)
    }

    /// Sends a request that has one answer.
    pub async fn call(&self, target: Target<'_>, request: impl Into<Request>) -> Result<Response> {
        self.send(target, request.into(), None).await?.next().await?.ok_or_else(unexpected)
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
        let mut slots = self.0.slots.lock();
        if slots.get(address).is_some_and(|slot| slot.link.initialized()) {
            slots.remove(address);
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

    fn slot(&self, target: Target<'_>) -> Arc<SetOnce<Result<Arc<Link>>>> {
        let mut slots = self.0.slots.lock();
        if let Some(slot) = slots.get_mut(target.address) {
            if slot.node == NodeId::ANY || slot.incarnation == 0 {
                (slot.node, slot.incarnation) = (target.node, target.incarnation);
            }
            let outlived =
                target.incarnation != 0 && (slot.node != target.node || slot.incarnation < target.incarnation);
            let failed = slot.link.get().is_some_and(|link| link.as_ref().map_or(true, |link| link.is_broken()));
            if !outlived && !failed {
                return slot.link.clone();
            }
        }
        let link = Arc::new(SetOnce::new());
        let address = target.address.to_owned();
        slots.insert(address.clone(), Slot { node: target.node, incarnation: target.incarnation, link: link.clone() });
        // In a task of its own, so that a caller who gives up does not undo the handshake.
        let (endpoint, newest_index, done) = (self.0.endpoint.clone(), self.0.newest_index.clone(), link.clone());
        self.0.runtime.spawn(async move {
            let clock = endpoint.logical_clock().clone();
            let started = async { Link::start(endpoint.connect(&address).await?, &address, newest_index, clock).await };
            let _ = done.set(started.await);
        });
        link
    }
}
