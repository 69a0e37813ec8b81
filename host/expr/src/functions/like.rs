//! `LIKE` and `ILIKE`.

use arrow_array::ArrayRef;
use memchr::memmem::Finder;
use wasmgrid_model::Result;

use super::overload::{Overload, function};
use super::text::lower;
use crate::SqlType::{Bool, Text};
use crate::eval::{Budget, Call};
use crate::{Expr, SqlType, fail};

pub(super) static ALL: &[Overload] = &[
    function("like", &[Text, Text, Text], Bool, like).optional(1).fails_if(may_be_invalid),
    function("ilike", &[Text, Text, Text], Bool, ilike).optional(1).fails_if(may_be_invalid),
];

/// What lies between the `%`s. Each piece has a fixed number of characters, so its first match is the best.
struct Pattern {
    first: Piece,
    middle: Vec<(Finder<'static>, Piece)>,
    /// None if there is no `%`.
    last: Option<Piece>,
}

/// Runs of literal text, with one `_` between each two.
struct Piece(Vec<String>);

fn may_be_invalid(arguments: &[Expr], _: SqlType) -> bool {
    let escape = arguments.get(2).map_or(Some("\\"), Expr::constant_text);
    let constants = arguments[1].constant_text().zip(escape);
    constants.is_none_or(|(pattern, escape)| Pattern::new(pattern, escape, false).is_err())
}

fn like(call: &Call<'_>) -> Result<ArrayRef> {
    let mut patterns = call.memo();
    if call.args[1..].iter().all(|arg| arg.constant) {
        let (pattern, escape) = (call.text(1, 0).unwrap_or_default(), call.text(2, 0).unwrap_or("\\"));
        if let Ok(pattern) = patterns.get(pattern, escape, || Pattern::new(pattern, escape, false))
            && pattern.middle.iter().all(|(_, piece)| piece.0.len() == 1)
        {
            return call.test_text(|text| pattern.matches(text, None) == Ok(true));
        }
    }
    call.map(|text: &str, pattern: &str, escape: Option<&str>| {
        let escape = escape.unwrap_or("\\");
        patterns.get(pattern, escape, || Pattern::new(pattern, escape, false))?.matches(text, Some(call.budget))
    })
}

fn ilike(call: &Call<'_>) -> Result<ArrayRef> {
    let mut patterns = call.memo();
    call.map(|text: &str, pattern: &str, escape: Option<&str>| {
        let escape = escape.unwrap_or("\\");
        patterns.get(pattern, escape, || Pattern::new(pattern, escape, true))?.matches(&lower(text), Some(call.budget))
    })
}

pub(super) fn escape_character(escape: &str) -> Result<Option<char>> {
    let mut letters = escape.chars();
    let first = letters.next();
    letters.next().map_or(Ok(first), |_| Err(fail("ESCAPE takes one character, or '' for none")))
}

impl Pattern {
    fn new(pattern: &str, escape: &str, lowered: bool) -> Result<Self> {
        let (escape, mut letters) = (escape_character(escape)?, pattern.chars());
        let (mut pieces, mut runs, mut run) = (Vec::new(), Vec::new(), String::new());
        let finish = |run: &mut String| if lowered { lower(&std::mem::take(run)) } else { std::mem::take(run) };
        while let Some(letter) = letters.next() {
            match letter {
                _ if Some(letter) == escape => run
                    .push(letters.next().ok_or_else(|| fail("a LIKE pattern must not end with its escape character"))?),
                '_' => runs.push(finish(&mut run)),
                '%' => pieces.push(Piece(runs.drain(..).chain([finish(&mut run)]).collect())),
                _ => run.push(letter),
            }
        }
        let last = Piece(runs.into_iter().chain([finish(&mut run)]).collect());
        let mut pieces = pieces.into_iter();
        let Some(first) = pieces.next() else { return Ok(Self { first: last, middle: Vec::new(), last: None }) };
        let middle = pieces.filter(|piece| piece.0 != [""]).map(|piece| (Finder::new(&piece.0[0]).into_owned(), piece));
        Ok(Self { first, middle: middle.collect(), last: Some(last) })
    }

    /// It takes linear time, and so needs no budget, unless a middle piece has a `_`.
    #[inline]
    fn matches(&self, text: &str, budget: Option<&Budget<'_>>) -> Result<bool> {
        let Some(rest) = self.first.strip_from_start(text) else { return Ok(false) };
        let Some(last) = &self.last else { return Ok(rest.is_empty()) };
        let Some(mut rest) = last.strip_from_end(rest) else { return Ok(false) };
        for (finder, piece) in &self.middle {
            rest = loop {
                let Some(start) = finder.find(rest.as_bytes()) else { return Ok(false) };
                if let Some(after) = piece.strip_from_start(&rest[start..]) {
                    break after;
                }
                budget.map_or(Ok(()), |budget| budget.work(piece.0.iter().map(|run| run.len() + 1).sum()))?;
                let mut later = rest[start..].chars();
                let Some(_) = later.next() else { return Ok(false) };
                rest = later.as_str();
            };
        }
        Ok(true)
    }
}

impl Piece {
    #[inline]
    fn strip_from_start<'a>(&self, text: &'a str) -> Option<&'a str> {
        let first = if self.0[0].is_empty() { text } else { text.strip_prefix(&*self.0[0])? };
        self.0[1..].iter().try_fold(first, |rest, run| rest.strip_prefix(|_| true)?.strip_prefix(&**run))
    }

    #[inline]
    fn strip_from_end<'a>(&self, text: &'a str) -> Option<&'a str> {
        let (last, others) = self.0.split_last()?;
        let last = if last.is_empty() { text } else { text.strip_suffix(&**last)? };
        others.iter().try_rfold(last, |rest, run| rest.strip_suffix(|_| true)?.strip_suffix(&**run))
    }
}
