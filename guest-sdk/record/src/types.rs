//! The types that a column can have.

use std::fmt;
use std::str::FromStr;

use crate::{Decimal, ValueError};

/// A column's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[cfg_attr(feature = "rkyv", derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize))]
pub enum Type {
    /// True or false.
    Bool,
    /// A signed 64-bit integer.
    Int,
    /// A 64-bit float. Never part of a key.
    Float,
    /// An exact number.
    Decimal {
        /// Digits in all, 1 to 38.
        precision: u8,
        /// Digits after the point, at most `precision`.
        scale: u8,
    },
    /// UTF-8 text.
    Text,
    /// Any bytes.
    Bytes,
    /// A day, in the years 1 to 9999.
    Date,
    /// An instant in UTC, in microseconds, in the years 1 to 9999.
    Timestamp,
    /// A universally unique identifier of 128 bits.
    Uuid,
}

impl Type {
    /// Decimals of up to this many digits are held as `i64`.
    pub const NARROW_DECIMAL_DIGITS_MAX: u8 = 18;

    const PLAIN: [Self; 8] =
        [Self::Bool, Self::Int, Self::Float, Self::Text, Self::Bytes, Self::Date, Self::Timestamp, Self::Uuid];

    /// Refuses a decimal whose precision or scale is out of range.
    pub fn check(self) -> Result<Self, ValueError> {
        match self {
            Self::Decimal { precision, scale }
                if !(1..=Decimal::DIGITS_MAX).contains(&precision) || scale > precision =>
            {
                Err(ValueError::new(format!(
                    "{self} is not a type: the precision is 1 to {}, and the scale at most the precision",
                    Decimal::DIGITS_MAX
                )))
            }
            _ => Ok(self),
        }
    }

    /// The code, precision and scale of the WIT's `column-type`.
    #[inline]
    pub const fn codes(self) -> (u8, u8, u8) {
        match self {
            Self::Bool => (1, 0, 0),
            Self::Int => (2, 0, 0),
            Self::Float => (3, 0, 0),
            Self::Decimal { precision, scale } => (4, precision, scale),
            Self::Text => (5, 0, 0),
            Self::Bytes => (6, 0, 0),
            Self::Date => (7, 0, 0),
            Self::Timestamp => (8, 0, 0),
            Self::Uuid => (9, 0, 0),
        }
    }

    /// Reads the WIT's `column-type`.
    pub fn from_codes(codes: (u8, u8, u8)) -> Result<Self, ValueError> {
        let (code, precision, scale) = codes;
        let found = Self::PLAIN.into_iter().chain([Self::Decimal { precision, scale }]).find(|ty| ty.codes() == codes);
        found
            .ok_or_else(|| ValueError::new(format!("no type has code {code}, precision {precision}, scale {scale}")))?
            .check()
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bool => "bool",
            Self::Int => "int",
            Self::Float => "float",
            Self::Decimal { precision, scale } => return write!(f, "decimal({precision},{scale})"),
            Self::Text => "text",
            Self::Bytes => "bytes",
            Self::Date => "date",
            Self::Timestamp => "timestamp",
            Self::Uuid => "uuid",
        })
    }
}

impl FromStr for Type {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let name: String = text.split_whitespace().collect::<String>().to_ascii_lowercase();
        let decimal = || {
            let (precision, scale) = name.strip_prefix("decimal(")?.strip_suffix(')')?.split_once(',')?;
            Some(Self::Decimal { precision: precision.parse().ok()?, scale: scale.parse().ok()? })
        };
        let found = Self::PLAIN.into_iter().find(|ty| ty.to_string() == name).or_else(decimal);
        found.map(Self::check).unwrap_or_else(|| {
            Err(ValueError::new(format!(
                "{text:?} is not a type; use bool, int, float, decimal(p,s), text, bytes, date, timestamp or uuid"
            )))
        })
    }
}
