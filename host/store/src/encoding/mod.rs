//! A sealed column, encoded as suits its values. Any one cell can be read by itself.

pub(crate) mod bytes;
mod dictionary;
mod format;
mod ints;
mod text;

use std::borrow::Cow;
use std::cmp::Ordering;

use wasmgrid_record::{Column, Type, ValueRef, Values};

pub(crate) use self::dictionary::Dictionary;
use self::ints::Ints;
pub(crate) use self::ints::{GROUP, extremes};
use self::text::Text;
use crate::cell::{Cell, bit, spans};
use crate::cells::{Cells, Large, change_parts};
use crate::picks::Picks;

/// Floats are tried as decimals with up to this many digits after the point.
const POWERS_OF_TEN: [f64; 7] = [1.0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6];
/// Where no cell is longer than this, the size of some cells is told by the longest.
const NARROW_BYTES: usize = 64;

/// How much time an encoding may take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effort {
    /// The rows are likely to be encoded again soon.
    Hasty,
    Full,
}

pub(crate) struct Packed {
    pub ty: Type,
    /// As in a [`Column`].
    pub nulls: Box<[u8]>,
    /// The cells that are kept apart, by row. They are empty in `form`.
    pub large: Box<[(u32, Large)]>,
    form: Form,
    pub summary: Summary,
}

enum Form {
    /// Whatever has up to 64 bits, floats by their bits.
    Ints(Ints),
    /// Decimals that need more.
    Halves {
        low: Ints,
        high: Ints,
    },
    /// Floats that are exactly an integer over a power of ten.
    Scaled {
        ints: Ints,
        digits: u8,
    },
    Dictionary(Dictionary),
    Text(Text),
}

/// What is known of a column's cells without reading them.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Summary {
    /// The least and greatest [`Cell::rank`] of those that are not null, or of a dictionary's values.
    pub least: i128,
    pub most: i128,
    /// The text and bytes in all that are not large, and in the longest of them.
    pub data_bytes: usize,
    widest: usize,
}

impl Packed {
    pub fn new(cells: Cells, effort: Effort) -> Self {
        let Cells { column, large } = cells;
        let form = Form::choose(&column, effort);
        let summary = match &form {
            Form::Dictionary(dictionary) => {
                Summary::of_dictionary(dictionary, column.data_bytes(0..column.len()), &large)
            }
            _ => Summary::of(&column, &large),
        };
        let nulls = if column.has_nulls() { column.nulls().into() } else { Box::default() };
        Self { ty: column.ty(), nulls, large: large.into(), form, summary }
    }

    /// The memory that it takes, without the large cells themselves.
    pub fn heap_bytes(&self) -> usize {
        let form = match &self.form {
            Form::Ints(ints) | Form::Scaled { ints, .. } => ints.heap_bytes(),
            Form::Halves { low, high } => low.heap_bytes() + high.heap_bytes(),
            Form::Dictionary(dictionary) => dictionary.heap_bytes(),
            Form::Text(text) => text.heap_bytes(),
        };
        size_of::<Self>() + self.nulls.len() + size_of_val(&self.large[..]) + form
    }

    pub fn is_hasty(&self) -> bool {
        matches!(&self.form, Form::Text(text) if text.hasty)
    }

    pub fn dictionary(&self) -> Option<&Dictionary> {
        if let Form::Dictionary(dictionary) = &self.form { Some(dictionary) } else { None }
    }

    /// The cells as integers, if they compare as those do.
    #[inline]
    pub fn ints(&self) -> Option<&Ints> {
        match &self.form {
            Form::Ints(ints) if !matches!(self.ty, Type::Float) => Some(ints),
            _ => None,
        }
    }

    /// At least the text and bytes in the picked cells that are not large.
    pub fn data_bytes(&self, picks: &Picks<'_>) -> usize {
        match (&self.form, picks) {
            (Form::Text(text), Picks::Run(rows)) => text.data_bytes(rows.clone()),
            _ if self.summary.widest <= NARROW_BYTES => picks.len() * self.summary.widest,
            (Form::Text(text), _) => {
                let mut bytes = 0;
                picks.for_each_run(|rows| bytes += text.data_bytes(rows));
                bytes
            }
            (Form::Dictionary(dictionary), _) => dictionary.data_bytes(picks),
            _ => 0,
        }
    }

    /// Starts bringing a [`GROUP`] of cells into the processor's cache.
    #[inline]
    pub fn prefetch(&self, group: usize) {
        match &self.form {
            Form::Ints(ints) | Form::Scaled { ints, .. } | Form::Halves { low: ints, .. } => ints.prefetch(group),
            Form::Dictionary(dictionary) => dictionary.codes.prefetch(group),
            Form::Text(text) => text.prefetch(group),
        }
    }

    /// How a cell that is neither null nor large compares with another.
    #[inline]
    pub fn compare(&self, row: usize, other: Cell<'_>) -> Ordering {
        match (self.ints(), other) {
            (Some(ints), Cell::Number(other)) => i128::from(ints.get(row)).cmp(&other),
            _ => self.with_cell(row, |cell| cell.cmp(&other)),
        }
    }

    /// Calls `look` with a cell that is neither null nor large.
    #[inline]
    pub fn with_cell<T>(&self, row: usize, look: impl FnOnce(Cell<'_>) -> T) -> T {
        match &self.form {
            Form::Ints(ints) if self.ty == Type::Float => look(Cell::float(f64::from_bits(ints.get(row) as u64))),
            Form::Ints(ints) => look(Cell::Number(ints.get(row).into())),
            Form::Halves { low, high } => look(Cell::Number(join(low.get(row), high.get(row)))),
            Form::Scaled { ints, digits } => look(Cell::float(unscale(ints.get(row), *digits))),
            Form::Dictionary(Dictionary { values, codes }) => look(Cell::of(values, codes.get(row) as usize)),
            Form::Text(text) => text.with_cell(row, |bytes| look(Cell::Bytes(bytes))),
        }
    }

    /// Calls `look` with the value of a cell that is neither null nor large.
    #[inline]
    pub fn with_value<T>(&self, row: usize, look: impl FnOnce(ValueRef<'_>) -> T) -> T {
        match (&self.form, self.ty) {
            (Form::Ints(ints), Type::Float) => look(ValueRef::Float(f64::from_bits(ints.get(row) as u64))),
            (Form::Scaled { ints, digits }, _) => look(ValueRef::Float(unscale(ints.get(row), *digits))),
            (Form::Dictionary(Dictionary { values, codes }), _) => look(values.get(codes.get(row) as usize)),
            (Form::Ints(ints), Type::Int) => look(ValueRef::Int(ints.get(row))),
            (Form::Text(text), Type::Text) => {
                // SAFETY: as in `read_values`.
                text.with_cell(row, |cell| look(ValueRef::Text(unsafe { str::from_utf8_unchecked(cell) })))
            }
            _ => self.with_cell(row, |cell| look(cell.value(self.ty))),
        }
    }

    /// Appends the picked cells to a column of its type. The large ones are empty.
    pub fn read(&self, picks: &Picks<'_>, out: &mut Column) {
        assert!(out.ty() == self.ty, "columns of different types");
        let first = out.len();
        change_parts(out, |values, nulls| {
            self.read_values(picks, values);
            if self.nulls.is_empty() {
                return;
            }
            for (at, _) in (first..).zip(picks.iter()).filter(|&(_, row)| bit(&self.nulls, row)) {
                nulls.resize(nulls.len().max(at / 8 + 1), 0);
                nulls[at / 8] |= 1 << (at % 8);
                clear(values, at);
            }
        });
    }

    fn read_values(&self, picks: &Picks<'_>, out: &mut Values) {
        match (&self.form, out) {
            (Form::Ints(ints), Values::I64(out)) => ints.read(picks, out, |int| int),
            (Form::Ints(ints), Values::I32(out)) => ints.read(picks, out, |int| int as i32),
            (Form::Ints(ints), Values::Bool(out)) => ints.read(picks, out, |int| int != 0),
            (Form::Ints(ints), Values::I128(out)) => ints.read(picks, out, i128::from),
            (Form::Ints(ints), Values::F64(out)) => ints.read(picks, out, |int| f64::from_bits(int as u64)),
            (Form::Scaled { ints, digits }, Values::F64(out)) => ints.read(picks, out, |int| unscale(int, *digits)),
            (Form::Halves { low, high }, Values::I128(out)) => {
                out.extend(picks.iter().map(|row| join(low.get(row), high.get(row))));
            }
            (_, Values::Bytes { offsets, data }) => self.read_text(picks, offsets, data),
            // SAFETY: whole cells are appended. Each came from a `String`, or was found to be UTF-8 when its bytes
            // were parsed. Checking them again would cost as much as decoding them.
            (_, Values::Text { offsets, data }) => self.read_text(picks, offsets, unsafe { data.as_mut_vec() }),
            (Form::Dictionary(dictionary), out) => dictionary.read_numbers(picks, out),
            _ => unreachable!("a column's form suits its type"),
        }
    }

    fn read_text(&self, picks: &Picks<'_>, offsets: &mut Vec<u32>, data: &mut Vec<u8>) {
        match &self.form {
            Form::Dictionary(dictionary) => dictionary.read_text(picks, self.summary.widest, offsets, data),
            Form::Text(text) => text.read(picks, offsets, data),
            _ => unreachable!("a column's form suits its type"),
        }
        assert!(data.len() <= i32::MAX as usize, "a column holds at most 2 GiB; split the rows into batches");
    }
}

impl Form {
    fn choose(column: &Column, effort: Effort) -> Self {
        let pack = |ints: Vec<i64>| Ints::new(&without_nulls(column, ints.into()));
        match column.values() {
            Values::Bool(cells) => Self::Ints(pack(cells.iter().map(|&cell| cell.into()).collect())),
            Values::I32(cells) => Self::Ints(pack(cells.iter().map(|&cell| cell.into()).collect())),
            Values::I64(cells) => {
                let ints = Ints::new(&without_nulls(column, cells.into()));
                let wide = effort == Effort::Full && ints.heap_bytes() > 3 * cells.len();
                match wide.then(|| Dictionary::new(column, |row| cells[row])).flatten() {
                    Some(dictionary) if dictionary.heap_bytes() * 2 < ints.heap_bytes() => Self::Dictionary(dictionary),
                    _ => Self::Ints(ints),
                }
            }
            Values::I128(cells) => {
                let low = pack(cells.iter().map(|&cell| cell as i64).collect());
                if cells.iter().all(|&cell| i64::try_from(cell).is_ok()) {
                    return Self::Ints(low);
                }
                Self::Halves { low, high: pack(cells.iter().map(|&cell| (cell >> 64) as i64).collect()) }
            }
            Values::F64(cells) => match (0..POWERS_OF_TEN.len() as u8).find_map(|digits| scale(cells, digits)) {
                Some((ints, digits)) => Self::Scaled { ints: pack(ints), digits },
                None => Self::Ints(pack(cells.iter().map(|cell| cell.to_bits() as i64).collect())),
            },
            Values::Text { .. } | Values::Bytes { .. } => {
                let (offsets, data) = spans(column).expect("the column has text or bytes");
                let cell = |row: usize| &data[offsets[row] as usize..offsets[row + 1] as usize];
                let dictionary = if offsets.windows(2).all(|ends| ends[1] - ends[0] < 16) {
                    Dictionary::new(column, |row| short_word(data, offsets[row] as usize, cell(row).len()))
                } else {
                    Dictionary::new(column, cell)
                };
                dictionary.map_or_else(|| Self::Text(Text::new(offsets, data, effort)), Self::Dictionary)
            }
        }
    }
}

impl Summary {
    fn of_dictionary(dictionary: &Dictionary, data_bytes: usize, large: &[(u32, Large)]) -> Self {
        Self { data_bytes, ..Self::of(&dictionary.values, large) }
    }

    fn of(column: &Column, large: &[(u32, Large)]) -> Self {
        let (least, most) = match column.values() {
            Values::I64(cells) if !column.has_nulls() => {
                let (least, most) = extremes(cells.iter().copied());
                (least.into(), most.into())
            }
            _ => (0..column.len())
                .filter(|&row| !column.is_null(row))
                .map(|row| Cell::of(column, row).rank())
                .chain(large.iter().map(|(_, large)| Cell::of(large.cell(), 0).rank()))
                .fold((i128::MAX, i128::MIN), |(least, most), rank| (least.min(rank), most.max(rank))),
        };
        let (offsets, data) = spans(column).unwrap_or_default();
        let widest = offsets.windows(2).map(|ends| ends[1] - ends[0]).max().unwrap_or(0) as usize;
        Self { least, most, data_bytes: data.len(), widest }
    }
}

/// Gives each null the value before it, since a zero could widen its block.
fn without_nulls<'a>(column: &Column, mut ints: Cow<'a, [i64]>) -> Cow<'a, [i64]> {
    if column.has_nulls() {
        let mut last = (0..ints.len()).find(|&row| !column.is_null(row)).map_or(0, |row| ints[row]);
        for (row, int) in ints.to_mut().iter_mut().enumerate() {
            last = if column.is_null(row) { last } else { *int };
            *int = last;
        }
    }
    ints
}

/// A cell of under 16 bytes and its length as one number, which hashes and compares faster than a slice.
#[inline]
fn short_word(data: &[u8], start: usize, len: usize) -> u128 {
    let word = data[start..].first_chunk().copied().unwrap_or_else(|| {
        let mut word = [0; 16];
        word[..len].copy_from_slice(&data[start..start + len]);
        word
    });
    u128::from_le_bytes(word) & ((1 << (8 * len)) - 1) | (len as u128) << 120
}

fn scale(floats: &[f64], digits: u8) -> Option<(Vec<i64>, u8)> {
    let exact = |&float: &f64| {
        let int = (float * POWERS_OF_TEN[usize::from(digits)] + 0.5f64.copysign(float)) as i64;
        (unscale(int, digits).to_bits() == float.to_bits()).then_some(int)
    };
    Some((floats.iter().map(exact).collect::<Option<_>>()?, digits))
}

#[inline]
fn unscale(int: i64, digits: u8) -> f64 {
    int as f64 / POWERS_OF_TEN[usize::from(digits)]
}

fn join(low: i64, high: i64) -> i128 {
    i128::from(high) << 64 | i128::from(low as u64)
}

/// A null number is zero.
#[inline]
fn clear(values: &mut Values, at: usize) {
    match values {
        Values::Bool(cells) => cells[at] = false,
        Values::I32(cells) => cells[at] = 0,
        Values::I64(cells) => cells[at] = 0,
        Values::I128(cells) => cells[at] = 0,
        Values::F64(cells) => cells[at] = 0.0,
        Values::Text { .. } | Values::Bytes { .. } => {}
    }
}
