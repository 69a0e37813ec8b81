//! `run`, `ps` and `cancel`.

pub mod calls;
mod print;

use std::time::Duration;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use futures::{FutureExt, StreamExt, TryStreamExt};
use serde_json::value::RawValue;
use wasmgrid_client::{Call, Compute, Error, ErrorKind, Grid, Output, Scope};
use wasmgrid_files::parse_value;

use self::print::{Outputs, Printer};
use crate::export::Destination;
use crate::output::note;
use crate::session::Session;

/// Run a job where the data is
#[derive(clap::Args)]
#[command(after_help = "Examples:
  wasmgrid run top-customers --cache invoices --broadcast --args '{\"n\": 3}'
  wasmgrid run credit --cache accounts --affinity-key 47 --args '\"1.50\"' --request-id pay-17
  wasmgrid run transfer --cache accounts --affinity-key 1 --affinity-key 2 --args '{\"from\": 1, \"to\": 2, \"amount\": \"5\"}'
  wasmgrid run ./my-jobs:bonus --cache accounts --each-partition --timeout 5m
  wasmgrid run ./my-jobs:overdue --cache invoices --each-partition --output overdue.parquet
  wasmgrid run ./my-jobs:by_product --cache invoices --each-partition --into sales")]
pub struct Args {
    /// A .wasm or .py file, a job crate's folder (built first), a deployed name or a bundled example; name the function if it has several
    #[arg(value_name = "JOB[:FUNCTION]")]
    job: String,
    /// A cache of the group to run over
    #[arg(long = "cache", value_name = "CACHE", required = true)]
    caches: Vec<String>,
    #[command(flatten)]
    scope: ScopeArgs,
    /// The job's arguments
    #[arg(long, value_name = "JSON", default_value = "null", allow_hyphen_values = true, value_parser = parse_json)]
    args: Box<RawValue>,
    /// Stop the job after this long [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// The memory that each instance of the job may take [default: 256MiB]
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// Apply the job's writes once, however often it is run with this id within a day
    #[arg(long, value_name = "ID")]
    request_id: Option<String>,
    /// Print each node's or partition's result, without the job's reduce
    #[arg(long)]
    no_reduce: bool,
    #[command(flatten)]
    destination: Destination,
    /// Have the nodes put the rows that the job emits into this cache, by the names of their columns
    #[arg(long, value_name = "CACHE", conflicts_with = "output")]
    into: Option<String>,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct ScopeArgs {
    /// Run on every node, over the partitions that it leads
    #[arg(long)]
    broadcast: bool,
    /// Run over the rows with this affinity key; repeat it for a writer that commits several keys as one
    #[arg(long, value_name = "VALUE", allow_negative_numbers = true)]
    affinity_key: Vec<String>,
    /// Run over this partition
    #[arg(long, value_name = "N")]
    partition: Option<u32>,
    /// Run once for each partition
    #[arg(long)]
    each_partition: bool,
}

pub async fn run(args: Args, session: &Session) -> Result<()> {
    let job = crate::job::find(&args.job, session).await?;
    let grid = session.connect().await?;
    let scope = args.scope.resolve(&grid, &args.caches[0]).await?;
    let mut call = args.compute(&grid).call(scope, &job, &args.args);
    let info = call.describe().await?.clone();
    if !info.may_emit && (args.into.is_some() || args.destination.output.is_some()) {
        bail!("--output and --into take the rows that a job emits, and `{}` never calls `cx.emit`", info.name);
    }
    if let Some(cache) = &args.into {
        call = call.into_cache(cache);
    }

    let stop = crate::signal::stop_requested()?;
    let printer = Printer::new(session, &args.destination, &info, args.into.is_some())?;
    let summary = tokio::select! {
        summary = printer.print(outputs(call, info.may_emit, info.reduces && !args.no_reduce)) => summary,
        () = stop => Err(interrupted(info.writes, args.into.as_deref()).into()),
    };
    note(summary?);
    Ok(())
}

impl Args {
    fn compute(&self, grid: &Grid) -> Compute {
        let compute = grid
            .compute(&self.caches)
            .timeout(self.timeout.unwrap_or(Compute::TIMEOUT_DEFAULT))
            .memory(self.memory.map_or(Compute::MEMORY_BYTES_DEFAULT, |size| size.as_u64()))
            .on_log(|line| line.text.lines().for_each(|text| note(format_args!("[{}] {text}", line.node))));
        match &self.request_id {
            Some(id) => compute.request_id(id),
            None => compute,
        }
    }
}

impl ScopeArgs {
    async fn resolve(&self, grid: &Grid, cache: &str) -> Result<Scope, Error> {
        Ok(match self {
            Self { affinity_key: keys, .. } if !keys.is_empty() => {
                let column =
                    grid.router().resolve(|map| Ok(map.cache_named(cache)?.schema.affinity_column().clone())).await?;
                let named = |error: Error| error.context(format_args!("the affinity key `{}`", column.name));
                Scope::AffinityKeys(
                    keys.iter().map(|key| parse_value(column.ty, key).map_err(named)).collect::<Result<_, _>>()?,
                )
            }
            Self { partition: Some(number), .. } => Scope::Partition(*number),
            Self { broadcast: true, .. } => Scope::Broadcast,
            _ => Scope::EachPartition,
        })
    }
}

fn parse_json(text: &str) -> Result<Box<RawValue>, String> {
    serde_json::from_str(text).map_err(|error| format!("not JSON ({error}); text needs its own quotes, as in '\"a\"'"))
}

/// Rows are asked for only if there may be some, since a call without them is quicker.
fn outputs(call: Call, may_emit: bool, reduce: bool) -> Outputs {
    match (may_emit, reduce) {
        (true, _) => call.outputs(reduce),
        (false, true) => call.reduce_in_detail().into_stream().map_ok(Output::Result).boxed(),
        (false, false) => call.parts().map_ok(Output::Result).boxed(),
    }
}

fn interrupted(writes: bool, into: Option<&str>) -> Error {
    if let (false, Some(cache)) = (writes, into) {
        let message = format!("interrupted; the job was stopped, but some of its rows may already be in `{cache}`");
        return Error::new(ErrorKind::OutcomeUnknown, message);
    }
    if !writes {
        return Error::job_failed("interrupted; the job was stopped");
    }
    Error::new(
        ErrorKind::OutcomeUnknown,
        "interrupted; the job was stopped, but it may already have committed in some partitions. If it had a \
         --request-id, run it again to finish",
    )
}
