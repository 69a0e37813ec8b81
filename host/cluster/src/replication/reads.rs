//! Reads of the latest rows of single keys, and the lease under which all reads are served.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use wasmgrid_model::{Error, PartitionId, Result, Stamp, affinity_hash};
use wasmgrid_net::message::OneGet;
use wasmgrid_record::ValueRef;
use wasmgrid_store::{NEVER, Snapshot};

use super::Replication;
use super::driver::{Driven, LocalCopy};
use crate::storage::Prepared;

/// How long a request waits here for a lease, or for a new primary to settle, before its caller tries again.
pub(super) const SERVICE_WAIT_MAX: Duration = Duration::from_secs(1);
/// How long it waits for a write that is under way. That takes this long only while a node is failing over.
pub(super) const WRITER_WAIT_MAX: Duration = Duration::from_secs(5);
pub(super) const POLL_INTERVAL_MAX: Duration = Duration::from_millis(16);

impl Replication {
    /// See [`Cluster::try_pin_key`](crate::Cluster::try_pin_key). With no key, it is for all.
    pub fn try_pin(&self, at: PartitionId, key: Option<ValueRef<'_>>) -> Option<Snapshot> {
        self.if_serving(at, |_, driven| committing(driven, key).is_empty().then(|| pin(driven))).flatten()
    }

    /// See [`Cluster::try_get`](crate::Cluster::try_get).
    #[inline]
    pub fn try_get(&self, get: OneGet<'_>, row: &mut Vec<u8>) -> bool {
        let now = || self.0.membership.time().unwrap_or(NEVER);
        let read = |rows: Snapshot| rows.get_cells_unless_due(get.cache, get.key, get.columns, row, now).ok()?;
        self.try_pin(get.at, None).and_then(read).is_some()
    }

    /// See [`Cluster::pin_key`](crate::Cluster::pin_key).
    pub async fn pin_key(&self, at: PartitionId, key: Option<ValueRef<'_>>) -> Result<Snapshot> {
        let rows = self.pin_committed(at, key).await?;
        if !rows.expires() {
            return Ok(rows);
        }
        let now = self.0.membership.time()?;
        Box::pin(self.judge((at, key), rows, now, || self.pin_committed(at, key))).await
    }

    /// The same, with the rows that have expired since the partition's horizon.
    pub(super) async fn pin_committed(&self, at: PartitionId, key: Option<ValueRef<'_>>) -> Result<Snapshot> {
        let mut is_first = true;
        loop {
            let look = move |_: &_, driven: &mut Driven| {
                // One that is prepared later cannot have been acknowledged, or seen, before this read began.
                let awaited = if is_first { committing(driven, key) } else { renewing(driven, key) };
                if awaited.is_empty() { Ok(pin(driven)) } else { Err(awaited) }
            };
            match self.when_serving(at, look).await? {
                Ok(rows) => return Ok(rows),
                Err(awaited) => {
                    for prepared in awaited {
                        Box::pin(self.outcome(at, &prepared)).await?;
                    }
                }
            }
            is_first = false;
        }
    }

    /// Waits for the stamp of a prepared transaction's commit, or none if it is aborted.
    pub(super) async fn outcome(&self, at: PartitionId, prepared: &Prepared) -> Result<Option<Stamp>> {
        timeout(WRITER_WAIT_MAX, prepared.outcome()).await.unwrap_or_else(|_| {
            Err(Error::transient(format!(
                "{} is waiting to hear whether a transaction has committed; see `wasmgrid status` for a partition \
                 that is unavailable",
                self.map().describe(at)
            )))
        })
    }

    /// Looks at a copy while this node is its leased primary, waiting briefly if it is about to be.
    pub(super) async fn when_serving<T>(
        &self,
        at: PartitionId,
        look: impl Fn(&Arc<LocalCopy>, &mut Driven) -> T,
    ) -> Result<T> {
        let mut patience = None;
        loop {
            if let Some(seen) = self.if_serving(at, &look) {
                return Ok(seen);
            }
            let (map, name) = (self.map(), self.0.membership.name());
            let partition = map.describe(at);
            if map.primary(at)?.id != self.id() {
                return Err(Error::transient(format!("node `{name}` is no longer the primary of {partition}")));
            }
            let cause = if self.0.membership.is_leased() {
                "is waiting for its backups"
            } else {
                "cannot reach a majority of the cluster"
            };
            let error = Error::transient(format!("{partition} is unavailable: its primary, `{name}`, {cause}"));
            Box::pin(patience.get_or_insert_with(|| Patience::new(SERVICE_WAIT_MAX)).wait(error)).await?;
        }
    }

    pub(super) fn if_serving<T>(&self, at: PartitionId, look: impl Fn(&Arc<LocalCopy>, &mut Driven) -> T) -> Option<T> {
        self.0.membership.under_lease(|| {
            let copy = self.copy(at)?;
            let mut driven = copy.driven.lock();
            driven.replica.is_serving().then(|| look(&copy, &mut driven))
        })
    }
}

/// The prepared transactions that write this affinity key, or with none any.
fn committing(driven: &Driven, key: Option<ValueRef<'_>>) -> Vec<Arc<Prepared>> {
    let transactions = &driven.replica.state.transactions;
    if !transactions.is_any_prepared() {
        return Vec::new();
    }
    let hash = key.map(affinity_hash);
    let writes = |prepared: &&Arc<Prepared>| hash.map_or(!prepared.changes.is_empty(), |hash| prepared.writes(hash));
    transactions.prepared().filter(writes).cloned().collect()
}

/// Those of them that renew a row which the horizon has passed since. It is not gone unless they are aborted.
fn renewing(driven: &Driven, key: Option<ValueRef<'_>>) -> Vec<Arc<Prepared>> {
    let store = &driven.replica.state.store;
    if !store.expires() {
        return Vec::new();
    }
    let (rows, mut prepared) = (store.snapshot(), committing(driven, key));
    prepared.retain(|prepared| rows.first_renewed(&prepared.changes).is_some_and(|expiry| expiry <= rows.time()));
    prepared
}

fn pin(driven: &mut Driven) -> Snapshot {
    driven.reads += 1;
    driven.replica.state.store.snapshot()
}

/// Paces a wait for something rare that sends no signal.
pub(super) struct Patience {
    deadline: Instant,
    delay: Duration,
}

impl Patience {
    pub fn new(limit: Duration) -> Self {
        Self { deadline: Instant::now() + limit, delay: Duration::from_millis(1) }
    }

    /// Sleeps a little, or gives up with `error`.
    pub async fn wait(&mut self, error: Error) -> Result<()> {
        if Instant::now() >= self.deadline {
            return Err(error);
        }
        sleep(self.delay).await;
        self.delay = (self.delay * 2).min(POLL_INTERVAL_MAX);
        Ok(())
    }
}
