//! The short way for writes of one row. Those that arrive together are checked, numbered and sent under one lock of
//! their partition, as one entry, and their replies wait in the replica.
//!
//! Only a write that can go at once goes this way. Any other gets a task and goes the way of all writes, which knows how
//! to wait, to add defaults, to answer a repeat, and to explain a refusal.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::Notify;
use wasmgrid_model::{
    Change, ClusterMap, EntryKind, Error, Guard, PackedRow, PartitionId, RowWrite, WriteId, affinity_hash,
};
use wasmgrid_net::Reply;
use wasmgrid_net::message::DataResponse;
use wasmgrid_record::Type;
use wasmgrid_store::DAWN;

use super::Replication;
use super::defaults::lacks_defaults;
use super::driver::{Driven, LocalCopy};
use super::replica::{Keys, Replica, Write};
use super::writes::check_change;

/// These bound the size of an entry, and how long its partition stays locked.
const ENTRY_ROWS_MAX: usize = 64;
pub(super) const ROW_BYTES_MAX: usize = 16 << 10;
/// A lane keeps the room for this many puts between its batches.
const KEPT_PUTS_MAX: usize = 1024;

/// The puts that have arrived for a lane.
#[derive(Default)]
pub(super) struct Intake {
    puts: Mutex<Vec<Put>>,
    arrived: Notify,
}

struct Put {
    at: PartitionId,
    id: WriteId,
    row: PackedRow,
    guard: Option<Guard>,
    reply: Reply,
}

/// The callers of one entry's writes, each with the count that it will be told.
#[derive(Default)]
pub(super) struct Callers(Vec<(Reply, u64)>);

/// What is the same for all the puts of a batch.
struct Moment {
    map: Arc<ClusterMap>,
    now: Duration,
    wall_micros: u64,
}

/// What a put that is guarded, or goes to a cache that expires, comes to.
#[derive(Default)]
struct Resolved {
    /// What is written in its place.
    row: Option<PackedRow>,
    /// What its caller is told in place of a count.
    word: Option<u64>,
}

/// The puts that will make one entry.
struct Gathered {
    keys: SmallVec<[u64; 8]>,
    writes: Vec<RowWrite>,
    callers: Callers,
    /// The guarded ones as they came, by their place among the writes.
    guarded: Vec<(usize, Guard, Option<PackedRow>)>,
    growth_bytes: u64,
}

impl Replication {
    /// See [`Cluster::serve_write`](crate::Cluster::serve_write).
    pub fn serve_write(&self, id: WriteId, row: PackedRow, guard: Option<Guard>, reply: Reply) {
        let put = match row.locate(&self.map()) {
            Ok(at) => Put { at, id, row, guard, reply },
            Err(error) => return reply.fail(error),
        };
        let intake = &self.0.lanes[self.lane_of(put.at)].intake;
        let mut puts = intake.puts.lock();
        puts.push(put);
        if puts.len() == 1 {
            drop(puts);
            intake.arrived.notify_one();
        }
    }

    pub(super) async fn take_puts(self, lane: usize) {
        let (intake, mut batch) = (&self.0.lanes[lane].intake, Vec::new());
        loop {
            intake.arrived.notified().await;
            std::mem::swap(&mut *intake.puts.lock(), &mut batch);
            self.take_batch(&mut batch);
            batch.shrink_to(KEPT_PUTS_MAX);
            tokio::task::coop::consume_budget().await;
        }
    }

    fn take_batch(&self, batch: &mut Vec<Put>) {
        // A lease that runs out from here on does no harm: any new primary makes this epoch unable to commit.
        let (leased, clock) = (self.0.membership.is_leased(), self.clock());
        let moment = Moment { map: self.map(), now: clock.now(), wall_micros: clock.wall_micros() };
        batch.sort_by_key(|put| put.at);
        let mut rest = batch.drain(..);
        while let Some(&Put { at, .. }) = rest.as_slice().first() {
            let count = rest.as_slice().iter().take(ENTRY_ROWS_MAX).take_while(|put| put.at == at).count();
            let puts = rest.by_ref().take(count);
            match self.copy(at).filter(|_| leased) {
                Some(copy) => self.drive(&copy, |driven| self.number_puts(&copy, driven, puts, &moment)),
                None => puts.for_each(|put| self.write_in_task(put)),
            }
        }
    }

    fn number_puts(
        &self,
        copy: &LocalCopy,
        driven: &mut Driven,
        puts: impl ExactSizeIterator<Item = Put>,
        moment: &Moment,
    ) {
        let mut gathered = Gathered::with_capacity(puts.len());
        for put in puts {
            let checked = self.resolve(&driven.replica, &put, &moment.map).and_then(|Resolved { row, word }| {
                let count = gathered.check(&mut driven.replica, &put, row.as_ref().unwrap_or(&put.row), moment)?;
                Some((row, word.unwrap_or(count)))
            });
            match checked {
                Some((row, count)) => gathered.push(put, row, count),
                None => self.write_in_task(put),
            }
        }
        let Gathered { keys, writes, callers, guarded, growth_bytes } = gathered;
        if writes.is_empty() {
            return;
        }
        let write = Write { kind: EntryKind::Rows(writes), growth_bytes, time: moment.wall_micros };
        match driven.replica.write_at_once(moment.now, Keys::of(keys.into_iter()), write, |node| self.room_of(node)) {
            Ok(turn) => driven.answer_on_commit(turn, callers),
            // There may be room for some of them, and a delete needs none.
            Err(EntryKind::Rows(writes)) => {
                let mut guarded = guarded.into_iter().peekable();
                for (place, (RowWrite { id, row, .. }, (reply, _))) in writes.into_iter().zip(callers.0).enumerate() {
                    let (guard, sent) =
                        guarded.next_if(|(at, ..)| *at == place).map(|(_, guard, row)| (guard, row)).unzip();
                    self.write_in_task(Put { at: copy.at, id, row: sent.flatten().unwrap_or(row), guard, reply });
                }
            }
            Err(_) => unreachable!("it hands back what it was given"),
        }
    }

    /// None if it is unsound, fails its condition, or meets a row that has expired. It counts only if its key is free.
    #[inline]
    fn resolve(&self, replica: &Replica, put: &Put, map: &ClusterMap) -> Option<Resolved> {
        let store = &replica.state.store;
        if put.guard.is_none() && !store.expires() {
            return Some(Resolved::default());
        }
        let resolve = |change: &Change| {
            check_change(map, put.at, change).ok()?;
            let (rows, cache) = (store.snapshot(), map.cache(change.cache).ok()?);
            let now = if store.expires() { self.0.membership.time().ok()? } else { DAWN };
            // Whether a parent row may go can depend on children that expire.
            let is_parent = !change.kind.adds() && cache.expire_column.is_none() && rows.may_be_due(now);
            if is_parent || rows.expiring(change, DAWN..=now).is_some() {
                return None;
            }
            let mut resolved = Resolved::default();
            if let Some(guard) = &put.guard {
                let (ruling, row) = rows.rule(change, guard).ok()?;
                resolved = Resolved { row, word: Some(ruling.word()?) };
            }
            if let Some((position, end)) = cache.expiry_for(change.kind, &change.columns, now) {
                resolved.row.get_or_insert_with(|| put.row.clone()).push(position, Type::Timestamp, end);
            }
            Some(resolved)
        };
        (put.row.bytes() <= ROW_BYTES_MAX).then(|| put.row.with(resolve).ok()?)?
    }

    fn write_in_task(&self, Put { at, id, row, guard, reply }: Put) {
        let replication = self.clone();
        tokio::spawn(async move {
            let write = async {
                let Some(guard) = &guard else {
                    return replication.write(at.number, id, row.to_change()?).await.map(DataResponse::Written);
                };
                let ruling = Box::pin(replication.write_guarded(at, id, &row, guard)).await?;
                Ok(DataResponse::Ruled(ruling.into()))
            };
            reply.finish(write.await);
        });
    }
}

impl Gathered {
    fn with_capacity(puts: usize) -> Self {
        let (writes, callers) = (Vec::with_capacity(puts), Callers(Vec::with_capacity(puts)));
        Self { keys: SmallVec::new(), writes, callers, guarded: Vec::new(), growth_bytes: 0 }
    }

    /// Takes a put that has passed its check, perhaps as another row.
    fn push(&mut self, Put { id, mut row, guard, reply, .. }: Put, instead: Option<PackedRow>, count: u64) {
        let sent = instead.map(|instead| std::mem::replace(&mut row, instead));
        self.guarded.extend(guard.map(|guard| (self.writes.len(), guard, sent)));
        self.writes.push(RowWrite { id, count, row });
        self.callers.0.push((reply, count));
    }

    /// If the put is new, sound and free to go, takes its key and returns how many rows it writes or removes.
    fn check(&mut self, replica: &mut Replica, put: &Put, row: &PackedRow, moment: &Moment) -> Option<u64> {
        if row.bytes() > ROW_BYTES_MAX {
            return None;
        }
        let checked = row.with(|change| {
            let key = affinity_hash(check_change(&moment.map, put.at, change).ok()?.get(0));
            if self.keys.contains(&key) || !replica.is_free(key) {
                return None;
            }
            let (state, changes) = (&mut replica.state, std::slice::from_ref(change));
            state.answers.recall(&put.id, moment.wall_micros).ok().filter(Option::is_none)?;
            if lacks_defaults(&moment.map, change) && !state.store.snapshot().absent(change).ok()?.is_empty() {
                return None;
            }
            let count = state.store.check(changes).ok()?;
            self.keys.push(key);
            self.growth_bytes += state.store.growth(changes);
            Some(count)
        });
        checked.ok()?
    }
}

impl Callers {
    /// Tells them that their writes have committed.
    pub fn answer(self) {
        self.0.into_iter().for_each(|(reply, count)| reply.finish(Ok(DataResponse::Written(count))));
    }

    pub fn fail(self, error: &Error) {
        self.0.into_iter().for_each(|(reply, _)| reply.fail(error.clone()));
    }
}
