//! Running a job on partitions that this node leads.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use wasmgrid_cluster::Begun;
use wasmgrid_model::{ClusterMap, Error, ErrorKind, Group, NodeId, PartitionId, Result, Retry, WriteId};
use wasmgrid_net::message::{JobPart, JobResponse};
use wasmgrid_record::{Column, Value};
use wasmgrid_sandbox::Outcome;
use wasmgrid_scope::{Read, Scope};
use wasmgrid_store::Snapshot;

use super::answer::answer;
use super::merge::Merge;
use super::surroundings::NodeView;
use super::{Running, after_commit};

/// A job with a `reduce` is split into pieces of about this many rows. Each piece costs a call and a result, but its
/// tables stay in the processor's cache.
const PIECE_ROWS: u64 = 40_000;
/// Results that are only to be reduced stay with their worker for this long, which saves a hand-off for each.
const HELD_TIME_MAX: Duration = Duration::from_millis(5);
/// Commits wait for disks and backups, so more are under way than there are cores.
const WRITES_PER_CORE: usize = 4;

/// Partitions with their snapshots, in rising order.
type Pinned = Vec<(u32, Snapshot)>;

impl Running<'_> {
    /// Runs the job once, for one partition or for one affinity key in it.
    pub(super) async fn run(
        &self,
        number: u32,
        key: Option<Column>,
        write: Option<WriteId>,
        finish: bool,
    ) -> Result<JobPart> {
        let key = {
            let map = self.services.cluster.map();
            key.map(|key| checked_key(&map, map.group(self.group)?, &key, number)).transpose()?
        };
        let part = match write {
            Some(id) => self.write(number, key, id).await?,
            None => {
                let (node, mut rows) = Box::pin(NodeView::for_reader(self, &[number], key.as_ref())).await?;
                let outcome = self.execute(vec![(number, rows.remove(0))], key, &node).await;
                self.close(async { self.deliver(vec![number], outcome?).await }.await).await?
            }
        };
        self.finish(part, finish).await
    }

    /// Gives the only result of a call to the job's `finish`, if it has one and that is asked for.
    pub(super) async fn finish(&self, mut part: JobPart, finish: bool) -> Result<JobPart> {
        if finish && self.call.export().finishes {
            let finished = Box::pin(self.sandbox.reduce(&self.call, vec![part.result], true)).await;
            part.result = finished.map_err(|error| after_commit(error, part.changed))?;
        }
        Ok(part)
    }

    /// Runs the job over these partitions, and sends results that cover them.
    pub(super) async fn cover(
        &self,
        numbers: Vec<u32>,
        each: bool,
        write: Option<WriteId>,
        reduce: bool,
    ) -> Result<()> {
        self.check_partitions(&numbers)?;
        match write {
            Some(id) if each => self.write_each(numbers, id).await,
            Some(_) => Err(Error::refused(format!(
                "job `{}` writes, so it cannot be broadcast; run it with --each-partition, or with the affinity keys \
                 that it writes",
                self.call.export().name
            ))),
            None => {
                let unsent = self.read_all(numbers, each, reduce && self.call.export().reduces).await;
                for part in self.close(unsent).await? {
                    self.reply.send(JobResponse::Part(part)).await?;
                }
                Ok(())
            }
        }
    }

    pub(super) fn check_partitions(&self, numbers: &[u32]) -> Result<()> {
        if numbers.is_empty() || !numbers.is_sorted_by(|a, b| a < b) {
            return Err(Error::refused("a request lists one or more partitions, in rising order"));
        }
        self.services.cluster.map().group(self.group)?.assignment(numbers[numbers.len() - 1]).map(drop)
    }

    /// Returns the results that it has not sent: a merged one, or those whose rows may not be in their cache yet.
    async fn read_all(&self, numbers: Vec<u32>, each: bool, reduce: bool) -> Result<Vec<JobPart>> {
        let (node, snapshots) = NodeView::for_reader(self, &numbers, None).await?;
        let pinned: Pinned = numbers.into_iter().zip(snapshots).collect();
        let rows = pinned.iter().map(|(_, snapshot)| rows_in(snapshot)).sum::<u64>();
        let scopes: Vec<Pinned> = match (each, reduce) {
            (true, _) => pinned.into_iter().map(|partition| vec![partition]).collect(),
            (false, true) => split(&pinned, rows),
            (false, false) => vec![pinned],
        };
        let lanes = self.sandbox.cores().min(scopes.len());
        let scopes = scopes.into_iter().map(|pinned| self.scope(pinned, None)).collect::<Result<Vec<_>>>()?;
        let (scopes, patience) =
            (Arc::new(Mutex::new(scopes.into_iter())), if reduce { HELD_TIME_MAX } else { Duration::ZERO });
        let next = |()| async {
            let outcomes = self.sandbox.run_next(&self.call, &scopes, node.clone(), patience).await;
            let mut parts: Vec<Result<_>> = Vec::new();
            for (numbers, outcome) in node.check().and(outcomes)? {
                parts.push(Ok(self.deliver(numbers, outcome).await?));
            }
            Ok::<_, Error>((!parts.is_empty()).then(|| (stream::iter(parts), ())))
        };
        let mut parts = stream::select_all((0..lanes).map(|_| stream::try_unfold((), next).try_flatten().boxed()));
        if !reduce && self.outlet.as_ref().is_some_and(|outlet| outlet.loads()) {
            let (mut unsent, mut memory) = (Vec::new(), self.call.memory.reservation());
            while let Some(part) = parts.try_next().await? {
                memory.grow(part.result.len() as u64)?;
                unsent.push(part);
            }
            return Ok(unsent);
        }
        if !reduce {
            return parts.try_for_each(|part| self.tell(JobResponse::Part(part))).await.map(|()| Vec::new());
        }
        let mut merge = Merge::new(self);
        while let Some(part) = parts.try_next().await? {
            merge.add(part).await?;
        }
        Ok(vec![merge.into_one(false).await?])
    }

    /// Every partition gets an answer of its own, so that the caller knows exactly which were written.
    async fn write_each(&self, numbers: Vec<u32>, id: WriteId) -> Result<()> {
        let (final_failure, id) = (&OnceLock::<Error>::new(), &id);
        let write = |number| async move {
            let outcome = match final_failure.get() {
                Some(error) => Err(error.clone()),
                None => self.write(number, None, id.clone()).await,
            };
            if let Err(error) = &outcome
                && error.retry() == Retry::No
                && !matches!(error.kind(), ErrorKind::OutcomeUnknown | ErrorKind::Partial)
            {
                final_failure.get_or_init(|| error.clone());
            }
            self.tell(outcome.map_or_else(|error| JobResponse::Failed(vec![number], error), JobResponse::Part)).await
        };
        let at_once = self.sandbox.cores() * WRITES_PER_CORE;
        stream::iter(numbers).map(Ok).try_for_each_concurrent(at_once, write).await
    }

    /// Runs the job in its turn and commits it, unless the partition remembers having done so.
    async fn write(&self, number: u32, key: Option<Value>, id: WriteId) -> Result<JobPart> {
        let (at, holder) = (PartitionId::new(self.group, number), format!("job `{}`", self.call.export().name));
        let begin = self.services.cluster.begin(at, key.as_ref().map(Value::as_ref), id, &holder);
        let turn = match self.call.watch.guard(begin).await? {
            Begun::Turn(turn) => turn,
            Begun::Done(answer) => return self.recalled(answer, vec![number]),
        };
        let node = NodeView::for_writer(&self.services.cluster, &self.call, self.outlet.clone()).await;
        let mut outcome = self.execute(vec![(number, turn.snapshot())], key, &node).await?;
        let (answer, changes) = (answer(&outcome), outcome.changes.pop().map(|(_, changes)| changes));
        let changed = changes.is_some();
        let stamp_max = node.stamp_max(|| turn.next_stamp()).await?;
        // From here on a time-out or `cancel` could no longer promise that nothing changed.
        turn.up_to(stamp_max).commit(changes.unwrap_or_default(), answer).await?;
        self.deliver_committed(vec![number], outcome, changed).await
    }

    async fn execute(&self, partitions: Pinned, key: Option<Value>, node: &Arc<NodeView>) -> Result<Outcome> {
        let outcome = self.sandbox.run(&self.call, self.scope(partitions, key)?, node.clone()).await;
        node.check().and(outcome)
    }

    fn scope(&self, partitions: Pinned, key: Option<Value>) -> Result<Scope> {
        let map = self.services.cluster.map();
        let group = map.group(self.group)?.clone();
        Ok(Scope { map, group, partitions, keys: key.into_iter().collect(), writes: self.call.export().writes })
    }

    pub(super) fn part(&self, result: String, partitions: Vec<u32>, read: Read) -> JobPart {
        part(self.services.cluster.id(), result, partitions, read)
    }
}

pub(super) fn part(node: NodeId, result: String, partitions: Vec<u32>, read: Read) -> JobPart {
    JobPart {
        result,
        partitions,
        nodes: vec![node],
        rows_read: read.rows,
        bytes_read: read.bytes,
        rows_emitted: 0,
        changed: false,
    }
}

/// The one value in `key`, if it is an affinity key of this partition.
pub(super) fn checked_key(map: &ClusterMap, group: &Group, key: &Column, number: u32) -> Result<Value> {
    key.check()?;
    let ty = map.caches_of(group.id).next().map(|cache| cache.schema.affinity_column().ty);
    if key.len() != 1 || key.has_nulls() || Some(key.ty()) != ty || group.locate(key.get(0)).number != number {
        return Err(Error::refused(format!(
            "an affinity key of `{}` is one value that is not null, sent to its own partition",
            group.name
        )));
    }
    Ok(key.get(0).to_value())
}

fn rows_in(snapshot: &Snapshot) -> u64 {
    snapshot.caches().iter().map(|cache| snapshot.len(cache.id)).sum()
}

/// Divides partitions that have `rows` between them into runs of about [`PIECE_ROWS`].
fn split(pinned: &Pinned, rows: u64) -> Vec<Pinned> {
    let pieces = (rows / PIECE_ROWS).max(1) as usize;
    pinned.chunks(pinned.len().div_ceil(pieces)).map(<[_]>::to_vec).collect()
}
