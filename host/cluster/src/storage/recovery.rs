//! Opening a folder: what its log holds, what is damaged, and the copies that can be rebuilt.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use wasmgrid_model::{ClusterMap, Entry, Error, Memory, PartitionId, Result};

use super::checkpoint::{Stored, discard, file_name, parse_name};
use super::format::{corrupt, describe, is_damage};
use super::ledger::Ledger;
use super::log::{Contents, Fault, Log, Losses};
use super::replay::replay;
use super::volume::{Urgency, blocking};
use super::{LOG_FILE, RAFT_FILE, State, Volume, cannot_start};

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
    /// The entries after that.
    pub pending: Vec<Arc<Entry>>,
}

/// A folder that has been read.
pub(super) struct Found {
    pub log: Log,
    pub ledger: Ledger,
    pub copies: Vec<Recovered>,
    pub losses: Losses,
    /// The copies to remove: damaged, or of groups that were dropped.
    pub useless: Vec<PartitionId>,
    /// The highest number that a checkpoint has.
    pub checkpoints: u64,
}

/// The partition and number of each checkpoint in a folder.
type Files = BTreeSet<(PartitionId, u64)>;

pub(super) async fn recover(volume: &Arc<dyn Volume>, map: &ClusterMap, memory: &Memory, fresh: bool) -> Result<Found> {
    let folder = volume.clone();
    let opened = blocking(&**volume, Urgency::Now, move || Ok(open_log(&*folder, fresh))).await;
    let (log, contents, checkpoints) = opened
        .unwrap_or_else(|error| Err(error.into()))
        .map_err(|Fault { name, error }| Error::refused(describe(&volume.path(&name), &error)))?;
    if contents.copies.keys().any(|at| at.group.0 > map.last_id) {
        return Err(older_than_log(&**volume));
    }
    let rebuilt = replay(volume, &contents, map, memory).await?;
    let useless = contents.copies.keys().copied().filter(|&at| map.assignment(at).is_err()).collect();
    let ledger = ledger_of(&contents);
    let mut found = Found { log, ledger, copies: Vec::new(), losses: contents.losses, useless, checkpoints };
    for (at, copy) in rebuilt {
        if copy.is_none() {
            found.losses.damaged.push(at);
            found.useless.push(at);
        }
        found.copies.extend(copy);
    }
    Ok(found)
}

/// Opens the log, or starts another if it is damaged, and clears away the checkpoints that it does not use.
fn open_log(volume: &dyn Volume, fresh: bool) -> Result<(Log, Contents, u64), Fault> {
    let files: Files = volume.list()?.iter().filter_map(|name| parse_name(name)).collect();
    let contents = match Contents::read(volume) {
        Err(Fault { name, error }) if fresh && name == LOG_FILE && error.kind() == io::ErrorKind::NotFound => {
            Contents::default()
        }
        Err(fault) if is_damage(&fault.error) => salvage(volume, &files, fault)?,
        Err(fault) => return Err(fault),
        Ok(mut contents) => match contents.cut_short.take() {
            Some(fault) if in_use(&contents).is_subset(&files) => {
                report_lost_log(volume, &fault.name, &fault.error);
                contents.losses.log_lost = true;
                contents
            }
            Some(fault) => salvage(volume, &files, fault)?,
            None => contents,
        },
    };
    let log = Log::start(volume, &contents)?;
    let used = in_use(&contents);
    files.difference(&used).for_each(|&(at, number)| discard(volume, &file_name(at, number)));
    let highest = files.union(&used).map(|&(_, number)| number).max().unwrap_or(0);
    Ok((log, contents, highest))
}

fn in_use(contents: &Contents) -> Files {
    contents.copies.iter().filter_map(|(&at, logged)| Some((at, logged.checkpoint?.number))).collect()
}

pub(super) fn report_lost_log(volume: &dyn Volume, name: &str, error: &io::Error) {
    let cause = describe(&volume.path(name), error);
    tracing::error!("{cause}; this node's partitions will be copied again from their other owners");
}

/// Gives up on the log, and keeps the newest sound checkpoint of each partition, which may be all that is left of it.
fn salvage(volume: &dyn Volume, files: &Files, fault: Fault) -> io::Result<Contents> {
    report_lost_log(volume, &fault.name, &fault.error);
    set_aside(volume, &fault.name)?;
    let mut newest = BTreeMap::new();
    for &(at, number) in files {
        match Stored::read(volume, at, number, |_| Ok(())) {
            Ok((stored, ..)) => drop(newest.insert(at, stored)),
            Err(error) if is_damage(&error) => set_aside(volume, &file_name(at, number))?,
            Err(error) => return Err(error),
        }
    }
    Ok(Contents::lost(newest.into_values().collect()))
}

/// Keeps a damaged file for whoever wants to look at it.
pub(super) fn set_aside(volume: &dyn Volume, name: &str) -> io::Result<()> {
    match volume.rename(name, &format!("{name}.damaged")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        renamed => renamed,
    }
}

/// Why a node does not start whose log has rows of a cache that its map has yet to make.
pub(super) fn older_than_log(volume: &dyn Volume) -> Error {
    cannot_start(volume, RAFT_FILE, &corrupt("it is older than the log beside it"))
}

fn ledger_of(contents: &Contents) -> Ledger {
    let mut ledger = Ledger::default();
    ledger.last = contents.last;
    for (&at, logged) in &contents.copies {
        logged.entries.iter().for_each(|place| ledger.append(at, place.seq, place.ticket));
        if let Some(checkpoint) = logged.checkpoint {
            ledger.rebase(checkpoint);
        }
    }
    ledger
}
