//! Dates and timestamps, and their ISO 8601 forms.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, SecondsFormat, Timelike};

use crate::ValueError;

const MICROS_PER_DAY: i64 = 86_400_000_000;

/// A day in the years 1 to 9999, written `2024-03-25`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Date(pub(crate) i32);

/// An instant in the years 1 to 9999, to the microsecond, written `2024-03-25T09:30:00Z`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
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
}

impl fmt::Display for Date {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        NaiveDate::from_epoch_days(self.0).ok_or(fmt::Error)?.fmt(f)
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
