//! What a job asks of the node that runs it: the WIT's imports, in the SDK's types.

#[cfg(all(target_family = "wasm", not(target_feature = "atomics")))]
mod allocator;
#[cfg(target_family = "wasm")]
pub(crate) mod wasm;

use std::ops::Bound;

use wasmgrid_record::{Column, FieldDef, Type};

use crate::{Condition, Result};

/// In Wasm the calls are direct, so that a module imports only the functions that it uses.
#[cfg(target_family = "wasm")]
pub(crate) type HostRef = wasm::Imports;
#[cfg(not(target_family = "wasm"))]
pub(crate) type HostRef = std::rc::Rc<dyn Host>;

/// The WIT's functions of the same names say what these do. Each `[u8]` holds `cells`.
pub(crate) trait Host {
    fn open(&self, name: &str, fields: &[FieldDef<'_>]) -> Result<u32>;
    fn describe(&self, cache: u32) -> Result<Vec<ColumnInfo>>;
    fn count(&self, cache: u32) -> Result<u64>;
    fn get(&self, cache: u32, key: &[u8]) -> Result<Vec<u8>>;
    fn get_many(&self, cache: u32, keys: &[u8], lengths: &[u32]) -> Result<(Vec<bool>, Page)>;
    fn scan(&self, cache: u32) -> Result<Page>;
    fn scan_grouped(&self, cache: u32) -> Result<Page>;
    fn scan_where(&self, cache: u32, conditions: &[Condition], grouped: bool) -> Result<Page>;
    fn lookup(&self, cache: u32, column: &str, low: &[u8], high: &[u8], exclusive: u32) -> Result<Page>;
    fn sql(&self, query: &str, parameters: &[u8]) -> Result<(Vec<ColumnInfo>, Page)>;
    fn next(&self, cursor: u32) -> Result<Page>;
    fn close(&self, cursor: u32);
    fn put(&self, cache: u32, key: &[u8], row: &[u8]) -> Result<()>;
    fn insert(&self, cache: u32, key: &[u8], row: &[u8]) -> Result<()>;
    fn delete(&self, cache: u32, key: &[u8]) -> Result<bool>;
    fn emit(&self, names: Vec<String>, columns: Vec<Column>);
    fn affinity_keys(&self) -> Vec<u8>;
    fn partitions(&self) -> Vec<u32>;
    fn node(&self) -> String;
    fn now(&self) -> i64;
    fn random(&self, count: u32) -> Vec<u8>;
    fn log(&self, line: &str);
    fn abort(&self, message: &str) -> !;
}

/// Some rows, and the cursor for those that follow, or 0.
pub(crate) struct Page {
    pub columns: Vec<Column>,
    pub rest: u32,
}

/// A column of a cache or of a query's result.
pub(crate) struct ColumnInfo {
    pub name: String,
    pub ty: Type,
    /// Its place in the key, if it is the affinity column.
    pub affinity_part: Option<usize>,
}

/// The `exclusive` argument of `lookup`.
pub(crate) fn exclusive<T>(low: Bound<T>, high: Bound<T>) -> u32 {
    u32::from(matches!(low, Bound::Excluded(_))) | u32::from(matches!(high, Bound::Excluded(_))) << 1
}
