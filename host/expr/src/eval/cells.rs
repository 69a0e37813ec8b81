//! The Rust types that kernels read from arrays, and those that they build arrays of.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::builder::{BinaryViewBuilder, BooleanBuilder, StringViewBuilder, make_view};
use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Decimal128Type, Float64Type, Int64Type, IntervalMonthDayNanoType, Time64MicrosecondType,
    TimestampMicrosecondType,
};
use arrow_array::{
    Array, ArrayRef, ArrowPrimitiveType, BinaryViewArray, BooleanArray, PrimitiveArray, StringViewArray,
};
use arrow_buffer::{ArrowNativeType, NullBuffer, NullBufferBuilder};
use arrow_schema::DataType;
use wasmgrid_model::Result;

use super::{Budget, Call, Datum};
use crate::constant::array_of;
use crate::time::Interval;
use crate::{Constant, SqlType, fail};

/// A value of fixed width.
pub(crate) trait Native: ArrowNativeType {
    fn values(array: &dyn Array) -> &[Self];
    fn array(cells: Vec<Self>, valid: Option<NullBuffer>, ty: SqlType) -> ArrayRef;
}

/// An argument of a function of cells.
pub(crate) trait Cell<'a>: Sized {
    type Reader;
    fn reader(call: &Call<'a>, at: usize) -> Self::Reader;
    fn get(reader: &Self::Reader, row: usize) -> Self;

    /// The work that it stands for, beyond that of a row.
    fn weight(&self) -> usize {
        0
    }
}

/// A value that an array can be built of.
pub(crate) trait Output: Sized {
    type Builder;
    fn builder(call: &Call<'_>) -> Self::Builder;
    fn push(builder: &mut Self::Builder, cell: Option<Self>, row: usize, budget: &Budget<'_>) -> Result<()>;
    fn finish(builder: Self::Builder, ty: SqlType) -> ArrayRef;
}

/// What a function of cells returns: a value, null or an error.
pub(crate) trait Outcome {
    type Value: Output;
    fn into_cell(self) -> Result<Option<Self::Value>>;
}

impl<T: Output> Outcome for Option<T> {
    type Value = T;
    #[inline]
    fn into_cell(self) -> Result<Option<T>> {
        Ok(self)
    }
}

impl<T: Outcome> Outcome for Result<T> {
    type Value = T::Value;
    #[inline]
    fn into_cell(self) -> Result<Option<T::Value>> {
        self?.into_cell()
    }
}

macro_rules! outcomes {
    ($($ty:ty),+) => {$(
        impl Outcome for $ty {
            type Value = Self;
            #[inline]
            fn into_cell(self) -> Result<Option<Self>> {
                Ok(Some(self))
            }
        }
    )+};
}

outcomes!(bool, i32, i64, i128, f64, Interval, String, Vec<u8>, Range<usize>, Constant);

fn primitive<T: ArrowPrimitiveType>(cells: Vec<T::Native>, valid: Option<NullBuffer>, ty: SqlType) -> ArrayRef {
    Arc::new(PrimitiveArray::<T>::new(cells.into(), valid).with_data_type(ty.arrow()))
}

macro_rules! natives {
    ($($native:ty: $usual:ty $(, $data:pat, $sql:pat => $other:ty)*;)+) => {$(
        impl Native for $native {
            #[inline]
            fn values(array: &dyn Array) -> &[Self] {
                match array.data_type() {
                    $($data => array.as_primitive::<$other>().values(),)*
                    _ => array.as_primitive::<$usual>().values(),
                }
            }

            fn array(cells: Vec<Self>, valid: Option<NullBuffer>, ty: SqlType) -> ArrayRef {
                match ty {
                    $($sql => primitive::<$other>(cells, valid, ty),)*
                    _ => primitive::<$usual>(cells, valid, ty),
                }
            }
        }

        impl<'a> Cell<'a> for $native {
            type Reader = (&'a [Self], usize);

            fn reader(call: &Call<'a>, at: usize) -> Self::Reader {
                (Self::values(&call.args[at].array), mask(call, at))
            }

            #[inline]
            fn get((cells, mask): &Self::Reader, row: usize) -> Self {
                cells[row & mask]
            }
        }

        impl Output for $native {
            type Builder = (Vec<Self>, NullBufferBuilder);

            fn builder(call: &Call<'_>) -> Self::Builder {
                (Vec::with_capacity(call.rows), NullBufferBuilder::new(call.rows))
            }

            #[inline]
            fn push((cells, valid): &mut Self::Builder, cell: Option<Self>, _: usize, _: &Budget<'_>) -> Result<()> {
                valid.append(cell.is_some());
                cells.push(cell.unwrap_or_default());
                Ok(())
            }

            fn finish((cells, mut valid): Self::Builder, ty: SqlType) -> ArrayRef {
                Self::array(cells, valid.finish(), ty)
            }
        }
    )+};
}

natives! {
    i32: Date32Type;
    i64: Int64Type,
        DataType::Time64(_), SqlType::Time => Time64MicrosecondType,
        DataType::Timestamp(..), SqlType::Timestamp | SqlType::TimestampTz => TimestampMicrosecondType;
    i128: Decimal128Type;
    f64: Float64Type;
    Interval: IntervalMonthDayNanoType;
}

/// The bits of a row's number that pick its cell: none for a constant.
fn mask(call: &Call<'_>, at: usize) -> usize {
    call.args[at].cell(usize::MAX)
}

macro_rules! cells {
    ($($cell:ty: $array:ty, $cast:ident, $weight:expr;)+) => {$(
        impl<'a> Cell<'a> for $cell {
            type Reader = (&'a $array, usize);

            fn reader(call: &Call<'a>, at: usize) -> Self::Reader {
                (call.args[at].array.$cast(), mask(call, at))
            }

            #[inline]
            fn get((cells, mask): &Self::Reader, row: usize) -> Self {
                cells.value(row & mask)
            }

            #[inline]
            fn weight(&self) -> usize {
                $weight(*self)
            }
        }
    )+};
}

cells! {
    bool: BooleanArray, as_boolean, usize::from;
    &'a str: StringViewArray, as_string_view, str::len;
    &'a [u8]: BinaryViewArray, as_binary_view, <[u8]>::len;
}

impl<'a> Cell<'a> for Constant {
    type Reader = (&'a Datum, SqlType);

    fn reader(call: &Call<'a>, at: usize) -> Self::Reader {
        (&call.args[at], call.types[at])
    }

    fn get((datum, ty): &Self::Reader, row: usize) -> Self {
        Self::from_cell(&datum.array, datum.cell(row), *ty)
    }

    fn weight(&self) -> usize {
        self.bytes()
    }
}

impl<'a, T: Cell<'a>> Cell<'a> for Option<T> {
    type Reader = Option<T::Reader>;

    fn reader(call: &Call<'a>, at: usize) -> Self::Reader {
        (at < call.args.len()).then(|| T::reader(call, at))
    }

    #[inline]
    fn get(reader: &Self::Reader, row: usize) -> Self {
        reader.as_ref().map(|reader| T::get(reader, row))
    }

    fn weight(&self) -> usize {
        self.as_ref().map_or(0, T::weight)
    }
}

macro_rules! outputs {
    ($($cell:ty: $builder:ty, $bytes:expr;)+) => {$(
        impl Output for $cell {
            type Builder = $builder;

            fn builder(call: &Call<'_>) -> Self::Builder {
                <$builder>::with_capacity(call.rows)
            }

            #[inline]
            fn push(builder: &mut Self::Builder, cell: Option<Self>, _: usize, budget: &Budget<'_>) -> Result<()> {
                budget.spend(cell.as_ref().map_or(0, $bytes))?;
                builder.append_option(cell);
                Ok(())
            }

            fn finish(mut builder: Self::Builder, _: SqlType) -> ArrayRef {
                Arc::new(builder.finish())
            }
        }
    )+};
}

outputs! {
    bool: BooleanBuilder, |_| 0;
    String: StringViewBuilder, String::len;
    Vec<u8>: BinaryViewBuilder, Vec::len;
}

impl Output for Constant {
    type Builder = Vec<Self>;

    fn builder(call: &Call<'_>) -> Self::Builder {
        Vec::with_capacity(call.rows)
    }

    fn push(cells: &mut Self::Builder, cell: Option<Self>, _: usize, budget: &Budget<'_>) -> Result<()> {
        budget.spend(cell.as_ref().map_or(0, Self::bytes))?;
        cells.push(cell.unwrap_or_default());
        Ok(())
    }

    fn finish(cells: Self::Builder, ty: SqlType) -> ArrayRef {
        array_of(&cells, ty)
    }
}

/// Views into the text of a call's first argument.
pub(crate) struct Slices {
    source: StringViewArray,
    mask: usize,
    views: Vec<u128>,
    valid: NullBufferBuilder,
}

/// A range of bytes is that part of the first argument's text, which is not copied.
impl Output for Range<usize> {
    type Builder = Slices;

    fn builder(call: &Call<'_>) -> Slices {
        let (source, views) = (call.args[0].array.as_string_view().clone(), Vec::with_capacity(call.rows));
        Slices { source, mask: mask(call, 0), views, valid: NullBufferBuilder::new(call.rows) }
    }

    #[inline]
    fn push(slices: &mut Slices, cell: Option<Self>, row: usize, budget: &Budget<'_>) -> Result<()> {
        slices.valid.append(cell.is_some());
        let (row, range) = (row & slices.mask, cell.unwrap_or_default());
        let part =
            slices.source.value(row).get(range.clone()).ok_or_else(|| fail("a slice of text is out of bounds"))?;
        if slices.mask == 0 {
            budget.spend(part.len())?;
        }
        // A view of text too long to lie within it ends in the buffer's number and the offset there.
        let view = slices.source.views()[row];
        let (buffer, offset) = ((view >> 64) as u32, (view >> 96) as u32);
        slices.views.push(make_view(part.as_bytes(), buffer, offset.wrapping_add(range.start as u32)));
        Ok(())
    }

    fn finish(mut slices: Slices, _: SqlType) -> ArrayRef {
        let buffers = slices.source.data_buffers().to_vec();
        Arc::new(StringViewArray::new(slices.views.into(), buffers, slices.valid.finish()))
    }
}
