//! The operators and functions of dates, times and intervals.

use arrow_array::ArrayRef;
use wasmgrid_model::{Result, SqlState};

use super::arithmetic::divisor;
use super::call;
use super::overload::{Overload, derived, function, rewrite};
use crate::SqlType::{Date, Float, Int, Interval, Text, Time, Timestamp, TimestampTz};
use crate::eval::Call;
use crate::numeric::{POWERS, float_to_int, round_off};
use crate::time::{
    self, Civil, Field, Interval as Span, MICROS_2000, MICROS_PER_DAY, MICROS_PER_HOUR, MICROS_PER_MINUTE,
    MICROS_PER_SECOND, Unit, Zone, out_of_range,
};
use crate::{Expr, Function, Numeric, Places, SqlType, cast, fail};

/// The rounding of a cast to `timestamp(p)` or `time(p)`.
pub(crate) const ROUND_TIME: &str = "round seconds";

const SIX_FIELDS: &[SqlType] = &[Int, Int, Int, Int, Int, Float];

pub(super) static ALL: &[Overload] = &[
    function("+", &[Date, Int], Date, |call| {
        call.map(|date: i32, days: i64| time::date(days.saturating_add(date.into())))
    }),
    function("-", &[Date, Int], Date, |call| {
        call.map(|date: i32, days: i64| time::date(i64::from(date).saturating_sub(days)))
    }),
    function("-", &[Date, Date], Int, |call| call.map(|a: i32, b: i32| i64::from(a) - i64::from(b))).safe(),
    function("+", &[Date, Time], Timestamp, |call| call.map(|date: i32, time: i64| time::moment(date.into(), time))),
    rewrite("+", &[Date, Interval], |args| with_first_as(Timestamp, "+", args)),
    rewrite("-", &[Date, Interval], |args| with_first_as(Timestamp, "-", args)),
    function("+", &[Timestamp, Interval], Timestamp, |call| call.map(time::add_interval)),
    function("+", &[TimestampTz, Interval], TimestampTz, |call| shift(call, Ok)).zoned(2),
    function("-", &[Timestamp, Interval], Timestamp, |call| shift(call, time::negate)),
    function("-", &[TimestampTz, Interval], TimestampTz, |call| shift(call, time::negate)).zoned(2),
    function("-", &[TimestampTz, TimestampTz], Interval, |call| call.map(time::difference)),
    function("-", &[Timestamp, Timestamp], Interval, |call| call.map(time::difference)),
    function("+", &[Time, Interval], Time, |call| call.map(|time: i64, span: Span| around_the_clock(time, span, 1)))
        .safe(),
    function("-", &[Time, Interval], Time, |call| call.map(|time: i64, span: Span| around_the_clock(time, span, -1)))
        .safe(),
    function("-", &[Time, Time], Interval, |call| call.map(|a: i64, b: i64| Span::new(0, 0, a - b))).safe(),
    function("+", &[Interval, Interval], Interval, |call| call.map(time::add)),
    function("-", &[Interval, Interval], Interval, |call| call.map(time::subtract)),
    function("-", &[Interval], Interval, |call| call.map(time::negate)),
    function("*", &[Interval, Float], Interval, |call| {
        call.map(|span: Span, by: f64| time::scale(span, |part| part * by))
    }),
    function("/", &[Interval, Float], Interval, |call| {
        call.map(|span: Span, by: f64| divisor(by).and_then(|by| time::scale(span, |part| part / by)))
    }),
    rewrite("+", &[Int, Date], |args| swapped("+", args)),
    rewrite("+", &[Time, Date], |args| swapped("+", args)),
    rewrite("+", &[Interval, Date], |args| swapped("+", args)),
    rewrite("+", &[Interval, Time], |args| swapped("+", args)),
    rewrite("+", &[Interval, Timestamp], |args| swapped("+", args)),
    rewrite("+", &[Interval, TimestampTz], |args| swapped("+", args)),
    rewrite("*", &[Float, Interval], |args| swapped("*", args)),
    function("justify_hours", &[Interval], Interval, |call| call.map(time::justify_hours)),
    function("justify_days", &[Interval], Interval, |call| call.map(time::justify_days)),
    function("justify_interval", &[Interval], Interval, |call| call.map(time::justify_interval)),
    function("age", &[TimestampTz, TimestampTz], Interval, |call| {
        let zone = call.zone(2)?;
        call.map(|later: i64, earlier: i64| time::age(zone.local(later)?, zone.local(earlier)?))
    })
    .zoned(2),
    function("age", &[Timestamp, Timestamp], Interval, |call| call.map(time::age)),
    rewrite("age", &[TimestampTz], |args| call("age", [cast(now(), Date)?].into_iter().chain(args).collect())),
    rewrite("now", &[], |_| Ok(now())),
    rewrite("current_timestamp", &[Int], |args| now_as(TimestampTz, args)).optional(1),
    rewrite("localtimestamp", &[Int], |args| now_as(Timestamp, args)).optional(1),
    rewrite("localtime", &[Int], |args| now_as(Time, args)).optional(1),
    rewrite("current_date", &[], |args| now_as(Date, args)),
    rewrite("date", &[TimestampTz], |mut args| cast(args.swap_remove(0), Date)),
    rewrite("date", &[Timestamp], |mut args| cast(args.swap_remove(0), Date)),
    rewrite("date", &[Date], |mut args| Ok(args.swap_remove(0))),
    rewrite("date", &[Text], |mut args| cast(args.swap_remove(0), Date)),
    function(ROUND_TIME, &[TimestampTz, Int], TimestampTz, |call| round_seconds(call, MICROS_2000)),
    function(ROUND_TIME, &[Timestamp, Int], Timestamp, |call| round_seconds(call, MICROS_2000)),
    function(ROUND_TIME, &[Time, Int], Time, |call| round_seconds(call, 0)),
    derived("extract", &[Text, TimestampTz], |args| extracted_type(args), extract).safe().zoned(2),
    derived("extract", &[Text, Timestamp], |args| extracted_type(args), extract).safe(),
    derived("extract", &[Text, Date], |args| extracted_type(args), extract).safe(),
    derived("extract", &[Text, Time], |args| extracted_type(args), extract).safe(),
    derived("extract", &[Text, Interval], |args| extracted_type(args), extract).safe(),
    function("date_part", &[Text, TimestampTz], Float, date_part).zoned(2),
    function("date_part", &[Text, Timestamp], Float, date_part),
    function("date_part", &[Text, Date], Float, date_part),
    function("date_part", &[Text, Time], Float, date_part),
    function("date_part", &[Text, Interval], Float, date_part),
    function("date_trunc", &[Text, TimestampTz, Text], TimestampTz, date_trunc).optional(1).zoned(2),
    function("date_trunc", &[Text, Timestamp], Timestamp, date_trunc),
    function("date_trunc", &[Text, Interval], Interval, |call| {
        call.map(|unit: &str, span: Span| Unit::named(unit)?.truncate_interval(span))
    }),
    function("date_bin", &[Interval, TimestampTz, TimestampTz], TimestampTz, |call| call.map(date_bin)),
    function("date_bin", &[Interval, Timestamp, Timestamp], Timestamp, |call| call.map(date_bin)),
    function("timezone", &[Text, TimestampTz], Timestamp, |call| in_zone(call, Zone::local)),
    function("timezone", &[Text, Timestamp], TimestampTz, |call| in_zone(call, Zone::instant)),
    function("timezone", &[Interval, TimestampTz], Timestamp, |call| {
        call.map(|by: Span, at: i64| offset(by)?.local(at))
    }),
    function("timezone", &[Interval, Timestamp], TimestampTz, |call| {
        call.map(|by: Span, at: i64| offset(by)?.instant(at))
    }),
    function("make_date", &[Int, Int, Int], Date, |call| call.map(make_date)),
    function("make_time", &[Int, Int, Float], Time, |call| call.map(make_time)),
    function("make_timestamp", SIX_FIELDS, Timestamp, |call| call.map(make_timestamp)),
    rewrite("make_timestamptz", SIX_FIELDS, |args| cast(call("make_timestamp", args)?, TimestampTz)),
    rewrite("make_timestamptz", &[Int, Int, Int, Int, Int, Float, Text], |mut args| {
        let zone = args.swap_remove(6);
        call("timezone", vec![zone, call("make_timestamp", args)?])
    }),
    function("make_interval", &[Int, Int, Int, Int, Int, Int, Float], Interval, make_interval).optional(7),
    function("to_timestamp", &[Float], TimestampTz, |call| {
        call.map(|seconds: f64| {
            let micros = float_to_int((seconds - (MICROS_2000 / MICROS_PER_SECOND) as f64) * 1e6);
            time::timestamp(micros.ok().and_then(|micros| micros.checked_add(MICROS_2000)))
        })
    }),
];

fn swapped(name: &str, mut arguments: Vec<Expr>) -> Result<Expr> {
    arguments.reverse();
    call(name, arguments)
}

fn with_first_as(ty: SqlType, name: &str, mut arguments: Vec<Expr>) -> Result<Expr> {
    let first = arguments.remove(0).coerce(ty)?;
    call(name, [first].into_iter().chain(arguments).collect())
}

fn now() -> Expr {
    Expr::Call(Function::Now, Vec::new(), TimestampTz)
}

fn now_as(ty: SqlType, mut places: Vec<Expr>) -> Result<Expr> {
    let now = cast(now(), ty)?;
    places.pop().map_or(Ok(now.clone()), |places| call(ROUND_TIME, vec![now, places]))
}

fn shift(call: &Call<'_>, signed: impl Fn(Span) -> Result<Span>) -> Result<ArrayRef> {
    let zone = call.zone(2)?;
    call.map(|micros: i64, span: Span| zone.add_interval(micros, signed(span)?))
}

fn around_the_clock(time: i64, span: Span, sign: i64) -> i64 {
    (time + sign * (span.nanoseconds % MICROS_PER_DAY)).rem_euclid(MICROS_PER_DAY)
}

/// Rounds half away from `origin`.
fn round_seconds(call: &Call<'_>, origin: i64) -> Result<ArrayRef> {
    call.map(|micros: i64, places: i64| {
        let dropped = 6 - places.clamp(0, 6) as u8;
        let rounded = round_off(i128::from(micros) - i128::from(origin), dropped) * POWERS[usize::from(dropped)];
        time::timestamp((rounded + i128::from(origin)).try_into().ok())
    })
}

fn extracted_type(arguments: &[Expr]) -> Result<SqlType> {
    let name = arguments[0].constant_text().ok_or_else(|| fail("extract needs a constant field; use date_part"))?;
    let (field, from) = (Field::named(name, arguments[1].ty())?, arguments[1].ty());
    let whole = if field == Field::Epoch || from == Interval { 17 } else { 10 };
    Ok(SqlType::Numeric(Numeric::new(whole, field.scale(from), Places::Fixed)))
}

fn extract(call: &Call<'_>) -> Result<ArrayRef> {
    let from = call.types[1];
    let field = Field::named(call.text(0, 0).unwrap_or_default(), from)?;
    let (zone, call) = (call.zone(2)?, &Call { args: &call.args[1..], ..*call });
    Ok(match from {
        _ if zone != Zone::UTC => call.map(|micros: i64| field.of_instant(micros, zone).map(i128::from))?,
        Date => call.unary(|days: i32| i128::from(field.of(days.into(), 0, from))),
        Interval => call.unary(|span: Span| field.of_interval(span)),
        _ => call.unary(|micros: i64| i128::from(of_micros(field, micros, from))),
    })
}

fn of_micros(field: Field, micros: i64, from: SqlType) -> i64 {
    let (days, time) = if from == Time { (0, micros) } else { time::split(micros) };
    field.of(days, time, from)
}

/// The floats are summed in PostgreSQL's order, since each sum rounds.
fn date_part(call: &Call<'_>) -> Result<ArrayRef> {
    let (from, zone, mut fields) = (call.types[1], call.zone(2)?, call.memo());
    let mut named = |name: &str| fields.get(name, "", || Field::named(name, from)).copied();
    let float = |field: Field, digits: i64| match field {
        Field::Unit(Unit::Second) => (digits / MICROS_PER_SECOND) as f64 + (digits % MICROS_PER_SECOND) as f64 / 1e6,
        Field::Unit(Unit::Millisecond) => {
            (digits / MICROS_PER_SECOND * 1000) as f64 + (digits % MICROS_PER_SECOND) as f64 / 1e3
        }
        _ => digits as f64 / POWERS[usize::from(field.scale(from))] as f64,
    };
    match from {
        _ if zone != Zone::UTC => call.map(|name: &str, micros: i64| {
            named(name).and_then(|field| Ok(float(field, field.of_instant(micros, zone)?)))
        }),
        Date => call.map(|name: &str, days: i32| named(name).map(|field| float(field, field.of(days.into(), 0, from)))),
        Interval => call.map(|name: &str, span: Span| {
            named(name).map(|field| match field {
                Field::Epoch => [(span.months / 12, 365.25), (span.months % 12, 30.0), (span.days, 1.0)]
                    .iter()
                    .fold(span.nanoseconds as f64 / 1e6, |sum, (count, days)| {
                        sum + days * 86_400.0 * f64::from(*count)
                    }),
                _ => float(field, field.of_interval(span) as i64),
            })
        }),
        _ => call.map(|name: &str, micros: i64| named(name).map(|field| float(field, of_micros(field, micros, from)))),
    }
}

fn date_trunc(call: &Call<'_>) -> Result<ArrayRef> {
    if let [unit, _] = call.args
        && let Some(Ok(unit)) = call.text(0, 0).filter(|_| unit.constant).map(Unit::named)
    {
        return Call { args: &call.args[1..], ..*call }.map(|micros: i64| unit.truncate(micros));
    }
    let mut settings = call.memo();
    call.map(|unit: &str, micros: i64, zone: Option<&str>| {
        let zone = zone.unwrap_or("utc");
        let (unit, zone) = *settings.get(unit, zone, || Ok((Unit::named(unit)?, Zone::named(zone)?)))?;
        // Within a day, the offset stays what it was.
        let zone = if unit < Unit::Day { Zone::Fixed(zone.offset(micros)?) } else { zone };
        zone.instant(unit.truncate(zone.local(micros)?)?)
    })
}

fn date_bin(stride: Span, micros: i64, origin: i64) -> Result<i64> {
    if stride.months != 0 || time::length(stride) <= 0 {
        return Err(fail("date_bin needs a stride above zero, with no months or years; for those use date_trunc")
            .with_state(SqlState::FEATURE_NOT_SUPPORTED));
    }
    let past = (i128::from(micros) - i128::from(origin)).rem_euclid(time::length(stride));
    time::timestamp((i128::from(micros) - past).try_into().ok())
}

fn in_zone(call: &Call<'_>, convert: fn(Zone, i64) -> Result<i64>) -> Result<ArrayRef> {
    let mut zones = call.memo();
    call.map(|name: &str, micros: i64| convert(*zones.get(name, "", || Zone::named(name))?, micros))
}

fn offset(span: Span) -> Result<Zone> {
    if span.months != 0 || span.days != 0 || span.nanoseconds.unsigned_abs() > 1000 * MICROS_PER_HOUR as u64 {
        return Err(fail("a time zone's offset has only hours, minutes and seconds"));
    }
    Ok(Zone::Fixed(span.nanoseconds / MICROS_PER_SECOND * MICROS_PER_SECOND))
}

/// A year below zero is BC.
fn make_date(year: i64, month: i64, day: i64) -> Result<i32> {
    if year == 0 {
        Err(fail("there is no year 0").with_state(SqlState::DATETIME_FIELD_OVERFLOW))
    } else {
        Civil { year: year + i64::from(year < 0), month, day }.date()
    }
}

fn make_time(hour: i64, minute: i64, seconds: f64) -> Result<i64> {
    time::clock(hour, minute, float_to_int(seconds * 1e6).map_err(|_| out_of_range("time of day"))?)
}

fn make_timestamp(year: i64, month: i64, day: i64, hour: i64, minute: i64, seconds: f64) -> Result<i64> {
    time::moment(make_date(year, month, day)?.into(), make_time(hour, minute, seconds)?)
}

fn make_interval(call: &Call<'_>) -> Result<ArrayRef> {
    type Count = Option<i64>;
    call.map(
        |years: Count, months: Count, weeks: Count, days: Count, hours: Count, minutes: Count, seconds: Option<f64>| {
            let of = |count: Count, size: i64| i128::from(count.unwrap_or(0)) * i128::from(size);
            let micros = float_to_int(seconds.unwrap_or(0.0) * 1e6).map_err(|_| out_of_range("interval"))?;
            let time = of(hours, MICROS_PER_HOUR) + of(minutes, MICROS_PER_MINUTE) + i128::from(micros);
            time::interval(of(years, 12) + of(months, 1), of(weeks, 7) + of(days, 1), time)
        },
    )
}
