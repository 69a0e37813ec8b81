//! What a job hands to the SQL engine. It is here so that a node built without the engine can still name it.

use std::sync::Arc;

use wasmgrid_model::{CacheDef, Change, ClusterMap, Result};
use wasmgrid_record::{Column, Value, ValueRef};

use crate::Snapshot;

/// A query over snapshots that its caller holds.
pub struct LocalQuery<'a> {
    /// The statement.
    pub text: &'a str,
    /// The values of `$1`, `$2` and so on.
    pub params: &'a [Value],
    /// Gives the cache with a name, which is in lower case, or refuses it. It is asked on every run.
    pub tables: &'a mut dyn FnMut(&str) -> Result<LocalTable>,
    /// The catalog whose views it may name.
    pub views: Option<&'a ClusterMap>,
    /// Where its changes go, if it may write.
    pub writes: Option<&'a dyn LocalWrites>,
    /// Asked between batches. An error from it ends the query.
    pub stop: &'a dyn Fn() -> Result<()>,
    /// The memory that its sorts, joins and groups may take.
    pub memory_bytes: u64,
    /// The size of its largest result.
    pub result_bytes_max: usize,
}

/// The rows that a job's statement may write.
pub trait LocalWrites {
    /// Refuses a cache that the job cannot write.
    fn permit(&self, cache: &CacheDef) -> Result<()>;

    /// Which of a [`LocalTable`]'s snapshots has the rows of an affinity key. It refuses one that is out of the job's scope.
    fn place(&self, cache: &CacheDef, affinity: ValueRef<'_>) -> Result<usize>;

    /// The first of `count` identities of a column, in a row.
    fn identities(&self, cache: &CacheDef, column: u16, count: usize) -> Result<i64>;

    /// One generated value for the affinity column, which lies in the job's scope.
    fn new_key(&self, cache: &CacheDef) -> Result<Column>;

    /// Makes checked changes in those places, all or none.
    fn write(&self, changes: Vec<(usize, Vec<Change>)>) -> Result<()>;
}

/// The rows of a cache that a query sees.
pub struct LocalTable {
    /// The cache.
    pub cache: Arc<CacheDef>,
    /// A snapshot of each partition.
    pub snapshots: Vec<Snapshot>,
    /// For each snapshot, the distinct affinity keys whose rows are read. If there are no lists, all rows are.
    pub affinity: Vec<Vec<Value>>,
}
