//! `ps` and `cancel`.

use anyhow::Result;
use serde_json::json;
use wasmgrid_client::CallId;

use crate::output::{Format, note};
use crate::session::Session;

/// List the jobs, queries and transactions that are running
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  wasmgrid ps")]
pub struct PsArgs {}

/// Stop a job, query or transaction on every node
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  wasmgrid cancel 7c1f09d2a4b3e865")]
pub struct CancelArgs {
    /// Its id, as `wasmgrid ps` prints it
    id: CallId,
}

pub async fn ps(_: PsArgs, session: &Session) -> Result<()> {
    let calls = session.connect().await?.running_calls().await?;
    let mut output = session.output(["id", "kind", "ms", "nodes", "what", "waits_for"]);
    for call in calls {
        let list =
            |items: Vec<String>| if session.format == Format::Json { json!(items) } else { json!(items.join(", ")) };
        let (id, kind, ms) = (call.id.to_string(), call.kind.to_string(), call.elapsed.as_millis() as u64);
        let waits_for = list(call.waits_for.iter().map(CallId::to_string).collect());
        output.row(&[json!(id), json!(kind), json!(ms), list(call.nodes), json!(call.what), waits_for])?;
    }
    Ok(output.finish()?)
}

pub async fn cancel(args: CancelArgs, session: &Session) -> Result<()> {
    session.connect().await?.cancel(args.id).await?;
    note(format_args!("cancelled {}", args.id));
    Ok(())
}
