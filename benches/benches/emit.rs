//! The rows that a job emits, on three nodes: to the client, to a file, and into a cache of another key.
//!
//! A row has two ints, a decimal and 12 bytes of text. `ROWS` sets how many there are.

use std::time::{Duration, Instant};

use futures::TryStreamExt;
use wasmgrid_benches::process::Process;
use wasmgrid_benches::{Bench, bundled};
use wasmgrid_client::{CacheConfig, Call, Decimal, Record, Role};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const NODES: [&str; 3] = ["n1", "n2", "n3"];
const ACCOUNTS: u64 = 10_000;
const TARGET_ROWS_PER_SECOND: f64 = 3e6;

#[derive(Record)]
struct Account {
    #[key]
    id: u64,
    #[decimal(12, 2)]
    balance: Decimal,
}

#[derive(Record)]
struct Line {
    #[key]
    #[affinity]
    number: i64,
    #[key]
    account: i64,
    #[decimal(12, 2)]
    amount: Decimal,
    note: String,
}

fn main() {
    let each = std::env::var("ROWS").map_or(10_000_000, |rows| rows.parse().expect("ROWS is a number")) / ACCOUNTS;
    let (bench, rows) = (Bench::start(NODES.len()), each * ACCOUNTS);
    let config = |name| CacheConfig::new(name).partitions(32).backups(1).memory_only();
    let accounts: Vec<_> = (0..ACCOUNTS).map(|id| Account { id, balance: Decimal::new(id.into(), 2) }).collect();
    bench.run(bench.run(bench.grid().create::<Account>(config("accounts"))).put_all(&accounts));
    let (compute, module) =
        (bench.grid().compute(["accounts"]).timeout(Duration::from_secs(600)), bundled("tests/emitter"));
    let spread = module.job("spread");
    let count = |call: Call| bench.run(call.rows().try_fold(0, async |count, rows| Ok(count + rows.len() as u64)));
    count(compute.broadcast(&spread, &1));
    println!("{rows} rows; before them the largest node has had {} MiB", peak_mebibytes(&bench));

    time(&bench, "to the client, in columns", rows, || count(compute.each_partition(&spread, &each)));
    time(&bench, "to the client, as records", rows, || {
        bench.run(compute.each_partition(&spread, &each).records::<Line>().try_fold(0, async |count, _| Ok(count + 1)))
    });
    std::fs::write(bench.cluster.folder().join("emitter.wasm"), module.bytes()).expect("a copy of the job");
    for file in ["rows.parquet", "rows.csv"] {
        let mut command = bench.cluster.command(Role::Reader);
        command.args("run emitter.wasm:spread --cache accounts --each-partition --no-reduce --timeout 10m".split(' '));
        command.args(["--args", &each.to_string(), "--output", file]).current_dir(bench.cluster.folder());
        time(&bench, &format!("to {file}"), rows, || {
            let said = String::from_utf8(command.output().expect("the command runs").stderr).expect("text");
            assert!(said.contains(&format!("Wrote {rows} rows")), "{said}");
            rows
        });
    }
    let lines = bench.run(bench.grid().create::<Line>(config("lines")));
    time(&bench, "into a cache with two copies", rows, || {
        bench.run(compute.broadcast(&spread, &each).into_cache("lines").reduce())
    });
    assert_eq!(bench.run(lines.len()), rows);
}

fn time(bench: &Bench, way: &str, rows: u64, work: impl FnOnce() -> u64) {
    let start = Instant::now();
    assert_eq!(work(), rows);
    let rate = rows as f64 / start.elapsed().as_secs_f64();
    let verdict = if rate >= TARGET_ROWS_PER_SECOND { "met" } else { "MISSED" };
    let peak = peak_mebibytes(bench);
    println!("{way}: {rate:.0} rows a second (target {TARGET_ROWS_PER_SECOND}: {verdict}); largest node {peak} MiB");
}

fn peak_mebibytes(bench: &Bench) -> u64 {
    let peak = |name: &str| Process(bench.cluster.pid(name).expect("a node")).peak_bytes() >> 20;
    NODES.into_iter().map(peak).max().unwrap_or_default()
}
