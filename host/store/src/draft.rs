//! A writer's private changes over a snapshot.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use wasmgrid_model::{CacheDef, CacheId, Change, ChangeKind, Error, ErrorKind, Memory, Result, Schema};
use wasmgrid_record::Batch;

use crate::cell::{Keys, row_width};
use crate::segment::RowId;
use crate::snapshot::Layers;
use crate::table::Version;
use crate::{BATCH_BYTES, Cursor, Rows, Snapshot};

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
    /// Room for one whole row.
    row: Batch,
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
        self.check_room(change.rows.len() * row_width(&cache.schema))?;
        if change.kind != ChangeKind::Delete && change.columns.len() < cache.schema.columns.len() {
            if change.rows.len() == 1 && self.amend(&cache, change) {
                return Ok(1);
            }
            self.pull(&cache, change)?;
        }
        Ok(self.stage(&cache, change))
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

    /// Makes a change unchecked. The columns that a put leaves out are null unless the row was pulled first.
    pub(crate) fn stage(&mut self, cache: &CacheDef, change: &Change) -> u64 {
        let schema = &cache.schema;
        let keys = Keys::within(schema, &change.columns, &change.rows);
        let (base, draft, edits, memory) = self.parts(cache);
        let replaced = find_in_base(base, draft, schema, &keys);
        let count = draft.write(memory, |table| {
            replaced.iter().for_each(|&row| table.hide(row));
            if change.kind != ChangeKind::Delete {
                edits.columns.extend(&change.columns);
                table.put(schema, &change.columns, &change.rows);
                return keys.rows();
            }
            let before = table.extent.live;
            table.delete(schema, &keys);
            let removed = replaced.len() + (before - table.extent.live) as usize;
            if removed > 0 {
                let columns = edits.deleted.columns.iter_mut().zip(keys.columns());
                columns.for_each(|(to, from)| to.extend_from(from, 0..keys.rows()));
            }
            removed
        });
        edits.count(draft);
        count as u64
    }

    /// Puts some columns of one row, in one step, if the draft has yet to touch it. Jobs mostly write that way.
    fn amend(&mut self, cache: &CacheDef, change: &Change) -> bool {
        let schema = &cache.schema;
        let (base, draft, edits, memory) = self.parts(cache);
        let keys = Keys::within(schema, &change.columns, &change.rows);
        let [row] = find_in_base(base, draft, schema, &keys)[..] else { return false };
        let old = base.table.read();
        edits.row.truncate(0);
        for (at, out) in (0..).zip(&mut edits.row.columns) {
            match change.column(at) {
                Some(new) => out.extend_from(new, 0..1),
                None => old.segments.gather(at, &[row], out),
            }
        }
        drop(old);
        draft.write(memory, |table| {
            table.hide(row);
            table.put(schema, &schema.all(), &edits.row);
        });
        edits.columns.extend(&change.columns);
        edits.count(draft);
        true
    }

    /// Copies the snapshot's rows with the change's keys into the draft, so that a put can keep their other columns.
    fn pull(&mut self, cache: &CacheDef, change: &Change) -> Result<()> {
        let (schema, all) = (&cache.schema, cache.schema.all());
        let (base, draft, ..) = self.parts(cache);
        let wanted = find_in_base(base, draft, schema, &Keys::within(schema, &change.columns, &change.rows));
        let mut rest = &wanted[..];
        while !rest.is_empty() {
            self.check_room(0)?;
            let (base, draft, edits, memory) = self.parts(cache);
            let (count, rows) = copy_batch(base, schema, rest);
            draft.write(memory, |table| {
                rest[..count].iter().for_each(|&row| table.hide(row));
                table.put(schema, &all, &rows);
            });
            edits.count(draft);
            rest = &rest[count..];
        }
        Ok(())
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
            let row = Batch::new(cache.schema.columns.iter().map(|column| column.ty));
            Edits { columns: cache.schema.key.iter().copied().collect(), deleted, row, bytes: 0 }
        });
        (base, draft.get_or_insert_with(Version::empty), edits, &view.memory)
    }
}

impl Edits {
    fn count(&mut self, draft: &Version) {
        self.bytes = draft.table.read().heap_bytes() + self.deleted.bytes() as u64;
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

/// The snapshot's rows with these keys that the draft has not hidden yet, each once.
fn find_in_base(base: &Version, draft: &Version, schema: &Schema, keys: &Keys<'_>) -> Vec<RowId> {
    let (top, table) = (draft.table.read(), base.table.read());
    let found = (0..keys.rows()).filter_map(|row| table.find(schema, keys.cells(row), base.extent));
    let mut rows: Vec<RowId> = found.filter(|&row| !top.hides(row, draft.extent)).collect();
    rows.sort_unstable();
    rows.dedup();
    rows
}

/// As many of the listed rows as make a batch, whole, and how many that is.
fn copy_batch(version: &Version, schema: &Schema, rows: &[RowId]) -> (usize, Batch) {
    let (table, width, mut bytes) = (version.table.read(), row_width(schema), 0);
    let fills = |&row: &RowId| {
        bytes += width + table.segments.data_bytes(row);
        bytes >= BATCH_BYTES
    };
    let count = rows.iter().position(fills).map_or(rows.len(), |last| last + 1);
    let mut batch = Batch::new(schema.columns.iter().map(|column| column.ty));
    (0..).zip(&mut batch.columns).for_each(|(at, out)| table.segments.gather(at, &rows[..count], out));
    (count, batch)
}

fn first_repeated(keys: &Keys<'_>) -> Option<usize> {
    (0..).zip(keys.last_of_each()).find(|&(row, last)| row != last as usize).map(|(row, _)| row)
}
