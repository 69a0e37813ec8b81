//! Universally unique identifiers.

use std::fmt;
use std::str::FromStr;

use crate::ValueError;

const SIGN: u128 = 1 << 127;

/// A UUID of any version. They are ordered by their bytes.
///
/// ```
/// use wasmgrid_record::Uuid;
///
/// let id: Uuid = "A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11".parse().unwrap();
/// assert_eq!(id.to_string(), "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11");
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Uuid(u128);

impl Uuid {
    /// The one whose bytes are this number's, the highest first.
    pub const fn from_u128(number: u128) -> Self {
        Self(number)
    }

    /// Its bytes as a number, the first highest.
    pub const fn as_u128(self) -> u128 {
        self.0
    }

    /// The one with these bytes, in the order in which they are written.
    pub const fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(u128::from_be_bytes(bytes))
    }

    /// Its bytes, in the order in which they are written.
    pub const fn to_bytes(self) -> [u8; 16] {
        self.0.to_be_bytes()
    }

    /// One of version 4, made of random bytes.
    pub const fn v4(mut random: [u8; 16]) -> Self {
        random[6] = random[6] & 0x0f | 0x40;
        random[8] = random[8] & 0x3f | 0x80;
        Self::from_bytes(random)
    }

    /// What a column holds for it: a signed number that sorts as it does.
    #[inline]
    pub const fn rank(self) -> i128 {
        (self.0 ^ SIGN) as i128
    }

    /// The one with this [`rank`](Self::rank).
    #[inline]
    pub const fn from_rank(rank: i128) -> Self {
        Self(rank as u128 ^ SIGN)
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = *b"00000000-0000-0000-0000-000000000000";
        for (digit, place) in text.iter_mut().rev().filter(|byte| **byte != b'-').zip(0..) {
            *digit = b"0123456789abcdef"[(self.0 >> (4 * place)) as usize & 0xf];
        }
        f.pad(str::from_utf8(&text).map_err(|_| fmt::Error)?)
    }
}

impl fmt::Debug for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Uuid {
    type Err = ValueError;

    /// Takes 32 hexadecimal digits, with or without braces around them and a hyphen after any four.
    fn from_str(text: &str) -> Result<Self, ValueError> {
        let digits = text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).unwrap_or(text);
        let read = || {
            let (mut rest, mut number) = (digits.as_bytes(), 0);
            for group in 0..8 {
                if group > 0 {
                    rest = rest.strip_prefix(b"-").unwrap_or(rest);
                }
                for &digit in rest.split_off(..4)? {
                    number = number << 4 | u128::from(char::from(digit).to_digit(16)?);
                }
            }
            rest.is_empty().then_some(Self(number))
        };
        read().ok_or_else(|| ValueError::unreadable(text, "a uuid, such as a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"))
    }
}
