//! Values of every type to and from the text that PostgreSQL reads and writes.

use std::num::{IntErrorKind, ParseIntError};

use wasmgrid_model::{Error, Result, SqlState};
use wasmgrid_record::Uuid;

use crate::numeric::{self, Digits};
use crate::text_out::{write_date, write_time, write_timestamp, write_uuid, written};
use crate::time::{self, Interval};
use crate::{Constant, Conversion, SqlType, Zone, brief, fail};

/// A value as PostgreSQL prints it. Null gives `NULL`, as in an array.
pub(crate) fn show(value: &Constant, ty: SqlType) -> String {
    show_in(value, ty, Zone::UTC)
}

pub(crate) fn show_in(value: &Constant, ty: SqlType, zone: Zone) -> String {
    match value {
        Constant::Null => "NULL".into(),
        Constant::Bool(value) => if *value { "t" } else { "f" }.into(),
        Constant::Int(value) => value.to_string(),
        Constant::Numeric(digits) => numeric::show(*digits, ty.numeric().scale),
        Constant::Float(bits) => show_float(f64::from_bits(*bits)),
        Constant::Text(text) => text.to_string(),
        Constant::Bytes(bytes) if ty == SqlType::Uuid => written(|out| write_uuid(out, bytes)),
        Constant::Bytes(bytes) => format!("\\x{}", hex::encode(bytes)),
        Constant::Date(days) => written(|out| write_date(out, *days)),
        Constant::Micros(micros) if ty == SqlType::Time => written(|out| write_time(out, micros.unsigned_abs())),
        Constant::Micros(micros) => {
            written(|out| write_timestamp(out, *micros, (ty == SqlType::TimestampTz).then_some(zone)))
        }
        Constant::Interval(months, days, micros) => time::show_interval(Interval::new(*months, *days, *micros)),
        Constant::Array(items) => {
            let items: Vec<String> =
                items.iter().map(|item| show_element(item, ty.element().unwrap_or(ty), zone)).collect();
            format!("{{{}}}", items.join(","))
        }
    }
}

fn show_element(item: &Constant, ty: SqlType, zone: Zone) -> String {
    let text = show_in(item, ty, zone);
    let is_special = |letter| is_space(letter) || "{},\"\\".contains(letter);
    if !item.is_null() && (text.is_empty() || text.eq_ignore_ascii_case("null") || text.contains(is_special)) {
        format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
    } else {
        text
    }
}

pub(crate) fn show_float(value: f64) -> String {
    if !value.is_finite() {
        return if value.is_nan() { "NaN".into() } else { value.to_string().replace("inf", "Infinity") };
    }
    // Of two shortest spellings, PostgreSQL takes the even one, as Rust does only when it is told the places.
    let is_plain = value == 0.0 || (1e-4..1e15).contains(&value.abs());
    let shortest = if is_plain { value.to_string() } else { format!("{value:e}") };
    let places = shortest.split(['.', 'e']).nth(1).filter(|_| shortest.contains('.')).map_or(0, str::len);
    if is_plain {
        let even = (shortest.len() > f64::DIGITS as usize).then(|| format!("{value:.places$}"));
        return even.filter(|even| even.parse() == Ok(value)).unwrap_or(shortest);
    }
    // It also passes over digits that lie exactly between two floats, though they would read back rightly.
    let spelt = |places: usize| format!("{value:.places$e}");
    let mut spellings = [spelt(places), shortest].into_iter().chain((places + 1..17).map(spelt));
    let text = spellings.find(|text| text.parse() == Ok(value) && !is_midpoint(text)).unwrap_or_default();
    let (digits, exponent) = text.split_once('e').unwrap_or_default();
    format!("{digits}e{:+03}", exponent.parse::<i32>().unwrap_or_default())
}

/// Whether a number needs exactly one bit more than a float has.
fn is_midpoint(text: &str) -> bool {
    let odd_part = |number: Digits| {
        let digits = number.at_scale(number.scale, false)?.unsigned_abs();
        (digits >> digits.trailing_zeros()).checked_mul(5u128.checked_pow((-number.scale).try_into().ok()?)?)
    };
    Digits::parse(text).ok().and_then(odd_part).is_some_and(|odd| odd.ilog2() == f64::MANTISSA_DIGITS)
}

/// Reads text as a value of `ty`.
pub(crate) fn read_in(text: &str, ty: SqlType, conversion: Conversion, zone: Zone) -> Result<Constant> {
    Ok(match ty {
        SqlType::Unknown | SqlType::Text => Constant::Text(text.into()),
        SqlType::Bool => Constant::Bool(read_bool(text).ok_or_else(|| invalid("boolean", text))?),
        SqlType::Int => Constant::Int(read_int(text)?),
        SqlType::Numeric(ty) => Constant::Numeric(Digits::parse(text)?.to(ty, conversion)?),
        SqlType::Float => Constant::float(read_float(text)?),
        SqlType::Bytes => Constant::Bytes(read_bytes(text)?.into()),
        SqlType::Uuid => Constant::Bytes(text.parse::<Uuid>().map_err(|_| invalid("uuid", text))?.to_bytes().into()),
        SqlType::Date => Constant::Date(time::read_date(text)?),
        SqlType::Time => Constant::Micros(time::read_time(text)?),
        SqlType::Timestamp => Constant::Micros(time::read_timestamp(text, None)?),
        SqlType::TimestampTz => Constant::Micros(time::read_timestamp(text, Some(zone))?),
        SqlType::Interval => Constant::interval(time::read_interval(text, None)?),
        SqlType::Array(element) => {
            let items = split_array(text)?;
            let item = |item: Option<String>| {
                item.map_or(Ok(Constant::Null), |it| read_in(&it, element.ty(), conversion, zone))
            };
            Constant::Array(items.into_iter().map(item).collect::<Result<_>>()?)
        }
    })
}

fn read_int(text: &str) -> Result<i64> {
    trim(text).parse().map_err(|error: ParseIntError| match (error.kind(), invalid("int of 64 bits", text)) {
        (IntErrorKind::PosOverflow | IntErrorKind::NegOverflow, error) => {
            error.with_state(SqlState::NUMERIC_VALUE_OUT_OF_RANGE)
        }
        (_, error) => error,
    })
}

fn read_bool(text: &str) -> Option<bool> {
    let text = trim(text).to_ascii_lowercase();
    let names = [("true", true), ("yes", true), ("on", true), ("1", true)];
    let names = names.into_iter().chain([("false", false), ("no", false), ("off", false), ("0", false)]);
    let mut fitting = names.filter(|(name, _)| name.starts_with(&text));
    fitting.next().filter(|_| fitting.next().is_none()).map(|(_, value)| value)
}

pub(crate) fn read_float(text: &str) -> Result<f64> {
    let value: f64 = trim(text).parse().map_err(|_| invalid("float", text))?;
    let has_digits =
        text.split(['e', 'E']).next().is_some_and(|digits| digits.contains(|it| ('1'..='9').contains(&it)));
    if has_digits && (value.is_infinite() || value == 0.0) {
        return Err(fail(format!("'{}' is out of range for a float", brief(text)))
            .with_state(SqlState::NUMERIC_VALUE_OUT_OF_RANGE));
    }
    Ok(value)
}

fn read_bytes(text: &str) -> Result<Vec<u8>> {
    text.strip_prefix("\\x").map_or_else(|| read_escaped(text), read_hex)
}

pub(crate) fn read_hex(text: &str) -> Result<Vec<u8>> {
    let runs = text.split([' ', '\t', '\n', '\r']).map(hex::decode);
    Ok(runs.collect::<Result<Vec<_>, _>>().map_err(|_| invalid("run of hexadecimal pairs", text))?.concat())
}

/// Bytes in which `\\` is a backslash, and `\ooo` is a byte in octal.
pub(crate) fn read_escaped(text: &str) -> Result<Vec<u8>> {
    let (mut bytes, mut rest) = (Vec::new(), text.as_bytes());
    loop {
        let (byte, after) = match rest {
            [] => return Ok(bytes),
            [b'\\', b'\\', after @ ..] => (b'\\', after),
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', after @ ..] => {
                ((high - b'0') << 6 | (middle - b'0') << 3 | (low - b'0'), after)
            }
            [b'\\', ..] => return Err(invalid("bytea", text)),
            [byte, after @ ..] => (*byte, after),
        };
        bytes.push(byte);
        rest = after;
    }
}

/// The elements of `{a,"b c",NULL}`.
pub(crate) fn split_array(text: &str) -> Result<Vec<Option<String>>> {
    elements(text).ok_or_else(|| invalid("array of one dimension, such as '{1,2}'", text))
}

fn elements(text: &str) -> Option<Vec<Option<String>>> {
    let mut rest = trim(trim(text).strip_prefix('{')?.strip_suffix('}')?);
    let mut items = Vec::new();
    while !rest.is_empty() {
        if !items.is_empty() {
            rest = trim(rest.strip_prefix(',')?);
        }
        let (item, after) = match rest.strip_prefix('"') {
            Some(quoted) => unquote(quoted).map(|(item, after)| (Some(item), after))?,
            None => {
                let (word, after) = rest.split_at(rest.find(',').unwrap_or(rest.len()));
                let word = Some(trim(word)).filter(|word| !word.is_empty() && !word.contains(['{', '}', '"', '\\']))?;
                ((!word.eq_ignore_ascii_case("null")).then(|| word.to_owned()), after)
            }
        };
        items.push(item);
        rest = trim(after);
    }
    Some(items)
}

/// The text up to a closing quote, and what follows that.
fn unquote(text: &str) -> Option<(String, &str)> {
    let (mut item, mut letters) = (String::new(), text.chars());
    loop {
        match letters.next()? {
            '"' => return Some((item, letters.as_str())),
            '\\' => item.push(letters.next()?),
            letter => item.push(letter),
        }
    }
}

pub(crate) fn is_space(letter: char) -> bool {
    letter.is_ascii_whitespace() || letter == '\x0b'
}

pub(crate) fn trim(text: &str) -> &str {
    text.trim_matches(is_space)
}

pub(crate) fn invalid(what: &str, text: &str) -> Error {
    fail(format!("'{}' is not a valid {what}", brief(text))).with_state(SqlState::INVALID_TEXT_REPRESENTATION)
}
