//! Columns to and from Arrow arrays.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{
    ByteArrayType, Date32Type, Decimal64Type, Decimal128Type, Float64Type, Int64Type, TimestampMicrosecondType,
};
use arrow_array::{
    Array, ArrayRef, ArrowPrimitiveType, BinaryArray, BooleanArray, Date32Array, Decimal64Array, Decimal128Array,
    FixedSizeBinaryArray, Float64Array, GenericByteArray, Int64Array, RecordBatch, RecordBatchOptions, StringArray,
    TimestampMicrosecondArray,
};
use arrow_buffer::{BooleanBuffer, Buffer, NullBuffer, OffsetBuffer, ScalarBuffer};
use arrow_schema::{DataType, Field, Schema, SchemaRef, TimeUnit};
use wasmgrid_model::{ColumnDef, Error, Result};
use wasmgrid_record::{Batch, Column, Decimal, Type, Uuid, ValueRef, Values};

/// The zone of every timestamp, written so that Arrow needs no zone database.
pub const UTC: &str = "+00:00";
const UUID_BYTES: i32 = 16;

/// How [`Cursor::next_arrays`](crate::Cursor::next_arrays) gives a column. The default is as [`to_array`] does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Form {
    /// Text or bytes that are stored with a dictionary come with it, and with `u32` keys. Its values are sorted and
    /// distinct, and are the same array for all rows of a segment.
    pub dictionary: bool,
    /// A decimal of up to 18 digits comes in 64 bits.
    pub narrow: bool,
}

/// The Arrow type that [`to_array`] gives.
pub fn data_type(ty: Type) -> DataType {
    match ty {
        Type::Bool => DataType::Boolean,
        Type::Int => DataType::Int64,
        Type::Float => DataType::Float64,
        Type::Decimal { precision, scale } => DataType::Decimal128(precision, scale as i8),
        Type::Text => DataType::Utf8,
        Type::Bytes => DataType::Binary,
        Type::Date => DataType::Date32,
        Type::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, Some(UTC.into())),
        Type::Uuid => DataType::FixedSizeBinary(UUID_BYTES),
    }
}

/// The type of the column that [`from_array`] makes of such an array, if it takes one.
pub fn column_type(data_type: &DataType) -> Option<Type> {
    Some(match *data_type {
        DataType::Boolean => Type::Bool,
        DataType::Int64 => Type::Int,
        DataType::Float64 => Type::Float,
        DataType::Decimal64(precision, scale) | DataType::Decimal128(precision, scale) => {
            Type::Decimal { precision, scale: scale.try_into().ok()? }.check().ok()?
        }
        DataType::Utf8 => Type::Text,
        DataType::Binary => Type::Bytes,
        DataType::Date32 => Type::Date,
        DataType::Timestamp(TimeUnit::Microsecond, _) => Type::Timestamp,
        DataType::FixedSizeBinary(UUID_BYTES) => Type::Uuid,
        _ => return None,
    })
}

/// The Arrow schema of these columns.
pub fn schema<'a>(columns: impl IntoIterator<Item = &'a ColumnDef>) -> SchemaRef {
    let field = |column: &ColumnDef| Field::new(&column.name, data_type(column.ty), column.nullable);
    Arc::new(Schema::new(columns.into_iter().map(field).collect::<Vec<_>>()))
}

/// A sound column as an array. Only bools, uuids and decimals of up to 18 digits are copied.
pub fn to_array(column: Column) -> ArrayRef {
    to_array_in(column, false)
}

/// The same, with decimals of up to 18 digits left in 64 bits if it is `narrow`.
pub(crate) fn to_array_in(column: Column, narrow: bool) -> ArrayRef {
    let (ty, len, has_nulls) = (column.ty(), column.len(), column.has_nulls());
    let (values, mut bits) = column.into_parts();
    let nulls = has_nulls.then(|| {
        bits.resize(len.div_ceil(8), 0);
        bits.iter_mut().for_each(|byte| *byte = !*byte);
        NullBuffer::new(BooleanBuffer::new(Buffer::from_vec(bits), 0, len))
    });
    let spans = |offsets: Vec<u32>| OffsetBuffer::new(ScalarBuffer::<i32>::from(Buffer::from_vec(offsets)));
    let decimals = |cells: Vec<i128>, nulls| Decimal128Array::new(cells.into(), nulls).with_data_type(data_type(ty));
    match (values, ty) {
        (Values::Bool(cells), _) => Arc::new(BooleanArray::new(cells.into(), nulls)),
        (Values::I32(cells), _) => Arc::new(Date32Array::new(cells.into(), nulls)),
        (Values::I64(cells), Type::Decimal { precision, scale }) if narrow => {
            let data_type = DataType::Decimal64(precision, scale as i8);
            Arc::new(Decimal64Array::new(cells.into(), nulls).with_data_type(data_type))
        }
        (Values::I64(cells), Type::Decimal { .. }) => {
            Arc::new(decimals(cells.into_iter().map(i128::from).collect(), nulls))
        }
        (Values::I64(cells), Type::Timestamp) => {
            Arc::new(TimestampMicrosecondArray::new(cells.into(), nulls).with_timezone(UTC))
        }
        (Values::I64(cells), _) => Arc::new(Int64Array::new(cells.into(), nulls)),
        (Values::I128(cells), Type::Uuid) => {
            let bytes: Vec<[u8; 16]> = cells.into_iter().map(|rank| Uuid::from_rank(rank).to_bytes()).collect();
            Arc::new(FixedSizeBinaryArray::new(UUID_BYTES, Buffer::from_vec(bytes.into_flattened()), nulls))
        }
        (Values::I128(cells), _) => Arc::new(decimals(cells, nulls)),
        (Values::F64(cells), _) => Arc::new(Float64Array::new(cells.into(), nulls)),
        (Values::Text { offsets, data }, _) => {
            Arc::new(StringArray::new(spans(offsets), Buffer::from_vec(data.into_bytes()), nulls))
        }
        (Values::Bytes { offsets, data }, _) => {
            Arc::new(BinaryArray::new(spans(offsets), Buffer::from_vec(data), nulls))
        }
    }
}

/// An array as a sound column of type `ty`. Refuses an array of another kind, and a value that does not fit.
pub fn from_array(array: &dyn Array, ty: Type) -> Result<Column> {
    let values = match (column_type(array.data_type()), ty) {
        (Some(Type::Decimal { scale, .. }), Type::Decimal { .. }) => return from_decimals(array, scale, ty),
        (Some(Type::Bool), Type::Bool) => {
            Values::Bool(array.as_boolean().iter().map(|cell| cell == Some(true)).collect())
        }
        (Some(Type::Int), Type::Int) => Values::I64(numbers::<Int64Type>(array)),
        (Some(Type::Float), Type::Float) => Values::F64(numbers::<Float64Type>(array)),
        (Some(Type::Date), Type::Date) => Values::I32(numbers::<Date32Type>(array)),
        (Some(Type::Timestamp), Type::Timestamp) => Values::I64(numbers::<TimestampMicrosecondType>(array)),
        (Some(Type::Uuid), Type::Uuid) => {
            let rank = |cell: Option<&[u8]>| Some(Uuid::from_bytes(cell?.try_into().ok()?).rank());
            Values::I128(array.as_fixed_size_binary().iter().map(|cell| rank(cell).unwrap_or(0)).collect())
        }
        (Some(Type::Text), Type::Text) => {
            let (offsets, data) = spans(array.as_string::<i32>());
            let data = String::from_utf8(data).map_err(|_| Error::refused("a text column is not UTF-8"))?;
            Values::Text { offsets, data }
        }
        (Some(Type::Bytes), Type::Bytes) => {
            let (offsets, data) = spans(array.as_binary::<i32>());
            Values::Bytes { offsets, data }
        }
        _ => return Err(Error::refused(format!("Arrow's {} cannot be read as {ty}", array.data_type()))),
    };
    let column = Column::from_parts(ty, values, null_bits(array));
    column.check()?;
    Ok(column)
}

/// A sound batch as a record batch of this schema.
pub fn to_record_batch(schema: SchemaRef, rows: Batch) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows.len()));
    RecordBatch::try_new_with_options(schema, rows.columns.into_iter().map(to_array).collect(), &options)
        .map_err(|error| Error::refused(format!("the rows do not match their columns: {error}")))
}

/// A record batch as a sound batch of these types, one for each of its columns.
pub fn from_record_batch(rows: &RecordBatch, types: impl IntoIterator<Item = Type>) -> Result<Batch> {
    let types: Vec<Type> = types.into_iter().collect();
    if types.len() != rows.num_columns() {
        return Err(Error::refused(format!("the rows have {} columns, not {}", rows.num_columns(), types.len())));
    }
    let convert = |(at, ty): (usize, Type)| {
        let name = rows.schema_ref().field(at).name();
        from_array(rows.column(at), ty).map_err(|error| error.context(format_args!("column `{name}`")))
    };
    Ok(Batch { columns: types.into_iter().enumerate().map(convert).collect::<Result<_>>()? })
}

fn from_decimals(array: &dyn Array, scale: u8, ty: Type) -> Result<Column> {
    let mantissas = match array.data_type() {
        DataType::Decimal64(..) => numbers::<Decimal64Type>(array).into_iter().map(i128::from).collect(),
        _ => numbers::<Decimal128Type>(array),
    };
    if let Type::Decimal { precision, scale: wanted } = ty
        && wanted == scale
        && mantissas.iter().map(|mantissa| mantissa.unsigned_abs()).max() < Some(10u128.pow(precision.into()))
    {
        let values = match precision {
            ..=Type::NARROW_DECIMAL_DIGITS_MAX => Values::I64(mantissas.iter().map(|&cell| cell as i64).collect()),
            _ => Values::I128(mantissas),
        };
        return Ok(Column::from_parts(ty, values, null_bits(array)));
    }
    // Cell by cell, which changes the scale, or names the value that does not fit.
    let mut column = Column::with_capacity(ty, array.len());
    for (row, mantissa) in mantissas.into_iter().enumerate() {
        column.push(if array.is_null(row) {
            ValueRef::Null
        } else {
            ValueRef::Decimal(Decimal::new(mantissa, scale))
        })?;
    }
    Ok(column)
}

/// Arrow leaves any value under a null, where a column has zero.
fn numbers<T: ArrowPrimitiveType>(array: &dyn Array) -> Vec<T::Native> {
    let array = array.as_primitive::<T>();
    if array.null_count() == 0 {
        array.values().to_vec()
    } else {
        array.iter().map(Option::unwrap_or_default).collect()
    }
}

fn spans<T: ByteArrayType<Offset = i32>>(array: &GenericByteArray<T>) -> (Vec<u32>, Vec<u8>) {
    let ends = array.value_offsets();
    if array.null_count() == 0 {
        let data = array.value_data()[ends[0] as usize..ends[array.len()] as usize].to_vec();
        return (ends.iter().map(|end| (end - ends[0]) as u32).collect(), data);
    }
    let (mut offsets, mut data) = (vec![0], Vec::new());
    for cell in array {
        data.extend_from_slice(cell.map_or(&[][..], AsRef::as_ref));
        offsets.push(data.len() as u32);
    }
    (offsets, data)
}

fn null_bits(array: &dyn Array) -> Vec<u8> {
    let mut bits = Vec::new();
    for row in array.nulls().map(|valid| !valid.inner()).iter().flat_map(BooleanBuffer::set_indices) {
        bits.resize(row / 8 + 1, 0);
        bits[row / 8] |= 1 << (row % 8);
    }
    bits
}
