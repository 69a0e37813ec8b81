//! Dates and timestamps, and their ISO 8601 forms.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime, NaiveTime, SecondsFormat, Timelike};

use crate::ValueError;

const MICROS_PER_SECOND: i64 = 1_000_000;
const MICROS_PER_DAY: i64 = 86_400 * MICROS_PER_SECOND;

/// A day in the years 1 to 9999, written `2024-03-25`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Date(pub(crate) i32);

/// An instant in the years 1 to 9999, to the microsecond, written `2024-03-25T09:30:00Z`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(pub(crate) i64);

impl Date {
    const DAYS: RangeInclusive<i32> = -719_162..=2_932_896;

    /// The day that many days after 1970-01-01, if it is in range.
    pub fn from_days(days: i32) -> Option<Self> {
        Self::DAYS.contains(&days).then_some(Self(days))
    }

    /// Days since 1970-01-01.
    pub const fn days(self) -> i32 {
        self.0
    }

    /// That day of the calendar, if there is one in range.
    pub fn from_ymd(year: i32, month: u32, day: u32) -> Option<Self> {
        Self::from_days(NaiveDate::from_ymd_opt(year, month, day)?.to_epoch_days())
    }

    /// The year.
    pub fn year(self) -> i32 {
        self.calendar().year()
    }

    /// The month, 1 to 12.
    pub fn month(self) -> u32 {
        self.calendar().month()
    }

    /// The day of the month, from 1.
    pub fn day(self) -> u32 {
        self.calendar().day()
    }

    /// The day of the week, from 1 for Monday to 7 for Sunday.
    pub fn weekday(self) -> u32 {
        self.calendar().weekday().number_from_monday()
    }

    /// The day that many days later, or earlier if negative, if it is in range.
    pub fn add_days(self, days: i32) -> Option<Self> {
        Self::from_days(self.0.checked_add(days)?)
    }

    /// The day's first instant in UTC.
    pub const fn midnight(self) -> Timestamp {
        Timestamp(self.0 as i64 * MICROS_PER_DAY)
    }

    fn calendar(self) -> NaiveDate {
        NaiveDate::from_epoch_days(self.0).expect("a date is in the years 1 to 9999")
    }
}

impl Timestamp {
    const MICROS: RangeInclusive<i64> =
        *Date::DAYS.start() as i64 * MICROS_PER_DAY..=(*Date::DAYS.end() as i64 + 1) * MICROS_PER_DAY - 1;

    /// The instant that many microseconds after 1970 began, if it is in range.
    pub fn from_micros(micros: i64) -> Option<Self> {
        Self::MICROS.contains(&micros).then_some(Self(micros))
    }

    /// Microseconds since 1970 began.
    pub const fn micros(self) -> i64 {
        self.0
    }

    /// Its day in UTC.
    pub const fn date(self) -> Date {
        Date(self.0.div_euclid(MICROS_PER_DAY) as i32)
    }

    /// The hour in UTC, 0 to 23.
    pub const fn hour(self) -> u32 {
        self.second_of_day() / 3600
    }

    /// The minute, 0 to 59.
    pub const fn minute(self) -> u32 {
        self.second_of_day() / 60 % 60
    }

    /// The second, 0 to 59.
    pub const fn second(self) -> u32 {
        self.second_of_day() % 60
    }

    /// The instant that many microseconds later, or earlier if negative, if it is in range.
    pub fn add_micros(self, micros: i64) -> Option<Self> {
        Self::from_micros(self.0.checked_add(micros)?)
    }

    const fn second_of_day(self) -> u32 {
        (self.0.rem_euclid(MICROS_PER_DAY) / MICROS_PER_SECOND) as u32
    }
}

impl fmt::Debug for Date {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Debug for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Date {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&NaiveDate::from_epoch_days(self.0).ok_or(fmt::Error)?, f)
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            &DateTime::from_timestamp_micros(self.0).ok_or(fmt::Error)?.to_rfc3339_opts(SecondsFormat::AutoSi, true),
        )
    }
}

/// chrono reads `24-03-25` as the year 24, which nobody means.
fn has_full_year(text: &str) -> bool {
    text.find('-') == Some(4)
}

impl FromStr for Date {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let date = text.parse::<NaiveDate>().ok().filter(|_| has_full_year(text));
        date.and_then(|date| Self::from_days(date.to_epoch_days()))
            .ok_or_else(|| ValueError::unreadable(text, "a date such as 2024-03-25"))
    }
}

impl FromStr for Timestamp {
    type Err = ValueError;

    /// Reads ISO 8601. A time without a zone is UTC, and a date alone is its midnight.
    fn from_str(text: &str) -> Result<Self, ValueError> {
        let iso = text.replacen(' ', "T", 1);
        let time = (iso.parse::<DateTime<chrono::FixedOffset>>().map(|time| time.naive_utc()))
            .or_else(|_| iso.parse::<NaiveDateTime>())
            .or_else(|_| NaiveDateTime::parse_from_str(&iso, "%Y-%m-%dT%H:%M"))
            .or_else(|_| iso.parse::<NaiveDate>().map(|date| date.and_time(NaiveTime::MIN)));
        (time.ok().filter(|time| has_full_year(text) && time.nanosecond() % 1000 == 0))
            .and_then(|time| Self::from_micros(time.and_utc().timestamp_micros()))
            .ok_or_else(|| {
                ValueError::unreadable(text, "a timestamp such as 2024-03-25T09:30:00Z, to the microsecond at most")
            })
    }
}
