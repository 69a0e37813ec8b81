//! Reads a value that a client has sent.

use wasmgrid_expr::numeric::{DIGITS_MAX, POWERS};
use wasmgrid_expr::{Constant, Expr, PgKind, PgType, SqlType, Zone, read_parameter};
use wasmgrid_model::{Error, Result, SqlState};

use super::{DAY_MICROS, EPOCH_DAYS, EPOCH_MICROS, numeric, utf8};
use crate::limits::ARRAY_BYTES_MAX;
use crate::{refused, unsupported};

/// 4714 BC to 294000, in days since 2000. Infinity is outside.
const DAYS: std::ops::RangeInclusive<i64> = -2_451_545..=106_650_000;

/// What is left of something binary.
pub struct Bytes<'a>(pub &'a [u8]);

/// A constant of the type, or null if there are no bytes.
pub fn read(bytes: Option<&[u8]>, is_binary: bool, ty: PgType, zone: Zone) -> Result<Expr> {
    match (bytes, ty.element()) {
        (None, _) => Ok(Expr::Constant(Constant::Null, ty.sql_type())),
        (Some(bytes), Some(_)) if bytes.len() > ARRAY_BYTES_MAX => Err(refused(
            SqlState::PROGRAM_LIMIT_EXCEEDED,
            format!("an array takes at most {} MiB; send it in parts", ARRAY_BYTES_MAX >> 20),
        )),
        (Some(text), _) if !is_binary => read_parameter(utf8(text)?, ty, zone),
        (Some(bytes), Some(element)) => array(Bytes(bytes), element, zone),
        (Some(bytes), None) => scalar(Bytes(bytes), ty, zone),
    }
}

impl<'a> Bytes<'a> {
    pub fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (first, rest) = self.0.split_first_chunk().ok_or_else(malformed)?;
        self.0 = rest;
        Ok(*first)
    }

    pub fn int(&mut self) -> Result<i32> {
        self.take().map(i32::from_be_bytes)
    }

    /// A length and so many bytes, or null.
    pub fn cell(&mut self) -> Result<Option<&'a [u8]>> {
        match self.int()? {
            -1 => Ok(None),
            length => self.0.split_off(..length as u32 as usize).map(Some).ok_or_else(malformed),
        }
    }

    fn long(&mut self) -> Result<i64> {
        self.take().map(i64::from_be_bytes)
    }

    fn end<T>(self, value: T) -> Result<T> {
        if self.0.is_empty() { Ok(value) } else { Err(malformed()) }
    }
}

fn scalar(mut bytes: Bytes<'_>, ty: PgType, zone: Zone) -> Result<Expr> {
    let out_of_range = || refused(SqlState::DATETIME_FIELD_OVERFLOW, format!("a {ty} is infinite or out of range"));
    let value = match ty.kind {
        PgKind::Bool => Constant::Bool(bytes.take()? != [0]),
        PgKind::Int2 => Constant::Int(i16::from_be_bytes(bytes.take()?).into()),
        PgKind::Int4 => Constant::Int(bytes.int()?.into()),
        PgKind::Oid => Constant::Int(u32::from_be_bytes(bytes.take()?).into()),
        PgKind::Int8 => Constant::Int(bytes.long()?),
        PgKind::Float4 => Constant::Float(f64::from(f32::from_be_bytes(bytes.take()?)).to_bits()),
        PgKind::Float8 => Constant::Float(bytes.long()? as u64),
        PgKind::Numeric => {
            let (digits, scale) = numeric::read(&mut bytes)?;
            return bytes.end(Expr::parameter_decimal(digits, scale)?);
        }
        PgKind::Date => {
            let days = Some(bytes.int()?).filter(|days| DAYS.contains(&i64::from(*days)));
            Constant::Date(days.ok_or_else(out_of_range)? + EPOCH_DAYS)
        }
        PgKind::Time => {
            Constant::Micros(Some(bytes.long()?).filter(|it| (0..=DAY_MICROS).contains(it)).ok_or_else(out_of_range)?)
        }
        PgKind::Timestamp | PgKind::TimestampTz => {
            let micros = Some(bytes.long()?).filter(|micros| DAYS.contains(&micros.div_euclid(DAY_MICROS)));
            Constant::Micros(micros.ok_or_else(out_of_range)? + EPOCH_MICROS)
        }
        PgKind::Interval => {
            let (micros, days, months) = (bytes.long()?, bytes.int()?, bytes.int()?);
            Constant::Interval(months, days, micros)
        }
        PgKind::Uuid => Constant::Bytes(bytes.take::<16>()?[..].into()),
        PgKind::Bytea => Constant::Bytes(std::mem::take(&mut bytes.0).into()),
        PgKind::Char if bytes.0 == [0] => return read_parameter("", ty, zone),
        _ => return read_parameter(utf8(bytes.0)?, ty, zone),
    };
    bytes.end(Expr::Constant(value, ty.sql_type()))
}

fn array(mut bytes: Bytes<'_>, element: PgType, zone: Zone) -> Result<Expr> {
    let (dimensions, _has_nulls, oid) = (bytes.int()?, bytes.int()?, bytes.int()?);
    let (count, first) = if dimensions == 0 { (0, 1) } else { (bytes.int()?, bytes.int()?) };
    if !(0..=1).contains(&dimensions) || first != 1 && count > 0 {
        return Err(unsupported("such an array", "send one dimension, numbered from 1"));
    }
    if oid as u32 != element.oid() {
        return Err(refused(SqlState::DATATYPE_MISMATCH, format!("an array of {element} has elements of type {oid}")));
    }
    let (mut items, mut scales) = (Vec::new(), Vec::new());
    for _ in 0..count {
        let Expr::Constant(item, ty) = read(bytes.cell()?, true, element, zone)? else { return Err(malformed()) };
        items.push(item);
        scales.extend(if let SqlType::Numeric(numeric) = ty { Some(numeric.scale) } else { None });
    }
    let mut ty = element.sql_type();
    if let Some(&most) = scales.iter().max() {
        ty = Expr::parameter_decimal(0, most)?.ty();
        for (item, scale) in items.iter_mut().zip(scales) {
            if let Constant::Numeric(digits) = item {
                let wide = digits.checked_mul(POWERS[usize::from(most - scale)]);
                *digits = wide.filter(|it| it.abs() < POWERS[usize::from(DIGITS_MAX)]).ok_or_else(|| {
                    refused(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, "an array's decimals need over 38 digits; round them")
                })?;
            }
        }
    }
    bytes.end(Expr::Constant(Constant::Array(items.into()), ty.array()?))
}

#[cold]
pub fn malformed() -> Error {
    refused(SqlState::INVALID_BINARY_REPRESENTATION, "a binary value does not have the form of its type")
}
