//! What the node gives a job beside its partitions: the replicated caches, and SQL.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use wasmgrid_cluster::Cluster;
use wasmgrid_model::{Group, GroupId, Result};
use wasmgrid_record::{Batch, Value};
use wasmgrid_sandbox::LocalCall;
use wasmgrid_sandbox::limits::QUERY_RESULT_BYTES_MAX;
use wasmgrid_scope::Surroundings;
use wasmgrid_store::Snapshot;

use super::Running;
use crate::sql::{LocalQuery, LocalTable, run_local};

/// The node, as all the instances of one request see it.
pub(super) struct NodeView {
    cluster: Cluster,
    runtime: Handle,
    call: Arc<LocalCall>,
    replicated: Mutex<Vec<(GroupId, Snapshot)>>,
}

impl NodeView {
    /// Pins the replicated groups that the job read last time, all at once, so that its thread need not wait for each.
    pub async fn prepare(running: &Running<'_>) -> Arc<Self> {
        let (cluster, call) = (running.services.cluster.clone(), running.call.clone());
        let groups = call.export().replicated_read.lock().clone();
        let mut replicated = Vec::new();
        if !groups.is_empty() {
            let pin = |group| call.watch.guard(cluster.pin_replicated(group));
            let pinned = Box::pin(join_all(groups.iter().copied().map(pin))).await;
            // A group that fails here is an error only if the job asks for it.
            replicated.extend(groups.into_iter().zip(pinned).filter_map(|(group, pin)| Some((group, pin.ok()?))));
            *call.export().replicated_read.lock() = replicated.iter().map(|(group, _)| *group).collect();
        }
        Arc::new(Self { cluster, runtime: Handle::current(), call, replicated: Mutex::new(replicated) })
    }

    fn pinned(&self, group: GroupId) -> Option<Snapshot> {
        self.replicated.lock().iter().find(|(id, _)| *id == group).map(|(_, snapshot)| snapshot.clone())
    }
}

impl Surroundings for NodeView {
    fn replicated(&self, group: &Group) -> Result<Snapshot> {
        /// A job that reads more of them than this waits for the others itself.
        const PINNED_AHEAD_MAX: usize = 16;
        if let Some(snapshot) = self.pinned(group.id) {
            return Ok(snapshot);
        }
        let snapshot = self.call.watch.wait(&self.runtime, self.cluster.pin_replicated(group.id))?;
        self.replicated.lock().push((group.id, snapshot.clone()));
        self.call.export().reads_replicated.store(true, Relaxed);
        let mut ahead = self.call.export().replicated_read.lock();
        if ahead.len() < PINNED_AHEAD_MAX && !ahead.contains(&group.id) {
            ahead.push(group.id);
        }
        // Another instance may have pinned it meanwhile, and all read the first.
        Ok(self.pinned(group.id).unwrap_or(snapshot))
    }

    fn sql(
        &self,
        query: &str,
        parameters: &[Value],
        tables: &mut dyn FnMut(&str) -> Result<LocalTable>,
    ) -> Result<(Vec<String>, Vec<Batch>)> {
        wasmgrid_sandbox::need_worker()?;
        let query = LocalQuery {
            text: query,
            params: parameters,
            tables,
            stop: &|| self.call.watch.check(),
            memory_bytes: self.call.memory_bytes_max,
            result_bytes_max: QUERY_RESULT_BYTES_MAX,
        };
        run_local(&self.call.memory, query)
    }
}
