//! Carries entries to backups, and their acknowledgements back.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use wasmgrid_model::{Error, Member, NodeId, Result};
use wasmgrid_net::message::{Append, PeerRequest, PeerResponse, unexpected};
use wasmgrid_net::{Pool, Reply, Responses, StreamChoice, Target};

use super::Replication;
use super::driver::LocalCopy;
use super::syncs::AfterSync;
use crate::peer::{from_peer, within};

/// A message takes no more appends once it is this large.
const MESSAGE_BYTES_MAX: usize = 1 << 20;
const ANSWER_TIME_MAX: Duration = Duration::from_secs(3);

/// A lane's queue for each node that it has sent to.
#[derive(Default)]
pub(super) struct Links(Mutex<BTreeMap<NodeId, mpsc::UnboundedSender<Queued>>>);

type Queued = (Arc<LocalCopy>, Append);
type Queue = mpsc::UnboundedReceiver<Queued>;
/// Each append's copy and end.
type Sent = Vec<(Arc<LocalCopy>, (u64, u64))>;

/// One lane's way to one node.
struct Link {
    replication: Replication,
    pool: Pool,
    node: NodeId,
}

impl Replication {
    pub(super) fn send_append(&self, node: NodeId, copy: &Arc<LocalCopy>, append: Append) {
        let number = self.lane_of(copy.at);
        let lane = &self.0.lanes[number];
        let mut queues = lane.links.0.lock();
        let queue = queues.entry(node).or_insert_with(|| {
            let (sender, queue) = mpsc::unbounded_channel();
            let link = Link { replication: self.clone(), pool: lane.pool.clone(), node };
            self.spawn_in(number, "sending entries", link.run(queue));
            sender
        });
        let _ = queue.send((copy.clone(), append));
    }

    pub(super) fn serve_replicate(&self, appends: Vec<Append>, reply: Reply) {
        let mut durable = None;
        let hold = |append: Append| {
            self.drive(&self.copy(append.at)?, |driven| {
                durable = durable.or(driven.replica.is_durable().then_some(append.at));
                driven.replica.handle_append(append)
            })
        };
        let last = appends.into_iter().map(hold).collect();
        match durable {
            // Also for entries that it held already: they may not have reached the disk yet.
            Some(at) => self.after_sync(self.lane_of(at), AfterSync::Acknowledge { last, reply }),
            None => self.acknowledge(last, reply),
        }
    }

    pub(super) fn acknowledge(&self, last: Vec<Option<u64>>, reply: Reply) {
        reply.finish(Ok(PeerResponse::Held { last, room: self.room() }));
    }
}

impl Link {
    /// Sends message after message, without waiting for the answer to the last.
    async fn run(self, queue: Queue) {
        let (mut sending, mut unanswered) = (pin!(self.send_next(queue)), FuturesUnordered::new());
        loop {
            tokio::select! {
                biased;
                Some(()) = unanswered.next() => {}
                next = &mut sending => {
                    let Some((queue, sent, call)) = next else { return };
                    unanswered.push(self.await_held(sent, call));
                    sending.set(self.send_next(queue));
                }
            }
        }
    }

    /// Sends whatever has queued up as one message, and goes on until one has left.
    async fn send_next(&self, mut queue: Queue) -> Option<(Queue, Sent, Responses)> {
        loop {
            let (mut next, count) = (Some(queue.recv().await?), 1 + queue.len());
            let (mut sent, mut appends, mut bytes) = (Vec::with_capacity(count), Vec::with_capacity(count), 0);
            while let Some((copy, append)) = next {
                bytes += size_of::<Append>() + append.entries.iter().map(|entry| entry.bytes()).sum::<usize>();
                sent.push((copy, append.end()));
                appends.push(append);
                next = if bytes < MESSAGE_BYTES_MAX { queue.try_recv().ok() } else { None };
            }
            if let Ok(call) = self.replicate(appends).await {
                return Some((queue, sent, call));
            }
            // What has queued behind a failure would only leave gaps.
            sent.extend(std::iter::from_fn(|| queue.try_recv().ok()).map(|(copy, append)| (copy, append.end())));
            self.report_held(sent, Vec::new());
        }
    }

    async fn replicate(&self, appends: Vec<Append>) -> Result<Responses> {
        let Self { replication, pool, node } = self;
        let map = replication.0.membership.applied();
        let member =
            map.members.get(node).filter(|member| member.up).ok_or_else(|| Error::transient("the node is down"))?;
        let call = pool.open(Target::member(member, map.index), PeerRequest::Replicate(appends), StreamChoice::Shared);
        // Connecting to where a node was must not hold up its entries once it is somewhere else.
        let is_same = |now: &Member| now.up && now.incarnation == member.incarnation;
        let gone = async {
            let mut maps = replication.0.membership.watch_applied();
            drop(maps.wait_for(|map| !map.members.get(node).is_some_and(is_same)).await);
        };
        tokio::select! {
            biased;
            opened = within(pool, &member.address, ANSWER_TIME_MAX, call) => opened,
            () = gone => Err(Error::transient("the node is down, or has started again")),
        }
    }

    async fn await_held(&self, sent: Sent, mut call: Responses) {
        let map = self.replication.map();
        let address = map.members.get(&self.node).map_or("", |member| &member.address);
        let answer = within(&self.pool, address, ANSWER_TIME_MAX, call.next()).await;
        match answer.and_then(|answer| from_peer(answer.ok_or_else(unexpected)?)) {
            Ok(Some(PeerResponse::Held { last, room })) => {
                self.replication.0.membership.note_room(self.node, room);
                self.report_held(sent, last);
            }
            _ => self.report_held(sent, Vec::new()),
        }
    }

    fn report_held(&self, sent: Sent, last: Vec<Option<u64>>) {
        let now = self.replication.clock().now();
        for ((copy, end), held) in sent.into_iter().zip(last.into_iter().chain(std::iter::repeat(None))) {
            self.replication.drive(&copy, |driven| driven.replica.handle_held(now, self.node, end, held));
        }
    }
}
