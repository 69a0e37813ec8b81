//! Gets this node the copies that it is wanted to hold: a snapshot from the primary, and then its log.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tokio::time::sleep;
use wasmgrid_model::{ClusterMap, Error, Member, PartitionId, Result};
use wasmgrid_net::message::{Joining, PeerRequest, PeerResponse, unexpected};
use wasmgrid_net::{Lane, Reply, Target};

use super::Replication;
use super::copy::Copy;
use crate::membership::Command;
use crate::membership::PROPOSE_TIME_MAX;
use crate::peer::{ask, from_peer, within};
use crate::storage::Answers;
use crate::storage::State;
use crate::storage::Urgency;

const TRANSFERS_AT_ONCE: usize = 2;
const SILENCE_MAX: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(100);
/// A node that cannot get a copy for this long asks that another take its place.
const FAILING_TIME_MAX: Duration = Duration::from_secs(10);

impl Replication {
    pub(super) async fn fetch_copies(self) {
        let mut maps = self.0.membership.watch_map();
        let mut failing_since = BTreeMap::new();
        loop {
            let map = maps.borrow_and_update().clone();
            let mut lacking: Vec<PartitionId> =
                map.assignments().map(|(at, _)| at).filter(|&at| self.source(&map, at).is_some()).collect();
            // Replicated caches first, since jobs here wait for them; then the partitions with the fewest copies.
            lacking.sort_by_key(|&at| {
                (!map.groups[&at.group].replicated, map.assignment(at).map_or(0, |owners| owners.in_sync.len()))
            });
            let (replication, idle) = (self.clone(), lacking.is_empty());
            let fetches = futures::stream::iter(lacking).map(move |at| replication.clone().fetch_until_epoch_ends(at));
            let outcomes: Vec<_> = fetches.buffer_unordered(TRANSFERS_AT_ONCE).collect().await;
            let (now, earlier) = (self.clock().now(), std::mem::take(&mut failing_since));
            for (at, error) in outcomes.into_iter().filter_map(Result::err) {
                let since = earlier.get(&at).copied().unwrap_or(now);
                if now - since < FAILING_TIME_MAX {
                    failing_since.insert(at, since);
                } else {
                    tracing::warn!("cannot get a copy of {}: {error}", map.describe(at));
                    let _ =
                        self.0.membership.propose(Command::Unreachable { at, node: self.id() }, PROPOSE_TIME_MAX).await;
                }
            }
            if !idle {
                sleep(RETRY_DELAY).await;
            } else if maps.changed().await.is_err() {
                return;
            }
        }
    }

    /// The primary to fetch from and its epoch, if this node should.
    fn source<'a>(&self, map: &'a ClusterMap, at: PartitionId) -> Option<(&'a Member, u64)> {
        let (owners, me) = (map.assignment(at).ok()?, map.members.get(&self.id())?);
        let lacks = owners.wanted.contains(&me.id) && !owners.in_sync.contains(&me.id) && me.up && !me.draining;
        Some((lacks.then(|| map.primary(at).ok())??, owners.epoch))
    }

    async fn fetch_until_epoch_ends(self, at: PartitionId) -> Result<(), (PartitionId, Error)> {
        let (map, mut maps) = (self.map(), self.0.membership.watch_map());
        let (Some((primary, epoch)), Some(copy)) = (self.source(&map, at), self.copy(at)) else { return Ok(()) };
        let ended = async { drop(maps.wait_for(|map| self.source(map, at).is_none_or(|(_, now)| now != epoch)).await) };
        let joining = Joining { at, epoch, node: self.id() };
        tokio::select! {
            outcome = self.join_partition(Target::member(primary, map.index), joining, &copy) => outcome.map_err(|error| (at, error)),
            () = ended => Ok(()),
        }
    }

    async fn join_partition(&self, primary: Target<'_>, joining: Joining, copy: &Arc<Copy>) -> Result<()> {
        // Never twice in an epoch: the primary may already count on what this copy has acknowledged.
        if !copy.inner.lock().replica.is_following(joining.epoch) {
            let state = self.download(primary, joining).await?;
            self.install(copy, joining.epoch, state).await?;
        }
        let from = copy.inner.lock().replica.committed();
        self.0.disk.reach(self.0.disk.last_ticket()).await?;
        ask(&self.0.pool, primary, PeerRequest::Follow(joining, from), SILENCE_MAX).await.map(drop)
    }

    async fn download(&self, primary: Target<'_>, joining: Joining) -> Result<State> {
        let pool = &self.0.pool;
        let mut call =
            within(pool, primary.address, SILENCE_MAX, pool.open(primary, PeerRequest::Fetch(joining), Lane::Own))
                .await?;
        let mut state = State::new(self.memory(), &[]);
        loop {
            match from_peer(within(pool, primary.address, SILENCE_MAX, call.next()).await?.ok_or_else(unexpected)?)? {
                Some(PeerResponse::Applied(index)) => {
                    self.0.membership.reach(index).await;
                    state.store.set_caches(&self.map().caches_of(joining.at.group).cloned().collect::<Vec<_>>());
                }
                Some(PeerResponse::Rows(change)) => {
                    self.check_room(&[self.id()], change.rows.bytes() as u64, false)?;
                    let store = state.store.clone();
                    let apply = move || {
                        store.apply(&[change]);
                        Ok(())
                    };
                    self.0.env.run(Urgency::Background, apply).await?;
                }
                Some(PeerResponse::Copied { last, answers }) => {
                    (state.last, state.answers) = (last, Answers::decode(&answers)?);
                    return Ok(state);
                }
                _ => return Err(unexpected()),
            }
        }
    }

    async fn install(&self, copy: &Arc<Copy>, epoch: u64, state: State) -> Result<()> {
        let durable = copy.inner.lock().replica.is_durable();
        let checkpoint = if durable { Some(self.0.disk.write_checkpoint(copy.at, state.image()).await?) } else { None };
        // Under this lock, no change of the caches can pass the new store by.
        let followed = self.0.copies.followed.lock();
        state
            .store
            .set_caches(&followed.iter().flat_map(|map| map.caches_of(copy.at.group)).cloned().collect::<Vec<_>>());
        self.drive(copy, |inner| {
            if !inner.replica.install(epoch, state) {
                return Err(moved_on());
            }
            checkpoint.map(|checkpoint| self.0.disk.rebase(copy.at, checkpoint, false));
            Ok(())
        })
    }

    pub(super) async fn serve_fetch(self, joining: Joining, reply: Reply) {
        let sent = async {
            let copy = self.copy(joining.at).ok_or_else(moved_on)?;
            let image = self
                .drive(&copy, |inner| inner.replica.handle_fetch(joining.node, joining.epoch))
                .ok_or_else(moved_on)?;
            let index = self.0.membership.applied().index;
            reply.send(PeerResponse::Applied(index)).await?;
            for change in image.snapshot.changes() {
                reply.send(PeerResponse::Rows(change)).await?;
                tokio::task::yield_now().await;
            }
            Ok(PeerResponse::Copied { last: image.last, answers: image.answers })
        };
        let outcome = sent.await;
        reply.finish(outcome);
    }

    pub(super) fn serve_follow(&self, Joining { at, epoch, node }: Joining, from: u64) -> Result<()> {
        let copy = self.copy(at).ok_or_else(moved_on)?;
        self.drive(&copy, |inner| inner.replica.handle_follow(self.clock().now(), node, epoch, from));
        Ok(())
    }
}

fn moved_on() -> Error {
    Error::transient("the partition's owners have changed")
}
