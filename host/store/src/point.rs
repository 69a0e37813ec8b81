//! Reading rows by their keys.

use wasmgrid_model::{CacheDef, CacheId, Change, Error, Result, Schema};
use wasmgrid_record::{Batch, ValueRef, cells};

use crate::cell::{Cell, Key, Keys};
use crate::{BATCH_BYTES, DAWN, NEVER, Snapshot};

impl Snapshot {
    /// Appends to `out` these columns of the row whose key is row `key_row` of `keys`, and says whether there is one.
    /// `keys` has the key's columns, in key order.
    pub fn get(&self, cache: CacheId, keys: &Batch, key_row: usize, columns: &[u16], out: &mut Batch) -> Result<bool> {
        let mut found = false;
        self.get_each(cache, keys, &[key_row.try_into().unwrap_or(u32::MAX)], columns, out, |is| found = is)?;
        Ok(found)
    }

    /// [`Snapshot::get`] with the key and the row packed as [`cells`] packs them. The key need not be trusted.
    pub fn get_cells(&self, cache: CacheId, key: &[u8], columns: &[u16], out: &mut Vec<u8>) -> Result<bool> {
        Ok(self.get_cells_unless_due(cache, key, columns, out, || DAWN)? == Some(true))
    }

    /// The same, but it gives no answer about a row that expires after its own time and by `now`.
    #[inline]
    pub fn get_cells_unless_due(
        &self,
        cache: CacheId,
        key: &[u8],
        columns: &[u16],
        out: &mut Vec<u8>,
        now: impl FnOnce() -> i64,
    ) -> Result<Option<bool>> {
        let (cache, layers) = self.open_stored(cache)?;
        let (schema, mut values, mut key) = (&cache.schema, cells::Reader::new(key), Key::new());
        for &at in &schema.key {
            let (column, value) = (schema.column(at), values.next().ok_or_else(|| not_a_key(cache))??);
            let cell = Cell::from_value(column.ty, value)
                .map_err(|error| error.context(format_args!("column `{}` of `{}`", column.name, cache.name)))?;
            key.insert(if at == schema.affinity { 0 } else { key.len() }, cell);
        }
        if values.next().is_some() {
            return Err(not_a_key(cache));
        }
        // A large cell that is listed a thousand times would fill the node.
        schema.check_positions(columns).map_err(|_| not_its_columns(cache, columns))?;
        let reader = layers.read();
        let Some(place) = reader.find_where(schema, &key, columns, |_| true) else { return Ok(Some(false)) };
        match cache.expire_column.map_or(NEVER, |column| place.expiry(column)) {
            NEVER => {}
            expiry if expiry <= self.time() => return Ok(Some(false)),
            expiry if expiry <= now() => return Ok(None),
            _ => {}
        }
        layers.note_read(&key);
        for &at in columns {
            place.with_value(at, |value| cells::push(out, value));
        }
        Ok(Some(true))
    }

    /// Appends as [`cells`] all columns of the row that has the key of one of some checked `rows`, whose columns are at
    /// `positions`, and says whether there is one. A dropped column is null.
    #[inline]
    pub fn whole_row(&self, cache: CacheId, positions: &[u16], rows: &Batch, row: usize, out: &mut Vec<u8>) -> bool {
        let Some(at) = self.0.position(cache) else { return false };
        let (schema, reader) = (&self.0.caches[at].schema, self.0.layers[at].read());
        let Some(place) = reader.find(schema, &Keys::within(schema, positions, rows).key(row)) else { return false };
        for (at, column) in (0..).zip(&schema.columns) {
            if column.is_dropped() {
                cells::push(out, ValueRef::Null);
            } else {
                place.with_value(at, |value| cells::push(out, value));
            }
        }
        true
    }

    /// [`Snapshot::get`] for each of `key_rows` in turn. It stops once it has appended four times [`BATCH_BYTES`],
    /// and the result then covers only the first of them.
    pub fn get_many(
        &self,
        cache: CacheId,
        keys: &Batch,
        key_rows: &[u32],
        columns: &[u16],
        out: &mut Batch,
    ) -> Result<Vec<bool>> {
        let mut found = Vec::with_capacity(key_rows.len());
        self.get_each(cache, keys, key_rows, columns, out, |is| found.push(is))?;
        Ok(found)
    }

    /// The rows of a checked change whose keys have no row.
    pub fn absent(&self, change: &Change) -> Result<Vec<u32>> {
        let (cache, layers) = self.open(change.cache)?;
        let (keys, reader) = (Keys::within(&cache.schema, &change.columns, &change.rows), layers.read());
        Ok((0..keys.rows() as u32)
            .filter(|&row| reader.find(&cache.schema, &keys.key(row as usize)).is_none())
            .collect())
    }

    #[inline]
    fn get_each(
        &self,
        cache: CacheId,
        keys: &Batch,
        key_rows: &[u32],
        columns: &[u16],
        out: &mut Batch,
        mut found: impl FnMut(bool),
    ) -> Result<()> {
        const KEYS_PER_LOCK: usize = 1024;
        let (cache, layers) = self.open(cache)?;
        let schema = &cache.schema;
        if !has_types(schema, &schema.key, keys) || key_rows.iter().any(|&row| row as usize >= keys.len()) {
            return Err(not_a_key(cache));
        }
        if !has_types(schema, columns, out) {
            return Err(not_its_columns(cache, columns));
        }
        let keys = Keys::within(schema, &schema.key, keys);
        let bytes_max = (key_rows.len() > 1).then(|| out.bytes() + 4 * BATCH_BYTES);
        for key_rows in key_rows.chunks(KEYS_PER_LOCK) {
            let reader = layers.read();
            for &row in key_rows {
                let key = keys.key(row as usize);
                let place = reader.find_where(schema, &key, columns, |_| true);
                if let Some(place) = place {
                    layers.note_read(&key);
                    for (&at, out) in columns.iter().zip(&mut out.columns) {
                        place.with_value(at, |value| out.push(value))?;
                    }
                }
                found(place.is_some());
                if bytes_max.is_some_and(|most| out.bytes() > most) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}

#[inline]
fn has_types(schema: &Schema, positions: &[u16], batch: &Batch) -> bool {
    let wanted =
        positions.iter().map(|&at| schema.columns.get(usize::from(at)).filter(|it| !it.is_dropped()).map(|it| it.ty));
    wanted.eq(batch.columns.iter().map(|column| Some(column.ty())))
}

#[cold]
fn not_a_key(cache: &CacheDef) -> Error {
    Error::refused(format!("that is not a key of `{}`", cache.name))
}

#[cold]
fn not_its_columns(cache: &CacheDef, columns: &[u16]) -> Error {
    let was_dropped = |&at: &usize| cache.schema.columns.get(at).is_some_and(|column| column.is_dropped());
    if let Some(at) = columns.iter().map(|&at| usize::from(at)).find(was_dropped) {
        return cache.schema.no_column_at(at);
    }
    Error::refused(format!("those are not columns of `{}`", cache.name))
}
