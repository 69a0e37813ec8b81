//! `wasmgrid trigger`.

use anyhow::Result;
use serde_json::json;
use wasmgrid_client::TriggerStatus;

use crate::output::{Format, note};
use crate::session::Session;

/// Run a deployed job whenever rows change
#[derive(clap::Args)]
#[command(after_help = "Examples:
  wasmgrid trigger create totals --on orders --job shop:total_up
  wasmgrid trigger list")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Run a job for each affinity key that a cache has, and again whenever that key's rows in it change
    #[command(after_help = "Examples:\n  wasmgrid trigger create totals --on orders --job shop:total_up")]
    Create {
        /// The trigger's name
        name: String,
        /// The cache whose changes set it off
        #[arg(long, value_name = "CACHE")]
        on: String,
        /// A deployed job that writes
        #[arg(long, value_name = "NAME[:FUNCTION]")]
        job: String,
    },
    /// List the triggers, with the keys that they have yet to run for
    #[command(after_help = "Examples:\n  wasmgrid trigger list")]
    List,
    /// Drop a trigger; the rows that it has written stay
    #[command(after_help = "Examples:\n  wasmgrid trigger drop totals")]
    Drop {
        /// The trigger
        name: String,
    },
}

pub async fn run(args: Args, session: &Session) -> Result<()> {
    let grid = session.connect().await?;
    match args.command {
        Command::Create { name, on, job } => {
            grid.create_trigger(&name, &on, &job).await?;
            note(format_args!(
                "Created `{name}`. `wasmgrid trigger list` shows when it has run for the keys that exist."
            ));
        }
        Command::List => print(grid.triggers().await?, session)?,
        Command::Drop { name } => {
            grid.drop_trigger(&name).await?;
            note(format_args!("Dropped `{name}`."));
        }
    }
    Ok(())
}

fn print(triggers: Vec<TriggerStatus>, session: &Session) -> Result<()> {
    let mut output =
        session.output(["name", "cache", "job", "writes", "state", "pending_keys", "failing_keys", "error"]);
    for it in triggers {
        let writes = if session.format == Format::Json { json!(it.writes) } else { json!(it.writes.join(", ")) };
        let (pending, failing) = (json!(it.pending_keys), json!(it.failing_keys));
        output.row(&[
            json!(it.name),
            json!(it.cache),
            json!(it.job),
            writes,
            json!(it.state),
            pending,
            failing,
            json!(it.error),
        ])?;
    }
    Ok(output.finish()?)
}
