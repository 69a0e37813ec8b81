//! Real nodes under a small cap, given odd shapes, writes, queries and restarts in an order that a seed picks.
#![cfg(target_os = "linux")]

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use wasmgrid_client::{Alteration, CacheSpec, ChangeKind, ColumnDef, Role, Type, ValueRef};
use wasmgrid_local::LocalCluster;

const BINARY: &str = env!("CARGO_BIN_EXE_wasmgrid");
const CAP_MIB: u64 = 96;
const NODES: [&str; 2] = ["n1", "n2"];
const STEPS: usize = 120;
/// A full node may have a write retried for as long as it is given.
const WRITE_TIME_MAX: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(60);

/// A cache `name(id, n, …)`.
struct Shape {
    name: &'static str,
    partitions: u32,
    /// The columns after the first two.
    more_columns: String,
    /// The size of each text cell in a whole row.
    text_bytes: usize,
    rows_per_write: i64,
    /// Above every id that was written.
    end: i64,
}

fn shapes() -> [Shape; 3] {
    let shape = |name, partitions, more_columns: &str, text_bytes, rows_per_write| Shape {
        name,
        partitions,
        more_columns: more_columns.into(),
        text_bytes,
        rows_per_write,
        end: 0,
    };
    let many: String = (0..400).map(|n| format!(", c{n} decimal(30,2)")).collect();
    [
        shape("large", 1, ", body text", 40_000, 100),
        shape("spread", 8, ", body text", 5000, 400),
        shape("sparse", 2, &many, 0, 3000),
    ]
}

/// Writes the key and `n`, and if `whole` the text too. Says whether it was refused for memory.
async fn write(cluster: &LocalCluster, shape: &Shape, kind: ChangeKind, ids: Range<i64>, whole: bool) -> bool {
    let limit = if kind == ChangeKind::Delete { PATIENCE } else { WRITE_TIME_MAX };
    let cache = cluster.grid().untyped(shape.name).await.unwrap().with_timeout(limit);
    let count = if kind == ChangeKind::Delete { 1 } else { 2 + u16::from(whole && shape.text_bytes > 0) };
    let (columns, text) = ((0..count).collect::<Vec<_>>(), "x".repeat(shape.text_bytes));
    let mut rows = cache.schema().batch(&columns).unwrap();
    for id in ids {
        for cells in &mut rows.columns {
            cells.push(if cells.ty() == Type::Text { ValueRef::Text(&text) } else { ValueRef::Int(id) }).unwrap();
        }
    }
    let outcome = cache.write(kind, &columns, rows).await;
    assert!(kind != ChangeKind::Delete || outcome.is_ok(), "a delete failed: {outcome:?}");
    outcome.is_err_and(|error| error.message().contains("memory"))
}

/// It may be refused for memory.
fn query(cluster: &LocalCluster, name: &str) {
    let text = format!("select count(*), sum(n) from {name}");
    let output = cluster.command(Role::Reader).args(["sql", &text, "--format", "json"]).output().unwrap();
    assert!(output.status.success() || String::from_utf8_lossy(&output.stderr).contains("memory"), "{output:?}");
}

async fn row_counts(cluster: &LocalCluster) -> Vec<u64> {
    let mut counts = Vec::new();
    for shape in shapes() {
        let cache = cluster.grid().untyped(shape.name).await.unwrap().with_timeout(PATIENCE);
        counts.push(cache.len().await.unwrap());
    }
    counts
}

/// The most memory that a node has had, in MiB, without the pages of its binary.
fn peak_mib(cluster: &LocalCluster) -> u64 {
    let peak = |name| {
        let status = std::fs::read_to_string(format!("/proc/{}/status", cluster.pid(name).unwrap())).unwrap();
        let kib =
            |field| status.split(field).nth(1).unwrap().split_whitespace().next().unwrap().parse::<u64>().unwrap();
        kib("VmHWM:").saturating_sub(kib("RssFile:")) >> 10
    };
    NODES.map(peak).into_iter().max().unwrap()
}

async fn restart(cluster: &mut LocalCluster) {
    cluster.settle().await.unwrap();
    let before = row_counts(cluster).await;
    NODES.iter().for_each(|name| cluster.kill(name).unwrap());
    NODES.iter().for_each(|name| cluster.restart(name).unwrap());
    cluster.settle().await.unwrap();
    // A write that timed out may have landed since, and those are all puts.
    let after = row_counts(cluster).await;
    assert!(before.iter().zip(&after).all(|(before, after)| before <= after), "{before:?} rows became {after:?}");
}

/// Says whether a write was refused for memory.
async fn step(cluster: &mut LocalCluster, shape: &mut Shape, random: &mut Rng) -> bool {
    let start = random.i64(0..=shape.end);
    match random.u8(..40) {
        0..20 => {
            let ids = shape.end..shape.end + shape.rows_per_write;
            shape.end = ids.end;
            return write(cluster, shape, ChangeKind::Put, ids, true).await;
        }
        20..30 => {
            let ids = start..shape.end.min(start + shape.rows_per_write * random.i64(1..20));
            return write(cluster, shape, ChangeKind::Put, ids, false).await;
        }
        30..34 => _ = write(cluster, shape, ChangeKind::Delete, start..start + shape.rows_per_write, false).await,
        34..36 => {
            let column = ColumnDef::parse_list(&format!("a{} decimal(30,2)", random.u32(..))).unwrap().remove(0);
            cluster.grid().alter_cache(shape.name, Alteration::AddColumn(column)).await.unwrap();
        }
        36..39 => query(cluster, shape.name),
        _ => restart(cluster).await,
    }
    false
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_stays_within_a_quarter_more_than_its_cap() {
    let seed = std::env::var("WASMGRID_SEED").map_or(1, |seed| seed.parse().expect("a seed is a number"));
    let (mut random, mut shapes, cap) = (Rng::with_seed(seed), shapes(), format!("{CAP_MIB}MiB"));
    let flags = ["--max-memory", &cap];
    let mut cluster = LocalCluster::start_with(BINARY, &[&flags, &flags]).await.unwrap();
    for shape in &shapes {
        let columns = ColumnDef::parse_list(&format!("id int, n int{}", shape.more_columns)).unwrap();
        let (name, key, partitions) = (shape.name.into(), vec!["id".into()], Some(shape.partitions));
        cluster
            .grid()
            .create_untyped(&CacheSpec { name, columns, key, partitions, ..CacheSpec::default() })
            .await
            .unwrap();
    }
    let (idle, mut refusals) = (peak_mib(&cluster), 0);
    for number in 0..=STEPS {
        let (shape, before) = (&mut shapes[random.usize(..3)], peak_mib(&cluster));
        if number < STEPS {
            refusals += usize::from(step(&mut cluster, shape, &mut random).await);
        } else {
            restart(&mut cluster).await;
        }
        let peak = before.max(peak_mib(&cluster));
        println!("step {number}, on `{}`: {peak} MiB", shape.name);
        assert!(peak <= idle + CAP_MIB * 5 / 4, "WASMGRID_SEED={seed}: {peak} MiB after step {number}, {idle} idle");
    }
    assert!(refusals > 0, "WASMGRID_SEED={seed}: the nodes never filled");
}
