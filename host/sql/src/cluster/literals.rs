//! Takes the literals out of a statement, so that all that differ only in those can share a plan.
//!
//! A literal does not always mean what a parameter does, and its value may shape a plan. So this is done only where
//! values are stored or compared, and the result is used only if it is about one row.

use std::fmt::Write as _;

use wasmgrid_expr::Expr;
use wasmgrid_model::lexer::{Lexeme, Token, tokens};
use wasmgrid_record::ValueRef;

const LITERALS_MAX: usize = 1024;
const SHAPE_BYTES_MAX: usize = 16 << 10;

/// The text with a parameter for each such literal, and their values. None if it is plainly about more than one row.
pub fn lift(text: &str) -> Option<(String, Vec<Expr>)> {
    let mut tokens = tokens(text);
    let mut last = tokens.next()?;
    let (mut is_lifting, is_insert) = (!last.is("select"), last.is("insert"));
    (!is_lifting || is_insert || last.is("update") || last.is("delete")).then_some(())?;
    let (mut shape, mut values, mut copied) = (String::with_capacity(text.len().min(256)), Vec::new(), 0);
    let mut depth = 0usize;
    for token in tokens {
        match token.lexeme {
            Lexeme::Word if ["select", "join", "group", "using"].iter().any(|word| token.is(word)) => return None,
            Lexeme::Word if token.is("where") => is_lifting = true,
            Lexeme::Word if token.is("returning") || token.is("order") => is_lifting = false,
            Lexeme::Other if token.text.starts_with('$') => return None,
            Lexeme::Symbol if token.is("(") => depth += 1,
            Lexeme::Symbol if token.is(")") => depth = depth.checked_sub(1)?,
            Lexeme::Symbol if token.is(",") && is_insert && depth == 0 && last.is(")") && is_lifting => return None,
            Lexeme::Number | Lexeme::Text if is_lifting && last.lexeme == Lexeme::Symbol && !last.is(")") => {
                if let Some(value) = value(&token) {
                    values.push(value);
                    write!(shape, "{} ${} ", &text[copied..token.start], values.len()).ok()?;
                    copied = token.start + token.text.len();
                }
            }
            _ => {}
        }
        if values.len() > LITERALS_MAX || shape.len() + token.start.saturating_sub(copied) > SHAPE_BYTES_MAX {
            return None;
        }
        last = token;
    }
    (!values.is_empty()).then(|| (shape + &text[copied..], values))
}

fn value(literal: &Token<'_>) -> Option<Expr> {
    let text = literal.text;
    match literal.lexeme {
        Lexeme::Text => Expr::value(ValueRef::Text(&text[1..text.len() - 1].replace("''", "'"))).ok(),
        _ if text.bytes().all(|byte| byte.is_ascii_digit()) => text.parse().ok().map(Expr::int),
        _ => {
            let (whole, places) = text.split_once('.').filter(|_| text.len() <= 20)?;
            let digits = format!("{whole}{places}").parse().ok()?;
            Expr::value(ValueRef::Decimal(wasmgrid_record::Decimal::new(digits, places.len() as u8))).ok()
        }
    }
}
