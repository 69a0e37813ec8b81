//! The catalog's caches, by id and by name.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use crate::{CacheDef, CacheId};

/// Every cache. It reads as a map by id.
#[derive(
    Clone, Debug, Default, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct Caches {
    by_id: BTreeMap<CacheId, Arc<CacheDef>>,
    /// In lower case, and made when first needed. Every call of a job looks names up, on both sides.
    #[serde(skip)]
    #[rkyv(with = rkyv::with::Skip)]
    by_name: OnceLock<Arc<BTreeMap<Arc<str>, CacheId>>>,
}

impl Caches {
    /// Adds a cache whose name is free, or replaces the one with its id.
    pub fn insert(&mut self, cache: Arc<CacheDef>) {
        self.remove(cache.id);
        if let Some(by_name) = self.by_name.get_mut() {
            Arc::make_mut(by_name).insert(cache.name.to_ascii_lowercase().into(), cache.id);
        }
        self.by_id.insert(cache.id, cache);
    }

    /// Removes a cache, if it is there.
    pub fn remove(&mut self, id: CacheId) {
        // Where caches swap names in one change, another may have taken this one's already.
        if let Some(name) = self.by_id.remove(&id).map(|cache| cache.name.to_ascii_lowercase())
            && let Some(by_name) = self.by_name.get_mut().filter(|by_name| by_name.get(&*name) == Some(&id))
        {
            Arc::make_mut(by_name).remove(&*name);
        }
    }

    pub(crate) fn find(&self, name: &str) -> Option<&Arc<CacheDef>> {
        let named = |cache: &Arc<CacheDef>| (cache.name.to_ascii_lowercase().into(), cache.id);
        let by_name = self.by_name.get_or_init(|| Arc::new(self.by_id.values().map(named).collect()));
        self.by_id.get(by_name.get(name).or_else(|| by_name.get(&*name.to_ascii_lowercase()))?)
    }
}

impl PartialEq for Caches {
    fn eq(&self, other: &Self) -> bool {
        self.by_id == other.by_id
    }
}

impl Eq for Caches {}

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

#[cfg(test)]
mod tests {
    use wasmgrid_record::Type;

    use super::*;
    use crate::{ColumnDef, GroupId, Schema};

    fn cache(id: u32, name: &str) -> Arc<CacheDef> {
        let column = ColumnDef::new("id", Type::Int);
        let schema = Schema::new(&[column], &["id".to_owned()], None).unwrap();
        Arc::new(CacheDef::new(CacheId(id), GroupId(id), name, schema))
    }

    #[test]
    fn names_follow_every_change_and_are_not_sent() {
        let mut caches = Caches::from_iter([cache(1, "Orders"), cache(2, "lines")]);
        let encode = |caches: &Caches| rkyv::to_bytes::<rkyv::rancor::Error>(caches).unwrap().to_vec();
        let (id_of, sent) = (|caches: &Caches, name| caches.find(name).map(|cache| cache.id.0), encode(&caches));
        assert_eq!((id_of(&caches, "ORDERS"), encode(&caches)), (Some(1), sent));
        caches.remove(CacheId(1));
        assert_eq!(id_of(&caches, "orders"), None);
        caches.insert(cache(2, "orders"));
        assert_eq!((id_of(&caches, "orders"), id_of(&caches, "lines")), (Some(2), None));
        [cache(3, "lines"), cache(2, "LINES"), cache(3, "orders")].into_iter().for_each(|it| caches.insert(it));
        assert_eq!((id_of(&caches, "orders"), id_of(&caches, "lines")), (Some(3), Some(2)));
    }
}
