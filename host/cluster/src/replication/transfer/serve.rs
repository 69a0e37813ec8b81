//! A primary's answers to the nodes that are getting copies.

use wasmgrid_model::Result;
use wasmgrid_net::Reply;
use wasmgrid_net::message::{Joining, PeerResponse, Response};

use crate::replication::Replication;
use crate::replication::replica::Replica;
use crate::storage::{Image, Urgency};

/// Sending or receiving this much keeps a request waiting for about as long as it takes to serve it.
const PIECE_BYTES: usize = 32 << 10;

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
            self.send_image(image, reply).await?;
        }
        Ok(())
    }

    async fn send_image(&self, image: Image, reply: &Reply) -> Result<()> {
        let mut segments = image.snapshot.all_segments();
        // Counted, so that the many partitions that may be empty cost no trip to another thread.
        let mut rows_left: u64 = image.snapshot.caches().iter().map(|cache| image.snapshot.len(cache.id)).sum();
        while rows_left > 0 {
            // Off this thread, since rows that are not sealed yet are sealed here.
            let encode = move || {
                let (cache, segment) = segments.next().expect("the segments have all the rows");
                Ok((cache, segment.len() as u64, segment.to_bytes(), segments))
            };
            let (cache, rows, bytes, rest) = self.0.env.run(Urgency::Background, encode).await?;
            let mut held = self.memory().reservation();
            held.set(bytes.len() as u64);
            send_pieces(&bytes, reply).await?;
            reply.send(PeerResponse::Segment(cache)).await?;
            (segments, rows_left) = (rest, rows_left - rows);
        }
        for frame in image.kept.frames() {
            send_pieces(&frame, reply).await?;
            reply.send(PeerResponse::KeptChanges).await?;
        }
        send_pieces(&image.answers, reply).await?;
        send_pieces(&image.transactions, reply).await?;
        reply.send(PeerResponse::Copied { last: image.last, answers_bytes: image.answers.len() as u64 }).await
    }

    fn with_replica<T>(&self, joining: Joining, change: impl FnOnce(&mut Replica) -> T) -> Option<T> {
        self.copy(joining.at).map(|copy| self.drive(&copy, |driven| change(&mut driven.replica)))
    }
}

async fn send_pieces(bytes: &[u8], reply: &Reply) -> Result<()> {
    for piece in bytes.chunks(PIECE_BYTES) {
        reply.send(PeerResponse::Piece(piece.to_vec())).await?;
        tokio::task::yield_now().await;
    }
    Ok(())
}
