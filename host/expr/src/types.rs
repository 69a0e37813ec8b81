//! SQL's types, and the Arrow types that hold them.

use std::fmt;
use std::sync::Arc;

use arrow_schema::{DataType, Field, FieldRef, IntervalUnit, TimeUnit};
use serde::{Deserialize, Serialize};
use wasmgrid_model::{ColumnDef, Declared, Error, Result, SqlState};
use wasmgrid_record::Type;
use wasmgrid_store::arrow::UTC;

use crate::numeric::DIGITS_MAX;

/// The type of an expression.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum SqlType {
    /// `NULL` or `'text'`, before its use has given it a type.
    Unknown,
    /// True or false.
    Bool,
    /// An integer of 64 bits.
    Int,
    /// A decimal of up to 38 digits.
    Numeric(Numeric),
    /// A float of 64 bits.
    Float,
    /// UTF-8, ordered by its bytes.
    Text,
    /// PostgreSQL's `bytea`.
    Bytes,
    /// A UUID's 16 bytes, held as bytes are.
    Uuid,
    /// Days since 1970.
    Date,
    /// Microseconds since midnight.
    Time,
    /// Microseconds since 1970 on a clock of no particular zone.
    Timestamp,
    /// Microseconds since 1970 in UTC.
    TimestampTz,
    /// Months, days and microseconds. Arrow's field for nanoseconds holds the microseconds.
    Interval,
    /// An array of one dimension, numbered from 1.
    Array(Element),
}

/// The type of an array's elements: any [`SqlType`] but an array or `Unknown`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each is the SqlType of its name")]
pub enum Element {
    Bool,
    Int,
    Numeric(Numeric),
    Float,
    Text,
    Bytes,
    Uuid,
    Date,
    Time,
    Timestamp,
    TimestampTz,
    Interval,
}

/// What is known of every value of a decimal expression.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Numeric {
    /// No value has more digits. Kernels skip their overflow checks on the strength of it.
    pub precision: u8,
    /// The digits after the point.
    pub scale: u8,
    /// How those compare with PostgreSQL's.
    pub places: Places,
}

/// PostgreSQL gives each decimal value its own scale, and we give one to each expression. Combining two gives the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Places {
    /// PostgreSQL shows every value with exactly `scale` places.
    Fixed,
    /// The value is exact, but PostgreSQL may show it with other trailing zeros.
    Varying,
    /// It derives from a quotient.
    Rounded,
    /// It derives from the average of ints: `Rounded` in an expression, but a float in a result.
    Mean,
}

impl Numeric {
    /// Holds every int.
    pub const INT: Self = Self::new(19, 0, Places::Fixed);

    /// Room for `whole` digits before the point, as far as 38 digits allow.
    pub const fn new(whole: u8, scale: u8, places: Places) -> Self {
        let digits = whole.saturating_add(scale);
        let precision = if digits > DIGITS_MAX { DIGITS_MAX } else { digits };
        Self { precision: if precision == 0 { 1 } else { precision }, scale, places }
    }

    /// The digits before the point.
    pub const fn whole(self) -> u8 {
        self.precision.saturating_sub(self.scale)
    }
}

impl SqlType {
    /// The type of the arrays that hold it.
    pub fn arrow(self) -> DataType {
        match self {
            Self::Bool => DataType::Boolean,
            Self::Int => DataType::Int64,
            Self::Numeric(numeric) => DataType::Decimal128(DIGITS_MAX, numeric.scale as i8),
            Self::Float => DataType::Float64,
            Self::Unknown | Self::Text => DataType::Utf8View,
            Self::Bytes | Self::Uuid => DataType::BinaryView,
            Self::Date => DataType::Date32,
            Self::Time => DataType::Time64(TimeUnit::Microsecond),
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::TimestampTz => DataType::Timestamp(TimeUnit::Microsecond, Some(UTC.into())),
            Self::Interval => DataType::Interval(IntervalUnit::MonthDayNano),
            Self::Array(element) => DataType::List(element.field()),
        }
    }

    /// The type of a cache's column, as it was declared.
    pub fn of(column: &ColumnDef) -> Self {
        match (column.declared, Self::of_column(column.ty)) {
            (Some(Declared::Timestamp), _) => Self::Timestamp,
            (Some(Declared::Numeric), Self::Numeric(it)) => Self::Numeric(Numeric { places: Places::Varying, ..it }),
            (_, ty) => ty,
        }
    }

    /// The type of a column's cells.
    pub fn of_column(ty: Type) -> Self {
        match ty {
            Type::Bool => Self::Bool,
            Type::Int => Self::Int,
            Type::Float => Self::Float,
            Type::Decimal { precision, scale } => Self::Numeric(Numeric { precision, scale, places: Places::Fixed }),
            Type::Text => Self::Text,
            Type::Bytes => Self::Bytes,
            Type::Uuid => Self::Uuid,
            Type::Date => Self::Date,
            Type::Timestamp => Self::TimestampTz,
        }
    }

    /// The type of a result's column.
    pub fn result_type(self) -> Type {
        match self {
            Self::Bool => Type::Bool,
            Self::Int => Type::Int,
            Self::Float | Self::Numeric(Numeric { places: Places::Mean, .. }) => Type::Float,
            Self::Numeric(Numeric { precision, scale, .. }) => Type::Decimal { precision: precision.max(scale), scale },
            Self::Bytes => Type::Bytes,
            Self::Uuid => Type::Uuid,
            Self::Date => Type::Date,
            Self::Timestamp | Self::TimestampTz => Type::Timestamp,
            Self::Unknown | Self::Text | Self::Time | Self::Interval | Self::Array(_) => Type::Text,
        }
    }

    /// The type of an array of these.
    pub fn array(self) -> Result<Self> {
        Ok(Self::Array(match self {
            Self::Bool => Element::Bool,
            Self::Int => Element::Int,
            Self::Numeric(numeric) => Element::Numeric(numeric),
            Self::Float => Element::Float,
            Self::Unknown | Self::Text => Element::Text,
            Self::Bytes => Element::Bytes,
            Self::Uuid => Element::Uuid,
            Self::Date => Element::Date,
            Self::Time => Element::Time,
            Self::Timestamp => Element::Timestamp,
            Self::TimestampTz => Element::TimestampTz,
            Self::Interval => Element::Interval,
            Self::Array(_) => {
                return Err(Error::refused("an array of arrays is not supported; join them with ||")
                    .with_state(SqlState::FEATURE_NOT_SUPPORTED));
            }
        }))
    }

    /// The type of its elements, if it is an array.
    pub fn element(self) -> Option<Self> {
        if let Self::Array(element) = self { Some(element.ty()) } else { None }
    }

    /// A decimal's description, or that of the decimals that hold every int.
    pub(crate) fn numeric(self) -> Numeric {
        if let Self::Numeric(numeric) = self { numeric } else { Numeric::INT }
    }
}

impl Element {
    pub(crate) fn ty(self) -> SqlType {
        match self {
            Self::Bool => SqlType::Bool,
            Self::Int => SqlType::Int,
            Self::Numeric(numeric) => SqlType::Numeric(numeric),
            Self::Float => SqlType::Float,
            Self::Text => SqlType::Text,
            Self::Bytes => SqlType::Bytes,
            Self::Uuid => SqlType::Uuid,
            Self::Date => SqlType::Date,
            Self::Time => SqlType::Time,
            Self::Timestamp => SqlType::Timestamp,
            Self::TimestampTz => SqlType::TimestampTz,
            Self::Interval => SqlType::Interval,
        }
    }

    pub(crate) fn field(self) -> FieldRef {
        Arc::new(Field::new_list_field(self.ty().arrow(), true))
    }
}

impl fmt::Display for SqlType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unknown => "unknown",
            Self::Bool => "boolean",
            Self::Int => "bigint",
            Self::Numeric(_) => "numeric",
            Self::Float => "double precision",
            Self::Text => "text",
            Self::Bytes => "bytea",
            Self::Uuid => "uuid",
            Self::Date => "date",
            Self::Time => "time",
            Self::Timestamp => "timestamp",
            Self::TimestampTz => "timestamptz",
            Self::Interval => "interval",
            Self::Array(element) => return write!(f, "{}[]", element.ty()),
        })
    }
}
