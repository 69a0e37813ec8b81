//! The expiry that a write gives its rows. Times are microseconds since 1970, as in a timestamp's cell.

use wasmgrid_record::{Column, Timestamp, Type, ValueRef};

use crate::{CacheDef, Change, ChangeKind};

impl CacheDef {
    /// The cell that a write of these columns gets at the time `now`, with its position, if it gets one.
    #[inline]
    pub fn expiry_for(&self, kind: ChangeKind, columns: &[u16], now: i64) -> Option<(u16, ValueRef<'static>)> {
        let (position, after) = self.expire_column.zip(self.expire_after)?;
        if !kind.adds() || columns.contains(&position) {
            return None;
        }
        let end =
            i64::try_from(after.as_micros()).ok().and_then(|after| Timestamp::from_micros(now.checked_add(after)?));
        Some((position, end.map_or(ValueRef::Null, ValueRef::Timestamp)))
    }
}

impl Change {
    /// Gives its rows their [expiry](CacheDef::expiry_for).
    pub fn add_expiry(&mut self, cache: &CacheDef, now: i64) {
        if let Some((position, end)) = cache.expiry_for(self.kind, &self.columns, now) {
            let mut cells = Column::with_capacity(Type::Timestamp, self.rows.len());
            (0..self.rows.len()).for_each(|_| cells.push(end).expect("it is a timestamp"));
            self.columns.push(position);
            self.rows.columns.push(cells);
        }
    }
}
