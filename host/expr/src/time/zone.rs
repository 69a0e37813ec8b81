//! Time zones, and the one that is in force while a statement is bound.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;

use chrono::{DateTime, NaiveDateTime, Offset, TimeZone};
use chrono_tz::{TZ_VARIANTS, Tz};
use wasmgrid_model::{Result, SqlState};

use super::read::read_offset;
use super::{
    Civil, Interval, MICROS_PER_DAY, MICROS_PER_MINUTE, MICROS_PER_SECOND, add_interval, split, timestamp, weekday,
};
use crate::text_out::{write_offset, written};
use crate::{Expr, brief, fail};

/// The zone database lists each change of the clocks up to this year.
const LAST_LISTED_YEAR: i64 = 2099;

/// The zones that the database has merged with another whose clocks have agreed since 1970. Before that it gives them
/// the other's history, where PostgreSQL has their own.
const MERGED: &str = include_str!("merged_zones.txt");

/// Each is a fixed offset, in minutes, even where the zone database has a zone of that name.
const ABBREVIATIONS: [(&str, i64); 22] = [
    ("utc", 0),
    ("gmt", 0),
    ("z", 0),
    ("zulu", 0),
    ("wet", 0),
    ("bst", 60),
    ("cet", 60),
    ("cest", 120),
    ("eet", 120),
    ("eest", 180),
    ("jst", 540),
    ("aest", 600),
    ("aedt", 660),
    ("hst", -600),
    ("pst", -480),
    ("pdt", -420),
    ("mst", -420),
    ("mdt", -360),
    ("cst", -360),
    ("cdt", -300),
    ("est", -300),
    ("edt", -240),
];

/// What starts a session's zone where it is a call's argument. No name starts so, and `CET` there is no abbreviation.
const EXACT: char = ':';

thread_local! {
    static IN_FORCE: Cell<Zone> = const { Cell::new(Zone::UTC) };
}

/// A time zone. It displays as `SHOW TimeZone` names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Zone {
    /// Microseconds ahead of UTC.
    Fixed(i64),
    /// One of the zone database's.
    Named(Tz),
}

/// Keeps a zone in force on this thread, until it is dropped.
pub struct InForce {
    before: Zone,
    _on_one_thread: PhantomData<*const ()>,
}

impl Drop for InForce {
    fn drop(&mut self) {
        IN_FORCE.set(self.before);
    }
}

impl Zone {
    /// The zone of a session that has set none.
    pub const UTC: Self = Self::Fixed(0);

    /// Makes it the zone of the literals, casts and calls that this thread binds. Any coercion may need it, and each that
    /// does gets it as a constant, so that an [`Expr`] means the same wherever it is evaluated.
    pub fn enter(self) -> InForce {
        InForce { before: IN_FORCE.replace(self), _on_one_thread: PhantomData }
    }

    pub(crate) fn in_force() -> Self {
        IN_FORCE.get()
    }

    /// The zone in force as a last argument, unless it is UTC.
    pub fn argument() -> Option<Expr> {
        Some(Self::in_force()).filter(|zone| *zone != Self::UTC).map(|zone| Expr::text(&format!("{EXACT}{zone}")))
    }

    /// The zone that `SET TIME ZONE` means. A number is hours east, but `UTC+2` and `+02:00` are west, as in POSIX.
    pub fn of_setting(name: &str) -> Result<Self> {
        const UTC: [&str; 5] = ["utc", "gmt", "etc/utc", "etc/gmt", "z"];
        let listed =
            || TZ_VARIANTS.iter().find(|zone| zone.name().eq_ignore_ascii_case(name)).copied().map(Self::Named);
        let east = || {
            name.parse::<f64>()
                .ok()
                .filter(|hours| hours.abs() < 16.0)
                .map(|hours| (hours * 3600.0) as i64 * MICROS_PER_SECOND)
        };
        let west = || {
            let offset =
                name.split_once('>').map_or_else(|| name.trim_start_matches(char::is_alphabetic), |(_, rest)| rest);
            read_offset(&if offset.starts_with(['+', '-']) { offset.into() } else { format!("+{offset}") })
                .map(|west| -west)
        };
        let utc = UTC.iter().any(|utc| utc.eq_ignore_ascii_case(name)).then_some(Self::UTC);
        utc.or_else(listed).or_else(|| east().or_else(west).map(Self::Fixed)).ok_or_else(|| {
            fail(format!("no time zone '{}'; name one as in 'Europe/Oslo'", brief(name)))
                .with_state(SqlState::INVALID_PARAMETER_VALUE)
        })
    }

    /// The zone that `AT TIME ZONE` or a literal names, or that [`argument`](Self::argument) made.
    pub fn named(name: &str) -> Result<Self> {
        if let Some(setting) = name.strip_prefix(EXACT) {
            return Self::of_setting(setting);
        }
        if let Some((_, minutes)) = ABBREVIATIONS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) {
            return Ok(Self::Fixed(minutes * MICROS_PER_MINUTE));
        }
        let found = TZ_VARIANTS.iter().find(|zone| zone.name().eq_ignore_ascii_case(name) && name.contains('/'));
        found.copied().map(Self::Named).ok_or_else(|| {
            let name = brief(name);
            fail(format!(
                "no time zone '{name}'; name one as in 'Europe/Oslo', or write an offset as interval '2 hours'"
            ))
            .with_state(SqlState::INVALID_PARAMETER_VALUE)
        })
    }

    /// How far its clocks are ahead of UTC at an instant.
    pub fn offset(self, micros: i64) -> Result<i64> {
        match self {
            Self::Fixed(offset) => Ok(offset),
            Self::Named(zone) => Ok(ahead(zone.offset_from_utc_datetime(&known(zone, micros)?))),
        }
    }

    /// What its clocks show at an instant.
    pub fn local(self, micros: i64) -> Result<i64> {
        timestamp(micros.checked_add(self.offset(micros)?))
    }

    /// The instant at which its clocks show this. A time that they show twice, or skip, is the later of its readings.
    pub fn instant(self, local: i64) -> Result<i64> {
        let offset = match self {
            Self::Fixed(offset) => Some(offset),
            Self::Named(zone) => zone.offset_from_local_datetime(&known(zone, local)?).latest().map(ahead),
        };
        timestamp(local.checked_sub(offset.map_or_else(|| self.offset(local - MICROS_PER_DAY), Ok)?))
    }

    /// Adds an interval to an instant: its months and days on the zone's calendar, and then its time.
    pub fn add_interval(self, mut micros: i64, span: Interval) -> Result<i64> {
        if self == Self::UTC {
            return add_interval(micros, span);
        }
        for part in [Interval::new(span.months, 0, 0), Interval::new(0, span.days, 0)] {
            if part != Interval::ZERO {
                micros = self.instant(add_interval(self.local(micros)?, part)?)?;
            }
        }
        timestamp(micros.checked_add(span.nanoseconds))
    }

    /// What its time is called at an instant, such as `CEST` or `+03`.
    pub(crate) fn abbreviation(self, micros: i64) -> Result<String> {
        Ok(match self {
            Self::UTC => "UTC".into(),
            Self::Fixed(offset) => written(|out| write_offset(out, offset)),
            Self::Named(zone) => zone.offset_from_utc_datetime(&known(zone, micros)?).to_string(),
        })
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let signed = |offset| written(|out| write_offset(out, offset));
        match *self {
            Self::UTC => f.write_str("UTC"),
            Self::Fixed(offset) => write!(f, "<{}>{}", signed(offset), signed(-offset)),
            Self::Named(zone) => f.write_str(zone.name()),
        }
    }
}

fn ahead(offset: impl Offset) -> i64 {
    i64::from(offset.fix().local_minus_utc()) * MICROS_PER_SECOND
}

/// A moment as the zone database has it, if that knows the zone's clocks then.
fn known(zone: Tz, micros: i64) -> Result<NaiveDateTime> {
    if micros < 0 && MERGED.split_whitespace().any(|name| name == zone.name()) {
        return Err(fail(format!(
            "the clocks of '{zone}' are known only from 1970 on; give the offset, as interval '1 hour'"
        ))
        .with_state(SqlState::FEATURE_NOT_SUPPORTED));
    }
    Ok(listed(micros))
}

/// The same moment, or for one past the zone database's end, its like in a listed year with the same calendar.
fn listed(micros: i64) -> NaiveDateTime {
    let year = Civil::of(split(micros).0).year;
    let shape = |year| (weekday(Civil::new_year(year)), Civil::new_year(year + 1) - Civil::new_year(year));
    let like =
        (LAST_LISTED_YEAR - 27..=LAST_LISTED_YEAR).find(|like| year > LAST_LISTED_YEAR && shape(*like) == shape(year));
    let days_back = like.map_or(0, |like| Civil::new_year(year) - Civil::new_year(like));
    DateTime::from_timestamp_micros(micros - days_back * MICROS_PER_DAY).unwrap_or_default().naive_utc()
}
