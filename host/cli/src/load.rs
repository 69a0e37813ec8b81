//! `wasmgrid load`: checks a whole file or a query's result, and only then writes it.

use std::io;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::TryStreamExt;
use indicatif::ProgressBar;
use wasmgrid_client::{CacheSpec, ColumnDef, Error, ErrorKind, Grid, Query, QueryRows, Role, Transaction};
use wasmgrid_files::{self as files, CheckedLoad, Delimiter, Encoding, Input, Load, Progress, Stage};
use wasmgrid_model::lexer::Kind;

use crate::cache::Settings;
use crate::exit::Usage;
use crate::output::{count, note, progress};
use crate::session::Session;

const QUERY_TIME_MAX: Duration = Duration::from_secs(3600);
const IN_STEPS: &str = "nothing was written; to load more than one transaction holds, save the rows with `wasmgrid sql \
                        --output FILE`, and load that file";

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
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
struct Options {
    /// The file's encoding, if it has no byte-order mark [default: utf-8]
    #[arg(long, value_name = "NAME")]
    encoding: Option<Encoding>,
    /// The character between cells, or `tab` [default: the header's]
    #[arg(long, value_name = "CHAR")]
    delimiter: Option<Delimiter>,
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

#[derive(Clone, Copy, clap::ValueEnum)]
enum DecimalSeparator {
    #[value(alias = ".")]
    Point,
    #[value(alias = ",")]
    Comma,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum DateOrder {
    Dmy,
    Mdy,
}

impl From<Options> for files::Options {
    fn from(Options { encoding, delimiter, decimal_separator, date_order, null, skip_unknown }: Options) -> Self {
        let decimal_separator = decimal_separator.map(|mark| match mark {
            DecimalSeparator::Point => files::DecimalSeparator::Point,
            DecimalSeparator::Comma => files::DecimalSeparator::Comma,
        });
        let date_order = date_order.map(|order| match order {
            DateOrder::Dmy => files::DateOrder::DayFirst,
            DateOrder::Mdy => files::DateOrder::MonthFirst,
        });
        Self { encoding, delimiter, decimal_separator, date_order, null, skip_unknown }
    }
}

pub async fn run(Args { cache, file, query, options, settings }: Args, session: &Session) -> Result<()> {
    let wanted = settings.spec(&cache)?;
    if wanted.key.is_empty() && settings != Settings::default() {
        return Err(Usage("the flags that create a cache need --key as well".into()).into());
    }
    if query.as_deref().is_some_and(|query| Kind::of(query) != Kind::Query) {
        return Err(Usage("--query takes a SELECT; run other statements with `wasmgrid sql`".into()).into());
    }
    let (grid, start) = (session.connect().await?, Instant::now());
    let (load, options) = (Load::open(&grid, wanted.clone()).await?, options.into());
    // Better now than after reading a large file.
    session.cluster()?.1.role().require(if load.creates() { Role::Admin } else { Role::Writer })?;
    let checked = match (file, query.unwrap_or_default()) {
        // A pipe may take long, and the runtime's one thread keeps the connections alive meanwhile.
        (Some(path), _) => {
            let input = tokio::task::spawn_blocking(|| file_input(path)).await??;
            write(load, &cache, input, options).await?
        }
        // Nothing else writes a new cache, so it is filled from a snapshot, with no locks and at any size.
        (None, query) if load.creates() => write(load, &cache, query_input(grid.sql(query)).await?, options).await?,
        (None, query) => update(&grid, &wanted, &query, &options).await?,
    };
    checked.remarks().iter().for_each(note);
    note(format_args!("Loaded {} into `{cache}` in {:.2?}.", count(checked.rows(), "row"), start.elapsed()));
    Ok(())
}

async fn write(load: Load, cache: &str, input: Input, options: files::Options) -> Result<CheckedLoad> {
    let checked = load.check(input, options, bars()).await?;
    if let Some(columns) = checked.new_columns() {
        let columns: Vec<String> = columns.iter().map(ColumnDef::to_string).collect();
        note(format_args!("Creating `{cache}` with the columns: {}", columns.join(", ")));
    }
    checked.write(bars()).await?;
    Ok(checked)
}

/// Runs the query and writes its rows as one transaction.
async fn update(grid: &Grid, wanted: &CacheSpec, query: &str, options: &files::Options) -> Result<CheckedLoad> {
    let attempt = async |tx: Transaction| {
        let load = Load::open(grid, wanted.clone()).await?;
        let checked = load.check(query_input(tx.sql(query)).await?, options.clone(), bars()).await?;
        checked.write_in(&tx, bars()).await.map_err(|error| match error.kind() {
            ErrorKind::Refused => Error::refused(format!("{error}\n{IN_STEPS}")),
            _ => error,
        })?;
        Ok(checked)
    };
    Ok(grid.transaction(attempt).await?)
}

fn file_input(path: PathBuf) -> wasmgrid_client::Result<Input> {
    if path.as_os_str() == "-" { Input::from_reader("standard input", io::stdin().lock()) } else { Input::open(&path) }
}

async fn query_input(query: Query) -> wasmgrid_client::Result<Input> {
    let stream = query.timeout(QUERY_TIME_MAX).stream().await?;
    let columns = stream.columns().to_vec();
    Input::from_batches("the query's result", columns, stream.map_ok(QueryRows::into_batch), bars()).await
}

/// Shows a bar for each stage, until it is dropped.
fn bars() -> Progress {
    let shown = Mutex::new(ProgressBar::hidden());
    Progress::new(move |stage, done, total| {
        let mut bar = shown.lock().expect("drawing a bar does not panic");
        if done == 0 {
            bar.finish_and_clear();
            *bar = progress(total, label(stage));
        }
        bar.set_position(done);
    })
}

fn label(stage: Stage) -> &'static str {
    match stage {
        Stage::Receiving => "Querying",
        Stage::ChoosingTypes => "Choosing types",
        Stage::Checking => "Checking",
        Stage::LookingUp => "Looking up",
        Stage::Writing => "Writing",
    }
}
