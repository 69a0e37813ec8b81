//! Failover, restarts, joins and the disk, on real processes. Each figure is printed beside its target.
//!
//! These are single events that take seconds, so they are timed directly. Name some to run only those:
//! `cargo bench --bench recovery -- failover restart`.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use tokio::time::sleep;
use wasmgrid_benches::Bench;
use wasmgrid_client::{Cache, CacheConfig, Grid, Record, Result};
use wasmgrid_workload as workload;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const CUSTOMERS: i64 = 1_000_000;
const CALLERS: usize = 64;
const MIB: f64 = (1 << 20) as f64;

#[derive(Record)]
struct Note {
    #[key]
    id: i64,
    text: String,
}

fn main() {
    let all: [(&str, fn()); 5] =
        [("failover", failover), ("puts", puts), ("restart", restart), ("join", join), ("overwrites", overwrites)];
    let named: Vec<String> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    all.iter().filter(|(name, _)| named.is_empty() || named.iter().any(|arg| arg == name)).for_each(|(_, run)| run());
}

fn note(id: i64) -> Note {
    Note { id, text: format!("note {id}") }
}

fn percentile(mut times: Vec<Duration>, share: f64) -> Duration {
    times.sort_unstable();
    times[(times.len() as f64 * share) as usize]
}

/// From `kill -9` of a key's primary to the answer to a put of that key.
fn failover() {
    let mut bench = Bench::start(3);
    let notes = bench.run(bench.grid().create::<Note>(CacheConfig::new("notes")));
    for (led_raft, role, target) in [(false, "a follower", 2.5), (true, "Raft's leader", 3.5)] {
        let status = bench.run(bench.grid().status());
        let victim = status.iter().find(|node| node.report.as_ref().is_some_and(|report| report.leader == led_raft));
        let name = &victim.expect("a leader and a follower").member.name;
        let id = (0..).find(|&id| notes.locate(id).unwrap().primary() == Some(name)).unwrap();
        bench.run(notes.put(&note(id)));
        let start = Instant::now();
        bench.cluster.kill(name).unwrap();
        bench.run(notes.put(&note(id)));
        println!("failover from {role}: {:.2?} (target {target} s)", start.elapsed());
        bench.cluster.restart(name).unwrap();
        bench.runtime.block_on(bench.cluster.settle()).unwrap();
    }
}

/// Durable against memory-only, with the default two backups.
fn puts() {
    const PUTS: u64 = 40_000;
    let bench = Bench::start(3);
    let file = File::create(bench.cluster.folder().join("probe")).unwrap();
    let sync = |page: u64| {
        file.write_all_at(&[1; 4096], page % 16 * 4096).unwrap();
        let start = Instant::now();
        file.sync_data().unwrap();
        start.elapsed()
    };
    println!("fdatasync of one page: {:.0?} (median)", percentile((0..200).map(sync).collect(), 0.5));

    let [volatile, durable] = [CacheConfig::new("volatile").memory_only(), CacheConfig::new("durable")].map(|config| {
        let notes = bench.run(bench.grid().create::<Note>(config));
        let put = move || {
            let notes = notes.clone();
            async move { notes.put(&note(fastrand::i64(0..100_000))).await.unwrap() }
        };
        bench.time(CALLERS, PUTS / 10, put.clone());
        PUTS as f64 / bench.time(CALLERS, PUTS, put).as_secs_f64()
    });
    let ratio = durable / volatile;
    println!("puts at {CALLERS} callers: {durable:.0}/s durable, {volatile:.0}/s memory-only: {ratio:.2} (target 0.5)");
}

/// From the start of a killed node's process until it has counted all its rows.
fn restart() {
    let mut bench = Bench::start(1);
    bench.run(workload::create(bench.grid(), false));
    bench.run(workload::load(bench.grid(), 1..=CUSTOMERS));
    let invoices = bench.run(bench.grid().untyped("invoices"));
    bench.cluster.kill("n1").unwrap();
    let start = Instant::now();
    bench.cluster.restart("n1").unwrap();
    assert_eq!(bench.run(invoices.len()), (CUSTOMERS * workload::INVOICES_EACH) as u64);
    println!("restart with {CUSTOMERS} customers and their invoices: {:.2?} (target 3 s)", start.elapsed());
}

/// A load that takes every core must change no owner. Then a fourth node joins while one caller reads.
fn join() {
    let mut bench = Bench::start(3);
    bench.run(workload::create(bench.grid(), false));
    let (before, start) = (bench.run(bench.grid().refresh()), Instant::now());
    bench.run(workload::load(bench.grid(), 1..=CUSTOMERS));
    let (time, after) = (start.elapsed(), bench.run(bench.grid().refresh()));
    let moved = before.assignments().zip(after.assignments()).filter(|(before, after)| before != after).count();
    println!("partitions that failed over in a load of {time:.1?}: {moved} (target 0)");

    let grid = bench.grid().clone();
    let usual = bench.run(time_gets(&grid, async {
        sleep(Duration::from_secs(2)).await;
        Ok(())
    }));
    let start = Instant::now();
    bench.cluster.add_node(&[]).unwrap();
    let joining = bench.runtime.block_on(time_gets(&grid, bench.cluster.settle())).unwrap();
    let ratio = joining.as_secs_f64() / usual.as_secs_f64();
    println!(
        "99th percentile of gets: {usual:.0?} usually, {joining:.0?} in a join of {:.1?}: {ratio:.1} times (target 5)",
        start.elapsed()
    );
}

/// The 99th percentile of one caller's gets, until `event` is over.
async fn time_gets(grid: &Grid, event: impl Future<Output = Result<()>>) -> Result<Duration> {
    let (customers, mut times) = (grid.untyped("customers").await?, Vec::new());
    let read = async {
        loop {
            let start = Instant::now();
            customers.get(&[wasmgrid_client::Value::Int(fastrand::i64(1..=CUSTOMERS))], &[1]).await?;
            times.push(start.elapsed());
        }
    };
    tokio::select! {
        over = event => over?,
        failed = read => return failed,
    }
    Ok(percentile(times, 0.99))
}

/// The most that a node takes while every row is overwritten many times, against what the rows took at first.
fn overwrites() {
    const ROWS: i64 = 300_000;
    const ROUNDS: usize = 12;
    const TEXT_BYTES: usize = 100;
    let bench = Bench::start(1);
    let notes: Cache<Note> = bench.run(bench.grid().create(CacheConfig::new("notes")));
    let used = || {
        let files = fs::read_dir(bench.cluster.folder().join("n1")).unwrap();
        let disk: u64 = files.filter_map(|file| Some(file.ok()?.metadata().ok()?.len())).sum();
        (bench.run(bench.grid().status())[0].report.as_ref().unwrap().memory_bytes, disk)
    };
    // Random, so that sealing cannot shrink the rows to next to nothing.
    let text = || (0..TEXT_BYTES).map(|_| fastrand::alphanumeric()).collect();
    let (mut live_memory, mut memory, mut disk) = (None, 0, 0);
    for _ in 0..ROUNDS {
        for first in (0..ROWS).step_by(10_000) {
            bench.run(notes.put_all((first..first + 10_000).map(|id| Note { id, text: text() })));
            let now = used();
            (memory, disk) = (memory.max(now.0), disk.max(now.1));
        }
        live_memory.get_or_insert(used().0);
    }
    let cells = ROWS as u64 * (size_of::<i64>() + TEXT_BYTES) as u64;
    for (what, peak, live) in [("memory", memory, live_memory.unwrap()), ("disk", disk, cells)] {
        let (peak, live) = (peak as f64 / MIB, live as f64 / MIB);
        println!("{what} under overwrites: {peak:.0} MiB for {live:.0} MiB: {:.1} times (target 3)", peak / live);
    }
}
