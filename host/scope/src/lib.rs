//! What a job may read and write.
//!
//! A [`Session`] has a method for each function of the WIT's `data` interface, and takes nothing that a guest sends on
//! trust. The sandbox calls it for a component, and the SDK's test grid for a job compiled natively.

mod cursors;
mod read;
#[cfg(test)]
mod tests;
mod write;

use std::sync::Arc;

use wasmgrid_model::{CacheDef, Change, ClusterMap, Error, Group, Memory, Result, partition_of};
use wasmgrid_record::{Batch, FieldDef, Value, ValueRef, cells};
pub use wasmgrid_store::LocalTable as Table;
use wasmgrid_store::{Draft, Snapshot};

use crate::cursors::Cursors;

/// The different caches and sets of fields that one call may open.
const HANDLES_MAX: usize = 256;

/// The rows that one run of a job is given.
#[derive(Clone)]
pub struct Scope {
    /// The catalog. Only its caches and groups are looked at.
    pub map: Arc<ClusterMap>,
    /// The group.
    pub group: Arc<Group>,
    /// Each partition's number and snapshot, in rising order. There is at least one, and a job that writes has one.
    pub partitions: Vec<(u32, Snapshot)>,
    /// The affinity key that narrows the scope, as its column holds it.
    pub key: Option<Value>,
    /// Whether the job may write.
    pub writes: bool,
}

/// What a session needs from outside its partitions.
pub trait Surroundings: Send + Sync {
    /// A snapshot of a replicated group.
    fn replicated(&self, group: &Group) -> Result<Snapshot>;

    /// Runs a query over the tables that `tables` gives by name. Returns its columns' names and at least one batch.
    fn sql(
        &self,
        query: &str,
        parameters: &[Value],
        tables: &mut dyn FnMut(&str) -> Result<Table>,
    ) -> Result<(Vec<String>, Vec<Batch>)>;
}

/// One run of a job: its open caches, its cursors and its writes.
pub struct Session {
    view: View,
    handles: Vec<Handle>,
    cursors: Cursors,
    read: Read,
}

/// How much a job has read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Read {
    /// Rows.
    pub rows: u64,
    /// The size of the columns that it asked for.
    pub bytes: u64,
}

/// The snapshots that a session reads.
struct View {
    scope: Scope,
    surroundings: Arc<dyn Surroundings>,
    draft: Option<Draft>,
    replicated: Vec<Snapshot>,
}

/// An open cache, with buffers that spare each `get` and `put` its allocations.
struct Handle {
    cache: Arc<CacheDef>,
    /// Its snapshot, if it is replicated.
    replicated: Option<Snapshot>,
    /// The position of each field's column.
    columns: Vec<u16>,
    key: Batch,
    row: Batch,
    change: Option<Change>,
}

impl Session {
    /// A session with nothing open. The results of its queries count against `memory` until they are read.
    pub fn new(scope: Scope, surroundings: Arc<dyn Surroundings>, memory: &Memory) -> Self {
        let draft = scope.writes.then(|| Draft::new(scope.partitions[0].1.clone()));
        Self {
            view: View { scope, surroundings, draft, replicated: Vec::new() },
            handles: Vec::new(),
            cursors: Cursors::new(memory),
            read: Read::default(),
        }
    }

    /// What it was given.
    pub fn scope(&self) -> &Scope {
        &self.view.scope
    }

    /// How much it has read so far.
    pub fn read(&self) -> Read {
        self.read
    }

    /// The net effect of its writes.
    pub fn into_changes(self) -> Vec<Change> {
        self.view.draft.map(Draft::into_changes).unwrap_or_default()
    }

    /// Opens a cache with these fields, or with all its columns if there are none.
    pub fn open(&mut self, name: &str, fields: &[FieldDef<'_>]) -> Result<u32> {
        let (cache, replicated) = self.view.find(name)?;
        let columns = if fields.is_empty() { cache.schema.all() } else { cache.bind(fields)? };
        let same = |handle: &Handle| handle.cache.id == cache.id && handle.columns == columns;
        if let Some(at) = self.handles.iter().position(same) {
            return Ok(at as u32);
        }
        if self.handles.len() == HANDLES_MAX {
            return Err(Error::refused(format!(
                "a call opens at most {HANDLES_MAX} different caches and sets of fields"
            )));
        }
        let (key, row) = (cache.key_batch(), cache.schema.batch(&columns)?);
        self.handles.push(Handle { cache, replicated, columns, key, row, change: None });
        Ok(self.handles.len() as u32 - 1)
    }

    /// The definition of an open cache.
    pub fn describe(&self, cache: u32) -> Result<&Arc<CacheDef>> {
        Ok(&self.handles.get(cache as usize).ok_or_else(|| no_handle(cache))?.cache)
    }
}

impl View {
    /// The cache with this name, with its snapshot if it is replicated, unless the job may not open it.
    fn find(&mut self, name: &str) -> Result<(Arc<CacheDef>, Option<Snapshot>)> {
        let Scope { map, group: own, partitions, .. } = &self.scope;
        let cache = map.cache_named(name)?;
        let (id, group) = (cache.id, map.group(cache.group)?);
        let snapshot = if group.id == own.id {
            &partitions[0].1
        } else if !group.replicated {
            return Err(Error::refused(format!(
                "`{}` is not colocated with `{}`, so its rows are outside this job's scope; create one with \
                 `--colocate-with` the other, or make it `--replicated`",
                cache.name, own.name
            )));
        } else if let Some(at) = self.replicated.iter().position(|snapshot| snapshot.cache(id).is_ok()) {
            &self.replicated[at]
        } else {
            self.replicated.push_mut(self.surroundings.replicated(group)?)
        };
        Ok((snapshot.cache(id)?.clone(), group.replicated.then(|| snapshot.clone())))
    }

    /// The snapshot at this place in the scope, with the job's writes.
    #[inline]
    fn snapshot(&self, at: usize) -> &Snapshot {
        self.draft.as_ref().map_or(&self.scope.partitions[at].1, Draft::snapshot)
    }

    /// Where in the scope the rows of `cache` with this affinity key are, or an error if they are outside it.
    #[inline]
    fn locate(&self, cache: &CacheDef, affinity: ValueRef<'_>) -> Result<usize> {
        let Scope { group, partitions, key, .. } = &self.scope;
        let found = match key {
            Some(key) => (key.as_ref() == affinity).then_some(0),
            None => {
                let number = partition_of(affinity, group.partition_count());
                partitions.binary_search_by_key(&number, |(number, _)| *number).ok()
            }
        };
        found.ok_or_else(|| self.outside(cache, affinity))
    }

    #[cold]
    fn outside(&self, cache: &CacheDef, affinity: ValueRef<'_>) -> Error {
        let column = &cache.schema.affinity_column().name;
        let scope = match &self.scope.key {
            Some(key) => format!("the rows with affinity key {}", key.as_ref().quoted()),
            None => {
                let numbers = wasmgrid_model::list_numbers(self.scope.partitions.iter().map(|(number, _)| *number));
                format!("partitions {numbers}, and the row belongs in {}", self.scope.group.locate(affinity).number)
            }
        };
        Error::refused(format!(
            "the row of `{}` with `{column}` {} is outside this job's scope, which is {scope}; run the job for that \
             key, or colocate the rows that it needs",
            cache.name,
            affinity.quoted()
        ))
    }
}

impl Handle {
    /// Makes `self.key` hold this key.
    #[inline]
    fn set_key(&mut self, key: &[u8]) -> Result<()> {
        self.key.truncate(0);
        let mut values = cells::Reader::new(key);
        let mut columns = self.key.columns.iter_mut();
        let fits = columns.all(|column| match values.next() {
            Some(Ok(value)) => !matches!(value, ValueRef::Null) && column.push(value).is_ok(),
            _ => false,
        });
        if fits && values.next().is_none() { Ok(()) } else { Err(self.misfit(key)) }
    }

    /// Why a key does not fit, in the words that clients get too.
    #[cold]
    fn misfit(&self, key: &[u8]) -> Error {
        let push = |values: Vec<Value>| self.cache.push_key(&values, &mut self.cache.key_batch());
        values(key).and_then(push).err().unwrap_or_else(|| Error::refused("the key is malformed"))
    }

    #[inline]
    fn key_affinity(&self) -> ValueRef<'_> {
        self.key.columns[self.cache.schema.affinity_in_key()].get(0)
    }
}

#[inline]
fn handle(handles: &mut [Handle], cache: u32) -> Result<&mut Handle> {
    handles.get_mut(cache as usize).ok_or_else(|| no_handle(cache))
}

#[cold]
fn no_handle(cache: u32) -> Error {
    Error::refused(format!("{cache} is not the handle of an open cache"))
}

/// Unpacks a key, a bound or a query's parameters.
fn values(cells: &[u8]) -> Result<Vec<Value>> {
    const VALUES_MAX: usize = 4096;
    let mut reader = cells::Reader::new(cells);
    let values = reader.by_ref().take(VALUES_MAX).map(|value| Ok(value?.to_value())).collect::<Result<_>>()?;
    match reader.next() {
        None => Ok(values),
        Some(_) => Err(Error::refused(format!("a call passes at most {VALUES_MAX} values at once"))),
    }
}
