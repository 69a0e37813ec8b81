//! One cell, owned or borrowed, and its plain text form.

use std::fmt;

use crate::{Date, Decimal, Timestamp, Type, Uuid};

/// One cell.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "the variants are those of `Type`")]
pub enum Value {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    Decimal(Decimal),
    Text(String),
    Bytes(Vec<u8>),
    Date(Date),
    Timestamp(Timestamp),
    Uuid(Uuid),
}

/// One cell, borrowed from a column or a [`Value`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the variants are those of `Type`")]
pub enum ValueRef<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    Decimal(Decimal),
    Text(&'a str),
    Bytes(&'a [u8]),
    Date(Date),
    Timestamp(Timestamp),
    Uuid(Uuid),
}

/// Why a value cannot be read, or does not fit. The caller adds which column it was for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ValueError(String);

impl Value {
    /// Reads the text that `Display` writes. Whether a decimal fits its column is checked when it is pushed.
    pub fn parse(ty: Type, text: &str) -> Result<Self, ValueError> {
        let bad = |wanted| ValueError::unreadable(text, wanted);
        Ok(match ty {
            Type::Bool => Self::Bool(text.to_ascii_lowercase().parse().map_err(|_| bad("true or false"))?),
            Type::Int => Self::Int(text.parse().map_err(|_| bad("a whole number of at most 64 bits"))?),
            Type::Float => {
                // Rust reads a number that is too large as infinity.
                let overflowed = |x: &f64| x.is_infinite() && text.contains(|c: char| c.is_ascii_digit());
                Self::Float(text.parse().ok().filter(|x| !overflowed(x)).ok_or_else(|| bad("a float"))?)
            }
            Type::Decimal { .. } => Self::Decimal(text.parse()?),
            Type::Text => Self::Text(text.to_owned()),
            Type::Bytes => Self::Bytes(parse_hex(text).ok_or_else(|| bad("bytes in hexadecimal, such as 0x00ff"))?),
            Type::Date => Self::Date(text.parse()?),
            Type::Timestamp => Self::Timestamp(text.parse()?),
            Type::Uuid => Self::Uuid(text.parse()?),
        })
    }

    /// Borrows the cell.
    #[inline]
    pub fn as_ref(&self) -> ValueRef<'_> {
        match self {
            Self::Null => ValueRef::Null,
            Self::Bool(v) => ValueRef::Bool(*v),
            Self::Int(v) => ValueRef::Int(*v),
            Self::Float(v) => ValueRef::Float(*v),
            Self::Decimal(v) => ValueRef::Decimal(*v),
            Self::Text(v) => ValueRef::Text(v),
            Self::Bytes(v) => ValueRef::Bytes(v),
            Self::Date(v) => ValueRef::Date(*v),
            Self::Timestamp(v) => ValueRef::Timestamp(*v),
            Self::Uuid(v) => ValueRef::Uuid(*v),
        }
    }
}

impl ValueRef<'_> {
    /// Copies the cell.
    pub fn to_value(self) -> Value {
        match self {
            Self::Null => Value::Null,
            Self::Bool(v) => Value::Bool(v),
            Self::Int(v) => Value::Int(v),
            Self::Float(v) => Value::Float(v),
            Self::Decimal(v) => Value::Decimal(v),
            Self::Text(v) => Value::Text(v.to_owned()),
            Self::Bytes(v) => Value::Bytes(v.to_owned()),
            Self::Date(v) => Value::Date(v),
            Self::Timestamp(v) => Value::Timestamp(v),
            Self::Uuid(v) => Value::Uuid(v),
        }
    }

    /// The cell as a message shows it: text is quoted and escaped, and anything long is cut.
    pub fn quoted(self) -> String {
        const CHARS_MAX: usize = 60;
        let text = self.to_string();
        let shown: String = text.chars().take(CHARS_MAX).collect();
        let more = if shown.len() < text.len() { "…" } else { "" };
        if matches!(self, Self::Text(_)) { format!("{shown:?}{more}") } else { format!("{shown}{more}") }
    }
}

impl fmt::Display for ValueRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            Self::Bool(v) => v.fmt(f),
            Self::Int(v) => v.fmt(f),
            Self::Float(v) => write!(f, "{v:?}"),
            Self::Decimal(v) => v.fmt(f),
            Self::Text(v) => v.fmt(f),
            Self::Bytes(v) => f.write_str("0x").and_then(|()| v.iter().try_for_each(|byte| write!(f, "{byte:02x}"))),
            Self::Date(v) => v.fmt(f),
            Self::Timestamp(v) => v.fmt(f),
            Self::Uuid(v) => v.fmt(f),
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_ref().fmt(f)
    }
}

impl ValueError {
    /// An error with this message.
    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }

    #[cold]
    pub(crate) fn unreadable(text: &str, wanted: &str) -> Self {
        Self(format!("{} is not {wanted}", ValueRef::Text(text).quoted()))
    }
}

impl fmt::Display for ValueError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for ValueError {}

fn parse_hex(text: &str) -> Option<Vec<u8>> {
    let (pairs, []) = text.strip_prefix("0x")?.as_bytes().as_chunks::<2>() else { return None };
    let digit = |byte: u8| char::from(byte).to_digit(16);
    pairs.iter().map(|&[high, low]| Some((digit(high)? * 16 + digit(low)?) as u8)).collect()
}
