//! Read-only transactions: any number of reads, all at one moment.

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use wasmgrid_model::{CacheDef, Error, Result};
use wasmgrid_record::{Batch, Key};

use crate::{Cache, CacheRow, Compute, Found, Grid, Query, UntypedCache, Verification};

/// The whole cluster as it was at one moment, with every write acknowledged before [`Grid::snapshot`] was called and
/// none begun after it returned. It takes no locks, and no writer waits for it.
///
/// ```no_run
/// # use wasmgrid_client::{Cache, Decimal, Grid, Record, Result};
/// # #[derive(Record)]
/// # struct Account { #[key] id: i64, balance: Decimal }
/// # async fn example(grid: Grid, accounts: Cache<Account>) -> Result<()> {
/// let snapshot = grid.snapshot().await?;
/// let one = snapshot.get(&accounts, 47).await?;
/// let total = snapshot.sql("select sum(balance) from accounts").fetch().await?;
/// # Ok(()) }
/// ```
///
/// The nodes keep the rows that have been overwritten since, until it and all that was started from it are dropped.
/// They give those up after 24 hours, or when writes need the memory. A read that needs them then fails with
/// [`ErrorKind::Unavailable`](crate::ErrorKind::Unavailable), and so does one of a cache that was created later.
#[derive(Clone, Debug)]
pub struct Snapshot {
    grid: Grid,
}

impl Grid {
    /// Takes a snapshot of the whole cluster, in two round trips. A single scan, query or broadcast takes its own.
    pub async fn snapshot(&self) -> Result<Snapshot> {
        Ok(Snapshot { grid: self.through(self.router.at_lasting_snapshot().await?) })
    }
}

impl Snapshot {
    /// As [`Cache::get`].
    pub async fn get<T: CacheRow>(&self, cache: &Cache<T>, key: impl Key) -> Result<Option<T>> {
        Ok(self.get_all(cache, [key]).await?.pop().flatten())
    }

    /// As [`Cache::get_all`].
    pub async fn get_all<T: CacheRow>(
        &self,
        cache: &Cache<T>,
        keys: impl IntoIterator<Item = impl Key>,
    ) -> Result<Vec<Option<T>>> {
        self.typed(cache)?.get_all(keys).await
    }

    /// As [`Cache::len`].
    pub async fn len<T: CacheRow>(&self, cache: &Cache<T>) -> Result<u64> {
        self.typed(cache)?.len().await
    }

    /// As [`Cache::scan`].
    pub fn scan<T: CacheRow + Send + 'static>(&self, cache: &Cache<T>) -> BoxStream<'static, Result<T>> {
        self.typed(cache).map_or_else(failed, |cache| cache.scan())
    }

    /// As [`UntypedCache::get_all`].
    pub async fn get_untyped(&self, cache: &UntypedCache, keys: Batch, columns: &[u16]) -> Result<Found> {
        self.untyped(cache)?.get_all(keys, columns).await
    }

    /// As [`UntypedCache::len`].
    pub async fn len_untyped(&self, cache: &UntypedCache) -> Result<u64> {
        self.untyped(cache)?.len().await
    }

    /// As [`UntypedCache::scan`].
    pub fn scan_untyped(&self, cache: &UntypedCache, columns: &[u16]) -> BoxStream<'static, Result<Batch>> {
        self.untyped(cache).map_or_else(failed, |cache| cache.scan(columns))
    }

    /// As [`Grid::sql`].
    pub fn sql(&self, text: impl Into<String>) -> Query {
        self.grid.sql(text)
    }

    /// As [`Grid::compute`]. A job that writes is refused.
    pub fn compute(&self, caches: impl IntoIterator<Item = impl Into<String>>) -> Compute {
        self.grid.compute(caches)
    }

    /// As [`Grid::verify`].
    pub async fn verify(&self, child: &str, column: &str, parent: &str) -> Result<Verification> {
        self.grid.verify(child, column, parent).await
    }

    fn typed<T: CacheRow>(&self, cache: &Cache<T>) -> Result<Cache<T>> {
        Ok(cache.with_untyped(self.untyped(cache.untyped())?))
    }

    fn untyped(&self, cache: &UntypedCache) -> Result<UntypedCache> {
        let CacheDef { id, name, .. } = &**cache.definition();
        if cache.grid.map().cluster != self.grid.map().cluster {
            return Err(Error::refused(format!("`{name}` was opened in another cluster than the snapshot is of")));
        }
        if self.grid.map().cache(*id).is_err() {
            return Err(Error::unavailable(format!(
                "the snapshot has nothing of `{name}`, which was created later or has been dropped; take a new one"
            )));
        }
        let mut cache = cache.clone();
        cache.grid = self.grid.clone();
        Ok(cache)
    }
}

fn failed<T: Send + 'static>(error: Error) -> BoxStream<'static, Result<T>> {
    stream::iter([Err(error)]).boxed()
}
