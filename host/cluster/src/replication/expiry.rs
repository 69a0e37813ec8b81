//! What readers and writers do about rows that expire.
//!
//! There is one rule: nobody misses a row before the partition's horizon has passed it. Whoever is about to, moves the
//! horizon first and waits for that to commit. The store hides the rows, and [`sweeper`](super::sweeper) removes them.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use wasmgrid_model::{CacheDef, Change, ClusterMap, Error, PartitionId, Result};
use wasmgrid_record::ValueRef;
use wasmgrid_store::{DAWN, Partition, Snapshot};

use super::Replication;
use super::driver::Driven;
use super::reads::{POLL_INTERVAL_MAX, WRITER_WAIT_MAX};

/// The times that this node has told readers who have yet to settle on a snapshot, each with how many.
#[derive(Clone, Default)]
pub(super) struct Told(Arc<Mutex<BTreeMap<i64, usize>>>);

/// While it lasts, the rows that expire after its time stay stored, since its reader's snapshot may yet show them.
pub(super) struct Telling {
    told: Told,
    pub time: Option<i64>,
}

impl Replication {
    /// The cluster's time, for a reader that is choosing a snapshot.
    pub(super) fn tell_time(&self) -> Telling {
        let mut times = self.0.told.0.lock();
        let time = self.0.membership.time().ok();
        *times.entry(time.unwrap_or(DAWN)).or_default() += 1;
        Telling { told: self.0.told.clone(), time }
    }

    /// The time up to which expired rows may be removed. No reader is told an earlier one from now on.
    pub(super) fn removable_until(&self, wanted: i64) -> i64 {
        let times = self.0.told.0.lock();
        self.0.membership.reach_time(wanted);
        times.first_key_value().map_or(wanted, |(&told, _)| told.min(wanted))
    }

    /// The latest rows as they are now, if the horizon has passed all that have expired, of one affinity key or of all.
    #[inline]
    pub fn judge_at_once(&self, rows: Snapshot, key: Option<ValueRef<'_>>) -> Option<Snapshot> {
        if !rows.expires() {
            return Some(rows);
        }
        let now = self.0.membership.time().ok()?.max(rows.time());
        rows.last_due(key, now).is_none().then(|| rows.at(now))
    }

    /// The same, once it has. The rows must be the latest, for which `again` may be asked.
    pub(super) async fn judge<F: Future<Output = Result<Snapshot>>>(
        &self,
        (at, key): (PartitionId, Option<ValueRef<'_>>),
        mut rows: Snapshot,
        time: i64,
        again: impl Fn() -> F,
    ) -> Result<Snapshot> {
        // No further than it must, since a time that is wrong would then be there to stay.
        if let Some(last) = rows.last_due(key, time) {
            drop(rows);
            self.pass(at, last).await?;
            rows = again().await?;
        }
        // Rows may have been written meanwhile that have expired already.
        if rows.last_due(key, time).is_some() {
            drop(rows);
            self.pass(at, time).await?;
            rows = again().await?;
        }
        let time = time.max(rows.time());
        Ok(rows.at(time))
    }

    /// The rows of a store now, for one who has locked what it reads in them.
    pub(super) async fn judge_locked(
        &self,
        at: PartitionId,
        key: Option<ValueRef<'_>>,
        store: &Partition,
    ) -> Result<Snapshot> {
        if !store.expires() {
            return Ok(store.snapshot());
        }
        let (rows, now) = (store.snapshot(), self.0.membership.time()?);
        Box::pin(self.judge((at, key), rows, now, || std::future::ready(Ok(store.snapshot())))).await
    }

    /// Moves the horizon past every row that a snapshot of this time misses, and waits for the writes that may have
    /// renewed one.
    pub(super) async fn pass_for_snapshot(&self, at: PartitionId, key: Option<ValueRef<'_>>, time: i64) -> Result<()> {
        self.0.membership.check_reached(time)?;
        let latest = || self.pin_committed(at, key);
        self.judge((at, key), latest().await?, time, latest).await.map(drop)
    }

    /// Moves the horizon past the rows that matter to these checked changes and have expired by `time`. Their keys must
    /// be locked.
    pub(super) async fn pass_for_write(
        &self,
        at: PartitionId,
        store: &Partition,
        changes: &[Change],
        time: i64,
    ) -> Result<()> {
        let rows = store.snapshot();
        let last = |change: &Change| {
            // Whether a parent row may go depends on its children.
            let holds_back = |child: &Arc<CacheDef>| is_expiring_child(child, change);
            if !change.kind.adds() && rows.caches().iter().any(holds_back) {
                return rows.last_due(None, time);
            }
            rows.expiring(change, rows.time() + 1..=time).map(|(_, times)| *times.end())
        };
        let Some(last) = changes.iter().filter_map(last).max() else { return Ok(()) };
        drop(rows);
        Box::pin(self.pass(at, last)).await
    }

    /// Gives changes the expiry that their caches set on a write.
    pub(super) fn add_expiries(&self, map: &ClusterMap, changes: &mut [Change]) -> Result<()> {
        for change in changes {
            let cache = map.cache(change.cache)?;
            if cache.expire_after.is_some() {
                change.add_expiry(cache, self.0.membership.time()?);
            }
        }
        Ok(())
    }

    /// Returns once a partition that this node leads has committed a horizon of at least this time.
    async fn pass(&self, at: PartitionId, until: i64) -> Result<()> {
        let ask = |driven: &mut Driven| {
            driven.replica.move_horizon(self.clock().now(), until, |node| self.room_of(node))?;
            Ok((driven.replica.state.store.horizon() < until).then(|| driven.next_commit()))
        };
        let deadline = Instant::now() + WRITER_WAIT_MAX;
        while Instant::now() < deadline {
            let copy = self.when_serving(at, |copy, _| copy.clone()).await?;
            match self.drive(&copy, ask) {
                Ok(None) => return Ok(()),
                Ok(Some(commit)) => drop(timeout(POLL_INTERVAL_MAX, commit).await),
                Err(refusal) => return Err(self.explain(at, refusal).context("cannot record that rows have expired")),
            }
        }
        let partition = self.map().describe(at);
        Err(Error::transient(format!("{partition} is waiting for its backups to hear that rows have expired")))
    }
}

impl Drop for Telling {
    fn drop(&mut self) {
        let (mut times, time) = (self.told.0.lock(), self.time.unwrap_or(DAWN));
        match times.get_mut(&time) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(times.remove(&time)),
        }
    }
}

/// The removals of the rows that these checked changes name and that had expired by the time `seen`. They go first in
/// the entry, so that no copy need judge for itself.
pub(super) fn removals(store: &Partition, changes: &[Change], seen: i64) -> Vec<Change> {
    if !store.expires() {
        return Vec::new();
    }
    let rows = store.snapshot().at(seen);
    changes.iter().filter_map(|change| rows.in_the_way(change)).collect()
}

fn is_expiring_child(child: &CacheDef, of: &Change) -> bool {
    child.parent == Some(of.cache) && !child.allow_orphans && child.expire_column.is_some()
}
