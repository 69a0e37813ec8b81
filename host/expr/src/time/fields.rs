//! The units of time, and the parts of a value that `extract` gives and `date_trunc` keeps.

use wasmgrid_model::{Result, SqlState};

use super::interval::DAYS_PER_MONTH;
use super::{
    Civil, Interval, JULIAN_1970, MICROS_PER_DAY, MICROS_PER_HOUR, MICROS_PER_MINUTE, MICROS_PER_SECOND, Zone,
    iso_week, moment, split, weekday,
};
use crate::{SqlType, brief, fail};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Unit {
    Microsecond,
    Millisecond,
    Second,
    Minute,
    Hour,
    Day,
    Week,
    Month,
    Quarter,
    Year,
    Decade,
    Century,
    Millennium,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Field {
    Unit(Unit),
    Dow,
    IsoDow,
    Doy,
    IsoYear,
    Julian,
    Epoch,
    /// The zone's offset in seconds, and its whole hours and further minutes.
    Zone,
    ZoneHour,
    ZoneMinute,
}

impl Unit {
    pub fn named(name: &str) -> Result<Self> {
        Ok(match name.to_ascii_lowercase().as_str() {
            "microsecond" | "microseconds" | "us" | "usec" | "usecs" | "usecond" | "useconds" => Self::Microsecond,
            "millisecond" | "milliseconds" | "ms" | "msec" | "msecs" | "msecond" | "mseconds" => Self::Millisecond,
            "second" | "seconds" | "s" | "sec" | "secs" => Self::Second,
            "minute" | "minutes" | "m" | "min" | "mins" => Self::Minute,
            "hour" | "hours" | "h" | "hr" | "hrs" => Self::Hour,
            "day" | "days" | "d" => Self::Day,
            "week" | "weeks" | "w" => Self::Week,
            "month" | "months" | "mon" | "mons" => Self::Month,
            "quarter" | "qtr" => Self::Quarter,
            "year" | "years" | "y" | "yr" | "yrs" => Self::Year,
            "decade" | "decades" | "dec" | "decs" => Self::Decade,
            "century" | "centuries" | "c" | "cent" => Self::Century,
            "millennium" | "millennia" | "mil" | "mils" => Self::Millennium,
            _ => {
                return Err(fail(format!("'{}' is not a unit of time, as year, month, day or hour are", brief(name)))
                    .with_state(SqlState::INVALID_PARAMETER_VALUE));
            }
        })
    }

    /// Its length in microseconds if it is shorter than a day, in days if it is shorter than a month, or in months.
    pub(super) fn size(self) -> i64 {
        match self {
            Self::Microsecond | Self::Day | Self::Month => 1,
            Self::Millisecond => 1000,
            Self::Second => MICROS_PER_SECOND,
            Self::Minute => MICROS_PER_MINUTE,
            Self::Hour => MICROS_PER_HOUR,
            Self::Week => 7,
            Self::Quarter => 3,
            Self::Year => 12,
            Self::Decade => 120,
            Self::Century => 1200,
            Self::Millennium => 12_000,
        }
    }

    pub fn truncate(self, micros: i64) -> Result<i64> {
        let (days, time) = split(micros);
        match self {
            _ if self < Self::Day => moment(days, time - time % self.size()),
            Self::Day => moment(days, 0),
            Self::Week => moment(days - weekday(days), 0),
            _ => {
                // Centuries and millennia start in the year 1.
                let (civil, first) = (Civil::of(days), if self >= Self::Century { 12 } else { 0 });
                let months = civil.year * 12 + civil.month - 1;
                let months = months - (months - first).rem_euclid(self.size());
                moment(Civil { year: months.div_euclid(12), month: months.rem_euclid(12) + 1, day: 1 }.days(), 0)
            }
        }
    }

    pub fn truncate_interval(self, span: Interval) -> Result<Interval> {
        Ok(match self {
            _ if self < Self::Day => Interval { nanoseconds: span.nanoseconds / self.size() * self.size(), ..span },
            Self::Day => Interval { nanoseconds: 0, ..span },
            Self::Week => {
                return Err(fail("an interval cannot be truncated to weeks, as a month has no whole number")
                    .with_state(SqlState::FEATURE_NOT_SUPPORTED));
            }
            _ => Interval::new(span.months - span.months % self.size() as i32, 0, 0),
        })
    }
}

impl Field {
    /// The field of this name, if values of type `ty` have it.
    pub fn named(name: &str, ty: SqlType) -> Result<Self> {
        let field = match name.to_ascii_lowercase().as_str() {
            "dow" => Self::Dow,
            "isodow" => Self::IsoDow,
            "doy" => Self::Doy,
            "isoyear" => Self::IsoYear,
            "julian" => Self::Julian,
            "epoch" => Self::Epoch,
            "timezone" => Self::Zone,
            "timezone_hour" => Self::ZoneHour,
            "timezone_minute" => Self::ZoneMinute,
            _ => Self::Unit(Unit::named(name)?),
        };
        let has = match (field, ty) {
            (Self::Epoch, _) => true,
            (Self::Unit(unit), SqlType::Time) => unit < Unit::Day,
            (Self::Unit(unit), SqlType::Interval) => unit != Unit::Week,
            (Self::Zone | Self::ZoneHour | Self::ZoneMinute, _) => ty == SqlType::TimestampTz,
            (Self::Julian, _) => ty == SqlType::Date,
            _ => !matches!(ty, SqlType::Time | SqlType::Interval),
        };
        if has {
            Ok(field)
        } else {
            Err(fail(format!("'{name}' cannot be extracted from a value of type {ty}"))
                .with_state(SqlState::FEATURE_NOT_SUPPORTED))
        }
    }

    /// The decimal places of what `of` and `of_interval` give.
    pub fn scale(self, ty: SqlType) -> u8 {
        match self {
            Self::Epoch if ty == SqlType::Date => 0,
            Self::Epoch | Self::Unit(Unit::Second) => 6,
            Self::Unit(Unit::Millisecond) => 3,
            _ => 0,
        }
    }

    /// This field of a date, a time of day or both.
    #[inline]
    pub fn of(self, days: i64, time: i64, ty: SqlType) -> i64 {
        // There is no year, century or millennium 0.
        let ordinal = |year: i64, years: i64| if year > 0 { (year + years - 1) / years } else { year / years - 1 };
        match self {
            Self::Unit(Unit::Microsecond | Unit::Millisecond | Unit::Second) => time % MICROS_PER_MINUTE,
            Self::Unit(Unit::Minute) => time % MICROS_PER_HOUR / MICROS_PER_MINUTE,
            Self::Unit(Unit::Hour) => time / MICROS_PER_HOUR,
            Self::Unit(Unit::Day) => Civil::of(days).day,
            Self::Unit(Unit::Week) => iso_week(days).1,
            Self::Unit(Unit::Month) => Civil::of(days).month,
            Self::Unit(Unit::Quarter) => (Civil::of(days).month + 2) / 3,
            Self::Unit(Unit::Year) => ordinal(Civil::of(days).year, 1),
            Self::Unit(Unit::Decade) => Civil::of(days).year.div_euclid(10),
            Self::Unit(Unit::Century) => ordinal(Civil::of(days).year, 100),
            Self::Unit(Unit::Millennium) => ordinal(Civil::of(days).year, 1000),
            Self::Dow => (weekday(days) + 1) % 7,
            Self::IsoDow => weekday(days) + 1,
            Self::Doy => days - Civil::new_year(Civil::of(days).year) + 1,
            Self::IsoYear => ordinal(iso_week(days).0, 1),
            Self::Julian => days + JULIAN_1970,
            Self::Epoch if ty == SqlType::Date => days * (MICROS_PER_DAY / MICROS_PER_SECOND),
            Self::Epoch => days.wrapping_mul(MICROS_PER_DAY).wrapping_add(time),
            Self::Zone | Self::ZoneHour | Self::ZoneMinute => 0,
        }
    }

    /// This field of an instant, on the clocks of a zone.
    pub fn of_instant(self, micros: i64, zone: Zone) -> Result<i64> {
        let local = zone.local(micros)?;
        Ok(match (self, split(local)) {
            (Self::Epoch, _) => micros,
            (Self::Zone, _) => (local - micros) / MICROS_PER_SECOND,
            (Self::ZoneHour, _) => (local - micros) / MICROS_PER_HOUR,
            (Self::ZoneMinute, _) => (local - micros) / MICROS_PER_MINUTE % 60,
            (_, (days, time)) => self.of(days, time, SqlType::TimestampTz),
        })
    }

    pub fn of_interval(self, span: Interval) -> i128 {
        let months = i64::from(span.months);
        i128::from(match self {
            Self::Epoch => {
                // A year counts for 365.25 days here.
                let quarter_days = months / 12 * 1461 + (months % 12 * DAYS_PER_MONTH + i64::from(span.days)) * 4;
                return i128::from(quarter_days) * i128::from(MICROS_PER_DAY / 4) + i128::from(span.nanoseconds);
            }
            Self::Unit(Unit::Day) => span.days.into(),
            Self::Unit(Unit::Month) => months % 12,
            Self::Unit(Unit::Quarter) => months % 12 / 3 + 1,
            Self::Unit(unit) if unit >= Unit::Year => months / unit.size(),
            _ => self.of(0, span.nanoseconds, SqlType::Interval),
        })
    }
}
