//! `wasmgrid backup` and `wasmgrid restore`.
//!
//! A backup is a folder with a file of rows for each cache, and a manifest that is written last.

mod folder;
mod jobs;
mod restore;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use futures::TryStreamExt;
use indicatif::ProgressBar;
use wasmgrid_client::{CacheDef, ClusterMap, ErrorKind, Grid};
use wasmgrid_model::{Group, Retry, ViewDef};

use self::folder::{CacheWriter, Entry, NewBackup};
use self::jobs::Jobs;
pub use self::restore::{RestoreArgs, restore};
use crate::output::{count, note, progress};
use crate::session::Session;
use crate::signal::stop_requested;

/// A node that fails in the middle of a partition costs a group one attempt.
const GROUP_ATTEMPTS_MAX: usize = 3;
const SNAPSHOT_ATTEMPTS_MAX: usize = 3;

/// Copy every cache, with its settings and indexes, and every view, deployed job and trigger into a new folder while the cluster serves
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  wasmgrid backup backups/monday")]
pub struct BackupArgs {
    /// A folder that is empty or does not exist yet
    dir: PathBuf,
}

/// Writes a backup, or leaves none of it.
pub async fn backup(args: BackupArgs, session: &Session) -> Result<()> {
    let grid = session.connect().await?;
    let map = grid.refresh().await?;
    let stop = stop_requested()?;
    let mut backup = NewBackup::create(&args.dir)?;
    let copy = async {
        backup.jobs = Jobs::copy(&grid, &map, &mut backup).await?;
        copy_snapshot(&grid, &map, &mut backup).await
    };
    let entries = tokio::select! {
        entries = copy => entries?,
        () = stop => bail!("interrupted; no backup was made"),
    };
    let summary = summarize(entries.iter());
    for unfinished in map.caches.values().filter_map(|cache| map.check_whole(cache).err()) {
        note(format_args!("Left out: {unfinished}."));
    }
    backup.finish(entries, map.views_in_order().into_iter().map(|view| ViewDef::clone(view)).collect())?;
    note(format_args!("Backed up {summary} to {}.", args.dir.display()));
    Ok(())
}

/// Copies all the caches as they are at one moment, or at a later one if the nodes lose that.
async fn copy_snapshot(grid: &Grid, map: &ClusterMap, backup: &mut NewBackup) -> Result<Vec<Entry>> {
    let was_lost = |error: &anyhow::Error| {
        error.downcast_ref::<wasmgrid_client::Error>().is_some_and(|error| error.retry() == Retry::Anew)
    };
    let mut attempts = 1..SNAPSHOT_ATTEMPTS_MAX;
    loop {
        let snapshot = Grid::from_router(grid.router().at_lasting_snapshot().await?);
        // Every identity in the snapshot was handed out before it, so a later map has them all.
        let mut map = map.clone();
        map.identities.extend(grid.refresh().await?.identities.clone());
        match copy_groups(&snapshot, &map, backup).await {
            Err(error) if was_lost(&error) && attempts.next().is_some() => {}
            outcome => return outcome,
        }
    }
}

async fn copy_groups(grid: &Grid, map: &ClusterMap, backup: &mut NewBackup) -> Result<Vec<Entry>> {
    let (bar, mut entries) = (progress(None, "Backing up"), Vec::new());
    for group in map.groups.values() {
        let caches: Vec<Arc<CacheDef>> =
            map.caches_of(group.id).filter(|cache| map.check_whole(cache).is_ok()).cloned().collect();
        if caches.is_empty() {
            continue;
        }
        let mut attempts = 1..GROUP_ATTEMPTS_MAX;
        let writers = loop {
            let open = |at| backup.start_cache(entries.len() + at);
            let mut writers = (0..caches.len()).map(open).collect::<Result<Vec<_>>>()?;
            match copy_group(grid, group, &caches, &mut writers, &bar).await {
                Ok(()) => break writers,
                Err(error) if was_cut_off(&error, &writers) && attempts.next().is_some() => {}
                Err(error) => return Err(error).with_context(|| format!("cannot back up `{}`", group.name)),
            }
        };
        for (cache, writer) in caches.iter().zip(writers) {
            // Syncing may take long enough for the connection to need tending.
            let rows = tokio::task::spawn_blocking(|| writer.finish()).await??;
            entries.push(Entry { cache: map.continuation(cache)?, rows });
        }
    }
    Ok(entries)
}

/// One scan covers all the group's caches, so that each partition's are from one snapshot.
async fn copy_group(
    grid: &Grid,
    group: &Group,
    caches: &[Arc<CacheDef>],
    writers: &mut [CacheWriter],
    bar: &ProgressBar,
) -> Result<()> {
    let wanted = caches.iter().map(|cache| (cache.clone(), cache.schema.stored())).collect();
    let mut batches = grid.scan_parcels(wanted, 0..group.partition_count());
    while let Some((id, rows)) = batches.try_next().await? {
        let at = caches.iter().position(|cache| cache.id == id).context("a node sent rows of another cache")?;
        bar.inc(rows.bytes() as u64);
        writers[at].write(&caches[at].schema, rows)?;
    }
    Ok(())
}

/// Whether a node failed after rows had come, which the scan cannot mend by itself.
fn was_cut_off(error: &anyhow::Error, writers: &[CacheWriter]) -> bool {
    let kind = error.downcast_ref::<wasmgrid_client::Error>().map(wasmgrid_client::Error::kind);
    kind == Some(ErrorKind::Unavailable) && writers.iter().any(|writer| writer.rows() > 0)
}

fn summarize<'a>(entries: impl ExactSizeIterator<Item = &'a Entry>) -> String {
    let (caches, rows) = (entries.len(), entries.map(|entry| entry.rows).sum::<u64>());
    format!("{} of {}", count(rows, "row"), count(caches, "cache"))
}
