//! Defaults for the rows that a job adds. They are in its draft, so it reads them back.

use wasmgrid_model::{CacheDef, Change, Error, Result};
use wasmgrid_record::Column;

use crate::View;

/// Each round finds a key in the scope with a chance of over a half.
const ROUNDS_MAX: usize = 64;

impl View {
    /// The default of a key column for one row. If it places the row, it is one that falls in the scope.
    pub fn key_default(&self, cache: &CacheDef, position: u16) -> Result<Column> {
        if position != cache.schema.affinity || !cache.schema.column(position).is_unique_by_default() {
            return self.default_cells(cache, position, 1);
        }
        let count = (self.scope.group.partition_count() as usize).div_ceil(self.scope.partitions.len());
        let rounds = if self.scope.keys.is_empty() && cache.group == self.scope.group.id { ROUNDS_MAX } else { 0 };
        for _ in 0..rounds {
            let keys = self.default_cells(cache, position, count)?;
            if let Some(row) = (0..count).find(|&row| self.place(keys.get(row)).is_some()) {
                let mut key = Column::new(keys.ty());
                key.extend_from(&keys, row..row + 1);
                return Ok(key);
            }
        }
        Err(Error::refused(format!(
            "a new key of `{}` would lie outside this job's scope; give the row its key, or run the job on partitions",
            cache.name
        )))
    }

    /// A change of one row with its defaults, if the row is new to the draft at this place and lacks any.
    pub fn completed(&self, at: usize, cache: &CacheDef, change: &Change) -> Result<Option<Change>> {
        let mut lacking = cache.defaults_left_out(&change.columns).filter(|_| change.kind.adds()).peekable();
        if lacking.peek().is_none() || change.check(cache).is_err() || self.snapshot(at).absent(change)?.is_empty() {
            return Ok(None);
        }
        let mut whole = change.clone();
        for position in lacking {
            whole.rows.columns.push(self.default_cells(cache, position, 1)?);
            whole.columns.push(position);
        }
        Ok(Some(whole))
    }

    fn default_cells(&self, cache: &CacheDef, position: u16, count: usize) -> Result<Column> {
        if !self.scope.writes {
            return Err(crate::write::reads_only());
        }
        let column = cache.schema.column(position);
        let first = if column.is_identity() { self.surroundings.identities(cache, position, count)? } else { 0 };
        column.default_cells(count, self.surroundings.now(), first)
    }
}
