//! A cache whose columns are known only at run time. The typed cache is built on it.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::{TryStreamExt, stream};
use wasmgrid_model::{
    CacheDef, Change, ChangeKind, ClusterMap, Error, ErrorKind, NodeId, PartitionId, Result, Schema, partition_of,
};
use wasmgrid_net::message::{DataRequest, DataResponse, Response, unexpected};
use wasmgrid_record::{Batch, Column, Key, Value, cells};
use wasmgrid_routing::{Attempt, Piece, Policy, Route};

use crate::{Grid, Transaction};

/// A cache, read and written as [`Batch`]es of columns. For a struct per row, see [`Cache`](crate::Cache).
///
/// Columns are given by their position in [`UntypedCache::schema`]. A handle stays with the cache that it opened: once
/// that is dropped, its requests fail with [`ErrorKind::NotFound`](crate::ErrorKind::NotFound), even if another cache
/// has taken the name.
#[derive(Clone, Debug)]
pub struct UntypedCache {
    pub(crate) grid: Grid,
    def: Arc<CacheDef>,
    partitions: u32,
}

/// The answer to [`UntypedCache::get_all`].
#[derive(Clone, Debug)]
pub struct Found {
    /// For each key, whether it has a row.
    pub found: Vec<bool>,
    /// The rows that exist, in the order of their keys.
    pub rows: Batch,
}

/// Where a key's row lives, or would, by the client's copy of the map.
#[derive(Clone)]
pub struct Owners {
    map: Arc<ClusterMap>,
    at: PartitionId,
}

impl Grid {
    /// Opens a cache without a type for its rows.
    pub async fn untyped(&self, name: &str) -> Result<UntypedCache> {
        self.open_untyped(self.definition(name).await?)
    }

    pub(crate) fn open_untyped(&self, def: Arc<CacheDef>) -> Result<UntypedCache> {
        let partitions = self.map().group(def.group)?.partition_count();
        Ok(UntypedCache { grid: self.clone(), def, partitions })
    }
}

impl UntypedCache {
    /// The cache as the catalog held it when it was opened.
    pub fn definition(&self) -> &Arc<CacheDef> {
        &self.def
    }

    /// The same cache, with another limit on how long each request is tried.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { grid: self.grid.with_timeout(timeout), ..self.clone() }
    }

    /// Its columns and key.
    pub fn schema(&self) -> &Schema {
        &self.def.schema
    }

    /// How many partitions its group has.
    pub fn partition_count(&self) -> u32 {
        self.partitions
    }

    /// The owners of a key, given as one value per key column. It makes no round trip.
    pub fn locate(&self, key: &[Value]) -> Result<Owners> {
        self.owners(key)
    }

    /// These columns of the row with `key`, as a batch of one row, if there is such a row.
    pub async fn get(&self, key: &[Value], columns: &[u16]) -> Result<Option<Batch>> {
        let mut rows = self.schema().batch(columns)?;
        let Some(row) = self.get_one(columns, key).await? else { return Ok(None) };
        let mut cells = cells::Reader::new(&row);
        for column in &mut rows.columns {
            column.push(cells.next().ok_or_else(unexpected)??)?;
        }
        Ok(Some(rows))
    }

    /// Looks up many keys with one message to each node that owns some. `keys` has the key columns, in key order.
    pub async fn get_all(&self, keys: Batch, columns: &[u16]) -> Result<Found> {
        self.schema().check_batch(&self.schema().key, &keys)?;
        let (count, mut rows) = (keys.len(), self.schema().batch(columns)?);
        let placed = self.place(&keys.columns[self.schema().affinity_in_key()], 0..count);
        let numbers: Vec<u32> = placed.keys().copied().collect();
        let shared = Arc::new((self.clone(), columns.to_vec()));
        let ask = move |attempt: Attempt, numbers: Vec<u32>| {
            let asked: Vec<u32> = numbers.iter().flat_map(|number| &placed[number]).copied().collect();
            let (shared, keys) = (shared.clone(), gather(&keys, &asked));
            stream::once(async move {
                let found = shared.0.look_up(&attempt, &shared.1, keys).await?;
                Ok(Piece::Whole(numbers, (asked, found)))
            })
        };
        let shares: Vec<_> = self.grid.router.fan_out(self.def.group, numbers, Policy::READ, ask).try_collect().await?;

        let mut places = vec![None; count];
        for (asked, share) in &shares {
            let hits = asked.iter().zip(&share.found).filter(|(_, found)| **found);
            hits.enumerate().for_each(|(row, (&key, _))| places[key as usize] = Some((&share.rows, row)));
        }
        places.iter().flatten().for_each(|&(source, row)| rows.extend_from(source, row..row + 1));
        Ok(Found { found: places.iter().map(Option::is_some).collect(), rows })
    }

    /// Puts, inserts or deletes all these `rows` or none. They hold these `columns`. Returns how many were written or
    /// removed. A key column that has a default may be left out.
    pub async fn write(&self, kind: ChangeKind, columns: &[u16], rows: Batch) -> Result<u64> {
        let all = self.change(kind, columns, rows).await?;
        let (kind, columns, affinity) = (all.kind, &all.columns[..], self.affinity_cells(&all)?);
        if all.rows.len() == 1 {
            return self.write_one(kind, columns, |at| all.rows.columns[at].get(0)).await;
        }
        let placed = self.place(affinity, 0..all.rows.len());
        if placed.len() == 1 {
            return self.write_together(kind, columns, &all.rows).await;
        }
        let write = |tx: Transaction| {
            let rows = all.rows.clone();
            async move { tx.write(self, kind, columns, rows).await }
        };
        let written = Box::pin(self.grid.counted_transaction(write)).await;
        // It has read nothing, so a conflict that lasts is only the cluster being busy.
        written.map(|((), rows)| rows).map_err(|error| match error.kind() {
            ErrorKind::Conflict => error.with_kind(ErrorKind::Unavailable),
            _ => error,
        })
    }

    /// Deletes the row with `key`, and returns whether there was one.
    pub async fn delete(&self, key: &[Value]) -> Result<bool> {
        self.delete_one(key).await
    }

    /// Deletes all the rows at once, as one transaction. It is refused while rows of a child refer to them.
    pub async fn truncate(&self) -> Result<()> {
        Box::pin(self.grid.transaction(|tx: Transaction| async move { tx.truncate(self).await })).await
    }

    /// Writes at least one row, all of one partition.
    pub(crate) async fn write_together(&self, kind: ChangeKind, columns: &[u16], rows: &Batch) -> Result<u64> {
        let change = || Change { cache: self.def.id, kind, columns: columns.to_vec(), rows: rows.clone() };
        let first = change();
        first.check(&self.def)?;
        let at = self.route(first.column(self.schema().affinity).expect("a checked change has its key").get(0));
        let mut first = Some(first);
        let send = |attempt: Attempt| {
            let (id, change) = (attempt.write_id(), first.take().unwrap_or_else(change));
            async move { attempt.call(DataRequest::Write { id, partition: at.number, change }).await }
        };
        rows_written(self.grid.router.retry(Route::Primary(at), Policy::WRITE, send).await?)
    }

    /// Keys as the batch that [`get_all`](Self::get_all) and a delete take.
    pub fn keys(&self, keys: impl IntoIterator<Item = impl Key>) -> Result<Batch> {
        let mut batch = self.def.key_batch();
        keys.into_iter().try_for_each(|key| self.def.push_key(&key, &mut batch))?;
        Ok(batch)
    }

    pub(crate) fn owners<K: Key + ?Sized>(&self, key: &K) -> Result<Owners> {
        let (at, map) = (self.place_key(key)?, self.grid.map());
        map.cache(self.def.id)?;
        Ok(Owners { at, map })
    }

    /// The affinity keys of a change that may span partitions, once its shape has been checked.
    pub(crate) fn affinity_cells<'a>(&self, change: &'a Change) -> Result<&'a Column> {
        if change.kind == ChangeKind::Truncate {
            return Err(Error::refused("a truncation has no rows; call `truncate`"));
        }
        self.schema().check_batch(&change.columns, &change.rows)?;
        Change { columns: change.columns.clone(), rows: change.rows.empty_like(), ..*change }.check(&self.def)?;
        Ok(change.column(self.schema().affinity).expect("a checked change has its key"))
    }

    /// The rows of each partition that has any, in order.
    pub(crate) fn place(&self, affinity: &Column, slice: Range<usize>) -> BTreeMap<u32, Vec<u32>> {
        let mut rows = vec![Vec::new(); self.partitions as usize];
        for row in slice {
            rows[partition_of(affinity.get(row), self.partitions) as usize].push(row as u32);
        }
        (0..).zip(rows).filter(|(_, rows)| !rows.is_empty()).collect()
    }

    async fn look_up(&self, attempt: &Attempt, columns: &[u16], keys: Batch) -> Result<Found> {
        if columns.is_empty() {
            return Err(Error::refused("ask for at least one column"));
        }
        let count = keys.len();
        let request = DataRequest::Get { cache: self.def.id, columns: columns.to_vec(), keys, as_of: attempt.as_of() };
        let Response::Data(DataResponse::Found { found, rows }) = attempt.call(request).await? else {
            return Err(unexpected());
        };
        self.schema().check_batch(columns, &rows)?;
        if found.len() != count || found.iter().filter(|&&found| found).count() != rows.len() {
            return Err(unexpected());
        }
        Ok(Found { found, rows })
    }
}

impl Owners {
    /// The partition's number in its group.
    pub fn partition(&self) -> u32 {
        self.at.number
    }

    /// The name of the node that leads the partition, unless every copy is lost.
    pub fn primary(&self) -> Option<&str> {
        self.nodes().first().map(|&node| self.map.name_of(node))
    }

    /// The names of the other nodes that hold an up-to-date copy.
    pub fn backups(&self) -> Vec<&str> {
        self.nodes().iter().skip(1).map(|&node| self.map.name_of(node)).collect()
    }

    fn nodes(&self) -> &[NodeId] {
        self.map.assignment(self.at).map_or(&[], |owners| &owners.in_sync)
    }
}

impl PartialEq for Owners {
    /// Partitions of different groups differ, even when the same nodes happen to hold them.
    fn eq(&self, other: &Self) -> bool {
        self.at == other.at && self.nodes() == other.nodes()
    }
}

impl fmt::Debug for Owners {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Owners");
        fields.field("partition", &self.partition()).field("primary", &self.primary());
        fields.field("backups", &self.backups()).finish()
    }
}

pub(crate) fn gather(source: &Batch, rows: &[u32]) -> Batch {
    let mut batch = source.empty_like();
    batch.gather_from(source, rows);
    batch
}

pub(crate) fn rows_written(answer: Response) -> Result<u64> {
    match answer {
        Response::Data(DataResponse::Written(rows)) => Ok(rows),
        _ => Err(unexpected().with_kind(ErrorKind::OutcomeUnknown)),
    }
}
