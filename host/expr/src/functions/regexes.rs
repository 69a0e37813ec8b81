//! The functions of regular expressions.

use std::ops::Range;

use arrow_array::ArrayRef;
use wasmgrid_model::{Result, SqlState};

use super::arrays::texts;
use super::like::escape_character;
use super::overload::{ARRAY, Overload, function};
use super::slices::{boundary, length};
use crate::SqlType::{Bool, Int, Text};
use crate::eval::{Call, Memo};
use crate::regex::{Need, Regex, Search, Syntax, from_similar};
use crate::{Constant, fail};

pub(super) static ALL: &[Overload] = &[
    function("~", &[Text, Text], Bool, |call| is_match(call, "")),
    function("~*", &[Text, Text], Bool, |call| is_match(call, "i")),
    function("regexp_like", &[Text, Text, Text], Bool, |call| is_match(call, "")).optional(1),
    function("similar to", &[Text, Text, Text], Bool, similar).optional(1),
    function("substring", &[Text, Text], Text, substring),
    function("regexp_match", &[Text, Text, Text], ARRAY, groups).optional(1),
    function("regexp_count", &[Text, Text, Int, Text], Int, count).optional(2),
    function("regexp_substr", &[Text, Text, Int, Int, Text, Int], Text, substr).optional(4),
    function("regexp_instr", &[Text, Text, Int, Int, Int, Text, Int], Int, instr).optional(5),
    function("regexp_split_to_array", &[Text, Text, Text], ARRAY, split).optional(1),
    function("regexp_replace", &[Text, Text, Text, Text], Text, |call| {
        let mut regexes = Regexes::new(call);
        call.map(|text: &str, pattern: &str, with: &str, flags: Option<&str>| {
            regexes.replace(text, pattern, with, (None, None), flags)
        })
    })
    .optional(1),
    function("regexp_replace", &[Text, Text, Text, Int, Int, Text], Text, |call| {
        let mut regexes = Regexes::new(call);
        call.map(|text: &str, pattern: &str, with: &str, start: Option<i64>, nth: Option<i64>, flags: Option<&str>| {
            regexes.replace(text, pattern, with, (start, nth), flags)
        })
    })
    .optional(2),
];

/// A call's compiled patterns.
struct Regexes<'a> {
    call: &'a Call<'a>,
    memo: Memo<'a, Regex>,
    /// The flags, and a letter for what is needed, since a pattern is compiled for both.
    options: String,
}

impl<'a> Regexes<'a> {
    fn new(call: &'a Call<'a>) -> Self {
        Self { call, memo: call.memo(), options: String::new() }
    }

    /// A search from the character `start`, counted from 1.
    fn search<'b>(
        &'b mut self,
        (text, start): (&'b str, Option<i64>),
        (pattern, flags): (&str, Option<&str>),
        need: Need,
    ) -> Result<(Search<'b>, usize)> {
        let skipped = at_least(start, 1, "start")? - 1;
        let from = if skipped > 0 && skipped > length(text) { text.len() + 1 } else { boundary(text, skipped) };
        let flags = flags.unwrap_or_default();
        self.options.clear();
        self.options.extend(flags.chars().chain([char::from(need as u8)]));
        let regex =
            self.memo.get(pattern, &self.options, || Syntax::new(pattern, flags)?.compile(need, self.call.budget))?;
        Ok((regex.search(text, from, self.call.budget)?, regex.groups()))
    }

    /// A group, or with 0 the whole, of the `nth` match.
    fn find(
        &mut self,
        text: (&str, Option<i64>),
        pattern: (&str, Option<&str>),
        nth: Option<i64>,
        group: Option<i64>,
    ) -> Result<Option<Range<usize>>> {
        let (nth, group) = (at_least(nth, 1, "number of the match")?, at_least(group, 0, "number of the group")?);
        let (mut search, groups) = self.search(text, pattern, if group > 0 { Need::Groups } else { Need::Extent })?;
        let mut whole = None;
        for _ in 0..nth {
            whole = search.next_match()?;
            if whole.is_none() {
                return Ok(None);
            }
        }
        // A pattern with no groups is its own first group.
        Ok(if group == 0 || (group, groups) == (1, 0) { whole } else { search.group(group as usize) })
    }

    fn replace(
        &mut self,
        text: &str,
        pattern: &str,
        with: &str,
        (start, nth): (Option<i64>, Option<i64>),
        flags: Option<&str>,
    ) -> Result<String> {
        // Number 0 is every match.
        let nth = at_least(
            nth.or(Some(i64::from(!flags.is_some_and(|flags| flags.contains('g'))))),
            0,
            "number of the match",
        )?;
        let is_digit = |rest: &str| rest.starts_with(|next| ('1'..='9').contains(&next));
        let need = if with.split('\\').skip(1).any(is_digit) { Need::Groups } else { Need::Extent };
        let budget = self.call.budget;
        let (mut search, groups) = self.search((text, start), (pattern, flags), need)?;
        if groups > 0 && with.split('$').skip(1).any(|rest| is_digit(rest.trim_start_matches('{'))) {
            return Err(fail("regexp_replace writes a group as \\1, not as $1"));
        }
        let (mut result, mut copied, mut count) = (String::new(), 0, 0);
        while (nth == 0 || count < nth)
            && let Some(whole) = search.next_match()?
        {
            count += 1;
            if nth == 0 || count == nth {
                result += &text[copied..whole.start];
                copied = whole.end;
                for part in replacement(with, |group| {
                    &text[if group == 0 { whole.clone() } else { search.group(group).unwrap_or(0..0) }]
                }) {
                    budget.room(result.len() + part.len()).and_then(|()| budget.work(1 + part.len()))?;
                    result += part;
                }
            }
        }
        Ok(result + &text[copied..])
    }
}

/// The parts of a replacement, in which `\1` to `\9` are groups, `\&` is the match, and `\\` a backslash.
fn replacement<'a>(mut rest: &'a str, group: impl Fn(usize) -> &'a str) -> impl Iterator<Item = &'a str> {
    std::iter::from_fn(move || {
        let (part, length) = match rest.as_bytes() {
            [] => return None,
            [b'\\', digit @ b'1'..=b'9', ..] => (group(usize::from(digit - b'0')), 2),
            [b'\\', b'&', ..] => (group(0), 2),
            [b'\\', b'\\', ..] => ("\\", 2),
            [_, after @ ..] => {
                let length = 1 + memchr::memchr(b'\\', after).unwrap_or(after.len());
                (&rest[..length], length)
            }
        };
        rest = &rest[length..];
        Some(part)
    })
}

/// An argument whose default is its least value.
fn at_least(value: Option<i64>, least: i64, what: &str) -> Result<i64> {
    Some(value.unwrap_or(least)).filter(|value| *value >= least).ok_or_else(|| {
        fail(format!("the {what} must be at least {least}")).with_state(SqlState::INVALID_PARAMETER_VALUE)
    })
}

fn is_match(call: &Call<'_>, own_flags: &str) -> Result<ArrayRef> {
    let mut regexes = call.memo();
    call.map(|text: &str, pattern: &str, flags: Option<&str>| {
        let flags = flags.unwrap_or(own_flags);
        let regex = regexes.get(pattern, flags, || Syntax::new(pattern, flags)?.compile(Need::Whether, call.budget))?;
        regex.search(text, 0, call.budget)?.is_match()
    })
}

fn similar(call: &Call<'_>) -> Result<ArrayRef> {
    let mut regexes = call.memo();
    call.map(|text: &str, pattern: &str, escape: Option<&str>| {
        let escape = escape.unwrap_or("\\");
        let compile =
            || Syntax::new(&from_similar(pattern, escape_character(escape)?)?, "")?.compile(Need::Whether, call.budget);
        regexes.get(pattern, escape, compile)?.search(text, 0, call.budget)?.is_match()
    })
}

fn substring(call: &Call<'_>) -> Result<ArrayRef> {
    let mut regexes = Regexes::new(call);
    call.map(|text: &str, pattern: &str| regexes.find((text, None), (pattern, None), None, Some(1)))
}

fn substr(call: &Call<'_>) -> Result<ArrayRef> {
    type Count = Option<i64>;
    let mut regexes = Regexes::new(call);
    call.map(|text: &str, pattern: &str, start: Count, nth: Count, flags: Option<&str>, group: Count| {
        regexes.find((text, start), (pattern, flags), nth, group)
    })
}

fn instr(call: &Call<'_>) -> Result<ArrayRef> {
    type Count = Option<i64>;
    let mut regexes = Regexes::new(call);
    call.map(|text: &str, pattern: &str, start: Count, nth: Count, end: Count, flags: Option<&str>, group: Count| {
        let found = regexes.find((text, start), (pattern, flags), nth, group)?;
        match end.unwrap_or(0) {
            end @ (0 | 1) => {
                Ok(found.map_or(0, |found| length(&text[..if end == 0 { found.start } else { found.end }]) + 1))
            }
            _ => Err(fail("regexp_instr takes 0 for a match's start, and 1 for its end")
                .with_state(SqlState::INVALID_PARAMETER_VALUE)),
        }
    })
}

fn count(call: &Call<'_>) -> Result<ArrayRef> {
    let mut regexes = Regexes::new(call);
    call.map(|text: &str, pattern: &str, start: Option<i64>, flags: Option<&str>| -> Result<i64> {
        let (mut search, _) = regexes.search((text, start), (pattern, flags), Need::Extent)?;
        std::iter::from_fn(|| search.next_match().transpose()).map(|found| found.map(|_| 1)).sum()
    })
}

fn groups(call: &Call<'_>) -> Result<ArrayRef> {
    let mut regexes = Regexes::new(call);
    call.map(|text: &str, pattern: &str, flags: Option<&str>| -> Result<Option<Constant>> {
        let (mut search, groups) = regexes.search((text, None), (pattern, flags), Need::Groups)?;
        let Some(whole) = search.next_match()? else { return Ok(None) };
        let parts = (1..=groups).map(|group| search.group(group)).chain((groups == 0).then_some(Some(whole)));
        texts(call, parts.map(|part| part.map(|part| &text[part]))).map(Some)
    })
}

fn split(call: &Call<'_>) -> Result<ArrayRef> {
    let mut regexes = Regexes::new(call);
    call.map(|text: &str, pattern: &str, flags: Option<&str>| -> Result<Constant> {
        let (mut search, _) = regexes.search((text, None), (pattern, flags), Need::Extent)?;
        let (mut parts, mut start) = (Vec::new(), 0);
        while let Some(found) = search.next_match()? {
            // An empty match at either end, or straight after another, splits nothing.
            if found.start < text.len() && found.end > start {
                call.budget.room(16 * parts.len())?;
                parts.push(Some(&text[start..found.start]));
                start = found.end;
            }
        }
        texts(call, parts.into_iter().chain([Some(&text[start..])]))
    })
}
