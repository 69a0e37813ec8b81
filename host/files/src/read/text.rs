//! Turns bytes into text, a window at a time, and counts its lines.

use std::io::{self, BufRead};

use encoding_rs::{Decoder, DecoderResult, Encoding};

/// The text of one row, which may be several times its cells' size once they are escaped.
pub const ROW_TEXT_BYTES_MAX: usize = 32 << 20;
const WINDOW_BYTES: usize = 256 << 10;

/// Text that is read as it is needed. It always ends with a line break.
pub struct Text {
    bytes: Box<dyn BufRead + Send>,
    decoder: Decoder,
    window: String,
    start: usize,
    /// The line on which [`Text::rest`] starts.
    pub line: u64,
    /// Why nothing follows the window, once that is so.
    end: Option<Result<(), String>>,
}

impl Text {
    /// A byte-order mark overrides `encoding`.
    pub fn new(bytes: Box<dyn BufRead + Send>, encoding: &'static Encoding) -> Self {
        Self { bytes, decoder: encoding.new_decoder(), window: String::new(), start: 0, line: 1, end: None }
    }

    /// What has been read and not yet consumed.
    #[inline]
    pub fn rest(&self) -> &str {
        &self.window[self.start..]
    }

    /// Passes over bytes whose line breaks the caller has counted.
    #[inline]
    pub fn advance(&mut self, bytes: usize, line_breaks: u64) {
        self.start += bytes;
        self.line += line_breaks;
    }

    /// Passes over bytes.
    pub fn consume(&mut self, bytes: usize) {
        self.advance(bytes, line_breaks(self.rest(), bytes));
    }

    /// Makes [`Text::rest`] longer, or says that there is no more. An error has a line and a cause.
    pub fn fill(&mut self) -> Result<bool, (u64, String)> {
        self.window.drain(..std::mem::take(&mut self.start));
        let before = self.window.len();
        if before > ROW_TEXT_BYTES_MAX {
            let limit = ROW_TEXT_BYTES_MAX >> 20;
            return Err((self.line, format!("the row runs past {limit} MiB; is a quote or bracket not closed?")));
        }
        // A long row is parsed again after each call, so the window doubles.
        let wanted = (before * 2).clamp(WINDOW_BYTES, ROW_TEXT_BYTES_MAX + 1);
        while self.end.is_none() && self.window.len() < wanted {
            self.end = self.decode().unwrap_or_else(|error| Some(Err(unreadable(&error))));
        }
        match &self.end {
            Some(Err(cause)) if self.window.len() == before => {
                Err((self.line + line_breaks(&self.window, before), cause.clone()))
            }
            _ => Ok(self.window.len() > before),
        }
    }

    fn decode(&mut self) -> io::Result<Option<Result<(), String>>> {
        let bytes = self.bytes.fill_buf()?;
        let last = bytes.is_empty();
        self.window.reserve(bytes.len() + 16);
        let (result, read) = self.decoder.decode_to_string_without_replacement(bytes, &mut self.window, last);
        self.bytes.consume(read);
        if let DecoderResult::Malformed(..) = result {
            let encoding = self.decoder.encoding().name();
            return Ok(Some(Err(format!(
                "the bytes here are not {encoding} text; name the file's encoding, as in --encoding windows-1252"
            ))));
        }
        if last {
            self.window.push('\n');
        }
        Ok(last.then_some(Ok(())))
    }
}

/// How many lines end in the first `len` bytes of `text`. A line ends at LF, CRLF or CR.
pub fn line_breaks(text: &str, len: usize) -> u64 {
    let bytes = text.as_bytes();
    let ends_line = |&at: &usize| bytes[at] == b'\n' || bytes.get(at + 1) != Some(&b'\n');
    memchr::memchr2_iter(b'\n', b'\r', &bytes[..len]).filter(ends_line).count() as u64
}

fn unreadable(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => "the compressed file is truncated here; copy or export it again".into(),
        _ => format!("the file cannot be read past here: {error}"),
    }
}
