//! The periodic care of this node's copies: resends, changes of owners, compaction and checkpoints.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::StreamExt;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use wasmgrid_model::PartitionId;

use super::Replication;
use crate::membership::Command;
use crate::membership::PROPOSE_TIME_MAX;
use crate::storage::Urgency;

const TEND_INTERVAL: Duration = Duration::from_millis(50);
/// While a primary that has stopped serving waits for its last writes.
const RESIGN_INTERVAL: Duration = Duration::from_millis(1);
const UPKEEP_INTERVAL: Duration = Duration::from_millis(100);
/// A write that has not committed by then is reported as unknown, and keeps its lock.
const COMMIT_TIME_MAX: Duration = Duration::from_secs(8);
const CHECKPOINTS_AT_ONCE: usize = 2;
const LOG_LOOK_BYTES: u64 = 1 << 20;

impl Replication {
    /// Ticks the primaries, and proposes what they ask for, all in one command.
    pub(super) async fn tend(self) {
        let mut proposal: Option<JoinHandle<()>> = None;
        loop {
            let (now, map) = (self.clock().now(), self.map());
            let may_propose = proposal.as_ref().is_none_or(JoinHandle::is_finished);
            let (mut changes, mut resigning) = (Vec::new(), false);
            for copy in self.copies_where(|copy| copy.restless.load(Relaxed)) {
                self.drive(&copy, |inner| {
                    inner.replica.tick(now);
                    let overdue = inner.numbered.iter_mut().take_while(|write| now > write.since + COMMIT_TIME_MAX);
                    overdue.for_each(|write| write.committed = None);
                });
                if may_propose {
                    let replica = &mut copy.inner.lock().replica;
                    let change = replica.steer(now, &map);
                    // Steering by a map older than the replica's may have missed something.
                    let current = map.assignment(copy.at).is_ok_and(|owners| owners.epoch == replica.owners().epoch);
                    copy.restless.store(change.is_some() || !current || !replica.is_at_rest(), Relaxed);
                    resigning |= change.is_none() && replica.is_resigning();
                    changes.extend(change);
                }
            }
            if !changes.is_empty() {
                let replication = self.clone();
                proposal = Some(tokio::spawn(async move {
                    if replication.0.membership.propose(Command::SetOwners(changes), PROPOSE_TIME_MAX).await.is_ok() {
                        replication.0.copies.stirred.notify_one();
                    }
                }));
            }
            let _ = timeout(if resigning { RESIGN_INTERVAL } else { TEND_INTERVAL }, self.0.copies.stirred.notified())
                .await;
        }
    }

    /// Compacts stores and builds their indexes, one at a time.
    pub(super) async fn keep_up(self) {
        loop {
            // A store compacts sooner when memory is short, which it may become without being written.
            let short = self.memory().room_for_writes() < self.memory().max() / 10;
            let mut worked = false;
            for copy in self.copies_where(|copy| copy.written.swap(false, Relaxed) || short) {
                let store = copy.inner.lock().replica.state.store.clone();
                if store.needs_upkeep() {
                    let upkeep = move || {
                        store.upkeep();
                        Ok(())
                    };
                    if let Err(error) = self.0.env.run(Urgency::Background, upkeep).await {
                        return self.0.membership.fail(error.context("compaction failed"));
                    }
                    copy.written.store(true, Relaxed);
                    worked = true;
                }
            }
            sleep(if worked { UPKEEP_INTERVAL / 20 } else { UPKEEP_INTERVAL }).await;
        }
    }

    pub(super) async fn write_checkpoints(self) {
        loop {
            let logged = self.0.disk.last_ticket();
            let due = futures::stream::iter(self.0.disk.due_checkpoints());
            due.for_each_concurrent(CHECKPOINTS_AT_ONCE, |at| self.checkpoint(at)).await;
            // Under a load the log can double its limit within one interval, so growth cuts the wait short.
            let mut synced = self.0.disk.synced();
            let grown = async { drop(synced.wait_for(|&synced| synced > logged + LOG_LOOK_BYTES).await) };
            let _ = timeout(UPKEEP_INTERVAL, grown).await;
        }
    }

    async fn checkpoint(&self, at: PartitionId) {
        let Some(copy) = self.copy(at) else { return };
        let (store, image) = {
            let state = &copy.inner.lock().replica.state;
            (state.store.clone(), state.image())
        };
        match self.0.disk.write_checkpoint(at, image).await {
            Ok(checkpoint) => {
                let inner = copy.inner.lock();
                if !inner.removed && Arc::ptr_eq(&store, &inner.replica.state.store) {
                    self.0.disk.rebase(at, checkpoint, true);
                }
            }
            Err(error) => {
                tracing::warn!("a checkpoint will be tried again: {error}");
                sleep(10 * UPKEEP_INTERVAL).await;
            }
        }
    }
}
