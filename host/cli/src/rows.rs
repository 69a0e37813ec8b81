//! `put`, `get`, `delete`, `add`, `locate` and `scan`.

use anyhow::{Context, Result};
use futures::TryStreamExt;
use serde_json::json;
use wasmgrid_client::{Condition, UntypedCache, Verdict};
use wasmgrid_files::{JsonRow, parse_value};
use wasmgrid_model::{ChangeKind, ColumnDef};
use wasmgrid_record::{AsValue, Batch, Value};

use crate::exit::{Negative, Usage};
use crate::export::Destination;
use crate::output::note;
use crate::session::Session;

/// Write one row. Columns that it does not name keep their values; in a new row they get their defaults, or are null
#[derive(clap::Args)]
#[command(after_help = "Examples:
  wasmgrid put customers '{\"id\": 47, \"name\": \"Zoë\"}'
  wasmgrid put locks '{\"name\": \"nightly\", \"owner\": \"ada\"}' --if-absent
  wasmgrid put docs '{\"id\": 1, \"version\": 4}' --if '{\"version\": 3}'")]
pub struct PutArgs {
    /// The cache
    cache: String,
    /// A JSON object with the key's columns and any others. A key that the cache makes for the row is printed
    #[arg(value_name = "ROW_JSON")]
    row: String,
    /// Only if the key has no row. Otherwise the row is printed, and the exit code is 4
    #[arg(long, conflicts_with = "cells")]
    if_absent: bool,
    #[command(flatten)]
    condition: IfArgs,
}

/// Delete the row with a key, if there is one
#[derive(clap::Args)]
#[command(after_help = "Examples:
  wasmgrid delete invoices 471 47
  wasmgrid delete locks nightly --if '{\"owner\": \"ada\"}'")]
pub struct DeleteArgs {
    #[command(flatten)]
    row: KeyArgs,
    #[command(flatten)]
    condition: IfArgs,
}

/// Add to a number in one row, and print the sum. A null, or a row that is not there yet, counts as 0
#[derive(clap::Args)]
#[command(after_help = "Examples:
  wasmgrid add pages /home --column views
  wasmgrid add accounts 47 --column balance --amount -12.50")]
pub struct AddArgs {
    #[command(flatten)]
    row: KeyArgs,
    /// An int, decimal or float column
    #[arg(long)]
    column: String,
    /// How much
    #[arg(long, default_value = "1", allow_negative_numbers = true)]
    amount: String,
}

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
struct IfArgs {
    /// Only if the row is there, with the values in this JSON object. Otherwise it is printed as it is, and the exit
    /// code is 4
    #[arg(long = "if", value_name = "JSON")]
    cells: Option<String>,
}

/// A cache and one of its keys.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct KeyArgs {
    /// The cache
    cache: String,
    /// One value for each column of the key, in its order
    #[arg(required = true, allow_negative_numbers = true)]
    key: Vec<String>,
}

/// Print a cache's rows, in no order, or write them to a file
#[derive(clap::Args)]
#[command(after_help = "Examples:
  wasmgrid scan customers --columns id,name
  wasmgrid scan invoices --output invoices.parquet")]
pub struct ScanArgs {
    /// The cache
    cache: String,
    /// Only these columns
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',')]
    columns: Vec<String>,
    /// Only this partition
    #[arg(long, value_name = "N")]
    partition: Option<u32>,
    #[command(flatten)]
    destination: Destination,
}

pub async fn put(args: PutArgs, session: &Session) -> Result<()> {
    let row = JsonRow::new(&args.row).map_err(|error| Usage(error.to_string()))?;
    let cache = session.connect().await?.untyped(&args.cache).await?;
    let (mut columns, mut row) = row.read(cache.schema())?;
    if let Some(condition) = args.condition.read(&cache)?.or(args.if_absent.then(Condition::absent)) {
        return report(cache.put_if(&columns, &row, &condition).await?, &cache, session);
    }
    if cache.schema().has_hidden_key() || !cache.definition().makes_key(&columns) {
        cache.write(ChangeKind::Put, &columns, row).await?;
        return Ok(());
    }
    let given = columns.len();
    cache.complete_key(&mut columns, &mut row).await?;
    let made = Batch { columns: row.columns[given..].to_vec() };
    cache.write(ChangeKind::Insert, &columns, row).await?;
    let mut output = session.output(columns[given..].iter().map(|&at| &cache.schema().column(at).name));
    output.batch(&made)?;
    Ok(output.finish()?)
}

pub async fn get(args: KeyArgs, session: &Session) -> Result<()> {
    let (cache, key) = args.open(session).await?;
    let row: Batch = cache.get(&key, &cache.schema().all()).await?.ok_or_else(|| Negative(no_row(&cache, &key)))?;
    print_row(&row, &cache, session)
}

pub async fn delete(args: DeleteArgs, session: &Session) -> Result<()> {
    let (cache, key) = args.row.open(session).await?;
    if let Some(condition) = args.condition.read(&cache)? {
        return report(cache.delete_if(&key, &condition).await?, &cache, session);
    }
    if !cache.delete(&key).await? {
        note(no_row(&cache, &key));
    }
    Ok(())
}

pub async fn add(args: AddArgs, session: &Session) -> Result<()> {
    let (cache, key) = args.row.open(session).await?;
    let position = cache.schema().position(&args.column)?;
    cache.definition().check_addable(position, 0.as_value())?;
    let column = cache.schema().column(position);
    let amount = parse_value(column.ty, &args.amount).context("--amount")?;
    let mut sum = cache.schema().batch(&[position])?;
    sum.columns[0].push(cache.add(&key, &column.name, &amount).await?.as_ref())?;
    let mut output = session.output([&column.name]);
    output.batch(&sum)?;
    Ok(output.finish()?)
}

pub async fn locate(args: KeyArgs, session: &Session) -> Result<()> {
    let (cache, key) = args.open(session).await?;
    let owners = cache.locate(&key)?;
    let mut output = session.output(["partition", "primary", "backups"]);
    output.row(&[json!(owners.partition()), json!(owners.primary()), json!(owners.backups())])?;
    Ok(output.finish()?)
}

pub async fn scan(args: ScanArgs, session: &Session) -> Result<()> {
    args.destination.unless_stopped(scan_rows(&args, session)).await
}

async fn scan_rows(args: &ScanArgs, session: &Session) -> Result<()> {
    let grid = session.connect().await?;
    let cache = grid.untyped(&args.cache).await?;
    let schema = cache.schema();
    let named = args.columns.iter().map(|name| schema.position(name.trim())).collect::<Result<Vec<_>, _>>()?;
    let positions = if named.is_empty() { schema.all() } else { named };
    let mut batches = match args.partition {
        Some(number) => cache.scan_partitions(&positions, [number]),
        None => cache.scan(&positions),
    };
    let columns: Vec<ColumnDef> = positions.iter().map(|&at| schema.column(at).clone()).collect();
    let mut export = args.destination.open(session, &columns)?;
    while let Some(rows) = batches.try_next().await? {
        export = export.send(rows).await?;
    }
    export.finish()
}

impl KeyArgs {
    async fn open(&self, session: &Session) -> Result<(UntypedCache, Vec<Value>)> {
        let cache = session.connect().await?.untyped(&self.cache).await?;
        if cache.schema().has_hidden_key() {
            return Err(
                Usage(format!("`{}` has no key; find its rows with `wasmgrid sql` or `scan`", self.cache)).into()
            );
        }
        let columns: Vec<&ColumnDef> = cache.schema().key.iter().map(|&at| cache.schema().column(at)).collect();
        if columns.len() != self.key.len() {
            let names: Vec<&str> = columns.iter().map(|column| column.name.as_str()).collect();
            let message = format!("the key of `{}` is ({}); give one value for each", self.cache, names.join(", "));
            return Err(Usage(message).into());
        }
        let parse = |(column, text): (&&ColumnDef, &String)| {
            parse_value(column.ty, text).with_context(|| format!("key column `{}`", column.name))
        };
        let key = columns.iter().zip(&self.key).map(parse).collect::<Result<_>>()?;
        Ok((cache, key))
    }
}

impl IfArgs {
    fn read(&self, cache: &UntypedCache) -> Result<Option<Condition>> {
        let Some(text) = &self.cells else { return Ok(None) };
        let cells = JsonRow::new(text).map_err(|error| Usage(format!("--if: {error}")))?;
        let (positions, row) = cells.read(cache.schema()).context("--if")?;
        let named = positions.iter().map(|&at| &cache.schema().column(at).name).zip(&row.columns);
        Ok(Some(named.fold(Condition::present(), |all, (name, cells)| all.and(name, cells.get(0).to_value()))))
    }
}

fn report(verdict: Verdict<Batch>, cache: &UntypedCache, session: &Session) -> Result<()> {
    let cause = match verdict {
        Verdict::Applied => return Ok(()),
        Verdict::Unmet(None) => "there is no such row",
        Verdict::Unmet(Some(row)) => {
            print_row(&row, cache, session)?;
            "the row is as shown"
        }
    };
    Err(Negative(format!("The condition does not hold, so nothing has changed: {cause}.")).into())
}

fn print_row(row: &Batch, cache: &UntypedCache, session: &Session) -> Result<()> {
    let mut output = session.output(cache.schema().shown().map(|(_, column)| &column.name));
    output.batch(row)?;
    Ok(output.finish()?)
}

fn no_row(cache: &UntypedCache, key: &[Value]) -> String {
    let key: Vec<String> = key.iter().map(|value| value.as_ref().quoted()).collect();
    format!("`{}` has no row with the key {}.", cache.definition().name, key.join(", "))
}
