//! How copies come back: by the log where they can, by snapshots where they must, and not at all where they do not fit.

use std::time::Duration;

use wasmgrid_model::{CacheSpec, ChangeKind};

use crate::network::Host;
use crate::sim::Sim;
use crate::tables::{Table, spec};

const SECOND: Duration = Duration::from_secs(1);

fn checkpoints(sim: &Sim, node: Host) -> Vec<String> {
    sim.disk(node).files().into_keys().filter(|name| name.starts_with("checkpoint")).collect()
}

fn write(sim: &mut Sim, table: &Table, kind: ChangeKind, rows: impl Iterator<Item = [i64; 2]>) {
    let (table, rows) = (table.clone(), rows.collect::<Vec<_>>());
    let keys: Vec<[i64; 1]> = rows.iter().map(|row| [row[0]]).collect();
    let written = sim.run(move |_| async move {
        if kind == ChangeKind::Delete { table.write(kind, &keys).await } else { table.write(kind, &rows).await }
    });
    written.unwrap();
}

/// Three nodes whose disks are so large that no checkpoint falls due, so that one shows a snapshot.
fn cluster(partitions: u32) -> (Sim, Table) {
    let mut sim = Sim::new(1, 3);
    sim.nodes().into_iter().for_each(|node| sim.disk(node).claim_size(1 << 30));
    let table = sim.create(CacheSpec { partitions: Some(partitions), ..spec("numbers") });
    (sim, table)
}

/// The rows, as served once `node` leads every partition that it can.
fn rows_without_first(sim: &mut Sim, table: &Table) -> Vec<Vec<i64>> {
    sim.crash(1);
    sim.scan(table).unwrap()
}

#[test]
fn a_node_that_missed_few_writes_or_none_fetches_no_snapshot() {
    let (mut sim, table) = cluster(12);
    write(&mut sim, &table, ChangeKind::Put, (0..100).map(|id| [id, 0]));
    sim.crash(3);
    sim.pass(4 * SECOND);
    (0..5).for_each(|id| assert_eq!(sim.put(&table, id, 1), Ok(1)));
    sim.start(3);
    sim.settle();
    assert_eq!(checkpoints(&sim, 3), [""; 0]);
    sim.crash(3);
    sim.start(3);
    sim.settle();
    assert_eq!(rows_without_first(&mut sim, &table), (0..100).map(|id| vec![id, (id < 5).into()]).collect::<Vec<_>>());
}

#[test]
fn a_node_that_missed_many_writes_fetches_snapshots() {
    let (mut sim, table) = cluster(3);
    sim.crash(3);
    sim.pass(4 * SECOND);
    (0..3).for_each(|round| write(&mut sim, &table, ChangeKind::Put, (0..6000).map(|id| [id, round])));
    sim.start(3);
    sim.settle();
    assert_eq!(checkpoints(&sim, 3).len(), 3);
    assert_eq!(rows_without_first(&mut sim, &table), (0..6000).map(|id| vec![id, 2]).collect::<Vec<_>>());
}

#[test]
fn many_small_copies_move_together() {
    let (mut sim, table) = cluster(600);
    write(&mut sim, &table, ChangeKind::Put, (0..1000).map(|id| [id, id]));
    let started = sim.now;
    sim.add_node();
    sim.settle();
    assert!(sim.now - started < 3 * SECOND, "it took {:?}", sim.now - started);
    assert_eq!(rows_without_first(&mut sim, &table).len(), 1000);
}

#[test]
fn a_node_fetches_nothing_that_it_has_no_room_for() {
    let (mut sim, table) = cluster(3);
    write(&mut sim, &table, ChangeKind::Put, (0..3000).map(|id| [id, id]));
    let node = sim.add_node();
    sim.disk(node).set_capacity(1 << 20);
    sim.pass(15 * SECOND);
    let journal = crate::journal::text();
    assert!(journal.contains("too little disk space") && !journal.contains("cannot use"), "{journal}");
    sim.disk(node).set_capacity(1 << 30);
    sim.settle();
    assert_eq!(sim.scan(&table).unwrap().len(), 3000);
}

#[test]
fn deleting_nearly_all_rows_frees_the_disk() {
    let (mut sim, table) = cluster(3);
    let used = |sim: &Sim| -> u64 {
        let files = sim.disk(1).files().into_iter().filter(|(name, _)| name != "raft");
        files.map(|(_, bytes)| bytes).sum()
    };
    sim.nodes().into_iter().for_each(|node| sim.disk(node).claim_size(1 << 20));
    // Random, so that they take room on the disk.
    let mut values = sim.random.fork();
    write(&mut sim, &table, ChangeKind::Put, (0..30_000).map(|id| [id, values.i64(..)]));
    sim.pass(SECOND);
    let full = used(&sim);
    for part in 0..33 {
        write(&mut sim, &table, ChangeKind::Delete, (part * 900..(part + 1) * 900).map(|id| [id, 0]));
    }
    sim.pass(SECOND);
    assert!(used(&sim) < full / 6, "{} bytes are left of {full}", used(&sim));
    assert_eq!(sim.scan(&table).unwrap().len(), 300);
}
