//! Snapshots of the whole cluster, beside writes and through faults.

use std::time::Duration;

use futures::TryStreamExt;
use wasmgrid_client::Snapshot;
use wasmgrid_model::{CacheSpec, ChangeKind, ErrorKind, Result};

use crate::sim::{CLIENTS, Sim};
use crate::tables::{Table, rows_of, spec};

const SECOND: Duration = Duration::from_secs(1);
const ROWS: i64 = 9;

/// Three nodes, with a partitioned and a replicated cache whose rows all hold 0, and a snapshot of that.
fn cluster() -> (Sim, [Table; 2], Snapshot) {
    let mut sim = Sim::new(1, 3);
    let copied = CacheSpec { replicated: true, partitions: None, ..spec("copied") };
    let tables = [spec("numbers"), copied].map(|spec| sim.create(spec));
    fill(&mut sim, &tables, 0);
    let snapshot = sim.run(|grid| async move { grid.snapshot().await }).unwrap();
    (sim, tables, snapshot)
}

fn fill(sim: &mut Sim, tables: &[Table], value: i64) {
    for table in tables {
        (0..ROWS).for_each(|id| assert_eq!(sim.put(table, id, value), Ok(1)));
    }
}

/// The values of a cache, in the order of their ids.
async fn values(snapshot: &Snapshot, table: &Table) -> Result<Vec<i64>> {
    let batches: Vec<_> = snapshot.scan_untyped(&table.0, &[0, 1]).try_collect().await?;
    let mut rows: Vec<_> = batches.iter().flat_map(rows_of).collect();
    rows.sort();
    Ok(rows.iter().map(|row| row[1]).collect())
}

fn read(sim: &mut Sim, snapshot: &Snapshot, table: &Table) -> Result<Vec<i64>> {
    let (snapshot, table) = (snapshot.clone(), table.clone());
    sim.run(|_| async move { values(&snapshot, &table).await })
}

#[track_caller]
fn assert_unchanged(sim: &mut Sim, snapshot: &Snapshot, tables: &[Table]) {
    tables.iter().for_each(|table| assert_eq!(read(sim, snapshot, table), Ok(vec![0; ROWS as usize])));
}

#[test]
fn a_chain_of_puts_is_never_seen_with_a_gap() {
    let (mut sim, [table, _], _) = cluster();
    let _writer = sim.spawn(CLIENTS[1], |grid| async move {
        let table = Table::open(&grid, "numbers").await.unwrap();
        for link in ROWS.. {
            while table.write(ChangeKind::Put, &[[link, link]]).await.is_err() {}
        }
    });
    let mut seen = 0;
    for round in 0..40 {
        // A node that gets the scan late has taken later links by then.
        let late = 1 + round % 3;
        let link = [(CLIENTS[0], late)];
        let scanning = table.clone();
        let scan = sim.spawn(CLIENTS[0], |_| async move { scanning.scan().await });
        sim.pass(Duration::from_millis(5 * u64::from(round % 4)));
        sim.network.cut(&link);
        sim.pass(SECOND / 8);
        sim.network.mend(&link);
        match round {
            15 => sim.crash(late),
            25 => sim.start(1),
            _ => {}
        }
        let ids: Vec<i64> = sim.wait(scan).unwrap().iter().map(|row| row[0]).collect();
        assert!(ids.len() >= seen && ids.iter().copied().eq(0..ids.len() as i64), "round {round}: {ids:?}");
        seen = ids.len();
    }
    assert!(seen > 100, "only {seen} links were written");
}

#[test]
fn a_snapshot_is_repeatable_through_a_failover_and_the_nodes_return() {
    let (mut sim, tables, snapshot) = cluster();
    fill(&mut sim, &tables, 1);
    assert_unchanged(&mut sim, &snapshot, &tables);
    let primary = sim.owners(&tables[1], 0)[0];
    sim.crash(primary);
    assert_unchanged(&mut sim, &snapshot, &tables);
    sim.start(primary);
    fill(&mut sim, &tables, 2);
    sim.pass(5 * SECOND);
    assert_unchanged(&mut sim, &snapshot, &tables);
    drop(snapshot);
    sim.settle();
}

#[test]
fn a_move_waits_for_a_snapshot_until_its_reader_vanishes() {
    let (mut sim, tables, _) = cluster();
    let taken = sim.spawn(CLIENTS[1], |grid| async move { grid.snapshot().await });
    let snapshot = sim.wait(taken).unwrap();
    fill(&mut sim, &tables, 1);
    sim.add_node();
    let _leaving = sim.dismiss(1);
    sim.pass(5 * SECOND);
    let (reader, table) = (snapshot.clone(), tables[0].clone());
    let read = sim.spawn(CLIENTS[1], |_| async move { values(&reader, &table).await });
    assert_eq!(sim.wait(read), Ok(vec![0; ROWS as usize]));

    let cut = sim.now;
    sim.isolate(&CLIENTS[1..]);
    sim.pass_until(|sim| sim.grid(CLIENTS[0]).map().member_named("n1").is_err());
    assert!(sim.now - cut < 20 * SECOND);
}

#[test]
fn a_snapshot_that_no_copy_has_any_more_fails_by_name() {
    let (mut sim, tables, snapshot) = cluster();
    fill(&mut sim, &tables, 1);
    sim.nodes().into_iter().for_each(|node| sim.crash(node));
    sim.nodes().into_iter().for_each(|node| sim.start(node));
    sim.settle();
    let error = read(&mut sim, &snapshot, &tables[0]).unwrap_err();
    let told = ["of `numbers`", "start again"].iter().all(|words| error.message().contains(words));
    assert!(error.kind() == ErrorKind::Unavailable && told, "{error}");
    assert_eq!(sim.scan(&tables[0]).unwrap()[0], [0, 1]);
}

#[test]
fn a_planned_stop_does_not_wait_for_a_snapshot_and_does_not_end_it() {
    let (mut sim, tables, snapshot) = cluster();
    fill(&mut sim, &tables, 1);
    let asked = sim.now;
    sim.stop(2);
    sim.pass_until(|sim| !sim.is_running(2));
    assert!(sim.now - asked < 3 * SECOND);
    assert_unchanged(&mut sim, &snapshot, &tables);
}
