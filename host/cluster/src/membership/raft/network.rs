//! Carries openraft's messages over our connections.

use std::sync::Arc;
use std::time::Duration;

use openraft::alias::{SnapshotMetaOf, SnapshotOf, VoteOf};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{RPCOption, RaftNetworkFactory, RaftNetworkV2};
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, StreamAppendError, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{BasicNode, EntryPayload};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use wasmgrid_model::{ClusterMap, Error, NodeId, Result, VERSION, check_version};
use wasmgrid_net::message::{Location, PeerRequest, PeerResponse, unexpected};
use wasmgrid_net::{Pool, StreamChoice, Target};

use super::{Raft, Types};
use crate::membership::addresses::Addresses;
use crate::membership::command::Command;
use crate::membership::patience::ask_patiently;

/// openraft's own limits are a heartbeat long, which a busy machine can miss with nothing wrong.
const SILENCE_MAX: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(in crate::membership) struct Network {
    pub pool: Pool,
    pub addresses: Addresses,
}

pub(in crate::membership) struct Peer {
    network: Network,
    node: NodeId,
    /// For a node that the map does not have yet.
    address: String,
}

#[derive(Serialize, Deserialize)]
enum Message {
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    Snapshot(VoteOf<Types>, SnapshotMetaOf<Types>, Arc<ClusterMap>),
    TransferLeader(TransferLeaderRequest<Types>),
}

/// Serves a message from another node's Raft. `voting` is whether this one is storing a vote.
pub(crate) async fn serve(raft: &Raft, voting: bool, message: &str) -> Result<String> {
    fn answer(outcome: Result<impl Serialize, impl ToString>) -> Result<String> {
        to_json(&outcome.map_err(|error| Error::unavailable(error.to_string()))?)
    }
    match from_json(message)? {
        Message::Append(request) => {
            for entry in &request.entries {
                if let EntryPayload::Normal(Command::Decided(decision)) = &entry.payload {
                    decision.check()?;
                }
            }
            answer(raft.append_entries(request).await.map(|result| result.map_err(StreamAppendError::from)))
        }
        Message::Vote(request) => answer(raft.vote(request).await),
        // Its answer could overtake that to the vote, and have a candidate give up an election that it has won.
        Message::PreVote(_) if voting => Err(Error::transient("an election is under way")),
        Message::PreVote(request) => answer(raft.pre_vote(request).await),
        Message::Snapshot(vote, meta, snapshot) => {
            check_version(VERSION, snapshot.version)?;
            answer(raft.install_full_snapshot(vote, SnapshotOf::<Types, _> { meta, snapshot }).await)
        }
        Message::TransferLeader(request) => answer(raft.handle_transfer_leader(request).await),
    }
}

pub(crate) fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| Error::refused(format!("cannot encode a Raft message: {error}")))
}

pub(crate) fn from_json<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| Error::refused(format!("a malformed Raft message arrived: {error}")))
}

impl Peer {
    async fn send<T: DeserializeOwned>(&self, message: Message, option: RPCOption) -> Result<T, Unreachable<Types>> {
        let location = self.network.addresses.of(self.node);
        let target =
            location.as_ref().map_or(Target { node: self.node, ..Target::seed(&self.address) }, Location::target);
        let silence_max = option.hard_ttl().max(SILENCE_MAX);
        let exchange = async {
            let json = to_json(&message)?;
            let stream = StreamChoice::for_bytes(json.len());
            match ask_patiently(&self.network.pool, target, PeerRequest::Raft(json), stream, silence_max).await? {
                PeerResponse::Raft(json) => from_json(&json),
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
        let result: Result<_, StreamAppendError<Types>> = self.send(Message::Append(request), option).await?;
        Ok(result.map_err(Into::into))
    }

    async fn vote(&mut self, request: VoteRequest<Types>, option: RPCOption) -> Answer<VoteResponse<Types>> {
        Ok(self.send(Message::Vote(request), option).await?)
    }

    async fn pre_vote(&mut self, request: VoteRequest<Types>, option: RPCOption) -> Answer<VoteResponse<Types>> {
        Ok(self.send(Message::PreVote(request), option).await?)
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        option: RPCOption,
    ) -> Answer<TransferLeaderResponse<Types>> {
        Ok(self.send(Message::TransferLeader(request), option).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, Arc<ClusterMap>>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            answer = self.send(Message::Snapshot(vote, snapshot.meta, snapshot.snapshot), option) => Ok(answer?),
            closed = cancel => Err(closed.into()),
        }
    }
}
