//! Defaults for the rows that a write finds new. The primary adds them before it numbers the write, so every copy has
//! the same.

use parking_lot::Mutex;
use wasmgrid_model::{Change, ChangeKind, ClusterMap, Result, timestamp_at};
use wasmgrid_store::Snapshot;

use super::Replication;
use super::transactions::Staged;

impl Replication {
    /// A checked change, with defaults in those of its rows that are new to `rows`.
    pub(super) async fn with_defaults(&self, change: Change, rows: &Snapshot) -> Result<Vec<Change>> {
        let new = rows.absent(&change)?;
        self.complete(change, &new).await
    }

    /// Adds checked changes to a transaction's, with their expiry, and defaults in the rows that are new to it.
    pub(super) async fn stage(
        &self,
        mut changes: Vec<Change>,
        staged: &Mutex<Staged>,
        committed: &Snapshot,
    ) -> Result<()> {
        let mut committed = committed.clone();
        if committed.expires() {
            let now = self.0.membership.time()?;
            committed = committed.at(*staged.lock().seen.get_or_insert(now));
            self.add_expiries(&self.map(), &mut changes)?;
        }
        for change in changes {
            let completed = if lacks_defaults(&self.map(), &change) {
                let new = match change.kind {
                    ChangeKind::Insert => (0..change.rows.len() as u32).collect(),
                    _ => staged.lock().absent(&committed, &change)?,
                };
                self.complete(change, &new).await?
            } else {
                vec![change]
            };
            staged.lock().add(completed, 0)?;
        }
        Ok(())
    }

    /// Parts the `new` rows, which are in order, from the others, which keep their cells.
    async fn complete(&self, mut change: Change, new: &[u32]) -> Result<Vec<Change>> {
        if new.is_empty() {
            return Ok(vec![change]);
        }
        let mut changes = Vec::new();
        if new.len() < change.rows.len() {
            let old: Vec<u32> = (0..change.rows.len() as u32).filter(|row| new.binary_search(row).is_err()).collect();
            changes.push(pick(&change, &old));
            change = pick(&change, new);
        }
        let cache = self.map().cache(change.cache)?.clone();
        let (lacking, now) = (cache.defaults_left_out(&change.columns).collect(), self.clock().wall_micros());
        let now = timestamp_at(now);
        let identities = |column| self.0.membership.identities(&cache, column, new.len());
        cache.complete((&mut change.columns, &mut change.rows), lacking, new.len(), now, identities).await?;
        change.check(&cache)?;
        changes.push(change);
        Ok(changes)
    }
}

/// Whether a change would leave a default out of a new row.
#[inline]
pub(super) fn lacks_defaults(map: &ClusterMap, change: &Change) -> bool {
    change.kind.adds()
        && map.cache(change.cache).is_ok_and(|cache| cache.defaults_left_out(&change.columns).next().is_some())
}

fn pick(change: &Change, picked: &[u32]) -> Change {
    let mut rows = change.rows.empty_like();
    rows.gather_from(&change.rows, picked);
    Change { columns: change.columns.clone(), rows, ..*change }
}
