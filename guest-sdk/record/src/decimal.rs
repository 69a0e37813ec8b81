//! Exact decimal numbers.

use std::fmt;
use std::str::FromStr;

use crate::ValueError;

/// An exact number of up to 38 digits.
#[derive(Clone, Copy, Debug, Default)]
pub struct Decimal {
    mantissa: i128,
    scale: u8,
}

impl Decimal {
    /// The most digits that a decimal holds.
    pub const DIGITS_MAX: u8 = 38;

    /// `mantissa` divided by ten to the power of `scale`.
    pub const fn new(mantissa: i128, scale: u8) -> Self {
        Self { mantissa, scale }
    }

    /// The digits, without the point.
    pub const fn mantissa(self) -> i128 {
        self.mantissa
    }

    /// How many digits follow the point.
    pub const fn scale(self) -> u8 {
        self.scale
    }

    /// The same number at another scale, or `None` if a digit would be lost.
    pub fn rescale(self, scale: u8) -> Option<Self> {
        let factor = 10i128.checked_pow(u32::from(scale.abs_diff(self.scale)))?;
        let mantissa = if scale >= self.scale {
            self.mantissa.checked_mul(factor)?
        } else {
            (self.mantissa % factor == 0).then(|| self.mantissa / factor)?
        };
        Some(Self { mantissa, scale })
    }

    /// The same number with no zeros at the end of its fraction.
    pub fn normalize(mut self) -> Self {
        while self.scale > 0 && self.mantissa % 10 == 0 {
            self = Self { mantissa: self.mantissa / 10, scale: self.scale - 1 };
        }
        self
    }
}

impl PartialEq for Decimal {
    fn eq(&self, other: &Self) -> bool {
        let (a, b) = (self.normalize(), other.normalize());
        (a.mantissa, a.scale) == (b.mantissa, b.scale)
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scale = usize::from(self.scale);
        let mut digits = format!("{:0width$}", self.mantissa.unsigned_abs(), width = scale + 1);
        if scale > 0 {
            digits.insert(digits.len() - scale, '.');
        }
        f.pad_integral(self.mantissa >= 0, "", &digits)
    }
}

impl FromStr for Decimal {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let bad = || ValueError::new(format!("{text:?} is not a decimal"));
        if !fraction.bytes().all(|b| b.is_ascii_digit()) || fraction.len() > usize::from(Self::DIGITS_MAX) {
            return Err(bad());
        }
        Ok(Self { mantissa: format!("{whole}{fraction}").parse().map_err(|_| bad())?, scale: fraction.len() as u8 })
    }
}
