//! `wasmgrid demo`: one question, answered by pulling the rows and by shipping the code.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use serde_json::json;
use wasmgrid_client::{Grid, Module};
use wasmgrid_local::LocalCluster;
use wasmgrid_workload::{Approach, INVOICES_EACH, Revenue, TopTen};

use crate::output::{Format, note};
use crate::session::Session;
use crate::signal::stop_requested;

const NODES: usize = 3;
/// Three nodes on one machine take about 1 GB for each million.
const CUSTOMERS_MAX: i64 = 10_000_000;
/// Runs before the timed ones. The first sends the module, and the nodes compile it.
const WARM_RUNS: usize = 3;
/// Timed runs, of which the median is shown.
const TIMED_RUNS: usize = 9;
/// Nodes seal a load once it pauses. Without a rest, a small one would be measured plain and a large one compressed.
const REST_TIME: Duration = Duration::from_secs(1);

/// Start three nodes, load sample data, and compare pulling the rows with shipping a job
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  wasmgrid demo\n  wasmgrid demo --customers 1000000 --format json")]
pub struct Args {
    /// A size to measure at; give it again for more
    #[arg(long, value_name = "N", default_values_t = [1000, 100_000], value_parser = clap::value_parser!(i64).range(1..=CUSTOMERS_MAX))]
    customers: Vec<i64>,
}

struct Measurement {
    customers: i64,
    approach: Approach,
    time: Duration,
    bytes: u64,
    top: Vec<Revenue>,
}

/// Runs the demo on a cluster of its own, of which nothing is left afterwards.
pub async fn run(mut args: Args, session: &Session) -> Result<()> {
    let stop = stop_requested()?;
    args.customers.sort_unstable();
    args.customers.dedup();
    let measurements = tokio::select! {
        measurements = measure_all(&args.customers) => measurements?,
        () = stop => anyhow::bail!("the demo was interrupted; its nodes and files are gone"),
    };
    match session.format {
        Format::Table => print_for_people(&measurements, session),
        _ => print_for_programs(&measurements, session),
    }
}

async fn measure_all(sizes: &[i64]) -> Result<Vec<Measurement>> {
    note(format_args!("Starting {NODES} nodes"));
    let flags = crate::dev::memory_share(NODES);
    let cluster = LocalCluster::start_with(std::env::current_exe()?, &[&[flags.as_str()][..]; NODES]).await?;
    let grid = cluster.grid();
    wasmgrid_workload::create(grid, true).await?;
    let module = Module::from_bytes(crate::job::bundled("top-customers").expect("it is bundled"))?;
    let top_ten = TopTen::open(grid, &module).await?;

    let (mut loaded, mut measurements) = (0, Vec::new());
    for &customers in sizes {
        note(format_args!("Loading {customers} customers and {} invoices", customers * INVOICES_EACH));
        wasmgrid_workload::load(grid, loaded + 1..=customers).await?;
        loaded = customers;
        tokio::time::sleep(REST_TIME).await;
        for approach in [Approach::Pull, Approach::Broadcast, Approach::Partitions] {
            measurements.push(measure(grid, &top_ten, customers, approach).await?);
        }
    }
    Ok(measurements)
}

async fn measure(grid: &Grid, top_ten: &TopTen, customers: i64, approach: Approach) -> Result<Measurement> {
    let right = wasmgrid_workload::top_customers(customers, 10);
    let (mut times, mut bytes, mut top) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..WARM_RUNS + TIMED_RUNS {
        let (start, bytes_before) = (Instant::now(), grid.bytes_received());
        top = top_ten.ask(approach).await?;
        times.push(start.elapsed());
        bytes.push(grid.bytes_received() - bytes_before);
        ensure!(top == right, "{approach} at {customers} customers gave {top:?}, but the right answer is {right:?}");
    }
    Ok(Measurement { customers, approach, time: median(&mut times), bytes: median(&mut bytes), top })
}

fn median<T: Ord + Copy>(runs: &mut [T]) -> T {
    *runs[WARM_RUNS..].select_nth_unstable(TIMED_RUNS / 2).1
}

fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}

fn print_for_programs(measurements: &[Measurement], session: &Session) -> Result<()> {
    let mut output = session.output(["customers", "approach", "ms", "bytes", "top"]);
    for Measurement { customers, approach, time, bytes, top } in measurements {
        output.row(&[
            json!(customers),
            json!(approach.to_string()),
            json!(milliseconds(*time)),
            json!(bytes),
            json!(top),
        ])?;
    }
    Ok(output.finish()?)
}

fn print_for_people(measurements: &[Measurement], session: &Session) -> Result<()> {
    note(format_args!("\nThe top ten customers by revenue, three ways (medians of {TIMED_RUNS} runs):\n"));
    let mut output = session.output(["customers", "approach", "ms", "bytes", "first", "agrees"]);
    for Measurement { customers, approach, time, bytes, top } in measurements {
        let first = top.first().map(|best| format!("customer {}: {}", best.customer_id, best.total));
        let agrees = measurements.iter().all(|other| other.customers != *customers || other.top == *top);
        let ms = (milliseconds(*time) * 100.0).round() / 100.0;
        output.row(&[
            json!(customers),
            json!(approach.to_string()),
            json!(ms),
            json!(bytes),
            json!(first),
            json!(agrees),
        ])?;
    }
    output.finish()?;
    note(
        "\npull        streams the two columns from all nodes at once, and adds them up natively in the client,\n\
         \x20           customer by customer as the job does\n\
         broadcast   ships the job to each node, and merges the results in the cluster\n\
         partitions  runs the job once for each partition, and merges the results in the cluster\n\
         bytes       are those that the client received, as QUIC counted them",
    );
    if let [.., pull, broadcast, _] = measurements {
        note(format_args!(
            "\nAt {} customers, shipping the job brought the client {} instead of {}.",
            pull.customers,
            ByteSize(broadcast.bytes).display().si(),
            ByteSize(pull.bytes).display().si()
        ));
    }
    Ok(())
}
