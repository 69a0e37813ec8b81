//! SQL on three nodes: one report under three placements beside DataFusion in one process, then the short queries.

#[path = "../../host/sql/tests/sql/oracle.rs"]
mod oracle;

use std::cell::Cell;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, criterion_group, criterion_main};
use futures::TryStreamExt;
use wasmgrid_benches::{Bench, bundled, quick};
use wasmgrid_client::{Alteration, CacheSpec, Query};
use wasmgrid_workload::{self as workload, COUNTRIES, GENRES, PARTITIONS, load_batches, runs};

use self::oracle::Oracle;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const SIZES: [i64; 2] = [10_000, 1_000_000];
/// Each placement's name, then what its invoices' and its dimensions' names start with.
const PLACEMENTS: [(&str, &str, &str); 3] =
    [("own keys", "loose_", "loose_"), ("colocated", "", "loose_"), ("colocated and replicated", "", "")];

fn sql(criterion: &mut Criterion) {
    let bench = Bench::start(3);
    create(&bench);
    let mut loaded = 0;
    for customers in SIZES {
        load(&bench, loaded + 1..=customers);
        loaded = customers;
        report(criterion, &bench, customers);
    }
    by_key(criterion, &bench, loaded);
    by_index(criterion, &bench);
}

fn create(bench: &Bench) {
    let loose = |spec: CacheSpec, key: &str| CacheSpec {
        name: format!("loose_{}", spec.name),
        columns: spec.columns,
        key: vec![key.into()],
        partitions: Some(PARTITIONS),
        backups: Some(0),
        memory_only: true,
        ..CacheSpec::default()
    };
    bench.run(async {
        let grid = bench.grid();
        workload::create(grid, true).await?;
        workload::load_dimensions(grid).await?;
        for (name, entries) in [("countries", &COUNTRIES[..]), ("genres", &GENRES)] {
            let cache = grid.create_untyped(&loose(workload::dimension_spec(name), "code")).await?;
            load_batches(&cache, [workload::dimension(entries)]).await?;
        }
        grid.create_untyped(&loose(workload::invoices_spec(), "invoice_id")).await
    });
}

fn load(bench: &Bench, ids: RangeInclusive<i64>) {
    bench.run(workload::load(bench.grid(), ids.clone()));
    bench.run(load_batches(&bench.run(bench.grid().untyped("loose_invoices")), runs(ids).map(workload::invoices)));
}

/// The text names its size, so that no node has a plan for it from the size before.
fn star(invoices: &str, dimensions: &str, customers: i64) -> String {
    format!(
        "select co.name as country, g.name as genre, sum(i.total) as revenue
         from {invoices}invoices i join customers c on i.customer_id = c.id
         join {dimensions}countries co on c.country_code = co.code join {dimensions}genres g on i.genre_code = g.code
         group by co.name, g.name order by revenue desc, country, genre limit 10 -- {customers}"
    )
}

fn report(criterion: &mut Criterion, bench: &Bench, customers: i64) {
    let (oracle, threads) = (Oracle::new(), tokio::runtime::Runtime::new().unwrap());
    oracle.put(&workload::customers_spec(), runs(1..=customers).map(workload::customers));
    oracle.put(&workload::invoices_spec(), runs(1..=customers).map(workload::invoices));
    oracle.put(&workload::dimension_spec("countries"), [workload::dimension(&COUNTRIES)]);
    oracle.put(&workload::dimension_spec("genres"), [workload::dimension(&GENRES)]);
    let plain = star("", "", customers);

    let mut group = criterion.benchmark_group(format!("sql report/{customers}"));
    group.sampling_mode(SamplingMode::Flat);
    group.bench_function("one process", |bencher| bencher.iter(|| threads.block_on(oracle.run(&plain)).unwrap()));
    for (name, invoices, dimensions) in PLACEMENTS {
        let query = bench.grid().sql(star(invoices, dimensions, customers));
        threads.block_on(oracle.check(&plain, &bench.run(query.clone().fetch()))).unwrap();
        let explained = bench.grid().sql(format!("explain analyze {}", star(invoices, dimensions, customers)));
        println!("sql report/{customers}/{name}: {}", line_with(bench, explained, "Bytes moved"));
        group.bench_function(name, |bencher| bencher.iter(|| bench.run(query.clone().fetch())));
    }
    // One process plans every time. So does the grid, for a text that it has not seen.
    let count = Cell::new(0);
    let unseen = || bench.grid().sql(format!("{plain} {}", count.replace(count.get() + 1)));
    group.bench_function("colocated and replicated, planned each time", |bencher| {
        bencher.iter(|| bench.run(unseen().fetch()))
    });
}

fn by_key(criterion: &mut Criterion, bench: &Bench, customers: i64) {
    const TWO_TABLES: &str =
        "select c.name, sum(i.total) as revenue from customers c join invoices i on i.customer_id = c.id";
    let (grid, key) = (bench.grid(), || fastrand::i64(1..=customers));
    let rows = |query: Query| bench.run(query.fetch()).len();
    let mut group = criterion.benchmark_group("sql by key");
    group.bench_function("bound", |bencher| {
        bencher.iter(|| assert_eq!(rows(grid.sql("select * from invoices where customer_id = $1").bind(key())), 3));
    });
    group.bench_function("in the text", |bencher| {
        bencher.iter(|| assert_eq!(rows(grid.sql(format!("select * from invoices where customer_id = {}", key()))), 3));
    });
    let joined = format!("{TWO_TABLES} where c.id = $1 group by c.name");
    group.bench_function("two tables", |bencher| bencher.iter(|| assert_eq!(rows(grid.sql(&joined).bind(key())), 1)));

    let (job, scoped) = (bundled("local-sql").job("local_sql"), format!("{TWO_TABLES} group by c.name"));
    let compute = grid.compute(["invoices"]);
    let call = || assert_eq!(bench.run(compute.affinity_call::<Vec<serde_json::Value>>(key(), &job, &scoped)).len(), 1);
    (0..30).for_each(|_| call());
    group.bench_function("two tables in a job", |bencher| bencher.iter(call));
}

/// Ten of the invoices, by a column that does not place them.
fn by_index(criterion: &mut Criterion, bench: &Bench) {
    const TEN: &str = "select invoice_id, total from invoices where invoice_id between $1 and $2";
    let bounds = || {
        let first = fastrand::i64(1..SIZES[1] - 3) * 10;
        (first, first + 31)
    };
    let ten = |text: &str| {
        let (low, high) = bounds();
        bench.grid().sql(text).bind(low).bind(high)
    };
    let (compute, job) = (bench.grid().compute(["invoices"]), bundled("tests/untuned").job("invoices_between"));
    let by_job = || {
        let parts = compute.broadcast(&job, &bounds()).parts::<Vec<i64>>();
        assert_eq!(bench.run(parts.map_ok(|part| part.result).try_concat()).len(), 10);
    };
    by_job();
    let mut group = criterion.benchmark_group("sql ten of 3000000 rows");
    group.sampling_mode(SamplingMode::Flat);
    group.bench_function("scan", |bencher| bencher.iter(|| assert_eq!(bench.run(ten(TEN).fetch()).len(), 10)));
    group.bench_function("scan, from a job", |bencher| bencher.iter(by_job));

    bench.run(bench.grid().alter_cache("invoices", Alteration::AddIndex("invoice_id".into())));
    let (explained, started) = (format!("explain analyze {TEN}"), Instant::now());
    while line_with(bench, ten(&explained), "Rows read") != "Rows read: 10" {
        assert!(started.elapsed() < Duration::from_secs(60), "the index is not used");
    }
    group.bench_function("index", |bencher| bencher.iter(|| assert_eq!(bench.run(ten(TEN).fetch()).len(), 10)));
    group.bench_function("index, from a job", |bencher| bencher.iter(by_job));
}

fn line_with(bench: &Bench, explain: Query, start: &str) -> String {
    let lines = bench.run(explain.fetch());
    lines.iter().map(|row| row.get::<String>("plan").unwrap()).find(|line| line.starts_with(start)).unwrap()
}

criterion_group! { name = benches; config = quick(); targets = sql }
criterion_main!(benches);
