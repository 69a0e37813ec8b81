//! Makes a backup's caches again.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use wasmgrid_client::{ChangeKind, ClusterMap, Error, ErrorKind, Grid, UntypedCache};

use super::folder::{Backup, Entry};
use super::summarize;
use crate::output::{note, progress};
use crate::session::Session;
use crate::signal::stop_requested;

/// Create a backup's caches and load their rows, in a cluster of any size that has none of them
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  wasmgrid restore backups/monday")]
pub struct RestoreArgs {
    /// A folder that `wasmgrid backup` wrote
    dir: PathBuf,
}

/// Restores all of a backup, or drops what it had made.
pub async fn restore(args: RestoreArgs, session: &Session) -> Result<()> {
    let backup = Arc::new(Backup::open(&args.dir)?);
    let grid = session.connect().await?;
    check_fits(backup.entries(), &*grid.refresh().await?)?;
    let unchecked = backup.clone();
    tokio::task::spawn_blocking(move || unchecked.check()).await??;

    let mut made = Vec::new();
    if let Err(error) = make_caches(&grid, &backup, &mut made).await {
        return Err(undo(&grid, &made, &error).await);
    }
    note(format_args!("Restored {} from {}.", summarize(backup.entries()), args.dir.display()));
    Ok(())
}

fn check_fits(entries: &[Entry], map: &ClusterMap) -> Result<()> {
    let taken = entries.iter().filter_map(|entry| map.find_cache(&entry.cache.name));
    let taken: Vec<String> = taken.map(|cache| format!("`{}`", cache.name)).collect();
    ensure!(
        taken.is_empty(),
        "the cluster already has {}, and a restore never overwrites a cache; drop what is in the way, or restore into \
         another cluster",
        taken.join(", ")
    );
    for Entry { cache, .. } in entries.iter().filter(|entry| entry.cache.colocate_with.is_none()) {
        cache.check(map).with_context(|| format!("cannot restore `{}`", cache.name))?;
    }
    Ok(())
}

/// Notes in `made` each cache that it creates.
async fn make_caches(grid: &Grid, backup: &Backup, made: &mut Vec<UntypedCache>) -> Result<()> {
    let stop = stop_requested()?;
    // Not interrupted, so that no cache is made without being noted.
    for Entry { cache, .. } in backup.entries() {
        made.push(grid.create_untyped(cache).await.with_context(|| format!("cannot create `{}`", cache.name))?);
    }
    tokio::select! {
        loaded = load(backup, made) => loaded,
        () = stop => Err(anyhow!("interrupted")),
    }
}

/// Each parent is loaded whole before its children start.
async fn load(backup: &Backup, caches: &[UntypedCache]) -> Result<()> {
    let bar = progress(None, "Restoring");
    for (number, cache) in caches.iter().enumerate() {
        let mut reader = backup.read_cache(number)?;
        let mut loader = cache.loader(ChangeKind::Put, &cache.schema().all());
        let context = || format!("cannot load `{}`", cache.definition().name);
        while let Some(rows) = reader.next()? {
            bar.inc(rows.bytes() as u64);
            loader.send(rows).await.with_context(context)?;
        }
        loader.finish().await.with_context(context)?;
    }
    Ok(())
}

/// Drops the caches that a failed restore made, and returns the error to report.
async fn undo(grid: &Grid, made: &[UntypedCache], cause: &anyhow::Error) -> anyhow::Error {
    for (at, cache) in made.iter().enumerate().rev() {
        let definition = cache.definition();
        // By now the name may be another cache's.
        let dropped = match grid.refresh().await {
            Ok(map) if map.cache(definition.id).is_err() => Ok(()),
            Ok(_) => grid.drop_cache(&definition.name).await,
            Err(error) => Err(error),
        };
        if let Err(error) = dropped {
            let left: Vec<String> = made[..=at].iter().map(|cache| format!("`{}`", cache.definition().name)).collect();
            let message = format!(
                "{cause:#}\nThe restore is partial, and could not be undone: {error}\nDrop {} before running it again.",
                left.join(", ")
            );
            return Error::new(ErrorKind::Partial, message).into();
        }
    }
    // A new error, as a partial load that was undone changed nothing.
    let undone = if made.is_empty() { "" } else { "\nThe caches that the restore had created were dropped again." };
    anyhow!("{cause:#}{undone}")
}
