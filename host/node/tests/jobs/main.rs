//! Jobs on three nodes. The guests are the examples in `jobs/`, and `jobs/tests/trials`.

mod emitted;
mod limits;
mod names;
mod ordinary;
mod readers;
mod relays;
mod several;
mod snapshots;
mod triggers;
mod writers;

use std::fmt::Debug;
use std::time::Duration;

use tokio::sync::mpsc;
use wasmgrid_client::{Cache, CacheConfig, Compute, Decimal, ErrorKind, Grid, Job, LogLine, Module, Record, Result};
use wasmgrid_node::testing::TestCluster;

const PARTITIONS: u32 = 12;
const ACCOUNTS: i64 = 100;

#[derive(Debug, Record)]
struct Account {
    #[key]
    id: i64,
    #[index]
    #[decimal(12, 2)]
    balance: Decimal,
}

#[derive(Debug, Record)]
struct Entry {
    #[key]
    number: i64,
    #[affinity]
    account: i64,
}

/// Nodes with accounts, each of whose balance is its id.
struct Bank {
    cluster: TestCluster,
    grid: Grid,
    accounts: Cache<Account>,
    entries: Cache<Entry>,
    compute: Compute,
    trials: Module,
}

impl Bank {
    async fn open() -> Self {
        Self::of(3, PARTITIONS).await
    }

    async fn of(nodes: usize, partitions: u32) -> Self {
        let cluster = TestCluster::start(nodes).await;
        let grid = cluster.grid().clone();
        let accounts = grid.create(CacheConfig::new("accounts").partitions(partitions)).await.unwrap();
        let entries = grid.create(CacheConfig::new("entries").colocate_with("accounts")).await.unwrap();
        let rows: Vec<Account> = (0..ACCOUNTS).map(|id| Account { id, balance: id.into() }).collect();
        accounts.put_all(&rows).await.unwrap();
        Self { compute: grid.compute(["accounts"]), cluster, grid, accounts, entries, trials: built("tests/trials") }
    }

    fn job(&self, name: &str) -> Job {
        self.trials.job(name)
    }

    /// Calls whose log lines can be awaited.
    fn logging(&self) -> (Compute, mpsc::UnboundedReceiver<LogLine>) {
        let (sender, lines) = mpsc::unbounded_channel();
        (self.compute.clone().on_log(move |line| drop(sender.send(line))), lines)
    }

    /// What has been added to all the balances together.
    async fn gain(&self) -> Decimal {
        self.compute.broadcast(&self.job("total"), &()).reduce::<Decimal>().await.unwrap() - opening_total()
    }

    async fn await_no_calls(&self) {
        eventually(async || self.grid.running_calls().await.unwrap().is_empty()).await;
    }
}

fn opening_total() -> Decimal {
    (0..ACCOUNTS).sum::<i64>().into()
}

fn built(name: &str) -> Module {
    Module::from_file(format!("{}/../../jobs/built/{name}.wasm", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[track_caller]
fn assert_fails(outcome: Result<impl Debug>, kind: ErrorKind, cause: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.message().contains(cause), "{error:?} is not {kind:?} for {cause:?}");
}

async fn eventually(holds: impl AsyncFn() -> bool) {
    for _ in 0..400 {
        if holds().await {
            return;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    panic!("it did not come true in time");
}
