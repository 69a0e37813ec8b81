//! Reading rows batch by batch. A failure stops the job, so a scan never just ends early.

use std::marker::PhantomData;

use wasmgrid_record::{Column, FieldDef};

#[cfg(target_family = "wasm")]
use crate::host::Host;
use crate::host::Page;
use crate::lane::Lane;
use crate::row::Names;
use crate::{Columns, Context, Shape};

/// An iterator over rows.
pub struct Scan<'a, T> {
    // Boxed so that fetching does not take this struct's address, which would keep `row` out of a register.
    batches: Box<Batches<'a>>,
    columns: Vec<Lane>,
    row: usize,
    rows: usize,
    shape: PhantomData<fn() -> T>,
}

/// An iterator over batches of rows, as whole columns. No batch is empty.
pub struct Batches<'a> {
    pub(crate) cx: &'a Context,
    names: Names,
    /// Its columns are taken as they are given out.
    page: Page,
}

impl<'a> Batches<'a> {
    pub(crate) fn new(cx: &'a Context, names: Names, first: Page) -> Self {
        Self { cx, names, page: first }
    }

    /// The next rows, or no columns at the end.
    #[inline(never)]
    pub(crate) fn fetch(&mut self) -> Vec<Column> {
        while self.page.columns.first().is_none_or(Column::is_empty) {
            match std::mem::take(&mut self.page.rest) {
                0 => return Vec::new(),
                cursor => self.page = self.cx.host.next(cursor).unwrap_or_else(|error| self.cx.fail(error)),
            }
        }
        std::mem::take(&mut self.page.columns)
    }

    /// Frees the last batch first, so that the next one takes its memory, which is still in the processor's cache.
    #[cold]
    #[inline(never)]
    fn replace(&mut self, last: Vec<Lane>, fields: &[FieldDef<'_>]) -> Vec<Lane> {
        drop(last);
        Lane::all(self.fetch(), fields)
    }
}

impl Iterator for Batches<'_> {
    type Item = Columns;

    fn next(&mut self) -> Option<Columns> {
        let columns = self.fetch();
        (!columns.is_empty()).then(|| Columns::new(self.names.clone(), columns))
    }
}

impl Drop for Batches<'_> {
    fn drop(&mut self) {
        if self.page.rest != 0 {
            self.cx.host.close(self.page.rest);
        }
    }
}

impl<'a, T> Scan<'a, T> {
    #[inline]
    pub(crate) fn new(batches: Batches<'a>) -> Self {
        Self { batches: Box::new(batches), columns: Vec::new(), row: 0, rows: 0, shape: PhantomData }
    }

    #[inline]
    pub(crate) fn context(&self) -> &'a Context {
        self.batches.cx
    }
}

impl<T: Shape> Scan<'_, T> {
    /// Moves to the next batch, if there is one.
    #[inline(always)]
    fn refill(&mut self) -> Option<()> {
        self.columns = self.batches.replace(std::mem::take(&mut self.columns), T::FIELDS);
        (self.row, self.rows) = (0, self.columns.first()?.len());
        Some(())
    }
}

impl<T: Shape> Iterator for Scan<'_, T> {
    type Item = T;

    #[inline(always)]
    fn next(&mut self) -> Option<T> {
        if self.row >= self.rows {
            self.refill()?;
        }
        let read = T::from_columns(&self.batches.names, &self.columns, self.row);
        self.row = self.row.wrapping_add(1);
        Some(read.unwrap_or_else(|error| self.batches.cx.fail(error)))
    }

    /// A loop for each batch, whose state stays in registers.
    #[inline]
    fn fold<B, F: FnMut(B, T) -> B>(mut self, mut folded: B, mut take: F) -> B {
        while self.row < self.rows || self.refill().is_some() {
            let (Batches { cx, names, .. }, lanes) = (&*self.batches, &self.columns[..]);
            assert!(lanes.len() >= T::FIELDS.len());
            for row in std::mem::replace(&mut self.row, self.rows)..self.rows {
                folded = take(folded, T::from_columns(names, lanes, row).unwrap_or_else(|error| cx.fail(error)));
            }
        }
        folded
    }
}
