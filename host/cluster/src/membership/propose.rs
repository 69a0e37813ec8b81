//! Gets a command committed, from any node.

use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use openraft::ReadPolicy;
use openraft::async_runtime::WatchReceiver;
use tokio::time::{sleep, timeout};
use wasmgrid_model::{Error, ErrorKind, NodeId, Result, Retry};
use wasmgrid_net::message::{PeerRequest, PeerResponse, unexpected};
use wasmgrid_net::{StreamChoice, Target};

use super::Membership;
use super::command::Command;
use super::patience::ask_patiently;
use super::raft::network::{from_json, to_json};

/// Long enough for an election.
pub(crate) const PROPOSE_TIME_MAX: Duration = Duration::from_secs(5);
const SILENCE_MAX: Duration = Duration::from_millis(1500);
const MAJORITY_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_DELAY_MAX: Duration = Duration::from_millis(50);

impl Membership {
    /// Whether this node leads Raft, as far as it knows.
    pub fn is_leader(&self) -> bool {
        self.leader() == Some(self.id())
    }

    pub(super) fn leader(&self) -> Option<NodeId> {
        self.0.raft.server_metrics().borrow_watched().current_leader.map(NodeId)
    }

    /// Commits a command, waits until this node has applied it, and returns its index.
    pub(crate) async fn propose(&self, command: Command, limit: Duration) -> Result<u64> {
        let cluster = *self.0.bound.get().ok_or_else(Self::not_formed)?;
        let json = to_json(&(cluster, &command))?;
        let mut sent = false;
        let attempts = async {
            let mut delay = Duration::from_millis(1);
            loop {
                let before = std::mem::replace(&mut sent, true);
                let mut outcome = self.propose_to_leader(&command, &json).await;
                // A node that is new, or has been removed, hears of no leader.
                if outcome.as_ref().is_err_and(|error| error.retry() == Retry::Soon) && !self.is_leased() {
                    outcome = self.propose_through_others(&json).await.unwrap_or(outcome);
                }
                match outcome {
                    Ok(index) => {
                        self.reach(index).await;
                        return Ok(index);
                    }
                    Err(error) if error.retry() == Retry::No => return Err(error),
                    Err(error) => sent = before || error.kind() == ErrorKind::OutcomeUnknown,
                }
                sleep(delay).await;
                delay = (delay * 2).min(RETRY_DELAY_MAX);
            }
        };
        timeout(limit, attempts).await.unwrap_or_else(|_| {
            let message = "the cluster cannot reach a majority of its voting nodes; start the nodes that are down";
            Err(if sent { Error::unanswered(message) } else { Error::transient(message) })
        })
    }

    /// The error of a node that is in no cluster yet.
    pub fn not_formed() -> Error {
        Error::unavailable("the cluster has not been formed; run `wasmgrid init` once")
    }

    pub(super) async fn serve_proposal(&self, json: &str, forward: bool) -> Result<u64> {
        let (cluster, command): (u64, Command) = from_json(json)?;
        self.check_cluster(cluster)?;
        if forward { self.propose_to_leader(&command, json).await } else { self.commit_while_leading(command).await }
    }

    /// Commits a command as the leader, however slow the disks are, unless most voters stop answering.
    async fn commit_while_leading(&self, command: Command) -> Result<u64> {
        let majority_lost = async {
            sleep(MAJORITY_CHECK_INTERVAL).await;
            while self.0.raft.get_read_linearizer(ReadPolicy::ReadIndex).await.is_ok() {
                sleep(MAJORITY_CHECK_INTERVAL).await;
            }
        };
        tokio::select! {
            committed = self.commit(command) => committed,
            () = majority_lost => Err(Error::unanswered("no majority has answered")),
        }
    }

    async fn propose_to_leader(&self, command: &Command, json: &str) -> Result<u64> {
        let leader = self.leader().ok_or_else(no_leader)?;
        if leader == self.id() {
            return self.commit_while_leading(command.clone()).await;
        }
        let location = self.0.addresses.of(leader).ok_or_else(no_leader)?;
        let replaced = async {
            let mut metrics = self.0.raft.server_metrics();
            while self.leader() == Some(leader) && metrics.changed().await.is_ok() {}
        };
        tokio::select! {
            outcome = self.send_proposal(location.target(), json, false) => outcome,
            () = replaced => Err(Error::unanswered("the leader has changed")),
        }
    }

    /// The first final answer that the `--join` nodes or other members get, if any.
    async fn propose_through_others(&self, json: &str) -> Option<Result<u64>> {
        let addresses = self.some_others();
        let mut asked: FuturesUnordered<_> =
            addresses.iter().map(|address| self.send_proposal(Target::seed(address), json, true)).collect();
        let (mut unanswered, mut patience) = (None, PROPOSE_TIME_MAX);
        while !asked.is_empty() {
            match timeout(patience, asked.next()).await {
                // One node has said "not yet", so do not wait long for those that may be dead.
                Ok(Some(Err(error))) if error.retry() == Retry::Soon => {
                    unanswered = unanswered.or((error.kind() == ErrorKind::OutcomeUnknown).then_some(error));
                    patience = RETRY_DELAY_MAX * 4;
                }
                Ok(outcome) => return outcome,
                Err(_) => return Some(Err(Error::unanswered("no node has answered"))),
            }
        }
        unanswered.map(Err)
    }

    async fn send_proposal(&self, target: Target<'_>, json: &str, forward: bool) -> Result<u64> {
        let request = PeerRequest::Propose { command: json.into(), forward };
        match ask_patiently(&self.0.control_pool, target, request, StreamChoice::for_bytes(json.len()), SILENCE_MAX)
            .await?
        {
            PeerResponse::Applied(index) => Ok(index),
            _ => Err(unexpected()),
        }
    }
}

pub(super) fn no_leader() -> Error {
    Error::transient("the cluster has no leader at the moment")
}
