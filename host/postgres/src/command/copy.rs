//! Reads a `COPY` statement.

use wasmgrid_model::{Error, Result, SqlState};

use super::tokens::{Token, Tokens};
use crate::copy::{Format, Layout};
use crate::limits::LIST_ITEMS_MAX;
use crate::unsupported;

#[derive(Clone, Debug, PartialEq)]
pub struct Copy {
    pub source: Source,
    pub layout: Layout,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// The client's rows, for these columns of a table or else all.
    Client { table: String, columns: Vec<String> },
    /// The rows of a query, for the client.
    Query(String),
}

/// The options, as far as they were given.
#[derive(Default)]
struct Options(Vec<(String, Vec<String>)>);

impl Copy {
    pub(super) fn parse(tokens: &mut Tokens<'_>) -> Result<Self> {
        let source = if tokens.eat_symbol(b'(') {
            let query = tokens.enclosed()?.to_owned();
            tokens.expect("to").map(|()| Source::Query(query))?
        } else {
            of_table(tokens)?
        };
        if !tokens.eat("stdin") && !tokens.eat("stdout") {
            if tokens.eat("program") || tokens.value().is_ok() {
                let message = "COPY cannot use a node's files or programs; use STDIN or STDOUT, as psql's \\copy does";
                return Err(Error::refused(message).with_state(SqlState::INSUFFICIENT_PRIVILEGE));
            }
            return Err(tokens.expected("STDIN or STDOUT"));
        }
        tokens.eat("with");
        let options = if tokens.eat_symbol(b'(') { Options::listed(tokens)? } else { Options::in_words(tokens)? };
        if tokens.eat("where") {
            return Err(unsupported("COPY … WHERE", "leave the rows out before sending them"));
        }
        let layout = options.layout(matches!(source, Source::Client { .. }))?;
        Ok(Self { source, layout })
    }
}

fn of_table(tokens: &mut Tokens<'_>) -> Result<Source> {
    let mut table = vec![tokens.name()?];
    if tokens.eat_symbol(b'.') {
        table.push(tokens.name()?);
    }
    let columns = if tokens.eat_symbol(b'(') { closed_list(tokens)? } else { Vec::new() };
    if tokens.eat("from") {
        return Ok(Source::Client { table: table.join(".").trim_start_matches("public.").into(), columns });
    }
    tokens.expect("to")?;
    let quoted = |names: &[String], between| {
        names.iter().map(|name| format!("\"{}\"", name.replace('"', "\"\""))).collect::<Vec<_>>().join(between)
    };
    let columns = if columns.is_empty() { "*".into() } else { quoted(&columns, ", ") };
    Ok(Source::Query(format!("select {columns} from {}", quoted(&table, "."))))
}

fn closed_list(tokens: &mut Tokens<'_>) -> Result<Vec<String>> {
    let names = tokens.list(Tokens::name)?;
    tokens.expect_symbol(b')').map(|()| names)
}

impl Options {
    fn listed(tokens: &mut Tokens<'_>) -> Result<Self> {
        let option = |tokens: &mut Tokens<'_>| {
            let name = tokens.name()?;
            let values = match tokens.peek() {
                Some(Token::Symbol(b',' | b')')) => Vec::new(),
                _ if tokens.eat_symbol(b'*') => vec!["*".into()],
                _ if tokens.eat_symbol(b'(') => closed_list(tokens)?,
                _ => vec![tokens.value()?],
            };
            Ok((name, values))
        };
        let options = tokens.list(option)?;
        tokens.expect_symbol(b')').map(|()| Self(options))
    }

    /// The older form, as in `CSV HEADER DELIMITER ';'`.
    fn in_words(tokens: &mut Tokens<'_>) -> Result<Self> {
        let mut options = Vec::new();
        while options.len() < LIST_ITEMS_MAX && tokens.peek().is_some() && !tokens.clone().eat("where") {
            let forced = ["force quote", "force not null", "force null"].into_iter().find(|words| tokens.eat(words));
            let name = forced.map_or_else(|| tokens.name(), |words| Ok(words.replace(' ', "_")))?;
            options.push(match &*name {
                "csv" | "binary" => ("format".into(), vec![name]),
                "header" | "freeze" => (name, Vec::new()),
                _ if forced.is_some() && tokens.eat_symbol(b'*') => (name, vec!["*".into()]),
                _ if forced.is_some() => (name, tokens.list(Tokens::name)?),
                _ => {
                    tokens.eat("as");
                    (name, vec![tokens.value()?])
                }
            });
        }
        Ok(Self(options))
    }

    fn layout(mut self, is_in: bool) -> Result<Layout> {
        let mut layout = Layout::new(match self.word("format").as_deref() {
            None | Some("text") => Format::Text,
            Some("csv") => Format::Csv,
            Some("binary") => Format::Binary,
            Some(other) => return Err(invalid(format!("COPY has no format `{other}`; use text, csv or binary"))),
        });
        // It only spares PostgreSQL a later vacuum.
        self.take("freeze");
        if self.word("encoding").is_some_and(|name| !crate::is_utf8(&name)) {
            return Err(unsupported("COPY in another ENCODING than UTF8", "convert the data first"));
        }
        if layout.format != Format::Binary {
            layout.delimiter = self.byte("delimiter")?.unwrap_or(layout.delimiter);
            layout.null = self.take("null").map_or(layout.null, |values| values.concat());
            (layout.has_header, layout.matches_header) = match self.word("header").as_deref() {
                None | Some("false" | "off" | "0") => (false, false),
                Some("" | "true" | "on" | "1") => (true, false),
                Some("match") if is_in => (true, true),
                Some(_) => return Err(invalid("COPY's HEADER is true, false or, with FROM, match".into())),
            };
        }
        if layout.format == Format::Csv {
            layout.quote = self.byte("quote")?.unwrap_or(layout.quote);
            layout.escape = self.byte("escape")?.unwrap_or(layout.quote);
            if is_in {
                layout.never_null = self.take("force_not_null").unwrap_or_default();
                layout.null_in_quotes = self.take("force_null").unwrap_or_default();
            } else {
                layout.always_quoted = self.take("force_quote").unwrap_or_default();
            }
        }
        if let Some((name, _)) = self.0.first() {
            let message = format!("COPY's option `{name}` is unknown, repeated, or not for this format and direction");
            return Err(Error::refused(message).with_state(SqlState::SYNTAX_ERROR));
        }
        match layout.is_ambiguous() {
            true => Err(invalid("COPY could not tell its DELIMITER, NULL, QUOTE and data apart; pick others".into())),
            false => Ok(layout),
        }
    }

    fn take(&mut self, name: &str) -> Option<Vec<String>> {
        self.0.iter().position(|(given, _)| given == name).map(|at| self.0.remove(at).1)
    }

    fn word(&mut self, name: &str) -> Option<String> {
        self.take(name).map(|values| values.concat().to_ascii_lowercase())
    }

    fn byte(&mut self, name: &str) -> Result<Option<u8>> {
        let only = |values: Vec<String>| match *values.concat().as_bytes() {
            [byte] if byte != b'\n' && byte != b'\r' => Ok(byte),
            _ => Err(invalid(format!("COPY's {name} must be one ASCII character, and not a line's end"))),
        };
        self.take(name).map(only).transpose()
    }
}

fn invalid(message: String) -> Error {
    Error::refused(message).with_state(SqlState::INVALID_PARAMETER_VALUE)
}
