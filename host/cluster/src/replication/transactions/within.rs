//! The rows as a transaction sees them, for its queries. Only what it has locked may be read in them.

use futures::future::try_join_all;
use wasmgrid_model::{Change, PartitionId, Result, TransactionId};
use wasmgrid_net::Target;
use wasmgrid_net::message::{PeerRequest, PeerResponse, unexpected};
use wasmgrid_record::ValueRef;
use wasmgrid_store::Snapshot;

use super::{Locked, Participant};
use crate::peer::ask;
use crate::replication::Wanted;
use crate::replication::driver::Driven;
use crate::replication::reads::{SERVICE_WAIT_MAX, WRITER_WAIT_MAX};

impl Participant<'_> {
    /// The wanted partitions and then the wanted replicated caches, with the transaction's changes.
    pub(in crate::replication) async fn pin_within(
        self,
        id: TransactionId,
        wanted: Wanted<'_>,
    ) -> Result<Vec<Snapshot>> {
        let mut rows = Vec::with_capacity(wanted.partitions.len() + wanted.replicated.len());
        for &at in wanted.partitions {
            rows.push(self.led_within(id, at, wanted.key).await?);
        }
        let copies = wanted.replicated.iter().map(|&group| self.copy_within(id, PartitionId::new(group, 0)));
        rows.extend(try_join_all(copies).await?);
        Ok(rows)
    }

    /// Tells another copy of a replicated cache how far it must get, and what to lay over that.
    pub(in crate::replication) async fn serve_staged(self, id: TransactionId, at: PartitionId) -> Result<PeerResponse> {
        self.judge_within(id, at, None).await?;
        let look = |driven: &Driven| (driven.replica.owners().epoch, driven.replica.committed());
        self.staged(id, at, look, |(epoch, seq), changes| PeerResponse::Staged { epoch, seq, changes: changes.into() })
            .await
    }

    async fn led_within(self, id: TransactionId, at: PartitionId, key: Option<ValueRef<'_>>) -> Result<Snapshot> {
        let Locked { committed, staged, .. } = self.judge_within(id, at, key).await?;
        Ok(committed.overlaid(staged.lock().changes()))
    }

    /// A transaction that has its locks in a partition, with the rows there as they are now.
    pub(super) async fn judge_within(
        self,
        id: TransactionId,
        at: PartitionId,
        key: Option<ValueRef<'_>>,
    ) -> Result<Locked> {
        let find = |driven: &mut Driven| {
            driven.reads += 1;
            let ticket = driven.replica.ticket(id)?;
            let (_, staged) = driven.replica.working(id, ticket)?;
            Ok(Locked { ticket, staged, committed: driven.replica.state.store.snapshot(), has_waited: false })
        };
        let mut locked = self.change(at, find).await?.1.map_err(|broken| self.explain(at, broken))?;
        self.judge(at, key, &mut locked).await.map(|()| locked)
    }

    async fn copy_within(self, id: TransactionId, at: PartitionId) -> Result<Snapshot> {
        let map = self.0.map();
        let primary = map.primary(at)?;
        if primary.id == self.0.id() {
            return self.led_within(id, at, None).await;
        }
        let (target, request) = (Target::member(primary, map.index), PeerRequest::Staged(id, at));
        let answer = ask(&self.0.0.pool, target, request, SERVICE_WAIT_MAX + WRITER_WAIT_MAX).await?;
        let Some(PeerResponse::Staged { epoch, seq, changes }) = answer else { return Err(unexpected()) };
        // Later entries change nothing that is locked, unless the locks are lost, and then the commit fails.
        Ok(self.0.caught_up(at, (epoch, seq), |driven| driven.replica.state.store.snapshot())?.overlaid(&changes))
    }

    /// Looks at a partition in which the transaction has its locks, and then, with the copy let go, at its changes.
    async fn staged<T, U>(
        self,
        id: TransactionId,
        at: PartitionId,
        look: impl FnOnce(&Driven) -> T,
        then: impl FnOnce(T, &[Change]) -> U,
    ) -> Result<U> {
        let find = |driven: &mut Driven| {
            driven.reads += 1;
            driven.replica.staged(id).map(|staged| (look(driven), staged))
        };
        let (seen, staged) = self.change(at, find).await?.1.map_err(|broken| self.explain(at, broken))?;
        Ok(then(seen, staged.lock().changes()))
    }
}
