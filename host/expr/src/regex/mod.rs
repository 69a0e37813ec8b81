//! PostgreSQL's regular expressions, on an engine that takes linear time.
//!
//! The two agree on whether a pattern matches, and on where the match starts. But the engine takes the first way to
//! match, as Perl does, and PostgreSQL the longest. [`shape`] tells when those are the same, and the rest is refused.

mod parse;
mod shape;
mod similar;

use std::ops::Range;

use regex_automata::util::captures::Captures;
use regex_automata::{Anchored, Input, MatchKind, meta};
use regex_syntax::hir::{Capture, Class, ClassUnicode, Hir, Look, Repetition};
use wasmgrid_model::Result;

pub(crate) use self::similar::from_similar;
use crate::eval::Budget;
use crate::fail;

const COMPILED_BYTES_MAX: usize = 4 << 20;

/// About the work of compiling one range of characters.
const WORK_PER_RANGE: usize = 200;

/// One search cannot be interrupted, and at worst takes the pattern's size times the text's.
const SEARCH_STEPS_MAX: usize = 1 << 28;

/// What a function needs to know of a match.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Need {
    Whether,
    Extent,
    Groups,
}

enum Node {
    Set(ClassUnicode),
    Look(Look),
    /// Its number if it captures, and its alternatives.
    Group(Option<u32>, Vec<Vec<Node>>),
    Repeat {
        node: Box<Node>,
        min: u32,
        max: Option<u32>,
        greedy: Option<bool>,
    },
}

/// A pattern that has been read.
pub(crate) struct Syntax {
    root: Node,
    groups: usize,
    has_word_edges: bool,
}

pub(crate) struct Regex {
    first: meta::Regex,
    /// Finds the longest match from a given start, if that may not be the first.
    longest: Option<meta::Regex>,
    need: Need,
    /// The characters of a match before and after its only group, if those are fixed.
    margins: Option<(usize, usize)>,
    size: usize,
    /// What PostgreSQL counts as part of a word, if the pattern asks.
    word: Option<ClassUnicode>,
}

/// Searches within one text.
pub(crate) struct Search<'a> {
    regex: &'a Regex,
    text: &'a str,
    budget: &'a Budget<'a>,
    captures: Option<Captures>,
    last: Range<usize>,
    /// Where the next search starts.
    from: usize,
}

impl Syntax {
    /// `flags` are as in `regexp_replace`.
    pub fn new(pattern: &str, flags: &str) -> Result<Self> {
        parse::parse(pattern, flags)
    }

    pub fn compile(&self, need: Need, budget: &Budget<'_>) -> Result<Regex> {
        budget.work(self.root.size(&|set| set.ranges().len()).saturating_mul(WORK_PER_RANGE))?;
        let margins = shape::margins(&self.root).filter(|_| self.groups == 1);
        let need = if self.groups == 0 || margins.is_some() { need.min(Need::Extent) } else { need };
        let may_be_longer = shape::check(&self.root, need)?;
        let hir = self.root.hir();
        let build = |kind| {
            let config = meta::Config::new().match_kind(kind).nfa_size_limit(Some(COMPILED_BYTES_MAX));
            // A search for a literal alone would stop at the first that it finds.
            let built =
                meta::Builder::new().configure(config.auto_prefilter(kind != MatchKind::All)).build_from_hir(&hir);
            built.map_err(|_| fail("a regular expression is too large; use smaller counts, or [a-z] for \\w"))
        };
        let (first, longest) =
            (build(MatchKind::LeftmostFirst)?, may_be_longer.then(|| build(MatchKind::All)).transpose()?);
        let word = self.has_word_edges.then(|| parse::named_class("word")).flatten();
        Ok(Regex { first, longest, need, margins, size: self.root.size(&|_| 1), word })
    }
}

impl Node {
    fn hir(&self) -> Hir {
        match self {
            Self::Set(set) => Hir::class(Class::Unicode(set.clone())),
            Self::Look(look) => Hir::look(*look),
            Self::Group(number, branches) => {
                let branch = |nodes: &Vec<Self>| Hir::concat(nodes.iter().map(Self::hir).collect());
                let sub = Hir::alternation(branches.iter().map(branch).collect());
                match *number {
                    Some(index) => Hir::capture(Capture { index, name: None, sub: Box::new(sub) }),
                    None => sub,
                }
            }
            &Self::Repeat { ref node, min, max, greedy } => {
                Hir::repetition(Repetition { min, max, greedy: greedy != Some(false), sub: Box::new(node.hir()) })
            }
        }
    }

    /// With its counts multiplied out.
    fn size(&self, of_set: &dyn Fn(&ClassUnicode) -> usize) -> usize {
        match self {
            Self::Set(set) => of_set(set),
            Self::Look(_) => 1,
            Self::Group(_, branches) => {
                branches.iter().flatten().map(|node| node.size(of_set)).fold(1, usize::saturating_add)
            }
            Self::Repeat { node, min, max, .. } => {
                node.size(of_set).saturating_mul(max.unwrap_or(*min).max(1) as usize)
            }
        }
    }
}

fn contains(set: &ClassUnicode, letter: char) -> bool {
    let at = set.ranges().partition_point(|range| range.end() < letter);
    set.ranges().get(at).is_some_and(|range| range.start() <= letter)
}

impl Regex {
    pub fn groups(&self) -> usize {
        self.first.captures_len() - 1
    }

    /// Prepares to search from a byte of the text.
    pub fn search<'a>(&'a self, text: &'a str, from: usize, budget: &'a Budget<'a>) -> Result<Search<'a>> {
        if self.size.saturating_mul(text.len()) > SEARCH_STEPS_MAX {
            return Err(fail("the text is too long for a regular expression of this size; use strpos or LIKE"));
        }
        let is_disputed = |word, letter| contains(word, letter) != regex_syntax::is_word_character(letter);
        if let Some(word) = self.word.as_ref().filter(|_| !text.is_ascii())
            && let Some(letter) = text.chars().find(|letter| is_disputed(word, *letter))
        {
            return Err(fail(format!(
                "a word's edges cannot be found in text with {}; use \\W",
                letter.escape_unicode()
            )));
        }
        let captures = (self.need == Need::Groups).then(|| self.first.create_captures());
        Ok(Search { regex: self, text, budget, captures, last: 0..0, from })
    }
}

impl Search<'_> {
    fn input(&self) -> Result<Input<'_>> {
        self.budget.work((1 + self.text.len() - self.from) * self.regex.size.div_ceil(8))?;
        Ok(Input::new(self.text).range(self.from..))
    }

    pub fn is_match(&self) -> Result<bool> {
        Ok(self.from <= self.text.len() && self.regex.first.is_match(self.input()?))
    }

    /// The next match. One that is empty may touch the one before it.
    pub fn next_match(&mut self) -> Result<Option<Range<usize>>> {
        if self.from > self.text.len() {
            return Ok(None);
        }
        let mut captures = self.captures.take();
        let input = self.input()?;
        let found = match &mut captures {
            Some(captures) => {
                self.regex.first.search_captures(&input, captures);
                captures.get_match()
            }
            None => self.regex.first.search(&input),
        };
        let Some(mut range) = found.map(|found| found.range()) else { return Ok(None) };
        let input = input.range(range.start..).anchored(Anchored::Yes);
        if let Some(longest) = self.regex.longest.as_ref().and_then(|longest| longest.search_half(&input)) {
            if captures.is_some() && longest.offset() != range.end {
                return Err(shape::ambiguous());
            }
            range.end = longest.offset();
        }
        let step = if range.is_empty() { self.text[range.end..].chars().next().map_or(1, char::len_utf8) } else { 0 };
        (self.from, self.captures, self.last) = (range.end + step, captures, range.clone());
        Ok(Some(range))
    }

    /// What a group, counted from 1, took in the last match.
    pub fn group(&self, number: usize) -> Option<Range<usize>> {
        if let (Some((before, after)), 1) = (self.regex.margins, number) {
            let letters = || self.text[self.last.clone()].chars().map(char::len_utf8);
            let (before, after): (usize, usize) = (letters().take(before).sum(), letters().rev().take(after).sum());
            return Some(self.last.start + before..self.last.end - after);
        }
        let captures = self.captures.as_ref().filter(|_| number <= self.regex.groups())?;
        captures.get_group(number).map(|span| span.range())
    }
}
