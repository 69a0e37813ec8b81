//! Removes the rows that have expired, a few at a time, so that requests do not wait behind a large entry.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures::StreamExt;
use tokio::time::{Instant, sleep, timeout};
use wasmgrid_model::{CacheDef, Change, ChangeKind, ClusterMap, EntryKind, affinity_hash};
use wasmgrid_store::{DAWN, Snapshot};

use super::Replication;
use super::driver::{Driven, LocalCopy};
use super::replica::{Keys, TurnId, Write};

const SWEEP_INTERVAL: Duration = Duration::from_millis(500);
/// Their entries come together, and a request waits for them all.
const PARTITIONS_AT_ONCE: usize = 3;
/// The rows of an entry, and the pause after it, by how long a sweep has lasted. A long one must hurry.
const PACES: [(Duration, usize, Duration); 3] = [
    (Duration::ZERO, 128, Duration::from_millis(4)),
    (Duration::from_secs(6), 4096, Duration::from_millis(2)),
    (Duration::from_secs(7), 16_384, Duration::ZERO),
];
/// How long a removal waits for rows that are being written, while other writers of those wait behind it.
const TURN_WAIT_MAX: Duration = Duration::from_millis(20);

/// The rows that this node has removed by itself, as a primary.
#[derive(Default)]
pub(super) struct Removed {
    pub expired: AtomicU64,
    pub evicted: AtomicU64,
}

/// Removes rows of one partition in turns of its own. Those that stay locked are left for another time.
pub(super) struct Remover<'a> {
    replication: &'a Replication,
    copy: &'a Arc<LocalCopy>,
    /// Until a wait has been in vain.
    is_patient: bool,
}

impl Replication {
    /// See [`Cluster::rows_removed`](crate::Cluster::rows_removed).
    pub fn rows_removed(&self) -> (u64, u64) {
        (self.0.removed.expired.load(Relaxed), self.0.removed.evicted.load(Relaxed))
    }

    pub(super) async fn sweep_expired(self) {
        loop {
            sleep(SWEEP_INTERVAL).await;
            let map = self.map_with(|cache| cache.expire_column.is_some()).await;
            let Ok(now) = self.0.membership.time() else { continue };
            let expires = |copy: &LocalCopy| map.caches_of(copy.at.group).any(|cache| cache.expire_column.is_some());
            let began = Instant::now();
            let copies = futures::stream::iter(self.copies_where(expires));
            copies.for_each_concurrent(PARTITIONS_AT_ONCE, |copy| self.sweep_copy(copy, now, began)).await;
        }
    }

    /// The map, once it has such a cache.
    pub(super) async fn map_with(&self, is_wanted: impl Fn(&CacheDef) -> bool) -> Arc<ClusterMap> {
        let _ = self.0.membership.watch_map().wait_for(|map| map.caches.values().any(|cache| is_wanted(cache))).await;
        self.map()
    }

    async fn sweep_copy(&self, copy: Arc<LocalCopy>, now: i64, began: Instant) {
        let (store, is_serving) = {
            let replica = &copy.driven.lock().replica;
            (replica.state.store.clone(), replica.is_serving())
        };
        if is_serving {
            let (rows, mut remover) = (store.snapshot(), Remover::new(self, &copy));
            for cache in rows.caches() {
                remover.expire(&rows, cache, now, began).await;
            }
        }
        store.survey(now);
        wasmgrid_model::let_others_run().await;
    }
}

impl<'a> Remover<'a> {
    pub fn new(replication: &'a Replication, copy: &'a Arc<LocalCopy>) -> Self {
        Self { replication, copy, is_patient: true }
    }

    /// Removes those of some rows that `confirm` picks in their turn, with the horizon that it gives. Returns how many, or
    /// none if the partition takes no entries now.
    pub async fn remove(
        &mut self,
        cache: &CacheDef,
        change: Change,
        confirm: impl Fn(&Snapshot, &Change) -> Option<(Change, i64)>,
    ) -> Option<u64> {
        let (replication, copy) = (self.replication, self.copy);
        let (turn, come) = replication.drive(copy, |driven| {
            let (turn, come) = driven.replica.claim(keys_of(cache, &change), "the removal of old rows".into()).ok()?;
            Some((turn, if come { Ok(()) } else { Err(driven.wait(turn)) }))
        })?;
        if let Err(wait) = come {
            self.is_patient = self.is_patient && timeout(TURN_WAIT_MAX, wait).await.is_ok();
        }
        let (count, committed) = replication.drive(copy, |driven| {
            let (turn, change) = match driven.replica.check_turn(turn) {
                Ok(()) => (turn, change),
                Err(_) => claim_what_is_free(driven, turn, cache, change)?,
            };
            let Some((change, until)) = confirm(&driven.replica.state.store.snapshot(), &change) else {
                driven.release(turn);
                return Some((0, None));
            };
            let (count, kind) = (change.rows.len() as u64, EntryKind::Lapse { until, changes: vec![change] });
            let (now, write) = (replication.clock().now(), Write { kind, growth_bytes: 0, time: 0 });
            if driven.replica.write(now, turn, write, None, |node| replication.room_of(node)).is_err() {
                driven.release(turn);
                return None;
            }
            Some((count, Some(driven.wait(turn))))
        })?;
        if let Some(committed) = committed {
            committed.await.ok()?;
        }
        Some(count)
    }

    async fn expire(&mut self, rows: &Snapshot, cache: &CacheDef, now: i64, began: Instant) -> Option<()> {
        let (replication, mut due, mut more) = (self.replication, rows.due_keys(cache.id, now)?, true);
        let confirm = |rows: &Snapshot, change: &Change| {
            let (all, times) = rows.expiring(change, DAWN..=now)?;
            match replication.removable_until(*times.end()) {
                until if until == *times.end() => Some((all, until)),
                until => rows.expiring(change, DAWN..=until).map(|(some, times)| (some, *times.end())),
            }
        };
        while more {
            let (_, rows_max, pause) = PACES.into_iter().rfind(|(after, ..)| began.elapsed() >= *after)?;
            let mut keys = due.batch();
            more = due.fill(&mut keys, rows_max);
            if !keys.is_empty() {
                let (kind, columns) = (ChangeKind::Expire, cache.schema.key.clone());
                let count = self.remove(cache, Change { cache: cache.id, kind, columns, rows: keys }, confirm).await?;
                replication.0.removed.expired.fetch_add(count, Relaxed);
            }
            if more {
                sleep(pause).await;
            }
        }
        Some(())
    }
}

/// Gives up a turn that has not come, for one on those of its rows that nobody holds.
fn claim_what_is_free(driven: &mut Driven, turn: TurnId, cache: &CacheDef, all: Change) -> Option<(TurnId, Change)> {
    driven.release(turn);
    let affinities = all.column(cache.schema.affinity)?;
    let is_free = |&row: &u32| driven.replica.is_free(affinity_hash(affinities.get(row as usize)));
    let mut rows = all.rows.empty_like();
    rows.gather_from(&all.rows, &(0..all.rows.len() as u32).filter(is_free).collect::<Vec<_>>());
    let change = Change { rows, ..all };
    let (turn, _) = driven.replica.claim(keys_of(cache, &change), "the removal of old rows".into()).ok()?;
    Some((turn, change))
}

fn keys_of(cache: &CacheDef, change: &Change) -> Keys {
    let cells = change.column(cache.schema.affinity).expect("a removal has the key");
    Keys::of((0..cells.len()).map(|row| affinity_hash(cells.get(row))))
}
