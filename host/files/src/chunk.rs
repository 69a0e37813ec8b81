//! What every reader yields: some rows, as columns, with the lines that they came from.

use wasmgrid_record::{Batch, Column, Type};

use crate::faults::Faults;

/// A chunk ends at this many cells, or once it holds [`CHUNK_BYTES`] of text.
pub const CHUNK_CELLS: usize = 48 << 10;
pub const CHUNK_BYTES: usize = 1 << 20;

/// Some rows of an input. A reader yields at least one chunk, and stops after a fault that it cannot read past.
#[derive(Debug, Default)]
pub struct Chunk {
    /// The columns of `rows`. JSON may add to them from one chunk to the next.
    pub fields: Vec<Field>,
    pub rows: Rows,
    /// The rows that were left out, and why.
    pub faults: Faults,
    /// Whether a number such as `1.234` is taken at face value when nothing speaks against it.
    pub expects_points: bool,
}

/// A column of an input.
#[derive(Clone, Debug)]
pub struct Field {
    /// Empty if the header has no name for it.
    pub name: String,
    /// The line that first named it.
    pub line: u64,
    pub kind: Kind,
}

/// What an input says about a column's type.
#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    /// Nothing: the cells are text, still to be read.
    Csv,
    /// The cells are text, still to be read, and so far some were written as numbers, or as strings.
    Json { numbers: bool, strings: bool },
    /// The cells are of this type.
    Typed(Type),
    /// The cells are of this type, which no cache can hold. They are given as nulls.
    #[cfg(feature = "parquet")]
    Unsupported(String),
}

/// Rows, and where each began.
#[derive(Clone, Debug, Default, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Rows {
    pub batch: Batch,
    pub lines: Lines,
}

/// The line of each row, kept as runs of consecutive lines.
#[derive(Clone, Debug, Default, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Lines {
    /// The first row of each run, and its line.
    runs: Vec<(u32, u64)>,
    len: u32,
}

impl Chunk {
    /// A chunk with no rows yet.
    pub fn new(fields: Vec<Field>, expects_points: bool) -> Self {
        let types = fields.iter().map(|field| if let Kind::Typed(ty) = field.kind { ty } else { Type::Text });
        let rows = Rows { batch: Batch::new(types), lines: Lines::default() };
        Self { fields, rows, faults: Faults::default(), expects_points }
    }
}

impl Lines {
    /// `len` rows on consecutive lines.
    pub fn run(first: u64, len: usize) -> Self {
        Self { runs: vec![(0, first)], len: len as u32 }
    }

    #[inline]
    pub fn push(&mut self, line: u64) {
        if self.runs.last().is_none_or(|&(row, first)| first + u64::from(self.len - row) != line) {
            self.runs.push((self.len, line));
        }
        self.len += 1;
    }

    pub fn get(&self, row: usize) -> u64 {
        let (first_row, line) = self.runs[self.runs.partition_point(|&(first, _)| first as usize <= row) - 1];
        line + row as u64 - u64::from(first_row)
    }

    pub fn len(&self) -> usize {
        self.len as usize
    }
}

/// A column of nulls.
pub fn nulls(ty: Type, rows: usize) -> Column {
    let mut column = Column::with_capacity(ty, rows);
    (0..rows).for_each(|_| column.push_null());
    column
}

/// A name without its case, spaces and punctuation, so that a header's `Customer ID` can mean `customer_id`.
pub fn loose(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// Which of `names` is `name`: the one that differs in case at most, or else the only one that is loosely the same.
pub fn find_name<'a>(names: impl Iterator<Item = &'a str> + Clone, name: &str) -> Option<usize> {
    names.clone().position(|other| other.eq_ignore_ascii_case(name)).or_else(|| {
        let name = loose(name);
        let mut alike = names.enumerate().filter(|(_, other)| !name.is_empty() && loose(other) == name);
        alike.next().filter(|_| alike.next().is_none()).map(|(at, _)| at)
    })
}
