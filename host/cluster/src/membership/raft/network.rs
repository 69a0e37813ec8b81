//! Carries openraft's calls over our connections.

use std::sync::Arc;
use std::time::Duration;

use openraft::BasicNode;
use openraft::alias::{SnapshotMetaOf, SnapshotOf, VoteOf};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{RPCOption, RaftNetworkFactory, RaftNetworkV2};
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, StreamAppendError, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use wasmgrid_model::{ClusterMap, Error, NodeId, Result};
use wasmgrid_net::message::{PeerRequest, PeerResponse, unexpected};
use wasmgrid_net::{Pool, Target};

use super::{Raft, Types};
use crate::peer::ask;

/// openraft's own limits are a heartbeat long, which a busy machine can miss with nothing wrong.
const CALL_TIME_MIN: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Network {
    pub pool: Pool,
    pub maps: watch::Receiver<Arc<ClusterMap>>,
}

pub(crate) struct Peer {
    network: Network,
    node: NodeId,
    /// For a node that the map does not have yet.
    address: String,
}

#[derive(Serialize, Deserialize)]
enum Call {
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    Snapshot(VoteOf<Types>, SnapshotMetaOf<Types>, Arc<ClusterMap>),
    TransferLeader(TransferLeaderRequest<Types>),
}

/// Serves a call from another node's Raft.
pub(crate) async fn serve(raft: &Raft, call: &str) -> Result<String> {
    fn answer(outcome: Result<impl Serialize, impl ToString>) -> Result<String> {
        to_json(&outcome.map_err(|error| Error::unavailable(error.to_string()))?)
    }
    match from_json(call)? {
        Call::Append(request) => {
            answer(raft.append_entries(request).await.map(|result| result.map_err(StreamAppendError::from)))
        }
        Call::Vote(request) => answer(raft.vote(request).await),
        Call::PreVote(request) => answer(raft.pre_vote(request).await),
        Call::Snapshot(vote, meta, snapshot) => {
            answer(raft.install_full_snapshot(vote, SnapshotOf::<Types, _> { meta, snapshot }).await)
        }
        Call::TransferLeader(request) => answer(raft.handle_transfer_leader(request).await),
    }
}

pub(crate) fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| Error::refused(format!("cannot encode a Raft message: {error}")))
}

pub(crate) fn from_json<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| Error::refused(format!("a malformed Raft message arrived: {error}")))
}

impl Peer {
    async fn call<T: DeserializeOwned>(&self, call: Call, option: RPCOption) -> Result<T, Unreachable<Types>> {
        let map = self.network.maps.borrow().clone();
        let unmapped = Target { node: self.node, ..Target::seed(&self.address) };
        let target = map.members.get(&self.node).map_or(unmapped, |member| Target::member(member, 0));
        let limit = option.hard_ttl().max(CALL_TIME_MIN);
        let exchange = async {
            match ask(&self.network.pool, target, PeerRequest::Raft(to_json(&call)?), limit).await? {
                Some(PeerResponse::Raft(json)) => from_json(&json),
                _ => Err(unexpected()),
            }
        };
        exchange.await.map_err(|error| Unreachable::new(&error))
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Peer;

    async fn new_client(&mut self, target: u64, node: &BasicNode) -> Peer {
        Peer { network: self.clone(), node: NodeId(target), address: node.addr.clone() }
    }
}

type Answer<T> = Result<T, RPCError<Types>>;

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = Arc<ClusterMap>;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> Answer<AppendResult<Types>> {
        let result: Result<_, StreamAppendError<Types>> = self.call(Call::Append(request), option).await?;
        Ok(result.map_err(Into::into))
    }

    async fn vote(&mut self, request: VoteRequest<Types>, option: RPCOption) -> Answer<VoteResponse<Types>> {
        Ok(self.call(Call::Vote(request), option).await?)
    }

    async fn pre_vote(&mut self, request: VoteRequest<Types>, option: RPCOption) -> Answer<VoteResponse<Types>> {
        Ok(self.call(Call::PreVote(request), option).await?)
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        option: RPCOption,
    ) -> Answer<TransferLeaderResponse<Types>> {
        Ok(self.call(Call::TransferLeader(request), option).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, Arc<ClusterMap>>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            answer = self.call(Call::Snapshot(vote, snapshot.meta, snapshot.snapshot), option) => Ok(answer?),
            closed = cancel => Err(closed.into()),
        }
    }
}
