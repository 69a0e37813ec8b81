//! A node's folder: one log that all its partitions share, and a checkpoint of each.
//!
//! A copy is its checkpoint and the records after it. The log also says which checkpoint is current, so a change of
//! checkpoint is atomic, and in order with the records.

mod answers;
mod checkpoint;
mod database;
mod format;
mod identity;
mod ledger;
mod log;
mod recovery;
mod rows;
mod simulated;
mod state;
#[cfg(test)]
pub(crate) mod tests;
mod volume;
mod writer;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;
use wasmgrid_model::{ClusterMap, Error, Memory, PartitionId, Record, Result};

pub(crate) use answers::Answers;
pub(crate) use checkpoint::Checkpoint;
use checkpoint::{Stored, file_name};
pub(crate) use database::{Database, rolled_back};
pub(crate) use format::{corrupt, describe};
pub use identity::Identity;
pub(crate) use identity::cannot_start;
use ledger::Ledger;
use log::{Losses, Step, Write};
pub(crate) use recovery::{Recovered, Recovery};
pub use rows::{RowsReader, RowsWriter};
pub use simulated::SimulatedDisk;
pub(crate) use state::{Image, State};
pub(crate) use volume::blocking;
pub use volume::{Folder, Space, Urgency, Volume, VolumeFile};
pub(crate) use writer::unless_stalled;

const LOG_FILE: &str = "log";
pub(crate) const RAFT_FILE: &str = "raft";

/// Writes leave a tenth of the disk free, within these bounds, for deletes, Raft and writes already accepted.
const RESERVE_BYTES_MIN: u64 = 4 << 20;
const RESERVE_BYTES_MAX: u64 = 256 << 20;

/// A place in the log. What was given a ticket is durable once [`Disk::synced`] has reached it.
pub(crate) type Ticket = u64;

/// The durable side of a node's copies. Changes never block, and reach the disk in the order of the calls.
#[derive(Clone)]
pub(crate) struct Disk {
    shared: Arc<Shared>,
    _open: Arc<DropGuard>,
}

struct Shared {
    volume: Arc<dyn Volume>,
    queue: Mutex<Queue>,
    queued: Notify,
    synced: watch::Sender<Ticket>,
    failure: watch::Sender<Option<Error>>,
    /// The number of the last checkpoint begun.
    checkpoints: AtomicU64,
    closing: CancellationToken,
    tasks: TaskTracker,
}

#[derive(Default)]
struct Queue {
    writes: Vec<Write>,
    /// The checkpoints that `writes` replace.
    obsolete: Vec<Stored>,
    ledger: Ledger,
    /// Whether `writes` may free the start of the log.
    freed: bool,
    /// For each copy, where its oldest record was after its last checkpoint.
    left_over: BTreeMap<PartitionId, Ticket>,
    /// The ticket at which the disk is full, as last measured.
    full_at: Ticket,
    reserve_bytes: u64,
    disk_bytes: u64,
}

impl Disk {
    /// Reads the folder back. `map` holds all that this node ever knew to be committed. If `fresh`, the node has
    /// never held a copy, so a missing log is no loss.
    pub async fn open(
        volume: Arc<dyn Volume>,
        map: &ClusterMap,
        memory: &Memory,
        fresh: bool,
    ) -> Result<(Self, Recovery)> {
        let found = recovery::recover(&volume, map, memory, fresh).await?;
        let shared = Arc::new(Shared {
            volume,
            synced: watch::Sender::new(found.ledger.last),
            queue: Mutex::new(Queue { ledger: found.ledger, freed: true, ..Queue::default() }),
            queued: Notify::new(),
            failure: watch::Sender::new(None),
            checkpoints: AtomicU64::new(found.checkpoints),
            closing: CancellationToken::new(),
            tasks: TaskTracker::new(),
        });
        shared.measure_space().await.map_err(|error| Error::refused(describe(&shared.volume.path(""), &error)))?;
        let disk = Self { _open: Arc::new(shared.closing.clone().drop_guard()), shared: shared.clone() };
        // Queued first, so that no crash finds a damaged copy removed but its loss unrecorded.
        let mut ticket = disk.enqueue(|queue| queue.push(Write::Losses(found.losses.clone()), 0));
        for at in found.useless {
            ticket = disk.remove(at);
        }
        shared.tasks.spawn(writer::write_log(shared.clone(), found.database));
        shared.tasks.spawn(writer::watch_space(shared.clone()));
        disk.reach(ticket).await?;
        let Losses { damaged, log_lost } = found.losses;
        Ok((disk, Recovery { copies: found.copies, damaged, log_lost }))
    }

    /// Stops reporting the losses that [`Disk::open`] found, once the cluster knows of them.
    pub async fn forget_losses(&self) -> Result<()> {
        self.reach(self.enqueue(|queue| queue.push(Write::Losses(Losses::default()), 0))).await
    }

    /// Logs a copy's next record, and that those up to `committed` are committed.
    pub fn append(&self, at: PartitionId, record: Arc<Record>, committed: u64) -> Ticket {
        let (seq, bytes) = (record.seq, record.bytes() as u64);
        self.enqueue(|queue| {
            let ticket = queue.push(Write::Step(Step::Append { at, committed, record }), bytes);
            queue.ledger.append(at, seq, ticket);
            ticket
        })
    }

    /// Drops a copy's records after this one. None of them is in its checkpoint.
    pub fn truncate(&self, at: PartitionId, after: u64) -> Ticket {
        self.enqueue(|queue| queue.truncate(at, after))
    }

    /// Drops a copy.
    pub fn remove(&self, at: PartitionId) -> Ticket {
        self.enqueue(|queue| {
            queue.truncate(at, 0);
            queue.left_over.remove(&at);
            queue.obsolete.extend(queue.ledger.remove(at));
            queue.push(Write::Checkpoint(at, None), 0)
        })
    }

    /// Writes a checkpoint, in the background. It has no effect until [`Disk::rebase`]. A failure loses nothing.
    pub async fn write_checkpoint(&self, at: PartitionId, image: Image) -> Result<Checkpoint> {
        let Shared { volume, checkpoints, queue, .. } = &*self.shared;
        let number = checkpoints.fetch_add(1, Relaxed) + 1;
        let (folder, spare_bytes) = (volume.clone(), queue.lock().reserve_bytes / 4);
        let write = move || Checkpoint::write(folder, at, number, image, spare_bytes);
        let written = blocking(&**volume, Urgency::Background, write).await;
        written.map_err(|error| Error::unavailable(describe(&volume.path(&file_name(at, number)), &error)))
    }

    /// Makes the copy start from this checkpoint. Its records after that stay only if `keep_later_records`.
    pub fn rebase(&self, at: PartitionId, checkpoint: Checkpoint, keep_later_records: bool) -> Ticket {
        let stored = checkpoint.keep();
        assert_eq!(stored.at, at, "a checkpoint of another partition");
        self.enqueue(|queue| {
            if !keep_later_records {
                queue.truncate(at, 0);
            }
            queue.freed = true;
            queue.obsolete.extend(queue.ledger.rebase(stored));
            queue.carry_if_stuck(at, stored.last.1);
            queue.push(Write::Checkpoint(at, Some(stored)), 0)
        })
    }

    /// The last ticket given out.
    pub fn last_ticket(&self) -> Ticket {
        self.shared.queue.lock().ledger.last
    }

    /// The ticket up to which all is durable.
    pub fn synced(&self) -> watch::Receiver<Ticket> {
        self.shared.synced.subscribe()
    }

    /// Waits until all up to this ticket is durable, or the disk has failed.
    pub async fn reach(&self, ticket: Ticket) -> Result<()> {
        let mut synced = self.synced();
        tokio::select! {
            biased;
            _ = synced.wait_for(|&synced| synced >= ticket) => Ok(()),
            error = self.failed() => Err(error),
        }
    }

    /// The copies whose checkpoints would let the log shrink, most urgent first. None while it is short.
    pub fn due_checkpoints(&self) -> Vec<PartitionId> {
        let queue = self.shared.queue.lock();
        queue.ledger.due(queue.disk_bytes, queue.room() < queue.reserve_bytes / 4)
    }

    /// The bytes that writes may still add. Deletes and checkpoints have room beyond that.
    pub fn room(&self) -> u64 {
        self.shared.queue.lock().room()
    }

    /// Waits for a write to fail or stall. Nothing is synced after that, and the process must end.
    pub async fn failed(&self) -> Error {
        let mut failure = self.shared.failure.subscribe();
        let failed = failure.wait_for(Option::is_some).await.ok().and_then(|error| error.clone());
        failed.expect("the sender lives as long as the disk")
    }

    /// Writes what is queued, and closes the log. Dropping the last clone does the same, without waiting.
    pub async fn close(&self) {
        self.shared.closing.cancel();
        self.shared.tasks.close();
        self.shared.tasks.wait().await;
    }

    fn enqueue(&self, change: impl FnOnce(&mut Queue) -> Ticket) -> Ticket {
        let ticket = change(&mut self.shared.queue.lock());
        self.shared.queued.notify_one();
        ticket
    }
}

impl Shared {
    async fn measure_space(&self) -> io::Result<()> {
        let (volume, written) = (self.volume.clone(), *self.synced.borrow());
        let space = blocking(&*self.volume, Urgency::Now, move || volume.space()).await?;
        let mut queue = self.queue.lock();
        queue.reserve_bytes = (space.total_bytes / 10).clamp(RESERVE_BYTES_MIN, RESERVE_BYTES_MAX);
        queue.disk_bytes = space.total_bytes;
        let kept = queue.reserve_bytes + queue.ledger.largest_checkpoint_bytes();
        // A record takes room in the log, and then again in a checkpoint.
        queue.full_at = written + space.free_bytes.saturating_sub(kept) / 2;
        Ok(())
    }
}

impl Queue {
    fn push(&mut self, write: Write, bytes: u64) -> Ticket {
        self.writes.push(write);
        self.ledger.issue(bytes)
    }

    fn truncate(&mut self, at: PartitionId, after: u64) -> Ticket {
        self.freed = true;
        self.ledger.truncate(at, after);
        self.push(Write::Step(Step::Truncate { at, after }), 0)
    }

    /// Records that cannot commit, say while their partition has one copy, would pin the log for ever. If they
    /// outlast two checkpoints, they move to its end.
    fn carry_if_stuck(&mut self, at: PartitionId, after: u64) {
        let Some(from) = self.ledger.oldest_of(at) else { return };
        if self.left_over.insert(at, from) == Some(from) {
            let ticket = self.push(Write::Carry { at, after, from }, 0);
            self.ledger.moved(at, ticket);
        }
    }

    fn room(&self) -> u64 {
        self.full_at.saturating_sub(self.ledger.last)
    }
}
