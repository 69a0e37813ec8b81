//! Arithmetic that is exact or fails, and rounds only when asked.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Mul, MulAssign, Neg, Sub, SubAssign};

use super::{Decimal, POWERS_OF_TEN, multiply, shift};

impl Decimal {
    /// The sum, at the larger scale, or `None` if it does not fit.
    #[inline]
    pub fn checked_add(self, other: Self) -> Option<Self> {
        // A total starts as a zero of scale 0, so this is nearly as common as equal scales.
        if self.scale < other.scale && self.is_zero() {
            return Some(other);
        }
        self.combine(other, i64::checked_add, i128::checked_add)
    }

    /// The difference, at the larger scale, or `None` if it does not fit.
    #[inline]
    pub fn checked_sub(self, other: Self) -> Option<Self> {
        self.combine(other, i64::checked_sub, i128::checked_sub)
    }

    /// The product, or `None` if it does not fit. Its scale is the sum of the two, less any zeros that have no room.
    #[inline]
    pub fn checked_mul(self, other: Self) -> Option<Self> {
        let product = |left: Self, right: Self| {
            let product =
                Self::new(multiply(left.mantissa(), right.mantissa())?, left.scale().checked_add(right.scale())?);
            product.rescale(product.scale().min(Self::DIGITS_MAX))
        };
        product(self, other).or_else(|| product(self.normalize(), other.normalize()))
    }

    /// As [`divide`](Self::divide), or `None` where that panics.
    pub fn checked_divide(self, divisor: impl Into<Self>, scale: u8) -> Option<Self> {
        self.quotient(divisor.into(), scale)
    }

    /// The quotient with `scale` digits after the point. A half rounds away from zero.
    ///
    /// Panics if the divisor is zero or the quotient does not fit.
    #[track_caller]
    pub fn divide(self, divisor: impl Into<Self>, scale: u8) -> Self {
        let divisor = divisor.into();
        assert!(!divisor.is_zero(), "division by zero: {self} / {divisor}");
        let Some(quotient) = self.quotient(divisor, scale) else { overflow(self, "/", divisor) };
        quotient
    }

    /// The nearest number with `scale` digits after the point. A half rounds away from zero.
    ///
    /// Panics if that does not fit.
    #[track_caller]
    pub fn round(self, scale: u8) -> Self {
        self.divide(Self::ONE, scale)
    }

    /// The number without its sign.
    #[track_caller]
    pub fn abs(self) -> Self {
        if self.is_negative() { -self } else { self }
    }

    /// Adds or subtracts, in 64 bits if both numbers and the result fit them.
    #[inline(always)]
    fn combine(
        self,
        other: Self,
        narrow: impl Fn(i64, i64) -> Option<i64>,
        wide: impl Fn(i128, i128) -> Option<i128>,
    ) -> Option<Self> {
        if (self.scale ^ other.scale) as i64 | self.high | other.high == 0
            && let Some(low) = narrow(self.low, other.low)
        {
            return Some(Self { low, high: 0, scale: other.scale });
        }
        let (mantissa, scale) = combine_wide(self.mantissa(), self.scale(), other.mantissa(), other.scale(), wide)?;
        Some(Self::new(mantissa, scale))
    }

    fn quotient(self, other: Self, scale: u8) -> Option<Self> {
        if other.is_zero() || scale > Self::DIGITS_MAX {
            return None;
        }
        let (dividend, divisor) = (self.mantissa().unsigned_abs(), other.mantissa().unsigned_abs());
        let zeros = i32::from(scale) + i32::from(other.scale()) - i32::from(self.scale());
        let power = POWERS_OF_TEN.get(zeros.unsigned_abs() as usize).map(|power| power.unsigned_abs());
        let magnitude = if zeros < 0 {
            // A divisor past 128 bits is more than twice any dividend.
            power.and_then(|power| divisor.checked_mul(power)).map_or(Some(0), |by| long_division(dividend, by, 0))?
        } else if let Some(shifted) = power.and_then(|power| dividend.checked_mul(power)) {
            long_division(shifted, divisor, 0)?
        } else {
            long_division(dividend, divisor, zeros)?
        };
        let negative = self.is_negative() != other.is_negative();
        let mantissa = if negative { 0i128.checked_sub_unsigned(magnitude)? } else { magnitude.try_into().ok()? };
        Some(Self::new(mantissa, scale))
    }
}

/// The result's mantissa, at the larger scale. It takes the parts for the reason that `compare` does.
#[cold]
#[inline(never)]
fn combine_wide(
    left: i128,
    left_scale: u8,
    right: i128,
    right_scale: u8,
    operation: impl Fn(i128, i128) -> Option<i128>,
) -> Option<(i128, u8)> {
    let scale = left_scale.max(right_scale);
    Some((operation(shift(left, left_scale, scale)?, shift(right, right_scale, scale)?)?, scale))
}

/// `dividend`, followed by that many `zeros`, over `divisor`, rounded. With any zeros the divisor is at most 2^127.
fn long_division(dividend: u128, divisor: u128, zeros: i32) -> Option<u128> {
    let (mut quotient, mut remainder) = (dividend / divisor, dividend % divisor);
    for _ in 0..zeros {
        // Ten times the remainder may not fit, so add it ten times and carry as it goes.
        let step = std::mem::take(&mut remainder);
        quotient = quotient.checked_mul(10)?;
        for _ in 0..10 {
            remainder += step;
            if remainder >= divisor {
                (quotient, remainder) = (quotient.checked_add(1)?, remainder - divisor);
            }
        }
    }
    quotient.checked_add(u128::from(remainder >= divisor - remainder))
}

#[inline(always)]
#[track_caller]
fn overflow(left: Decimal, operator: &str, right: Decimal) -> ! {
    // It takes the parts for the reason that `compare` does.
    #[cold]
    #[inline(never)]
    #[track_caller]
    fn report(left: i128, left_scale: u8, operator: &str, right: i128, right_scale: u8) -> ! {
        let (left, right) = (Decimal::new(left, left_scale), Decimal::new(right, right_scale));
        panic!("decimal overflow: {left} {operator} {right} needs more than {} digits", Decimal::DIGITS_MAX)
    }
    report(left.mantissa(), left.scale(), operator, right.mantissa(), right.scale())
}

macro_rules! operator {
    ($sign:literal, $checked:ident, $Operator:ident::$method:ident, $Assign:ident::$assign:ident) => {
        impl<T: Into<Decimal>> $Operator<T> for Decimal {
            type Output = Self;

            #[inline]
            #[track_caller]
            fn $method(self, other: T) -> Self {
                let other = other.into();
                let Some(result) = self.$checked(other) else { overflow(self, $sign, other) };
                result
            }
        }

        impl<T: Into<Decimal>> $Assign<T> for Decimal {
            #[inline]
            #[track_caller]
            fn $assign(&mut self, other: T) {
                *self = $Operator::$method(*self, other);
            }
        }
    };
}

operator!("+", checked_add, Add::add, AddAssign::add_assign);
operator!("-", checked_sub, Sub::sub, SubAssign::sub_assign);
operator!("*", checked_mul, Mul::mul, MulAssign::mul_assign);

impl Neg for Decimal {
    type Output = Self;

    #[inline]
    #[track_caller]
    fn neg(self) -> Self {
        Self::ZERO - self
    }
}

impl From<&Decimal> for Decimal {
    #[inline]
    fn from(decimal: &Decimal) -> Self {
        *decimal
    }
}

impl<T: Into<Decimal>> Sum<T> for Decimal {
    #[inline]
    fn sum<I: Iterator<Item = T>>(numbers: I) -> Self {
        numbers.fold(Self::ZERO, Add::add)
    }
}
