//! Transactions over any caches.

mod open;
mod parts;
mod query;

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use wasmgrid_model::{Change, ChangeKind, Error, ErrorKind, PartitionId, Result, affinity_hash};
use wasmgrid_net::message::CallId;
use wasmgrid_record::{Batch, Key, Value};
use wasmgrid_routing::Attempts;

pub use self::open::{OpenTransaction, Stepped};
use self::parts::{Parts, STEPS_AT_ONCE};
use crate::untyped::gather;
use crate::{Cache, CacheRow, Grid, UntypedCache};

/// One attempt at a transaction, which [`Grid::transaction`] hands to its closure. Clones are the same attempt.
///
/// Its reads see its own writes, and nobody else does until it commits. A read locks the row's affinity key. A write
/// is checked against the rows that are there when the transaction commits, the parent-row rule too. Once a request
/// has failed in the cluster, all later ones and the commit fail alike.
#[derive(Clone)]
pub struct Transaction(Arc<Parts>);

impl Grid {
    /// Runs `work` as one serializable transaction: it commits if `work` returns `Ok`, and otherwise changes nothing.
    ///
    /// After a conflict `work` runs again, so it should have no effects but through its [`Transaction`]. Dropping the
    /// future rolls the transaction back, unless it is committing.
    ///
    /// ```no_run
    /// # use wasmgrid_client::{Cache, Error, Grid, Record, Result};
    /// # #[derive(Record)] struct Account { #[key] id: i64, cents: i64 }
    /// # async fn example(grid: Grid, accounts: Cache<Account>) -> Result<()> {
    /// grid.transaction(async |tx| {
    ///     for (id, cents) in [(1, -500), (2, 500)] {
    ///         let account = tx.get(&accounts, id).await?.ok_or(Error::not_found("no such account"))?;
    ///         tx.put(&accounts, &Account { cents: account.cents + cents, ..account }).await?;
    ///     }
    ///     Ok(())
    /// })
    /// .await
    /// # }
    /// ```
    pub async fn transaction<T, F>(&self, work: impl FnMut(Transaction) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.counted_transaction(work).await.map(|(value, _)| value)
    }

    /// Also gives how many rows it wrote or removed.
    pub(crate) async fn counted_transaction<T, F>(&self, mut work: impl FnMut(Transaction) -> F) -> Result<(T, u64)>
    where
        F: Future<Output = Result<T>>,
    {
        let mut attempts = Attempts::of_client(&self.router);
        loop {
            let parts = Arc::new(Parts::new(self.clone(), attempts.id()));
            let _ended = parts.end_on_drop();
            let outcome = work(Transaction(parts.clone())).await;
            let failed = parts.failure().is_some();
            // An error from `work` counts only if all that it read stood together.
            let ended = if outcome.is_ok() { parts.commit().await } else { parts.release().await.map(|()| 0) };
            match ended {
                Ok(rows) => return outcome.map(|value| (value, rows)),
                Err(error) if error.kind() == ErrorKind::Conflict => {
                    drop(_ended);
                    attempts.lost(error).await?;
                }
                Err(error) if failed => return outcome.and(Err(error)),
                Err(error) => return Err(error),
            }
        }
    }
}

impl Transaction {
    /// What `wasmgrid ps` lists it as, and `wasmgrid cancel` takes. All its attempts have the same.
    pub fn id(&self) -> CallId {
        CallId(self.0.id.call)
    }

    /// The row with this key, if there is one. Nobody else writes its affinity key until the transaction ends.
    pub async fn get<T: CacheRow>(&self, cache: &Cache<T>, key: impl Key) -> Result<Option<T>> {
        let rows = self.read(cache.untyped(), cache.untyped().keys([&key])?, cache.columns(), false).await?;
        rows.map(|rows| cache.read(&rows, 0)).transpose()
    }

    /// Writes a row, whether or not its key exists. It seldom makes a round trip.
    pub async fn put<T: CacheRow>(&self, cache: &Cache<T>, row: &T) -> Result<()> {
        self.write(cache.untyped(), ChangeKind::Put, cache.columns(), cache.batch([row])?).await
    }

    /// Writes rows, whether or not their keys exist.
    pub async fn put_all<T: CacheRow>(
        &self,
        cache: &Cache<T>,
        rows: impl IntoIterator<Item = impl Borrow<T>>,
    ) -> Result<()> {
        self.write(cache.untyped(), ChangeKind::Put, cache.columns(), cache.batch(rows)?).await
    }

    /// Writes a new row. If its key exists it fails with [`ErrorKind::AlreadyExists`], and the transaction may go on.
    pub async fn insert<T: CacheRow>(&self, cache: &Cache<T>, row: &T) -> Result<()> {
        self.insert_untyped(cache.untyped(), cache.columns(), cache.batch([row])?).await
    }

    /// As [`Transaction::insert`], for a batch of one row that holds these `columns`.
    pub async fn insert_untyped(&self, cache: &UntypedCache, columns: &[u16], row: Batch) -> Result<()> {
        let def = cache.definition();
        if row.len() != 1 || cache.lacks_key(ChangeKind::Insert, columns) {
            return self.write(cache, ChangeKind::Insert, columns, row).await;
        }
        let change = Change { cache: def.id, kind: ChangeKind::Insert, columns: columns.to_vec(), rows: row };
        change.check(def)?;
        let key = Batch { columns: def.schema.key.iter().filter_map(|&at| change.column(at)).cloned().collect() };
        if let Some(key) = self.read(cache, key, &def.schema.key, true).await? {
            return Err(def.key_taken(&key.columns, 0));
        }
        self.write(cache, ChangeKind::Put, &change.columns, change.rows).await
    }

    /// Deletes the row with this key, and returns whether there was one.
    pub async fn delete<T: CacheRow>(&self, cache: &Cache<T>, key: impl Key) -> Result<bool> {
        self.delete_untyped(cache.untyped(), key).await
    }

    /// As [`Transaction::delete`], for an untyped cache.
    pub async fn delete_untyped(&self, cache: &UntypedCache, key: impl Key) -> Result<bool> {
        let key = cache.keys([&key])?;
        let Some(key) = self.read(cache, key, &cache.schema().key, true).await? else { return Ok(false) };
        self.write(cache, ChangeKind::Delete, &cache.schema().key, key).await.map(|()| true)
    }

    /// As [`Transaction::get`], for these columns of an untyped cache. It gives a batch of one row.
    pub async fn get_untyped(&self, cache: &UntypedCache, key: &[Value], columns: &[u16]) -> Result<Option<Batch>> {
        self.read(cache, cache.keys([key])?, columns, false).await
    }

    /// Puts, inserts or deletes `rows`, which hold these `columns`. An insert of an existing key fails the commit.
    pub async fn write(&self, cache: &UntypedCache, kind: ChangeKind, columns: &[u16], rows: Batch) -> Result<()> {
        self.0.check_cluster(cache).await?;
        let (def, all) = (cache.definition(), cache.change(kind, columns, rows).await?);
        if all.rows.len() == 1 {
            all.check(def)?;
            let at = cache.route(all.column(def.schema.affinity).expect("a checked change has its key").get(0));
            return self.0.write(at, def.schema.affinity, all).await;
        }
        let mut changes = Vec::new();
        for (number, rows) in cache.place(cache.affinity_cells(&all)?, 0..all.rows.len()) {
            let change = Change { columns: all.columns.clone(), rows: gather(&all.rows, &rows), ..all };
            change.check(def)?;
            changes.push((PartitionId::new(def.group, number), change));
        }
        drop(all);
        let writes: Vec<_> = changes.into_iter().map(|(at, one)| self.0.write(at, def.schema.affinity, one)).collect();
        self.0.whole(stream::iter(writes).buffer_unordered(STEPS_AT_ONCE).try_collect()).await
    }

    /// Deletes all the rows of a cache, in no time however many they are. It locks all the partitions of its group.
    pub async fn truncate(&self, cache: &UntypedCache) -> Result<()> {
        self.0.check_cluster(cache).await?;
        let def = cache.definition();
        let steps: Vec<_> = (0..cache.partition_count())
            .map(|number| self.0.truncate(PartitionId::new(def.group, number), def))
            .collect();
        self.0.whole(stream::iter(steps).buffer_unordered(STEPS_AT_ONCE).try_collect()).await
    }

    async fn read(&self, cache: &UntypedCache, key: Batch, columns: &[u16], to_write: bool) -> Result<Option<Batch>> {
        self.0.check_cluster(cache).await?;
        if cache.schema().batch(columns)?.columns.is_empty() {
            return Err(Error::refused("ask for at least one column"));
        }
        let affinity = &key.columns[cache.schema().affinity_in_key()];
        let place = (cache.route(affinity.get(0)), affinity_hash(affinity.get(0)));
        let rows = self.0.read(place, cache.definition().id, key, columns, to_write).await?;
        cache.schema().check_batch(columns, &rows)?;
        Ok((!rows.is_empty()).then_some(rows))
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").field("id", &self.id()).field("attempt", &self.0.id.attempt).finish()
    }
}
