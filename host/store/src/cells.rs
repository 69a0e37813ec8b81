//! Columns as the store holds them. A large cell is kept apart, so that all versions of its row can share it.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use wasmgrid_model::{Memory, Reservation};
use wasmgrid_record::{Batch, Column, Type, ValueRef, Values};

use crate::cell::spans;
use crate::encoding::Packed;
use crate::picks::Picks;

/// A cell of this size is kept apart, unless it is in the key.
pub(crate) const LARGE_BYTES_MIN: usize = 2 << 10;

/// This many cells are worth a second pass to gather.
const MANY_ROWS: usize = 32;

/// A column that is not encoded.
pub(crate) struct Cells {
    pub column: Column,
    /// By row. They are empty in `column`.
    pub large: Vec<(u32, Large)>,
}

#[derive(Clone)]
pub(crate) struct Large(Arc<(Column, OnceLock<Reservation>)>);

/// A column of either kind, to be read.
#[derive(Clone, Copy)]
pub(crate) enum Stored<'a> {
    Plain(&'a Column, &'a [(u32, Large)]),
    Packed(&'a Packed),
}

impl Cells {
    pub fn new(ty: Type) -> Self {
        Self { column: Column::new(ty), large: Vec::new() }
    }

    #[inline]
    pub fn stored(&self) -> Stored<'_> {
        Stored::Plain(&self.column, &self.large)
    }

    #[inline]
    pub fn heap_bytes(&self) -> usize {
        self.column.heap_bytes() + self.large.capacity() * size_of::<(u32, Large)>()
    }

    pub fn clear(&mut self) {
        self.column.truncate(0);
        self.large.clear();
    }

    /// Appends the picked cells, or nulls if there is no source. The large ones are shared.
    #[inline]
    pub fn extend(&mut self, source: Option<Stored<'_>>, picks: &Picks<'_>) {
        let Some(source) = source else { return self.column.extend_nulls(picks.len()) };
        let first = self.column.len();
        source.for_each_large(picks, |at, large| self.large.push(((first + at) as u32, large.clone())));
        source.read_small(picks, &mut self.column);
    }

    /// Appends a run of cells from outside the store, and sets the large ones apart.
    pub fn extend_parting(&mut self, source: &Column, rows: Range<usize>) {
        let empty = if source.ty() == Type::Text { ValueRef::Text("") } else { ValueRef::Bytes(&[]) };
        let mut start = rows.start;
        for row in rows.clone().filter(|&row| is_large(source, row)) {
            self.column.extend_from(source, start..row);
            self.large.push((self.column.len() as u32, Large::new(source, row)));
            self.column.push(empty).expect("an empty cell fits");
            start = row + 1;
        }
        self.column.extend_from(source, start..rows.end);
    }
}

impl Large {
    pub fn new(source: &Column, row: usize) -> Self {
        let mut cell = Column::with_capacity(source.ty(), 1);
        cell.extend_from(source, row..row + 1);
        Self(Arc::new((cell, OnceLock::new())))
    }

    /// A column of just this cell.
    pub fn cell(&self) -> &Column {
        &self.0.0
    }

    pub fn len(&self) -> usize {
        self.cell().data_bytes(0..1)
    }

    /// Counts it against a budget until its last holder lets go, unless it is counted already.
    pub fn charge(&self, memory: &Memory) {
        self.0.1.get_or_init(|| {
            let mut reservation = memory.reservation();
            reservation.set((size_of_val(&*self.0) + self.cell().heap_bytes()) as u64);
            reservation
        });
    }
}

impl<'a> Stored<'a> {
    #[inline]
    pub fn ty(self) -> Type {
        match self {
            Self::Plain(column, _) => column.ty(),
            Self::Packed(packed) => packed.ty,
        }
    }

    #[inline]
    pub fn nulls(self) -> &'a [u8] {
        match self {
            Self::Plain(column, _) => column.nulls(),
            Self::Packed(packed) => &packed.nulls,
        }
    }

    #[inline]
    pub fn large(self) -> &'a [(u32, Large)] {
        match self {
            Self::Plain(_, large) => large,
            Self::Packed(packed) => &packed.large,
        }
    }

    /// Appends the picked cells.
    #[inline]
    pub fn read(self, picks: &Picks<'_>, out: &mut Column) {
        if self.large().is_empty() {
            return self.read_small(picks, out);
        }
        let mut start = 0;
        self.for_each_large(picks, |at, large| {
            self.read_small(&picks.slice(start..at), out);
            out.extend_from(large.cell(), 0..1);
            start = at + 1;
        });
        self.read_small(&picks.slice(start..picks.len()), out);
    }

    /// Appends the picked cells, with the large ones empty.
    #[inline]
    pub fn read_small(self, picks: &Picks<'_>, out: &mut Column) {
        match (self, picks) {
            (Self::Plain(column, _), Picks::Run(rows)) => out.extend_from(column, rows.clone()),
            (Self::Plain(column, _), Picks::List { rows, base })
                if rows.len() >= MANY_ROWS && column.nulls().is_empty() && spans(column).is_some() =>
            {
                gather_text(column, rows, *base, out);
            }
            (Self::Plain(column, _), Picks::List { rows, base }) => {
                out.gather(column, rows.iter().map(|row| (row - base) as usize));
            }
            (Self::Packed(packed), _) => packed.read(picks, out),
        }
    }

    /// Calls `visit` with each large cell among the picks, and its place among them.
    #[inline]
    pub fn for_each_large(self, picks: &Picks<'_>, mut visit: impl FnMut(usize, &'a Large)) {
        let (large, mut done) = (self.large(), 0);
        if large.is_empty() {
            return;
        }
        picks.for_each_run(|rows| {
            let later = &large[large.partition_point(|(row, _)| (*row as usize) < rows.start)..];
            let within = later.iter().take_while(|(row, _)| (*row as usize) < rows.end);
            within.for_each(|(row, large)| visit(done + *row as usize - rows.start, large));
            done += rows.len();
        });
    }

    /// At least the text and bytes in the picked cells that are not large.
    #[inline]
    pub fn small_bytes(self, picks: &Picks<'_>) -> usize {
        match (self, picks) {
            _ if !matches!(self.ty(), Type::Text | Type::Bytes) => 0,
            (Self::Plain(column, _), Picks::Run(rows)) => column.data_bytes(rows.clone()),
            (Self::Plain(column, _), _) => picks.iter().map(|row| column.data_bytes(row..row + 1)).sum(),
            (Self::Packed(packed), _) => packed.data_bytes(picks),
        }
    }

    #[inline]
    pub fn large_bytes(self, picks: &Picks<'_>) -> usize {
        let mut bytes = 0;
        self.for_each_large(picks, |_, large| bytes += large.len());
        bytes
    }
}

/// As [`Batch::gather_from`], but faster for short text.
pub fn gather(source: &Batch, rows: &[u32], out: &mut Batch) {
    for (source, out) in source.columns.iter().zip(&mut out.columns) {
        Stored::Plain(source, &[]).read_small(&Picks::list(rows), out);
    }
}

/// Whether a run of cells from outside the store has any to be set apart.
#[inline]
pub(crate) fn has_large(column: &Column, rows: Range<usize>) -> bool {
    let is_long = |ends: &[u32]| (ends[1] - ends[0]) as usize >= LARGE_BYTES_MIN;
    column.data_bytes(rows.clone()) >= LARGE_BYTES_MIN
        && spans(column).is_some_and(|(offsets, _)| offsets[rows.start..=rows.end].windows(2).any(is_long))
}

/// [`Column::gather`] for text or bytes without nulls. It copies a short cell as one word, which is several times faster.
fn gather_text(source: &Column, rows: &[u32], base: u32, out: &mut Column) {
    const WORD: usize = 16;
    let (ends, cells) = spans(source).expect("the column has text or bytes");
    let span = |&row: &u32| (ends[(row - base) as usize] as usize, ends[(row - base) as usize + 1] as usize);
    let spans: Vec<(usize, usize)> = rows.iter().map(span).collect();
    assert!(out.ty() == source.ty(), "columns of different types");
    change_parts(out, |values, _| {
        let (offsets, data) = match values {
            // SAFETY: what is left once it is truncated is whole cells of a `String`.
            Values::Text { offsets, data } => (offsets, unsafe { data.as_mut_vec() }),
            Values::Bytes { offsets, data } => (offsets, data),
            _ => unreachable!("a type has one layout"),
        };
        let (mut at, bytes) = (data.len(), spans.iter().map(|(start, end)| end - start).sum::<usize>());
        assert!(at + bytes <= i32::MAX as usize, "a column holds at most 2 GiB; split the rows into batches");
        data.resize(at + bytes + WORD, 0);
        offsets.extend(spans.iter().map(|&(start, end)| {
            match cells[start..].first_chunk::<WORD>() {
                Some(word) if end - start <= WORD => data[at..at + WORD].copy_from_slice(word),
                _ => data[at..at + end - start].copy_from_slice(&cells[start..end]),
            }
            at += end - start;
            at as u32
        }));
        data.truncate(at);
    });
}

/// Lets `change` add to a column's values and null bits.
#[inline]
pub(crate) fn change_parts(column: &mut Column, change: impl FnOnce(&mut Values, &mut Vec<u8>)) {
    let (ty, none) = (column.ty(), Column::from_parts(Type::Bool, Values::Bool(Vec::new()), Vec::new()));
    let (mut values, mut nulls) = std::mem::replace(column, none).into_parts();
    change(&mut values, &mut nulls);
    *column = Column::from_parts(ty, values, nulls);
}

fn is_large(column: &Column, row: usize) -> bool {
    column.data_bytes(row..row + 1) >= LARGE_BYTES_MIN && !column.is_null(row)
}
