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
}

impl Type {
    /// Decimals of up to this many digits are held as `i64`.
    pub const NARROW_DECIMAL_DIGITS_MAX: u8 = 18;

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
        })
    }
}

impl FromStr for Type {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let name: String = text.split_whitespace().collect::<String>().to_ascii_lowercase();
        let plain = [Self::Bool, Self::Int, Self::Float, Self::Text, Self::Bytes, Self::Date, Self::Timestamp];
        let decimal = || {
            let (precision, scale) = name.strip_prefix("decimal(")?.strip_suffix(')')?.split_once(',')?;
            Some(Self::Decimal { precision: precision.parse().ok()?, scale: scale.parse().ok()? })
        };
        let found = plain.into_iter().find(|ty| ty.to_string() == name).or_else(decimal);
        found.map(Self::check).unwrap_or_else(|| {
            Err(ValueError::new(format!(
                "{text:?} is not a type; use bool, int, float, decimal(p,s), text, bytes, date or timestamp"
            )))
        })
    }
}
