//! A copy's part in expiry. The *horizon* is the time by which the partition's rows have expired for good: it moves only
//! by an entry of the log, so every copy agrees on it, now and after any restart.

use std::time::Duration;

use wasmgrid_model::{Change, Entry, EntryKind, NodeId};
use wasmgrid_net::message::Room;

use super::{Refusal, Replica, Write};

impl Replica {
    /// The horizon once its log has committed.
    pub fn horizon_ahead(&self) -> i64 {
        self.state.store.horizon().max(self.log.horizon.unwrap_or(i64::MIN))
    }

    /// Numbers an entry that moves the horizon up to this time, unless it has one.
    pub fn move_horizon(
        &mut self,
        now: Duration,
        until: i64,
        room_of: impl Fn(NodeId) -> Option<Room>,
    ) -> Result<(), Refusal> {
        if self.horizon_ahead() >= until {
            return Ok(());
        }
        let write = Write { kind: EntryKind::Lapse { until, changes: Vec::new() }, growth_bytes: 0, time: 0 };
        self.record(now, write, None, room_of).map(drop)
    }

    /// Refuses to write a row that was there at the time `seen`, by which its writer judged it, if another may have missed
    /// it since.
    pub fn check_not_missed(&self, changes: &[Change], seen: i64) -> Result<(), Refusal> {
        let horizon = self.horizon_ahead();
        if horizon <= seen {
            return Ok(());
        }
        let rows = self.state.store.snapshot();
        let is_missed = |change: &Change| change.kind.adds() && rows.expiring(change, seen + 1..=horizon).is_some();
        if changes.iter().any(is_missed) { Err(Refusal::Expired) } else { Ok(()) }
    }

    /// The first expiry that an entry overwrites as it is applied.
    pub(super) fn first_renewed(&self, entry: &Entry) -> Option<i64> {
        let rows = self.state.store.snapshot();
        match &entry.kind {
            EntryKind::Prepare(_) => None,
            EntryKind::Finish { id, committed } => {
                rows.first_renewed(&committed.and(self.state.transactions.find_prepared(*id))?.changes)
            }
            EntryKind::Rows(_) => {
                let renewed = |change: &Change| rows.first_renewed(std::slice::from_ref(change));
                entry.rows().filter_map(|row| row.with(renewed).ok()?).min()
            }
            _ => rows.first_renewed(entry.changes()),
        }
    }
}
