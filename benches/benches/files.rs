//! `wasmgrid load` and `scan --output`, from the start of the process to its end, against three memory-only nodes with
//! one backup.
//!
//! With `LARGE_FILE=1` it also checks a file of 2 GB, which needs 5 GB in `TMPDIR`, and prints the client's peak memory.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, Throughput};
use wasmgrid_benches::{Bench, quick};
use wasmgrid_client::{CacheSpec, Role};
use wasmgrid_workload::{INVOICES_EACH, customers, customers_spec, invoices, invoices_spec, load_batches, runs};

const CUSTOMERS: i64 = 333_334;
const LARGE_FILE_BYTES: u64 = 2_000_000_000;

fn main() {
    let mut criterion = quick().configure_from_args();
    let bench = Bench::start(3);
    let parent = bench.run(bench.grid().create_untyped(&CacheSpec { memory_only: true, ..customers_spec() }));
    bench.run(load_batches(&parent, runs(1..=CUSTOMERS).map(customers)));
    let child = bench.run(bench.grid().create_untyped(&invoices_spec()));
    bench.run(load_batches(&child, runs(1..=CUSTOMERS).map(invoices)));

    formats(&mut criterion, &bench);
    if std::env::var_os("LARGE_FILE").is_some() {
        large_file(&bench);
    }
    criterion.final_summary();
}

fn formats(criterion: &mut Criterion, bench: &Bench) {
    let mut group = criterion.benchmark_group("files");
    group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Elements((CUSTOMERS * INVOICES_EACH) as u64));
    let file = |ending| bench.cluster.folder().join(format!("invoices.{ending}"));
    let export = |ending| timed(wasmgrid(bench).args(["scan", "invoices", "--output"]).arg(file(ending)));
    for ending in ["csv", "parquet"] {
        group.bench_function(format!("export/{ending}"), |b| {
            b.iter_custom(|times| (0..times).map(|_| export(ending)).sum())
        });
    }
    for ending in ["csv", "parquet", "jsonl"] {
        export(ending);
    }

    let alone = CacheSpec { colocate_with: None, memory_only: true, ..invoices_spec() };
    let alone = CacheSpec { partitions: customers_spec().partitions, backups: Some(1), ..alone };
    for (name, ending, spec) in [
        ("csv", "csv", &alone),
        ("parquet", "parquet", &alone),
        ("jsonl", "jsonl", &alone),
        ("csv-with-parent-check", "csv", &invoices_spec()),
    ] {
        let load = |_| {
            bench.run(bench.grid().drop_cache("invoices"));
            bench.run(bench.grid().create_untyped(spec));
            bench.run(bench.grid().settle(3, Duration::from_secs(60)));
            timed(wasmgrid(bench).args(["load", "invoices"]).arg(file(ending)))
        };
        group.bench_function(format!("load/{name}"), |b| b.iter_custom(|times| (0..times).map(load).sum()));
    }
    group.finish();
}

/// The last row repeats the first one's key, so all of the check runs, and the nodes need no room for the rows.
fn large_file(bench: &Bench) {
    let path = bench.cluster.folder().join("large.csv");
    let rows = write_large(&path).expect("room for the file");
    let start = Instant::now();
    let mut load =
        wasmgrid(bench).args(["load", "invoices"]).arg(&path).stderr(Stdio::piped()).spawn().expect("a process");
    let mut peak = String::new();
    while load.try_wait().expect("its state").is_none() {
        let status = fs::read_to_string(format!("/proc/{}/status", load.id())).unwrap_or_default();
        peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).map_or(peak, str::to_owned);
        std::thread::sleep(Duration::from_millis(10));
    }
    let message = String::from_utf8(load.wait_with_output().expect("its message").stderr).expect("text");
    assert!(message.contains("is also on line 2"), "{message}");
    println!("files/large: checked {rows} rows in {:.1?}, with a peak of {}", start.elapsed(), peak.trim());
}

fn write_large(path: &Path) -> std::io::Result<u64> {
    let mut file = BufWriter::new(File::create(path)?);
    writeln!(file, "invoice_id,customer_id,description,total,genre_code,media_type_code")?;
    let row = |id: u64| format!("{id},{},Invoice {id},{}.00,ROCK,MP3\n", id / 10, id % 990);
    let (mut rows, mut bytes) = (0, 0);
    while bytes < LARGE_FILE_BYTES {
        let line = row(rows);
        file.write_all(line.as_bytes())?;
        (rows, bytes) = (rows + 1, bytes + line.len() as u64);
    }
    file.write_all(row(0).as_bytes()).and_then(|()| file.flush()).map(|()| rows + 1)
}

fn wasmgrid(bench: &Bench) -> Command {
    bench.cluster.command(Role::Admin)
}

fn timed(command: &mut Command) -> Duration {
    let start = Instant::now();
    let output = command.output().expect("a process");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    start.elapsed()
}
