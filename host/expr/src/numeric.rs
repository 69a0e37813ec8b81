//! Arithmetic on a decimal's digits, which are an `i128` below 10^38.

use arrow_buffer::i256;
use wasmgrid_model::{Error, Result, SqlState};

use crate::text_form::{invalid, trim};
use crate::text_out::{write_decimal, written};
use crate::{Conversion, Numeric, brief, fail};

/// The digits that a decimal may have.
pub const DIGITS_MAX: u8 = 38;

/// The least places of a quotient.
pub const QUOTIENT_PLACES: u8 = 16;

/// The powers of ten.
pub const POWERS: [i128; DIGITS_MAX as usize + 1] = {
    let (mut powers, mut at) = ([1; DIGITS_MAX as usize + 1], 1);
    while at < powers.len() {
        powers[at] = powers[at - 1] * 10;
        at += 1;
    }
    powers
};

/// `dividend * 10^shift / divisor`, rounded half away from zero. It fails past 38 digits.
pub fn quotient(dividend: i256, divisor: i256, shift: u8) -> Result<i128> {
    if divisor == i256::ZERO {
        return Err(division_by_zero());
    }
    if let (Some(dividend), Some(divisor), Some(factor)) =
        (dividend.to_i128(), divisor.to_i128(), POWERS.get(usize::from(shift)))
        && let Some(scaled) = dividend.checked_mul(*factor).filter(|scaled| *scaled != i128::MIN)
    {
        return fit(Some(divide_rounding(scaled, divisor)));
    }
    let negative = dividend.is_negative() != divisor.is_negative();
    let size = |value: i256| value.checked_abs().ok_or_else(overflow);
    let (dividend, divisor, ten) = (size(dividend)?, size(divisor)?, i256::from(10));
    let (mut whole, mut rest) = (dividend / divisor, dividend % divisor);
    let mut left = u32::from(shift);
    // Long division, by as many digits at a time as are sure to fit.
    while left > 0 {
        let room = ((rest.max(i256::ONE).leading_zeros().saturating_sub(1)) * 3 / 10).clamp(1, left);
        let scale = |value: i256| value.checked_mul(ten.wrapping_pow(room)).ok_or_else(overflow);
        let scaled = scale(rest)?;
        whole = scale(whole)?.checked_add(scaled / divisor).ok_or_else(overflow)?;
        (rest, left) = (scaled % divisor, left - room);
    }
    let rounded = fit(whole.to_i128().and_then(|whole| whole.checked_add((rest >= divisor - rest).into())))?;
    Ok(if negative { -rounded } else { rounded })
}

fn divide_rounding(dividend: i128, divisor: i128) -> i128 {
    let whole = match (i64::try_from(dividend), i64::try_from(divisor)) {
        (Ok(dividend), Ok(divisor @ 1..)) => (dividend / divisor).into(),
        _ => dividend / divisor,
    };
    let rest = (dividend - whole * divisor).unsigned_abs();
    if rest >= divisor.unsigned_abs() - rest { whole + dividend.signum() * divisor.signum() } else { whole }
}

/// Drops the last `count` digits, rounding half away from zero.
pub(crate) fn round_off(digits: i128, count: u8) -> i128 {
    POWERS.get(usize::from(count)).map_or(0, |unit| divide_rounding(digits, *unit))
}

pub(crate) fn digit_count(digits: i128) -> u8 {
    digits.unsigned_abs().checked_ilog10().map_or(0, |log| log as u8 + 1)
}

#[inline]
pub(crate) fn is_too_large(digits: i128) -> bool {
    digits.unsigned_abs() >= POWERS[DIGITS_MAX as usize] as u128
}

#[inline]
pub(crate) fn fit(digits: Option<i128>) -> Result<i128> {
    digits.filter(|digits| !is_too_large(*digits)).ok_or_else(overflow)
}

pub(crate) fn fit_in(digits: Option<i128>, ty: Numeric) -> Result<i128> {
    digits.filter(|digits| digits.unsigned_abs() < POWERS[usize::from(ty.precision)] as u128).ok_or_else(|| {
        fail(format!("numeric overflow: a value does not fit in decimal({},{})", ty.precision, ty.scale))
            .with_state(SqlState::NUMERIC_VALUE_OUT_OF_RANGE)
    })
}

/// The nearest float.
#[inline]
pub fn to_float(digits: i128, scale: u8) -> f64 {
    // Both are floats exactly, so that the division is the only rounding.
    if digits.unsigned_abs() < 1 << 53 && scale <= 18 {
        return digits as i64 as f64 / POWERS[usize::from(scale)] as i64 as f64;
    }
    // 10^scale is 5^scale and a power of two. The quotient has 64 bits or more, and its last says if any were dropped.
    if let Some(fives) = 5i64.checked_pow(scale.into()).filter(|_| digits != 0) {
        let (shift, fives) = (digits.unsigned_abs().leading_zeros(), fives as u128);
        let size = digits.unsigned_abs() << shift;
        let rounded = ((size / fives) | u128::from(!size.is_multiple_of(fives))) as f64;
        return digits.signum() as f64 * rounded * 0.5f64.powi(shift as i32 + i32::from(scale));
    }
    format!("{digits}e-{scale}").parse().unwrap_or(f64::NAN)
}

pub(crate) fn float_to_int(value: f64) -> Result<i64> {
    let rounded = value.round_ties_even();
    if (i64::MIN as f64..-(i64::MIN as f64)).contains(&rounded) { Ok(rounded as i64) } else { Err(int_overflow()) }
}

pub(crate) fn show(digits: i128, scale: u8) -> String {
    written(|out| write_decimal(out, digits, scale))
}

pub(crate) fn overflow() -> Error {
    fail("numeric overflow: a decimal has at most 38 digits; round the operands, or cast them to float")
        .with_state(SqlState::NUMERIC_VALUE_OUT_OF_RANGE)
}

pub(crate) fn too_many_places(value: String, places: u8) -> Error {
    fail(format!("{value} has more than {places} decimal places; cast it to decimal(p,s)"))
        .with_state(SqlState::NUMERIC_VALUE_OUT_OF_RANGE)
}

pub(crate) fn int_overflow() -> Error {
    fail("integer overflow: an int has 64 bits; cast it to decimal or float")
        .with_state(SqlState::NUMERIC_VALUE_OUT_OF_RANGE)
}

pub(crate) fn division_by_zero() -> Error {
    fail("division by zero; write a / nullif(b, 0) to get null instead").with_state(SqlState::DIVISION_BY_ZERO)
}

/// A decimal of any size, as it was written.
pub(crate) struct Digits {
    pub negative: bool,
    /// In ASCII, with no leading zero.
    pub digits: Vec<u8>,
    /// How many of them follow the point. It may be more than there are, or below zero.
    pub scale: i64,
}

impl Digits {
    pub fn parse(text: &str) -> Result<Self> {
        let written = trim(text);
        let unsigned = written.strip_prefix(['+', '-']).unwrap_or(written);
        if ["nan", "inf", "infinity"].iter().any(|name| unsigned.eq_ignore_ascii_case(name)) {
            return Err(
                fail(format!("a decimal cannot be {written}; use a float")).with_state(SqlState::FEATURE_NOT_SUPPORTED)
            );
        }
        let (number, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let all = || whole.bytes().chain(fraction.bytes());
        match exponent.parse::<i32>() {
            Ok(exponent) if all().next().is_some() && all().all(|digit| digit.is_ascii_digit()) => Ok(Self {
                negative: written.starts_with('-'),
                digits: all().skip_while(|digit| *digit == b'0').collect(),
                scale: fraction.len() as i64 - i64::from(exponent),
            }),
            _ => Err(invalid("numeric", text)),
        }
    }

    /// PostgreSQL keeps the 15 digits of a float that are sure to be meant.
    pub fn of_float(value: f64) -> Result<Self> {
        let mut it = Self::parse(&format!("{value:.14e}"))?;
        while it.digits.pop_if(|digit| *digit == b'0').is_some() {
            it.scale -= 1;
        }
        it.scale = if it.digits.is_empty() { 0 } else { it.scale };
        Ok(it)
    }

    /// Its digits at its own scale, and that scale.
    pub fn exact(&self) -> Result<(i128, u8)> {
        let scale = u8::try_from(self.scale.max(0)).ok().filter(|scale| *scale <= DIGITS_MAX).ok_or_else(overflow)?;
        Ok((fit(self.at_scale(scale.into(), false))?, scale))
    }

    pub fn to(&self, ty: Numeric, conversion: Conversion) -> Result<i128> {
        let dropped = (self.scale - i64::from(ty.scale)).max(0) as usize;
        if conversion == Conversion::Exact && self.digits.iter().rev().take(dropped).any(|digit| *digit != b'0') {
            let value = format!("{}e{}", brief(String::from_utf8_lossy(&self.digits)), -self.scale);
            return Err(too_many_places(value, ty.scale));
        }
        fit_in(self.at_scale(ty.scale.into(), conversion != Conversion::Truncate), ty)
    }

    /// Its digits at another scale, unless they overflow.
    pub fn at_scale(&self, scale: i64, round: bool) -> Option<i128> {
        let count = self.digits.len() as i64 + scale - self.scale;
        if self.digits.is_empty() || count < 0 {
            return Some(0);
        }
        let digit = |at: i64| self.digits.get(at as usize).map_or(0, |digit| i128::from(digit - b'0'));
        let kept = (0..count).try_fold(0i128, |sum, at| sum.checked_mul(10)?.checked_add(digit(at)))?;
        let size = kept.checked_add((round && digit(count) >= 5).into())?;
        Some(if self.negative { -size } else { size })
    }
}
