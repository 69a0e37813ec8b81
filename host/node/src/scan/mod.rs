//! Serves reads of whole partitions: scans, counts and verify.

mod verify;

use std::time::Duration;

use wasmgrid_model::limits::CACHES_MAX;
use wasmgrid_model::{CacheId, Error, Result};
use wasmgrid_net::Reply;
use wasmgrid_net::message::{AsOf, Response, ScanRequest, ScanResponse};
use wasmgrid_store::Snapshot;

use crate::Services;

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
        ScanRequest::Rows { caches, partitions, as_of } => {
            stream_rows(services, as_of, &caches, &partitions, reply).await.map(|()| Response::Done)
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
    partitions: &[u32],
    reply: &Reply,
) -> Result<()> {
    if !(1..=CACHES_MAX).contains(&caches.len()) || caches.iter().any(|(_, columns)| columns.is_empty()) {
        return Err(Error::refused("a scan names at least one cache, and at least one column of each"));
    }
    // Each snapshot is let go as soon as its partition is sent.
    for (&partition, snapshot) in partitions.iter().zip(pin(services, as_of, caches[0].0, partitions).await?) {
        for (at, &(cache, ref columns)) in caches.iter().enumerate() {
            let empty = snapshot.cache(cache)?.schema.batch(columns)?;
            let (segments, mut cursor) = snapshot.parts(cache, columns)?;
            for segment in segments {
                let bytes = segment.to_bytes();
                send(services, reply, ScanResponse::Segment { partition, cache, bytes }, segment.bytes()).await?;
                tokio::task::yield_now().await;
            }
            let mut more = true;
            while more {
                let mut rows = empty.clone();
                more = cursor.fill(&mut rows, BATCH_ROWS_MAX);
                let (bytes, last) = (rows.bytes(), !more && at + 1 == caches.len());
                if last || !rows.is_empty() {
                    send(services, reply, ScanResponse::Rows { partition, cache, rows, last }, bytes).await?;
                }
                // This is the I/O thread, so gets and heartbeats go between batches.
                tokio::task::yield_now().await;
            }
        }
    }
    Ok(())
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
