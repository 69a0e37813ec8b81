//! Operators over more rows than one chunk holds, and over cells that are large. The answers are worked out here.

use std::time::{Duration, Instant};

use wasmgrid_client::Grid;
use wasmgrid_node::testing::TestCluster;

use crate::{answer, failure, fill, spec};

const ROWS: i64 = 40_000;

/// `v` takes each of 1,000 values 40 times, in no order.
fn v(id: i64) -> i64 {
    id * 7919 % 1000
}

async fn check(grid: &Grid, text: &str, expected: impl ToString) {
    for large in [false, true] {
        let query = grid.sql(text).assume_large(large).timeout(Duration::from_secs(300));
        assert_eq!(answer(query).await.join(","), expected.to_string(), "large {large}: {text}");
    }
}

fn list(values: impl IntoIterator<Item = i64>) -> String {
    values.into_iter().map(|value| value.to_string()).collect::<Vec<_>>().join(",")
}

#[tokio::test]
async fn operators_are_right_across_chunks() {
    let cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    let row = |id| format!("{id},{},a text too long for a view {:05}", v(id), id / 2);
    fill(&grid, &spec("t", "id int, v int, s text", "id"), (0..ROWS).map(row)).await;

    let mut sorted: Vec<i64> = (0..ROWS).collect();
    sorted.sort_by_key(|id| (-v(*id), *id));
    check(&grid, "select id from t order by v desc, s, id", list(sorted.clone())).await;
    check(&grid, "select id from t order by v desc, id limit 5 offset 20000", list(sorted[20_000..20_005].to_vec()))
        .await;
    check(&grid, "select id from t order by v desc, id limit 3", list(sorted[..3].to_vec())).await;
    let cases: [(&str, i64); 16] = [
        ("select count(*) from (select id from t order by id / 30000 fetch first 9000 rows with ties) x", 30_000),
        ("select count(*) from t a join t b on a.v = b.v", ROWS * 40),
        ("select count(*) from t a join t b on a.s = b.s and a.id <> b.id", ROWS),
        ("select count(*) from t a full join t b on a.id = b.id + 30000", 70_000),
        ("select count(*) from t a left join t b on a.id = b.v where b.id is null", ROWS - 1000),
        ("select count(*) from t a where a.id < 2000 and exists (select 1 from t b where b.v = a.id)", 1000),
        ("select count(*) from t a where not exists (select 1 from t b where b.v = a.v and b.id > a.id)", 1000),
        ("select count(*) from t where id not in (select nullif(v, 5) from t)", 0),
        ("select count(*) from t where (nullif(id, 7), s) not in (select v, s from t where id >= 2000)", ROWS),
        ("select count(distinct s) + count(distinct v) from t", ROWS / 2 + 1000),
        ("select count(*) from (select v from t except all select id from t) x", ROWS - 1000),
        ("select sum((select b.id from t b where b.v = a.v order by b.id limit 1)) from t a", 40 * 499_500),
        ("select sum(n) from (select count(*) over (order by id rows 99 preceding) n from t) x", 100 * ROWS - 4950),
        (
            "select sum(n) from (select sum(id) over (order by id) n from t) x",
            (0..ROWS).map(|id| id * (id + 1) / 2).sum(),
        ),
        ("select count(*) from (select 1 from t, generate_series(1, 8) g group by s, v, g) x", 8 * ROWS),
        ("select percentile_disc(0.5) within group (order by id) from t", ROWS / 2 - 1),
    ];
    for (text, expected) in cases {
        check(&grid, text, expected).await;
    }
}

#[tokio::test]
async fn large_cells_are_not_copied_for_each_row_that_has_them() {
    let cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    fill(
        &grid,
        &spec("docs", "id int, body text", "id"),
        (0..20).map(|id| format!("{id},{}", "lorem ".repeat(30_000))),
    )
    .await;
    fill(&grid, &spec("events", "id int, doc int", "id"), (0..20_000).map(|id| format!("{id},{}", id % 20))).await;
    for (text, expected) in [
        ("select count(*) from (select e.id, d.body from events e join docs d on e.doc = d.id limit 10) x", "10"),
        ("select sum(octet_length(body)) from events e join docs d on e.doc = d.id and e.id > d.id", "3596400000"),
        ("select max(octet_length(s)) from (select string_agg('ab', ',') over () as s from events) x", "59999"),
        ("select sum(octet_length(repeat('x', 10000 + doc))) from events", "200190000"),
        ("select sum(n) from (select array_agg(id) as a from events) x, unnest(a) n", "199990000"),
        ("select count(*) from events where id = any (array(select id from events where doc = 3))", "1000"),
    ] {
        assert_eq!(answer(grid.sql(text).memory(64 << 20)).await, [expected], "{text}");
    }
    for text in [
        "select count(*) from (select distinct e.id, d.body from events e join docs d on e.doc = d.id) x",
        "select string_agg(body, '') over (order by e.id rows 50 preceding) from events e join docs d on e.doc = d.id",
        "select array_agg(id) over () from events",
        "select repeat(body, 1000) from docs",
    ] {
        let error = failure(grid.sql(text).memory(32 << 20)).await;
        assert!(error.message().contains("memory limit of 32.0 MiB"), "{text}: {error}");
    }
}

#[tokio::test]
async fn slow_expressions_stop_and_hold_up_no_other_query() {
    // Hours of work, in one call for each pair.
    const SLOW: &str = "select min(levenshtein(a.body, b.body)) from docs a, docs b where a.id < b.id";
    let cluster = TestCluster::start(1).await;
    let grid = cluster.grid();
    let row = |id| format!("{id},{}", format!("{id:05} lorem ipsum ").repeat(50_000));
    fill(
        &grid,
        &wasmgrid_client::CacheSpec { backups: Some(0), ..spec("docs", "id int, body text", "id") },
        (0..10).map(row),
    )
    .await;
    let (limit, started) = (Duration::from_secs(5), Instant::now());
    let slow: Vec<_> = (0..8).map(|_| tokio::spawn(failure(grid.sql(SLOW).timeout(limit)))).collect();
    while started.elapsed() < limit {
        assert_eq!(answer(grid.sql("select count(*) from docs")).await, ["10"]);
        tokio::time::sleep(limit / 10).await;
    }
    for query in slow {
        assert!(query.await.unwrap().message().contains("time limit of 5s"));
    }
}
