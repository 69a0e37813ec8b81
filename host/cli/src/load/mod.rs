//! `wasmgrid load`: checks a whole file or a query's result, and only then writes it.
//!
//! `read` gives any format as chunks of columns. `infer` chooses types, if the cache is new. `check` converts every
//! cell and keeps the rows in a `spool`, `lookups` asks the cluster for their parents, and this module sends them.

mod check;
pub mod chunk;
pub mod faults;
mod infer;
mod lookups;
mod prepare;
pub mod read;
mod spelling;
mod spool;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use encoding_rs::Encoding;
use futures::TryStreamExt;
use wasmgrid_client::{Grid, UntypedCache};
use wasmgrid_model::{CacheSpec, ChangeKind, ColumnDef, Error, ErrorKind};
use wasmgrid_net::Role;

use self::check::Checked;
use self::chunk::{Lines, Rows, nulls};
use self::faults::Faults;
use self::prepare::{Prepared, prepare, respell};
use self::read::Input;
use self::spelling::Side;
use self::spool::Spool;
use crate::cache::Settings;
use crate::exit::Usage;
use crate::output::{count, note, progress};
use crate::session::Session;

const QUERY_TIME_MAX: Duration = Duration::from_secs(3600);

/// Write the rows of a file or a query into a cache, once all of them are checked
#[derive(clap::Args)]
#[command(after_help = "Examples:
  wasmgrid load customers customers.csv --key id
  wasmgrid load invoices invoices.parquet --key id,customer_id --affinity customer_id --colocate-with customers
  zcat more.jsonl.gz | wasmgrid load invoices -
  wasmgrid load big --key id --query 'select id, name from customers where id > 1000'")]
pub struct Args {
    /// The cache; with --key it is created from the input, if need be
    cache: String,
    /// CSV, TSV, JSON Lines or a JSON array, with or without gzip, or Parquet; - for standard input
    #[arg(required_unless_present = "query")]
    file: Option<PathBuf>,
    /// Load the rows of this query instead
    #[arg(long, value_name = "SQL", conflicts_with = "file")]
    query: Option<String>,
    #[command(flatten)]
    options: Options,
    #[command(flatten, next_help_heading = "Creating the cache")]
    settings: Settings,
}

/// What the file cannot say for itself.
#[derive(Clone, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Options {
    /// The file's encoding, if it has no byte-order mark [default: utf-8]
    #[arg(long, value_name = "NAME", value_parser = read::parse_encoding)]
    encoding: Option<&'static Encoding>,
    /// The character between cells, or `tab` [default: the header's]
    #[arg(long, value_name = "CHAR", value_parser = read::parse_delimiter)]
    delimiter: Option<u8>,
    /// Settles numbers such as 1,234
    #[arg(long, value_enum, value_name = "MARK")]
    decimal_separator: Option<DecimalSeparator>,
    /// Settles dates such as 03/04/2024
    #[arg(long, value_enum, value_name = "ORDER")]
    date_order: Option<DateOrder>,
    /// Text that means null in a CSV file, as an empty cell does
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    null: Option<String>,
    /// Leave out the columns that the cache does not have
    #[arg(long)]
    skip_unknown: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum DecimalSeparator {
    #[value(alias = ".")]
    Point,
    #[value(alias = ",")]
    Comma,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum DateOrder {
    Dmy,
    Mdy,
}

impl Options {
    fn number_side(&self) -> Option<Side> {
        self.decimal_separator.map(|mark| if mark == DecimalSeparator::Point { Side::First } else { Side::Second })
    }

    fn date_side(&self) -> Option<Side> {
        self.date_order.map(|order| if order == DateOrder::Dmy { Side::First } else { Side::Second })
    }
}

pub async fn run(args: Args, session: &Session) -> Result<()> {
    let (grid, start) = (session.connect().await?, Instant::now());
    let existing = open(&grid, &args).await?;
    // Better now than after reading a large file.
    session.cluster()?.1.role().require(if existing.is_some() { Role::Writer } else { Role::Admin })?;
    let spec = match &existing {
        Some(cache) => cache.definition().spec(&grid.map())?,
        None => args.settings.spec(&args.cache)?,
    };
    let input = match (args.file, &args.query) {
        (Some(path), _) => blocking(move || Input::open(&path)).await?,
        (None, query) => query_input(&grid, query.as_deref().unwrap_or_default()).await?,
    };
    let (name, unit) = (input.name.clone(), input.unit());
    let new_in = existing.is_none().then(|| grid.map());
    let Prepared { spec, checked, remarks } =
        blocking(move || prepare(&input, spec, new_in.as_deref(), &args.options)).await?;

    let (schema, mut faults) = (spec.schema()?, Faults::default());
    if let Some(parent) = spec.colocate_with.as_ref().filter(|_| !spec.allow_orphans) {
        lookups::parents(&grid, parent, &schema, &checked, &mut faults).await?;
    }
    lookups::required(&schema, existing.as_ref(), &checked, &mut faults).await?;
    faults.refuse(&name, unit)?;

    match existing {
        Some(cache) => write(&cache, &checked).await?,
        None => create_and_write(&grid, &spec, &checked).await?,
    }
    remarks.iter().for_each(note);
    note(format_args!("Loaded {} into `{}` in {:.2?}.", count(checked.rows.rows, "row"), spec.name, start.elapsed()));
    Ok(())
}

/// The cache, unless it is yet to be created. The flags that would create it must agree with one that exists.
async fn open(grid: &Grid, args: &Args) -> Result<Option<UntypedCache>> {
    let mut wanted = args.settings.spec(&args.cache)?;
    if wanted.key.is_empty() && args.settings != Settings::default() {
        return Err(Usage("the flags that create a cache need --key as well".into()).into());
    }
    match grid.untyped(&args.cache).await {
        Ok(cache) if wanted.key.is_empty() => Ok(Some(cache)),
        Ok(cache) => {
            let columns = &cache.schema().columns;
            respell(&mut wanted, columns);
            let is_there = |given: &&ColumnDef| {
                columns.iter().any(|column| column.name.eq_ignore_ascii_case(&given.name) && column.ty == given.ty)
            };
            if let Some(given) = wanted.columns.iter().find(|given| !is_there(given)) {
                anyhow::bail!(
                    "`{}` exists, and has no column `{given}`; leave that out, or drop the cache",
                    args.cache
                );
            }
            Ok(Some(grid.matching(cache, &wanted)?))
        }
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        Err(error) if wanted.key.is_empty() => anyhow::bail!("{error}; to create it from the input, pass --key"),
        Err(_) => Ok(None),
    }
}

async fn query_input(grid: &Grid, text: &str) -> Result<Input> {
    let mut stream = grid.sql(text).timeout(QUERY_TIME_MAX).stream().await?;
    let (columns, mut spool) = (stream.columns().to_vec(), Spool::default());
    let bar = progress(None, "Querying");
    while let Some(rows) = stream.try_next().await? {
        spool.push(Rows { lines: Lines::run(spool.rows + 1, rows.len()), batch: rows.into_batch() })?;
        bar.set_position(spool.bytes);
    }
    Ok(Input::of_query(columns, spool))
}

async fn create_and_write(grid: &Grid, spec: &CacheSpec, checked: &Checked) -> Result<()> {
    let cache = grid.create_untyped(spec).await?;
    let columns: Vec<String> = cache.schema().columns.iter().map(ColumnDef::to_string).collect();
    note(format_args!("Created `{}` with the columns: {}", spec.name, columns.join(", ")));
    let Err(error) = write(&cache, checked).await else { return Ok(()) };
    if is_partial(&error) {
        return Err(error.into());
    }
    if cache.is_empty().await == Ok(true) && grid.drop_cache(&spec.name).await.is_ok() {
        return Err(error.context(format_args!("nothing was written, and `{}` was dropped again", spec.name)).into());
    }
    Err(error.with_kind(ErrorKind::Partial).context(format_args!("`{}` was created, but not filled", spec.name)).into())
}

async fn write(cache: &UntypedCache, checked: &Checked) -> Result<(), Error> {
    let bar = progress(Some(checked.rows.bytes), "Writing");
    let mut loader = cache.loader(ChangeKind::Put, &checked.columns);
    let mut send_all = async || {
        for rows in checked.rows.iter() {
            let mut batch = match rows {
                Ok(rows) => rows.into_owned().batch,
                Err(error) => {
                    let kind = if loader.flush().await? > 0 { ErrorKind::Partial } else { ErrorKind::Refused };
                    return Err(Error::new(kind, format!("{error:#}")));
                }
            };
            bar.inc(batch.bytes() as u64);
            let (rows, late) = (batch.len(), &checked.columns[batch.columns.len()..]);
            batch.columns.extend(late.iter().map(|&at| nulls(cache.schema().column(at).ty, rows)));
            loader.send(batch).await?;
        }
        loader.flush().await.map(drop)
    };
    send_all().await.map_err(|error| match error {
        _ if is_partial(&error) => {
            Error::new(error.kind(), format!("{error}\nonce that is mended, the same command finishes the load"))
        }
        _ => error,
    })
}

fn is_partial(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Partial | ErrorKind::OutcomeUnknown)
}

/// Runs long work off the runtime's one thread, which keeps the connections alive meanwhile.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}
