//! The host's functions for a job that runs natively.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use wasmgrid_model::{CacheDef, ClusterMap, Emitted, Group, GroupId, timestamp_at};
use wasmgrid_record::{Batch, Column, FieldDef, Type};
use wasmgrid_scope::{Session, Surroundings, Table};
use wasmgrid_store::Snapshot;

use super::Grid;
use super::calls::NODES;
use crate::host::{ColumnInfo, Host, Page};
use crate::{Condition, Error, ErrorKind, Result, Timestamp, Value};

/// One run of a job.
pub(super) struct Native {
    session: RefCell<Session>,
    time: Option<Timestamp>,
    log: Arc<Mutex<Vec<String>>>,
}

/// What a job has beside its partitions.
pub(super) struct Outside {
    /// A snapshot of each replicated group.
    replicated: BTreeMap<GroupId, Snapshot>,
    time: Option<Timestamp>,
    /// A copy of the map, in which identities are counted.
    counted: Arc<Mutex<ClusterMap>>,
    /// None if nobody asked for rows.
    rows: Option<Arc<Gathered>>,
}

/// The rows that the runs of a call emit.
pub(super) struct Gathered {
    /// Empty unless the job declares them.
    pub columns: Vec<(String, Type)>,
    pub batches: Mutex<Vec<Emitted>>,
}

impl Native {
    pub fn new(grid: &Grid, session: Session) -> Self {
        Self { session: RefCell::new(session), time: grid.time, log: grid.log.clone() }
    }

    /// The emitted rows that are not gathered yet.
    pub fn take_held(&self) -> Vec<Emitted> {
        self.session.borrow_mut().take_held().batches
    }

    pub fn into_session(self) -> Session {
        self.session.into_inner()
    }

    fn call<T>(&self, function: impl FnOnce(&mut Session) -> wasmgrid_model::Result<T>) -> Result<T> {
        function(&mut self.session.borrow_mut()).map_err(convert)
    }
}

impl Host for Native {
    fn open(&self, name: &str, fields: &[FieldDef<'_>]) -> Result<u32> {
        self.call(|session| session.open(name, fields))
    }

    fn describe(&self, cache: u32) -> Result<Vec<ColumnInfo>> {
        let cache = self.call(|session| session.describe(cache).cloned())?;
        let schema = &cache.schema;
        let columns = schema.shown().map(|(at, column)| {
            let affinity_part = (at == schema.affinity).then(|| schema.affinity_in_key());
            ColumnInfo { name: column.name.clone(), ty: column.ty, affinity_part }
        });
        Ok(columns.collect())
    }

    fn count(&self, cache: u32) -> Result<u64> {
        self.call(|session| session.count(cache))
    }

    fn get(&self, cache: u32, key: &[u8]) -> Result<Vec<u8>> {
        self.call(|session| session.get(cache, key))
    }

    fn get_many(&self, cache: u32, keys: &[u8], lengths: &[u32]) -> Result<(Vec<bool>, Page)> {
        let (found, rows) = self.call(|session| session.get_many(cache, keys, lengths))?;
        Ok((found, page((rows, 0))))
    }

    fn scan(&self, cache: u32) -> Result<Page> {
        self.call(|session| session.scan(cache)).map(page)
    }

    fn scan_grouped(&self, cache: u32) -> Result<Page> {
        self.call(|session| session.scan_grouped(cache)).map(page)
    }

    fn scan_where(&self, cache: u32, conditions: &[Condition], grouped: bool) -> Result<Page> {
        let conditions = conditions.iter().map(|Condition { column, test, values }| (&**column, *test, &**values));
        self.call(|session| session.scan_where(cache, conditions, grouped)).map(page)
    }

    fn lookup(&self, cache: u32, column: &str, low: &[u8], high: &[u8], exclusive: u32) -> Result<Page> {
        self.call(|session| session.lookup(cache, column, low, high, exclusive)).map(page)
    }

    fn sql(&self, query: &str, parameters: &[u8]) -> Result<(Vec<ColumnInfo>, Page)> {
        let (columns, first, rest) = self.call(|session| session.sql(query, parameters))?;
        let columns =
            columns.into_iter().map(|column| ColumnInfo { name: column.name, ty: column.ty, affinity_part: None });
        Ok((columns.collect(), page((first, rest))))
    }

    fn next(&self, cursor: u32) -> Result<Page> {
        self.call(|session| session.next(cursor)).map(page)
    }

    fn close(&self, cursor: u32) {
        self.session.borrow_mut().close(cursor);
    }

    fn put(&self, cache: u32, key: &[u8], row: &[u8]) -> Result<()> {
        self.call(|session| session.put(cache, key, row))
    }

    fn insert(&self, cache: u32, key: &[u8], row: &[u8]) -> Result<()> {
        self.call(|session| session.insert(cache, key, row))
    }

    fn delete(&self, cache: u32, key: &[u8]) -> Result<bool> {
        self.call(|session| session.delete(cache, key))
    }

    fn emit(&self, names: Vec<String>, columns: Vec<Column>) {
        if let Err(error) = self.call(|session| session.emit(Emitted { names, rows: Batch { columns } })) {
            self.abort(error.message());
        }
    }

    fn affinity_keys(&self) -> Vec<u8> {
        self.session.borrow().affinity_keys()
    }

    fn partitions(&self) -> Vec<u32> {
        self.session.borrow().scope().partitions.iter().map(|(number, _)| *number).collect()
    }

    fn node(&self) -> String {
        format!("n{}", self.partitions()[0] % NODES + 1)
    }

    fn now(&self) -> i64 {
        self.time.map_or_else(system_micros, Timestamp::micros)
    }

    fn random(&self, count: u32) -> Vec<u8> {
        (0..count).map(|_| fastrand::u8(..)).collect()
    }

    fn log(&self, line: &str) {
        eprintln!("{line}");
        self.log.lock().expect("nothing panics under this lock").push(line.to_owned());
    }

    fn abort(&self, message: &str) -> ! {
        std::panic::resume_unwind(Box::new(Error::new(ErrorKind::Failed, message)))
    }
}

impl Outside {
    pub fn new(grid: &Grid, rows: Option<Arc<Gathered>>) -> Self {
        let replicated = grid.map.groups.values().filter(|group| group.replicated);
        let replicated = replicated.map(|group| (group.id, grid.groups[&group.id][0].snapshot())).collect();
        Self { replicated, time: grid.time, counted: grid.counted.clone(), rows }
    }
}

impl Gathered {
    pub fn add(&self, batches: impl IntoIterator<Item = Emitted>) {
        self.batches.lock().expect("nothing panics under this lock").extend(batches);
    }
}

impl Surroundings for Outside {
    fn admit_rows(&self, rows: &mut Emitted, _: u64) -> wasmgrid_model::Result<()> {
        let columns = &self.rows.as_ref().ok_or_else(Emitted::unwanted)?.columns;
        if columns.is_empty() { Ok(()) } else { rows.fit(columns) }
    }

    fn send_rows(&self, _: Vec<u32>, rows: Emitted) -> wasmgrid_model::Result<()> {
        self.rows.as_ref().ok_or_else(Emitted::unwanted).map(|gathered| gathered.add([rows]))
    }

    fn now(&self) -> Timestamp {
        self.time.unwrap_or_else(|| timestamp_at(system_micros() as u64))
    }

    fn identities(&self, cache: &CacheDef, column: u16, count: usize) -> wasmgrid_model::Result<i64> {
        let mut map = self.counted.lock().expect("nothing panics under this lock");
        map.caches.insert(Arc::new(cache.clone()));
        let (first, last) = map.next_identities(cache.id, column, count as u64)?;
        map.identities.entry(cache.id).or_default().insert(column, last);
        Ok(first)
    }

    fn replicated(&self, group: &Group) -> wasmgrid_model::Result<Snapshot> {
        Ok(self.replicated[&group.id].clone())
    }

    #[cfg(feature = "sql")]
    fn sql(
        &self,
        text: &str,
        params: &[Value],
        tables: &mut dyn FnMut(&str) -> wasmgrid_model::Result<Table>,
        writes: &dyn wasmgrid_scope::Writes,
    ) -> wasmgrid_model::Result<(Vec<String>, Vec<Batch>)> {
        use wasmgrid_store::{LocalQuery, LocalTable};

        let tables = &mut |name: &str| {
            tables(name).map(|Table { cache, snapshots, affinity }| LocalTable { cache, snapshots, affinity })
        };
        let (memory_bytes, result_bytes_max) = (u64::MAX, usize::MAX);
        let query = LocalQuery {
            text,
            params,
            tables,
            views: None,
            writes: Some(writes),
            stop: &|| Ok(()),
            memory_bytes,
            result_bytes_max,
        };
        wasmgrid_sql::run_local(&wasmgrid_model::Memory::unlimited(), query)
    }

    #[cfg(not(feature = "sql"))]
    fn sql(
        &self,
        _: &str,
        _: &[Value],
        _: &mut dyn FnMut(&str) -> wasmgrid_model::Result<Table>,
        _: &dyn wasmgrid_scope::Writes,
    ) -> wasmgrid_model::Result<(Vec<String>, Vec<Batch>)> {
        Err(wasmgrid_model::Error::refused("to test a job's SQL, turn on the feature `sql` of wasmgrid-sdk"))
    }
}

fn system_micros() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64
}

fn page((batch, rest): (Batch, u32)) -> Page {
    Page { columns: batch.columns, rest }
}

/// The error as a job sees it.
pub(super) fn convert(error: wasmgrid_model::Error) -> Error {
    let kind = match error.kind() {
        wasmgrid_model::ErrorKind::NotFound => ErrorKind::NotFound,
        wasmgrid_model::ErrorKind::AlreadyExists => ErrorKind::AlreadyExists,
        wasmgrid_model::ErrorKind::Refused => ErrorKind::Refused,
        _ => ErrorKind::Failed,
    };
    Error::new(kind, error.message())
}
