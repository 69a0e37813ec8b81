//! What a node costs when idle, crowded and overloaded, and what things cost as the cluster or its catalog grows.
//!
//! It prints its figures. Name `idle`, `overload`, `scale` or `catalog` to run only those parts.

use std::cell::Cell;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use tokio::time::sleep;
use wasmgrid_benches::process::Process;
use wasmgrid_benches::{binary, bundled};
use wasmgrid_client::{CacheConfig, CacheSpec, Credentials, Grid, Record, Result, Role};
use wasmgrid_local::LocalCluster;
use wasmgrid_net::Endpoint;
use wasmgrid_workload::{self as workload, Revenue};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Record)]
struct Blob {
    #[key]
    id: i64,
    body: String,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let named: Vec<String> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let wanted = |part: &str| named.is_empty() || named.iter().any(|name| name == part);
    if wanted("idle") {
        idle().await?;
    }
    if wanted("overload") {
        overload().await?;
    }
    if wanted("scale") {
        scale().await?;
    }
    if wanted("catalog") {
        catalog().await?;
    }
    Ok(())
}

fn processes(cluster: &LocalCluster) -> Result<Vec<Process>> {
    (1..=cluster.running()).map(|number| cluster.pid(&format!("n{number}")).map(Process)).collect()
}

/// The largest figure of any node, in MB.
fn most(nodes: &[Process], bytes: fn(Process) -> u64) -> f64 {
    nodes.iter().copied().map(bytes).max().unwrap_or(0) as f64 / 1e6
}

/// The share of a core, in percent, that the busiest node takes while nothing is asked of it.
async fn idle_percent(nodes: &[Process], time: Duration) -> f64 {
    let before: Vec<Duration> = nodes.iter().map(|node| node.cpu_time()).collect();
    sleep(time).await;
    let busiest = nodes.iter().zip(before).map(|(node, before)| node.cpu_time().saturating_sub(before)).max();
    100.0 * busiest.unwrap_or_default().div_duration_f64(time)
}

async fn idle() -> Result<()> {
    let cluster = LocalCluster::start(binary(), 3).await?;
    let nodes = processes(&cluster)?;
    workload::create(cluster.grid(), false).await?;
    sleep(Duration::from_secs(1)).await;
    let percent = idle_percent(&nodes, Duration::from_secs(4)).await;
    let (resident, anonymous) = (most(&nodes, Process::resident_bytes), most(&nodes, Process::anonymous_bytes));
    println!(
        "idle, the worst of 3 nodes: {resident:.1} MB resident ({anonymous:.1} anonymous), {percent:.2}% of a core"
    );

    let endpoint = Endpoint::client(&Credentials::from_file(cluster.credentials_file(Role::Reader))?)?;
    let connect = async |_| Grid::over(&endpoint, cluster.addresses()).await?.untyped("customers").await;
    let clients: Vec<_> = stream::iter(0..1000).map(connect).buffered(8).try_collect().await?;
    // A count asks every node.
    stream::iter(&clients).map(|customers| customers.len()).buffered(8).try_collect::<Vec<_>>().await?;
    let percent = idle_percent(&nodes, Duration::from_secs(3)).await;
    try_join_all(clients.iter().map(|customers| customers.len())).await?;
    println!("with 1000 clients: {:.1} MB resident, {percent:.2}% of a core", most(&nodes, Process::resident_bytes));
    Ok(())
}

/// Loaders that never stop adding rows or replacing them, beside scans.
async fn overload() -> Result<()> {
    const MEMORY_BYTES: u64 = 256 << 20;
    const ROWS_PER_LOADER: i64 = 50_000;
    let flags: &[&str] = &["--max-memory", &MEMORY_BYTES.to_string()];
    let mut cluster = LocalCluster::start_with(binary(), &[flags; 3]).await?;
    cluster.grid().create::<Blob>(CacheConfig::new("blobs")).await?;
    // It goes on for a while after the first refusal.
    let end = Cell::new(Instant::now() + PATIENCE);
    let open = async || cluster.connect(Role::Writer).await?.with_timeout(PATIENCE).cache::<Blob>("blobs").await;
    let load = async |number: i64| {
        let (blobs, mut refusals) = (open().await?, 0u64);
        let mut ids = (number * ROWS_PER_LOADER..(number + 1) * ROWS_PER_LOADER).cycle();
        while Instant::now() < end.get() {
            let rows = ids.by_ref().take(4000).map(|id| Blob { id, body: "x".repeat(1000) });
            if blobs.put_all(rows).await.is_err() {
                refusals += 1;
                end.set(end.get().min(Instant::now() + Duration::from_secs(5)));
            }
        }
        Result::<u64>::Ok(refusals)
    };
    let scan = async |_| {
        while Instant::now() < end.get() {
            open().await?.scan().count().await;
        }
        Result::<()>::Ok(())
    };
    let (refusals, scans) = tokio::join!(try_join_all((0..16).map(load)), try_join_all((0..4).map(scan)));
    let (refusals, peak) = (scans.and(refusals)?.iter().sum::<u64>(), most(&processes(&cluster)?, Process::peak_bytes));
    assert!(refusals > 0, "the nodes never filled up");
    cluster.settle().await?;
    let (times, rows) = (peak * 1e6 / MEMORY_BYTES as f64, cluster.grid().untyped("blobs").await?.len().await?);
    println!("overload: at most {peak:.0} MB resident, {times:.2} times --max-memory 256MiB, with {rows} rows of 1 kB");
    Ok(())
}

/// One cluster, grown by nodes that join.
async fn scale() -> Result<()> {
    const CUSTOMERS: i64 = 10_000;
    const SIZES: [usize; 5] = [3, 10, 25, 50, 100];
    let free = |_| TcpListener::bind("127.0.0.1:0").expect("a free port");
    let held: Vec<TcpListener> = (0..SIZES[SIZES.len() - 1]).map(free).collect();
    let pages: Vec<String> = held.into_iter().map(|port| port.local_addr().expect("it is bound").to_string()).collect();
    let flags: Vec<[&str; 2]> = pages.iter().map(|page| ["--metrics", page]).collect();
    let mut cluster = LocalCluster::start_with(binary(), &[&flags[0], &flags[1], &flags[2]]).await?;
    let grid = cluster.grid().with_timeout(PATIENCE);
    grid.create_untyped(&CacheSpec { partitions: Some(100), ..workload::customers_spec() }).await?;
    grid.create_untyped(&workload::invoices_spec()).await?;
    workload::load(&grid, 1..=CUSTOMERS).await?;

    println!("nodes  settled in  per broadcast: ms  to client B  between nodes B  requests  idle: kB/s  worst % core");
    for count in SIZES {
        let start = Instant::now();
        for flags in &flags[cluster.running()..count] {
            cluster.add_node(flags)?;
        }
        cluster.settle().await?;
        print!("{count:5}  {:8.1} s", start.elapsed().as_secs_f64());
        broadcasts(&grid, &processes(&cluster)?, &pages[..count], &workload::top_customers(CUSTOMERS, 10)).await?;
    }
    Ok(())
}

async fn broadcasts(grid: &Grid, nodes: &[Process], pages: &[String], wanted: &[Revenue]) -> Result<()> {
    const CALLS: u32 = 200;
    let (compute, job, args) = (grid.compute(["invoices"]), bundled("top-customers").only_job(), json!({"n": 10}));
    let call = async || assert_eq!(compute.broadcast(&job, &args).reduce::<Vec<Revenue>>().await.unwrap(), wanted);
    // Any node may coordinate, so each must first have met every other.
    stream::iter(0..4 * nodes.len()).for_each(|_| call()).await;
    let totals = || {
        let texts: Vec<String> = pages.iter().map(|address| scrape(address)).collect();
        let sum = |name: &str| {
            texts
                .iter()
                .flat_map(|text| text.lines())
                .filter_map(|line| line.strip_prefix(name)?.trim().parse::<f64>().ok())
                .sum::<f64>()
        };
        (
            Instant::now(),
            sum("wasmgrid_peer_received_bytes_total"),
            sum(r#"wasmgrid_request_seconds_count{kind="job"}"#),
        )
    };
    // By then a node has hung up on those that it no longer calls, if they are many.
    sleep(Duration::from_secs(if nodes.len() > 16 { 41 } else { 0 })).await;
    let (rest, percent, before) = (totals(), idle_percent(nodes, Duration::from_secs(3)).await, totals());
    let idle_rate = (before.1 - rest.1) / (before.0 - rest.0).as_secs_f64();
    stream::iter(0..4 * nodes.len()).for_each(|_| call()).await;
    let before = totals();
    let (received, start) = (grid.bytes_received(), Instant::now());
    stream::iter(0..CALLS).for_each(|_| call()).await;
    let (time, received, after) = (start.elapsed(), grid.bytes_received() - received, totals());
    let between = after.1 - before.1 - idle_rate * (after.0 - before.0).as_secs_f64();
    let [ms, received, between, requests] =
        [time.as_secs_f64() * 1e3, received as f64, between, after.2 - before.2].map(|total| total / f64::from(CALLS));
    println!("  {ms:17.2}  {received:11.0}  {between:15.0}  {requests:8.1}  {:10.1}  {percent:12.2}", idle_rate / 1e3);
    Ok(())
}

/// A thousand caches with the default settings and a few rows each.
async fn catalog() -> Result<()> {
    const CACHES: usize = 1000;
    let (cluster, folder) = (LocalCluster::start(binary(), 4).await?, tempfile::tempdir().expect("a folder"));
    let (grid, start) = (cluster.grid(), Instant::now());
    let mut caches = Vec::new();
    for number in 0..CACHES {
        caches.push(grid.create::<Blob>(CacheConfig::new(format!("c{number}"))).await?);
    }
    println!("creating {CACHES} caches one by one: {:.2?}", start.elapsed());
    let received = grid.bytes_received();
    grid.create::<Blob>(CacheConfig::new("last")).await?;
    let last = grid.bytes_received() - received;
    let whole = cluster.connect(Role::Reader).await?.bytes_received();
    println!("one more brings the client {last} bytes, and connecting {whole}");
    for cache in &caches {
        cache.put(&Blob { id: 1, body: "x".into() }).await?;
    }
    let time = |cluster: &LocalCluster, arguments: &[&str]| {
        let start = Instant::now();
        let output = cluster.command(Role::Admin).current_dir(&folder).args(arguments).output().expect("it starts");
        assert!(output.status.success(), "{output:?}");
        println!("{}: {:.2?}", arguments[0], start.elapsed());
    };
    time(&cluster, &["backup", "backup"]);
    drop((caches, cluster));
    let cluster = LocalCluster::start(binary(), 4).await?;
    time(&cluster, &["restore", "backup"]);
    time(&cluster, &["remove-node", "n4"]);
    Ok(())
}

fn scrape(address: &str) -> String {
    let (mut stream, mut page) = (TcpStream::connect(address).expect("the node serves metrics"), String::new());
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut page)).expect("a page");
    page
}
