//! Dates, with or without a time and a zone.

use chrono::format::{Parsed, StrftimeItems};
use chrono::{Datelike, NaiveDate, NaiveTime, Timelike};
use wasmgrid_record::{Date, Timestamp};

use super::Side;

const SECONDS_PER_DAY: i64 = 86_400;
const MICROS_PER_SECOND: i64 = 1_000_000;

/// `%B` also reads a month's short name.
const UNAMBIGUOUS: [&str; 9] =
    ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d %B %Y", "%d-%B-%Y", "%d. %B %Y", "%B %d, %Y", "%B %d %Y", "%a, %d %B %Y"];
const DAY_FIRST: [&str; 3] = ["%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y"];
const MONTH_FIRST: [&str; 3] = ["%m/%d/%Y", "%m.%d.%Y", "%m-%d-%Y"];

/// A day or an instant, as it was written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moment {
    pub timestamp: Timestamp,
    pub has_time: bool,
    in_utc: bool,
}

impl Moment {
    /// Reads `03/04/2024` with the day first on the first side, and the month first on the second.
    pub fn read(text: &str, side: Side) -> Option<Self> {
        let (date, rest) = iso_date(text).or_else(|| spelled_date(text, side))?;
        let (time, offset) = match rest.strip_prefix(['T', 't', ' ', ',']) {
            Some(rest) => time(rest.trim_start())?,
            None if rest.is_empty() => (NaiveTime::MIN, 0),
            None => return None,
        };
        // Neither a leap second nor a nanosecond can be kept.
        let micros = Some(time.nanosecond()).filter(|nanos| nanos % 1000 == 0 && *nanos < 1_000_000_000)? / 1000;
        let seconds = i64::from(date.to_epoch_days()) * SECONDS_PER_DAY + i64::from(time.num_seconds_from_midnight());
        let timestamp = Timestamp::from_micros((seconds - i64::from(offset)) * MICROS_PER_SECOND + i64::from(micros))?;
        Some(Self { timestamp, has_time: !rest.is_empty(), in_utc: offset == 0 })
    }

    /// Its day, unless that would lose a time other than midnight, UTC.
    pub fn date(self) -> Option<Date> {
        let (micros, day) = (self.timestamp.micros(), SECONDS_PER_DAY * MICROS_PER_SECOND);
        Date::from_days((micros / day) as i32).filter(|_| self.in_utc && micros % day == 0)
    }
}

/// `2024-03-25`, which most dates are, several times faster than by a format string.
#[inline]
pub fn iso_date(text: &str) -> Option<(NaiveDate, &str)> {
    let (date, rest) = text.split_at_checked(10)?;
    let &[y0, y1, y2, y3, b'-', m0, m1, b'-', d0, d1] = date.as_bytes() else { return None };
    let number =
        |digits: &[u8]| digits.iter().try_fold(0, |sum, &byte| Some(sum * 10 + char::from(byte).to_digit(10)?));
    Some((NaiveDate::from_ymd_opt(number(&[y0, y1, y2, y3])? as i32, number(&[m0, m1])?, number(&[d0, d1])?)?, rest))
}

fn spelled_date(text: &str, side: Side) -> Option<(NaiveDate, &str)> {
    let compact = (text.len() == 8 && text.bytes().all(|byte| byte.is_ascii_digit())).then_some(&"%Y%m%d");
    let mut formats =
        (if side == Side::First { &DAY_FIRST } else { &MONTH_FIRST }).iter().chain(&UNAMBIGUOUS).chain(compact);
    // chrono reads `24` as the year 24, and nothing says which century was meant.
    formats.find_map(|format| NaiveDate::parse_and_remainder(text, format).ok().filter(|(date, _)| date.year() >= 1000))
}

/// A time of day, and its zone's seconds east of UTC.
fn time(text: &str) -> Option<(NaiveTime, i32)> {
    ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p"].into_iter().find_map(|format| {
        let (time, zone) = NaiveTime::parse_and_remainder(text, format).ok()?;
        if matches!(zone.trim_start(), "" | "Z" | "UTC" | "GMT") {
            return Some((time, 0));
        }
        let mut parsed = Parsed::new();
        chrono::format::parse(&mut parsed, zone, StrftimeItems::new(" %#z")).ok()?;
        Some((time, parsed.to_fixed_offset().ok()?.local_minus_utc()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, side: Side) -> String {
        Moment::read(text, side).map(|moment| moment.timestamp.to_string()).unwrap_or_default()
    }

    #[test]
    fn the_usual_spellings_mean_one_instant() {
        for text in [
            "2024-03-25T21:30:00Z",
            "2024-03-25 21:30",
            "2024-03-25 21:30:00.000000000 UTC",
            "2024-03-26T03:00:00+05:30",
            "2024-03-25 22:30:00+01",
            "2024-03-25 17:30:00 -0400",
            "2024/3/25 21:30:00",
            "25.03.2024 21:30",
            "25 Mar 2024 9:30 pm",
            "25-MAR-2024 21:30",
            "March 25, 2024, 9:30:00 PM",
            "Mon, 25 Mar 2024 21:30:00 GMT",
        ] {
            assert_eq!(read(text, Side::First), "2024-03-25T21:30:00Z", "{text}");
        }
    }

    #[test]
    fn the_side_decides_between_day_and_month() {
        assert_eq!(Side::BOTH.map(|side| read("03/04/2024", side)), ["2024-04-03T00:00:00Z", "2024-03-04T00:00:00Z"]);
    }

    #[test]
    fn what_would_be_a_guess_is_not_read() {
        for text in [
            "3/4/24",
            "24-03-25",
            "2024-02-30",
            "45376",
            "2024-03-25 9:30 CST",
            "2024-03-25T00:00:00.0000001",
            "Mar 2024",
        ] {
            assert_eq!(Side::BOTH.map(|side| read(text, side)), ["", ""], "{text}");
        }
    }
}
