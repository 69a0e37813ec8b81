//! The catalog's caches, by id, name and group.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use crate::{CacheDef, CacheId, GroupId};

/// Every cache. It reads as a map by id.
#[derive(
    Clone, Debug, Default, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct Caches {
    by_id: BTreeMap<CacheId, Arc<CacheDef>>,
    /// Made when first needed. Every call of a job looks names up, on both sides.
    #[serde(skip)]
    #[rkyv(with = rkyv::with::Skip)]
    index: OnceLock<Arc<Index>>,
}

#[derive(Clone, Debug, Default)]
struct Index {
    /// In lower case.
    by_name: BTreeMap<Arc<str>, CacheId>,
    by_group: BTreeSet<(GroupId, CacheId)>,
}

impl Caches {
    /// Adds a cache whose name is free, or replaces the one with its id.
    pub fn insert(&mut self, cache: Arc<CacheDef>) {
        self.remove(cache.id);
        if let Some(index) = self.index.get_mut() {
            Arc::make_mut(index).add(&cache);
        }
        self.by_id.insert(cache.id, cache);
    }

    /// Removes a cache, if it is there.
    pub fn remove(&mut self, id: CacheId) {
        if let Some((cache, index)) = self.by_id.remove(&id).zip(self.index.get_mut()) {
            let (Index { by_name, by_group }, name) = (Arc::make_mut(index), cache.name.to_ascii_lowercase());
            by_group.remove(&(cache.group, id));
            // Where caches swap names in one change, another may have taken this one's already.
            if by_name.get(&*name) == Some(&id) {
                by_name.remove(&*name);
            }
        }
    }

    pub(crate) fn find(&self, name: &str) -> Option<&Arc<CacheDef>> {
        let by_name = &self.index().by_name;
        self.by_id.get(by_name.get(name).or_else(|| by_name.get(&*name.to_ascii_lowercase()))?)
    }

    pub(crate) fn of(&self, group: GroupId) -> impl Iterator<Item = &Arc<CacheDef>> {
        self.index().by_group.range((group, CacheId(0))..=(group, CacheId(u32::MAX))).map(|(_, id)| &self.by_id[id])
    }

    fn index(&self) -> &Index {
        self.index.get_or_init(|| {
            let mut index = Index::default();
            self.by_id.values().for_each(|cache| index.add(cache));
            Arc::new(index)
        })
    }
}

impl Index {
    fn add(&mut self, cache: &CacheDef) {
        self.by_name.insert(cache.name.to_ascii_lowercase().into(), cache.id);
        self.by_group.insert((cache.group, cache.id));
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
    use crate::{ColumnDef, Schema};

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
        assert_eq!([1, 2, 3].map(|group| caches.of(GroupId(group)).count()), [0, 1, 1]);
    }
}
