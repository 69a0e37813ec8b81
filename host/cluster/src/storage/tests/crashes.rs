//! Random work, cut short at a random write, over and over on one disk.

use super::*;

/// What a copy should hold.
#[derive(Clone, Default)]
struct Expected {
    entries: Vec<Arc<Entry>>,
    committed: usize,
}

type Copies = BTreeMap<u32, Expected>;

#[tokio::test(start_paused = true)]
async fn a_crash_keeps_all_that_was_synced_and_a_prefix_of_the_rest() {
    for seed in 0..30 {
        println!("seed {seed}");
        let (mut random, drive) = (fastrand::Rng::with_seed(seed), SimulatedDisk::new(seed));
        drive.claim_size(64 << 10);
        // Each is what the disk may hold after the next crash.
        let (mut allowed, mut fresh) = (vec![Copies::new()], true);
        for _ in 0..8 {
            let volume = drive.mount();
            drive.fail_after(random.u32(1..400));
            match Disk::open(env(volume), &map(), &Memory::unlimited(), fresh).await {
                Ok((disk, recovery)) => {
                    fresh = false;
                    allowed = work_until_it_fails(&disk, identify(recovery, allowed), &mut random).await;
                }
                Err(error) => assert!(drive.is_failing(), "{error}"),
            }
            if random.u8(..4) > 0 {
                drive.cut_power();
            }
        }
    }
}

/// Which of the allowed contents were recovered.
fn identify(recovery: Recovery, allowed: Vec<Copies>) -> Copies {
    assert!(recovery.damaged.is_empty() && !recovery.log_lost, "a crash passed for damage");
    let applied: Vec<_> = recovery.copies.iter().map(|copy| (copy.at.number, copy.state.last.1)).collect();
    let mut found = contents(recovery);
    found.retain(|_, (last, _)| *last > 0);
    let fits = |copies: &Copies| {
        let held = copies.iter().filter(|(_, copy)| !copy.entries.is_empty());
        let expected =
            held.map(|(&number, copy)| (number, (copy.entries.len() as u64, rows_of(&state_of(&copy.entries)))));
        let committed = |number| copies.get(number).map_or(0, |copy| copy.committed as u64);
        found == expected.collect() && applied.iter().all(|(number, last)| *last <= committed(number))
    };
    allowed.into_iter().rfind(fits).expect("the disk holds what it never held, or less than it synced")
}

async fn work_until_it_fails(disk: &Disk, mut copies: Copies, random: &mut fastrand::Rng) -> Vec<Copies> {
    let mut steps = vec![(disk.last_ticket(), copies.clone())];
    loop {
        let number = random.u32(..PARTITIONS);
        if change(disk, at(number), copies.entry(number).or_default(), random).await.is_err() {
            break;
        }
        steps.push((disk.last_ticket(), copies.clone()));
        let pause = Duration::from_millis(random.u64(..3));
        if random.bool() && tokio::time::timeout(pause, disk.failed()).await.is_ok() {
            break;
        }
    }
    let synced = *disk.synced().borrow();
    steps.into_iter().filter(|(ticket, _)| *ticket >= synced).map(|(_, copies)| copies).collect()
}

async fn change(disk: &Disk, at: PartitionId, copy: &mut Expected, random: &mut fastrand::Rng) -> Result<()> {
    let next = |seq: usize, random: &mut fastrand::Rng| {
        // Now and then larger than a file of the log.
        let padding = if random.u8(..30) == 0 { 70_000 } else { random.usize(..300) };
        entry(seq as u64, [(random.i64(0..8), format!("{}{}", random.u64(..), " ".repeat(padding)))])
    };
    match random.u8(..20) {
        0 => {
            *copy = Expected::default();
            disk.remove(at);
        }
        1 => {
            copy.entries.truncate(random.usize(copy.committed..=copy.entries.len()));
            disk.truncate(at, copy.entries.len() as u64);
        }
        2 => {
            let entries: Vec<_> = (1..random.usize(1..6)).map(|seq| next(seq, random)).collect();
            disk.rebase(
                disk.write_checkpoints(vec![(at, state_of(&entries).image())]).await?.remove(0),
                Some(Vec::new()),
            );
            *copy = Expected { committed: entries.len(), entries };
        }
        3..=6 => {
            let image = state_of(&copy.entries[..copy.committed]).image();
            let later = random.bool().then(|| copy.entries[copy.committed..].to_vec());
            disk.rebase(disk.write_checkpoints(vec![(at, image)]).await?.remove(0), later);
        }
        _ => {
            if random.bool() {
                copy.committed = random.usize(copy.committed..=copy.entries.len());
            }
            let entry = next(copy.entries.len() + 1, random);
            copy.entries.push(entry.clone());
            disk.append(at, entry, copy.committed as u64);
        }
    }
    Ok(())
}
