//! Caches: what a user asks for, and what the cluster keeps.

use crate::limits::{BACKUPS_MAX, CACHES_MAX, CLUSTER_PARTITIONS_MAX, PARTITIONS_MAX};
use crate::names::check_name;
use crate::{CacheId, ClusterMap, ColumnDef, Error, ErrorKind, GroupId, Result, Schema, unknown_name};

/// A request for a cache.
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
pub struct CacheSpec {
    /// Letters, digits, `_` and `-`.
    pub name: String,
    /// Its columns.
    pub columns: Vec<ColumnDef>,
    /// The names of the key's columns.
    pub key: Vec<String>,
    /// The key column that places the rows.
    pub affinity: Option<String>,
    /// The columns to index.
    pub indexes: Vec<String>,
    /// The parent, whose group it joins.
    pub colocate_with: Option<String>,
    /// Whether a row may lack a parent row.
    pub allow_orphans: bool,
    /// Whether every node holds all of it.
    pub replicated: bool,
    /// The new group's partitions.
    pub partitions: Option<u32>,
    /// The new group's copies beside the primary.
    pub backups: Option<u32>,
    /// Whether the new group skips the disk.
    pub memory_only: bool,
    /// The label of the nodes that the new group keeps to.
    pub on_nodes: Option<String>,
}

/// A cache as the catalog holds it.
#[derive(
    Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct CacheDef {
    /// Its id. A cache dropped and made again has another.
    pub id: CacheId,
    /// Its group.
    pub group: GroupId,
    /// Its name, as first written.
    pub name: String,
    /// Its columns and key.
    pub schema: Schema,
    /// The cache that it is colocated with.
    pub parent: Option<CacheId>,
    /// Whether a row may lack a parent row.
    pub allow_orphans: bool,
}

impl CacheSpec {
    /// A group's partitions unless it says otherwise.
    pub const PARTITIONS_DEFAULT: u32 = 64;
    /// A group's backups unless it says otherwise.
    pub const BACKUPS_DEFAULT: u32 = 2;

    /// The schema that it asks for.
    pub fn schema(&self) -> Result<Schema> {
        let mut schema = Schema::new(&self.columns, &self.key, self.affinity.as_deref())?;
        schema.indexes = self.indexes.iter().map(|name| schema.position(name)).collect::<Result<_>>()?;
        schema.indexes.sort_unstable();
        schema.indexes.dedup();
        Ok(schema)
    }

    /// Its schema, if the cache can be added to `map`.
    pub fn check(&self, map: &ClusterMap) -> Result<Schema> {
        check_name("cache", &self.name, "")?;
        if let Some(other) = map.find_cache(&self.name) {
            let message = format!("there is already a cache `{}`; drop it, or pick another name", other.name);
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        if map.caches.len() >= CACHES_MAX {
            return Err(Error::refused(format!("a cluster has at most {CACHES_MAX} caches; drop one first")));
        }
        let schema = self.schema()?;
        match &self.colocate_with {
            Some(parent) => self.check_child(&schema, map.cache_named(parent)?, map)?,
            None => self.check_group(map)?,
        }
        Ok(schema)
    }

    /// How many partitions its new group gets.
    pub fn partition_count(&self) -> u32 {
        if self.replicated { 1 } else { self.partitions.unwrap_or(Self::PARTITIONS_DEFAULT) }
    }

    fn check_child(&self, schema: &Schema, parent: &CacheDef, map: &ClusterMap) -> Result<()> {
        let (name, parent_name) = (&self.name, &parent.name);
        if self.replicated || self.partitions.or(self.backups).is_some() || self.memory_only || self.on_nodes.is_some()
        {
            return Err(Error::refused(format!(
                "`{name}` takes its partitions, backups, disk and nodes from `{parent_name}`; leave those settings out"
            )));
        }
        if map.group(parent.group)?.replicated {
            return Err(Error::refused(format!(
                "`{parent_name}` is replicated, so it is beside every row already; create `{name}` without colocating it"
            )));
        }
        if self.affinity.is_none() {
            return Err(Error::refused(format!(
                "name the affinity column of `{name}`: the key column that holds a `{parent_name}` row's `{}`",
                parent.schema.affinity_column().name
            )));
        }
        let (own, theirs) = (schema.affinity_column(), parent.schema.affinity_column());
        if own.ty != theirs.ty {
            return Err(Error::refused(format!(
                "the affinity column `{}` is {}, but `{parent_name}` is placed by `{}`, which is {}; give them one type",
                own.name, own.ty, theirs.name, theirs.ty
            )));
        }
        Ok(())
    }

    fn check_group(&self, map: &ClusterMap) -> Result<()> {
        if self.allow_orphans {
            return Err(Error::refused("only a colocated cache has parent rows, so only it can allow orphans"));
        }
        if self.replicated && (self.partitions.or(self.backups).is_some() || self.on_nodes.is_some()) {
            return Err(Error::refused(
                "a replicated cache is whole on every node; leave out partitions, backups and nodes",
            ));
        }
        let partitions = self.partition_count();
        if !(1..=PARTITIONS_MAX).contains(&partitions) {
            return Err(Error::refused(format!("a group has 1 to {PARTITIONS_MAX} partitions, not {partitions}")));
        }
        if let Some(backups) = self.backups.filter(|&backups| backups > BACKUPS_MAX) {
            return Err(Error::refused(format!("a group has at most {BACKUPS_MAX} backups, not {backups}")));
        }
        let existing: usize = map.groups.values().map(|group| group.partitions.len()).sum();
        if existing + partitions as usize > CLUSTER_PARTITIONS_MAX {
            return Err(Error::refused(format!(
                "a cluster has at most {CLUSTER_PARTITIONS_MAX} partitions, and this one has {existing}; ask for fewer"
            )));
        }
        let labels = || map.members.values().flat_map(|member| &member.labels).map(String::as_str);
        match &self.on_nodes {
            Some(label) if !labels().any(|known| known == label) => Err(unknown_name("node label", label, labels())),
            _ => Ok(()),
        }
    }
}

impl CacheDef {
    /// The request that would make this cache again.
    pub fn spec(&self, map: &ClusterMap) -> Result<CacheSpec> {
        let names = |columns: &[u16]| columns.iter().map(|&at| self.schema.column(at).name.clone()).collect();
        let mut spec = CacheSpec {
            name: self.name.clone(),
            columns: self.schema.columns.clone(),
            key: names(&self.schema.key),
            affinity: Some(self.schema.affinity_column().name.clone()),
            indexes: names(&self.schema.indexes),
            allow_orphans: self.allow_orphans,
            ..CacheSpec::default()
        };
        if let Some(parent) = self.parent {
            spec.colocate_with = Some(map.cache(parent)?.name.clone());
            return Ok(spec);
        }
        let group = map.group(self.group)?;
        spec.replicated = group.replicated;
        spec.partitions = (!group.replicated).then(|| group.partition_count());
        spec.backups = (!group.replicated).then_some(group.backups);
        spec.memory_only = group.memory_only;
        spec.on_nodes = group.label.clone();
        Ok(spec)
    }
}
