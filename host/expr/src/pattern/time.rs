//! Patterns such as `YYYY-MM-DD`, and writing times by them.

use std::fmt::Write;

use wasmgrid_model::{Result, SqlState};

use super::{check_length, take_literal};
use crate::fail;
use crate::numeric::POWERS;
use crate::time::{
    Civil, Interval, JULIAN_1970, MICROS_PER_HOUR, MICROS_PER_MINUTE, MICROS_PER_SECOND, MONTHS, Zone, iso_week, split,
    weekday,
};

pub(super) const DAYS: [&str; 7] = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];
const NUMERALS: [&str; 12] = ["I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX", "X", "XI", "XII"];

/// Each comes before any other that it starts with. The number is the width to which its value is padded.
#[rustfmt::skip]
const KEYS: &[(&str, Key, usize)] = &[
    ("A.D.", Key::Era, 0), ("A.M.", Key::Half, 0), ("AD", Key::Era, 0), ("AM", Key::Half, 0),
    ("B.C.", Key::Era, 0), ("BC", Key::Era, 0), ("CC", Key::Century, 2), ("DAY", Key::DayName, 9),
    ("DDD", Key::DayOfYear, 3), ("DD", Key::Day, 2), ("DY", Key::DayName, 3), ("D", Key::DayOfWeek, 1),
    ("FF1", Key::Fraction, 1), ("FF2", Key::Fraction, 2), ("FF3", Key::Fraction, 3), ("FF4", Key::Fraction, 4),
    ("FF5", Key::Fraction, 5), ("FF6", Key::Fraction, 6), ("FX", Key::Unsupported, 0), ("HH24", Key::Hour, 2),
    ("HH12", Key::Hour12, 2), ("HH", Key::Hour12, 2), ("IDDD", Key::IsoDayOfYear, 3), ("ID", Key::IsoDayOfWeek, 1),
    ("IW", Key::IsoWeek, 2), ("IYYY", Key::IsoYear, 4), ("IYY", Key::IsoYear, 3), ("IY", Key::IsoYear, 2),
    ("I", Key::IsoYear, 1), ("J", Key::Julian, 1), ("MI", Key::Minute, 2), ("MM", Key::Month, 2),
    ("MONTH", Key::MonthName, 9), ("MON", Key::MonthName, 3), ("MS", Key::Fraction, 3), ("OF", Key::ZoneHours, 0),
    ("P.M.", Key::Half, 0), ("PM", Key::Half, 0), ("Q", Key::Quarter, 1), ("RM", Key::MonthNumeral, 4),
    ("SSSSS", Key::SecondOfDay, 1), ("SSSS", Key::SecondOfDay, 1), ("SS", Key::Second, 2), ("TM", Key::Unsupported, 0),
    ("TZH", Key::ZoneHours, 2), ("TZM", Key::ZoneMinutes, 2), ("TZ", Key::ZoneName, 0), ("US", Key::Fraction, 6),
    ("WW", Key::Week, 2), ("W", Key::WeekOfMonth, 1), ("Y,YYY", Key::Unsupported, 0), ("YYYY", Key::Year, 4),
    ("YYY", Key::Year, 3), ("YY", Key::Year, 2), ("Y", Key::Year, 1),
];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Key {
    Era,
    Century,
    Year,
    IsoYear,
    Quarter,
    Month,
    MonthName,
    MonthNumeral,
    Week,
    IsoWeek,
    WeekOfMonth,
    Day,
    DayName,
    DayOfWeek,
    IsoDayOfWeek,
    DayOfYear,
    IsoDayOfYear,
    Julian,
    Half,
    Hour,
    Hour12,
    Minute,
    Second,
    SecondOfDay,
    Fraction,
    ZoneName,
    ZoneHours,
    ZoneMinutes,
    Unsupported,
}

pub(crate) struct TimePattern(pub(super) Vec<Item>);

pub(super) enum Item {
    Literal { text: String, quoted: bool },
    Field(Field),
}

pub(super) struct Field {
    pub key: Key,
    pub width: usize,
    /// Its case is that of the name that it gives.
    pub written: String,
    /// Whether `FM` came before it.
    pub unpadded: bool,
    /// `TH` or `th`, if that follows it.
    pub ordinal: Option<&'static str>,
}

/// What a pattern's fields are taken from.
struct Moment {
    days: i64,
    civil: Civil,
    /// As it is written.
    year: i64,
    time: i64,
    /// How far its zone is ahead of UTC, in minutes.
    offset: i64,
    zone_name: String,
}

impl TimePattern {
    pub fn new(pattern: &str) -> Result<Self> {
        check_length(pattern)?;
        let (mut items, mut rest) = (Vec::new(), pattern);
        while !rest.is_empty() {
            if rest.strip_prefix('%').is_some_and(|after| {
                after.starts_with(|next: char| next.is_ascii_alphabetic() || "-.:_".contains(next))
            }) {
                return Err(fail("a pattern has no % codes; write PostgreSQL's, as in 'YYYY-MM-DD HH24:MI:SS'"));
            }
            let unpadded = take(&mut rest, ["FM", "fm"]).is_some();
            items.push(match Field::take(&mut rest, unpadded)? {
                Some(field) => Item::Field(field),
                None => Item::Literal { quoted: rest.starts_with('"'), text: take_literal(&mut rest) },
            });
        }
        Ok(Self(items))
    }

    /// An empty pattern gives null.
    pub fn show(&self, micros: i64, zone: Option<Zone>) -> Result<Option<String>> {
        let local = zone.map_or(Ok(micros), |zone| zone.local(micros))?;
        let is_named = self.0.iter().any(|item| matches!(item, Item::Field(field) if field.key == Key::ZoneName));
        let zone_name = zone.filter(|_| is_named).map_or(Ok(String::new()), |zone| zone.abbreviation(micros))?;
        let ((days, time), offset) = (split(local), (local - micros) / MICROS_PER_MINUTE);
        let civil = Civil::of(days);
        Ok(self.write(&Moment { days, civil, year: civil.year_of_era(), time, offset, zone_name }))
    }

    pub fn show_interval(&self, span: Interval) -> Result<Option<String>> {
        use Key::{Day, Fraction, Hour, Hour12, Minute, Month, Second, SecondOfDay, Year};
        let suits = |item: &Item| match item {
            Item::Field(field) => {
                matches!(field.key, Year | Month | Day | Hour | Hour12 | Minute | Second | SecondOfDay | Fraction)
            }
            Item::Literal { .. } => true,
        };
        if span.months < 0 || span.days < 0 || span.nanoseconds < 0 || !self.0.iter().all(suits) {
            return Err(fail(
                "to_char takes an interval that is not negative, with YYYY, MM, DD, HH24, MI, SS, MS and US",
            ));
        }
        let civil = Civil { year: (span.months / 12).into(), month: (span.months % 12).into(), day: span.days.into() };
        Ok(self.write(&Moment {
            days: 0,
            civil,
            year: civil.year,
            time: span.nanoseconds,
            offset: 0,
            zone_name: String::new(),
        }))
    }

    fn write(&self, moment: &Moment) -> Option<String> {
        let mut text = String::new();
        for item in &self.0 {
            match item {
                Item::Literal { text: literal, .. } => text += literal,
                Item::Field(field) => field.write(moment, &mut text),
            }
        }
        (!self.0.is_empty()).then_some(text)
    }
}

fn take(rest: &mut &str, choices: [&'static str; 2]) -> Option<&'static str> {
    choices.into_iter().find(|choice| rest.starts_with(choice)).inspect(|choice| *rest = &rest[choice.len()..])
}

impl Field {
    fn take(rest: &mut &str, unpadded: bool) -> Result<Option<Self>> {
        let is_spelt = |name: &str, written: &str| {
            let is_title = ["Month", "Mon", "Day", "Dy"].contains(&written);
            let is_lower = !written.contains(|letter: char| letter.is_ascii_uppercase());
            written == name || (written.eq_ignore_ascii_case(name) && (is_title || is_lower))
        };
        let found = KEYS.iter().find(|(name, ..)| rest.get(..name.len()).is_some_and(|start| is_spelt(name, start)));
        let Some(&(name, key, width)) = found else { return Ok(None) };
        let (written, mut after) = rest.split_at(name.len());
        let ordinal = take(&mut after, ["TH", "th"]);
        if key == Key::Unsupported || (ordinal.is_none() && after.starts_with("SP")) {
            return Err(fail(
                "FX, TM, SP and Y,YYY are not supported in a pattern; leave them out, or quote plain text",
            )
            .with_state(SqlState::FEATURE_NOT_SUPPORTED));
        }
        *rest = after;
        Ok(Some(Self { key, width, written: written.into(), unpadded, ordinal }))
    }

    fn write(&self, moment: &Moment, text: &mut String) {
        let width = if self.unpadded && !matches!(self.key, Key::Fraction | Key::ZoneMinutes) { 0 } else { self.width };
        if self.key == Key::ZoneHours {
            return self.write_offset(moment.offset, text);
        }
        let Some(number) = self.number(moment) else {
            let name = self.name(moment);
            let name = match self.written.matches(char::is_uppercase).count() {
                0 => name.to_ascii_lowercase(),
                1 => name.into(),
                _ => name.to_ascii_uppercase(),
            };
            return text.push_str(&format!("{name:width$}"));
        };
        _ = write!(text, "{number:0width$}", width = width + usize::from(number < 0));
        if let Some(written) = self.ordinal.filter(|_| self.key != Key::ZoneMinutes) {
            let last = if number.abs() % 100 / 10 == 1 { 0 } else { number.unsigned_abs() as usize % 10 };
            let suffix = ["th", "st", "nd", "rd"].get(last).unwrap_or(&"th");
            text.push_str(&if written == "TH" { suffix.to_ascii_uppercase() } else { suffix.to_string() });
        }
    }

    /// `TZH` has only the hours, and `OF` the minutes too, if there are any.
    fn write_offset(&self, offset: i64, text: &mut String) {
        let (sign, is_whole) = (if offset < 0 { '-' } else { '+' }, self.width == 0);
        let width = if self.unpadded && is_whole { 0 } else { 2 };
        _ = write!(text, "{sign}{:0width$}", offset.abs() / 60);
        if is_whole && offset % 60 != 0 {
            _ = write!(text, ":{:02}", offset.abs() % 60);
        }
    }

    fn number(&self, &Moment { days, civil, year, time, offset, .. }: &Moment) -> Option<i64> {
        let shortened = |year: i64| if self.width < 4 { year % POWERS[self.width] as i64 } else { year };
        let day_of_year = || days - Civil::new_year(civil.year) + 1;
        Some(match self.key {
            Key::Century => {
                if civil.year > 0 {
                    (civil.year + 99) / 100
                } else {
                    civil.year / 100 - 1
                }
            }
            Key::Year => shortened(year),
            Key::IsoYear => shortened(Civil { year: iso_week(days).0, ..civil }.year_of_era()),
            Key::Quarter => (civil.month + 2) / 3,
            Key::Month => civil.month,
            Key::Week => (day_of_year() + 6) / 7,
            Key::IsoWeek => iso_week(days).1,
            Key::WeekOfMonth => (civil.day + 6) / 7,
            Key::Day => civil.day,
            Key::DayOfWeek => (weekday(days) + 1) % 7 + 1,
            Key::IsoDayOfWeek => weekday(days) + 1,
            Key::DayOfYear => day_of_year(),
            Key::IsoDayOfYear => (iso_week(days).1 - 1) * 7 + weekday(days) + 1,
            Key::Julian => days + JULIAN_1970,
            Key::Hour => time / MICROS_PER_HOUR,
            Key::Hour12 => (time / MICROS_PER_HOUR + 11) % 12 + 1,
            Key::Minute => time / MICROS_PER_MINUTE % 60,
            Key::Second => time / MICROS_PER_SECOND % 60,
            Key::SecondOfDay => time / MICROS_PER_SECOND,
            Key::Fraction => time % MICROS_PER_SECOND / POWERS[6 - self.width] as i64,
            Key::ZoneMinutes => offset.abs() % 60,
            _ => return None,
        })
    }

    fn name<'a>(&self, moment: &'a Moment) -> &'a str {
        let cut = |name: &'static str| &name[..name.len().min(self.width)];
        let either = |names: [&'static str; 4], second: bool| {
            names[2 * usize::from(self.written.len() > 2) + usize::from(second)]
        };
        match self.key {
            Key::Era => either(["AD", "BC", "A.D.", "B.C."], moment.civil.year <= 0),
            Key::Half => either(["AM", "PM", "A.M.", "P.M."], moment.time >= 12 * MICROS_PER_HOUR),
            Key::MonthName => cut(MONTHS[moment.civil.month as usize - 1]),
            Key::MonthNumeral => NUMERALS[moment.civil.month as usize - 1],
            Key::DayName => cut(DAYS[weekday(moment.days) as usize]),
            Key::ZoneName => &moment.zone_name,
            _ => "",
        }
    }
}
