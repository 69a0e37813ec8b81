//! A restore's caches hold their names from the start, but nobody can open them until all its rows are there.

use std::sync::Arc;

use crate::{CacheDef, CacheId, CacheSpec, ClusterMap, Error, Result};

/// What a restore asks of the catalog. Each is harmless to repeat.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum RestoreStep {
    /// Creates caches that cannot be opened yet, all or none. A parent may be an earlier one of this restore.
    Create(Vec<CacheSpec>),
    /// Lets these caches be opened, all at once, unless one has been dropped.
    Finish(Vec<CacheId>),
    /// Drops the caches that the restore has created, unless it has finished.
    Abandon,
}

impl ClusterMap {
    /// The caches that can be opened, parents before their children.
    pub fn whole_caches(&self) -> impl Iterator<Item = &Arc<CacheDef>> {
        self.caches.values().filter(|cache| !self.restoring.contains_key(&cache.id))
    }

    /// Refuses a cache that a restore has not finished filling.
    pub fn check_whole(&self, cache: &CacheDef) -> Result<()> {
        if !self.restoring.contains_key(&cache.id) {
            return Ok(());
        }
        Err(Error::unavailable(format!(
            "`{}` is not whole, as its restore has not finished; wait for `wasmgrid restore`, or if that was stopped, \
             run it again or drop the cache",
            cache.name
        )))
    }
}
