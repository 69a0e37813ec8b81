//! Time zones.

use chrono::{DateTime, NaiveDateTime, Offset, TimeZone};
use chrono_tz::{TZ_VARIANTS, Tz};
use wasmgrid_model::Result;

use super::{Civil, MICROS_PER_DAY, MICROS_PER_MINUTE, MICROS_PER_SECOND, split, timestamp, weekday};
use crate::{brief, fail};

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Zone {
    /// Microseconds ahead of UTC.
    Fixed(i64),
    Named(Tz),
}

impl Zone {
    pub fn named(name: &str) -> Result<Self> {
        if let Some((_, minutes)) = ABBREVIATIONS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) {
            return Ok(Self::Fixed(minutes * MICROS_PER_MINUTE));
        }
        let found = TZ_VARIANTS.iter().find(|zone| zone.name().eq_ignore_ascii_case(name) && name.contains('/'));
        found.copied().map(Self::Named).ok_or_else(|| {
            let name = brief(name);
            fail(format!(
                "no time zone '{name}'; name one as in 'Europe/Oslo', or write an offset as interval '2 hours'"
            ))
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
}

fn ahead(offset: impl Offset) -> i64 {
    i64::from(offset.fix().local_minus_utc()) * MICROS_PER_SECOND
}

/// A moment as the zone database has it, if that knows the zone's clocks then.
fn known(zone: Tz, micros: i64) -> Result<NaiveDateTime> {
    if micros < 0 && MERGED.split_whitespace().any(|name| name == zone.name()) {
        return Err(fail(format!(
            "the clocks of '{zone}' are known only from 1970 on; give the offset, as interval '1 hour'"
        )));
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
