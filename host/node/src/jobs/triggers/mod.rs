//! Runs triggers: a task for each of them in each partition that this node leads.

mod runs;
mod worker;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;
use wasmgrid_model::{CacheId, ClusterMap, NodeId, PartitionId, Result, Trigger};
use wasmgrid_store::Rows;

use self::runs::Runs;
use self::worker::Worker;
use super::{Jobs, Shared};

/// The partitions in which one trigger's job runs at once on a node.
const RUNNING_MAX: usize = 8;
/// How soon a task that has panicked starts again.
const LOOK_EVERY: Duration = Duration::from_secs(5);
/// A trial ends after this many keys, or once it has taken this long.
const TRIAL_KEYS_MAX: usize = 8;
const TRIAL_TIME: Duration = Duration::from_millis(500);

/// What the tasks of one trigger share.
struct Crew {
    running: Semaphore,
    /// Held by the one that is telling the catalog what the job writes.
    declaring: Mutex<()>,
}

impl Jobs {
    /// Keeps the tasks in step with the map. They run on these I/O threads.
    pub async fn run_triggers(self, threads: Vec<Handle>) {
        let cluster = &self.0.services.cluster;
        let (mut maps, mut crews) = (cluster.watch_map(), BTreeMap::<u32, Arc<Crew>>::new());
        let mut tasks = BTreeMap::<(u32, PartitionId), AbortOnDropHandle<()>>::new();
        loop {
            let map = maps.borrow_and_update().clone();
            let wanted = led_by(cluster.id(), &map);
            crews.retain(|id, _| map.triggers.contains_key(id));
            tasks.retain(|place, task| wanted.contains(place) && !task.is_finished());
            for (id, at) in wanted {
                tasks.entry((id, at)).or_insert_with(|| {
                    let crew = crews.entry(id).or_insert_with(Crew::new).clone();
                    let thread = &threads[at.group.0.wrapping_add(at.number) as usize % threads.len()];
                    AbortOnDropHandle::new(thread.spawn(Worker::new(self.0.clone(), crew, id, at).work()))
                });
            }
            if let Ok(Err(_)) = timeout(LOOK_EVERY, maps.changed()).await {
                return;
            }
        }
    }
}

impl Shared {
    /// The caches that a trigger's job would write for some of the keys that this node leads.
    pub(super) async fn try_trigger(&self, trigger: &Trigger) -> Result<Vec<CacheId>> {
        let (cluster, map) = (&self.services.cluster, self.services.cluster.map());
        let cache = map.cache(trigger.cache)?;
        let module = self.kept(map.deployment(trigger.deployment)?.module).await?;
        let samples = (0..map.group(cache.group)?.partition_count()).filter_map(|number| {
            let at = PartitionId::new(cache.group, number);
            let rows = cluster.try_pin(at)?;
            let mut cursor = rows.scan(cache.id, &[cache.schema.affinity], Rows::All).ok()?;
            let mut first = cursor.batch();
            cursor.fill(&mut first, 1);
            (!first.is_empty()).then(|| (at, rows, first.columns[0].get(0).to_value()))
        });
        let (samples, began, mut written) =
            (samples.take(TRIAL_KEYS_MAX).collect::<Vec<_>>(), Instant::now(), Vec::new());
        for (at, rows, key) in samples {
            let runs = Runs::start(self, module.clone(), trigger, at, rows).await?;
            written.extend(runs.run(&key).await.iter().flatten().map(|change| change.cache));
            if began.elapsed() > TRIAL_TIME {
                break;
            }
        }
        Ok(written)
    }
}

impl Crew {
    fn new() -> Arc<Self> {
        Arc::new(Self { running: Semaphore::new(RUNNING_MAX), declaring: Mutex::new(()) })
    }
}

/// Each trigger's id, with each of its partitions that a node leads.
fn led_by(node: NodeId, map: &ClusterMap) -> BTreeSet<(u32, PartitionId)> {
    let mut led = BTreeSet::new();
    for trigger in map.triggers.values() {
        let Ok(group) = map.cache(trigger.cache).and_then(|cache| map.group(cache.group)) else { continue };
        let own = (0..).zip(&group.partitions).filter(|(_, owners)| owners.primary() == Some(node));
        led.extend(own.map(|(number, _)| (trigger.id, PartitionId::new(group.id, number))));
    }
    led
}
