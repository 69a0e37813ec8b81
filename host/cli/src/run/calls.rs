//! `ps` and `cancel`.

use anyhow::Result;
use serde_json::json;
use wasmgrid_client::CallId;

use crate::output::{Format, note};
use crate::session::Session;

/// List the jobs and queries that are running
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  wasmgrid ps")]
pub struct PsArgs {}

/// Stop a job or query on every node
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  wasmgrid cancel 7c1f09d2a4b3e865")]
pub struct CancelArgs {
    /// Its id, as `wasmgrid ps` prints it
    id: CallId,
}

pub async fn ps(_: PsArgs, session: &Session) -> Result<()> {
    let calls = session.connect().await?.running_calls().await?;
    let mut output = session.output(["id", "kind", "ms", "nodes", "what"]);
    for call in calls {
        let nodes = if session.format == Format::Json { json!(call.nodes) } else { json!(call.nodes.join(", ")) };
        let (id, kind) = (call.id.to_string(), call.kind.to_string());
        output.row(&[json!(id), json!(kind), json!(call.elapsed.as_millis() as u64), nodes, json!(call.what)])?;
    }
    Ok(output.finish()?)
}

pub async fn cancel(args: CancelArgs, session: &Session) -> Result<()> {
    session.connect().await?.cancel(args.id).await?;
    note(format_args!("cancelled {}", args.id));
    Ok(())
}
