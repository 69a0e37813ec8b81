//! Text that is borrowed from its batch.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::{Deref, Range};
use std::rc::Rc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use wasmgrid_record::{FieldType, Type};

use crate::{AsValue, Field, Key, ValueRef};

/// A field for a `text` column that is neither allocated nor copied, as a `String` is for each row. It is a `str` in use.
///
/// It keeps that column of its batch in memory, some thousands of cells. To keep a few of many, call `to_string`.
#[derive(Clone, Default)]
pub struct Text {
    data: Rc<String>,
    cell: Range<usize>,
}

impl Text {
    /// The text.
    #[inline]
    pub fn as_str(&self) -> &str {
        &self.data[self.cell.clone()]
    }

    /// Whether `part` is in it. In a job this is several times as fast as `str::contains`, which has no SIMD there.
    /// For other patterns, go through [`as_str`](Self::as_str).
    #[inline]
    pub fn contains(&self, part: &str) -> bool {
        #[cfg(all(target_family = "wasm", target_feature = "simd128"))]
        if (1..=search::PART_BYTES_MAX).contains(&part.len()) {
            return search::contains(&self.data.as_bytes()[self.cell.start..], self.cell.len(), part.as_bytes());
        }
        self.as_str().contains(part)
    }
}

/// The library's searches prepare their needle at each call, and fall back to a byte at a time in a short haystack.
/// A cell has its neighbours after it, so whole vectors can be loaded however short it is.
#[cfg(all(target_family = "wasm", target_feature = "simd128"))]
mod search {
    use std::arch::wasm32::{u8x16_bitmask, u8x16_eq, u8x16_splat, u64x2, v128, v128_and};

    /// Each place may cost a comparison of the whole part, so longer ones are left to a linear search.
    pub const PART_BYTES_MAX: usize = 32;

    /// Whether `part`, which is not empty, is in the first `length` of `bytes`.
    #[inline]
    pub fn contains(bytes: &[u8], length: usize, part: &[u8]) -> bool {
        let Some(last_start) = length.checked_sub(part.len()) else { return false };
        let reach = part.len() - 1;
        let (first, last) = (u8x16_splat(part[0]), u8x16_splat(part[reach]));
        let mut at = 0;
        while at <= last_start {
            let Some((firsts, lasts)) = load(bytes, at).zip(load(bytes, at + reach)) else {
                return bytes[at..length].windows(part.len()).any(|window| window == part);
            };
            let mut places = u8x16_bitmask(v128_and(u8x16_eq(firsts, first), u8x16_eq(lasts, last)));
            while places != 0 {
                let start = at + places.trailing_zeros() as usize;
                if start <= last_start && bytes[start..].starts_with(part) {
                    return true;
                }
                places &= places - 1;
            }
            at += size_of::<v128>();
        }
        false
    }

    #[inline]
    fn load(bytes: &[u8], at: usize) -> Option<v128> {
        let both = u128::from_le_bytes(*bytes.get(at..)?.first_chunk()?);
        Some(u64x2(both as u64, (both >> 64) as u64))
    }
}

impl Field for Text {
    const TYPE: FieldType = FieldType::Exactly(Type::Text);

    fn from_value(value: ValueRef<'_>) -> Option<Self> {
        String::from_value(value).map(Self::from)
    }

    #[inline]
    fn from_shared_text(data: &Rc<String>, cell: Range<usize>) -> Option<Self> {
        Some(Self { data: Rc::clone(data), cell })
    }
}

impl AsValue for Text {
    #[inline]
    fn as_value(&self) -> ValueRef<'_> {
        ValueRef::Text(self)
    }
}

impl Key for Text {
    fn parts(&self) -> usize {
        1
    }

    fn part(&self, _: usize) -> ValueRef<'_> {
        self.as_value()
    }
}

impl From<String> for Text {
    fn from(text: String) -> Self {
        Self { cell: 0..text.len(), data: Rc::new(text) }
    }
}

impl From<&str> for Text {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl Deref for Text {
    type Target = str;

    #[inline]
    fn deref(&self) -> &str {
        self.as_str()
    }
}

impl AsRef<str> for Text {
    #[inline]
    fn as_ref(&self) -> &str {
        self
    }
}

impl Borrow<str> for Text {
    #[inline]
    fn borrow(&self) -> &str {
        self
    }
}

impl<T: AsRef<str> + ?Sized> PartialEq<T> for Text {
    #[inline]
    fn eq(&self, other: &T) -> bool {
        self.as_str() == other.as_ref()
    }
}

impl Eq for Text {}

impl PartialOrd for Text {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Text {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        self.as_str().cmp(other.as_str())
    }
}

impl Hash for Text {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.as_str().hash(state);
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.as_str(), f)
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

impl Serialize for Text {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self)
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(Self::from)
    }
}
