//! What the clients do during a random run, and what must hold of the answers.

use std::ops::Range;
use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use wasmgrid_client::{Alteration, Grid, Module};
use wasmgrid_model::{CacheSpec, ChangeKind, ColumnDef, Error, ErrorKind, Result};
use wasmgrid_record::Type;

use crate::history::{History, Key, Op};
use crate::journal;
use crate::process::Outcome;
use crate::sim::{CLIENTS, Sim};
use crate::tables::{Table, spec};

/// The caches whose keys are checked as registers, and how many keys each has.
pub const REGISTERS: [(&str, i64); 3] = [("durable", 3), ("volatile", 2), ("everywhere", 1)];
/// Rows that are written once, and that every scan must have.
const FIXED: Range<i64> = 100..130;
/// An account's two balances always add up to this.
pub const TOTAL: i64 = 1000;
const ACCOUNTS: i64 = 2;
/// What each fixed row of `counters` holds. It is more than the jobs ever add.
const FIXED_HITS: i64 = 1_000_000;
/// The smallest module that writes and reduces, since a node compiles it at every start.
pub const JOBS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../jobs/built/tests/bare.wasm");

/// Readers and writers on every client.
pub struct Traffic {
    pub history: History,
    stop: CancellationToken,
    callers: Vec<Outcome<()>>,
}

#[derive(Clone, Copy)]
enum Part {
    Reader(Key),
    Writer(Key),
    Scanner(&'static str, i64),
    /// Makes and deletes accounts.
    Clerk,
    /// Makes, moves and deletes their balances.
    Teller,
    Auditor,
    /// Moves an amount between an account's balances, by a job.
    Mover,
    /// Counts, by a job.
    Counter(Key),
    /// Sums all counters, by a broadcast.
    Totaller,
    /// Creates, widens, fills and drops a cache beside `durable`, so that logs and checkpoints span such changes.
    Designer,
}

/// One request at a time, with pauses.
struct Caller {
    part: Part,
    grid: Grid,
    module: Module,
    table: Table,
    history: History,
    random: fastrand::Rng,
}

impl Traffic {
    /// Creates the caches, and sets the callers going.
    pub fn start(sim: &mut Sim, with_jobs: bool) -> Self {
        create_caches(sim);
        let mut traffic = Self { history: History::default(), stop: CancellationToken::new(), callers: Vec::new() };
        let mut parts = vec![Part::Designer, Part::Clerk, Part::Teller, Part::Auditor];
        for (cache, keys) in REGISTERS {
            parts.push(Part::Scanner(cache, keys));
            parts.extend((0..keys).flat_map(|id| [Part::Reader((cache, id)), Part::Writer((cache, id))]));
        }
        if with_jobs {
            parts.extend([Part::Mover, Part::Totaller]);
            parts.extend((0..2).flat_map(|id| [Part::Counter(("counters", id)), Part::Reader(("counters", id))]));
        }
        let module = Module::from_file(JOBS).unwrap();
        for (client, part) in CLIENTS.into_iter().flat_map(|client| parts.iter().map(move |&part| (client, part))) {
            let (history, stop, random) = (traffic.history.clone(), traffic.stop.clone(), sim.random.fork());
            // Some outlast a failover, and some give up in the middle of one.
            let timeout = Duration::from_millis([1500, 4000, 10_000][sim.random.usize(..3)]);
            let module = module.clone();
            traffic.callers.push(sim.spawn(client, |grid| async move {
                let grid = grid.with_timeout(timeout);
                let table = Table::open(&grid, part.cache()).await.unwrap();
                let mut caller = Caller { part, grid, module, table, history, random };
                while stop.run_until_cancelled(sleep(caller.pause())).await.is_some() {
                    if let Err(error) = caller.act().await {
                        expect_in_faults(part.cache(), &error);
                    }
                }
            }));
        }
        sim.pass(Duration::from_millis(500));
        traffic
    }

    /// Lets the requests under way finish.
    pub fn stop(&mut self, sim: &mut Sim) {
        self.stop.cancel();
        self.callers.drain(..).for_each(|caller| sim.wait(caller));
    }

    /// Reads and writes a sound cluster once more: now every request must succeed, except in the `lost` groups.
    pub fn check_at_rest(&self, sim: &mut Sim, lost: &[String]) {
        let is_kept = |cache: &str| !lost.iter().any(|lost| lost == cache);
        for (cache, keys) in REGISTERS.into_iter().filter(|(cache, _)| is_kept(cache)) {
            let history = self.history.clone();
            let checked = sim.run(|grid| async move {
                let table = Table::open(&grid, cache).await?;
                scan_registers(&table, &history, cache, keys).await?;
                table.write(ChangeKind::Put, &FIXED.map(|id| [id, id]).collect::<Vec<_>>()).await
            });
            checked.unwrap_or_else(|error| panic!("`{cache}` fails after all faults have ended: {error}"));
        }
        if is_kept("holders") {
            let scanned = sim.run(|grid| async move {
                let balances = audit(&Table::open(&grid, "balances").await?).await?;
                Ok::<_, Error>((Table::open(&grid, "holders").await?.scan().await?, balances))
            });
            let (accounts, balances) = scanned.unwrap();
            let is_orphan = |balance: &Vec<i64>| !accounts.iter().any(|account| account[0] == balance[0]);
            assert!(!balances.iter().any(is_orphan), "orphans among {balances:?}, under {accounts:?}");
        }
    }
}

fn create_caches(sim: &mut Sim) {
    let backups = Some([1, 2, 2, 2][sim.random.usize(..4)]);
    for spec in [
        CacheSpec { backups, ..spec("durable") },
        CacheSpec { memory_only: true, partitions: Some(2), ..spec("volatile") },
        CacheSpec { replicated: true, partitions: None, ..spec("everywhere") },
    ] {
        let (table, rows) = (sim.create(spec), FIXED.map(|id| [id, id]).collect::<Vec<_>>());
        sim.run(|_| async move { table.write(ChangeKind::Insert, &rows).await }).unwrap();
    }
    let counters =
        sim.create(CacheSpec { columns: ColumnDef::parse_list("id int, hits int").unwrap(), ..spec("counters") });
    let rows: Vec<_> = FIXED.map(|id| [id, FIXED_HITS]).collect();
    sim.run(|_| async move { counters.write(ChangeKind::Insert, &rows).await }).unwrap();
    sim.create(CacheSpec { partitions: Some(2), ..spec("holders") });
    sim.create(CacheSpec {
        name: "balances".into(),
        columns: ColumnDef::parse_list("account int, side int, amount int").unwrap(),
        key: vec!["account".into(), "side".into()],
        affinity: Some("account".into()),
        colocate_with: Some("holders".into()),
        ..CacheSpec::default()
    });
}

/// A fault may make a request fail, but only in the ways that tell the caller to try again or to look.
pub fn expect_in_faults(cache: &str, error: &Error) {
    journal::note(format_args!("op {cache} failed: {error}"));
    let parent_rule = error.kind() == ErrorKind::Refused && ["holders", "balances"].contains(&cache);
    let expected = matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::OutcomeUnknown) || parent_rule;
    assert!(expected, "a request to `{cache}` failed as {:?}: {error}", error.kind());
}

impl Part {
    fn cache(self) -> &'static str {
        match self {
            Self::Reader((cache, _)) | Self::Writer((cache, _)) | Self::Scanner(cache, _) => cache,
            Self::Designer => "durable",
            Self::Clerk => "holders",
            Self::Teller | Self::Auditor | Self::Mover => "balances",
            Self::Counter(_) | Self::Totaller => "counters",
        }
    }
}

impl Caller {
    fn pause(&mut self) -> Duration {
        Duration::from_millis(self.random.u64(match self.part {
            Part::Reader(_) | Part::Teller => ..700,
            Part::Writer(_) | Part::Clerk | Part::Mover | Part::Counter(_) => ..900,
            Part::Scanner(..) | Part::Auditor | Part::Totaller | Part::Designer => ..3000,
        }))
    }

    async fn act(&mut self) -> Result<()> {
        let Self { grid, module, table, history, random, part } = self;
        let compute = grid.compute([part.cache()]).timeout(Duration::from_secs(10));
        let (account, amount, making) = (random.i64(0..ACCOUNTS), random.i64(0..=TOTAL), random.u8(..3) > 0);
        match self.part {
            Part::Reader(key) => {
                let called = history.moment();
                table.get(key.1).await.map(|seen| history.answered(key, called, Op::Read(seen)))
            }
            Part::Writer(key) => self.write_register(key).await,
            Part::Scanner(cache, keys) => scan_registers(table, history, cache, keys).await,
            Part::Clerk if making => table.write(ChangeKind::Put, &[[account, 0]]).await.map(drop),
            Part::Clerk => table.write(ChangeKind::Delete, &[[account]]).await.map(drop),
            Part::Teller if making => {
                table.write(ChangeKind::Put, &[[account, 0, amount], [account, 1, TOTAL - amount]]).await.map(drop)
            }
            Part::Teller => table.write(ChangeKind::Delete, &[[account, 0], [account, 1]]).await.map(drop),
            Part::Auditor => audit(table).await.map(drop),
            Part::Designer => {
                let outcome = if making { redesign(grid).await } else { grid.drop_cache("scratch").await };
                outcome.or_else(|error| match error.kind() {
                    ErrorKind::NotFound | ErrorKind::AlreadyExists => Ok(()),
                    _ => Err(error),
                })
            }
            Part::Mover => compute.affinity_run(account, &module.job("transfer"), &()).await,
            Part::Counter(key) => {
                let called = history.moment();
                match compute.affinity_call(key.1, &module.job("hit"), &()).await {
                    Ok(left) => history.answered(key, called, Op::Add(Some(left))),
                    Err(error) if error.kind() == ErrorKind::OutcomeUnknown => {
                        history.unanswered(key, called, Op::Add(None))
                    }
                    Err(error) => return Err(error),
                }
                Ok(())
            }
            Part::Totaller => {
                let total: serde_json::Value = compute.broadcast(&module.job("total"), &()).reduce().await?;
                let covered = total["hits"].as_i64().unwrap() / FIXED_HITS;
                assert_eq!(covered, FIXED.end - FIXED.start, "a broadcast did not cover each row once");
                Ok(())
            }
        }
    }

    /// Inserts and deletes say what they found, so one that a retry applied twice shows.
    async fn write_register(&mut self, key: Key) -> Result<()> {
        let called = self.history.moment();
        let (kind, value) = ([ChangeKind::Put, ChangeKind::Insert, ChangeKind::Delete][self.random.usize(..3)], called);
        let op = |done| match kind {
            ChangeKind::Put => Op::Put(value),
            ChangeKind::Insert => Op::Insert(value, done),
            _ => Op::Delete(done),
        };
        let written = match kind {
            ChangeKind::Delete => self.table.write(kind, &[[key.1]]).await,
            _ => self.table.write(kind, &[[key.1, value]]).await,
        };
        match written {
            Ok(rows) => self.history.answered(key, called, op(Some(rows > 0))),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                self.history.answered(key, called, op(Some(false)))
            }
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => self.history.unanswered(key, called, op(None)),
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

/// A scan is whole, has no row twice, and counts as a read of every key.
async fn scan_registers(table: &Table, history: &History, cache: &'static str, keys: i64) -> Result<()> {
    let called = history.moment();
    let rows = table.scan().await?;
    assert!(rows.windows(2).all(|pair| pair[0][0] < pair[1][0]), "a scan of `{cache}` has a row twice: {rows:?}");
    let fixed = rows.iter().filter(|row| row[0] >= keys).cloned();
    assert!(fixed.eq(FIXED.map(|id| vec![id, id])), "a scan of `{cache}` is not whole: {rows:?}");
    for id in 0..keys {
        history.answered((cache, id), called, Op::Read(rows.iter().find(|row| row[0] == id).map(|row| row[1])));
    }
    Ok(())
}

async fn redesign(grid: &Grid) -> Result<()> {
    let (colocate_with, affinity) = (Some("durable".into()), Some("id".into()));
    let spec = CacheSpec { colocate_with, affinity, allow_orphans: true, partitions: None, ..spec("scratch") };
    Table(grid.create_untyped(&spec).await?).write(ChangeKind::Put, &[[1, 1]]).await?;
    grid.alter_cache("scratch", Alteration::AddColumn(ColumnDef::new("more", Type::Int))).await?;
    let scratch = Table::open(grid, "scratch").await?;
    // The other client may have dropped it and made it again since.
    if scratch.0.schema().find("more").is_some() {
        scratch.write(ChangeKind::Put, &[[1, 1, 1]]).await?;
    }
    Ok(())
}

async fn audit(balances: &Table) -> Result<Vec<Vec<i64>>> {
    let rows = balances.scan().await?;
    for account in rows.chunk_by(|a, b| a[0] == b[0]) {
        assert!(matches!(account, [a, b] if a[2] + b[2] == TOTAL), "a write is half applied: {account:?}");
    }
    Ok(rows)
}
