//! Gets this node the copies that it is wanted to hold, in rounds. A round compares them with their primaries', many to
//! a message, resumes those that the log can bring up to date, and fetches snapshots of the others.

mod serve;
mod snapshots;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use tokio::time::{sleep, timeout};
use wasmgrid_model::{Assignment, ClusterMap, Error, NodeId, PartitionId, Result, candidates, differing};
use wasmgrid_net::Target;
use wasmgrid_net::message::{Joining, PeerRequest, PeerResponse, Way, unexpected};

use self::snapshots::Lot;
use super::Replication;
use super::replica::Replica;
use crate::membership::{Command, PROPOSE_TIME_MAX};
use crate::peer::ask;

const COMPARED_AT_ONCE: usize = 1024;
const LOTS_AT_ONCE: usize = 2;
const SILENCE_MAX: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(100);
/// The delay once all that it lacks has been failing for as long as this.
const STUCK_DELAY: Duration = Duration::from_secs(1);
/// A node that cannot get a copy for this long asks that another take its place. The time doubles whenever the copy
/// comes back to it, so that full nodes do not pass it round and round.
const PATIENCE_MIN: Duration = Duration::from_secs(10);
const PATIENCE_MAX: Duration = Duration::from_secs(3600);

/// What a round leaves undone.
#[derive(Default)]
struct Undone {
    /// With the memory that each needs.
    snapshots: Vec<(PartitionId, u64)>,
    failed: Vec<(PartitionId, Error)>,
}

/// The copies that it has failed to get.
#[derive(Default)]
struct Failures {
    since: BTreeMap<PartitionId, Duration>,
    patience: BTreeMap<PartitionId, Duration>,
}

impl Replication {
    pub(super) async fn fetch_copies(self) {
        let (mut maps, mut failures) = (self.0.membership.watch_map(), Failures::default());
        let (mut map, mut awaited) = (Arc::<ClusterMap>::default(), BTreeSet::new());
        loop {
            let old = std::mem::replace(&mut map, maps.borrow_and_update().clone());
            for (&id, group) in differing(&old.groups, &map.groups) {
                let of_group = PartitionId::new(id, 0)..=PartitionId::new(id, u32::MAX);
                awaited.extract_if(of_group, |_| true).for_each(drop);
                let partitions = (0..).zip(group.iter().flat_map(|group| &group.partitions));
                let lacked = partitions.filter(|(_, owners)| self.lacks(owners));
                awaited.extend(lacked.map(|(number, _)| PartitionId::new(id, number)));
            }
            let mut lacking = BTreeMap::<NodeId, Vec<PartitionId>>::new();
            for &at in &awaited {
                self.source(&map, at).inspect(|(primary, _)| lacking.entry(*primary).or_default().push(at));
            }
            let count: usize = lacking.values().map(Vec::len).sum();
            let failed = self.fetch_round(&map, lacking).await;
            self.pass_on_overdue(&map, &mut failures, failed).await;
            let now = self.clock().now();
            if count == 0 {
                let Ok(()) = maps.changed().await else { return };
            } else if failures.since.values().filter(|&&since| now - since >= STUCK_DELAY).count() == count {
                let _ = timeout(STUCK_DELAY, maps.changed()).await;
            } else {
                sleep(RETRY_DELAY).await;
            }
        }
    }

    fn lacks(&self, owners: &Assignment) -> bool {
        owners.wanted.contains(&self.id()) && !owners.in_sync.contains(&self.id())
    }

    /// The primary to join and its epoch, if this node should.
    fn source(&self, map: &ClusterMap, at: PartitionId) -> Option<(NodeId, u64)> {
        let (owners, me) = (map.assignment(at).ok()?, map.members.get(&self.id())?);
        let lacks = self.lacks(owners) && me.up && !me.draining;
        Some((lacks.then(|| map.primary(at).ok())??.id, owners.epoch))
    }

    /// Returns the copies that it could not get.
    async fn fetch_round(
        &self,
        map: &ClusterMap,
        lacking: BTreeMap<NodeId, Vec<PartitionId>>,
    ) -> Vec<(PartitionId, Error)> {
        let compared = join_all(lacking.iter().map(|(&primary, partitions)| self.catch_up(primary, partitions))).await;
        let (mut lots, mut failed) = (Vec::new(), Vec::new());
        // Replicated caches first, since jobs here wait for them; then the partitions with the fewest copies.
        let rank = |at: PartitionId| {
            (!map.groups[&at.group].replicated, map.assignment(at).map_or(0, |owners| owners.in_sync.len()))
        };
        for (&primary, mut undone) in lacking.keys().zip(compared) {
            undone.snapshots.sort_by_key(|&(at, _)| rank(at));
            lots.extend(Lot::split(primary, undone.snapshots));
            failed.extend(undone.failed);
        }
        lots.sort_by_key(|lot| (rank(lot.copies[0].0), lot.copies[0].0));
        let fetches: Vec<_> = lots.into_iter().map(|lot| self.fetch_lot(lot)).collect();
        failed.extend(futures::stream::iter(fetches).buffer_unordered(LOTS_AT_ONCE).concat().await);
        failed
    }

    /// Has the copies follow their primary's log, where that is enough.
    async fn catch_up(&self, primary: NodeId, partitions: &[PartitionId]) -> Undone {
        let mut undone = Undone::default();
        for partitions in partitions.chunks(COMPARED_AT_ONCE) {
            let joinings = self.joinings(primary, partitions.iter().copied());
            if let Err(error) = self.while_current(&joinings, self.compare(primary, &joinings, &mut undone)).await {
                undone.failed.extend(joinings.iter().map(|joining| (joining.at, error.clone())));
            }
        }
        undone
    }

    async fn compare(&self, primary: NodeId, joinings: &[Joining], undone: &mut Undone) -> Result<()> {
        let (mut following, mut copies) = (Vec::new(), Vec::new());
        for (&joining, copy) in joinings.iter().filter_map(|joining| Some((joining, self.copy(joining.at)?))) {
            let replica = &copy.driven.lock().replica;
            // Never twice in an epoch: the primary may already count on what this copy has acknowledged.
            if replica.is_following(joining.epoch) {
                following.push((joining, replica.committed()));
            } else {
                copies.push((joining, replica.positions()));
            }
        }
        let asked: Vec<Joining> = copies.iter().map(|(joining, _)| *joining).collect();
        let request = PeerRequest::Compare { copies, spare_bytes: Replica::spare_bytes(self.memory()) };
        let Some(PeerResponse::Ways(ways)) = self.ask_primary(primary, request).await? else {
            return Err(unexpected());
        };
        for (joining @ Joining { at, epoch, .. }, way) in asked.into_iter().zip(ways) {
            let resume =
                |from| self.copy(at).is_some_and(|copy| self.drive(&copy, |driven| driven.replica.resume(epoch, from)));
            match way {
                Some(Way::Log { from }) if resume(from) => following.push((joining, from.1)),
                Some(Way::Snapshot { bytes }) => undone.snapshots.push((at, bytes)),
                _ => undone.failed.push((at, moved_on())),
            }
        }
        self.follow(primary, following).await
    }

    /// Tells the primary up to which entry each copy is stored, once it is.
    async fn follow(&self, primary: NodeId, copies: Vec<(Joining, u64)>) -> Result<()> {
        if copies.is_empty() {
            return Ok(());
        }
        self.0.disk.reach(self.0.disk.last_ticket()).await?;
        self.ask_primary(primary, PeerRequest::Follow(copies)).await.map(drop)
    }

    async fn ask_primary(&self, primary: NodeId, request: PeerRequest) -> Result<Option<PeerResponse>> {
        let map = self.map();
        let member = map.members.get(&primary).ok_or_else(moved_on)?;
        ask(&self.0.pool, Target::member(member, map.index), request, SILENCE_MAX).await
    }

    /// Those of the partitions that it should still get from this primary, in their present epochs.
    fn joinings(&self, primary: NodeId, partitions: impl Iterator<Item = PartitionId>) -> Vec<Joining> {
        let (map, node) = (self.map(), self.id());
        let epoch = |at| self.source(&map, at).filter(|(source, _)| *source == primary).map(|(_, epoch)| epoch);
        partitions.filter_map(|at| Some(Joining { at, epoch: epoch(at)?, node })).collect()
    }

    /// Does the work, unless all the epochs that it is for end first.
    async fn while_current(&self, joinings: &[Joining], work: impl Future<Output = Result<()>>) -> Result<()> {
        let mut maps = self.0.membership.watch_map();
        let is_over = |map: &ClusterMap, joining: &Joining| {
            self.source(map, joining.at).is_none_or(|(_, epoch)| epoch != joining.epoch)
        };
        let ended = async { drop(maps.wait_for(|map| joinings.iter().all(|joining| is_over(map, joining))).await) };
        tokio::select! {
            biased;
            () = ended => Ok(()),
            outcome = work => outcome,
        }
    }

    async fn pass_on_overdue(&self, map: &ClusterMap, failures: &mut Failures, failed: Vec<(PartitionId, Error)>) {
        let (now, earlier, mut overdue) = (self.clock().now(), std::mem::take(&mut failures.since), Vec::new());
        failures.patience.retain(|&at, _| map.assignment(at).is_ok_and(|owners| !owners.in_sync.contains(&self.id())));
        for (at, error) in failed {
            let since = earlier.get(&at).copied().unwrap_or(now);
            let patience = failures.patience.get(&at).copied().unwrap_or(PATIENCE_MIN);
            failures.since.insert(at, since);
            if now - since >= patience {
                failures.patience.insert(at, PATIENCE_MAX.min(2 * patience));
                failures.since.insert(at, now);
                overdue.push((at, error));
            }
        }
        if let Some((at, error)) = overdue.first() {
            tracing::warn!(copies = overdue.len(), "cannot get a copy of {}: {error}", map.describe(*at));
        }
        for (at, _) in overdue {
            let (Ok(group), Ok(owners)) = (map.group(at.group), map.assignment(at)) else { continue };
            if candidates(group, &map.members).iter().any(|other| other.up && !owners.wanted.contains(&other.id)) {
                let _ = self.0.membership.propose(Command::Unreachable { at, node: self.id() }, PROPOSE_TIME_MAX).await;
            }
        }
    }
}

fn moved_on() -> Error {
    Error::transient("the partition's owners have changed")
}
