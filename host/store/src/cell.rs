//! Cells and keys as the indexes hash and compare them.

use std::hash::{BuildHasher, Hasher};
use std::sync::LazyLock;

use foldhash::quality::RandomState;
use hashbrown::HashTable;
use smallvec::SmallVec;
use wasmgrid_model::{Error, Result, Schema};
use wasmgrid_record::{Batch, Column, Date, Decimal, Timestamp, Type, Uuid, ValueRef, Values};

/// Seeded per process, and unrelated to the affinity hash, which all keys of a partition have partly in common.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);

/// A cell that is not null. Cells of one type compare as their values do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cell<'a> {
    Number(i128),
    Bytes(&'a [u8]),
}

/// A [`Cell`] that borrows nothing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Owned {
    Number(i128),
    Bytes(Vec<u8>),
}

/// A key's cells, in [`key_order`].
pub(crate) type Key<'a> = SmallVec<[Cell<'a>; 3]>;

/// The key columns of some rows, in [`key_order`].
pub(crate) struct Keys<'a>(SmallVec<[&'a Column; 4]>);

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

    #[inline]
    fn other(column: &'a Column, row: usize) -> Self {
        let span = |offsets: &[u32]| offsets[row] as usize..offsets[row + 1] as usize;
        match column.values() {
            Values::Bool(cells) => Self::Number(cells[row].into()),
            Values::I32(cells) => Self::Number(cells[row].into()),
            Values::I64(cells) => Self::Number(cells[row].into()),
            Values::I128(cells) => Self::Number(cells[row]),
            Values::F64(cells) => Self::float(cells[row]),
            Values::Text { offsets, data } => Self::Bytes(&data.as_bytes()[span(offsets)]),
            Values::Bytes { offsets, data } => Self::Bytes(&data[span(offsets)]),
        }
    }

    /// A value as a cell of a column of this type, if it fits exactly and is not null.
    #[inline]
    pub fn from_value(ty: Type, value: ValueRef<'a>) -> Result<Self> {
        Ok(match (ty, value) {
            (Type::Int, ValueRef::Int(int)) => Self::Number(int.into()),
            (Type::Text, ValueRef::Text(text)) => Self::Bytes(text.as_bytes()),
            (Type::Bytes, ValueRef::Bytes(bytes)) => Self::Bytes(bytes),
            (Type::Uuid, ValueRef::Uuid(id)) => Self::Number(id.rank()),
            (_, ValueRef::Null) => return Err(Error::refused("rows cannot be looked up by null")),
            _ => {
                let mut column = Column::with_capacity(ty, 1);
                column.push(value)?;
                Self::Number(Cell::of(&column, 0).rank())
            }
        })
    }

    /// The value of a cell of this type, which is not a float.
    #[inline]
    pub fn value(self, ty: Type) -> ValueRef<'a> {
        const CHECKED: &str = "a cell was checked against its type";
        match (self, ty) {
            (Self::Number(int), Type::Bool) => ValueRef::Bool(int != 0),
            (Self::Number(mantissa), Type::Decimal { scale, .. }) => ValueRef::Decimal(Decimal::new(mantissa, scale)),
            (Self::Number(days), Type::Date) => ValueRef::Date(Date::from_days(days as i32).expect(CHECKED)),
            (Self::Number(micros), Type::Timestamp) => {
                ValueRef::Timestamp(Timestamp::from_micros(micros as i64).expect(CHECKED))
            }
            (Self::Number(rank), Type::Uuid) => ValueRef::Uuid(Uuid::from_rank(rank)),
            (Self::Number(int), _) => ValueRef::Int(int as i64),
            (Self::Bytes(bytes), Type::Text) => ValueRef::Text(str::from_utf8(bytes).expect(CHECKED)),
            (Self::Bytes(bytes), _) => ValueRef::Bytes(bytes),
        }
    }

    /// A float's place in IEEE 754's total order, but with the two zeros equal.
    #[inline]
    pub fn float(float: f64) -> Self {
        let magnitude = float.abs().to_bits() as i64;
        Self::Number(if float.is_sign_negative() { -magnitude } else { magnitude }.into())
    }

    /// A number that is never less for a greater cell.
    #[inline]
    pub fn rank(self) -> i128 {
        match self {
            Self::Number(number) => number,
            Self::Bytes(bytes) => leading_word(bytes).into(),
        }
    }

    /// The same in 64 bits, which tell more cells apart, for one that lies between `least` and a cell with which
    /// that shares `shared` bytes.
    #[inline]
    pub fn rank_above(self, least: Self, shared: usize) -> u64 {
        match self {
            Self::Number(number) => (number.abs_diff(least.rank()) >> (8 * 8usize.saturating_sub(shared))) as u64,
            Self::Bytes(bytes) => leading_word(&bytes[shared..]),
        }
    }

    /// How many bytes both start with. For numbers, that is how many of their difference's 16 are zero.
    pub fn shared_bytes(self, other: Self) -> usize {
        match (self, other) {
            (Self::Bytes(a), Self::Bytes(b)) => a.iter().zip(b).take_while(|(a, b)| a == b).count(),
            _ => self.rank().abs_diff(other.rank()).leading_zeros() as usize / 8,
        }
    }

    pub fn owned(self) -> Owned {
        match self {
            Self::Number(number) => Owned::Number(number),
            Self::Bytes(bytes) => Owned::Bytes(bytes.to_vec()),
        }
    }
}

impl Owned {
    #[inline]
    pub fn cell(&self) -> Cell<'_> {
        match self {
            Self::Number(number) => Cell::Number(*number),
            Self::Bytes(bytes) => Cell::Bytes(bytes),
        }
    }

    pub fn heap_bytes(&self) -> usize {
        size_of::<Self>() + if let Self::Bytes(bytes) = self { bytes.capacity() } else { 0 }
    }
}

impl<'a> Keys<'a> {
    /// The keys of `rows`, whose columns are at `positions` in the schema and include the whole key.
    #[inline]
    pub fn within(schema: &Schema, positions: &[u16], rows: &'a Batch) -> Self {
        Self::among(schema, positions, |at| &rows.columns[at])
    }

    /// The same, for columns that are not in a batch.
    #[inline]
    pub fn among(schema: &Schema, positions: &[u16], column: impl Fn(usize) -> &'a Column) -> Self {
        let find = |key: u16| positions.iter().position(|&at| at == key).expect("checked rows have their key");
        Self(key_order(schema).map(|key| column(find(key))).collect())
    }

    /// How many rows there are.
    pub fn rows(&self) -> usize {
        self.0[0].len()
    }

    pub fn columns(&self) -> &[&'a Column] {
        &self.0
    }

    #[inline]
    pub fn cells(&self, row: usize) -> impl Iterator<Item = Cell<'a>> + Clone {
        self.0.iter().map(move |column| Cell::of(column, row))
    }

    #[inline]
    pub fn key(&self, row: usize) -> Key<'a> {
        let mut key = Key::new();
        self.cells(row).for_each(|cell| key.push(cell));
        key
    }

    /// The last row with each key, in order.
    pub fn last_of_each(&self) -> SmallVec<[u32; 4]> {
        if self.rows() == 1 {
            return SmallVec::from_slice(&[0]);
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
        last.into()
    }
}

/// The key's columns as sealed rows are sorted by them: the affinity column first.
#[inline]
pub(crate) fn key_order(schema: &Schema) -> impl Iterator<Item = u16> + Clone {
    std::iter::once(schema.affinity).chain(schema.key.iter().copied().filter(|&at| at != schema.affinity))
}

#[inline]
pub(crate) fn hash<'a>(cells: impl IntoIterator<Item = Cell<'a>>) -> u64 {
    hash_with(HASHER.build_hasher(), cells)
}

#[inline]
pub(crate) fn hash_with<'a>(mut hasher: impl Hasher, cells: impl IntoIterator<Item = Cell<'a>>) -> u64 {
    for cell in cells {
        match cell {
            Cell::Number(number) => hasher.write_u128(number as u128),
            Cell::Bytes(bytes) => hasher.write(bytes),
        }
    }
    hasher.finish()
}

/// The offsets and data of a column of text or bytes.
#[inline]
pub(crate) fn spans(column: &Column) -> Option<(&[u32], &[u8])> {
    match column.values() {
        Values::Text { offsets, data } => Some((offsets, data.as_bytes())),
        Values::Bytes { offsets, data } => Some((offsets, data)),
        _ => None,
    }
}

/// One of some bits, lowest first, which are clear past their end.
#[inline]
pub(crate) fn bit(bits: &[u8], at: usize) -> bool {
    bits.get(at / 8).is_some_and(|byte| byte >> (at % 8) & 1 == 1)
}

/// Whether a column, which has cells, has only nulls.
#[inline]
pub(crate) fn is_all_null(column: &Column) -> bool {
    column.is_null(0) && count_bits(column.nulls()) == column.len()
}

pub(crate) fn count_bits(bits: &[u8]) -> usize {
    let (words, rest) = bits.as_chunks();
    let ones = words.iter().map(|&word| u64::from_le_bytes(word).count_ones());
    ones.chain(rest.iter().map(|byte| byte.count_ones())).sum::<u32>() as usize
}

/// The bytes of a cell, beside any text or bytes in it.
#[inline]
pub(crate) fn width(ty: Type) -> usize {
    match ty {
        Type::Bool => 1,
        Type::Date | Type::Text | Type::Bytes => 4,
        Type::Decimal { precision, .. } if precision > Type::NARROW_DECIMAL_DIGITS_MAX => 16,
        Type::Uuid => 16,
        Type::Int | Type::Float | Type::Timestamp | Type::Decimal { .. } => 8,
    }
}

/// The first eight bytes, as a number that sorts as they do.
#[inline]
fn leading_word(bytes: &[u8]) -> u64 {
    match bytes.first_chunk() {
        Some(&word) => u64::from_be_bytes(word),
        None => bytes.iter().zip((0..8).rev()).fold(0, |word, (&byte, at)| word | u64::from(byte) << (8 * at)),
    }
}
