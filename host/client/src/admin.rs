//! Changing and inspecting the catalog and the cluster.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep, timeout};
use wasmgrid_model::{CacheDef, CacheSpec, ClusterMap, Definition, Error, ErrorKind, GroupId, Member, NodeId, Result};
use wasmgrid_net::Target;
use wasmgrid_net::message::{AdminRequest, AdminResponse, Alteration, CopyReport, NodeReport, Response, unexpected};
use wasmgrid_routing::{Policy, Route};

use crate::{Grid, UntypedCache};

/// How long `status` waits for a node's figures.
const REPORT_WAIT: Duration = Duration::from_secs(2);
/// How often a wait for the cluster looks at it.
const LOOK_EVERY: Duration = Duration::from_millis(50);
/// How long a node's removal may stand still before that is reported.
const REMOVAL_STALL_MAX: Duration = Duration::from_secs(60);

/// One node, as [`Grid::status`] found it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeStatus {
    /// Its entry in the map.
    pub member: Member,
    /// The partitions that it leads.
    pub primary_partitions: usize,
    /// The other partitions of which it holds an up-to-date copy.
    pub backup_partitions: usize,
    /// The copies that are wanted there and not yet in sync, or still to be moved away.
    pub pending_copies: usize,
    /// Its own figures, unless it is down or did not answer.
    pub report: Option<NodeReport>,
}

impl NodeStatus {
    /// `up`, `down` or `leaving`. A node that does not answer or has no lease serves nothing, so it is down, even when
    /// too few nodes are left to write that in the map.
    pub fn state(&self) -> &'static str {
        if self.report.as_ref().is_some_and(|report| report.leased) { self.member.state() } else { "down" }
    }
}

impl Grid {
    /// Creates a cache from a list of columns. It fails with [`ErrorKind::AlreadyExists`] if the name is taken.
    pub async fn create_untyped(&self, spec: &CacheSpec) -> Result<UntypedCache> {
        spec.schema()?;
        let created = self.change(AdminRequest::CreateCache(spec.clone().into())).await;
        match created {
            Ok(_) => self.untyped(&spec.name).await,
            // The attempt that went unanswered may be the one that took the name.
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => {
                let cache = self.untyped(&spec.name).await.ok();
                let same = |cache: &UntypedCache| {
                    crate::settings::differences(spec, cache.definition(), &self.map())
                        .is_ok_and(|list| list.is_empty())
                };
                cache.filter(same).ok_or(error)
            }
            Err(error) => Err(error),
        }
    }

    /// Drops a cache and all its rows. It is refused while other caches are colocated with it.
    pub async fn drop_cache(&self, name: &str) -> Result<()> {
        let cache = self.any_definition(name).await?;
        self.change(AdminRequest::DropCache(cache.id)).await.map(drop)
    }

    /// Changes a cache's columns, indexes, name or settings. Handles that are open keep the columns they know, under
    /// their old names; a request for one that was dropped fails.
    pub async fn alter_cache(&self, name: &str, alteration: Alteration) -> Result<()> {
        let cache = self.definition(name).await?;
        self.define(vec![Definition::AlterCache(cache.id, alteration)]).await
    }

    /// Makes all these changes to the catalog, in order, or none.
    pub async fn define(&self, steps: Vec<Definition>) -> Result<()> {
        self.change(AdminRequest::Define(u64::from_le_bytes(crate::random_bytes()), steps)).await.map(drop)
    }

    /// Restarts the unavailable partitions of a cache's group from the best copies left, which may lose rows.
    ///
    /// Returns each such partition, with the name of the node whose copy it goes on from, or none if it starts empty.
    pub async fn recover_cache(&self, name: &str) -> Result<Vec<(u32, Option<String>)>> {
        let cache = self.any_definition(name).await?;
        let AdminResponse::Recovered(partitions) = admin(self.change(AdminRequest::Recover(cache.group)).await?)?
        else {
            return Err(unexpected());
        };
        let map = self.map();
        Ok(partitions.into_iter().map(|(at, node)| (at, node.map(|node| map.name_of(node).to_owned()))).collect())
    }

    /// Moves a node's copies to the other nodes, and returns once it has left the cluster and can be switched off.
    pub async fn remove_node(&self, name: &str) -> Result<()> {
        let node = self.refresh().await?.member_named(name)?.id;
        self.change(AdminRequest::RemoveNode(node)).await?;
        let mut progress = (0, Instant::now());
        loop {
            let map = self.refresh().await.map_err(|error| still_leaving(name, error.message()))?;
            if !map.members.contains_key(&node) {
                return Ok(());
            }
            if map.index > progress.0 {
                progress = (map.index, Instant::now());
            }
            let patience = if stranded(&map, node).is_some() { self.timeout() } else { REMOVAL_STALL_MAX };
            if progress.1.elapsed() > patience {
                let stalled = || "its copies have stopped moving; see `wasmgrid status` and the nodes' logs".to_owned();
                return Err(still_leaving(name, &stranded(&map, node).unwrap_or_else(stalled)));
            }
            sleep(LOOK_EVERY).await;
        }
    }

    /// Every node, by name. It works as long as any node answers, even without a majority.
    pub async fn status(&self) -> Result<Vec<NodeStatus>> {
        let map = self.refresh().await?;
        let mut nodes = join_all(map.members.values().map(|member| self.node_status(&map, member))).await;
        nodes.sort_by(|a, b| a.member.name.cmp(&b.member.name));
        Ok(nodes)
    }

    /// Waits until just `nodes` nodes are up and none has a pending copy, or fails after `limit`.
    pub async fn settle(&self, nodes: usize, limit: Duration) -> Result<()> {
        let start = Instant::now();
        loop {
            let cause = match self.status().await {
                Ok(status) => {
                    let up: Vec<_> = status.iter().filter(|node| node.state() == "up").collect();
                    let pending: usize = up.iter().map(|node| node.pending_copies).sum();
                    if up.len() == nodes && pending == 0 {
                        return Ok(());
                    }
                    format!("{} of {nodes} nodes are up, with {pending} pending copies", up.len())
                }
                Err(error) => error.to_string(),
            };
            if start.elapsed() > limit {
                return Err(Error::unavailable(format!("the cluster did not settle within {limit:?}: {cause}")));
            }
            sleep(LOOK_EVERY).await;
        }
    }

    /// The copies of one group, or of all, on each node that is up: their rows, bytes, reads and writes.
    pub async fn copies(&self, group: Option<GroupId>) -> Result<Vec<(NodeId, Vec<CopyReport>)>> {
        let map = self.refresh().await?;
        let ask = |node: NodeId| async move {
            match self
                .router
                .call(Route::Node(node), Policy::READ, |_| AdminRequest::Copies(group))
                .await
                .and_then(admin)
            {
                Ok(AdminResponse::Copies(copies)) => Ok(Some((node, copies))),
                Ok(_) => Err(unexpected()),
                Err(_) if !self.map().is_up(node) => Ok(None),
                Err(error) => Err(error),
            }
        };
        let up = map.members.keys().copied().filter(|&node| map.is_up(node));
        Ok(try_join_all(up.map(ask)).await?.into_iter().flatten().collect())
    }

    /// How many requests of clients a node has served, by the time that they took: pairs of a bound in microseconds and
    /// a count. Unless it serves metrics, a node starts to count when it is first asked.
    pub async fn traffic(&self, member: &Member) -> Option<Vec<(u64, u64)>> {
        if let AdminResponse::Traffic(counts) = self.ask(member, AdminRequest::Traffic).await? {
            Some(counts)
        } else {
            None
        }
    }

    /// The cache that has this name now. The cached map may hold one that has been dropped or widened since.
    pub(crate) async fn definition(&self, name: &str) -> Result<Arc<CacheDef>> {
        self.refresh().await?.cache_named(name).cloned()
    }

    /// As [`Grid::definition`], also for a cache that is being restored.
    async fn any_definition(&self, name: &str) -> Result<Arc<CacheDef>> {
        let map = self.refresh().await?;
        map.find_cache(name).map_or_else(|| map.cache_named(name), Ok).cloned()
    }

    pub(crate) async fn change(&self, request: AdminRequest) -> Result<Response> {
        let response = self.router.call(Route::Any, Policy::WRITE, |_| request.clone()).await?;
        // The change is made whether or not this client hears of it now.
        self.refresh().await.ok();
        Ok(response)
    }

    async fn node_status(&self, map: &ClusterMap, member: &Member) -> NodeStatus {
        let (mut primary_partitions, mut backup_partitions, mut pending_copies) = (0, 0, 0);
        for (_, owners) in map.assignments() {
            primary_partitions += usize::from(owners.primary() == Some(member.id));
            backup_partitions += usize::from(owners.backups().contains(&member.id));
            pending_copies += usize::from(owners.is_pending_on(member.id));
        }
        let report = if member.up { self.report(member).await } else { None };
        NodeStatus { member: member.clone(), primary_partitions, backup_partitions, pending_copies, report }
    }

    async fn report(&self, member: &Member) -> Option<NodeReport> {
        if let AdminResponse::Report(report) = self.ask(member, AdminRequest::Report).await? {
            Some(report)
        } else {
            None
        }
    }

    async fn ask(&self, member: &Member, request: AdminRequest) -> Option<AdminResponse> {
        // A node that is cut off cannot reach the newest map, but can still speak for itself.
        let call = self.router.pool().call(Target::member(member, 0), request);
        timeout(REPORT_WAIT, call).await.ok()?.and_then(admin).ok()
    }
}

/// The answer to an admin request, if that is what `response` is.
fn admin(response: Response) -> Result<AdminResponse> {
    match response {
        Response::Admin(response) => Ok(*response),
        _ => Err(unexpected()),
    }
}

/// Why a copy on `node` cannot be moved, if there is such a one.
fn stranded(map: &ClusterMap, node: NodeId) -> Option<String> {
    map.assignments().filter(|(_, owners)| owners.in_sync.contains(&node)).find_map(|(at, owners)| {
        let nowhere = owners.wanted.is_empty() || owners.wanted.contains(&node);
        let nowhere = nowhere.then(|| format!("no other node can take {}; start or add one", map.describe(at)));
        map.primary(at).err().map(|error| error.to_string()).or(nowhere)
    })
}

fn still_leaving(name: &str, cause: &str) -> Error {
    Error::new(ErrorKind::Partial, format!("node {name} is leaving, but has not left yet: {cause}"))
}
