//! Writes rows in a format of `COPY`.

use wasmgrid_model::Result;

use super::{ESCAPES, Format, Layout, SIGNATURE, chosen};
use crate::value::{Cell, Style};

pub struct Writer {
    layout: Layout,
    /// Whether the binary format has yet to begin, which clients expect in the message of its first row.
    lacks_signature: bool,
    always_quoted: Vec<bool>,
    /// The bytes that a cell cannot have as they are.
    is_special: [bool; 256],
}

impl Writer {
    pub fn new(layout: Layout, names: &[&str]) -> Result<Self> {
        let is_special = std::array::from_fn(|byte| match (layout.format, byte as u8) {
            (Format::Csv, byte) => [layout.delimiter, layout.quote, b'\n', b'\r'].contains(&byte),
            (_, byte) => [layout.delimiter, b'\\'].contains(&byte) || ESCAPES.iter().any(|(_, it)| *it == byte),
        });
        let lacks_signature = layout.format == Format::Binary;
        Ok(Self { lacks_signature, always_quoted: chosen(&layout.always_quoted, names)?, layout, is_special })
    }

    /// The line before the rows, which may be nothing.
    pub fn header(&self, names: &[&str]) -> Vec<u8> {
        let mut out = Vec::new();
        for (at, name) in names.iter().enumerate().filter(|_| self.layout.has_header) {
            let start = out.len();
            out.extend_from_slice(name.as_bytes());
            self.protect(&mut out, start, false);
            out.push(if at + 1 < names.len() { self.layout.delimiter } else { b'\n' });
        }
        out
    }

    /// What comes after them, which may be nothing.
    pub fn trailer(&mut self) -> Vec<u8> {
        let mut out = Vec::new();
        if self.layout.format == Format::Binary {
            self.begin_tuple(&mut out, -1);
        }
        out
    }

    pub fn row<'a>(
        &mut self,
        out: &mut Vec<u8>,
        styles: &[Style],
        cells: impl Iterator<Item = Cell<'a>>,
    ) -> Result<()> {
        if self.layout.format == Format::Binary {
            self.begin_tuple(out, styles.len() as i16);
            return styles.iter().zip(cells).try_for_each(|(style, cell)| style.write_sized(out, cell));
        }
        for (at, (style, cell)) in styles.iter().zip(cells).enumerate() {
            let start = out.len();
            if let Cell::Null = cell {
                out.extend_from_slice(self.layout.null.as_bytes());
            } else {
                style.write(out, cell)?;
                self.protect(out, start, self.always_quoted[at]);
            }
            out.push(if at + 1 < styles.len() { self.layout.delimiter } else { b'\n' });
        }
        Ok(())
    }

    fn begin_tuple(&mut self, out: &mut Vec<u8>, fields: i16) {
        if std::mem::take(&mut self.lacks_signature) {
            out.extend(SIGNATURE.iter().chain(&[0; 8]));
        }
        out.extend_from_slice(&fields.to_be_bytes());
    }

    /// Quotes or escapes what has been written from `start` on, if it needs that.
    #[inline]
    fn protect(&self, out: &mut Vec<u8>, start: usize, must_quote: bool) {
        let (Layout { format, quote, escape, null, .. }, text) = (&self.layout, &out[start..]);
        let is_mistakable = || must_quote || text == null.as_bytes() || text == b"\\." && self.always_quoted.len() == 1;
        if !(text.iter().any(|&byte| self.is_special[usize::from(byte)]) || *format == Format::Csv && is_mistakable()) {
            return;
        }
        let (text, around) = (out.split_off(start), (*format == Format::Csv).then_some(*quote));
        out.extend(around);
        for byte in text {
            match format {
                Format::Csv if byte == *quote || byte == *escape => out.extend([*escape, byte]),
                Format::Text if self.is_special[usize::from(byte)] => {
                    out.extend([b'\\', ESCAPES.iter().find(|(_, it)| *it == byte).map_or(byte, |(letter, _)| *letter)]);
                }
                _ => out.push(byte),
            }
        }
        out.extend(around);
    }
}
