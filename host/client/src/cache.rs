//! A cache whose rows are Rust structs.

use std::borrow::Borrow;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use futures::stream::{self, BoxStream};
use wasmgrid_model::{ChangeKind, Error, Result};
use wasmgrid_record::{Batch, Key, ValueError, cells};

use crate::{CacheRow, LoadFailure, Owners, UntypedCache, UntypedLoader};

/// A [`Loader`] sorts its rows into partitions whenever they take this much.
const SORTED_BYTES_MIN: usize = 256 << 10;

/// A cache whose rows are `T`s. Clones are cheap, and any number of tasks may use one at once.
///
/// A key is one value, such as `47` or `"US"`, a tuple with a value per key column, or an
/// [`AffinityKey`](crate::AffinityKey). Reads and writes of one key are linearizable. A write sets the columns that `T`
/// has fields for, and leaves the others as they are, or at their defaults in a new row.
///
/// A handle stays with the cache that it opened: once that is dropped, its requests fail with
/// [`ErrorKind::NotFound`](crate::ErrorKind::NotFound), even if another cache has taken the name.
pub struct Cache<T> {
    untyped: UntypedCache,
    /// The column of each field.
    columns: Arc<[u16]>,
    rows: PhantomData<fn() -> T>,
}

/// Puts many rows fast, and makes its caller wait when the cluster falls behind. Rows of one key are applied in order.
///
/// Rows wait until their partition has a batch's worth, so end with [`finish`](Self::finish): dropping the loader
/// drops the rows that it holds. A batch is applied whole or not at all. After one fails the loader sends no more, and
/// its error tells of every batch that failed, as does [`failures`](Self::failures).
#[must_use = "rows are not all written until `finish`"]
pub struct Loader<T> {
    cache: Cache<T>,
    untyped: UntypedLoader,
    unsorted: Batch,
}

impl<T: CacheRow> Cache<T> {
    pub(crate) fn bind(untyped: UntypedCache) -> Result<Self> {
        let columns = untyped.definition().bind(&T::fields()?)?.into();
        Ok(Self { untyped, columns, rows: PhantomData })
    }

    /// The same cache, with another limit on how long each request is tried.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        self.with_untyped(self.untyped.with_timeout(timeout))
    }

    /// The same cache, as batches of columns. It also gives the cache's name and schema.
    pub fn untyped(&self) -> &UntypedCache {
        &self.untyped
    }

    /// The partition, primary and backups of a key, by the client's copy of the map. It makes no round trip.
    pub fn locate(&self, key: impl Key) -> Result<Owners> {
        self.untyped.owners(&key)
    }

    /// The row with this key, if there is one.
    pub async fn get(&self, key: impl Key) -> Result<Option<T>> {
        let row = self.untyped.get_one(&self.columns, &key).await?;
        row.map(|row| T::from_cells(&mut cells::Reader::new(&row)).map_err(|error| self.untyped.misread(error)))
            .transpose()
    }

    /// The row of each key, in the keys' order, with one message to each node that owns some.
    ///
    /// Each is read as by [`get`](Self::get). To read them all at one moment, use a [`Snapshot`](crate::Snapshot).
    pub async fn get_all(&self, keys: impl IntoIterator<Item = impl Key>) -> Result<Vec<Option<T>>> {
        let keys = self.untyped.keys(keys)?;
        let answer = self.untyped.get_all(keys, &self.columns).await?;
        let mut rows = (0..answer.rows.len()).map(|row| self.read(&answer.rows, row));
        answer.found.iter().map(|&found| if found { rows.next().transpose() } else { Ok(None) }).collect()
    }

    /// Writes a row, whether or not its key exists.
    pub async fn put(&self, row: &T) -> Result<()> {
        self.untyped.write_one(ChangeKind::Put, &self.columns, |at| row.cell(at)).await.map(drop)
    }

    /// Writes a new row. It fails with [`ErrorKind::AlreadyExists`](crate::ErrorKind::AlreadyExists) if its key exists.
    pub async fn insert(&self, row: &T) -> Result<()> {
        self.untyped.write_one(ChangeKind::Insert, &self.columns, |at| row.cell(at)).await.map(drop)
    }

    /// Writes all these rows or none, as one transaction. For more than a transaction takes, use a [`Loader`].
    pub async fn put_all(&self, rows: impl IntoIterator<Item = impl Borrow<T>>) -> Result<()> {
        let rows = self.batch(rows)?;
        self.untyped.write(ChangeKind::Put, &self.columns, rows).await.map(drop)
    }

    /// Deletes the row with this key, and returns whether there was one.
    ///
    /// It is refused for the last parent row of an affinity key that still has rows in a colocated cache.
    pub async fn delete(&self, key: impl Key) -> Result<bool> {
        self.untyped.delete_one(&key).await
    }

    /// Deletes rows as [`put_all`](Self::put_all) writes them, and returns how many there were.
    pub async fn delete_all(&self, keys: impl IntoIterator<Item = impl Key>) -> Result<u64> {
        let keys = self.untyped.keys(keys)?;
        self.untyped.write(ChangeKind::Delete, &self.untyped.schema().key, keys).await
    }

    /// Deletes all the rows at once, as one transaction. It is refused while rows of a child refer to them.
    pub async fn truncate(&self) -> Result<()> {
        self.untyped.truncate().await
    }

    /// How many rows there are, at one moment.
    pub async fn len(&self) -> Result<u64> {
        self.untyped.len().await
    }

    /// Whether there are no rows.
    pub async fn is_empty(&self) -> Result<bool> {
        self.untyped.is_empty().await
    }

    /// A loader, which puts many rows much faster than one by one.
    pub fn loader(&self) -> Loader<T> {
        let untyped = self.untyped.loader(ChangeKind::Put, &self.columns);
        Loader { cache: self.clone(), untyped, unsorted: self.empty_batch() }
    }

    /// The same cache, through another handle to it.
    pub(crate) fn with_untyped(&self, untyped: UntypedCache) -> Self {
        Self { untyped, columns: self.columns.clone(), rows: PhantomData }
    }

    fn empty_batch(&self) -> Batch {
        Batch::new(self.columns.iter().map(|&at| self.untyped.schema().column(at).ty))
    }

    pub(crate) fn columns(&self) -> &[u16] {
        &self.columns
    }

    pub(crate) fn batch(&self, rows: impl IntoIterator<Item = impl Borrow<T>>) -> Result<Batch> {
        let mut batch = self.empty_batch();
        rows.into_iter().try_for_each(|row| self.append(row.borrow(), &mut batch))?;
        Ok(batch)
    }

    /// Leaves the batch as it was if a value does not fit.
    fn append(&self, row: &T, batch: &mut Batch) -> Result<()> {
        let rows = batch.len();
        for (at, &position) in self.columns.iter().enumerate() {
            if let Err(error) = batch.columns[at].push(row.cell(at)) {
                batch.truncate(rows);
                let (column, cache) = (&self.untyped.schema().column(position).name, &self.untyped.definition().name);
                return Err(Error::from(error).context(format_args!("column `{column}` of `{cache}`")));
            }
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn read(&self, rows: &Batch, row: usize) -> Result<T> {
        T::from_columns(&rows.columns, row).map_err(|error| self.untyped.misread(error))
    }
}

impl UntypedCache {
    #[cold]
    pub(crate) fn misread(&self, error: ValueError) -> Error {
        Error::from(error).context(format_args!("cache `{}`", self.definition().name))
    }
}

impl<T: CacheRow + Send + 'static> Cache<T> {
    /// Every row, in no order, streamed from all nodes at once. Only the columns that `T` has fields for travel.
    ///
    /// It reads one snapshot of the cluster. No row is ever repeated or left out: if a partition cannot be read
    /// whole, the last item is an error that names it.
    pub fn scan(&self) -> BoxStream<'static, Result<T>> {
        self.rows_of(self.untyped.scan(&self.columns))
    }

    /// As [`scan`](Self::scan), for one partition.
    pub fn scan_partition(&self, number: u32) -> BoxStream<'static, Result<T>> {
        self.rows_of(self.untyped.scan_partitions(&self.columns, [number]))
    }

    fn rows_of(&self, batches: BoxStream<'static, Result<Batch>>) -> BoxStream<'static, Result<T>> {
        let cache = self.clone();
        let rows = batches.map_ok(move |rows| {
            let cache = cache.clone();
            stream::iter((0..rows.len()).map(move |row| cache.read(&rows, row)))
        });
        crate::scan::until_error(rows.try_flatten())
    }
}

impl<T> Clone for Cache<T> {
    fn clone(&self) -> Self {
        Self { untyped: self.untyped.clone(), columns: self.columns.clone(), rows: PhantomData }
    }
}

impl<T> fmt::Debug for Cache<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cache").field(&self.untyped.definition().name).finish()
    }
}

impl<T: CacheRow> Loader<T> {
    /// Takes a row. It waits while the loader is full, and fails once a batch has.
    ///
    /// A row with a value that does not fit its column is refused by itself, and the loader goes on.
    pub async fn put(&mut self, row: &T) -> Result<()> {
        self.cache.append(row, &mut self.unsorted)?;
        if self.unsorted.bytes() >= SORTED_BYTES_MIN || !self.failures().is_empty() {
            self.hand_over().await?;
        }
        Ok(())
    }

    /// Sends all the rows that it holds, and waits for them. Returns how many rows it has written so far.
    pub async fn flush(&mut self) -> Result<u64> {
        self.hand_over().await?;
        self.untyped.flush().await
    }

    /// As [`flush`](Self::flush), for the last time.
    pub async fn finish(mut self) -> Result<u64> {
        self.flush().await
    }

    /// The rows that the cluster has acknowledged so far.
    pub fn written(&self) -> u64 {
        self.untyped.written()
    }

    /// Every batch that failed.
    pub fn failures(&self) -> &[LoadFailure] {
        self.untyped.failures()
    }

    /// The rows of one of its [`failures`](Self::failures).
    pub fn rows_of(&self, failure: &LoadFailure) -> Result<Vec<T>> {
        self.cache.untyped.schema().check_batch(&self.cache.columns, &failure.rows)?;
        (0..failure.rows.len()).map(|row| self.cache.read(&failure.rows, row)).collect()
    }

    async fn hand_over(&mut self) -> Result<()> {
        let rows = std::mem::replace(&mut self.unsorted, self.cache.empty_batch());
        self.untyped.send(rows).await
    }
}

impl<T> fmt::Debug for Loader<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("cache", &self.cache).field("written", &self.untyped.written()).finish()
    }
}
