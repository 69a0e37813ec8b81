//! `to_char`, `to_date`, `to_timestamp` and `format`.

use arrow_array::ArrayRef;
use wasmgrid_model::{Result, SqlState};

use super::call;
use super::overload::{ANY, NUMERIC, Overload, derived, function, rewrite};
use super::slices::length;
use super::text::printed;
use crate::SqlType::{Date, Float, Int, Interval, Text, Time, Timestamp, TimestampTz};
use crate::coerce::{to_numeric, with_places_needed};
use crate::eval::Call;
use crate::pattern::{NumberPattern, TimePattern};
use crate::time::{self, Cursor};
use crate::{Expr, SqlType, Zone, cast, fail, quote_name};

pub(super) static ALL: &[Overload] = &[
    derived(
        "to_char",
        &[TimestampTz, Text],
        |args| timed(args, Text),
        |call| show_timestamp(call, Some(call.zone(2)?)),
    )
    .zoned(2),
    derived("to_char", &[Timestamp, Text], |args| timed(args, Text), |call| show_timestamp(call, None)),
    derived(
        "to_char",
        &[Interval, Text],
        |args| timed(args, Text),
        |call| {
            let mut patterns = call.memo();
            call.map(|span: time::Interval, pattern: &str| {
                patterns.get(pattern, "", || TimePattern::new(pattern))?.show_interval(span)
            })
        },
    ),
    rewrite("to_char", &[Time, Text], |args| with_first(args, |time| cast(time, Interval))),
    rewrite("to_char", &[Int, Text], |args| with_first(args, |int| to_numeric(int, false))),
    derived("to_char", &[NUMERIC, Text], numbered, |call| {
        let (mut patterns, scale) = (call.memo(), call.scale(0));
        call.map(|digits: i128, pattern: &str| {
            patterns.get(pattern, "", || NumberPattern::new(pattern)).map(|pattern| pattern.show_decimal(digits, scale))
        })
    }),
    derived("to_char", &[Float, Text], numbered, |call| {
        let mut patterns = call.memo();
        call.map(|value: f64, pattern: &str| {
            patterns.get(pattern, "", || NumberPattern::new(pattern))?.show_float(value)
        })
    }),
    derived(
        "to_date",
        &[Text, Text],
        |args| timed(args, Date),
        |call| {
            let mut patterns = call.memo();
            call.map(|text: &str, pattern: &str| {
                patterns.get(pattern, "", || TimePattern::new(pattern))?.read(text).map(|read| read.0)
            })
        },
    ),
    derived(
        "to_timestamp",
        &[Text, Text],
        |args| timed(args, TimestampTz),
        |call| {
            let (mut patterns, zone) = (call.memo(), call.zone(2)?);
            call.map(|text: &str, pattern: &str| {
                let (date, micros, has_offset) = patterns.get(pattern, "", || TimePattern::new(pattern))?.read(text)?;
                let zone = if has_offset { Zone::UTC } else { zone };
                zone.instant(time::moment(date.into(), micros)?)
            })
        },
    )
    .zoned(2),
    derived("format", &[Text, ANY], printed, format).optional(1).variadic().takes_nulls(),
    function("quote_literal", &[Text], Text, |call| call.map(quoted)),
];

fn with_first(mut arguments: Vec<Expr>, convert: impl FnOnce(Expr) -> Result<Expr>) -> Result<Expr> {
    let first = convert(arguments.remove(0))?;
    call("to_char", [first].into_iter().chain(arguments).collect())
}

/// Refuses a bad pattern before any row is read.
fn timed(arguments: &[Expr], gives: SqlType) -> Result<SqlType> {
    arguments[1].constant_text().map(TimePattern::new).transpose().map(|_| gives)
}

fn numbered(arguments: &mut Vec<Expr>) -> Result<SqlType> {
    if let Some(pattern) = arguments[1].constant_text().map(NumberPattern::new).transpose()? {
        let value = with_places_needed(arguments.remove(0), pattern.places() as i64);
        arguments.insert(0, value);
    }
    Ok(Text)
}

fn show_timestamp(call: &Call<'_>, zone: Option<Zone>) -> Result<ArrayRef> {
    let mut patterns = call.memo();
    call.map(|micros: i64, pattern: &str| patterns.get(pattern, "", || TimePattern::new(pattern))?.show(micros, zone))
}

fn quoted(text: &str) -> String {
    format!("{}'{}'", if text.contains('\\') { "E" } else { "" }, text.replace('\\', "\\\\").replace('\'', "''"))
}

fn format(call: &Call<'_>) -> Result<ArrayRef> {
    call.each(|row| {
        let Some(pattern) = call.text(0, row) else { return Ok(None) };
        let (mut text, mut cursor, mut last) = (String::new(), Cursor(pattern), 0);
        loop {
            text += cursor.run(|letter| letter != '%');
            if cursor.eat(&['%']).is_none() {
                return Ok(Some(text));
            }
            if cursor.eat(&['%']).is_some() {
                text.push('%');
                continue;
            }
            let mut after = cursor;
            let position = after.number().filter(|_| after.eat(&['$']).is_some()).inspect(|_| cursor = after);
            last = position.map_or(last + 1, |position| position as usize);
            if !(1..call.args.len()).contains(&last) {
                return Err(
                    fail("format has too few arguments for its pattern").with_state(SqlState::INVALID_PARAMETER_VALUE)
                );
            }
            place(call, &mut text, &mut cursor, call.text(last, row))?;
        }
    })
}

/// Adds a value as `[-][width]s`, `[-][width]I` or `[-][width]L` says.
fn place(call: &Call<'_>, text: &mut String, cursor: &mut Cursor<'_>, value: Option<&str>) -> Result<()> {
    let (pad_after, width) = (cursor.eat(&['-']).is_some(), cursor.number().unwrap_or(0));
    let value = match cursor.eat(&['s', 'I', 'L']) {
        Some('s') => value.unwrap_or_default().to_owned(),
        Some('I') => value.map(quote_name).ok_or_else(|| fail("format cannot write null as a name"))?,
        Some(_) => value.map_or("NULL".into(), quoted),
        None => {
            return Err(fail("format knows %s, %I, %L and %%, with a position and a width, as in %2$-10s")
                .with_state(SqlState::INVALID_PARAMETER_VALUE));
        }
    };
    let missing = (width - length(&value)).max(0) as usize;
    call.budget.room(missing.saturating_add(text.len() + value.len()))?;
    call.budget.work(1 + missing + value.len())?;
    let padding = " ".repeat(missing);
    text.extend(if pad_after { [value, padding] } else { [padding, value] });
    Ok(())
}
