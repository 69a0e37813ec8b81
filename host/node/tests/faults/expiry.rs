//! Expiry, eviction and conditional writes, each under one fault.

use std::time::Duration;

use wasmgrid_client::{Condition, Record, Transaction, Verdict};
use wasmgrid_model::{CacheSpec, ChangeKind, ColumnDef, Error};
use wasmgrid_record::Value;

use crate::leases::Leases;
use crate::network::links_from;
use crate::sim::{CLIENTS, Sim, host_named};
use crate::tables::{Table, spec};

const SECOND: Duration = Duration::from_secs(1);
const HOUR_SECONDS: i64 = 3600;

#[derive(Debug, PartialEq, Record)]
struct Number {
    #[key]
    id: i64,
    value: Option<i64>,
}

/// Three nodes whose clocks are this many seconds off, and a cache whose rows last this long.
fn cluster(clocks: [i64; 3], life: Duration) -> (Sim, Table) {
    let mut sim = Sim::new(1, 3);
    sim.restart_with_clocks(&clocks);
    let columns = ColumnDef::parse_list("id int, value int, ends timestamp").unwrap();
    let table = sim.create(CacheSpec {
        columns,
        expire_column: Some("ends".into()),
        expire_after: Some(life),
        ..spec("numbers")
    });
    (sim, table)
}

fn fill(sim: &mut Sim, table: &Table, count: i64) {
    let (table, rows) = (table.clone(), Vec::from_iter((0..count).map(|id| [id, id])));
    sim.run(|_| async move { table.write(ChangeKind::Put, &rows).await }).unwrap();
}

fn count(sim: &mut Sim, table: &Table) -> u64 {
    let table = table.clone();
    sim.run(|_| async move { table.0.len().await }).unwrap()
}

#[test]
fn one_wrong_clock_moves_no_expiry_and_is_reported() {
    for (node, error) in [(1, HOUR_SECONDS), (2, -HOUR_SECONDS), (3, HOUR_SECONDS)] {
        let (mut sim, table) = cluster([1, 2, 3].map(|other| if other == node { error } else { 0 }), 6 * SECOND);
        fill(&mut sim, &table, 30);
        let written = sim.now;
        for status in sim.run(|grid| async move { grid.status().await }).unwrap() {
            let ahead = status.report.unwrap().clock_ahead_micros.unwrap() as f64 / 1e6;
            let wanted = if host_named(&status.member.name) == node { error as f64 } else { 0.0 };
            assert!((ahead - wanted).abs() < 1.0, "{} is {ahead} s ahead", status.member.name);
        }
        // The two that are left have no majority for either's clock.
        sim.crash(node % 3 + 1);
        sim.pass(written + 5 * SECOND - sim.now);
        assert_eq!(count(&mut sim, &table), 30);
        sim.pass(2 * SECOND);
        assert_eq!(count(&mut sim, &table), 0);
    }
}

#[test]
fn a_row_that_was_missed_stays_gone_when_every_clock_goes_back() {
    let (mut sim, table) = cluster([0; 3], SECOND);
    sim.put(&table, 1, 10).unwrap();
    // A lock keeps the row from being removed, so only the horizon hides it.
    let _holder = sim.spawn(CLIENTS[1], |grid| async move {
        let numbers = &grid.cache::<Number>("numbers").await?;
        let hold = |tx: Transaction| async move {
            tx.get(numbers, 1).await?;
            std::future::pending::<Result<(), Error>>().await
        };
        grid.transaction(hold).await
    });
    while sim.get(&table, 1).unwrap().is_some() {}
    sim.restart_with_clocks(&[-HOUR_SECONDS; 3]);
    assert_eq!((sim.get(&table, 1), count(&mut sim, &table)), (Ok(None), 0));
    // Time stands still until the clocks catch up, so new rows last.
    fill(&mut sim, &table, 2000);
    sim.pass(2 * SECOND);
    assert_eq!(count(&mut sim, &table), 2000);
}

#[test]
fn the_horizon_is_in_checkpoints() {
    let (mut sim, table) = cluster([0; 3], SECOND);
    for _ in 0..3 {
        fill(&mut sim, &table, 3000);
        sim.pass(2 * SECOND);
    }
    let other = sim.create(spec("others"));
    for _ in 0..6 {
        fill(&mut sim, &other, 3000);
        sim.pass(SECOND / 2);
    }
    sim.restart_with_clocks(&[-HOUR_SECONDS; 3]);
    fill(&mut sim, &table, 30);
    sim.pass(3 * SECOND);
    assert_eq!(count(&mut sim, &table), 30);
}

#[test]
fn a_snapshot_keeps_its_time_while_the_rows_are_swept_and_their_memory_freed() {
    let (mut sim, table) = cluster([0; 3], 2 * SECOND);
    let bytes = |sim: &mut Sim| {
        let copies = sim.run(|grid| async move { grid.copies(None).await }).unwrap();
        copies.iter().flat_map(|(_, copies)| copies).map(|copy| copy.bytes).sum::<u64>()
    };
    fill(&mut sim, &table, 5000);
    let (snapshot, full) = (sim.run(|grid| async move { grid.snapshot().await }).unwrap(), bytes(&mut sim));
    sim.pass(5 * SECOND);
    assert!(full > 0 && bytes(&mut sim) == 0);
    assert_eq!(count(&mut sim, &table), 0);
    assert_eq!(sim.run(|grid| async move { snapshot.len(&grid.cache::<Number>("numbers").await?).await }), Ok(5000));
}

#[test]
fn a_transaction_cannot_renew_a_row_that_another_has_missed() {
    let (mut sim, table) = cluster([0; 3], SECOND);
    sim.put(&table, 1, 10).unwrap();
    let increment = sim.spawn(CLIENTS[1], |grid| async move {
        let numbers = &grid.cache::<Number>("numbers").await?;
        let increment = |tx: Transaction| async move {
            let value = tx.get(numbers, 1).await?.and_then(|row| row.value);
            tokio::time::sleep(if value.is_some() { 2 * SECOND } else { Duration::ZERO }).await;
            tx.put(numbers, &Number { id: 1, value: Some(value.unwrap_or(0) + 1) }).await
        };
        grid.transaction(increment).await
    });
    sim.pass(3 * SECOND / 2);
    assert_eq!(sim.get(&table, 1), Ok(None));
    sim.wait(increment).unwrap();
    assert_eq!(sim.get(&table, 1), Ok(Some(1)));
}

#[test]
fn rows_that_expire_all_the_time_break_no_promise() {
    let mut sim = Sim::new(2, 3);
    let leases = Leases::start(&mut sim, false);
    sim.pass(10 * SECOND);
    assert!(leases.stop(&mut sim) > 20);
}

#[test]
fn a_retry_is_told_what_its_first_attempt_found() {
    let mut sim = Sim::new(1, 3);
    let table = sim.create(spec("numbers"));
    let (primary, numbers) =
        (sim.owners(&table, 1)[0], sim.run(|grid| async move { grid.cache::<Number>("numbers").await }));
    let (numbers, others) =
        (numbers.unwrap(), sim.spawn(CLIENTS[1], |grid| async move { Table::open(&grid, "numbers").await }));
    let others = sim.wait(others).unwrap();
    sim.put(&table, 1, 10).unwrap();
    sim.network.cut(&links_from(&[primary], &[CLIENTS[0]]));
    let writes = sim.spawn(CLIENTS[0], |_| async move {
        let (row, condition) = (Number { id: 1, value: Some(0) }, Condition::equals("value", 20));
        tokio::join!(biased; numbers.put_if(&row, &condition), numbers.add(1, "value", 1i64))
    });
    sim.pass(SECOND / 2);
    let added = sim.spawn(CLIENTS[1], |_| async move { others.0.add(&[Value::Int(1)], "value", &Value::Int(9)).await });
    assert_eq!(sim.wait(added), Ok(Value::Int(20)));
    sim.crash(primary);
    let (verdict, sum) = sim.wait(writes);
    assert!(matches!(verdict, Ok(Verdict::Unmet(Some(Number { value: Some(10 | 11), .. })))), "{verdict:?}");
    assert_eq!((sum, sim.get(&table, 1)), (Ok(11), Ok(Some(20))));
}

#[test]
fn the_lost_partitions_of_a_cache_that_evicts_start_again_empty() {
    let mut sim = Sim::new(1, 3);
    let pages = CacheSpec { memory_only: true, backups: Some(1), evict_above: Some(1 << 20), ..spec("pages") };
    let table = sim.create(pages);
    sim.put(&table, 1, 10).unwrap();
    // The backup misses a write, and then is all that is left.
    let [primary, backup] = sim.owners(&table, 1)[..] else { panic!("there are two copies") };
    let links = sim.isolate(&[backup]);
    sim.put(&table, 1, 11).unwrap();
    sim.crash(primary);
    sim.network.mend(&links);
    sim.pass(4 * SECOND);
    assert_eq!((sim.get(&table, 1), sim.owners(&table, 1)[0]), (Ok(None), backup));
    sim.put(&table, 1, 12).unwrap();
    sim.start(primary);
    sim.settle();
    assert_eq!(sim.get(&table, 1), Ok(Some(12)));
    sim.restart_with_clocks(&[0; 3]);
    assert_eq!((count(&mut sim, &table), sim.put(&table, 1, 13)), (0, Ok(1)));
}
