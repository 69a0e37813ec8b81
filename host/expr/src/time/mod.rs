//! The calendar, over all of PostgreSQL's range, which is wider than that of the calendar libraries.

mod fields;
mod interval;
mod read;
mod read_interval;
mod show;
mod zone;

use std::ops::RangeInclusive;

use wasmgrid_model::{Error, Result, SqlState};

pub(crate) use self::fields::{Field, Unit};
pub(crate) use self::interval::{
    Interval, add, add_interval, age, difference, interval, justify_days, justify_hours, justify_interval, length,
    negate, scale, subtract,
};
pub(crate) use self::read::{Cursor, read_date, read_time, read_timestamp, read_wall_clock};
pub(crate) use self::read_interval::read_interval;
pub(crate) use self::show::show_interval;
pub use self::zone::{InForce, Zone};
use crate::fail;

pub(crate) const MICROS_PER_SECOND: i64 = 1_000_000;
pub(crate) const MICROS_PER_MINUTE: i64 = 60 * MICROS_PER_SECOND;
pub(crate) const MICROS_PER_HOUR: i64 = 60 * MICROS_PER_MINUTE;
pub(crate) const MICROS_PER_DAY: i64 = 24 * MICROS_PER_HOUR;

/// The Julian day of 1970-01-01.
pub(crate) const JULIAN_1970: i64 = 2_440_588;

/// 2000-01-01, from which PostgreSQL counts, and so rounds.
pub(crate) const MICROS_2000: i64 = 10_957 * MICROS_PER_DAY;

/// 4714-11-24 BC to 5874897-12-31.
const DAYS: RangeInclusive<i64> = -JULIAN_1970..=2_145_042_905;

pub(crate) const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];

/// A day of the Gregorian calendar. The year 0 is 1 BC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Civil {
    pub year: i64,
    pub month: i64,
    pub day: i64,
}

/// Counting from a 1st of March puts each leap day last. This is the days from 0000-03-01 to 1970.
const MARCH_TO_1970: i64 = 719_468;
const DAYS_PER_400_YEARS: i64 = 146_097;

impl Civil {
    #[inline]
    pub fn of(days: i64) -> Self {
        let quarter_days = 4 * (days + MARCH_TO_1970) + 3;
        let century = quarter_days.div_euclid(DAYS_PER_400_YEARS);
        let in_century = quarter_days.rem_euclid(DAYS_PER_400_YEARS) | 3;
        let (year, in_year) = (100 * century + in_century / 1461, in_century % 1461 / 4);
        let from_march = (5 * in_year + 2) / 153;
        let day = in_year - (153 * from_march + 2) / 5 + 1;
        Self { year: year + i64::from(from_march >= 10), month: (from_march + 2) % 12 + 1, day }
    }

    /// Days since 1970.
    pub fn days(self) -> i64 {
        let year = self.year - i64::from(self.month <= 2);
        let leap_days = year.div_euclid(4) - year.div_euclid(100) + year.div_euclid(400);
        365 * year + leap_days + (153 * ((self.month + 9) % 12) + 2) / 5 + self.day - 1 - MARCH_TO_1970
    }

    /// The date, if there is such a day.
    pub fn date(self) -> Result<i32> {
        let Self { year, month, day } = self;
        if year.unsigned_abs() > 1 << 30 || !(1..=12).contains(&month) || !(1..=self.month_days()).contains(&day) {
            return Err(fail(format!("the date {year:04}-{month:02}-{day:02} does not exist"))
                .with_state(SqlState::DATETIME_FIELD_OVERFLOW));
        }
        date(self.days())
    }

    pub fn month_days(self) -> i64 {
        match self.month {
            2 => 28 + i64::from(self.year % 4 == 0 && (self.year % 100 != 0 || self.year % 400 == 0)),
            4 | 6 | 9 | 11 => 30,
            _ => 31,
        }
    }

    pub fn new_year(year: i64) -> i64 {
        Self { year, month: 1, day: 1 }.days()
    }

    /// The year as it is written, before AD or BC.
    pub fn year_of_era(self) -> i64 {
        if self.year > 0 { self.year } else { 1 - self.year }
    }
}

/// Days since Monday.
pub(crate) fn weekday(days: i64) -> i64 {
    (days + 3).rem_euclid(7)
}

/// The ISO year and week, which are those of the week's Thursday.
pub(crate) fn iso_week(days: i64) -> (i64, i64) {
    let thursday = days - weekday(days) + 3;
    let year = Civil::of(thursday).year;
    (year, (thursday - Civil::new_year(year)) / 7 + 1)
}

pub(crate) fn date(days: i64) -> Result<i32> {
    if DAYS.contains(&days) { Ok(days as i32) } else { Err(out_of_range("date")) }
}

pub(crate) fn timestamp(micros: Option<i64>) -> Result<i64> {
    micros.filter(|micros| *micros >= DAYS.start() * MICROS_PER_DAY).ok_or_else(|| out_of_range("timestamp"))
}

/// The timestamp at some time after a day's start.
pub(crate) fn moment(days: i64, micros: i64) -> Result<i64> {
    timestamp(days.checked_mul(MICROS_PER_DAY).and_then(|start| start.checked_add(micros)))
}

pub(crate) fn midnight(days: i32) -> Result<i64> {
    moment(days.into(), 0)
}

pub(crate) fn date_of(micros: i64) -> i32 {
    micros.div_euclid(MICROS_PER_DAY) as i32
}

/// A timestamp's day, and its time of day.
pub(crate) fn split(micros: i64) -> (i64, i64) {
    (micros.div_euclid(MICROS_PER_DAY), micros.rem_euclid(MICROS_PER_DAY))
}

/// A time of day. It may be 24:00:00, and have a leap second.
pub(crate) fn clock(hour: i64, minute: i64, micros: i64) -> Result<i64> {
    let sound = (0..=24).contains(&hour) && (0..60).contains(&minute) && (0..=MICROS_PER_MINUTE).contains(&micros);
    let time = sound.then(|| hour * MICROS_PER_HOUR + minute * MICROS_PER_MINUTE + micros);
    time.filter(|time| *time <= MICROS_PER_DAY).ok_or_else(|| out_of_range("time of day"))
}

pub(crate) fn out_of_range(what: &str) -> Error {
    fail(format!("the {what} is out of range")).with_state(SqlState::DATETIME_FIELD_OVERFLOW)
}
