//! The state machine: applies entries to the map, and publishes it.

use std::io;
use std::sync::Arc;

use futures::{Stream, TryStreamExt};
use openraft::EntryPayload;
use openraft::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use openraft::storage::{EntryResponder, RaftSnapshotBuilder, RaftStateMachine};
use tokio::sync::{Mutex, watch};
use wasmgrid_model::{ClusterMap, Error, VERSION, check_version};

use super::Types;
use super::storage::Storage;
use crate::membership::command::Command;
use crate::membership::recent::Recent;

type Meta = SnapshotMetaOf<Types>;
type Snapshot = SnapshotOf<Types, Arc<ClusterMap>>;

pub(crate) struct Machine {
    applied: Meta,
    maps: watch::Sender<Arc<ClusterMap>>,
    /// The newest of `maps` that a restart would come back to.
    stored_maps: watch::Sender<Arc<ClusterMap>>,
    pub(in crate::membership) recent: Recent,
    saved: Arc<Saved>,
}

/// The snapshot on disk.
struct Saved {
    storage: Storage,
    current: Mutex<Option<(Meta, Arc<ClusterMap>)>>,
}

pub(crate) struct Builder {
    meta: Meta,
    map: Arc<ClusterMap>,
    saved: Arc<Saved>,
}

impl Machine {
    pub fn open(storage: Storage) -> io::Result<Self> {
        let bytes = storage.load_snapshot();
        let current: Option<(Meta, Arc<ClusterMap>)> = bytes.map(|bytes| serde_json::from_slice(&bytes)).transpose()?;
        let (applied, map) = current.clone().unwrap_or_default();
        check_version(VERSION, map.version).map_err(io::Error::other)?;
        let recent = Recent::default();
        recent.start_at(map.index);
        Ok(Self {
            applied,
            recent,
            maps: watch::Sender::new(map.clone()),
            stored_maps: watch::Sender::new(map),
            saved: Arc::new(Saved { storage, current: Mutex::new(current) }),
        })
    }

    pub fn maps(&self) -> watch::Receiver<Arc<ClusterMap>> {
        self.maps.subscribe()
    }

    pub fn stored_maps(&self) -> watch::Receiver<Arc<ClusterMap>> {
        self.stored_maps.subscribe()
    }

    /// Raft has queued its commit point before it applies up to it, so the map is stored once the queue is.
    fn publish_when_stored(&self) -> io::Result<()> {
        let (map, stored_maps) = (self.maps.borrow().clone(), self.stored_maps.clone());
        self.saved.storage.when_synced(move || drop(stored_maps.send_replace(map)))
    }
}

impl Saved {
    /// Keeps the newer of the two, as one being built can finish after one from the leader.
    async fn save(&self, meta: &Meta, map: &Arc<ClusterMap>) -> io::Result<()> {
        let mut current = self.current.lock().await;
        if current.as_ref().is_none_or(|(old, _)| old.last_log_id <= meta.last_log_id) {
            self.storage.save_snapshot(serde_json::to_vec(&(meta, map))?).await?;
            *current = Some((meta.clone(), map.clone()));
        }
        Ok(())
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Arc<ClusterMap>;
    type SnapshotBuilder = Builder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        Ok((self.applied.last_log_id, self.applied.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let mut map = ClusterMap::clone(&self.maps.borrow());
            map.index = entry.log_id.index;
            let (term, mut outcome) = (entry.log_id.leader_id.term, Ok(()));
            match entry.payload {
                EntryPayload::Blank => {}
                EntryPayload::Normal(Command::Decided(decision)) => match decision.read((term, map.index))? {
                    Some((change, bytes)) => {
                        change.apply(&mut map);
                        self.recent.push(change, bytes);
                    }
                    None => outcome = Err(Error::transient("another entry came first")),
                },
                EntryPayload::Normal(command) => {
                    outcome = command.apply(&mut map, term);
                    self.recent.start_at(map.index);
                }
                EntryPayload::Membership(membership) => {
                    self.applied.last_membership = StoredMembershipOf::<Types>::new(Some(entry.log_id), membership);
                }
            }
            self.applied.last_log_id = Some(entry.log_id);
            self.maps.send_replace(Arc::new(map));
            if let Some(responder) = responder {
                responder.send(outcome);
            }
        }
        self.publish_when_stored()
    }

    async fn get_snapshot_builder(&mut self) -> Builder {
        Builder { meta: self.applied.clone(), map: self.maps.borrow().clone(), saved: self.saved.clone() }
    }

    async fn install_snapshot(&mut self, meta: &Meta, map: Arc<ClusterMap>) -> io::Result<()> {
        self.saved.save(meta, &map).await?;
        self.applied = meta.clone();
        self.recent.start_at(map.index);
        self.maps.send_replace(map);
        self.publish_when_stored()
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(self.saved.current.lock().await.clone().map(|(meta, snapshot)| Snapshot { meta, snapshot }))
    }
}

impl RaftSnapshotBuilder<Types> for Builder {
    type SnapshotData = Arc<ClusterMap>;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        self.saved.save(&self.meta, &self.map).await?;
        Ok(Snapshot { meta: self.meta.clone(), snapshot: self.map.clone() })
    }
}
