//! A write at its primary: wait for its turn, check it, number it, and wait for the commit.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use wasmgrid_model::limits::WRITE_BYTES_MAX;
use wasmgrid_model::{Change, ChangeKind, Error, PartitionId, Result, WriteId, affinity_hash};
use wasmgrid_record::ValueRef;
use wasmgrid_store::{Partition, Snapshot};

use super::Replication;
use super::copy::{Copy, Inner, Numbered};
use super::locks::{Claim, Scope};

const TURN_WAIT_MAX: Duration = Duration::from_secs(5);

/// How a write begins.
pub enum Begun {
    /// It was committed before, with this answer.
    Done(Vec<u8>),
    /// It is new, and no other write can touch its scope until it ends.
    Turn(Turn),
}

/// A write's hold on its scope. Dropping it leaves nothing behind.
pub struct Turn {
    held: Held,
    store: Arc<Partition>,
    id: WriteId,
}

/// A claim that is released when dropped, unless a numbered write has taken it over.
struct Held {
    replication: Replication,
    copy: Arc<Copy>,
    reign: u64,
    claim: Option<Claim>,
}

impl Replication {
    /// Applies a change once, and returns how many rows it wrote or removed.
    pub async fn write(&self, number: u32, id: WriteId, change: Change) -> Result<u64> {
        let (at, scope) = {
            let map = self.map();
            let cache = map.cache(change.cache)?;
            let at = PartitionId::new(cache.group, number);
            self.check_change(at, &change)?;
            let only = change.column(cache.schema.affinity).filter(|cells| cells.len() == 1);
            (at, only.map(|cells| affinity_hash(cells.get(0))))
        };
        let holder = Cow::Borrowed(if scope.is_some() { "a write of one row" } else { "a write of several rows" });
        match self.take_turn(at, scope, id, holder).await? {
            Begun::Done(answer) => {
                answer.try_into().map(u64::from_le_bytes).map_err(|_| Error::refused("that id belongs to a job"))
            }
            Begun::Turn(turn) => {
                let changes = vec![change];
                let rows = turn.store.check(&changes)?;
                turn.number(changes, rows.to_le_bytes().into()).await.map(|()| rows)
            }
        }
    }

    /// Waits for the turn to write the rows of one affinity key, or with `None` a whole partition.
    /// Those who wait too long behind it are told `holder`.
    pub async fn begin(
        &self,
        at: PartitionId,
        affinity: Option<ValueRef<'_>>,
        id: WriteId,
        holder: &str,
    ) -> Result<Begun> {
        self.take_turn(at, affinity.map(affinity_hash), id, Cow::Owned(holder.into())).await
    }

    async fn take_turn(&self, at: PartitionId, scope: Scope, id: WriteId, holder: Cow<'static, str>) -> Result<Begun> {
        let copy = self.when_serving(at, |copy, _| copy.clone()).await?;
        let (reign, (claim, wait)) = {
            let mut inner = copy.inner.lock();
            (inner.replica.reign(), inner.locks.claim(scope, holder))
        };
        let held = Held { replication: self.clone(), copy, reign, claim: Some(claim) };
        if let Some(wait) = wait
            && Box::pin(tokio::time::timeout(TURN_WAIT_MAX, wait)).await.is_err()
        {
            let holder = held.copy.inner.lock().locks.holder_before(claim).to_owned();
            return Err(Error::unavailable(format!(
                "waited {TURN_WAIT_MAX:?} to write to {}, which is held by {holder}; try again, or see `wasmgrid ps`",
                self.map().describe(at)
            )));
        }
        // Under a lease again, since even a refusal tells the caller something about the rows.
        let (store, answer) = self
            .when_serving(at, |copy, inner| {
                held.check_reign(copy, inner)?;
                let state = &mut inner.replica.state;
                Ok::<_, Error>((state.store.clone(), state.answers.recall(&id, self.clock().wall_micros())?))
            })
            .await??;
        Ok(answer.map_or_else(|| Begun::Turn(Turn { held, store, id }), Begun::Done))
    }

    fn check_change(&self, at: PartitionId, change: &Change) -> Result<()> {
        let map = self.map();
        let (cache, group) = (map.cache(change.cache)?, map.group(at.group)?);
        if cache.group != at.group {
            return Err(Error::refused(format!("`{}` is not colocated with `{}`", cache.name, group.name)));
        }
        change.check(cache)?;
        change.check_placed(cache, at.number, group.partition_count())
    }
}

impl Turn {
    /// The rows as the write finds them.
    pub fn snapshot(&self) -> Snapshot {
        self.store.snapshot()
    }

    /// Commits the changes whole, or not at all. A retry of the write will be told `answer`.
    pub async fn commit(self, changes: Vec<Change>, answer: Vec<u8>) -> Result<()> {
        changes.iter().try_for_each(|change| self.held.replication.check_change(self.held.copy.at, change))?;
        if answer.len() + changes.iter().map(|change| change.rows.bytes()).sum::<usize>() > WRITE_BYTES_MAX {
            return Err(Error::refused(format!(
                "the job's writes and result are larger than the limit of {} MiB per partition; write less in one call",
                WRITE_BYTES_MAX >> 20
            )));
        }
        self.store.check(&changes)?;
        self.number(changes, answer).await
    }

    async fn number(self, changes: Vec<Change>, answer: Vec<u8>) -> Result<()> {
        let Self { mut held, id, .. } = self;
        let (replication, copy) = (held.replication.clone(), held.copy.clone());
        let added = changes
            .iter()
            .filter(|change| change.kind != ChangeKind::Delete)
            .map(|change| change.rows.bytes() as u64)
            .sum();
        let (sender, committed) = oneshot::channel();
        // A lease that has just run out does no harm here: any new primary makes this epoch unable to commit.
        replication.drive(&copy, |inner| {
            held.check_reign(&copy, inner)?;
            replication.check_writable(copy.at, inner, added)?;
            let (now, time) = (replication.clock().now(), replication.clock().wall_micros());
            let seq = inner.replica.number(now, time, id, answer, changes);
            inner.numbered.extend(held.claim.take().map(|claim| Numbered {
                seq,
                claim,
                since: now,
                committed: Some(sender),
            }));
            Ok::<_, Error>(())
        })?;
        committed.await.map_err(|_| {
            Error::unanswered(format!(
                "{} lost its primary or its backups during the write",
                replication.map().describe(copy.at)
            ))
        })
    }
}

impl Replication {
    fn check_writable(&self, at: PartitionId, inner: &Inner, added_bytes: u64) -> Result<()> {
        let replica = &inner.replica;
        let cause = if !replica.has_quorum() {
            "it has one up-to-date copy left, and a write needs two; start the nodes that are down"
        } else if !replica.has_log_room() {
            "its backups are behind"
        } else {
            return self.check_room(&replica.owners().in_sync, added_bytes, replica.is_durable());
        };
        Err(Error::transient(format!("{} takes no writes now: {cause}", self.map().describe(at))))
    }
}

impl Held {
    fn check_reign(&self, copy: &Arc<Copy>, inner: &Inner) -> Result<()> {
        if Arc::ptr_eq(copy, &self.copy) && inner.replica.reign() == self.reign && inner.replica.is_serving() {
            return Ok(());
        }
        Err(Error::transient(format!("the primary of {} has changed", self.replication.map().describe(copy.at))))
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if let Some(claim) = self.claim {
            self.copy.inner.lock().locks.release(claim);
        }
    }
}
