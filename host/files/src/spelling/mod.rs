//! How people spell numbers, dates and booleans, and which of two readings a column means.

pub mod moment;
pub mod number;

/// One of the two ways in which `1,234` or `03/04/2024` can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// A decimal point, or the day first.
    First,
    /// A decimal comma, or the month first.
    Second,
}

/// What the cells of one column have shown of their side so far.
#[derive(Clone, Debug, Default)]
pub struct Evidence {
    pub side: Option<Side>,
    /// The line and text of the cell that settled it, unless a flag did.
    pub witness: Option<(u64, String)>,
    /// A cell that reads both ways, met before it was settled and taken for [`Side::First`] meanwhile.
    pub doubt: Option<(u64, String)>,
}

/// Why a cell was not read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Misread {
    /// It reads neither way.
    Unreadable,
    /// It reads only the way that the column does not.
    OtherSide,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::First, Self::Second];

    fn other(self) -> Self {
        if self == Self::First { Self::Second } else { Self::First }
    }
}

impl Evidence {
    /// Reads a cell on the column's side, and learns from it if that is still open.
    #[inline]
    pub fn read<T: PartialEq>(
        &mut self,
        text: &str,
        line: impl Fn() -> u64,
        read: impl Fn(&str, Side) -> Option<T>,
    ) -> Result<T, Misread> {
        if let Some(side) = self.side {
            let misread = || read(text, side.other()).map_or(Misread::Unreadable, |_| Misread::OtherSide);
            return read(text, side).ok_or_else(misread);
        }
        let (side, value) = match (read(text, Side::First), read(text, Side::Second)) {
            (None, None) => return Err(Misread::Unreadable),
            (Some(value), None) => (Side::First, value),
            (None, Some(value)) => (Side::Second, value),
            (Some(first), Some(second)) => {
                // `1,234` is never taken at face value, as `1.234` may be, so it is the doubt to keep.
                let graver = |(_, kept): &(u64, String)| text.contains(',') && !kept.contains(',');
                if first != second && self.doubt.as_ref().is_none_or(graver) {
                    self.doubt = Some((line(), text.to_owned()));
                }
                return Ok(first);
            }
        };
        (self.side, self.witness) = (Some(side), Some((line(), text.to_owned())));
        Ok(value)
    }
}

/// Whether programs write this for a value that is missing.
pub fn may_mean_null(text: &str) -> bool {
    ["null", "na", "n/a", "#n/a", "nan", "none", "\\n", "-"].iter().any(|word| word.eq_ignore_ascii_case(text))
}

/// Reads a boolean.
pub fn boolean(text: &str) -> Option<bool> {
    let among = |words: [&str; 6]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    match (among(["true", "t", "yes", "y", "on", "1"]), among(["false", "f", "no", "n", "off", "0"])) {
        (false, false) => None,
        (value, _) => Some(value),
    }
}
