//! Rounding numbers, and sorting them into buckets.

use arrow_array::ArrayRef;
use arrow_buffer::i256;
use wasmgrid_model::{Result, SqlState};

use super::arithmetic::{aligned, checked_float, is_full};
use super::call;
use super::overload::{NUMERIC, Overload, derived, function, rewrite};
use crate::SqlType::{Float, Int};
use crate::coerce::{to_numeric, with_places_needed};
use crate::eval::Call;
use crate::numeric::{DIGITS_MAX, Digits, POWERS, fit, int_overflow, overflow, round_off};
use crate::{Constant, Expr, Numeric, Places, SqlType, fail};

/// The range check of a cast to `smallint`.
pub(crate) const SMALLINT: &str = "as smallint";

pub(super) static ALL: &[Overload] = &[
    function("round", &[Float], Float, |call| Ok(call.unary(f64::round_ties_even))).safe(),
    function("trunc", &[Float], Float, |call| Ok(call.unary(f64::trunc))).safe(),
    function("ceil", &[Float], Float, |call| Ok(call.unary(f64::ceil))).safe(),
    function("floor", &[Float], Float, |call| Ok(call.unary(f64::floor))).safe(),
    function("sign", &[Float], Float, |call| Ok(call.unary(|a: f64| f64::from(i8::from(a > 0.0) - i8::from(a < 0.0)))))
        .safe(),
    derived("round", &[NUMERIC, Int], rounded_type, |call| to_places(call, round_off)).optional(1).fails_if(is_full),
    derived("trunc", &[NUMERIC, Int], rounded_type, |call| to_places(call, cut_off)).optional(1).fails_if(is_full),
    rewrite("round", &[Int, Int], |args| of_int("round", args)),
    rewrite("trunc", &[Int, Int], |args| of_int("trunc", args)),
    function("round", &[Float, Int], Float, |call| call.map(|a: f64, places: i64| float_to_places(a, places, true))),
    function("trunc", &[Float, Int], Float, |call| call.map(|a: f64, places: i64| float_to_places(a, places, false))),
    derived(
        "floor",
        &[NUMERIC],
        |args| Ok(whole_type(args)),
        |call| {
            let unit = POWERS[usize::from(call.scale(0))];
            Ok(call.unary(|digits: i128| digits.div_euclid(unit)))
        },
    )
    .safe(),
    derived(
        "ceil",
        &[NUMERIC],
        |args| Ok(whole_type(args)),
        |call| {
            let unit = POWERS[usize::from(call.scale(0))];
            Ok(call.unary(|digits: i128| digits.wrapping_neg().div_euclid(unit).wrapping_neg()))
        },
    )
    .safe(),
    function("sign", &[NUMERIC], SqlType::Numeric(Numeric::new(1, 0, Places::Fixed)), |call| {
        Ok(call.unary(i128::signum))
    })
    .safe(),
    function(SMALLINT, &[Int], Int, |call| {
        call.map(|a: i64| {
            i16::try_from(a).map(i64::from).map_err(|_| {
                fail(format!("overflow: {a} is not a smallint")).with_state(SqlState::NUMERIC_VALUE_OUT_OF_RANGE)
            })
        })
    }),
    function("width_bucket", &[Float, Float, Float, Int], Int, |call| call.map(float_bucket)),
    derived("width_bucket", &[NUMERIC, NUMERIC, NUMERIC, Int], bucket_type, |call| {
        let scale = call.types[0].numeric().scale;
        call.map(|value, from, to, count| decimal_bucket([value, from, to], scale, count))
    }),
];

/// An int with places is a decimal, though a float would be preferred.
fn of_int(name: &str, mut arguments: Vec<Expr>) -> Result<Expr> {
    let value = to_numeric(arguments.remove(0), false)?;
    call(name, [value].into_iter().chain(arguments).collect())
}

fn whole_type(arguments: &[Expr]) -> SqlType {
    SqlType::Numeric(Numeric::new(arguments[0].ty().numeric().whole() + 1, 0, Places::Fixed))
}

fn rounded_type(arguments: &mut Vec<Expr>) -> Result<SqlType> {
    let places = match arguments.get(1).map(Expr::constant) {
        None | Some(Some(Constant::Null)) => 0,
        Some(Some(Constant::Int(places))) => *places,
        _ => {
            let own = arguments[0].ty().numeric();
            return Ok(SqlType::Numeric(Numeric::new(own.whole() + 1, own.scale, own.places.max(Places::Varying))));
        }
    };
    let scale = u8::try_from(places.max(0)).ok().filter(|scale| *scale <= DIGITS_MAX).ok_or_else(overflow)?;
    let value = with_places_needed(arguments.remove(0), places);
    let own = value.ty().numeric();
    arguments.insert(0, value);
    // Zeros after a quotient's last digit are not its digits.
    let places = if scale > own.scale && own.places >= Places::Rounded { Places::Rounded } else { Places::Fixed };
    Ok(SqlType::Numeric(Numeric::new(own.whole() + 1, scale, places)))
}

fn cut_off(digits: i128, count: u8) -> i128 {
    POWERS.get(usize::from(count)).map_or(0, |unit| digits / unit)
}

#[inline]
fn to_places(call: &Call<'_>, drop: impl Fn(i128, u8) -> i128) -> Result<ArrayRef> {
    let (from, to) = (i64::from(call.scale(0)), i64::from(call.ty.numeric().scale));
    call.map(|digits: i128, places: Option<i64>| {
        let places = places.unwrap_or(0).clamp(-100, from);
        match drop(digits, (from - places) as u8) {
            0 => Ok(0),
            kept => fit(POWERS.get((to - places) as usize).and_then(|unit| kept.checked_mul(*unit))),
        }
    })
}

/// Rounds the digits that the float prints as, half away from zero. PostgreSQL has no such function.
fn float_to_places(value: f64, places: i64, round: bool) -> Result<f64> {
    let places = places.clamp(-400, 400);
    if !value.is_finite() {
        return Ok(value);
    }
    // Away from a tie, the error of one product cannot change the answer.
    if let Some(unit) = usize::try_from(places).ok().and_then(|at| POWERS[..=18].get(at)).map(|unit| *unit as f64)
        && let scaled = value * unit
        && round
        && scaled.abs() < 1e12
        && (scaled.fract().abs() - 0.5).abs() > 1e-3
    {
        return Ok(scaled.round() / unit + 0.0);
    }
    let digits = Digits::parse(&format!("{value:e}"))?;
    let Some(kept) = digits.at_scale(places, round).filter(|_| places < digits.scale) else { return Ok(value) };
    checked_float(format!("{kept}e{}", -places).parse().unwrap_or(f64::NAN), false, true)
}

fn bucket_type(arguments: &mut Vec<Expr>) -> Result<SqlType> {
    let count = arguments.split_off(3);
    aligned(arguments, 0)?;
    arguments.extend(count);
    Ok(Int)
}

/// The bucket of a value outside the bounds, or else `inside`'s.
fn bucket<T: PartialOrd>(value: T, from: T, to: T, count: i64, inside: impl Fn() -> i64) -> Result<i64> {
    if count <= 0 || from == to {
        return Err(fail("width_bucket needs a count above zero, and bounds that differ"));
    }
    let (before, after) = if from < to { (value < from, value >= to) } else { (value > from, value <= to) };
    if before { Ok(0) } else { (if after { count } else { inside() }).checked_add(1).ok_or_else(int_overflow) }
}

fn float_bucket(value: f64, from: f64, to: f64, count: i64) -> Result<i64> {
    if value.is_nan() || !((to - from) * count as f64).is_finite() {
        return Err(fail("width_bucket needs finite bounds, and a value that is not NaN"));
    }
    // PostgreSQL adds the 1 before it cuts off the fraction, which can round up.
    bucket(value, from, to, count, || (count as f64 * (value - from) / (to - from) + 1.0) as i64 - 1)
}

fn decimal_bucket([value, from, to]: [i128; 3], scale: u8, count: i64) -> Result<i64> {
    let past = |digits| (i256::from_i128(digits) - i256::from_i128(from)).wrapping_abs();
    bucket(value, from, to, count, || {
        let (dividend, divisor) = (past(value) * i256::from(count), past(to));
        (dividend / divisor).as_i128() as i64 + i64::from(rounds_up_to_whole(dividend, divisor, scale))
    })
}

/// PostgreSQL rounds a quotient to 16 digits or so, counted in groups of four, before it cuts off the fraction.
fn rounds_up_to_whole(dividend: i256, divisor: i256, scale: u8) -> bool {
    const PLACES_MIN: i32 = 8;
    let twice_lacking = (divisor - dividend % divisor) * i256::from(2);
    let does_at = |places: i32| {
        i256::from(10)
            .checked_pow(places as u32)
            .and_then(|unit| unit.checked_mul(twice_lacking))
            .is_some_and(|it| it <= divisor)
    };
    // The place and the value of a number's first group.
    let first_group = |number: i256| {
        let digits = number.to_string();
        let power = digits.len() as i32 - 1 - i32::from(scale);
        (power.div_euclid(4), format!("{digits}000")[..=power.rem_euclid(4) as usize].parse::<u32>().unwrap_or(0))
    };
    does_at(PLACES_MIN) && {
        let ((above, first), (below, second)) = (first_group(dividend), first_group(divisor));
        does_at((16 - 4 * (above - below - i32::from(first <= second))).max(scale.into()).max(PLACES_MIN))
    }
}
