//! One of the streams in which a node runs a stage: the rows that it reads, and where its own go.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use arrow_array::UInt32Array;
use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use wasmgrid_model::{CacheDef, ClusterMap, GroupId, NodeId, PartitionId, Result};
use wasmgrid_net::message::AsOf;
use wasmgrid_record::Batch;
use wasmgrid_store::LocalTable;

use super::edits::{self, Editor};
use super::outlet::Outlet;
use super::share::Share;
use super::{sys, wire};
use crate::error::{fault, panicked};
use crate::exec::{Chunk, Env, Evaluated, Operator, Rows, Site, hashes, merge};
use crate::plan::{Exchange, Op, Plan, Route};
use crate::write::{Edit, Edited};

pub struct Lane {
    share: Arc<Share>,
    /// Its number on this node. What runs only on the coordinator has none, and reads no partition.
    number: Option<usize>,
}

impl Lane {
    pub fn env(share: &Arc<Share>, number: Option<usize>) -> Env {
        Env::new(share.run.clone(), Arc::new(Self { share: share.clone(), number }))
    }

    /// Runs a stage into its outlet, until it ends or the query does.
    pub async fn produce(share: Arc<Share>, stage: u32, number: Option<usize>, outlet: Arc<Outlet>) {
        let run = async {
            share.pin().await?;
            let found = share.plan.nodes().find_map(|node| match &node.op {
                Op::Exchange(exchange) if exchange.stage == stage => Some((&exchange.route, &node.inputs[0])),
                _ => None,
            });
            let (route, plan) = found.ok_or_else(|| fault("a stage is not in its plan"))?;
            let (env, queues) = (Self::env(&share, number), share.queues(route));
            let keys = if let Route::Hash(keys) = route { keys.iter().collect() } else { Vec::new() };
            let mut rows = Evaluated::open(plan, keys, &env).await?;
            while outlet.is_wanted().await
                && let Some((chunk, keys)) = rows.next().await?
            {
                match (route, number) {
                    (Route::Hash(_), _) => deal(&chunk, &hashes(&keys, chunk.rows)?, queues, &outlet, &env)?,
                    (Route::Merge(_), Some(own)) => outlet.push(own..own + 1, chunk, env.budget())?,
                    _ => outlet.push(0..queues, chunk, env.budget())?,
                }
            }
            Ok(())
        };
        outlet.finish(tokio::select! {
            biased;
            error = share.end() => Err(error),
            outcome = AssertUnwindSafe(run).catch_unwind() => outcome.unwrap_or_else(|payload| Err(panicked(payload))),
        });
    }

    /// This lane's partitions of a group.
    fn own(&self, group: GroupId) -> impl Iterator<Item = PartitionId> {
        let of_group = self.share.partitions().iter().filter(move |at| at.group == group);
        of_group.skip(self.number.unwrap_or(usize::MAX)).step_by(self.share.terms.lanes as usize).copied()
    }

    fn read(&self, node: NodeId, stage: u32, queue: usize) -> Result<Rows<'static>> {
        if node == self.share.here() {
            return Ok(Box::new(self.share.read(stage, queue)?));
        }
        Ok(wire::receive(self.share.clone(), node, stage, queue))
    }
}

fn deal(chunk: &Chunk, hashes: &[u64], queues: usize, outlet: &Outlet, env: &Env) -> Result<()> {
    let mut dealt = vec![Vec::new(); queues];
    // By the high bits, as the tables that the rows go into use the low.
    (0..).zip(hashes).for_each(|(row, hash)| dealt[(((hash >> 32) * queues as u64) >> 32) as usize].push(row));
    for (queue, rows) in dealt.into_iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
        outlet.push(queue..queue + 1, chunk.take(&UInt32Array::from(rows), env.budget())?, env.budget())?;
    }
    Ok(())
}

#[async_trait]
impl Site for Lane {
    fn table(&self, cache: &Arc<CacheDef>, only: Option<usize>) -> Result<LocalTable> {
        let terms = &self.share.terms;
        let partitions: Vec<PartitionId> = match self.number {
            _ if terms.replicated.contains(&cache.group) => vec![PartitionId::new(cache.group, 0)],
            None => return Err(fault("a partition is read outside its lane")),
            Some(_) => match only {
                Some(at) => Vec::from_iter(self.own(cache.group).nth(at)),
                None => self.own(cache.group).collect(),
            },
        };
        Ok(LocalTable { cache: cache.clone(), snapshots: self.share.snapshots(&partitions)?, affinity: Vec::new() })
    }

    fn partitions(&self, group: GroupId) -> usize {
        self.own(group).count()
    }

    async fn view(&self, name: &str) -> Result<Batch> {
        sys::View::named(name.trim_start_matches("sys."))?.rows(self.share.grid()).await
    }

    fn map(&self) -> Result<Arc<ClusterMap>> {
        Ok(self.share.map.clone())
    }

    async fn receive<'a>(&self, exchange: &'a Exchange, stage: &'a Plan, env: &Env) -> Result<Rows<'a>> {
        let (terms, lanes) = (&self.share.terms, self.share.terms.lanes as usize);
        let place = || self.share.position().ok_or_else(|| fault("a node that reads a stage is not in its query"));
        let queues = match &exchange.route {
            Route::Gather => 0..1,
            Route::Merge(_) => 0..lanes,
            Route::Broadcast => place().map(|own| own..own + 1)?,
            Route::Hash(_) => place().map(|own| own * lanes + self.number.unwrap_or(0)).map(|own| own..own + 1)?,
        };
        let nodes =
            if exchange.spread { terms.nodes.iter().map(|(node, _)| *node).collect() } else { vec![terms.coordinator] };
        let reads = nodes.into_iter().flat_map(|node| queues.clone().map(move |queue| (node, queue)));
        let mut reads =
            reads.map(|(node, queue)| self.read(node, exchange.stage, queue)).collect::<Result<Vec<_>>>()?;
        match &exchange.route {
            _ if reads.len() == 1 => Ok(reads.remove(0)),
            Route::Merge(keys) => merge(reads, &stage.columns, keys, env),
            _ => Ok(Box::new(AsTheyCome(stream::select_all(reads.into_iter().map(as_stream))))),
        }
    }

    async fn edit(&self, cache: &CacheDef, edit: &Edit, rows: &Batch) -> Result<Edited> {
        let by = match (self.number, &self.share.transaction, self.share.terms.as_of) {
            (None, Some(transaction), _) => Editor::Caller(transaction),
            (Some(_), _, AsOf::Within(id)) => Editor::Lane(id),
            _ => return Err(fault("a write has no transaction")),
        };
        edits::stage(&self.share.engine, cache, edit, rows, by).await
    }

    async fn identities(&self, cache: &CacheDef, column: u16, count: usize) -> Result<i64> {
        self.share.grid().router().identities(cache, column, count).await
    }

    fn checks_writes(&self) -> bool {
        self.share.terms.checks_writes
    }

    fn is_first(&self) -> bool {
        self.number == Some(0) && self.share.position() == Some(0)
    }
}

struct AsTheyCome(stream::SelectAll<BoxStream<'static, Result<Chunk>>>);

fn as_stream(rows: Rows<'static>) -> BoxStream<'static, Result<Chunk>> {
    stream::try_unfold(rows, |mut rows| async { Ok(rows.next().await?.map(|chunk| (chunk, rows))) }).boxed()
}

#[async_trait]
impl Operator for AsTheyCome {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        self.0.try_next().await
    }
}
