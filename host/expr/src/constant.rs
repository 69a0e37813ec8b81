//! One value of any type, and its way into and out of an array.

use std::borrow::Borrow;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BinaryViewArray, BooleanArray, ListArray, StringViewArray};
use arrow_buffer::{NullBuffer, OffsetBuffer};
use serde::{Deserialize, Serialize};

use crate::SqlType;
use crate::eval::Native;
use crate::time::Interval;

/// A value. The [`SqlType`] beside it says how to read it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Constant {
    /// Of any type.
    #[default]
    Null,
    /// A bool.
    Bool(bool),
    /// An int.
    Int(i64),
    /// A decimal's digits, without the point.
    Numeric(i128),
    /// A float's bits.
    Float(u64),
    /// Text, or a literal of no type yet.
    Text(Arc<str>),
    /// Bytes, or the 16 of a UUID.
    Bytes(Arc<[u8]>),
    /// Days since 1970.
    Date(i32),
    /// A time of day, or a timestamp of either kind.
    Micros(i64),
    /// Months, days and microseconds.
    Interval(i32, i32, i64),
    /// An array's elements.
    Array(Arc<[Constant]>),
}

impl Constant {
    pub(crate) fn float(value: f64) -> Self {
        Self::Float(value.to_bits())
    }

    pub(crate) fn interval(value: Interval) -> Self {
        Self::Interval(value.months, value.days, value.nanoseconds)
    }

    pub(crate) fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    /// One cell of an array of `ty.arrow()`.
    pub fn from_cell(array: &dyn Array, row: usize, ty: SqlType) -> Self {
        if array.is_null(row) {
            return Self::Null;
        }
        match ty {
            SqlType::Bool => Self::Bool(array.as_boolean().value(row)),
            SqlType::Int => Self::Int(i64::values(array)[row]),
            SqlType::Numeric(_) => Self::Numeric(i128::values(array)[row]),
            SqlType::Float => Self::float(f64::values(array)[row]),
            SqlType::Unknown | SqlType::Text => Self::Text(array.as_string_view().value(row).into()),
            SqlType::Bytes | SqlType::Uuid => Self::Bytes(array.as_binary_view().value(row).into()),
            SqlType::Date => Self::Date(i32::values(array)[row]),
            SqlType::Time | SqlType::Timestamp | SqlType::TimestampTz => Self::Micros(i64::values(array)[row]),
            SqlType::Interval => Self::interval(Interval::values(array)[row]),
            SqlType::Array(element) => {
                let items = array.as_list::<i32>().value(row);
                Self::Array((0..items.len()).map(|at| Self::from_cell(&items, at, element.ty())).collect())
            }
        }
    }

    /// About the bytes that it takes in an array.
    pub fn bytes(&self) -> usize {
        16 + match self {
            Self::Text(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
            Self::Array(items) => items.iter().map(Self::bytes).sum(),
            _ => 0,
        }
    }

    /// The elements, if it is an array, and otherwise none.
    pub(crate) fn items(&self) -> &[Self] {
        if let Self::Array(items) = self { items } else { &[] }
    }

    pub(crate) fn to_array(&self, ty: SqlType) -> ArrayRef {
        array_of(&[self], ty)
    }
}

/// These values, all of type `ty`, as an array.
pub fn array_of<C: Borrow<Constant>>(cells: &[C], ty: SqlType) -> ArrayRef {
    let cells = || cells.iter().map(Borrow::borrow);
    let nulls = || cells().any(Constant::is_null).then(|| cells().map(|cell| !cell.is_null()).collect::<NullBuffer>());
    macro_rules! each {
        ($($pattern:pat => $value:expr),+) => {
            cells().map(|cell| match cell { $($pattern => Some($value),)+ _ => None })
        };
    }
    fn fixed<T: Native>(cells: impl Iterator<Item = Option<T>>, nulls: Option<NullBuffer>, ty: SqlType) -> ArrayRef {
        T::array(cells.map(Option::unwrap_or_default).collect(), nulls, ty)
    }
    match ty {
        SqlType::Bool => Arc::new(each!(Constant::Bool(value) => *value).collect::<BooleanArray>()),
        SqlType::Int | SqlType::Time | SqlType::Timestamp | SqlType::TimestampTz => {
            fixed(each!(Constant::Int(value) => *value, Constant::Micros(value) => *value), nulls(), ty)
        }
        SqlType::Numeric(_) => fixed(each!(Constant::Numeric(value) => *value), nulls(), ty),
        SqlType::Float => fixed(each!(Constant::Float(bits) => f64::from_bits(*bits)), nulls(), ty),
        SqlType::Unknown | SqlType::Text => {
            Arc::new(each!(Constant::Text(text) => &**text).collect::<StringViewArray>())
        }
        SqlType::Bytes | SqlType::Uuid => {
            Arc::new(each!(Constant::Bytes(bytes) => &**bytes).collect::<BinaryViewArray>())
        }
        SqlType::Date => fixed(each!(Constant::Date(days) => *days), nulls(), ty),
        SqlType::Interval => fixed(
            each!(Constant::Interval(months, days, micros) => Interval::new(*months, *days, *micros)),
            nulls(),
            ty,
        ),
        SqlType::Array(element) => {
            let offsets = OffsetBuffer::from_lengths(cells().map(|cell| cell.items().len()));
            let items: Vec<&Constant> = cells().flat_map(Constant::items).collect();
            Arc::new(ListArray::new(element.field(), offsets, array_of::<&Constant>(&items, element.ty()), nulls()))
        }
    }
}
