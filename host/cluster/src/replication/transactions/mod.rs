//! A node's part in transactions, for the partitions that it leads. What spans partitions is the caller's work.

mod commit;
mod edits;
mod staged;
mod within;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use wasmgrid_model::limits::{LOCK_WAIT_MAX, TRANSACTION_AGE_MAX, TRANSACTION_SILENCE_MAX, WRITE_BYTES_MAX};
use wasmgrid_model::{Change, ChangeKind, Error, PartitionId, Result, TransactionId, affinity_hash};
use wasmgrid_net::message::{CallId, CallInfo, CallKind, LockedRead, Step, Ticket, Wait};
use wasmgrid_record::{Column, ValueRef};
use wasmgrid_store::{Rows, Snapshot};

pub use self::commit::{Binding, Bound};
pub use self::edits::Editing;
pub(super) use self::staged::Staged;
use super::Replication;
use super::driver::{Driven, LocalCopy};
use super::replica::{Broken, Keys, Listed, Mode, OPEN_MAX, Refusal};
use super::writes::check_change;

/// A node's part in transactions. Each call is about a partition of which the node must be the primary.
#[derive(Clone, Copy)]
pub struct Participant<'a>(pub(crate) &'a Replication);

/// A transaction in a partition, with the locks that it asked for.
struct Locked {
    ticket: Ticket,
    staged: Arc<Mutex<Staged>>,
    committed: Snapshot,
    has_waited: bool,
}

impl Participant<'_> {
    /// Takes a step, and gives the ticket and the rows read. After a failure that is final, the transaction has no
    /// locks here; after any other, nothing has happened.
    pub async fn step(self, id: TransactionId, at: PartitionId, step: Step) -> Result<(Ticket, Vec<Change>)> {
        let Step { ticket, changes, read } = step;
        let written = self.keys_written(at, &changes)?;
        let wanted = read.as_ref().map(|read| self.keys_read(at, read)).transpose()?;
        let ticket = match ticket {
            Some(ticket) => ticket,
            None => self.enter(id, at).await?,
        };
        let step = async {
            if !changes.is_empty() {
                let locked = self.lock(id, at, ticket, (Mode::Exclusive, written)).await?;
                self.0.stage(changes, &locked.staged, &locked.committed).await?;
            }
            match read.zip(wanted) {
                Some((read, wanted)) => {
                    let mut locked = self.lock(id, at, ticket, wanted).await?;
                    match &read {
                        LockedRead::Row { cache, key, .. } => {
                            let affinity = &key.columns[locked.committed.cache(*cache)?.schema.affinity_in_key()];
                            self.judge(at, only(affinity), &mut locked).await?;
                        }
                        LockedRead::Families(keys) => self.judge(at, only(keys), &mut locked).await?,
                        _ => {}
                    }
                    locked.read(read)
                }
                None => Ok(Vec::new()),
            }
        };
        step.await.map(|found| (ticket, found)).map_err(|error| self.give_up(id, at, error))
    }

    /// A first step that locks these affinity keys as for a write, and gives the partition's rows as they are.
    pub async fn pin_keys(self, id: TransactionId, at: PartitionId, keys: &Column) -> Result<(Ticket, Snapshot)> {
        let Locked { ticket, committed, .. } = self.edit((id, at), None, keys).await?.locked;
        Ok((ticket, committed))
    }

    /// Notes that a transaction's caller is still there.
    pub fn keep(self, id: TransactionId, at: PartitionId) {
        if let Some(copy) = self.0.copy(at) {
            copy.driven.lock().replica.keep(self.0.clock().now(), id);
        }
    }

    /// Frees the locks of a transaction that is not committing. With a ticket, it fails if they had a break.
    pub async fn release(self, id: TransactionId, at: PartitionId, ticket: Option<Ticket>) -> Result<()> {
        let held = match ticket {
            Some(ticket) => self.change(at, |driven| driven.replica.working(id, ticket).map(drop)).await?.1,
            None => Ok(()),
        };
        self.leave(id, at);
        held.map_err(|broken| self.explain(at, broken))
    }

    /// The transactions that hold or await locks on this node, once for each partition.
    pub fn list(self) -> Vec<CallInfo> {
        let (now, map) = (self.0.clock().now(), self.0.map());
        let mut calls = Vec::new();
        for copy in self.busy_copies() {
            for Listed { id, age, committing, waits_for } in copy.driven.lock().replica.list_transactions(now) {
                let what = format!("{} in {}", if committing { "committing" } else { "open" }, map.describe(copy.at));
                let (id, kind, elapsed_micros) = (CallId(id.call), CallKind::Transaction, age.as_micros() as u64);
                calls.push(CallInfo { id, kind, what, elapsed_micros, waits_for });
            }
        }
        calls
    }

    /// Rolls a transaction back on this node, unless it is committing. Says whether it did.
    pub fn cancel(self, call: CallId) -> bool {
        let cancel = |copy: &Arc<LocalCopy>| self.0.drive(copy, |driven| driven.replica.cancel(call));
        self.busy_copies().iter().map(cancel).fold(false, |any, cancelled| any | cancelled)
    }

    /// Returns once a transaction has come to wait for a younger one, which only an interactive one makes it do.
    pub async fn until_one_is_spared(self) {
        self.0.0.spared.notified().await;
    }

    /// Which transaction waits for which on this node.
    pub fn waits(self) -> Vec<Wait> {
        let mut waits = Vec::new();
        for copy in self.busy_copies() {
            let pairs = copy.driven.lock().replica.waits();
            waits.extend(pairs.into_iter().map(|(waiter, holder)| Wait { waiter, holder, at: copy.at }));
        }
        waits
    }

    /// Rolls back the youngest transaction of a deadlock in one partition, unless it is committing.
    pub fn break_deadlock(self, id: TransactionId, at: PartitionId) {
        if let Some(copy) = self.0.copy(at) {
            self.0.drive(&copy, |driven| driven.replica.break_deadlock(id));
        }
    }

    async fn enter(self, id: TransactionId, at: PartitionId) -> Result<Ticket> {
        let copy = self.0.when_serving(at, |copy, _| copy.clone()).await?;
        self.0.drive(&copy, |driven| driven.replica.enter(self.0.clock().now(), id)).map_err(|broken| match broken {
            Broken::Gone => self.0.explain(at, Refusal::NotPrimary),
            Broken::Busy => self.explain(at, Broken::Gone),
            broken => self.explain(at, broken),
        })
    }

    async fn lock(self, id: TransactionId, at: PartitionId, ticket: Ticket, wanted: (Mode, Keys)) -> Result<Locked> {
        let (now, (mode, keys)) = (self.0.clock().now(), wanted);
        let ask = |driven: &mut Driven| {
            let (turn, staged) = driven.replica.working(id, ticket)?;
            driven.replica.keep(now, id);
            let (new_keys, held) = driven.replica.lock(turn, mode, keys);
            let committed = if held { Ok(driven.replica.state.store.snapshot()) } else { Err(driven.wait(turn)) };
            driven.reads += 1;
            Ok((turn, staged, new_keys, committed, !held && driven.replica.has_spared(turn)))
        };
        let (copy, asked) = self.change(at, ask).await?;
        let (turn, staged, new_keys, committed, has_spared) = asked.map_err(|broken| self.explain(at, broken))?;
        if has_spared {
            self.0.0.spared.notify_one();
        }
        staged.lock().add(Vec::new(), new_keys)?;
        let wait = match committed {
            Ok(committed) => return Ok(Locked { ticket, staged, committed, has_waited: false }),
            Err(wait) => wait,
        };
        if Box::pin(tokio::time::timeout(LOCK_WAIT_MAX, wait)).await.is_err() {
            let holder = copy.driven.lock().replica.holder_before(turn).to_owned();
            return Err(Error::unavailable(format!(
                "the transaction waited {LOCK_WAIT_MAX:?} for rows of {}, which are held by {holder}; try again, or see \
                 `wasmgrid ps`",
                self.0.map().describe(at)
            )));
        }
        let pin =
            |driven: &mut Driven| driven.replica.working(id, ticket).map(|_| driven.replica.state.store.snapshot());
        let committed = self.change(at, pin).await?.1.map_err(|broken| self.explain(at, broken))?;
        Ok(Locked { ticket, staged, committed, has_waited: true })
    }

    /// Leaves out of the rows that a transaction is about to read, of one affinity key or of any, those that have expired.
    async fn judge(self, at: PartitionId, key: Option<ValueRef<'_>>, locked: &mut Locked) -> Result<()> {
        if locked.committed.expires() {
            let store = self.0.when_serving(at, |_, driven| driven.replica.state.store.clone()).await?;
            locked.committed = self.0.judge_locked(at, key, &store).await?;
            locked.staged.lock().seen.get_or_insert(locked.committed.time());
        }
        Ok(())
    }

    /// Changes a copy, and gives the result only if this node had a lease throughout.
    async fn change<T>(self, at: PartitionId, change: impl FnOnce(&mut Driven) -> T) -> Result<(Arc<LocalCopy>, T)> {
        let copy = self.0.when_serving(at, |copy, _| copy.clone()).await?;
        self.change_copy(&copy, change).map(|result| (copy, result))
    }

    fn change_copy<T>(self, copy: &Arc<LocalCopy>, change: impl FnOnce(&mut Driven) -> T) -> Result<T> {
        self.0.0.membership.under_lease(|| Some(self.0.drive(copy, change))).ok_or_else(|| {
            Error::transient(format!("the primary of {} has lost its lease", self.0.map().describe(copy.at)))
        })
    }

    /// Ends a stay in which a step has failed part way, so that the step must not be repeated.
    fn give_up(self, id: TransactionId, at: PartitionId, error: Error) -> Error {
        self.leave(id, at);
        error.into_conflict()
    }

    fn leave(self, id: TransactionId, at: PartitionId) {
        if let Some(copy) = self.0.copy(at) {
            self.0.drive(&copy, |driven| driven.replica.leave(id));
        }
    }

    /// The copies that may have transactions.
    fn busy_copies(self) -> Vec<Arc<LocalCopy>> {
        self.0.copies_where(|copy| copy.restless.load(Relaxed))
    }

    fn keys_written(self, at: PartitionId, changes: &[Change]) -> Result<Keys> {
        let (map, mut hashes) = (self.0.map(), Vec::new());
        for change in changes {
            let cells = check_change(&map, at, change)?;
            hashes.extend((0..cells.len()).map(|row| affinity_hash(cells.get(row))));
        }
        let empties = changes.iter().any(|change| change.kind == ChangeKind::Truncate);
        Ok(if empties { Keys::All } else { Keys::of(hashes.into_iter()) })
    }

    fn keys_read(self, at: PartitionId, read: &LockedRead) -> Result<(Mode, Keys)> {
        let mode = |exclusive: &bool| if *exclusive { Mode::Exclusive } else { Mode::Shared };
        Ok(match read {
            LockedRead::Row { cache, key, exclusive, .. } => {
                let map = self.0.map();
                let schema = &map.cache(*cache)?.schema;
                schema.check_batch(&schema.key, key)?;
                if key.len() != 1 {
                    return Err(Error::refused("a step reads one row"));
                }
                (mode(exclusive), self.keys_of(at, &key.columns[schema.affinity_in_key()])?)
            }
            LockedRead::Families(keys) => (Mode::Exclusive, self.keys_of(at, keys)?),
            LockedRead::Lock { keys, exclusive } => {
                (mode(exclusive), keys.as_ref().map_or(Keys::All, |hashes| Keys::of(hashes.iter().copied())))
            }
        })
    }

    fn keys_of(self, at: PartitionId, keys: &Column) -> Result<Keys> {
        keys.check()?;
        let map = self.0.map();
        let group = map.group(at.group)?;
        if (0..keys.len()).any(|row| group.locate(keys.get(row)) != at) {
            return Err(Error::refused(format!("a key was sent to {}, where it does not belong", map.describe(at))));
        }
        Ok(Keys::of((0..keys.len()).map(|row| affinity_hash(keys.get(row)))))
    }

    fn explain(self, at: PartitionId, broken: Broken) -> Error {
        let partition = self.0.map().describe(at);
        let conflict = |cause: &str| Error::conflict(format!("the transaction {cause}; run it again"));
        match broken {
            Broken::Wounded => conflict(&format!("lost its locks in {partition} to an older one")),
            Broken::Deadlocked => conflict(&format!("was rolled back to end a deadlock over rows of {partition}")),
            Broken::Outrun => conflict(&format!("wrote rows of {partition} that another was using")),
            Broken::Gone => conflict(&format!(
                "lost its locks in {partition}, whose primary changed or did not hear from it for \
                 {TRANSACTION_SILENCE_MAX:?}"
            )),
            Broken::Busy => Error::transient(format!("the transaction is still at work in {partition}")),
            Broken::TooOld => Error::refused(format!(
                "the transaction was rolled back at the limit of {} minutes; do less in one",
                TRANSACTION_AGE_MAX.as_secs() / 60
            )),
            Broken::Cancelled => Error::job_failed("the transaction was cancelled"),
            Broken::TooMany => Error::unavailable(format!(
                "{partition} already has its limit of {OPEN_MAX} transactions; run fewer at once"
            )),
        }
    }
}

impl Locked {
    fn read(self, read: LockedRead) -> Result<Vec<Change>> {
        match read {
            LockedRead::Row { cache, columns, key, .. } => {
                let (definition, mut staged) = (self.committed.cache(cache)?, self.staged.lock());
                let mut rows = staged.get(&self.committed, definition, &key, &columns)?;
                // The transaction itself may have written an expiry that is past.
                if let Some(column) =
                    definition.expire_column.filter(|_| !rows.is_empty() && !staged.changes().is_empty())
                    && let ValueRef::Timestamp(end) =
                        staged.get(&self.committed, definition, &key, &[column])?.columns[0].get(0)
                    && end.micros() <= self.committed.time()
                {
                    rows.truncate(0);
                }
                Ok(vec![Change { cache, kind: ChangeKind::Put, columns, rows }])
            }
            LockedRead::Families(keys) => families(&self.committed, &keys),
            LockedRead::Lock { .. } => Ok(Vec::new()),
        }
    }
}

/// The one key in a column, unless it has several.
fn only(keys: &Column) -> Option<ValueRef<'_>> {
    (keys.len() == 1).then(|| keys.get(0))
}

/// The rows of these affinity keys, for each cache that has any.
fn families(snapshot: &Snapshot, keys: &Column) -> Result<Vec<Change>> {
    let (mut found, mut bytes) = (Vec::new(), 0);
    for cache in snapshot.caches() {
        let columns = cache.schema.stored();
        let mut rows = cache.schema.batch(&columns)?;
        for key in 0..keys.len() {
            let mut cursor = snapshot.scan(cache.id, &columns, Rows::Affinity(keys.get(key).to_value()))?;
            while cursor.fill(&mut rows, usize::MAX) && bytes + rows.bytes() <= WRITE_BYTES_MAX {}
            if bytes + rows.bytes() > WRITE_BYTES_MAX {
                return Err(Error::refused(format!(
                    "the rows of the job's affinity keys pass the limit of {} MiB per partition; use a transaction in \
                     the client, which reads only the rows that it asks for",
                    WRITE_BYTES_MAX >> 20
                )));
            }
        }
        bytes += rows.bytes();
        found.extend((!rows.is_empty()).then_some(Change { cache: cache.id, kind: ChangeKind::Put, columns, rows }));
    }
    Ok(found)
}
