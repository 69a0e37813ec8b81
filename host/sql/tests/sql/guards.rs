//! Queries that must be refused or stopped, with the node none the worse.

use std::time::Duration;

use futures::StreamExt;
use wasmgrid_client::{ErrorKind, Grid};

use crate::{STAR, answer, eventually, failure, reference, star_report};

const ENDLESS: &str = "select count(*) from invoices a, invoices b, invoices c where a.total + b.total < c.total";

async fn memory_used(grid: &Grid) -> u64 {
    grid.status().await.unwrap().iter().map(|node| node.report.as_ref().unwrap().memory_bytes).sum()
}

async fn assert_fails(query: wasmgrid_client::Query, cause: &str) {
    let error = failure(query).await;
    assert!(error.message().contains(cause), "no {cause:?} in: {error}");
}

#[tokio::test]
async fn nothing_reaches_files_or_settings() {
    let (cluster, folder) = (reference(10).await, tempfile::tempdir().unwrap());
    let (grid, secret, leak) = (cluster.grid(), folder.path().join("secret.csv"), folder.path().join("leak.csv"));
    std::fs::write(&secret, "a\n1\n").unwrap();
    let (secret, target) = (secret.display(), leak.display());
    for text in [
        format!("copy (select 1) to '{target}'"),
        format!("explain analyze copy customers to '{target}'"),
        format!("create external table t stored as csv location '{secret}'"),
        "select 1 as a into t".into(),
        "with gone as (delete from genres returning *) select * from gone".into(),
        "explain analyze update genres set name = 'x'".into(),
        "set datafusion.execution.batch_size = 1".into(),
        "show all".into(),
    ] {
        assert_eq!(failure(grid.sql(&text)).await.kind(), ErrorKind::Refused, "{text}");
    }
    for (text, cause) in [
        (format!("select * from '{secret}'"), "no cache"),
        (format!("select * from read_csv('{secret}')"), "not supported"),
        ("select * from information_schema.df_settings".into(), "no table"),
        ("select @@version".into(), "found: @@"),
        (" ; -- nothing".into(), "empty"),
    ] {
        assert_fails(grid.sql(text), cause).await;
    }
    assert!(!leak.exists());
    assert_eq!(answer(grid.sql("select count(*) from genres")).await, ["10"]);
}

#[tokio::test]
async fn a_query_that_is_too_large_is_refused_with_the_limit_named() {
    let cluster = reference(10).await;
    let grid = cluster.grid();
    let doubling: Vec<String> =
        (1..40).map(|n| format!("t{n} as (select * from t{0} union all select * from t{0})", n - 1)).collect();
    for (text, limit) in [
        (format!("select '{}'", "x".repeat(2 << 20)), "1048576 bytes"),
        (format!("select 1{}", "+1".repeat(100_000)), "16384 words"),
        (format!("select 1{}", "+1".repeat(16_000)), "256 operators"),
        (format!("select {}1{}", "(".repeat(5000), ")".repeat(5000)), "50 deep"),
        (format!("select 1{}", " union select 1".repeat(5000)), "256 tables"),
        (format!("values (1){}", " union values (1)".repeat(3000)), "256 tables"),
        (format!("with t0 as (select 1), {} select * from t39", doubling.join(", ")), "256 tables"),
        ("select repeat('x', 2000000000)".into(), "256 MiB of text"),
        ("select lpad(name, 1000000000, 'x') from customers".into(), "256 MiB of text"),
        ("select replace(repeat(name, 10000), 'u', repeat('x', 100000)) from customers".into(), "256 MiB of text"),
    ] {
        assert_fails(grid.sql(text), limit).await;
    }
    assert_fails(grid.sql("select 1").timeout(Duration::from_secs(25 * 3600)), "24 hours").await;

    // Just within the limits, a query still reaches the other nodes.
    let choices: Vec<String> = (0..200).map(|n| format!("name = 'Customer-{n}' and id > 0")).collect();
    let list: Vec<String> = (0..20_000).map(|n| n.to_string()).collect();
    for filter in
        [choices.join(" or "), format!("id in ({})", list.join(",")), format!("id{} > 0", " + id".repeat(200))]
    {
        assert_eq!(answer(grid.sql(format!("select count(*) from customers where {filter}"))).await, ["10"]);
    }
    let joins: String = (1..40).map(|n| format!(" join customers c{n} on c{n}.name = c{}.name", n - 1)).collect();
    assert_eq!(answer(grid.sql(format!("select count(*) from customers c0{joins}"))).await, ["10"]);
    let local = joins.replace(".name", ".id");
    assert_eq!(answer(grid.sql(format!("select count(*) from customers c0{local}"))).await, ["10"]);
    let mixed = format!("select count(*) from customers where id{} > 0", " + id - id".repeat(100));
    assert_eq!(answer(grid.sql(mixed)).await, ["10"]);
}

#[tokio::test]
async fn a_query_stops_at_its_limits_or_when_unwanted_and_frees_what_it_held() {
    let cluster = reference(10_000).await;
    let grid = cluster.grid();
    // A backup applies a write, and grows, a moment after it is acknowledged.
    let held = "select sum(row_count) from sys.partition_states";
    eventually("every copy is whole", async || answer(grid.sql(held)).await == ["80120"]).await;
    let idle = memory_used(&grid).await;
    let running = async || grid.running_calls().await.unwrap();

    let counting = "with recursive r(n) as (select 1 union all select n + 1 from r) select count(*) from r";
    for text in [ENDLESS, "select count(*) from invoices a, invoices b, invoices c", counting] {
        assert_fails(grid.sql(text).timeout(Duration::from_millis(300)), "time limit of 300ms").await;
    }
    // The first runs out on the coordinator, and the second only on the nodes that it gives tasks to.
    let sorted = "select a.description, g.name from invoices a, genres g, countries order by 1, 2";
    let joined = "select count(*) from invoices a join invoices b on a.customer_id = b.customer_id and a.description <= b.description";
    assert_fails(grid.sql(sorted).memory(4 << 20), "memory limit of 4.0 MiB").await;
    assert_fails(grid.sql(joined).memory(20 << 10), "memory limit").await;

    let endless = tokio::spawn(failure(grid.sql(ENDLESS).timeout(Duration::from_secs(600))));
    eventually("it is listed", async || {
        running().await.iter().any(|call| call.what == ENDLESS && call.elapsed.as_millis() > 100)
    })
    .await;
    grid.cancel(running().await.iter().find(|call| call.what == ENDLESS).unwrap().id).await.unwrap();
    let error = endless.await.unwrap();
    assert!(error.kind() == ErrorKind::JobFailed && error.message().contains("cancelled"), "{error}");

    // A result of billions of rows waits for its reader, whose time is not the query's, and ends when it leaves.
    let mut parts = grid
        .sql("select * from invoices a, customers b, genres")
        .timeout(Duration::from_secs(3))
        .stream()
        .await
        .unwrap();
    tokio::time::sleep(Duration::from_secs(4)).await;
    for _ in 0..10 {
        assert!(!parts.next().await.unwrap().unwrap().is_empty());
    }
    drop(parts);
    eventually("no query is listed", async || running().await.is_empty()).await;
    eventually("the memory is back", async || memory_used(&grid).await <= idle).await;
    assert_eq!(answer(grid.sql(STAR)).await, star_report(10_000));
}

fn repeated(count: usize, part: impl Fn(usize) -> String) -> String {
    (1..=count).map(part).collect()
}

fn windows(table: &str, count: usize) -> String {
    format!("select 0{} from {table}", repeated(count, |n| format!(", rank() over (order by n + {n})")))
}

/// Queries at the limits that bound a plan's depth. Each has a row for every distinct `n` of a table, up to 10.
pub fn deepest(table: &str) -> [String; 4] {
    let ctes =
        repeated(120, |n| format!(", t{n} as (select distinct n + 1 as n from t{} where n >= 0 limit 10)", n - 1));
    let joins = repeated(250, |n| format!(" full join {table} l{n} on l{n}.n = l{}.n", n - 1));
    [
        windows(table, 256),
        format!("select n from {table}{}", " except all select -1".repeat(254)),
        format!("select l250.n from {table} l0{joins}"),
        format!("with t0 as (select n from {table}){ctes} select n from t120"),
    ]
}

#[tokio::test]
async fn the_deepest_plans_run_on_every_node() {
    let cluster = reference(1).await;
    let grid = cluster.grid();
    crate::fill(&grid, &crate::spec("t", "n int", "n"), (0..10).map(|n| n.to_string())).await;
    for text in deepest("t") {
        assert_eq!(answer(grid.sql(text)).await.len(), 10);
    }
    assert_fails(grid.sql(windows("t", 257)), "at most 256 different calls").await;
}
