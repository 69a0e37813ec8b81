//! The binary form of a decimal: its length, the weight of its first group, its sign and places, and groups of four digits.

use wasmgrid_expr::numeric::{DIGITS_MAX, POWERS};
use wasmgrid_model::{Result, SqlState};

use super::read::{Bytes, malformed};
use crate::{refused, unsupported};

const NEGATIVE: u16 = 0x4000;
const BASE: u16 = 10_000;

/// Writes the number that has these digits, of which `scale` are after the point.
pub fn write(out: &mut Vec<u8>, digits: i128, scale: u8) {
    // The groups from the last to the first. The last may be short, and is filled with zeros.
    let (mut groups, mut count, mut rest) = ([0u16; 11], 0, digits.unsigned_abs());
    let mut width = (usize::from(scale) + 3) % 4 + 1;
    while rest > 0 {
        let group;
        (rest, group) = match u64::try_from(rest) {
            Ok(rest) => ((rest / POWERS[width] as u64).into(), (rest % POWERS[width] as u64) as u16),
            Err(_) => (rest / POWERS[width] as u128, (rest % POWERS[width] as u128) as u16),
        };
        groups[count] = group * POWERS[4 - width] as u16;
        (count, width) = (count + 1, 4);
    }
    let weight = if count == 0 { 0 } else { count as i16 - 1 - i16::from(scale.div_ceil(4)) };
    let groups = &groups[groups[..count].iter().take_while(|group| **group == 0).count()..count];
    let head = [groups.len() as u16, weight as u16, if digits < 0 { NEGATIVE } else { 0 }, scale.into()];
    head.iter().chain(groups.iter().rev()).for_each(|word| out.extend_from_slice(&word.to_be_bytes()));
}

/// The digits and the scale. Zeros at the end give way where there would be more than 38 digits.
pub fn read(bytes: &mut Bytes<'_>) -> Result<(i128, u8)> {
    let mut word = || bytes.take().map(u16::from_be_bytes);
    let (count, weight, sign, places) = (word()?, i32::from(word()? as i16), word()?, i32::from(word()?));
    if sign != 0 && sign != NEGATIVE {
        return Err(unsupported("a decimal that is NaN or infinite", "send a float, or null"));
    }
    let too_long = || refused(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, "a decimal has at most 38 digits; round it");
    let shifted = |digits: i128, zeros: i32| match digits {
        0 => Some(0),
        _ => digits.checked_mul(*POWERS.get(zeros as usize)?).filter(|it| *it < POWERS[usize::from(DIGITS_MAX)]),
    };
    // The number so far is `digits` times ten to the power of `exponent`.
    let (mut digits, mut exponent) = (0, 4 * (weight + 1));
    for at in 0..i32::from(count) {
        let (mut group, mut power) = (Some(word()?).filter(|it| *it < BASE).ok_or_else(malformed)?, 4 * (weight - at));
        if group > 0 {
            while group % 10 == 0 {
                (group, power) = (group / 10, power + 1);
            }
            (digits, exponent) = (shifted(digits, exponent - power).ok_or_else(too_long)? + i128::from(group), power);
        }
    }
    let least = if digits == 0 { 0 } else { (-exponent).max(0) };
    let mut scales = (least..=places.max(least).min(DIGITS_MAX.into())).rev();
    let (digits, scale) = scales.find_map(|it| Some((shifted(digits, exponent + it)?, it))).ok_or_else(too_long)?;
    Ok((if sign == NEGATIVE { -digits } else { digits }, scale as u8))
}
