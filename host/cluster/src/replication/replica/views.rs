//! A copy's part in snapshots: which entries belong in one, and what the copy held by then.
//!
//! A snapshot has the entries with its stamp or a lower one. Before it is read, the primary promises to number no more
//! of those, and waits for the ones in its log. A successor keeps that promise without hearing of it: it leads by a
//! map that did not exist while the lease lasted under which the promise was made.

use std::time::Duration;

use wasmgrid_model::{Entry, Stamp};
use wasmgrid_store::NEVER;

use super::Replica;
use crate::replication::holds::{Holds, View};

/// How long a move waits for the readers that a new copy cannot serve.
const MOVE_WAIT_MAX: Duration = Duration::from_secs(60);

/// What a copy knows of stamps.
pub(super) struct Stamps {
    holds: Holds,
    /// At or above that of the last entry applied. Files and transfers do not tell it, so there the node's clock stands
    /// in: each entry came in a message that carried the clock, or is older than the map that told of this start.
    applied: Stamp,
    /// The highest snapshot that has been read here.
    promised: Option<Stamp>,
    /// When a copy last began to follow this one. It can serve no snapshot below that stamp.
    joined: Option<(Duration, Stamp)>,
    /// Whether an old state of it may still be kept.
    is_kept: bool,
}

impl Stamps {
    pub fn new(holds: &Holds) -> Self {
        Self { holds: holds.clone(), applied: Stamp::default(), promised: None, joined: None, is_kept: false }
    }

    /// For a state that did not come entry by entry.
    pub fn start_over(&mut self) {
        self.applied = self.holds.clock().now();
    }

    pub fn note_joiner(&mut self, now: Duration) {
        self.joined = Some((now, self.holds.clock().now()));
    }

    /// Whether the old copies should stay as they are, for a reader that needs them.
    pub fn is_move_awaited(&mut self, now: Duration) -> bool {
        self.joined.take_if(|(when, stamp)| now > *when + MOVE_WAIT_MAX || !self.holds.is_lasting_below(*stamp));
        self.is_move_waiting()
    }

    pub fn is_move_waiting(&self) -> bool {
        self.joined.is_some()
    }
}

impl Replica {
    /// Promises that no entry numbered from now on is in the snapshot with this stamp. Returns the highest stamp that
    /// an entry committed so far may have.
    pub fn promise(&mut self, stamp: Stamp) -> Stamp {
        self.stamps.promised = self.stamps.promised.max(Some(stamp));
        self.stamps.applied
    }

    /// Whether it has committed every entry of its log that is in the snapshot with this stamp.
    pub fn has_committed(&self, stamp: Stamp) -> bool {
        self.log.entries.front().is_none_or(|entry| entry.stamp > stamp)
    }

    /// Its state in a snapshot all of whose entries it has committed, unless that is no longer kept.
    pub fn view_at(&self, stamp: Stamp) -> Option<View> {
        if self.stamps.applied <= stamp { Some(self.view()) } else { self.stamps.holds.find(self.at, stamp) }
    }

    /// Its state now.
    pub fn view(&self) -> View {
        let prepared = self.state.transactions.prepared().filter(|prepared| !prepared.changes.is_empty());
        View {
            rows: self.state.store.snapshot(),
            prepared: prepared.cloned().collect(),
            last: self.state.last,
            renewed: NEVER,
            swept: self.state.swept,
        }
    }

    /// The stamp of an entry that is numbered now. The clock passes a snapshot only here, so it stands still while
    /// there are only readers, or only writers.
    pub fn next_stamp(&self) -> Stamp {
        let clock = self.stamps.holds.clock();
        self.stamps.promised.into_iter().for_each(|promised| clock.pass(promised));
        clock.now()
    }

    /// Comes before an entry with this stamp is applied.
    pub(super) fn keep_view(&mut self, stamp: Stamp) {
        if stamp > self.stamps.applied {
            self.stamps.is_kept |= self.stamps.holds.offer(self.at, self.stamps.applied..stamp, || self.view());
            self.stamps.applied = stamp;
        }
    }

    /// Tells the old states that are kept of the rows whose expiry an entry is about to overwrite.
    pub(super) fn note_renewals(&mut self, entry: &Entry) {
        if self.stamps.is_kept && self.state.store.expires() {
            self.stamps.is_kept = self.stamps.holds.keeps(self.at);
            if let Some(expiry) = self.stamps.is_kept.then(|| self.first_renewed(entry)).flatten() {
                self.stamps.holds.note_renewal(self.at, expiry);
            }
        }
    }
}
