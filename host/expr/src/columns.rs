//! The grid's columns to and from the arrays that expressions work on.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Decimal128Type;
use arrow_array::{Array, ArrayRef, BinaryArray, BinaryViewArray, StringArray, StringViewArray};
use wasmgrid_model::{ErrorKind, Result};
use wasmgrid_record::{Column, Type};
use wasmgrid_store::arrow::{from_array, to_array};

use crate::eval::Native;
use crate::{Constant, SqlType, fail, numeric, text_form};

/// A column as an array of `SqlType::of_column(ty).arrow()`. Text is not copied.
pub fn from_column(column: Column) -> ArrayRef {
    let ty = SqlType::of_column(column.ty());
    let array = to_array(column);
    match ty {
        SqlType::Text => Arc::new(StringViewArray::from(array.as_string::<i32>())),
        SqlType::Bytes => Arc::new(BinaryViewArray::from(array.as_binary::<i32>())),
        SqlType::Numeric(_) => Arc::new(array.as_primitive::<Decimal128Type>().clone().with_data_type(ty.arrow())),
        _ => array,
    }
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
    from_array(&plain, result).map_err(|error| error.with_kind(ErrorKind::JobFailed))
}

/// Views may share their bytes, which a column cannot.
fn check_size(lengths: impl Iterator<Item = usize>) -> Result<()> {
    if lengths.sum::<usize>() > i32::MAX as usize {
        return Err(fail("a batch of rows has more than 2 GiB of text in one column; select shorter values"));
    }
    Ok(())
}
