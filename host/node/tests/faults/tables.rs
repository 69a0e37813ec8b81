//! Caches of whole numbers, with short ways to read and write them.

use futures::TryStreamExt;
use wasmgrid_client::{Grid, UntypedCache};
use wasmgrid_model::{CacheSpec, ChangeKind, ColumnDef, Result};
use wasmgrid_record::{Batch, Column, Type, Value, ValueRef};

use crate::network::Host;
use crate::sim::{Sim, host_named};

/// A cache whose last column is the value, and whose others are the key.
#[derive(Clone)]
pub struct Table(pub UntypedCache);

/// A cache `name(id, value)` with a few partitions.
pub fn spec(name: &str) -> CacheSpec {
    let columns = ColumnDef::parse_list("id int, value int").unwrap();
    CacheSpec { name: name.into(), columns, key: vec!["id".into()], partitions: Some(3), ..CacheSpec::default() }
}

impl Table {
    pub async fn open(grid: &Grid, name: &str) -> Result<Self> {
        grid.untyped(name).await.map(Self)
    }

    pub async fn get(&self, id: i64) -> Result<Option<i64>> {
        Ok(self.0.get(&[Value::Int(id)], &[1]).await?.map(|row| rows_of(&row)[0][0]))
    }

    /// Writes rows of the first `N` columns.
    pub async fn write<const N: usize>(&self, kind: ChangeKind, rows: &[[i64; N]]) -> Result<u64> {
        let mut batch = Batch::new([Type::Int; N]);
        for (cells, &value) in rows.iter().flat_map(|row| (0..).zip(row)) {
            Column::push(&mut batch.columns[cells], ValueRef::Int(value))?;
        }
        self.0.write(kind, &self.0.schema().all()[..N], batch).await
    }

    /// Every row, in order.
    pub async fn scan(&self) -> Result<Vec<Vec<i64>>> {
        let batches: Vec<Batch> = self.0.scan(&self.0.schema().all()).try_collect().await?;
        let mut rows: Vec<_> = batches.iter().flat_map(rows_of).collect();
        rows.sort();
        Ok(rows)
    }
}

pub fn rows_of(batch: &Batch) -> Vec<Vec<i64>> {
    let number = |value| if let Value::Int(number) = value { number } else { panic!("{value:?} is no number") };
    (0..batch.len()).map(|row| batch.row(row).into_iter().map(number).collect()).collect()
}

impl Sim {
    /// Creates a cache, for the first client.
    pub fn create(&mut self, spec: CacheSpec) -> Table {
        Table(self.run(|grid| async move { grid.create_untyped(&spec).await }).unwrap())
    }

    pub fn put(&mut self, table: &Table, id: i64, value: i64) -> Result<u64> {
        let table = table.clone();
        self.run(|_| async move { table.write(ChangeKind::Put, &[[id, value]]).await })
    }

    pub fn get(&mut self, table: &Table, id: i64) -> Result<Option<i64>> {
        let table = table.clone();
        self.run(|_| async move { table.get(id).await })
    }

    pub fn scan(&mut self, table: &Table) -> Result<Vec<Vec<i64>>> {
        let table = table.clone();
        self.run(|_| async move { table.scan().await })
    }

    /// The nodes that hold a key, its primary first.
    pub fn owners(&mut self, table: &Table, id: i64) -> Vec<Host> {
        self.run(|grid| async move { grid.refresh().await }).unwrap();
        let owners = table.0.locate(&[Value::Int(id)]).unwrap();
        owners.primary().into_iter().chain(owners.backups()).map(host_named).collect()
    }
}
