//! PostgreSQL's types that are narrower than ours, and the bounds that they put on cells.

use std::ops::RangeInclusive;

use wasmgrid_record::{Column, Type, ValueRef, Values};

use crate::limits::VARCHAR_LENGTH_MAX;
use crate::{ColumnDef, Error, Result, SqlState};

/// A type of PostgreSQL's that a column's [`Type`] does not tell by itself.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    serde::Serialize,
    serde::Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub enum Declared {
    /// An int of 16 bits.
    Smallint,
    /// An int of 32 bits.
    Integer,
    /// A float in the range of one of 32 bits.
    Real,
    /// `numeric` with no precision or scale.
    Numeric,
    /// Text of at most so many characters.
    Varchar(Option<u32>),
    /// `timestamp without time zone`, held as if it were in UTC.
    Timestamp,
}

impl Declared {
    /// The type of the column that holds it.
    pub fn held_as(self) -> Type {
        match self {
            Self::Smallint | Self::Integer => Type::Int,
            Self::Real => Type::Float,
            Self::Numeric => Type::Decimal { precision: 38, scale: 10 },
            Self::Varchar(_) => Type::Text,
            Self::Timestamp => Type::Timestamp,
        }
    }
}

impl ColumnDef {
    /// A column of a declared type, which may be null.
    pub fn declared_as(name: impl Into<String>, declared: Declared) -> Self {
        Self { declared: Some(declared), ..Self::new(name, declared.held_as()) }
    }

    /// Its type as PostgreSQL writes it.
    pub fn sql_type(&self) -> String {
        let name = match (self.declared, self.ty) {
            (Some(Declared::Smallint), _) => "smallint",
            (Some(Declared::Integer), _) => "integer",
            (Some(Declared::Real), _) => "real",
            (Some(Declared::Numeric), _) => "numeric",
            (Some(Declared::Varchar(None)), _) => "character varying",
            (Some(Declared::Varchar(Some(length))), _) => return format!("character varying({length})"),
            (Some(Declared::Timestamp), _) => "timestamp without time zone",
            (None, Type::Bool) => "boolean",
            (None, Type::Int) => "bigint",
            (None, Type::Float) => "double precision",
            (None, Type::Decimal { precision, scale }) => return format!("numeric({precision},{scale})"),
            (None, Type::Text) => "text",
            (None, Type::Bytes) => "bytea",
            (None, Type::Date) => "date",
            (None, Type::Timestamp) => "timestamp with time zone",
            (None, Type::Uuid) => "uuid",
        };
        name.into()
    }

    /// Whether its declared type refuses some values of its type.
    #[inline]
    pub fn is_bounded(&self) -> bool {
        matches!(
            self.declared,
            Some(Declared::Smallint | Declared::Integer | Declared::Real | Declared::Varchar(Some(_)))
        )
    }

    /// Refuses cells, which are sound and of its type, if one is outside its declared type.
    #[inline]
    pub fn check_cells(&self, cells: &Column) -> Result<()> {
        if !self.is_bounded() || self.surely_fit(cells) {
            return Ok(());
        }
        (0..cells.len()).try_for_each(|row| self.check_value(cells.get(row)))
    }

    /// Refuses a value that is outside its declared type.
    pub fn check_value(&self, value: ValueRef<'_>) -> Result<()> {
        let (cause, state) = match (self.declared, value) {
            (_, ValueRef::Int(int)) if !self.int_range().contains(&int) => {
                ("is out of range", SqlState::NUMERIC_VALUE_OUT_OF_RANGE)
            }
            (Some(Declared::Real), ValueRef::Float(float)) if !is_real(float) => {
                ("is out of range", SqlState::NUMERIC_VALUE_OUT_OF_RANGE)
            }
            (Some(Declared::Varchar(Some(length))), ValueRef::Text(text)) if text.chars().count() > length as usize => {
                ("is too long", SqlState::STRING_DATA_RIGHT_TRUNCATION)
            }
            _ => return Ok(()),
        };
        Err(Error::refused(format!("{} {cause} for {}", value.quoted(), self.sql_type())).with_state(state))
    }

    /// The ints that it takes.
    pub fn int_range(&self) -> RangeInclusive<i64> {
        match self.declared {
            Some(Declared::Smallint) => i16::MIN.into()..=i16::MAX.into(),
            Some(Declared::Integer) => i32::MIN.into()..=i32::MAX.into(),
            _ => i64::MIN..=i64::MAX,
        }
    }

    pub(super) fn check_declared(&self) -> Result<()> {
        match self.declared {
            Some(declared) if declared.held_as() != self.ty => {
                Err(Error::refused(format!("{} is held as {}, not {}", self.sql_type(), declared.held_as(), self.ty)))
            }
            Some(Declared::Varchar(Some(length))) if !(1..=VARCHAR_LENGTH_MAX).contains(&length) => {
                let message = format!("the length of a varchar is 1 to {VARCHAR_LENGTH_MAX}");
                Err(Error::refused(message).with_state(SqlState::INVALID_PARAMETER_VALUE))
            }
            _ => Ok(()),
        }
    }

    /// Tells the usual case in one loop without branches.
    fn surely_fit(&self, cells: &Column) -> bool {
        match (self.declared, cells.values()) {
            (_, Values::I64(ints)) => {
                let (least, most) = self.int_range().into_inner();
                ints.iter().fold(true, |all, &int| all & (least <= int) & (int <= most))
            }
            (_, Values::F64(floats)) => floats.iter().fold(true, |all, &float| all & is_real(float)),
            (Some(Declared::Varchar(Some(length))), Values::Text { offsets, .. }) => {
                offsets.windows(2).fold(true, |all, ends| all & (ends[1] - ends[0] <= length))
            }
            _ => false,
        }
    }
}

/// Whether a float neither overflows nor vanishes in 32 bits.
fn is_real(float: f64) -> bool {
    let real = float as f32;
    real.is_infinite() == float.is_infinite() && (real == 0.0) == (float == 0.0)
}
