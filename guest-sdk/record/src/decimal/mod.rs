//! Exact decimal numbers.

mod arithmetic;
mod text;

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};

/// An exact number: a 128-bit integer, which holds any 38 digits, and how many of them follow the point.
///
/// `+`, `-`, `*` and `sum` are exact or panic, and each has a checked form. There is no `/`, since a quotient needs
/// a scale: use [`divide`](Self::divide). Numbers compare and hash by value, so `1.5` equals `1.50`. In JSON a decimal
/// is a string.
///
/// ```
/// # use wasmgrid_record::Decimal;
/// let price: Decimal = "19.99".parse()?;
/// assert_eq!((price * 3).to_string(), "59.97");
/// assert_eq!(price.divide(3, 2).to_string(), "6.66");
/// # Ok::<(), wasmgrid_record::ValueError>(())
/// ```
#[derive(Clone, Copy, Default)]
pub struct Decimal {
    // The mantissa is `high * 2^64 + low`, wrapped to 128 bits. As `low` is signed, `high` is 0 for every number that
    // fits 64 bits, so sums and comparisons of those need no carry. An `i128` field would also align the type to 16
    // bytes, and make a map's entries half as large again.
    low: i64,
    high: i64,
    // At most 255. A `u8` would leave padding, which Wasm copies in overlapping pieces that stall the processor.
    scale: u64,
}

pub(crate) const POWERS_OF_TEN: [i128; Decimal::DIGITS_MAX as usize + 1] = {
    let mut powers = [1; Decimal::DIGITS_MAX as usize + 1];
    let mut at = 1;
    while at < powers.len() {
        powers[at] = powers[at - 1] * 10;
        at += 1;
    }
    powers
};

impl Decimal {
    /// The most digits in a column, and the most after the point.
    pub const DIGITS_MAX: u8 = 38;
    /// 0.
    pub const ZERO: Self = Self::new(0, 0);
    /// 1.
    pub const ONE: Self = Self::new(1, 0);

    /// `mantissa` divided by ten to the power of `scale`.
    #[inline]
    pub const fn new(mantissa: i128, scale: u8) -> Self {
        let low = mantissa as i64;
        Self { low, high: ((mantissa >> 64) as i64).wrapping_sub(low >> 63), scale: scale as u64 }
    }

    /// As [`new`](Self::new), for digits that fit 64 bits.
    #[inline]
    pub const fn from_digits(mantissa: i64, scale: u8) -> Self {
        Self { low: mantissa, high: 0, scale: scale as u64 }
    }

    /// The digits, without the point.
    #[inline]
    pub const fn mantissa(self) -> i128 {
        ((self.high as i128) << 64).wrapping_add(self.low as i128)
    }

    /// How many digits follow the point.
    #[inline]
    pub const fn scale(self) -> u8 {
        self.scale as u8
    }

    /// Whether it is 0.
    #[inline]
    pub const fn is_zero(self) -> bool {
        self.low | self.high == 0
    }

    /// Whether it is below 0.
    #[inline]
    pub const fn is_negative(self) -> bool {
        self.mantissa() < 0
    }

    /// The same number at another scale, or `None` if a digit would be lost.
    #[inline]
    pub fn rescale(self, scale: u8) -> Option<Self> {
        if scale == self.scale() {
            Some(self)
        } else {
            Some(Self::new(shift(self.mantissa(), self.scale(), scale)?, scale))
        }
    }

    /// The same number with no zeros at the end of its fraction.
    pub fn normalize(mut self) -> Self {
        while self.scale() > 0 {
            let (quotient, 0) = divide_with_remainder(self.mantissa(), 10) else { break };
            self = Self::new(quotient, self.scale() - 1);
        }
        self
    }

    /// The number as an integer, if it is whole and fits.
    pub fn to_i64(self) -> Option<i64> {
        self.rescale(0)?.mantissa().try_into().ok()
    }

    /// The nearest float.
    pub fn to_f64(self) -> f64 {
        // Both operands are exact up to these bounds, so the one division rounds correctly.
        if self.mantissa().unsigned_abs() <= 1 << f64::MANTISSA_DIGITS && self.scale() <= 18 {
            return self.low as f64 / POWERS_OF_TEN[usize::from(self.scale())] as i64 as f64;
        }
        self.to_string().parse().expect("a decimal's text is a float's")
    }
}

/// The mantissa at another scale, unless a digit would be lost.
fn shift(mantissa: i128, from: u8, to: u8) -> Option<i128> {
    if mantissa == 0 || from == to {
        return Some(mantissa);
    }
    let factor = *POWERS_OF_TEN.get(usize::from(to.abs_diff(from)))?;
    if to >= from {
        return multiply(mantissa, factor);
    }
    let (quotient, remainder) = divide_with_remainder(mantissa, factor);
    (remainder == 0).then_some(quotient)
}

/// Wasm has no 128-bit multiplication or division, and the library's are slow, so both try 64 bits first.
#[inline]
fn multiply(left: i128, right: i128) -> Option<i128> {
    match (i32::try_from(left), i32::try_from(right)) {
        (Ok(left), Ok(right)) => Some((i64::from(left) * i64::from(right)).into()),
        _ if i64::try_from(left).is_ok() && i64::try_from(right).is_ok() => Some(left.wrapping_mul(right)),
        _ => left.checked_mul(right),
    }
}

/// `divisor` is above zero.
#[inline]
fn divide_with_remainder(dividend: i128, divisor: i128) -> (i128, i128) {
    match (i64::try_from(dividend), i64::try_from(divisor)) {
        (Ok(dividend), Ok(divisor)) => ((dividend / divisor).into(), (dividend % divisor).into()),
        _ => (dividend / divisor, dividend % divisor),
    }
}

impl Ord for Decimal {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        if (self.scale ^ other.scale) as i64 | self.high | other.high == 0 {
            return self.low.cmp(&other.low);
        }
        compare(self.mantissa(), self.scale(), other.mantissa(), other.scale())
    }
}

/// A `Decimal` argument is passed in memory. Taking the parts lets a caller's loop keep its decimals in registers.
#[cold]
#[inline(never)]
fn compare(left: i128, left_scale: u8, right: i128, right_scale: u8) -> Ordering {
    // One that overflows at the other's scale is the further from zero.
    match left_scale.cmp(&right_scale) {
        Ordering::Equal => left.cmp(&right),
        Ordering::Less => shift(left, left_scale, right_scale).map_or(left.cmp(&0), |left| left.cmp(&right)),
        Ordering::Greater => shift(right, right_scale, left_scale).map_or(0.cmp(&right), |right| left.cmp(&right)),
    }
}

impl PartialOrd for Decimal {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Decimal {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Decimal {}

impl Hash for Decimal {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let Self { low, high, scale } = self.normalize();
        (low, high, scale).hash(state);
    }
}

macro_rules! from_integers {
    ($($integer:ty),*) => {$(
        impl From<$integer> for Decimal {
            #[inline]
            fn from(number: $integer) -> Self {
                Self::new(number as i128, 0)
            }
        }
    )*};
}

from_integers!(i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, usize);
