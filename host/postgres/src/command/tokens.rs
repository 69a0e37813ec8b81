//! Reads the tokens of a statement from left to right.

use wasmgrid_model::lexer::{self, Lexeme};
use wasmgrid_model::{Error, Result, SqlState};

use crate::limits::LIST_ITEMS_MAX;

/// A piece of a statement. Its quotes and escapes are still in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token<'a> {
    /// A keyword or a name without quotes.
    Word(&'a str),
    Name(&'a str),
    /// A string, in any kind of quotes.
    Text(&'a str),
    Number(&'a str),
    Parameter(&'a str),
    Symbol(u8),
    /// A comment that is not closed.
    Other,
}

/// The tokens of the text that is left.
#[derive(Clone)]
pub struct Tokens<'a>(pub &'a str);

/// The statements of a text, one by one, without the empty ones.
pub fn statements(text: &str) -> impl Iterator<Item = &str> {
    let mut tokens = Tokens(text);
    std::iter::from_fn(move || {
        while tokens.eat_symbol(b';') {}
        let (start, mut end) = (tokens.0, tokens.0);
        while tokens.next().is_some_and(|token| token != Token::Symbol(b';')) {
            end = tokens.0;
        }
        Some(start[..start.len() - end.len()].trim_ascii()).filter(|text| !text.is_empty())
    })
}

impl<'a> Iterator for Tokens<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        let lexer::Token { lexeme, start, text } = lexer::tokens(self.0).next()?;
        self.0 = &self.0[start + text.len()..];
        Some(match (lexeme, text.as_bytes()) {
            (Lexeme::Word, _) => Token::Word(text),
            (Lexeme::Number, _) => Token::Number(text),
            (Lexeme::Symbol, bytes) => Token::Symbol(bytes[0]),
            (_, [b'"', ..]) => Token::Name(text),
            (_, [b'$', b'0'..=b'9', ..]) => Token::Parameter(&text[1..]),
            (_, [b'/', ..]) => Token::Other,
            _ => Token::Text(text),
        })
    }
}

impl<'a> Tokens<'a> {
    pub fn peek(&self) -> Option<Token<'a>> {
        self.clone().next()
    }

    /// Takes these keywords, which spaces part, if they all come next.
    pub fn eat(&mut self, keywords: &str) -> bool {
        let mut ahead = self.clone();
        let is_next = |keyword: &str| matches!(ahead.next(), Some(Token::Word(it)) if it.eq_ignore_ascii_case(keyword));
        let found = keywords.split(' ').all(is_next);
        if found {
            *self = ahead;
        }
        found
    }

    pub fn eat_symbol(&mut self, symbol: u8) -> bool {
        let found = self.peek() == Some(Token::Symbol(symbol));
        if found {
            self.next();
        }
        found
    }

    pub fn expect(&mut self, keywords: &str) -> Result<()> {
        if self.eat(keywords) { Ok(()) } else { Err(self.expected(&keywords.to_ascii_uppercase())) }
    }

    pub fn expect_symbol(&mut self, symbol: u8) -> Result<()> {
        if self.eat_symbol(symbol) { Ok(()) } else { Err(self.expected(&format!("`{}`", char::from(symbol)))) }
    }

    pub fn expect_end(&self) -> Result<()> {
        self.peek().map_or(Ok(()), |_| Err(self.expected("the end of the statement")))
    }

    /// A name, in small letters unless it is quoted.
    pub fn name(&mut self) -> Result<String> {
        let name = match self.peek() {
            Some(Token::Word(word)) => Some(word.to_ascii_lowercase()),
            Some(Token::Name(name)) => unquote(name).filter(|name| !name.is_empty()),
            _ => None,
        };
        name.inspect(|_| _ = self.next()).ok_or_else(|| self.expected("a name"))
    }

    /// A string, a number or a name, as text.
    pub fn value(&mut self) -> Result<String> {
        let mut ahead = self.clone();
        let sign = if ahead.eat_symbol(b'-') { "-" } else { "" };
        let has_sign = !sign.is_empty() || ahead.eat_symbol(b'+');
        let value = match ahead.next() {
            Some(Token::Number(digits)) => Some(format!("{sign}{digits}")),
            _ if has_sign => None,
            Some(Token::Text(text)) => unquote(text),
            Some(Token::Word(_) | Token::Name(_)) => return self.name(),
            _ => None,
        };
        value.inspect(|_| *self = ahead).ok_or_else(|| self.expected("a value"))
    }

    /// One or more items, with commas between them.
    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while items.len() < LIST_ITEMS_MAX && self.eat_symbol(b',') {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// The text up to the `)` that closes the `(` just taken.
    pub fn enclosed(&mut self) -> Result<&'a str> {
        let (start, mut depth) = (self.0, 1);
        while depth > 0 {
            match self.next().ok_or_else(|| self.expected("`)`"))? {
                Token::Symbol(b'(') => depth += 1,
                Token::Symbol(b')') => depth -= 1,
                _ => {}
            }
        }
        Ok(&start[..start.len() - self.0.len() - 1])
    }

    pub fn expected(&self, what: &str) -> Error {
        let rest = self.0.trim();
        let place = if rest.is_empty() { "the end".into() } else { format!("`{}`", crate::brief(rest)) };
        Error::refused(format!("syntax error: expected {what} at {place}")).with_state(SqlState::SYNTAX_ERROR)
    }
}

/// What a quoted token stands for. It gives `None` if that is not closed, or has an escape that `COPY` does not share.
fn unquote(token: &str) -> Option<String> {
    // Only a token that is closed leaves room for another.
    lexer::tokens(&format!("{token} ,")).nth(1)?;
    let inside = |open: usize, close: usize| &token[open..token.len() - close];
    Some(match token.as_bytes()[0] {
        b'"' => inside(1, 1).replace("\"\"", "\""),
        b'\'' => inside(1, 1).replace("''", "'"),
        b'$' => token[1..].find('$').map(|end| inside(end + 2, end + 2))?.into(),
        _ if ["\\u", "\\U", "\\v"].iter().any(|escape| token.contains(escape)) => return None,
        _ => {
            let mut bytes = Vec::new();
            crate::copy::unescape(inside(2, 1).as_bytes(), Some(b'\''), &mut bytes);
            crate::value::utf8(&bytes).ok()?.into()
        }
    })
}
