//! Rebuilding the copies from their checkpoints and the log, within the memory that the node ran in.
//!
//! Entries are applied in about the order in which they were logged, a checkpoint is read only when its copy is first
//! needed, and stores are compacted on the way. So the copies pass only through states that they were in together.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use wasmgrid_model::{CacheDef, CacheId, Change, ClusterMap, Entry, Error, Memory, PartitionId, Reservation, Result};
use wasmgrid_store::Segment;

use super::checkpoint::Stored;
use super::format::{corrupt, describe, is_damage};
use super::log::{Contents, Entries, Fault, Logged};
use super::recovery::{Recovered, older_than_log, set_aside};
use super::volume::{Urgency, blocking};
use super::{LOG_FILE, State, StoredRows, Volume};

/// Entries are taken in rounds that add the budget over this, and at most `ROUND_BYTES_MAX`.
const ROUND_SHARE: u64 = 32;
const ROUND_BYTES_MAX: u64 = 32 << 20;

/// A copy that is being rebuilt.
struct Rebuilding {
    at: PartitionId,
    caches: Vec<Arc<CacheDef>>,
    /// Until it is read. Its room is held meanwhile, so that the others compact as they did beside it.
    unread: Option<(Stored, Reservation)>,
    checkpoint: Option<Stored>,
    committed: u64,
    /// None once it is found damaged.
    copy: Option<Recovered>,
}

type Round = BTreeMap<PartitionId, Vec<Entry>>;

/// Each copy of `contents` that the map has a partition for, or none for one that is damaged.
pub(super) async fn replay(
    volume: &Arc<dyn Volume>,
    contents: &Contents,
    map: &ClusterMap,
    memory: &Memory,
) -> Result<Vec<(PartitionId, Option<Recovered>)>> {
    let known = contents.copies.iter().filter(|(at, _)| map.assignment(**at).is_ok());
    let mut copies = known.map(|(&at, logged)| (at, Rebuilding::new(at, logged, map, memory))).collect();
    let mut entries = contents.entries();
    loop {
        let round;
        (entries, round) = read_round(volume, entries, (memory.max() / ROUND_SHARE).min(ROUND_BYTES_MAX)).await?;
        if round.is_empty() {
            break;
        }
        // Rows of a cache that the map has yet to make must not pass for those of a dropped one.
        if round.values().flatten().flat_map(caches_of).any(|cache| cache.0 > map.last_id) {
            return Err(older_than_log(&**volume));
        }
        advance(volume, &mut copies, round).await?;
        if memory.room_for_writes() < memory.max() / 10 {
            compact(volume, &copies).await?;
        }
    }
    let unread = copies.values().filter(|copy| copy.unread.is_some()).map(|copy| (copy.at, Vec::new())).collect();
    advance(volume, &mut copies, unread).await?;
    Ok(copies.into_values().map(|rebuilt| (rebuilt.at, rebuilt.copy)).collect())
}

fn caches_of(entry: &Entry) -> impl Iterator<Item = CacheId> {
    let others = entry.rows().filter_map(|row| row.cache().ok()).chain(entry.sealed().map(|rows| rows.cache));
    entry.changes().iter().map(|change| change.cache).chain(others)
}

async fn read_round(volume: &Arc<dyn Volume>, mut entries: Entries, bytes_max: u64) -> Result<(Entries, Round)> {
    let folder = volume.clone();
    let read = move || {
        let (mut round, mut bytes) = (Round::new(), 0);
        while bytes < bytes_max
            && let Some((at, entry)) = entries.next(&*folder)?
        {
            bytes += entry.memory_bytes();
            round.entry(at).or_default().push(entry);
        }
        Ok::<_, Fault>((entries, round))
    };
    let read = blocking(&**volume, Urgency::Now, move || Ok(read())).await.map_err(interrupted)?;
    read.map_err(|Fault { name, error }| Error::refused(describe(&volume.path(&name), &error)))
}

/// Gives each copy its entries, several copies at a time.
async fn advance(volume: &Arc<dyn Volume>, copies: &mut BTreeMap<PartitionId, Rebuilding>, round: Round) -> Result<()> {
    let mut steps = Vec::new();
    for (at, entries) in round {
        steps.extend(copies.remove(&at).map(|copy| copy.advance_in_thread(volume.clone(), entries)));
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let advanced: Vec<Rebuilding> = futures::stream::iter(steps).buffer_unordered(threads).try_collect().await?;
    copies.extend(advanced.into_iter().map(|copy| (copy.at, copy)));
    Ok(())
}

async fn compact(volume: &Arc<dyn Volume>, copies: &BTreeMap<PartitionId, Rebuilding>) -> Result<()> {
    let stores: Vec<_> = copies.values().flat_map(|copy| &copy.copy).map(|copy| copy.state.store.clone()).collect();
    let work = move || {
        stores.iter().for_each(|store| while store.compact() {});
        Ok(())
    };
    blocking(&**volume, Urgency::Now, work).await.map_err(interrupted)
}

fn interrupted(error: io::Error) -> Error {
    Error::unavailable(format!("cannot read the log back: {error}"))
}

impl Rebuilding {
    fn new(at: PartitionId, logged: &Logged, map: &ClusterMap, memory: &Memory) -> Self {
        let caches: Vec<_> = map.caches_of(at.group).cloned().collect();
        let unread = logged.checkpoint.map(|checkpoint| {
            let mut room = memory.reservation();
            room.set(checkpoint.bytes);
            (checkpoint, room)
        });
        let copy = Some(Recovered { at, state: State::new(memory, &caches), pending: Vec::new() });
        Self { at, caches, unread, checkpoint: logged.checkpoint, committed: logged.committed, copy }
    }

    async fn advance_in_thread(mut self, volume: Arc<dyn Volume>, entries: Vec<Entry>) -> Result<Self> {
        let name = self.checkpoint.map_or(LOG_FILE.to_owned(), |checkpoint| checkpoint.name());
        let (folder, path) = (volume.clone(), volume.path(&name));
        let work = move || match self.advance(&*folder, entries) {
            Err(error) if is_damage(&error) => {
                let (cause, number) = (describe(&folder.path(&name), &error), self.at.number);
                let group = self.caches.first().map_or("", |cache| &cache.name);
                tracing::error!("{cause}; partition {number} of `{group}` will be copied again from its other owners");
                self.copy = None;
                self.checkpoint.map_or(Ok(()), |_| set_aside(&*folder, &name)).map(|()| self)
            }
            advanced => advanced.map(|()| self),
        };
        blocking(&*volume, Urgency::Now, work).await.map_err(|error| Error::refused(describe(&path, &error)))
    }

    fn advance(&mut self, volume: &dyn Volume, entries: Vec<Entry>) -> io::Result<()> {
        let Some(Recovered { state, pending, .. }) = &mut self.copy else { return Ok(()) };
        if let Some((checkpoint, _)) = self.unread.take() {
            read_checkpoint(volume, checkpoint, &self.caches, state)?;
        }
        for entry in entries {
            let next = state.last.1 + pending.len() as u64 + 1;
            if entry.seq != next {
                return Err(corrupt(format!("the log lacks entry {next}, which follows it")));
            }
            entry.changes().iter().try_for_each(|change| check(change, &self.caches))?;
            entry.rows().try_for_each(|row| row.with(|change| check(change, &self.caches)).map_err(corrupt)?)?;
            if let Some(rows) = entry.sealed() {
                check_segment(rows.cache, &Segment::read(&rows.segment).map_err(corrupt)?, &self.caches)?;
            }
            if entry.seq <= self.committed {
                state.apply(&entry);
                state.store.compact();
            } else {
                pending.push(Arc::new(entry));
            }
        }
        Ok(())
    }
}

fn read_checkpoint(
    volume: &dyn Volume,
    checkpoint: Stored,
    caches: &[Arc<CacheDef>],
    state: &mut State,
) -> io::Result<()> {
    let (found, answers, transactions) = Stored::read(volume, checkpoint.at, checkpoint.number, |rows| {
        match rows {
            StoredRows::Sealed(cache, segment) => {
                check_segment(cache, &segment, caches)?;
                state.store.adopt(cache, segment);
            }
            StoredRows::Plain(change) => {
                check(&change, caches)?;
                state.store.apply(&[change]);
                state.store.compact();
            }
            StoredRows::KeptChanges(frame) => state.kept.restore_frame(&frame).map_err(corrupt)?,
        }
        Ok(())
    })?;
    if found != checkpoint {
        return Err(corrupt("it is not the checkpoint that the log follows"));
    }
    state.restore(checkpoint.last, &answers, &transactions).map_err(corrupt)
}

/// A change to a cache that was dropped passes, since the store skips it.
fn check(change: &Change, caches: &[Arc<CacheDef>]) -> io::Result<()> {
    let cache = caches.iter().find(|cache| cache.id == change.cache);
    cache.map_or(Ok(()), |cache| cache.schema.check_past_batch(&change.columns, &change.rows)).map_err(corrupt)
}

fn check_segment(cache: CacheId, segment: &Segment, caches: &[Arc<CacheDef>]) -> io::Result<()> {
    caches.iter().find(|other| other.id == cache).map_or(Ok(()), |cache| segment.check_past(cache)).map_err(corrupt)
}
