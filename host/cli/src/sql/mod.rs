//! `wasmgrid sql`.

mod console;
mod shell;

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use wasmgrid_client::Query;
use wasmgrid_model::lexer::split;

use self::console::Console;
use crate::exit::Usage;
use crate::export::Destination;
use crate::session::Session;

/// Run SQL, or a shell when none is given
///
/// Several statements, given or piped in, are run in order until one fails. Each is a transaction of its own, unless
/// it stands between BEGIN and COMMIT. A write with no RETURNING prints how many rows it changed.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  wasmgrid sql 'select customer_id, sum(total) as revenue from invoices group by 1 order by 2 desc limit 10'
  wasmgrid sql 'explain select * from invoices where customer_id = 47'
  wasmgrid sql 'select * from invoices where customer_id = $1 and total > $2' --bind 47 --bind 9.50
  wasmgrid sql 'update invoices set total = total * 1.1 where customer_id = 47'
  wasmgrid sql 'begin; delete from invoices where customer_id = 47; delete from customers where id = 47; commit'
  wasmgrid sql 'select * from sys.caches' --output caches.csv
  wasmgrid sql")]
pub struct Args {
    /// A statement, or several with `;` between them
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
    /// `query` under these limits.
    fn apply(self, query: Query) -> Query {
        let query = query.timeout(self.timeout.unwrap_or(Query::TIMEOUT_DEFAULT));
        query.memory(self.memory.map_or(Query::MEMORY_BYTES_DEFAULT, |size| size.as_u64()))
    }
}

pub async fn run(Args { query, bind, null, limits, destination }: Args, session: &Session) -> Result<()> {
    let is_one = query.as_deref().is_some_and(|text| split(text).all().count() <= 1);
    if !is_one && (destination.output.is_some() || !bind.is_empty()) {
        return Err(Usage("--output and --bind are for one query; give just that on the command line".into()).into());
    }
    let mut console = Console::connect(limits, session).await?;
    let script = match query {
        Some(text) => text,
        None if io::stdin().is_terminal() => return shell::run(console).await,
        None => tokio::task::spawn_blocking(|| io::read_to_string(io::stdin()))
            .await?
            .context("cannot read the statements from standard input")?,
    };
    let values: Vec<_> =
        bind.iter().map(|value| Some(value.as_str()).filter(|_| null.as_ref() != Some(value))).collect();
    for text in if is_one { vec![&*script] } else { split(&script).all().collect() } {
        console.run(text, &values, &destination).await?.report(session)?;
    }
    let is_unended = console.is_in_transaction();
    console.roll_back().await;
    ensure!(!is_unended, "the statements ended within a transaction, so it was rolled back; end them with COMMIT");
    Ok(())
}
