//! Dates, times and intervals as PostgreSQL prints them.

use super::{Civil, Interval, MICROS_PER_SECOND, split};

pub(crate) fn show_date(days: i32) -> String {
    dated(days.into(), "")
}

pub(crate) fn show_timestamp(micros: i64, zoned: bool) -> String {
    let (days, time) = split(micros);
    dated(days, &format!(" {}{}", show_time(time.unsigned_abs()), if zoned { "+00" } else { "" }))
}

fn dated(days: i64, time: &str) -> String {
    let civil = Civil::of(days);
    let era = if civil.year > 0 { "" } else { " BC" };
    format!("{:04}-{:02}-{:02}{time}{era}", civil.year_of_era(), civil.month, civil.day)
}

pub(crate) fn show_time(micros: u64) -> String {
    let (seconds, fraction) = (micros / MICROS_PER_SECOND as u64, micros % MICROS_PER_SECOND as u64);
    let whole = format!("{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    if fraction == 0 { whole } else { format!("{whole}.{fraction:06}").trim_end_matches('0').into() }
}

pub(crate) fn show_interval(span: Interval) -> String {
    // A part that follows a negative one shows its plus.
    let (mut parts, mut plus) = (Vec::new(), "");
    for (count, unit) in [(span.months / 12, "year"), (span.months % 12, "mon"), (span.days, "day")] {
        if count != 0 {
            let (sign, plural) = (if count > 0 { plus } else { "" }, if count == 1 { "" } else { "s" });
            parts.push(format!("{sign}{count} {unit}{plural}"));
            plus = if count < 0 { "+" } else { "" };
        }
    }
    let micros = span.nanoseconds;
    if micros != 0 || parts.is_empty() {
        parts.push(format!("{}{}", if micros < 0 { "-" } else { plus }, show_time(micros.unsigned_abs())));
    }
    parts.join(" ")
}
