//! Intervals as PostgreSQL prints them.

use super::Interval;
use crate::text_out::{write_time, written};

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
        parts.push(format!(
            "{}{}",
            if micros < 0 { "-" } else { plus },
            written(|out| write_time(out, micros.unsigned_abs()))
        ));
    }
    parts.join(" ")
}
