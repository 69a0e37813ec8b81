//! SQL on a cluster in this process, and on a job's snapshots.

mod calls;
mod define;
mod failover;
mod guards;
mod in_jobs;
mod manual;
mod oracle;
mod placement;
mod random;
mod scripts;
mod sealed;
mod short;
mod sizes;
mod snapshots;
mod tpch;
mod transactions;
mod writes;

use wasmgrid_client::{Batch, CacheSpec, ColumnDef, Error, Grid, Query, UntypedCache, Value};
use wasmgrid_node::testing::TestCluster;
use wasmgrid_workload::{self as workload, load_batches};

const STAR: &str = "select co.name as country, g.name as genre, sum(i.total) as revenue
    from invoices i join customers c on i.customer_id = c.id
    join countries co on c.country_code = co.code join genres g on i.genre_code = g.code
    group by co.name, g.name order by revenue desc, country, genre limit 10";

/// A memory-only cache of five partitions, placed by the first column of its key.
fn spec(name: &str, columns: &str, key: &str) -> CacheSpec {
    let key: Vec<String> = key.split(',').map(String::from).collect();
    let (name, columns, affinity) = (name.into(), ColumnDef::parse_list(columns).unwrap(), key.first().cloned());
    CacheSpec { name, columns, key, affinity, partitions: Some(5), memory_only: true, ..CacheSpec::default() }
}

fn replicated(spec: CacheSpec) -> CacheSpec {
    CacheSpec { replicated: true, partitions: None, ..spec }
}

fn colocated(spec: CacheSpec, parent: &str) -> CacheSpec {
    CacheSpec { colocate_with: Some(parent.into()), allow_orphans: true, partitions: None, memory_only: false, ..spec }
}

/// Rows from lines of cells that are separated by commas. An empty cell is null.
fn batch(spec: &CacheSpec, lines: impl IntoIterator<Item = impl AsRef<str>>) -> Batch {
    let mut rows = Batch::new(spec.columns.iter().map(|column| column.ty));
    for line in lines {
        for (column, cell) in rows.columns.iter_mut().zip(line.as_ref().split(',')) {
            let value = if cell.is_empty() { Value::Null } else { Value::parse(column.ty(), cell).unwrap() };
            column.push(value.as_ref()).unwrap();
        }
    }
    rows
}

async fn fill(grid: &Grid, spec: &CacheSpec, lines: impl IntoIterator<Item = impl AsRef<str>>) -> UntypedCache {
    let cache = grid.create_untyped(spec).await.unwrap();
    load_batches(&cache, [batch(spec, lines)]).await.unwrap();
    cache
}

/// Three nodes with the reference workload.
async fn reference(customers: i64) -> TestCluster {
    let cluster = TestCluster::start(3).await;
    workload::create(&cluster.grid(), false).await.unwrap();
    workload::load(&cluster.grid(), 1..=customers).await.unwrap();
    workload::load_dimensions(&cluster.grid()).await.unwrap();
    cluster
}

/// Each row as its cells, separated by spaces.
fn lines(rows: &Batch) -> Vec<String> {
    (0..rows.len()).map(|row| rows.row(row).iter().map(Value::to_string).collect::<Vec<_>>().join(" ")).collect()
}

async fn answer(query: Query) -> Vec<String> {
    lines(query.fetch().await.unwrap().batch())
}

async fn failure(query: Query) -> Error {
    query.fetch().await.expect_err("the query fails")
}

fn star_report(customers: i64) -> Vec<String> {
    workload::star_report(customers).iter().map(|it| format!("{} {} {}", it.country, it.genre, it.revenue)).collect()
}

/// Waits for a condition, for up to half a minute.
async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    for _ in 0..1500 {
        if holds().await {
            return;
        }
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
    panic!("never true: {what}");
}

#[tokio::test]
async fn all_tpch_queries_match_one_process() {
    const SCALE: f64 = 0.01;
    let cluster = TestCluster::start(3).await;
    let oracle = tpch::load(&cluster.grid(), SCALE).await;
    let mut with_rows = 0;
    for number in 1..=22 {
        let text = tpch::query(number, SCALE);
        for large in [false, true] {
            let rows = cluster.grid().sql(&text).assume_large(large).timeout(std::time::Duration::from_secs(300));
            let rows = rows.fetch().await.unwrap_or_else(|error| panic!("query {number}: {error}"));
            oracle.check(&text, &rows).await.unwrap_or_else(|fault| panic!("query {number}, large {large}: {fault}"));
            with_rows += usize::from(large && !rows.is_empty());
        }
    }
    assert!(with_rows >= 20, "only {with_rows} queries found rows");
}
