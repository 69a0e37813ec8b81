//! Runs jobs natively under `cargo test`, on a grid in memory.
//!
//! The store and the rules of scope and colocation are the cluster's own code, so a job that is refused here is
//! refused there. There is no sandbox: time and memory are not limited, and statics outlive a call.
//!
//! ```
//! use wasmgrid_sdk::testing::{Grid, Scope};
//! use wasmgrid_sdk::{Context, Record};
//!
//! #[derive(Record)]
//! struct Customer {
//!     name: String,
//! }
//!
//! let mut grid = Grid::new();
//! grid.new_cache("customers", "id int, name text").key(["id"]).create()?;
//! grid.load("customers", [(1, "Ada"), (2, "Grace")])?;
//!
//! let other = grid.run("customers", Scope::key(1), |cx: &Context| cx.cache::<Customer>("customers")?.get(2));
//! assert!(other.is_err_and(|error| error.message().contains("outside this job's scope")));
//! # Ok::<(), wasmgrid_sdk::Error>(())
//! ```

mod calls;
mod foreign;
mod host;
mod new_cache;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use wasmgrid_model::{CacheDef, Change, ChangeKind, ClusterMap, GroupId, Memory};
use wasmgrid_record::{Batch, Type};
use wasmgrid_store::Partition;

pub use self::calls::{Results, Scope};
#[doc(hidden)]
pub use self::foreign::Run;
use self::host::convert;
pub use self::new_cache::NewCache;
use crate::{Context, Error, Key, Record, Result, Shape, Timestamp, Value, ValueRef};

/// Caches in memory, spread over three nodes that exist only in name.
pub struct Grid {
    map: Arc<ClusterMap>,
    groups: BTreeMap<GroupId, Vec<Partition>>,
    memory: Memory,
    time: Option<Timestamp>,
    log: Arc<Mutex<Vec<String>>>,
    counted: Arc<Mutex<ClusterMap>>,
}

impl Default for Grid {
    fn default() -> Self {
        Self::new()
    }
}

impl Grid {
    /// A grid with no caches.
    pub fn new() -> Self {
        let memory = Memory::unlimited();
        Self {
            map: Arc::default(),
            groups: BTreeMap::new(),
            memory,
            time: None,
            log: Arc::default(),
            counted: Arc::default(),
        }
    }

    /// Begins a cache whose columns are written as for `wasmgrid cache create`: `id int, total decimal(12,2)`.
    pub fn new_cache(&mut self, name: &str, columns: &str) -> NewCache<'_> {
        NewCache::new(self, name, columns)
    }

    /// Writes rows that have a value for each column in order, as tuples or as `Vec<Value>`.
    /// Text is read as its column's type, so `"19.99"` and `"2024-03-25"` serve for a decimal and a date.
    pub fn load(&mut self, cache: &str, rows: impl IntoIterator<Item = impl Key>) -> Result<()> {
        let schema = &self.definition(cache)?.schema;
        let mut batch = schema.batch(&schema.all()).map_err(convert)?;
        for row in rows {
            if row.parts() != schema.columns.len() {
                let (columns, values) = (schema.columns.len(), row.parts());
                return Err(Error::refused(format!("`{cache}` has {columns} columns, but a row has {values} values")));
            }
            for (at, (column, cells)) in schema.columns.iter().zip(&mut batch.columns).enumerate() {
                let pushed = match row.part(at) {
                    ValueRef::Text(text) if column.ty != Type::Text => {
                        Value::parse(column.ty, text).and_then(|value| cells.push(value.as_ref()))
                    }
                    value => cells.push(value),
                };
                pushed.map_err(|error| Error::refused(format!("column `{}`: {error}", column.name)))?;
            }
        }
        self.load_batch(cache, &batch)
    }

    /// Writes a batch that has all the cache's columns in order.
    pub fn load_batch(&mut self, cache: &str, rows: &Batch) -> Result<()> {
        let cache = self.definition(cache)?;
        self.write(cache, &cache.schema.all(), rows)
    }

    /// Writes records whose fields include the key. It adds no defaults, as a job's writes do.
    pub fn put_all<'a, T: Record + 'a>(&mut self, cache: &str, records: impl IntoIterator<Item = &'a T>) -> Result<()> {
        let cache = self.definition(cache)?;
        let columns = cache.bind(T::FIELDS).map_err(convert)?;
        let mut rows = cache.schema.batch(&columns).map_err(convert)?;
        records.into_iter().try_for_each(|record| record.append(&mut rows)).map_err(Error::refused)?;
        self.write(cache, &columns, &rows)
    }

    /// All of a cache's rows, in no order.
    pub fn rows<T: Shape>(&self, cache: &str) -> Result<Vec<T>> {
        self.run(cache, Scope::All, |cx: &Context| Ok(cx.cache(cache)?.scan().collect()))
    }

    /// Arranges the rows as a node does once writes have paused. It changes only how fast they are read.
    pub fn settle(&self) {
        self.groups.values().flatten().for_each(Partition::settle);
    }

    /// Stops the clock that jobs see at `time`.
    pub fn set_time(&mut self, time: Timestamp) {
        self.time = Some(time);
    }

    /// The lines that jobs have logged.
    pub fn log(&self) -> Vec<String> {
        self.log.lock().expect("nothing panics under this lock").clone()
    }

    fn definition(&self, cache: &str) -> Result<&Arc<CacheDef>> {
        self.map.cache_named(cache).map_err(convert)
    }

    fn write(&self, cache: &CacheDef, columns: &[u16], rows: &Batch) -> Result<()> {
        let change = |rows| Change { cache: cache.id, kind: ChangeKind::Put, columns: columns.to_vec(), rows };
        cache.schema.check_batch(columns, rows).map_err(convert)?;
        change(rows.empty_like()).check(cache).map_err(convert)?;
        let affinity = columns.iter().position(|&at| at == cache.schema.affinity).expect("the key is there");
        let (group, partitions) = (&self.map.groups[&cache.group], &self.groups[&cache.group]);
        let mut placed = vec![Vec::new(); partitions.len()];
        for row in 0..rows.len() {
            placed[group.locate(rows.columns[affinity].get(row)).number as usize].push(row as u32);
        }
        /// Keeps each write well under the size that a partition takes at once.
        const WRITE_ROWS_MAX: usize = 1024;
        for (number, placed) in (0..).zip(placed) {
            for some in placed.chunks(WRITE_ROWS_MAX) {
                let mut own = rows.empty_like();
                own.gather_from(rows, some);
                self.commit(partitions, &[(number, vec![change(own)])])?;
            }
        }
        Ok(())
    }

    /// Applies the changes of each of these partitions, or of none.
    fn commit(&self, partitions: &[Partition], changes: &[(u32, Vec<Change>)]) -> Result<()> {
        let each = || changes.iter().map(|(number, changes)| (&partitions[*number as usize], changes));
        for (partition, changes) in each() {
            changes.iter().try_for_each(|change| change.check(&self.map.caches[&change.cache])).map_err(convert)?;
            partition.check(changes).map_err(convert)?;
        }
        for (partition, changes) in each() {
            partition.apply(changes);
            if partition.needs_upkeep() {
                partition.upkeep();
            }
        }
        Ok(())
    }
}
