//! Making, listing and dropping triggers.

use std::collections::BTreeSet;

use wasmgrid_model::{ClusterMap, Definition, Result, Trigger};
use wasmgrid_net::message::{Backlog, JobRequest, JobResponse, unexpected};

use super::Job;
use crate::{Grid, NodeStatus};

/// A trigger, as [`Grid::triggers`] found it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TriggerStatus {
    /// Its name.
    pub name: String,
    /// The cache whose changes set it off.
    pub cache: String,
    /// Its job, as `NAME:FUNCTION`.
    pub job: String,
    /// The caches that this version of the job has been seen to write.
    pub writes: Vec<String>,
    /// `failing` if any key is; `waiting` if a partition is not served, and so is missing from the counts; `starting`
    /// while keys from before the trigger are missing from them; and otherwise `running`.
    pub state: &'static str,
    /// The affinity keys that wait for a run.
    pub pending_keys: u64,
    /// Those, beside them, whose last run failed. They are tried again.
    pub failing_keys: u64,
    /// Why one did.
    pub error: Option<String>,
}

impl Grid {
    /// Has `job`, a deployed writer given as `NAME:FUNCTION`, run for each affinity key of `cache`: those that have rows
    /// now, and then any whose rows change. It needs an admin's credentials, and does not wait for those runs.
    pub async fn create_trigger(&self, name: &str, cache: &str, job: &str) -> Result<()> {
        let map = self.refresh().await?;
        let found = Job::named(job).find(&map)?.expect("it goes by name");
        let mut trigger = Trigger {
            id: 0,
            name: name.to_owned(),
            cache: map.cache_named(cache)?.id,
            deployment: found.deployment.id,
            function: found.deployment.jobs[found.at].name.clone(),
            writes: Vec::new(),
        };
        map.check_trigger(&trigger)?;
        // What a job writes, and so whether it closes a circle, shows only as it runs.
        let mut writes = BTreeSet::new();
        for (_, answer) in self.ask_every_node(|| JobRequest::Trial(trigger.clone())).await? {
            let JobResponse::Writes(caches) = answer else { return Err(unexpected()) };
            writes.extend(caches);
        }
        trigger.writes.extend(writes);
        self.define(vec![Definition::CreateTrigger(trigger)]).await
    }

    /// Drops a trigger, and forgets the keys that it had yet to run for.
    pub async fn drop_trigger(&self, name: &str) -> Result<()> {
        self.define(vec![Definition::DropTrigger(name.to_owned())]).await
    }

    /// Every trigger, by name.
    pub async fn triggers(&self) -> Result<Vec<TriggerStatus>> {
        let nodes = self.status().await?;
        TriggerStatus::all(&self.map(), &nodes)
    }
}

impl TriggerStatus {
    /// Those of a map, by name, as these nodes report them.
    pub fn all(map: &ClusterMap, nodes: &[NodeStatus]) -> Result<Vec<Self>> {
        let mut all = map.triggers.values().map(|trigger| Self::of(trigger, map, nodes)).collect::<Result<Vec<_>>>()?;
        all.sort_by_key(|trigger| trigger.name.to_ascii_lowercase());
        Ok(all)
    }

    /// Whether it had run for every change.
    pub fn is_idle(&self) -> bool {
        self.state == "running" && self.pending_keys == 0
    }

    fn of(trigger: &Trigger, map: &ClusterMap, nodes: &[NodeStatus]) -> Result<Self> {
        let (cache, mut backlog) = (map.cache(trigger.cache)?, Backlog::default());
        let reports = nodes.iter().flat_map(|node| &node.report).filter(|report| report.leased);
        reports.flat_map(|it| &it.triggers).filter(|(id, _)| *id == trigger.id).for_each(|(_, part)| backlog.add(part));
        let state = match backlog {
            Backlog { failing: 1.., .. } => "failing",
            Backlog { partitions, .. } if partitions < map.group(cache.group)?.partition_count() => "waiting",
            Backlog { is_starting: true, .. } => "starting",
            _ => "running",
        };
        Ok(Self {
            name: trigger.name.clone(),
            cache: cache.name.clone(),
            job: map.job_of(trigger)?,
            writes: trigger.writes.iter().filter_map(|&id| Some(map.cache(id).ok()?.name.clone())).collect(),
            state,
            pending_keys: backlog.pending,
            failing_keys: backlog.failing,
            error: backlog.error,
        })
    }
}
