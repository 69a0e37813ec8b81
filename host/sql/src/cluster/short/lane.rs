//! Runs a plan to its end at once, or not at all.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use wasmgrid_expr::Expr;
use wasmgrid_model::{CacheDef, GroupId, Result};
use wasmgrid_store::{LocalTable, Snapshot};

use crate::budget::Budget;
use crate::cluster::planned::Planned;
use crate::exec::{Chunk, Env, Gathering, Ready, Rows, Run, Site, merge, open, too_slow};
use crate::plan::{Exchange, Plan, Route};

/// How long it may keep the thread from other requests.
const TIME_MAX: Duration = Duration::from_millis(1);
const RESULT_BYTES_MAX: usize = 64 << 10;

/// All the rows that a plan reads.
pub enum OnlyLane {
    /// With no other lane, an exchange has nowhere to move them. One of the nodes that run a stage is the first.
    Snapshots { all: Vec<(GroupId, Snapshot)>, is_first: bool },
    /// What each node gave for the plan's one stage.
    Received(Vec<Chunk>),
}

impl OnlyLane {
    pub fn env(self, budget: Budget, parameters: Vec<Expr>, now_micros: i64) -> Env {
        Env::new(Run::new(budget, parameters, now_micros, Some(TIME_MAX)), Arc::new(self))
    }
}

#[async_trait]
impl Site for OnlyLane {
    fn table(&self, cache: &Arc<CacheDef>, _: Option<usize>) -> Result<LocalTable> {
        let Self::Snapshots { all, .. } = self else { return Err(too_slow()) };
        let snapshots = all.iter().filter(|(group, _)| *group == cache.group).map(|(_, it)| it.clone()).collect();
        Ok(LocalTable { cache: cache.clone(), snapshots, affinity: Vec::new() })
    }

    fn is_first(&self) -> bool {
        !matches!(self, Self::Snapshots { is_first: false, .. })
    }

    async fn receive<'a>(&self, exchange: &'a Exchange, stage: &'a Plan, env: &Env) -> Result<Rows<'a>> {
        let Self::Received(parts) = self else { return open(stage, env).await };
        let parts = parts.iter().filter(|part| part.rows > 0).cloned();
        if let Route::Merge(keys) = &exchange.route {
            return merge(
                parts.map(|part| Ready::of(part, env.budget().nothing())).collect(),
                &stage.columns,
                keys,
                env,
            );
        }
        let mut all = Gathering::new(env.budget());
        parts.into_iter().try_for_each(|part| all.push(part))?;
        Ok(Ready::shared(Arc::new(all.finish([], env.budget())?)))
    }
}

/// A query's result.
pub fn result(plan: &Planned, env: &Env) -> Option<Chunk> {
    at_once(async { all(plan.output.open(&plan.plan, env).await?, env).await })
}

/// The rows of a stage.
pub fn rows(stage: &Plan, env: &Env) -> Option<Chunk> {
    at_once(async { all(open(stage, env).await?, env).await })
}

/// An operator that is out of time pauses, and is then dropped.
fn at_once<T>(work: impl Future<Output = Result<T>>) -> Option<T> {
    catch_unwind(AssertUnwindSafe(|| work.now_or_never())).ok()??.ok()
}

async fn all(mut rows: Rows<'_>, env: &Env) -> Result<Chunk> {
    let (mut all, mut bytes) = (Gathering::new(env.budget()), 0);
    while let Some(chunk) = rows.next().await? {
        bytes += chunk.copied_bytes();
        if bytes > RESULT_BYTES_MAX {
            return Err(too_slow());
        }
        all.push(chunk)?;
    }
    Ok(all.finish([], env.budget())?.chunk)
}
