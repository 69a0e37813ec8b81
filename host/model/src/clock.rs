//! The logical clock, which orders writes and snapshots without the time of day.

use std::sync::Arc;

use portable_atomic::{AtomicU128, Ordering::SeqCst};

use crate::Stamp;

/// How far a client's counter may be ahead of a node's. Nodes hear from each other many times a second, so an honest
/// one never is, and a dishonest one would need 2^40 requests under one map to use the counter up.
const LEAD_MAX: u64 = 1 << 24;

/// A node's or a client's logical time: at or above every stamp that it has heard of. Clones share it.
///
/// It travels on every message. It moves only when the map changes or a snapshot is read, so hearing a stamp is
/// nearly always one load and no write.
#[derive(Clone, Default)]
pub struct LogicalClock(Arc<Shared>);

/// On a cache line of its own, since every thread reads it for every message.
#[derive(Default)]
#[repr(align(64))]
struct Shared(AtomicU128);

impl LogicalClock {
    /// The time.
    #[inline]
    pub fn now(&self) -> Stamp {
        let packed = self.0.0.load(SeqCst);
        Stamp { map_index: (packed >> 64) as u64, counter: packed as u64 }
    }

    /// Moves up to a stamp that a node has given.
    #[inline]
    pub fn observe(&self, stamp: Stamp) {
        if stamp > self.now() {
            self.0.0.fetch_max(u128::from(stamp.map_index) << 64 | u128::from(stamp.counter), SeqCst);
        }
    }

    /// Moves up to a stamp that a client has given, or returns false if no node is known to have got that far.
    #[inline]
    pub fn observe_if_plausible(&self, stamp: Stamp) -> bool {
        let now = self.now();
        let plausible = stamp <= Stamp { counter: now.counter.saturating_add(LEAD_MAX), ..now };
        if plausible && stamp > now {
            self.observe(stamp);
        }
        plausible
    }

    /// Moves up to the start of the map with this index.
    pub fn reach_map(&self, map_index: u64) {
        self.observe(Stamp { map_index, counter: 0 });
    }

    /// Moves above a snapshot's stamp, so that nothing stamped from now on belongs in that snapshot.
    pub fn pass(&self, stamp: Stamp) {
        self.observe(stamp.next());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_never_goes_back_and_takes_from_a_client_only_what_a_node_could_have_given() {
        let (clock, stamp) = (LogicalClock::default(), |map_index, counter| Stamp { map_index, counter });
        clock.pass(stamp(3, 7));
        clock.observe(stamp(2, u64::MAX));
        clock.reach_map(3);
        assert_eq!(clock.now(), stamp(3, 8));
        assert!(!clock.observe_if_plausible(stamp(4, 0)) && !clock.observe_if_plausible(stamp(3, u64::MAX)));
        assert!(clock.observe_if_plausible(stamp(2, u64::MAX)) && clock.observe_if_plausible(stamp(3, 1000)));
        assert_eq!(clock.now(), stamp(3, 1000));
        clock.reach_map(4);
        assert_eq!(clock.now(), stamp(4, 0));
    }
}
