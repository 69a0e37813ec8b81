//! The Rust types that stand for a column's values.

use std::ops::Range;
use std::rc::Rc;

use crate::{Column, Date, Decimal, FieldType, Timestamp, Type, Uuid, Value, ValueRef, Values};

/// Something that can be written to a column, or be part of a key or a query's parameter.
pub trait AsValue {
    /// Its value.
    fn as_value(&self) -> ValueRef<'_>;
}

/// A type that a record's field can have. Implement it, with [`AsValue`], to use a type of your own.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a record's field",
    label = "no column holds this type",
    note = "use bool, an integer, f64, Decimal, String, Vec<u8>, Date, Timestamp, Uuid or Value, or an Option of one"
)]
pub trait Field: AsValue + Sized {
    /// The columns that it can stand for.
    const TYPE: FieldType;
    /// Whether it can hold a null.
    const NULLABLE: bool = false;

    /// The value as this type, or `None` if it does not fit.
    fn from_value(value: ValueRef<'_>) -> Option<Self>;

    /// A column's cell as this type, or `None` if it does not fit. Panics past the column's end.
    #[inline]
    fn from_cell(column: &Column, row: usize) -> Option<Self> {
        Self::from_value(column.get(row))
    }

    /// A text cell as this type, which may keep the column's `data` rather than copy from it.
    #[doc(hidden)]
    #[inline]
    fn from_shared_text(data: &Rc<String>, cell: Range<usize>) -> Option<Self> {
        Self::from_value(ValueRef::Text(&data[cell]))
    }
}

macro_rules! integer_fields {
    ($($integer:ty),*) => {$(
        impl AsValue for $integer {
            #[inline]
            fn as_value(&self) -> ValueRef<'_> {
                // As a decimal, a number past 64 bits is refused by an int column rather than wrapped.
                let number = *self as i128;
                i64::try_from(number).map_or(ValueRef::Decimal(number.into()), ValueRef::Int)
            }
        }

        impl Field for $integer {
            const TYPE: FieldType = FieldType::Exactly(Type::Int);

            #[inline]
            fn from_value(value: ValueRef<'_>) -> Option<Self> {
                let ValueRef::Int(number) = value else { return None };
                number.try_into().ok()
            }

            #[inline]
            fn from_cell(column: &Column, row: usize) -> Option<Self> {
                match (column.values(), column.ty()) {
                    (Values::I64(cells), Type::Int) if !column.is_null(row) => cells[row].try_into().ok(),
                    _ => None,
                }
            }
        }
    )*};
}

integer_fields!(i8, i16, i32, i64, u8, u16, u32, u64, usize);

macro_rules! fields {
    ($($rust:ty => $variant:ident, |$own:ident| $borrow:expr, |$layout:pat_param, $row:ident| $cell:expr;)*) => {$(
        impl AsValue for $rust {
            #[inline]
            fn as_value(&self) -> ValueRef<'_> {
                let $own = self;
                ValueRef::$variant($borrow)
            }
        }

        impl Field for $rust {
            const TYPE: FieldType = FieldType::Exactly(Type::$variant);

            #[inline]
            fn from_value(value: ValueRef<'_>) -> Option<Self> {
                let ValueRef::$variant(value) = value else { return None };
                Some(value.to_owned())
            }

            #[inline]
            fn from_cell(column: &Column, $row: usize) -> Option<Self> {
                match (column.values(), column.ty()) {
                    ($layout, Type::$variant) if !column.is_null($row) => Some($cell),
                    _ => None,
                }
            }
        }
    )*};
}

fields! {
    bool => Bool, |flag| *flag, |Values::Bool(cells), row| cells[row];
    f64 => Float, |number| *number, |Values::F64(cells), row| cells[row];
    String => Text, |text| text, |Values::Text { offsets, data }, row| data[span(offsets, row)].to_owned();
    Vec<u8> => Bytes, |bytes| bytes, |Values::Bytes { offsets, data }, row| data[span(offsets, row)].to_vec();
    Date => Date, |date| *date, |Values::I32(cells), row| Date(cells[row]);
    Timestamp => Timestamp, |time| *time, |Values::I64(cells), row| Timestamp(cells[row]);
    Uuid => Uuid, |id| *id, |Values::I128(cells), row| Uuid::from_rank(cells[row]);
}

#[inline]
fn span(offsets: &[u32], row: usize) -> Range<usize> {
    offsets[row] as usize..offsets[row + 1] as usize
}

impl AsValue for Decimal {
    #[inline]
    fn as_value(&self) -> ValueRef<'_> {
        ValueRef::Decimal(*self)
    }
}

impl Field for Decimal {
    const TYPE: FieldType = FieldType::AnyDecimal;

    #[inline]
    fn from_value(value: ValueRef<'_>) -> Option<Self> {
        let ValueRef::Decimal(number) = value else { return None };
        Some(number)
    }

    #[inline]
    fn from_cell(column: &Column, row: usize) -> Option<Self> {
        match (column.values(), column.ty()) {
            _ if column.is_null(row) => None,
            (Values::I64(cells), Type::Decimal { scale, .. }) => Some(Self::new(cells[row].into(), scale)),
            (Values::I128(cells), Type::Decimal { scale, .. }) => Some(Self::new(cells[row], scale)),
            _ => None,
        }
    }
}

impl<T: AsValue> AsValue for Option<T> {
    #[inline]
    fn as_value(&self) -> ValueRef<'_> {
        self.as_ref().map_or(ValueRef::Null, T::as_value)
    }
}

impl<T: Field> Field for Option<T> {
    const TYPE: FieldType = T::TYPE;
    const NULLABLE: bool = true;

    #[inline]
    fn from_value(value: ValueRef<'_>) -> Option<Self> {
        if matches!(value, ValueRef::Null) { Some(None) } else { T::from_value(value).map(Some) }
    }

    #[inline]
    fn from_cell(column: &Column, row: usize) -> Option<Self> {
        if column.is_null(row) { Some(None) } else { T::from_cell(column, row).map(Some) }
    }

    #[inline]
    fn from_shared_text(data: &Rc<String>, cell: Range<usize>) -> Option<Self> {
        T::from_shared_text(data, cell).map(Some)
    }
}

impl AsValue for Value {
    #[inline]
    fn as_value(&self) -> ValueRef<'_> {
        self.as_ref()
    }
}

impl Field for Value {
    const TYPE: FieldType = FieldType::Any;
    const NULLABLE: bool = true;

    #[inline]
    fn from_value(value: ValueRef<'_>) -> Option<Self> {
        Some(value.to_value())
    }
}

impl AsValue for ValueRef<'_> {
    #[inline]
    fn as_value(&self) -> ValueRef<'_> {
        *self
    }
}

impl AsValue for str {
    #[inline]
    fn as_value(&self) -> ValueRef<'_> {
        ValueRef::Text(self)
    }
}

impl AsValue for [u8] {
    #[inline]
    fn as_value(&self) -> ValueRef<'_> {
        ValueRef::Bytes(self)
    }
}

impl<T: AsValue + ?Sized> AsValue for &T {
    #[inline]
    fn as_value(&self) -> ValueRef<'_> {
        T::as_value(self)
    }
}

macro_rules! into_values {
    ($($rust:ty),*) => {$(
        impl From<$rust> for Value {
            fn from(value: $rust) -> Self {
                value.as_value().to_value()
            }
        }
    )*};
}

into_values!(bool, i8, i16, i32, i64, u8, u16, u32, u64, usize, f64, Decimal, Date, Timestamp, Uuid);
into_values!(&str, String, &[u8], Vec<u8>, ValueRef<'_>);

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, T::into)
    }
}
