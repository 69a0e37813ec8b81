//! Writes the cells of a result, straight from its columns.

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Decimal128Type, Float64Type, Int64Type, IntervalMonthDayNanoType, Time64MicrosecondType,
    TimestampMicrosecondType,
};
use arrow_array::{Array, BinaryViewArray, BooleanArray, IntervalMonthDayNanoArray, ListArray, StringViewArray};
use arrow_schema::DataType;
use wasmgrid_expr::{self as expr, Constant, PgKind, PgType, ResultColumn, SqlType, Zone};
use wasmgrid_model::{Result, SqlState};
use wasmgrid_record::ValueRef;

use super::{EPOCH_DAYS, EPOCH_MICROS, numeric, with_length};
use crate::refused;

/// One value, however it is held.
#[derive(Clone, Copy)]
pub enum Cell<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    Decimal(i128, u8),
    Text(&'a [u8]),
    /// Of a `bytea` or a `uuid`.
    Bytes(&'a [u8]),
    Uuid([u8; 16]),
    Date(i32),
    Time(i64),
    Timestamp(i64),
    Interval(i32, i32, i64),
    Array(&'a ListArray, usize),
}

/// An array whose type has been looked at once.
pub struct Cells<'a> {
    with_nulls: Option<&'a dyn Array>,
    values: Values<'a>,
}

enum Values<'a> {
    Bool(&'a BooleanArray),
    Int(&'a [i64]),
    Float(&'a [f64]),
    Decimal(&'a [i128], u8),
    Text(&'a StringViewArray),
    Bytes(&'a BinaryViewArray),
    Date(&'a [i32]),
    Time(&'a [i64]),
    Timestamp(&'a [i64]),
    Interval(&'a IntervalMonthDayNanoArray),
    Array(&'a ListArray),
}

/// How a column's cells are written.
#[derive(Clone, Copy)]
pub struct Style {
    ty: PgType,
    is_binary: bool,
    zone: Zone,
    /// A table's plain `numeric` is held with more places than it was given.
    trims_zeros: bool,
}

impl<'a> From<ValueRef<'a>> for Cell<'a> {
    fn from(value: ValueRef<'a>) -> Self {
        match value {
            ValueRef::Null => Self::Null,
            ValueRef::Bool(value) => Self::Bool(value),
            ValueRef::Int(value) => Self::Int(value),
            ValueRef::Float(value) => Self::Float(value),
            ValueRef::Decimal(value) => Self::Decimal(value.mantissa(), value.scale()),
            ValueRef::Text(text) => Self::Text(text.as_bytes()),
            ValueRef::Bytes(bytes) => Self::Bytes(bytes),
            ValueRef::Date(date) => Self::Date(date.days()),
            ValueRef::Timestamp(time) => Self::Timestamp(time.micros()),
            ValueRef::Uuid(uuid) => Self::Uuid(uuid.to_bytes()),
        }
    }
}

impl<'a> Cells<'a> {
    pub fn of(array: &'a dyn Array) -> Result<Self> {
        let values = match array.data_type() {
            DataType::Boolean => Values::Bool(array.as_boolean()),
            DataType::Int64 => Values::Int(array.as_primitive::<Int64Type>().values()),
            DataType::Float64 => Values::Float(array.as_primitive::<Float64Type>().values()),
            DataType::Decimal128(_, scale) => {
                Values::Decimal(array.as_primitive::<Decimal128Type>().values(), *scale as u8)
            }
            DataType::Utf8View => Values::Text(array.as_string_view()),
            DataType::BinaryView => Values::Bytes(array.as_binary_view()),
            DataType::Date32 => Values::Date(array.as_primitive::<Date32Type>().values()),
            DataType::Time64(_) => Values::Time(array.as_primitive::<Time64MicrosecondType>().values()),
            DataType::Timestamp(..) => Values::Timestamp(array.as_primitive::<TimestampMicrosecondType>().values()),
            DataType::Interval(_) => Values::Interval(array.as_primitive::<IntervalMonthDayNanoType>()),
            DataType::List(_) => Values::Array(array.as_list()),
            other => return Err(refused(SqlState::INTERNAL_ERROR, format!("a result has a column of {other}"))),
        };
        Ok(Self { with_nulls: (array.null_count() > 0).then_some(array), values })
    }

    #[inline]
    pub fn get(&self, row: usize) -> Cell<'a> {
        match self.values {
            _ if self.with_nulls.is_some_and(|array| array.is_null(row)) => Cell::Null,
            Values::Bool(cells) => Cell::Bool(cells.value(row)),
            Values::Int(cells) => Cell::Int(cells[row]),
            Values::Float(cells) => Cell::Float(cells[row]),
            Values::Decimal(cells, scale) => Cell::Decimal(cells[row], scale),
            Values::Text(cells) => Cell::Text(cells.value(row).as_bytes()),
            Values::Bytes(cells) => Cell::Bytes(cells.value(row)),
            Values::Date(cells) => Cell::Date(cells[row]),
            Values::Time(cells) => Cell::Time(cells[row]),
            Values::Timestamp(cells) => Cell::Timestamp(cells[row]),
            Values::Interval(cells) => {
                Cell::Interval(cells.value(row).months, cells.value(row).days, cells.value(row).nanoseconds)
            }
            Values::Array(cells) => Cell::Array(cells, row),
        }
    }
}

impl Style {
    pub fn new(column: &ResultColumn, is_binary: bool, zone: Zone) -> Self {
        Self { ty: column.ty, is_binary, zone, trims_zeros: column.is_loose }
    }

    /// Writes a cell after its length.
    #[inline]
    pub fn write_sized(&self, out: &mut Vec<u8>, cell: Cell<'_>) -> Result<()> {
        if let Cell::Null = cell {
            out.extend_from_slice(&(-1i32).to_be_bytes());
            return Ok(());
        }
        with_length(out, 0, |out| self.write(out, cell))
    }

    /// Writes a cell, or nothing for null.
    #[inline]
    pub fn write(&self, out: &mut Vec<u8>, mut cell: Cell<'_>) -> Result<()> {
        match &mut cell {
            // The engine's ints all have 64 bits.
            Cell::Int(value) if !self.ty.kind.holds(*value) => return Err(self.ty.result_out_of_range()),
            Cell::Decimal(digits, scale) if self.trims_zeros => {
                while *scale > 0 && *digits % 10 == 0 {
                    (*digits, *scale) = (*digits / 10, *scale - 1);
                }
            }
            _ => {}
        }
        if self.is_binary { self.binary(out, cell) } else { self.text(out, cell) }
    }

    fn text(&self, out: &mut Vec<u8>, cell: Cell<'_>) -> Result<()> {
        let mut show = |value, ty| expr::write_text(out, &value, ty, self.zone);
        match (cell, self.ty.kind) {
            (Cell::Null, _) => {}
            (Cell::Bool(value), _) => out.push(if value { b't' } else { b'f' }),
            (Cell::Int(value), _) => out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes()),
            (Cell::Float(value), PgKind::Float4) => expr::write_real(out, value as f32),
            (Cell::Float(value), _) => expr::write_float(out, value),
            (Cell::Decimal(digits, scale), _) => expr::write_decimal(out, digits, scale),
            (Cell::Text(text), _) => out.extend_from_slice(text),
            (Cell::Bytes(bytes), PgKind::Uuid) => expr::write_uuid(out, bytes),
            (Cell::Bytes(bytes), _) => show(Constant::Bytes(bytes.into()), SqlType::Bytes),
            (Cell::Uuid(bytes), _) => expr::write_uuid(out, &bytes),
            (Cell::Date(days), _) => expr::write_date(out, days),
            (Cell::Time(micros), _) => show(Constant::Micros(micros), SqlType::Time),
            (Cell::Timestamp(micros), PgKind::Timestamp) => expr::write_timestamp(out, micros, None),
            (Cell::Timestamp(micros), _) => expr::write_timestamp(out, micros, Some(self.zone)),
            (Cell::Interval(months, days, micros), _) => {
                show(Constant::Interval(months, days, micros), SqlType::Interval)
            }
            (Cell::Array(cells, row), _) => {
                let ty = match cells.value_type() {
                    DataType::Decimal128(_, scale) => expr::Expr::parameter_decimal(0, scale as u8)?.ty().array()?,
                    _ => self.ty.sql_type(),
                };
                show(Constant::from_cell(cells, row, ty), ty);
            }
        }
        Ok(())
    }

    fn binary(&self, out: &mut Vec<u8>, cell: Cell<'_>) -> Result<()> {
        match (cell, self.ty.kind) {
            (Cell::Null, _) => {}
            (Cell::Bool(value), _) => out.push(value.into()),
            (Cell::Int(value), PgKind::Int2) => out.extend_from_slice(&(value as i16).to_be_bytes()),
            (Cell::Int(value), PgKind::Int4 | PgKind::Oid) => out.extend_from_slice(&(value as i32).to_be_bytes()),
            (Cell::Int(value), PgKind::Numeric) => numeric::write(out, value.into(), 0),
            (Cell::Int(value) | Cell::Time(value), _) => out.extend_from_slice(&value.to_be_bytes()),
            (Cell::Float(value), PgKind::Float4) => out.extend_from_slice(&(value as f32).to_be_bytes()),
            (Cell::Float(value), _) => out.extend_from_slice(&value.to_be_bytes()),
            (Cell::Decimal(digits, _), PgKind::Int8) => {
                out.extend_from_slice(&i64::try_from(digits).map_err(|_| self.ty.result_out_of_range())?.to_be_bytes());
            }
            (Cell::Decimal(digits, scale), _) => numeric::write(out, digits, scale),
            (Cell::Text([]), PgKind::Char) => out.push(0),
            (Cell::Text(bytes) | Cell::Bytes(bytes), _) => out.extend_from_slice(bytes),
            (Cell::Uuid(bytes), _) => out.extend_from_slice(&bytes),
            (Cell::Date(days), _) => out.extend_from_slice(&days.saturating_sub(EPOCH_DAYS).to_be_bytes()),
            (Cell::Timestamp(micros), _) => out.extend_from_slice(&micros.saturating_sub(EPOCH_MICROS).to_be_bytes()),
            (Cell::Interval(months, days, micros), _) => {
                out.extend_from_slice(&micros.to_be_bytes());
                out.extend([days, months].into_iter().flat_map(i32::to_be_bytes));
            }
            (Cell::Array(cells, row), _) => return self.binary_array(out, &cells.value(row)),
        }
        Ok(())
    }

    fn binary_array(&self, out: &mut Vec<u8>, items: &dyn Array) -> Result<()> {
        let (style, cells) = (Self { ty: self.ty.element().unwrap_or(self.ty), ..*self }, Cells::of(items)?);
        let head = [(!items.is_empty()).into(), (items.null_count() > 0).into(), style.ty.oid(), items.len() as u32, 1];
        out.extend(head[..if items.is_empty() { 3 } else { 5 }].iter().flat_map(|word| word.to_be_bytes()));
        (0..items.len()).try_for_each(|row| style.write_sized(out, cells.get(row)))
    }
}
