//! Reads and writes of one row. Its cells are packed straight from the caller's values, with no batch of columns.

use wasmgrid_model::limits::ROW_BYTES_MAX;
use wasmgrid_model::{Change, ChangeKind, ColumnDef, Error, PackedRow, PartitionId, Result, partition_of};
use wasmgrid_net::message::{AsOf, DataRequest, DataResponse, OneGet, Response, unexpected};
use wasmgrid_record::{Batch, Decimal, Key, Type, ValueRef, cells};
use wasmgrid_routing::{Policy, Route};

use crate::UntypedCache;
use crate::untyped::rows_written;

/// Most keys are packed without growing their buffer.
const USUAL_KEY_BYTES: usize = 64;

impl UntypedCache {
    /// The packed cells of these columns of the row with `key`, if there is one.
    pub(crate) async fn get_one<K: Key + ?Sized>(&self, columns: &[u16], key: &K) -> Result<Option<Vec<u8>>> {
        let at = self.place_key(key)?;
        if self.grid.router.as_of() != AsOf::Now {
            return Box::pin(self.get_at_moment(columns, self.keys([key])?)).await;
        }
        let request = |_| OneGet::pack(at, self.definition().id, columns, self.key_cells(key).flatten());
        match self.grid.router.call(Route::Primary(at), Policy::READ, request).await? {
            Response::Data(DataResponse::Row(cells)) => Ok(Some(cells).filter(|cells| !cells.is_empty())),
            _ => Err(unexpected()),
        }
    }

    /// Only the message for many keys can name a moment.
    async fn get_at_moment(&self, columns: &[u16], key: Batch) -> Result<Option<Vec<u8>>> {
        let (rows, mut row) = (self.get_all(key, columns).await?.rows, Vec::new());
        if rows.is_empty() {
            return Ok(None);
        }
        rows.columns.iter().for_each(|column| cells::push(&mut row, column.get(0)));
        Ok(Some(row))
    }

    /// Writes the row that has `cell(n)` in column `columns[n]`. Returns how many rows were written or removed.
    pub(crate) async fn write_one<'a>(
        &self,
        kind: ChangeKind,
        columns: &[u16],
        cell: impl Fn(usize) -> ValueRef<'a>,
    ) -> Result<u64> {
        if self.lacks_key(kind, columns) {
            let rows = self.row_batch(columns, &cell)?;
            return Box::pin(self.write_with_key(kind, columns, rows)).await;
        }
        let at = self.place_row(kind, columns, &cell)?;
        let request = |id| DataRequest::WriteOne { id, row: self.pack(kind, columns, &cell) };
        rows_written(self.grid.router.call(Route::Primary(at), Policy::WRITE, request).await?)
    }

    async fn write_with_key(&self, kind: ChangeKind, columns: &[u16], row: Batch) -> Result<u64> {
        let change = self.change(kind, columns, row).await?;
        self.write_together(change.kind, &change.columns, &change.rows).await
    }

    #[inline]
    pub(crate) fn pack<'a>(
        &self,
        kind: ChangeKind,
        columns: &[u16],
        cell: impl Fn(usize) -> ValueRef<'a>,
    ) -> PackedRow {
        let cells = columns.iter().enumerate().map(|(n, &column)| (column, self.schema().column(column).ty, cell(n)));
        PackedRow::new(self.definition().id, kind, cells)
    }

    pub(crate) async fn delete_one<K: Key + ?Sized>(&self, key: &K) -> Result<bool> {
        self.place_key(key)?;
        Ok(self.write_one(ChangeKind::Delete, &self.schema().key, |at| key.part(at)).await? > 0)
    }

    /// The partition of a key, or why it is none of this cache.
    pub(crate) fn place_key<K: Key + ?Sized>(&self, key: &K) -> Result<PartitionId> {
        self.definition().check_key_shape(key)?;
        if self.key_cells(key).any(|cell| cell.is_none()) {
            self.keys([key])?;
        }
        Ok(self.route(key.part(self.schema().affinity_in_key())))
    }

    /// A key as the cells that its columns would hold.
    pub(crate) fn pack_key<K: Key + ?Sized>(&self, key: &K) -> Result<Vec<u8>> {
        self.place_key(key)?;
        let mut packed = Vec::with_capacity(USUAL_KEY_BYTES);
        self.key_cells(key).flatten().for_each(|value| cells::push(&mut packed, value));
        Ok(packed)
    }

    #[inline]
    pub(crate) fn route(&self, affinity: ValueRef<'_>) -> PartitionId {
        PartitionId::new(self.definition().group, partition_of(affinity, self.partition_count()))
    }

    fn key_cells<'a, K: Key + ?Sized>(&'a self, key: &'a K) -> impl Iterator<Item = Option<ValueRef<'a>>> {
        self.schema().key.iter().enumerate().map(|(part, &at)| fit(key.part(part), self.schema().column(at)))
    }

    /// The partition of a row, or why it cannot be written.
    pub(crate) fn place_row<'a>(
        &self,
        kind: ChangeKind,
        columns: &[u16],
        cell: impl Fn(usize) -> ValueRef<'a>,
    ) -> Result<PartitionId> {
        let schema = self.schema();
        let (mut fits, mut keyed, mut bytes, mut affinity) = (true, 0, 0, ValueRef::Null);
        for (n, &at) in columns.iter().enumerate() {
            let value = cell(n);
            fits &= fit(value, schema.column(at)).is_some();
            keyed += usize::from(schema.key.contains(&at));
            bytes += data_bytes(value);
            if at == schema.affinity {
                affinity = value;
            }
        }
        if !fits || keyed < schema.key.len() || bytes > ROW_BYTES_MAX {
            self.check_row(kind, columns, &cell)?;
        }
        Ok(self.route(affinity))
    }

    /// Finds fault with a row in the same words as with a batch.
    #[cold]
    fn check_row<'a>(&self, kind: ChangeKind, columns: &[u16], cell: &dyn Fn(usize) -> ValueRef<'a>) -> Result<()> {
        let (cache, rows) = (self.definition(), self.row_batch(columns, cell)?);
        Change { cache: cache.id, kind, columns: columns.to_vec(), rows }.check(cache)
    }

    fn row_batch<'a>(&self, columns: &[u16], cell: &dyn Fn(usize) -> ValueRef<'a>) -> Result<Batch> {
        let (cache, mut rows) = (self.definition(), self.schema().batch(columns)?);
        for (n, column) in rows.columns.iter_mut().enumerate() {
            let name = &cache.schema.column(columns[n]).name;
            let place = format_args!("column `{name}` of `{}`", cache.name);
            column.push(cell(n)).map_err(|error| Error::from(error).context(place))?;
        }
        Ok(rows)
    }
}

/// The value as `column` would hold it, unless it cannot.
#[inline]
pub(crate) fn fit<'a>(value: ValueRef<'a>, column: &ColumnDef) -> Option<ValueRef<'a>> {
    let decimal = match (value, column.ty) {
        (ValueRef::Null, _) => return column.nullable.then_some(value),
        (ValueRef::Bool(_), Type::Bool)
        | (ValueRef::Int(_), Type::Int)
        | (ValueRef::Float(_), Type::Float)
        | (ValueRef::Text(_), Type::Text)
        | (ValueRef::Bytes(_), Type::Bytes)
        | (ValueRef::Date(_), Type::Date)
        | (ValueRef::Uuid(_), Type::Uuid)
        | (ValueRef::Timestamp(_), Type::Timestamp) => return Some(value),
        (ValueRef::Decimal(decimal), _) => decimal,
        (ValueRef::Int(whole), _) => whole.into(),
        _ => return None,
    };
    let Type::Decimal { precision, scale } = column.ty else { return None };
    let fits = |scaled: &Decimal| scaled.mantissa().unsigned_abs() < 10u128.pow(precision.into());
    decimal.rescale(scale).filter(fits).map(ValueRef::Decimal)
}

#[inline]
fn data_bytes(value: ValueRef<'_>) -> usize {
    match value {
        ValueRef::Text(text) => text.len(),
        ValueRef::Bytes(bytes) => bytes.len(),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use wasmgrid_record::{Column, Value};

    use super::*;

    #[test]
    fn a_value_fits_a_column_just_as_it_would_in_a_batch() {
        let samples = [
            ("bool", "true"),
            ("int", "99"),
            ("int", "-100"),
            ("float", "1"),
            ("decimal(4,2)", "99.990"),
            ("decimal(38,0)", "7"),
            ("decimal(38,37)", "0.001"),
            ("text", "7"),
            ("bytes", "0x07"),
            ("date", "2020-01-01"),
            ("timestamp", "2020-01-01T00:00:00Z"),
        ];
        let types = samples.map(|(ty, _)| ty.parse::<Type>().unwrap());
        let values = samples.map(|(ty, text)| Value::parse(ty.parse().unwrap(), text).unwrap());
        for (ty, value) in types.into_iter().flat_map(|ty| values.iter().chain([&Value::Null]).map(move |v| (ty, v))) {
            let mut column = Column::new(ty);
            let held = column.push(value.as_ref()).ok().map(|()| column.get(0).to_string());
            assert_eq!(
                fit(value.as_ref(), &ColumnDef::new("c", ty)).map(|cell| cell.to_string()),
                held,
                "{value} in {ty}"
            );
        }
    }
}
