//! Triggers run after each key's last change, whatever fails.

use std::ops::Range;
use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use wasmgrid_client::{Module, TriggerStatus};
use wasmgrid_model::{CacheSpec, ChangeKind, ColumnDef};

use crate::process::Outcome;
use crate::sim::{CLIENTS, Sim};
use crate::tables::{Table, spec};
use crate::traffic::{JOBS, TOTAL, expect_in_faults};

/// The accounts that only the trigger and its writer touch. Most are written once, so each write is a key's last.
const ACCOUNTS: Range<i64> = 1000..1100;

/// For a random run: a writer that puts all of an account on side 0, and a trigger that moves 1 to side 1.
pub struct Triggered {
    stop: CancellationToken,
    writer: Outcome<()>,
}

impl Triggered {
    pub fn start(sim: &mut Sim) -> Self {
        create_trigger(sim, "balances", "transfer");
        let holders = ACCOUNTS.map(|id| [id, 0]).collect::<Vec<_>>();
        sim.run(|grid| async move { Table::open(&grid, "holders").await?.write(ChangeKind::Put, &holders).await })
            .unwrap();
        let (stop, mut random) = (CancellationToken::new(), sim.random.fork());
        let stopped = stop.clone();
        let writer = sim.spawn(CLIENTS[1], |grid| async move {
            let balances = Table::open(&grid, "balances").await.unwrap();
            while stopped.run_until_cancelled(sleep(Duration::from_millis(random.u64(..200)))).await.is_some() {
                let account = random.i64(ACCOUNTS);
                if let Err(error) = balances.write(ChangeKind::Put, &[[account, 0, TOTAL], [account, 1, 0]]).await {
                    expect_in_faults("balances", &error);
                }
            }
        });
        sim.pass(Duration::from_millis(200));
        Self { stop, writer }
    }

    pub fn stop(self, sim: &mut Sim) {
        self.stop.cancel();
        sim.wait(self.writer);
    }

    pub fn check_at_rest(sim: &mut Sim) {
        await_idle(sim);
        let rows = sim.run(|grid| async move { Table::open(&grid, "balances").await?.scan().await }).unwrap();
        let missed: Vec<_> = rows.iter().filter(|row| ACCOUNTS.contains(&row[0]) && row[1..] == [1, 0]).collect();
        assert!(missed.is_empty(), "the trigger has not run since these were written: {missed:?}");
    }
}

fn create_trigger(sim: &mut Sim, cache: &'static str, job: &'static str) {
    let created = sim.run(|grid| async move {
        grid.deploy("bare", &Module::from_file(JOBS)?).await?;
        grid.create_trigger(job, cache, &format!("bare:{job}")).await
    });
    created.unwrap();
}

fn await_idle(sim: &mut Sim) {
    sim.run(|grid| async move {
        while !grid.triggers().await.is_ok_and(|all| all.iter().all(TriggerStatus::is_idle)) {
            sleep(Duration::from_millis(100)).await;
        }
    });
}

/// The job fails until `counters` is there, so the keys stay due. Most have no rows, so only that tells of them.
#[test]
fn keys_stay_due_through_checkpoints_power_cuts_and_moves() {
    let mut sim = Sim::new(1, 3);
    let visits = sim.create(CacheSpec { backups: Some(1), ..spec("visits") });
    let write = |sim: &mut Sim, kind, ids: Range<i64>| {
        let (visits, rows) = (visits.clone(), ids.map(|id| [id]).collect::<Vec<_>>());
        sim.run(|_| async move { visits.write(kind, &rows).await }).unwrap();
    };
    write(&mut sim, ChangeKind::Put, 0..30);
    write(&mut sim, ChangeKind::Delete, 0..5);
    create_trigger(&mut sim, "visits", "hit");
    write(&mut sim, ChangeKind::Delete, 10..20);
    let has_checkpoint = |sim: &Sim| sim.disk(1).files().keys().any(|name| name.starts_with("checkpoint"));
    for _ in 0..20 {
        write(&mut sim, ChangeKind::Put, 100..200);
        write(&mut sim, ChangeKind::Delete, 100..200);
    }
    sim.pass_until(has_checkpoint);
    write(&mut sim, ChangeKind::Delete, 20..25);
    (1..=3).for_each(|node| sim.crash(node));
    (1..=3).for_each(|node| sim.start(node));
    sim.add_node();
    sim.settle();
    let left = sim.dismiss(1);
    sim.wait(left);
    sim.kill(1);
    sim.settle();

    let counters = sim.create(CacheSpec {
        columns: ColumnDef::parse_list("id int, hits int").unwrap(),
        affinity: Some("id".into()),
        colocate_with: Some("visits".into()),
        allow_orphans: true,
        partitions: None,
        ..spec("counters")
    });
    await_idle(&mut sim);
    assert_eq!(sim.scan(&counters).unwrap(), (5..30).chain(100..200).map(|id| vec![id, 1]).collect::<Vec<_>>());
}
