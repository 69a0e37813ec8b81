//! Creating and opening caches by the type of their rows.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use wasmgrid_model::{CacheDef, CacheId, CacheSpec, ColumnDef, Error, ErrorKind, GroupId, Result};
use wasmgrid_record::FieldDef;

use crate::settings::differences;
use crate::{Cache, CacheRow, Grid, UntypedCache};

/// The pause before looking again for a cache that another client is creating.
const LOOK_EVERY: Duration = Duration::from_millis(10);

/// A cache's name and settings. Its columns come from the type of its rows.
///
/// ```
/// use wasmgrid_client::CacheConfig;
///
/// let customers = CacheConfig::new("customers").partitions(32).backups(1);
/// let invoices = CacheConfig::new("invoices").colocate_with("customers");
/// let countries = CacheConfig::new("countries").replicated();
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct CacheConfig(CacheSpec);

impl CacheConfig {
    /// A cache of this name, in a group of its own with 64 partitions and 2 backups, on disk, on all nodes.
    pub fn new(name: impl Into<String>) -> Self {
        Self(CacheSpec { name: name.into(), ..CacheSpec::default() })
    }

    /// The key's columns in order, for a type that marks no field `#[key]`.
    pub fn key(self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self(CacheSpec { key: columns.into_iter().map(Into::into).collect(), ..self.0 })
    }

    /// The key column that places the rows, for a type that marks no field `#[affinity]`.
    pub fn affinity(self, column: impl Into<String>) -> Self {
        Self(CacheSpec { affinity: Some(column.into()), ..self.0 })
    }

    /// Adds an ordered index on a column, as `#[index]` does.
    pub fn index(mut self, column: impl Into<String>) -> Self {
        self.0.indexes.push(column.into());
        self
    }

    /// Joins the group of `parent`, so that rows with equal affinity keys share a partition.
    ///
    /// The group sets the partitions, backups, disk and nodes. Each row needs a row of `parent` with its affinity key.
    pub fn colocate_with(self, parent: impl Into<String>) -> Self {
        Self(CacheSpec { colocate_with: Some(parent.into()), ..self.0 })
    }

    /// Lets a colocated cache hold rows that have no parent row.
    pub fn allow_orphans(self) -> Self {
        Self(CacheSpec { allow_orphans: true, ..self.0 })
    }

    /// Keeps all the rows on every node, where any job or query can read them.
    pub fn replicated(self) -> Self {
        Self(CacheSpec { replicated: true, ..self.0 })
    }

    /// The number of partitions, which can never change.
    pub fn partitions(self, count: u32) -> Self {
        Self(CacheSpec { partitions: Some(count), ..self.0 })
    }

    /// The copies of each partition beside its primary.
    pub fn backups(self, count: u32) -> Self {
        Self(CacheSpec { backups: Some(count), ..self.0 })
    }

    /// Skips the disk. A partition is then lost when all the nodes that hold it stop.
    pub fn memory_only(self) -> Self {
        Self(CacheSpec { memory_only: true, ..self.0 })
    }

    /// Keeps the group to the nodes that were started with this `--label`.
    pub fn on_nodes(self, label: impl Into<String>) -> Self {
        Self(CacheSpec { on_nodes: Some(label.into()), ..self.0 })
    }

    /// The `Timestamp` column that says when each row expires. A null is never.
    pub fn expire_column(self, column: impl Into<String>) -> Self {
        Self(CacheSpec { expire_column: Some(column.into()), ..self.0 })
    }

    /// Has a write that does not name the expiry column set it this far ahead.
    pub fn expire_after(self, time: Duration) -> Self {
        Self(CacheSpec { expire_after: Some(time), ..self.0 })
    }

    /// Keeps the rows of a memory-only cache under this size, by dropping those least recently used.
    pub fn evict_above(self, bytes: u64) -> Self {
        Self(CacheSpec { evict_above: Some(bytes), ..self.0 })
    }

    /// Keeps the cache's changes for this long, so that it can be watched.
    pub fn keep_changes(self, time: Duration) -> Self {
        Self(CacheSpec { keep_changes: Some(time), ..self.0 })
    }

    /// These settings together with those that the fields' marks make, still without columns.
    fn settings(&self, fields: &[FieldDef<'_>]) -> CacheSpec {
        let marked = |mark: fn(&FieldDef<'_>) -> bool| {
            fields.iter().filter(move |field| mark(field)).map(|field| field.name.to_owned())
        };
        let mut spec = self.0.clone();
        if spec.key.is_empty() {
            spec.key = marked(|field| field.key).collect();
        }
        spec.affinity = spec.affinity.or_else(|| marked(|field| field.affinity).next());
        spec.indexes.extend(marked(|field| field.index));
        spec
    }

    /// The request for a new cache, once it is sure that the fields can then be opened on it.
    fn spec(&self, fields: &[FieldDef<'_>]) -> Result<CacheSpec> {
        let column = |field: &FieldDef<'_>| {
            let untyped =
                || Error::refused(format!("field `{}` has no one type for its column; give it one", field.name));
            let ty = field.ty.for_new_column().ok_or_else(untyped)?;
            Ok(ColumnDef { nullable: field.nullable, ..ColumnDef::new(field.name, ty) })
        };
        let spec = CacheSpec { columns: fields.iter().map(column).collect::<Result<_>>()?, ..self.settings(fields) };
        if spec.key.is_empty() {
            return Err(Error::refused(format!(
                "`{}` needs a key: mark fields #[key], name them with `CacheConfig::key`, or hold `Keyed` rows",
                spec.name
            )));
        }
        let (id, group, name, schema) = (CacheId::default(), GroupId::default(), spec.name.clone(), spec.schema()?);
        CacheDef::new(id, group, name, schema).bind(fields)?;
        Ok(spec)
    }
}

impl Grid {
    /// Opens a cache that exists. `T` may have fields for only some of its columns.
    ///
    /// It is refused if a field's name, type, `#[key]` or `#[affinity]` disagrees with the cache.
    pub async fn cache<T: CacheRow>(&self, name: &str) -> Result<Cache<T>> {
        Cache::bind(self.untyped(name).await?)
    }

    /// Creates a cache with a column for each field of `T`. It needs an admin's credentials.
    ///
    /// It fails with [`ErrorKind::AlreadyExists`] if the name is taken.
    pub async fn create<T: CacheRow>(&self, config: CacheConfig) -> Result<Cache<T>> {
        Cache::bind(self.create_untyped(&config.spec(&T::fields()?)?).await?)
    }

    /// Opens a cache, creating it first if need be. Clients that do so at once all get the same one.
    ///
    /// It is refused if the cache exists with other settings, and the error lists them. A partition or backup count
    /// that `config` leaves out matches any.
    pub async fn get_or_create<T: CacheRow>(&self, config: CacheConfig) -> Result<Cache<T>> {
        let (fields, start) = (T::fields()?, Instant::now());
        loop {
            match self.untyped(&config.0.name).await {
                Ok(cache) => return self.matching(cache, &config.settings(&fields)).and_then(Cache::bind),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
            match self.create_untyped(&config.spec(&fields)?).await {
                Err(error) if error.kind() == ErrorKind::AlreadyExists && start.elapsed() < self.timeout() => {
                    sleep(LOOK_EVERY).await;
                }
                created => return created.and_then(Cache::bind),
            }
        }
    }

    /// Refuses a cache whose settings are not those wanted, and lists the differences.
    pub fn matching(&self, cache: UntypedCache, wanted: &CacheSpec) -> Result<UntypedCache> {
        let differences = differences(wanted, cache.definition(), &self.map())?;
        if differences.is_empty() {
            return Ok(cache);
        }
        Err(Error::refused(format!(
            "`{}` exists with other settings ({}); ask for those, or drop it first",
            cache.definition().name,
            differences.join("; ")
        )))
    }
}
