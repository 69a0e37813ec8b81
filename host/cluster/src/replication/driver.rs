//! Carries out what a [`Replica`] asks for.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use wasmgrid_model::PartitionId;

use super::Replication;
use super::puts::Callers;
use super::replica::{Action, Replica, TurnId};
use super::syncs::AfterSync;

/// A copy of a partition on this node.
pub(super) struct LocalCopy {
    pub at: PartitionId,
    /// To change the replica, go through [`Replication::drive`].
    pub driven: Mutex<Driven>,
    /// Whether it needs ticks and steering.
    pub restless: AtomicBool,
    /// Whether its store may need upkeep.
    pub written: AtomicBool,
    /// The most that its live rows were seen to take since it last shrank.
    pub peak_bytes: AtomicU64,
}

/// A replica, with the writers that wait for it.
pub(super) struct Driven {
    pub replica: Replica,
    waiting: HashMap<TurnId, Waiter>,
    /// Dropped at the next commit.
    readers: Vec<oneshot::Sender<()>>,
    pub reads: u64,
}

enum Waiter {
    Task(oneshot::Sender<()>),
    Puts(Callers),
}

impl LocalCopy {
    pub fn new(at: PartitionId, replica: Replica) -> Arc<Self> {
        let driven = Mutex::new(Driven { replica, waiting: HashMap::default(), readers: Vec::new(), reads: 0 });
        Arc::new(Self { at, driven, restless: false.into(), written: true.into(), peak_bytes: 0.into() })
    }
}

impl Driven {
    /// Gets a value when the replica next lets this writer proceed, or an error if it abandons it.
    pub fn wait(&mut self, turn: TurnId) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        self.waiting.insert(turn, Waiter::Task(sender));
        receiver
    }

    /// Has these callers told what becomes of the entry that was numbered in this turn.
    pub fn answer_on_commit(&mut self, turn: TurnId, callers: Callers) {
        self.waiting.insert(turn, Waiter::Puts(callers));
    }

    /// Ends when the replica next commits an entry.
    pub fn next_commit(&mut self) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        // Readers that stop waiting leave theirs behind, for as long as nothing commits.
        if self.readers.len() == self.readers.capacity() {
            self.readers.retain(|reader| !reader.is_closed());
        }
        self.readers.push(sender);
        receiver
    }

    pub fn release(&mut self, turn: TurnId) {
        self.waiting.remove(&turn);
        self.replica.release(turn);
    }
}

impl Replication {
    /// Changes a copy, and does what follows from that before anything else can change it.
    pub(super) fn drive<T>(&self, copy: &Arc<LocalCopy>, change: impl FnOnce(&mut Driven) -> T) -> T {
        let mut outcome = None;
        // A panic may leave the replica half changed, so it ends the node even if a single request caused it.
        self.0.env.vital.run("changing a partition", || outcome = Some(self.drive_unguarded(copy, change)));
        outcome.expect("the node is ending")
    }

    fn drive_unguarded<T>(&self, copy: &Arc<LocalCopy>, change: impl FnOnce(&mut Driven) -> T) -> T {
        let (driven, disk) = (&mut *copy.driven.lock(), &self.0.disk);
        let before = driven.replica.committed();
        let result = change(driven);
        while let Some(action) = driven.replica.poll_action() {
            match action {
                Action::Send(node, append) => self.send_append(node, copy, append),
                Action::Log { entry, committed } => _ = disk.append(copy.at, entry, committed),
                Action::Truncate { after } => _ = disk.truncate(copy.at, after),
                Action::Erase => _ = disk.remove(copy.at),
                Action::Sync { epoch, seq } => {
                    self.after_sync(self.lane_of(copy.at), AfterSync::Stored { copy: copy.clone(), epoch, seq })
                }
                Action::Proceed(turn) => match driven.waiting.remove(&turn) {
                    Some(Waiter::Task(writer)) => _ = writer.send(()),
                    Some(Waiter::Puts(callers)) => callers.answer(),
                    None => {}
                },
                Action::Abandon(turn) => {
                    if let Some(Waiter::Puts(callers)) = driven.waiting.remove(&turn) {
                        callers.fail(&self.outcome_unknown(copy.at));
                    }
                }
            }
        }
        if driven.replica.committed() > before {
            driven.readers.clear();
            copy.written.store(true, Relaxed);
        }
        self.0.membership.reach_time(driven.replica.horizon_ahead());
        driven.replica.count_memory();
        copy.restless.store(driven.replica.is_primary(), Relaxed);
        result
    }
}
