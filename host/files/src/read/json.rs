//! Reads JSON Lines, and arrays of objects.

use std::borrow::Cow;
use std::fmt;

use foldhash::HashMap;
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use wasmgrid_model::limits::COLUMNS_MAX;
use wasmgrid_record::{Column, Type, ValueRef};

use super::text::Text;
use crate::chunk::{CHUNK_BYTES, CHUNK_CELLS, Chunk, Field, Kind, nulls};

/// How much of the text before a syntax error its message shows.
const NEAR_BYTES: usize = 20;

/// One object's members, in order, repeats included. Values are left as written, so no number passes through a float.
pub struct Members<'a>(pub Vec<(Str<'a>, &'a RawValue)>);

/// A string that is borrowed unless it has escapes.
#[derive(Deserialize)]
pub struct Str<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// The objects of a file.
pub struct Json {
    text: Text,
    columns: Columns,
    syntax: Syntax,
}

#[derive(Default)]
struct Columns {
    fields: Vec<Field>,
    positions: HashMap<String, usize>,
}

/// Where in the file's syntax the reader is, and so what may come next.
#[derive(Clone, Copy, PartialEq)]
enum Syntax {
    Top,
    ArrayStart,
    AfterItem,
    AfterComma,
    Done,
}

impl Json {
    pub fn new(text: Text) -> Self {
        Self { text, columns: Columns::default(), syntax: Syntax::Top }
    }

    fn fill(&mut self, chunk: &mut Chunk) -> Result<(), (u64, String)> {
        let mut bytes = 0;
        while bytes < CHUNK_BYTES && chunk.rows.lines.len() * self.columns.fields.len() < CHUNK_CELLS {
            if !self.find_object()? {
                break;
            }
            bytes += self.read_object(chunk)?;
        }
        Ok(())
    }

    /// Passes over what lies between objects.
    fn find_object(&mut self) -> Result<bool, (u64, String)> {
        loop {
            let rest = self.text.rest();
            let blank = rest.len() - rest.trim_start().len();
            let Some(next) = rest[blank..].chars().next() else {
                // The last CR stays, in case an LF follows.
                self.text.consume(blank - usize::from(rest.ends_with('\r')));
                if self.text.fill()? {
                    continue;
                }
                if std::mem::replace(&mut self.syntax, Syntax::Done) == Syntax::Top {
                    return Ok(false);
                }
                return Err((self.text.line - 1, "the array is never closed; is the file truncated?".into()));
            };
            self.text.consume(blank);
            self.syntax = match (self.syntax, next) {
                (Syntax::Top, '{') => return Ok(true),
                (Syntax::ArrayStart | Syntax::AfterComma, '{') => {
                    self.syntax = Syntax::AfterItem;
                    return Ok(true);
                }
                (Syntax::Top, '[') => Syntax::ArrayStart,
                (Syntax::AfterItem, ',') => Syntax::AfterComma,
                (Syntax::ArrayStart | Syntax::AfterItem, ']') => Syntax::Top,
                (syntax, _) => {
                    let wanted = if syntax == Syntax::AfterItem { "a comma or `]`" } else { "a JSON object" };
                    let found = ValueRef::Text(self.text.rest().lines().next().unwrap_or_default()).quoted();
                    return Err((self.text.line, format!("expected {wanted}, but found {found}")));
                }
            };
            self.text.consume(1);
        }
    }

    /// Adds an object to the chunk, and gives its length.
    fn read_object(&mut self, chunk: &mut Chunk) -> Result<usize, (u64, String)> {
        let line = self.text.line;
        loop {
            let mut stream = serde_json::Deserializer::from_str(self.text.rest()).into_iter::<Members<'_>>();
            let error = match stream.next().expect("an opening brace is there") {
                Ok(members) => {
                    let len = stream.byte_offset();
                    self.columns.add(&members, line, chunk)?;
                    self.text.consume(len);
                    return Ok(len);
                }
                Err(error) => error,
            };
            // A number that the window cuts short is a syntax error at its very end, not an early end.
            let last_line = error.line() > memchr::memchr_iter(b'\n', self.text.rest().as_bytes()).count();
            let at_end =
                last_line && self.text.rest().rsplit('\n').next().is_some_and(|end| error.column() >= end.len());
            if !error.is_eof() && !at_end {
                // serde_json's column 0 is the break that ends the line before.
                let lines_in = error.line().saturating_sub(1 + usize::from(error.column() == 0));
                let text = self.text.rest().split('\n').nth(lines_in).unwrap_or_default();
                let near = ValueRef::Text(&text[text.floor_char_boundary(error.column().saturating_sub(NEAR_BYTES))..]);
                let fault = format!("this is not valid JSON: {}, near {}", cause(&error), near.quoted());
                return Err((line + lines_in as u64, fault));
            }
            if !self.text.fill()? {
                return Err((line, "the object is never closed; is the file truncated?".into()));
            }
        }
    }
}

impl Iterator for Json {
    type Item = Chunk;

    fn next(&mut self) -> Option<Chunk> {
        if self.syntax == Syntax::Done {
            return None;
        }
        let mut chunk = Chunk::new(self.columns.fields.clone(), true);
        if let Err((line, cause)) = self.fill(&mut chunk) {
            chunk.rows.batch.truncate(chunk.rows.lines.len());
            chunk.faults.add(line, cause);
            self.syntax = Syntax::Done;
        }
        chunk.fields = self.columns.fields.clone();
        Some(chunk)
    }
}

impl Columns {
    /// Adds a row, with nulls for the fields that it lacks.
    fn add(&mut self, members: &Members<'_>, line: u64, chunk: &mut Chunk) -> Result<(), (u64, String)> {
        let (row, columns) = (chunk.rows.lines.len(), &mut chunk.rows.batch.columns);
        for (guess, (Str(name), value)) in members.0.iter().enumerate() {
            let at = self.position(name, guess, line)?;
            if at == columns.len() {
                columns.push(nulls(Type::Text, row));
            }
            if columns[at].len() > row {
                chunk.faults.add_cell(line, name, "the object has this field twice");
                continue;
            }
            if let Kind::Json { numbers, strings } = &mut self.fields[at].kind {
                *strings |= value.get().starts_with('"');
                *numbers |= value.get().starts_with(|c: char| c == '-' || c.is_ascii_digit());
            }
            let text = cell_text(value).unwrap_or_else(|cause| {
                chunk.faults.add_cell(line, name, cause);
                Some("".into())
            });
            let cell = text.as_deref().map_or(ValueRef::Null, ValueRef::Text);
            columns[at].push(cell).map_err(|error| (line, error.to_string()))?;
        }
        columns.iter_mut().filter(|column| column.len() == row).for_each(Column::push_null);
        chunk.rows.lines.push(line);
        Ok(())
    }

    fn position(&mut self, name: &str, guess: usize, line: u64) -> Result<usize, (u64, String)> {
        if self.fields.get(guess).is_some_and(|field| field.name == name) {
            return Ok(guess);
        }
        let folded = name.to_ascii_lowercase();
        if let Some(&at) = self.positions.get(&folded) {
            return Ok(at);
        }
        if self.fields.len() == COLUMNS_MAX {
            return Err((line, format!("the objects have more than {COLUMNS_MAX} different fields")));
        }
        self.positions.insert(folded, self.fields.len());
        self.fields.push(Field { name: name.into(), line, kind: Kind::Json { numbers: false, strings: false } });
        Ok(self.fields.len() - 1)
    }
}

/// A string's content, nothing for `null`, and anything else as it is written.
pub fn cell_text(value: &RawValue) -> Result<Option<Cow<'_, str>>, String> {
    match value.get() {
        "null" => Ok(None),
        raw if raw.starts_with('"') => {
            let string = serde_json::from_str::<Str<'_>>(raw);
            string.map(|string| Some(string.0)).map_err(|error| format!("the string is not valid: {}", cause(&error)))
        }
        raw => Ok(Some(raw.into())),
    }
}

/// serde_json's message without its position, which counts from the start of the object.
fn cause(error: &serde_json::Error) -> String {
    let message = error.to_string();
    message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause).to_owned()
}

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::with_capacity(16)))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            // One more than a cache can have is enough to refuse the object.
            if self.0.len() <= COLUMNS_MAX {
                self.0.push(member);
            }
        }
        Ok(self)
    }
}
