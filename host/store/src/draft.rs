//! A writer's private changes over a snapshot.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use wasmgrid_model::{CacheDef, CacheId, Change, ChangeKind, Error, Result};
use wasmgrid_record::Batch;

use crate::check::{check_rows, key_columns};
use crate::layers::Layers;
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
        if change.kind == ChangeKind::Truncate {
            return Err(Error::refused("a job cannot truncate a cache; delete the rows in its scope"));
        }
        let change = &*self.snapshot.with_expiry(change);
        check_rows(&self.snapshot, change)?;
        self.check_room(self.snapshot.open(cache.id)?.1.growth(&cache.schema, change))?;
        Ok(if change.rows.is_empty() { 0 } else { self.stage(&cache, change, true) })
    }

    /// Refuses changes for which it has no room.
    pub fn check_room_for(&self, changes: &[Change]) -> Result<()> {
        let growth =
            |change: &Change| self.snapshot.open(change.cache).map(|(it, rows)| rows.growth(&it.schema, change));
        self.check_room(changes.iter().map(growth).sum::<Result<_>>()?)
    }

    /// Makes changes that have passed all the checks of [`Draft::write`].
    pub fn write_checked(&mut self, changes: &[Change]) {
        for change in changes {
            if let Ok(cache) = self.snapshot.cache(change.cache).cloned() {
                let change = self.snapshot.with_expiry(change);
                self.stage(&cache, &change, true);
            }
        }
    }

    /// The net effect of its writes: for each cache, its deletes and then its puts.
    pub fn into_changes(self) -> Vec<Change> {
        let mut changes = Vec::new();
        for (id, edits) in self.edits {
            let Ok((cache, Layers { tables, open: true, .. })) = self.snapshot.open_stored(id) else { continue };
            let own = Layers { tables: tables.last().into_iter().cloned().collect(), ..Layers::default() };
            let columns = cache.schema.key.clone();
            changes.push(Change { cache: id, kind: ChangeKind::Delete, columns, rows: edits.deleted });
            let columns: Vec<u16> = edits.columns.into_iter().collect();
            let mut cursor = Cursor::all(cache, &own, columns.clone());
            let mut rows = cursor.batch();
            while cursor.fill(&mut rows, usize::MAX) {}
            changes.push(Change { cache: id, kind: ChangeKind::Put, columns, rows });
        }
        changes.retain(|change| !change.rows.is_empty());
        changes
    }

    /// Makes a change unchecked. The columns that a put leaves out are null, unless it `keeps` them.
    pub(crate) fn stage(&mut self, cache: &CacheDef, change: &Change, keeps: bool) -> u64 {
        let (schema, Change { columns, rows, .. }) = (&cache.schema, change);
        let expired = self.snapshot.in_the_way(change);
        let view = Arc::make_mut(&mut self.snapshot.0);
        let at = view.position(cache.id).expect("the cache came from this snapshot");
        let layers = &mut view.layers[at];
        let edits = self.edits.entry(cache.id).or_insert_with(|| {
            layers.open = false;
            let deleted = Batch::new(schema.key.iter().map(|&at| schema.column(at).ty));
            Edits { columns: schema.key.iter().copied().collect(), deleted, bytes: 0 }
        });
        expired.inspect(|removal| layers.change(schema, removal, &view.budget));
        layers.note_expiries(cache, change);
        let (before, deletes) = (layers.len, !change.kind.adds());
        if deletes || keeps {
            layers.change(schema, change, &view.budget);
        } else {
            layers.write(schema, &view.budget, |writer| writer.replace(columns, rows));
        }
        if !deletes {
            edits.columns.extend(columns);
        } else if layers.len < before {
            let columns = edits.deleted.columns.iter_mut().zip(key_columns(schema, change));
            columns.for_each(|(to, from)| to.extend_from(from, 0..rows.len()));
        }
        if let Some(own) = layers.tables.last().filter(|_| layers.open) {
            let table = own.table.read();
            edits.bytes = table.heap_bytes() + (table.pages.large_bytes + edits.deleted.bytes()) as u64;
        }
        if deletes { before - layers.len } else { rows.len() as u64 }
    }

    fn check_room(&self, more_bytes: usize) -> Result<()> {
        if self.bytes() + more_bytes as u64 > DRAFT_BYTES_MAX {
            return Err(Error::refused(format!(
                "the job has written more than the limit of {} MiB, counting each row whole each time; write fewer \
                 rows per call",
                DRAFT_BYTES_MAX >> 20
            )));
        }
        self.snapshot.0.budget.memory.reservation().grow(more_bytes as u64)
    }
}
