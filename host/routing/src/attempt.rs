//! One attempt at a request, and the watch that is kept on its node.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, TryStreamExt, stream};
use tokio::time::{Instant, sleep};
use wasmgrid_model::{ClusterMap, Error, Member, NodeId, PartitionId, Result, WriteId};
use wasmgrid_net::message::{AsOf, Request, Response};
use wasmgrid_net::{Responses, StreamChoice, Target};

use crate::Router;
use crate::nodes::fate;
use crate::retry::{POLL_EVERY, Policy};
use crate::write_ids::Stamp;

/// Where one attempt goes. Keep it beside a [`Responses`] to read that with [`Attempt::next`].
#[derive(Clone)]
pub struct Attempt {
    pub(crate) router: Router,
    /// The map by which the node was picked, and so one that has it.
    pub(crate) map: Arc<ClusterMap>,
    pub(crate) node: NodeId,
    pub(crate) stamp: Stamp,
}

/// How long to bear with a silent node.
#[derive(Clone, Copy)]
pub(crate) struct Patience {
    /// The silence after which the map is polled.
    pub(crate) slow: Duration,
    /// The silence after which the attempt fails.
    pub(crate) limit: Duration,
    /// A partition that the node must go on leading.
    pub(crate) leading: Option<PartitionId>,
}

impl Attempt {
    /// The node.
    pub fn member(&self) -> &Member {
        &self.map.members[&self.node]
    }

    /// The map by which the node was picked.
    pub fn map(&self) -> &Arc<ClusterMap> {
        &self.map
    }

    /// The node, for the pool.
    pub fn target(&self) -> Target<'_> {
        Target::member(self.member(), self.map.index)
    }

    /// The id to send with a write, under a policy that writes. It is the same on every attempt that needs it to be.
    pub fn write_id(&self) -> WriteId {
        self.stamp.id()
    }

    /// The moment to send with a read.
    pub fn as_of(&self) -> AsOf {
        self.router.as_of()
    }

    /// Sends a request that has one answer.
    pub async fn call(&self, request: impl Into<Request>) -> Result<Response> {
        self.router.pool().call(self.target(), request).await
    }

    /// Sends a request that has many answers.
    pub async fn open(&self, request: impl Into<Request>, stream: StreamChoice) -> Result<Responses> {
        self.router.pool().open(self.target(), request, stream).await
    }

    /// As [`Attempt::open`], as a stream.
    pub fn responses(
        self,
        request: Request,
        stream: StreamChoice,
    ) -> impl Stream<Item = Result<Response>> + Send + 'static {
        let next =
            |mut answers: Responses| async move { Ok(answers.next().await?.map(|response| (response, answers))) };
        let opened = stream::once(async move { self.open(request, stream).await });
        opened.map_ok(move |answers| stream::try_unfold(answers, next)).try_flatten()
    }

    /// The next answer to a request that outlives its retry loop. It fails, as a read does, if the node dies or says
    /// nothing for `running` beyond the time-out.
    pub async fn next(&self, answers: &mut Responses, running: Duration) -> Result<Option<Response>> {
        let answer = self.watch(running, answers.next()).await;
        answer.map_err(|error| self.router.tries(Policy::READ).give_up(error))
    }

    pub(crate) async fn watch<T>(&self, running: Duration, answer: impl Future<Output = Result<T>>) -> Result<T> {
        let patience = Patience::new(self.router.timeout().saturating_add(running), running);
        self.router.watch(&self.map, self.node, patience, answer).await
    }
}

impl Patience {
    /// For a node that may work for `running` on many partitions. That is often silent for a good reason, and polls
    /// would soon bring the client more bytes than its answer.
    pub(crate) fn new(limit: Duration, running: Duration) -> Self {
        Self { slow: if running.is_zero() { POLL_EVERY } else { 5 * POLL_EVERY }, limit, leading: None }
    }

    /// For a partition's primary. A job that runs there keeps its snapshot when the partition moves.
    pub(crate) fn with_primary(at: PartitionId, limit: Duration, running: Duration) -> Self {
        Self { slow: POLL_EVERY, limit, leading: running.is_zero().then_some(at) }
    }
}

impl Router {
    /// Awaits a node's answer. A dead node sends no signal, so while it is slow the others are asked what became of it.
    pub(crate) async fn watch<T>(
        &self,
        map: &ClusterMap,
        node: NodeId,
        patience: Patience,
        answer: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let mut answer = pin!(answer);
        let slow = patience.slow.min(patience.limit);
        tokio::select! {
            biased;
            answer = &mut answer => return answer,
            () = sleep(slow) => {}
        }
        // Boxed, to keep the future of every request small.
        let lost = Box::pin(self.lost(&map.members[&node], Patience { slow, ..patience }));
        tokio::select! {
            biased;
            answer = answer => answer,
            error = lost => Err(error),
        }
    }

    /// Resolves once no answer from `member` can be expected.
    async fn lost(&self, member: &Member, patience: Patience) -> Error {
        let Member { name, address, .. } = member;
        // Counted in ticks, not read from the clock: the time that a stream's reader is away is not the node's silence.
        let mut silence = patience.slow;
        loop {
            let map = self.map();
            let deposed = patience.leading.filter(|&at| !leads(&map, member.id, at));
            if let Some(fate) = fate(member, &map).or(deposed.map(|_| "stopped being the primary")) {
                return Error::unanswered(format!("node {name} at {address} {fate} before it answered"));
            }
            silence = self.last_progress().map_or(silence, |at| silence.min(at.elapsed()));
            if silence >= patience.limit {
                self.pool().reset(address);
                return Error::unanswered(format!(
                    "node {name} at {address} did not answer; check with `wasmgrid status` that most nodes are up"
                ));
            }
            self.poll_map(POLL_EVERY, member.id);
            let (start, tick) = (Instant::now(), POLL_EVERY.min(patience.limit - silence));
            self.await_newer_map(map.index, start + tick).await;
            silence += tick.min(start.elapsed());
        }
    }
}

fn leads(map: &ClusterMap, node: NodeId, at: PartitionId) -> bool {
    // The node's answer says best what became of a write to a cache that was dropped.
    map.assignment(at).map_or(true, |owners| owners.primary() == Some(node))
}
