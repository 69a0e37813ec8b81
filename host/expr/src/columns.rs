//! The grid's columns to and from the arrays that expressions work on.

use std::sync::Arc;

use arrow_array::builder::make_view;
use arrow_array::cast::AsArray;
use arrow_array::types::{
    BinaryViewType, ByteArrayType, ByteViewType, Decimal128Type, StringViewType, TimestampMicrosecondType,
};
use arrow_array::{
    Array, ArrayRef, BinaryArray, BinaryViewArray, FixedSizeBinaryArray, GenericByteArray, GenericByteViewArray,
    StringArray,
};
use wasmgrid_model::{ErrorKind, Result, SqlState};
use wasmgrid_record::{Column, Type};
use wasmgrid_store::arrow::{from_array, to_array};

use crate::eval::{Native, arrow};
use crate::{Constant, SqlType, fail, numeric, text_form};

/// The longest text that is whole within its view.
pub const INLINE_BYTES_MAX: usize = 12;

/// A column as an array of `SqlType::of_column(ty).arrow()`. Text is not copied.
pub fn from_column(column: Column) -> ArrayRef {
    let ty = SqlType::of_column(column.ty());
    from_column_as(column, ty)
}

/// The same, for a column that may have been declared with a type of its own.
pub fn from_column_as(column: Column, ty: SqlType) -> ArrayRef {
    from_stored(&to_array(column), ty)
}

/// The same, from the array that the store makes of a column.
pub fn from_stored(array: &ArrayRef, ty: SqlType) -> ArrayRef {
    match ty {
        SqlType::Text => Arc::new(to_views::<_, StringViewType>(array.as_string::<i32>())),
        SqlType::Bytes => Arc::new(to_views::<_, BinaryViewType>(array.as_binary::<i32>())),
        SqlType::Uuid => Arc::new(array.as_fixed_size_binary().iter().collect::<BinaryViewArray>()),
        SqlType::Timestamp => {
            Arc::new(array.as_primitive::<TimestampMicrosecondType>().clone().with_data_type(ty.arrow()))
        }
        SqlType::Numeric(_) => Arc::new(array.as_primitive::<Decimal128Type>().clone().with_data_type(ty.arrow())),
        _ => array.clone(),
    }
}

/// Arrow's own conversion branches on each cell's length, which took a seventh of a report that joins on short codes.
fn to_views<A, V>(cells: &GenericByteArray<A>) -> GenericByteViewArray<V>
where
    A: ByteArrayType<Offset = i32>,
    V: ByteViewType<Native = A::Native>,
{
    let (data, mut has_long) = (cells.value_data(), false);
    let view = |ends: &[i32]| {
        let (start, length) = (ends[0] as usize, (ends[1] - ends[0]) as usize);
        has_long |= length > INLINE_BYTES_MAX;
        match data[start..].first_chunk() {
            Some(bytes) if length <= INLINE_BYTES_MAX => {
                (u128::from_le_bytes(*bytes) & ((1 << (8 * length)) - 1)) << 32 | length as u128
            }
            _ => make_view(&data[start..start + length], 0, start as u32),
        }
    };
    let views: Vec<u128> = cells.value_offsets().windows(2).map(view).collect();
    let buffers = Vec::from_iter(has_long.then(|| cells.values().clone()));
    // SAFETY: each view is of exactly one cell of a valid array of the same kind of value. A short one has its length, its
    // bytes and then zeros, as `make_view` lays them out, and a long one points into the only buffer, which is that array's.
    unsafe { GenericByteViewArray::new_unchecked(views.into(), buffers, cells.nulls().cloned()) }
}

/// An array of `ty.arrow()` as a column of `ty.result_type()`. It fails on a value that such a column cannot hold.
pub fn to_column(array: &ArrayRef, ty: SqlType) -> Result<Column> {
    let result = ty.result_type();
    let plain: ArrayRef = match (ty, result) {
        (SqlType::Unknown | SqlType::Text, _) => {
            let cells = array.as_string_view();
            check_size(cells.lengths().map(|length| length as usize))?;
            Arc::new(cells.iter().collect::<StringArray>())
        }
        (SqlType::Bytes, _) => {
            let cells = array.as_binary_view();
            check_size(cells.lengths().map(|length| length as usize))?;
            Arc::new(cells.iter().collect::<BinaryArray>())
        }
        (SqlType::Uuid, _) => {
            Arc::new(arrow(FixedSizeBinaryArray::try_from_sparse_iter_with_size(array.as_binary_view().iter(), 16))?)
        }
        (_, Type::Text) => {
            let show = |row| array.is_valid(row).then(|| text_form::show(&Constant::from_cell(array, row, ty), ty));
            let cells: Vec<Option<String>> = (0..array.len()).map(show).collect();
            check_size(cells.iter().flatten().map(String::len))?;
            Arc::new(StringArray::from(cells))
        }
        (SqlType::Numeric(mean), Type::Float) => {
            let floats = i128::values(array).iter().map(|digits| numeric::to_float(*digits, mean.scale));
            f64::array(floats.collect(), array.nulls().cloned(), SqlType::Float)
        }
        _ => array.clone(),
    };
    from_array(&plain, result).map_err(|error| match result {
        Type::Date | Type::Timestamp => {
            fail(format!("a {result} in a result must be in the years 1 to 9999; cast it to text"))
                .with_state(SqlState::DATETIME_FIELD_OVERFLOW)
        }
        _ => error.with_kind(ErrorKind::JobFailed),
    })
}

/// Views may share their bytes, which a column cannot.
fn check_size(lengths: impl Iterator<Item = usize>) -> Result<()> {
    if lengths.sum::<usize>() > i32::MAX as usize {
        return Err(fail("a batch of rows has more than 2 GiB of text in one column; select shorter values")
            .with_state(SqlState::PROGRAM_LIMIT_EXCEEDED));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn views_are_valid_and_equal_arrows_own() {
        let mut rng = fastrand::Rng::with_seed(1);
        for longest in 0..40 {
            let mut cell = |_| {
                (rng.u8(..5) > 0).then(|| (0..rng.usize(..=longest)).map(|_| rng.char('a'..='é')).collect::<String>())
            };
            let cells = (0..50).map(&mut cell).collect::<StringArray>().slice(3, 47);
            let views = to_views::<_, StringViewType>(&cells);
            views.to_data().validate_full().unwrap();
            assert_eq!(views, GenericByteViewArray::from(&cells));
        }
    }
}
