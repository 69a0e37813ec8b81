//! Serves requests about the map, the catalog and the cluster.

use wasmgrid_client::NodeStatus;
use wasmgrid_cluster::Cluster;
use wasmgrid_model::{CacheId, Definition, Error, Memory, NodeId, Result};
use wasmgrid_net::message::{AdminRequest, AdminResponse, Alteration, Response, unexpected};

use crate::Services;

pub(crate) async fn answer(services: &Services, request: AdminRequest) -> Result<Response> {
    let cluster = &services.cluster;
    match request {
        AdminRequest::Map { known } => return map(cluster, known).map(Into::into),
        AdminRequest::Copies(group) => return Ok(AdminResponse::Copies(cluster.copies(group)).into()),
        AdminRequest::Recover(group) => {
            let copies = services.grid.copies(Some(group)).await?;
            return Ok(AdminResponse::Recovered(cluster.membership().recover(group, &copies).await?).into());
        }
        AdminRequest::Report | AdminRequest::Traffic | AdminRequest::Interrupt(_) => return Err(unexpected()),
        AdminRequest::AddUser { name, role, verifier } => cluster.membership().add_user(name, role, verifier).await?,
        AdminRequest::DropUser(name) => cluster.membership().drop_user(name).await?,
        AdminRequest::Init => cluster.membership().init().await?,
        AdminRequest::CreateCache(spec) => cluster.membership().create_cache(spec).await?,
        AdminRequest::DropCache(cache) => cluster.membership().drop_cache(cache).await?,
        AdminRequest::Restore(id, step) => cluster.membership().restore(id, step).await?,
        AdminRequest::RemoveNode(node) => {
            check_modules_stay(services, node).await?;
            cluster.membership().remove_node(node).await?;
        }
        AdminRequest::Identities(cache, column, count) => {
            return Ok(AdminResponse::Identities(cluster.membership().hand_out(cache, column, count).await?).into());
        }
        AdminRequest::Define(id, steps) => {
            for (cache, column) in steps.iter().filter_map(newly_indexed) {
                check_index_fits(services, cache, column).await?;
            }
            cluster.membership().define(id, steps).await?;
        }
    }
    Ok(Response::Done)
}

fn map(cluster: &Cluster, known: u64) -> Result<AdminResponse> {
    // The lease first: the map that follows is then at least as new as the lease demands.
    let (leased, map) = (cluster.membership().is_leased(), cluster.map());
    if map.cluster == 0 {
        return Err(wasmgrid_cluster::Membership::not_formed());
    }
    let newer = cluster.membership().update(known, &map);
    Ok(AdminResponse::Map { cluster: map.cluster, map: newer, leased, time: cluster.clock().wall_micros() })
}

/// Holds back the removal of a node that has the last copy of a deployed module.
async fn check_modules_stay(services: &Services, leaving: NodeId) -> Result<()> {
    let map = services.cluster.map();
    if map.deployments.is_empty() {
        return Ok(());
    }
    let nodes = services.grid.status().await?;
    let (going, staying): (Vec<_>, Vec<_>) = nodes.iter().partition(|it| it.member.id == leaving || it.member.leaving);
    for deployment in map.deployments.values() {
        let has = |node: &&NodeStatus| {
            node.report.as_ref().is_some_and(|it| !it.deployments_lacking.contains(&deployment.id))
        };
        if going.iter().any(has) && !staying.is_empty() && !staying.iter().any(has) {
            let name = &deployment.name;
            return Err(Error::transient(format!("no other node has the job `{name}` yet; see `wasmgrid status`")));
        }
    }
    Ok(())
}

fn newly_indexed(step: &Definition) -> Option<(CacheId, &str)> {
    match step {
        Definition::AlterCache(cache, Alteration::AddIndex(column)) => Some((*cache, column)),
        Definition::AlterCache(cache, Alteration::CreateIndex(index)) => Some((*cache, &index.columns.first()?.0)),
        _ => None,
    }
}

async fn check_index_fits(services: &Services, cache: CacheId, column: &str) -> Result<()> {
    let definition = services.cluster.map().cache(cache)?.clone();
    if definition.schema.find(column).is_none_or(|at| definition.schema.indexes.contains(&at)) {
        return Ok(());
    }
    let nodes = services.grid.status().await?;
    for (node, copies) in services.grid.copies(Some(definition.group)).await? {
        let rows = copies.iter().flat_map(|copy| &copy.rows).filter(|(id, _)| *id == cache).map(|(_, rows)| rows).sum();
        let Some(status) = nodes.iter().find(|status| status.member.id == node) else { continue };
        let Some(report) = &status.report else { continue };
        let needed = wasmgrid_store::index_bytes(rows);
        if needed > Memory::writable(report.memory_bytes_max).saturating_sub(report.memory_bytes) {
            return Err(Error::unavailable(format!(
                "node `{}` lacks the {} KiB of memory that the index needs; delete rows, add nodes, or raise its --max-memory",
                status.member.name,
                needed.div_ceil(1024)
            )));
        }
    }
    Ok(())
}
