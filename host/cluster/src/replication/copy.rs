//! A copy of a partition on this node: its replica, its writers, and the carrying out of what the replica asks for.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use wasmgrid_model::{PartitionId, Reservation};

use super::Replication;
use super::locks::{Claim, Locks};
use super::replica::{Action, Replica};

pub(super) struct Copy {
    pub at: PartitionId,
    /// To change the replica, go through [`Replication::drive`].
    pub inner: Mutex<Inner>,
    /// Whether tending should look at it.
    pub restless: AtomicBool,
    /// Whether its store may need upkeep.
    pub written: AtomicBool,
}

pub(super) struct Inner {
    pub replica: Replica,
    pub locks: Locks,
    /// The writes that are numbered and not yet committed, in order.
    pub numbered: VecDeque<Numbered>,
    pub reads: u64,
    pub writes: u64,
    /// Whether the node has given this copy up.
    pub removed: bool,
    memory: Reservation,
}

pub(super) struct Numbered {
    pub seq: u64,
    /// Held here, so that it lasts until the commit whatever becomes of the caller.
    pub claim: Claim,
    pub since: Duration,
    /// Dropped if the outcome cannot be known.
    pub committed: Option<oneshot::Sender<()>>,
}

impl Copy {
    pub fn new(at: PartitionId, replica: Replica, memory: Reservation) -> Arc<Self> {
        let (locks, numbered) = Default::default();
        let inner = Inner { replica, locks, numbered, reads: 0, writes: 0, removed: false, memory };
        Arc::new(Self {
            at,
            inner: Mutex::new(inner),
            restless: AtomicBool::new(false),
            written: AtomicBool::new(true),
        })
    }
}

impl Replication {
    /// Changes a copy, and does what follows from that before anything else can change it.
    pub(super) fn drive<T>(&self, copy: &Arc<Copy>, change: impl FnOnce(&mut Inner) -> T) -> T {
        let inner = &mut *copy.inner.lock();
        let (reign, before) = (inner.replica.reign(), inner.replica.committed());
        let result = change(inner);
        let disk = &self.0.disk;
        while let Some(action) = inner.replica.poll_action() {
            match action {
                Action::Send(node, append) => self.send_append(node, copy, append),
                Action::Log { record, committed } => drop(disk.append(copy.at, record, committed)),
                Action::Truncate { after } => drop(disk.truncate(copy.at, after)),
                Action::Sync { reign, seq } => self.await_sync(copy, reign, seq),
            }
        }
        if inner.replica.reign() != reign {
            inner.numbered.clear();
            inner.locks.clear();
        }
        let committed = inner.replica.committed();
        while let Some(write) = inner.numbered.pop_front_if(|write| write.seq <= committed) {
            inner.locks.release(write.claim);
            write.committed.map(|caller| caller.send(()));
        }
        if committed > before {
            inner.writes += committed - before;
            copy.written.store(true, Relaxed);
        }
        inner.memory.set(inner.replica.bytes() as u64);
        copy.restless.store(inner.replica.is_primary(), Relaxed);
        result
    }
}
