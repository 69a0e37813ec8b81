//! The change feed and the near cache, from a client on one thread to three nodes, with one backup.
//!
//! It takes about half a minute. The arguments `latency`, `load`, `puts`, `idle` and `near` pick parts.

use std::hint::black_box;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, try_join};
use wasmgrid_benches::Bench;
use wasmgrid_benches::feed::{watched_load, watched_spec};
use wasmgrid_benches::process::Process;
use wasmgrid_client::{Cache, CacheSpec, Event, Result, Role};
use wasmgrid_workload::{self as workload, Customer};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const CUSTOMERS: i64 = 100_000;
const LOADED: i64 = 2_000_000;
const TIMED_PUTS: usize = 2000;
const CALLERS: usize = 64;
/// The two caches take turns, since a machine's speed drifts.
const PUT_ROUNDS: usize = 9;
const WATCHERS: usize = 1000;
const IDLE_TIME: Duration = Duration::from_secs(3);
const NEAR_GETS: u32 = 1_000_000;

fn main() {
    let wanted: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    type Part = fn(&Bench);
    let parts: [(&str, Part); 5] =
        [("latency", latency), ("load", load), ("puts", puts), ("idle", idle), ("near", near)];
    for (_, part) in parts.into_iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|word| word == name)) {
        part(&Bench::start(3));
    }
}

fn latency(bench: &Bench) {
    let cache = filled(bench, watched_spec("kept", true));
    for filter in [None, Some("country = 'India'")] {
        let watch = filter.into_iter().fold(cache.watch(), |watch, text| watch.filter(text));
        let (mut events, mut micros) = (bench.run(watch.start()), Vec::new());
        for _ in 0..TIMED_PUTS {
            let row = any_customer();
            let put = async { cache.put(&row).await.map(|()| Instant::now()) };
            let watch = async {
                while !matches!(events.try_next().await?, Some(Event::Change(_, seen)) if seen == row) {}
                Ok(Instant::now())
            };
            let (acknowledged, seen) = bench.run(async { try_join!(put, watch) });
            micros.push(seen.saturating_duration_since(acknowledged).as_secs_f64() * 1e6);
        }
        let (what, middle) = (if filter.is_some() { "a filtered watcher" } else { "the watcher" }, median(&mut micros));
        let p99 = micros[micros.len() * 99 / 100];
        println!(
            "from a put's acknowledgement to {what}: {middle:.0} µs, and {p99:.0} µs at the 99th percentile; target 500 µs"
        );
    }
}

fn load(bench: &Bench) {
    for (form, as_structs) in [("columns", false), ("structs", true)] {
        let rate = median(&mut [(); 3].map(|()| bench.run(watched_load(bench.grid(), LOADED, as_structs))));
        println!(
            "changes to one watcher during a load, as {form}: {:.2} million a second; target 1 million",
            rate / 1e6
        );
    }
}

fn puts(bench: &Bench) {
    for (storage, memory_only, each) in [("memory-only", true, 40_000), ("durable", false, 15_000)] {
        let plain = CacheSpec { keep_changes: None, ..watched_spec("plain", memory_only) };
        let caches = [plain, watched_spec("kept", memory_only)].map(|spec| &*Box::leak(Box::new(filled(bench, spec))));
        let rate = |cache: &'static Cache<Customer>| {
            let put = move || async move { cache.put(&any_customer()).await.expect("a put") };
            each as f64 / bench.time(CALLERS, each, put).as_secs_f64()
        };
        let rounds = [(); PUT_ROUNDS].map(|()| caches.map(rate));
        let [without, with] = [0, 1].map(|at| median(&mut rounds.map(|rates| rates[at])));
        let loss = 100.0 * (1.0 - median(&mut rounds.map(|[without, with]| with / without)));
        println!(
            "{storage} puts a second: {without:.0}, and {with:.0} while changes are kept, {loss:.1}% fewer; target 15%"
        );
        ["plain", "kept"].into_iter().for_each(|name| bench.run(bench.grid().drop_cache(name)));
    }
}

fn idle(bench: &Bench) {
    bench.run(bench.grid().create_untyped(&watched_spec("kept", true)));
    let nodes = ["n1", "n2", "n3"].map(|name| Process(bench.cluster.pid(name).expect("a node")));
    let cores = || {
        let busy = || [nodes.iter().map(|node| node.cpu_time()).sum(), Process(std::process::id()).cpu_time()];
        // The watchers' start is over by then.
        bench.runtime.block_on(async { tokio::time::sleep(IDLE_TIME / 3).await });
        let before: [Duration; 2] = busy();
        bench.runtime.block_on(async { tokio::time::sleep(IDLE_TIME).await });
        let after = busy();
        [0, 1].map(|at| 100.0 * after[at].saturating_sub(before[at]).div_duration_f64(IDLE_TIME))
    };
    let [at_rest, _] = cores();
    for (connections, how) in [(1, "on one connection"), (WATCHERS, "with a connection each")] {
        let tasks = bench.run(async {
            let mut tasks = Vec::new();
            for _ in 0..connections {
                let cache = bench.cluster.connect(Role::Reader).await?.cache::<Customer>("kept").await?;
                let feeds: Result<Vec<_>> =
                    try_join_all((0..WATCHERS / connections).map(|_| cache.watch().start())).await;
                tasks.extend(feeds?.into_iter().map(|events| tokio::spawn(events.count())));
            }
            Ok(tasks)
        });
        let [on_nodes, on_client] = cores();
        assert!(tasks.iter().all(|task| !task.is_finished()), "a watcher has failed");
        tasks.iter().for_each(tokio::task::JoinHandle::abort);
        println!(
            "{WATCHERS} idle watchers {how}: {:.1}% of a core on the three nodes together, and {on_client:.1}% in their \
             process; target 5%",
            on_nodes - at_rest
        );
    }
}

fn near(bench: &Bench) {
    let (cache, began) = (filled(bench, watched_spec("kept", true)), Instant::now());
    let near = bench.run(cache.near(Duration::from_secs(60)).open());
    let (opened, began) = (began.elapsed(), Instant::now());
    (0..NEAR_GETS)
        .for_each(|_| drop(black_box(near.get(fastrand::i64(1..=CUSTOMERS)).expect("a get").expect("a row"))));
    println!("a near cache of {CUSTOMERS} rows: {opened:.0?} to open, and {:?} for a get", began.elapsed() / NEAR_GETS);
}

fn filled(bench: &Bench, spec: CacheSpec) -> Cache<Customer> {
    let cache = bench.run(bench.grid().create_untyped(&spec));
    bench.run(workload::load_batches(&cache, workload::runs(1..=CUSTOMERS).map(workload::customers)));
    bench.run(bench.grid().cache(&spec.name))
}

fn any_customer() -> Customer {
    let id = fastrand::i64(1..=CUSTOMERS);
    Customer { id, name: format!("Customer-{id}"), country: "India".into(), country_code: "IN".into() }
}

/// It sorts the samples.
fn median(samples: &mut [f64]) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
