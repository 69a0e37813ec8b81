//! `wasmgrid sql`.

mod shell;
mod statements;

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use futures::TryStreamExt;
use wasmgrid_client::{Grid, Query};
use wasmgrid_model::Error;

use crate::exit::Usage;
use crate::export::Destination;
use crate::session::Session;
use crate::signal::stop_requested;

/// Run a read-only query, or a shell when none is given
///
/// Without a query, statements that are piped in are run in order, until one fails.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  wasmgrid sql 'select customer_id, sum(total) as revenue from invoices group by 1 order by 2 desc limit 10'
  wasmgrid sql 'explain select * from invoices where customer_id = 47'
  wasmgrid sql 'select * from invoices where customer_id = $1 and total > $2' --bind 47 --bind 9.50
  wasmgrid sql 'select * from sys.caches' --output caches.csv
  wasmgrid sql")]
pub struct Args {
    /// A SELECT, EXPLAIN or EXPLAIN ANALYZE
    query: Option<String>,
    /// The value of $1, then of $2 and so on. It takes its type from its use, as text in quotes does
    #[arg(long, value_name = "VALUE", requires = "query", allow_hyphen_values = true)]
    bind: Vec<String>,
    /// Bind null in place of each value that is this text
    #[arg(long, value_name = "TEXT", requires = "bind", allow_hyphen_values = true)]
    null: Option<String>,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    destination: Destination,
}

/// The limits of a query.
#[derive(Clone, Copy, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Limits {
    /// Stop the query once it has worked this long [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub timeout: Option<Duration>,
    /// The memory that the query may take on each node [default: 1GiB]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<ByteSize>,
}

impl Limits {
    /// A query under these limits.
    pub fn query(self, grid: &Grid, text: &str) -> Query {
        let query = grid.sql(text).timeout(self.timeout.unwrap_or(Query::TIMEOUT_DEFAULT));
        query.memory(self.memory.map_or(Query::MEMORY_BYTES_DEFAULT, |size| size.as_u64()))
    }
}

pub async fn run(Args { query, bind, null, limits, destination }: Args, session: &Session) -> Result<()> {
    if query.is_none() && destination.output.is_some() {
        return Err(Usage("--output takes the rows of one query; give it on the command line".into()).into());
    }
    let grid = session.connect().await?;
    let script = match query {
        Some(text) => {
            let values = bind.iter().map(|value| Some(value.as_str()).filter(|_| null.as_ref() != Some(value)));
            let query = values.fold(limits.query(&grid, &text), Query::bind);
            return print(query, &destination, session).await.map(drop);
        }
        None if io::stdin().is_terminal() => return shell::run(&grid, limits, session).await,
        None => tokio::task::spawn_blocking(|| io::read_to_string(io::stdin())).await?,
    };
    for text in statements::split(&script.context("cannot read the statements from standard input")?).all() {
        print(limits.query(&grid, text), &destination, session).await?;
    }
    Ok(())
}

/// Writes a query's rows as they come, and returns how many there were. Ctrl-C stops it.
async fn print(query: Query, destination: &Destination, session: &Session) -> Result<usize> {
    let write = async {
        let mut parts = query.stream().await?;
        let (mut out, mut rows) = (destination.open(session, parts.columns())?, 0);
        while let Some(part) = parts.try_next().await? {
            rows += part.len();
            out.batch(part.batch())?;
        }
        out.finish().map(|()| rows)
    };
    tokio::select! {
        biased;
        () = stop_requested()? => Err(Error::job_failed("interrupted; the query was stopped").into()),
        rows = write => rows,
    }
}
