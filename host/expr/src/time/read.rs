//! Reading dates and times. These are the usual forms among the many that PostgreSQL reads, with its meaning.

use wasmgrid_model::{Error, Result, SqlState};

use super::{Civil, MICROS_PER_SECOND, MONTHS, Zone, clock, moment};
use crate::text_form::{is_space, trim};
use crate::{brief, fail};

/// The text that is still to be read.
#[derive(Clone, Copy)]
pub(crate) struct Cursor<'a>(pub &'a str);

/// All that was written.
struct Written {
    days: i32,
    time: i64,
    zone: Option<Zone>,
}

pub(crate) fn read_date(text: &str) -> Result<i32> {
    Ok(read(text, "date")?.days)
}

/// A `timestamptz`, if it is given the zone of one that names none.
pub(crate) fn read_timestamp(text: &str, session: Option<Zone>) -> Result<i64> {
    let Written { days, time, zone } = read(text, "timestamp")?;
    let local = moment(days.into(), time)?;
    match (zone, session) {
        (None | Some(Zone::UTC), None) => Ok(local),
        (_, Some(session)) => zone.unwrap_or(session).instant(local),
        (Some(_), None) => {
            Err(fail(format!("a timestamp would drop the zone of '{}'; write timestamptz instead", brief(text)))
                .with_state(SqlState::FEATURE_NOT_SUPPORTED))
        }
    }
}

/// A `timestamp`, whatever zone follows it.
pub(crate) fn read_wall_clock(text: &str) -> Result<i64> {
    read(text, "timestamp").and_then(|written| moment(written.days.into(), written.time))
}

pub(crate) fn read_time(text: &str) -> Result<i64> {
    let mut cursor = Cursor(trim(text));
    let time = cursor.time().filter(|_| cursor.0.is_empty());
    time.ok_or_else(|| unreadable(text, "time", "13:45:00"))?
}

fn read(text: &str, what: &str) -> Result<Written> {
    if trim(text).eq_ignore_ascii_case("epoch") {
        return Ok(Written { days: 0, time: 0, zone: Some(Zone::UTC) });
    }
    let unreadable = || unreadable(text, what, if what == "date" { "2024-03-25" } else { "2024-03-25 13:45:00" });
    let mut cursor = Cursor(trim(text));
    let mut civil = cursor.date().ok_or_else(unreadable)?;
    let mut after = cursor;
    let time = if after.eat(&['T', 't']).is_some() || after.spaces() { after.time() } else { None };
    cursor = if time.is_some() { after } else { cursor };
    cursor.spaces();
    let era = |name: &str| {
        cursor.0.len().checked_sub(2).filter(|at| cursor.0.get(*at..).is_some_and(|it| it.eq_ignore_ascii_case(name)))
    };
    let is_era = |at: &usize| *at == 0 || cursor.0[..*at].ends_with(is_space);
    let (before_christ, after_christ) = (era("bc").filter(is_era), era("ad").filter(is_era));
    let zone = match trim(&cursor.0[..before_christ.or(after_christ).unwrap_or(cursor.0.len())]) {
        "" => None,
        name if name.starts_with(char::is_alphabetic) => Some(Zone::named(name).map_err(|_| unreadable())?),
        offset => Some(Zone::Fixed(read_offset(offset).ok_or_else(unreadable)?)),
    };
    if civil.year == 0 {
        return Err(unreadable());
    }
    civil.year = if before_christ.is_some() { 1 - civil.year } else { civil.year };
    Ok(Written { days: civil.date()?, time: time.transpose()?.unwrap_or(0), zone })
}

fn unreadable(text: &str, what: &str, example: &str) -> Error {
    let hint = match trim(text).to_ascii_lowercase().as_str() {
        "now" | "today" | "yesterday" | "tomorrow" => "write now() or current_date".into(),
        "infinity" | "-infinity" => "no time is infinite here, so use a distant one".into(),
        _ => format!("write it as in '{example}'"),
    };
    fail(format!("'{}' is not a valid {what}; {hint}", brief(text))).with_state(SqlState::INVALID_DATETIME_FORMAT)
}

/// `+02`, `-0330` or `+05:45`.
pub(super) fn read_offset(text: &str) -> Option<i64> {
    let mut cursor = Cursor(text);
    let sign = if cursor.eat(&['+', '-'])? == '-' { -1 } else { 1 };
    let first = cursor.digits();
    let (hours, minutes): (i64, i64) = match first.len() {
        1 | 2 => (first.parse().ok()?, if cursor.eat(&[':']).is_some() { cursor.number()? } else { 0 }),
        4 if cursor.0.is_empty() => (first[..2].parse().ok()?, first[2..].parse().ok()?),
        _ => return None,
    };
    let seconds = if cursor.eat(&[':']).is_some() { cursor.number()? } else { 0 };
    let sound = cursor.0.is_empty() && hours < 16 && minutes < 60 && seconds < 60;
    sound.then(|| sign * ((hours * 60 + minutes) * 60 + seconds) * MICROS_PER_SECOND)
}

impl<'a> Cursor<'a> {
    pub fn eat(&mut self, choices: &[char]) -> Option<char> {
        let first = self.0.chars().next()?;
        self.0 = self.0.strip_prefix(choices)?;
        Some(first)
    }

    pub fn run(&mut self, belongs: impl Fn(char) -> bool) -> &'a str {
        let (run, rest) = self.0.split_at(self.0.find(|letter| !belongs(letter)).unwrap_or(self.0.len()));
        self.0 = rest;
        run
    }

    pub fn spaces(&mut self) -> bool {
        !self.run(is_space).is_empty()
    }

    pub fn digits(&mut self) -> &'a str {
        self.run(|letter| letter.is_ascii_digit())
    }

    pub fn letters(&mut self) -> &'a str {
        self.run(|letter| letter.is_ascii_alphabetic())
    }

    pub fn number(&mut self) -> Option<i64> {
        self.digits().parse().ok()
    }

    /// A point and its digits, if they are next.
    pub fn fraction(&mut self) -> Option<f64> {
        self.eat(&['.'])?;
        format!("0.{}", self.digits()).parse().ok()
    }

    /// `5` or `5.25`, in microseconds.
    pub fn seconds(&mut self) -> Option<i64> {
        let whole = self.number()?.checked_mul(MICROS_PER_SECOND)?;
        whole.checked_add((self.fraction().unwrap_or(0.0) * 1e6).round_ties_even() as i64)
    }

    /// `2024-03-25`, `20240325`, `3/25/2024`, `March 25, 2024` or `25 Mar 2024`.
    fn date(&mut self) -> Option<Civil> {
        let mut fields = [""; 3];
        let mut gaps = [""; 3];
        for (at, field) in fields.iter_mut().enumerate() {
            gaps[at] = if at > 0 { self.run(|letter| "-/, ".contains(letter)) } else { "" };
            *field = Some(self.digits()).filter(|digits| !digits.is_empty()).unwrap_or_else(|| self.letters());
            if at == 0
                && field.len() == 8
                && let Ok(all) = field.parse::<i64>()
            {
                return Some(Civil { year: all / 10_000, month: all / 100 % 100, day: all % 100 });
            }
        }
        let is_month = |name: &str, text: &str| name.eq_ignore_ascii_case(text) || name[..3].eq_ignore_ascii_case(text);
        let named = |text: &str| Some(MONTHS.iter().position(|name| is_month(name, text))? as i64 + 1);
        let small = |text: &str| text.parse().ok().filter(|_| text.len() <= 2);
        let joined = gaps[1] == gaps[2] && matches!(gaps[1], "-" | "/");
        let spaced = gaps[1..].iter().all(|gap| !gap.is_empty() && !gap.contains(['-', '/']));
        let (year, month, day) = match fields {
            _ if !joined && !spaced => return None,
            [month, day, year] | [day, month, year] if named(month).is_some() && year.len() >= 4 => (year, month, day),
            [year, month, day] if joined && year.len() >= 4 => (year, month, day),
            [month, day, year] if joined && year.len() >= 4 => (year, month, day),
            _ => return None,
        };
        let year = year.parse().ok().filter(|_| year.len() == 4 || joined)?;
        Some(Civil { year, month: named(month).or_else(|| small(month))?, day: small(day)? })
    }

    /// `13:45`, `13:45:00.5` or `1:45 pm`, which may be out of range.
    fn time(&mut self) -> Option<Result<i64>> {
        let hour = self.number()?;
        self.eat(&[':'])?;
        let minute = self.number()?;
        let micros = if self.eat(&[':']).is_some() { self.seconds()? } else { 0 };
        let mut after = *self;
        after.spaces();
        let half = ["am", "pm"].iter().position(|half| { after }.letters().eq_ignore_ascii_case(half));
        let Some(half) = half else { return Some(clock(hour, minute, micros)) };
        self.0 = &after.0[2..];
        (hour <= 12).then(|| clock(hour % 12 + 12 * half as i64, minute, micros))
    }
}
