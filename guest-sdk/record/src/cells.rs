//! A few values packed end to end: how keys, single rows and parameters cross the sandbox's boundary.
//!
//! The comments of `cells` in the WIT give the layout.

use crate::{Date, Decimal, Timestamp, Uuid, ValueError, ValueRef};

/// Adds a value.
#[inline]
pub fn push(cells: &mut Vec<u8>, value: ValueRef<'_>) {
    let mut push_sized = |code: u8, bytes: &[u8]| {
        cells.push(code);
        cells.extend_from_slice(&(bytes.len() as u32).to_le_bytes());
        cells.extend_from_slice(bytes);
    };
    match value {
        ValueRef::Text(text) => push_sized(5, text.as_bytes()),
        ValueRef::Bytes(bytes) => push_sized(6, bytes),
        ValueRef::Null => cells.push(0),
        ValueRef::Bool(flag) => push_fixed(cells, [1], [flag.into()]),
        ValueRef::Int(number) => push_fixed(cells, [2], number.to_le_bytes()),
        ValueRef::Float(number) => push_fixed(cells, [3], number.to_le_bytes()),
        ValueRef::Decimal(number) => push_fixed(cells, [4, number.scale()], number.mantissa().to_le_bytes()),
        ValueRef::Date(date) => push_fixed(cells, [7], date.days().to_le_bytes()),
        ValueRef::Timestamp(time) => push_fixed(cells, [8], time.micros().to_le_bytes()),
        ValueRef::Uuid(id) => push_fixed(cells, [9], id.to_bytes()),
    }
}

#[inline]
fn push_fixed<const HEAD: usize, const BODY: usize>(cells: &mut Vec<u8>, head: [u8; HEAD], body: [u8; BODY]) {
    cells.reserve(HEAD + BODY);
    cells.extend_from_slice(&head);
    cells.extend_from_slice(&body);
}

/// Reads packed values, which need not be trusted. It ends after an error.
#[derive(Clone, Debug)]
pub struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    /// Starts at the first value.
    #[inline]
    pub fn new(cells: &'a [u8]) -> Self {
        Self(cells)
    }

    #[inline]
    fn value(&mut self) -> Option<ValueRef<'a>> {
        Some(match self.take()? {
            [0] => ValueRef::Null,
            [1] => ValueRef::Bool(self.take().filter(|&[byte]| byte <= 1)? == [1]),
            [2] => ValueRef::Int(i64::from_le_bytes(self.take()?)),
            [3] => ValueRef::Float(f64::from_le_bytes(self.take()?)),
            [4] => {
                let [scale] = self.take().filter(|&[scale]| scale <= Decimal::DIGITS_MAX)?;
                ValueRef::Decimal(Decimal::new(i128::from_le_bytes(self.take()?), scale))
            }
            [5] => ValueRef::Text(str::from_utf8(self.take_sized()?).ok()?),
            [6] => ValueRef::Bytes(self.take_sized()?),
            [7] => ValueRef::Date(Date::from_days(i32::from_le_bytes(self.take()?))?),
            [8] => ValueRef::Timestamp(Timestamp::from_micros(i64::from_le_bytes(self.take()?))?),
            [9] => ValueRef::Uuid(Uuid::from_bytes(self.take()?)),
            _ => return None,
        })
    }

    #[inline]
    fn take<const BYTES: usize>(&mut self) -> Option<[u8; BYTES]> {
        let (taken, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*taken)
    }

    #[inline]
    fn take_sized(&mut self) -> Option<&'a [u8]> {
        let length = u32::from_le_bytes(self.take()?);
        self.0.split_off(..length as usize)
    }

    #[cold]
    fn give_up(&mut self) -> ValueError {
        self.0 = &[];
        ValueError::new("the cells are malformed: a value is cut short, out of range or of an unknown type")
    }
}

impl<'a> Iterator for Reader<'a> {
    type Item = Result<ValueRef<'a>, ValueError>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        (!self.0.is_empty()).then(|| self.value().ok_or_else(|| self.give_up()))
    }
}
