//! Gets, scans, lookups and queries.

use std::cell::RefCell;

use wasmgrid_model::{ColumnDef, Error, Result};
use wasmgrid_record::{Batch, Value, cells};
use wasmgrid_store::{BATCH_BYTES, Condition, Cursor, Rows, Snapshot};

use crate::cursors::{Scan, Source};
use crate::view::View;
use crate::write::Shared;
use crate::{Handle, Session, conditions, handle, values};

/// The rows of one batch. A few narrow columns of this length stay in the processor's cache.
const BATCH_ROWS_MAX: usize = 4096;
/// A lookup that finds little hands back what it has after partitions of this many rows, so that it can be stopped.
const PASSED_ROWS_MAX: u64 = 1 << 20;

impl Session {
    /// How many of the cache's rows are in the scope.
    pub fn count(&mut self, cache: u32) -> Result<u64> {
        let handle = handle(&mut self.handles, cache)?;
        let (id, replicated) = (handle.cache.id, handle.replicated.as_ref());
        let count = |at| match self.view.stretch(replicated, at) {
            (snapshot, Some(key)) => Ok(snapshot.scan(id, &[], Rows::Affinity(key.clone()))?.count()),
            (snapshot, None) => Ok(snapshot.len(id)),
        };
        self.view.stretches(replicated).map(count).sum()
    }

    /// The row with this key as cells, or no cells if there is none.
    #[inline]
    pub fn get(&mut self, cache: u32, key: &[u8]) -> Result<Vec<u8>> {
        let handle = handle(&mut self.handles, cache)?;
        handle.row.truncate(0);
        if !handle.get(&self.view, key)? {
            return Ok(Vec::new());
        }
        // No cell's code, scale and widening add more than this to it.
        const CELL_OVERHEAD_BYTES: usize = 10;
        let bytes = handle.row.bytes();
        let mut row = Vec::with_capacity(bytes + CELL_OVERHEAD_BYTES * handle.columns.len());
        handle.row.columns.iter().for_each(|column| cells::push(&mut row, column.get(0)));
        self.read.rows += 1;
        self.read.bytes += bytes as u64;
        Ok(row)
    }

    /// Whether each of the first of these keys has a row, and those rows. `lengths` has the bytes of each key.
    pub fn get_many(&mut self, cache: u32, mut keys: &[u8], lengths: &[u32]) -> Result<(Vec<bool>, Batch)> {
        let handle = handle(&mut self.handles, cache)?;
        let mut found = Vec::with_capacity(lengths.len().min(BATCH_ROWS_MAX));
        handle.row.truncate(0);
        for &length in lengths.iter().take(BATCH_ROWS_MAX) {
            let key = keys.split_off(..length as usize).ok_or_else(|| Error::refused("a key is cut short"))?;
            found.push(handle.get(&self.view, key)?);
            if handle.row.bytes() > BATCH_BYTES {
                break;
            }
        }
        let empty = handle.row.empty_like();
        let rows = std::mem::replace(&mut handle.row, empty);
        self.read.rows += rows.len() as u64;
        self.read.bytes += rows.bytes() as u64;
        Ok((found, rows))
    }

    /// The first of the cache's rows in the scope, and a cursor for the rest, or 0 if there are no more.
    pub fn scan(&mut self, cache: u32) -> Result<(Batch, u32)> {
        self.start_scan(cache, Rows::All, Vec::new())
    }

    /// As [`Session::scan`], with the rows of each affinity key one after another.
    pub fn scan_grouped(&mut self, cache: u32) -> Result<(Batch, u32)> {
        self.start_scan(cache, Rows::Grouped, Vec::new())
    }

    /// As [`Session::scan`] or [`Session::scan_grouped`], for the rows that pass all these conditions.
    /// Each is a column's name, the WIT's number for a test, and cells.
    pub fn scan_where<'a>(
        &mut self,
        cache: u32,
        conditions: impl ExactSizeIterator<Item = (&'a str, u32, &'a [u8])>,
        grouped: bool,
    ) -> Result<(Batch, u32)> {
        let conditions = conditions::read(&self.describe(cache)?.schema, conditions)?;
        self.start_scan(cache, if grouped { Rows::Grouped } else { Rows::All }, conditions)
    }

    /// As [`Session::scan`], for the rows whose `column` lies between two bounds.
    pub fn lookup(
        &mut self,
        cache: u32,
        column: &str,
        low: &[u8],
        high: &[u8],
        exclusive: u32,
    ) -> Result<(Batch, u32)> {
        let range = conditions::range(&self.describe(cache)?.schema, column, low, high, exclusive)?;
        self.start_scan(cache, Rows::All, vec![range])
    }

    /// Runs a statement over the scope. Returns its columns, its first rows, and a cursor for the rest or 0.
    pub fn sql(&mut self, query: &str, parameters: &[u8]) -> Result<(Vec<ColumnDef>, Batch, u32)> {
        let surroundings = self.view.surroundings.clone();
        let view = Shared(RefCell::new(&mut self.view));
        let (names, batches) =
            surroundings.sql(query, &values(parameters)?, &mut |it| view.0.borrow_mut().table(it), &view)?;
        let (batch, rest) = self.advance(self.cursors.of_batches(batches)?)?;
        let columns = names.into_iter().zip(&batch.columns).map(|(name, column)| ColumnDef::new(name, column.ty()));
        Ok((columns.collect(), batch, rest))
    }

    /// The rows that follow, and a cursor for the rest or 0.
    pub fn next(&mut self, cursor: u32) -> Result<(Batch, u32)> {
        let source =
            self.cursors.take(cursor).ok_or_else(|| Error::refused(format!("{cursor} is not an open cursor")))?;
        self.advance(source)
    }

    /// Gives up a cursor.
    pub fn close(&mut self, cursor: u32) {
        self.cursors.take(cursor);
    }

    fn start_scan(&mut self, cache: u32, rows: Rows, conditions: Vec<Condition>) -> Result<(Batch, u32)> {
        let handle = handle(&mut self.handles, cache)?;
        let later = 1..self.view.stretches(handle.replicated.as_ref()).end;
        // The scan reads its later stretches as they are now, whatever the job writes meanwhile.
        let pin = |at| self.view.stretch(None, at).0.clone();
        let pinned = if self.view.scope.writes { later.clone().map(pin).collect() } else { Vec::new() };
        let (snapshot, key) = self.view.stretch(handle.replicated.as_ref(), 0);
        let cursor = handle.scan(snapshot, key, &rows, &conditions)?;
        self.advance(Source::Scan(Box::new(Scan { handle: cache as usize, rows, conditions, cursor, later, pinned })))
    }

    fn advance(&mut self, mut source: Source) -> Result<(Batch, u32)> {
        let (batch, more) = match &mut source {
            Source::Scan(scan) => self.fill(scan)?,
            Source::Query { batches, .. } => (batches.next().unwrap_or_default(), batches.len() > 0),
        };
        self.read.rows += batch.len() as u64;
        self.read.bytes += batch.bytes() as u64;
        Ok((batch, if more { self.cursors.keep(source)? } else { 0 }))
    }

    /// Reads one batch, across stretches, and says whether more may follow.
    fn fill(&self, scan: &mut Scan) -> Result<(Batch, bool)> {
        let handle = &self.handles[scan.handle];
        let (mut batch, mut passed) = (scan.cursor.batch(), 0);
        loop {
            let room = BATCH_ROWS_MAX - batch.len();
            if scan.cursor.fill(&mut batch, room) {
                return Ok((batch, true));
            }
            let Some(at) = scan.later.next() else { return Ok((batch, false)) };
            let (snapshot, key) = self.view.stretch(None, at);
            let snapshot = scan.pinned.get(at - 1).unwrap_or(snapshot);
            scan.cursor = handle.scan(snapshot, key, &scan.rows, &scan.conditions)?;
            passed += if key.is_some() { 0 } else { snapshot.len(handle.cache.id) };
            if passed > PASSED_ROWS_MAX || batch.bytes() > BATCH_BYTES / 2 {
                return Ok((batch, true));
            }
        }
    }
}

impl Handle {
    /// Appends to `self.row` the row with this key, and says whether there is one.
    #[inline]
    fn get(&mut self, view: &View, key: &[u8]) -> Result<bool> {
        self.set_key(key)?;
        let snapshot = match &self.replicated {
            Some(snapshot) => snapshot,
            None => view.snapshot(view.locate(&self.cache, self.key_affinity())?),
        };
        snapshot.get(self.cache.id, &self.key, 0, &self.columns, &mut self.row)
    }

    /// Begins to read those `rows` of a snapshot that pass the conditions, and have the affinity key if one is given.
    fn scan(&self, snapshot: &Snapshot, key: Option<&Value>, rows: &Rows, conditions: &[Condition]) -> Result<Cursor> {
        let rows = key.cloned().map_or_else(|| rows.clone(), Rows::Affinity);
        snapshot.scan_where(self.cache.id, &self.columns, rows, conditions)
    }
}
