//! The 22 TPC-H queries on three nodes, beside DataFusion in one process on the same rows and cores.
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
    println!("TPC-H at scale {scale}, medians of {RUNS} runs\nquery  one process  three nodes  ratio");
    let mut logarithms = 0.0;
    for number in 1..=QUERIES {
        let text = tpch::query(number, scale);
        // A text that the nodes have not seen, so that both sides plan every time.
        let ask = |run: usize| bench.run(bench.grid().sql(format!("{text} -- {run}")).memory(4 << 30).fetch());
        threads.block_on(oracle.check(&text, &ask(RUNS))).unwrap_or_else(|fault| panic!("query {number}: {fault}"));
        let (alone, spread) = (median(|_| threads.block_on(oracle.run(&text)).unwrap()), median(ask));
        let ratio = spread.div_duration_f64(alone);
        println!("{number:>5}  {alone:>11.1?}  {spread:>11.1?}  {ratio:>5.2}");
        logarithms += ratio.ln();
    }
    println!("geometric mean of the ratios: {:.2}", (logarithms / QUERIES as f64).exp());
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
