//! openraft, set up to hold the map.

mod elections;
pub(crate) mod machine;
pub(crate) mod network;
pub(crate) mod storage;

use std::sync::Arc;

use tokio::sync::watch;
use wasmgrid_model::{ClusterMap, Error, Member, Result};
use wasmgrid_net::Pool;

use crate::Env;
use crate::membership::addresses::Addresses;
use crate::membership::command::Command;
use crate::membership::recent::Recent;

openraft::declare_raft_types!(pub(crate) Types: D = Command, R = Result<()>);

pub(crate) type Raft = openraft::Raft<Types, machine::Machine>;

/// Raft, running.
pub(super) struct Started {
    pub raft: Raft,
    /// The map as Raft applies it.
    pub committed: watch::Receiver<Arc<ClusterMap>>,
    /// The map once this node's disk has it. Only this one may decide what else is written there.
    pub stored: watch::Receiver<Arc<ClusterMap>>,
    pub recent: Recent,
    /// Whether a vote is being stored.
    pub voting: watch::Receiver<bool>,
    pub addresses: Addresses,
}

/// Starts Raft from the folder. The map is then at least as new as any that this node's copies ever went by.
pub(super) async fn start(me: &Member, env: &Env, fresh: bool, pool: Pool) -> Result<Started> {
    let config = openraft::Config {
        heartbeat_interval: 150,
        election_timeout_min: 400,
        election_timeout_max: 600,
        install_snapshot_timeout: 10_000,
        quorum_loss_probe_interval: Some(1200),
        enable_pre_vote: Some(true),
        snapshot_policy: openraft::SnapshotPolicy::LogsSinceLast(500),
        max_in_snapshot_log_to_keep: 100,
        max_payload_entries: 32,
        ..openraft::Config::default()
    };
    let failed = |error: &dyn std::error::Error| Error::unavailable(format!("cannot start Raft: {error}"));
    let config = config.validate().map_err(|error| failed(&error))?;
    let storage = storage::open(env, fresh).await?;
    let machine = machine::Machine::open(storage.clone()).map_err(|error| failed(&error))?;
    let (committed, stored, recent) = (machine.maps(), machine.stored_maps(), machine.recent.clone());
    let addresses = Addresses::new(me, committed.clone());
    let network = network::Network { pool, addresses: addresses.clone() };
    let raft = Raft::new(me.id.0, Arc::new(config), network, storage.clone(), machine).await;
    let raft = raft.map_err(|error| failed(&error))?;
    env.vital.spawn("pacing elections", elections::pace(raft.clone(), storage.watch_voting()));
    storage.synced().await.map_err(|error| failed(&error))?;
    Ok(Started { raft, committed, stored, recent, voting: storage.watch_voting(), addresses })
}
