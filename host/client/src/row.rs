//! The Rust types that can stand for a cache's rows.

use wasmgrid_model::{Error, Result};
use wasmgrid_record::{AffinityKey, Column, Field, FieldDef, Record, Source, ValueError, ValueRef, cells};

const KEY_COLUMN: &str = "key";
const AFFINITY_COLUMN: &str = "affinity";

/// What a [`Cache`](crate::Cache) can hold: any [`Record`], or a [`Keyed`] one.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a record", note = "put `#[derive(Record)]` on the struct")]
pub trait CacheRow: Sized {
    /// Its columns, in order.
    #[doc(hidden)]
    fn fields() -> Result<Vec<FieldDef<'static>>>;

    /// Reads one from a column per field.
    #[doc(hidden)]
    fn from_columns(columns: &[Column], row: usize) -> Result<Self, ValueError>;

    /// Reads one from a cell per field.
    #[doc(hidden)]
    fn from_cells(cells: &mut cells::Reader<'_>) -> Result<Self, ValueError>;

    /// The value of the field at this position.
    #[doc(hidden)]
    fn cell(&self, at: usize) -> ValueRef<'_>;
}

/// A record that has no key fields of its own, with the [`AffinityKey`] that names and places it.
///
/// Its cache has the key columns `key` and `affinity`, then the record's columns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Keyed<K, A, V> {
    /// Names the row, and picks its partition.
    pub key: AffinityKey<K, A>,
    /// The rest of the row.
    pub value: V,
}

impl<K, A, V> Keyed<K, A, V> {
    /// The row that holds `value` under `key`.
    pub const fn new(key: AffinityKey<K, A>, value: V) -> Self {
        Self { key, value }
    }
}

impl<T: Record> CacheRow for T {
    fn fields() -> Result<Vec<FieldDef<'static>>> {
        Ok(T::FIELDS.to_vec())
    }

    #[inline]
    fn from_columns(columns: &[Column], row: usize) -> Result<Self, ValueError> {
        T::read(columns, row)
    }

    #[inline]
    fn from_cells(cells: &mut cells::Reader<'_>) -> Result<Self, ValueError> {
        T::build(cells)
    }

    #[inline]
    fn cell(&self, at: usize) -> ValueRef<'_> {
        self.value(at)
    }
}

impl<K: Field, A: Field, V: Record> CacheRow for Keyed<K, A, V> {
    fn fields() -> Result<Vec<FieldDef<'static>>> {
        if let Some(marked) = V::FIELDS.iter().find(|field| field.key || field.affinity) {
            return Err(Error::refused(format!(
                "field `{}` is marked as part of a key, but a `Keyed` row takes its key from an `AffinityKey`; remove \
                 the mark, or use the record by itself",
                marked.name
            )));
        }
        let key = FieldDef { ty: K::TYPE, nullable: false, key: true, ..FieldDef::named(KEY_COLUMN) };
        let affinity = FieldDef { name: AFFINITY_COLUMN, ty: A::TYPE, affinity: true, ..key };
        Ok([&[key, affinity], V::FIELDS].concat())
    }

    #[inline]
    fn from_columns(columns: &[Column], row: usize) -> Result<Self, ValueError> {
        let key = AffinityKey::new(read(&columns[0], row, KEY_COLUMN)?, read(&columns[1], row, AFFINITY_COLUMN)?);
        Ok(Self { key, value: V::read(&columns[2..], row)? })
    }

    #[inline]
    fn from_cells(cells: &mut cells::Reader<'_>) -> Result<Self, ValueError> {
        let key = AffinityKey::new(cells.field(0, KEY_COLUMN)?, cells.field(1, AFFINITY_COLUMN)?);
        Ok(Self { key, value: V::build(cells)? })
    }

    #[inline]
    fn cell(&self, at: usize) -> ValueRef<'_> {
        match at {
            0 => self.key.key.as_value(),
            1 => self.key.affinity.as_value(),
            _ => self.value.value(at - 2),
        }
    }
}

fn read<F: Field>(cells: &Column, row: usize, name: &str) -> Result<F, ValueError> {
    F::from_cell(cells, row).ok_or_else(|| ValueError::misread::<F>(name, cells.get(row)))
}
