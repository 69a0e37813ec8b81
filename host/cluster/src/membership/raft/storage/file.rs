//! The file `raft`: a redb database that takes a run of edits in one commit.

use std::collections::BTreeMap;
use std::io;

use openraft::type_config::alias::{LogIdOf, VoteOf};
use redb::{ReadTransaction, ReadableTable, TableDefinition, WriteTransaction};

use super::Types;
use crate::storage::{Database, RAFT_FILE, Volume, corrupt, rolled_back};

/// Each entry by its index, as JSON.
const ENTRIES: TableDefinition<u64, &[u8]> = TableDefinition::new("entries");
/// The [`Pointers`], as JSON.
const POINTERS: TableDefinition<(), &[u8]> = TableDefinition::new("pointers");
const SNAPSHOT: TableDefinition<(), &[u8]> = TableDefinition::new("snapshot");

pub(super) struct File {
    database: Database,
    pointers: Pointers,
}

/// All that the file holds.
pub(super) struct Contents {
    pub pointers: Pointers,
    pub entries: BTreeMap<u64, Vec<u8>>,
    pub snapshot: Option<Vec<u8>>,
}

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub(super) struct Pointers {
    /// How many commits the file has had.
    commits: u64,
    pub vote: Option<VoteOf<Types>>,
    pub committed: Option<LogIdOf<Types>>,
    pub purged: Option<LogIdOf<Types>>,
}

pub(super) enum Edit {
    Vote(VoteOf<Types>),
    Committed(Option<LogIdOf<Types>>),
    Append(Vec<(u64, Vec<u8>)>),
    /// Drops the entries from this index on.
    Truncate(u64),
    Purge(LogIdOf<Types>),
    Snapshot(Vec<u8>),
}

impl File {
    /// If `fresh`, the node has never voted or held an entry, so a missing file is made.
    pub fn open(volume: &dyn Volume, fresh: bool) -> io::Result<(Self, Contents)> {
        if fresh && !volume.list()?.iter().any(|name| name == RAFT_FILE) {
            Database::create(volume, RAFT_FILE, |transaction| {
                transaction.open_table(SNAPSHOT)?;
                write(transaction, &Pointers::default(), &[])
            })?;
        }
        let opened = Database::open(volume, RAFT_FILE, read)?;
        if opened.contents.pointers.commits < opened.mark {
            return Err(rolled_back());
        }
        Ok((Self { database: opened.database, pointers: opened.contents.pointers.clone() }, opened.contents))
    }

    /// Makes the edits durable, as one.
    pub fn commit(&mut self, edits: &[Edit]) -> io::Result<()> {
        edits.iter().for_each(|edit| self.pointers.apply(edit));
        self.pointers.commits += 1;
        self.database.commit(self.pointers.commits, |transaction| write(transaction, &self.pointers, edits))
    }
}

impl Contents {
    pub fn apply(&mut self, edit: &Edit) {
        self.pointers.apply(edit);
        match edit {
            Edit::Vote(_) | Edit::Committed(_) => {}
            Edit::Append(entries) => self.entries.extend(entries.iter().cloned()),
            Edit::Truncate(from) => self.entries.retain(|index, _| index < from),
            Edit::Purge(last) => self.entries.retain(|&index, _| index > last.index),
            Edit::Snapshot(snapshot) => self.snapshot = Some(snapshot.clone()),
        }
    }
}

impl Pointers {
    fn apply(&mut self, edit: &Edit) {
        match *edit {
            Edit::Vote(vote) => self.vote = Some(vote),
            Edit::Committed(committed) => self.committed = committed,
            Edit::Purge(last) => self.purged = Some(last),
            Edit::Append(_) | Edit::Truncate(_) | Edit::Snapshot(_) => {}
        }
    }
}

fn write(transaction: &WriteTransaction, pointers: &Pointers, edits: &[Edit]) -> Result<(), redb::Error> {
    transaction.open_table(POINTERS)?.insert((), &*serde_json::to_vec(pointers).map_err(io::Error::from)?)?;
    let mut table = transaction.open_table(ENTRIES)?;
    for edit in edits {
        match edit {
            Edit::Vote(_) | Edit::Committed(_) => {}
            Edit::Append(entries) => {
                entries.iter().try_for_each(|(index, entry)| table.insert(index, &**entry).map(drop))?;
            }
            Edit::Truncate(from) => table.retain_in(*from.., |_, _| false)?,
            Edit::Purge(last) => table.retain_in(..=last.index, |_, _| false)?,
            Edit::Snapshot(snapshot) => drop(transaction.open_table(SNAPSHOT)?.insert((), &**snapshot)?),
        }
    }
    Ok(())
}

fn read(transaction: &ReadTransaction) -> Result<Contents, redb::Error> {
    let only_row = |table| {
        Ok::<_, redb::Error>(
            transaction.open_table(table)?.get(())?.map(|row: redb::AccessGuard<&[u8]>| row.value().to_vec()),
        )
    };
    let pointers = serde_json::from_slice(&only_row(POINTERS)?.unwrap_or_default()).map_err(corrupt)?;
    let mut entries = BTreeMap::new();
    for row in transaction.open_table(ENTRIES)?.iter()? {
        let (index, entry) = row?;
        entries.insert(index.value(), entry.value().to_vec());
    }
    Ok(Contents { pointers, entries, snapshot: only_row(SNAPSHOT)? })
}
