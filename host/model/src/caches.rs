//! The catalog's caches, by id and by name.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use crate::{CacheDef, CacheId};

/// Every cache. It reads as a map by id.
#[derive(
    Clone,
    Debug,
    Default,
    PartialEq,
    Eq,
    serde::Serialize,
    serde::Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub struct Caches {
    by_id: BTreeMap<CacheId, Arc<CacheDef>>,
    /// In lower case. Every call of a job looks names up, on both sides.
    by_name: BTreeMap<String, CacheId>,
}

impl Caches {
    /// Adds a cache whose name is free, or replaces the one with its id and name.
    pub fn insert(&mut self, cache: Arc<CacheDef>) {
        self.by_name.insert(cache.name.to_ascii_lowercase(), cache.id);
        self.by_id.insert(cache.id, cache);
    }

    /// Removes a cache, if it is there.
    pub fn remove(&mut self, id: CacheId) {
        if let Some(cache) = self.by_id.remove(&id) {
            self.by_name.remove(&cache.name.to_ascii_lowercase());
        }
    }

    pub(crate) fn find(&self, name: &str) -> Option<&Arc<CacheDef>> {
        self.by_id.get(self.by_name.get(name).or_else(|| self.by_name.get(&name.to_ascii_lowercase()))?)
    }
}

impl Deref for Caches {
    type Target = BTreeMap<CacheId, Arc<CacheDef>>;

    fn deref(&self) -> &Self::Target {
        &self.by_id
    }
}

impl FromIterator<Arc<CacheDef>> for Caches {
    fn from_iter<I: IntoIterator<Item = Arc<CacheDef>>>(caches: I) -> Self {
        let mut all = Self::default();
        caches.into_iter().for_each(|cache| all.insert(cache));
        all
    }
}
