//! Columns as `--columns` takes them, and `cache describe` shows them.

use std::fmt;

use wasmgrid_record::{Type, Value};

use crate::{ColumnDef, ColumnDefault, Declared, Error, Result, SqlState};

/// The words that end a type.
const CLAUSES: [&str; 4] = ["not", "null", "default", "generated"];

impl ColumnDef {
    /// Reads a list such as `id serial, "unit price" decimal(12,2) not null default 0`.
    pub fn parse_list(text: &str) -> Result<Vec<Self>> {
        split(text, |c| c == ',').into_iter().map(Self::parse).collect()
    }

    /// A column of the type with this name: one of ours, or else PostgreSQL's. So `int` has 64 bits, and `timestamp`
    /// is an instant. It may be null, unless it is a `serial`.
    pub fn of_type_named(name: impl Into<String>, ty: &str) -> Result<Self> {
        let name = name.into();
        let plain = ty.split_whitespace().collect::<String>().to_ascii_lowercase();
        let (base, sizes) =
            plain.split_once('(').map_or((&*plain, None), |(base, rest)| (base, rest.strip_suffix(')')));
        let (held, declared) = (|ty| Self::new(&*name, ty), |declared| Self::declared_as(&*name, declared));
        let default = Some(ColumnDefault::Identity { always: false, serial: true, start: 1 });
        let serial = |column: Self| Self { nullable: false, default, ..column };
        Ok(match (base, sizes) {
            _ if sizes.is_none() && base != plain => held(ty.parse()?),
            ("boolean", None) => held(Type::Bool),
            ("smallint" | "int2", None) => declared(Declared::Smallint),
            ("integer" | "int4", None) => declared(Declared::Integer),
            ("bigint" | "int8", None) => held(Type::Int),
            ("smallserial" | "serial2", None) => serial(declared(Declared::Smallint)),
            ("serial" | "serial4", None) => serial(declared(Declared::Integer)),
            ("bigserial" | "serial8", None) => serial(held(Type::Int)),
            ("real" | "float4", None) => declared(Declared::Real),
            ("doubleprecision" | "float8", None) => held(Type::Float),
            ("numeric" | "decimal", None) => declared(Declared::Numeric),
            ("numeric" | "decimal", Some(sizes)) => {
                held(format!("decimal({sizes}{})", if sizes.contains(',') { "" } else { ",0" }).parse()?)
            }
            ("varchar" | "charactervarying", length) => {
                declared(Declared::Varchar(length.map(|length| length.parse().unwrap_or(0))))
            }
            ("char" | "character" | "bpchar", _) => {
                let message = format!("{ty} pads its text with spaces, and is not supported; use varchar or text");
                return Err(Error::refused(message).with_state(SqlState::FEATURE_NOT_SUPPORTED));
            }
            ("bytea", None) => held(Type::Bytes),
            ("timestamptz" | "timestampwithtimezone", None) => held(Type::Timestamp),
            ("timestampwithouttimezone", None) => declared(Declared::Timestamp),
            _ => held(ty.parse()?),
        })
    }

    fn parse(item: &str) -> Result<Self> {
        let words = split(item, char::is_whitespace);
        let (name, words) = match &words[..] {
            [name, words @ ..] if !words.is_empty() => (unquote(name, '"').unwrap_or_else(|| (*name).into()), words),
            _ => {
                return Err(Error::refused(format!(
                    "{item:?} is not a column; write a name and a type, such as `id int` or `\"unit price\" decimal(12,2)`"
                )));
            }
        };
        let is_clause = |word: &&str| CLAUSES.iter().any(|clause| word.eq_ignore_ascii_case(clause));
        let (ty, clauses) = words.split_at(words.iter().position(is_clause).unwrap_or(words.len()));
        let column = Self::of_type_named(&*name, &ty.join(" ")).and_then(|column| column.with_clauses(clauses));
        column.map_err(|error| error.context(format_args!("column {name:?}")))
    }

    fn with_clauses(mut self, mut words: &[&str]) -> Result<Self> {
        while !words.is_empty() {
            let lower: Vec<String> = words.iter().take(5).map(|word| word.to_ascii_lowercase()).collect();
            let identity = |always| Some(ColumnDefault::Identity { always, serial: false, start: 1 });
            let (count, default) = match lower.iter().map(String::as_str).collect::<Vec<_>>()[..] {
                ["null", ..] => (1, None),
                ["not", "null", ..] => {
                    self.nullable = false;
                    (2, None)
                }
                ["default", "null", ..] => (2, None),
                ["default", "now()" | "current_timestamp", ..] => (2, Some(ColumnDefault::Now)),
                ["default", "current_date", ..] => (2, Some(ColumnDefault::Today)),
                ["default", "gen_random_uuid()", ..] => (2, Some(ColumnDefault::RandomUuid)),
                ["default", _, ..] => (2, Some(self.constant(words[1])?)),
                ["generated", "always", "as", "identity", ..] => (4, identity(true)),
                ["generated", "by", "default", "as", "identity"] => (5, identity(false)),
                _ => {
                    return Err(Error::refused(format!(
                        "{:?} cannot follow a type; write `not null`, `default VALUE` or `generated by default as identity`",
                        words.join(" ")
                    )));
                }
            };
            if default.is_some() && self.default.is_some() {
                return Err(Error::refused("it has two defaults; leave one out"));
            }
            (self.default, words) = (default.or(self.default), &words[count..]);
        }
        self.nullable &= !self.is_identity();
        Ok(self)
    }

    fn constant(&self, word: &str) -> Result<ColumnDefault> {
        let text = unquote(word, '\'');
        if text.is_none() && self.ty == Type::Text {
            return Err(Error::refused(format!("the default {word} is not supported; put text in single quotes")));
        }
        Ok(ColumnDefault::Constant(Value::parse(self.ty, text.as_deref().unwrap_or(word))?.to_string()))
    }
}

impl fmt::Display for ColumnDef {
    /// Writes what [`ColumnDef::parse_list`] reads.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.name.chars().all(|c| c.is_alphanumeric() || c == '_') {
            write!(f, "{} ", self.name)?;
        } else {
            write!(f, "\"{}\" ", self.name.replace('"', "\"\""))?;
        }
        match (self.declared, &self.default) {
            (Some(Declared::Smallint), Some(ColumnDefault::Identity { serial: true, .. })) => {
                f.write_str("smallserial")
            }
            (Some(_), Some(ColumnDefault::Identity { serial: true, .. })) => f.write_str("serial"),
            (None, Some(ColumnDefault::Identity { serial: true, .. })) => f.write_str("bigserial"),
            (Some(_), _) => f.write_str(&self.sql_type().replace("character varying", "varchar")),
            (None, _) => self.ty.fmt(f),
        }?;
        f.write_str(if self.nullable { "" } else { " not null" })?;
        match &self.default {
            None | Some(ColumnDefault::Identity { serial: true, .. }) => Ok(()),
            Some(ColumnDefault::Constant(text)) if self.ty == Type::Text => {
                write!(f, " default '{}'", text.replace('\'', "''"))
            }
            Some(ColumnDefault::Constant(text)) => write!(f, " default {text}"),
            Some(ColumnDefault::Now) => f.write_str(" default now()"),
            Some(ColumnDefault::Today) => f.write_str(" default current_date"),
            Some(ColumnDefault::RandomUuid) => f.write_str(" default gen_random_uuid()"),
            Some(ColumnDefault::Identity { always: true, .. }) => f.write_str(" generated always as identity"),
            Some(ColumnDefault::Identity { .. }) => f.write_str(" generated by default as identity"),
        }
    }
}

/// The pieces between the separators that are outside quotes and parentheses, trimmed, without the empty ones.
fn split(text: &str, separates: fn(char) -> bool) -> Vec<&str> {
    let (mut depth, mut quote, mut before) = (0i64, None, ' ');
    let pieces = text.split(|c| {
        match (c, quote) {
            // An apostrophe within a name opens nothing.
            ('\'', None) if before != '\'' && !before.is_whitespace() => {}
            ('"' | '\'', None) => quote = Some(c),
            (_, Some(open)) if c == open => quote = None,
            ('(', None) => depth += 1,
            (')', None) => depth -= 1,
            _ => {}
        }
        before = c;
        depth == 0 && quote.is_none() && separates(c)
    });
    pieces.map(str::trim).filter(|piece| !piece.is_empty()).collect()
}

fn unquote(word: &str, quote: char) -> Option<String> {
    Some(word.strip_prefix(quote)?.strip_suffix(quote)?.replace(&format!("{quote}{quote}"), &quote.to_string()))
}
