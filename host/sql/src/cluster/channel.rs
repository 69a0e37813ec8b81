//! datafusion-distributed's transport, over the nodes' own connections.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::common::{internal_datafusion_err, not_impl_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion_distributed::{
    ChannelResolver, CoordinatorToWorkerMsg, ExecuteTaskRequest, GetWorkerInfoRequest, GetWorkerInfoResponse,
    MaybeEncoded, ProducerHead, SetPlanRequest, TaskKey, WorkerChannel, WorkerToCoordinatorMsg,
};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use http::HeaderMap;
use url::Url;
use uuid::Uuid;
use wasmgrid_model::NodeId;
use wasmgrid_net::message::{SqlHead, SqlRequest, SqlTask};

use super::share::Share;
use super::wire::{self, Batches};
use crate::error::{Fused, wrap};
use crate::session::Exec;

/// Makes the channel to the node that a URL names.
pub struct Channels;

/// The way to one node, which may be this one.
struct Channel(NodeId);

/// A node's name among workers.
pub fn url(node: NodeId) -> Url {
    Url::parse(&format!("node:{node}")).expect("a scheme and a number make a URL")
}

#[async_trait]
impl ChannelResolver for Channels {
    async fn get_worker_client_for_url(&self, url: &Url) -> Fused<Box<dyn WorkerChannel>> {
        let node = url.path().parse().map_err(|_| internal_datafusion_err!("{url} names no node"))?;
        Ok(Box::new(Channel(NodeId(node))))
    }
}

#[async_trait]
impl WorkerChannel for Channel {
    /// Only the plan travels. A task ends with its node's share in the query, and reports nothing back.
    async fn coordinator_channel(
        &mut self,
        _: HeaderMap,
        request: SetPlanRequest,
        _: BoxStream<'static, CoordinatorToWorkerMsg>,
        _: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Fused<BoxStream<'static, Fused<WorkerToCoordinatorMsg>>> {
        let share = Share::of(context)?;
        let (key, tasks) = (task_of(&share, request.task_key), request.task_count as u32);
        let sent = async {
            if self.0 == share.here() {
                return start(&share, key, tasks, request.plan).await;
            }
            let plan = request.plan.encode(context)?;
            share.count_sent(plan.len());
            share.call(self.0, SqlRequest::Task { key, tasks, plan }).await.map(drop).map_err(wrap)
        };
        if let Err(error) = sent.await {
            // The engine would report it only after the task's readers had given up waiting.
            share.fail(share.budget.explain(error));
        }
        Ok(stream::empty().boxed())
    }

    /// Each output has a call of its own, so that none that is left unread can hold up another.
    async fn execute_task(
        &mut self,
        _: HeaderMap,
        request: ExecuteTaskRequest,
        _: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Fused<Vec<Batches>> {
        let share = Share::of(context)?;
        let key = task_of(&share, request.task_key);
        if self.0 == share.here() {
            let request = ExecuteTaskRequest { task_key: key_of(key), ..request };
            let (outputs, _) = share.worker()?.execute_task(request).await?;
            return Ok(outputs.into_iter().map(StreamExt::boxed).collect());
        }
        let head = match request.producer_head {
            ProducerHead::None => SqlHead::Plain,
            ProducerHead::BroadcastExec { output_partitions } => SqlHead::Broadcast(output_partitions as u32),
            ProducerHead::RepartitionExec { partitioning } => SqlHead::Repartition(partitioning.encode(context)?),
        };
        let read = |output| {
            wire::receive(share.clone(), self.0, SqlRequest::Execute { key, output: output as u32, head: head.clone() })
        };
        Ok((request.target_partition_start..request.target_partition_end).map(read).collect())
    }

    async fn get_worker_info(&mut self, _: GetWorkerInfoRequest) -> Fused<GetWorkerInfoResponse> {
        not_impl_err!("all nodes speak one protocol, so a worker has no version")
    }
}

/// Gives this node's worker a task.
pub async fn start(share: &Arc<Share>, key: SqlTask, tasks: u32, plan: MaybeEncoded<Exec>) -> Fused<()> {
    let request = SetPlanRequest {
        task_key: key_of(key),
        task_count: tasks as usize,
        plan,
        work_unit_feed_declarations: Vec::new(),
        target_worker_url: url(share.here()),
        query_start_time_ns: 0,
    };
    // The worker keeps the task until this stream ends.
    let lifetime = stream::pending().take_until(share.ended.clone().cancelled_owned()).boxed();
    share.worker()?.coordinator_channel(HeaderMap::new(), request, lifetime).await.map(drop)
}

/// One output of one of this node's tasks, for another node.
pub async fn execute(share: &Arc<Share>, key: SqlTask, output: u32, head: SqlHead) -> Fused<SendableRecordBatchStream> {
    let producer_head = match head {
        SqlHead::Plain => ProducerHead::None,
        SqlHead::Broadcast(outputs) => ProducerHead::BroadcastExec { output_partitions: outputs as usize },
        SqlHead::Repartition(bytes) => ProducerHead::RepartitionExec { partitioning: MaybeEncoded::Encoded(bytes) },
    };
    let (target_partition_start, target_partition_end) = (output as usize, output as usize + 1);
    let request =
        ExecuteTaskRequest { task_key: key_of(key), target_partition_start, target_partition_end, producer_head };
    let (mut outputs, _) = share.worker()?.execute_task(request).await?;
    outputs.pop().ok_or_else(|| internal_datafusion_err!("a task has no output {output}"))
}

fn task_of(share: &Share, key: TaskKey) -> SqlTask {
    SqlTask { query: share.terms.id, stage: key.stage_id as u32, task: key.task_number as u32 }
}

/// A worker serves one query, so its keys need not name it.
fn key_of(task: SqlTask) -> TaskKey {
    TaskKey { query_id: Uuid::nil(), stage_id: task.stage as usize, task_number: task.task as usize }
}
