//! Changes to the catalog and the members, as an operator asks for them.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::{sleep, timeout};
use wasmgrid_model::{
    CacheId, CacheSpec, Definition, Error, GroupId, NodeId, PartitionId, RestoreStep, Result, candidates,
};
use wasmgrid_net::Target;
use wasmgrid_net::message::{CopyReport, PeerRequest};

use super::Membership;
use super::command::{Command, Owners};
use super::lease::LAG_TIME_MAX;
use super::propose::PROPOSE_TIME_MAX;
use crate::peer::ask;

/// By then a node that has not taken a change up has lost its lease.
const ANNOUNCE_TIME_MAX: Duration = LAG_TIME_MAX.saturating_add(Duration::from_secs(1));

impl Membership {
    /// Creates a cache.
    pub async fn create_cache(&self, spec: Box<CacheSpec>) -> Result<()> {
        let map = self.map();
        // The state machine decides; this only keeps what is plainly wrong, or huge, out of the log.
        spec.check(&map)?;
        self.change(Command::CreateCache { spec, last_id: map.last_id }).await
    }

    /// Drops a cache.
    pub async fn drop_cache(&self, cache: CacheId) -> Result<()> {
        self.change(Command::DropCache(cache)).await
    }

    /// Makes all these changes to the catalog or none, once for each id.
    pub async fn define(&self, id: u64, steps: Vec<Definition>) -> Result<()> {
        let command = Command::Define(id, steps);
        command.clone().apply(&mut (*self.map()).clone(), 0)?;
        self.change(command).await
    }

    /// Takes a step of the restore with this id.
    pub async fn restore(&self, id: u64, step: RestoreStep) -> Result<()> {
        let command = Command::Restore(id, step);
        command.clone().apply(&mut (*self.map()).clone(), 0)?;
        self.change(command).await
    }

    /// Adds a user of the PostgreSQL port.
    pub async fn add_user(&self, name: String, role: wasmgrid_net::Role, verifier: String) -> Result<()> {
        let verifier =
            wasmgrid_net::Verifier::parse(&verifier).ok_or_else(|| Error::refused("not a password's verifier"))?;
        let command = Command::AddUser(wasmgrid_model::User { name, role, verifier: verifier.to_string() });
        command.clone().apply(&mut (*self.map()).clone(), 0)?;
        self.change(command).await
    }

    /// Drops a user, whose connections each node then ends.
    pub async fn drop_user(&self, name: String) -> Result<()> {
        wasmgrid_model::User::check_name(&name)?;
        self.change(Command::DropUser(name)).await
    }

    /// Starts moving a node's copies away. It is removed once none is left.
    pub async fn remove_node(&self, node: NodeId) -> Result<()> {
        self.change(Command::Leave(node)).await
    }

    /// Restarts each unavailable partition of a group from the newest of `copies`, or empty.
    pub async fn recover(
        &self,
        group: GroupId,
        copies: &[(NodeId, Vec<CopyReport>)],
    ) -> Result<Vec<(u32, Option<NodeId>)>> {
        let map = self.map();
        let mut best = BTreeMap::new();
        for (node, copy) in copies.iter().flat_map(|(node, copies)| copies.iter().map(move |copy| (*node, copy))) {
            if map.is_up(node) && copy.last.1 > 0 {
                let entry = best.entry(copy.at).or_insert((copy.last, node));
                *entry = (copy.last, node).max(*entry);
            }
        }
        let group = map.group(group)?;
        let spare: Vec<NodeId> = candidates(group, &map.members).iter().map(|member| member.id).collect();
        let (mut recovered, mut changes) = (Vec::new(), Vec::new());
        for (number, owners) in (0..).zip(&group.partitions) {
            let at = PartitionId::new(group.id, number);
            if map.primary(at).is_err() {
                let source = best.get(&at).map(|&(_, node)| node);
                let node = source.or_else(|| owners.wanted.iter().chain(&spare).copied().find(|&node| map.is_up(node)));
                let node = node.ok_or_else(|| {
                    Error::unavailable(format!("no node that could hold `{}` is up; start one", group.name))
                })?;
                recovered.push((number, source));
                changes.push(Owners { at, epoch: owners.epoch, in_sync: vec![node] });
            }
        }
        self.change(Command::Recover(changes.clone())).await?;
        let map = self.map();
        if changes.iter().any(|change| map.primary(change.at).is_err()) {
            return Err(Error::unavailable("the cluster changed during the recovery; run it again"));
        }
        Ok(recovered)
    }

    /// Commits a command, then waits until every node has applied it or is down.
    async fn change(&self, command: Command) -> Result<()> {
        let index = self.propose(command, PROPOSE_TIME_MAX).await?;
        let map = self.map();
        let others = map.members.keys().filter(|&&node| node != self.id());
        let _ = timeout(ANNOUNCE_TIME_MAX, join_all(others.map(|&node| self.announce(node, index)))).await;
        Ok(())
    }

    async fn announce(&self, node: NodeId, index: u64) {
        while let Some(member) = self.map().members.get(&node).filter(|member| member.up) {
            if ask(&self.0.pool, Target::member(member, index), PeerRequest::Ping, Duration::from_secs(1)).await.is_ok()
            {
                return;
            }
            sleep(Duration::from_millis(20)).await;
        }
    }
}
