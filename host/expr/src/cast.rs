//! The casts that exist, and their kernels.

use arrow_array::ArrayRef;
use serde::{Deserialize, Serialize};
use wasmgrid_model::{Error, Result, SqlState};

use crate::constant::array_of;
use crate::eval::{Call, Datum};
use crate::numeric::{self, Digits, POWERS};
use crate::time::{self, Interval, MICROS_PER_DAY};
use crate::{Constant, Numeric, Places, SqlType, Zone, fail, text_form};

/// What a cast does with a value that its type cannot hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Conversion {
    /// It rounds, and fails on a value that is out of range.
    Round,
    /// It rounds, and gives null instead of failing.
    Try,
    /// It fails rather than drop a decimal's digit.
    Exact,
    /// It drops a decimal's further digits.
    Truncate,
    /// A decimal that is out of range becomes greater, or less, than all others. Only a comparison takes that.
    Saturate,
}

/// Refuses a cast that does not exist, or whose answer would not be PostgreSQL's.
pub(crate) fn check(from: SqlType, to: SqlType) -> Result<()> {
    use SqlType::{Array, Bool, Date, Float, Int, Text, Time, Timestamp, TimestampTz, Unknown};
    match (from, to) {
        (_, Text) => check_shown(from),
        (Array(from), Array(to)) => check(from.ty(), to.ty()),
        (Unknown | Text, _)
        | (Int | SqlType::Numeric(_) | Float, Int | SqlType::Numeric(_) | Float)
        | (Int, Bool)
        | (Bool, Int)
        | (Date | Timestamp | TimestampTz, Date | Timestamp | TimestampTz)
        | (Timestamp | TimestampTz | SqlType::Interval, Time)
        | (Time, SqlType::Interval) => Ok(()),
        _ if from == to => Ok(()),
        _ => {
            let hint = match (from, to) {
                (Date | Timestamp | TimestampTz | SqlType::Interval, Int | SqlType::Numeric(_) | Float) => {
                    "; write extract(epoch from x)"
                }
                (Int | SqlType::Numeric(_) | Float, Date | Timestamp | TimestampTz) => "; write to_timestamp(seconds)",
                (Int | SqlType::Numeric(_) | Float, SqlType::Interval) => "; write x * interval '1 second'",
                (Bool, SqlType::Numeric(_) | Float) => "; cast it to int first",
                _ => "",
            };
            Err(Error::refused(format!("{from} cannot be cast to {to}{hint}")).with_state(SqlState::CANNOT_COERCE))
        }
    }
}

/// Refuses to turn a decimal into text unless it has the places that PostgreSQL would show.
pub(crate) fn check_shown(ty: SqlType) -> Result<()> {
    match ty.element().unwrap_or(ty) {
        SqlType::Numeric(numeric) if numeric.places != Places::Fixed => Err(Error::refused(
            "a decimal with no fixed number of places, such as a quotient, cannot become text; \
             write round(x, 2) or cast it to decimal(p,s) first",
        )
        .with_state(SqlState::FEATURE_NOT_SUPPORTED)),
        _ => Ok(()),
    }
}

/// Whether a cast gives other values in other time zones.
pub(crate) fn needs_zone(from: SqlType, to: SqlType) -> bool {
    let is_zoned = |ty: SqlType| ty.element().unwrap_or(ty) == SqlType::TimestampTz;
    is_zoned(from) != is_zoned(to)
}

pub(crate) fn can_fail(from: SqlType, to: SqlType, conversion: Conversion) -> bool {
    use SqlType::{Bool, Date, Float, Int, Text, Time, Timestamp, TimestampTz, Unknown};
    match (from, to) {
        _ if matches!(conversion, Conversion::Try | Conversion::Saturate) => false,
        (SqlType::Numeric(from), SqlType::Numeric(to)) if conversion == Conversion::Exact && to.scale < from.scale => {
            true
        }
        (Int | SqlType::Numeric(_), SqlType::Numeric(to)) => {
            let from = from.numeric();
            to.whole() < from.whole() + u8::from(to.scale < from.scale)
        }
        (SqlType::Numeric(from), Int) => from.whole() >= Numeric::INT.precision,
        (Int | SqlType::Numeric(_), Float) | (Int, Bool) | (Bool, Int) | (Unknown, Text) => false,
        (Timestamp | TimestampTz, Date | Time | Timestamp | TimestampTz) => false,
        _ => true,
    }
}

pub(crate) fn run(call: &Call<'_>, conversion: Conversion) -> Result<ArrayRef> {
    use SqlType::{Array, Bool, Date, Float, Int, Text, Time, Timestamp, TimestampTz, Unknown};
    let call = &Call { lenient: conversion == Conversion::Try, ..*call };
    let (from, to, array) = (call.types[0], call.ty, &call.args[0].array);
    let zone = call.zone(1)?;
    match (from, to) {
        (Unknown | Text, Unknown | Text) => Ok(array.clone()),
        (Unknown | Text, _) => call.map(|text: &str| text_form::read_in(text, to, conversion, zone)),
        (Bool, Text) => call.map(|value: bool| value.to_string()),
        (_, Text) => call.map(|value: Constant| text_form::show_in(&value, from, zone)),
        (Int | SqlType::Numeric(_), SqlType::Numeric(to)) => rescale(call, to, conversion),
        (Float, SqlType::Numeric(to)) => call.map(|value: f64| Digits::of_float(value)?.to(to, conversion)),
        (Int, Float) => Ok(call.unary(|value: i64| value as f64)),
        (SqlType::Numeric(from), Float) => Ok(call.unary(|digits: i128| numeric::to_float(digits, from.scale))),
        (SqlType::Numeric(from), Int) => call.map(|digits: i128| {
            i64::try_from(numeric::round_off(digits, from.scale)).map_err(|_| numeric::int_overflow())
        }),
        (Float, Int) => call.map(numeric::float_to_int),
        (Int, Bool) => call.map(|value: i64| value != 0),
        (Bool, Int) => call.map(|value: bool| i64::from(value)),
        (Date, TimestampTz) if zone != Zone::UTC => call.map(|days: i32| zone.instant(time::midnight(days)?)),
        (Timestamp, TimestampTz) if zone != Zone::UTC => call.map(|micros: i64| zone.instant(micros)),
        (TimestampTz, Date) if zone != Zone::UTC => call.map(|micros: i64| zone.local(micros).map(time::date_of)),
        (TimestampTz, Time) if zone != Zone::UTC => {
            call.map(|micros: i64| zone.local(micros).map(|it| time::split(it).1))
        }
        (TimestampTz, Timestamp) if zone != Zone::UTC => call.map(|micros: i64| zone.local(micros)),
        (Date, Timestamp | TimestampTz) => call.map(time::midnight),
        (Timestamp | TimestampTz, Date) => Ok(call.unary(time::date_of)),
        (Timestamp | TimestampTz, Timestamp | TimestampTz) => Ok(call.unary(|micros: i64| micros)),
        (Timestamp | TimestampTz, Time) => Ok(call.unary(|micros: i64| micros.rem_euclid(MICROS_PER_DAY))),
        (SqlType::Interval, Time) => Ok(call.unary(|span: Interval| span.nanoseconds.rem_euclid(MICROS_PER_DAY))),
        (Time, SqlType::Interval) => Ok(call.unary(|micros: i64| Interval::new(0, 0, micros))),
        (Array(from), Array(to)) => call.map(|items: Constant| {
            let (types, rows) = ([from.ty()], items.items().len());
            let args = [&[Datum::column(array_of(items.items(), from.ty()))], &call.args[1..]].concat();
            let strict = if call.lenient { Conversion::Round } else { conversion };
            let cast = run(&Call { args: &args, types: &types, ty: to.ty(), rows, ..*call }, strict)?;
            Ok(Constant::Array((0..rows).map(|row| Constant::from_cell(&cast, row, to.ty())).collect()))
        }),
        _ if from == to => Ok(array.clone()),
        _ => Err(fail(format!("{from} cannot be cast to {to}"))),
    }
}

fn rescale(call: &Call<'_>, to: Numeric, conversion: Conversion) -> Result<ArrayRef> {
    let (from, array) = (call.types[0], &call.args[0].array);
    let scale = from.numeric().scale;
    let factor = POWERS[usize::from(to.scale.saturating_sub(scale))];
    if to.scale >= scale && !can_fail(from, call.ty, Conversion::Round) {
        return Ok(match from {
            SqlType::Int => call.unary(|value: i64| i128::from(value).wrapping_mul(factor)),
            _ if to.scale == scale => array.clone(),
            _ => call.unary(|digits: i128| digits.wrapping_mul(factor)),
        });
    }
    let convert = |digits: i128| {
        let scaled = match to.scale.checked_sub(scale) {
            Some(_) => digits.checked_mul(factor),
            None if conversion == Conversion::Exact && digits % POWERS[usize::from(scale - to.scale)] != 0 => {
                return Err(numeric::too_many_places(numeric::show(digits, scale), to.scale));
            }
            None => Some(numeric::round_off(digits, scale - to.scale)),
        };
        match numeric::fit_in(scaled, to) {
            Err(_) if conversion == Conversion::Saturate => Ok(digits.signum() * i128::MAX),
            fitted => fitted,
        }
    };
    match from {
        SqlType::Int => call.map(|value: i64| convert(value.into())),
        _ => call.map(convert),
    }
}
