//! Keys that a cache makes for its rows: identities, random uuids, other defaults, and the hidden key.

use wasmgrid_model::{Change, ChangeKind, Result};
use wasmgrid_record::Batch;

use crate::UntypedCache;

impl UntypedCache {
    /// Gives rows, which hold these `columns`, the defaults of the key columns that they lack.
    ///
    /// Every write does so by itself. Call it first to learn the keys.
    pub async fn complete_key(&self, columns: &mut Vec<u16>, rows: &mut Batch) -> Result<()> {
        self.schema().check_batch(columns, rows)?;
        self.grid.router.complete_key(self.definition(), columns, rows).await
    }

    /// Whether such a write needs [`UntypedCache::complete_key`].
    #[inline]
    pub(crate) fn lacks_key(&self, kind: ChangeKind, columns: &[u16]) -> bool {
        kind.adds() && self.definition().key_left_out(columns).next().is_some()
    }

    /// A row with a key that was made for it is new, so it must not replace one whose writer chose that key.
    pub(crate) fn kind_for(&self, kind: ChangeKind, columns: &[u16]) -> ChangeKind {
        let may_clash = !self.schema().has_hidden_key() && self.definition().makes_key(columns);
        if kind == ChangeKind::Put && may_clash { ChangeKind::Insert } else { kind }
    }

    /// The change that writes these rows, with their whole key.
    pub(crate) async fn change(&self, kind: ChangeKind, columns: &[u16], rows: Batch) -> Result<Change> {
        let mut change = Change { cache: self.definition().id, kind, columns: columns.to_vec(), rows };
        if self.lacks_key(kind, columns) {
            change.kind = self.kind_for(kind, columns);
            Box::pin(self.complete_key(&mut change.columns, &mut change.rows)).await?;
        }
        Ok(change)
    }
}
