//! `wasmgrid cache`: the catalog.

mod describe;

use std::io::{self, IsTerminal};

use anyhow::{Result, bail};
use clap::builder::Arg;
use serde_json::json;
use wasmgrid_client::{Alteration, Grid};
use wasmgrid_model::{CacheSpec, ColumnDef};

use crate::exit::Usage;
use crate::output::{count, note};
use crate::session::Session;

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
    /// Serve the unavailable partitions of a cache's group again, from the best copies left
    #[command(after_help = "Examples:\n  wasmgrid cache recover customers --accept-data-loss")]
    Recover {
        /// Any cache of the group
        name: String,
        /// Agree that writes which only the missing nodes hold are lost for good
        #[arg(long, required = true)]
        accept_data_loss: bool,
    },
    /// Add a column, or add or drop an index, while the cache serves
    #[command(after_help = "Examples:
  wasmgrid cache alter invoices --add-column 'note text'
  wasmgrid cache alter invoices --add-index total")]
    Alter {
        /// The cache
        name: String,
        #[command(flatten)]
        change: Change,
    },
}

/// The flags that describe a new cache.
#[derive(Default, PartialEq, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Settings {
    /// Names and types, as in 'id int, total decimal(12,2) not null'. The types are bool, int, float, decimal(p,s),
    /// text, bytes, date and timestamp
    #[arg(long, value_name = "LIST")]
    columns: Option<String>,
    /// The columns of the key
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',')]
    key: Vec<String>,
    /// The key column that places the rows; needed with a longer key, and with --colocate-with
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
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Change {
    /// A name and a type; the column is null in the rows that exist
    #[arg(long, value_name = "'NAME TYPE'")]
    add_column: Option<String>,
    /// Keep an ordered index of this column
    #[arg(long, value_name = "COLUMN")]
    add_index: Option<String>,
    /// Drop the index of this column
    #[arg(long, value_name = "COLUMN")]
    drop_index: Option<String>,
}

impl Settings {
    /// The request for a cache of this name.
    pub fn spec(&self, name: &str) -> Result<CacheSpec> {
        Ok(CacheSpec {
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
        })
    }
}

impl Change {
    fn alteration(self) -> Result<Alteration> {
        if let Some(text) = self.add_column {
            let [column] = <[ColumnDef; 1]>::try_from(ColumnDef::parse_list(&text)?)
                .map_err(|_| Usage("--add-column takes one column, such as 'note text'".into()))?;
            return Ok(Alteration::AddColumn(column));
        }
        Ok(self
            .add_index
            .map_or_else(|| Alteration::DropIndex(self.drop_index.unwrap_or_default()), Alteration::AddIndex))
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
                confirm_drop(&grid, &name).await?;
            }
            grid.drop_cache(&name).await?;
            note(format_args!("Dropped `{name}`."));
        }
        Command::Recover { name, .. } => recover(&grid, &name, session).await?,
        Command::Alter { name, change } => {
            grid.alter_cache(&name, change.alteration()?).await?;
            note(format_args!("Altered `{name}`."));
        }
    }
    Ok(())
}

async fn confirm_drop(grid: &Grid, name: &str) -> Result<()> {
    let map = grid.refresh().await?;
    map.find_cache(name).map_or_else(|| map.cache_named(name), Ok)?;
    if !io::stdin().is_terminal() {
        return Err(Usage(format!("dropping `{name}` deletes all its rows for good; pass --yes to do so")).into());
    }
    note(format_args!("Dropping `{name}` deletes all its rows for good. Type yes to go on."));
    let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next()).await?.transpose()?;
    if !answer.is_some_and(|answer| answer.trim().eq_ignore_ascii_case("yes")) {
        bail!("`{name}` was not dropped");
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
