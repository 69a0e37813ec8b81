//! The folder under crashes, damage and endless writes.

mod crashes;
mod damage;
mod migration;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use wasmgrid_model::{
    Assignment, CacheDef, CacheId, Change, ChangeKind, ClusterMap, ColumnDef, Entry, EntryKind, Group, GroupId, Memory,
    NodeId, PartitionId, Result, Schema, Stamp, WriteId,
};
use wasmgrid_record::{Batch, Type, ValueRef};

pub(crate) use self::damage::mutate;
use super::*;

const PARTITIONS: u32 = 3;
const NOTE_BYTES: usize = 1000;

type Rows = BTreeMap<i64, String>;

fn at(number: u32) -> PartitionId {
    PartitionId::new(GroupId(1), number)
}

fn cache() -> Arc<CacheDef> {
    let schema = Schema::new(&ColumnDef::parse_list("id int, note text").unwrap(), &["id".into()], None).unwrap();
    let (id, group) = (CacheId(1), GroupId(1));
    Arc::new(CacheDef::new(id, group, "notes", schema))
}

fn map() -> ClusterMap {
    let (id, name, partitions) = (GroupId(1), "notes".into(), vec![Assignment::default(); PARTITIONS as usize]);
    let group = Group { id, name, replicated: false, backups: 0, memory_only: false, label: None, partitions };
    let (groups, caches) = ([(id, Arc::new(group))].into(), [cache()].into_iter().collect());
    ClusterMap { groups, caches, last_id: 1, ..ClusterMap::default() }
}

fn entry(seq: u64, notes: impl IntoIterator<Item = (i64, String)>) -> Arc<Entry> {
    let mut rows = Batch::new([Type::Int, Type::Text]);
    for (id, note) in notes {
        rows.columns[0].push(ValueRef::Int(id)).unwrap();
        rows.columns[1].push(ValueRef::Text(&note)).unwrap();
    }
    let changes = vec![Change { cache: CacheId(1), kind: ChangeKind::Put, columns: vec![0, 1], rows }];
    entry_of(seq, changes)
}

fn entry_of(seq: u64, changes: Vec<Change>) -> Arc<Entry> {
    let kind = EntryKind::Write { id: WriteId::Auto { caller: 1, stamp: seq }, answer: vec![1], changes };
    Arc::new(Entry { epoch: 1, seq, stamp: Stamp { map_index: 1, counter: seq }, time: seq, growth_bytes: 1, kind })
}

fn log_bytes(drive: &SimulatedDisk) -> u64 {
    drive.files().into_iter().filter(|(name, _)| name.starts_with(LOG_FILE)).map(|(_, bytes)| bytes).sum()
}

fn state_of<'a>(entries: impl IntoIterator<Item = &'a Arc<Entry>>) -> State {
    let mut state = State::new(&Memory::unlimited(), &[cache()]);
    entries.into_iter().for_each(|entry| state.apply(entry));
    state
}

fn rows_of(state: &State) -> Rows {
    let mut rows = Rows::new();
    for batch in state.store.snapshot().scan(CacheId(1), &[0, 1], wasmgrid_store::Rows::All).unwrap().batches() {
        rows.extend((0..batch.len()).map(|row| match (batch.columns[0].get(row), batch.columns[1].get(row)) {
            (ValueRef::Int(id), ValueRef::Text(note)) => (id, note.to_owned()),
            other => panic!("{other:?}"),
        }));
    }
    rows
}

/// Each copy's last entry and rows, with its pending entries applied.
fn contents(recovery: Recovery) -> BTreeMap<u32, (u64, Rows)> {
    let whole = |Recovered { at, mut state, pending }| {
        pending.iter().for_each(|entry| state.apply(entry));
        (at.number, (state.last.1, rows_of(&state)))
    };
    recovery.copies.into_iter().map(whole).collect()
}

fn env(volume: Arc<dyn Volume>) -> Env {
    Env::new(volume, crate::Clock::system())
}

async fn open(drive: &SimulatedDisk, fresh: bool) -> Result<(Disk, Recovery)> {
    Disk::open(env(drive.mount()), &map(), &Memory::unlimited(), fresh).await
}

/// A disk, with the state of its copies, every entry of which commits at once.
struct Writer {
    disk: Disk,
    states: Vec<State>,
    checkpointed_bytes: u64,
    /// But for these.
    stuck: BTreeMap<PartitionId, Arc<Entry>>,
}

impl Writer {
    async fn new(drive: &SimulatedDisk) -> Self {
        let states = (0..PARTITIONS).map(|_| state_of([])).collect();
        Self { disk: open(drive, true).await.unwrap().0, states, checkpointed_bytes: 0, stuck: BTreeMap::new() }
    }

    async fn put(&mut self, number: u32, ids: std::ops::Range<i64>, note: &str) {
        self.write(number, ids.map(|id| (id, note.to_owned()))).await;
    }

    /// Puts notes that no checkpoint makes smaller.
    async fn fill(&mut self, number: u32, ids: std::ops::Range<i64>) {
        let mut random = fastrand::Rng::with_seed(ids.start as u64);
        let mut note = || (0..NOTE_BYTES).map(|_| char::from(random.u8(1..128))).collect();
        self.write(number, ids.map(|id| (id, note()))).await;
    }

    async fn write(&mut self, number: u32, notes: impl Iterator<Item = (i64, String)>) {
        let state = &mut self.states[number as usize];
        let entry = entry(state.last.1 + 1, notes);
        state.apply(&entry);
        self.disk.reach(self.disk.append(at(number), entry, state.last.1)).await.unwrap();
    }

    async fn delete(&mut self, number: u32, ids: std::ops::Range<i64>) {
        let (state, mut rows) = (&mut self.states[number as usize], Batch::new([Type::Int]));
        ids.for_each(|id| rows.columns[0].push(ValueRef::Int(id)).unwrap());
        let change = Change { cache: CacheId(1), kind: ChangeKind::Delete, columns: vec![0], rows };
        let entry = entry_of(state.last.1 + 1, vec![change]);
        state.apply(&entry);
        self.disk.reach(self.disk.append(at(number), entry, state.last.1)).await.unwrap();
    }

    async fn checkpoint(&mut self, at: PartitionId) {
        let image = self.states[at.number as usize].image();
        self.checkpointed_bytes +=
            image.snapshot.all_segments().map(|(_, segment)| segment.bytes() as u64).sum::<u64>();
        let checkpoint = self.disk.write_checkpoints(vec![(at, image)]).await.unwrap().remove(0);
        let later = self.stuck.get(&at).map(|entry| vec![entry.clone()]);
        self.disk.reach(self.disk.rebase(checkpoint, later)).await.unwrap();
        // Time for the old one to go.
        tokio::time::sleep(Duration::from_millis(5)).await;
    }

    async fn keep_up(&mut self) {
        for at in self.disk.due_checkpoints() {
            self.checkpoint(at).await;
        }
    }

    fn contents(&self) -> BTreeMap<u32, (u64, Rows)> {
        (0..).zip(&self.states).map(|(number, state)| (number, (state.last.1, rows_of(state)))).collect()
    }
}

#[tokio::test(start_paused = true)]
async fn entries_not_known_to_be_committed_come_back_pending() {
    let drive = SimulatedDisk::new(1);
    let (disk, _) = open(&drive, true).await.unwrap();
    for (seq, committed) in [(1, 0), (2, 1), (3, 1), (4, 2)] {
        disk.append(at(0), entry(seq, [(1, seq.to_string())]), committed);
    }
    disk.reach(disk.truncate(at(0), 3)).await.unwrap();
    drive.cut_power();
    let copy = open(&drive, false).await.unwrap().1.copies.remove(0);
    assert_eq!(rows_of(&copy.state), [(1, "2".to_owned())].into());
    assert_eq!(copy.pending, [entry(3, [(1, "3".to_owned())])]);
}

#[tokio::test(start_paused = true)]
async fn a_load_is_checkpointed_in_proportion_and_overwrites_level_off() {
    const ROWS: i64 = 4000;
    let drive = SimulatedDisk::new(1);
    let live_bytes = ROWS as u64 * u64::from(PARTITIONS) * NOTE_BYTES as u64;
    let mut writer = Writer::new(&drive).await;
    for round in 0..5 {
        for (first, number) in (0..ROWS).step_by(50).flat_map(|first| (0..PARTITIONS).map(move |n| (first, n))) {
            writer.fill(number, first..first + 50).await;
            writer.keep_up().await;
            let used: u64 = drive.files().values().sum();
            assert!(used <= 3 * live_bytes, "{used} bytes on disk for {live_bytes} in round {round}");
        }
        assert!(writer.checkpointed_bytes <= 3 * live_bytes * (round + 1));
    }
    drive.cut_power();
    assert_eq!(contents(open(&drive, false).await.unwrap().1), writer.contents());
}

#[tokio::test(start_paused = true)]
async fn an_entry_that_cannot_commit_does_not_pin_the_log() {
    let drive = SimulatedDisk::new(1);
    drive.claim_size(1 << 20);
    let mut writer = Writer::new(&drive).await;
    let stuck = entry(1, [(1, "stuck".to_owned())]);
    writer.disk.append(at(0), stuck.clone(), 0);
    writer.stuck.insert(at(0), stuck.clone());
    for _ in 0..400 {
        writer.put(1, 0..1, &"x".repeat(10_000)).await;
        writer.keep_up().await;
    }
    assert!(log_bytes(&drive) < 200 << 10, "{:?}", drive.files());
    drive.cut_power();
    let copies = open(&drive, false).await.unwrap().1.copies;
    assert_eq!(copies.into_iter().find(|copy| copy.at == at(0)).unwrap().pending, [stuck]);
}

#[tokio::test(start_paused = true)]
async fn room_runs_out_before_the_disk_does() {
    let drive = SimulatedDisk::new(1);
    drive.set_capacity(16 << 20);
    let (mut writer, mut batches) = (Writer::new(&drive).await, 0);
    while writer.disk.room().0 > 100_000 {
        writer.fill(batches as u32 % PARTITIONS, batches * 50..batches * 50 + 50).await;
        writer.keep_up().await;
        batches += 1;
    }
    assert!(batches > 60, "only {batches} batches fitted");
    for number in 0..PARTITIONS {
        writer.checkpoint(at(number)).await;
    }
    drive.cut_power();
    assert_eq!(contents(open(&drive, false).await.unwrap().1), writer.contents());
}

#[tokio::test(start_paused = true)]
async fn deletes_leave_a_full_disk_the_room_to_checkpoint_and_then_free_it() {
    let drive = SimulatedDisk::new(1);
    drive.set_capacity(16 << 20);
    let (mut writer, mut rows) = (Writer::new(&drive).await, 0);
    while writer.disk.room().0 > 100_000 {
        writer.fill(0, rows..rows + 50).await;
        writer.keep_up().await;
        rows += 50;
    }
    // They name rows that are not there, so the next checkpoint is as large as the last.
    let mut deletes = 0;
    while writer.disk.room().1 > 100_000 {
        writer.delete(0, 1 << 60..(1 << 60) + 10_000).await;
        deletes += 1;
    }
    assert!(deletes > 5, "only {deletes} deletes fitted");
    writer.keep_up().await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(writer.disk.room().1 > 500_000, "{:?}", writer.disk.room());
    writer.delete(0, rows / 100..rows).await;
    writer.keep_up().await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(drive.files().values().sum::<u64>() < 1 << 20, "{:?}", drive.files());
}

#[tokio::test(start_paused = true)]
async fn a_replay_compacts_as_it_goes() {
    const BUDGET: u64 = 2 << 20;
    let drive = SimulatedDisk::new(1);
    let (mut writer, note) = (Writer::new(&drive).await, "x".repeat(1000));
    for round in 0..60 {
        writer.put(round % PARTITIONS, 0..450, &note).await;
    }
    let memory = Memory::new(BUDGET);
    let (_, recovery) = Disk::open(env(drive.mount()), &map(), &memory, false).await.unwrap();
    assert!(memory.used() < BUDGET, "{} bytes are in use", memory.used());
    assert_eq!(contents(recovery), writer.contents());
}

#[tokio::test(start_paused = true)]
async fn a_failed_or_stalled_write_is_never_synced() {
    for (stall, cause) in [(false, "has failed"), (true, "more than 30 s")] {
        let drive = SimulatedDisk::new(1);
        let (disk, _) = open(&drive, true).await.unwrap();
        if stall {
            drive.set_delay(Duration::from_secs(1_000_000))
        } else {
            drive.fail_after(1)
        }
        let ticket = disk.append(at(0), entry(1, []), 0);
        let error = disk.reach(ticket).await.unwrap_err();
        assert!(error.message().contains("simulated/log") && error.message().contains(cause), "{error}");
        assert!(*disk.synced().borrow() < ticket);
    }
}

#[tokio::test(start_paused = true)]
async fn the_copies_of_a_dropped_group_go_but_not_those_of_an_unknown_one() {
    let drive = SimulatedDisk::new(1);
    let mut writer = Writer::new(&drive).await;
    writer.put(0, 0..1, "a").await;
    writer.checkpoint(at(0)).await;
    let (memory, mut map) = (Memory::unlimited(), ClusterMap::default());
    let refusal = Disk::open(env(drive.mount()), &map, &memory, false).await.err().unwrap();
    assert!(refusal.message().contains("older than the log"), "{refusal}");
    map.last_id = 1;
    let (disk, recovery) = Disk::open(env(drive.mount()), &map, &memory, false).await.unwrap();
    disk.close().await;
    assert!(recovery.copies.is_empty() && drive.files().keys().all(|name| name.starts_with(LOG_FILE)));
}

#[tokio::test]
async fn a_real_folder_is_locked_until_it_is_closed_and_keeps_its_rows() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a/b");
    let volume: Arc<dyn Volume> = Arc::new(Folder::open(&path).unwrap());
    assert_eq!(Identity::load(&*volume), Ok(None));
    let identity = Identity { node: NodeId(7), name: "n1".into(), cluster: Some(u64::MAX), incarnation: 3, version: 2 };
    identity.save(&*volume).unwrap();
    let (disk, _) = Disk::open(env(volume), &map(), &Memory::unlimited(), true).await.unwrap();
    assert!(Folder::open(&path).err().unwrap().message().contains("in use"));

    let entries = [1, 2].map(|seq| entry(seq, [(seq as i64, "a".to_owned())]));
    disk.rebase(
        disk.write_checkpoints(vec![(at(0), state_of(&entries[..1]).image())]).await.unwrap().remove(0),
        Some(Vec::new()),
    );
    disk.append(at(0), entries[1].clone(), 1);
    disk.close().await;
    drop(disk);

    let volume = Arc::new(Folder::open(&path).unwrap());
    assert_eq!(Identity::load(&*volume), Ok(Some(identity)));
    let (_, recovery) = Disk::open(env(volume), &map(), &Memory::unlimited(), false).await.unwrap();
    assert_eq!(contents(recovery), [(0, (2, rows_of(&state_of(&entries))))].into());
}
