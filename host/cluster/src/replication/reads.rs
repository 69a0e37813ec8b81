//! Pins snapshots that hold every acknowledged write.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use wasmgrid_model::{Error, GroupId, PartitionId, Result, Retry};
use wasmgrid_net::Target;
use wasmgrid_net::message::{PeerRequest, PeerResponse, unexpected};
use wasmgrid_store::Snapshot;

use super::Replication;
use super::driver::{Driven, LocalCopy};
use crate::peer::ask;

/// How long a request waits here for a lease, or for a new primary to settle, before its caller tries again.
const SERVICE_WAIT_MAX: Duration = Duration::from_secs(1);
/// Long enough for the replicated cache's primary to fail over.
const REPLICATED_WAIT_MAX: Duration = Duration::from_secs(5);
const POLL_INTERVAL_MAX: Duration = Duration::from_millis(16);

impl Replication {
    /// A snapshot of a partition, if this node can serve it right now.
    pub fn try_pin(&self, at: PartitionId) -> Option<Snapshot> {
        self.if_serving(at, pin)
    }

    /// A snapshot of a partition of which this node is the primary.
    pub async fn pin(&self, at: PartitionId) -> Result<Snapshot> {
        self.when_serving(at, pin).await
    }

    /// A snapshot of each of these partitions, or an error if this node is not the primary of them all.
    pub async fn pin_all(&self, group: GroupId, partitions: &[u32]) -> Result<Vec<Snapshot>> {
        if partitions.len() > self.map().group(group)?.partitions.len() {
            return Err(Error::refused("a request lists more partitions than its group has"));
        }
        let mut snapshots = Vec::with_capacity(partitions.len());
        for &number in partitions {
            snapshots.push(self.pin(PartitionId::new(group, number)).await?);
        }
        Ok(snapshots)
    }

    /// A snapshot of this node's copy of a replicated cache, with every write acknowledged before now.
    pub async fn pin_replicated(&self, group: GroupId) -> Result<Snapshot> {
        let mut patience = Patience::new(REPLICATED_WAIT_MAX);
        loop {
            match self.pin_at_commit_point(PartitionId::new(group, 0)).await {
                Err(error) if error.retry() == Retry::Soon => patience.wait(Error::transient(error.message())).await?,
                outcome => return outcome,
            }
        }
    }

    async fn pin_at_commit_point(&self, at: PartitionId) -> Result<Snapshot> {
        let map = self.map();
        let primary = map.primary(at)?;
        if primary.id == self.id() {
            return self.pin(at).await;
        }
        let answer =
            ask(&self.0.pool, Target::member(primary, map.index), PeerRequest::CommitPoint(at), SERVICE_WAIT_MAX)
                .await?;
        let Some(PeerResponse::CommitPoint { epoch, seq }) = answer else { return Err(unexpected()) };
        let pinned = self
            .copy(at)
            .and_then(|copy| self.drive(&copy, |driven| driven.replica.reach(epoch, seq).then(|| pin(&copy, driven))));
        pinned.ok_or_else(|| {
            Error::transient(format!("node `{}` is still copying {}", self.0.membership.name(), map.describe(at)))
        })
    }

    pub(super) async fn commit_point(&self, at: PartitionId) -> Result<PeerResponse> {
        self.when_serving(at, |_, driven| PeerResponse::CommitPoint {
            epoch: driven.replica.owners().epoch,
            seq: driven.replica.committed(),
        })
        .await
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

    fn if_serving<T>(&self, at: PartitionId, look: impl Fn(&Arc<LocalCopy>, &mut Driven) -> T) -> Option<T> {
        self.0.membership.under_lease(|| {
            let copy = self.copy(at)?;
            let mut driven = copy.driven.lock();
            driven.replica.is_serving().then(|| look(&copy, &mut driven))
        })
    }
}

fn pin(_: &Arc<LocalCopy>, driven: &mut Driven) -> Snapshot {
    driven.reads += 1;
    driven.replica.state.store.snapshot()
}

/// Paces a wait for something rare that sends no signal.
struct Patience {
    deadline: Instant,
    delay: Duration,
}

impl Patience {
    fn new(limit: Duration) -> Self {
        Self { deadline: Instant::now() + limit, delay: Duration::from_millis(1) }
    }

    /// Sleeps a little, or gives up with `error`.
    async fn wait(&mut self, error: Error) -> Result<()> {
        if Instant::now() >= self.deadline {
            return Err(error);
        }
        sleep(self.delay).await;
        self.delay = (self.delay * 2).min(POLL_INTERVAL_MAX);
        Ok(())
    }
}
