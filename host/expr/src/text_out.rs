//! Values as PostgreSQL prints them, added to a buffer. The usual ones take no allocation.

use std::io::Write;

use crate::text_form::{self, show_float};
use crate::time::{Civil, MICROS_PER_SECOND, split};
use crate::{Constant, SqlType, Zone};

/// Any value but null.
pub fn write_text(out: &mut Vec<u8>, value: &Constant, ty: SqlType, zone: Zone) {
    out.extend_from_slice(text_form::show_in(value, ty, zone).as_bytes());
}

/// A date, from its days since 1970.
pub fn write_date(out: &mut Vec<u8>, days: i32) {
    write_dated(out, days.into(), |_| {});
}

/// A `timestamptz` as the clocks of a zone show it, or with no zone a `timestamp`.
pub fn write_timestamp(out: &mut Vec<u8>, micros: i64, zone: Option<Zone>) {
    // Where the zone's clocks are not known, UTC names the same instant.
    let offset = zone.map(|zone| zone.local(micros).map_or(0, |local| local - micros));
    let (days, time) = split(micros + offset.unwrap_or(0));
    write_dated(out, days, |out| {
        out.push(b' ');
        write_time(out, time.unsigned_abs());
        offset.into_iter().for_each(|offset| write_offset(out, offset));
    });
}

/// A decimal, from its digits without the point.
pub fn write_decimal(out: &mut Vec<u8>, digits: i128, scale: u8) {
    out.extend((digits < 0).then_some(b'-'));
    let (size, scale) = (digits.unsigned_abs(), usize::from(scale));
    match u64::try_from(size) {
        Ok(size) => write_padded(out, size, scale + 1),
        Err(_) => write_padded(out, size, scale + 1),
    }
    if scale > 0 {
        out.insert(out.len() - scale, b'.');
    }
}

/// A `double precision`.
pub fn write_float(out: &mut Vec<u8>, value: f64) {
    let start = out.len();
    if (1e-4..1e15).contains(&value.abs())
        && write!(out, "{value}").is_ok()
        && out.len() - start <= f64::DIGITS as usize
    {
        return;
    }
    out.truncate(start);
    out.extend_from_slice(show_float(value).as_bytes());
}

/// A `real`.
pub fn write_real(out: &mut Vec<u8>, value: f32) {
    if !value.is_finite() {
        return write_float(out, value.into());
    }
    if value == 0.0 || (1e-4..1e6).contains(&value.abs()) {
        _ = write!(out, "{value}");
    } else if let Some((digits, exponent)) = format!("{value:e}").split_once('e') {
        _ = write!(out, "{digits}e{:+03}", exponent.parse::<i32>().unwrap_or_default());
    }
}

/// A UUID, from its 16 bytes.
pub fn write_uuid(out: &mut Vec<u8>, bytes: &[u8]) {
    const HEX: &[u8; 16] = b"0123456789abcdef";
    for (at, byte) in bytes.iter().enumerate() {
        out.extend(matches!(at, 4 | 6 | 8 | 10).then_some(b'-'));
        out.extend([HEX[usize::from(byte >> 4)], HEX[usize::from(byte & 15)]]);
    }
}

/// What one of these functions writes.
pub(crate) fn written(write: impl FnOnce(&mut Vec<u8>)) -> String {
    let mut out = Vec::with_capacity(40);
    write(&mut out);
    String::from_utf8(out).unwrap_or_default()
}

pub(crate) fn write_time(out: &mut Vec<u8>, micros: u64) {
    let (seconds, fraction) = (micros / MICROS_PER_SECOND as u64, micros % MICROS_PER_SECOND as u64);
    write_padded(out, seconds / 3600, 2);
    write_pair(out, b':', seconds / 60 % 60);
    write_pair(out, b':', seconds % 60);
    if fraction != 0 {
        out.push(b'.');
        write_padded(out, fraction, 6);
        while out.pop_if(|digit| *digit == b'0').is_some() {}
    }
}

/// `+02`, `-03:30` or `+00:53:28`.
pub(crate) fn write_offset(out: &mut Vec<u8>, micros: i64) {
    let seconds = (micros / MICROS_PER_SECOND).unsigned_abs();
    out.push(if micros < 0 { b'-' } else { b'+' });
    write_padded(out, seconds / 3600, 2);
    for unit in [60, 1] {
        if !seconds.is_multiple_of(60 * unit) {
            write_pair(out, b':', seconds / unit % 60);
        }
    }
}

fn write_dated(out: &mut Vec<u8>, days: i64, time: impl FnOnce(&mut Vec<u8>)) {
    let civil = Civil::of(days);
    write_padded(out, civil.year_of_era(), 4);
    write_pair(out, b'-', civil.month as u64);
    write_pair(out, b'-', civil.day as u64);
    time(out);
    if civil.year <= 0 {
        out.extend_from_slice(b" BC");
    }
}

fn write_pair(out: &mut Vec<u8>, before: u8, number: u64) {
    out.extend([before, b'0' + (number / 10) as u8, b'0' + (number % 10) as u8]);
}

fn write_padded(out: &mut Vec<u8>, number: impl itoa::Integer, width: usize) {
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(number).as_bytes();
    out.resize(out.len() + width.saturating_sub(digits.len()), b'0');
    out.extend_from_slice(digits);
}
