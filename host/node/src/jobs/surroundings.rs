//! What the node gives a job beside its partitions: the replicated caches, identities, SQL, and a way out for its rows.
//!
//! Which replicated caches a job reads shows only as it runs. Those that it read last time are pinned ahead, and any
//! other when it is opened. Either way a reader sees them at the moment of its partitions, and a writer commits only
//! if they are still as it saw them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use wasmgrid_cluster::{Cluster, Pinned, Wanted};
use wasmgrid_model::{CacheDef, Emitted, Error, Group, GroupId, PartitionId, Result, Retry, Stamp, timestamp_at};
use wasmgrid_net::message::AsOf;
use wasmgrid_record::{Batch, Timestamp, Value};
use wasmgrid_sandbox::LocalCall;
use wasmgrid_sandbox::limits::QUERY_RESULT_BYTES_MAX;
use wasmgrid_scope::Surroundings;
use wasmgrid_store::Snapshot;

use super::Running;
use super::outlet::Outlet;
use crate::sql::{LocalQuery, LocalTable, LocalWrites, run_local};

/// A job that reads more replicated groups than this waits for the others itself.
const PINNED_AHEAD_MAX: usize = 64;

/// The node, as all the instances of one request see it.
pub(super) struct NodeView {
    cluster: Cluster,
    runtime: Handle,
    call: Arc<LocalCall>,
    outlet: Option<Arc<Outlet>>,
    basis: Basis,
    replicated: Mutex<Vec<Replicated>>,
    /// Why the run counts for nothing, whatever the job has made of the error.
    lost: Mutex<Option<Error>>,
}

/// What the replicated caches must agree with.
enum Basis {
    /// The reader's partitions, as they were pinned.
    Reader { as_of: AsOf, partitions: Vec<PartitionId>, key: Option<Value>, pinned: Vec<Pinned> },
    /// The writer's commit.
    Writer,
}

#[derive(Clone)]
struct Replicated {
    group: GroupId,
    pinned: Pinned,
    opened: bool,
    /// For a writer, the highest stamp up to which it is known not to change.
    until: Stamp,
}

impl NodeView {
    /// Pins a reader's partitions, of which it may see only one affinity key.
    pub async fn for_reader(
        running: &Running<'_>,
        numbers: &[u32],
        key: Option<&Value>,
    ) -> Result<(Arc<Self>, Vec<Snapshot>)> {
        let (cluster, as_of) = (&running.services.cluster, running.as_of);
        let partitions: Vec<_> = numbers.iter().map(|&number| PartitionId::new(running.group, number)).collect();
        let wanted = Wanted { partitions: &partitions, key: key.map(Value::as_ref), replicated: &[] };
        let (key, mut groups) = (key.cloned(), running.call.export().replicated_read.lock().clone());
        let mut pinned = loop {
            match running.call.watch.guard(cluster.pin_as_of(as_of, Wanted { replicated: &groups, ..wanted })).await {
                Err(error) if !groups.is_empty() && error.retry() != Retry::Anew => {
                    groups = pin_none_ahead(&running.call)
                }
                outcome => break outcome?,
            }
        };
        let replicated = Replicated::all(&groups, pinned.split_off(numbers.len()), Stamp::default());
        let rows = pinned.iter().map(|pinned| pinned.rows.clone()).collect();
        let basis = Basis::Reader { as_of, partitions, key, pinned };
        Ok((Self::new(cluster, &running.call, running.outlet.clone(), basis, replicated), rows))
    }

    /// For a writer that has its turn.
    pub async fn for_writer(cluster: &Cluster, call: &Arc<LocalCall>, outlet: Option<Arc<Outlet>>) -> Arc<Self> {
        let (groups, mut replicated) = (call.export().replicated_read.lock().clone(), Vec::new());
        if !groups.is_empty() {
            match Box::pin(call.watch.guard(cluster.pin_for_writer(&groups, 0))).await {
                Ok((pinned, until)) => replicated = Replicated::all(&groups, pinned, until),
                Err(_) => drop(pin_none_ahead(call)),
            }
        }
        Self::new(cluster, call, outlet, Basis::Writer, replicated)
    }

    /// Fails if the job was denied a replicated cache at the moment of its other rows.
    pub fn check(&self) -> Result<()> {
        self.lost.lock().clone().map_or(Ok(()), Err)
    }

    /// The highest stamp with which a writer may commit, unless it has read no replicated cache. If its `next` stamp
    /// is higher, it asks again whether they have changed, and fails if they have.
    pub async fn stamp_max(&self, next: impl Fn() -> Stamp) -> Result<Option<Stamp>> {
        let read: Vec<_> = self.replicated.lock().iter().filter(|copy| copy.opened).cloned().collect();
        let (mut until, mut attempt) = (read.iter().map(|copy| copy.until).min(), 0);
        while until.is_some_and(|until| next() > until) {
            attempt += 1;
            let groups: Vec<_> = read.iter().map(|copy| copy.group).collect();
            let (pinned, later) =
                Box::pin(self.call.watch.guard(self.cluster.pin_for_writer(&groups, attempt))).await?;
            if let Some((changed, _)) = read.iter().zip(&pinned).find(|(then, now)| !then.pinned.is_same(now)) {
                let (job, map) = (&self.call.export().name, self.cluster.map());
                let name = &map.group(changed.group)?.name;
                return Err(Error::transient(format!("`{name}` was written while job `{job}` read it; run it again")));
            }
            until = Some(later);
        }
        Ok(until)
    }

    fn new(
        cluster: &Cluster,
        call: &Arc<LocalCall>,
        outlet: Option<Arc<Outlet>>,
        basis: Basis,
        replicated: Vec<Replicated>,
    ) -> Arc<Self> {
        let (cluster, call) = (cluster.clone(), call.clone());
        let (replicated, lost) = (Mutex::new(replicated), Mutex::new(None));
        Arc::new(Self { cluster, runtime: Handle::current(), call, outlet, basis, replicated, lost })
    }

    fn open(&self, group: GroupId) -> Option<Snapshot> {
        let mut replicated = self.replicated.lock();
        let copy = replicated.iter_mut().find(|copy| copy.group == group)?;
        copy.opened = true;
        Some(copy.pinned.rows.clone())
    }

    async fn pin_late(&self, group: GroupId) -> Result<Vec<Replicated>> {
        let Basis::Reader { as_of, partitions, key, pinned } = &self.basis else {
            let (pinned, until) = self.cluster.pin_for_writer(&[group], 0).await?;
            return Ok(Replicated::all(&[group], pinned, until));
        };
        if *as_of != AsOf::Now {
            let pinned = self.cluster.pin_as_of(*as_of, Wanted { replicated: &[group], ..Wanted::default() }).await?;
            return Ok(Replicated::all(&[group], pinned, Stamp::default()));
        }
        // The moment is not kept. A later one will do, if all that was pinned before is the same in it.
        let earlier = self.replicated.lock().clone();
        let groups: Vec<_> = earlier.iter().map(|copy| copy.group).chain([group]).collect();
        let mut again = self
            .cluster
            .pin_as_of(AsOf::Now, Wanted { partitions, key: key.as_ref().map(Value::as_ref), replicated: &groups })
            .await?;
        if !pinned
            .iter()
            .chain(earlier.iter().map(|copy| &copy.pinned))
            .zip(&again)
            .all(|(then, now)| then.is_same(now))
        {
            let error = Error::unavailable("rows were written while the job opened a replicated cache; run it again");
            return Err(error.with_retry(Retry::Anew));
        }
        Ok(Replicated::all(&[group], again.split_off(again.len() - 1), Stamp::default()))
    }
}

impl Replicated {
    fn all(groups: &[GroupId], pinned: Vec<Pinned>, until: Stamp) -> Vec<Self> {
        groups.iter().zip(pinned).map(|(&group, pinned)| Self { group, pinned, opened: false, until }).collect()
    }
}

impl Surroundings for NodeView {
    fn replicated(&self, group: &Group) -> Result<Snapshot> {
        if let Some(snapshot) = self.open(group.id) {
            return Ok(snapshot);
        }
        self.call.export().reads_replicated.store(true, Relaxed);
        let mut ahead = self.call.export().replicated_read.lock();
        if ahead.len() < PINNED_AHEAD_MAX && !ahead.contains(&group.id) {
            ahead.push(group.id);
        }
        drop(ahead);
        let late = self.call.watch.wait(&self.runtime, self.pin_late(group.id)).inspect_err(|error| {
            if error.retry() == Retry::Anew {
                *self.lost.lock() = Some(error.clone());
            }
        })?;
        // Another instance may have pinned it meanwhile, and all read the first.
        self.replicated.lock().extend(late);
        Ok(self.open(group.id).expect("it has just been pinned"))
    }

    fn now(&self) -> Timestamp {
        timestamp_at(self.cluster.clock().wall_micros())
    }

    fn identities(&self, cache: &CacheDef, column: u16, count: usize) -> Result<i64> {
        self.call.watch.wait(&self.runtime, self.cluster.membership().identities(cache, column, count))
    }

    fn admit_rows(&self, rows: &mut Emitted, held_bytes: u64) -> Result<()> {
        self.outlet.as_ref().ok_or_else(Emitted::unwanted)?.admit(rows, held_bytes)
    }

    fn send_rows(&self, partitions: Vec<u32>, rows: Emitted) -> Result<()> {
        // A run that counts for nothing must show nothing.
        self.check()?;
        let outlet = self.outlet.as_ref().ok_or_else(Emitted::unwanted)?;
        wasmgrid_sandbox::block_on(&self.runtime, outlet.send(partitions, rows))
    }

    fn sql(
        &self,
        query: &str,
        parameters: &[Value],
        tables: &mut dyn FnMut(&str) -> Result<LocalTable>,
        writes: &dyn LocalWrites,
    ) -> Result<(Vec<String>, Vec<Batch>)> {
        wasmgrid_sandbox::need_worker()?;
        let map = self.cluster.map();
        let query = LocalQuery {
            text: query,
            params: parameters,
            tables,
            views: Some(&map),
            writes: Some(writes),
            stop: &|| self.call.watch.check(),
            memory_bytes: self.call.memory_bytes_max,
            result_bytes_max: QUERY_RESULT_BYTES_MAX,
        };
        run_local(&self.call.memory, query)
    }
}

/// After a failure to pin ahead, which is an error only if the job asks for that group.
fn pin_none_ahead(call: &LocalCall) -> Vec<GroupId> {
    call.export().replicated_read.lock().clear();
    Vec::new()
}
