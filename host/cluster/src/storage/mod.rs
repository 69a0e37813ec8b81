//! A node's folder: one log that all its partitions share, and a checkpoint of each.
//!
//! A copy is its checkpoint and the entries after it. The log also says which checkpoint is current, so a change of
//! checkpoint is atomic, and in order with the entries.

mod answers;
mod checkpoint;
mod database;
mod due;
mod format;
mod identity;
mod kept;
mod ledger;
mod log;
mod module_files;
mod recovery;
mod replay;
mod room;
mod rows;
mod simulated;
mod state;
#[cfg(test)]
pub(crate) mod tests;
mod transactions;
mod volume;
mod writer;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;
use wasmgrid_model::{ClusterMap, Entry, Error, Memory, PartitionId, Result};

pub(crate) use answers::Answers;
pub(crate) use checkpoint::Checkpoint;
use checkpoint::{Stored, file_name};
pub(crate) use database::{Database, rolled_back};
pub(crate) use due::{Due, DueKeys};
pub(crate) use format::{corrupt, describe};
pub use identity::Identity;
pub(crate) use identity::cannot_start;
pub use kept::{Chunk, KeptChange, Stretch, Wake};
pub(crate) use kept::{Log, cap_bytes};
use ledger::Ledger;
use log::{Losses, Write};
pub use module_files::ModuleFiles;
pub(crate) use recovery::{Recovered, Recovery};
use room::Room;
pub use rows::{RowsReader, RowsWriter, StoredRows};
pub use simulated::SimulatedDisk;
pub(crate) use state::{Image, State};
pub(crate) use transactions::{Decision, Prepared, Transactions};
pub(crate) use volume::blocking;
pub use volume::{Folder, Space, Urgency, Volume, VolumeFile};
pub(crate) use writer::unless_stalled;

use crate::Env;

const LOG_FILE: &str = "log";
pub(crate) const RAFT_FILE: &str = "raft";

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
    /// What the queue last showed, for writes to read without its lock.
    last: AtomicU64,
    left_bytes: (AtomicU64, AtomicU64),
    synced: watch::Sender<Ticket>,
    failure: watch::Sender<Option<Error>>,
    /// The number of the last checkpoint begun.
    checkpoints: AtomicU64,
    closing: CancellationToken,
    tasks: TaskTracker,
}

#[derive(Default)]
struct Queue {
    writes: Vec<(Ticket, Write)>,
    /// The checkpoints that `writes` replace.
    obsolete: Vec<Stored>,
    ledger: Ledger,
    /// Whether `writes` may free the start of the log.
    freed: bool,
    room: Room,
}

impl Disk {
    /// Reads the folder back. `map` holds all that this node ever knew to be committed. If `fresh`, the node has
    /// never held a copy, so a missing log is no loss.
    pub async fn open(
        Env { volume, vital, .. }: Env,
        map: &ClusterMap,
        memory: &Memory,
        fresh: bool,
    ) -> Result<(Self, Recovery)> {
        let found = recovery::recover(&volume, map, memory, fresh).await?;
        let shared = Arc::new(Shared {
            volume,
            synced: watch::Sender::new(found.ledger.last),
            last: found.ledger.last.into(),
            left_bytes: Default::default(),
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
        shared.tasks.spawn(vital.guard("writing the log", writer::write_log(shared.clone(), found.log)));
        shared.tasks.spawn(vital.guard("measuring the disk", writer::watch_space(shared.clone())));
        disk.reach(ticket).await?;
        let Losses { damaged, log_lost } = found.losses;
        Ok((disk, Recovery { copies: found.copies, damaged, log_lost }))
    }

    /// Stops reporting the losses that [`Disk::open`] found, once the cluster knows of them.
    pub async fn forget_losses(&self) -> Result<()> {
        self.reach(self.enqueue(|queue| queue.push(Write::Losses(Losses::default()), 0))).await
    }

    /// Logs a copy's next entry, and that those up to `committed` are committed.
    pub fn append(&self, at: PartitionId, entry: Arc<Entry>, committed: u64) -> Ticket {
        let (seq, bytes) = (entry.seq, entry.bytes() as u64);
        self.enqueue(|queue| {
            let ticket = queue.push(Write::Append { at, entry, committed }, bytes);
            queue.ledger.append(at, seq, ticket);
            ticket
        })
    }

    /// Drops a copy's entries after this one. None of them is in its checkpoint.
    pub fn truncate(&self, at: PartitionId, after: u64) -> Ticket {
        self.enqueue(|queue| {
            queue.freed = true;
            queue.ledger.truncate(at, after);
            queue.push(Write::Truncate { at, after }, 0)
        })
    }

    /// Drops a copy.
    pub fn remove(&self, at: PartitionId) -> Ticket {
        self.enqueue(|queue| {
            queue.freed = true;
            queue.obsolete.extend(queue.ledger.remove(at));
            queue.push(Write::Rebase { at, checkpoint: None, later: Some(Vec::new()) }, 0)
        })
    }

    /// Writes checkpoints, in the background. Each has no effect until [`Disk::rebase`]. A failure loses nothing.
    pub async fn write_checkpoints(&self, images: Vec<(PartitionId, Image)>) -> Result<Vec<Checkpoint>> {
        let Shared { volume, checkpoints, queue, .. } = &*self.shared;
        let Some(&(first, _)) = images.first() else { return Ok(Vec::new()) };
        let from = checkpoints.fetch_add(images.len() as u64, Relaxed) + 1;
        let (folder, spare_bytes) = (volume.clone(), queue.lock().room.spare_bytes());
        let write = move || {
            let write = |((at, image), number)| Checkpoint::write(folder.clone(), at, number, image, spare_bytes);
            let written = images.into_iter().zip(from..).map(write).collect::<io::Result<_>>()?;
            folder.sync().map(|()| written)
        };
        let written = blocking(&**volume, Urgency::Background, write).await;
        written.map_err(|error| Error::unavailable(describe(&volume.path(&file_name(first, from)), &error)))
    }

    /// Makes its copy start from this checkpoint. With `later`, those are logged anew as all its entries after that.
    pub fn rebase(&self, checkpoint: Checkpoint, later: Option<Vec<Arc<Entry>>>) -> Ticket {
        let stored @ Stored { at, .. } = checkpoint.keep();
        let bytes = later.iter().flatten().map(|entry| entry.bytes() as u64).sum();
        self.enqueue(|queue| {
            let ticket = queue.push(Write::Rebase { at, checkpoint: Some(stored), later: later.clone() }, bytes);
            if let Some(later) = later {
                queue.ledger.truncate(at, 0);
                later.iter().for_each(|entry| queue.ledger.append(at, entry.seq, ticket));
            }
            queue.freed = true;
            queue.obsolete.extend(queue.ledger.rebase(stored));
            ticket
        })
    }

    /// The last ticket given out.
    pub fn last_ticket(&self) -> Ticket {
        self.shared.last.load(Relaxed)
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

    /// The copies whose checkpoints would free the disk, most urgent first. None while the log is short.
    pub fn due_checkpoints(&self) -> Vec<PartitionId> {
        let Queue { ledger, room, .. } = &mut *self.shared.queue.lock();
        ledger.take_due(room.disk_bytes, room.is_nearly_full(ledger.last))
    }

    /// Makes a copy due a checkpoint, once, because it has far fewer rows than the disk holds of it.
    pub fn hasten_checkpoint(&self, at: PartitionId) {
        self.shared.queue.lock().ledger.hasten(at);
    }

    /// The bytes that writes may still add, and deletes. Checkpoints have room beyond that.
    pub fn room(&self) -> (u64, u64) {
        let (writes, deletes) = &self.shared.left_bytes;
        (writes.load(Relaxed), deletes.load(Relaxed))
    }

    /// The bytes that the checkpoints of new copies may take.
    pub fn room_for_new_copies(&self) -> u64 {
        self.shared.queue.lock().room.for_new_copies()
    }

    /// Whether writes have little room left, or none.
    pub fn is_nearly_full(&self) -> bool {
        let queue = self.shared.queue.lock();
        queue.room.is_nearly_full(queue.ledger.last)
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
        let mut queue = self.shared.queue.lock();
        let (idle, ticket) = (queue.writes.is_empty(), change(&mut queue));
        self.shared.publish(&queue);
        drop(queue);
        if idle {
            self.shared.queued.notify_one();
        }
        ticket
    }
}

impl Shared {
    fn publish(&self, queue: &Queue) {
        let (writes, deletes) = queue.room.left(queue.ledger.last);
        self.last.store(queue.ledger.last, Relaxed);
        self.left_bytes.0.store(writes, Relaxed);
        self.left_bytes.1.store(deletes, Relaxed);
    }

    async fn measure_space(&self) -> io::Result<()> {
        let (volume, written) = (self.volume.clone(), *self.synced.borrow());
        let space = blocking(&*self.volume, Urgency::Now, move || volume.space()).await?;
        let mut queue = self.queue.lock();
        let room = Room::new(space, written, &queue.ledger);
        let before = std::mem::replace(&mut queue.room, room);
        self.publish(&queue);
        // The log's last file may now be too large, and hold nothing that is needed.
        if queue.room.log_file_bytes(written) < before.log_file_bytes(written) {
            self.queued.notify_one();
        }
        Ok(())
    }
}

impl Queue {
    fn push(&mut self, write: Write, bytes: u64) -> Ticket {
        let ticket = self.ledger.issue(bytes);
        self.writes.push((ticket, write));
        ticket
    }
}
