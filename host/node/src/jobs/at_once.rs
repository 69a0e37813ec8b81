//! Answers a short call for one affinity key as a get is answered: with no task, and without listing it for `ps`.

use std::sync::atomic::Ordering::Relaxed;

use wasmgrid_model::{PartitionId, Result};
use wasmgrid_net::message::{AsOf, JobPart, JobRequest, RowsTo};
use wasmgrid_sandbox::{Outcome, ShortCall};
use wasmgrid_scope::Scope;

use super::Shared;
use super::local::{checked_key, part};

impl Shared {
    /// None if the request must wait for something, is not that simple, or is wrong. Nothing has happened then.
    pub(super) fn at_once(&self, request: &JobRequest) -> Option<Result<JobPart>> {
        let JobRequest::Run { call, partition, key: Some(key), write: None, finish } = request else { return None };
        let module = self.sandbox.ready(&call.module.0)?;
        let job = module.find(&call.job).ok()?;
        let (export, args) = (&module.exports()[job], &call.args);
        let short =
            ShortCall { module: &module, job, args, memory_bytes_max: call.memory_bytes, timeout: call.timeout() };
        let needs_more = export.writes || *finish && export.finishes || export.reads_replicated.load(Relaxed);
        let wants_rows = call.rows != RowsTo::Nobody;
        if needs_more || wants_rows || !short.is_short() || call.as_of != AsOf::Now || call.check().is_err() {
            return None;
        }
        let cluster = &self.services.cluster;
        let map = cluster.map();
        let group = map.group(call.group).ok()?.clone();
        let key = checked_key(&map, &group, key, *partition).ok()?;
        let snapshot = cluster.try_pin_key(PartitionId::new(call.group, *partition), key.as_ref())?;
        let scope = Scope { map, group, partitions: vec![(*partition, snapshot)], keys: vec![key], writes: false };
        Some(short.run(scope)?.map(|Outcome { result, read, .. }| part(cluster.id(), result, vec![*partition], read)))
    }
}
