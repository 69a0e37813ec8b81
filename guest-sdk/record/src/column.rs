//! A typed vector of cells.

use std::ops::Range;

use crate::decimal::POWERS_OF_TEN;
use crate::{Date, Decimal, Timestamp, Type, Uuid, ValueError, ValueRef};

/// A typed vector of cells, laid out as Arrow lays out its values.
///
/// One that was deserialized must pass [`Column::check`] before it is read.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[cfg_attr(feature = "rkyv", derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize))]
pub struct Column {
    ty: Type,
    nulls: Vec<u8>,
    values: Values,
}

/// A column's cells. A null cell holds zero or is empty.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[cfg_attr(feature = "rkyv", derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize))]
pub enum Values {
    /// `bool`.
    Bool(Vec<bool>),
    /// `date`, in days.
    I32(Vec<i32>),
    /// `int`, `timestamp` in microseconds, and the mantissas of decimals of up to 18 digits.
    I64(Vec<i64>),
    /// The mantissas of wider decimals, and the [`Uuid::rank`] of `uuid`s.
    I128(Vec<i128>),
    /// `float`.
    F64(Vec<f64>),
    /// `text`.
    Text {
        /// Cell `i` is `data[offsets[i]..offsets[i + 1]]`. The first is 0.
        offsets: Vec<u32>,
        /// The cells, end to end.
        data: String,
    },
    /// `bytes`.
    Bytes {
        /// As for text.
        offsets: Vec<u32>,
        /// The cells, end to end.
        data: Vec<u8>,
    },
}

/// Arrow's offsets are `i32`.
const DATA_BYTES_MAX: usize = i32::MAX as usize;

impl Column {
    /// An empty column.
    pub fn new(ty: Type) -> Self {
        Self::with_capacity(ty, 0)
    }

    /// An empty column with room for `rows` cells.
    pub fn with_capacity(ty: Type, rows: usize) -> Self {
        let offsets = || {
            let mut offsets = Vec::with_capacity(rows.max(1) + 1);
            offsets.push(0);
            offsets
        };
        let values = match ty {
            Type::Bool => Values::Bool(Vec::with_capacity(rows)),
            Type::Date => Values::I32(Vec::with_capacity(rows)),
            Type::Decimal { precision, .. } if precision > Type::NARROW_DECIMAL_DIGITS_MAX => {
                Values::I128(Vec::with_capacity(rows))
            }
            Type::Int | Type::Timestamp | Type::Decimal { .. } => Values::I64(Vec::with_capacity(rows)),
            Type::Uuid => Values::I128(Vec::with_capacity(rows)),
            Type::Float => Values::F64(Vec::with_capacity(rows)),
            Type::Text => Values::Text { offsets: offsets(), data: String::new() },
            Type::Bytes => Values::Bytes { offsets: offsets(), data: Vec::new() },
        };
        Self { ty, nulls: Vec::new(), values }
    }

    /// A column of these cells, unchecked: call [`Column::check`] unless they came from a column of this type.
    pub fn from_parts(ty: Type, values: Values, nulls: Vec<u8>) -> Self {
        Self { ty, nulls, values }
    }

    /// The cells and the null bits.
    pub fn into_parts(self) -> (Values, Vec<u8>) {
        (self.values, self.nulls)
    }

    /// The column's type.
    #[inline]
    pub fn ty(&self) -> Type {
        self.ty
    }

    /// The cells.
    #[inline]
    pub fn values(&self) -> &Values {
        &self.values
    }

    /// A set bit for each null cell, lowest bit first. It may end early: the cells past it are not null.
    #[inline]
    pub fn nulls(&self) -> &[u8] {
        &self.nulls
    }

    /// How many cells it has.
    #[inline]
    pub fn len(&self) -> usize {
        match &self.values {
            Values::Bool(v) => v.len(),
            Values::I32(v) => v.len(),
            Values::I64(v) => v.len(),
            Values::I128(v) => v.len(),
            Values::F64(v) => v.len(),
            Values::Text { offsets, .. } | Values::Bytes { offsets, .. } => offsets.len().saturating_sub(1),
        }
    }

    /// Whether it has no cells.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes that its cells take.
    pub fn bytes(&self) -> usize {
        self.nulls.len()
            + match &self.values {
                Values::Bool(v) => size_of_val(&v[..]),
                Values::I32(v) => size_of_val(&v[..]),
                Values::I64(v) => size_of_val(&v[..]),
                Values::I128(v) => size_of_val(&v[..]),
                Values::F64(v) => size_of_val(&v[..]),
                Values::Text { offsets, data } => size_of_val(&offsets[..]) + data.len(),
                Values::Bytes { offsets, data } => size_of_val(&offsets[..]) + data.len(),
            }
    }

    /// The bytes of text or `bytes` in a run of cells; 0 for the other types.
    #[inline]
    pub fn data_bytes(&self, rows: Range<usize>) -> usize {
        match &self.values {
            Values::Text { offsets, .. } | Values::Bytes { offsets, .. } => {
                (offsets[rows.end] - offsets[rows.start]) as usize
            }
            _ => 0,
        }
    }

    /// The memory that it holds, spare room included.
    #[inline]
    pub fn heap_bytes(&self) -> usize {
        self.nulls.capacity()
            + match &self.values {
                Values::Bool(v) => v.capacity(),
                Values::I32(v) => v.capacity() * size_of::<i32>(),
                Values::I64(v) => v.capacity() * size_of::<i64>(),
                Values::I128(v) => v.capacity() * size_of::<i128>(),
                Values::F64(v) => v.capacity() * size_of::<f64>(),
                Values::Text { offsets, data } => offsets.capacity() * size_of::<u32>() + data.capacity(),
                Values::Bytes { offsets, data } => offsets.capacity() * size_of::<u32>() + data.capacity(),
            }
    }

    /// Makes room for `rows` more cells with `data_bytes` of text or bytes, leaving at most a fifth spare.
    #[inline]
    pub fn reserve(&mut self, rows: usize, data_bytes: usize) {
        fn reserve<T>(cells: &mut Vec<T>, more: usize) {
            cells.reserve_exact(growth(cells.len(), cells.capacity(), more));
        }
        match &mut self.values {
            Values::Bool(v) => reserve(v, rows),
            Values::I32(v) => reserve(v, rows),
            Values::I64(v) => reserve(v, rows),
            Values::I128(v) => reserve(v, rows),
            Values::F64(v) => reserve(v, rows),
            Values::Text { offsets, data } => {
                reserve(offsets, rows);
                data.reserve_exact(growth(data.len(), data.capacity(), data_bytes));
            }
            Values::Bytes { offsets, data } => {
                reserve(offsets, rows);
                reserve(data, data_bytes);
            }
        }
    }

    /// Whether that cell is null.
    #[inline]
    pub fn is_null(&self, row: usize) -> bool {
        self.nulls.get(row / 8).is_some_and(|byte| byte >> (row % 8) & 1 == 1)
    }

    /// Whether any cell is null.
    pub fn has_nulls(&self) -> bool {
        self.nulls.iter().any(|&byte| byte != 0)
    }

    /// One cell. Panics past the end.
    #[inline]
    pub fn get(&self, row: usize) -> ValueRef<'_> {
        if self.is_null(row) {
            return ValueRef::Null;
        }
        let span = |offsets: &[u32]| offsets[row] as usize..offsets[row + 1] as usize;
        match (&self.values, self.ty) {
            (Values::I64(v), Type::Decimal { scale, .. }) => ValueRef::Decimal(Decimal::new(v[row].into(), scale)),
            (Values::I64(v), Type::Timestamp) => ValueRef::Timestamp(Timestamp(v[row])),
            (Values::I64(v), _) => ValueRef::Int(v[row]),
            (Values::I128(v), Type::Decimal { scale, .. }) => ValueRef::Decimal(Decimal::new(v[row], scale)),
            (Values::I128(v), _) => ValueRef::Uuid(Uuid::from_rank(v[row])),
            (Values::Bool(v), _) => ValueRef::Bool(v[row]),
            (Values::I32(v), _) => ValueRef::Date(Date(v[row])),
            (Values::F64(v), _) => ValueRef::Float(v[row]),
            (Values::Text { offsets, data }, _) => ValueRef::Text(&data[span(offsets)]),
            (Values::Bytes { offsets, data }, _) => ValueRef::Bytes(&data[span(offsets)]),
        }
    }

    /// Adds a cell, or refuses one that does not fit exactly. An int fits a decimal column that has the digits for it.
    #[inline]
    pub fn push(&mut self, value: ValueRef<'_>) -> Result<(), ValueError> {
        let ty = self.ty;
        match (&mut self.values, ty, value) {
            (Values::I64(v), Type::Int, ValueRef::Int(x)) => v.push(x),
            (Values::I64(v), Type::Timestamp, ValueRef::Timestamp(x)) => v.push(x.0),
            (Values::Bool(v), _, ValueRef::Bool(x)) => v.push(x),
            (Values::I32(v), _, ValueRef::Date(x)) => v.push(x.0),
            (Values::F64(v), _, ValueRef::Float(x)) => v.push(x),
            (Values::Text { offsets, data }, _, ValueRef::Text(x)) if data.len() + x.len() <= DATA_BYTES_MAX => {
                data.push_str(x);
                offsets.push(data.len() as u32);
            }
            (Values::Bytes { offsets, data }, _, ValueRef::Bytes(x)) if data.len() + x.len() <= DATA_BYTES_MAX => {
                data.extend_from_slice(x);
                offsets.push(data.len() as u32);
            }
            (Values::I128(v), Type::Uuid, ValueRef::Uuid(x)) => v.push(x.rank()),
            (_, _, ValueRef::Null) => self.push_null(),
            (Values::I64(v), Type::Decimal { precision, scale }, _) => {
                v.push(mantissa(value, precision, scale).ok_or_else(|| misfit(value, ty))? as i64);
            }
            (Values::I128(v), Type::Decimal { precision, scale }, _) => {
                v.push(mantissa(value, precision, scale).ok_or_else(|| misfit(value, ty))?);
            }
            _ => return Err(misfit(value, ty)),
        }
        Ok(())
    }

    /// The same cells as another type, unless one does not fit it exactly.
    pub fn converted(&self, ty: Type) -> Result<Self, ValueError> {
        let mut converted = Self::with_capacity(ty, self.len());
        (0..self.len()).try_for_each(|row| converted.push(self.get(row)))?;
        Ok(converted)
    }

    /// Adds a null cell.
    pub fn push_null(&mut self) {
        self.extend_nulls(1);
    }

    /// Adds `count` null cells.
    pub fn extend_nulls(&mut self, count: usize) {
        let len = self.len() + count;
        for row in (self.len()..len).step_by(8) {
            self.set_nulls(row, low_bits(len - row));
        }
        match &mut self.values {
            Values::Bool(v) => v.resize(len, false),
            Values::I32(v) => v.resize(len, 0),
            Values::I64(v) => v.resize(len, 0),
            Values::I128(v) => v.resize(len, 0),
            Values::F64(v) => v.resize(len, 0.0),
            Values::Text { offsets, data } => offsets.resize(len + 1, data.len() as u32),
            Values::Bytes { offsets, data } => offsets.resize(len + 1, data.len() as u32),
        }
    }

    /// Adds a run of cells from a column of the same type. Panics if text or bytes would pass 2 GiB.
    pub fn extend_from(&mut self, source: &Self, rows: Range<usize>) {
        assert_eq!(self.ty, source.ty, "columns of different types");
        let len = self.len();
        for from in (rows.start..rows.end.min(source.nulls.len() * 8)).step_by(8) {
            let pair = [source.nulls[from / 8], source.nulls.get(from / 8 + 1).copied().unwrap_or(0)];
            let bits = (u16::from_le_bytes(pair) >> (from % 8)) as u8;
            self.set_nulls(len + (from - rows.start), bits & low_bits(rows.end - from));
        }
        match (&mut self.values, &source.values) {
            (Values::Bool(to), Values::Bool(from)) => to.extend_from_slice(&from[rows]),
            (Values::I32(to), Values::I32(from)) => to.extend_from_slice(&from[rows]),
            (Values::I64(to), Values::I64(from)) => to.extend_from_slice(&from[rows]),
            (Values::I128(to), Values::I128(from)) => to.extend_from_slice(&from[rows]),
            (Values::F64(to), Values::F64(from)) => to.extend_from_slice(&from[rows]),
            (Values::Text { offsets, data }, Values::Text { offsets: from, data: cells }) => {
                data.push_str(&cells[extend_offsets(offsets, from, rows)]);
            }
            (Values::Bytes { offsets, data }, Values::Bytes { offsets: from, data: cells }) => {
                data.extend_from_slice(&cells[extend_offsets(offsets, from, rows)]);
            }
            _ => unreachable!("a type has one layout"),
        }
    }

    /// Adds the listed cells from a column of the same type. Panics if text or bytes would pass 2 GiB.
    pub fn gather_from(&mut self, source: &Self, rows: &[u32]) {
        self.gather(source, rows.iter().map(|&row| row as usize));
    }

    /// As [`Column::gather_from`], for rows that are not in a slice.
    pub fn gather(&mut self, source: &Self, rows: impl Iterator<Item = usize> + Clone) {
        fn gather<T: Copy>(to: &mut Vec<T>, from: &[T], rows: impl Iterator<Item = usize>) {
            to.extend(rows.map(|row| from[row]));
        }
        assert_eq!(self.ty, source.ty, "columns of different types");
        if !source.nulls.is_empty() {
            (self.len()..).zip(rows.clone()).for_each(|(to, from)| self.set_nulls(to, source.is_null(from).into()));
        }
        match (&mut self.values, &source.values) {
            (Values::Bool(to), Values::Bool(from)) => gather(to, from, rows),
            (Values::I32(to), Values::I32(from)) => gather(to, from, rows),
            (Values::I64(to), Values::I64(from)) => gather(to, from, rows),
            (Values::I128(to), Values::I128(from)) => gather(to, from, rows),
            (Values::F64(to), Values::F64(from)) => gather(to, from, rows),
            (Values::Text { offsets, data }, Values::Text { offsets: from, data: cells }) => {
                offsets.extend(rows.map(|row| {
                    data.push_str(&cells[from[row] as usize..from[row + 1] as usize]);
                    offset(data.len())
                }));
            }
            (Values::Bytes { offsets, data }, Values::Bytes { offsets: from, data: cells }) => {
                offsets.extend(rows.map(|row| {
                    data.extend_from_slice(&cells[from[row] as usize..from[row + 1] as usize]);
                    offset(data.len())
                }));
            }
            _ => unreachable!("a type has one layout"),
        }
    }

    /// Keeps the first `rows` cells, and the memory of the rest.
    pub fn truncate(&mut self, rows: usize) {
        self.nulls.truncate(rows.div_ceil(8));
        if let Some(last) = self.nulls.get_mut(rows / 8) {
            *last &= (1 << (rows % 8)) - 1;
        }
        match &mut self.values {
            Values::Bool(v) => v.truncate(rows),
            Values::I32(v) => v.truncate(rows),
            Values::I64(v) => v.truncate(rows),
            Values::I128(v) => v.truncate(rows),
            Values::F64(v) => v.truncate(rows),
            Values::Text { offsets, data } => data.truncate(truncate_offsets(offsets, rows)),
            Values::Bytes { offsets, data } => data.truncate(truncate_offsets(offsets, rows)),
        }
    }

    /// Refuses a column whose layout is unsound, or that holds a value outside its type.
    pub fn check(&self) -> Result<(), ValueError> {
        let spans = |offsets: &[u32], len: usize| {
            offsets.first() == Some(&0) && offsets.is_sorted() && offsets.last().is_some_and(|&end| end as usize == len)
        };
        let limit = |precision: u8| 10u128.pow(precision.into());
        let narrow = |precision| precision <= Type::NARROW_DECIMAL_DIGITS_MAX;
        let sound = match (&self.values, self.ty.check()?) {
            (Values::Bool(_), Type::Bool) | (Values::I64(_), Type::Int) | (Values::F64(_), Type::Float) => true,
            (Values::I128(_), Type::Uuid) => true,
            (Values::I32(v), Type::Date) => v.iter().all(|&days| Date::from_days(days).is_some()),
            (Values::I64(v), Type::Timestamp) => v.iter().all(|&micros| Timestamp::from_micros(micros).is_some()),
            (Values::I64(v), Type::Decimal { precision, .. }) if narrow(precision) => {
                u128::from(v.iter().fold(0, |most, x| x.unsigned_abs().max(most))) < limit(precision)
            }
            (Values::I128(v), Type::Decimal { precision, .. }) if !narrow(precision) => {
                v.iter().fold(0, |most, x| x.unsigned_abs().max(most)) < limit(precision)
            }
            (Values::Text { offsets, data }, Type::Text) => {
                spans(offsets, data.len())
                    && (data.is_ascii() || offsets.iter().all(|&at| data.is_char_boundary(at as usize)))
            }
            (Values::Bytes { offsets, data }, Type::Bytes) => spans(offsets, data.len()),
            _ => false,
        };
        if sound && !(self.len()..self.nulls.len() * 8).any(|row| self.is_null(row)) {
            return Ok(());
        }
        Err(ValueError::new(format!("a {} column is malformed, or holds a value outside its type", self.ty)))
    }

    /// Marks as null those of the eight cells from `row` whose bit is set.
    #[inline]
    fn set_nulls(&mut self, row: usize, bits: u8) {
        for (at, byte) in (row / 8..).zip((u16::from(bits) << (row % 8)).to_le_bytes()) {
            if byte != 0 {
                self.nulls.resize(self.nulls.len().max(at + 1), 0);
                self.nulls[at] |= byte;
            }
        }
    }
}

/// A byte with its lowest `count` bits set.
fn low_bits(count: usize) -> u8 {
    ((1u16 << count.min(8)) - 1) as u8
}

#[inline]
fn offset(data_bytes: usize) -> u32 {
    assert!(data_bytes <= DATA_BYTES_MAX, "a column holds at most 2 GiB; split the rows into batches");
    data_bytes as u32
}

/// What a full vector should grow by to take `more`: a quarter of its length, where `Vec` would double.
#[inline]
fn growth(len: usize, capacity: usize, more: usize) -> usize {
    if capacity - len < more { more.max(len / 4) } else { 0 }
}

/// Adds the offsets of `rows`, and returns where their data lies in the source.
fn extend_offsets(offsets: &mut Vec<u32>, from: &[u32], rows: Range<usize>) -> Range<usize> {
    let (base, start) = (offsets[offsets.len() - 1], from[rows.start]);
    offset(base as usize + (from[rows.end] - start) as usize);
    offsets.extend(from[rows.start + 1..=rows.end].iter().map(|end| base + (end - start)));
    start as usize..from[rows.end] as usize
}

fn truncate_offsets(offsets: &mut Vec<u32>, rows: usize) -> usize {
    offsets.truncate(rows + 1);
    offsets[offsets.len() - 1] as usize
}

#[inline]
fn mantissa(value: ValueRef<'_>, precision: u8, scale: u8) -> Option<i128> {
    let decimal = match value {
        ValueRef::Decimal(decimal) => decimal,
        ValueRef::Int(int) => Decimal::new(int.into(), 0),
        _ => return None,
    };
    let mantissa = decimal.rescale(scale)?.mantissa();
    (mantissa.unsigned_abs() < POWERS_OF_TEN.get(usize::from(precision))?.unsigned_abs()).then_some(mantissa)
}

#[cold]
fn misfit(value: ValueRef<'_>, ty: Type) -> ValueError {
    let hint = match (value, ty) {
        (ValueRef::Decimal(_) | ValueRef::Int(_), Type::Decimal { precision, scale }) => {
            format!(", which has {} digits before the point and {scale} after it", precision - scale)
        }
        _ => String::new(),
    };
    ValueError::new(format!("{} does not fit {ty}{hint}", value.quoted()))
}
