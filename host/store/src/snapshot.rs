//! A partition as it was at one moment.

use std::sync::Arc;

use wasmgrid_model::{CacheDef, CacheId, Change, ChangeKind, Error, Memory, Result, Schema};
use wasmgrid_record::{Batch, Column};

use crate::cell::{Cell, Keys};
use crate::segment::{NONE, RowId, is_all_null};
use crate::table::{Extent, Table, Version};
use crate::{Cursor, Rows};

/// All caches of a partition at one moment. It holds whatever is written, compacted or dropped afterwards.
#[derive(Clone)]
pub struct Snapshot(pub(crate) Arc<View>);

#[derive(Clone)]
pub(crate) struct View {
    /// In order of id.
    pub caches: Vec<Arc<CacheDef>>,
    /// The rows of each.
    pub layers: Vec<Layers>,
    pub memory: Memory,
}

/// A cache's rows. Whoever locks both tables locks the draft first.
#[derive(Clone)]
pub(crate) struct Layers {
    pub base: Version,
    pub draft: Option<Version>,
}

impl Snapshot {
    /// The group's caches at that moment, parents before their children.
    pub fn caches(&self) -> &[Arc<CacheDef>] {
        &self.0.caches
    }

    /// One of those caches.
    pub fn cache(&self, cache: CacheId) -> Result<&Arc<CacheDef>> {
        Ok(self.open(cache)?.0)
    }

    /// How many rows a cache has; 0 if it is not there.
    pub fn len(&self, cache: CacheId) -> u64 {
        self.0.position(cache).map_or(0, |at| self.0.layers[at].len())
    }

    /// Appends to `out` these columns of the row whose key is row `key_row` of `keys`, and says whether there is one.
    /// `keys` has the key's columns, in key order.
    pub fn get(&self, cache: CacheId, keys: &Batch, key_row: usize, columns: &[u16], out: &mut Batch) -> Result<bool> {
        let (cache, layers) = self.open(cache)?;
        let schema = &cache.schema;
        if !has_types(schema, &schema.key, keys) || key_row >= keys.len() {
            return Err(Error::refused(format!("that is not a key of `{}`", cache.name)));
        }
        if !has_types(schema, columns, out) {
            return Err(Error::refused(format!("those are not columns of `{}`", cache.name)));
        }
        let key = keys.columns.iter().map(|column| Cell::of(column, key_row));
        let copy = |table: &Table, row| {
            columns.iter().zip(&mut out.columns).for_each(|(&at, out)| table.segments.gather(at, &[row], out));
        };
        Ok(layers.find(schema, key, copy).is_some())
    }

    /// Starts reading these columns of some rows, in no order.
    pub fn scan(&self, cache: CacheId, columns: &[u16], rows: Rows) -> Result<Cursor> {
        let (cache, layers) = self.open(cache)?;
        Cursor::new(cache, layers, columns, &rows)
    }

    /// About how many rows a scan of `rows` would look at, to be weighed against [`Snapshot::len`].
    /// It is small for a narrow range of a column whose index is built.
    pub fn rows_examined(&self, cache: CacheId, rows: Rows) -> Result<u64> {
        Ok(self.scan(cache, &[], rows)?.rows_examined())
    }

    /// The positions in `values` of those that no row of the cache has as its affinity key. Nulls are passed over.
    pub fn lacking(&self, cache: CacheId, values: &Column) -> Result<Vec<u32>> {
        let (cache, layers) = self.open(cache)?;
        if values.ty() != cache.schema.affinity_column().ty {
            return Err(Error::refused(format!("`{}` is not placed by a {} column", cache.name, values.ty())));
        }
        Ok(layers.lacking(&cache.schema, values))
    }

    /// All rows of all caches as puts, a batch each, parents before their children. A batch leaves out the columns
    /// in which it has only nulls.
    pub fn changes(&self) -> impl Iterator<Item = Change> + Send + 'static + use<> {
        let view = self.0.clone();
        (0..view.caches.len()).flat_map(move |at| {
            let (cache, columns) = (view.caches[at].id, view.layers[at].used_columns(&view.caches[at].schema));
            let batches = Cursor::all(&view.caches[at], &view.layers[at], columns.clone()).batches();
            batches.map(move |rows| {
                let filled = columns.iter().copied().zip(rows.columns).filter(|(_, cells)| !is_all_null(cells));
                let (columns, cells) = filled.unzip();
                Change { cache, kind: ChangeKind::Put, columns, rows: Batch { columns: cells } }
            })
        })
    }

    #[inline]
    pub(crate) fn open(&self, cache: CacheId) -> Result<(&Arc<CacheDef>, &Layers)> {
        let at = self.0.position(cache).ok_or_else(|| {
            Error::not_found("the cache was dropped, or was created after this read began; open it again")
        })?;
        Ok((&self.0.caches[at], &self.0.layers[at]))
    }
}

impl View {
    #[inline]
    pub fn position(&self, cache: CacheId) -> Option<usize> {
        self.caches.binary_search_by_key(&cache, |cache| cache.id).ok()
    }
}

impl Layers {
    pub fn len(&self) -> u64 {
        let (live, hidden) = self.draft.as_ref().map_or((0, 0), |draft| (draft.extent.live, draft.extent.hidden));
        u64::from(self.base.extent.live - hidden) + u64::from(live)
    }

    /// Calls `read` with the row that has this key, if there is one.
    #[inline]
    pub fn find<'a, T>(
        &self,
        schema: &Schema,
        key: impl Iterator<Item = Cell<'a>> + Clone,
        read: impl FnOnce(&Table, RowId) -> T,
    ) -> Option<T> {
        let draft = self.draft.as_ref().map(|draft| (draft.table.read(), draft.extent));
        if let Some((table, extent)) = &draft
            && let Some(row) = table.find(schema, key.clone(), *extent)
        {
            return Some(read(table, row));
        }
        let base = self.base.table.read();
        let row = base.find(schema, key, self.base.extent)?;
        (!draft.is_some_and(|(table, extent)| table.hides(row, extent))).then(|| read(&base, row))
    }

    pub fn contains(&self, schema: &Schema, keys: &Keys<'_>, row: usize) -> bool {
        self.find(schema, keys.cells(row), |_, _| ()).is_some()
    }

    /// See [`Snapshot::lacking`].
    pub fn lacking(&self, schema: &Schema, values: &Column) -> Vec<u32> {
        const ROWS_PER_LOCK: usize = 8192;
        let (mut lacking, mut last) = (Vec::new(), None);
        for start in (0..values.len()).step_by(ROWS_PER_LOCK) {
            let draft = self.draft.as_ref().map(|draft| (draft.table.read(), draft.extent));
            let base = self.base.table.read();
            let has = |value| match &draft {
                None => has_member(&base, schema, value, self.base.extent, 0, |_| false),
                Some((top, extent)) => {
                    has_member(top, schema, value, *extent, 0, |_| false)
                        || has_member(&base, schema, value, self.base.extent, extent.hidden, |row| {
                            top.hides(row, *extent)
                        })
                }
            };
            for row in (start..values.len().min(start + ROWS_PER_LOCK)).filter(|&row| !values.is_null(row)) {
                // A parent's children tend to come together.
                let value = Cell::of(values, row);
                let found = match last {
                    Some((before, found)) if before == value => found,
                    _ => last.insert((value, has(value))).1,
                };
                if !found {
                    lacking.push(row as u32);
                }
            }
        }
        lacking
    }
}

/// Whether a row with this affinity key was alive at `extent`, beside the `hidden` rows that `hides` picks out.
#[inline]
fn has_member(
    table: &Table,
    schema: &Schema,
    affinity: Cell<'_>,
    extent: Extent,
    hidden: u32,
    hides: impl Fn(RowId) -> bool,
) -> bool {
    // Today's count settles it, unless what was appended, killed or hidden could account for all of it.
    let (members, now) = (table.members(schema, affinity), table.extent);
    if members > hidden.saturating_add(now.end - extent.end) {
        return true;
    }
    if members == 0 && now.deletes == extent.deletes {
        return false;
    }
    let mut at = table.first_member(schema, affinity);
    while at != NONE {
        if table.next_member(schema, &mut at, extent).is_some_and(|row| !hides(row)) {
            return true;
        }
    }
    false
}

#[inline]
fn has_types(schema: &Schema, positions: &[u16], batch: &Batch) -> bool {
    let wanted = positions.iter().map(|&at| schema.columns.get(usize::from(at)).map(|column| column.ty));
    wanted.eq(batch.columns.iter().map(|column| Some(column.ty())))
}
