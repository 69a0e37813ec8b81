//! Reads of the changes that this node's copies keep, and the trimming of those by age and to their cap.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use wasmgrid_model::{CacheId, ClusterMap, Error, PartitionId, Result, SqlState, Stamp};
use wasmgrid_net::message::AsOf;

use super::driver::{Driven, LocalCopy};
use super::{Replication, Wanted};
use crate::storage::{Log, Stretch, Wake, cap_bytes};

const TRIM_INTERVAL: Duration = Duration::from_millis(100);
/// Below the cap, the copies are visited only so often in the time that changes are kept, but at least this often.
const AGINGS_PER_KEEP: u32 = 32;
const AGE_INTERVAL_MAX: Duration = Duration::from_secs(1);
/// Trimming to the cap frees this share of it too, so that it is seldom needed.
const SLACK_SHARE: u64 = 16;

/// The feed of one cache, in the partitions that this node leads.
pub struct Feed<'a> {
    pub(crate) replication: &'a Replication,
    pub(crate) cache: CacheId,
    pub(crate) generation: u32,
}

/// A chunk that may be dropped: when it was closed, its place in its log, its last entry, its size, and its copy.
type Candidate = (Duration, usize, u64, u64, usize);

impl Feed<'_> {
    /// The last entry of each partition in a snapshot that is held.
    pub async fn start(&self, partitions: &[PartitionId], snapshot: Stamp) -> Result<Vec<u64>> {
        let wanted = Wanted { partitions, ..Wanted::default() };
        // It reads no rows, so it takes a time by which none has expired.
        let pinned = self.replication.pin_as_of(AsOf::At(snapshot, wasmgrid_store::DAWN + 1), wanted).await?;
        Ok(pinned.iter().filter_map(|pinned| pinned.last_entry()).collect())
    }

    /// An entry at or after the last that has an acknowledged change of the cache.
    pub async fn newest(&self, at: PartitionId) -> Result<u64> {
        // A transaction is acknowledged before it finishes here.
        self.replication.pin_committed(at, None).await?;
        self.replication.when_serving(at, |_, driven| Ok(self.log(driven)?.newest())).await?
    }

    /// Refuses unless every change after this entry is kept.
    pub async fn check(&self, at: PartitionId, after: u64) -> Result<()> {
        self.replication.when_serving(at, |_, driven| self.log_after(driven, at, after).map(drop)).await?
    }

    /// About `bytes` of the committed changes after this entry. What `wake` gives goes off when there are more, or
    /// when the feed has ended.
    pub async fn read(&self, at: PartitionId, after: u64, bytes: u64, wake: impl Fn() -> Wake) -> Result<Stretch> {
        let read = |_: &_, driven: &mut Driven| {
            let applied = driven.replica.committed();
            Ok(self.log_after(driven, at, after)?.read(after, applied, bytes, wake()))
        };
        self.replication.when_serving(at, read).await?
    }

    fn log<'a>(&self, driven: &'a mut Driven) -> Result<&'a mut Log> {
        let log = driven.replica.state.kept.log(self.cache).filter(|log| log.is_of(self.cache, self.generation));
        log.ok_or_else(|| {
            // The copies take a map up just before requests do.
            let ended = self.replication.map().cache(self.cache).and_then(|cache| cache.check_feed(self.generation));
            ended.err().unwrap_or_else(|| Error::transient("the cache is being changed"))
        })
    }

    fn log_after<'a>(&self, driven: &'a mut Driven, at: PartitionId, after: u64) -> Result<&'a mut Log> {
        let (applied, log) = (driven.replica.committed(), self.log(driven)?);
        let (name, keep) = (&log.cache.name, log.cache.keep_changes.unwrap_or_default());
        let cause = match after {
            _ if after > applied => format!("it is past the last change in partition {} of `{name}`", at.number),
            _ if after < log.floor() => format!(
                "partition {} of `{name}` has dropped later changes. It keeps them for {keep:?}, or less if they fill an \
                 eighth of a node's --max-memory; raise those, or read faster",
                at.number
            ),
            _ => return Ok(log),
        };
        let message = format!("the position is no longer kept: {cause}. Watch again with --initial");
        Err(Error::refused(message).with_state(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE))
    }
}

impl Replication {
    pub(super) async fn trim_changes(self) {
        let (mut maps, kept) = (self.0.membership.watch_map(), self.memory().for_changes());
        let is_needed = |map: &Arc<ClusterMap>| map.caches.values().any(|cache| cache.keep_changes.is_some());
        let (cap, mut due) = (cap_bytes(kept.max()), Duration::ZERO);
        while maps.wait_for(is_needed).await.is_ok() {
            sleep(TRIM_INTERVAL).await;
            let (map, now) = (self.map(), self.clock().now());
            if kept.tally() == 0 || kept.tally() <= cap && now < due {
                continue;
            }
            let keeping = || map.caches.values().filter_map(|cache| Some((cache.group, cache.keep_changes?)));
            due = now + keeping().map(|(_, keep)| keep / AGINGS_PER_KEEP).fold(AGE_INTERVAL_MAX, Duration::min);
            let groups: BTreeSet<_> = keeping().map(|(group, _)| group).collect();
            let copies = self.copies_where(|copy| groups.contains(&copy.at.group));
            for copy in &copies {
                copy.driven.lock().replica.state.kept.logs().iter_mut().for_each(|log| log.age(now));
            }
            if kept.tally() > cap {
                trim_to(cap - cap / SLACK_SHARE, &copies);
            }
        }
    }
}

/// Drops the oldest changes of the caches that keep the most, so that a busy cache costs a quiet one nothing.
fn trim_to(mut room: u64, copies: &[Arc<LocalCopy>]) {
    let mut caches = BTreeMap::<CacheId, (u64, Vec<Candidate>)>::new();
    for (number, copy) in copies.iter().enumerate() {
        for log in copy.driven.lock().replica.state.kept.logs() {
            let (bytes, chunks) = caches.entry(log.cache.id).or_default();
            *bytes += log.bytes();
            chunks.extend(
                log.ages().enumerate().map(|(place, (closed, last, size))| (closed, place, last, size, number)),
            );
        }
    }
    let mut caches = Vec::from_iter(caches);
    caches.sort_by_key(|(_, (bytes, _))| *bytes);
    let count = caches.len();
    for (done, (cache, (mut bytes, mut chunks))) in caches.into_iter().enumerate() {
        let (share, mut through) = (room / (count - done) as u64, BTreeMap::new());
        chunks.sort_unstable();
        for (_, _, last, size, number) in chunks {
            if bytes <= share {
                break;
            }
            bytes -= size;
            through.insert(number, last);
        }
        for (number, last) in through {
            // A copy that was replaced meanwhile may not have got as far.
            let replica = &mut copies[number].driven.lock().replica;
            let last = last.min(replica.committed());
            replica.state.kept.log(cache).into_iter().for_each(|log| log.drop_through(last));
        }
        room -= bytes;
    }
}
