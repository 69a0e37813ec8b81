//! The 22 TPC-H queries on three nodes, beside DataFusion in one process on the same rows and cores.
//! Those that join tables are also timed with their `FROM` lists in bad orders.
//!
//! `TPCH_SCALE` sets the scale, which is 0.1 unless told. Scale 1 takes about 5 GiB. These are not audited results.

#[path = "../../host/sql/tests/sql/oracle.rs"]
mod oracle;
#[path = "../../host/sql/tests/sql/tpch.rs"]
mod tpch;

use std::time::{Duration, Instant};

use wasmgrid_benches::Bench;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const QUERIES: usize = 22;
const RUNS: usize = 3;

fn main() {
    let scale = std::env::var("TPCH_SCALE").map_or(0.1, |text| text.parse().expect("TPCH_SCALE is a number"));
    let (bench, threads) = (Bench::start(3), tokio::runtime::Runtime::new().unwrap());
    let oracle = bench.runtime.block_on(tpch::load(bench.grid(), scale));
    println!("TPC-H at scale {scale}, medians of {RUNS} runs");
    println!("query  one process  three nodes  ratio     reversed    scattered  worse / as written");
    let (mut logarithms, mut worst) = (0.0, 0.0_f64);
    for number in 1..=QUERIES {
        let text = tpch::query(number, scale);
        let time = |written: &str| {
            // A text that the nodes have not seen, so that both sides plan every time.
            let ask = |run: usize| bench.run(bench.grid().sql(format!("{written} -- {run}")).memory(4 << 30).fetch());
            threads.block_on(oracle.check(&text, &ask(RUNS))).unwrap_or_else(|fault| panic!("query {number}: {fault}"));
            median(ask)
        };
        let (alone, spread) = (median(|_| threads.block_on(oracle.run(&text)).unwrap()), time(&text));
        let ratio = spread.div_duration_f64(alone);
        print!("{number:>5}  {alone:>11.1?}  {spread:>11.1?}  {ratio:>5.2}");
        logarithms += ratio.ln();
        if let [Some(reversed), Some(scattered)] = [reverse, scatter].map(|order| reordered(&text, order)) {
            let (reversed, scattered) = (time(&reversed), time(&scattered));
            let ratio = reversed.max(scattered).div_duration_f64(spread);
            print!("  {reversed:>11.1?}  {scattered:>11.1?}  {ratio:>18.2}");
            worst = worst.max(ratio);
        }
        println!();
    }
    println!("geometric mean of the ratios: {:.2}", (logarithms / QUERIES as f64).exp());
    println!("the worst order of joins takes {worst:.2} times as long as the written one");
}

/// The query with each list of tables in another order, if it has such a list.
fn reordered(text: &str, order: fn(Vec<&str>) -> Vec<&str>) -> Option<String> {
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let reorder = |part: &str| match part.rsplit_once(" from ") {
        Some((start, tables)) if !tables.contains(['(', ')']) => {
            format!("{start} from {}", order(tables.split(", ").collect()).join(", "))
        }
        _ => part.to_owned(),
    };
    let (lists, rest) = text.rsplit_once(" where ")?;
    let lists: Vec<String> = lists.split(" where ").map(reorder).collect();
    Some(format!("{} where {rest}", lists.join(" where "))).filter(|other| *other != text)
}

fn reverse(tables: Vec<&str>) -> Vec<&str> {
    tables.into_iter().rev().collect()
}

/// Every second table and then the others, so that few neighbours join each other.
fn scatter(tables: Vec<&str>) -> Vec<&str> {
    tables.iter().skip(1).step_by(2).chain(tables.iter().step_by(2)).copied().collect()
}

fn median<T>(mut work: impl FnMut(usize) -> T) -> Duration {
    let mut times: [Duration; RUNS] = std::array::from_fn(|run| {
        let started = Instant::now();
        work(run);
        started.elapsed()
    });
    times.sort_unstable();
    times[RUNS / 2]
}
