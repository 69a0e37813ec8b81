//! A typed vector of cells.

use std::ops::Range;

use crate::{Date, Decimal, Timestamp, Type, ValueError, ValueRef};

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
    /// The mantissas of wider decimals.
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
            (Values::I128(v), _) => ValueRef::Decimal(Decimal::new(v[row], 0)),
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

    /// Adds a null cell.
    pub fn push_null(&mut self) {
        self.set_null(self.len());
        match &mut self.values {
            Values::Bool(v) => v.push(false),
            Values::I32(v) => v.push(0),
            Values::I64(v) => v.push(0),
            Values::I128(v) => v.push(0),
            Values::F64(v) => v.push(0.0),
            Values::Text { offsets, data } => offsets.push(data.len() as u32),
            Values::Bytes { offsets, data } => offsets.push(data.len() as u32),
        }
    }

    /// Adds a run of cells from a column of the same type.
    pub fn extend_from(&mut self, source: &Self, rows: Range<usize>) {
        assert_eq!(self.ty, source.ty, "columns of different types");
        if source.nulls.len() * 8 > rows.start {
            self.copy_nulls(source, rows.clone());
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

    /// Adds the listed cells from a column of the same type.
    pub fn gather_from(&mut self, source: &Self, rows: &[u32]) {
        fn gather<T: Copy>(to: &mut Vec<T>, from: &[T], rows: &[u32]) {
            to.extend(rows.iter().map(|&row| from[row as usize]));
        }
        assert_eq!(self.ty, source.ty, "columns of different types");
        let listed = rows.iter().map(|&row| row as usize);
        if !source.nulls.is_empty() {
            self.copy_nulls(source, listed.clone());
        }
        match (&mut self.values, &source.values) {
            (Values::Bool(to), Values::Bool(from)) => gather(to, from, rows),
            (Values::I32(to), Values::I32(from)) => gather(to, from, rows),
            (Values::I64(to), Values::I64(from)) => gather(to, from, rows),
            (Values::I128(to), Values::I128(from)) => gather(to, from, rows),
            (Values::F64(to), Values::F64(from)) => gather(to, from, rows),
            (Values::Text { offsets, data }, Values::Text { offsets: from, data: cells }) => {
                offsets.extend(listed.map(|row| {
                    data.push_str(&cells[from[row] as usize..from[row + 1] as usize]);
                    data.len() as u32
                }));
            }
            (Values::Bytes { offsets, data }, Values::Bytes { offsets: from, data: cells }) => {
                offsets.extend(listed.map(|row| {
                    data.extend_from_slice(&cells[from[row] as usize..from[row + 1] as usize]);
                    data.len() as u32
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

    fn set_null(&mut self, row: usize) {
        if self.nulls.len() <= row / 8 {
            self.nulls.resize(row / 8 + 1, 0);
        }
        self.nulls[row / 8] |= 1 << (row % 8);
    }

    /// Marks which of the cells about to be added are null.
    fn copy_nulls(&mut self, source: &Self, rows: impl Iterator<Item = usize>) {
        for (to, from) in (self.len()..).zip(rows) {
            if source.is_null(from) {
                self.set_null(to);
            }
        }
    }
}

/// Adds the offsets of `rows`, and returns where their data lies in the source.
fn extend_offsets(offsets: &mut Vec<u32>, from: &[u32], rows: Range<usize>) -> Range<usize> {
    let (base, start) = (offsets[offsets.len() - 1], from[rows.start]);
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
    (mantissa.unsigned_abs() < 10u128.pow(precision.into())).then_some(mantissa)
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
