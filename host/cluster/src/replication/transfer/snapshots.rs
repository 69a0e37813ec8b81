//! Fetches snapshots from a primary. Nothing is fetched before its room is reserved.

use std::mem::take;
use std::sync::Arc;

use wasmgrid_model::{CacheId, Error, Memory, NodeId, PartitionId, Reservation, Result};
use wasmgrid_net::message::{Joining, PeerRequest, PeerResponse, unexpected};
use wasmgrid_net::{StreamChoice, Target};
use wasmgrid_store::{Partition, Segment};

use super::{SILENCE_MAX, moved_on};
use crate::peer::{from_peer, within};
use crate::replication::Replication;
use crate::storage::{State, Urgency};

/// Small snapshots share a request and their syncs, up to these sizes.
const LOT_BYTES_MAX: u64 = 4 << 20;
const LOT_COPIES_MAX: usize = 128;
/// Copies may fill the budget over this beyond what writes may, so that a node of a full cluster can be replaced.
const SLACK_SHARE: u64 = 16;

/// Snapshots that are fetched together.
pub(super) struct Lot {
    primary: NodeId,
    /// With the memory that each needs. There is at least one.
    pub copies: Vec<(PartitionId, u64)>,
    bytes: u64,
}

impl Lot {
    pub fn split(primary: NodeId, copies: Vec<(PartitionId, u64)>) -> Vec<Self> {
        let mut lots: Vec<Self> = Vec::new();
        for (at, bytes) in copies {
            match lots.last_mut().filter(|lot| lot.copies.len() < LOT_COPIES_MAX && lot.bytes + bytes <= LOT_BYTES_MAX)
            {
                Some(lot) => {
                    lot.copies.push((at, bytes));
                    lot.bytes += bytes;
                }
                None => lots.push(Self { primary, copies: vec![(at, bytes)], bytes }),
            }
        }
        lots
    }
}

impl Replication {
    /// Returns the copies that it could not get.
    pub(super) async fn fetch_lot(&self, Lot { primary, copies, .. }: Lot) -> Vec<(PartitionId, Error)> {
        let (mut room, mut joinings, mut failed) = (self.memory().reservation(), Vec::new(), Vec::new());
        for (at, bytes) in copies {
            let Some(joining) = self.joinings(primary, [at].into_iter()).pop() else { continue };
            match self.reserve_copy(joining, bytes, &mut room) {
                Ok(()) => joinings.push(joining),
                Err(error) => failed.push((at, error)),
            }
        }
        let fetch = async {
            let states = self.download(primary, &joinings, room).await?;
            self.follow(primary, self.install(states).await?).await
        };
        if let Err(error) = self.while_current(&joinings, fetch).await {
            failed.extend(joinings.iter().map(|joining| (joining.at, error.clone())));
        }
        failed
    }

    /// Its old rows stay until the new ones are in, unless that leaves too little room.
    fn reserve_copy(&self, joining: Joining, bytes: u64, room: &mut Reservation) -> Result<()> {
        let (memory, copy) = (self.memory(), self.copy(joining.at).ok_or_else(moved_on)?);
        let limit = Memory::writable(memory.max()) + memory.max() / SLACK_SHARE;
        let excess = || (memory.used() + bytes).saturating_sub(limit);
        if excess() > 0 && excess() <= copy.driven.lock().replica.state.store.bytes() {
            self.drive(&copy, |driven| driven.replica.discard(joining.epoch));
        }
        if excess() > 0 && bytes > 0 {
            return Err(self.no_room("memory", "raise its --max-memory"));
        }
        // The copy's checkpoint is seldom larger than its rows are in memory.
        if copy.driven.lock().replica.is_durable() && self.0.disk.room_for_new_copies() < room.bytes() + bytes {
            return Err(self.no_room("disk space", "free some of its disk"));
        }
        room.set(room.bytes() + bytes);
        Ok(())
    }

    fn no_room(&self, lack: &str, fix: &str) -> Error {
        let name = self.0.membership.name();
        Error::unavailable(format!("node `{name}` has too little {lack} for it; delete rows, add nodes, or {fix}"))
    }

    /// The snapshots that the primary still gives. Their stores take over from `room` as they fill.
    async fn download(
        &self,
        primary: NodeId,
        joinings: &[Joining],
        mut room: Reservation,
    ) -> Result<Vec<(Joining, State)>> {
        let (map, pool) = (self.map(), &self.0.pool);
        let target = Target::member(map.members.get(&primary).ok_or_else(moved_on)?, map.index);
        let opening = pool.open(target, PeerRequest::Fetch(joinings.to_vec()), StreamChoice::Own);
        let mut call = within(pool, target.address, SILENCE_MAX, opening).await?;
        let (mut states, mut current, mut pieces) = (Vec::new(), None, Vec::new());
        loop {
            let answer = within(pool, target.address, SILENCE_MAX, call.next()).await?.ok_or_else(unexpected)?;
            match (from_peer(answer)?, &mut current) {
                (Some(PeerResponse::Copying { joining, map_index }), None) => {
                    self.0.membership.reach(map_index).await;
                    let caches: Vec<_> = self.map().caches_of(joining.at.group).cloned().collect();
                    current = Some((joining, State::new(self.memory(), &caches)));
                }
                (Some(PeerResponse::Piece(piece)), Some(_)) => {
                    pieces.extend(piece);
                    tokio::task::yield_now().await;
                }
                (Some(PeerResponse::Segment(cache)), Some((_, state))) => {
                    self.take_segment(state.store.clone(), cache, take(&mut pieces), &mut room).await?;
                }
                (Some(PeerResponse::KeptChanges), Some((_, state))) => {
                    room.set(room.bytes().saturating_sub(pieces.len() as u64));
                    state.kept.restore_frame(&take(&mut pieces))?;
                }
                (Some(PeerResponse::Copied { last, answers_bytes }), _) => {
                    let ((joining, mut state), bytes) = (current.take().ok_or_else(unexpected)?, take(&mut pieces));
                    let (answers, transactions) =
                        bytes.split_at_checked(answers_bytes as usize).ok_or_else(unexpected)?;
                    state.restore(last, answers, transactions)?;
                    states.push((joining, state));
                }
                (None, None) => return Ok(states),
                _ => return Err(unexpected()),
            }
        }
    }

    async fn take_segment(
        &self,
        store: Arc<Partition>,
        cache: CacheId,
        bytes: Vec<u8>,
        room: &mut Reservation,
    ) -> Result<()> {
        // The partition may have grown since it was compared.
        if room.bytes() == 0 && self.memory().used() > self.memory().max() {
            return Err(self.no_room("memory", "raise its --max-memory"));
        }
        let before = store.bytes();
        let adopt = move || {
            // SAFETY: a node of this cluster wrote them from its own store. Checking them would take longer than fetching.
            store.adopt(cache, unsafe { Segment::read_trusted(&bytes) }?);
            Ok(store.bytes())
        };
        let after = self.0.env.run(Urgency::Background, adopt).await?;
        room.set((room.bytes() + before).saturating_sub(after));
        Ok(())
    }

    /// Puts the snapshots in the place of the old copies, and returns the last entry of each that was still wanted.
    async fn install(&self, states: Vec<(Joining, State)>) -> Result<Vec<(Joining, u64)>> {
        let copies: Vec<_> =
            states.into_iter().filter_map(|(joining, state)| Some((self.copy(joining.at)?, joining, state))).collect();
        let durable = copies.iter().filter(|(copy, ..)| copy.driven.lock().replica.is_durable());
        let images = durable.map(|(copy, _, state)| (copy.at, state.image())).collect();
        let mut checkpoints = self.0.disk.write_checkpoints(images).await?.into_iter().peekable();
        // Under this lock, no change of the caches can pass the new stores by.
        let followed = self.0.copies.followed.lock();
        let mut installed = Vec::new();
        for (copy, joining, mut state) in copies {
            let caches: Vec<_> = followed.iter().flat_map(|map| map.caches_of(copy.at.group)).cloned().collect();
            state.set_caches(&caches);
            let (checkpoint, last) = (checkpoints.next_if(|checkpoint| checkpoint.at() == copy.at), state.last.1);
            self.drive(&copy, |driven| {
                if driven.replica.install(joining.epoch, state) {
                    checkpoint.map(|checkpoint| self.0.disk.rebase(checkpoint, Some(Vec::new())));
                    installed.push((joining, last));
                }
            });
        }
        Ok(installed)
    }
}
