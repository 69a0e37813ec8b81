//! A writer's private changes over a snapshot.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use wasmgrid_model::{CacheDef, CacheId, Change, ChangeKind, Error, ErrorKind, Memory, Result, Schema};
use wasmgrid_record::Batch;

use crate::cell::Keys;
use crate::snapshot::Layers;
use crate::table::Version;
use crate::{Cursor, Rows, Snapshot};

/// The memory that a draft may take: every version of every row that it wrote, whole.
const DRAFT_BYTES_MAX: u64 = 256 << 20;

/// A writer's changes, which its own reads see and no one else's do.
///
/// A cursor or snapshot taken from it sees the writes made until then, so a job that writes each row it scans
/// meets each row once.
pub struct Draft {
    snapshot: Snapshot,
    edits: BTreeMap<CacheId, Edits>,
}

/// What a draft must remember about one cache, beside its rows.
struct Edits {
    /// The columns that any put named.
    columns: BTreeSet<u16>,
    /// The keys of the rows deleted.
    deleted: Batch,
    /// Room for the rows of a put, with the cells that they keep.
    scratch: Batch,
    /// The memory of its table and of those keys.
    bytes: u64,
}

impl Draft {
    /// A draft with no changes, over a snapshot of a partition.
    pub fn new(snapshot: Snapshot) -> Self {
        Self { snapshot, edits: BTreeMap::new() }
    }

    /// The partition with the changes so far. Clone it to keep it as it is now.
    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    /// [`Snapshot::get`], with the changes so far.
    pub fn get(&self, cache: CacheId, keys: &Batch, key_row: usize, columns: &[u16], out: &mut Batch) -> Result<bool> {
        self.snapshot.get(cache, keys, key_row, columns, out)
    }

    /// [`Snapshot::scan`], with the changes so far.
    pub fn scan(&self, cache: CacheId, columns: &[u16], rows: Rows) -> Result<Cursor> {
        self.snapshot.scan(cache, columns, rows)
    }

    /// The memory that it takes, which also counts against the partition's budget.
    pub fn bytes(&self) -> u64 {
        self.edits.values().map(|edits| edits.bytes).sum()
    }

    /// Puts, inserts or deletes rows, all or none, and returns how many it wrote or removed.
    ///
    /// It refuses what [`Change::check`] does, an insert of an existing key, and a new row without a `not null`
    /// column. Whether child rows have parents is left to the commit.
    pub fn write(&mut self, change: &Change) -> Result<u64> {
        let cache = self.snapshot.cache(change.cache)?.clone();
        change.check(&cache)?;
        self.check_rows(&cache, change)?;
        self.check_room(self.snapshot.open(cache.id)?.1.growth(&cache.schema, change))?;
        Ok(self.stage(&cache, change, true))
    }

    /// The net effect of its writes: for each cache, its deletes and then its puts.
    pub fn into_changes(self) -> Vec<Change> {
        let mut changes = Vec::new();
        for (id, edits) in self.edits {
            let Ok((cache, Layers { draft: Some(draft), .. })) = self.snapshot.open(id) else { continue };
            let columns = cache.schema.key.clone();
            changes.push(Change { cache: id, kind: ChangeKind::Delete, columns, rows: edits.deleted });
            let columns: Vec<u16> = edits.columns.into_iter().collect();
            let mut cursor = Cursor::since(cache, draft, 0, columns.clone());
            let mut rows = cursor.batch();
            while cursor.fill(&mut rows, usize::MAX) {}
            changes.push(Change { cache: id, kind: ChangeKind::Put, columns, rows });
        }
        changes.retain(|change| !change.rows.is_empty());
        changes
    }

    /// Refuses an insert of an existing key, and a new row without a `not null` column.
    pub(crate) fn check_rows(&self, cache: &CacheDef, change: &Change) -> Result<()> {
        let (name, schema, layers) = (&cache.name, &cache.schema, self.snapshot.open(cache.id)?.1);
        let keys = Keys::within(schema, &change.columns, &change.rows);
        let first = |exists| (0..keys.rows()).find(|&row| layers.contains(schema, &keys, row) == exists);
        if change.kind == ChangeKind::Insert
            && let Some(row) = first(true).or_else(|| first_repeated(&keys))
        {
            let key = keys.describe(schema, row);
            let message = format!("`{name}` already has a row with {key}; use put to replace it");
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        if let Some(column) = required_but_left_out(schema, change)
            && let Some(row) = first(false)
        {
            let key = keys.describe(schema, row);
            return Err(Error::refused(format!(
                "the row of `{name}` with {key} is new, so it needs column `{column}`, which cannot be null"
            )));
        }
        Ok(())
    }

    /// Makes a change unchecked. The columns that a put leaves out are null, unless it `keeps` them.
    pub(crate) fn stage(&mut self, cache: &CacheDef, change: &Change, keeps: bool) -> u64 {
        let (schema, Change { columns, rows, .. }) = (&cache.schema, change);
        let keys = Keys::within(schema, columns, rows);
        let (base, draft, edits, memory) = self.parts(cache);
        let count = draft.write(memory, |table| {
            let (before, beneath) = (table.extent, base.table.read());
            if change.kind != ChangeKind::Delete && keeps {
                edits.columns.extend(columns);
                table.put(schema, columns, rows, Some((&beneath, base.extent)), &mut edits.scratch);
                return keys.rows();
            }
            let replaced = (0..keys.rows()).filter_map(|row| beneath.find(schema, keys.cells(row), base.extent));
            replaced.for_each(|row| table.hide(row));
            if change.kind != ChangeKind::Delete {
                table.replace(schema, columns, rows);
                return keys.rows();
            }
            table.delete(schema, &keys);
            let removed = (table.extent.hidden - before.hidden + before.live - table.extent.live) as usize;
            if removed > 0 {
                let columns = edits.deleted.columns.iter_mut().zip(keys.columns());
                columns.for_each(|(to, from)| to.extend_from(from, 0..keys.rows()));
            }
            removed
        });
        edits.bytes = draft.table.read().heap_bytes() + (edits.deleted.bytes() + edits.scratch.bytes()) as u64;
        count as u64
    }

    fn check_room(&self, more_bytes: usize) -> Result<()> {
        if self.bytes() + more_bytes as u64 > DRAFT_BYTES_MAX {
            return Err(Error::refused(format!(
                "the job has written more than the limit of {} MiB, counting each row whole each time; write fewer \
                 rows per call",
                DRAFT_BYTES_MAX >> 20
            )));
        }
        self.snapshot.0.memory.reservation().grow(more_bytes as u64)
    }

    fn parts(&mut self, cache: &CacheDef) -> (&Version, &mut Version, &mut Edits, &Memory) {
        let view = Arc::make_mut(&mut self.snapshot.0);
        let at = view.position(cache.id).expect("the cache came from this snapshot");
        let Layers { base, draft } = &mut view.layers[at];
        let edits = self.edits.entry(cache.id).or_insert_with(|| {
            let deleted = Batch::new(cache.schema.key.iter().map(|&at| cache.schema.column(at).ty));
            Edits { columns: cache.schema.key.iter().copied().collect(), deleted, scratch: Batch::new([]), bytes: 0 }
        });
        (base, draft.get_or_insert_with(Version::empty), edits, &view.memory)
    }
}

/// The name of a `not null` column that a put or insert does not write.
pub(crate) fn required_but_left_out<'a>(schema: &'a Schema, change: &Change) -> Option<&'a str> {
    if change.kind == ChangeKind::Delete || change.columns.len() == schema.columns.len() {
        return None;
    }
    let mut columns = (0..).zip(&schema.columns);
    columns.find(|(at, column)| !column.nullable && !change.columns.contains(at)).map(|(_, column)| &*column.name)
}

fn first_repeated(keys: &Keys<'_>) -> Option<usize> {
    (0..).zip(keys.last_of_each()).find(|&(row, last)| row != last as usize).map(|(row, _)| row)
}
