//! Cuts SQL into tokens and statements without parsing it, for those who only pass it on or look for it in a table.

/// What a [`Token`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lexeme {
    /// A keyword, or a name without quotes.
    Word,
    /// A number, with whatever letters it runs into.
    Number,
    /// Text in plain single quotes.
    Text,
    /// A name in quotes, a parameter, text in another kind of quotes, or the rest after an unclosed quote or comment.
    Other,
    /// One character of an operator, or of punctuation.
    Symbol,
}

/// A piece of a statement. Spaces and comments lie between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token<'a> {
    /// What it is.
    pub lexeme: Lexeme,
    /// Its offset, in bytes.
    pub start: usize,
    /// As it was written.
    pub text: &'a str,
}

/// What a statement is for, by its first word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// It starts as a query does, or as no statement does. One that starts with `WITH` may yet write.
    Query,
    /// It writes rows.
    Write,
    /// It changes the catalog.
    Define,
    /// It runs a deployed job.
    Call,
    /// It is about a session or its transaction.
    Session,
}

/// Some text, cut at each `;` that is outside quotes and comments. Statements with no code in them are left out.
#[derive(Debug, Default, PartialEq)]
pub struct Statements<'a> {
    /// Those that a `;` ends.
    pub ended: Vec<&'a str>,
    /// The last, if none does.
    pub open: Option<&'a str>,
}

impl Token<'_> {
    /// Whether it is this keyword or symbol.
    pub fn is(&self, text: &str) -> bool {
        self.text.eq_ignore_ascii_case(text)
    }
}

impl Kind {
    /// That of one statement.
    pub fn of(text: &str) -> Self {
        let mut tokens = tokens(text).skip_while(|token| token.is(";"));
        let Some(first) = tokens.next().filter(|first| !first.is("select")) else { return Self::Query };
        let is_among = |words: &str| words.split(' ').any(|word| first.is(word));
        if is_among("update insert delete truncate merge") {
            Self::Write
        } else if first.is("show") && tokens.next().is_some_and(|token| token.is("tables")) {
            Self::Query
        } else if is_among(
            "begin commit end start rollback abort savepoint release set reset show discard deallocate prepare execute \
             copy declare fetch move close listen unlisten notify vacuum analyze lock checkpoint do",
        ) {
            Self::Session
        } else if is_among("create drop alter comment grant revoke") {
            Self::Define
        } else if first.is("call") {
            Self::Call
        } else {
            Self::Query
        }
    }
}

impl<'a> Statements<'a> {
    /// The ended and then the open.
    pub fn all(self) -> impl Iterator<Item = &'a str> {
        self.ended.into_iter().chain(self.open)
    }
}

/// The statements in some text.
pub fn split(text: &str) -> Statements<'_> {
    let (mut ended, mut start, mut has_code) = (Vec::new(), 0, false);
    for token in tokens(text) {
        if token.text != ";" {
            has_code = true;
            continue;
        }
        ended.extend(std::mem::take(&mut has_code).then(|| text[start..token.start].trim()));
        start = token.start + 1;
    }
    Statements { ended, open: has_code.then(|| text[start..].trim()) }
}

/// The tokens of some text, whatever is in it.
pub fn tokens(text: &str) -> impl Iterator<Item = Token<'_>> {
    let mut at = 0;
    std::iter::from_fn(move || {
        while at < text.len() {
            let (start, (lexeme, length)) = (at, first(&text.as_bytes()[at..]));
            at += length;
            if let Some(lexeme) = lexeme {
                return Some(Token { lexeme, start, text: &text[start..at] });
            }
        }
        None
    })
}

/// The token, space or comment at the start, and its length.
fn first(rest: &[u8]) -> (Option<Lexeme>, usize) {
    let run = |from: usize, goes_on: fn(u8) -> bool| from + rest[from..].iter().take_while(|it| goes_on(**it)).count();
    let closed = |lexeme, length: Option<usize>| length.map_or((Some(Lexeme::Other), rest.len()), |it| (lexeme, it));
    match rest {
        [b'-', b'-', ..] => (None, run(2, |byte| !matches!(byte, b'\n' | b'\r'))),
        [b'/', b'*', ..] => closed(None, comment(rest)),
        [b'\'', ..] => closed(Some(Lexeme::Text), quoted(rest, false)),
        [b'"', ..] => closed(Some(Lexeme::Other), quoted(rest, false)),
        [b'e' | b'E', b'\'', ..] => closed(Some(Lexeme::Other), quoted(&rest[1..], true).map(|length| length + 1)),
        [b'$', b'0'..=b'9', ..] => (Some(Lexeme::Other), run(1, is_in_word)),
        [b'$', ..] if rest.get(run(1, is_in_word)) == Some(&b'$') => {
            let (tag, body) = rest.split_at(run(1, is_in_word) + 1);
            closed(Some(Lexeme::Other), body.windows(tag.len()).position(|it| it == tag).map(|at| at + 2 * tag.len()))
        }
        [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => {
            let end = run(1, |byte| is_in_word(byte) || byte == b'.');
            let has_sign = matches!(rest[end - 1..], [b'e' | b'E', b'+' | b'-', b'0'..=b'9', ..]);
            (Some(Lexeme::Number), if has_sign { run(end + 1, is_in_word) } else { end })
        }
        [byte, ..] if is_in_word(*byte) => (Some(Lexeme::Word), run(1, |byte| is_in_word(byte) || byte == b'$')),
        [byte, ..] if byte.is_ascii_whitespace() => (None, 1),
        _ => (Some(Lexeme::Symbol), 1),
    }
}

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || !byte.is_ascii()
}

/// The length up to the quote that closes the first. A doubled one does not.
fn quoted(rest: &[u8], has_escapes: bool) -> Option<usize> {
    let mut at = 1;
    loop {
        at += match *rest.get(at)? {
            b'\\' if has_escapes => 2,
            byte if byte != rest[0] => 1,
            _ if rest.get(at + 1) == Some(&rest[0]) => 2,
            _ => return Some(at + 1),
        };
    }
}

/// The length of a comment, with those within it.
fn comment(rest: &[u8]) -> Option<usize> {
    let (mut at, mut depth) = (2, 1usize);
    while depth > 0 {
        (at, depth) = match rest.get(at..at + 2)? {
            b"/*" => (at + 2, depth + 1),
            b"*/" => (at + 2, depth - 1),
            _ => (at + 1, depth),
        };
    }
    Some(at)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bare_semicolon_ends_a_statement() {
        let text = "select 'a;''b', \"é;\", E'\\';', $x$;$$;$x$; ; -- no; more\nselect /* ; /* */ ; */ $1;\n-- done;";
        let ended = vec!["select 'a;''b', \"é;\", E'\\';', $x$;$$;$x$", "-- no; more\nselect /* ; /* */ ; */ $1"];
        assert_eq!(split(text), Statements { ended, open: None });
    }

    #[test]
    fn an_unclosed_quote_or_comment_leaves_it_open() {
        for text in ["select 1", "select ';", "/* select 1;", "select $$;", "select e'\\';"] {
            assert_eq!(split(text), Statements { ended: Vec::new(), open: Some(text) });
        }
    }

    #[test]
    fn the_tokens_of_any_text_lie_in_order_within_it() {
        let mut random = fastrand::Rng::with_seed(1);
        let letters: Vec<char> = "'\"$\\eE1.-+/*; \né_".chars().collect();
        for _ in 0..20_000 {
            let text: String = (0..random.usize(..12)).map(|_| *random.choice(&letters).unwrap()).collect();
            tokens(&text).fold(0, |end, token| {
                assert!(token.start >= end && !token.text.is_empty(), "{text:?}");
                token.start + token.text.len()
            });
        }
    }
}
