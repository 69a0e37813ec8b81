//! Caches: what a user asks for, and what the cluster keeps.

use std::time::Duration;

use crate::limits::{BACKUPS_MAX, CACHES_MAX, CLUSTER_PARTITIONS_MAX, NAME_BYTES_MAX, PARTITIONS_MAX};
use crate::names::check_name;
use crate::{CacheId, ClusterMap, ColumnDef, Error, GroupId, IndexDef, Result, Schema, Visibility, unknown_name};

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
    /// Whether a hidden column tells the rows apart. `key` then has at most the affinity column.
    #[serde(default)]
    pub hidden_key: bool,
    /// The name of the key's constraint, if SQL gave it one.
    #[serde(default)]
    pub key_name: Option<String>,
    /// The indexes that have names of their own.
    #[serde(default)]
    pub named_indexes: Vec<IndexDef>,
    /// The timestamp column that says when a row expires.
    #[serde(default)]
    pub expire_column: Option<String>,
    /// How far ahead a write that does not name that column sets it.
    #[serde(default)]
    pub expire_after: Option<Duration>,
    /// The bytes of rows above which the least recently used are dropped.
    #[serde(default)]
    pub evict_above: Option<u64>,
    /// How long changes are kept for watchers.
    #[serde(default)]
    pub keep_changes: Option<Duration>,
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
    /// The name of the key's constraint, if SQL gave it one.
    #[serde(default)]
    pub key_name: Option<String>,
    /// The indexes that have names of their own.
    #[serde(default)]
    pub named_indexes: Vec<IndexDef>,
    /// The timestamp column that says when a row expires.
    #[serde(default)]
    pub expire_column: Option<u16>,
    /// How far ahead a write that does not name that column sets it.
    #[serde(default)]
    pub expire_after: Option<Duration>,
    /// The bytes of rows above which the least recently used are dropped.
    #[serde(default)]
    pub evict_above: Option<u64>,
    /// How long changes are kept for watchers.
    #[serde(default)]
    pub keep_changes: Option<Duration>,
    /// Rises whenever the kept changes start afresh, so that a watcher cannot go on across the gap.
    #[serde(default)]
    pub feed_generation: u32,
    /// The id of each of its triggers, with the index of the first map that had it.
    #[serde(default)]
    pub triggers: Vec<(u32, u64)>,
}

impl CacheSpec {
    /// A group's partitions unless it says otherwise.
    pub const PARTITIONS_DEFAULT: u32 = 64;
    /// A group's backups unless it says otherwise.
    pub const BACKUPS_DEFAULT: u32 = 2;

    /// The schema that it asks for.
    pub fn schema(&self) -> Result<Schema> {
        let mut columns = self.columns.clone();
        if self.hidden_key && columns.iter().all(|column| column.visibility != Visibility::Hidden) {
            columns.push(ColumnDef::hidden_key());
        }
        // All rows of a replicated cache are in one partition, whichever column places them.
        let affinity = self.affinity.as_ref().or(self.key.first().filter(|_| self.replicated));
        let mut schema = Schema::new(&columns, &self.key, affinity.map(String::as_str))?;
        let named = self.named_indexes.iter().map(|index| index.leading(&schema));
        schema.indexes = self.indexes.iter().map(|name| schema.position(name)).chain(named).collect::<Result<_>>()?;
        schema.indexes.sort_unstable();
        schema.indexes.dedup();
        Ok(schema)
    }

    /// Its schema, if the cache can be added to `map`.
    pub fn check(&self, map: &ClusterMap) -> Result<Schema> {
        self.define(map).map(|cache| cache.schema)
    }

    /// The cache that it would add to `map`, if it can be added.
    pub fn define(&self, map: &ClusterMap) -> Result<CacheDef> {
        check_name("cache", &self.name, "")?;
        map.check_free(&self.name)?;
        if map.caches.len() >= CACHES_MAX {
            return Err(Error::refused(format!("a cluster has at most {CACHES_MAX} caches; drop one first")));
        }
        let schema = self.schema()?;
        let parent = self.colocate_with.as_ref().map(|name| map.cache_named(name)).transpose()?;
        match parent {
            Some(parent) => self.check_child(&schema, parent, map)?,
            None => self.check_group(map)?,
        }
        let id = CacheId(map.last_id + 1);
        let mut cache = CacheDef {
            parent: parent.map(|parent| parent.id),
            allow_orphans: self.allow_orphans,
            key_name: self.key_name.clone(),
            expire_column: self.expire_column.as_ref().map(|name| schema.position(name)).transpose()?,
            expire_after: self.expire_after,
            evict_above: self.evict_above,
            keep_changes: self.keep_changes,
            ..CacheDef::new(id, parent.map_or(GroupId(id.0), |parent| parent.group), self.name.clone(), schema)
        };
        if self.key_name.as_ref().is_some_and(|name| name.len() > NAME_BYTES_MAX) {
            return Err(Error::refused(format!("a key's name has at most {NAME_BYTES_MAX} bytes")));
        }
        self.named_indexes.iter().try_for_each(|index| cache.name_index(index, map))?;
        cache
            .check_lifetimes(self.memory_only || map.groups.get(&cache.group).is_some_and(|it| it.memory_only), map)?;
        Ok(cache)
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
        if !parent.schema.affinity_column().is_shown() {
            return Err(Error::refused(format!("`{parent_name}` has no key, so no row can refer to one of its rows")));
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
    /// A cache with no parent and no settings.
    pub fn new(id: CacheId, group: GroupId, name: impl Into<String>, schema: Schema) -> Self {
        Self {
            id,
            group,
            name: name.into(),
            schema,
            parent: None,
            allow_orphans: false,
            key_name: None,
            named_indexes: Vec::new(),
            expire_column: None,
            expire_after: None,
            evict_above: None,
            keep_changes: None,
            feed_generation: 0,
            triggers: Vec::new(),
        }
    }

    /// The name of its key's constraint.
    pub fn key_name(&self) -> String {
        self.key_name.clone().unwrap_or_else(|| format!("{}_pkey", self.name))
    }

    /// The request that would make this cache again.
    pub fn spec(&self, map: &ClusterMap) -> Result<CacheSpec> {
        let name = |at: u16| Some(self.schema.column(at)).filter(|it| it.is_shown()).map(|it| it.name.clone());
        let names = |columns: &[u16]| columns.iter().copied().filter_map(name).collect();
        let mut spec = CacheSpec {
            name: self.name.clone(),
            columns: self.schema.columns.clone(),
            key: names(&self.schema.key),
            affinity: name(self.schema.affinity),
            indexes: names(&self.schema.indexes),
            allow_orphans: self.allow_orphans,
            hidden_key: self.schema.has_hidden_key(),
            key_name: self.key_name.clone(),
            named_indexes: self.named_indexes.clone(),
            expire_column: self.expire_column.and_then(name),
            expire_after: self.expire_after,
            evict_above: self.evict_above,
            keep_changes: self.keep_changes,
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
