//! One fault at a time, each with the promise that it tests.

use std::time::Duration;

use wasmgrid_client::Alteration;
use wasmgrid_model::{CacheSpec, ChangeKind, ErrorKind};

use crate::network::{links_between, links_from};
use crate::sim::{CLIENTS, Sim};
use crate::tables::{Table, spec};

const SECOND: Duration = Duration::from_secs(1);

/// Three nodes, and a cache whose row 1 holds 10.
fn cluster_with(spec: CacheSpec) -> (Sim, Table) {
    let mut sim = Sim::new(1, 3);
    let table = sim.create(spec);
    sim.put(&table, 1, 10).unwrap();
    (sim, table)
}

fn cluster() -> (Sim, Table) {
    cluster_with(spec("numbers"))
}

/// Writes enough, one row at a time, for every node to make checkpoints. Returns all rows.
fn fill(sim: &mut Sim, table: &Table) -> Vec<Vec<i64>> {
    (1..=100).for_each(|id| assert_eq!(sim.put(table, id, id * 10), Ok(1)));
    sim.pass(SECOND);
    (1..=100).map(|id| vec![id, id * 10]).collect()
}

#[test]
fn an_acknowledged_write_survives_its_primary() {
    let (mut sim, table) = cluster();
    let primary = sim.owners(&table, 1)[0];
    sim.crash(primary);
    assert_eq!(sim.get(&table, 1), Ok(Some(10)));
    sim.put(&table, 1, 11).unwrap();
    sim.start(primary);
    sim.settle();
    assert_eq!((sim.owners(&table, 1).len(), sim.get(&table, 1)), (3, Ok(Some(11))));
}

#[test]
fn requests_succeed_soon_after_a_crash() {
    for (of_leader, limit) in [(false, 2500), (true, 3500)] {
        let (mut sim, table) = cluster();
        let leader = sim.leader();
        let id = (0..50).find(|&id| (sim.owners(&table, id)[0] == leader) == of_leader).unwrap();
        let (primary, crashed) = (sim.owners(&table, id)[0], sim.now);
        sim.crash(primary);
        sim.put(&table, id, 11).unwrap();
        // A split vote costs one more election.
        assert!(sim.now - crashed < Duration::from_millis(limit) + 2 * SECOND * u32::from(of_leader));
    }
}

#[test]
fn a_power_cut_everywhere_loses_no_acknowledged_write() {
    let (mut sim, table) = cluster();
    let rows = fill(&mut sim, &table);
    sim.nodes().into_iter().for_each(|node| sim.disk(node).set_delay(SECOND / 10));
    sim.put(&table, 100, 1).unwrap();
    sim.nodes().into_iter().for_each(|node| sim.crash(node));
    [3, 1, 2].into_iter().for_each(|node| sim.start(node));
    sim.settle();
    assert_eq!(sim.scan(&table).unwrap(), [&rows[..99], &[vec![100, 1]]].concat());
}

#[test]
fn a_primary_that_is_cut_off_serves_nothing_stale() {
    let (mut sim, table) = cluster();
    let stranded = sim.spawn(CLIENTS[1], |grid| async move { Table::open(&grid, "numbers").await });
    let (stranded, primary) = (sim.wait(stranded).unwrap(), sim.owners(&table, 1)[0]);
    sim.isolate(&[primary, CLIENTS[1]]);
    sim.put(&table, 1, 11).unwrap();
    let read = sim.spawn(CLIENTS[1], |_| async move { stranded.get(1).await });
    assert_eq!(sim.wait(read).unwrap_err().kind(), ErrorKind::Unavailable);
}

#[test]
fn a_primary_that_was_paused_serves_nothing_stale() {
    let (mut sim, table) = cluster();
    let behind = sim.spawn(CLIENTS[1], |grid| async move { Table::open(&grid, "numbers").await });
    let (behind, primary) = (sim.wait(behind).unwrap(), sim.owners(&table, 1)[0]);
    sim.set_paused(primary, true);
    sim.put(&table, 1, 11).unwrap();
    let read = sim.spawn(CLIENTS[1], |_| async move { behind.get(1).await });
    sim.set_paused(primary, false);
    assert_eq!(sim.wait(read), Ok(Some(11)));
}

#[test]
fn a_write_whose_answer_is_lost_applies_once() {
    let (mut sim, table) = cluster();
    let (primary, retrying) = (sim.owners(&table, 2)[0], table.clone());
    sim.get(&table, 2).unwrap();
    sim.network.cut(&links_from(&[primary], &CLIENTS));
    let insert = sim.spawn(CLIENTS[0], |_| async move { retrying.write(ChangeKind::Insert, &[[2, 20]]).await });
    sim.pass(SECOND / 5);
    sim.crash(primary);
    assert_eq!(sim.wait(insert), Ok(1));
}

#[test]
fn a_backup_that_its_primary_cannot_reach_is_dropped_and_returns() {
    let (mut sim, table) = cluster();
    let owners = sim.owners(&table, 1);
    let links = links_between(&owners[..1], &owners[1..2]);
    sim.network.cut(&links);
    sim.put(&table, 1, 11).unwrap();
    sim.network.mend(&links);
    sim.settle();
    sim.crash(owners[0]);
    assert_eq!(sim.get(&table, 1), Ok(Some(11)));
}

#[test]
fn a_minority_refuses() {
    let (mut sim, table) = cluster();
    let owners = sim.owners(&table, 1);
    owners[1..].iter().for_each(|&node| sim.crash(node));
    sim.pass(3 * SECOND);
    assert_eq!(sim.get(&table, 1).unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(sim.put(&table, 1, 11).unwrap_err().kind(), ErrorKind::Unavailable);
    sim.start(owners[1]);
    assert_eq!(sim.get(&table, 1), Ok(Some(10)));
}

#[test]
fn a_lost_partition_is_unavailable_by_name_until_it_is_recovered() {
    let (mut sim, table) = cluster_with(CacheSpec { memory_only: true, ..spec("numbers") });
    sim.nodes().into_iter().for_each(|node| sim.kill(node));
    sim.nodes().into_iter().for_each(|node| sim.start(node));
    sim.pass(8 * SECOND);
    let error = sim.get(&table, 1).unwrap_err();
    assert!(error.message().contains("of `numbers`") && error.message().contains("cache recover"), "{error}");
    sim.run(|grid| async move { grid.recover_cache("numbers").await }).unwrap();
    assert_eq!(sim.get(&table, 1), Ok(None));
}

#[test]
fn a_damaged_file_is_named_and_its_rows_are_copied_again() {
    for prefix in ["checkpoint", "log", "log-"] {
        let (mut sim, table) = cluster();
        let rows = fill(&mut sim, &table);
        // Not a power cut, which could bring back a file that was removed.
        sim.kill(1);
        let files = sim.disk(1).files();
        let file = files.keys().find(|name| name.starts_with(prefix)).unwrap();
        sim.disk(1).damage(file, |bytes| bytes.truncate(20));
        sim.start(1);
        sim.settle();
        assert!(crate::journal::text().contains(&format!("{file} is corrupt")), "{file} of {files:?}");
        let copies = sim.run(|grid| async move { grid.copies(None).await }).unwrap();
        assert_eq!(copies.iter().flat_map(|(_, copies)| copies).map(|copy| copy.rows[0].1).sum::<u64>(), 300);
        assert_eq!(sim.scan(&table).unwrap(), rows);
    }
}

#[test]
fn a_full_disk_refuses_writes_and_takes_deletes() {
    let (mut sim, table) = cluster();
    let (backup, deleting) = (sim.owners(&table, 1)[1], table.clone());
    sim.disk(backup).set_capacity(sim.disk(backup).files().values().sum::<u64>() + (3 << 20));
    sim.pass(SECOND);
    let error = sim.put(&table, 1, 11).unwrap_err();
    assert!(error.kind() == ErrorKind::Unavailable && error.message().contains("disk"), "{error}");
    assert_eq!(sim.run(|_| async move { deleting.write(ChangeKind::Delete, &[[1]]).await }), Ok(1));
    sim.disk(backup).set_capacity(1 << 30);
    sim.pass(SECOND);
    sim.put(&table, 1, 12).unwrap();
}

#[test]
fn every_node_can_be_replaced() {
    let (mut sim, table) = cluster();
    let rows = fill(&mut sim, &table);
    (4..=6).for_each(|new| assert_eq!(sim.add_node(), new));
    sim.settle();
    for old in 1..=3 {
        let left = sim.dismiss(old);
        sim.wait(left);
        sim.crash(old);
    }
    sim.settle();
    assert_eq!(sim.scan(&table).unwrap(), rows);
}

#[test]
fn a_planned_restart_makes_no_request_wait_for_a_failover() {
    let (mut sim, table) = cluster();
    for node in sim.nodes() {
        sim.stop(node);
        for id in 0..60 {
            let asked = sim.now;
            sim.put(&table, id, id).unwrap();
            assert!(sim.now - asked < SECOND, "a put took {:?} while n{node} stopped", sim.now - asked);
        }
        sim.pass_until(|sim| !sim.is_running(node));
        sim.start(node);
        sim.settle();
    }
}

#[test]
fn a_node_catches_up_and_restarts_from_a_snapshot_of_the_map() {
    let (mut sim, table) = cluster();
    sim.crash(3);
    // More changes than Raft keeps in its log.
    for change in [Alteration::AddIndex, Alteration::DropIndex].repeat(330) {
        sim.run(|grid| async move { grid.alter_cache("numbers", change("value".into())).await }).unwrap();
    }
    sim.start(3);
    sim.settle();
    sim.nodes().into_iter().for_each(|node| sim.crash(node));
    [3, 2].into_iter().for_each(|node| sim.start(node));
    assert_eq!(sim.get(&table, 1), Ok(Some(10)));
}

#[test]
fn a_node_that_stays_down_is_replaced() {
    let (mut sim, table) = cluster();
    sim.add_node();
    sim.settle();
    let gone = sim.owners(&table, 1)[0];
    sim.crash(gone);
    sim.pass(15 * SECOND);
    let owners = sim.owners(&table, 1);
    assert!(owners.len() == 3 && !owners.contains(&gone), "{owners:?}");
}
