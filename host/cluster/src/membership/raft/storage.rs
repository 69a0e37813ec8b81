//! Raft's log, vote and snapshot: in a file of their own, with the log also in memory.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::sync::Arc;

use openraft::RaftLogReader;
use openraft::entry::RaftEntry;
use openraft::storage::{IOFlushed, LogState, RaftLogStorage};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use parking_lot::Mutex;
use redb::{ReadTransaction, ReadableTable, TableDefinition, WriteTransaction};
use wasmgrid_model::Result;

use super::Types;
use crate::storage::{
    Database, RAFT_FILE, Urgency, Volume, blocking, cannot_start, corrupt, describe, rolled_back, unless_stalled,
};

/// Each entry by its index, as JSON.
const ENTRIES: TableDefinition<u64, &[u8]> = TableDefinition::new("entries");
/// The [`Pointers`], as JSON.
const POINTERS: TableDefinition<(), &[u8]> = TableDefinition::new("pointers");
const SNAPSHOT: TableDefinition<(), &[u8]> = TableDefinition::new("snapshot");

/// What Raft keeps on disk. Every change is durable when its call returns.
#[derive(Clone)]
pub struct Storage {
    shared: Arc<Shared>,
}

struct Shared {
    volume: Arc<dyn Volume>,
    /// Locked from the start of a commit until `held` shows it.
    database: Mutex<Database>,
    held: Mutex<Held>,
}

/// All that the file holds. Reads never wait for the disk.
#[derive(Default)]
struct Held {
    pointers: Pointers,
    entries: BTreeMap<u64, Vec<u8>>,
    snapshot: Option<Vec<u8>>,
}

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
struct Pointers {
    /// How many commits the file has had.
    commits: u64,
    vote: Option<VoteOf<Types>>,
    committed: Option<LogIdOf<Types>>,
    purged: Option<LogIdOf<Types>>,
}

enum Edit {
    Vote(VoteOf<Types>),
    Committed(Option<LogIdOf<Types>>),
    Append(Vec<(u64, Vec<u8>)>),
    /// Drops the entries from this index on.
    Truncate(u64),
    Purge(LogIdOf<Types>),
    Snapshot(Vec<u8>),
}

/// Opens the file. If `fresh`, the node has never voted or held an entry, so a missing file is made.
pub async fn open(volume: Arc<dyn Volume>, fresh: bool) -> Result<Storage> {
    let folder = volume.clone();
    let work = move || {
        if fresh && !folder.list()?.iter().any(|name| name == RAFT_FILE) {
            Database::create(&*folder, RAFT_FILE, |transaction| {
                transaction.open_table(SNAPSHOT)?;
                write(transaction, &Pointers::default(), &Edit::Truncate(0))
            })?;
        }
        let opened = Database::open(&*folder, RAFT_FILE, read)?;
        if opened.contents.pointers.commits < opened.mark { Err(rolled_back()) } else { Ok(opened) }
    };
    let opened = blocking(&*volume, Urgency::Now, work).await;
    let opened = opened.map_err(|error| cannot_start(&*volume, RAFT_FILE, &error))?;
    let shared = Shared { volume, database: Mutex::new(opened.database), held: Mutex::new(opened.contents) };
    Ok(Storage { shared: Arc::new(shared) })
}

impl Storage {
    /// Replaces the state machine's snapshot.
    pub async fn save_snapshot(&self, snapshot: Vec<u8>) -> io::Result<()> {
        self.edit(Edit::Snapshot(snapshot)).await
    }

    /// The state machine's last snapshot.
    pub fn load_snapshot(&self) -> Option<Vec<u8>> {
        self.shared.held.lock().snapshot.clone()
    }

    async fn edit(&self, edit: Edit) -> io::Result<()> {
        let (shared, volume) = (self.shared.clone(), &self.shared.volume);
        let edited = unless_stalled(blocking(&**volume, Urgency::Now, move || shared.commit(edit))).await;
        edited.map_err(|error| io::Error::new(error.kind(), describe(&volume.path(RAFT_FILE), &error)))
    }
}

impl Shared {
    fn commit(&self, edit: Edit) -> io::Result<()> {
        let database = self.database.lock();
        let mut pointers = self.held.lock().pointers.clone();
        pointers.commits += 1;
        match edit {
            Edit::Vote(vote) => pointers.vote = Some(vote),
            Edit::Committed(committed) => pointers.committed = committed,
            Edit::Purge(last) => pointers.purged = Some(last),
            Edit::Append(_) | Edit::Truncate(_) | Edit::Snapshot(_) => {}
        }
        database.commit(pointers.commits, |transaction| write(transaction, &pointers, &edit))?;
        let mut held = self.held.lock();
        held.pointers = pointers;
        match edit {
            Edit::Vote(_) | Edit::Committed(_) => {}
            Edit::Append(entries) => held.entries.extend(entries),
            Edit::Truncate(from) => held.entries.retain(|&index, _| index < from),
            Edit::Purge(last) => held.entries.retain(|&index, _| index > last.index),
            Edit::Snapshot(snapshot) => held.snapshot = Some(snapshot),
        }
        Ok(())
    }
}

fn write(transaction: &WriteTransaction, pointers: &Pointers, edit: &Edit) -> Result<(), redb::Error> {
    transaction.open_table(POINTERS)?.insert((), &*serde_json::to_vec(pointers).map_err(io::Error::from)?)?;
    match edit {
        Edit::Vote(_) | Edit::Committed(_) => {}
        Edit::Append(entries) => {
            let mut table = transaction.open_table(ENTRIES)?;
            entries.iter().try_for_each(|(index, entry)| table.insert(index, &**entry).map(drop))?;
        }
        Edit::Truncate(from) => transaction.open_table(ENTRIES)?.retain_in(*from.., |_, _| false)?,
        Edit::Purge(last) => transaction.open_table(ENTRIES)?.retain_in(..=last.index, |_, _| false)?,
        Edit::Snapshot(snapshot) => drop(transaction.open_table(SNAPSHOT)?.insert((), &**snapshot)?),
    }
    Ok(())
}

fn read(transaction: &ReadTransaction) -> Result<Held, redb::Error> {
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
    Ok(Held { pointers, entries, snapshot: only_row(SNAPSHOT)? })
}

impl RaftLogReader<Types> for Storage {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<EntryOf<Types>>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let held = self.shared.held.lock();
        let from = held.entries.range((range.start_bound(), std::ops::Bound::Unbounded));
        let entries = from.take_while(|(index, _)| range.contains(index));
        Ok(entries.map(|(_, entry)| serde_json::from_slice(entry)).collect::<Result<_, _>>()?)
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.shared.held.lock().pointers.vote)
    }
}

impl RaftLogStorage<Types> for Storage {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let held = self.shared.held.lock();
        let last = held.entries.values().next_back().map(|entry| serde_json::from_slice::<EntryOf<Types>>(entry));
        let last_log_id = last.transpose()?.map(|entry| entry.log_id()).or(held.pointers.purged);
        Ok(LogState { last_purged_log_id: held.pointers.purged, last_log_id })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.edit(Edit::Vote(*vote)).await
    }

    async fn save_committed(&mut self, committed: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.edit(Edit::Committed(committed)).await
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogIdOf<Types>>> {
        Ok(self.shared.held.lock().pointers.committed)
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = EntryOf<Types>> + Send,
        I::IntoIter: Send,
    {
        let encode = |entry: EntryOf<Types>| Ok((entry.index(), serde_json::to_vec(&entry)?));
        let entries = entries.into_iter().map(encode).collect::<io::Result<_>>()?;
        self.edit(Edit::Append(entries)).await?;
        callback.io_completed(Ok(()));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.edit(Edit::Truncate(last.map_or(0, |last| last.index + 1))).await
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        self.edit(Edit::Purge(last)).await
    }
}

#[cfg(test)]
mod tests {
    use openraft::StorageError;
    use openraft::testing::log::{StoreBuilder, Suite};
    use openraft::testing::{blank_ent, log_id};

    use super::*;
    use crate::membership::raft::machine::Machine;
    use crate::storage::SimulatedDisk;
    use crate::storage::tests::mutate;

    struct Builder;

    impl StoreBuilder<Types, Storage, Machine> for Builder {
        async fn build(&self) -> Result<((), Storage, Machine), StorageError<Types>> {
            let storage = open(SimulatedDisk::new(1).mount(), true).await.unwrap();
            Ok(((), storage.clone(), Machine::open(storage).unwrap()))
        }
    }

    #[tokio::test(start_paused = true)]
    async fn it_passes_the_suite_of_openraft() {
        Suite::test_all(Builder).await.unwrap();
    }

    async fn contents(storage: &mut Storage) -> String {
        let pointers = (storage.read_vote().await, storage.read_committed().await, storage.get_log_state().await);
        format!("{pointers:?} {:?} {:?}", storage.try_get_log_entries(..).await, storage.load_snapshot())
    }

    async fn edit(storage: &mut Storage, step: u64) -> io::Result<()> {
        let id = |back| log_id::<Types>(1, 1, step / 6 * 3 + 2 - back);
        match step % 6 {
            0 => {
                storage.append([2, 1, 0].map(|back| blank_ent::<Types>(1, 1, id(back).index)), IOFlushed::noop()).await
            }
            1 => storage.save_vote(&VoteOf::<Types>::new(step, 1)).await,
            2 => storage.save_committed(Some(id(1))).await,
            3 => storage.save_snapshot(vec![step as u8; 9]).await,
            4 => storage.purge(id(2)).await,
            _ => storage.truncate_after(Some(id(1))).await,
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_power_cut_keeps_every_finished_edit_and_damage_never_passes() {
        let mut storage = open(SimulatedDisk::new(0).mount(), true).await.unwrap();
        let mut expected = vec![contents(&mut storage).await];
        for step in 0..12 {
            edit(&mut storage, step).await.unwrap();
            expected.push(contents(&mut storage).await);
        }
        for seed in 0..100 {
            let (mut random, drive, mut done) = (fastrand::Rng::with_seed(seed), SimulatedDisk::new(seed), 0);
            let mut storage = open(drive.mount(), true).await.unwrap();
            drive.fail_after(random.u32(1..80));
            while done < 11 && edit(&mut storage, done as u64).await.is_ok() {
                done += 1;
            }
            drive.cut_power();
            let found = contents(&mut open(drive.mount(), false).await.unwrap()).await;
            assert!(expected[done..=done + 1].contains(&found), "seed {seed}: {found}");

            drive.damage(RAFT_FILE, |bytes| mutate(bytes, &mut random));
            match open(drive.mount(), false).await {
                Ok(mut storage) => assert_eq!(contents(&mut storage).await, found, "seed {seed}"),
                Err(error) => assert!(error.message().contains("raft is corrupt"), "seed {seed}: {error}"),
            }
        }
    }
}
