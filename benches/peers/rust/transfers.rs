//! wasmgrid's transfers between two random accounts: by a job, and by a transaction in the client.

use futures::TryStreamExt;
use serde::Serialize;
use serde::de::IgnoredAny;
use wasmgrid_benches::bundled;
use wasmgrid_client::{Cache, CacheSpec, ColumnDef, Decimal, Error, Grid, Record, Transaction};
use wasmgrid_workload::PARTITIONS;

use crate::Result;
use crate::meter::Meter;

/// These are those of `java/race`.
const ACCOUNTS_MAX: i64 = 100_000;
const HOT_ACCOUNTS: i64 = 100;
const OPENING: Decimal = Decimal::new(100_000_000, 2);
const AMOUNT: Decimal = Decimal::new(100, 2);

#[derive(Record)]
struct Account {
    #[key]
    id: i64,
    balance: Decimal,
}

#[derive(Clone, Copy, Serialize)]
struct Transfer {
    from: i64,
    to: i64,
    amount: Decimal,
}

pub async fn race(grid: &Grid, meter: &Meter) -> Result<()> {
    let (compute, job) = (grid.compute(["accounts"]), bundled("transfer").only_job());
    for (prefix, count) in [("", meter.customers.clamp(HOT_ACCOUNTS, ACCOUNTS_MAX)), ("hot_", HOT_ACCOUNTS)] {
        let accounts = open(grid, count).await?;
        let by_job = async |id| {
            let transfer = Transfer::among(count, id);
            compute.affinity_call_many::<IgnoredAny>([transfer.from, transfer.to], &job, &transfer).await.map(drop)
        };
        let by_client = async |id| {
            let transfer = Transfer::among(count, id);
            grid.transaction(async |tx| transfer.make(&tx, &accounts).await).await
        };
        let check = |_, outcome: wasmgrid_client::Result<()>| outcome.expect("a transfer");
        meter.request(&format!("{prefix}transfer"), "the transfer job", by_job, check).await;
        check_total(&accounts, count).await?;
        meter.request(&format!("{prefix}transaction"), "two gets and two puts", by_client, check).await;
        check_total(&accounts, count).await?;
        grid.drop_cache("accounts").await?;
    }
    Ok(())
}

impl Transfer {
    /// From the account that a random number picks, to any other.
    fn among(accounts: i64, random: i64) -> Self {
        let from = random % accounts + 1;
        Self { from, to: (from + fastrand::i64(0..accounts - 1)) % accounts + 1, amount: AMOUNT }
    }

    async fn make(self, tx: &Transaction, accounts: &Cache<Account>) -> wasmgrid_client::Result<()> {
        let both = futures::try_join!(tx.get(accounts, self.from), tx.get(accounts, self.to))?;
        let (Some(mut source), Some(mut target)) = both else { return Err(Error::not_found("no such account")) };
        if source.balance < self.amount {
            return Err(Error::refused("not enough money"));
        }
        source.balance -= self.amount;
        target.balance += self.amount;
        tx.put_all(accounts, [source, target]).await
    }
}

async fn open(grid: &Grid, count: i64) -> Result<Cache<Account>> {
    let spec = CacheSpec {
        name: "accounts".into(),
        columns: ColumnDef::parse_list("id int, balance decimal(18,2)")?,
        key: vec!["id".into()],
        partitions: Some(PARTITIONS),
        backups: Some(1),
        memory_only: true,
        ..CacheSpec::default()
    };
    grid.create_untyped(&spec).await?;
    let accounts = grid.cache::<Account>("accounts").await?;
    let mut loader = accounts.loader();
    for id in 1..=count {
        loader.put(&Account { id, balance: OPENING }).await?;
    }
    loader.finish().await?;
    Ok(accounts)
}

/// Checks that money has moved, and that none was made or lost.
async fn check_total(accounts: &Cache<Account>, count: i64) -> Result<()> {
    let balances: Vec<Decimal> = accounts.scan().map_ok(|account| account.balance).try_collect().await?;
    let total = balances.iter().fold(Decimal::ZERO, |total, balance| total + *balance);
    assert_eq!(total, Decimal::new(OPENING.mantissa() * i128::from(count), OPENING.scale()));
    assert!(balances.iter().any(|balance| *balance != OPENING));
    Ok(())
}
