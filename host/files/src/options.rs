//! What a file cannot say for itself.

use std::str::FromStr;

use wasmgrid_model::Error;

use crate::spelling::Side;

/// How to read an input. The defaults guess nothing: a cell that reads two ways is refused.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The text's encoding, if it has no byte-order mark and is not UTF-8.
    pub encoding: Option<Encoding>,
    /// The character between cells, if not the header's.
    pub delimiter: Option<Delimiter>,
    /// Settles numbers such as `1,234`.
    pub decimal_separator: Option<DecimalSeparator>,
    /// Settles dates such as `03/04/2024`.
    pub date_order: Option<DateOrder>,
    /// Text that means null in a CSV file, as an empty cell does.
    pub null: Option<String>,
    /// Whether to leave out the columns that the cache does not have.
    pub skip_unknown: bool,
}

/// An encoding of text, parsed from a name such as `windows-1252`.
#[derive(Clone, Copy, Debug)]
pub struct Encoding(pub(crate) &'static encoding_rs::Encoding);

/// The character between cells, parsed from itself or from `tab`.
#[derive(Clone, Copy, Debug)]
pub struct Delimiter(pub(crate) u8);

/// The mark before a number's fraction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DecimalSeparator {
    /// `1,234.5`
    Point,
    /// `1.234,5`
    Comma,
}

/// The order of a date whose year comes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DateOrder {
    /// `25/03/2024`
    DayFirst,
    /// `03/25/2024`
    MonthFirst,
}

impl Options {
    pub(crate) fn number_side(&self) -> Option<Side> {
        self.decimal_separator.map(|mark| if mark == DecimalSeparator::Point { Side::First } else { Side::Second })
    }

    pub(crate) fn date_side(&self) -> Option<Side> {
        self.date_order.map(|order| if order == DateOrder::DayFirst { Side::First } else { Side::Second })
    }
}

impl FromStr for Encoding {
    type Err = Error;

    fn from_str(label: &str) -> Result<Self, Error> {
        let advice = "use a name such as utf-8, utf-16le, windows-1252, iso-8859-2, shift_jis or gbk";
        let known = encoding_rs::Encoding::for_label_no_replacement(label.as_bytes());
        known.map(Self).ok_or_else(|| Error::refused(advice))
    }
}

impl FromStr for Delimiter {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.as_bytes() {
            b"tab" | b"\\t" => Ok(Self(b'\t')),
            &[byte] if !b"\"\r\n".contains(&byte) => Ok(Self(byte)),
            _ => Err(Error::refused("use `tab`, or one ASCII character that is not a quote or a line break")),
        }
    }
}
