//! Testing cells against one condition, where it can be without decoding them.

use std::ops::Range;

use memchr::memmem::Finder;
use wasmgrid_record::{Column, Values};

use crate::cell::{Cell, Owned, bit, spans};
use crate::cells::Stored;
use crate::encoding::Packed;
use crate::picks::Picks;

/// A [`Condition`](super::Condition), ready to be tested.
pub(super) struct Check {
    pub position: u16,
    pub kind: Kind,
    /// What every cell that passes lies within.
    pub span: Option<Span>,
}

pub(super) enum Kind {
    /// To lie within the span is enough.
    Span,
    /// Sorted cells, and whether those pass or all the others.
    Among(Vec<Owned>, bool),
    Null,
    NotNull,
    Prefix(Vec<u8>),
    Suffix(Vec<u8>),
    /// It is not empty.
    Contains(Box<Finder<'static>>),
}

/// From `low` up to but without `high`.
pub(super) struct Span {
    pub low: Owned,
    pub high: Option<Owned>,
}

impl Check {
    /// Whether it is plain that no cell of a segment's column passes.
    pub fn excludes(&self, column: Option<&Packed>) -> bool {
        let Some(Packed { summary, nulls, .. }) = column else { return !matches!(self.kind, Kind::Null) };
        let Some(Span { low, high }) = &self.span else { return matches!(self.kind, Kind::Null) && nulls.is_empty() };
        low.cell().rank() > summary.most || high.as_ref().is_some_and(|high| high.cell().rank() < summary.least)
    }

    /// Appends whether each picked cell passes.
    pub fn test(&self, column: Option<Stored<'_>>, picks: &Picks<'_>, out: &mut Vec<bool>) {
        let (first, null_passes) = (out.len(), matches!(self.kind, Kind::Null));
        let Some(column) = column else { return out.resize(first + picks.len(), null_passes) };
        if matches!(self.kind, Kind::Null | Kind::NotNull) {
            out.resize(first + picks.len(), !null_passes);
        } else {
            self.test_small(column, picks, out);
            column.for_each_large(picks, |at, large| {
                self.test_plain(large.cell(), 0..1, out);
                out.swap_remove(first + at);
            });
        }
        if !column.nulls().is_empty() {
            let cells = out[first..].iter_mut().zip(picks.iter());
            cells.for_each(|(passes, row)| *passes = if bit(column.nulls(), row) { null_passes } else { *passes });
        }
    }

    fn test_small(&self, column: Stored<'_>, picks: &Picks<'_>, out: &mut Vec<bool>) {
        match (column, picks) {
            (Stored::Plain(cells, _), Picks::Run(rows)) => self.test_plain(cells, rows.clone(), out),
            (Stored::Packed(packed), _) if self.test_encoded(packed, picks, out) => {}
            _ => {
                let mut cells = Column::with_capacity(column.ty(), picks.len());
                column.read_small(picks, &mut cells);
                self.test_plain(&cells, 0..picks.len(), out);
            }
        }
    }

    /// Says whether it could.
    fn test_encoded(&self, packed: &Packed, picks: &Picks<'_>, out: &mut Vec<bool>) -> bool {
        if let (Some(ints), Some((low, high)), Picks::Run(rows)) = (packed.ints(), self.numbers(), picks) {
            ints.test(rows.clone(), low, high, out);
            return true;
        }
        let Some(dictionary) = packed.dictionary().filter(|dictionary| dictionary.values.len() <= picks.len()) else {
            return false;
        };
        let mut passes = Vec::new();
        self.test_plain(&dictionary.values, 0..dictionary.values.len(), &mut passes);
        // The values are sorted, so those that pass are often a range of codes.
        let low = passes.iter().take_while(|passes| !**passes).count();
        let high = low + passes[low..].iter().take_while(|passes| **passes).count();
        match picks {
            Picks::Run(rows) if !passes[high..].contains(&true) => {
                dictionary.codes.test(rows.clone(), low as i128, high as i128, out);
            }
            _ => dictionary.codes.read(picks, out, |code| passes[code as usize]),
        }
        true
    }

    /// The numbers that pass, if they are a range.
    fn numbers(&self) -> Option<(i128, i128)> {
        match (&self.kind, self.span.as_ref()?) {
            (Kind::Span, Span { low: Owned::Number(low), high }) => {
                Some((*low, high.as_ref().map_or(i128::MAX, |high| high.cell().rank())))
            }
            _ => None,
        }
    }

    /// Takes a null for its zero or empty value.
    fn test_plain(&self, column: &Column, rows: Range<usize>, out: &mut Vec<bool>) {
        if let (Values::I64(cells), Some((low, high))) = (column.values(), self.numbers()) {
            let (low, high) = (low.max(i64::MIN.into()), (high - 1).min(i64::MAX.into()));
            // One comparison for both ends.
            let within = |cell: &i64| low <= high && cell.wrapping_sub(low as i64) as u64 <= (high - low) as u64;
            return out.extend(cells[rows].iter().map(within));
        }
        let (offsets, data) = spans(column).unwrap_or_default();
        let texts = || offsets[rows.start..=rows.end].windows(2).map(|ends| &data[ends[0] as usize..ends[1] as usize]);
        let cells = rows.clone().map(|row| Cell::of(column, row));
        match (&self.kind, &self.span) {
            (Kind::Span, Some(Span { low, high })) => {
                let (low, high) = (low.cell(), high.as_ref().map(Owned::cell));
                out.extend(cells.map(|cell| low <= cell && high.is_none_or(|high| cell < high)));
            }
            (Kind::Among(among, wanted), _) => match &among[..] {
                [Owned::Bytes(only)] => out.extend(texts().map(|text| (text == only) == *wanted)),
                _ => out.extend(cells.map(|cell| among.binary_search_by(|at| at.cell().cmp(&cell)).is_ok() == *wanted)),
            },
            (Kind::Prefix(prefix), _) => out.extend(texts().map(|text| text.starts_with(prefix))),
            (Kind::Suffix(suffix), _) => out.extend(texts().map(|text| text.ends_with(suffix))),
            (Kind::Contains(finder), _) => search(finder, &offsets[rows.start..=rows.end], data, out),
            (Kind::Span | Kind::Null | Kind::NotNull, _) => unreachable!("a span is given, and nulls need no cells"),
        }
    }
}

/// Searches all the cells as one text, which is far faster than one at a time.
fn search(finder: &Finder<'_>, offsets: &[u32], data: &[u8], out: &mut Vec<bool>) {
    let (first, rows) = (out.len(), offsets.len() - 1);
    out.resize(first + rows, false);
    let (mut row, data) = (0, &data[..offsets[rows] as usize]);
    while let Some(found) = finder.find(&data[offsets[row] as usize..]).map(|at| offsets[row] as usize + at) {
        while offsets[row + 1] as usize <= found {
            row += 1;
        }
        // If this match runs past the cell's end, so would any later one that starts in it.
        out[first + row] = found + finder.needle().len() <= offsets[row + 1] as usize;
        row += 1;
    }
}

/// Appends the rows from `first` on whose flag is set.
pub(super) fn list_passed(flags: &[bool], first: u32, out: &mut Vec<u32>) {
    const GROUP: usize = 32;
    for (flags, first) in flags.chunks(GROUP).zip((first..).step_by(GROUP)) {
        if flags.iter().fold(false, |any, &flag| any | flag) {
            let (mut rows, mut count) = ([0; GROUP], 0);
            for (row, &flag) in (first..).zip(flags) {
                rows[count % GROUP] = row;
                count += usize::from(flag);
            }
            out.extend_from_slice(&rows[..count]);
        }
    }
}

/// Keeps the rows whose flag is set, without a branch for each.
pub(super) fn keep_passed(flags: &[bool], rows: &mut Vec<u32>) {
    let mut count = 0;
    for (at, &flag) in flags.iter().enumerate() {
        rows[count] = rows[at];
        count += usize::from(flag);
    }
    rows.truncate(count);
}
