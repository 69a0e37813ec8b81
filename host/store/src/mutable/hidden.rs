//! The rows of one page or segment that a table above it has replaced or deleted.

use crate::cell::bit;

/// Up to this many rows are searched, so that a small draft need not clear a bitmap.
const SEARCHED_ROWS_MAX: usize = 64;

#[derive(Default)]
pub(crate) struct Hidden {
    /// In the order in which they were hidden, each with how many rows the table had hidden before.
    rows: Vec<u16>,
    stamps: Vec<u32>,
    /// A bit for each of them, once they are many.
    bits: Vec<u8>,
}

impl Hidden {
    pub fn heap_bytes(&self) -> usize {
        self.rows.capacity() * size_of::<u16>() + self.stamps.capacity() * size_of::<u32>() + self.bits.capacity()
    }

    /// Those that were hidden before the table's count reached `stamp`, and the others.
    #[inline]
    pub fn split_at(&self, stamp: u32) -> (&[u16], &[u16]) {
        if self.stamps.last().is_none_or(|&last| last < stamp) {
            return (&self.rows, &[]);
        }
        self.rows.split_at(self.stamps.partition_point(|&before| before < stamp))
    }

    /// Whether a row is among the former.
    #[inline]
    pub fn has(&self, row: u16, stamp: u32) -> bool {
        if self.bits.is_empty() {
            return self.split_at(stamp).0.contains(&row);
        }
        bit(&self.bits, row.into()) && {
            let (earlier, later) = self.split_at(stamp);
            if earlier.len() < later.len() { earlier.contains(&row) } else { !later.contains(&row) }
        }
    }

    /// Adds a row that is not there yet, with a stamp above all the others.
    pub fn add(&mut self, row: u16, stamp: u32) {
        self.rows.push(row);
        self.stamps.push(stamp);
        if self.rows.len() <= SEARCHED_ROWS_MAX {
            return;
        }
        let first_unset = if self.bits.is_empty() { 0 } else { self.rows.len() - 1 };
        for row in self.rows[first_unset..].iter().map(|&row| usize::from(row)) {
            self.bits.resize(self.bits.len().max((row / 8 + 1).next_power_of_two()), 0);
            self.bits[row / 8] |= 1 << (row % 8);
        }
    }
}
