//! What a write must satisfy against the rows that are there, the parent-row rule above all.

use wasmgrid_model::{CacheDef, CacheId, Change, ChangeKind, Error, Result, Schema, SqlState};
use wasmgrid_record::{Batch, Column};

use crate::cell::Keys;
use crate::mutable::PAGES_MAX;
use crate::{Draft, Rows, Snapshot};

/// What a write's rows may take once the columns that it leaves out are added.
const WIDENED_BYTES_MAX: usize = 256 << 20;

/// See [`Partition::check`](crate::Partition::check).
pub(crate) fn check(before: Snapshot, changes: &[Change]) -> Result<u64> {
    changes.iter().try_for_each(|change| check_size(&before, change))?;
    // A put by itself cannot take a parent away, so it need not be tried out.
    if let [change] = changes
        && change.kind.adds()
    {
        check_rows(&before, change)?;
        check_has_parents(&before, change, false)?;
        return Ok(change.rows.len() as u64);
    }
    let (mut draft, mut count) = (Draft::new(before.clone()), 0);
    for change in changes {
        let cache = before.cache(change.cache)?;
        check_rows(draft.snapshot(), change)?;
        count += draft.stage(cache, &keys_only(cache, change), false);
    }
    for change in changes {
        match change.kind {
            ChangeKind::Put | ChangeKind::Insert => check_has_parents(draft.snapshot(), change, true)?,
            ChangeKind::Delete | ChangeKind::Expire | ChangeKind::Evict => {
                check_leaves_no_orphans(draft.snapshot(), change)?
            }
            ChangeKind::Truncate => check_children_have_parents(draft.snapshot(), change.cache)?,
        }
    }
    Ok(count)
}

/// Refuses an insert of an existing key, and a new row without a `not null` column.
pub(crate) fn check_rows(snapshot: &Snapshot, change: &Change) -> Result<()> {
    let (cache, layers) = snapshot.open(change.cache)?;
    let (name, schema) = (&cache.name, &cache.schema);
    let keys = || Keys::within(schema, &change.columns, &change.rows);
    let first = |exists| {
        let (keys, reader) = (keys(), layers.read());
        (0..keys.rows()).find(|&row| reader.find(schema, &keys.key(row)).is_some() == exists)
    };
    if change.kind == ChangeKind::Insert
        && let Some(row) = first(true).or_else(|| first_repeated(&keys()))
    {
        return Err(cache.key_taken(key_columns(schema, change), row));
    }
    if let Some(column) = required_but_left_out(schema, change)
        && let Some(row) = first(false)
    {
        let key = cache.describe_key(key_columns(schema, change), row);
        return Err(Error::refused(format!(
            "the row of `{name}` with {key} is new, so it needs column `{column}`, which cannot be null"
        ))
        .with_state(SqlState::NOT_NULL_VIOLATION));
    }
    Ok(())
}

/// A change's key columns, in the schema's order.
pub(crate) fn key_columns<'a>(schema: &Schema, change: &'a Change) -> impl Iterator<Item = &'a Column> {
    schema.key.iter().map(|&at| change.column(at).expect("a checked change has its key"))
}

/// A change of this kind to the keys of some of another's rows.
pub(crate) fn keys_of(cache: &CacheDef, change: &Change, kind: ChangeKind, picked: &[u32]) -> Change {
    let mut rows = cache.key_batch();
    rows.columns.iter_mut().zip(key_columns(&cache.schema, change)).for_each(|(to, from)| to.gather_from(from, picked));
    Change { cache: cache.id, kind, columns: cache.schema.key.clone(), rows }
}

fn check_size(snapshot: &Snapshot, change: &Change) -> Result<()> {
    let (cache, layers) = snapshot.open(change.cache)?;
    if !change.kind.adds() {
        return Ok(());
    }
    if layers.widened_bytes(&cache.schema, change) > WIDENED_BYTES_MAX {
        return Err(Error::refused(format!(
            "with the columns that it leaves out, the write to `{}` is larger than the limit of {} MiB; send fewer \
             rows at a time",
            cache.name,
            WIDENED_BYTES_MAX >> 20
        )));
    }
    if layers.tables.last().is_some_and(|version| version.pages() >= PAGES_MAX) {
        return Err(Error::refused(format!(
            "this partition of `{}` is as large as one can be; delete rows, or use a cache with more partitions",
            cache.name
        )));
    }
    Ok(())
}

/// The name of a `not null` column that a put or insert does not write.
fn required_but_left_out<'a>(schema: &'a Schema, change: &Change) -> Option<&'a str> {
    if !change.kind.adds() || change.columns.len() == schema.columns.len() {
        return None;
    }
    let mut columns = (0..).zip(&schema.columns);
    columns.find(|(at, column)| !column.nullable && !change.columns.contains(at)).map(|(_, column)| &*column.name)
}

fn first_repeated(keys: &Keys<'_>) -> Option<usize> {
    (0..).zip(keys.last_of_each()).find(|&(row, last)| row != last as usize).map(|(row, _)| row)
}

fn keys_only(cache: &CacheDef, change: &Change) -> Change {
    let rows = Batch { columns: key_columns(&cache.schema, change).cloned().collect() };
    Change { cache: change.cache, kind: change.kind, columns: cache.schema.key.clone(), rows }
}

fn affinities<'a>(cache: &CacheDef, change: &'a Change) -> &'a Column {
    change.column(cache.schema.affinity).expect("a checked change has its key")
}

/// If `applied`, the snapshot has the change and those after it, which may have deleted the row again.
fn check_has_parents(snapshot: &Snapshot, change: &Change, applied: bool) -> Result<()> {
    let (child, rows) = snapshot.open(change.cache)?;
    let Some(parent) = child.parent.filter(|_| !child.allow_orphans) else { return Ok(()) };
    let lacking = snapshot.lacking(parent, affinities(child, change))?;
    if lacking.is_empty() {
        return Ok(());
    }
    let keys = Keys::within(&child.schema, &change.columns, &change.rows);
    let contains = |row: u32| rows.read().find(&child.schema, &keys.key(row as usize)).is_some();
    match lacking.into_iter().find(|&row| !applied || contains(row)) {
        Some(row) => Err(no_parent(child, snapshot.cache(parent)?, change, row as usize)),
        None => Ok(()),
    }
}

fn check_leaves_no_orphans(after: &Snapshot, change: &Change) -> Result<()> {
    let parent = after.cache(change.cache)?;
    let values = affinities(parent, change);
    for child in after.caches().iter().filter(|cache| cache.parent == Some(parent.id) && !cache.allow_orphans) {
        let childless = after.lacking(child.id, values)?;
        let gone = after.lacking(parent.id, values)?;
        if let Some(&row) = gone.iter().find(|row| childless.binary_search(row).is_err()) {
            let (value, name) = (values.get(row as usize).quoted(), &child.name);
            return Err(Error::refused(format!(
                "the last row of `{}` with {} = {value} cannot be deleted while `{name}` has rows with {} = {value}; \
                 delete those first",
                parent.name,
                parent.schema.affinity_column().name,
                child.schema.affinity_column().name,
            ))
            .with_state(SqlState::FOREIGN_KEY_VIOLATION));
        }
    }
    Ok(())
}

/// For a parent that was emptied, and may have been filled again since.
fn check_children_have_parents(after: &Snapshot, parent: CacheId) -> Result<()> {
    for child in after.caches().iter().filter(|cache| cache.parent == Some(parent) && !cache.allow_orphans) {
        let mut cursor = after.scan(child.id, &[child.schema.affinity], Rows::All)?;
        let (mut keys, mut has_more) = (cursor.batch(), true);
        while has_more {
            keys.truncate(0);
            has_more = cursor.fill(&mut keys, usize::MAX);
            if !after.lacking(parent, &keys.columns[0])?.is_empty() {
                let (parent, child) = (&after.cache(parent)?.name, &child.name);
                let message =
                    format!("`{parent}` cannot be emptied while `{child}` has rows that refer to it; empty both");
                return Err(Error::refused(message).with_state(SqlState::FOREIGN_KEY_VIOLATION));
            }
        }
    }
    Ok(())
}

#[cold]
fn no_parent(child: &CacheDef, parent: &CacheDef, change: &Change, row: usize) -> Error {
    let (own, theirs) = (&child.schema.affinity_column().name, &parent.schema.affinity_column().name);
    let (name, parent_name, value) = (&child.name, &parent.name, affinities(child, change).get(row).quoted());
    let otherwise = match likelier_column(child, parent) {
        Some(column) => format!(
            "`{name}` is placed by `{own}`, but `{column}` looks like the column that refers to `{parent_name}`: if \
             so, create `{name}` again with `--affinity {column}`. Otherwise write the parent row first"
        ),
        None => {
            format!("Write the parent row first, or check that `{own}` is the column that refers to `{parent_name}`")
        }
    };
    Error::refused(format!(
        "a row of `{name}` has {own} = {value}, but `{parent_name}` has no row with {theirs} = {value}. {otherwise}; \
         a cache created with `--allow-orphans` takes rows without a parent"
    ))
    .with_state(SqlState::FOREIGN_KEY_VIOLATION)
}

/// A column of the right type whose name is more like the parent's, or its affinity column's, than the one in use.
fn likelier_column<'a>(child: &'a CacheDef, parent: &CacheDef) -> Option<&'a str> {
    let plain = |name: &str| name.to_lowercase().replace(['_', '-', ' '], "");
    let (theirs, parent_name) = (parent.schema.affinity_column(), plain(&parent.name));
    let singular = parent_name.strip_suffix("ies").or(parent_name.strip_suffix('s')).unwrap_or(&parent_name);
    let likeness =
        |name: &str| 2 * u8::from(plain(name).contains(singular)) + u8::from(plain(name) == plain(&theirs.name));
    let candidates = child.schema.columns.iter().filter(|column| column.is_shown() && column.ty == theirs.ty);
    let best = candidates.rev().max_by_key(|column| likeness(&column.name))?;
    (likeness(&best.name) > likeness(&child.schema.affinity_column().name)).then_some(&best.name)
}
