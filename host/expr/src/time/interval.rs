//! Arithmetic on intervals. Their months, days and time are kept apart, as neither is a fixed number of the next.

use wasmgrid_model::Result;

use super::{Civil, MICROS_PER_DAY, MICROS_PER_SECOND, moment, out_of_range, split, timestamp};
use crate::numeric::float_to_int;

/// Its `nanoseconds` are microseconds, which gives it PostgreSQL's range.
pub(crate) type Interval = arrow_buffer::IntervalMonthDayNano;

/// The days that a month counts for where it must count for some.
pub(super) const DAYS_PER_MONTH: i64 = 30;

pub(crate) fn interval(months: i128, days: i128, micros: i128) -> Result<Interval> {
    match (months.try_into(), days.try_into(), micros.try_into()) {
        (Ok(months), Ok(days), Ok(micros)) => Ok(Interval::new(months, days, micros)),
        _ => Err(out_of_range("interval")),
    }
}

fn parts(span: Interval) -> (i128, i128, i128) {
    (span.months.into(), span.days.into(), span.nanoseconds.into())
}

/// The microseconds by which intervals are compared.
pub(crate) fn length(span: Interval) -> i128 {
    let (months, days, micros) = parts(span);
    (months * i128::from(DAYS_PER_MONTH) + days) * i128::from(MICROS_PER_DAY) + micros
}

pub(crate) fn add(left: Interval, right: Interval) -> Result<Interval> {
    left.checked_add(right).ok_or_else(|| out_of_range("interval"))
}

pub(crate) fn subtract(left: Interval, right: Interval) -> Result<Interval> {
    left.checked_sub(right).ok_or_else(|| out_of_range("interval"))
}

pub(crate) fn negate(span: Interval) -> Result<Interval> {
    subtract(Interval::ZERO, span)
}

/// Multiplies or divides each part. A fraction of a month spills into the days, and one of a day into the time.
pub(crate) fn scale(span: Interval, by: impl Fn(f64) -> f64) -> Result<Interval> {
    const SECONDS_PER_DAY: f64 = 86_400.0;
    let to_millionths = |value: f64| (value * 1e6).round_ties_even() / 1e6;
    let int = |value: f64| float_to_int(value).map(i128::from).map_err(|_| out_of_range("interval"));
    let (months, days) = (by(span.months.into()), by(span.days.into()));
    let spilt_days = to_millionths(months.fract() * DAYS_PER_MONTH as f64);
    let seconds = to_millionths((days.fract() + spilt_days - spilt_days.trunc()) * SECONDS_PER_DAY);
    let carried_days = (seconds / SECONDS_PER_DAY).trunc();
    let micros = by(span.nanoseconds as f64) + (seconds - carried_days * SECONDS_PER_DAY) * MICROS_PER_SECOND as f64;
    interval(int(months.trunc())?, int(days.trunc() + spilt_days.trunc() + carried_days)?, int(micros)?)
}

/// Adds the months, keeping within the month that is reached, then the days, and then the time.
pub(crate) fn add_interval(micros: i64, span: Interval) -> Result<i64> {
    let (mut days, time) = split(micros);
    if span.months != 0 {
        let from = Civil::of(days);
        let months = from.year * 12 + from.month - 1 + i64::from(span.months);
        let to = Civil { year: months.div_euclid(12), month: months.rem_euclid(12) + 1, day: from.day };
        days = Civil { day: to.day.min(to.month_days()), ..to }.days();
    }
    timestamp(moment(days + i64::from(span.days), time)?.checked_add(span.nanoseconds))
}

/// In days and time.
pub(crate) fn difference(later: i64, earlier: i64) -> Result<Interval> {
    justify_hours(interval(0, 0, i128::from(later) - i128::from(earlier))?)
}

/// In years, months, days and time, as one gives an age.
pub(crate) fn age(later: i64, earlier: i64) -> Result<Interval> {
    if later < earlier {
        return negate(age(earlier, later)?);
    }
    let ((to_days, to_time), (from_days, from_time)) = (split(later), split(earlier));
    let (to, from) = (Civil::of(to_days), Civil::of(from_days));
    let days = to.day - from.day - i64::from(to_time < from_time);
    let months = (to.year - from.year) * 12 + to.month - from.month - i64::from(days < 0);
    let days = if days < 0 { days + from.month_days() } else { days };
    interval(months.into(), days.into(), (to_time - from_time).rem_euclid(MICROS_PER_DAY).into())
}

/// Carries whole units from `small` to `large`, and leaves both with one sign.
fn carry(large: i128, small: i128, unit: i64) -> (i128, i128) {
    let total = large * i128::from(unit) + small;
    (total / i128::from(unit), total % i128::from(unit))
}

pub(crate) fn justify_hours(span: Interval) -> Result<Interval> {
    let (months, days, micros) = parts(span);
    let (days, micros) = carry(days, micros, MICROS_PER_DAY);
    interval(months, days, micros)
}

pub(crate) fn justify_days(span: Interval) -> Result<Interval> {
    let (months, days, micros) = parts(span);
    let (months, days) = carry(months, days, DAYS_PER_MONTH);
    interval(months, days, micros)
}

pub(crate) fn justify_interval(span: Interval) -> Result<Interval> {
    let (days, micros) = carry(0, length(span), MICROS_PER_DAY);
    let (months, days) = carry(0, days, DAYS_PER_MONTH);
    interval(months, days, micros)
}
