//! A short query that reads a few rows on each of several nodes, with one request to each.

use futures::future::try_join_all;
use tokio::time::timeout;
use wasmgrid_cluster::Wanted;
use wasmgrid_model::{ClusterMap, NodeId, PartitionId, Result};
use wasmgrid_net::Target;
use wasmgrid_net::message::{CallId, Response, SqlRequest, SqlResponse, SqlTerms};
use wasmgrid_routing::Router;

use super::lane::{OnlyLane, result, rows};
use super::{WAIT_MAX, may_be_short};
use crate::budget::Budget;
use crate::cluster::ask::Ask;
use crate::cluster::planned::Planned;
use crate::cluster::share::unpack;
use crate::cluster::{Engine, wire};
use crate::error::fault;
use crate::exec::{Chunk, too_slow};
use crate::plan::{Op, Plan};

/// The result if it comes quickly, and a partition of this node's, which now has the plan.
pub async fn from_all_nodes(engine: &Engine, plan: &Planned, query: &Ask) -> Option<(Chunk, Option<PartitionId>)> {
    if !may_be_short(query) || !plan.shortness.take_turn() {
        return None;
    }
    let map = &*engine.cluster.map();
    let attempt = async {
        let here = engine.cluster.id();
        let terms = plan.terms(CallId(0), here, map, query, query.as_of).ok()?;
        let read = |router: Router| {
            let terms = SqlTerms { as_of: router.as_of(), ..terms.clone() };
            async move {
                // It keeps the snapshot.
                let _router = router;
                try_join_all(terms.nodes.iter().map(|(node, _)| ask(engine, map, *node, &terms, &plan.plan))).await
            }
        };
        let router = engine.grid.router();
        let parts =
            if plan.is_spread(&terms) { router.at_one_moment(read).await } else { read(router.clone()).await }.ok()?;
        let budget = Budget::new(engine.cluster.memory(), query.caller.memory_bytes);
        let rows = result(plan, &OnlyLane::Received(parts).env(budget, query.parameters.clone(), terms.now_micros))?;
        let own = terms.nodes.iter().find(|(node, _)| *node == here).and_then(|(_, partitions)| partitions.first());
        Some((rows, own.copied()))
    };
    let outcome = timeout(WAIT_MAX, attempt).await.ok().flatten();
    if outcome.is_none() {
        plan.shortness.failed();
    }
    outcome
}

/// Answers [`SqlRequest::Short`].
pub async fn serve(engine: &Engine, terms: &SqlTerms) -> Result<Response> {
    let plan: Plan = postcard::from_bytes(&terms.plan).map_err(fault)?;
    Ok(SqlResponse::Arrow(wire::encode(own_rows(engine, terms, &plan).await?)?).into())
}

async fn ask(engine: &Engine, map: &ClusterMap, node: NodeId, terms: &SqlTerms, plan: &Plan) -> Result<Chunk> {
    if node == engine.cluster.id() {
        if terms.nodes.len() > 1 {
            // The requests to the others leave first.
            tokio::task::yield_now().await;
        }
        return own_rows(engine, terms, plan).await;
    }
    let target = Target::member(map.members.get(&node).ok_or_else(too_slow)?, map.index);
    wire::decode(engine.cluster.pool().call(target, SqlRequest::Short(terms.clone())).await?)
}

/// This node's rows of the plan's one stage.
async fn own_rows(engine: &Engine, terms: &SqlTerms, plan: &Plan) -> Result<Chunk> {
    let (cluster, replicated) = (&engine.cluster, &terms.replicated);
    let partitions = &terms.nodes.iter().find(|(node, _)| *node == cluster.id()).ok_or_else(too_slow)?.1;
    let pinned = cluster.pin_as_of(terms.as_of, Wanted { partitions, replicated, ..Wanted::default() }).await?;
    let groups = partitions.iter().map(|at| at.group).chain(replicated.iter().copied());
    let all = groups.zip(pinned.into_iter().map(|pinned| pinned.rows)).collect();
    let lane = OnlyLane::Snapshots { all, is_first: terms.nodes[0].0 == cluster.id() };
    let env = lane.env(Budget::new(cluster.memory(), terms.memory_bytes), unpack(&terms.parameters)?, terms.now_micros);
    let exchange = plan.nodes().find(|node| matches!(node.op, Op::Exchange(_)));
    exchange.and_then(|exchange| rows(&exchange.inputs[0], &env)).ok_or_else(too_slow)
}
