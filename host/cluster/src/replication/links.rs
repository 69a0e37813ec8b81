//! Carries entries to backups and to the disk, and their acknowledgements back.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use wasmgrid_model::{Error, Member, NodeId, Result};
use wasmgrid_net::message::{Append, PeerRequest, PeerResponse, unexpected};
use wasmgrid_net::{Reply, Responses, StreamChoice, Target};

use super::Replication;
use super::driver::LocalCopy;
use crate::peer::{from_peer, within};
use crate::storage::Ticket;

/// A message takes no more appends once it is this large.
const MESSAGE_BYTES_MAX: usize = 1 << 20;
const ANSWER_TIME_MAX: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Links {
    queues: Mutex<BTreeMap<NodeId, mpsc::UnboundedSender<Queued>>>,
    /// In the order of their tickets.
    unsynced: Mutex<VecDeque<(Ticket, AfterSync)>>,
    queued: Notify,
}

enum AfterSync {
    Stored { copy: Arc<LocalCopy>, epoch: u64, seq: u64 },
    Acknowledge { last: Vec<Option<u64>>, reply: Reply },
}

type Queued = (Arc<LocalCopy>, Append);
/// Each append's copy and end.
type Sent = Vec<(Arc<LocalCopy>, (u64, u64))>;

impl Replication {
    pub(super) fn send_append(&self, node: NodeId, copy: &Arc<LocalCopy>, append: Append) {
        let mut queues = self.0.copies.links.queues.lock();
        // A node is first sent to from `reconcile` or `serve_follow`, so this runs on the I/O runtime.
        let queue = queues.entry(node).or_insert_with(|| {
            let (sender, receiver) = mpsc::unbounded_channel();
            self.0.env.vital.spawn("sending entries", self.clone().run_link(node, receiver));
            sender
        });
        let _ = queue.send((copy.clone(), append));
    }

    /// Sends whatever has queued up as one message, without waiting for the answer to the last.
    async fn run_link(self, node: NodeId, mut queue: mpsc::UnboundedReceiver<Queued>) {
        while let Some(first) = queue.recv().await {
            let (mut sent, mut appends, mut bytes, mut next) = (Vec::new(), Vec::new(), 0, Some(first));
            while let Some((copy, append)) = next {
                bytes += size_of::<Append>() + append.entries.iter().map(|entry| entry.bytes()).sum::<usize>();
                sent.push((copy, append.end()));
                appends.push(append);
                next = if bytes < MESSAGE_BYTES_MAX { queue.try_recv().ok() } else { None };
            }
            match self.replicate(node, appends).await {
                Ok(call) => self.0.env.vital.spawn("sending entries", self.clone().await_held(node, sent, call)),
                Err(_) => {
                    // What has queued behind a failure would only leave gaps.
                    sent.extend(
                        std::iter::from_fn(|| queue.try_recv().ok()).map(|(copy, append)| (copy, append.end())),
                    );
                    self.report_held(node, sent, Vec::new());
                }
            }
        }
    }

    async fn replicate(&self, node: NodeId, appends: Vec<Append>) -> Result<Responses> {
        let (map, pool) = (self.0.membership.applied(), &self.0.entry_pool);
        let member =
            map.members.get(&node).filter(|member| member.up).ok_or_else(|| Error::transient("the node is down"))?;
        let call = pool.open(Target::member(member, map.index), PeerRequest::Replicate(appends), StreamChoice::Shared);
        // Connecting to where a node was must not hold up its entries once it is somewhere else.
        let mut maps = self.0.membership.watch_applied();
        let is_same = |now: &Member| now.up && now.incarnation == member.incarnation;
        let gone = async { drop(maps.wait_for(|map| !map.members.get(&node).is_some_and(is_same)).await) };
        tokio::select! {
            biased;
            opened = within(pool, &member.address, ANSWER_TIME_MAX, call) => opened,
            () = gone => Err(Error::transient("the node is down, or has started again")),
        }
    }

    async fn await_held(self, node: NodeId, sent: Sent, mut call: Responses) {
        let map = self.map();
        let address = map.members.get(&node).map_or("", |member| &member.address);
        let answer = within(&self.0.entry_pool, address, ANSWER_TIME_MAX, call.next()).await;
        match answer.and_then(|answer| from_peer(answer.ok_or_else(unexpected)?)) {
            Ok(Some(PeerResponse::Held { last, room })) => {
                self.0.membership.note_room(node, room);
                self.report_held(node, sent, last);
            }
            _ => self.report_held(node, sent, Vec::new()),
        }
    }

    fn report_held(&self, node: NodeId, sent: Sent, last: Vec<Option<u64>>) {
        let now = self.clock().now();
        for ((copy, end), held) in sent.into_iter().zip(last.into_iter().chain(std::iter::repeat(None))) {
            self.drive(&copy, |driven| driven.replica.handle_held(now, node, end, held));
        }
    }

    pub(super) fn serve_replicate(&self, appends: Vec<Append>, reply: Reply) {
        let mut durable = false;
        let hold = |append: Append| {
            self.drive(&self.copy(append.at)?, |driven| {
                durable |= driven.replica.is_durable();
                driven.replica.handle_append(append)
            })
        };
        let acknowledge = AfterSync::Acknowledge { last: appends.into_iter().map(hold).collect(), reply };
        // Also for entries that it held already: they may not have reached the disk yet.
        if durable { self.after_sync(acknowledge) } else { self.synced(acknowledge) }
    }

    pub(super) fn await_sync(&self, copy: &Arc<LocalCopy>, epoch: u64, seq: u64) {
        self.after_sync(AfterSync::Stored { copy: copy.clone(), epoch, seq });
    }

    fn after_sync(&self, then: AfterSync) {
        let links = &self.0.copies.links;
        let mut unsynced = links.unsynced.lock();
        unsynced.push_back((self.0.disk.last_ticket(), then));
        if unsynced.len() == 1 {
            links.queued.notify_one();
        }
    }

    pub(super) async fn relay_syncs(self) {
        let links = &self.0.copies.links;
        loop {
            let Some(first) = links.unsynced.lock().front().map(|(ticket, _)| *ticket) else {
                links.queued.notified().await;
                continue;
            };
            if self.0.disk.reach(first).await.is_err() {
                return;
            }
            let synced = *self.0.disk.synced().borrow();
            let next = || links.unsynced.lock().pop_front_if(|(ticket, _)| *ticket <= synced);
            std::iter::from_fn(next).for_each(|(_, then)| self.synced(then));
        }
    }

    fn synced(&self, then: AfterSync) {
        match then {
            AfterSync::Stored { copy, epoch, seq } => {
                self.drive(&copy, |driven| driven.replica.handle_stored(epoch, seq))
            }
            AfterSync::Acknowledge { last, reply } => reply.finish(Ok(PeerResponse::Held { last, room: self.room() })),
        }
    }
}
