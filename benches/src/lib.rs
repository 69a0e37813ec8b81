//! What the benchmarks share. Those that need a cluster start real nodes from `target/release/wasmgrid`, or from the
//! binary that `WASMGRID` names, with their data under `TMPDIR`.

pub mod feed;
pub mod native;
pub mod process;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use criterion::Criterion;
use futures::future::try_join_all;
use tokio::runtime::Runtime;
use wasmgrid_client::{Grid, Module};
use wasmgrid_local::LocalCluster;

/// A cluster of processes, and a client on one thread.
pub struct Bench {
    /// The nodes.
    pub cluster: LocalCluster,
    /// Runs the client, but only within `block_on`.
    pub runtime: Runtime,
}

impl Bench {
    /// Starts this many nodes.
    pub fn start(nodes: usize) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
        let cluster = runtime.block_on(LocalCluster::start(binary(), nodes)).expect("a cluster");
        Self { cluster, runtime }
    }

    /// An admin's connection.
    pub fn grid(&self) -> &Grid {
        self.cluster.grid()
    }

    /// Runs a request that must succeed.
    #[track_caller]
    pub fn run<T>(&self, request: impl Future<Output = wasmgrid_client::Result<T>>) -> T {
        self.runtime.block_on(request).expect("the request succeeds")
    }

    /// The time that `callers` tasks take to make `total` requests between them, each with one in flight.
    pub fn time<F>(&self, callers: usize, total: u64, request: impl Fn() -> F + Clone + Send + 'static) -> Duration
    where
        F: Future<Output = ()> + Send,
    {
        let (started, start) = (Arc::new(AtomicU64::new(0)), Instant::now());
        let caller = |_| {
            let (started, request) = (started.clone(), request.clone());
            self.runtime.spawn(async move {
                while started.fetch_add(1, Relaxed) < total {
                    request().await;
                }
            })
        };
        self.runtime.block_on(try_join_all((0..callers).map(caller))).expect("no caller panics");
        start.elapsed()
    }
}

/// The `wasmgrid` binary to measure.
pub fn binary() -> PathBuf {
    // A benchmark is in `deps`, under the binary's folder.
    let beside = || std::env::current_exe().expect("the benchmark's path").with_file_name("../wasmgrid");
    let path = std::env::var_os("WASMGRID").map_or_else(beside, PathBuf::from);
    assert!(path.exists(), "there is no {}; run `cargo build --release` first, or set WASMGRID", path.display());
    path
}

/// One of the example jobs that are checked in, built.
pub fn bundled(name: &str) -> Module {
    Module::from_file(format!("{}/../jobs/built/{name}.wasm", env!("CARGO_MANIFEST_DIR"))).expect("a bundled job")
}

/// Settings that take about a second for each benchmark. The command line can ask for more.
pub fn quick() -> Criterion {
    let criterion = Criterion::default().sample_size(10).nresamples(1000);
    criterion.warm_up_time(Duration::from_millis(200)).measurement_time(Duration::from_millis(800))
}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
