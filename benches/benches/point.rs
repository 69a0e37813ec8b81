//! Single rows, affinity calls and bulk loads, from a client on one thread to three nodes over QUIC, with one backup.

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use serde::de::IgnoredAny;
use wasmgrid_benches::{Bench, bundled, quick};
use wasmgrid_client::{Batch, CacheSpec};
use wasmgrid_workload::{self as workload, Customer, INVOICES_EACH};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const CUSTOMERS: i64 = 100_000;
const CALLERS: [usize; 2] = [1, 64];

fn point(criterion: &mut Criterion) {
    let bench = Bench::start(3);
    for (storage, memory_only) in [("memory-only", true), ("durable", false)] {
        bench.run(workload::create(bench.grid(), memory_only));
        bench.run(workload::load(bench.grid(), 1..=CUSTOMERS));
        if memory_only {
            reads(criterion, &bench);
        }
        puts(criterion, &bench, storage);
        bench.run(bench.grid().drop_cache("invoices"));
        loads(criterion, &bench, storage);
        bench.run(bench.grid().drop_cache("customers"));
    }
}

fn any_customer() -> i64 {
    fastrand::i64(1..=CUSTOMERS)
}

/// Measures a request with one caller, which gives its latency, and with many, which gives its rate.
fn measure<F>(criterion: &mut Criterion, bench: &Bench, name: &str, request: impl Fn() -> F + Copy + Send + 'static)
where
    F: Future<Output = ()> + Send,
{
    let mut group = criterion.benchmark_group(name);
    group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Elements(1));
    for callers in CALLERS {
        group.bench_function(format!("{callers} at once"), |bencher| {
            bencher.iter_custom(|total| bench.time(callers, total, request));
        });
    }
}

/// The callers' tasks can then borrow it, as a server's would from its state.
fn leak<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

fn reads(criterion: &mut Criterion, bench: &Bench) {
    let customers = leak(bench.run(bench.grid().cache::<Customer>("customers")));
    criterion.bench_function("locate", |bencher| {
        bencher.iter(|| black_box(customers.locate(any_customer()).unwrap().primary().unwrap()).len());
    });
    measure(criterion, bench, "get", move || async move {
        let id = any_customer();
        assert_eq!(customers.get(id).await.unwrap().unwrap().id, id);
    });
    let (compute, job) =
        leak((bench.grid().compute(["customers", "invoices"]), bundled("customer-summary").only_job()));
    // Every node compiles the module before the clock starts.
    (1..=20).for_each(|id| bench.run(compute.affinity_run(id, job, &())));
    measure(criterion, bench, "affinity call", move || async move {
        compute.affinity_call::<IgnoredAny>(any_customer(), job, &()).await.unwrap();
    });
}

fn puts(criterion: &mut Criterion, bench: &Bench, storage: &str) {
    let customers = leak(bench.run(bench.grid().cache::<Customer>("customers")));
    measure(criterion, bench, &format!("put/{storage}"), move || async move {
        let id = any_customer();
        let row = Customer { id, name: format!("Customer-{id}"), country: "India".into(), country_code: "IN".into() };
        customers.put(&row).await.unwrap();
    });
}

/// Loads the invoices into an empty cache, with and without the check that each has its customer.
fn loads(criterion: &mut Criterion, bench: &Bench, storage: &str) {
    let batches: Vec<Batch> = workload::runs(1..=CUSTOMERS).map(workload::invoices).collect();
    let load = |allow_orphans| {
        let cache = bench.run(bench.grid().create_untyped(&CacheSpec { allow_orphans, ..workload::invoices_spec() }));
        let (batches, start) = (batches.clone(), Instant::now());
        bench.run(workload::load_batches(&cache, batches));
        let time = start.elapsed();
        bench.run(bench.grid().drop_cache("invoices"));
        time
    };
    let mut group = criterion.benchmark_group(format!("load/{storage}"));
    group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Elements((CUSTOMERS * INVOICES_EACH) as u64));
    for (name, allow_orphans) in [("parents checked", false), ("orphans allowed", true)] {
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|times| (0..times).map(|_| load(allow_orphans)).sum::<Duration>());
        });
    }
}

criterion_group! { name = benches; config = quick(); targets = point }
criterion_main!(benches);
