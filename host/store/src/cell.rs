//! Cells and keys as the indexes hash and compare them.

use std::hash::{BuildHasher, Hasher};
use std::sync::LazyLock;

use foldhash::quality::RandomState;
use hashbrown::HashTable;
use wasmgrid_model::Schema;
use wasmgrid_model::limits::KEY_COLUMNS_MAX;
use wasmgrid_record::{Batch, Column, Type, ValueRef, Values};

/// Seeded per process, and unrelated to the affinity hash, which all keys of a partition have partly in common.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);

/// A cell that is not null. Cells of one type compare as their values do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cell<'a> {
    Number(i128),
    Bytes(&'a [u8]),
}

/// The key columns of some rows, in key order.
pub(crate) struct Keys<'a> {
    columns: [&'a Column; KEY_COLUMNS_MAX],
    len: usize,
}

impl<'a> Cell<'a> {
    #[inline(always)]
    pub fn of(column: &'a Column, row: usize) -> Self {
        // Most keys are ints, and a branch is cheaper than a jump table.
        if let Values::I64(cells) = column.values() {
            Self::Number(cells[row].into())
        } else {
            Self::other(column, row)
        }
    }

    fn other(column: &'a Column, row: usize) -> Self {
        let span = |offsets: &[u32]| offsets[row] as usize..offsets[row + 1] as usize;
        match column.values() {
            Values::Bool(cells) => Self::Number(cells[row].into()),
            Values::I32(cells) => Self::Number(cells[row].into()),
            Values::I64(cells) => Self::Number(cells[row].into()),
            Values::I128(cells) => Self::Number(cells[row]),
            Values::F64(cells) => Self::Number(float_rank(cells[row]).into()),
            Values::Text { offsets, data } => Self::Bytes(&data.as_bytes()[span(offsets)]),
            Values::Bytes { offsets, data } => Self::Bytes(&data[span(offsets)]),
        }
    }
}

impl<'a> Keys<'a> {
    /// The keys of `rows`, whose columns are at `positions` in the schema and include the whole key.
    pub fn within(schema: &Schema, positions: &[u16], rows: &'a Batch) -> Self {
        let find = |key: &u16| positions.iter().position(|at| at == key).expect("a checked change has its key");
        Self::new(schema.key.iter().map(|key| &rows.columns[find(key)]))
    }

    /// The keys made of these columns, of which there is at least one.
    pub fn new(columns: impl IntoIterator<Item = &'a Column>) -> Self {
        let mut rest = columns.into_iter();
        let mut keys = Self { columns: [rest.next().expect("a key has a column"); KEY_COLUMNS_MAX], len: 1 };
        for column in rest {
            keys.columns[keys.len] = column;
            keys.len += 1;
        }
        keys
    }

    /// How many rows there are.
    pub fn rows(&self) -> usize {
        self.columns[0].len()
    }

    pub fn columns(&self) -> &[&'a Column] {
        &self.columns[..self.len]
    }

    #[inline]
    pub fn cells(&self, row: usize) -> impl Iterator<Item = Cell<'a>> + Clone {
        self.columns().iter().map(move |column| Cell::of(column, row))
    }

    /// The last row with each key, in order.
    pub fn last_of_each(&self) -> Vec<u32> {
        if self.rows() == 1 {
            return vec![0];
        }
        let mut seen = HashTable::<u32>::with_capacity(self.rows());
        let mut last: Vec<u32> = (0..self.rows() as u32).rev().collect();
        last.retain(|&row| {
            let cells = |row: u32| self.cells(row as usize);
            let hashed = hash(cells(row));
            let new = seen.find(hashed, |&other| cells(other).eq(cells(row))).is_none();
            if new {
                seen.insert_unique(hashed, row, |&other| hash(cells(other)));
            }
            new
        });
        last.reverse();
        last
    }

    /// One key as a message shows it, such as `id = 7, name = "x"`.
    pub fn describe(&self, schema: &Schema, row: usize) -> String {
        let part = |(&at, cells): (&u16, &&Column)| format!("{} = {}", schema.column(at).name, cells.get(row).quoted());
        schema.key.iter().zip(self.columns()).map(part).collect::<Vec<_>>().join(", ")
    }
}

#[inline]
pub(crate) fn hash<'a>(cells: impl IntoIterator<Item = Cell<'a>>) -> u64 {
    let mut hasher = HASHER.build_hasher();
    for cell in cells {
        match cell {
            Cell::Number(number) => hasher.write_u128(number as u128),
            Cell::Bytes(bytes) => hasher.write(bytes),
        }
    }
    hasher.finish()
}

/// A column of just this value, if it fits the type.
pub(crate) fn single(ty: Type, value: ValueRef<'_>) -> Result<Column, wasmgrid_record::ValueError> {
    let mut column = Column::with_capacity(ty, 1);
    column.push(value).map(|()| column)
}

/// The bytes of a cell, beside any text or bytes in it.
pub(crate) fn width(ty: Type) -> usize {
    match ty {
        Type::Bool => 1,
        Type::Date | Type::Text | Type::Bytes => 4,
        Type::Decimal { precision, .. } if precision > Type::NARROW_DECIMAL_DIGITS_MAX => 16,
        Type::Int | Type::Float | Type::Timestamp | Type::Decimal { .. } => 8,
    }
}

/// A float's place in IEEE 754's total order, but with the two zeros equal.
fn float_rank(float: f64) -> i64 {
    let magnitude = float.abs().to_bits() as i64;
    if float.is_sign_negative() { -magnitude } else { magnitude }
}
