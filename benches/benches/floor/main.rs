//! What a get, a put and an affinity call cost, beside the floor: the same bytes echoed over the same transport, by as
//! many processes and callers. Name some rows, as in `cargo bench --bench floor -- get`, to run only those.

mod cost;
mod echo;

use std::error::Error;
use std::path::Path;
use std::time::Duration;

use serde::de::IgnoredAny;
use wasmgrid_benches::process::Process;
use wasmgrid_benches::{binary, bundled};
use wasmgrid_client::Grid;
use wasmgrid_local::LocalCluster;
use wasmgrid_node::testing::TestCluster;
use wasmgrid_workload::{self as workload, Customer};

use cost::Callers;
use echo::{EchoProcess, Echoes};

const NODES: usize = 3;
const CUSTOMERS: i64 = 100_000;
const CALLERS: [usize; 2] = [64, 1];
const ROW_TIME: Duration = Duration::from_millis(600);
/// After a load the nodes encode its rows, which is no cost of the requests.
const SEAL_TIME: Duration = Duration::from_secs(4);
const ECHOES: [&str; 2] = ["one-hop", "two-hop"];
const REQUESTS: [&str; 3] = ["get", "call", "put"];

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// What is measured of the rows that are wanted.
struct Table<'a> {
    wanted: &'a [String],
    /// The client and its nodes. With none, the nodes are in this process, and only allocations are counted.
    processes: Vec<Process>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let wanted: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    if let [word, certs] = &wanted[..]
        && word == "echo"
    {
        return Ok(EchoProcess::run(Path::new(certs)).await?);
    }
    let certs = tempfile::tempdir()?;
    wasmgrid_net::issue_certificates(certs.path())?;
    let (mut table, client) = (Table { wanted: &wanted, processes: Vec::new() }, std::process::id());

    println!("| Request | Callers | A second | Median | Processor | Wake-ups | System calls | Packets |");
    println!("| --- | --- | --- | --- | --- | --- | --- | --- |");
    if table.wants_any(&ECHOES) {
        let (echoes, addresses) = EchoProcess::start(certs.path())?;
        table.processes = echoes.iter().map(EchoProcess::id).chain([client]).map(Process).collect();
        table.echoes(&Echoes::new(certs.path(), addresses)).await;
    }
    if table.wants_any(&REQUESTS) {
        let cluster = LocalCluster::start(binary(), NODES).await?;
        let nodes = (1..=NODES).map(|node| cluster.pid(&format!("n{node}")));
        table.processes =
            nodes.chain([Ok(client)]).map(|id| id.map(Process)).collect::<wasmgrid_client::Result<_>>()?;
        table.requests(cluster.grid()).await?;
    }

    println!("\n| Request | Callers | Allocations |\n| --- | --- | --- |");
    table.processes.clear();
    if table.wants_any(&ECHOES) {
        let endpoints = [(); NODES].map(|()| echo::listen(certs.path()));
        let addresses: Vec<_> = endpoints.iter().map(|endpoint| endpoint.local_address().to_string()).collect();
        endpoints.into_iter().for_each(|endpoint| echo::serve(endpoint, addresses.iter().map(String::as_str)));
        table.echoes(&Echoes::new(certs.path(), addresses)).await;
    }
    if table.wants_any(&REQUESTS) {
        table.requests(&TestCluster::start(NODES).await.grid()).await?;
    }
    Ok(())
}

impl Table<'_> {
    fn wants_any(&self, names: &[&str]) -> bool {
        self.wanted.is_empty() || self.wanted.iter().any(|name| names.contains(&name.as_str()))
    }

    async fn echoes(&self, echoes: &Echoes) {
        let [one_hop, two_hops] = ECHOES;
        self.rows(one_hop, async |id| echoes.get(id).await).await;
        self.rows(two_hops, async |id| echoes.put(id).await).await;
    }

    async fn requests(&self, grid: &Grid) -> Result<()> {
        workload::create(grid, true).await?;
        workload::load(grid, 1..=CUSTOMERS).await?;
        tokio::time::sleep(SEAL_TIME).await;
        let ([get, call, put], customers) = (REQUESTS, grid.cache::<Customer>("customers").await?);
        self.rows(get, async |id| assert_eq!(customers.get(id).await.expect("a get").map(|row| row.id), Some(id)))
            .await;

        let (compute, job) = (grid.compute(["customers", "invoices"]), bundled("customer-summary").only_job());
        let summary = async |id| _ = compute.affinity_call::<IgnoredAny>(id, &job, &()).await.expect("a summary");
        if self.wants_any(&[call]) {
            // Every node compiles the module before the clock starts.
            futures::future::join_all((1..=20).map(summary)).await;
        }
        self.rows(call, summary).await;

        let renamed =
            |id| Customer { id, name: format!("Renamed-{id}"), country: "India".into(), country_code: "IN".into() };
        self.rows(put, async |id| customers.put(&renamed(id)).await.expect("a put")).await;
        Ok(())
    }

    async fn rows(&self, name: &str, ask: impl AsyncFn(i64)) {
        for count in CALLERS.into_iter().filter(|_| self.wants_any(&[name])) {
            let callers = Callers { count, ask: &ask };
            if self.processes.is_empty() {
                println!("| {name} | {count} | {:.1} |", callers.allocations().await);
                continue;
            }
            let cost = callers.cost(&self.processes, ROW_TIME).await;
            let calls = callers
                .system_calls(&self.processes)
                .await
                .map_or("needs `perf`".into(), |calls| format!("{calls:.2}"));
            println!(
                "| {name} | {count} | {:.0} | {:.1?} | {:.2?} | {:.2} | {calls} | {:.2} |",
                cost.per_second, cost.median, cost.processor, cost.wake_ups, cost.packets
            );
        }
    }
}
