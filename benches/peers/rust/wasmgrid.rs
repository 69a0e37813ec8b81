//! wasmgrid's entry.

use std::time::{Duration, Instant};

use serde::Deserialize;
use wasmgrid_benches::feed::watched_load;
use wasmgrid_benches::process::Process;
use wasmgrid_benches::{Bench, bundled};
use wasmgrid_client::{Decimal, Grid};
use wasmgrid_local::LocalCluster;
use wasmgrid_workload::{self as workload, Approach, Customer, INVOICES_EACH, Shuffled, StarLine, TopTen};

use crate::meter::{Meter, millis};
use crate::{NODES, Result, customer, renamed, revenue, transfers};

/// Loads up to this size are repeated. A larger one is timed once.
const SMALL_CUSTOMERS_MAX: i64 = 100_000;
/// How long nodes get to hand memory back before it is read. The peers' nodes get at least as long.
const RELEASE_TIME: Duration = Duration::from_millis(1500);
/// The nodes are at rest once they have together worked for under a fifth of this long.
const REST_WINDOW: Duration = Duration::from_millis(500);

/// The queries of `java/race/Star.java`.
const STAR_QUERIES: [(&str, &str); 2] = [
    (
        "as written",
        "select co.name as country, g.name as genre, sum(i.total) as revenue
         from invoices i join customers c on i.customer_id = c.id
         join countries co on c.country_code = co.code join genres g on i.genre_code = g.code
         group by co.name, g.name order by revenue desc, country, genre limit 10",
    ),
    (
        "totals first",
        "select co.name as country, g.name as genre, t.revenue
         from (select c.country_code, i.genre_code, sum(i.total) as revenue
               from invoices i join customers c on i.customer_id = c.id group by c.country_code, i.genre_code) t
         join countries co on t.country_code = co.code join genres g on t.genre_code = g.code
         order by revenue desc, country, genre limit 10",
    ),
];

#[derive(Debug, PartialEq, Deserialize)]
struct Summary {
    name: String,
    country: String,
    invoices: i64,
    revenue: Decimal,
}

/// Races for the change feed alone.
pub fn race_feed(meters: &[Meter], repeats: usize) -> Result<()> {
    let Bench { cluster, runtime } = &Bench::start(NODES);
    for meter in meters {
        runtime.block_on(feed(cluster.grid(), meter, repeats))?;
        meter.finish();
    }
    Ok(())
}

pub fn race(meters: &[Meter], repeats: usize) -> Result<()> {
    let mut startups = (1..repeats).map(|_| start().map(|(_, time)| time)).collect::<Result<Vec<_>>>()?;
    let (Bench { cluster, runtime }, startup) = &start()?;
    startups.push(*startup);
    runtime.block_on(async {
        workload::load_dimensions(cluster.grid()).await?;
        for meter in meters {
            meter.print("startup", "three nodes at once", startups.clone(), None);
            fill(cluster, meter, repeats).await?;
            reports(cluster.grid(), meter).await?;
            requests(cluster.grid(), meter).await?;
            if meter.customers == meters[0].customers {
                transfers::race(cluster.grid(), meter).await?;
            }
            feed(cluster.grid(), meter, repeats).await?;
            meter.finish();
        }
        Ok(())
    })
}

/// A new cluster, and the milliseconds until a customer had been written to it and read back.
fn start() -> Result<(Bench, f64)> {
    let began = Instant::now();
    let bench = Bench::start(NODES);
    bench.run(workload::create(bench.grid(), true));
    let customers = bench.run(bench.grid().cache::<Customer>("customers"));
    bench.run(customers.put(&customer(1)));
    assert_eq!(bench.run(customers.get(1)), Some(customer(1)));
    Ok((bench, millis(began.elapsed())))
}

async fn fill(cluster: &LocalCluster, meter: &Meter, repeats: usize) -> Result<()> {
    let order = Shuffled::new(meter.customers);
    let mut loads = vec![load(cluster.grid(), &order, meter.customers).await?];
    let nodes = (1..=NODES).map(|node| Ok(Process(cluster.pid(&format!("n{node}"))?))).collect::<Result<Vec<_>>>()?;
    rest(&nodes, meter.warm).await;
    tokio::time::sleep(RELEASE_TIME).await;
    let bytes: u64 = nodes.iter().map(|node| node.proportional_bytes()).sum();
    meter.print("memory", "as the nodes run", vec![bytes as f64 / f64::from(1 << 20)], None);
    while meter.customers <= SMALL_CUSTOMERS_MAX && loads.len() < repeats {
        loads.push(load(cluster.grid(), &order, meter.customers).await?);
    }
    meter.print("load", "loader, with each invoice's customer checked", loads, None);
    rest(&nodes, meter.warm).await;
    Ok(())
}

/// Waits until the nodes have done the sealing that a load leaves them, as the peers get time for their compilers.
async fn rest(nodes: &[Process], limit: Duration) {
    let (began, busy) = (Instant::now(), || nodes.iter().map(|node| node.cpu_time()).sum::<Duration>());
    while began.elapsed() < limit {
        let before = busy();
        tokio::time::sleep(REST_WINDOW).await;
        if busy().saturating_sub(before) < REST_WINDOW / 5 {
            return;
        }
    }
}

/// Makes the caches anew, and returns the milliseconds that it takes to fill them. Then it overwrites the drafts.
async fn load(grid: &Grid, order: &Shuffled, customers: i64) -> Result<f64> {
    grid.drop_cache("invoices").await?;
    grid.drop_cache("customers").await?;
    workload::create(grid, true).await?;
    let began = Instant::now();
    order.load(grid).await?;
    let time = began.elapsed();
    order.overwrite(grid).await?;
    let rows = grid.untyped("customers").await?.len().await? + grid.untyped("invoices").await?.len().await?;
    assert_eq!(rows as i64, customers * (1 + INVOICES_EACH));
    Ok(millis(time))
}

async fn feed(grid: &Grid, meter: &Meter, repeats: usize) -> Result<()> {
    let mut rates = Vec::new();
    for _ in 0..=repeats {
        rates.push(watched_load(grid, meter.customers, true).await?);
    }
    // The first round is not counted, as the peer's is not.
    meter.print("feed_throughput", "a typed watcher beside the loader", rates.split_off(1), None);
    Ok(())
}

async fn reports(grid: &Grid, meter: &Meter) -> Result<()> {
    let top_ten = TopTen::open(grid, &bundled("top-customers")).await?;
    let right = workload::top_customers(meter.customers, 10);
    for (work, variant, approach) in [
        ("broadcast", "the top-customers job", Approach::Broadcast),
        ("partitions", "the top-customers job", Approach::Partitions),
        ("pull", "a scan of all columns, by partition", Approach::PullRows),
    ] {
        meter.report(work, variant, async || top_ten.ask(approach).await.expect("the top ten"), &right).await;
    }
    let right = workload::star_report(meter.customers);
    for (variant, query) in STAR_QUERIES {
        meter.report("star_sql", variant, async || star(grid, query).await.expect("the report"), &right).await;
    }
    Ok(())
}

async fn star(grid: &Grid, query: &str) -> Result<Vec<StarLine>> {
    let rows = grid.sql(query).fetch().await?;
    rows.iter()
        .map(|row| {
            Ok(StarLine { country: row.get("country")?, genre: row.get("genre")?, revenue: row.get("revenue")? })
        })
        .collect()
}

async fn requests(grid: &Grid, meter: &Meter) -> Result<()> {
    let (compute, job) = (grid.compute(["customers", "invoices"]), bundled("customer-summary").only_job());
    let call = async |id| compute.affinity_call::<Summary>(id, &job, &()).await.expect("a summary");
    meter.request("call", "the customer-summary job", call, |id, answer| assert_eq!(answer, summary(id))).await;

    let customers = grid.cache::<Customer>("customers").await?;
    let get = async |id| customers.get(id).await.expect("a get");
    meter.request("get", "typed cache", get, |id, answer| assert_eq!(answer, Some(customer(id)))).await;

    // Puts come last, since they change the answers.
    let put = async |id| customers.put(&renamed(id)).await;
    meter.request("put", "typed cache", put, |_, answer| answer.expect("a put")).await;
    put(meter.customers).await?;
    assert_eq!(get(meter.customers).await, Some(renamed(meter.customers)));
    Ok(())
}

fn summary(id: i64) -> Summary {
    let Customer { name, country, .. } = customer(id);
    Summary { name, country, invoices: INVOICES_EACH, revenue: revenue(id).into() }
}
