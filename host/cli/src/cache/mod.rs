//! `wasmgrid cache`: the catalog.

mod describe;

use std::io::{self, IsTerminal};

use anyhow::{Result, bail};
use clap::builder::Arg;
use futures::future::try_join_all;
use serde_json::json;
use wasmgrid_client::{Alteration, Definition, Grid, Transaction};
use wasmgrid_model::{CacheSpec, ColumnDef};

use crate::exit::Usage;
use crate::output::{count, note};
use crate::session::Session;

const ALTERATIONS: [&str; 10] = [
    "add_column",
    "drop_column",
    "rename_column",
    "add_index",
    "drop_index",
    "rename",
    "expire_column",
    "expire_after",
    "evict_above",
    "keep_changes",
];

/// Create, inspect, change and drop caches
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Create an empty cache
    #[command(
        mut_arg("columns", required),
        mut_arg("key", required),
        after_help = "Examples:
  wasmgrid cache create customers --columns 'id int, name text not null' --key id
  wasmgrid cache create invoices --columns 'id int, customer_id int, total decimal(12,2)' \\
      --key id,customer_id --affinity customer_id --colocate-with customers
  wasmgrid cache create countries --columns 'code text, name text' --key code --replicated"
    )]
    Create {
        /// Letters, digits, _ and -
        name: String,
        #[command(flatten)]
        settings: Settings,
    },
    /// List the caches
    #[command(after_help = "Examples:\n  wasmgrid cache list")]
    List,
    /// Show a cache's columns and settings, and how evenly its rows are spread
    #[command(after_help = "Examples:\n  wasmgrid cache describe invoices")]
    Describe {
        /// The cache
        name: String,
    },
    /// Drop a cache and all its rows
    #[command(after_help = "Examples:\n  wasmgrid cache drop invoices --yes")]
    Drop {
        /// The cache
        name: String,
        /// Do not ask first
        #[arg(long)]
        yes: bool,
    },
    /// Delete all the rows of one or more caches, at once
    #[command(after_help = "Examples:\n  wasmgrid cache truncate invoices customers --yes")]
    Truncate {
        /// The caches. A parent can be emptied only with the children whose rows refer to it
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        /// Do not ask first
        #[arg(long)]
        yes: bool,
    },
    /// Serve the unavailable partitions of a cache's group again, from the best copies left
    #[command(after_help = "Examples:\n  wasmgrid cache recover customers --accept-data-loss")]
    Recover {
        /// Any cache of the group
        name: String,
        /// Agree that writes which only the missing nodes hold are lost for good
        #[arg(long, required = true)]
        accept_data_loss: bool,
    },
    /// Change a cache's columns, indexes, name or settings, while it serves
    #[command(after_help = "Examples:
  wasmgrid cache alter invoices --add-column 'note text'
  wasmgrid cache alter invoices --add-index total
  wasmgrid cache alter invoices --rename-column note=remark
  wasmgrid cache alter sessions --expire-column expires --expire-after 30m")]
    #[command(group = clap::ArgGroup::new("any").required(true).multiple(true).args(ALTERATIONS))]
    Alter {
        /// The cache
        name: String,
        #[command(flatten)]
        change: Change,
        #[command(flatten)]
        lifetimes: Lifetimes,
    },
}

/// The flags that describe a new cache.
#[derive(Default, PartialEq, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Settings {
    /// Names and types, as in 'id int, total decimal(12,2) not null default 0'. The types are bool, int, float,
    /// decimal(p,s), text, bytes, date, timestamp and uuid, and PostgreSQL's, such as integer, varchar(n) and serial
    #[arg(long, value_name = "LIST")]
    columns: Option<String>,
    /// The columns of the key
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',')]
    key: Vec<String>,
    /// The key column that places the rows; needed with a longer key unless it is --replicated, and with --colocate-with
    #[arg(long, value_name = "COLUMN")]
    affinity: Option<String>,
    /// Keep an ordered index of this column; may be repeated
    #[arg(long, value_name = "COLUMN")]
    index: Vec<String>,
    /// Keep each row with the rows of this cache that have its affinity key
    #[arg(long, value_name = "CACHE")]
    colocate_with: Option<String>,
    /// Accept a row that has no parent row in that cache
    #[arg(long)]
    allow_orphans: bool,
    /// Keep all of it on every node
    #[arg(long)]
    replicated: bool,
    /// How many partitions its group has [default: 64]
    #[arg(long, value_name = "N")]
    partitions: Option<u32>,
    /// How many copies each partition has beside its primary [default: 2]
    #[arg(long, value_name = "N")]
    backups: Option<u32>,
    /// Keep nothing on disk
    #[arg(long)]
    memory_only: bool,
    /// Keep it to the nodes that have this label
    #[arg(long, value_name = "LABEL")]
    on_nodes: Option<String>,
    #[command(flatten)]
    lifetimes: Lifetimes,
}

/// The settings that can also be changed later, where `off` clears one.
#[derive(Default, PartialEq, clap::Args)]
#[command(about = None, long_about = None)]
struct Lifetimes {
    /// The timestamp column that says when each row expires, or off; a null is never
    #[arg(long, value_name = "COLUMN")]
    expire_column: Option<String>,
    /// Have a write that does not name that column set it this far ahead, such as 30m, or off
    #[arg(long, value_name = "TIME")]
    expire_after: Option<String>,
    /// Drop the least recently used rows above this size, such as 1GiB, or off; needs --memory-only
    #[arg(long, value_name = "SIZE")]
    evict_above: Option<String>,
    /// Keep its changes for `wasmgrid watch` for this long, such as 10m, or off
    #[arg(long, value_name = "TIME")]
    keep_changes: Option<String>,
}

#[derive(clap::Args)]
#[group(multiple = false)]
struct Change {
    /// A name and a type; the column is null in the rows that exist, whatever its default
    #[arg(long, value_name = "'NAME TYPE'")]
    add_column: Option<String>,
    /// Drop this column, with its cells and its indexes
    #[arg(long, value_name = "COLUMN")]
    drop_column: Option<String>,
    /// Give a column another name
    #[arg(long, value_name = "OLD=NEW")]
    rename_column: Option<String>,
    /// Keep an ordered index of this column
    #[arg(long, value_name = "COLUMN")]
    add_index: Option<String>,
    /// Drop the index of this column
    #[arg(long, value_name = "COLUMN")]
    drop_index: Option<String>,
    /// Give the cache another name
    #[arg(long, value_name = "NAME")]
    rename: Option<String>,
}

impl Settings {
    /// The request for a cache of this name.
    pub fn spec(&self, name: &str) -> Result<CacheSpec> {
        let mut spec = CacheSpec {
            name: name.to_owned(),
            columns: ColumnDef::parse_list(self.columns.as_deref().unwrap_or_default())?,
            key: self.key.iter().map(|name| name.trim().to_owned()).collect(),
            affinity: self.affinity.clone(),
            indexes: self.index.clone(),
            colocate_with: self.colocate_with.clone(),
            allow_orphans: self.allow_orphans,
            replicated: self.replicated,
            partitions: self.partitions,
            backups: self.backups,
            memory_only: self.memory_only,
            on_nodes: self.on_nodes.clone(),
            ..CacheSpec::default()
        };
        self.lifetimes.given().try_for_each(|(name, value)| spec.set(name, value))?;
        Ok(spec)
    }
}

impl Lifetimes {
    fn given(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let all = [
            ("expire_column", &self.expire_column),
            ("expire_after", &self.expire_after),
            ("evict_above", &self.evict_above),
            ("keep_changes", &self.keep_changes),
        ];
        all.into_iter().filter_map(|(name, value)| Some((name, value.as_deref()?)))
    }
}

impl Change {
    fn alteration(self) -> Result<Option<Alteration>> {
        if let Some(text) = self.add_column {
            let [column] = <[ColumnDef; 1]>::try_from(ColumnDef::parse_list(&text)?)
                .map_err(|_| Usage("--add-column takes one column, such as 'note text'".into()))?;
            return Ok(Some(Alteration::AddColumn(column)));
        }
        if let Some(text) = self.rename_column {
            let names = text.split_once('=').ok_or_else(|| Usage("--rename-column takes OLD=NEW".into()))?;
            return Ok(Some(Alteration::RenameColumn { from: names.0.trim().into(), to: names.1.trim().into() }));
        }
        let index = self.add_index.map(Alteration::AddIndex).or(self.drop_index.map(Alteration::DropIndex));
        Ok(index.or(self.drop_column.map(Alteration::DropColumn)).or(self.rename.map(Alteration::Rename)))
    }
}

pub async fn run(args: Args, session: &Session) -> Result<()> {
    let grid = session.connect().await?;
    match args.command {
        Command::Create { name, settings } => {
            grid.create_untyped(&settings.spec(&name)?).await?;
            note(format_args!("Created `{name}`."));
        }
        Command::List => describe::list(&grid, session).await?,
        Command::Describe { name } => describe::describe(&grid, &name, session).await?,
        Command::Drop { name, yes } => {
            if !yes {
                let map = grid.refresh().await?;
                map.find_cache(&name).map_or_else(|| map.cache_named(&name), Ok)?;
                confirm(&format!("dropping `{name}`")).await?;
            }
            grid.drop_cache(&name).await?;
            note(format_args!("Dropped `{name}`."));
        }
        Command::Truncate { names, yes } => truncate(&grid, &names, yes).await?,
        Command::Recover { name, .. } => recover(&grid, &name, session).await?,
        Command::Alter { name, change, lifetimes } => {
            let settings = lifetimes.given().map(|(name, value)| Alteration::setting(name, value));
            let all = change.alteration()?.map(Ok).into_iter().chain(settings).collect::<Result<Vec<_>, _>>()?;
            let cache = grid.untyped(&name).await?.definition().id;
            grid.define(all.into_iter().map(|alteration| Definition::AlterCache(cache, alteration)).collect()).await?;
            note(format_args!("Altered `{name}`."));
        }
    }
    Ok(())
}

async fn truncate(grid: &Grid, names: &[String], yes: bool) -> Result<()> {
    let caches = &try_join_all(names.iter().map(|name| grid.untyped(name))).await?;
    let names = format!("`{}`", names.join("`, `"));
    if !yes {
        confirm(&format!("truncating {names}")).await?;
    }
    let empty_all = |tx: Transaction| async move { try_join_all(caches.iter().map(|cache| tx.truncate(cache))).await };
    grid.transaction(empty_all).await?;
    note(format_args!("Emptied {names}."));
    Ok(())
}

async fn confirm(action: &str) -> Result<()> {
    if !io::stdin().is_terminal() {
        return Err(Usage(format!("{action} deletes all its rows for good; pass --yes to do so")).into());
    }
    note(format_args!("Type yes to go on with {action}, which deletes all its rows for good."));
    let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next()).await?.transpose()?;
    if !answer.is_some_and(|answer| answer.trim().eq_ignore_ascii_case("yes")) {
        bail!("nothing was deleted");
    }
    Ok(())
}

async fn recover(grid: &Grid, name: &str, session: &Session) -> Result<()> {
    let recovered = grid.recover_cache(name).await?;
    let mut output = session.output(["partition", "from_node"]);
    recovered.iter().try_for_each(|(partition, node)| output.row(&[json!(partition), json!(node)]))?;
    output.finish()?;
    let empty = recovered.iter().filter(|(_, node)| node.is_none()).count();
    note(format_args!(
        "Recovered {}, of which {empty} had no copy left to start from.",
        count(recovered.len(), "partition")
    ));
    Ok(())
}

fn required(flag: Arg) -> Arg {
    flag.required(true)
}
