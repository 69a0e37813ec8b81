//! Calls by name, and what a trigger costs, from a client on one thread to three nodes, with one backup. The trigger's job
//! reads and writes one row. `BENCH_SECONDS` sets how long each rate is measured; the default is 0.5.

use std::time::{Duration, Instant};

use futures::future::join_all;
use wasmgrid_benches::{Bench, bundled};
use wasmgrid_client::{Cache, CacheConfig, Job, Record, TriggerStatus};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const KEYS: i64 = 100_000;
const SAMPLES: usize = 300;

#[derive(Record)]
struct Counter {
    #[key]
    id: i64,
    hits: i64,
}

#[derive(Record)]
struct Visit {
    #[key]
    #[affinity]
    id: i64,
    page: String,
}

fn main() {
    let bench = Bench::start(3);
    bench.run(bench.grid().deploy("count", &bundled("tests/bare")));
    for (storage, memory_only) in [("memory-only", true), ("durable", false)] {
        let (grid, config) = (bench.grid(), CacheConfig::new("counters").backups(1));
        let counters = bench.run(grid.create::<Counter>(if memory_only { config.memory_only() } else { config }));
        let fill = |name| {
            let cache =
                bench.run(grid.create::<Visit>(CacheConfig::new(name).colocate_with("counters").allow_orphans()));
            bench.run(cache.put_all(&(0..KEYS).map(visit).collect::<Vec<_>>()));
            cache
        };
        let (plain, watched) = (fill("plain"), fill("watched"));
        bench.run(grid.create_trigger("counting", "watched", "count:hit"));
        println!("{storage}: a new trigger runs for {:.0} keys a second", KEYS as f64 / catch_up(&bench).as_secs_f64());
        if memory_only {
            calls(&bench);
        }
        delay(&bench, &watched, &counters);
        for callers in [1, 64] {
            let puts = |cache: &Cache<Visit>| rate(&bench, callers, async |id| cache.put(&visit(id)).await.unwrap());
            let (without, with) = (puts(&plain), puts(&watched));
            println!(
                "  puts, {callers} at once: {with:.0} a second with the trigger and {without:.0} without, {:.0}% fewer \
                 (target: 15%); it caught up {:.0?} later",
                100.0 * (1.0 - with / without),
                catch_up(&bench)
            );
        }
        ["plain", "watched", "counters"].into_iter().for_each(|name| bench.run(grid.drop_cache(name)));
    }
}

fn visit(id: i64) -> Visit {
    Visit { id, page: format!("/products/{id}") }
}

/// Requests a second, each for a key by lot.
fn rate(bench: &Bench, callers: usize, request: impl AsyncFn(i64)) -> f64 {
    let time =
        Duration::from_secs_f64(std::env::var("BENCH_SECONDS").map_or(0.5, |text| text.parse().expect("a number")));
    let (start, request) = (Instant::now(), &request);
    let caller = |_| async move {
        let mut done = 0.0;
        while start.elapsed() < time {
            request(fastrand::i64(0..KEYS)).await;
            done += 1.0;
        }
        done
    };
    bench.runtime.block_on(join_all((0..callers).map(caller))).iter().sum::<f64>() / start.elapsed().as_secs_f64()
}

/// Waits until the trigger is idle, and says how long that took.
fn catch_up(bench: &Bench) -> Duration {
    let start = Instant::now();
    while !bench.run(bench.grid().triggers()).iter().all(TriggerStatus::is_idle) {
        assert!(start.elapsed() < Duration::from_secs(60), "the trigger does not catch up");
        std::thread::sleep(Duration::from_millis(2));
    }
    start.elapsed()
}

fn calls(bench: &Bench) {
    let compute = bench.grid().compute(["counters"]);
    let calls = |job: &Job| rate(bench, 64, async |id| compute.affinity_run(id, job, &()).await.unwrap());
    let (by_hash, by_name) = (calls(&bundled("tests/bare").job("total")), calls(&Job::named("count:total")));
    println!("  calls, 64 at once: {by_name:.0} a second by name and {by_hash:.0} by hash (target: the same)");
}

/// From before a put until a get sees the row that the trigger has derived from it.
fn delay(bench: &Bench, watched: &Cache<Visit>, counters: &Cache<Counter>) {
    let hits = |id: i64| bench.run(counters.get(id)).expect("a counter").hits;
    let sample = |_| {
        let id = fastrand::i64(0..KEYS);
        let (before, start) = (hits(id), Instant::now());
        bench.run(watched.put(&visit(id)));
        while hits(id) == before {
            assert!(start.elapsed() < Duration::from_secs(60), "the trigger does not run");
        }
        start.elapsed()
    };
    let mut delays: Vec<Duration> = (0..SAMPLES).map(sample).collect();
    delays.sort_unstable();
    let (median, tail) = (delays[SAMPLES / 2], delays[SAMPLES * 99 / 100]);
    println!("  from a write to its derived row: {median:.1?}, and {tail:.1?} at the 99th percentile (target: 5ms)");
}
