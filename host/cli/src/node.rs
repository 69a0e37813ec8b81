//! `wasmgrid node`: runs a node until it is told to stop, or fails.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use tracing_subscriber::EnvFilter;
use wasmgrid_node::{Node, NodeConfig};

use crate::allocator::{self, ALLOCATOR};
use crate::exit::Usage;
use crate::session::Session;
use crate::signal::stop_requested;

/// Libraries report each lost packet and election, which the node sums up better itself.
const LOG_FILTER_DEFAULT: &str = "error,openraft=off,wasmgrid=info";

/// Run a node. SIGTERM or Ctrl-C stops it once it has handed its primaries over; a second one stops it at once
#[derive(clap::Args)]
#[command(after_help = "Examples:
  wasmgrid node --name n1 --listen 10.0.0.1:7401 --join 10.0.0.1:7401,10.0.0.2:7401,10.0.0.3:7401 \\
      --data /var/lib/wasmgrid --credentials node.pem")]
pub struct Args {
    /// Its name, unique in the cluster
    #[arg(long, env = "WASMGRID_NAME")]
    name: String,
    /// The UDP address to serve at
    #[arg(long, env = "WASMGRID_LISTEN", value_name = "HOST:PORT")]
    listen: String,
    /// Where others reach it, if that is not the address it listens at
    #[arg(long, env = "WASMGRID_ADVERTISE", value_name = "HOST:PORT")]
    advertise: Option<String>,
    /// Nodes of the cluster; the list may be the same on every node
    #[arg(long, env = "WASMGRID_JOIN", value_name = "HOST:PORT,...", value_delimiter = ',')]
    join: Vec<String>,
    /// The folder for its files, which is made if need be
    #[arg(long, env = "WASMGRID_DATA", value_name = "DIR")]
    data: PathBuf,
    /// The memory that it may use, such as 8GiB [default: most of what the machine or container has]
    #[arg(long, env = "WASMGRID_MAX_MEMORY", value_name = "SIZE")]
    max_memory: Option<ByteSize>,
    /// The threads that serve requests [default: one for every two cores]
    #[arg(long, env = "WASMGRID_IO_THREADS", value_name = "COUNT")]
    io_threads: Option<usize>,
    /// Serve /metrics for Prometheus, and the probes /health and /ready, over HTTP at this address
    #[arg(long, env = "WASMGRID_METRICS", value_name = "HOST:PORT")]
    metrics: Option<String>,
    /// Serve PostgreSQL's clients at this TCP address, with TLS; see `wasmgrid user`
    #[arg(long, env = "WASMGRID_POSTGRES", value_name = "HOST:PORT")]
    postgres: Option<String>,
    /// A label for --on-nodes to pick it by; may be repeated
    #[arg(long, env = "WASMGRID_LABEL", value_delimiter = ',')]
    label: Vec<String>,
    /// The zone or rack that it is in; a partition's copies and Raft's voters spread over zones
    #[arg(long, env = "WASMGRID_ZONE")]
    zone: Option<String>,
    /// How to write the log, on standard error
    #[arg(long, env = "WASMGRID_LOG_FORMAT", value_enum, value_name = "FORMAT", default_value_t)]
    log_format: LogFormat,
    /// What to log, such as `debug` or `warn,wasmgrid_cluster=debug`
    #[arg(long, env = "WASMGRID_LOG", value_name = "FILTER", default_value = LOG_FILTER_DEFAULT)]
    log: String,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum LogFormat {
    #[default]
    Text,
    Json,
}

impl Args {
    pub fn max_memory(&self) -> u64 {
        self.max_memory.map_or_else(wasmgrid_node::default_max_memory, |size| size.as_u64())
    }
}

pub async fn run(args: Args, session: &Session) -> Result<()> {
    start_log(&args.log, args.log_format)?;
    // An orchestrator sets a variable that has no value to nothing.
    let given = |value: Option<String>| value.filter(|value| !value.is_empty());
    let config = NodeConfig {
        name: args.name,
        listen: args.listen,
        advertise: given(args.advertise),
        join: args.join.iter().filter_map(|address| given(Some(address.trim().to_owned()))).collect(),
        data: args.data,
        credentials: session.own_credentials()?,
        labels: args.label.into_iter().filter_map(|label| given(Some(label))).collect(),
        zone: given(args.zone),
        max_memory: args.max_memory.map(|size| size.as_u64()),
        metrics: given(args.metrics),
        postgres: given(args.postgres),
        io_threads: args.io_threads,
    };
    let mut stop = std::pin::pin!(stop_requested()?);
    let node = tokio::select! {
        node = Node::start(config) => node?,
        () = &mut stop => return Ok(()),
    };
    node.watch_memory(ALLOCATOR)?;
    tokio::spawn(allocator::keep_releasing(node.io_threads().cloned().collect()));
    tokio::select! {
        error = node.failed() => {
            tracing::error!(%error, "the node has failed");
            // Exit code 3 is about a client's write, whatever the kind of this error.
            anyhow::bail!("{error}")
        }
        () = stop => tracing::info!("stopping"),
    }
    tokio::select! {
        _ = node.stop() => {}
        () = stop_requested()? => tracing::warn!("stopped without handing over"),
    }
    Ok(())
}

fn start_log(filter: &str, format: LogFormat) -> Result<()> {
    let filter =
        EnvFilter::try_new(filter).map_err(|error| Usage(format!("--log {filter:?} is not a filter: {error}")))?;
    // A node must not fail for want of a reader of its log.
    let log = tracing_subscriber::fmt().log_internal_errors(false).with_env_filter(filter).with_writer(io::stderr);
    match format {
        LogFormat::Text => log.with_ansi(io::stderr().is_terminal()).init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }
    Ok(())
}
