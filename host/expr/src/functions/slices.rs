//! Functions that measure text, or give a part of it without copying.

use std::ops::Range;

use arrow_array::ArrayRef;
use wasmgrid_model::{Result, SqlState};

use super::overload::{Overload, function};
use crate::SqlType::{Bool, Bytes, Int, Text};
use crate::eval::Call;
use crate::{Constant, Expr, SqlType, fail};

pub(super) static ALL: &[Overload] = &[
    function("length", &[Text], Int, |call| call.map(length)).safe(),
    function("length", &[Bytes], Int, |call| call.map(|bytes: &[u8]| bytes.len() as i64)).safe(),
    function("octet_length", &[Text], Int, |call| call.map(|text: &str| text.len() as i64)).safe(),
    function("octet_length", &[Bytes], Int, |call| call.map(|bytes: &[u8]| bytes.len() as i64)).safe(),
    function("bit_length", &[Text], Int, |call| call.map(|text: &str| 8 * text.len() as i64)).safe(),
    function("bit_length", &[Bytes], Int, |call| call.map(|bytes: &[u8]| 8 * bytes.len() as i64)).safe(),
    function("strpos", &[Text, Text], Int, |call| {
        call.map(|text: &str, part: &str| text.find(part).map_or(0, |at| length(&text[..at]) + 1))
    })
    .safe(),
    function("strpos", &[Bytes, Bytes], Int, |call| {
        call.map(|bytes: &[u8], part: &[u8]| memchr::memmem::find(bytes, part).map_or(0, |at| at as i64 + 1))
    })
    .safe(),
    function("starts_with", &[Text, Text], Bool, |call| call.map(|text: &str, start: &str| text.starts_with(start)))
        .safe(),
    function("substring", &[Text, Int, Int], Text, |call| call.map(substring)).optional(1).fails_if(may_count_back),
    function("substr", &[Text, Int, Int], Text, |call| call.map(substring)).optional(1).fails_if(may_count_back),
    function("substring", &[Bytes, Int, Int], Bytes, |call| call.map(some_bytes)).optional(1),
    function("substr", &[Bytes, Int, Int], Bytes, |call| call.map(some_bytes)).optional(1),
    function("left", &[Text, Int], Text, |call| call.map(|text: &str, count: i64| 0..boundary(text, count))).safe(),
    function("right", &[Text, Int], Text, |call| {
        call.map(
            |text: &str, count: i64| if count == 0 { 0..0 } else { boundary(text, count.saturating_neg())..text.len() },
        )
    })
    .safe(),
    function("btrim", &[Text, Text], Text, |call| trim(call, true, true)).optional(1).safe(),
    function("ltrim", &[Text, Text], Text, |call| trim(call, true, false)).optional(1).safe(),
    function("rtrim", &[Text, Text], Text, |call| trim(call, false, true)).optional(1).safe(),
    function("split_part", &[Text, Text, Int], Text, |call| call.map(split_part)),
];

pub(super) fn length(text: &str) -> i64 {
    text.chars().count() as i64
}

/// The byte at which `count` characters have passed, or if it is negative, at which that many remain.
#[inline]
pub(super) fn boundary(text: &str, count: i64) -> usize {
    let size = usize::try_from(count.unsigned_abs()).unwrap_or(usize::MAX).min(text.len());
    match count {
        0.. if text.as_bytes()[..size].is_ascii() => size,
        0.. => text.char_indices().nth(size).map_or(text.len(), |(at, _)| at),
        _ => text.char_indices().nth_back(size.saturating_sub(1)).map_or(0, |(at, _)| at),
    }
}

fn may_count_back(arguments: &[Expr], _: SqlType) -> bool {
    arguments.get(2).is_some_and(|count| !matches!(count.constant(), Some(Constant::Int(0..))))
}

/// How many to skip and how many to take. Positions before the first count towards `count`.
#[inline]
fn skip_and_take(start: i64, count: Option<i64>) -> Result<(i64, i64)> {
    match count {
        Some(..0) => Err(fail("a substring's length must not be negative").with_state(SqlState::SUBSTRING_ERROR)),
        Some(count) => Ok((start.max(1) - 1, count.saturating_add(start.min(1)).saturating_sub(1).max(0))),
        None => Ok((start.max(1) - 1, i64::MAX)),
    }
}

#[inline]
pub(super) fn substring(text: &str, start: i64, count: Option<i64>) -> Result<Range<usize>> {
    let (skip, take) = skip_and_take(start, count)?;
    let from = boundary(text, skip);
    Ok(from..from + boundary(&text[from..], take))
}

fn some_bytes(bytes: &[u8], start: i64, count: Option<i64>) -> Result<Vec<u8>> {
    let (skip, take) = skip_and_take(start, count)?;
    Ok(bytes.iter().skip(skip as usize).take(take as usize).copied().collect())
}

fn trim(call: &Call<'_>, start: bool, end: bool) -> Result<ArrayRef> {
    let mut sets = call.memo();
    call.map(|text: &str, letters: Option<&str>| {
        let letters = letters.unwrap_or(" ");
        let set = sets.get(letters, "", || Ok(letters.chars().collect::<std::collections::BTreeSet<char>>()));
        set.map(|set| {
            let is_trimmed = |letter| set.contains(&letter);
            let kept = if end { text.trim_end_matches(is_trimmed) } else { text };
            (if start { kept.len() - kept.trim_start_matches(is_trimmed).len() } else { 0 })..kept.len()
        })
    })
}

fn split_part(text: &str, delimiter: &str, number: i64) -> Result<Range<usize>> {
    if number == 0 {
        return Err(
            fail("split_part counts fields from 1, or back from -1").with_state(SqlState::INVALID_PARAMETER_VALUE)
        );
    }
    if delimiter.is_empty() {
        return Ok(0..if number.unsigned_abs() == 1 { text.len() } else { 0 });
    }
    // Delimiters may overlap, so they are found from the start either way.
    let at = if number > 0 { number - 1 } else { text.split(delimiter).count() as i64 + number };
    let part = usize::try_from(at).ok().and_then(|at| text.split(delimiter).nth(at));
    Ok(part.map_or(0..0, |part| {
        let start = part.as_ptr().addr() - text.as_ptr().addr();
        start..start + part.len()
    }))
}
