//! Creating a cache on the test grid.

use std::sync::Arc;

use wasmgrid_model::{Assignment, CacheDef, CacheId, CacheSpec, ColumnDef, Group, GroupId};
use wasmgrid_store::Partition;

use super::{Grid, convert};
use crate::Result;

/// A cache about to be created. Its settings are the flags of `wasmgrid cache create`.
#[must_use = "the cache exists only after `create`"]
pub struct NewCache<'a> {
    grid: &'a mut Grid,
    columns: String,
    spec: CacheSpec,
}

impl<'a> NewCache<'a> {
    pub(super) fn new(grid: &'a mut Grid, name: &str, columns: &str) -> Self {
        Self { grid, columns: columns.into(), spec: CacheSpec { name: name.into(), ..CacheSpec::default() } }
    }

    /// The key's columns, in order.
    pub fn key<'k>(self, columns: impl IntoIterator<Item = &'k str>) -> Self {
        self.with(|spec| spec.key = columns.into_iter().map(String::from).collect())
    }

    /// The key column that places the rows.
    pub fn affinity(self, column: &str) -> Self {
        self.with(|spec| spec.affinity = Some(column.into()))
    }

    /// Adds an index on a column.
    pub fn index(self, column: &str) -> Self {
        self.with(|spec| spec.indexes.push(column.into()))
    }

    /// Joins the group of `parent`.
    pub fn colocate_with(self, parent: &str) -> Self {
        self.with(|spec| spec.colocate_with = Some(parent.into()))
    }

    /// Allows rows that have no parent row.
    pub fn allow_orphans(self) -> Self {
        self.with(|spec| spec.allow_orphans = true)
    }

    /// Makes it readable by every job.
    pub fn replicated(self) -> Self {
        self.with(|spec| spec.replicated = true)
    }

    /// The number of partitions.
    pub fn partitions(self, count: u32) -> Self {
        self.with(|spec| spec.partitions = Some(count))
    }

    /// Creates it, unless a cluster would refuse it.
    pub fn create(self) -> Result<()> {
        let Self { grid, columns, mut spec } = self;
        spec.columns = ColumnDef::parse_list(&columns).map_err(convert)?;
        let schema = spec.check(&grid.map).map_err(convert)?;
        let parent = spec.colocate_with.as_ref().map(|name| grid.definition(name).cloned()).transpose()?;
        let map = Arc::make_mut(&mut grid.map);
        map.last_id += 1;
        let (id, group) = (CacheId(map.last_id), parent.as_ref().map_or(GroupId(map.last_id), |parent| parent.group));
        let partitions = 0..spec.partition_count();
        map.groups.entry(group).or_insert_with(|| {
            let (name, replicated) = (spec.name.clone(), spec.replicated);
            let partitions = partitions.clone().map(|_| Assignment::default()).collect();
            Arc::new(Group { id: group, name, replicated, backups: 0, memory_only: true, label: None, partitions })
        });
        let (parent, allow_orphans) = (parent.map(|parent| parent.id), spec.allow_orphans);
        map.caches.insert(Arc::new(CacheDef { parent, allow_orphans, ..CacheDef::new(id, group, spec.name, schema) }));

        let caches: Vec<_> = map.caches_of(group).cloned().collect();
        let empty = || partitions.map(|_| Partition::new(&grid.memory)).collect();
        grid.groups.entry(group).or_insert_with(empty).iter().for_each(|partition| partition.set_caches(&caches));
        Ok(())
    }

    pub(super) fn with(mut self, change: impl FnOnce(&mut CacheSpec)) -> Self {
        change(&mut self.spec);
        self
    }
}
