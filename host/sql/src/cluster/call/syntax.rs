//! Reads a `CALL`. Its arguments stay text, for a `SELECT` to work out unless they are plain.

use wasmgrid_model::lexer::{self, Lexeme, Token};
use wasmgrid_model::{Error, Result, SqlState};

use crate::limits::QUERY_BYTES_MAX;

/// In the order in which they may be given without names.
const ARGUMENTS: [&str; 4] = ["cache", "affinity_key", "args", "request_id"];

/// One `CALL`.
pub struct Syntax<'a> {
    pub module: String,
    pub function: Option<String>,
    /// One for each of [`ARGUMENTS`]. The first is there.
    pub arguments: [Option<Argument<'a>>; 4],
}

/// An expression.
pub struct Argument<'a> {
    text: &'a str,
    pub plain: Option<Plain>,
}

/// An expression that needs no plan.
pub enum Plain {
    Int(i64),
    Text(String),
    /// Counted from 0.
    Parameter(usize),
}

impl<'a> Syntax<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        if text.len() > QUERY_BYTES_MAX {
            let message = format!("a CALL is at most {QUERY_BYTES_MAX} bytes long; pass `args` as a parameter");
            return Err(Error::refused(message).with_state(SqlState::PROGRAM_LIMIT_EXCEEDED));
        }
        let text = match lexer::split(text).all().collect::<Vec<_>>()[..] {
            [only] => only,
            _ => return Err(Error::refused("send one statement at a time").with_state(SqlState::SYNTAX_ERROR)),
        };
        let tokens: Vec<Token<'a>> = lexer::tokens(text).collect();
        let (module, function, rest) = match &tokens[..] {
            [_, module, dot, function, rest @ ..] if dot.is(".") => (name(module)?, Some(name(function)?), rest),
            [_, module, rest @ ..] => (name(module)?, None, rest),
            _ => return Err(malformed("it names no job")),
        };
        match rest {
            [open, inside @ .., close] if open.is("(") && close.is(")") => {
                Ok(Self { module, function, arguments: arguments(text, inside)? })
            }
            _ => Err(malformed("its arguments are not in one pair of parentheses")),
        }
    }

    /// A query with a column for each argument that is given.
    pub fn select(&self) -> String {
        let columns: Vec<_> = self.arguments.iter().flatten().map(|argument| format!("({})", argument.text)).collect();
        format!("select {}", columns.join(", "))
    }
}

fn name(token: &Token<'_>) -> Result<String> {
    match token.text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(quoted) => Ok(quoted.replace("\"\"", "\"")),
        None if token.lexeme == Lexeme::Word => Ok(token.text.to_owned()),
        None => Err(malformed("a name is missing")),
    }
}

fn arguments<'a>(text: &'a str, tokens: &[Token<'a>]) -> Result<[Option<Argument<'a>>; 4]> {
    let (mut depth, mut arguments, mut has_named) = (0i32, [const { None }; 4], false);
    let mut lowest = 0;
    let is_separator = |token: &Token<'_>| {
        depth += i32::from(token.is("(") || token.is("[")) - i32::from(token.is(")") || token.is("]"));
        lowest = depth.min(lowest);
        depth == 0 && token.is(",")
    };
    let lists: Vec<_> = tokens.split(is_separator).filter(|_| !tokens.is_empty()).collect();
    if (depth, lowest) != (0, 0) {
        return Err(malformed("its parentheses do not match"));
    }
    for (position, tokens) in lists.into_iter().enumerate() {
        let (at, value) = match tokens {
            [label, a, b, value @ ..] if a.is("=") && b.is(">") || a.is(":") && b.is("=") => {
                let label = name(label)?;
                has_named = true;
                let at = ARGUMENTS.iter().position(|known| known.eq_ignore_ascii_case(&label));
                (at.ok_or_else(|| wasmgrid_model::unknown_name("argument of CALL called", &label, ARGUMENTS))?, value)
            }
            _ if has_named => return Err(malformed("an argument without a name follows one that has a name")),
            _ => (position, tokens),
        };
        let place: &mut Option<_> = arguments.get_mut(at).ok_or_else(|| malformed("it has too many arguments"))?;
        if place.replace(argument(text, value)?).is_some() {
            return Err(malformed(&format!("`{}` is given twice", ARGUMENTS[at])));
        }
    }
    if arguments[0].is_some() { Ok(arguments) } else { Err(malformed("it names no cache")) }
}

fn argument<'a>(text: &'a str, tokens: &[Token<'a>]) -> Result<Argument<'a>> {
    let (first, last) = tokens.first().zip(tokens.last()).ok_or_else(|| malformed("an argument is empty"))?;
    let text = &text[first.start..last.start + last.text.len()];
    let plain = match (first.lexeme, text.strip_prefix('$')) {
        _ if tokens.len() > 1 => None,
        (Lexeme::Number, _) => text.parse().ok().map(Plain::Int),
        (Lexeme::Text, _) => Some(Plain::Text(text[1..text.len() - 1].replace("''", "'"))),
        (_, number) => {
            number.and_then(|it| it.parse::<u16>().ok()?.checked_sub(1)).map(|at| Plain::Parameter(at.into()))
        }
    };
    Ok(Argument { text, plain })
}

fn malformed(fault: &str) -> Error {
    let form = "CALL name.function('cache' [, affinity_key => 47] [, args => '{}'])";
    Error::refused(format!("syntax error in a CALL: {fault}; write {form}")).with_state(SqlState::SYNTAX_ERROR)
}
