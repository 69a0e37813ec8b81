//! Seeded random queries over random placements and indexes, between random writes, against one process.

use std::collections::BTreeMap;

use fastrand::Rng;
use wasmgrid_client::{Alteration, CacheSpec, ChangeKind, Grid, UntypedCache, Value};
use wasmgrid_node::testing::TestCluster;

use crate::oracle::Oracle;
use crate::{batch, colocated, replicated, spec};

const TABLES: [&str; 3] = ["a", "b", "c"];
const COLUMNS: &str = "k int, id int, x int, t text, d decimal(9,2)";
const ROUNDS: usize = 3;
const QUERIES_PER_ROUND: usize = 15;

/// Set `SQL_SEEDS` to a range such as `0..500` for a longer run.
#[tokio::test]
async fn random_queries_match_one_process() {
    let seeds = std::env::var("SQL_SEEDS").unwrap_or("0..8".into());
    let (first, end) = seeds.split_once("..").expect("a range");
    let cluster = TestCluster::start(3).await;
    let mut faults = Vec::new();
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        println!("seed {seed}");
        faults.extend(
            run(&cluster.grid(), &mut Rng::with_seed(seed)).await.iter().map(|it| format!("seed {seed}: {it}")),
        );
    }
    assert!(faults.is_empty(), "{}", faults.join("\n\n"));
}

async fn run(grid: &Grid, rng: &mut Rng) -> Vec<String> {
    let (oracle, mut tables, mut faults) = (Oracle::new(), Vec::<Table>::new(), Vec::new());
    for name in TABLES {
        let spec = placed(rng, name, tables.first().map(|table| &table.spec));
        tables.push(Table { cache: grid.create_untyped(&spec).await.unwrap(), spec, rows: BTreeMap::new() });
    }
    for _ in 0..ROUNDS {
        for table in &mut tables {
            table.change(grid, rng).await;
            oracle.put(&table.spec, [batch(&table.spec, table.rows.values())]);
        }
        for _ in 0..QUERIES_PER_ROUND {
            let (text, large) = (query(rng), rng.bool());
            // The second value finds the plan of the first, if the same node gets it.
            for value in [rng.i64(0..20), rng.i64(0..20)].into_iter().take(1 + usize::from(text.contains("$1"))) {
                let query = grid.sql(&text).assume_large(large);
                let outcome = match if text.contains("$1") { query.bind(value) } else { query }.fetch().await {
                    Ok(rows) => oracle.check(&text.replace("$1", &value.to_string()), &rows).await,
                    Err(error) => Err(error.to_string()),
                };
                faults.extend(outcome.err().map(|fault| format!("{fault}\nlarge {large}, $1 = {value}: {text}")));
            }
        }
    }
    for name in TABLES.iter().rev() {
        grid.drop_cache(name).await.unwrap();
    }
    faults
}

fn placed(rng: &mut Rng, name: &str, first: Option<&CacheSpec>) -> CacheSpec {
    let own = spec(name, COLUMNS, if rng.u8(..4) == 0 { "id,k" } else { "k,id" });
    match rng.u8(..5) {
        0 => replicated(own),
        1..4 if first.is_some_and(|first| !first.replicated) => colocated(own, TABLES[0]),
        _ => CacheSpec { partitions: Some(rng.u32(1..9)), ..own },
    }
}

struct Table {
    spec: CacheSpec,
    cache: UntypedCache,
    /// Each row's cells, by its `k` and `id`.
    rows: BTreeMap<(i64, i64), String>,
}

impl Table {
    /// Puts and deletes some rows, and adds or drops an index.
    async fn change(&mut self, grid: &Grid, rng: &mut Rng) {
        let mut written = BTreeMap::new();
        for _ in 0..rng.usize(0..40) {
            let (k, id) = (rng.i64(0..20), rng.i64(0..4));
            let cells =
                [rng.i64(-5..20).to_string(), rng.char('a'..='h').to_string(), format!("{}.25", rng.i64(0..20))];
            let cells = cells.map(|cell| if rng.u8(..6) == 0 { String::new() } else { cell });
            written.insert((k, id), format!("{k},{id},{}", cells.join(",")));
        }
        self.cache
            .write(ChangeKind::Put, &self.cache.schema().all(), batch(&self.spec, written.values()))
            .await
            .unwrap();
        self.rows.extend(written);
        for _ in 0..4 {
            let (k, id) = (rng.i64(0..20), rng.i64(0..4));
            let key = if self.spec.key[0] == "k" { [k, id] } else { [id, k] };
            assert_eq!(self.cache.delete(&key.map(Value::Int)).await.unwrap(), self.rows.remove(&(k, id)).is_some());
        }
        let column = pick(rng, &["k", "x", "t", "d"]).to_owned();
        let alteration = if rng.u8(..4) == 0 { Alteration::DropIndex(column) } else { Alteration::AddIndex(column) };
        grid.alter_cache(&self.spec.name, alteration).await.unwrap();
    }
}

fn pick<'a>(rng: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}

fn query(rng: &mut Rng) -> String {
    let depth = rng.u8(1..=3);
    let rows = relation(rng, depth);
    match rng.u8(..5) {
        0 => format!("select count(*), sum(x), min(t), sum(d), count(distinct k) from {rows} q"),
        1 => format!("select t, count(*), max(x), avg(d) from {rows} q group by t"),
        _ => format!("select * from {rows} q"),
    }
}

/// A subquery with the columns `k`, `x`, `t` and `d`.
fn relation(rng: &mut Rng, depth: u8) -> String {
    if depth == 0 {
        let filter = if rng.bool() { format!(" where {}", predicate(rng, "s")) } else { String::new() };
        return format!("(select k, x, t, d from {} s{filter})", pick(rng, &TABLES));
    }
    let other_depth = rng.u8(..depth);
    let (left, right) = (relation(rng, depth - 1), relation(rng, other_depth));
    let (key, other) = (pick(rng, &["k", "k", "k", "x"]), pick(rng, &["k", "k", "k", "x"]));
    let not = pick(rng, &["", "not "]);
    match rng.u8(..14) {
        0..5 => {
            let kind = pick(rng, &["inner", "inner", "left", "right", "full"]);
            let equal = pick(rng, &["=", "=", "=", "=", "is not distinct from", "= 1 +"]);
            let more = if rng.u8(..3) == 0 { format!(" and {}", predicate(rng, "r")) } else { String::new() };
            let [k, x, t, d] = [(); 4].map(|()| pick(rng, &["l", "r"]));
            format!(
                "(select {k}.k, {x}.x, {t}.t, {d}.d from {left} l {kind} join {right} r on (l.{key} {equal} r.{other}){more})"
            )
        }
        5 => format!("(select * from {left} l where {not}exists (select 1 from {right} r where r.{other} = l.{key}))"),
        6 => format!("(select * from {left} l where l.{key} {not}in (select r.{other} from {right} r))"),
        7 | 8 => format!("(select {key} as k, sum(x) as x, max(t) as t, min(d) as d from {left} l group by {key})"),
        9 => format!("(select k, sum(x) over (partition by {key} order by t) as x, t, d from {left} l)"),
        10 => {
            let operation = pick(rng, &["union all", "union all", "union", "intersect", "except"]);
            format!("(select * from {left} l {operation} select * from {right} r)")
        }
        11 => format!("(select * from {left} l order by x, k, t, d limit {} offset {})", rng.u8(1..30), rng.u8(..3)),
        12 => format!("(select * from {left} l where l.x < (select max(r.{other}) - 3 from {right} r))"),
        _ => format!("(select * from {left} l where {})", predicate(rng, "l")),
    }
}

fn predicate(rng: &mut Rng, table: &str) -> String {
    let (low, other) = (rng.i64(0..20), rng.i64(0..20));
    let number = if rng.u8(..3) == 0 { "$1".to_owned() } else { low.to_string() };
    let (column, compare) = (pick(rng, &["k", "x", "d"]), pick(rng, &["=", "<", "<=", ">", ">=", "<>"]));
    match rng.u8(..8) {
        0 => format!("{table}.k = {number}"),
        1 => format!("{table}.{column} in ({number}, {other}, {low}, 3, 7)"),
        2 => format!("{table}.{column} between {number} and {}", low + 2),
        3 => format!("{table}.t {compare} '{}'", rng.char('a'..='h')),
        4 => format!("({} {} {})", predicate(rng, table), pick(rng, &["and", "or"]), predicate(rng, table)),
        5 => format!("{low}.25 {compare} {table}.{column}"),
        _ => format!("{table}.{column} {compare} {number}"),
    }
}
