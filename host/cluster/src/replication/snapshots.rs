//! Reads this node's partitions, and its copies of replicated caches, as they are in one snapshot of the cluster.

use std::time::Duration;

use futures::future::try_join_all;
use tokio::time::{Instant, sleep, timeout};
use wasmgrid_model::{Error, GroupId, PartitionId, Result, Retry, Stamp, affinity_hash};
use wasmgrid_net::message::{AsOf, Hold, PeerRequest, PeerResponse, Response, unexpected};
use wasmgrid_net::{Reply, Target};
use wasmgrid_record::ValueRef;
use wasmgrid_store::{DAWN, Snapshot};

use super::driver::Driven;
use super::holds::View;
use super::reads::{POLL_INTERVAL_MAX, Patience, SERVICE_WAIT_MAX, WRITER_WAIT_MAX};
use super::{Participant, Replication};
use crate::peer::ask;

/// How long a snapshot is kept.
const AGE_MAX: Duration = Duration::from_secs(24 * 3600);
/// A reader learns its stamp as soon as the last node has answered, or has been marked down.
const OPEN_AGE_MAX: Duration = Duration::from_secs(30);
/// Long enough for the replicated cache's primary to fail over.
const REPLICATED_WAIT_MAX: Duration = Duration::from_secs(5);
/// How far the clock may move while a writer runs, before it must ask again whether what it read has changed.
const WRITER_LEAD: u64 = 4096;
/// A writer that is outrun by the leads of others takes a longer one.
const WRITER_DOUBLINGS_MAX: u32 = 8;

/// What a request reads on this node.
#[derive(Clone, Copy, Default)]
pub struct Wanted<'a> {
    /// Partitions of which this node is the primary.
    pub partitions: &'a [PartitionId],
    /// The one affinity key that is read in those, if there is only one.
    pub key: Option<ValueRef<'a>>,
    /// Replicated groups.
    pub replicated: &'a [GroupId],
}

/// The rows of one partition in a snapshot.
#[derive(Clone)]
pub struct Pinned {
    /// The rows.
    pub rows: Snapshot,
    /// Its last entry, and how many prepared transactions are laid over that. A transaction's own rows have none.
    version: Option<((u64, u64), usize)>,
    /// The partition's horizon by then.
    horizon: i64,
}

/// The rows at some stamp, and the stamp of the newest write that may have been acknowledged before they were asked for.
type Found<T> = (Result<T>, Stamp);

impl Pinned {
    /// The number of the last entry in it, unless it is a transaction's own.
    pub(super) fn last_entry(&self) -> Option<u64> {
        self.version.map(|((_, seq), _)| seq)
    }

    /// Whether nothing was written to the partition between the two.
    pub fn is_same(&self, other: &Self) -> bool {
        self.version.is_some() && self.version == other.version
    }
}

impl Replication {
    /// See [`Cluster::pin_as_of`](crate::Cluster::pin_as_of).
    pub async fn pin_as_of(&self, as_of: AsOf, wanted: Wanted<'_>) -> Result<Vec<Pinned>> {
        match as_of {
            AsOf::Now => self.pin_now(wanted).await,
            AsOf::At(stamp, time) => self.pin_at(self.checked(stamp)?, time, wanted).await?.0,
            AsOf::Within(id) => {
                let rows = Box::pin(Participant(self).pin_within(id, wanted)).await?;
                Ok(rows.into_iter().map(|rows| Pinned { horizon: rows.time(), rows, version: None }).collect())
            }
            AsOf::Latest(stamp, time) => {
                let _held = self.0.holds.take(Hold::At(self.checked(stamp)?));
                let is_overtaken = |pinned: &Pinned| pinned.horizon > time && pinned.rows.expires();
                match self.pin_at(stamp, time, wanted).await? {
                    (pinned, newest) if newest <= stamp && !pinned.iter().flatten().any(is_overtaken) => pinned,
                    _ => {
                        Err(Error::unavailable("rows were written as the read began; run it again")
                            .with_retry(Retry::Anew))
                    }
                }
            }
        }
    }

    /// See [`Cluster::pin_for_writer`](crate::Cluster::pin_for_writer).
    pub async fn pin_for_writer(&self, replicated: &[GroupId], attempt: u32) -> Result<(Vec<Pinned>, Stamp)> {
        let mut patience = Patience::new(REPLICATED_WAIT_MAX);
        loop {
            let now = self.logical_clock().now();
            let until = Stamp { counter: now.counter + (WRITER_LEAD << attempt.min(WRITER_DOUBLINGS_MAX)), ..now };
            let told = self.tell_time();
            match self.pin_at(until, told.time.unwrap_or(DAWN), Wanted { replicated, ..Wanted::default() }).await? {
                (Ok(pinned), _) => return Ok((pinned, until)),
                // The clock has leapt past that stamp, as a write to one of these caches makes it.
                (Err(error), _) => patience.wait(error).await?,
            }
        }
    }

    /// Keeps what a reader asks for, for as long as it listens.
    pub async fn serve_hold(self, hold: Hold, reply: Reply) {
        let keep = async {
            // Without a lease it may have restarted, and not yet have heard the time.
            let mut patience = None;
            while !self.0.membership.is_leased() {
                let name = self.0.membership.name();
                let error = Error::transient(format!("node `{name}` cannot reach a majority of the cluster"));
                patience.get_or_insert_with(|| Patience::new(SERVICE_WAIT_MAX)).wait(error).await?;
            }
            let _held = self.0.holds.admit(hold)?;
            let told = self.tell_time();
            reply.send(Response::Time(told.time)).await?;
            // Whatever is removed after a hold on one snapshot is stamped above it.
            let _told = matches!(hold, Hold::FromNow).then_some(told);
            tokio::select! {
                biased;
                () = reply.cancelled() => {}
                () = self.0.stopping.cancelled() => {}
                () = sleep(if matches!(hold, Hold::FromNow) { OPEN_AGE_MAX } else { AGE_MAX }) => {}
            }
            Ok(Response::Done)
        };
        let outcome = keep.await;
        reply.finish(outcome);
    }

    /// Ends the readers' holds, so that a node that has handed its partitions over need not wait for them.
    pub fn end_holds(&self) {
        self.0.stopping.cancel();
    }

    /// See [`Cluster::stopping`](crate::Cluster::stopping).
    pub async fn stopping(&self) {
        self.0.stopping.cancelled().await;
    }

    /// Tells another copy of a replicated cache how far it must get to hold a snapshot.
    pub(super) async fn commit_point(&self, at: PartitionId, stamp: Stamp, time: i64) -> Result<PeerResponse> {
        let newest = self.when_serving(at, |_, driven| driven.replica.promise(stamp)).await?;
        let look = |driven: &mut Driven| {
            let (epoch, seq) = (driven.replica.owners().epoch, driven.replica.committed());
            (PeerResponse::CommitPoint { epoch, seq, newest }, driven.replica.view().may_miss_by(time))
        };
        // Sooner than the other node takes this one for dead.
        let point = || self.when_committed(at, stamp, SERVICE_WAIT_MAX / 2, look);
        match point().await? {
            (answer, false) => Ok(answer),
            (_, true) => {
                Box::pin(self.pass_for_snapshot(at, None, time)).await?;
                Ok(point().await?.0)
            }
        }
    }

    /// Reads at the node's own time, and again at a later one if a write that may be acknowledged turns out to have it.
    async fn pin_now(&self, wanted: Wanted<'_>) -> Result<Vec<Pinned>> {
        if let ([at], []) = (wanted.partitions, wanted.replicated)
            && let Some(view) = self.if_serving(*at, |_, driven| counted(driven).replica.view())
            && view.prepared.is_empty()
            && let Some(rows) = self.judge_at_once(view.rows, wanted.key)
        {
            return Ok(vec![Pinned { horizon: rows.time(), rows, version: Some((view.last, 0)) }]);
        }
        let (held, told) = (self.0.holds.take(Hold::FromNow), self.tell_time());
        // The first reading finds the newest entry of each replicated cache, and the second every transaction that was
        // prepared by then.
        let (mut stamp, mut readings) = (held.stamp(), if wanted.replicated.is_empty() { 2 } else { 3 });
        loop {
            let (pinned, newest) = self.pin_at(stamp, told.time.unwrap_or(DAWN), wanted).await?;
            readings -= 1;
            if newest <= stamp || readings == 0 {
                return pinned;
            }
            stamp = newest;
        }
    }

    async fn pin_at(&self, stamp: Stamp, time: i64, wanted: Wanted<'_>) -> Result<Found<Vec<Pinned>>> {
        let copies = wanted.replicated.iter().map(|&group| self.view_of_copy(PartitionId::new(group, 0), stamp, time));
        let (own, copies) =
            tokio::try_join!(biased; self.views(wanted.partitions, wanted.key, stamp, time), try_join_all(copies))?;
        let keys = wanted.partitions.iter().map(|&at| (at, wanted.key.map(affinity_hash)));
        let keys = keys.chain(wanted.replicated.iter().map(|&group| (PartitionId::new(group, 0), None)));
        let mut newest = own.iter().chain(&copies).map(|(_, newest)| *newest).max().unwrap_or_default();
        let mut pinned = Vec::with_capacity(own.len() + copies.len());
        for ((at, key), (view, _)) in keys.zip(own.into_iter().chain(copies)) {
            let Some(View { rows, prepared, last, renewed, swept }) = view else {
                return Ok((Err(self.not_kept(at)), newest));
            };
            if let Some(cause) = is_out_of_time(&rows, renewed, swept, time) {
                let error = Error::unavailable(format!("{cause} as the read began; run it again"));
                return Ok((Err(error.with_retry(Retry::Anew)), newest));
            }
            let (horizon, mut rows, mut laid) = (rows.time(), rows.at(DAWN), 0);
            // They hold their locks, so they share no row with each other or with a later entry of the view.
            for prepared in prepared.iter().filter(|prepared| key.is_none_or(|key| prepared.writes(key))) {
                let Some(committed) = self.outcome(at, prepared).await? else { continue };
                newest = newest.max(committed);
                if committed <= stamp {
                    (rows, laid) = (rows.overlaid(&prepared.changes), laid + 1);
                }
            }
            pinned.push(Pinned { rows: rows.at(time), version: Some((last, laid)), horizon });
        }
        Ok((Ok(pinned), newest))
    }

    /// Each partition's view if it is kept, and the stamp that it had reached.
    async fn views(
        &self,
        partitions: &[PartitionId],
        key: Option<ValueRef<'_>>,
        stamp: Stamp,
        time: i64,
    ) -> Result<Vec<(Option<View>, Stamp)>> {
        let mut views = self.promised_views(partitions, stamp).await?;
        let mut passes = Vec::new();
        for (&at, (view, _)) in partitions.iter().zip(&mut views) {
            if view.as_ref().is_some_and(|view| view.may_miss_by(time)) {
                passes.push(Box::pin(async move {
                    self.pass_for_snapshot(at, key, time).await?;
                    // By now it knows of every write that has renewed one of its rows in time.
                    *view = self.when_serving(at, |_, driven| driven.replica.view_at(stamp)).await?;
                    Ok::<_, Error>(())
                }));
            }
        }
        try_join_all(passes).await?;
        Ok(views)
    }

    async fn promised_views(&self, partitions: &[PartitionId], stamp: Stamp) -> Result<Vec<(Option<View>, Stamp)>> {
        // All promise before any is waited for, so that the waits overlap.
        let mut promised = Vec::with_capacity(partitions.len());
        let promise = |_: &_, driven: &mut Driven| {
            let replica = &mut counted(driven).replica;
            (replica.promise(stamp), replica.has_committed(stamp).then(|| replica.view_at(stamp)))
        };
        for &at in partitions {
            promised.push(self.when_serving(at, promise).await?);
        }
        let mut views = Vec::with_capacity(partitions.len());
        for (&at, (newest, view)) in partitions.iter().zip(promised) {
            let view = match view {
                Some(view) => view,
                None => self.when_committed(at, stamp, WRITER_WAIT_MAX, |driven| driven.replica.view_at(stamp)).await?,
            };
            views.push((view, newest));
        }
        Ok(views)
    }

    /// The same of this node's copy of a replicated cache, through a failover of its primary.
    async fn view_of_copy(&self, at: PartitionId, stamp: Stamp, time: i64) -> Result<(Option<View>, Stamp)> {
        let mut patience = Patience::new(REPLICATED_WAIT_MAX);
        loop {
            match self.view_at_commit_point(at, stamp, time).await {
                Err(error) if error.retry() == Retry::Soon => patience.wait(Error::transient(error.message())).await?,
                outcome => return outcome,
            }
        }
    }

    async fn view_at_commit_point(&self, at: PartitionId, stamp: Stamp, time: i64) -> Result<(Option<View>, Stamp)> {
        let map = self.map();
        let primary = map.primary(at)?;
        if primary.id == self.id() {
            return Ok(self.views(&[at], None, stamp, time).await?.remove(0));
        }
        let (target, request) = (Target::member(primary, map.index), PeerRequest::CommitPoint(at, stamp, time));
        let answer = ask(&self.0.pool, target, request, SERVICE_WAIT_MAX).await?;
        let Some(PeerResponse::CommitPoint { epoch, seq, newest }) = answer else { return Err(unexpected()) };
        Ok((self.caught_up(at, (epoch, seq), |driven| driven.replica.view_at(stamp))?, newest))
    }

    /// Looks at this node's copy of a replicated cache, once it has applied what its primary has committed.
    pub(super) fn caught_up<T>(
        &self,
        at: PartitionId,
        (epoch, seq): (u64, u64),
        look: impl FnOnce(&mut Driven) -> T,
    ) -> Result<T> {
        let look = |driven: &mut Driven| driven.replica.reach(epoch, seq).then(|| look(counted(driven)));
        self.copy(at).and_then(|copy| self.drive(&copy, look)).ok_or_else(|| {
            let (name, partition) = (self.0.membership.name(), self.map().describe(at));
            Error::transient(format!("node `{name}` is still copying {partition}"))
        })
    }

    /// Looks at a partition that this node leads, once it has committed all of a snapshot.
    async fn when_committed<T>(
        &self,
        at: PartitionId,
        stamp: Stamp,
        limit: Duration,
        look: impl Fn(&mut Driven) -> T,
    ) -> Result<T> {
        let look = |_: &_, driven: &mut Driven| {
            // Again each time, since it may have lost the lead and won it back.
            driven.replica.promise(stamp);
            if driven.replica.has_committed(stamp) { Ok(look(driven)) } else { Err(driven.next_commit()) }
        };
        let deadline = Instant::now() + limit;
        loop {
            match self.when_serving(at, look).await? {
                Ok(seen) => return Ok(seen),
                Err(commit) if Instant::now() < deadline => drop(timeout(POLL_INTERVAL_MAX, commit).await),
                Err(_) => {
                    let partition = self.map().describe(at);
                    return Err(Error::transient(format!("{partition} is waiting for its backups to hold a write")));
                }
            }
        }
    }

    /// A reader's own messages have brought this node's clock as far as any snapshot that it can honestly name.
    fn checked(&self, stamp: Stamp) -> Result<Stamp> {
        if stamp > self.logical_clock().now() {
            return Err(Error::refused("a request names a snapshot that has not been taken"));
        }
        Ok(stamp)
    }

    fn not_kept(&self, at: PartitionId) -> Error {
        let (name, partition) = (self.0.membership.name(), self.map().describe(at));
        let message = format!(
            "node `{name}` does not have {partition} as it was when the read began: the partition is new there, the \
             node ran short of memory, or the snapshot is past its limit of {} hours; start again",
            AGE_MAX.as_secs() / 3600
        );
        Error::unavailable(message).with_retry(Retry::Anew)
    }
}

/// Why a snapshot of this time cannot tell which of these rows have expired.
fn is_out_of_time(rows: &Snapshot, renewed: i64, swept: i64, time: i64) -> Option<&'static str> {
    match time {
        DAWN if rows.expires() => Some("a node had yet to hear the cluster's time"),
        // Its primary did not know of the reader: it lost the hold, or was never asked for one.
        _ if swept > time && rows.expires() => Some("expired rows were swept away"),
        _ => (renewed <= time).then_some("a row was renewed in the moment of its expiry"),
    }
}

fn counted(driven: &mut Driven) -> &mut Driven {
    driven.reads += 1;
    driven
}
