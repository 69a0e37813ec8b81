//! Serves watchers. A node remembers nothing of one between its calls, and holds nothing back for one that is slow.

mod outgoing;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::mpsc::unbounded_channel;
use tokio::time::{Instant, sleep_until};
use wasmgrid_cluster::{Feed, Wake};
use wasmgrid_model::{CacheDef, ClusterMap, Error, PartitionId, Reservation, Result, Retry, Stamp};
use wasmgrid_net::Reply;
use wasmgrid_net::message::{FeedRequest, FeedResponse, Response, Watched};

use self::outgoing::{MESSAGE_BYTES, Outgoing};
use crate::Services;
use crate::sql::RowFilter;

/// What one call is sent before it ends, but for the rest of an entry.
const CALL_BYTES: u64 = 1 << 20;
/// How long a watcher may wait to hear that it has passed changes that its filter leaves out.
const PROGRESS_DELAY: Duration = Duration::from_millis(20);
/// What a call takes while it waits, and more for each of its partitions.
const WAITING_BYTES: u64 = 4 << 10;
const PLACE_BYTES: u64 = 96;

/// A node's figures of its watchers.
#[derive(Default)]
pub(crate) struct Watchers {
    /// The calls that follow a feed.
    pub following: AtomicU64,
    /// The changes that they have been sent.
    pub sent: AtomicU64,
}

/// A request that has been checked against the map.
struct Asked<'a> {
    services: &'a Services,
    feed: Feed<'a>,
    cache: Arc<CacheDef>,
    columns: Vec<u16>,
    filter: Option<RowFilter>,
}

/// Counts a call while it lasts.
struct Counted<'a> {
    watchers: &'a Watchers,
    _memory: Reservation,
}

/// Answers `request` in a task of its own.
pub(crate) fn serve(services: &Services, request: FeedRequest, reply: Reply) {
    let services = services.clone();
    tokio::spawn(async move {
        let outcome = tokio::select! {
            biased;
            () = reply.cancelled() => Err(Error::unavailable("the watcher has gone")),
            () = services.cluster.stopping() => {
                Err(Error::transient(format!("node `{}` is stopping", services.cluster.name())))
            }
            outcome = answer(&services, request, &reply) => outcome,
        };
        reply.finish(outcome);
    });
}

async fn answer(services: &Services, request: FeedRequest, reply: &Reply) -> Result<Response> {
    let map = services.cluster.map();
    let numbers = |places: &[(u32, u64)]| Vec::from_iter(places.iter().map(|(number, _)| *number));
    match request {
        FeedRequest::Start { watched, partitions, snapshot } => {
            let asked = Asked::new(services, &map, watched, &partitions).await?;
            let ids: Vec<_> = partitions.iter().map(|&number| asked.at(number)).collect();
            let entries = asked.feed.start(&ids, snapshot).await?;
            Ok(FeedResponse::Places { places: partitions.into_iter().zip(entries).collect(), expiry: None }.into())
        }
        FeedRequest::Newest { watched, partitions } => {
            let (asked, mut places) = (Asked::new(services, &map, watched, &partitions).await?, Vec::new());
            for number in partitions {
                places.push((number, asked.feed.newest(asked.at(number)).await?));
            }
            let expiry =
                asked.cache.expire_column.map(|at| services.cluster.time().map(|time| (at, time))).transpose()?;
            Ok(FeedResponse::Places { places, expiry }.into())
        }
        FeedRequest::Check { watched, after } => {
            Asked::new(services, &map, watched, &numbers(&after)).await?.check(&after).await.map(|()| Response::Done)
        }
        FeedRequest::Follow { watched, after, snapshot } => {
            let asked = Asked::new(services, &map, watched, &numbers(&after)).await?;
            let _counted = Counted::new(services, after.len())?;
            asked.check(&after).await?;
            reply.send(FeedResponse::Begun(Box::new((*asked.cache).clone()))).await?;
            asked.follow(&map, after, snapshot, reply).await.map(|()| Response::Done)
        }
    }
}

impl<'a> Asked<'a> {
    async fn new(services: &'a Services, map: &ClusterMap, watched: Watched, partitions: &[u32]) -> Result<Self> {
        let cache = map.cache(watched.cache)?.clone();
        cache.check_feed(watched.generation)?;
        let (group, mut sorted) = (map.group(cache.group)?, partitions.to_vec());
        sorted.sort_unstable();
        sorted.last().map(|&highest| group.assignment(highest)).transpose()?;
        let columns = watched.columns.unwrap_or_else(|| cache.schema.stored());
        if columns.is_empty() || !sorted.is_sorted_by(|a, b| a < b) {
            return Err(Error::refused("a watcher names at least one column, and no partition twice"));
        }
        cache.schema.check_positions(&columns)?;
        let filter = match &watched.filter {
            Some(text) => Some(Box::pin(RowFilter::new(text, &cache, services.cluster.memory())).await?),
            None => None,
        };
        Ok(Self { services, feed: services.cluster.feed(cache.id, watched.generation), cache, columns, filter })
    }

    fn at(&self, number: u32) -> PartitionId {
        PartitionId::new(self.cache.group, number)
    }

    async fn check(&self, places: &[(u32, u64)]) -> Result<()> {
        for &(number, after) in places {
            self.feed.check(self.at(number), after).await?;
        }
        Ok(())
    }

    /// Sends changes until the call has had its share, or what `map` says of the feed has changed.
    async fn follow(self, map: &ClusterMap, places: Vec<(u32, u64)>, snapshot: Stamp, reply: &Reply) -> Result<()> {
        let Self { services, feed, cache, columns, filter } = self;
        let mut out = Outgoing::new(services, reply, cache.clone(), columns, filter, snapshot)?;
        // A partition is either in this queue, or has a `Wake` in its copy that will put it there.
        let (wakes, mut due) = unbounded_channel();
        places.iter().for_each(|&(number, _)| drop(Wake(wakes.clone(), number)));
        let (mut places, mut maps) = (BTreeMap::from_iter(places), services.cluster.watch_map());
        let mut changed = std::pin::pin!(async { drop(maps.wait_for(|now| differs(map, now, &cache)).await) });
        let mut tell_by = None;
        'call: while out.sent_bytes() < CALL_BYTES {
            let mut next = tokio::select! {
                biased;
                () = &mut changed => break,
                () = async { sleep_until(tell_by.unwrap_or_else(Instant::now)).await }, if tell_by.is_some() => None,
                number = due.recv() => number,
            };
            let (is_late, mut read_bytes) = (next.is_none(), 0);
            while let Some(number) = next {
                let (at, after) = (PartitionId::new(cache.group, number), places.entry(number).or_default());
                let stretch = feed.read(at, *after, MESSAGE_BYTES, || Wake(wakes.clone(), number)).await?;
                if stretch.cache != cache {
                    break 'call;
                }
                if stretch.through > *after {
                    *after = stretch.through;
                    read_bytes += out.add(number, &stretch).await?;
                }
                next = if read_bytes < MESSAGE_BYTES { due.try_recv().ok() } else { None };
            }
            if is_late || out.has_news() {
                out.send_whole().await?;
                tell_by = None;
            } else if out.has_progress() {
                tell_by.get_or_insert_with(|| Instant::now() + PROGRESS_DELAY);
            }
            if read_bytes >= MESSAGE_BYTES {
                // This is the I/O thread, so gets and puts go between messages.
                tokio::task::yield_now().await;
            }
        }
        out.send_whole().await
    }
}

/// Whether a watcher should hear of the newer map. That is also how it learns that some other node has died.
fn differs(then: &ClusterMap, now: &ClusterMap, cache: &CacheDef) -> bool {
    now.index > then.index
        && (then.members != now.members
            || then.groups.get(&cache.group) != now.groups.get(&cache.group)
            || then.caches.get(&cache.id) != now.caches.get(&cache.id))
}

impl<'a> Counted<'a> {
    fn new(services: &'a Services, places: usize) -> Result<Self> {
        let mut memory = services.cluster.memory().reservation();
        memory.grow(WAITING_BYTES + PLACE_BYTES * places as u64).map_err(|error| error.with_retry(Retry::Soon))?;
        services.watchers.following.fetch_add(1, Relaxed);
        Ok(Self { watchers: &services.watchers, _memory: memory })
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.watchers.following.fetch_sub(1, Relaxed);
    }
}
