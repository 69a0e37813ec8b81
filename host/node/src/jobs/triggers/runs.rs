//! A trigger's job, run for one affinity key after another over the same rows.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::{CancellationToken, DropGuard};
use wasmgrid_client::Compute;
use wasmgrid_model::{Change, ChangeKind, Enlisted, PartitionId, Result, Trigger};
use wasmgrid_record::Value;
use wasmgrid_sandbox::{LocalCall, Log, Module, Watch};
use wasmgrid_scope::Scope;
use wasmgrid_store::Snapshot;

use crate::jobs::Shared;
use crate::jobs::surroundings::NodeView;

/// It is less than a write waits for its turn, so a job that never ends fails no write.
const TIME_MAX: Duration = Duration::from_secs(4);

pub(super) struct Runs<'a> {
    shared: &'a Shared,
    call: Arc<LocalCall>,
    pub node: Arc<NodeView>,
    at: PartitionId,
    rows: Snapshot,
    _stop: DropGuard,
    _enlisted: Enlisted,
}

impl<'a> Runs<'a> {
    pub async fn start(
        shared: &'a Shared,
        module: Arc<Module>,
        trigger: &Trigger,
        at: PartitionId,
        rows: Snapshot,
    ) -> Result<Self> {
        let (cluster, stop, name) = (&shared.services.cluster, CancellationToken::new(), trigger.name.clone());
        let call = Arc::new(LocalCall {
            job: module.find(&trigger.function)?,
            module,
            args: b"null".into(),
            memory_bytes_max: Compute::MEMORY_BYTES_DEFAULT,
            memory: cluster.memory().tallied(),
            watch: Watch::start(TIME_MAX, stop.clone()),
            log: Log::new(move |text| tracing::debug!(trigger = name, text, "a trigger has logged")),
        });
        let (memory, watch) = (call.memory.clone(), call.watch.clone());
        let _enlisted = call.memory.enlist(move || memory.tally(), move |error| watch.stop(error));
        let node = NodeView::for_writer(cluster, &call, None).await;
        Ok(Self { shared, call, node, at, rows, _stop: stop.drop_guard(), _enlisted })
    }

    /// What the job writes for a key.
    pub async fn run(&self, key: &Value) -> Result<Vec<Change>> {
        let map = self.shared.services.cluster.map();
        let (group, partitions) = (map.group(self.at.group)?.clone(), vec![(self.at.number, self.rows.clone())]);
        let scope = Scope { map, group, partitions, keys: vec![key.clone()], writes: true };
        let outcome = self.shared.sandbox.run(&self.call, scope, self.node.clone()).await;
        Ok(self.node.check().and(outcome)?.changes.pop().map(|(_, changes)| changes).unwrap_or_default())
    }
}

/// Adds the changes for one more key to those for others, so that each kind of change to a cache is one batch.
pub(super) fn merge(all: &mut Vec<Change>, more: Vec<Change>) {
    for change in more {
        let is_alike =
            |it: &&mut Change| (it.cache, it.kind, &it.columns) == (change.cache, change.kind, &change.columns);
        match all.iter_mut().find(is_alike) {
            Some(alike) => alike.rows.extend_from(&change.rows, 0..change.rows.len()),
            // A run deletes before it puts.
            None if change.kind == ChangeKind::Delete => all.insert(0, change),
            None => all.push(change),
        }
    }
}
