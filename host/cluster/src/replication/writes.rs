//! A writer's side of a write: it waits for its turn, checks its changes against the rows, and waits for the commit.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use wasmgrid_model::limits::WRITE_BYTES_MAX;
use wasmgrid_model::{
    Change, ChangeKind, ClusterMap, EntryKind, Error, NodeId, PartitionId, Result, Retry, SqlState, Stamp, WriteId,
    affinity_hash,
};
use wasmgrid_net::message::Room;
use wasmgrid_record::{Column, ValueRef};
use wasmgrid_store::{DAWN, Partition, Snapshot};

use super::Replication;
use super::defaults::lacks_defaults;
use super::driver::LocalCopy;
use super::expiry::removals;
use super::puts::ROW_BYTES_MAX as ROW_BYTES_AT_ONCE_MAX;
use super::replica::{Keys, Refusal, TurnId, Write};

const TURN_WAIT_MAX: Duration = Duration::from_secs(5);

/// How a write begins.
pub enum Begun {
    /// It was committed before, with this answer.
    Done(Vec<u8>),
    /// It is new, and no other write can touch its keys until it ends.
    Turn(Turn),
}

/// A write's hold on its keys. Dropping it leaves nothing behind.
pub struct Turn {
    claim: Claim,
    store: Arc<Partition>,
    writer: Writer,
    stamp_max: Option<Stamp>,
    /// The time by which its writer judges which rows have expired.
    seen: i64,
}

/// Whose turn it is.
pub(super) enum Writer {
    Caller(WriteId),
    /// The trigger with this id. Nobody repeats its writes.
    Trigger(u32),
}

impl From<WriteId> for Writer {
    fn from(id: WriteId) -> Self {
        Self::Caller(id)
    }
}

/// A turn that is held or waited for, and is given up when dropped.
struct Claim {
    replication: Replication,
    copy: Arc<LocalCopy>,
    turn: TurnId,
    /// Once its write is numbered, the replica ends the turn.
    numbered: bool,
}

impl Replication {
    /// Applies a change once, and returns how many rows it wrote or removed.
    pub async fn write(&self, number: u32, id: WriteId, change: Change) -> Result<u64> {
        let (at, keys) = {
            let map = self.map();
            let cache = map.cache(change.cache)?;
            let at = PartitionId::new(cache.group, number);
            let cells = check_change(&map, at, &change)?;
            let keys = Keys::of((0..cells.len()).map(|row| affinity_hash(cells.get(row))));
            (at, if change.kind == ChangeKind::Truncate { Keys::All } else { keys })
        };
        let holder = if change.rows.len() == 1 { "a write of one row" } else { "a write of several rows" };
        if change.kind.adds() && change.rows.bytes() > ROW_BYTES_AT_ONCE_MAX {
            Box::pin(self.await_eviction(change.cache)).await;
        }
        match self.take_turn(at, keys, id, holder.into()).await? {
            Begun::Done(answer) => {
                answer.try_into().map(u64::from_le_bytes).map_err(|_| Error::refused("that id belongs to a job"))
            }
            Begun::Turn(mut turn) => {
                turn.look_at(std::slice::from_ref(&change)).await?;
                let changes = turn.complete(change).await?;
                let rows = turn.store.check(&changes)?;
                turn.number(changes, rows.to_le_bytes().into()).await.map(|()| rows)
            }
        }
    }

    /// See [`Cluster::begin`](crate::Cluster::begin).
    pub async fn begin(
        &self,
        at: PartitionId,
        affinity: Option<ValueRef<'_>>,
        id: WriteId,
        holder: &str,
    ) -> Result<Begun> {
        let keys = affinity.map_or(Keys::All, |key| Keys::One(affinity_hash(key)));
        let mut begun = self.take_turn(at, keys, id, Cow::Owned(holder.into())).await?;
        if let Begun::Turn(turn) = &mut begun {
            turn.look_at_all(affinity).await?;
        }
        Ok(begun)
    }

    /// How much more this node can take.
    pub fn room(&self) -> Room {
        let (disk_bytes, delete_bytes) = self.0.disk.room();
        Room { memory_bytes: self.memory().room_for_writes(), disk_bytes, delete_bytes }
    }

    pub(super) async fn take_turn(
        &self,
        at: PartitionId,
        keys: Keys,
        writer: impl Into<Writer>,
        holder: Cow<'static, str>,
    ) -> Result<Begun> {
        let writer = writer.into();
        let copy = self.when_serving(at, |copy, _| copy.clone()).await?;
        let claimed = self.drive(&copy, |driven| {
            driven.replica.claim(keys, holder).map(|(turn, come)| (turn, (!come).then(|| driven.wait(turn))))
        });
        let (turn, wait) = claimed.map_err(|refusal| self.explain(at, refusal))?;
        let claim = Claim { replication: self.clone(), copy, turn, numbered: false };
        if let Some(wait) = wait
            && Box::pin(tokio::time::timeout(TURN_WAIT_MAX, wait)).await.is_err()
        {
            let holder = claim.copy.driven.lock().replica.holder_before(turn).to_owned();
            return Err(Error::unavailable(format!(
                "waited {TURN_WAIT_MAX:?} to write to {}, which is held by {holder}; try again, or see `wasmgrid ps`",
                self.map().describe(at)
            )));
        }
        // Under a lease again, since even a refusal tells the caller something about the rows.
        let (store, answer) = self
            .when_serving(at, |copy, driven| {
                if !Arc::ptr_eq(copy, &claim.copy) || driven.replica.check_turn(turn).is_err() {
                    return Err(self.explain(at, Refusal::NotPrimary));
                }
                let state = &mut driven.replica.state;
                let Writer::Caller(id) = &writer else { return Ok((state.store.clone(), None)) };
                Ok((state.store.clone(), state.answers.recall(id, self.clock().wall_micros())?))
            })
            .await??;
        Ok(answer.map_or_else(|| Begun::Turn(Turn { claim, store, writer, stamp_max: None, seen: DAWN }), Begun::Done))
    }

    pub(super) fn outcome_unknown(&self, at: PartitionId) -> Error {
        Error::unanswered(format!("{} lost its primary or its backups during the write", self.map().describe(at)))
    }

    pub(super) fn room_of(&self, node: NodeId) -> Option<Room> {
        if node == self.id() { Some(self.room()) } else { self.0.membership.tight_room(node) }
    }

    pub(super) fn explain(&self, at: PartitionId, refusal: Refusal) -> Error {
        let map = self.map();
        let partition = map.describe(at);
        let not_now = |cause: &str| Error::transient(format!("{partition} takes no writes now: {cause}"));
        let out_of = |node, lack: &str, fix: &str| {
            Error::unavailable(format!("node `{}` is out of {lack}; {fix}", map.name_of(node)))
        };
        match refusal {
            Refusal::NotPrimary => Error::transient(format!("the primary of {partition} has changed")),
            Refusal::OneCopyLeft => {
                not_now("it has one up-to-date copy left, and a write needs two; start the nodes that are down")
            }
            Refusal::Overtaken => not_now("a replicated cache that the job read may have changed"),
            Refusal::Expired => Error::transient(format!("a row of {partition} expired while it was being written")),
            Refusal::BackupsBehind => not_now("its backups are behind"),
            Refusal::Memory(node) => out_of(
                node,
                "memory for writes",
                "delete rows, write fewer at a time, add nodes, or raise its --max-memory",
            ),
            Refusal::Disk(node) => {
                out_of(node, "disk space for writes", "delete rows, add nodes, or free some of its disk")
            }
            Refusal::DiskForDeletes(node) => {
                out_of(node, "disk space, even for deletes", "drop a cache, or free some of its disk")
                    .with_retry(Retry::Soon)
            }
        }
    }
}

impl Turn {
    /// The rows as the write finds them.
    pub fn snapshot(&self) -> Snapshot {
        self.store.snapshot().at(self.seen)
    }

    /// Judges the rows of one affinity key, or of all, by the time now.
    pub(super) async fn look_at_all(&mut self, affinity: Option<ValueRef<'_>>) -> Result<()> {
        let Claim { replication, copy, .. } = &self.claim;
        self.seen = replication.judge_locked(copy.at, affinity, &self.store).await?.time();
        Ok(())
    }

    /// Judges the rows that these checked changes name, by the time now.
    pub(super) async fn look_at(&mut self, changes: &[Change]) -> Result<()> {
        if self.store.expires() {
            let Claim { replication, copy, .. } = &self.claim;
            self.seen = replication.0.membership.time()?;
            replication.pass_for_write(copy.at, &self.store, changes, self.seen).await?;
        }
        Ok(())
    }

    /// A checked change, with its expiry, and defaults in the rows that are new.
    pub(super) async fn complete(&self, mut change: Change) -> Result<Vec<Change>> {
        let (replication, map) = (&self.claim.replication, self.claim.replication.map());
        replication.add_expiries(&map, std::slice::from_mut(&mut change))?;
        if lacks_defaults(&map, &change) {
            return Box::pin(replication.with_defaults(change, &self.snapshot())).await;
        }
        Ok(vec![change])
    }

    /// Whether a checked change names a row that has expired.
    pub(super) fn meets_expired(&self, change: &Change) -> bool {
        self.snapshot().in_the_way(change).is_some()
    }

    /// The stamp that it would get if it committed now.
    pub fn next_stamp(&self) -> Stamp {
        self.claim.copy.driven.lock().replica.next_stamp()
    }

    /// Has the commit fail, so that it may be retried, if it would get a higher stamp than this.
    pub fn up_to(self, stamp_max: Option<Stamp>) -> Self {
        Self { stamp_max, ..self }
    }

    /// Commits the changes whole, or not at all. A retry of the write will be told `answer`; for a trigger, that is
    /// the keys that it has run for, as cells.
    pub async fn commit(self, mut changes: Vec<Change>, answer: Vec<u8>) -> Result<()> {
        let map = self.claim.replication.map();
        changes.iter().try_for_each(|change| check_change(&map, self.claim.copy.at, change).map(drop))?;
        self.claim.replication.add_expiries(&map, &mut changes)?;
        drop(map);
        if answer.len() + changes.iter().map(|change| change.rows.bytes()).sum::<usize>() > WRITE_BYTES_MAX {
            return Err(Error::refused(format!(
                "the job's writes and result are larger than the limit of {} MiB per partition; write less in one call",
                WRITE_BYTES_MAX >> 20
            )));
        }
        self.store.check(&changes)?;
        self.number(changes, answer).await
    }

    pub(super) fn store(&self) -> &Partition {
        &self.store
    }

    async fn number(self, mut changes: Vec<Change>, answer: Vec<u8>) -> Result<()> {
        let growth_bytes = self.store.growth(&changes);
        changes.splice(..0, removals(&self.store, &changes, self.seen));
        let kind = match &self.writer {
            Writer::Caller(id) => EntryKind::Write { id: id.clone(), answer, changes },
            &Writer::Trigger(trigger) => EntryKind::Triggered { trigger, keys: answer, changes },
        };
        self.number_entry(kind, growth_bytes).await
    }

    pub(super) async fn number_entry(self, kind: EntryKind, growth_bytes: u64) -> Result<()> {
        let Self { mut claim, store, stamp_max, seen, .. } = self;
        let (replication, copy, turn) = (&claim.replication, &claim.copy, claim.turn);
        let clock = replication.clock();
        let write = Write { kind, growth_bytes, time: clock.wall_micros() };
        // A lease that has just run out does no harm here: any new primary makes this epoch unable to commit.
        let numbered = replication.drive(copy, |driven| {
            driven.replica.check_not_missed(write.kind.changes(), seen)?;
            driven
                .replica
                .write(clock.now(), turn, write, stamp_max, |node| replication.room_of(node))
                .map(|()| driven.wait(turn))
        });
        let committed = numbered.map_err(|refusal| {
            // Compaction is about to make room. The other copies have the same dead rows as this one.
            let passing = matches!(refusal, Refusal::Memory(_))
                && (replication.evict_for_memory(&store)
                    || replication.0.copies.compacting.load(Relaxed)
                    || store.needs_upkeep());
            let error = replication.explain(copy.at, refusal);
            if passing { error.with_retry(Retry::Soon) } else { error }
        })?;
        drop(store);
        claim.numbered = true;
        committed.await.map_err(|_| replication.outcome_unknown(copy.at))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.numbered {
            self.replication.drive(&self.copy, |driven| driven.release(self.turn));
        }
    }
}

/// Refuses a change that is unsound, or not for this partition. Returns its affinity keys.
pub(super) fn check_change<'a>(map: &ClusterMap, at: PartitionId, change: &'a Change) -> Result<&'a Column> {
    let (cache, group) = (map.cache(change.cache)?, map.group(at.group)?);
    if cache.group != at.group {
        return Err(Error::refused(format!("`{}` is not colocated with `{}`", cache.name, group.name)));
    }
    if change.kind == ChangeKind::Truncate && !cache.triggers.is_empty() {
        let message =
            format!("`{}` has a trigger, which a truncation would pass by; delete the rows, or drop it", cache.name);
        return Err(Error::refused(message).with_state(SqlState::FEATURE_NOT_SUPPORTED));
    }
    if matches!(change.kind, ChangeKind::Expire | ChangeKind::Evict) {
        return Err(Error::refused("only a node expires or evicts rows; delete them"));
    }
    change.check(cache)?;
    change.check_placed(cache, at.number, group.partition_count())?;
    Ok(change.column(cache.schema.affinity).expect("a checked change has its key"))
}
