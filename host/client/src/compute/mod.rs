//! Running jobs where the data is.

mod call;
mod deploy;
mod module;
mod rows;
mod running;
mod statement;
mod triggers;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use call::{Call, Part};
pub use module::{Job, Module};
pub use rows::Output;
pub use running::RunningCall;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
pub use triggers::TriggerStatus;
pub use wasmgrid_model::Deployment;
use wasmgrid_model::{Error, Result};
pub use wasmgrid_net::message::{CallId, CallKind, JobInfo, LogLine};
use wasmgrid_record::{AsValue, Value};
use wasmgrid_routing::OnLog;

use crate::Grid;

/// Runs jobs over one group of caches. [`Grid::compute`] makes it, and it serves any number of calls.
///
/// ```no_run
/// # use wasmgrid_client::{Grid, Module, Result};
/// # async fn example(grid: Grid) -> Result<()> {
/// let top = Module::from_file("top_customers.wasm")?.job("top_customers");
/// let ten: serde_json::Value = grid.compute(["invoices"]).broadcast(&top, &serde_json::json!({ "n": 10 })).reduce().await?;
///
/// let credit = Module::from_file("credit.wasm")?.job("credit");
/// let balance: String = grid.compute(["accounts"]).request_id("payment-17").affinity_call(47, &credit, "1.50").await?;
/// # Ok(()) }
/// ```
///
/// Dropping a call's future or stream stops the job on every node.
#[derive(Clone)]
pub struct Compute {
    grid: Grid,
    caches: Arc<[String]>,
    timeout: Duration,
    memory_bytes: u64,
    request_id: Option<String>,
    on_log: Option<OnLog>,
    /// What a job that writes fails with, if the caller is one for whom a node acts.
    write_refusal: Option<Error>,
}

/// Where a job runs, and which rows it sees beside the replicated caches.
#[derive(Clone, Debug, PartialEq)]
pub enum Scope {
    /// On every node with a primary of the group, over that node's primary partitions. It cannot write.
    Broadcast,
    /// Once for each partition, on its primary.
    EachPartition,
    /// On the primary of this partition, over that partition.
    Partition(u32),
    /// On the primary of this affinity key, over the rows that have it.
    AffinityKey(Value),
    /// Once, over the rows of all these affinity keys, as one transaction. It is for a job that writes.
    AffinityKeys(Vec<Value>),
}

impl Grid {
    /// Prepares to run jobs over these caches, which must be in one group. A job may open any cache of that group.
    pub fn compute(&self, caches: impl IntoIterator<Item = impl Into<String>>) -> Compute {
        Compute {
            grid: self.clone(),
            caches: caches.into_iter().map(Into::into).collect(),
            timeout: Compute::TIMEOUT_DEFAULT,
            memory_bytes: Compute::MEMORY_BYTES_DEFAULT,
            request_id: None,
            on_log: None,
            write_refusal: None,
        }
    }
}

impl Compute {
    /// How long a job may run, unless [`Compute::timeout`] says otherwise.
    pub const TIMEOUT_DEFAULT: Duration = Duration::from_secs(30);
    /// The memory that a job may take, unless [`Compute::memory`] says otherwise.
    pub const MEMORY_BYTES_DEFAULT: u64 = 256 << 20;

    /// Limits how long each node works on a call, counted from when it has compiled the module.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Limits the memory of each instance of the job.
    pub fn memory(self, bytes: u64) -> Self {
        Self { memory_bytes: bytes, ..self }
    }

    /// Makes a job that writes apply once for a day, whoever sends it and however often.
    ///
    /// A repeat gets the first call's result, and an [`each_partition`](Self::each_partition) call that stopped half
    /// way does the missing partitions only. The same id with another job or other arguments is refused.
    pub fn request_id(self, id: impl Into<String>) -> Self {
        Self { request_id: Some(id.into()), ..self }
    }

    /// Hands each line that a job logs to `on_log` as it arrives. Otherwise the lines are dropped.
    pub fn on_log(self, on_log: impl Fn(LogLine) + Send + Sync + 'static) -> Self {
        Self { on_log: Some(Arc::new(on_log)), ..self }
    }

    /// A call of `job` in any scope. It starts when its result is asked for.
    pub fn call(&self, scope: Scope, job: &Job, args: &(impl Serialize + ?Sized)) -> Call {
        Call::new(self.clone(), scope, job.clone(), args)
    }

    /// A call on every node that leads some of the group. Each partition is covered exactly once, or the call fails.
    pub fn broadcast(&self, job: &Job, args: &(impl Serialize + ?Sized)) -> Call {
        self.call(Scope::Broadcast, job, args)
    }

    /// A call that runs once for each partition. If it writes, each partition commits by itself.
    pub fn each_partition(&self, job: &Job, args: &(impl Serialize + ?Sized)) -> Call {
        self.call(Scope::EachPartition, job, args)
    }

    /// Runs `job` over the rows whose affinity key is `key`, and returns its result.
    pub async fn affinity_call<T: DeserializeOwned>(
        &self,
        key: impl AsValue,
        job: &Job,
        args: &(impl Serialize + ?Sized),
    ) -> Result<T> {
        self.call(Scope::AffinityKey(key.as_value().to_value()), job, args).reduce().await
    }

    /// Runs `job`, a writer, once over the rows of all these affinity keys, and commits what it writes as one.
    pub async fn affinity_call_many<T: DeserializeOwned>(
        &self,
        keys: impl IntoIterator<Item = impl AsValue>,
        job: &Job,
        args: &(impl Serialize + ?Sized),
    ) -> Result<T> {
        let keys = keys.into_iter().map(|key| key.as_value().to_value()).collect();
        self.call(Scope::AffinityKeys(keys), job, args).reduce().await
    }

    /// As [`Compute::affinity_call`], for a job whose result is not wanted.
    pub async fn affinity_run(&self, key: impl AsValue, job: &Job, args: &(impl Serialize + ?Sized)) -> Result<()> {
        self.affinity_call::<IgnoredAny>(key, job, args).await.map(drop)
    }

    /// Runs `job` over one partition, and returns its result.
    pub async fn partition_call<T: DeserializeOwned>(
        &self,
        partition: u32,
        job: &Job,
        args: &(impl Serialize + ?Sized),
    ) -> Result<T> {
        self.call(Scope::Partition(partition), job, args).reduce().await
    }
}

impl fmt::Debug for Compute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compute").field("caches", &self.caches).field("timeout", &self.timeout).finish_non_exhaustive()
    }
}
