//! A partition's part in a commit: it binds the transaction, checks its changes, and logs its entries.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use wasmgrid_model::{
    Change, Commit, EntryKind, Error, Locks, PartitionId, Preparation, Result, Stamp, TransactionId, WriteId,
    affinity_hash,
};
use wasmgrid_net::message::{Share, Ticket};
use wasmgrid_store::{DAWN, Partition, Snapshot};

use super::{Participant, Staged};
use crate::replication::Replication;
use crate::replication::defaults::lacks_defaults;
use crate::replication::driver::{Driven, LocalCopy};
use crate::replication::expiry::removals;
use crate::replication::replica::{Broken, Chore, Refusal, Write};

/// The commits that one entry forgets.
const FORGOTTEN_MAX: usize = 1 << 16;

/// How a request to commit begins.
pub enum Binding<'a> {
    /// It was committed before, with this answer.
    Done(Vec<u8>),
    /// It can commit in this partition.
    Bound(Box<Bound<'a>>),
    /// It never will.
    Failed(Error),
}

/// A transaction that has all its locks in a partition, and changes that pass their checks. Dropping it before it has
/// an entry rolls it back there.
pub struct Bound<'a> {
    replication: &'a Replication,
    copy: Arc<LocalCopy>,
    store: Arc<Partition>,
    id: TransactionId,
    ticket: Ticket,
    locks: Locks,
    staged: Staged,
    /// Of the rows that it writes and that have expired.
    removals: Vec<Change>,
    rows: u64,
    growth_bytes: u64,
}

impl<'a> Participant<'a> {
    /// The answer to a write that a partition has committed. Ask with the write's keys locked.
    pub async fn recall(self, at: PartitionId, write: &WriteId) -> Result<Option<Vec<u8>>> {
        let now = self.0.clock().wall_micros();
        self.change(at, |driven| driven.replica.state.answers.recall(write, now)).await?.1
    }

    /// Readies a transaction to be prepared or, in its home, to be committed under the id `write`. After an error
    /// nothing is known, and it may be tried again.
    pub async fn bind(
        self,
        id: TransactionId,
        at: PartitionId,
        Share { ticket, changes }: Share,
        write: Option<&WriteId>,
    ) -> Result<Binding<'a>> {
        let copy = self.0.when_serving(at, |copy, _| copy.clone()).await?;
        let (keys, now) = (self.keys_written(at, &changes), self.0.clock().wall_micros());
        // In one go, or a repeat could find neither the answer to the first request nor its locks.
        let bind = |driven: &mut Driven| {
            let replica = &mut driven.replica;
            if !replica.is_serving() {
                return Err(self.0.explain(at, Refusal::NotPrimary));
            }
            if let Some(answer) = write.map_or(Ok(None), |write| replica.state.answers.recall(write, now))? {
                return Ok(Binding::Done(answer));
            }
            if replica.is_committing(id) {
                return Err(self.explain(at, Broken::Busy));
            }
            let bound = keys.and_then(|keys| replica.bind(id, ticket, keys).map_err(|why| self.explain(at, why)));
            let (locks, staged) = match bound {
                Ok(bound) => bound,
                Err(error) => {
                    replica.leave(id);
                    return Ok(Binding::Failed(error));
                }
            };
            let (replication, copy, store) = (self.0, copy.clone(), replica.state.store.clone());
            let (rows, growth_bytes) = (0, 0);
            Ok(Binding::Bound(Box::new(Bound {
                replication,
                copy,
                store,
                id,
                ticket,
                locks,
                staged,
                removals: Vec::new(),
                rows,
                growth_bytes,
            })))
        };
        Ok(match self.change_copy(&copy, bind)?? {
            Binding::Bound(mut bound) => match bound.stage(changes).await.and_then(|()| bound.check()) {
                Ok(()) => Binding::Bound(bound),
                Err(error) => Binding::Failed(error.into_conflict()),
            },
            other => other,
        })
    }

    /// Promises to apply a transaction if `home` commits it, and gives how many rows that will write or remove.
    pub async fn prepare(self, id: TransactionId, at: PartitionId, home: PartitionId, share: Share) -> Result<u64> {
        let mut bound = match self.bind(id, at, share, None).await? {
            Binding::Bound(bound) => bound,
            Binding::Failed(error) => return Err(error),
            Binding::Done(_) => unreachable!("it gave no write id"),
        };
        let (mut locks, changes, rows) = (std::mem::take(&mut bound.locks), bound.take_changes(), bound.rows);
        // A lock on the whole partition is logged as a shared one, so readers and a successor need the keys written.
        if locks.scanned {
            locks.exclusive.extend(written_hashes(&bound.store.snapshot(), &changes));
            locks.exclusive.sort_unstable();
            locks.exclusive.dedup();
        }
        bound.log(EntryKind::Prepare(Arc::new(Preparation { id, home, locks, changes })), None).await.map(|_| rows)
    }

    /// Applies or drops a prepared transaction, and frees its locks. Harmless to repeat.
    pub async fn finish(self, id: TransactionId, at: PartitionId, committed: Option<Stamp>) -> Result<()> {
        let record = Write { kind: EntryKind::Finish { id, committed }, growth_bytes: 0, time: 0 };
        let number = |driven: &mut Driven| {
            let needed = driven.replica.must_finish(id)?;
            Ok(needed.then(|| self.0.number_record(driven, record, None)))
        };
        match self.change(at, number).await?.1.map_err(|broken| self.not_now(at, broken))? {
            Some(numbered) => self.0.await_record(at, numbered).await.map(drop),
            None => Ok(()),
        }
    }

    /// As the home: the stamp of a transaction's commit, or none, after which there never will be one.
    pub async fn outcome(self, id: TransactionId, at: PartitionId) -> Result<Option<Stamp>> {
        self.change(at, |driven| driven.replica.outcome(id)).await?.1.map_err(|broken| self.not_now(at, broken))
    }

    /// Notes that every partition has applied a commit of this home.
    pub fn note_delivered(self, id: TransactionId, at: PartitionId) {
        if let Some(copy) = self.0.copy(at) {
            copy.driven.lock().replica.note_delivered(id);
        }
    }

    /// Forgets the commits that all have applied, and gives what has been left undone since the sweeps before.
    pub fn sweep(self) -> Vec<(TransactionId, PartitionId, Chore)> {
        let mut all = Vec::new();
        for copy in self.busy_copies() {
            self.0.drive(&copy, |driven| {
                let (chores, delivered) = driven.replica.sweep();
                all.extend(chores.into_iter().map(|(id, chore)| (id, copy.at, chore)));
                for ids in delivered.chunks(FORGOTTEN_MAX) {
                    // If it never commits, the next primary delivers them again.
                    let record = Write { kind: EntryKind::Forget(ids.to_vec()), growth_bytes: 0, time: 0 };
                    let _ = self.0.number_record(driven, record, None);
                }
            });
        }
        all
    }

    /// For those who may ask again, whatever has become of the transaction.
    fn not_now(self, at: PartitionId, broken: Broken) -> Error {
        if broken == Broken::Busy { self.explain(at, broken) } else { self.0.explain(at, Refusal::NotPrimary) }
    }
}

impl Bound<'_> {
    /// How many rows it writes or removes in this partition.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// Commits it, now that the `others` have prepared it, and gives the commit's stamp. Their answers have moved this
    /// node's clock up to their own. It fails if that would be above `stamp_max`, and is aborted after any error but
    /// [`OutcomeUnknown`](wasmgrid_model::ErrorKind::OutcomeUnknown).
    pub async fn commit(
        mut self,
        others: Vec<PartitionId>,
        write: WriteId,
        answer: Vec<u8>,
        stamp_max: Option<Stamp>,
    ) -> Result<Stamp> {
        let commit = Commit { id: self.id, others, write, answer, changes: self.take_changes() };
        self.log(EntryKind::Commit(Box::new(commit)), stamp_max).await
    }

    async fn stage(&mut self, last: Vec<Change>) -> Result<()> {
        if !self.store.expires() && !last.iter().any(|change| lacks_defaults(&self.replication.map(), change)) {
            return self.staged.add(last, 0);
        }
        let (staged, committed) = (Mutex::new(self.staged.take()), self.store.snapshot());
        Box::pin(self.replication.stage(last, &staged, &committed)).await?;
        self.staged = staged.into_inner();
        match self.staged.seen {
            Some(seen) => Box::pin(self.find_expired(seen)).await,
            None => Ok(()),
        }
    }

    fn check(&mut self) -> Result<()> {
        self.rows = self.store.check(self.staged.changes())?;
        self.growth_bytes = self.store.growth(self.staged.changes());
        Ok(())
    }

    async fn find_expired(&mut self, seen: i64) -> Result<()> {
        self.replication.pass_for_write(self.copy.at, &self.store, self.staged.changes(), seen).await?;
        self.removals = removals(&self.store, self.staged.changes(), seen);
        self.staged.check_room(&self.removals)?;
        // Now as well as at the end, or a row that is gone could fail the other checks for good.
        let missed = self.copy.driven.lock().replica.check_not_missed(self.staged.changes(), seen);
        missed.map_err(|refusal| self.replication.explain(self.copy.at, refusal))
    }

    fn take_changes(&mut self) -> Vec<Change> {
        let mut changes = self.staged.take_changes();
        changes.splice(..0, self.removals.drain(..));
        changes
    }

    async fn log(mut self, kind: EntryKind, stamp_max: Option<Stamp>) -> Result<Stamp> {
        let (replication, at) = (self.replication, self.copy.at);
        let record = Write { kind, growth_bytes: self.growth_bytes, time: replication.clock().wall_micros() };
        // The entry has its own reservation.
        let seen = self.staged.take().seen.unwrap_or(DAWN);
        let numbered = replication.drive(&self.copy, |driven| match driven.replica.is_bound(self.id, self.ticket) {
            true => {
                driven.replica.check_not_missed(record.kind.changes(), seen)?;
                replication.number_record(driven, record, stamp_max)
            }
            false => Err(Refusal::NotPrimary),
        });
        drop(self);
        replication.await_record(at, numbered).await
    }
}

impl Drop for Bound<'_> {
    fn drop(&mut self) {
        self.replication.drive(&self.copy, |driven| driven.replica.unbind(self.id));
    }
}

fn written_hashes<'a>(rows: &'a Snapshot, changes: &'a [Change]) -> impl Iterator<Item = u64> {
    let keys = changes.iter().filter_map(|change| change.column(rows.cache(change.cache).ok()?.schema.affinity));
    keys.flat_map(|keys| (0..keys.len()).map(|row| affinity_hash(keys.get(row))))
}

type Numbered = Result<(Stamp, oneshot::Receiver<()>), Refusal>;

impl Replication {
    fn number_record(&self, driven: &mut Driven, record: Write, stamp_max: Option<Stamp>) -> Numbered {
        let (turn, stamp) = driven.replica.record(self.clock().now(), record, stamp_max, |node| self.room_of(node))?;
        Ok((stamp, driven.wait(turn)))
    }

    async fn await_record(&self, at: PartitionId, numbered: Numbered) -> Result<Stamp> {
        let (stamp, committed) = numbered.map_err(|refusal| self.explain(at, refusal))?;
        committed.await.map(|()| stamp).map_err(|_| self.outcome_unknown(at))
    }
}
