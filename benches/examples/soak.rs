//! Runs writes, jobs and SQL on three nodes, two of which are killed or stopped in turn, and fails unless nothing is
//! lost, every answer is right, and the third node's memory, files and threads level off.
//!
//! Its one argument is how long to run, `20m` by default.

use std::path::Path;
use std::time::{Duration, Instant};

use futures::TryStreamExt;
use serde_json::json;
use tokio::time::sleep;
use wasmgrid_benches::process::Process;
use wasmgrid_benches::{binary, bundled};
use wasmgrid_client::{Cache, CacheConfig, CacheSpec, Decimal, Grid, QueryRow, Record, Result};
use wasmgrid_local::LocalCluster;
use wasmgrid_workload::{self as workload, Revenue};

const CUSTOMERS: i64 = 10_000;
const ACCOUNTS: i64 = 100;
/// The rows that the writer keeps, and how many it adds, replaces and deletes in each round.
const EVENTS: i64 = 50_000;
const EVENTS_PER_ROUND: i64 = 100;
/// Between one caller's rounds, so that the machine is busy but not swamped.
const PAUSE: Duration = Duration::from_millis(20);
const RESTART_INTERVAL: Duration = Duration::from_secs(15);
/// What is sampled, and how much each may grow by chance, beside a quarter.
const FIGURES: [(&str, u64); 5] =
    [("resident MB", 8), ("open files", 4), ("threads", 4), ("files", 16), ("disk MB", 32)];

#[derive(Debug, PartialEq, Record)]
struct Event {
    #[key]
    id: i64,
    #[index]
    revision: i64,
    note: String,
}

#[derive(Record)]
struct Account {
    #[key]
    id: i64,
    #[decimal(12, 2)]
    balance: Decimal,
}

#[tokio::main(worker_threads = 1)]
async fn main() -> Result<()> {
    let time = std::env::args().nth(1).unwrap_or_else(|| "20m".into());
    let time = humantime::parse_duration(&time).expect("a duration, such as 20m");
    let mut cluster = LocalCluster::start(binary(), 3).await?;
    // Past any failover, so that no request may fail.
    let grid = cluster.grid().with_timeout(Duration::from_secs(120));
    grid.create_untyped(&CacheSpec { backups: None, ..workload::customers_spec() }).await?;
    grid.create_untyped(&workload::invoices_spec()).await?;
    workload::load(&grid, 1..=CUSTOMERS).await?;
    let events = grid.create(CacheConfig::new("events").partitions(16)).await?;
    let accounts = grid.create(CacheConfig::new("accounts").partitions(16)).await?;

    let end = Instant::now() + time;
    let callers = tokio::spawn(async move {
        tokio::try_join!(write(events, end), credit(grid.clone(), accounts, end), read(grid, end))
    });
    let mut samples = Vec::new();
    println!("{}", FIGURES.map(|(name, _)| format!("{name:>12}")).concat());
    while Instant::now() < end && !callers.is_finished() {
        sleep(RESTART_INTERVAL).await;
        samples.push(sample(&cluster)?);
        println!("{}", samples[samples.len() - 1].map(|figure| format!("{figure:12}")).concat());
        disturb(&mut cluster, samples.len()).await?;
    }
    let (rounds, credits, reads) = callers.await.expect("every answer is right")?;
    println!(
        "{} restarts, {rounds} rounds of writes, {credits} credits, {reads} broadcasts and queries",
        samples.len()
    );
    assert_level(&samples);
    println!("Nothing was lost, and every figure levelled off.");
    Ok(())
}

async fn disturb(cluster: &mut LocalCluster, turn: usize) -> Result<()> {
    let name = ["n2", "n3"][turn % 2];
    if turn.is_multiple_of(3) {
        assert!(cluster.terminate(name)?.success(), "{name} did not stop cleanly");
    } else {
        cluster.kill(name)?;
    }
    // Some are back before they are missed, and some after a failover.
    sleep(Duration::from_millis(fastrand::u64(..4000))).await;
    cluster.restart(name)?;
    cluster.settle().await
}

/// Keeps a window of rows moving: each is inserted, replaced half way, and deleted.
async fn write(events: Cache<Event>, end: Instant) -> Result<i64> {
    let event = |id, revision| Event { id, revision, note: format!("revision {revision} of event {id}") };
    let mut next = 0;
    while Instant::now() < end {
        let ids = |age: i64| (next - age..next - age + EVENTS_PER_ROUND).filter(|&id| id >= 0);
        // A retry that applied twice would find its own row.
        events.insert(&event(next, 1)).await?;
        events.put_all(ids(0).map(|id| event(id, 1)).chain(ids(EVENTS / 2).map(|id| event(id, 2)))).await?;
        let old = events.get_all(ids(EVENTS)).await?;
        assert_eq!(old, ids(EVENTS).map(|id| Some(event(id, 2))).collect::<Vec<_>>(), "a write was lost");
        assert_eq!(events.delete_all(ids(EVENTS)).await?, old.len() as u64);
        next += EVENTS_PER_ROUND;
        sleep(PAUSE).await;
    }
    let mut found: Vec<Event> = events.scan().try_collect().await?;
    found.sort_by_key(|event| event.id);
    let wanted = ((next - EVENTS).max(0)..next).map(|id| event(id, if id < next - EVENTS / 2 { 2 } else { 1 }));
    assert!(found.into_iter().eq(wanted), "the rows at the end are not those that were written");
    Ok(next / EVENTS_PER_ROUND)
}

/// Each call adds one to an account, and must find the sum of those before it.
async fn credit(grid: Grid, accounts: Cache<Account>, end: Instant) -> Result<i64> {
    accounts.put_all((0..ACCOUNTS).map(|id| Account { id, balance: 0.into() })).await?;
    let (compute, job, mut calls) = (grid.compute(["accounts"]), bundled("credit").only_job(), 0);
    while Instant::now() < end {
        let balance: Decimal = compute.affinity_call(calls % ACCOUNTS, &job, "1").await?;
        assert_eq!(balance, Decimal::from(calls / ACCOUNTS + 1), "a credit was lost or applied twice");
        calls += 1;
        sleep(PAUSE).await;
    }
    Ok(calls)
}

async fn read(grid: Grid, end: Instant) -> Result<i64> {
    const TOP: &str = "select i.customer_id, sum(i.total) as total from invoices i join customers c on c.id = i.customer_id \
                       group by 1 order by 2 desc, 1 limit 10";
    let (compute, job, args) = (grid.compute(["invoices"]), bundled("top-customers").only_job(), json!({"n": 10}));
    let (wanted, mut reads) = (workload::top_customers(CUSTOMERS, 10), 0);
    while Instant::now() < end {
        assert_eq!(compute.broadcast(&job, &args).reduce::<Vec<Revenue>>().await?, wanted);
        let revenue =
            |row: QueryRow<'_>| Ok(Revenue { customer_id: row.get("customer_id")?, total: row.get("total")? });
        assert_eq!(grid.sql(TOP).fetch().await?.iter().map(revenue).collect::<Result<Vec<_>>>()?, wanted);
        reads += 2;
        sleep(10 * PAUSE).await;
    }
    Ok(reads)
}

/// The [`FIGURES`] of the node that is never restarted.
fn sample(cluster: &LocalCluster) -> Result<[u64; 5]> {
    let (node, (files, bytes)) = (Process(cluster.pid("n1")?), folder_size(&cluster.folder().join("n1")));
    Ok([node.resident_bytes() / 1_000_000, node.open_files(), node.threads(), files, bytes / 1_000_000])
}

/// Passes over files that the node removes meanwhile.
fn folder_size(folder: &Path) -> (u64, u64) {
    let size = |entry: std::fs::DirEntry| {
        let metadata = entry.metadata().ok()?;
        Some(if metadata.is_dir() { folder_size(&entry.path()) } else { (1, metadata.len()) })
    };
    let sizes = folder.read_dir().into_iter().flatten().flatten().filter_map(size);
    sizes.fold((0, 0), |(files, bytes), more| (files + more.0, bytes + more.1))
}

/// Compares the last quarter of the run with the first half.
fn assert_level(samples: &[[u64; 5]]) {
    for (at, (name, slack)) in FIGURES.into_iter().enumerate() {
        let most = |samples: &[[u64; 5]]| samples.iter().map(|sample| sample[at]).max().unwrap_or(0);
        let (early, late) = (most(&samples[..samples.len().div_ceil(2)]), most(&samples[samples.len() * 3 / 4..]));
        println!("{name}: at most {early} in the first half, and {late} in the last quarter");
        assert!(late <= early + early / 4 + slack, "{name} did not level off");
    }
}
