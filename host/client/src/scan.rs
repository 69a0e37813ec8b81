//! Reads of whole partitions, from all their primaries at once.

use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use wasmgrid_model::{CacheDef, CacheId, Error, Result};
use wasmgrid_net::StreamChoice;
use wasmgrid_net::message::{Response, ScanRequest, ScanResponse, unexpected};
use wasmgrid_record::Batch;
use wasmgrid_routing::{Attempt, Piece, Policy, Router};

use crate::parcel::{CORES, convert};
use crate::{Grid, Parcel, Segment, UntypedCache};

/// A partition's rows are held back until it is whole, or they take this much. So long, it can be read again from
/// another node without the caller seeing a row twice.
const HELD_BYTES_MAX: usize = 4 << 20;

/// Caches of one group, each with the columns wanted.
type Wanted = Vec<(Arc<CacheDef>, Vec<u16>)>;

/// A smaller segment is decoded sooner than it is handed to another thread.
const CONVERTED_BYTES_MIN: usize = 32 << 10;

/// Rows of one cache, as a node sent them. A segment is yet to be checked.
enum Received {
    Segment { wanted: Arc<Wanted>, at: usize, bytes: Vec<u8> },
    Rows(CacheId, Batch),
}

impl UntypedCache {
    /// These columns of every row, in no order, streamed from all nodes at once. No batch is empty.
    ///
    /// It reads one snapshot of the cluster. No row is ever repeated or left out: if a partition cannot be read
    /// whole, the last item is an error that names it.
    pub fn scan(&self, columns: &[u16]) -> BoxStream<'static, Result<Batch>> {
        self.scan_partitions(columns, 0..self.partition_count())
    }

    /// As [`scan`](Self::scan), for these partitions.
    pub fn scan_partitions(
        &self,
        columns: &[u16],
        partitions: impl IntoIterator<Item = u32>,
    ) -> BoxStream<'static, Result<Batch>> {
        let wanted = vec![(self.definition().clone(), columns.to_vec())];
        self.grid.scan_group(wanted, partitions).map_ok(|(_, rows)| rows).boxed()
    }

    /// How many rows there are, at one moment.
    pub async fn len(&self) -> Result<u64> {
        let (cache, group) = (self.definition().id, self.definition().group);
        let count = move |attempt: Attempt, partitions: Vec<u32>| {
            let request = ScanRequest::Len { cache, partitions: partitions.clone(), as_of: attempt.as_of() };
            stream::once(async move {
                match attempt.call(request).await? {
                    Response::Scan(response) if let ScanResponse::Len(rows) = *response => {
                        Ok(Piece::Whole(partitions, rows))
                    }
                    _ => Err(unexpected()),
                }
            })
        };
        let sum = |router: Router| {
            let counts = router.fan_out(group, 0..self.partition_count(), Policy::READ, count);
            counts.try_fold(0, |sum, rows| std::future::ready(Ok(sum + rows)))
        };
        let router = &self.grid.router;
        if self.partition_count() == 1 { sum(router.clone()).await } else { router.at_one_moment(sum).await }
    }

    /// Whether there are no rows.
    pub async fn is_empty(&self) -> Result<bool> {
        Ok(self.len().await? == 0)
    }
}

impl Grid {
    /// Scans several caches of one group, all in one snapshot.
    pub fn scan_group(
        &self,
        caches: Vec<(Arc<CacheDef>, Vec<u16>)>,
        partitions: impl IntoIterator<Item = u32>,
    ) -> BoxStream<'static, Result<(CacheId, Batch)>> {
        self.scan_matching(caches, partitions, None)
    }

    /// The same, for the rows that pass a watcher's filter.
    pub(crate) fn scan_matching(
        &self,
        caches: Wanted,
        partitions: impl IntoIterator<Item = u32>,
        filter: Option<String>,
    ) -> BoxStream<'static, Result<(CacheId, Batch)>> {
        // An error keeps its place in the order, so that it follows every row that was received.
        let received = self.receive(caches, partitions, filter);
        until_error(received.map(|received| async { received?.decode().await }).buffered(*CORES))
    }

    /// As [`scan_group`](Self::scan_group), but rows that a node holds sealed are left so. A segment knows its columns
    /// by their positions.
    pub fn scan_parcels(
        &self,
        caches: Vec<(Arc<CacheDef>, Vec<u16>)>,
        partitions: impl IntoIterator<Item = u32>,
    ) -> BoxStream<'static, Result<(CacheId, Parcel)>> {
        until_error(self.receive(caches, partitions, None).map(|received| received?.into_parcel()))
    }

    fn receive(
        &self,
        caches: Vec<(Arc<CacheDef>, Vec<u16>)>,
        partitions: impl IntoIterator<Item = u32>,
        filter: Option<String>,
    ) -> BoxStream<'static, Result<Received>> {
        let Some(group) = caches.first().map(|(cache, _)| cache.group) else {
            return stream::iter([Err(Error::refused("a scan names at least one cache"))]).boxed();
        };
        let wanted = Arc::new(caches);
        let scan = move |attempt: Attempt, partitions| {
            let caches = wanted.iter().map(|(cache, columns)| (cache.id, columns.clone())).collect();
            let mut held = Held { wanted: wanted.clone(), partition: None, batches: Vec::new(), bytes: 0 };
            let request = ScanRequest::Rows { caches, filter: filter.clone(), partitions, as_of: attempt.as_of() };
            attempt.responses(request.into(), StreamChoice::Own).map(move |response| held.take(response?))
        };
        let pieces = self.router.fan_out_at_once(group, partitions, Policy::READ, scan);
        pieces.map_ok(|batches| stream::iter(batches).map(Ok)).try_flatten().boxed()
    }
}

impl Received {
    async fn decode(self) -> Result<(CacheId, Batch)> {
        let (wanted, at, bytes) = match self {
            Self::Rows(cache, rows) => return Ok((cache, rows)),
            Self::Segment { wanted, at, bytes } => (wanted, at, bytes),
        };
        let (cache, columns) = wanted[at].clone();
        Ok((cache.id, decode_segment(cache, columns, bytes).await?))
    }

    fn into_parcel(self) -> Result<(CacheId, Parcel)> {
        Ok(match self {
            Self::Rows(cache, rows) => (cache, Parcel::Plain(rows)),
            Self::Segment { wanted, at, bytes } => (wanted[at].0.id, Parcel::Sealed(Segment::read(&bytes)?)),
        })
    }
}

/// These columns of a segment that a node has sent.
pub(crate) async fn decode_segment(cache: Arc<CacheDef>, columns: Vec<u16>, bytes: Vec<u8>) -> Result<Batch> {
    let is_small = bytes.len() < CONVERTED_BYTES_MIN;
    let decode = move || Segment::read_rows(&bytes, &cache.schema, &columns);
    if is_small { decode() } else { convert(decode).await? }
}

pub(crate) fn until_error<T>(items: impl Stream<Item = Result<T>> + Send + 'static) -> BoxStream<'static, Result<T>>
where
    T: Send + 'static,
{
    let mut failed = false;
    items.take_while(move |item| std::future::ready(!std::mem::replace(&mut failed, item.is_err()))).boxed()
}

/// The rows of the partition that a node is sending.
struct Held {
    wanted: Arc<Wanted>,
    partition: Option<u32>,
    batches: Vec<Received>,
    bytes: usize,
}

impl Held {
    fn take(&mut self, response: Response) -> Result<Piece<Vec<Received>>> {
        let response = match response {
            Response::Done => return Ok(Piece::Note(Vec::new())),
            Response::Scan(response) => *response,
            _ => return Err(unexpected()),
        };
        let place_of = |cache| self.wanted.iter().position(|(other, _)| other.id == cache).ok_or_else(unexpected);
        let (partition, last) = match response {
            ScanResponse::Segment { partition, cache, bytes } => {
                self.bytes += bytes.len();
                self.batches.push(Received::Segment { wanted: self.wanted.clone(), at: place_of(cache)?, bytes });
                (partition, false)
            }
            ScanResponse::Rows { partition, cache, rows, last } => {
                if !rows.is_empty() {
                    let (cache, columns) = &self.wanted[place_of(cache)?];
                    cache.schema.check_batch(columns, &rows)?;
                    self.bytes += rows.bytes();
                    self.batches.push(Received::Rows(cache.id, rows));
                }
                (partition, last)
            }
            _ => return Err(unexpected()),
        };
        if *self.partition.get_or_insert(partition) != partition {
            return Err(unexpected());
        }
        if last {
            (self.partition, self.bytes) = (None, 0);
            return Ok(Piece::Whole(vec![partition], std::mem::take(&mut self.batches)));
        }
        if self.bytes > HELD_BYTES_MAX {
            return Ok(Piece::Part(partition, std::mem::take(&mut self.batches)));
        }
        Ok(Piece::Note(Vec::new()))
    }
}
