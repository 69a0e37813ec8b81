//! Data frames, which come through Arrow's C stream interface.

use std::ffi::CStr;

use arrow_array::ffi_stream::{ArrowArrayStreamReader, FFI_ArrowArrayStream};
use arrow_array::{Array, RecordBatchReader};
use arrow_cast::{CastOptions, cast_with_options};
use arrow_schema::{ArrowError, DataType, TimeUnit};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use wasmgrid_client::{Batch, CacheDef, Column, Error, Result, Type, Uuid, ValueRef};
use wasmgrid_store::arrow;

use crate::driver::refuse;
use crate::rows::{Given, in_column};
use crate::values::FLOAT_WHOLE_MAX;

pub const CAPSULE: &CStr = c"arrow_array_stream";
const METHOD: &str = "__arrow_c_stream__";
/// What pandas calls an index that has no name.
const UNNAMED_INDEX: &str = "__index_level_";
/// Rows that are converted at once.
const SLICE_ROWS: usize = 1 << 16;

/// The rows of a frame, if that is what it is.
pub fn open(frame: &Bound<'_, PyAny>) -> PyResult<Option<ArrowArrayStreamReader>> {
    if !frame.hasattr(METHOD)? {
        return Ok(None);
    }
    let unreadable = |cause: String| refuse(format!("the frame cannot be read as Arrow: {cause}"));
    let capsule = frame.call_method0(METHOD).map_err(|error| {
        match error.is_instance_of::<pyo3::exceptions::PyException>(frame.py()) {
            true => unreadable(error.value(frame.py()).to_string()),
            false => error,
        }
    })?;
    let stream = capsule.cast::<PyCapsule>()?.pointer_checked(Some(CAPSULE))?.cast::<FFI_ArrowArrayStream>();
    // SAFETY: a capsule of that name holds such a stream, which is moved out, and left released for the capsule to free.
    let reader = unsafe { ArrowArrayStreamReader::from_raw(stream.as_ptr()) };
    reader.map(Some).map_err(|error| unreadable(error.to_string()))
}

/// All of it, so that nothing is written of a frame that has a fault: the cache's columns, and the rows in slices.
pub fn read(frame: ArrowArrayStreamReader, cache: &CacheDef) -> Result<(Vec<u16>, Vec<Batch>)> {
    let schema = frame.schema();
    let fields = || schema.fields().iter().enumerate().filter(|(_, field)| !field.name().starts_with(UNNAMED_INDEX));
    let (Given { columns, .. }, mut slices) =
        (Given::empty(cache, fields().map(|(_, it)| it.name().as_str()))?, Vec::new());
    for batch in frame {
        let batch = batch.map_err(refused)?;
        for start in (0..batch.num_rows()).step_by(SLICE_ROWS) {
            let slice = batch.slice(start, SLICE_ROWS.min(batch.num_rows() - start));
            let convert = |((field, _), &at): ((usize, _), &u16)| {
                convert(slice.column(field), cache.schema.column(at).ty).map_err(|error| in_column(error, cache, at))
            };
            slices.push(Batch { columns: fields().zip(&columns).map(convert).collect::<Result<_>>()? });
        }
    }
    Ok((columns, slices))
}

fn convert(array: &dyn Array, ty: Type) -> Result<Column> {
    use DataType::*;
    let cast = |array: &dyn Array, to: &DataType| {
        cast_with_options(array, to, &CastOptions { safe: false, ..CastOptions::default() }).map_err(refused)
    };
    if array.logical_null_count() == array.len() {
        let mut nulls = Column::with_capacity(ty, array.len());
        (0..array.len()).for_each(|_| nulls.push_null());
        return Ok(nulls);
    }
    let own = match array.data_type() {
        Dictionary(_, values) => return convert(&cast(array, values)?, ty),
        Timestamp(_, None) => return Err(Error::refused("its times have no time zone; give them one, such as UTC")),
        Timestamp(unit, zone) if *unit != TimeUnit::Microsecond => {
            // Arrow's cast drops nanoseconds, and gives a null for a time too far off.
            let micros = cast(array, &Timestamp(TimeUnit::Microsecond, zone.clone()))?;
            if *cast(&micros, array.data_type())? != *array {
                return Err(Error::refused(
                    "a time is not a whole number of microseconds, or is too far off; round it",
                ));
            }
            return convert(&micros, ty);
        }
        UInt64 if matches!(ty, Type::Decimal { .. }) => Type::Decimal { precision: 20, scale: 0 },
        Int8 | Int16 | Int32 | UInt8 | UInt16 | UInt32 | UInt64 => Type::Int,
        Float16 | Float32 => Type::Float,
        LargeUtf8 | Utf8View => Type::Text,
        FixedSizeBinary(16) if ty == Type::Uuid => Type::Uuid,
        LargeBinary | BinaryView | FixedSizeBinary(_) => Type::Bytes,
        &(Decimal32(_, scale) | Decimal256(_, scale)) => {
            Type::Decimal { precision: 38, scale: scale.clamp(0, 38) as u8 }
        }
        other => arrow::column_type(other).ok_or_else(|| Error::refused(format!("no column holds Arrow's {other}")))?,
    };
    let recast = (arrow::column_type(array.data_type()) != Some(own)).then(|| cast(array, &arrow::data_type(own)));
    let recast = recast.transpose()?;
    let array = recast.as_deref().unwrap_or(array);
    if own == ty || matches!((own, ty), (Type::Decimal { .. }, Type::Decimal { .. })) {
        return arrow::from_array(array, ty);
    }
    let (cells, mut column) = (arrow::from_array(array, own)?, Column::with_capacity(ty, array.len()));
    (0..cells.len()).try_for_each(|row| column.push(exactly_as(cells.get(row), ty)))?;
    Ok(column)
}

/// pandas keeps ints as floats once one is null, and Polars keeps uuids as bytes.
fn exactly_as(value: ValueRef<'_>, ty: Type) -> ValueRef<'_> {
    match (value, ty) {
        (ValueRef::Int(whole), Type::Float) if whole.unsigned_abs() <= FLOAT_WHOLE_MAX => ValueRef::Float(whole as f64),
        (ValueRef::Float(it), Type::Int) if it.fract() == 0.0 && it.abs() < FLOAT_WHOLE_MAX as f64 => {
            ValueRef::Int(it as i64)
        }
        (ValueRef::Bytes(bytes), Type::Uuid) => {
            bytes.try_into().map_or(value, |it| ValueRef::Uuid(Uuid::from_bytes(it)))
        }
        _ => value,
    }
}

fn refused(error: ArrowError) -> Error {
    Error::refused(error.to_string())
}
