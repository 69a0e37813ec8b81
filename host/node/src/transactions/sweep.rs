//! Settles the transactions that a failure has left half done.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{MissedTickBehavior, interval};
use wasmgrid_cluster::Chore;
use wasmgrid_model::{PartitionId, Result, Stamp, TransactionId};
use wasmgrid_net::message::{Act, TransactionResponse, unexpected};
use wasmgrid_routing::Policy;

use super::commit::deliver;
use crate::Services;

const SWEEP_EVERY: Duration = Duration::from_millis(200);
/// The rest wait for a later sweep.
const CHORES_AT_ONCE: usize = 4096;

/// Runs as long as the node.
pub(crate) async fn sweep(services: Services) {
    let (mut sweeps, mut begun, mut running) = (interval(SWEEP_EVERY), BTreeSet::new(), FuturesUnordered::new());
    sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            Some(done) = running.next() => {
                begun.remove(&done);
            }
            _ = sweeps.tick() => {
                for (id, at, chore) in services.cluster.transactions().sweep() {
                    if begun.len() < CHORES_AT_ONCE && begun.insert((id, at)) {
                        running.push(see_to(&services, id, at, chore));
                    }
                }
            }
        }
    }
}

/// What fails here comes up again.
async fn see_to(services: &Services, id: TransactionId, at: PartitionId, chore: Chore) -> (TransactionId, PartitionId) {
    match chore {
        Chore::Deliver { stamp, others } => deliver(services.clone(), (id, at), stamp, others).await,
        Chore::Ask { home } => {
            if let Ok(committed) = ask(services, id, home).await {
                let _ = services.cluster.transactions().finish(id, at, committed).await;
            }
        }
    }
    (id, at)
}

async fn ask(services: &Services, id: TransactionId, home: PartitionId) -> Result<Option<Stamp>> {
    // The decision has gone with its cache. A home that has lost its copies is waited for, since to abort what it may
    // have committed is a loss that only `cache recover` may accept.
    if services.cluster.map().group(home.group).is_err() {
        return Ok(None);
    }
    match services.grid.router().transact((id, home), Policy::READ, |_| Act::Ask).await? {
        Some(TransactionResponse::Outcome(committed)) => Ok(committed),
        _ => Err(unexpected()),
    }
}
