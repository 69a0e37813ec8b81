//! A log of the first format, under crashes at every step of its rewriting.

use redb::TableDefinition;

use super::*;
use crate::storage::format::to_bytes;

const CHUNK_BYTES: usize = 300;

/// Partition 0 has a checkpoint, 1 has a truncated entry and a pending one, and the oldest commit is half removed.
async fn first_format(drive: &SimulatedDisk) -> BTreeMap<u32, (u64, Rows)> {
    let note = |seq: u64, text: &str| entry(seq, [(seq as i64 % 3, text.repeat(200))]);
    let (first, second) = ([1, 2, 3, 4].map(|seq| note(seq, "a")), [1, 2].map(|seq| note(seq, "b")));
    let append = |number, committed: u64, entry: &Entry| {
        let EntryKind::Write { id, answer, changes } = &entry.kind else { panic!("the first format has only writes") };
        to_bytes(&(0u8, at(number), committed, entry.epoch, entry.seq, entry.time, id, answer, changes)).unwrap()
    };
    let commits = [
        [append(0, 0, &first[0]), append(0, 1, &first[1])].concat(),
        [append(0, 2, &first[2]), append(1, 0, &second[0]), append(1, 1, &note(2, "dropped"))].concat(),
        to_bytes(&(1u8, at(1), 1u64)).unwrap(),
        [append(0, 3, &first[3]), append(1, 1, &second[1])].concat(),
    ];
    let volume = drive.mount();
    let stored = Checkpoint::write(volume.clone(), at(0), 1, state_of(&first[..2]).image(), 0).unwrap().keep();
    let fill = |transaction: &redb::WriteTransaction| {
        let mut steps = transaction.open_table(TableDefinition::<(u64, u32), &[u8]>::new("steps"))?;
        for (ticket, commit) in (1..).map(|n| n * 1000).zip(&commits) {
            for (number, chunk) in (0..).zip(commit.chunks(CHUNK_BYTES)).skip(usize::from(ticket == 1000)) {
                steps.insert((ticket, number), chunk)?;
            }
        }
        let checkpoints = TableDefinition::<(u32, u32), &[u8]>::new("checkpoints");
        transaction.open_table(checkpoints)?.insert((1, 0), &*to_bytes(&stored)?)?;
        let losses = to_bytes(&(vec![at(2)], false))?;
        transaction.open_table(TableDefinition::<(), &[u8]>::new("losses"))?.insert((), &*losses)?;
        Ok(())
    };
    Database::create(&*volume, LOG_FILE, fill).unwrap();
    [(0, (4, rows_of(&state_of(&first)))), (1, (2, rows_of(&state_of(&second))))].into()
}

#[tokio::test(start_paused = true)]
async fn the_first_format_opens_whole_wherever_a_crash_interrupts() {
    for (seed, cut_power) in [(1, false), (2, true), (3, true), (4, true)] {
        for changes in 1.. {
            let drive = SimulatedDisk::new(seed * 1000 + u64::from(changes));
            let expected = first_format(&drive).await;
            let volume = drive.mount();
            drive.fail_after(changes);
            let finished = Disk::open(env(volume), &map(), &Memory::unlimited(), false).await.is_ok();
            if cut_power {
                drive.cut_power();
            }
            let (_, recovery) = open(&drive, false).await.unwrap();
            assert_eq!((recovery.log_lost, &recovery.damaged[..]), (false, &[at(2)][..]), "after {changes} changes");
            assert_eq!(recovery.copies.iter().map(|copy| copy.pending.len()).collect::<Vec<_>>(), [1, 1]);
            assert_eq!(contents(recovery), expected, "after {changes} changes");
            if finished {
                assert!(changes > 15, "it took only {changes} changes");
                break;
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_damaged_log_of_the_first_format_is_reported_and_its_checkpoints_are_kept() {
    let drive = SimulatedDisk::new(1);
    first_format(&drive).await;
    drive.damage(LOG_FILE, |bytes| bytes.truncate(5000));
    let (_, recovery) = open(&drive, false).await.unwrap();
    assert!(recovery.log_lost && drive.files().contains_key("log.damaged"));
    assert_eq!(contents(recovery).into_iter().map(|(number, (last, _))| (number, last)).collect::<Vec<_>>(), [(0, 2)]);
}
