//! Roots, powers and logarithms of decimals. They are worked out to some 33 digits, and rounded as a quotient is.

use std::sync::LazyLock;

use arrow_array::ArrayRef;
use arrow_buffer::i256;
use wasmgrid_model::{Result, SqlState};

use super::arithmetic::divisor;
use super::call;
use super::math::{logarithm_of, root_of};
use super::overload::{NUMERIC, Overload, derived, function, rewrite};
use crate::SqlType::Int;
use crate::coerce::to_numeric;
use crate::eval::Call;
use crate::numeric::{DIGITS_MAX, POWERS, QUOTIENT_PLACES, digit_count, fit, overflow, quotient, round_off};
use crate::{Expr, Numeric, Places, SqlType, fail};

/// A result has no more digits that count, so that the error of the working cannot show.
const SURE_DIGITS: u8 = 30;

/// The working is in binary with this many places, which leaves room for any decimal's logarithm.
const BITS: u8 = 120;
const ONE: i128 = 1 << BITS;

static LN_2: LazyLock<i128> = LazyLock::new(|| ln_near_one(2 * ONE));
static LN_10: LazyLock<i128> = LazyLock::new(|| 3 * *LN_2 + ln_near_one(ONE + ONE / 4));

pub(super) static ALL: &[Overload] = &[
    derived("sqrt", &[NUMERIC], |args| Ok(rounded(args)), |call| of_one(call, sqrt)),
    derived("exp", &[NUMERIC], |args| Ok(rounded(args)), |call| of_one(call, |x, scale| exp(x.times(ONE), scale))),
    derived("ln", &[NUMERIC], |args| Ok(rounded(args)), |call| of_one(call, |x, scale| ratio(ln(x)?, ONE, scale))),
    derived("log", &[NUMERIC], |args| Ok(rounded(args)), |call| of_one(call, |x, scale| ratio(ln(x)?, *LN_10, scale))),
    derived(
        "log",
        &[NUMERIC, NUMERIC],
        |args| Ok(rounded(args)),
        |call| of_two(call, |base, x, scale| ratio(ln(x)?, ln(base)?, scale)),
    ),
    rewrite("log", &[Int, Int], |args| {
        call("log", args.into_iter().map(|it| to_numeric(it, false)).collect::<Result<_>>()?)
    }),
    derived("^", &[NUMERIC, NUMERIC], |args| Ok(rounded(args)), |call| of_two(call, power)),
    function("factorial", &[Int], SqlType::Numeric(Numeric::new(DIGITS_MAX, 0, Places::Fixed)), |call| {
        call.map(|count: i64| match count {
            ..0 => Err(fail("a negative number has no factorial").with_state(SqlState::NUMERIC_VALUE_OUT_OF_RANGE)),
            _ => fit((1..=count).try_fold(1i128, |product, factor| product.checked_mul(factor.into()))),
        })
    }),
];

#[derive(Clone, Copy)]
struct Decimal {
    digits: i128,
    scale: u8,
}

impl Decimal {
    fn unit(self) -> i128 {
        POWERS[usize::from(self.scale)]
    }

    fn times(self, factor: i128) -> i256 {
        wide(self.digits) * wide(factor) / wide(self.unit())
    }
}

fn rounded(arguments: &[Expr]) -> SqlType {
    let types = || arguments.iter().map(|argument| argument.ty().numeric());
    let scale = types().fold(QUOTIENT_PLACES, |scale, ty| scale.max(ty.scale)).min(SURE_DIGITS);
    SqlType::Numeric(Numeric::new(DIGITS_MAX, scale, types().fold(Places::Rounded, |places, ty| places.max(ty.places))))
}

/// About the work of one value.
const WORK: usize = 200;

fn of_one(call: &Call<'_>, function: fn(Decimal, u8) -> Result<i128>) -> Result<ArrayRef> {
    let (scale, to) = (call.scale(0), call.ty.numeric().scale);
    call.map(|digits: i128| call.budget.work(WORK).and_then(|()| function(Decimal { digits, scale }, to)))
}

fn of_two(call: &Call<'_>, function: fn(Decimal, Decimal, u8) -> Result<i128>) -> Result<ArrayRef> {
    let at = |at, digits| Decimal { digits, scale: call.scale(at) };
    call.map(|a: i128, b: i128| {
        call.budget.work(WORK).and_then(|()| function(at(0, a), at(1, b), call.ty.numeric().scale))
    })
}

fn wide(value: i128) -> i256 {
    i256::from_i128(value)
}

fn product(left: i128, right: i128) -> i128 {
    let size = (wide(left.abs()).wrapping_mul(wide(right.abs())) >> BITS).as_i128();
    size * left.signum() * right.signum()
}

fn ratio(dividend: i128, divisor: i128, scale: u8) -> Result<i128> {
    quotient(wide(dividend), wide(divisor), scale)
}

fn sqrt(x: Decimal, scale: u8) -> Result<i128> {
    root_of(x.digits < 0)?;
    if x.digits == 0 {
        return Ok(0);
    }
    let shift = 2 * scale - x.scale;
    let square = wide(x.digits) * wide(10).wrapping_pow(shift.into());
    // Each step doubles the digits that are right, and ends at the whole root or one above it.
    let guess = wide((x.digits as f64 * 10f64.powi(shift.into())).sqrt() as i128 + 1);
    let root = (0..2).fold(guess, |root, _| (root + square / root) >> 1u8);
    let root = if root * root > square { root - i256::ONE } else { root };
    fit(Some(root.as_i128() + i128::from(square - root * root > root)))
}

/// By the series of `2 atanh((x - 1) / (x + 1))`.
fn ln_near_one(x: i128) -> i128 {
    let first = ((wide(x - ONE) << BITS) / wide(x + ONE)).as_i128();
    let square = product(first, first);
    let powers = std::iter::successors(Some(first), |power| Some(product(*power, square)).filter(|next| *next != 0));
    2 * powers.zip((1..).step_by(2)).map(|(power, odd): (i128, i128)| power / odd).sum::<i128>()
}

fn ln(x: Decimal) -> Result<i128> {
    logarithm_of(x.digits <= 0)?;
    if x.digits == x.unit() {
        return Ok(0);
    }
    // The power of two that leaves between 3/4 and 3/2.
    let twos = (x.digits as u128 + x.digits as u128 / 3).ilog2() as u8;
    let rest = ((wide(x.digits) << BITS) >> twos).as_i128();
    Ok(ln_near_one(rest) + i128::from(twos) * *LN_2 - i128::from(x.scale) * *LN_10)
}

fn exp(x: i256, scale: u8) -> Result<i128> {
    let Some(x) = x.to_i128().filter(|x| x.unsigned_abs() < 80 << BITS) else {
        return if x.is_negative() { Ok(0) } else { Err(overflow()) };
    };
    let (twos, rest) = (x.div_euclid(*LN_2), x.rem_euclid(*LN_2));
    let (mut sum, mut term, mut count) = (0, ONE, 0);
    while term != 0 {
        (sum, count) = (sum + term, count + 1);
        term = product(term, rest) / count;
    }
    let digits = quotient(wide(sum), i256::ONE << (i128::from(BITS) - twos) as u8, scale)?;
    let unsure = digit_count(digits).saturating_sub(SURE_DIGITS);
    fit(Some(round_off(digits, unsure) * POWERS[usize::from(unsure)]))
}

fn power(base: Decimal, exponent: Decimal, scale: u8) -> Result<i128> {
    let whole = (exponent.digits % exponent.unit() == 0).then(|| exponent.digits / exponent.unit());
    root_of(base.digits < 0 && whole.is_none())?;
    if exponent.digits < 0 {
        divisor(base.digits)?;
    }
    if let Some(whole) = whole
        && let Ok(count) = u8::try_from(whole.unsigned_abs())
        && let Some(above) = wide(base.digits).checked_pow(count.into())
        && let Some(below) = wide(base.unit()).checked_pow(count.into())
        && let Ok(exact) = if whole < 0 { quotient(below, above, scale) } else { quotient(above, below, scale) }
    {
        return Ok(exact);
    }
    if base.digits == 0 {
        return Ok(0);
    }
    let size = exp(exponent.times(ln(Decimal { digits: base.digits.abs(), ..base })?), scale)?;
    Ok(if base.digits < 0 && whole.is_some_and(|whole| whole % 2 != 0) { -size } else { size })
}
