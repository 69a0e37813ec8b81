//! Writers against puts, plain jobs against the same code compiled natively, and a node's manners beside jobs that
//! never end.
//!
//! The native side is `wasmgrid_sdk::testing`: the same job and host functions on one core, with no sandbox or network.

use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use futures::StreamExt;
use wasmgrid_benches::{Bench, bundled, quick};
use wasmgrid_client::{
    Batch, Cache, CacheConfig, CacheSpec, ColumnDef, Date, Decimal, ErrorKind, Record, Scope, Timestamp, ValueRef,
};
use wasmgrid_sdk::{Context, testing};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const ACCOUNTS: i64 = 10_000;
const EVENTS: i64 = 300_000;
const EVENT_COLUMNS: &str = "id int, owner int, note text, kind text, price decimal(12,2), weight float, open bool, \
                             day date, at timestamp, score int";

#[derive(Record)]
struct Account {
    #[key]
    id: i64,
    balance: Decimal,
}

fn jobs(criterion: &mut Criterion) {
    let bench = Bench::start(3);
    let config = CacheConfig::new("accounts").partitions(32).backups(1).memory_only();
    let accounts = &*Box::leak(Box::new(bench.run(bench.grid().create::<Account>(config))));
    let rows: Vec<Account> = (0..ACCOUNTS).map(|id| Account { id, balance: Decimal::from(0) }).collect();
    bench.run(accounts.put_all(&rows));
    writers(criterion, &bench, accounts);
    untuned_jobs(criterion, &bench);
    stopping(&bench);
    beside_spinning(&bench, accounts);
}

fn any_account() -> i64 {
    fastrand::i64(0..ACCOUNTS)
}

fn writers(criterion: &mut Criterion, bench: &Bench, accounts: &'static Cache<Account>) {
    let (compute, credit) = &*Box::leak(Box::new((bench.grid().compute(["accounts"]), bundled("credit").only_job())));
    (0..20).for_each(|id| bench.run(compute.affinity_run(id, credit, "1")));
    let put = move || async move { accounts.put(&Account { id: any_account(), balance: 1.into() }).await.unwrap() };
    let write = move || async move { compute.affinity_run(any_account(), credit, "1").await.unwrap() };
    let mut group = criterion.benchmark_group("write one row");
    group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Elements(1));
    for callers in [1, 64] {
        group.bench_function(format!("put/{callers} at once"), |b| b.iter_custom(|n| bench.time(callers, n, put)));
        group.bench_function(format!("job/{callers} at once"), |b| b.iter_custom(|n| bench.time(callers, n, write)));
    }
}

/// One partition, in which the owner 0 has nine rows in ten.
fn untuned_jobs(criterion: &mut Criterion, bench: &Bench) {
    let spec = CacheSpec {
        name: "events".into(),
        columns: ColumnDef::parse_list(EVENT_COLUMNS).unwrap(),
        key: vec!["id".into(), "owner".into()],
        affinity: Some("owner".into()),
        partitions: Some(1),
        backups: Some(0),
        memory_only: true,
        ..CacheSpec::default()
    };
    let (rows, mut native) = (events(&spec), testing::Grid::new());
    native.new_cache("events", EVENT_COLUMNS).key(["id", "owner"]).affinity("owner").partitions(1).create().unwrap();
    native.load_batch("events", &rows).unwrap();
    native.settle();
    bench.run(wasmgrid_workload::load_batches(&bench.run(bench.grid().create_untyped(&spec)), [rows]));

    let (compute, module) = (bench.grid().compute(["events"]), bundled("tests/untuned"));
    let mut compare = |title: &str, name: &str, job: fn(&Context) -> wasmgrid_sdk::Result<u64>, key: Option<i64>| {
        let natively = || native.run("events", key.map_or(testing::Scope::All, testing::Scope::key), job).unwrap();
        let (scope, job) = (key.map_or(Scope::Partition(0), |key| Scope::AffinityKey(key.into())), module.job(name));
        let shipped = || bench.run(compute.call(scope.clone(), &job, &()).reduce::<u64>());
        assert_eq!(shipped(), natively());
        let mut group = criterion.benchmark_group(title);
        group.sampling_mode(SamplingMode::Flat);
        group.bench_function("job", |bencher| bencher.iter(shipped));
        group.bench_function("native", |bencher| bencher.iter(natively));
    };
    compare("text filter", "text_filter", untuned::text_filter, None);
    compare("text filter, borrowed", "text_filter_borrowed", untuned::text_filter_borrowed, None);
    compare("text filter, by the node", "text_filter_by_node", untuned::text_filter_by_node, None);
    compare("wide rows", "wide_rows", untuned::wide_rows, None);
    compare("nulls", "nulls", untuned::nulls, None);
    compare("a get per row", "get_per_row", untuned::get_per_row, None);
    compare("gets together", "get_all", untuned::get_all, None);
    compare("one key with most rows", "nulls", untuned::nulls, Some(0));
}

fn events(spec: &CacheSpec) -> Batch {
    const WORDS: [&str; 8] = ["order", "late", "parcel", "refund", "thanks", "address", "changed", "the"];
    let (mut rows, mut random) = (Batch::new(spec.columns.iter().map(|column| column.ty)), fastrand::Rng::with_seed(1));
    for id in 0..EVENTS {
        let note = [(); 6].map(|()| WORDS[random.usize(..WORDS.len())]).join(" ");
        let row = [
            ValueRef::Int(id),
            ValueRef::Int(if id % 10 == 0 { id } else { 0 }),
            ValueRef::Text(&note),
            ValueRef::Text(WORDS[id as usize % WORDS.len()]),
            ValueRef::Decimal(Decimal::new(random.i128(0..10_000), 2)),
            ValueRef::Float(random.f64()),
            ValueRef::Bool(random.bool()),
            ValueRef::Date(Date::from_days(random.i32(0..20_000)).unwrap()),
            ValueRef::Timestamp(Timestamp::from_micros(random.i64(0..1 << 50)).unwrap()),
            if random.bool() { ValueRef::Null } else { ValueRef::Int(random.i64(0..100)) },
        ];
        rows.columns.iter_mut().zip(row).for_each(|(column, value)| column.push(value).unwrap());
    }
    rows
}

/// A call fails only once its instance has ended, so these times include the freeing of the core.
fn stopping(bench: &Bench) {
    const TIMEOUT: Duration = Duration::from_millis(50);
    let (grid, spin) = (bench.grid(), bundled("tests/trials").job("misbehave"));
    let compute = grid.compute(["accounts"]);
    bench.runtime.block_on(compute.affinity_run(1, &spin, "error")).unwrap_err();
    let timed_out = async || {
        let start = Instant::now();
        compute.clone().timeout(TIMEOUT).affinity_run(1, &spin, "spin").await.unwrap_err();
        start.elapsed() - TIMEOUT
    };
    let cancelled = async || {
        let cancel = async {
            tokio::time::sleep(TIMEOUT).await;
            let (id, start) = (grid.running_calls().await.unwrap()[0].id, Instant::now());
            grid.cancel(id).await.unwrap();
            start
        };
        let (outcome, start) = tokio::join!(compute.affinity_run(1, &spin, "spin"), cancel);
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::JobFailed);
        start.elapsed()
    };
    report("from a time-out to the caller's error", (0..20).map(|_| bench.runtime.block_on(timed_out())));
    report("from a cancel to the caller's error", (0..20).map(|_| bench.runtime.block_on(cancelled())));
}

fn beside_spinning(bench: &Bench, accounts: &Cache<Account>) {
    let (compute, trials) = (bench.grid().compute(["accounts"]), bundled("tests/trials"));
    let exists = trials.job("exists");
    (0..20).for_each(|id| bench.run(compute.affinity_run(id, &exists, &id)));
    let spinning = bench.runtime.spawn(compute.each_partition(&trials.job("misbehave"), "spin").parts::<()>().count());
    bench.runtime.block_on(async { tokio::time::sleep(Duration::from_millis(200)).await });
    let times = |request: &dyn Fn(i64)| {
        let time = |_| {
            let start = Instant::now();
            request(any_account());
            start.elapsed()
        };
        (0..2000).map(time).collect::<Vec<_>>()
    };
    report("a get beside jobs that spin on every core", times(&|id| assert!(bench.run(accounts.get(id)).is_some())));
    report("a short call beside them", times(&|id| bench.run(compute.affinity_run(id, &exists, &id))));
    assert!(!spinning.is_finished());
    assert!(bench.run(bench.grid().status()).iter().all(|node| node.state() == "up"));
    spinning.abort();
}

fn report(what: &str, times: impl IntoIterator<Item = Duration>) {
    let mut times: Vec<Duration> = times.into_iter().collect();
    times.sort_unstable();
    let [median, p99] = [50, 99].map(|percent| times[times.len() * percent / 100]);
    println!("{what}: median {median:.2?}, 99th percentile {p99:.2?}, of {}", times.len());
}

criterion_group! { name = benches; config = quick(); targets = jobs }
criterion_main!(benches);
