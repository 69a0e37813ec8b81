//! The work beside requests that keeps memory and disk in proportion to the rows: sealing, merging and checkpoints.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::StreamExt;
use tokio::time::{sleep, timeout};
use wasmgrid_model::{PartitionId, Result};

use super::Replication;
use super::driver::LocalCopy;
use crate::storage::Urgency;

const UPKEEP_INTERVAL: Duration = Duration::from_millis(100);
/// A store settles once it has not been written for this long.
const QUIET_TIME: Duration = Duration::from_millis(200);
/// The same while a load reaches the node, which comes back to each partition in turn and would undo the work.
const QUIET_TIME_IN_A_LOAD: Duration = Duration::from_secs(5);
/// The batches of a load that a store takes before they are merged. They are sealed, so nothing else is urgent.
const LOADS_UNMERGED_MAX: u32 = 12;
const CHECKPOINTS_AT_ONCE: usize = 2;
/// A checkpoint holds a segment's bytes, and for rows that are not sealed, those and their segment.
const CHECKPOINT_SEGMENTS: u64 = 3;
const LOG_LOOK_BYTES: u64 = 1 << 20;
/// A copy that has lost half its rows gets a checkpoint, however short the log, if that frees this much.
const SHRUNK_BYTES_MIN: u64 = 32 << 10;
/// The same once its writes have paused. The last checkpoint may have come in the middle of the deletes.
const SHRUNK_AT_REST_BYTES_MIN: u64 = 4 << 10;

impl Replication {
    /// Seals and merges the stores' rows and builds their indexes, one store at a time.
    pub(super) async fn keep_up(self) {
        // When each copy that has yet to settle was last seen written.
        let (mut unsettled, mut loading_until) = (BTreeMap::new(), Duration::ZERO);
        loop {
            // A store compacts sooner when memory is short, which it may become without being written.
            let short = self.memory().room_for_writes() < self.memory().max() / 10;
            if self.memory().room_for_writes() < self.memory().max() / 50 {
                self.0.holds.shed();
            }
            let (mut worked, now) = (false, self.clock().now());
            let written = self.copies_where(|copy| copy.written.swap(false, Relaxed) || short);
            unsettled.extend(written.iter().map(|copy| (copy.at, now)));
            if written.iter().any(|copy| copy.driven.lock().replica.state.loads > 0) {
                loading_until = now + QUIET_TIME;
            }
            let wait = if now < loading_until { QUIET_TIME_IN_A_LOAD } else { QUIET_TIME };
            let quiet = unsettled.extract_if(.., |_, &mut since| now - since >= wait);
            let quiet: Vec<_> = quiet.filter_map(|(at, _)| Some((self.copy(at)?, true))).collect();
            for (copy, settles) in written.into_iter().map(|copy| (copy, short)).chain(quiet) {
                match self.keep_up_copy(&copy, short, settles).await {
                    Ok(compacted) => worked |= compacted,
                    Err(error) => return self.0.membership.fail(error.context("compaction failed")),
                }
            }
            self.0.copies.compacting.store(worked, Relaxed);
            sleep(if worked { UPKEEP_INTERVAL / 20 } else { UPKEEP_INTERVAL }).await;
        }
    }

    pub(super) async fn write_checkpoints(self) {
        let disk = &self.0.disk;
        loop {
            let logged = disk.last_ticket();
            // A full disk has room kept for one.
            let at_once = if disk.is_nearly_full() { 1 } else { CHECKPOINTS_AT_ONCE };
            futures::stream::iter(disk.due_checkpoints()).for_each_concurrent(at_once, |at| self.checkpoint(at)).await;
            // Under a load the log can double its limit within one interval, so growth cuts the wait short.
            let mut synced = disk.synced();
            let grown = async { drop(synced.wait_for(|&synced| synced > logged + LOG_LOOK_BYTES).await) };
            let _ = timeout(UPKEEP_INTERVAL, grown).await;
        }
    }

    /// Says whether it compacted anything.
    async fn keep_up_copy(&self, copy: &Arc<LocalCopy>, short: bool, settles: bool) -> Result<bool> {
        let store = {
            let replica = &mut copy.driven.lock().replica;
            if short {
                replica.forget_history();
                replica.count_memory();
            }
            if !settles && (1..LOADS_UNMERGED_MAX).contains(&replica.state.loads) {
                return Ok(false);
            }
            replica.state.loads = 0;
            replica.state.store.clone()
        };
        let (live_bytes, worth) =
            (store.live_bytes(), if settles { SHRUNK_AT_REST_BYTES_MIN } else { SHRUNK_BYTES_MIN });
        if copy.peak_bytes.fetch_max(live_bytes, Relaxed) > 2 * live_bytes + worth {
            copy.peak_bytes.store(live_bytes, Relaxed);
            self.0.disk.hasten_checkpoint(copy.at);
        }
        // Writes may have begun again while the other stores settled.
        let settles = settles && (short || !copy.written.load(Relaxed));
        if !if settles { store.needs_settling() } else { store.needs_upkeep() } {
            return Ok(false);
        }
        self.0.copies.compacting.store(true, Relaxed);
        // Its work is bounded, so there may be more.
        copy.written.store(true, Relaxed);
        let work = move || {
            if settles {
                store.settle();
                return Ok(!store.needs_settling());
            }
            let compacted = store.compact();
            store.upkeep();
            Ok(compacted)
        };
        self.0.env.run(Urgency::Background, work).await
    }

    async fn checkpoint(&self, at: PartitionId) {
        let Some(copy) = self.copy(at) else { return };
        let (store, image) = {
            let state = &copy.driven.lock().replica.state;
            (state.store.clone(), state.image())
        };
        // It is never put off for lack of memory, since the log would then grow without end.
        let (mut buffers, last) = (self.memory().reservation(), image.last);
        buffers.set(
            CHECKPOINT_SEGMENTS * store.bytes().min(store.segment_bytes())
                + 2 * (image.answers.len() + image.transactions.len()) as u64,
        );
        match self.0.disk.write_checkpoints(vec![(at, image)]).await {
            Ok(mut written) => {
                let ticket = {
                    let replica = &copy.driven.lock().replica;
                    if replica.is_retired() || !Arc::ptr_eq(&store, &replica.state.store) {
                        return;
                    }
                    // Entries that cannot commit, say while their partition has one copy, would pin the log for ever.
                    let moved = (replica.state.last == last).then(|| replica.pending());
                    self.0.disk.rebase(written.remove(0), moved)
                };
                if self.0.disk.is_nearly_full() {
                    let _ = self.0.disk.reach(ticket).await;
                }
            }
            Err(error) => {
                drop(buffers);
                tracing::warn!("a checkpoint will be tried again: {error}");
                sleep(10 * UPKEEP_INTERVAL).await;
            }
        }
    }
}
