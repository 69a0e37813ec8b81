//! Checking names, and wording messages about them.

use crate::limits::NAME_BYTES_MAX;
use crate::{Error, Result, SqlState};

/// The error for a `what` (such as `cache`) called `name`, which lists the nearest of the `known` names.
pub fn unknown_name<'a>(what: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Error {
    const SHOWN_MAX: usize = 5;
    let name: String = name.chars().take(NAME_BYTES_MAX).collect();
    let lower = name.to_lowercase();
    let mut known: Vec<&str> = known.into_iter().collect();
    known.sort_by_cached_key(|other| (strsim::damerau_levenshtein(&lower, &other.to_lowercase()), *other));
    known.dedup();
    let nearest: Vec<String> = known.iter().take(SHOWN_MAX).map(|name| format!("`{}`", name.escape_debug())).collect();
    let hint = match known.len() {
        0 => "there are none yet".to_owned(),
        1 => format!("the only one is {}", nearest[0]),
        _ => format!("the nearest are {}", nearest.join(", ")),
    };
    let state = match what {
        "cache" | "table" | "view" => SqlState::UNDEFINED_TABLE,
        "column" => SqlState::UNDEFINED_COLUMN,
        _ => SqlState::UNDEFINED_OBJECT,
    };
    Error::not_found(format!("no {what} `{}`; {hint}", name.escape_debug())).with_state(state)
}

/// `1 row`, `3 rows`.
pub fn count(number: impl std::fmt::Display, noun: &str) -> String {
    let number = number.to_string();
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

/// Numbers in order, with runs folded: `0-3, 7`.
pub fn list_numbers(numbers: impl IntoIterator<Item = u32>) -> String {
    let mut numbers: Vec<u32> = numbers.into_iter().collect();
    numbers.sort_unstable();
    numbers.dedup();
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(", ")
}

/// Refuses a name that is not letters, digits, `_` and `-`, or one of `also`.
pub(crate) fn check_name(what: &str, name: &str, also: &str) -> Result<()> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-' || also.contains(c);
    if (1..=NAME_BYTES_MAX).contains(&name.len()) && name.chars().all(allowed) {
        return Ok(());
    }
    let shown: String = name.chars().take(NAME_BYTES_MAX).collect();
    Err(Error::refused(format!(
        "{shown:?} cannot name a {what}: use 1 to {NAME_BYTES_MAX} ASCII letters, digits, `_` and `-`"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_name_comes_first() {
        let error = unknown_name("cache", "invoics", ["customers", "invoices"]);
        assert_eq!(error.message(), "no cache `invoics`; the nearest are `invoices`, `customers`");
    }

    #[test]
    fn runs_are_folded() {
        assert_eq!(list_numbers([7, 0, 2, 1, 3, 3, 9, 10]), "0-3, 7, 9-10");
    }
}
