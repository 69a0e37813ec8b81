//! Makes a backup's caches again.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use wasmgrid_client::{CacheSpec, ChangeKind, ClusterMap, Error, ErrorKind, Restore, Role};
use wasmgrid_model::{Definition, ViewDef, unknown_name};

use super::folder::{Backup, Entry};
use super::jobs::ChosenJobs;
use super::summarize;
use crate::output::{note, progress};
use crate::session::Session;
use crate::signal::stop_requested;

/// Create a backup's caches and load their rows, in a cluster of any size; they open once all the rows are there
#[derive(clap::Args)]
#[command(after_help = "Examples:
  wasmgrid restore backups/monday
  wasmgrid restore backups/monday --cache customers --cache invoices")]
pub struct RestoreArgs {
    /// A folder that `wasmgrid backup` wrote
    dir: PathBuf,
    /// Restore only this cache, and the views that need no other; may be repeated
    #[arg(long = "cache", value_name = "CACHE")]
    caches: Vec<String>,
}

/// Restores all that was asked for, or nothing.
pub async fn restore(args: RestoreArgs, session: &Session) -> Result<()> {
    let backup = Arc::new(Backup::open(&args.dir)?);
    let numbers = choose(backup.entries(), &args.caches)?;
    let specs: Vec<&CacheSpec> = numbers.iter().map(|&number| &backup.entries()[number].cache).collect();
    let grid = session.connect().await?;
    session.cluster()?.1.role().require(Role::Admin)?;
    let map = grid.refresh().await?;
    // A view that uses no cache at all must not keep a single cache from being restored.
    let wanted = backup.views().iter().filter(|view| args.caches.is_empty() || map.find_view(&view.name).is_none());
    let views = choose_views(wanted, &specs);
    check_names(&specs, &map)?;
    views.iter().try_for_each(|view| map.check_free(&view.name))?;
    let jobs = ChosenJobs::read(&backup, &args.caches, &map)?;
    let (unchecked, chosen) = (backup.clone(), numbers.clone());
    tokio::task::spawn_blocking(move || unchecked.check(&chosen)).await??;

    for CacheSpec { name, .. } in specs.iter().filter(|spec| grid.map().find_cache(&spec.name).is_some()) {
        if grid.abandon_restore_of(name).await? {
            note(format_args!("Dropped what an unfinished restore of `{name}` had left."));
        }
    }
    let (mut restore, stop) = (grid.restore(), stop_requested()?);
    let filled = tokio::select! {
        filled = fill(&mut restore, &backup, &numbers) => filled,
        () = stop => Err(anyhow!("interrupted")),
    };
    if let Err(error) = filled {
        return Err(undo(&restore, &error).await);
    }
    match restore.finish().await {
        Err(error) if error.kind() != ErrorKind::OutcomeUnknown => return Err(undo(&restore, &error.into()).await),
        finished => finished.context("all the rows are there; `wasmgrid cache list` says whether the caches opened")?,
    }
    if !views.is_empty() {
        let steps = views.into_iter().map(|view| Definition::SetView { view: view.clone(), replace: false }).collect();
        let failed =
            |error: Error| error.with_kind(ErrorKind::Partial).context("the caches were restored, but no view");
        grid.define(steps).await.map_err(failed)?;
    }
    let unfinished =
        |error: anyhow::Error| Error::new(ErrorKind::Partial, format!("the caches are restored, but {error:#}"));
    jobs.restore(&grid).await.map_err(unfinished)?;
    let summary = summarize(numbers.iter().map(|&number| &backup.entries()[number]));
    note(format_args!("Restored {summary} from {}.", args.dir.display()));
    Ok(())
}

/// The places in the manifest of the caches with these names, or of all, in the manifest's order.
fn choose(entries: &[Entry], names: &[String]) -> Result<Vec<usize>> {
    let known = || entries.iter().map(|entry| entry.cache.name.as_str());
    if let Some(name) = names.iter().find(|name| !known().any(|other| other.eq_ignore_ascii_case(name))) {
        bail!("the backup has {}", unknown_name("cache", name, known()));
    }
    let is_chosen = |cache: &str| names.is_empty() || names.iter().any(|name| name.eq_ignore_ascii_case(cache));
    Ok(known().enumerate().filter_map(|(number, cache)| is_chosen(cache).then_some(number)).collect())
}

/// The views that use nothing but these caches and each other.
fn choose_views<'a>(views: impl Iterator<Item = &'a ViewDef>, caches: &[&CacheSpec]) -> Vec<&'a ViewDef> {
    let (mut names, mut chosen): (Vec<&str>, _) = (caches.iter().map(|cache| &*cache.name).collect(), Vec::new());
    for view in views {
        if view.uses.iter().all(|used| names.iter().any(|name| name.eq_ignore_ascii_case(&used.relation))) {
            names.push(&view.name);
            chosen.push(view);
        }
    }
    chosen
}

/// Refuses names that are taken, and a child without its parent.
fn check_names(specs: &[&CacheSpec], map: &ClusterMap) -> Result<()> {
    let whole = |name: &str| map.find_cache(name).filter(|cache| map.check_whole(cache).is_ok());
    let taken: Vec<String> =
        specs.iter().filter_map(|spec| whole(&spec.name)).map(|cache| format!("`{}`", cache.name)).collect();
    ensure!(
        taken.is_empty(),
        "the cluster already has {}, and a restore never overwrites a cache; drop what is in the way, name the others \
         with --cache, or restore into another cluster",
        taken.join(", ")
    );
    for (child, parent) in specs.iter().filter_map(|spec| Some((&spec.name, spec.colocate_with.as_ref()?))) {
        ensure!(
            whole(parent).is_some() || specs.iter().any(|other| other.name == *parent),
            "`{child}` is colocated with `{parent}`, which the cluster does not have; add --cache {parent}"
        );
    }
    Ok(())
}

/// Creates all the caches before it loads any, so that a refusal comes early. Each parent is loaded before its children.
async fn fill(restore: &mut Restore, backup: &Backup, numbers: &[usize]) -> Result<()> {
    let specs: Vec<CacheSpec> = numbers.iter().map(|&number| backup.entries()[number].cache.clone()).collect();
    let caches = restore.create_all(&specs).await?;
    let bar = progress(None, "Restoring");
    for (&number, cache) in numbers.iter().zip(caches) {
        let mut reader = backup.read_cache(number)?;
        let mut loader = cache.loader(ChangeKind::Put, &cache.schema().stored());
        let context = || format!("cannot load `{}`", cache.definition().name);
        while let Some(rows) = reader.next()? {
            bar.inc(rows.bytes() as u64);
            loader.send_parcel(rows).await.with_context(context)?;
        }
        loader.finish().await.with_context(context)?;
    }
    Ok(())
}

/// Drops the caches that a failed restore made, and returns the error to report.
async fn undo(restore: &Restore, cause: &anyhow::Error) -> anyhow::Error {
    match restore.abandon().await {
        // A new error, as a partial load that was undone changed nothing.
        Ok(()) => anyhow!("{cause:#}\nNothing was restored: any caches that it had created were dropped again."),
        Err(error) => {
            let advice = "They cannot be opened, and running the restore again replaces them.";
            let message = format!("{cause:#}\nThe caches that it had created could not be dropped: {error}\n{advice}");
            Error::new(ErrorKind::Partial, message).into()
        }
    }
}
