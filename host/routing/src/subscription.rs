//! A call to each primary of a group that has no end, and is made again through moves and failures.
//!
//! An idle one sends nothing. A dead node sends no signal, so the others must end their calls when the members change.

use std::collections::BTreeMap;
use std::future::{pending, poll_fn};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;
use wasmgrid_model::limits::WATCHERS_MAX;
use wasmgrid_model::{ClusterMap, Error, GroupId, NodeId, PartitionId, Result};

use crate::attempt::Patience;
use crate::retry::POLL_EVERY;
use crate::tries::Tries;
use crate::write_ids::Stamp;
use crate::{Attempt, Policy, Router, until_lost};

/// How often the map is asked for when there is no second node to tell of the first one's death.
const POLL_ALONE_EVERY: Duration = Duration::from_secs(1);

/// The calls for all partitions of a group. Each node has at most one, and it must give a first item promptly.
pub struct Subscription<T> {
    router: Router,
    group: GroupId,
    legs: Vec<Leg<T>>,
    /// The partitions that are in no leg.
    waiting: Vec<u32>,
    /// When to send those, unless a map comes first that is newer than the one with this index.
    resume: (Instant, u64),
    /// From the first failure until every partition is served again.
    tries: Option<Tries>,
    _place: OwnedSemaphorePermit,
}

/// What the subscriptions of a router share.
pub(crate) struct Subscriptions {
    places: Arc<Semaphore>,
    first_beat: OnceLock<Instant>,
}

/// One call to one node.
struct Leg<T> {
    node: NodeId,
    map: Arc<ClusterMap>,
    partitions: Vec<u32>,
    items: BoxStream<'static, Result<T>>,
    begun: bool,
    /// Ends once no item can be expected.
    lost: BoxFuture<'static, Error>,
}

impl Router {
    /// A subscription to the `count` partitions of a group. It sends nothing until it is read.
    pub fn subscribe<T>(&self, group: GroupId, count: u32) -> Result<Subscription<T>> {
        let place = self.shared.subscriptions.places.clone().try_acquire_owned().map_err(|_| {
            Error::refused(format!(
                "a connection has at most {WATCHERS_MAX} watchers and near caches; drop some, or connect again for more"
            ))
        })?;
        let (waiting, resume) = ((0..count).collect(), (Instant::now(), 0));
        Ok(Subscription { router: self.clone(), group, legs: Vec::new(), waiting, resume, tries: None, _place: place })
    }

    /// The next of some moments that are `period` apart. All callers get the same, so that one wake serves them all.
    pub fn next_beat(&self, period: Duration) -> Instant {
        let (first, now) = (*self.shared.subscriptions.first_beat.get_or_init(Instant::now), Instant::now());
        now + period - Duration::from_nanos(((now - first).as_nanos() % period.as_nanos()) as u64)
    }
}

impl<T: Send + 'static> Subscription<T> {
    /// The next item from any node. `open` makes a call for some partitions, whose earlier calls will yield no more.
    ///
    /// It fails if some partition goes unserved for the router's time-out. Dropping the future loses nothing.
    pub async fn next(&mut self, mut open: impl FnMut(Attempt, &[u32]) -> BoxStream<'static, Result<T>>) -> Result<T> {
        loop {
            let map = self.router.map();
            if !self.waiting.is_empty() && (Instant::now() >= self.resume.0 || map.index > self.resume.1) {
                self.send_waiting(&map, &mut open).await?;
            }
            let wake = self.look_for_maps();
            let Self { router, legs, .. } = self;
            let (at, item) = tokio::select! {
                biased;
                step = poll_fn(|cx| poll_legs(legs, cx)) => step,
                () = async { router.await_newer_map(map.index, wake.unwrap_or_else(Instant::now)).await }, if wake.is_some() => continue,
            };
            let failure = match item {
                Some(Ok(item)) => {
                    self.note_item(at);
                    return Ok(item);
                }
                Some(Err(error)) => Some(error),
                None => None,
            };
            let leg = self.legs.remove(at);
            self.waiting.extend(leg.partitions);
            match failure {
                Some(error) => self.fail(leg.map.index, error)?,
                None => self.resume.0 = Instant::now(),
            }
        }
    }

    /// Counts the time-out afresh, for a reader that has been away and so has made no attempts.
    pub fn forgive(&mut self) {
        self.tries = None;
    }

    /// Gives each primary one leg for all its partitions, in place of any that it has.
    async fn send_waiting(
        &mut self,
        map: &Arc<ClusterMap>,
        open: &mut impl FnMut(Attempt, &[u32]) -> BoxStream<'static, Result<T>>,
    ) -> Result<()> {
        let (mut shares, mut failure) = (BTreeMap::<NodeId, Vec<u32>>::new(), None);
        for number in std::mem::take(&mut self.waiting) {
            match map.primary(PartitionId::new(self.group, number)) {
                Ok(member) => shares.entry(member.id).or_default().push(number),
                Err(error) => {
                    self.waiting.push(number);
                    failure.get_or_insert(error);
                }
            }
        }
        for (node, mut partitions) in shares {
            partitions.extend(self.legs.extract_if(.., |leg| leg.node == node).flat_map(|leg| leg.partitions));
            let (router, then) = (self.router.clone(), map.clone());
            let items =
                open(Attempt { router: router.clone(), map: map.clone(), node, stamp: Stamp::default() }, &partitions);
            let lost = async move {
                let (patience, never) = (Patience::new(router.timeout(), Duration::ZERO), pending());
                let Err(error) = router.watch::<std::convert::Infallible>(&then, node, patience, never).await;
                error
            };
            self.legs.push(Leg { node, map: map.clone(), partitions, items, begun: false, lost: lost.boxed() });
        }
        match failure {
            Some(error) if !Box::pin(self.router.was_stale(map, &error)).await => self.fail(map.index, error),
            _ => Ok(()),
        }
    }

    /// Asks for a newer map if there is a reason to, and says when to look again.
    fn look_for_maps(&self) -> Option<Instant> {
        let is_failing = !self.waiting.is_empty();
        let gap = match self.router.is_behind() {
            true => POLL_EVERY / 10,
            false if is_failing => POLL_EVERY,
            false if self.legs.len() < 2 => POLL_ALONE_EVERY,
            false => return None,
        };
        self.router.poll_map(gap, NodeId::ANY);
        Some(if is_failing { self.resume.0 } else { Instant::now() + gap.max(POLL_EVERY) })
    }

    fn note_item(&mut self, at: usize) {
        let leg = &mut self.legs[at];
        if !std::mem::replace(&mut leg.begun, true) {
            let (maps, then, node) = (self.router.shared.maps.clone(), leg.map.clone(), leg.node);
            leg.lost = async move { until_lost(maps, &then, [node]).await }.boxed();
            if self.waiting.is_empty() && self.legs.iter().all(|leg| leg.begun) {
                self.tries = None;
            }
        }
        // The others go first next time, so that a busy node starves none.
        self.legs.rotate_left(at + 1);
    }

    fn fail(&mut self, map_index: u64, error: Error) -> Result<()> {
        let tries = self.tries.get_or_insert_with(|| self.router.tries(Policy::READ));
        self.resume = (self.router.after_failure(tries, error)?, map_index);
        Ok(())
    }
}

impl Default for Subscriptions {
    fn default() -> Self {
        Self { places: Arc::new(Semaphore::new(WATCHERS_MAX)), first_beat: OnceLock::new() }
    }
}

/// The first leg that has an item, has ended or is lost.
fn poll_legs<T>(legs: &mut [Leg<T>], cx: &mut Context<'_>) -> Poll<(usize, Option<Result<T>>)> {
    for (at, leg) in legs.iter_mut().enumerate() {
        if let Poll::Ready(item) = leg.items.poll_next_unpin(cx) {
            return Poll::Ready((at, item));
        }
        if let Poll::Ready(error) = leg.lost.poll_unpin(cx) {
            return Poll::Ready((at, Some(Err(error))));
        }
    }
    Poll::Pending
}
