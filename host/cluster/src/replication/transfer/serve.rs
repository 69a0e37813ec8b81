//! A primary's answers to the nodes that are getting copies.

use wasmgrid_model::Result;
use wasmgrid_net::Reply;
use wasmgrid_net::message::{Joining, PeerResponse, Response};

use crate::replication::Replication;
use crate::replication::replica::Replica;

/// A copy's answers and transactions may be larger than a message can be.
const PIECE_BYTES: usize = 64 << 10;

impl Replication {
    pub(in crate::replication) fn serve_compare(
        &self,
        copies: Vec<(Joining, Vec<(u64, u64)>)>,
        spare_bytes: u64,
    ) -> PeerResponse {
        let way = |(joining, positions): (Joining, Vec<_>)| {
            self.with_replica(joining, |replica| {
                replica.handle_compare(joining.node, joining.epoch, &positions, spare_bytes)
            })?
        };
        PeerResponse::Ways(copies.into_iter().map(way).collect())
    }

    pub(in crate::replication) async fn serve_fetch(self, joinings: Vec<Joining>, reply: Reply) {
        let outcome = self.send_snapshots(joinings, &reply).await;
        reply.finish(outcome.map(|()| Response::Done));
    }

    pub(in crate::replication) fn serve_follow(&self, copies: Vec<(Joining, u64)>) -> Response {
        let now = self.clock().now();
        for (joining, from) in copies {
            self.with_replica(joining, |replica| replica.handle_follow(now, joining.node, joining.epoch, from));
        }
        self.0.copies.stirred.notify_one();
        Response::Done
    }

    async fn send_snapshots(&self, joinings: Vec<Joining>, reply: &Reply) -> Result<()> {
        for joining in joinings {
            let image = self.with_replica(joining, |replica| replica.handle_fetch(joining.node, joining.epoch));
            let Some(image) = image.flatten() else { continue };
            reply.send(PeerResponse::Copying { joining, map_index: self.0.membership.applied().index }).await?;
            for change in image.snapshot.changes() {
                reply.send(PeerResponse::Rows(change)).await?;
                tokio::task::yield_now().await;
            }
            for piece in image.answers.chunks(PIECE_BYTES) {
                reply.send(PeerResponse::Answers(piece.to_vec())).await?;
            }
            for piece in image.transactions.chunks(PIECE_BYTES) {
                reply.send(PeerResponse::Transactions(piece.to_vec())).await?;
            }
            reply.send(PeerResponse::Copied { last: image.last }).await?;
        }
        Ok(())
    }

    fn with_replica<T>(&self, joining: Joining, change: impl FnOnce(&mut Replica) -> T) -> Option<T> {
        self.copy(joining.at).map(|copy| self.drive(&copy, |driven| change(&mut driven.replica)))
    }
}
