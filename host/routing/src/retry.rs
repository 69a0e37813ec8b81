//! The one retry loop.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout_at};
use wasmgrid_model::{ClusterMap, Error, ErrorKind, NodeId, PartitionId, Result, Retry, WriteId};
use wasmgrid_net::message::{Request, Response, unexpected};
use wasmgrid_net::{PROMPT_TIME_MAX, Responses, Target};

use crate::attempt::Patience;
use crate::tries::Tries;
use crate::write_ids::Stamp;
use crate::{Attempt, Router};

/// How often the map is asked for while some request is slow or failing.
pub(crate) const POLL_EVERY: Duration = Duration::from_millis(100);
/// The same, once a node has said that there is a newer map.
const POLL_BEHIND_EVERY: Duration = Duration::from_millis(4);

/// A shorter time-out would be noticeably overrun by waiting for a prompt answer first.
const HOPEFUL_TIMEOUT_MIN: Duration = PROMPT_TIME_MAX.saturating_mul(10);

/// Which node gets a request.
#[derive(Clone, Copy, Debug)]
pub enum Route {
    /// The partition's primary.
    Primary(PartitionId),
    /// Any node that is up, and another after a failure.
    Any,
    /// Like `Any`, but this node first.
    Rather(NodeId),
    /// This node. The request fails at once if it is down.
    Node(NodeId),
}

/// What kind of request is being sent.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// Whether it changes anything, so that an unanswered attempt leaves its outcome unknown.
    pub writes: bool,
    /// How long the node may work on it, beyond the router's time-out.
    pub running: Duration,
}

impl Policy {
    /// A request that changes nothing.
    pub const READ: Self = Self { writes: false, running: Duration::ZERO };
    /// A request that changes something, and either carries a write id or is harmless to repeat.
    pub const WRITE: Self = Self { writes: true, running: Duration::ZERO };

    /// For a job or query with this time limit. It is not abandoned when its partition moves.
    pub const fn running(self, running: Duration) -> Self {
        Self { running, ..self }
    }
}

impl Router {
    /// Makes attempts until one succeeds, one fails for good, or time is up.
    pub async fn retry<T, F>(&self, route: Route, policy: Policy, attempt: impl FnMut(Attempt) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.retry_from(route, policy, self.stamp(policy), None, attempt).await
    }

    /// Sends a request that has one answer. It is made anew for each attempt, from the id that it needs if it writes.
    pub fn call<R: Into<Request>>(
        &self,
        route: Route,
        policy: Policy,
        mut request: impl FnMut(WriteId) -> R,
    ) -> impl Future<Output = Result<Response>> {
        let only = |_, mut answers: Responses| async move { answers.next().await?.ok_or_else(unexpected) };
        self.exchange(route, policy, move |id| request(id).into(), only)
    }

    /// As [`Router::call`], for a request that may have other answers first, which `read` deals with.
    ///
    /// Nearly always the first answer is prompt, final and good. That needs neither `read` nor the retry loop, with its
    /// timer and its large future.
    pub async fn exchange<F: Future<Output = Result<Response>>>(
        &self,
        route: Route,
        policy: Policy,
        mut request: impl FnMut(WriteId) -> Request,
        read: impl Fn(Attempt, Responses) -> F,
    ) -> Result<Response> {
        let (stamp, map) = (self.stamp(policy), self.map());
        let node = pick(&map, route, NodeId::ANY).ok().filter(|_| self.timeout() >= HOPEFUL_TIMEOUT_MIN);
        let send = |node| self.pool().try_send(Target::member(&map.members[&node], map.index), &request(stamp.id()));
        let mut sent = node.and_then(send);
        if let Some(answers) = &mut sent
            && let Some(response) = answers.prompt().await
        {
            self.note_progress();
            self.wind_up(policy.writes.then_some(stamp), map.index);
            return Ok(response);
        }
        let (first, read) = (node.filter(|_| sent.is_some()).map(|node| (map, node)), &read);
        let attempt = move |attempt: Attempt| {
            let sent = sent.take().ok_or_else(|| request(attempt.write_id()));
            async move {
                let answers = match sent {
                    Ok(answers) => answers,
                    Err(request) => self.pool().start(attempt.target(), request).await?,
                };
                read(attempt, answers).await
            }
        };
        Box::pin(self.retry_from(route, policy, stamp, first, attempt)).await
    }

    /// `first` is the map and node of an attempt that is already under way.
    async fn retry_from<T, F: Future<Output = Result<T>>>(
        &self,
        route: Route,
        policy: Policy,
        stamp: Stamp,
        mut first: Option<(Arc<ClusterMap>, NodeId)>,
        mut attempt: impl FnMut(Attempt) -> F,
    ) -> Result<T> {
        let mut tries = Tries::new(policy, self.timeout(), Instant::now(), stamp);
        let (mut limit, mut failed) = (self.timeout().saturating_add(policy.running), NodeId::ANY);
        let outcome = loop {
            let (map, node) = first.take().map_or_else(|| (self.map(), None), |(map, node)| (map, Some(node)));
            let error = match node.map_or_else(|| pick(&map, route, failed), Ok) {
                Ok(node) => {
                    let patience = match route {
                        Route::Primary(at) => Patience::with_primary(at, limit, policy.running),
                        _ => Patience::new(limit, policy.running),
                    };
                    let this = Attempt { router: self.clone(), map: map.clone(), node, stamp: tries.stamp };
                    match self.watch(&map, node, patience, attempt(this)).await {
                        Ok(value) => break Ok(value),
                        Err(error) => {
                            failed = node;
                            name_partition(error, &map, route)
                        }
                    }
                }
                Err(error) if Box::pin(self.was_stale(&map, &error)).await => continue,
                Err(error) => error,
            };
            self.last_progress().into_iter().for_each(|at| tries.restart(at));
            match self.after_failure(&mut tries, error) {
                Ok(resume) => Box::pin(self.pause(map.index, resume)).await,
                Err(error) => break Err(error),
            }
            limit = tries.patience(Instant::now());
        };
        self.finish(policy, &tries);
        outcome.inspect(|_| self.note_progress())
    }

    pub(crate) fn tries(&self, policy: Policy) -> Tries {
        Tries::new(policy, self.timeout(), Instant::now(), self.stamp(policy))
    }

    #[inline]
    fn stamp(&self, policy: Policy) -> Stamp {
        if policy.writes { self.shared.ids.take(Instant::now()) } else { Stamp::default() }
    }

    /// When to make the next attempt, or the error to give up with.
    pub(crate) fn after_failure(&self, tries: &mut Tries, error: Error) -> Result<Instant> {
        if let Retry::Restamp(micros) = error.retry() {
            self.shared.ids.set_time(micros);
        }
        if !self.repeats_writes && error.kind() == ErrorKind::OutcomeUnknown {
            return tries.failed(error.with_retry(Retry::No), Instant::now()).map(|pause| Instant::now() + pause);
        }
        // With no moment of its own, each attempt is a whole read.
        let anew = error.retry() == Retry::Anew && self.moment.is_none();
        let (error, now) = (if anew { error.with_retry(Retry::Soon) } else { error }, Instant::now());
        let pause = tries.failed(error, now)?;
        let Some(foreign) = self.shared.follower.as_ref().and_then(|follower| follower.foreign()) else {
            return Ok(now + pause);
        };
        // The next request may find that its own cluster answers again.
        self.poll_map(POLL_EVERY, NodeId::ANY);
        Err(tries.give_up(foreign))
    }

    pub(crate) fn finish(&self, policy: Policy, tries: &Tries) {
        self.wind_up((policy.writes && tries.is_settled()).then_some(tries.stamp), 0);
    }

    /// Ends a request, and frees the stamp of a write whose outcome is known. The map is at least as new as `index`.
    fn wind_up(&self, settled: Option<Stamp>, index: u64) {
        if let Some(stamp) = settled {
            self.shared.ids.give_back(stamp);
        }
        // Requests that succeed by an old map would otherwise leave `locate` wrong for ever.
        if self.shared.pool.newest_index() > index && self.is_behind() {
            self.poll_map(POLL_EVERY, NodeId::ANY);
        }
    }

    /// Whether a final error that came from `map` alone may be mended by a newer one, which is now there.
    pub(crate) async fn was_stale(&self, map: &ClusterMap, error: &Error) -> bool {
        let lost = error.retry() == Retry::No && error.kind() == ErrorKind::Unavailable;
        lost && self.refresh().await.is_ok_and(|newest| newest.index > map.index)
    }

    /// Whether a node has told of a newer map than this router has.
    pub fn is_behind(&self) -> bool {
        self.shared.pool.newest_index() > self.shared.maps.borrow().index
    }

    pub(crate) fn poll_map(&self, gap: Duration, suspect: NodeId) {
        if let Some(follower) = &self.shared.follower {
            follower.poll(gap, suspect);
        }
    }

    /// Waits between attempts, until `resume` or a map newer than `index`.
    pub(crate) async fn pause(&self, index: u64, resume: Instant) {
        self.poll_map(if self.is_behind() { POLL_BEHIND_EVERY } else { POLL_EVERY }, NodeId::ANY);
        self.await_newer_map(index, resume).await;
    }

    pub(crate) async fn await_newer_map(&self, index: u64, deadline: Instant) {
        let mut maps = self.shared.maps.clone();
        let newer = async { maps.wait_for(|map| map.index > index).await.is_ok() };
        // A node that is stopping sends no more maps.
        if timeout_at(deadline, newer).await == Ok(false) {
            sleep_until(deadline).await;
        }
    }
}

fn pick(map: &Arc<ClusterMap>, route: Route, failed: NodeId) -> Result<NodeId> {
    match route {
        Route::Primary(at) => Ok(map.primary(at)?.id),
        Route::Node(node) if map.is_up(node) => Ok(node),
        Route::Node(node) => Err(Error::unavailable(format!("node {} is down; start it", map.name_of(node)))),
        Route::Rather(node) if node != failed && map.is_up(node) => Ok(node),
        Route::Any | Route::Rather(_) => {
            let members = map.members.values();
            let best =
                members.min_by_key(|member| (!member.up, member.id == failed, member.draining, fastrand::u32(..)));
            best.map(|member| member.id).ok_or_else(|| Error::transient("the cluster has no nodes yet; start them"))
        }
    }
}

/// Adds the partition to an error that is about reaching it, unless the node has named it.
fn name_partition(error: Error, map: &ClusterMap, route: Route) -> Error {
    match route {
        Route::Primary(at) if error.retry() == Retry::Soon && !error.message().contains(&map.describe(at)) => {
            error.context(map.describe(at))
        }
        _ => error,
    }
}
