//! What a page of a table and a sealed segment have in common.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use wasmgrid_record::{Column, ValueRef};

use crate::cell::bit;
use crate::cells::Stored;
use crate::mutable::Page;
use crate::picks::Picks;
use crate::sealed::Held;

const OFFSET_BITS: u32 = 16;
/// The most rows in a page or a segment.
pub const PART_ROWS_MAX: usize = 1 << OFFSET_BITS;

/// No two parts in a process have the same.
pub(crate) type PartId = u64;

/// A row's page in the high half and its offset there in the low half. Later rows have higher ids.
pub(crate) type RowId = u32;

/// No row; and the stamp of a row that has not died.
pub(crate) const NONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub(crate) enum Part<'a> {
    Page(&'a Page),
    Sealed(&'a Held),
}

/// One row.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub part: Part<'a>,
    pub offset: usize,
}

impl<'a> Part<'a> {
    #[inline]
    pub fn id(self) -> PartId {
        match self {
            Self::Page(page) => page.id,
            Self::Sealed(held) => held.id,
        }
    }

    /// The column, unless it is null in all these rows.
    #[inline]
    pub fn column(self, position: u16) -> Option<Stored<'a>> {
        match self {
            Self::Page(page) => page.column(position).map(|cells| cells.stored()),
            Self::Sealed(held) => held.segment.column(position).map(Stored::Packed),
        }
    }

    /// Appends the picked cells of one column.
    #[inline]
    pub fn read(self, position: u16, picks: &Picks<'_>, out: &mut Column) {
        match self.column(position) {
            Some(stored) => stored.read(picks, out),
            None => out.extend_nulls(picks.len()),
        }
    }

    /// At least the text and bytes in the picked cells of one column.
    #[inline]
    pub fn data_bytes(self, position: u16, picks: &Picks<'_>) -> usize {
        self.column(position).map_or(0, |stored| stored.small_bytes(picks) + stored.large_bytes(picks))
    }
}

impl Place<'_> {
    /// Calls `look` with one of the row's cells.
    #[inline]
    pub fn with_value<T>(self, position: u16, look: impl FnOnce(ValueRef<'_>) -> T) -> T {
        let Some(column) = self.part.column(position) else { return look(ValueRef::Null) };
        match (column, column.large().binary_search_by_key(&(self.offset as u32), |(row, _)| *row)) {
            (_, Ok(at)) => look(column.large()[at].1.cell().get(0)),
            (Stored::Plain(cells, _), _) => look(cells.get(self.offset)),
            (Stored::Packed(packed), _) if bit(&packed.nulls, self.offset) => look(ValueRef::Null),
            (Stored::Packed(packed), _) => packed.with_value(self.offset, look),
        }
    }

    /// About the row's decoded size.
    #[inline]
    pub fn bytes(self) -> usize {
        match self.part {
            Part::Page(page) => page.row_bytes(self.offset),
            Part::Sealed(held) if held.fixed.large_bytes == 0 => held.fixed.row_bytes,
            Part::Sealed(held) => {
                let large = |(_, packed)| Stored::Packed(packed).large_bytes(&Picks::one(self.offset));
                held.fixed.row_bytes + held.segment.packed().map(large).sum::<usize>()
            }
        }
    }
}

pub(crate) fn next_part_id() -> PartId {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

#[inline]
pub(crate) fn row_id(page: usize, offset: usize) -> RowId {
    ((page << OFFSET_BITS) + offset) as RowId
}

#[inline]
pub(crate) fn page_of(row: RowId) -> usize {
    (row >> OFFSET_BITS) as usize
}

#[inline]
pub(crate) fn offset_of(row: RowId) -> usize {
    row as usize % PART_ROWS_MAX
}
