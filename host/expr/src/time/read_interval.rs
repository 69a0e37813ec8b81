//! Reading intervals: `1 day 02:00:00`, `1.5 hours ago`, `1-2` and `P1DT2H`.

use wasmgrid_model::{Result, SqlState};

use super::interval::DAYS_PER_MONTH;
use super::read::Cursor;
use super::{Interval, MICROS_PER_DAY, MICROS_PER_HOUR, MICROS_PER_MINUTE, Unit, interval};
use crate::text_form::trim;
use crate::{brief, fail};

#[derive(Default)]
struct Sum {
    months: i128,
    days: i128,
    micros: i128,
}

/// A number with its fraction apart, so that a large one loses nothing.
#[derive(Clone, Copy)]
struct Amount {
    sign: i64,
    whole: i64,
    fraction: Option<f64>,
}

/// `range` has the first and last unit of a qualifier such as `DAY TO MINUTE`.
pub(crate) fn read_interval(text: &str, range: Option<(Unit, Unit)>) -> Result<Interval> {
    let mut sum = Sum::default();
    let read = match trim(text).strip_prefix('P') {
        Some(rest) => sum.read_iso(Cursor(rest)),
        None => sum.read_words(Cursor(trim(trim(text).trim_start_matches('@'))), range),
    };
    read.ok_or_else(|| {
        fail(format!("'{}' is not a valid interval; write it as in '1 day 02:30:00'", brief(text)))
            .with_state(SqlState::INVALID_DATETIME_FORMAT)
    })?;
    let span = interval(sum.months, sum.days, sum.micros)?;
    range.filter(|(_, last)| *last > Unit::Second).map_or(Ok(span), |(_, last)| last.truncate_interval(span))
}

impl Sum {
    fn read_iso(&mut self, mut cursor: Cursor<'_>) -> Option<()> {
        let mut in_time = false;
        loop {
            in_time |= cursor.eat(&['T']).is_some();
            let amount = Amount::read(&mut cursor)?;
            let unit = match (cursor.eat(&['Y', 'M', 'W', 'D', 'H', 'S'])?, in_time) {
                ('Y', false) => Unit::Year,
                ('M', false) => Unit::Month,
                ('W', false) => Unit::Week,
                ('D', false) => Unit::Day,
                ('H', true) => Unit::Hour,
                ('M', true) => Unit::Minute,
                ('S', true) => Unit::Second,
                _ => return None,
            };
            self.add(amount, unit);
            if cursor.0.is_empty() {
                return Some(());
            }
        }
    }

    fn read_words(&mut self, mut cursor: Cursor<'_>, range: Option<(Unit, Unit)>) -> Option<()> {
        let ago = cursor.0.strip_suffix(" ago").inspect(|rest| cursor.0 = trim(rest)).is_some();
        // A number with no unit is days before a time or hours, and at the end is the qualifier's last unit.
        let mut bare: Option<Amount> = None;
        loop {
            let amount = Amount::read(&mut cursor)?;
            let before = bare.take();
            let unit = if amount.fraction.is_none() && cursor.eat(&[':']).is_some() {
                self.read_time(amount, &mut cursor, range == Some((Unit::Minute, Unit::Second)))?;
                // PostgreSQL lets a time overwrite the fractions that follow it.
                cursor.0.is_empty().then_some(Some(Unit::Hour))?
            } else if amount.fraction.is_none() && cursor.eat(&['-']).is_some() {
                let months =
                    cursor.number().filter(|months| *months < 12 && (cursor.0.is_empty() || cursor.spaces()))?;
                self.months += i128::from(amount.sign) * (i128::from(amount.whole) * 12 + i128::from(months));
                Some(Unit::Month)
            } else {
                self.read_unit(amount, &mut cursor, range)?
            };
            if let Some(days) = before {
                unit.filter(|unit| *unit == Unit::Hour)?;
                self.add(days, Unit::Day);
            }
            bare = unit.is_none().then_some(amount);
            cursor.run(|letter| letter == ' ' || letter == ',');
            if cursor.0.is_empty() {
                let sign = if ago { -1 } else { 1 };
                *self = Self { months: sign * self.months, days: sign * self.days, micros: sign * self.micros };
                return bare.is_none().then_some(());
            }
        }
    }

    /// Adds an amount in the unit that follows it, if one does.
    fn read_unit(
        &mut self,
        amount: Amount,
        cursor: &mut Cursor<'_>,
        range: Option<(Unit, Unit)>,
    ) -> Option<Option<Unit>> {
        let spaced = cursor.spaces();
        let unit = match cursor.letters() {
            "" if cursor.0.is_empty() => range.map_or(Unit::Second, |(_, last)| last),
            "" => return spaced.then_some(None),
            _ if cursor.0.starts_with(['-', '+', '.']) => return None,
            name => Unit::named(name).ok()?,
        };
        self.add(amount, unit);
        Some(Some(unit))
    }

    /// What follows the first colon of `h:m`, `h:m:s` or `m:s.f`.
    fn read_time(&mut self, first: Amount, cursor: &mut Cursor<'_>, starts_with_minutes: bool) -> Option<()> {
        let (hours, minutes, micros) = if cursor.0.contains(':') {
            (first.whole, cursor.number()?, cursor.eat(&[':']).and_then(|_| cursor.seconds())?)
        } else if starts_with_minutes || cursor.0.contains('.') {
            (0, first.whole, cursor.seconds()?)
        } else {
            (first.whole, cursor.number()?, 0)
        };
        (minutes < 60 && micros <= MICROS_PER_MINUTE).then_some(())?;
        let time = i128::from(hours) * i128::from(MICROS_PER_HOUR) + i128::from(minutes * MICROS_PER_MINUTE + micros);
        self.micros += i128::from(first.sign) * time;
        Some(())
    }

    /// A fraction of a year is rounded to months. That of any smaller unit spills into the days and the time.
    fn add(&mut self, amount: Amount, unit: Unit) {
        let whole = i128::from(amount.sign * amount.whole) * i128::from(unit.size());
        let fraction = amount.sign as f64 * amount.fraction.unwrap_or(0.0) * unit.size() as f64;
        let (days, micros) = match unit {
            _ if unit > Unit::Month => return self.months += whole + fraction.round_ties_even() as i128,
            Unit::Month => {
                self.months += whole;
                (fraction * DAYS_PER_MONTH as f64, 0.0)
            }
            Unit::Week | Unit::Day => {
                self.days += whole;
                (fraction, 0.0)
            }
            _ => {
                self.micros += whole;
                (0.0, fraction)
            }
        };
        let micros = micros + days.fract() * MICROS_PER_DAY as f64;
        self.days += days as i128;
        self.micros += micros as i128 + micros.fract().round_ties_even() as i128;
    }
}

impl Amount {
    fn read(cursor: &mut Cursor<'_>) -> Option<Self> {
        let sign = if cursor.eat(&['+', '-']) == Some('-') { -1 } else { 1 };
        cursor.spaces();
        let whole = if cursor.0.starts_with('.') { 0 } else { cursor.number()? };
        Some(Self { sign, whole, fraction: cursor.fraction() })
    }
}
