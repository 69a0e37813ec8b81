//! Splits delimited text into rows, and notes what csv-core lets pass: which cells were quoted, and how well.

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

use super::text::{Text, line_breaks};

/// Reads one row at a time.
pub struct Splitter {
    pub text: Text,
    reader: Reader,
    /// Whether spaces after a delimiter are layout, and no part of the cell.
    pub padded: bool,
    /// The cells, end to end, and room for more.
    data: Vec<u8>,
    /// Where each cell ends, and whether it was quoted.
    ends: Vec<(usize, bool)>,
    line: u64,
    badly_quoted: Option<usize>,
}

/// The row that was read last.
pub struct SplitRow<'a> {
    data: &'a str,
    ends: &'a [(usize, bool)],
    /// The line on which it starts.
    pub line: u64,
    /// The first cell that goes on after its closing quote.
    pub badly_quoted: Option<usize>,
}

/// One cell of a row.
#[derive(Clone, Copy)]
pub struct SplitCell<'a> {
    pub text: &'a str,
    pub quoted: bool,
}

/// No cache has this many columns, so a longer row is only ever counted as ragged.
const CELLS_MAX: usize = 1 << 16;

impl Splitter {
    pub fn new(text: Text, delimiter: u8) -> Self {
        let reader = ReaderBuilder::new().delimiter(delimiter).build();
        let mut splitter =
            Self { text, reader, padded: false, data: Vec::new(), ends: Vec::new(), line: 0, badly_quoted: None };
        splitter.restart();
        splitter
    }

    /// The next row, or a line and a cause if the rest of the text cannot be read.
    #[inline]
    pub fn next(&mut self) -> Result<Option<SplitRow<'_>>, (u64, String)> {
        while !self.split() {
            self.restart();
            // The text still starts with the break that ended the last row.
            if self.text.fill().map_err(|(line, cause)| (line.max(self.line), cause))? {
                continue;
            }
            if self.text.rest().bytes().all(|byte| matches!(byte, b'\r' | b'\n')) {
                return Ok(None);
            }
            let cell = self.ends.len() + 1;
            return Err((
                self.line,
                format!("the quote that opens cell {cell} is never closed; is the file truncated?"),
            ));
        }
        let data = &self.data[..self.ends.last().map_or(0, |&(end, _)| end)];
        let data = str::from_utf8(data).expect("text stays text when ASCII bytes are taken out");
        Ok(Some(SplitRow { data, ends: &self.ends, line: self.line, badly_quoted: self.badly_quoted }))
    }

    fn restart(&mut self) {
        self.reader.reset();
        // csv-core drops a byte-order mark from the first input that it sees, which here would be part of a cell.
        self.reader.read_field(b"\n", &mut [0]);
    }

    /// Splits off a row, unless the window ends first.
    #[inline]
    fn split(&mut self) -> bool {
        let text = self.text.rest();
        let bytes = text.as_bytes();
        let mut at = bytes.iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count();
        // The break that ended the last row is still here, so a CRLF is never counted in halves.
        let mut breaks = if at == 1 { 1 } else { line_breaks(text, at) };
        (self.line, self.badly_quoted) = (self.text.line + breaks, None);
        self.ends.clear();
        if self.data.len() < bytes.len() {
            self.data.resize(bytes.len(), 0);
        }
        let mut end = 0;
        loop {
            if self.padded && !self.ends.is_empty() {
                at += bytes[at..].iter().take_while(|&&byte| byte == b' ').count();
            }
            let Some(&first) = bytes.get(at) else { return false };
            let (result, read, written) = self.reader.read_field(&bytes[at..], &mut self.data[end..]);
            let ReadFieldResult::Field { record_end: row_end } = result else { return false };
            let (start, quoted) = (end, first == b'"');
            end += written;
            if quoted {
                breaks += line_breaks(&text[at..], read - 1);
                match unquoted_len(&bytes[at..at + read - 1], &self.data[start..end]) {
                    Some(len) => end = start + len,
                    None => self.badly_quoted = self.badly_quoted.or(Some(self.ends.len())),
                }
            }
            if self.ends.len() < CELLS_MAX {
                self.ends.push((end, quoted));
            }
            at += read;
            if row_end {
                self.text.advance(at - 1, breaks);
                return true;
            }
        }
    }
}

impl<'a> SplitRow<'a> {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn bytes(&self) -> usize {
        self.data.len()
    }

    #[inline]
    pub fn cells(&self) -> impl Iterator<Item = SplitCell<'a>> + use<'a> {
        let (data, mut start) = (self.data, 0);
        self.ends
            .iter()
            .map(move |&(end, quoted)| SplitCell { text: &data[std::mem::replace(&mut start, end)..end], quoted })
    }
}

/// The length of `cell` without the spaces after its closing quote, unless `raw` has anything else there.
///
/// A quote that is left open ends at the next one, rows later, and shows only as such a cell.
fn unquoted_len(raw: &[u8], cell: &[u8]) -> Option<usize> {
    let spaces = raw.iter().rev().take_while(|&&byte| byte == b' ').count();
    let quotes = memchr::memchr_iter(b'"', cell).count();
    (raw[..raw.len() - spaces].ends_with(b"\"") && raw.len() == cell.len() + quotes + 2).then(|| cell.len() - spaces)
}
