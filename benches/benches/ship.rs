//! Shipping a job against pulling its rows, on three nodes over QUIC, beside the same job run natively over the store.
//!
//! `pull` streams the same two columns from all nodes at once, and folds each customer's rows as the bundled job does.
//! `broadcast with a hash map` is the same job as a first attempt would write it.

use std::time::Instant;

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, SamplingMode, criterion_group, criterion_main};
use wasmgrid_benches::native::{Jobs, cores};
use wasmgrid_benches::{Bench, bundled, quick};
use wasmgrid_workload::{self as workload, Approach, PARTITIONS, StarLine, TopTen};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const NODES: usize = 3;
const SIZES: [i64; 3] = [1000, 100_000, 1_000_000];

fn ship(criterion: &mut Criterion) {
    let (bench, mut native) = (Bench::start(NODES), Jobs::new().unwrap());
    bench.run(workload::create(bench.grid(), true));
    bench.run(workload::load_dimensions(bench.grid()));
    let mut loaded = 0;
    for customers in SIZES {
        let (start, memory) = (Instant::now(), node_figure(&bench, |report| report.memory_bytes));
        bench.run(workload::load(bench.grid(), loaded + 1..=customers));
        let (time, bytes) = (start.elapsed(), node_figure(&bench, |report| report.memory_bytes) - memory);
        println!("{} more customers, with invoices, two copies: {time:.2?} to load, {bytes} bytes", customers - loaded);
        native.load(loaded + 1..=customers).unwrap();
        loaded = customers;

        top_ten(&mut group(criterion, "top ten", customers), &bench, &native, customers);
        if customers > SIZES[0] {
            star_report(&mut group(criterion, "star report", customers), &bench, &native, customers);
        }
    }
}

fn group<'a>(criterion: &'a mut Criterion, job: &str, customers: i64) -> BenchmarkGroup<'a, WallTime> {
    let mut group = criterion.benchmark_group(format!("{job}/{customers}"));
    group.sampling_mode(SamplingMode::Flat);
    group
}

fn top_ten(group: &mut BenchmarkGroup<'_, WallTime>, bench: &Bench, native: &Jobs, customers: i64) {
    let top_ten = bench.run(TopTen::open(bench.grid(), &bundled("top-customers")));
    let right = workload::top_customers(customers, 10);
    for approach in [Approach::Pull, Approach::PullRows, Approach::Broadcast, Approach::Partitions] {
        let ask = || assert_eq!(bench.run(top_ten.ask(approach)), right);
        ask();
        let before = bench.grid().bytes_received();
        ask();
        println!("top ten/{customers}/{approach}: {} bytes to the client", bench.grid().bytes_received() - before);
        group.bench_function(approach.to_string(), |bencher| bencher.iter(ask));
    }
    let mapping = bench.run(TopTen::open(bench.grid(), &bundled("tests/untuned")));
    let ask = || assert_eq!(bench.run(mapping.ask(Approach::Broadcast)), right);
    ask();
    group.bench_function("broadcast with a hash map", |bencher| bencher.iter(ask));
    // The native job is cut as coarsely, and as finely, as the cluster may cut it.
    for (name, scopes) in [("native", NODES * cores()), ("native partitions", PARTITIONS as usize)] {
        group.bench_function(name, |bencher| bencher.iter(|| assert_eq!(native.top_customers(scopes), right)));
    }
}

fn star_report(group: &mut BenchmarkGroup<'_, WallTime>, bench: &Bench, native: &Jobs, customers: i64) {
    let (compute, job) = (bench.grid().compute(["invoices"]), bundled("star-report").only_job());
    let right = workload::star_report(customers);
    let ask = || assert_eq!(bench.run(compute.broadcast(&job, &()).reduce::<Vec<StarLine>>()), right);
    ask();
    let before = node_figure(bench, |report| report.peer_bytes_received);
    ask();
    let between = node_figure(bench, |report| report.peer_bytes_received) - before;
    println!("star report/{customers}/broadcast: {between} bytes between nodes");
    group.bench_function("broadcast", |bencher| bencher.iter(ask));
    group.bench_function("native", |bencher| {
        bencher.iter(|| assert_eq!(native.star_report(NODES * cores())[0].revenue, right[0].revenue));
    });
}

/// The sum over the nodes.
fn node_figure(bench: &Bench, figure: fn(&wasmgrid_client::NodeReport) -> u64) -> u64 {
    bench.run(bench.grid().status()).iter().map(|node| figure(node.report.as_ref().unwrap())).sum()
}

criterion_group! { name = benches; config = quick(); targets = ship }
criterion_main!(benches);
