//! Gets, scans, lookups and queries.

use std::ops::Bound;

use wasmgrid_model::{ColumnDef, Error, Result};
use wasmgrid_record::{Batch, Value, cells};
use wasmgrid_store::{BATCH_BYTES, Rows, Snapshot};

use crate::cursors::{Scan, Source};
use crate::{Handle, Session, Table, View, handle, no_handle, values};

/// The rows of one batch. A few narrow columns of this length stay in the processor's cache.
const BATCH_ROWS_MAX: usize = 4096;
/// A lookup that finds little hands back what it has after partitions of this many rows, so that it can be stopped.
const PASSED_ROWS_MAX: u64 = 1 << 20;

impl Session {
    /// How many of the cache's rows are in the scope.
    pub fn count(&mut self, cache: u32) -> Result<u64> {
        let handle = handle(&mut self.handles, cache)?;
        let id = handle.cache.id;
        match self.view.affinity(handle) {
            Some(key) => Ok(self.view.snapshot(0).scan(id, &[], Rows::Affinity(key))?.count()),
            None => Ok(self.view.snapshots(handle.replicated.as_ref()).map(|snapshot| snapshot.len(id)).sum()),
        }
    }

    /// The row with this key as cells, or no cells if there is none.
    #[inline]
    pub fn get(&mut self, cache: u32, key: &[u8]) -> Result<Vec<u8>> {
        let handle = handle(&mut self.handles, cache)?;
        handle.set_key(key)?;
        let snapshot = match &handle.replicated {
            Some(snapshot) => snapshot,
            None => self.view.snapshot(self.view.locate(&handle.cache, handle.key_affinity())?),
        };
        handle.row.truncate(0);
        if !snapshot.get(handle.cache.id, &handle.key, 0, &handle.columns, &mut handle.row)? {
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

    /// The first of the cache's rows in the scope, and a cursor for the rest, or 0 if there are no more.
    pub fn scan(&mut self, cache: u32) -> Result<(Batch, u32)> {
        let rows = self.view.affinity(handle(&mut self.handles, cache)?).map_or(Rows::All, Rows::Affinity);
        self.start_scan(cache as usize, rows)
    }

    /// As [`Session::scan`], with the rows of each affinity key one after another.
    pub fn scan_grouped(&mut self, cache: u32) -> Result<(Batch, u32)> {
        let rows = self.view.affinity(handle(&mut self.handles, cache)?).map_or(Rows::Grouped, Rows::Affinity);
        self.start_scan(cache as usize, rows)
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
        let handle = self.handles.get(cache as usize).ok_or_else(|| no_handle(cache))?;
        if exclusive > 3 {
            return Err(Error::refused(format!("{exclusive} does not say which bounds are exclusive")));
        }
        let rows = Rows::Range {
            column: handle.cache.schema.position(column)?,
            low: bound(low, exclusive & 1 != 0)?,
            high: bound(high, exclusive & 2 != 0)?,
            affinity: self.view.affinity(handle),
        };
        self.start_scan(cache as usize, rows)
    }

    /// Runs a query over the scope. Returns its columns, its first rows, and a cursor for the rest or 0.
    pub fn sql(&mut self, query: &str, parameters: &[u8]) -> Result<(Vec<ColumnDef>, Batch, u32)> {
        let surroundings = self.view.surroundings.clone();
        let (names, batches) = surroundings.sql(query, &values(parameters)?, &mut |name| self.view.table(name))?;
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

    fn start_scan(&mut self, at: usize, rows: Rows) -> Result<(Batch, u32)> {
        let handle = &self.handles[at];
        let (first, later) = match &handle.replicated {
            Some(snapshot) => (snapshot, 0..0),
            None => (self.view.snapshot(0), 1..self.view.scope.partitions.len()),
        };
        let cursor = first.scan(handle.cache.id, &handle.columns, rows.clone())?;
        self.advance(Source::Scan(Box::new(Scan { handle: at, rows, cursor, later })))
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

    /// Reads one batch, across partitions, and says whether more may follow.
    fn fill(&self, scan: &mut Scan) -> Result<(Batch, bool)> {
        let Handle { cache, columns, .. } = &self.handles[scan.handle];
        let (mut batch, mut passed) = (scan.cursor.batch(), 0);
        loop {
            let room = BATCH_ROWS_MAX - batch.len();
            if scan.cursor.fill(&mut batch, room) {
                return Ok((batch, true));
            }
            let Some(at) = scan.later.next() else { return Ok((batch, false)) };
            let snapshot = self.view.snapshot(at);
            scan.cursor = snapshot.scan(cache.id, columns, scan.rows.clone())?;
            passed += snapshot.len(cache.id);
            if passed > PASSED_ROWS_MAX || batch.bytes() > BATCH_BYTES / 2 {
                return Ok((batch, true));
            }
        }
    }
}

impl View {
    /// The affinity key that the rows of this cache must have, if any.
    fn affinity(&self, handle: &Handle) -> Option<Value> {
        self.scope.key.as_ref().filter(|_| handle.replicated.is_none()).cloned()
    }

    /// A replicated cache's snapshot, or else those of the scope.
    fn snapshots<'a>(&'a self, replicated: Option<&'a Snapshot>) -> impl Iterator<Item = &'a Snapshot> {
        let own = if replicated.is_some() { 0 } else { self.scope.partitions.len() };
        replicated.into_iter().chain((0..own).map(|at| self.snapshot(at)))
    }

    fn table(&mut self, name: &str) -> Result<Table> {
        let (cache, replicated) = self.find(name)?;
        let affinity = self.scope.key.clone().filter(|_| replicated.is_none());
        Ok(Table { cache, snapshots: self.snapshots(replicated.as_ref()).cloned().collect(), affinity })
    }
}

fn bound(cells: &[u8], exclusive: bool) -> Result<Bound<Value>> {
    let mut values = values(cells)?;
    match values.pop() {
        None => Ok(Bound::Unbounded),
        Some(_) if !values.is_empty() => Err(Error::refused("a bound is one value, or none")),
        Some(value) if exclusive => Ok(Bound::Excluded(value)),
        Some(value) => Ok(Bound::Included(value)),
    }
}
