//! Changes to the catalog, and what each does to a cache.

use std::time::Duration;

use wasmgrid_record::Type;

use crate::names::check_name;
use crate::{
    CacheDef, CacheId, CacheSpec, ClusterMap, ColumnDef, ColumnDefault, Deployment, Error, IndexDef, Result, SqlState,
    Trigger, ViewDef,
};

/// The longest that a setting may keep a row or a change.
const LIFETIME_MAX: Duration = Duration::from_secs(100 * 366 * 24 * 3600);

/// One change to the catalog. Raft's log holds these, so a variant's name and fields must stay.
#[derive(
    Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub enum Definition {
    /// Creates a cache.
    CreateCache(Box<CacheSpec>),
    /// Drops a cache, if it is there.
    DropCache(CacheId),
    /// Changes a cache.
    AlterCache(CacheId, Alteration),
    /// Creates a view.
    SetView {
        /// The view.
        view: ViewDef,
        /// Whether it may take the place of one with its name.
        replace: bool,
    },
    /// Drops the view with this name, if it is there.
    DropView(String),
    /// Points a name to a module, which the nodes have been given.
    Deploy(Deployment),
    /// Drops the deployed job with this name.
    DropDeployment(String),
    /// Creates a trigger.
    CreateTrigger(Trigger),
    /// Drops the trigger with this name.
    DropTrigger(String),
    /// Lets the trigger with this id write these caches too, unless that closes a circle.
    TriggerWrites(u32, Vec<CacheId>),
}

/// A change to a cache. Columns are given by name.
#[derive(
    Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
#[non_exhaustive]
pub enum Alteration {
    /// Adds a column that may be null, and is so in the rows that exist.
    AddColumn(ColumnDef),
    /// Indexes the column with this name.
    AddIndex(String),
    /// Drops the index of the column with this name.
    DropIndex(String),
    /// Drops a column that is not in the key, with its cells and its indexes.
    DropColumn(String),
    /// Renames a column.
    RenameColumn {
        /// Its name.
        from: String,
        /// Its new name.
        to: String,
    },
    /// Renames the cache.
    Rename(String),
    /// Adds an index with a name.
    CreateIndex(IndexDef),
    /// Drops the index with this name.
    DropNamedIndex(String),
    /// Sets or removes a column's default. It cannot be made an identity.
    SetDefault(String, Option<ColumnDefault>),
    /// Lets a column that is not in the key be null.
    AllowNulls(String),
    /// Has a column refuse nulls from now on. The rows are not looked at, so only SQL, which does look, may send it.
    #[doc(hidden)]
    RefuseNulls(String),
    /// Frees the cache of its parent. It stays in its group.
    DropParent,
    /// Sets or clears [`CacheSpec::expire_column`].
    SetExpireColumn(Option<String>),
    /// Sets or clears [`CacheSpec::expire_after`].
    SetExpireAfter(Option<Duration>),
    /// Sets or clears [`CacheSpec::evict_above`].
    SetEvictAbove(Option<u64>),
    /// Sets or clears [`CacheSpec::keep_changes`].
    SetKeepChanges(Option<Duration>),
}

impl CacheDef {
    /// The cache, which is in `map`, after a change.
    pub fn altered(&self, alteration: Alteration, map: &ClusterMap) -> Result<Self> {
        let (mut cache, position) = (self.clone(), |name: &str| self.schema.position(name));
        match alteration {
            Alteration::AddColumn(column) => cache.add_column(column)?,
            Alteration::AddIndex(column) => cache.set_indexed(position(&column)?, true),
            Alteration::DropIndex(column) => cache.set_indexed(position(&column)?, false),
            Alteration::DropColumn(column) => cache.drop_column(position(&column)?, map)?,
            Alteration::RenameColumn { from, to } => cache.rename_column(position(&from)?, to, map)?,
            Alteration::Rename(name) => cache.rename(name, map)?,
            Alteration::CreateIndex(index) => cache.create_index(&index, map)?,
            Alteration::DropNamedIndex(name) => cache.drop_index(&name)?,
            Alteration::SetDefault(column, default) => cache.set_default(position(&column)?, default)?,
            Alteration::AllowNulls(column) => {
                let at = self.outside_key(position(&column)?, "be null")?;
                cache.schema.columns[usize::from(at)].nullable = true;
            }
            Alteration::RefuseNulls(column) => cache.schema.columns[usize::from(position(&column)?)].nullable = false,
            Alteration::DropParent => (cache.parent, cache.allow_orphans) = (None, false),
            Alteration::SetExpireColumn(column) => {
                cache.expire_column = column.as_deref().map(position).transpose()?;
                cache.expire_after = cache.expire_after.filter(|_| column.is_some());
            }
            Alteration::SetExpireAfter(time) => cache.expire_after = time,
            Alteration::SetEvictAbove(bytes) => cache.evict_above = bytes,
            Alteration::SetKeepChanges(time) => {
                cache.feed_generation += u32::from(self.keep_changes.is_none() && time.is_some());
                cache.keep_changes = time;
            }
        }
        cache.check_lifetimes(map.group(cache.group)?.memory_only, map)?;
        Ok(cache)
    }

    /// Whether its rows can go without anybody deleting them.
    pub fn loses_rows(&self) -> bool {
        self.expire_column.is_some() || self.evict_above.is_some()
    }

    /// Refuses settings for expiry, eviction and kept changes that disagree with each other or with related caches.
    pub(crate) fn check_lifetimes(&self, memory_only: bool, map: &ClusterMap) -> Result<()> {
        let refuse = |message: String| Err(Error::refused(message).with_state(SqlState::INVALID_PARAMETER_VALUE));
        if let Some(at) = self.expire_column {
            let ColumnDef { name, ty, .. } = self.schema.column(self.outside_key(at, "say when a row expires")?);
            if *ty != Type::Timestamp {
                return refuse(format!("the expiry column `{name}` is {ty}; name a timestamp column"));
            }
        } else if self.expire_after.is_some() {
            return refuse("--expire-after sets a row's expiry column; name that with --expire-column".into());
        }
        if self.expire_after.is_some_and(|time| time < Duration::from_millis(1) || time > LIFETIME_MAX) {
            return refuse("--expire-after takes a time from 1ms to 100 years".into());
        }
        if self.keep_changes.is_some_and(|time| time < Duration::from_secs(1) || time > LIFETIME_MAX) {
            return refuse("--keep-changes takes a time from 1s to 100 years".into());
        }
        if self.evict_above == Some(0) {
            return refuse("--evict-above takes a size above 0".into());
        }
        if self.evict_above.is_some() && !memory_only {
            return refuse(format!("--evict-above drops rows for good, so `{}` needs --memory-only", self.name));
        }
        let children = map.caches_of(self.group).filter(|it| it.parent == Some(self.id)).map(|child| (self, &**child));
        let mut pairs = children.chain(self.parent.and_then(|id| Some((&**map.caches.get(&id)?, self))));
        match pairs.find(|(parent, child)| parent.loses_rows() && !child.allow_orphans) {
            Some((parent, child)) => refuse(format!(
                "rows of `{}` cannot expire or be evicted while `{}` needs them as parents; create that with \
                 --allow-orphans",
                parent.name, child.name
            )),
            None => Ok(()),
        }
    }

    fn add_column(&mut self, column: ColumnDef) -> Result<()> {
        if !column.nullable || !column.is_shown() {
            let message = "an added column is null in the existing rows, so it cannot be `not null`; SQL's ALTER TABLE can fill it";
            return Err(Error::refused(message).with_state(SqlState::FEATURE_NOT_SUPPORTED));
        }
        if self.schema.columns.contains(&column) { Ok(()) } else { self.schema.add_column(column) }
    }

    fn drop_column(&mut self, at: u16, map: &ClusterMap) -> Result<()> {
        let dropped = self.schema.column(self.outside_key(at, "be dropped")?).dropped();
        let name = &dropped.name;
        map.check_unused(&self.name, Some(name))?;
        if self.expire_column == Some(at) {
            let message = format!("`{name}` says when a row expires; first turn that off, with --expire-column off");
            return Err(Error::refused(message).with_state(SqlState::DEPENDENT_OBJECTS_STILL_EXIST));
        }
        if self.schema.shown().count() == 1 {
            let message = format!("`{name}` is the last column of `{}`; drop the cache", self.name);
            return Err(Error::refused(message).with_state(SqlState::FEATURE_NOT_SUPPORTED));
        }
        for index in self.indexes().iter().filter(|index| index.columns.iter().any(|(column, _)| column == name)) {
            self.drop_index(&index.name)?;
        }
        self.schema.columns[usize::from(at)] = dropped;
        Ok(())
    }

    fn rename_column(&mut self, at: u16, to: String, map: &ClusterMap) -> Result<()> {
        let column = self.schema.column(at).clone();
        map.check_unused(&self.name, Some(&column.name))?;
        if !to.eq_ignore_ascii_case(&column.name) {
            self.schema.check_free(&to)?;
        }
        let indexed = self.named_indexes.iter_mut().flat_map(|index| &mut index.columns);
        indexed.filter(|(name, _)| *name == column.name).for_each(|(name, _)| name.clone_from(&to));
        self.replace_column(at, ColumnDef { name: to, ..column })
    }

    fn set_default(&mut self, at: u16, default: Option<ColumnDefault>) -> Result<()> {
        let old = self.schema.column(at);
        let new = ColumnDef { default, ..old.clone() };
        if old.is_identity() || new.is_identity() {
            let message = format!("whether `{}` is an identity cannot be changed", old.name);
            return Err(Error::refused(message).with_state(SqlState::FEATURE_NOT_SUPPORTED));
        }
        self.replace_column(at, new)
    }

    fn replace_column(&mut self, at: u16, column: ColumnDef) -> Result<()> {
        column.check().map(|()| self.schema.columns[usize::from(at)] = column)
    }

    fn rename(&mut self, name: String, map: &ClusterMap) -> Result<()> {
        check_name("cache", &name, "")?;
        map.check_unused(&self.name, None)?;
        if !name.eq_ignore_ascii_case(&self.name) {
            map.check_free(&name)?;
        }
        self.name = name;
        Ok(())
    }

    /// The position, unless that column is in the key, which `cannot` do something.
    fn outside_key(&self, at: u16, cannot: &str) -> Result<u16> {
        if !self.schema.key.contains(&at) {
            return Ok(at);
        }
        let message =
            format!("`{}` is in the key of `{}`, so it cannot {cannot}", self.schema.column(at).name, self.name);
        Err(Error::refused(message).with_state(SqlState::FEATURE_NOT_SUPPORTED))
    }
}
