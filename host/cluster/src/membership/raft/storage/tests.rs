//! The storage against openraft's suite, power cuts, damage and a slow disk.

use std::time::Duration;

use openraft::StorageError;
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::testing::{blank_ent, log_id};

use super::*;
use crate::Clock;
use crate::membership::raft::machine::Machine;
use crate::storage::SimulatedDisk;
use crate::storage::tests::mutate;

async fn open_on(disk: &SimulatedDisk, fresh: bool) -> Result<Storage> {
    open(&Env::new(disk.mount(), Clock::simulated(0)), fresh).await
}

struct Builder;

impl StoreBuilder<Types, Storage, Machine> for Builder {
    async fn build(&self) -> Result<((), Storage, Machine), StorageError<Types>> {
        let storage = open_on(&SimulatedDisk::new(1), true).await.unwrap();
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
    let edited = match step % 6 {
        0 => storage.append([2, 1, 0].map(|back| blank_ent::<Types>(1, 1, id(back).index)), IOFlushed::noop()).await,
        1 => storage.save_vote(&VoteOf::<Types>::new(step, 1)).await,
        2 => storage.save_committed(Some(id(1))).await,
        3 => storage.save_snapshot(vec![step as u8; 9]).await,
        4 => storage.purge(id(2)).await,
        _ => storage.truncate_after(Some(id(1))).await,
    };
    edited.and(storage.synced().await)
}

#[tokio::test(start_paused = true)]
async fn a_power_cut_keeps_every_finished_edit_and_damage_never_passes() {
    let mut storage = open_on(&SimulatedDisk::new(0), true).await.unwrap();
    let mut expected = vec![contents(&mut storage).await];
    for step in 0..12 {
        edit(&mut storage, step).await.unwrap();
        expected.push(contents(&mut storage).await);
    }
    for seed in 0..100 {
        let (mut random, drive, mut done) = (fastrand::Rng::with_seed(seed), SimulatedDisk::new(seed), 0);
        let mut storage = open_on(&drive, true).await.unwrap();
        drive.fail_after(random.u32(1..80));
        while done < 11 && edit(&mut storage, done as u64).await.is_ok() {
            done += 1;
        }
        drive.cut_power();
        let found = contents(&mut open_on(&drive, false).await.unwrap()).await;
        assert!(expected[done..=done + 1].contains(&found), "seed {seed}: {found}");

        drive.damage(RAFT_FILE, |bytes| mutate(bytes, &mut random));
        match open_on(&drive, false).await {
            Ok(mut storage) => assert_eq!(contents(&mut storage).await, found, "seed {seed}"),
            Err(error) => assert!(error.message().contains("raft is corrupt"), "seed {seed}: {error}"),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_new_vote_waits_for_the_disk_and_other_edits_share_a_sync() {
    const SECOND: Duration = Duration::from_secs(1);
    let drive = SimulatedDisk::new(0);
    let mut storage = open_on(&drive, true).await.unwrap();
    drive.set_delays(SECOND..=SECOND);
    let start = tokio::time::Instant::now();
    storage.save_vote(&VoteOf::<Types>::new(1, 1)).await.unwrap();
    assert_eq!(start.elapsed(), SECOND);

    storage.save_vote(&VoteOf::<Types>::new_committed(1, 1)).await.unwrap();
    storage.append((0..3).map(|index| blank_ent::<Types>(1, 1, index)), IOFlushed::noop()).await.unwrap();
    storage.save_committed(Some(log_id::<Types>(1, 1, 1))).await.unwrap();
    storage.truncate_after(Some(log_id::<Types>(1, 1, 1))).await.unwrap();
    storage.purge(log_id::<Types>(1, 1, 0)).await.unwrap();
    assert_eq!((storage.try_get_log_entries(..).await.unwrap().len(), start.elapsed()), (1, SECOND));
    storage.synced().await.unwrap();
    assert_eq!(start.elapsed(), 2 * SECOND);
    drive.cut_power();
    assert_eq!(contents(&mut open_on(&drive, false).await.unwrap()).await, contents(&mut storage).await);
}
