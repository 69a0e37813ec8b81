//! Serves reads of whole partitions: scans, counts and verify.

mod verify;

use std::time::Duration;

use wasmgrid_model::limits::CACHES_MAX;
use wasmgrid_model::{CacheId, Error, Result};
use wasmgrid_net::Reply;
use wasmgrid_net::message::{AsOf, Response, ScanRequest, ScanResponse};
use wasmgrid_record::Batch;
use wasmgrid_store::{Rows, Snapshot};

use crate::Services;
use crate::sql::RowFilter;

/// Small enough that a batch stays in the processor's cache while it is encoded and sent.
const BATCH_ROWS_MAX: usize = 4096;
/// A caller that takes nothing for this long loses its scan, whose snapshots keep dead rows in memory.
const STALL_MAX: Duration = Duration::from_secs(600);

/// Answers `request` in a task of its own.
pub(crate) fn serve(services: &Services, request: ScanRequest, reply: Reply) {
    let services = services.clone();
    tokio::spawn(async move {
        let outcome = tokio::select! {
            biased;
            () = reply.cancelled() => Err(Error::unavailable("the scan was cancelled")),
            outcome = answer(&services, request, &reply) => outcome,
        };
        reply.finish(outcome);
    });
}

async fn answer(services: &Services, request: ScanRequest, reply: &Reply) -> Result<Response> {
    match request {
        ScanRequest::Rows { caches, filter, partitions, as_of } => {
            stream_rows(services, as_of, &caches, filter, &partitions, reply).await.map(|()| Response::Done)
        }
        ScanRequest::Len { cache, partitions, as_of } => {
            let snapshots = pin(services, as_of, cache, &partitions).await?;
            Ok(ScanResponse::Len(snapshots.iter().map(|snapshot| snapshot.len(cache)).sum()).into())
        }
        ScanRequest::Verify { child, column, parent, partitions, as_of } => {
            verify::verify(services, as_of, (child, column, parent), &partitions, reply).await.map(Into::into)
        }
        ScanRequest::Lacking { cache, values, as_of } => {
            verify::lacking(services, as_of, cache, values).await.map(Into::into)
        }
    }
}

async fn stream_rows(
    services: &Services,
    as_of: AsOf,
    caches: &[(CacheId, Vec<u16>)],
    filter: Option<String>,
    partitions: &[u32],
    reply: &Reply,
) -> Result<()> {
    if !(1..=CACHES_MAX).contains(&caches.len()) || caches.iter().any(|(_, columns)| columns.is_empty()) {
        return Err(Error::refused("a scan names at least one cache, and at least one column of each"));
    }
    let filter = match (filter, caches) {
        (None, _) => None,
        (Some(text), [(cache, _)]) => {
            let cache = services.cluster.map().cache(*cache)?.clone();
            Some(Box::pin(RowFilter::new(&text, &cache, services.cluster.memory())).await?)
        }
        _ => return Err(Error::refused("a scan with a filter names one cache")),
    };
    // Each snapshot is let go as soon as its partition is sent.
    for (&partition, snapshot) in partitions.iter().zip(pin(services, as_of, caches[0].0, partitions).await?) {
        for (at, &(cache, ref columns)) in caches.iter().enumerate() {
            let tested = filter.iter().flat_map(RowFilter::columns).filter(|at| !columns.contains(at));
            let read: Vec<u16> = columns.iter().chain(tested).copied().collect();
            let empty = snapshot.cache(cache)?.schema.batch(&read)?;
            let (segments, mut cursor) = match filter {
                Some(_) => (Vec::new(), snapshot.scan(cache, &read, Rows::All)?),
                None => snapshot.parts(cache, columns)?,
            };
            for segment in segments {
                let bytes = segment.to_bytes();
                send(services, reply, ScanResponse::Segment { partition, cache, bytes }, segment.bytes()).await?;
                tokio::task::yield_now().await;
            }
            let mut more = true;
            while more {
                let mut rows = empty.clone();
                more = cursor.fill(&mut rows, BATCH_ROWS_MAX);
                if let Some(filter) = &filter {
                    rows = Box::pin(passing(filter, rows, &read, columns.len())).await?;
                }
                let (bytes, last) = (rows.bytes(), !more && at + 1 == caches.len());
                // A filter that passes nothing must not look like a node that has stalled.
                if last || !rows.is_empty() || filter.is_some() {
                    send(services, reply, ScanResponse::Rows { partition, cache, rows, last }, bytes).await?;
                }
                // This is the I/O thread, so gets and heartbeats go between batches.
                tokio::task::yield_now().await;
            }
        }
    }
    Ok(())
}

/// The first `wanted` columns of those rows that pass the filter. `read` has the positions of all their columns.
async fn passing(filter: &RowFilter, mut rows: Batch, read: &[u16], wanted: usize) -> Result<Batch> {
    let cells = |at: &u16| Some(rows.columns[read.iter().position(|other| other == at)?].clone());
    let tested = Batch { columns: filter.columns().iter().filter_map(cells).collect() };
    let passes = (0..).zip(filter.test(tested, rows.len()).await?);
    rows.columns.truncate(wanted);
    let mut passed = rows.empty_like();
    passed.gather_from(&rows, &Vec::from_iter(passes.filter_map(|(row, passes)| passes.then_some(row))));
    Ok(passed)
}

/// A snapshot of each of these partitions of the cache's group.
async fn pin(services: &Services, as_of: AsOf, cache: CacheId, partitions: &[u32]) -> Result<Vec<Snapshot>> {
    let map = services.cluster.map();
    let group = map.group(map.cache(cache)?.group)?;
    if partitions.len() > group.partitions.len() {
        return Err(Error::refused(format!("the scan lists more partitions than `{}` has", group.name)));
    }
    partitions.iter().try_for_each(|&number| group.assignment(number).map(drop))?;
    let snapshots = services.cluster.pin_all(as_of, group.id, partitions).await?;
    snapshots.iter().try_for_each(|snapshot| snapshot.cache(cache).map(drop))?;
    Ok(snapshots)
}

/// Sends an answer of about `bytes`, which count against the node's memory while the caller is behind.
async fn send(services: &Services, reply: &Reply, response: ScanResponse, bytes: usize) -> Result<()> {
    let mut memory = services.cluster.memory().reservation();
    memory.grow(bytes as u64)?;
    tokio::time::timeout(STALL_MAX, reply.send(response)).await.unwrap_or_else(|_| {
        let minutes = STALL_MAX.as_secs() / 60;
        Err(Error::refused(format!("the scan was not read for {minutes} minutes, which is the limit; start it again")))
    })
}
