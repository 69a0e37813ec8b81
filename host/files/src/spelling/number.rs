//! Numbers, with either decimal separator, thousands separators and exponents. Nothing is rounded.

use wasmgrid_record::{Decimal, Type, Value};

use super::Side;

/// `digits` times ten to the power of `exponent`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Number {
    digits: i128,
    exponent: i32,
}

/// Separators of thousands that no one takes for a decimal separator.
const SPACERS: [char; 6] = [' ', '\u{a0}', '\u{202f}', '\u{2009}', '\'', '\u{2019}'];
/// Beyond the range of any float.
const EXPONENT_MAX: i32 = 1000;

/// Reads `-123` or `-123.45` of up to 18 digits, which most cells are, as a mantissa and a scale.
#[inline]
pub fn plain(text: &str) -> Option<(i64, u8)> {
    let (sign, digits) = match text.as_bytes() {
        [b'-', digits @ ..] => (-1, digits),
        digits => (1, digits),
    };
    if !(1..=18).contains(&digits.len()) {
        return None;
    }
    let (mut mantissa, mut scale) = (0, 0);
    for (at, &byte) in digits.iter().enumerate() {
        match byte {
            b'0'..=b'9' => mantissa = mantissa * 10 + i64::from(byte - b'0'),
            b'.' if scale == 0 && at + 1 < digits.len() => scale = (digits.len() - at - 1) as u8,
            _ => return None,
        }
    }
    Some((sign * mantissa, scale))
}

/// Reads a float. Its digits may be more than a [`Number`] holds, or it may be `NaN` or `inf`.
pub fn float(text: &str, side: Side) -> Option<f64> {
    let parse = |text: &str| match Value::parse(Type::Float, text) {
        Ok(Value::Float(float)) => Some(float),
        _ => None,
    };
    let as_written = (side == Side::First || !text.contains('.')).then(|| parse(text)).flatten();
    as_written.or_else(|| Number::read(text, side).and_then(|n| parse(&format!("{}e{}", n.digits, n.exponent))))
}

/// Whether `text` has the digits of `float`: the fewest that give it, or as many as a format such as `%.17g` asked for.
pub fn prints_as(float: f64, text: &str) -> bool {
    let digits = |text: &str| {
        let all: String = text.chars().take_while(|c| !matches!(c, 'e' | 'E')).filter(char::is_ascii_digit).collect();
        all.trim_matches('0').to_owned()
    };
    let wanted = digits(text);
    let places = wanted.len().saturating_sub(1).min(EXPONENT_MAX as usize);
    digits(&format!("{float:e}")) == wanted || digits(&format!("{float:.places$e}")) == wanted
}

impl Number {
    /// Reads a number whose decimal separator is a point on the first side, and a comma on the second.
    pub fn read(text: &str, side: Side) -> Option<Self> {
        let (point, other) = if side == Side::First { ('.', ',') } else { (',', '.') };
        let (negative, text) = match text.strip_prefix(['-', '\u{2212}']) {
            Some(text) => (true, text),
            None => (false, text.strip_prefix('+').unwrap_or(text)),
        };
        let (text, exponent) = match text.split_once(['e', 'E']) {
            Some((text, power)) => (text, power.parse().ok().filter(|n| (-EXPONENT_MAX..=EXPONENT_MAX).contains(n))?),
            None => (text, 0),
        };
        let (whole, fraction) = text.split_once(point).unwrap_or((text, ""));
        let spacer = whole.chars().find(|c| !c.is_ascii_digit());
        if spacer.is_some_and(|c| c != other && !SPACERS.contains(&c) || !is_grouped(whole, c))
            || whole.len() + fraction.len() == 0
            || fraction.len() > EXPONENT_MAX as usize
        {
            return None;
        }
        let mut all = whole.chars().filter(|&c| Some(c) != spacer).chain(fraction.chars());
        let digits = all.try_fold(0i128, |sum, c| sum.checked_mul(10)?.checked_add(c.to_digit(10)?.into()))?;
        Some(Self { digits: if negative { -digits } else { digits }, exponent: exponent - fraction.len() as i32 })
    }

    /// How many digits it has before the point, and after it.
    pub fn shape(self) -> (u32, u32) {
        let digits = self.digits.unsigned_abs().checked_ilog10().map_or(0, |log| log as i32 + 1);
        ((digits + self.exponent).max(0) as u32, (-self.exponent).max(0) as u32)
    }

    /// The same number, if a decimal can hold it.
    pub fn decimal(self) -> Option<Decimal> {
        let (whole, scale) = self.shape();
        if whole + scale > Decimal::DIGITS_MAX.into() {
            return None;
        }
        Some(Decimal::new(self.digits * 10i128.pow(self.exponent.max(0) as u32), scale as u8))
    }

    /// The same number, if an int can hold it.
    pub fn int(self) -> Option<i64> {
        self.decimal()?.rescale(0)?.mantissa().try_into().ok()
    }

    /// Whether a float would print as this very number.
    pub fn survives_float(self) -> bool {
        if self.digits.unsigned_abs() < 10u128.pow(15) && self.exponent.abs() < 290 {
            return true;
        }
        let text = format!("{}e{}", self.digits, self.exponent);
        float(&text, Side::First).is_some_and(|float| prints_as(float, &text))
    }

    /// How many digits it has, without the zeros at either end.
    pub fn significant_digits(self) -> u32 {
        let mut digits = self.digits.unsigned_abs();
        while digits != 0 && digits.is_multiple_of(10) {
            digits /= 10;
        }
        digits.checked_ilog10().map_or(0, |log| log + 1)
    }
}

/// Whether `spacer` parts the digits in threes, or as in India: `12,34,567`.
fn is_grouped(whole: &str, spacer: char) -> bool {
    let mut groups = whole.split(spacer).map(str::len);
    let (Some(first), Some(3)) = (groups.next(), groups.next_back()) else { return false };
    let in_groups_of = |len| (1..=len).contains(&first) && groups.clone().all(|group| group == len);
    !whole.starts_with('0') && (in_groups_of(3) || spacer == ',' && in_groups_of(2))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_side_reads_its_own_spellings() {
        for (text, point, comma) in [
            ("1234", "1234", "1234"),
            ("1,234", "1234", "1.234"),
            ("1.234", "1.234", "1234"),
            ("0,234", "", "0.234"),
            ("1234,567", "", "1234.567"),
            ("1,234.50", "1234.50", ""),
            ("\u{2212}1.234,50", "", "-1234.50"),
            ("1\u{a0}234,5", "", "1234.5"),
            ("1'234.5", "1234.5", ""),
            ("12,34,567", "1234567", ""),
            ("1.5e3", "1500", ""),
            ("1E-2", "0.01", "0.01"),
            ("1,23,4", "", ""),
            ("1 234,567.8", "", ""),
            ("1e", "", ""),
            ("1e39", "", ""),
            ("-", "", ""),
            (".", "", ""),
            ("--1", "", ""),
        ] {
            let read = |side| Number::read(text, side).and_then(Number::decimal).map(|d| d.to_string());
            assert_eq!(Side::BOTH.map(|side| read(side).unwrap_or_default()), [point, comma], "{text}");
        }
    }

    #[test]
    fn the_fast_path_agrees_with_the_full_one() {
        let seed = fastrand::u64(..);
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..20_000 {
            let text: String =
                (0..random.usize(..21)).map(|_| char::from(*random.choice(b"-.00123456789").unwrap())).collect();
            if let Some((digits, scale)) = plain(&text) {
                let number = Number { digits: digits.into(), exponent: -i32::from(scale) };
                assert_eq!(Number::read(&text, Side::First), Some(number), "{text}, seed {seed}");
            }
        }
    }
}
