//! Files that were changed or lost: each gives the right rows or is reported, and none causes a panic.

use super::*;

/// Each partition has a checkpoint and entries after it, in more than one file. The process is killed, or ends in order.
async fn written(drive: &SimulatedDisk, close: bool) -> BTreeMap<u32, (u64, Rows)> {
    drive.claim_size(128 << 10);
    let mut writer = Writer::new(drive).await;
    // A full file takes commits until the next is made, so each step waits for that.
    let pause = || tokio::time::sleep(Duration::from_secs(1));
    for number in 0..PARTITIONS {
        writer.put(number, 0..20, "in the checkpoint").await;
        pause().await;
        writer.checkpoint(at(number)).await;
        pause().await;
        writer.put(number, 10..30, "in the log").await;
        pause().await;
    }
    writer.put(0, 0..1, "in the last commit").await;
    pause().await;
    if close {
        writer.disk.close().await;
    }
    drive.unmount();
    writer.contents()
}

/// The log's file that was being written.
fn last_file(drive: &SimulatedDisk) -> String {
    drive.files().into_keys().max_by_key(|name| name.strip_prefix("log-").map(|n| n.parse::<u64>().unwrap())).unwrap()
}

/// Changes, cuts or blanks a part of a file that is in use.
pub(crate) fn mutate(bytes: &mut Vec<u8>, random: &mut fastrand::Rng) {
    let used: Vec<usize> =
        (0..bytes.len()).step_by(64).filter(|&at| bytes[at..].iter().take(4).any(|&b| b != 0)).collect();
    let at = (used[random.usize(..used.len())] + random.usize(..64)).min(bytes.len() - 1);
    match random.u8(..8) {
        0 => bytes.truncate(at),
        1 => bytes[at..].iter_mut().take(512).for_each(|byte| *byte = 0),
        2 => bytes[at..].iter_mut().take(16).for_each(|byte| *byte = random.u8(..)),
        _ => bytes[at] ^= 1 << random.u8(..8),
    }
}

#[tokio::test(start_paused = true)]
async fn a_mutated_file_is_harmless_or_reported() {
    let mut reported = 0;
    for seed in 0..200 {
        println!("seed {seed}");
        let (mut random, drive) = (fastrand::Rng::with_seed(seed), SimulatedDisk::new(seed));
        let mut expected = written(&drive, random.bool()).await;
        let name = if seed % 4 == 0 { last_file(&drive) } else { random.choice(drive.files().into_keys()).unwrap() };
        drive.damage(&name, |bytes| mutate(bytes, &mut random));
        let (_, recovery) = open(&drive, false).await.unwrap();
        reported += usize::from(recovery.log_lost || !recovery.damaged.is_empty());
        if !recovery.log_lost {
            expected.retain(|&number, _| !recovery.damaged.contains(&at(number)));
            assert_eq!(contents(recovery), expected);
        }
    }
    assert!(reported > 40, "only {reported} mutations mattered");
}

#[tokio::test(start_paused = true)]
async fn a_last_commit_that_is_corrupt_does_not_pass_for_a_torn_one() {
    let drive = SimulatedDisk::new(1);
    written(&drive, false).await;
    drive.damage(&last_file(&drive), |bytes| {
        let at = bytes.windows(11).position(|window| window == b"last commit").unwrap();
        bytes[at] ^= 1;
    });
    for _ in 0..2 {
        let recovery = open(&drive, false).await.unwrap().1;
        assert!(recovery.log_lost);
        assert_eq!(contents(recovery).values().map(|(last, _)| *last).collect::<Vec<_>>(), [2, 2, 2]);
        drive.cut_power();
    }
}

#[tokio::test(start_paused = true)]
async fn bytes_after_the_end_of_the_log_are_dropped() {
    for (extra, close) in [(1, false), (100, true), (4096, false), (4096, true), (100_000, false), (100_000, true)] {
        let drive = SimulatedDisk::new(1);
        let expected = written(&drive, close).await;
        drive.damage(&last_file(&drive), |bytes| bytes.extend(std::iter::repeat_n(0xab, extra)));
        let (_, recovery) = open(&drive, false).await.unwrap();
        assert!(!recovery.log_lost, "{extra} bytes");
        assert_eq!(contents(recovery), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_loss_is_reported_until_it_is_forgotten() {
    for (prefix, damaged, log_lost, copies) in
        [("checkpoint-1-1-", vec![at(1)], false, 2), (LOG_FILE, vec![], true, 3), ("log-", vec![], true, 3)]
    {
        let drive = SimulatedDisk::new(1);
        written(&drive, true).await;
        drive.delete(&drive.files().into_keys().find(|name| name.starts_with(prefix)).unwrap());
        for forget in [false, true] {
            let (disk, recovery) = open(&drive, false).await.unwrap();
            assert_eq!((&recovery.damaged, recovery.log_lost, recovery.copies.len()), (&damaged, log_lost, copies));
            if forget {
                disk.forget_losses().await.unwrap();
            }
            drive.cut_power();
        }
        let (_, recovery) = open(&drive, false).await.unwrap();
        assert!(recovery.damaged.is_empty() && !recovery.log_lost);
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_of_a_newer_format_is_refused_and_left_alone() {
    for prefix in ["checkpoint", LOG_FILE, "log-"] {
        let drive = SimulatedDisk::new(1);
        written(&drive, true).await;
        let name = drive.files().into_keys().find(|name| name.starts_with(prefix)).unwrap();
        let newer = format::header(format::FOLDER_VERSION + 1);
        drive.damage(&name, |bytes| bytes[..newer.len()].copy_from_slice(&newer));
        let error = open(&drive, false).await.err().unwrap();
        assert!(error.message().contains(&name) && error.message().contains("newer format"), "{error}");
        assert!(drive.files().contains_key(&name));
    }
}

#[test]
fn an_identity_that_is_changed_or_missing_is_named() {
    let identity = Identity { node: NodeId(7), name: "n1".into(), cluster: None, incarnation: 1, version: 0 };
    let drive = SimulatedDisk::new(1);
    let volume = drive.mount();
    identity.save(&*volume).unwrap();
    for at in 0..drive.files()["identity"] as usize {
        identity.save(&*volume).unwrap();
        drive.damage("identity", |bytes| if at % 2 == 0 { bytes[at] ^= 0x10 } else { bytes.truncate(at) });
        assert!(Identity::load(&*volume).unwrap_err().message().contains("identity is corrupt"), "byte {at}");
    }
    drive.delete("identity");
    volume.create(RAFT_FILE).unwrap();
    assert!(Identity::load(&*volume).unwrap_err().message().contains("identity is missing"));
}

#[test]
fn rows_of_every_type_read_back_and_any_change_to_them_is_noticed() {
    let cells = [
        ("bool", "true"),
        ("int", "-7"),
        ("float", "0.5"),
        ("decimal(12,2)", "1.50"),
        ("decimal(38,0)", "99999999999999999999999999999999999999"),
        ("text", "é"),
        ("bytes", "0x00ff"),
        ("date", "2024-02-29"),
        ("timestamp", "2024-02-29T01:02:03Z"),
    ];
    let columns: String = (0..).zip(cells).map(|(at, (ty, _))| format!(", c{at} {ty}")).collect();
    let schema =
        Schema::new(&ColumnDef::parse_list(&format!("id int{columns}")).unwrap(), &["id".into()], None).unwrap();
    let mut rows = schema.batch(&schema.all()).unwrap();
    [1, 2].into_iter().for_each(|id| rows.columns[0].push(ValueRef::Int(id)).unwrap());
    for (column, (_, text)) in rows.columns[1..].iter_mut().zip(cells) {
        column.push_null();
        column.push(wasmgrid_record::Value::parse(column.ty(), text).unwrap().as_ref()).unwrap();
    }

    let mut writer = RowsWriter::new(Vec::new(), b"about").unwrap();
    writer.write(CacheId(3), &wasmgrid_store::Segment::seal(&schema, &schema.all(), &rows)[0]).unwrap();
    let file = writer.finish().unwrap();

    let read = |file: &[u8]| {
        let (mut reader, description) = RowsReader::new(file)?;
        let Some(StoredRows::Sealed(cache, segment)) = reader.read()? else { panic!("the file has a segment") };
        Ok::<_, std::io::Error>((
            description,
            cache,
            segment.rows(&schema, &schema.all()).unwrap(),
            reader.read()?.is_none(),
        ))
    };
    assert_eq!(read(&file).unwrap(), (b"about".to_vec(), CacheId(3), rows, true));
    for at in 0..file.len() {
        let mut changed = file.clone();
        changed[at] ^= 1 << (at % 8);
        assert!(read(&changed).is_err() && read(&file[..at]).is_err(), "byte {at}");
    }
}
