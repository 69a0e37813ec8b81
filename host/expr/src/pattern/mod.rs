//! The patterns of `to_char`, `to_date` and `to_timestamp`.

mod number;
mod read_time;
mod time;

use wasmgrid_model::Result;

pub(crate) use self::number::NumberPattern;
pub(crate) use self::time::TimePattern;
use crate::fail;

const PATTERN_BYTES_MAX: usize = 1024;

fn check_length(pattern: &str) -> Result<()> {
    if pattern.len() > PATTERN_BYTES_MAX {
        return Err(fail(format!("a pattern for a time or a number has at most {PATTERN_BYTES_MAX} bytes")));
    }
    Ok(())
}

/// Takes what stands for itself at the start of a pattern: text in double quotes, or one character.
fn take_literal(pattern: &mut &str) -> String {
    let mut letters = pattern.chars();
    let mut text = String::new();
    match letters.next() {
        Some('"') => {
            while let Some(letter) = letters.next().filter(|letter| *letter != '"') {
                text.push(if letter == '\\' { letters.next().unwrap_or(letter) } else { letter });
            }
        }
        Some('\\') if letters.as_str().starts_with('"') => text.extend(letters.next()),
        first => text.extend(first),
    }
    *pattern = letters.as_str();
    text
}
