//! `wasmgrid console`.

use std::io::{self, Write};

use anyhow::Result;
use wasmgrid_console::Console;

use crate::output::note;
use crate::session::Session;
use crate::signal::stop_requested;

/// Serve a page on this machine that shows the cluster, and print its address
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  wasmgrid console\n  wasmgrid console --port 7400")]
pub struct Args {
    /// The port of 127.0.0.1 to serve at [default: any that is free]
    #[arg(long)]
    port: Option<u16>,
}

/// Serves until Ctrl-C or SIGTERM.
pub async fn run(args: Args, session: &Session) -> Result<()> {
    let (grid, stop) = (session.connect().await?, stop_requested()?);
    let console = Console::bind(args.port.unwrap_or(0)).await?;
    writeln!(io::stdout(), "{}", console.url())?;
    note("Whoever has that address acts with your credentials. Ctrl-C stops the console.");
    tokio::select! {
        ended = console.serve(grid, session.cluster()?.1) => Ok(ended?),
        () = stop => Ok(()),
    }
}
