//! Keeps each cache that evicts under its size. A node answers for the partitions that it leads, and their share of it.
//!
//! Finding a partition's coldest rows takes a look at all its keys, so it gives up a sixteenth of them at a time. The
//! partitions take turns at that, which keeps the cache as a whole close to its limit.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures::StreamExt;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use wasmgrid_model::{CacheDef, CacheId, Change, ClusterMap, PartitionId};
use wasmgrid_store::{Cold, DAWN, Partition, Snapshot};

use super::Replication;
use super::driver::LocalCopy;
use super::sweeper::Remover;
use crate::storage::Urgency;

/// The least share of its rows that a partition gives up in its turn.
const STEP_SHARE: f64 = 1.0 / 16.0;
const PARTITIONS_AT_ONCE: usize = 8;
const BUSY_INTERVAL: Duration = Duration::from_millis(5);
const IDLE_INTERVAL: Duration = Duration::from_millis(100);
/// An entry takes a quarter of what a partition gives up, within these.
const ENTRY_ROWS: (usize, usize) = (256, 4096);
const ENTRY_BYTES_MAX: usize = 1 << 20;
/// A large write waits while its cache is this far over, and an eighth of its size more,
const OVERSHOOT_BYTES_MAX: u64 = 1 << 20;
/// but for no longer than this.
const ROOM_WAIT_MAX: Duration = Duration::from_secs(1);

/// What writers tell the task that evicts.
#[derive(Default)]
pub(super) struct Pressure {
    stirred: Notify,
    /// A write to a cache that evicts has found a node full.
    is_refusing: AtomicBool,
}

/// The partitions of one cache that this node leads.
struct Share {
    parts: Vec<Part>,
    bytes: u64,
    bytes_max: u64,
}

struct Part {
    copy: Arc<LocalCopy>,
    store: Arc<Partition>,
    bytes: u64,
    rows: u64,
}

/// How far the partitions of one cache have come in their turns.
#[derive(Default)]
struct Turns {
    next: usize,
    /// The part of a row that each has yet to give up, so that few large rows go at the same rate as many small ones.
    owed: BTreeMap<PartitionId, f64>,
    bytes_seen: u64,
}

impl Replication {
    pub(super) async fn evict(self) {
        let (mut turns, mut relieved) = (BTreeMap::<CacheId, Turns>::new(), Instant::now());
        loop {
            let map = self.map_with(|cache| cache.evict_above.is_some()).await;
            turns.retain(|id, _| map.caches.contains_key(id));
            // What it last evicted is not free until it has been compacted.
            let may_relieve = relieved.elapsed() >= IDLE_INTERVAL && !self.0.copies.compacting.load(Relaxed);
            let relieves = may_relieve && self.0.pressure.is_refusing.swap(false, Relaxed);
            let (mut is_busy, mut evicted) = (false, 0);
            for cache in map.caches.values() {
                let Some(share) = self.share_of(&map, cache) else { continue };
                let turns = turns.entry(cache.id).or_default();
                is_busy |= std::mem::replace(&mut turns.bytes_seen, share.bytes) != share.bytes;
                let relief = if relieves { (share.bytes as f64 * STEP_SHARE) as u64 } else { 0 };
                let counts = turns.plan(&share, share.bytes.saturating_sub(share.bytes_max).max(relief));
                evicted += self.evict_from(cache, counts).await;
            }
            if relieves {
                relieved = Instant::now();
            }
            self.0.removed.evicted.fetch_add(evicted, Relaxed);
            let _ =
                timeout(if is_busy { BUSY_INTERVAL } else { IDLE_INTERVAL }, self.0.pressure.stirred.notified()).await;
        }
    }

    /// Holds a large write back while eviction is behind.
    pub(super) async fn await_eviction(&self, cache: CacheId) {
        let (map, deadline) = (self.map(), Instant::now() + ROOM_WAIT_MAX);
        let is_behind = |share: Share| share.bytes > share.bytes_max + share.bytes_max / 8 + OVERSHOOT_BYTES_MAX;
        let Ok(cache) = map.cache(cache) else { return };
        while self.share_of(&map, cache).is_some_and(is_behind) && Instant::now() < deadline {
            self.0.pressure.stirred.notify_one();
            sleep(BUSY_INTERVAL).await;
        }
    }

    /// After a node had no memory for a write to this store: has rows evicted below their limit, and says whether any
    /// can be.
    pub(super) fn evict_for_memory(&self, store: &Partition) -> bool {
        let map = self.map();
        let has_rows = |cache: &Arc<CacheDef>| self.share_of(&map, cache).is_some_and(|share| share.bytes > 0);
        let can = store.snapshot().caches().iter().any(has_rows);
        if can {
            self.0.pressure.is_refusing.store(true, Relaxed);
            self.0.pressure.stirred.notify_one();
        }
        can
    }

    fn share_of(&self, map: &ClusterMap, cache: &CacheDef) -> Option<Share> {
        let (limit, group) = (cache.evict_above?, map.group(cache.group).ok()?);
        let led = (0..).zip(&group.partitions).filter(|(_, owners)| owners.primary() == Some(self.id()));
        let part = |copy: Arc<LocalCopy>| {
            let store = copy.driven.lock().replica.state.store.clone();
            let (bytes, rows) = store.snapshot().size(cache.id);
            Part { copy, store, bytes, rows }
        };
        let parts: Vec<_> =
            led.filter_map(|(number, _)| self.copy(PartitionId::new(group.id, number))).map(part).collect();
        let bytes_max = (u128::from(limit) * parts.len() as u128 / group.partitions.len() as u128) as u64;
        Some(Share { bytes: parts.iter().map(|part| part.bytes).sum(), bytes_max: bytes_max.min(u64::MAX / 2), parts })
    }

    /// Returns how many rows went.
    async fn evict_from(&self, cache: &CacheDef, counts: Vec<(&Part, usize)>) -> u64 {
        let mut evictions = Vec::new();
        for (part, count) in counts {
            evictions.push(self.evict_rows(cache, part, count));
        }
        let evicted: Vec<_> = futures::stream::iter(evictions).buffered(PARTITIONS_AT_ONCE).collect().await;
        evicted.into_iter().flatten().sum()
    }

    async fn evict_rows(&self, cache: &CacheDef, part: &Part, count: usize) -> Option<u64> {
        let (store, id) = (part.store.clone(), cache.id);
        // Not at low priority, where writers that keep the cores busy would outrun it.
        let chosen = self.0.env.run(Urgency::Now, move || Ok(store.snapshot().coldest(id, count))).await;
        let Cold { change: all, tick } = chosen.ok()??;
        let confirm = |rows: &Snapshot, change: &Change| rows.still_cold(change, tick).map(|change| (change, DAWN));
        let (count, mut remover, mut evicted) = (all.rows.len(), Remover::new(self, &part.copy), 0);
        let step = (count / 4).clamp(ENTRY_ROWS.0, ENTRY_ROWS.1).min(count * ENTRY_BYTES_MAX / all.rows.bytes()).max(1);
        for start in (0..count).step_by(step) {
            let mut rows = all.rows.empty_like();
            rows.extend_from(&all.rows, start..count.min(start + step));
            let change = Change { cache: id, kind: all.kind, columns: all.columns.clone(), rows };
            evicted += remover.remove(cache, change, confirm).await?;
        }
        Some(evicted)
    }
}

impl Turns {
    /// How many rows each partition gives up, to free this many bytes.
    fn plan<'a>(&mut self, share: &'a Share, bytes: u64) -> Vec<(&'a Part, usize)> {
        let (parts, mut freed) = (&share.parts, 0);
        let (step, mut counts) = (STEP_SHARE.max(bytes as f64 / share.bytes.max(1) as f64), vec![0; parts.len()]);
        for _ in 0..parts.len() * (1.0 / STEP_SHARE) as usize {
            if freed >= bytes {
                break;
            }
            self.next = (self.next + 1) % parts.len();
            let part = &parts[self.next];
            let owed = self.owed.entry(part.copy.at).or_default();
            // What rounding has left after a large step is no reason for another.
            *owed += step.min((bytes - freed) as f64 / part.bytes.max(1) as f64).max(STEP_SHARE) * part.rows as f64;
            let count = owed.floor() as u64;
            *owed = owed.fract();
            counts[self.next] += count as usize;
            freed += count * part.bytes.div_ceil(part.rows.max(1));
        }
        parts.iter().zip(counts).filter(|(_, count)| *count > 0).collect()
    }
}
