//! Finds the records in what a client sends to `COPY`, wherever its messages end, and the fields in a record.

use memchr::{memchr2, memchr3};
use wasmgrid_model::{Error, Result, SqlState};

use super::{ESCAPES, Format, Layout, SIGNATURE};
use crate::limits::MESSAGE_BYTES_MAX;
use crate::refused;
use crate::value::Bytes;

/// The input that has not been taken.
#[derive(Default)]
pub struct Records {
    buffer: Vec<u8>,
    start: usize,
    /// How far the next record has been searched for its end, and whether that is within quotes.
    searched: (usize, bool),
    has_begun: bool,
    /// Whether the data has said that it ends.
    has_ended: bool,
}

/// One field of a record.
pub struct Field<'a> {
    /// Without quotes and escapes. None is a binary null.
    pub bytes: Option<&'a [u8]>,
    pub is_quoted: bool,
    /// Whether it is spelt as null is.
    pub is_like_null: bool,
}

impl Records {
    pub fn add(&mut self, bytes: &[u8], layout: &Layout) -> Result<()> {
        self.buffer.drain(..std::mem::take(&mut self.start));
        if self.buffer.len() > MESSAGE_BYTES_MAX {
            return Err(bad(format!(
                "a row has over {} MiB; look for a quote that is not closed",
                MESSAGE_BYTES_MAX >> 20
            )));
        }
        if !self.has_ended || layout.format == Format::Binary {
            self.buffer.extend_from_slice(bytes);
        }
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.buffer.capacity()
    }

    /// The next whole record. With `is_all`, no more input will come.
    pub fn next(&mut self, layout: &Layout, is_all: bool) -> Result<Option<&[u8]>> {
        if layout.format == Format::Binary {
            return self.next_binary(is_all);
        }
        let rest = &self.buffer[self.start..];
        let end = match line_end(rest, &mut self.searched, layout) {
            _ if self.has_ended || rest.is_empty() => return Ok(None),
            Some(end) => end,
            None if is_all => rest.len(),
            None => return Ok(None),
        };
        (self.start, self.searched) = (self.buffer.len().min(self.start + end + 1), (0, false));
        let line = &rest[..end];
        let is_escaped = |before: &[u8]| before.iter().rev().take_while(|byte| **byte == b'\\').count() % 2 == 1;
        let line =
            line.strip_suffix(b"\r").filter(|it| layout.format == Format::Csv || !is_escaped(it)).unwrap_or(line);
        self.has_ended = line == b"\\.";
        Ok((!self.has_ended).then_some(line))
    }

    fn next_binary(&mut self, is_all: bool) -> Result<Option<&[u8]>> {
        if !self.has_begun {
            match self.buffer.first_chunk::<19>() {
                Some(head) if head[..11] == *SIGNATURE && head[11..13] == [0; 2] && head[15..] == [0; 4] => {}
                None if !is_all => return Ok(None),
                _ => return Err(bad("the data does not begin as PostgreSQL's binary format does")),
            }
            (self.start, self.has_begun) = (19, true);
        }
        if !self.has_ended && self.buffer[self.start..].starts_with(&[0xff; 2]) {
            (self.start, self.has_ended) = (self.start + 2, true);
        }
        let rest = &self.buffer[self.start..];
        let mut ahead = Bytes(rest);
        let count = ahead.take().map(u16::from_be_bytes).ok().filter(|_| !self.has_ended);
        if count.is_some_and(|count| usize::from(count) > wasmgrid_model::limits::COLUMNS_MAX) {
            return Err(bad("a row has more fields than the COPY has columns"));
        }
        if count.is_some_and(|count| (0..count).all(|_| ahead.cell().is_ok())) {
            self.start += rest.len() - ahead.0.len();
            return Ok(Some(&rest[2..rest.len() - ahead.0.len()]));
        }
        match !rest.is_empty() && (is_all || self.has_ended) {
            true => Err(bad("the data ends within a row, or goes on after its end")),
            false => Ok(None),
        }
    }
}

/// Where the first line ends that is not within quotes or after a backslash.
fn line_end(text: &[u8], (at, is_quoted): &mut (usize, bool), layout: &Layout) -> Option<usize> {
    let (quote, escape) = if layout.format == Format::Csv { (layout.quote, layout.escape) } else { (b'\n', b'\\') };
    loop {
        *at = memchr3(b'\n', quote, escape, &text[*at..]).map_or(text.len(), |found| *at + found);
        match *text.get(*at)? {
            b'\n' if !*is_quoted => return Some(*at),
            byte if byte == escape && escape != quote && (*is_quoted || layout.format == Format::Text) => {
                *at += text.get(*at + 1).map(|_| 2)?;
            }
            byte => (*at, *is_quoted) = (*at + 1, *is_quoted ^ (byte == quote)),
        }
    }
}

/// Takes the first field of a record, and leaves `None` if that was the last. It may use `plain` for the field's bytes.
#[inline]
pub fn field<'a: 'b, 'b>(record: &mut Option<&'a [u8]>, layout: &Layout, plain: &'b mut Vec<u8>) -> Result<Field<'b>> {
    let text = record.ok_or_else(|| bad("the row ends before this column"))?;
    if layout.format == Format::Binary {
        let mut rest = Bytes(text);
        let bytes = rest.cell()?;
        *record = Some(rest.0).filter(|rest| !rest.is_empty());
        return Ok(Field { bytes, is_quoted: false, is_like_null: false });
    }
    let special = if layout.format == Format::Csv { layout.quote } else { b'\\' };
    let stop = text.iter().position(|&byte| byte == layout.delimiter || byte == special || byte == b'\r');
    let is_plain = stop.is_none_or(|at| text[at] == layout.delimiter);
    plain.clear();
    let end = match layout.format {
        _ if is_plain => stop.unwrap_or(text.len()),
        Format::Csv => unquote(text, layout, plain)?,
        _ => escaped_end(text, layout.delimiter).inspect(|&end| unescape(&text[..end], None, plain))?,
    };
    *record = text.get(end + 1..);
    let bytes = if is_plain { &text[..end] } else { &plain[..] };
    let spelling = if layout.format == Format::Csv { bytes } else { &text[..end] };
    let (is_quoted, is_like_null) = (!is_plain && layout.format == Format::Csv, spelling == layout.null.as_bytes());
    Ok(Field { bytes: Some(bytes), is_quoted, is_like_null })
}

/// Adds the first field of some CSV to `out`, and gives its end.
fn unquote(text: &[u8], layout: &Layout, out: &mut Vec<u8>) -> Result<usize> {
    let (&Layout { delimiter, quote, escape, .. }, mut at) = (layout, 0);
    loop {
        match text.get(at) {
            None => return Ok(at),
            Some(&byte) if byte == delimiter => return Ok(at),
            Some(b'\r') => return Err(bad("a carriage return is outside quotes")),
            Some(&byte) if byte != quote => out.push(byte),
            Some(_) => loop {
                let run = memchr2(quote, escape, &text[at + 1..]).ok_or_else(|| bad("a quote is not closed"))?;
                out.extend_from_slice(&text[at + 1..][..run]);
                at += 1 + run;
                match text[at..] {
                    [first, next, ..] if first == escape && (next == quote || next == escape) => at += 1,
                    [first, ..] if first == quote => break,
                    _ => {}
                }
                out.push(text[at]);
            },
        }
        at += 1;
    }
}

/// The end of the first field of some text.
fn escaped_end(text: &[u8], delimiter: u8) -> Result<usize> {
    let mut at = 0;
    while at < text.len() && text[at] != delimiter {
        at += match text[at..] {
            [b'\r', ..] => return Err(bad("a value has a carriage return; write it as \\r")),
            [b'\\', b'.', ..] => return Err(bad("\\. ends the data, and must have a line to itself")),
            [b'\\', _, ..] => 2,
            _ => 1,
        };
    }
    Ok(at)
}

/// Adds text to `out`, with what each backslash stands for, and each `doubled` character once.
pub fn unescape(mut text: &[u8], doubled: Option<u8>, out: &mut Vec<u8>) {
    // The value of the digits that come first, and what follows them.
    fn number(text: &[u8], radix: u32, most: usize) -> (u8, &[u8]) {
        let digits = text.iter().take(most).map_while(|&byte| char::from(byte).to_digit(radix));
        let (value, count) = digits.fold((0, 0), |(value, count), digit| (value * radix + digit, count + 1));
        (value as u8, &text[count..])
    }
    loop {
        let byte;
        (byte, text) = match text {
            [] | [b'\\'] => return,
            [b'\\', b'0'..=b'7', ..] => number(&text[1..], 8, 3),
            [b'\\', b'x', digit, ..] if digit.is_ascii_hexdigit() => number(&text[2..], 16, 2),
            [b'\\', letter, rest @ ..] => (ESCAPES.iter().find(|it| it.0 == *letter).map_or(*letter, |it| it.1), rest),
            [byte, _, rest @ ..] if doubled == Some(*byte) => (*byte, rest),
            [byte, rest @ ..] => (*byte, rest),
        };
        out.push(byte);
    }
}

#[cold]
pub fn bad(message: impl Into<String>) -> Error {
    refused(SqlState::BAD_COPY_FILE_FORMAT, message)
}
