//! The operators on numbers. Each is exact, or for floats and quotients correctly rounded, or it fails.

use arrow_array::ArrayRef;
use arrow_buffer::i256;
use wasmgrid_model::{Result, SqlState};

use super::overload::{NUMERIC, Overload, derived, function, rewrite};
use crate::SqlType::{Float, Int};
use crate::eval::Call;
use crate::numeric::{
    DIGITS_MAX, POWERS, QUOTIENT_PLACES, digit_count, division_by_zero, fit, int_overflow, is_too_large, quotient,
};
use crate::{Constant, Expr, Numeric, Places, SqlType, fail};

pub(super) static ALL: &[Overload] = &[
    function("+", &[Int, Int], Int, |call| ints(call, i64::overflowing_add)),
    function("-", &[Int, Int], Int, |call| ints(call, i64::overflowing_sub)),
    function("*", &[Int, Int], Int, |call| ints(call, i64::overflowing_mul)),
    function("/", &[Int, Int], Int, |call| {
        call.map(|a: i64, b: i64| a.checked_div(divisor(b)?).ok_or_else(int_overflow))
    })
    .fails_if(has_risky_divisor),
    function("%", &[Int, Int], Int, |call| call.map(|a: i64, b: i64| divisor(b).map(|b| a.wrapping_rem(b))))
        .fails_if(has_risky_divisor),
    function("-", &[Int], Int, |call| call.map(|a: i64| a.checked_neg().ok_or_else(int_overflow))),
    function("abs", &[Int], Int, |call| call.map(|a: i64| a.checked_abs().ok_or_else(int_overflow))),
    function("&", &[Int, Int], Int, |call| ints(call, |a, b| (a & b, false))).safe(),
    function("|", &[Int, Int], Int, |call| ints(call, |a, b| (a | b, false))).safe(),
    function("#", &[Int, Int], Int, |call| ints(call, |a, b| (a ^ b, false))).safe(),
    function("<<", &[Int, Int], Int, |call| ints(call, |a, b| (a.wrapping_shl(b as u32), false))).safe(),
    function(">>", &[Int, Int], Int, |call| ints(call, |a, b| (a.wrapping_shr(b as u32), false))).safe(),
    function("~", &[Int], Int, |call| Ok(call.unary(|a: i64| !a))).safe(),
    function("gcd", &[Int, Int], Int, |call| call.map(|a: i64, b: i64| int(gcd(a, b).into()))),
    function("lcm", &[Int, Int], Int, |call| {
        call.map(|a: i64, b: i64| int(u128::from(a.unsigned_abs() / gcd(a, b).max(1)) * u128::from(b.unsigned_abs())))
    }),
    function("+", &[Float, Float], Float, |call| floats(call, |a, b| a + b, |_, _| true)),
    function("-", &[Float, Float], Float, |call| floats(call, |a, b| a - b, |_, _| true)),
    function("*", &[Float, Float], Float, |call| floats(call, |a, b| a * b, |a, b| a == 0.0 || b == 0.0)),
    function("/", &[Float, Float], Float, divide_floats),
    function("%", &[Float, Float], Float, |call| call.map(|a: f64, b: f64| divisor(b).map(|b| a % b))),
    function("-", &[Float], Float, |call| Ok(call.unary(|a: f64| -a))).safe(),
    function("abs", &[Float], Float, |call| Ok(call.unary(f64::abs))).safe(),
    derived("+", &[NUMERIC, NUMERIC], |args| aligned(args, 1), |call| add(call, i128::wrapping_add)).fails_if(is_full),
    derived("-", &[NUMERIC, NUMERIC], |args| aligned(args, 1), |call| add(call, i128::wrapping_sub)).fails_if(is_full),
    derived("*", &[NUMERIC, NUMERIC], |args| product_type(args), multiply).fails_if(is_full),
    derived("/", &[NUMERIC, NUMERIC], |args| Ok(quotient_type(args)), divide),
    derived(
        "%",
        &[NUMERIC, NUMERIC],
        |args| aligned(args, 0),
        |call| call.map(|a: i128, b: i128| divisor(b).map(|b| a % b)),
    ),
    derived("div", &[NUMERIC, NUMERIC], whole_quotient_type, |call| {
        call.map(|a: i128, b: i128| divisor(b).map(|b| a / b))
    }),
    derived("-", &[NUMERIC], |args| Ok(args[0].ty()), |call| Ok(call.unary(i128::wrapping_neg))).safe(),
    derived("abs", &[NUMERIC], |args| Ok(args[0].ty()), |call| Ok(call.unary(i128::wrapping_abs))).safe(),
    rewrite("+", &[Int], itself),
    rewrite("+", &[Float], itself),
    rewrite("+", &[NUMERIC], itself),
];

fn itself(mut arguments: Vec<Expr>) -> Result<Expr> {
    Ok(arguments.swap_remove(0))
}

#[inline]
fn ints(call: &Call<'_>, operation: impl Fn(i64, i64) -> (i64, bool) + Copy) -> Result<ArrayRef> {
    call.binary(operation, |a, b| match operation(a, b) {
        (value, false) => Ok(value),
        (_, true) => Err(int_overflow()),
    })
}

fn int(size: u128) -> Result<i64> {
    size.try_into().map_err(|_| int_overflow())
}

fn gcd(a: i64, b: i64) -> u64 {
    let (mut a, mut b) = (a.unsigned_abs(), b.unsigned_abs());
    while b != 0 {
        (a, b) = (b, a % b);
    }
    a
}

#[inline]
pub(super) fn divisor<T: Default + PartialEq>(value: T) -> Result<T> {
    if value == T::default() { Err(division_by_zero()) } else { Ok(value) }
}

fn has_risky_divisor(arguments: &[Expr], _: SqlType) -> bool {
    !matches!(arguments[1].constant(), Some(Constant::Int(1..)))
}

/// Fails on an infinity that no argument was, and on a zero that stands for something too small.
#[inline]
pub(super) fn checked_float(value: f64, may_be_infinite: bool, may_be_zero: bool) -> Result<f64> {
    if value.is_infinite() && !may_be_infinite {
        Err(fail("float overflow: a value is out of range").with_state(SqlState::NUMERIC_VALUE_OUT_OF_RANGE))
    } else if value == 0.0 && !may_be_zero {
        Err(fail("float underflow: a value is too near to zero").with_state(SqlState::NUMERIC_VALUE_OUT_OF_RANGE))
    } else {
        Ok(value)
    }
}

#[inline]
fn floats(
    call: &Call<'_>,
    operation: impl Fn(f64, f64) -> f64 + Copy,
    may_be_zero: impl Fn(f64, f64) -> bool + Copy,
) -> Result<ArrayRef> {
    let quick = |a, b| {
        let value = operation(a, b);
        (value, value.is_infinite() | ((value == 0.0) & !may_be_zero(a, b)))
    };
    call.binary(quick, |a, b| checked_float(operation(a, b), a.is_infinite() || b.is_infinite(), may_be_zero(a, b)))
}

fn divide_floats(call: &Call<'_>) -> Result<ArrayRef> {
    call.binary(
        |a: f64, b| (a / b, !(a / b).is_finite() | ((a / b == 0.0) & (a != 0.0))),
        |a, b| {
            if a.is_nan() {
                Ok(a)
            } else {
                checked_float(a / divisor(b)?, a.is_infinite(), a == 0.0 || b.is_infinite())
            }
        },
    )
}

/// Whether a result may need more digits than a decimal has.
pub(super) fn is_full(_: &[Expr], ty: SqlType) -> bool {
    ty.numeric().precision == DIGITS_MAX
}

/// Brings decimals to one scale. The result has that scale, and `carry` more whole digits than the largest.
pub(super) fn aligned(arguments: &mut Vec<Expr>, carry: u8) -> Result<SqlType> {
    let types = || arguments.iter().map(|argument| argument.ty().numeric());
    let (whole, scale) = types().fold((0, 0), |(whole, scale), ty| (ty.whole().max(whole), ty.scale.max(scale)));
    let places = types().map(|ty| ty.places).max().unwrap_or(Places::Fixed);
    let rescale = |argument: Expr| {
        let own = argument.ty().numeric();
        argument.coerce(SqlType::Numeric(if own.scale == scale {
            own
        } else {
            Numeric::new(own.whole(), scale, own.places)
        }))
    };
    *arguments = arguments.drain(..).map(rescale).collect::<Result<_>>()?;
    Ok(SqlType::Numeric(Numeric::new(whole + carry, scale, places)))
}

#[inline]
fn add(call: &Call<'_>, operation: impl Fn(i128, i128) -> i128 + Copy) -> Result<ArrayRef> {
    // A sum of two decimals that wraps around is still too large.
    let sure = |a, b| fit(Some(operation(a, b)));
    if is_full(&[], call.ty) {
        call.binary(|a, b| (operation(a, b), is_too_large(operation(a, b))), sure)
    } else {
        call.binary(|a, b| (operation(a, b), false), sure)
    }
}

fn product_type(arguments: &[Expr]) -> Result<SqlType> {
    let (left, right) = (arguments[0].ty().numeric(), arguments[1].ty().numeric());
    let (places, exact) = (left.places.max(right.places), left.scale + right.scale);
    let scale = match left.places.min(right.places) >= Places::Rounded || exact > DIGITS_MAX {
        true if places >= Places::Rounded => left.scale.max(right.scale),
        true => {
            return Err(fail(format!("numeric overflow: a product has {exact} places; round its factors first"))
                .with_state(SqlState::NUMERIC_VALUE_OUT_OF_RANGE));
        }
        false => exact,
    };
    Ok(SqlType::Numeric(Numeric::new(left.whole() + right.whole() + u8::from(scale < exact), scale, places)))
}

fn multiply(call: &Call<'_>) -> Result<ArrayRef> {
    let dropped = call.scale(0) + call.scale(1) - call.ty.numeric().scale;
    if dropped > 0 {
        let unit = i256::from_i128(POWERS[usize::from(dropped)]);
        return call.map(|a: i128, b: i128| quotient(i256::from_i128(a).wrapping_mul(i256::from_i128(b)), unit, 0));
    }
    // A product of two numbers of 64 bits is one instruction, and has at most 38 digits.
    let narrow = |digits: i128| i128::from(digits as i64);
    call.binary(|a, b| (narrow(a) * narrow(b), (narrow(a) != a) | (narrow(b) != b)), |a, b| fit(a.checked_mul(b)))
}

fn quotient_type(arguments: &[Expr]) -> SqlType {
    let (left, right) = (arguments[0].ty().numeric(), arguments[1].ty().numeric());
    let (mut whole, mut scale) = (left.whole() + right.scale + 1, left.scale.max(QUOTIENT_PLACES));
    if let (Some(Constant::Numeric(a)), Some(Constant::Numeric(b))) = (arguments[0].constant(), arguments[1].constant())
    {
        let at = |scale: u8| quotient(i256::from_i128(*a), i256::from_i128(*b), scale + right.scale - left.scale);
        if let Some((fitting, digits)) = (left.scale..=scale).rev().find_map(|scale| Some((scale, at(scale).ok()?))) {
            (whole, scale) = (digit_count(digits).saturating_sub(fitting), fitting);
        }
    }
    SqlType::Numeric(Numeric::new(whole, scale, Places::Rounded.max(left.places).max(right.places)))
}

fn divide(call: &Call<'_>) -> Result<ArrayRef> {
    let shift = call.ty.numeric().scale + call.scale(1) - call.scale(0);
    call.map(|a: i128, b: i128| quotient(i256::from_i128(a), i256::from_i128(b), shift))
}

fn whole_quotient_type(arguments: &mut Vec<Expr>) -> Result<SqlType> {
    aligned(arguments, 0)?;
    Ok(SqlType::Numeric(Numeric::new(arguments[0].ty().numeric().precision, 0, Places::Fixed)))
}
