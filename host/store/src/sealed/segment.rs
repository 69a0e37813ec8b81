//! Rows that are sorted and encoded.

use std::ops::Range;
use std::sync::Arc;

use wasmgrid_model::{Error, Result, Schema};
use wasmgrid_record::{Batch, Column, Type};

use super::seal_batch;
use crate::cell::{bit, count_bits, is_all_null, width};
use crate::cells::{Cells, Stored};
use crate::encoding::{Effort, Packed};
use crate::picks::Picks;

/// The most that the cells of a segment take once decoded. A larger row is a segment by itself.
pub const SEGMENT_BYTES: usize = 4 << 20;

/// Up to 65,536 rows of one cache, sorted by affinity key and key, with each column encoded. Clones share them.
#[derive(Clone)]
pub struct Segment {
    /// With the dead ones.
    pub(crate) rows: usize,
    /// By position. One that is missing is all null.
    pub(crate) columns: Arc<[Option<Arc<Packed>>]>,
    pub(crate) dead: Option<Arc<Dead>>,
}

/// A bit for each row of a page or segment.
#[derive(Clone)]
pub(crate) struct Dead {
    pub bits: Box<[u8]>,
    pub count: usize,
}

impl Segment {
    /// Sorts and encodes the rows of a checked put, whose columns are at `positions`. Later rows win over earlier.
    pub fn seal(schema: &Schema, positions: &[u16], rows: &Batch) -> Vec<Self> {
        seal_batch(schema, positions, rows, SEGMENT_BYTES, Effort::Full)
    }

    /// The same, but it leaves the costly encodings to the partition's upkeep, which is likely to merge the rows anyway.
    pub fn seal_hastily(schema: &Schema, positions: &[u16], rows: &Batch) -> Vec<Self> {
        seal_batch(schema, positions, rows, SEGMENT_BYTES, Effort::Hasty)
    }

    /// How many rows are alive.
    pub fn len(&self) -> usize {
        self.rows - self.dead()
    }

    /// Whether no row is alive.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many rows it still holds that were replaced or deleted.
    pub fn dead(&self) -> usize {
        self.dead.as_ref().map_or(0, |dead| dead.count)
    }

    /// About its size, in memory and as bytes.
    pub fn bytes(&self) -> usize {
        self.packed_bytes() + self.large_bytes() + self.dead.as_ref().map_or(0, |dead| dead.bits.len())
    }

    /// The size of all its cells once decoded.
    pub fn plain_bytes(&self) -> usize {
        self.small_bytes() + self.large_bytes()
    }

    /// The position and type of each column that is not all null.
    pub fn columns(&self) -> impl Iterator<Item = (u16, Type)> {
        self.packed().map(|(at, packed)| (at, packed.ty))
    }

    /// Only these columns of it. Nothing is copied.
    pub fn project(&self, positions: &[u16]) -> Self {
        let wanted = (0..).zip(&*self.columns).map(|(at, packed)| packed.clone().filter(|_| positions.contains(&at)));
        Self { columns: wanted.collect(), ..self.clone() }
    }

    /// The live rows alone, which are encoded again if any is dead.
    pub fn without_dead(&self) -> Self {
        let Some(dead) = &self.dead else { return self.clone() };
        let alive = dead.alive(0..self.rows);
        let columns = self.packed().map(|(at, packed)| {
            let mut cells = Cells::new(packed.ty);
            cells.extend(Some(Stored::Packed(packed)), &Picks::list(&alive));
            (at, cells)
        });
        Self::encode(alive.len(), columns, Effort::Hasty)
    }

    /// Appends these columns of the live rows to `out`, which must have their types. One that it lacks is null.
    pub fn decode(&self, positions: &[u16], out: &mut Batch) -> Result<()> {
        let fits = |(&at, out): (&u16, &Column)| self.column(at).is_none_or(|own| own.ty == out.ty());
        if positions.len() != out.columns.len() || !positions.iter().zip(&out.columns).all(fits) {
            return Err(Error::refused("a segment of rows has other columns than were expected"));
        }
        let alive = self.dead.as_ref().map(|dead| dead.alive(0..self.rows));
        let picks = alive.as_deref().map_or(Picks::Run(0..self.rows), Picks::list);
        for (&at, out) in positions.iter().zip(&mut out.columns) {
            match self.column(at) {
                Some(packed) => Stored::Packed(packed).read(&picks, out),
                None => out.extend_nulls(picks.len()),
            }
        }
        Ok(())
    }

    /// These columns of the live rows.
    pub fn rows(&self, schema: &Schema, positions: &[u16]) -> Result<Batch> {
        let mut rows = schema.batch(positions)?;
        self.decode(positions, &mut rows).map(|()| rows)
    }

    /// Encodes sorted rows, a column at a time.
    pub(crate) fn encode(rows: usize, columns: impl Iterator<Item = (u16, Cells)>, effort: Effort) -> Self {
        let mut all = Vec::new();
        for (at, cells) in columns.filter(|(_, cells)| rows > 0 && !is_all_null(&cells.column)) {
            all.resize(all.len().max(usize::from(at) + 1), None);
            all[usize::from(at)] = Some(Arc::new(Packed::new(cells, effort)));
        }
        Self { rows, columns: all.into(), dead: None }
    }

    #[inline]
    pub(crate) fn column(&self, position: u16) -> Option<&Packed> {
        self.columns.get(usize::from(position))?.as_deref()
    }

    pub(crate) fn packed(&self) -> impl Iterator<Item = (u16, &Packed)> {
        (0..).zip(&*self.columns).filter_map(|(at, packed)| Some((at, packed.as_deref()?)))
    }

    #[inline]
    pub(crate) fn is_dead(&self, row: usize) -> bool {
        self.dead.as_ref().is_some_and(|dead| dead.has(row))
    }

    /// The memory of its columns, without the large cells.
    pub(crate) fn packed_bytes(&self) -> usize {
        size_of_val(&*self.columns) + self.packed().map(|(_, packed)| packed.heap_bytes()).sum::<usize>()
    }

    /// The decoded size of the cells that are not large.
    pub(crate) fn small_bytes(&self) -> usize {
        self.packed().map(|(_, packed)| self.rows * width(packed.ty) + packed.summary.data_bytes).sum()
    }

    pub(crate) fn large_bytes(&self) -> usize {
        self.packed().flat_map(|(_, packed)| &packed.large).map(|(_, large)| large.len()).sum()
    }
}

impl Dead {
    /// None of this many rows.
    pub fn none(rows: usize) -> Self {
        Self { bits: vec![0; rows.div_ceil(8)].into(), count: 0 }
    }

    pub fn from_bits(bits: &[u8]) -> Self {
        Self { bits: bits.into(), count: count_bits(bits) }
    }

    #[inline]
    pub fn has(&self, row: usize) -> bool {
        bit(&self.bits, row)
    }

    #[inline]
    pub fn add(&mut self, row: usize) {
        self.count += usize::from(!self.has(row));
        self.bits[row / 8] |= 1 << (row % 8);
    }

    /// Whether any of these rows, or of the few around them, is dead.
    pub fn any_near(&self, rows: Range<usize>) -> bool {
        self.bits[rows.start / 8..rows.end.div_ceil(8)].iter().any(|&byte| byte != 0)
    }

    pub fn alive(&self, rows: Range<usize>) -> Vec<u32> {
        let mut alive = Vec::new();
        self.list_alive(rows, 0, &mut alive);
        alive
    }

    /// Appends those of the rows that are not dead, each plus `base`.
    pub fn list_alive(&self, rows: Range<usize>, base: u32, out: &mut Vec<u32>) {
        out.reserve(rows.len());
        let mut start = rows.start;
        for at in (rows.start / 8..rows.end.div_ceil(8)).filter(|&at| self.bits[at] != 0) {
            let mut byte = self.bits[at];
            while byte != 0 {
                let row = at * 8 + byte.trailing_zeros() as usize;
                if rows.contains(&row) {
                    out.extend(base + start as u32..base + row as u32);
                    start = row + 1;
                }
                byte &= byte - 1;
            }
        }
        out.extend(base + start as u32..base + rows.end as u32);
    }
}
