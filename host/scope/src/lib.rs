//! What a job may read and write.
//!
//! A [`Session`] has a method for each function of the WIT's `data` interface, and takes nothing that a guest sends on
//! trust. The sandbox calls it for a component, and the SDK's test grid for a job compiled natively.

mod conditions;
mod cursors;
mod defaults;
mod emit;
mod open;
mod read;
mod view;
mod write;

use std::sync::Arc;
use std::time::SystemTime;

use wasmgrid_model::{CacheDef, Change, ClusterMap, Emitted, Error, Group, Memory, Result, timestamp_at};
use wasmgrid_record::{Batch, Timestamp, Value, ValueRef, cells};
use wasmgrid_store::Snapshot;
pub use wasmgrid_store::{LocalTable as Table, LocalWrites as Writes};

use crate::cursors::Cursors;
pub use crate::emit::Held;
pub use crate::open::Opened;
use crate::view::View;

/// The rows that one run of a job is given.
#[derive(Clone)]
pub struct Scope {
    /// The catalog. Only its caches and groups are looked at.
    pub map: Arc<ClusterMap>,
    /// The group.
    pub group: Arc<Group>,
    /// Each partition's number and snapshot, in rising order. There is at least one.
    pub partitions: Vec<(u32, Snapshot)>,
    /// The affinity keys that narrow the scope, as their column holds them, or none for whole partitions.
    /// Each belongs in one of `partitions`. One that is repeated counts once.
    pub keys: Vec<Value>,
    /// Whether the job may write.
    pub writes: bool,
}

/// What a session needs from outside its partitions.
pub trait Surroundings: Send + Sync {
    /// A snapshot of a replicated group.
    fn replicated(&self, group: &Group) -> Result<Snapshot>;

    /// The time, for defaults.
    fn now(&self) -> Timestamp {
        timestamp_at(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64)
    }

    /// The first of `count` identities of a column, in a row, which nobody else gets.
    fn identities(&self, cache: &CacheDef, _column: u16, _count: usize) -> Result<i64> {
        Err(Error::refused(format!("only a cluster can number the rows of `{}`", cache.name)))
    }

    /// Fails unless the caller takes rows like these, beside so many bytes that are held. It gives them their types.
    fn admit_rows(&self, _rows: &mut Emitted, _held_bytes: u64) -> Result<()> {
        Err(Emitted::unwanted())
    }

    /// Passes on rows that a reader of these partitions has emitted, and waits while the caller is behind.
    fn send_rows(&self, _partitions: Vec<u32>, _rows: Emitted) -> Result<()> {
        Err(Emitted::unwanted())
    }

    /// Runs a statement over the tables that `tables` gives by name. Returns its columns' names and at least one batch.
    fn sql(
        &self,
        query: &str,
        parameters: &[Value],
        tables: &mut dyn FnMut(&str) -> Result<Table>,
        writes: &dyn Writes,
    ) -> Result<(Vec<String>, Vec<Batch>)>;
}

/// One run of a job: its open caches, its cursors and its writes.
pub struct Session {
    view: View,
    handles: Handles,
    /// Those of earlier sessions, which `open` may take up.
    spare: Handles,
    cursors: Cursors,
    read: Read,
    held: Held,
}

/// How much a job has read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Read {
    /// Rows.
    pub rows: u64,
    /// The size of the columns that it asked for.
    pub bytes: u64,
}

/// They are boxed, since every call moves them to and fro.
type Handles = Vec<Box<Handle>>;

/// An open cache, with buffers that spare each `get` and `put` its allocations.
struct Handle {
    cache: Arc<CacheDef>,
    /// Its snapshot, if it is replicated.
    replicated: Option<Snapshot>,
    /// The position of each field's column.
    columns: Vec<u16>,
    /// The type and marks that each field was checked for.
    checked: Vec<((u8, u8, u8), u32)>,
    key: Batch,
    row: Batch,
    change: Option<Change>,
}

impl Session {
    /// A session with nothing open. The results of its queries count against `memory` until they are read.
    pub fn new(scope: Scope, surroundings: Arc<dyn Surroundings>, memory: &Memory) -> Self {
        Self {
            view: View::new(scope, surroundings),
            handles: Vec::new(),
            spare: Vec::new(),
            cursors: Cursors::new(memory),
            read: Read::default(),
            held: Held::default(),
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

    /// The scope's affinity keys, as cells.
    pub fn affinity_keys(&self) -> Vec<u8> {
        let mut packed = Vec::new();
        self.view.scope.keys.iter().for_each(|key| cells::push(&mut packed, key.as_ref()));
        packed
    }

    /// The net effect of its writes, for each partition that they change, in rising order.
    pub fn into_changes(self) -> Vec<(u32, Vec<Change>)> {
        self.view.into_changes()
    }

    /// The definition of an open cache.
    pub fn describe(&self, cache: u32) -> Result<&Arc<CacheDef>> {
        Ok(&self.handles.get(cache as usize).ok_or_else(|| no_handle(cache))?.cache)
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
fn handle(handles: &mut Handles, cache: u32) -> Result<&mut Handle> {
    handles.get_mut(cache as usize).map(Box::as_mut).ok_or_else(|| no_handle(cache))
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
