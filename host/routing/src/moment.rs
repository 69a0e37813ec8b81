//! Gives all the requests of a read one moment: a snapshot of the whole cluster.
//!
//! The reader has every node that is up keep its old states from now on. The answers carry the nodes' clocks, so the
//! reader's own is then at or above the stamp of every acknowledged write, and that is the snapshot's stamp.
//! They also tell the cluster's time, and the latest of those is the one by which its rows expire.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep};
use wasmgrid_model::{ClusterMap, Error, GroupId, NodeId, Result, Retry, Stamp};
use wasmgrid_net::message::{AsOf, Hold, Response, unexpected};
use wasmgrid_net::{Responses, StreamChoice, Target};

use crate::attempt::Patience;
use crate::tries::Tries;
use crate::{Attempt, Piece, Policy, Router};

/// A reader that lives this long tells the nodes its stamp, so that they keep no states for later ones.
const FIXED_AFTER: Duration = Duration::from_millis(100);
/// After a wrong guess at the stamp, readers ask for it for this long.
const GUESS_PAUSE: Duration = Duration::from_secs(1);
/// The time of a snapshot for which a node had none. It cannot read rows that expire.
const NO_TIME: i64 = i64::MIN;

/// The moment of a router's reads.
pub(crate) struct Moment {
    pub(crate) as_of: AsOf,
    /// The task that has the holds, if they are this reader's.
    keeper: Option<AbortHandle>,
}

/// The calls that keep a snapshot, by node.
type Holds = BTreeMap<NodeId, Responses>;

impl Router {
    /// The moment that its reads should name.
    pub fn as_of(&self) -> AsOf {
        self.moment.as_ref().map_or(AsOf::Now, |moment| moment.as_of)
    }

    /// The same router, for reads at a moment that someone else keeps.
    pub fn reading(&self, as_of: AsOf) -> Self {
        self.with_moment((as_of != AsOf::Now).then_some(Moment { as_of, keeper: None }))
    }

    /// The same router at one snapshot: the one that it has, or else a new one, which takes a round trip.
    /// The nodes keep it until the last clone is dropped.
    pub async fn at_snapshot(&self) -> Result<Self> {
        if self.moment.is_some() {
            return Ok(self.clone());
        }
        let ((stamp, time, open), router) = (self.open_holds().await?, self.clone());
        Ok(self.kept_by(AsOf::At(stamp, time), async move {
            sleep(FIXED_AFTER).await;
            router.fix_holds(Hold::At(stamp), open).await
        }))
    }

    /// The same router at a new snapshot, for a reader that will come back to it. That takes two round trips, after
    /// which no write joins the snapshot, whoever makes it.
    pub async fn at_lasting_snapshot(&self) -> Result<Self> {
        let (stamp, time, open) = self.open_holds().await?;
        let fixed = self.fix_holds(Hold::Lasting(stamp), open).await;
        Ok(self.kept_by(AsOf::At(stamp, time), std::future::ready(fixed)))
    }

    /// Runs a read that hands nothing on until it is done, at one snapshot, and at another if that one is lost.
    pub async fn at_one_moment<T, F>(&self, mut read: impl FnMut(Self) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        if self.moment.is_some() {
            return read(self.clone()).await;
        }
        // A node hears from the others all the time. Unless other readers make it tick, its clock is as high as theirs.
        if let Some(time) = &self.shared.time
            && self.shared.guess_from.lock().is_none_or(|from| from <= Instant::now())
        {
            let guess = AsOf::Latest(self.pool().logical_clock().now(), time().unwrap_or(NO_TIME));
            match read(self.reading(guess)).await {
                Err(error) if error.retry() == Retry::Anew => {
                    *self.shared.guess_from.lock() = Some(Instant::now() + GUESS_PAUSE);
                }
                outcome => return outcome,
            }
        }
        let mut tries = None;
        loop {
            match read(self.at_snapshot().await?).await {
                Err(error) => self.start_over(&mut tries, error).await?,
                outcome => return outcome,
            }
        }
    }

    /// As [`Router::fan_out`], for a read that must see all its partitions at one moment. Each request must name
    /// [`Attempt::as_of`]. If the snapshot is lost before anything has been yielded, it starts over.
    pub fn fan_out_at_once<T, S, F>(
        &self,
        group: GroupId,
        partitions: impl IntoIterator<Item = u32>,
        policy: Policy,
        attempt: F,
    ) -> BoxStream<'static, Result<T>>
    where
        T: Send + 'static,
        S: Stream<Item = Result<Piece<T>>> + Send + 'static,
        F: FnMut(Attempt, Vec<u32>) -> S + Clone + Send + 'static,
    {
        let (router, partitions) = (self.clone(), Vec::from_iter(partitions));
        if policy.writes || self.moment.is_some() || partitions.len() <= 1 {
            return self.fan_out(group, partitions, policy, attempt);
        }
        let started = async move {
            let mut tries = None;
            loop {
                let at = router.at_snapshot().await?;
                let mut values = at.fan_out(group, partitions.clone(), policy, attempt.clone());
                match values.try_next().await {
                    Ok(first) => return Ok::<_, Error>(stream::iter(first.map(Ok)).chain(values)),
                    Err(error) => router.start_over(&mut tries, error).await?,
                }
            }
        };
        stream::once(started).try_flatten().boxed()
    }

    /// Pauses if a read that failed has only lost its snapshot, and may go on trying. Otherwise gives the error back.
    async fn start_over(&self, tries: &mut Option<Tries>, error: Error) -> Result<()> {
        if error.retry() != Retry::Anew {
            return Err(error);
        }
        let resume = self.after_failure(tries.get_or_insert_with(|| self.tries(Policy::READ)), error)?;
        self.pause(self.map().index, resume).await;
        Ok(())
    }

    async fn open_holds(&self) -> Result<(Stamp, i64, Holds)> {
        let (mut holds, mut tries) = (Holds::new(), self.tries(Policy::READ));
        let (mut limit, mut latest) = (self.timeout(), Some(NO_TIME));
        loop {
            let map = self.map();
            let unasked = map.members.values().filter(|member| member.up && !holds.contains_key(&member.id));
            let asked = join_all(unasked.map(|member| self.hold(&map, member.id, Hold::FromNow, limit))).await;
            let mut failure = None;
            for answer in asked {
                match answer {
                    Ok((node, call, time)) => {
                        holds.insert(node, call);
                        latest = latest.zip(time).map(|(latest, time)| latest.max(time));
                    }
                    Err(error) => failure = failure.or(Some(error)),
                }
            }
            let stamp = self.pool().logical_clock().now();
            let error = match failure {
                Some(error) => error,
                None if stamp.map_index <= map.index => {
                    // So the reader's own later writes are not in it.
                    self.pool().logical_clock().pass(stamp);
                    return Ok((stamp, latest.unwrap_or(NO_TIME), holds));
                }
                // That map may have nodes that were not asked.
                None if self.refresh().await?.index >= stamp.map_index => continue,
                None => Error::transient("the map is behind the rest of the cluster; check `wasmgrid status`"),
            };
            let resume =
                self.after_failure(&mut tries, error).map_err(|error| error.context("cannot take a snapshot"))?;
            self.pause(map.index, resume).await;
            limit = tries.patience(Instant::now());
        }
    }

    /// Swaps each open hold for one on a single snapshot. A node that does not answer has lost its hold either way.
    async fn fix_holds(&self, hold: Hold, open: Holds) -> Holds {
        let map = &self.map();
        let fix = |(node, open)| async move {
            let fixed = self.hold(map, node, hold, self.timeout()).await;
            (node, fixed.map_or(open, |(_, call, _)| call))
        };
        join_all(open.into_iter().filter(|(node, _)| map.is_up(*node)).map(fix)).await.into_iter().collect()
    }

    async fn hold(
        &self,
        map: &ClusterMap,
        node: NodeId,
        hold: Hold,
        limit: Duration,
    ) -> Result<(NodeId, Responses, Option<i64>)> {
        let ask = async {
            let target = Target::member(&map.members[&node], map.index);
            let mut call = self.pool().open(target, hold, StreamChoice::Shared).await?;
            let Some(Response::Time(time)) = call.next().await? else { return Err(unexpected()) };
            Ok((node, call, time))
        };
        self.watch(map, node, Patience::new(limit, Duration::ZERO), ask).await
    }

    fn kept_by(&self, as_of: AsOf, holds: impl Future<Output = Holds> + Send + 'static) -> Self {
        let keeper = tokio::spawn(async move {
            let _holds = holds.await;
            std::future::pending::<()>().await;
        });
        self.with_moment(Some(Moment { as_of, keeper: Some(keeper.abort_handle()) }))
    }

    fn with_moment(&self, moment: Option<Moment>) -> Self {
        let mut router = self.clone();
        router.moment = moment.map(Arc::new);
        router
    }
}

impl Drop for Moment {
    fn drop(&mut self) {
        self.keeper.iter().for_each(AbortHandle::abort);
    }
}
