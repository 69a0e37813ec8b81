//! One fault at a time, at each step of a transaction.

use std::time::Duration;

use tokio::time::sleep;
use wasmgrid_client::{Grid, Transaction};
use wasmgrid_model::{CacheSpec, ChangeKind, ErrorKind, Result};
use wasmgrid_record::{Batch, Type, Value, ValueRef};

use crate::network::Host;
use crate::sim::{CLIENTS, Sim, name};
use crate::tables::{Table, spec};

const SECOND: Duration = Duration::from_secs(1);
/// Longer than a commit takes, in the simulation's turns.
const COMMIT_TURNS: u32 = 26;
const TURN: Duration = Duration::from_millis(5);

/// Three nodes, and a cache with two rows of 10 that different nodes lead.
fn cluster(seed: u64) -> (Sim, Table, [i64; 2]) {
    let mut sim = Sim::new(seed, 3);
    let table = sim.create(spec("numbers"));
    let first = sim.owners(&table, 0)[0];
    let ids = [0, (1..50).find(|&id| sim.owners(&table, id)[0] != first).unwrap()];
    ids.iter().for_each(|&id| assert_eq!(sim.put(&table, id, 10), Ok(1)));
    (sim, table, ids)
}

async fn add(tx: &Transaction, table: &Table, id: i64, amount: i64) -> Result<()> {
    let row = tx.get_untyped(&table.0, &[Value::Int(id)], &[1]).await?.expect("the row");
    let ValueRef::Int(value) = row.columns[0].get(0) else { panic!("no number") };
    let mut rows = Batch::new([Type::Int; 2]);
    rows.columns.iter_mut().zip([id, value + amount]).try_for_each(|(cells, cell)| cells.push(ValueRef::Int(cell)))?;
    tx.write(&table.0, ChangeKind::Put, &[0, 1], rows).await
}

async fn move_one(grid: Grid, tables: [Table; 2], ids: [i64; 2]) -> Result<()> {
    let (grid, tables) = (grid.with_timeout(30 * SECOND), &tables);
    let work = |tx: Transaction| async move {
        add(&tx, &tables[0], ids[0], -1).await?;
        add(&tx, &tables[1], ids[1], 1).await
    };
    grid.transaction(work).await
}

fn values(sim: &mut Sim, table: &Table, ids: [i64; 2]) -> [i64; 2] {
    ids.map(|id| sim.get(table, id).unwrap().unwrap())
}

fn open_transactions(sim: &mut Sim) -> usize {
    let calls = sim.run(|grid| async move { grid.running_calls().await }).unwrap();
    calls.iter().filter(|call| call.is_transaction).count()
}

#[test]
fn a_transaction_applies_once_whichever_nodes_lose_power_at_whichever_step() {
    let (mut sim, table, ids) = cluster(1);
    for turns in 1..COMMIT_TURNS {
        let before = values(&mut sim, &table, ids);
        let victims: Vec<Host> = match turns % 3 {
            2 => sim.nodes(),
            which => sim.owners(&table, ids[which as usize])[..1].into(),
        };
        let moved = sim.spawn(CLIENTS[0], |grid| move_one(grid, [table.clone(), table.clone()], ids));
        sim.pass(turns * TURN);
        victims.iter().for_each(|&node| sim.crash(node));
        sim.pass(3 * SECOND);
        victims.iter().for_each(|&node| sim.start(node));
        assert_eq!(sim.wait(moved), Ok(()), "after {turns} turns");
        assert_eq!(values(&mut sim, &table, ids), [before[0] - 1, before[1] + 1], "after {turns} turns");
        sim.settle();
    }
}

#[test]
fn locks_are_free_within_five_seconds_when_the_caller_and_a_primary_vanish_at_any_step() {
    let (mut sim, table, ids) = cluster(2);
    for turns in (1..COMMIT_TURNS).step_by(2) {
        let victim = sim.owners(&table, ids[turns as usize / 2 % 2])[0];
        let moved = sim.spawn(CLIENTS[1], |grid| move_one(grid, [table.clone(), table.clone()], ids));
        sim.pass(turns * TURN);
        let links = sim.isolate(&[CLIENTS[1]]);
        sim.crash(victim);
        while sim.run(|grid| async move { grid.refresh().await }).unwrap().member_named(&name(victim)).unwrap().up {
            sim.pass(SECOND / 10);
        }
        sim.pass(5 * SECOND);
        assert_eq!(open_transactions(&mut sim), 0, "after {turns} turns");
        assert_eq!(values(&mut sim, &table, ids).iter().sum::<i64>(), 20, "after {turns} turns");
        sim.start(victim);
        sim.network.mend(&links);
        assert_eq!(sim.wait(moved), Ok(()), "after {turns} turns");
        sim.settle();
    }
}

#[test]
fn a_durable_cache_keeps_its_part_when_a_memory_only_one_is_lost() {
    for turns in (4..COMMIT_TURNS).step_by(3) {
        let (mut sim, table, ids) = cluster(3);
        let volatile = sim.create(CacheSpec { memory_only: true, ..spec("volatile") });
        sim.put(&volatile, ids[0], 10).unwrap();
        let mut moved = sim.spawn(CLIENTS[0], |grid| move_one(grid, [volatile.clone(), table.clone()], ids));
        sim.pass(turns * TURN);
        let answered = moved.try_recv().ok();
        sim.nodes().into_iter().for_each(|node| sim.crash(node));
        sim.nodes().into_iter().for_each(|node| sim.start(node));
        let outcome = answered.unwrap_or_else(|| sim.wait(moved));
        assert!(outcome.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Unavailable), "{outcome:?}");
        assert_eq!(sim.get(&table, ids[1]), Ok(Some(10 + i64::from(outcome.is_ok()))), "after {turns} turns");
    }
}

#[test]
fn a_slow_caller_keeps_its_locks_until_it_has_been_idle_for_a_minute() {
    let (mut sim, table, ids) = cluster(4);
    for (pause, wanted) in [(50, None), (70, Some(ErrorKind::Refused))] {
        let table = table.clone();
        let (outcome, attempts) = sim.run(|grid| async move {
            let (table, mut attempts) = (&table, 0);
            let work = |tx: Transaction| {
                attempts += 1;
                async move {
                    add(&tx, table, ids[0], 1).await?;
                    sleep(pause * SECOND).await;
                    add(&tx, table, ids[1], 1).await
                }
            };
            (grid.transaction(work).await, attempts)
        });
        assert_eq!((outcome.err().map(|error| error.kind()), attempts), (wanted, 1));
    }
    assert_eq!((values(&mut sim, &table, ids), open_transactions(&mut sim)), ([11, 11], 0));
}
