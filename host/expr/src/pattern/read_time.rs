//! Reading a time by a pattern. PostgreSQL passes over much that does not fit, where this fails.

use foldhash::HashMap;
use wasmgrid_model::{Result, SqlState};

use super::time::{DAYS, Field, Item, Key, TimePattern};
use crate::numeric::POWERS;
use crate::text_form::is_space;
use crate::time::{Civil, Cursor, MICROS_PER_MINUTE, MICROS_PER_SECOND, MONTHS, clock};
use crate::{brief, fail};

struct Reader<'a> {
    cursor: Cursor<'a>,
    values: HashMap<Key, i64>,
    /// How many more spaces and separators the text has had than the pattern, since the last field.
    surplus: i64,
    /// Whether the last separator was a `-`, which may be the sign of a zone.
    after_dash: bool,
    zone_sign: i64,
}

impl TimePattern {
    /// The date, and the microseconds from its start: in UTC if the text had an offset, which the last says.
    pub fn read(&self, text: &str) -> Result<(i32, i64, bool)> {
        let misfit = || {
            fail(format!("'{}' does not fit the pattern", brief(text))).with_state(SqlState::INVALID_DATETIME_FORMAT)
        };
        let mut reader =
            Reader { cursor: Cursor(text), values: HashMap::default(), surplus: 0, after_dash: false, zone_sign: 1 };
        for (at, item) in self.0.iter().enumerate() {
            match item {
                Item::Field(field) if !field.is_readable() => {
                    return Err(fail(format!("{} is not supported in a pattern for reading a time", field.written))
                        .with_state(SqlState::FEATURE_NOT_SUPPORTED));
                }
                _ if reader.cursor.0.is_empty() => Some(()),
                Item::Field(field) => reader.field(field, self.0.get(at + 1)),
                Item::Literal { text, quoted } => reader.literal(text, *quoted, at == 0),
            }
            .ok_or_else(misfit)?;
        }
        let value = |key| reader.values.get(&key).copied();
        let hour = match (value(Key::Hour12), value(Key::Hour), value(Key::Half)) {
            _ if !reader.cursor.0.is_empty() => return Err(misfit()),
            (Some(hour @ 1..=12), None, half) => hour % 12 + 12 * half.unwrap_or(0),
            (None, hour @ (None | Some(..24)), None) => hour.unwrap_or(0),
            _ => return Err(misfit()),
        };
        let [minute, second, fraction, zone_hours, zone_minutes] =
            [Key::Minute, Key::Second, Key::Fraction, Key::ZoneHours, Key::ZoneMinutes]
                .map(|key| value(key).unwrap_or(0));
        if second >= 60 || zone_hours > 15 || zone_minutes >= 60 {
            return Err(misfit());
        }
        let (year, month, day) =
            (value(Key::Year).unwrap_or(0), value(Key::Month).unwrap_or(1), value(Key::Day).unwrap_or(1));
        let offset = reader.zone_sign * (zone_hours * 60 + zone_minutes) * MICROS_PER_MINUTE;
        let time = clock(hour, minute, second * MICROS_PER_SECOND + fraction)? - offset;
        Ok((Civil { year, month, day }.date()?, time, value(Key::ZoneHours).or(value(Key::ZoneMinutes)).is_some()))
    }
}

impl Field {
    fn is_readable(&self) -> bool {
        self.ordinal.is_none()
            && match self.key {
                Key::Year => matches!(self.width, 2 | 4),
                Key::Fraction => !self.written.starts_with(['F', 'f']),
                Key::ZoneHours => self.width > 0,
                Key::Month | Key::Day | Key::Hour | Key::Hour12 | Key::Minute | Key::Second | Key::ZoneMinutes => true,
                _ => self.is_name(),
            }
    }

    fn is_name(&self) -> bool {
        matches!(self.key, Key::MonthName | Key::DayName | Key::Half)
    }
}

fn is_separator(letter: char) -> bool {
    letter.is_ascii_punctuation() || is_space(letter)
}

impl Reader<'_> {
    fn skip_spaces(&mut self) {
        let spaces = self.cursor.run(is_space).len() as i64;
        (self.surplus, self.after_dash) = (self.surplus + spaces, self.after_dash && spaces == 0);
    }

    /// A separator stands for any one separator, or none.
    fn literal(&mut self, text: &str, quoted: bool, is_first: bool) -> Option<()> {
        if is_first {
            self.skip_spaces();
        }
        self.after_dash = false;
        if quoted || !text.starts_with(is_separator) {
            self.cursor.0 = self.cursor.0.strip_prefix(text).filter(|_| self.surplus <= 0)?;
        } else if let Some(rest) = self.cursor.0.strip_prefix(is_separator) {
            (self.after_dash, self.cursor.0) = (self.cursor.0.starts_with('-'), rest);
        } else {
            self.surplus -= 1;
        }
        Some(())
    }

    fn field(&mut self, field: &Field, next: Option<&Item>) -> Option<()> {
        self.skip_spaces();
        let value = match field.key {
            Key::MonthName => self.name(&MONTHS, field.width)? + 1,
            Key::DayName => self.name(&DAYS, field.width)?,
            Key::Half => self.name(if field.written.len() > 2 { &["a.m.", "p.m."] } else { &["am", "pm"] }, 4)?,
            _ => self.number(field, next)?,
        };
        (self.surplus, self.after_dash) = (0, false);
        self.skip_spaces();
        let key = if field.key == Key::MonthName { Key::Month } else { field.key };
        self.values.insert(key, value).is_none().then_some(())
    }

    fn name(&mut self, names: &[&str], width: usize) -> Option<i64> {
        let cut = |name: &str| name.len().min(width);
        let is_next =
            |name: &&str| self.cursor.0.get(..cut(name)).is_some_and(|it| it.eq_ignore_ascii_case(&name[..cut(name)]));
        let at = names.iter().position(is_next)?;
        self.cursor.0 = &self.cursor.0[cut(names[at])..];
        Some(at as i64)
    }

    fn number(&mut self, field: &Field, next: Option<&Item>) -> Option<i64> {
        if field.key == Key::ZoneHours {
            let negative = self.cursor.eat(&['+', '-']).map_or(self.after_dash && self.surplus > 0, |sign| sign == '-');
            self.zone_sign = if negative { -1 } else { 1 };
        }
        // Only a number that runs into another has a fixed width.
        let runs_on = next.is_some_and(|next| match next {
            Item::Field(next) => !next.is_name() && next.key != Key::ZoneHours,
            Item::Literal { text, .. } => text.is_empty() || text.starts_with(|first: char| first.is_ascii_digit()),
        });
        let mut after = self.cursor;
        let digits = after.digits();
        let digits = if runs_on && !field.unpadded { digits.get(..field.width)? } else { digits };
        self.cursor.0 = &self.cursor.0[digits.len()..];
        let value = i64::from(digits.parse::<i32>().ok()?);
        match (field.key, field.width, digits.len()) {
            (Key::Year, 2, ..=2) => Some(value + if value < 70 { 2000 } else { 1900 }),
            (Key::Year, 2, 3) => None,
            (Key::Fraction, width, length) => (length <= width).then(|| value * POWERS[6 - length] as i64),
            _ => Some(value),
        }
    }
}
