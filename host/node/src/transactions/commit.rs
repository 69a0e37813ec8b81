//! A commit, as its home runs it: the others prepare, the home logs the decision, and the others finish.

use futures::future::{join_all, try_join_all};
use wasmgrid_cluster::Binding;
use wasmgrid_model::{Error, ErrorKind, PartitionId, Result, Stamp, TransactionId, WriteId};
use wasmgrid_net::message::{Act, Share, TransactionResponse, unexpected};
use wasmgrid_routing::Policy;

use crate::Services;

/// A transaction that has taken its last step.
pub(crate) struct Commit<'a> {
    pub services: &'a Services,
    pub id: TransactionId,
    /// A partition that this node leads.
    pub home: PartitionId,
    pub own: Share,
    pub others: Vec<(PartitionId, Share)>,
    pub write: WriteId,
    /// For a job, the highest stamp at which the replicated caches are as it read them.
    pub stamp_max: Option<Stamp>,
}

impl Commit<'_> {
    /// Gives the answer, which `answer` makes from the rows written, or why the attempt is aborted. Either way it sees
    /// to the locks. After the outer error nothing is known, and it may be asked again.
    pub async fn run(self, answer: impl FnOnce(u64) -> Vec<u8>) -> Result<Result<Vec<u8>>> {
        let Self { services, id, home, own, others, write, stamp_max } = self;
        let partitions: Vec<PartitionId> = others.iter().map(|(at, _)| *at).collect();
        let bound = match services.cluster.transactions().bind(id, home, own, Some(&write)).await? {
            Binding::Bound(bound) => bound,
            Binding::Done(answer) => return Ok(Ok(answer)),
            Binding::Failed(error) => return Ok(Err(abort(services, id, partitions, error))),
        };
        let prepares = others.into_iter().map(|(at, share)| prepare(services, id, (at, share), home));
        let answer = match try_join_all(prepares).await {
            Ok(rows) => answer(bound.rows() + rows.into_iter().sum::<u64>()),
            Err(error) => return Ok(Err(abort(services, id, partitions, error))),
        };
        match bound.commit(partitions.clone(), write, answer.clone(), stamp_max).await {
            Ok(_) if partitions.is_empty() => {}
            Ok(stamp) => {
                let spans_groups = partitions.iter().any(|at| at.group != home.group);
                let delivery = tokio::spawn(deliver(services.clone(), (id, home), stamp, partitions));
                // The caller may next drop the home's cache, and the decision with it.
                if spans_groups {
                    let _ = delivery.await;
                }
            }
            // The others will ask whoever leads the home.
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => return Err(error),
            Err(error) => return Ok(Err(abort(services, id, partitions, error))),
        }
        Ok(Ok(answer))
    }
}

/// Has the others apply a commit. If one cannot, a later sweep tries again.
pub(super) async fn deliver(
    services: Services,
    (id, home): (TransactionId, PartitionId),
    stamp: Stamp,
    others: Vec<PartitionId>,
) {
    let finished = join_all(others.iter().map(|&at| finish(&services, id, at, Some(stamp)))).await;
    let is_dropped = |at: PartitionId| services.cluster.map().group(at.group).is_err();
    if finished.iter().zip(others).all(|(finished, at)| finished.is_ok() || is_dropped(at)) {
        services.cluster.transactions().note_delivered(id, home);
    }
}

async fn prepare(
    services: &Services,
    id: TransactionId,
    (at, share): (PartitionId, Share),
    home: PartitionId,
) -> Result<u64> {
    if services.leads(at) {
        return services.cluster.transactions().prepare(id, at, home, share).await;
    }
    let act = || Act::Prepare { home, share: share.clone() };
    match services.grid.router().transact_once((id, at), Policy::READ, act).await? {
        Some(TransactionResponse::Verdict(verdict)) => verdict,
        _ => Err(unexpected()),
    }
}

async fn finish(services: &Services, id: TransactionId, at: PartitionId, committed: Option<Stamp>) -> Result<()> {
    if services.leads(at) && services.cluster.transactions().finish(id, at, committed).await.is_ok() {
        return Ok(());
    }
    services.grid.router().transact((id, at), Policy::READ, |_| Act::Finish(committed)).await.map(drop)
}

/// Frees the others, who would otherwise find out by asking. Gives the error as the caller should see it.
fn abort(services: &Services, id: TransactionId, others: Vec<PartitionId>, error: Error) -> Error {
    let services = services.clone();
    tokio::spawn(async move { join_all(others.into_iter().map(|at| finish(&services, id, at, None))).await });
    error.into_conflict()
}
