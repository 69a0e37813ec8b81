//! Shares the work of replication out among the I/O threads. A partition belongs to one *lane*, which keeps its entries
//! in order, and lanes have no lock in common.

use wasmgrid_model::PartitionId;
use wasmgrid_net::Pool;

use super::Replication;
use super::links::Links;
use super::puts::Intake;
use super::syncs::Syncs;

/// What one I/O thread does for its partitions. Any thread may hand it work.
pub(super) struct Lane {
    /// For entries alone, so that no transfer or scan delays a commit.
    pub pool: Pool,
    pub intake: Intake,
    pub links: Links,
    pub syncs: Syncs,
}

impl Lane {
    /// A lane on the thread where the connections of `pool` live.
    pub fn new(pool: Pool) -> Self {
        Self { pool, intake: Intake::default(), links: Links::default(), syncs: Syncs::default() }
    }
}

impl Replication {
    pub(super) fn start_lanes(&self) {
        for lane in 0..self.0.lanes.len() {
            self.spawn_in(lane, "taking puts", self.clone().take_puts(lane));
            self.spawn_in(lane, "relaying syncs", self.clone().relay_syncs(lane));
        }
    }

    /// The group counts too, so that groups of one partition do not all share a lane.
    pub(super) fn lane_of(&self, at: PartitionId) -> usize {
        at.group.0.wrapping_add(at.number) as usize % self.0.lanes.len()
    }

    /// Starts a vital task on a lane's thread.
    pub(super) fn spawn_in(&self, lane: usize, what: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        self.0.lanes[lane].pool.runtime().spawn(self.0.env.vital.guard(what, task));
    }
}
