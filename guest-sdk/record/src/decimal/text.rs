//! A decimal's text and serde forms.

use std::fmt;
use std::str::FromStr;

use serde::de::{self, Deserialize, Deserializer};

use super::{Decimal, POWERS_OF_TEN, multiply};
use crate::{ValueError, ValueRef};

impl fmt::Display for Decimal {
    /// Writes every digit of its scale, or rounds to the precision if the format gives one.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let wanted = f.precision().unwrap_or(self.scale().into());
        let cut = (wanted < self.scale().into()).then(|| self.checked_divide(Self::ONE, wanted as u8));
        let shown = cut.flatten().unwrap_or(*self);
        let scale = usize::from(shown.scale());
        let (magnitude, width) = (shown.mantissa().unsigned_abs(), scale + 1);
        // Wasm divides 128 bits slowly.
        let mut digits = match u64::try_from(magnitude) {
            Ok(narrow) => format!("{narrow:0width$}"),
            Err(_) => format!("{magnitude:0width$}"),
        };
        if wanted > 0 {
            digits.insert(digits.len() - scale, '.');
            digits.extend((scale..wanted).map(|_| '0'));
        }
        f.pad_integral(!shown.is_negative(), "", &digits)
    }
}

impl fmt::Debug for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Decimal {
    type Err = ValueError;

    /// Reads `-12.50`, `.5` or `1.2e3`, keeping the scale as written.
    fn from_str(text: &str) -> Result<Self, ValueError> {
        let malformed = || ValueError::unreadable(text, "a decimal such as -12.50");
        let (negative, unsigned) = match text.as_bytes() {
            [sign @ (b'-' | b'+'), rest @ ..] => (*sign == b'-', rest),
            all => (false, all),
        };
        let (whole, rest) = split_digits(unsigned);
        let (fraction, rest) = rest.strip_prefix(b".").map_or((&[][..], rest), split_digits);
        let exponent = match rest {
            _ if whole.is_empty() && fraction.is_empty() => return Err(malformed()),
            [] => 0,
            [b'e' | b'E', digits @ ..] => text[text.len() - digits.len()..].parse().map_err(|_| malformed())?,
            _ => return Err(malformed()),
        };
        let without_last_zeros = || &fraction[..fraction.iter().rposition(|&d| d != b'0').map_or(0, |at| at + 1)];
        from_digits(negative, whole, fraction, exponent)
            .or_else(|| from_digits(negative, whole, without_last_zeros(), exponent))
            .ok_or_else(|| {
                let shown = ValueRef::Text(text).quoted();
                ValueError::new(format!("{shown} has more than the {} digits that a decimal holds", Self::DIGITS_MAX))
            })
    }
}

fn split_digits(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(text.iter().position(|byte| !byte.is_ascii_digit()).unwrap_or(text.len()))
}

fn from_digits(negative: bool, whole: &[u8], fraction: &[u8], exponent: i32) -> Option<Decimal> {
    let sign = if negative { -1 } else { 1 };
    let mut digits = whole.iter().chain(fraction).map(|digit| sign * i64::from(digit - b'0'));
    let mantissa = if whole.len() + fraction.len() <= 18 {
        digits.fold(0, |number, digit| number * 10 + digit).into()
    } else {
        digits.try_fold(0i128, |number, digit| number.checked_mul(10)?.checked_add(digit.into()))?
    };
    let scale = fraction.len() as i64 - i64::from(exponent);
    if scale < 0 {
        return Some(Decimal::new(multiply(mantissa, *POWERS_OF_TEN.get(usize::try_from(-scale).ok()?)?)?, 0));
    }
    let scale = u8::try_from(scale).ok()?;
    Decimal::new(mantissa, scale).rescale(scale.min(Decimal::DIGITS_MAX))
}

impl serde::Serialize for Decimal {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Decimal {
    /// Reads a string or an integer.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            deserializer.deserialize_any(Visitor)
        } else {
            deserializer.deserialize_str(Visitor)
        }
    }
}

struct Visitor;

impl de::Visitor<'_> for Visitor {
    type Value = Decimal;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a decimal such as \"12.50\"")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Decimal, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Decimal, E> {
        Ok(number.into())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Decimal, E> {
        Ok(number.into())
    }

    /// serde has made a float of the number already, and nothing tells whether that lost digits.
    fn visit_f64<E: de::Error>(self, _: f64) -> Result<Decimal, E> {
        Err(E::custom("write the decimal in quotes, such as \"12.50\", since JSON may round a bare number"))
    }
}
