//! Reading PostgreSQL's advanced regular expressions.

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, HirKind, Look};
use wasmgrid_model::{Error, Result, SqlState};

use super::{Node, Syntax};
use crate::fail;
use crate::functions::{lower_letter, upper_letter};
use crate::time::Cursor;

const PATTERN_BYTES_MAX: usize = 8 << 10;
const NESTING_MAX: usize = 32;
const COUNT_MAX: i64 = 255;
/// The longest range whose letters are each given their other case.
const FOLDED_RANGE_MAX: usize = 1024;

struct Parser<'a> {
    cursor: Cursor<'a>,
    ignores_case: bool,
    by_lines: bool,
    groups: u32,
    has_word_edges: bool,
}

enum Escape {
    Letter(char),
    Class(ClassUnicode),
    Look(Look),
}

pub(super) fn parse(pattern: &str, flags: &str) -> Result<Syntax> {
    if pattern.len() > PATTERN_BYTES_MAX {
        return Err(fail(format!("a regular expression has at most {PATTERN_BYTES_MAX} bytes")));
    }
    let mut parser =
        Parser { cursor: Cursor(pattern), ignores_case: false, by_lines: false, groups: 0, has_word_edges: false };
    let mut after = Cursor(pattern.strip_prefix("(?").unwrap_or_default());
    let embedded = Some(after.letters()).filter(|_| after.eat(&[')']).is_some()).inspect(|_| parser.cursor = after);
    for flag in flags.chars().chain(embedded.unwrap_or_default().chars()) {
        match flag {
            'i' | 'c' => parser.ignores_case = flag == 'i',
            'n' | 'm' | 's' => parser.by_lines = flag != 's',
            'g' => {}
            _ => {
                return Err(fail(format!("the flag `{flag}` is not supported; there are i, c, n, m, s and g"))
                    .with_state(SqlState::INVALID_PARAMETER_VALUE));
            }
        }
    }
    let root = Node::Group(None, parser.branches(0)?);
    if !parser.cursor.0.is_empty() {
        return Err(invalid("its parentheses do not balance"));
    }
    Ok(Syntax { root, groups: parser.groups as usize, has_word_edges: parser.has_word_edges })
}

fn invalid(cause: &str) -> Error {
    fail(format!("a regular expression is invalid or not supported: {cause}"))
        .with_state(SqlState::INVALID_REGULAR_EXPRESSION)
}

fn set_of(letters: impl IntoIterator<Item = char>) -> ClassUnicode {
    ClassUnicode::new(letters.into_iter().map(|letter| ClassUnicodeRange::new(letter, letter)))
}

/// A class as the C library has it in a UTF-8 locale.
pub(super) fn named_class(name: &str) -> Option<ClassUnicode> {
    const ALNUM: &str = r"\p{Alphabetic}\p{Nd}";
    const SPACE: &str = r"[\s--[\x85\xa0\u2007\u202f]]";
    const CONTROL: &str = r"\p{Cc}\u2028\u2029";
    let members = match name {
        "alnum" => ALNUM.into(),
        "alpha" => format!("{ALNUM}--0-9"),
        "word" => format!("{ALNUM}_"),
        "digit" => "0-9".into(),
        "xdigit" => "0-9a-fA-F".into(),
        "ascii" => r"\x00-\x7f".into(),
        "blank" => r" \t".into(),
        "cntrl" => r"\p{Cc}".into(),
        "space" => SPACE.into(),
        "upper" => r"\p{Uppercase}\p{Lt}".into(),
        "lower" => r"\p{Lowercase}\u01c5\u01c8\u01cb\u01f2".into(),
        "print" => format!(r"^{CONTROL}\p{{Cn}}"),
        "graph" => format!(r"^{CONTROL}\p{{Cn}}{SPACE}"),
        "punct" => format!(r"^{CONTROL}\p{{Cn}}{SPACE}{ALNUM}"),
        _ => return None,
    };
    match regex_syntax::parse(&format!("[{members}]")).ok()?.into_kind() {
        HirKind::Class(Class::Unicode(class)) => Some(class),
        _ => None,
    }
}

impl Parser<'_> {
    fn next(&mut self) -> Option<char> {
        let first = self.cursor.0.chars().next()?;
        self.cursor.eat(&[first])
    }

    fn eat(&mut self, text: &str) -> bool {
        self.cursor.0.strip_prefix(text).map(|rest| self.cursor.0 = rest).is_some()
    }

    fn branches(&mut self, depth: usize) -> Result<Vec<Vec<Node>>> {
        if depth > NESTING_MAX {
            return Err(invalid("it is nested too deeply"));
        }
        let (mut branches, mut nodes) = (Vec::new(), Vec::new());
        while !self.cursor.0.is_empty() && !self.cursor.0.starts_with(')') {
            if self.eat("|") {
                branches.push(std::mem::take(&mut nodes));
            } else {
                let atom = self.atom(depth)?;
                nodes.push(if let Node::Look(_) = atom { atom } else { self.repeated(atom)? });
            }
        }
        branches.push(nodes);
        Ok(branches)
    }

    fn starts_count(&self) -> bool {
        self.cursor.0.strip_prefix('{').is_some_and(|rest| rest.starts_with(|next: char| next.is_ascii_digit()))
    }

    fn atom(&mut self, depth: usize) -> Result<Node> {
        if self.starts_count() || self.cursor.0.starts_with(['*', '+', '?']) {
            return Err(invalid("a quantifier has nothing to repeat"));
        }
        Ok(match self.next().unwrap_or_default() {
            '(' => self.group(depth)?,
            '[' => Node::Set(self.bracket()?),
            '.' => Node::Set(self.negated(ClassUnicode::empty())),
            '^' => Node::Look(if self.by_lines { Look::StartLF } else { Look::Start }),
            '$' => Node::Look(if self.by_lines { Look::EndLF } else { Look::End }),
            '\\' => match self.escape()? {
                Escape::Letter(letter) => Node::Set(self.cases(letter)),
                Escape::Class(class) => Node::Set(class),
                Escape::Look(look) => Node::Look(look),
            },
            letter => Node::Set(self.cases(letter)),
        })
    }

    fn group(&mut self, depth: usize) -> Result<Node> {
        let captures = !self.eat("?:");
        if captures && self.eat("?") {
            return Err(invalid("lookahead, lookbehind, named groups and flags within it are not supported"));
        }
        self.groups += u32::from(captures);
        let (number, branches) = (captures.then_some(self.groups), self.branches(depth + 1)?);
        if self.eat(")") { Ok(Node::Group(number, branches)) } else { Err(invalid("its parentheses do not balance")) }
    }

    fn repeated(&mut self, node: Node) -> Result<Node> {
        let (min, max, is_range) = match self.cursor.eat(&['*', '+', '?']) {
            Some('*') => (0, None, true),
            Some('+') => (1, None, true),
            Some(_) => (0, Some(1), true),
            None if self.starts_count() => {
                self.count().ok_or_else(|| invalid("a count is {m}, {m,} or {m,n}, from 1 to 255"))?
            }
            None => return Ok(node),
        };
        let greedy = Some(!self.eat("?")).filter(|_| is_range);
        Ok(Node::Repeat { node: Box::new(node), min, max, greedy })
    }

    fn count(&mut self) -> Option<(u32, Option<u32>, bool)> {
        self.eat("{");
        let (min, is_range) = (self.cursor.number()?, self.eat(","));
        let max = match (is_range, self.cursor.0.starts_with('}')) {
            (false, _) => Some(min),
            (true, true) => None,
            (true, false) => Some(self.cursor.number()?),
        };
        let sound = self.eat("}") && min <= COUNT_MAX && max.is_none_or(|max| (min.max(1)..=COUNT_MAX).contains(&max));
        sound.then_some((min as u32, max.map(|max| max as u32), is_range))
    }

    fn escape(&mut self) -> Result<Escape> {
        let letter = self.next().ok_or_else(|| invalid("it ends in a backslash"))?;
        let class = |name| {
            let mut class = named_class(name).unwrap_or_else(ClassUnicode::empty);
            letter.is_ascii_uppercase().then(|| class.negate());
            Escape::Class(class)
        };
        self.has_word_edges |= "mMyY".contains(letter);
        Ok(match letter {
            'd' | 'D' => class("digit"),
            's' | 'S' => class("space"),
            'w' | 'W' => class("word"),
            'A' => Escape::Look(Look::Start),
            'Z' => Escape::Look(Look::End),
            'm' => Escape::Look(Look::WordStartUnicode),
            'M' => Escape::Look(Look::WordEndUnicode),
            'y' => Escape::Look(Look::WordUnicode),
            'Y' => Escape::Look(Look::WordUnicodeNegate),
            'f' => Escape::Letter('\x0c'),
            'n' => Escape::Letter('\n'),
            'r' => Escape::Letter('\r'),
            't' => Escape::Letter('\t'),
            'v' => Escape::Letter('\x0b'),
            'u' | 'U' | 'x' => Escape::Letter(self.code(letter).ok_or_else(|| invalid("a character's code is wrong"))?),
            'b' | 'B' => return Err(invalid("write \\y for a word's edge, and \\Y for its opposite")),
            '0'..='9' => return Err(invalid("back references are not supported")),
            _ if letter.is_alphanumeric() => return Err(invalid(&format!("there is no \\{letter}"))),
            _ => Escape::Letter(letter),
        })
    }

    fn code(&mut self, kind: char) -> Option<char> {
        let mut after = self.cursor;
        let digits = after.run(|digit| digit.is_ascii_hexdigit());
        let digits = if kind == 'x' { digits } else { digits.get(..if kind == 'u' { 4 } else { 8 })? };
        self.eat(digits);
        char::from_u32(u32::from_str_radix(digits, 16).ok()?)
    }

    fn cases(&self, letter: char) -> ClassUnicode {
        set_of(if self.ignores_case { [lower_letter(letter), upper_letter(letter)] } else { [letter; 2] })
    }

    fn negated(&self, mut set: ClassUnicode) -> ClassUnicode {
        set.union(&set_of(self.by_lines.then_some('\n')));
        set.negate();
        set
    }

    fn bracket(&mut self) -> Result<ClassUnicode> {
        let (negated, mut set) = (self.eat("^"), ClassUnicode::empty());
        loop {
            let first = self.member()?;
            let is_range = self.cursor.0.starts_with('-') && !self.cursor.0.starts_with("-]") && self.eat("-");
            set.union(&match (first, is_range.then(|| self.member()).transpose()?) {
                (Escape::Class(class), None) => class,
                (Escape::Letter(letter), None) => self.cases(letter),
                (Escape::Letter(first), Some(Escape::Letter(last))) if first <= last => self.range(first, last)?,
                _ => return Err(invalid("a range in [ ] is wrong")),
            });
            if self.eat("]") {
                return Ok(if negated { self.negated(set) } else { set });
            }
        }
    }

    fn member(&mut self) -> Result<Escape> {
        if self.eat("[:") {
            let name = self.cursor.letters();
            let name = if self.ignores_case && matches!(name, "upper" | "lower") { "alpha" } else { name };
            let class = named_class(name).filter(|_| self.eat(":]"));
            return class.map(Escape::Class).ok_or_else(|| invalid("a [:class:] is unknown"));
        }
        match self.next().ok_or_else(|| invalid("its brackets do not balance"))? {
            '[' if self.cursor.0.starts_with(['.', '=']) => Err(invalid("[. .] and [= =] are not supported")),
            '\\' => self.escape(),
            letter => Ok(Escape::Letter(letter)),
        }
    }

    fn range(&self, first: char, last: char) -> Result<ClassUnicode> {
        let mut set = ClassUnicode::new([ClassUnicodeRange::new(first, last)]);
        if self.ignores_case {
            if (first..=last).nth(FOLDED_RANGE_MAX).is_some() {
                return Err(invalid("a range is too wide to ignore case"));
            }
            set.union(&set_of((first..=last).flat_map(|letter| [lower_letter(letter), upper_letter(letter)])));
        }
        Ok(set)
    }
}
