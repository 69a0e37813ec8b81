//! Reading a folder back: each partition's checkpoint, then its records from the log.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use wasmgrid_model::{CacheDef, Change, ClusterMap, Error, Memory, PartitionId, Record, Result};

use super::Answers;
use super::State;
use super::checkpoint::{Stored, discard, file_name, parse_name};
use super::database::{Database, Opened, rolled_back};
use super::format::{corrupt, describe, is_damage};
use super::ledger::Ledger;
use super::log::{self, Contents, Logged, Losses};
use super::volume::{Urgency, blocking};
use super::{LOG_FILE, RAFT_FILE, Volume, cannot_start};

/// What a node's folder held.
pub(crate) struct Recovery {
    /// The copies that could be read. If `log_lost`, they may lack acknowledged writes, and are only good as the
    /// best that is left.
    pub copies: Vec<Recovered>,
    /// The copies that could not.
    pub damaged: Vec<PartitionId>,
    /// Whether the log was missing or corrupt, so that no copy here is in sync, not even an empty one.
    pub log_lost: bool,
}

/// One copy of a partition.
pub(crate) struct Recovered {
    /// The partition.
    pub at: PartitionId,
    /// What is known to be committed.
    pub state: State,
    /// The records after that.
    pub pending: Vec<Arc<Record>>,
}

/// A folder that has been read, and not yet written to.
pub(super) struct Found {
    pub database: Database,
    pub ledger: Ledger,
    pub copies: Vec<Recovered>,
    pub losses: Losses,
    /// The copies to remove: damaged, or of groups that were dropped.
    pub useless: Vec<PartitionId>,
    /// The highest number that a checkpoint has.
    pub checkpoints: u64,
}

pub(super) async fn recover(volume: &Arc<dyn Volume>, map: &ClusterMap, memory: &Memory, fresh: bool) -> Result<Found> {
    let folder = volume.clone();
    let opened = blocking(&**volume, Urgency::Now, move || open_log(&*folder, fresh)).await;
    let (Opened { database, contents, .. }, checkpoints) =
        opened.map_err(|error| Error::refused(describe(&volume.path(LOG_FILE), &error)))?;
    if contents.copies.iter().any(|(at, logged)| is_ahead_of(map, *at, logged)) {
        return Err(cannot_start(&**volume, RAFT_FILE, &corrupt("it is older than the log beside it")));
    }
    let ledger = ledger_of(&contents);
    let (wanted, dropped): (Vec<_>, Vec<_>) =
        contents.copies.into_iter().partition(|(at, _)| map.assignment(*at).is_ok());
    let mut loads = Vec::new();
    for (at, logged) in wanted {
        loads.push(load_in_thread(
            volume.clone(),
            at,
            logged,
            map.caches_of(at.group).cloned().collect(),
            memory.clone(),
        ));
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let loaded: Vec<_> = futures::stream::iter(loads).buffer_unordered(threads).try_collect().await?;

    let useless = dropped.into_iter().map(|(at, _)| at).collect();
    let mut found = Found { database, ledger, copies: Vec::new(), losses: contents.losses, useless, checkpoints };
    for (at, copy) in loaded {
        if copy.is_none() {
            found.losses.damaged.push(at);
            found.useless.push(at);
        }
        found.copies.extend(copy);
    }
    Ok(found)
}

/// Opens the log, or starts another if it is damaged, and clears away the checkpoints that it does not use.
fn open_log(volume: &dyn Volume, fresh: bool) -> io::Result<(Opened<Contents>, u64)> {
    let files: BTreeSet<_> = volume.list()?.iter().filter_map(|name| parse_name(name)).collect();
    let mut opened = match log::open(volume) {
        Err(error) if fresh && error.kind() == io::ErrorKind::NotFound => {
            log::create(volume, &[], Losses::default())?;
            log::open(volume)?
        }
        Err(error) if is_damage(&error) => {
            report_lost_log(volume, &error);
            set_aside(volume, LOG_FILE)?;
            log::create(volume, &salvage(volume, &files)?, Losses { damaged: Vec::new(), log_lost: true })?;
            log::open(volume)?
        }
        opened => opened?,
    };
    if opened.contents.last < opened.mark {
        report_lost_log(volume, &rolled_back());
        opened.contents.losses.log_lost = true;
    }
    let in_use = |at| opened.contents.copies.get(&at).and_then(|logged| Some(logged.checkpoint?.number));
    for &(at, number) in files.iter().filter(|&&(at, number)| in_use(at) != Some(number)) {
        discard(volume, &file_name(at, number));
    }
    let highest = files.iter().map(|&(_, number)| number).max().unwrap_or(0);
    Ok((opened, highest))
}

fn report_lost_log(volume: &dyn Volume, error: &io::Error) {
    let cause = describe(&volume.path(LOG_FILE), error);
    tracing::error!("{cause}; this node's partitions will be copied again from their other owners");
}

/// The newest sound checkpoint of each partition, which may be all that is left of it.
fn salvage(volume: &dyn Volume, files: &BTreeSet<(PartitionId, u64)>) -> io::Result<Vec<Stored>> {
    let mut newest = BTreeMap::new();
    for &(at, number) in files {
        match Stored::read(volume, at, number, |_| Ok(())) {
            Ok((stored, _)) => drop(newest.insert(at, stored)),
            Err(error) if is_damage(&error) => set_aside(volume, &file_name(at, number))?,
            Err(error) => return Err(error),
        }
    }
    Ok(newest.into_values().collect())
}

/// Keeps a damaged file for whoever wants to look at it.
fn set_aside(volume: &dyn Volume, name: &str) -> io::Result<()> {
    match volume.rename(name, &format!("{name}.damaged")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        renamed => renamed,
    }
}

/// Whether a copy has rows of a cache that the map has yet to make. They must not pass for those of a dropped one.
fn is_ahead_of(map: &ClusterMap, at: PartitionId, logged: &Logged) -> bool {
    let mut changes = logged.records.iter().flat_map(|(_, record)| &record.changes);
    at.group.0 > map.last_id || changes.any(|change| change.cache.0 > map.last_id)
}

fn ledger_of(contents: &Contents) -> Ledger {
    let mut ledger = Ledger::default();
    ledger.last = contents.last;
    for (&at, logged) in &contents.copies {
        logged.records.iter().for_each(|(ticket, record)| ledger.append(at, record.seq, *ticket));
        if let Some(checkpoint) = logged.checkpoint {
            ledger.rebase(checkpoint);
        }
    }
    ledger
}

/// Gives no copy if it is damaged.
async fn load_in_thread(
    volume: Arc<dyn Volume>,
    at: PartitionId,
    logged: Logged,
    caches: Vec<Arc<CacheDef>>,
    memory: Memory,
) -> Result<(PartitionId, Option<Recovered>)> {
    let name = logged.checkpoint.map_or(LOG_FILE.to_owned(), |checkpoint| checkpoint.name());
    let (folder, path) = (volume.clone(), volume.path(&name));
    let work = move || match load(&*folder, at, &logged, &caches, &memory) {
        Err(error) if is_damage(&error) => {
            let (cause, group) =
                (describe(&folder.path(&name), &error), caches.first().map_or("", |cache| &cache.name));
            tracing::error!("{cause}; partition {} of `{group}` will be copied again from its other owners", at.number);
            logged.checkpoint.map_or(Ok(()), |_| set_aside(&*folder, &name)).map(|()| None)
        }
        loaded => loaded.map(Some),
    };
    let copy = blocking(&*volume, Urgency::Now, work).await;
    Ok((at, copy.map_err(|error| Error::refused(describe(&path, &error)))?))
}

fn load(
    volume: &dyn Volume,
    at: PartitionId,
    logged: &Logged,
    caches: &[Arc<CacheDef>],
    memory: &Memory,
) -> io::Result<Recovered> {
    let mut state = State::new(memory, caches);
    if let Some(checkpoint) = logged.checkpoint {
        let (found, answers) = Stored::read(volume, at, checkpoint.number, |change| {
            check(&change, caches)?;
            state.store.apply(&[change]);
            Ok(())
        })?;
        if found != checkpoint {
            return Err(corrupt("it is not the checkpoint that the log follows"));
        }
        state.answers = Answers::decode(&answers).map_err(corrupt)?;
        state.last = checkpoint.last;
    }
    let (base, mut pending) = (state.last.1, Vec::new());
    let records = logged.records.iter().map(|(_, record)| record).filter(|record| record.seq > base);
    for (seq, record) in (base + 1..).zip(records) {
        if record.seq != seq {
            return Err(corrupt(format!("the log lacks record {seq}, which follows it")));
        }
        record.changes.iter().try_for_each(|change| check(change, caches))?;
        if seq <= logged.committed {
            state.apply(record);
        } else {
            pending.push(record.clone());
        }
    }
    Ok(Recovered { at, state, pending })
}

/// A change to a cache that was dropped passes, since the store skips it.
fn check(change: &Change, caches: &[Arc<CacheDef>]) -> io::Result<()> {
    let cache = caches.iter().find(|cache| cache.id == change.cache);
    cache.map_or(Ok(()), |cache| cache.schema.check_batch(&change.columns, &change.rows)).map_err(corrupt)
}
