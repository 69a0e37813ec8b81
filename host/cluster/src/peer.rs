//! Asks other nodes, and answers them.

use std::time::Duration;

use wasmgrid_model::{Error, Result};
use wasmgrid_net::message::{PeerRequest, PeerResponse, Response, unexpected};
use wasmgrid_net::{Pool, Reply, Target};

use crate::{Cluster, raft};

impl Cluster {
    /// Serves another node's request, without blocking.
    pub fn serve_peer(&self, request: PeerRequest, reply: Reply) {
        match request {
            // Here and not in a task, because records must be taken in the order that they came.
            PeerRequest::Replicate(appends) => self.serve_replicate(appends, reply),
            PeerRequest::Fetch(joining) => drop(tokio::spawn(self.clone().serve_fetch(joining, reply))),
            request => {
                let cluster = self.clone();
                tokio::spawn(async move { reply.finish(cluster.answer_peer(request).await) });
            }
        }
    }

    async fn answer_peer(&self, request: PeerRequest) -> Result<Response> {
        Ok(match request {
            PeerRequest::Hello => {
                PeerResponse::Hello { node: self.id(), name: self.name().into(), cluster: self.0.bound.get().copied() }
                    .into()
            }
            PeerRequest::Found => self.found().await.map(|()| Response::Done)?,
            PeerRequest::Ping => {
                self.0.nudge.notify_one();
                Response::Done
            }
            PeerRequest::Raft(call) => {
                PeerResponse::Raft(Box::pin(raft::network::serve(&self.0.raft, &call)).await?).into()
            }
            PeerRequest::Propose { command, forward } => {
                PeerResponse::Applied(Box::pin(self.serve_proposal(&command, forward)).await?).into()
            }
            PeerRequest::Renew { node, room } => PeerResponse::Lease(self.grant(node, room).await?).into(),
            PeerRequest::Follow(joining, from) => self.serve_follow(joining, from).map(|()| Response::Done)?,
            PeerRequest::CommitPoint(at) => self.commit_point(at).await?.into(),
            PeerRequest::Replicate(_) | PeerRequest::Fetch(_) => return Err(unexpected()),
        })
    }
}

/// Makes one call within `limit`. `None` is a plain `Done`.
pub(crate) async fn ask(
    pool: &Pool,
    target: Target<'_>,
    request: PeerRequest,
    limit: Duration,
) -> Result<Option<PeerResponse>> {
    from_peer(within(pool, target.address, limit, pool.call(target, request)).await?)
}

/// Waits for a node at most so long, and then no longer trusts the connection.
pub(crate) async fn within<T>(
    pool: &Pool,
    address: &str,
    limit: Duration,
    call: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::time::timeout(limit, call).await.unwrap_or_else(|_| {
        pool.reset(address);
        Err(Error::unanswered(format!("the node at {address} did not answer within {limit:?}")))
    })
}

pub(crate) fn from_peer(response: Response) -> Result<Option<PeerResponse>> {
    match response {
        Response::Peer(response) => Ok(Some(*response)),
        Response::Done => Ok(None),
        _ => Err(unexpected()),
    }
}
