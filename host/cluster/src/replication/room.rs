//! Whether the nodes have room for a write.

use wasmgrid_model::{Error, NodeId, Result};
use wasmgrid_net::message::Room;

use super::Replication;

impl Replication {
    /// How much more this node can take.
    pub fn room(&self) -> Room {
        Room { memory_bytes: self.memory().room_for_writes(), disk_bytes: self.0.disk.room() }
    }

    /// Refuses a write of this size unless every one of `nodes` has room for it.
    pub(super) fn check_room(&self, nodes: &[NodeId], bytes: u64, durable: bool) -> Result<()> {
        for &node in nodes {
            let room = if node == self.id() { Some(self.room()) } else { self.0.membership.tight_room(node) };
            let (lack, fix) = match room {
                // Once in the log and once in the store.
                Some(room) if room.memory_bytes < 2 * bytes => ("memory", "raise its --max-memory"),
                Some(room) if durable && room.disk_bytes < bytes => ("disk space", "free some of its disk"),
                _ => continue,
            };
            let name = self.map().name_of(node).to_owned();
            return Err(Error::unavailable(format!(
                "node `{name}` is out of {lack} for writes; delete rows, add nodes, or {fix}"
            )));
        }
        Ok(())
    }
}
