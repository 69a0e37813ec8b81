//! openraft, set up to hold the map.

pub(crate) mod machine;
pub(crate) mod network;
pub(crate) mod storage;

use std::sync::Arc;

use tokio::sync::watch;
use wasmgrid_model::{ClusterMap, Error, NodeId, Result};
use wasmgrid_net::Pool;

use crate::Volume;
use crate::membership::command::Command;

openraft::declare_raft_types!(pub(crate) Types: D = Command, R = Result<()>);

pub(crate) type Raft = openraft::Raft<Types, machine::Machine>;

/// Starts Raft from the folder. The map is then at least as new as any that this node ever acted on.
pub(crate) async fn start(
    node: NodeId,
    volume: Arc<dyn Volume>,
    fresh: bool,
    pool: Pool,
) -> Result<(Raft, watch::Receiver<Arc<ClusterMap>>)> {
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
    let storage = storage::open(volume, fresh).await?;
    let machine = machine::Machine::open(storage.clone()).map_err(|error| failed(&error))?;
    let maps = machine.maps();
    let network = network::Network { pool, maps: maps.clone() };
    let raft = Raft::new(node.0, Arc::new(config), network, storage, machine).await.map_err(|error| failed(&error))?;
    Ok((raft, maps))
}
