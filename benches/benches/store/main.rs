//! The store by itself, on one core, with the reference workload spread over its partitions; and `verify` on a cluster.

mod kinds;

use std::hint::black_box;
use std::ops::Bound;
use std::time::Instant;

use criterion::{Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use wasmgrid_benches::native::{Store, split};
use wasmgrid_benches::{Bench, quick};
use wasmgrid_model::Change;
use wasmgrid_record::{Batch, Value, Values};
use wasmgrid_store::{Draft, Partition, Rows};
use wasmgrid_workload::{self as workload, INVOICES_EACH, Shuffled};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const INVOICE_ID: u16 = 0;
const CUSTOMER_ID: u16 = 1;
const TOTAL: u16 = 3;

/// Changes, each with its partition.
type Load = Vec<(usize, Change)>;

/// The customers and their invoices, shuffled, a few hundred to a change. The last tenth overwrite earlier invoices.
fn loads(count: i64) -> (Load, Load) {
    let (Store { customers, invoices, .. }, order) = (Store::new(&[]), Shuffled::new(count));
    let load = split(&customers, order.customers()).collect();
    (load, split(&invoices, order.invoices().chain(order.overwrites())).collect())
}

/// Applies changes as a backup does, or as a primary does if `checked`, and waits for the upkeep of each.
fn write(store: &Store, load: &[(usize, Change)], checked: bool) {
    for (number, change) in load {
        let (partition, changes) = (&store.partitions[*number], std::slice::from_ref(change));
        if checked {
            partition.check(changes).unwrap();
        }
        partition.apply(changes);
        if partition.needs_upkeep() {
            partition.upkeep();
        }
    }
}

/// Copies out the customers and totals of some invoices, and returns how many.
fn read(store: &Store, rows: &Rows) -> usize {
    let read = |partition: &Partition| {
        let mut cursor = partition.snapshot().scan(store.invoices.id, &[CUSTOMER_ID, TOTAL], rows.clone()).unwrap();
        let (mut batch, mut count, mut more) = (cursor.batch(), 0, true);
        while more {
            batch.truncate(0);
            more = cursor.fill(&mut batch, 8192);
            count += black_box(&batch).len();
        }
        count
    };
    store.partitions.iter().map(read).sum()
}

/// A scan that does something with each row, as `verify` does.
fn sum_by_customer(store: &Store, partition: &Partition) -> usize {
    let mut totals = foldhash::HashMap::<i64, i64>::default();
    for rows in partition.snapshot().scan(store.invoices.id, &[CUSTOMER_ID, TOTAL], Rows::All).unwrap().batches() {
        let (Values::I64(ids), Values::I64(cents)) = (rows.columns[0].values(), rows.columns[1].values()) else {
            unreachable!("both columns hold 64-bit numbers")
        };
        ids.iter().zip(cents).for_each(|(&id, cents)| *totals.entry(id).or_default() += cents);
    }
    totals.len()
}

fn other_rows(_: &mut Criterion) {
    kinds::report();
}

fn loading(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("store/load");
    group.sampling_mode(SamplingMode::Flat);
    for count in [100_000, 1_000_000] {
        let ((customers, invoices), rows) = (loads(count), (count * INVOICES_EACH) as u64);
        let load = |checked, indexes: &[u16]| {
            let store = Store::new(indexes);
            write(&store, if checked { &customers } else { &[] }, false);
            store.settle();
            let (before, start) = (store.memory.used(), Instant::now());
            write(&store, &invoices, checked);
            store.settle();
            (start.elapsed(), (store.memory.used() - before) as f64 / rows as f64)
        };
        let (plain, indexed) = (load(false, &[]).1, load(false, &[INVOICE_ID]).1);
        println!("{rows} invoices: {plain:.1} bytes a row, and {:.1} more for an index on an int", indexed - plain);

        group.throughput(Throughput::Elements(rows));
        let ways = [("apply", false, &[][..]), ("check parents", true, &[]), ("index", false, &[TOTAL])];
        for (name, checked, indexes) in ways.into_iter().take(if count > 100_000 { 1 } else { 3 }) {
            group.bench_function(format!("{name}/{rows}"), |bencher| {
                bencher.iter_custom(|times| (0..times).map(|_| load(checked, indexes).0).sum());
            });
        }
    }
}

fn reading(criterion: &mut Criterion) {
    let store = Store::new(&[INVOICE_ID]);
    store.load(1..=1_000_000);
    let between = |column, low, high| {
        let (low, high) = (Bound::Included(Value::Int(low)), Bound::Included(Value::Int(high)));
        Rows::Range { column, low, high, affinity: None }
    };
    let mut group = criterion.benchmark_group("store/3000000 invoices");
    for (name, rows, found) in [
        ("scan two columns", Rows::All, 3_000_000),
        ("scan two columns by customer", Rows::Grouped, 3_000_000),
        ("ten rows by index", between(INVOICE_ID, 5_000_001, 5_000_031), 10),
        ("nine rows by their affinity keys", between(CUSTOMER_ID, 500_000, 500_002), 9),
    ] {
        assert_eq!(read(&store, &rows), found);
        group.bench_function(name, |bencher| bencher.iter(|| read(&store, &rows)));
    }

    let bench = Bench::start(3);
    bench.run(workload::create(bench.grid(), true));
    bench.run(workload::load(bench.grid(), 1..=1_000_000));
    let verify =
        || bench.run(async { bench.grid().verify("invoices", "customer_id", "customers").await?.finish().await });
    assert!(verify().is_sound());
    let before = bench.grid().bytes_received();
    assert_eq!(verify().rows, 3_000_000);
    println!("verify brings the client {} bytes", bench.grid().bytes_received() - before);
    group.bench_function("verify on three nodes", |bencher| bencher.iter(verify));
    group.bench_function("native sum by customer on all cores", |bencher| {
        bencher
            .iter(|| store.on_all_cores(store.partitions.len(), |partitions| sum_by_customer(&store, &partitions[0])));
    });
}

fn single_rows(criterion: &mut Criterion) {
    let (store, (customers, invoices)) = (Store::new(&[]), loads(100_000));
    write(&store, &customers, false);
    write(&store, &invoices, false);
    store.settle();
    let single = |_| {
        let (number, change) = &invoices[fastrand::usize(..invoices.len())];
        let mut rows = change.rows.empty_like();
        rows.gather_from(&change.rows, &[fastrand::u32(..change.rows.len() as u32)]);
        (*number, Change { columns: change.columns.clone(), rows, ..*change })
    };
    let puts: Load = (0..4096).map(single).collect();
    let keys: Vec<_> = puts.iter().map(|(at, put)| (*at, Batch { columns: put.rows.columns[..2].to_vec() })).collect();

    let mut group = criterion.benchmark_group("store/one row");
    let (mut keys, all, mut out) = (keys.iter().cycle(), &puts[0].1.columns, puts[0].1.rows.empty_like());
    group.bench_function("get", |bencher| {
        bencher.iter(|| {
            let (number, key) = keys.next().unwrap();
            out.truncate(0);
            assert!(store.partitions[*number].snapshot().get(store.invoices.id, key, 0, all, &mut out).unwrap());
        });
    });
    let mut next = puts.chunks(1).cycle();
    group.bench_function("put in a draft", |bencher| {
        bencher.iter(|| {
            let (number, put) = &next.next().unwrap()[0];
            let mut draft = Draft::new(store.partitions[*number].snapshot());
            draft.write(put).unwrap();
            draft.into_changes()
        });
    });
    group.bench_function("check, apply and compact", |bencher| {
        bencher.iter(|| write(&store, next.next().unwrap(), true))
    });
}

criterion_group! {
    name = benches;
    config = quick();
    targets = other_rows, loading, reading, single_rows
}
criterion_main!(benches);
