//! An attempt's part in each partition: its ticket, and the writes that it has not sent yet.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};
use wasmgrid_model::{
    CacheDef, CacheId, Change, Changes, Error, GroupId, PartitionId, Result, TransactionId, affinity_hash,
};
use wasmgrid_net::message::{Act, Lent, LockedRead, Share, Stay, Step, Ticket, TransactionResponse, unexpected};
use wasmgrid_record::Batch;
use wasmgrid_routing::{Policy, Presence};

use crate::{Grid, UntypedCache};

pub(super) const STEPS_AT_ONCE: usize = 64;
/// A partition's writes are sent once they take this much.
const UNSENT_BYTES_MAX: usize = 256 << 10;
/// The writes that travel with the request to commit. More are sent ahead.
const RIDING_BYTES_MAX: usize = 1 << 20;

pub(super) struct Parts {
    pub id: TransactionId,
    pub grid: Grid,
    state: Mutex<State>,
    /// No step is taken while a node has the attempt on loan.
    gate: RwLock<()>,
}

struct State {
    /// A partition takes one step at a time.
    parts: BTreeMap<PartitionId, Arc<AsyncMutex<Part>>>,
    /// None once the attempt has ended.
    presence: Option<Arc<Presence>>,
    failure: Option<Error>,
    /// The requests that have begun and not ended. One that was dropped half way stays counted.
    unfinished: usize,
}

#[derive(Default)]
pub(super) struct Part {
    pub ticket: Option<Ticket>,
    unsent: Changes,
    /// The affinity keys that its reads have locked.
    locked: HashSet<u64>,
    /// Whether it has unsent writes to other keys, whose locks the commit would not wait for.
    blind: bool,
    pub written: bool,
    /// Whether it had to wait for a lock there.
    pub contended: bool,
}

/// Ends an attempt, though its closure may have kept a handle.
pub(super) struct Ending<'a>(&'a Parts);

impl Parts {
    pub fn new(grid: Grid, id: TransactionId) -> Self {
        let presence = Some(Arc::new(Presence::start(&grid.router, id)));
        let state = Mutex::new(State { parts: BTreeMap::new(), presence, failure: None, unfinished: 0 });
        Self { id, grid, state, gate: RwLock::new(()) }
    }

    pub fn end_on_drop(&self) -> Ending<'_> {
        Ending(self)
    }

    pub fn failure(&self) -> Option<Error> {
        self.state.lock().failure.clone()
    }

    pub fn groups(&self) -> Vec<GroupId> {
        let mut groups: Vec<_> = self.state.lock().parts.keys().map(|at| at.group).collect();
        groups.dedup();
        groups
    }

    /// Refuses a cache of another cluster. One that another connection has opened may be news to this one.
    pub async fn check_cluster(&self, cache: &UntypedCache) -> Result<()> {
        let (router, def) = (&self.grid.router, cache.definition());
        if router.is_same_connection(&cache.grid.router) {
            return Ok(());
        }
        if router.map().cluster != cache.grid.map().cluster {
            return Err(Error::refused(format!("`{}` is in another cluster than the transaction", def.name)));
        }
        Box::pin(router.resolve(|map| map.cache(def.id).map(drop))).await
    }

    /// Runs a request, of which the transaction must have all or be rolled back.
    pub async fn whole<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let presence = self.presence()?;
        self.state.lock().unfinished += 1;
        let outcome = async {
            let _activity = presence.activity()?;
            request.await
        };
        let (outcome, mut state) = (outcome.await, self.state.lock());
        state.unfinished -= 1;
        outcome.map_err(|error| state.failure.get_or_insert(error).clone())
    }

    /// Reads a row whose affinity key has this partition and hash.
    pub async fn read(
        &self,
        (at, hash): (PartitionId, u64),
        cache: CacheId,
        key: Batch,
        columns: &[u16],
        to_write: bool,
    ) -> Result<Batch> {
        // Two that share a lock and both go on to write cannot both commit, so a retry shares none.
        let exclusive = to_write || self.id.attempt > 0;
        let read = LockedRead::Row { cache, columns: columns.to_vec(), key, exclusive };
        self.whole(async {
            let (mut part, _gate) = self.part(at).await?;
            let found = self.step(at, &mut part, None, Some(read)).await?;
            part.locked.insert(hash);
            found.into_iter().next().map(|row| row.rows).ok_or_else(unexpected)
        })
        .await
    }

    /// Sends a partition its writes, and then locks and reads.
    pub async fn lock(&self, at: PartitionId, read: LockedRead) -> Result<Vec<Change>> {
        let (mut part, _gate) = self.part(at).await?;
        self.step(at, &mut part, None, Some(read)).await
    }

    /// Sends all its writes, so that a node can go on with it. Other requests wait while the guard lives.
    pub async fn lend(&self) -> Result<(Lent, RwLockWriteGuard<'_, ()>)> {
        let gate = self.gate.write().await;
        let parts: Vec<_> = self.state.lock().parts.iter().map(|(&at, part)| self.stay(at, part.clone())).collect();
        let stays: Vec<_> = stream::iter(parts).buffer_unordered(STEPS_AT_ONCE).try_collect().await?;
        Ok((Lent { id: self.id, stays: stays.into_iter().flatten().collect() }, gate))
    }

    /// Takes over the steps that another has taken for this attempt.
    pub fn take_over(&self, stays: Vec<Stay>) -> Result<()> {
        let presence = self.presence()?;
        for Stay { at, ticket, written } in stays {
            presence.enter(at)?;
            let part = self.state.lock().parts.entry(at).or_default().clone();
            let mut part = part.try_lock().map_err(|_| unexpected())?;
            (part.ticket, part.written) = (Some(ticket), written);
        }
        Ok(())
    }

    /// Ends a loan, and leaves the locks as they are.
    pub async fn give_back(&self) -> Result<Vec<Stay>> {
        let (lent, _gate) = self.lend().await?;
        self.presence()?.forget();
        Ok(lent.stays)
    }

    /// Keeps a checked change, which has the affinity key at this position of its schema.
    pub async fn write(&self, at: PartitionId, affinity: u16, change: Change) -> Result<()> {
        self.whole(async {
            let (mut part, _gate) = self.part(at).await?;
            part.written = true;
            if part.unsent.bytes() + change.message_bytes() > UNSENT_BYTES_MAX {
                return self.step(at, &mut part, Some(change), None).await.map(drop);
            }
            let keys = change.column(affinity).expect("a checked change has its key");
            part.blind = part.blind || (0..keys.len()).any(|row| !part.locked.contains(&affinity_hash(keys.get(row))));
            part.unsent.push(change);
            Ok(())
        })
        .await
    }

    /// Empties a cache in one partition, and waits for the lock on all of that.
    pub async fn truncate(&self, at: PartitionId, cache: &CacheDef) -> Result<()> {
        let (mut part, _gate) = self.part(at).await?;
        part.written = true;
        self.step(at, &mut part, Some(Change::truncate(cache)), None).await.map(drop)
    }

    /// Commits, and gives how many rows it wrote or removed.
    pub async fn commit(&self) -> Result<u64> {
        let (presence, mut parts) = self.close().await?;
        let Some(home) = self.home(&parts) else { return self.release_parts(&presence, parts).await.map(|()| 0) };
        let _activity = presence.activity()?;
        let too_many = parts.values().map(|part| part.unsent.bytes()).sum::<usize>() > RIDING_BYTES_MAX;
        let ahead = parts.iter_mut().filter(|(_, part)| part.blind || too_many && part.unsent.bytes() > 0);
        let steps: Vec<_> = ahead.map(|(&at, part)| self.step(at, part, None, None)).collect();
        stream::iter(steps).buffer_unordered(STEPS_AT_ONCE).try_for_each(async |_| Ok(())).await?;

        let share = |part: &mut Part| Some(Share { ticket: part.ticket?, changes: part.unsent.take() });
        let own = parts.remove(&home).and_then(|mut part| share(&mut part)).expect("what is written is locked");
        let others: Vec<_> = parts.into_iter().filter_map(|(at, mut part)| Some((at, share(&mut part)?))).collect();
        let act = |write| Act::Commit { write, own: own.clone(), others: others.clone() };
        // The home may itself have to wait for a partition.
        let policy = Policy::WRITE.running(2 * Grid::TIMEOUT_DEFAULT);
        match self.grid.router.transact((self.id, home), policy, act).await? {
            Some(TransactionResponse::Verdict(verdict)) => {
                presence.forget();
                verdict
            }
            _ => Err(unexpected().with_kind(wasmgrid_model::ErrorKind::OutcomeUnknown)),
        }
    }

    /// Rolls back, and fails unless it held all its locks until now.
    pub async fn release(&self) -> Result<()> {
        self.state.lock().unfinished = 0;
        let (presence, parts) = self.close().await?;
        self.release_parts(&presence, parts).await
    }

    async fn stay(&self, at: PartitionId, part: Arc<AsyncMutex<Part>>) -> Result<Option<Stay>> {
        let mut part = part.lock().await;
        if part.unsent.bytes() > 0 {
            self.step(at, &mut part, None, None).await?;
        }
        Ok(part.ticket.map(|ticket| Stay { at, ticket, written: part.written }))
    }

    pub fn presence(&self) -> Result<Arc<Presence>> {
        let state = self.state.lock();
        let ended = || Error::refused("the transaction has ended; use its handle only within its closure");
        state.failure.clone().map_or_else(|| state.presence.clone().ok_or_else(ended), Err)
    }

    pub async fn part(&self, at: PartitionId) -> Result<(OwnedMutexGuard<Part>, RwLockReadGuard<'_, ()>)> {
        let gate = self.gate.read().await;
        self.presence()?.enter(at)?;
        let part = self.state.lock().parts.entry(at).or_default().clone();
        Ok((part.lock_owned().await, gate))
    }

    /// Sends the part's writes, and `last` after them, and then reads.
    async fn step(
        &self,
        at: PartitionId,
        part: &mut Part,
        last: Option<Change>,
        read: Option<LockedRead>,
    ) -> Result<Vec<Change>> {
        let changes = part.unsent.take().into_iter().chain(last).collect();
        let (ticket, found) = self.grid.router.step(self.id, at, Step { ticket: part.ticket, changes, read }).await?;
        (part.ticket, part.blind) = (Some(ticket), false);
        Ok(found)
    }

    /// Takes the parts over, once the closure has returned.
    async fn close(&self) -> Result<(Arc<Presence>, BTreeMap<PartitionId, Part>)> {
        let presence = self.presence()?;
        let (shared, unfinished) = {
            let mut state = self.state.lock();
            state.presence = None;
            (std::mem::take(&mut state.parts), state.unfinished)
        };
        if unfinished > 0 {
            return Err(Error::refused(
                "the transaction was rolled back, as one of its requests was dropped or still running; await each",
            ));
        }
        let take = |(at, part): (_, Arc<AsyncMutex<Part>>)| Some((at, std::mem::take(&mut *part.try_lock().ok()?)));
        // What it has only read of a cache that has since been dropped, it read before that.
        let map = self.grid.map();
        let counts = |(at, part): &(PartitionId, Part)| part.written || map.groups.contains_key(&at.group);
        Ok((presence, shared.into_iter().filter_map(take).filter(counts).collect()))
    }

    /// A written partition, and a durable one if there is any, since the decision must last as long as any part.
    /// The home frees its locks first, so best is one that others wait for, and then one that needs no message.
    fn home(&self, parts: &BTreeMap<PartitionId, Part>) -> Option<PartitionId> {
        let map = self.grid.map();
        let is_far = |at| !map.primary(at).is_ok_and(|primary| self.grid.router.pool().is_local(primary.id));
        let rank = |&(&at, part): &(&PartitionId, &Part)| {
            let (memory_only, replicated) =
                map.group(at.group).map_or((true, true), |it| (it.memory_only, it.replicated));
            (
                memory_only,
                replicated,
                !part.contended,
                is_far(at),
                self.id.call.rotate_left(at.number) ^ u64::from(at.number),
            )
        };
        parts.iter().filter(|(_, part)| part.written).min_by_key(rank).map(|(&at, _)| at)
    }

    async fn release_parts(&self, presence: &Presence, parts: BTreeMap<PartitionId, Part>) -> Result<()> {
        let (_activity, all_known) = (presence.activity()?, parts.values().all(|part| part.ticket.is_some()));
        let tickets = parts.into_iter().filter_map(|(at, part)| Some((at, part.ticket?)));
        let releases: Vec<_> = tickets.map(|(at, ticket)| self.grid.router.release(self.id, at, ticket)).collect();
        stream::iter(releases).buffer_unordered(STEPS_AT_ONCE).try_collect::<()>().await?;
        if all_known {
            presence.forget();
        }
        Ok(())
    }
}

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.state.lock().presence = None;
    }
}
