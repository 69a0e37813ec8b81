//! The snapshots that readers have this node keep, and the old states of its copies that those need. No I/O.
//!
//! A copy offers its state here before it applies an entry with a higher stamp than its last. That state is the
//! partition's in every snapshot from the one stamp up to the other, so it is kept while a hold covers any of those.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use wasmgrid_model::{Error, LogicalClock, PartitionId, Result, Stamp};
use wasmgrid_net::message::Hold;
use wasmgrid_store::Snapshot;

use crate::storage::Prepared;

/// Below the calls that one stream may have open, since a hold is one and ends by a message on that stream.
const HOLDS_MAX: usize = 3000;
/// Past this no more are kept, and a reader that needed one starts over.
const VIEWS_MAX: usize = 1 << 17;

/// A node's holds and views. Clones are handles to the same.
#[derive(Clone)]
pub(super) struct Holds(Arc<Shared>);

/// A copy's state between two entries.
#[derive(Clone)]
pub(super) struct View {
    pub rows: Snapshot,
    /// The transactions that may yet turn out to have changed those rows by then.
    pub prepared: Vec<Arc<Prepared>>,
    /// The epoch and number of the last entry in it.
    pub last: (u64, u64),
    /// The first expiry that a later entry has overwritten. A snapshot past that would miss a row that lives on.
    pub renewed: i64,
    /// The last expiry of a row that has been swept out of it. A snapshot before that would miss a row that was there.
    pub swept: i64,
}

/// Keeps views until it is dropped.
pub(super) struct Held {
    holds: Holds,
    hold: Hold,
    /// The lowest stamp that it covers.
    stamp: Stamp,
}

struct Shared {
    clock: LogicalClock,
    kept: Mutex<Kept>,
}

#[derive(Default)]
struct Kept {
    count: usize,
    /// The holds that cover every stamp from theirs on, those that cover only theirs, and the lasting ones of those.
    open: Counts,
    fixed: Counts,
    lasting: Counts,
    /// By the first stamp that is too high for each, with the first that is not too low.
    views: BTreeMap<(PartitionId, Stamp), (Stamp, View)>,
    /// The same keys by age, so that a brief hold ends without a look at the views of long ones.
    by_end: BTreeSet<(Stamp, PartitionId)>,
}

#[derive(Default)]
struct Counts(BTreeMap<Stamp, usize>);

impl Holds {
    pub fn new(clock: &LogicalClock) -> Self {
        Self(Arc::new(Shared { clock: clock.clone(), kept: Mutex::default() }))
    }

    pub fn clock(&self) -> &LogicalClock {
        &self.0.clock
    }

    /// Takes a reader's hold, unless there are too many.
    pub fn admit(&self, hold: Hold) -> Result<Held> {
        if self.0.kept.lock().count >= HOLDS_MAX {
            return Err(Error::unavailable(format!(
                "a node already keeps its limit of {HOLDS_MAX} snapshots; run fewer scans, queries and broadcasts at \
                 once, and drop the snapshots that are done with"
            )));
        }
        Ok(self.take(hold))
    }

    /// Takes a hold for the time that one request needs to pin its partitions.
    pub fn take(&self, hold: Hold) -> Held {
        let kept = &mut *self.0.kept.lock();
        let stamp = match hold {
            // Read under the lock, so that it is at or above the end of every view that was offered too early.
            Hold::FromNow => self.0.clock.now(),
            Hold::At(stamp) | Hold::Lasting(stamp) => stamp,
        };
        kept.count += 1;
        kept.count_in(hold, |counts| counts.add(stamp));
        Held { holds: self.clone(), hold, stamp }
    }

    /// Keeps a partition's state in the snapshots with these stamps, if any of them is held, and says whether it does.
    pub fn offer(&self, at: PartitionId, stamps: Range<Stamp>, view: impl FnOnce() -> View) -> bool {
        let kept = &mut *self.0.kept.lock();
        let keeps = kept.is_wanted(&stamps) && kept.views.len() < VIEWS_MAX;
        if keeps {
            kept.by_end.insert((stamps.end, at));
            kept.views.insert((at, stamps.end), (stamps.start, view()));
        }
        keeps
    }

    /// Whether any state of a partition is kept.
    pub fn keeps(&self, at: PartitionId) -> bool {
        self.0.kept.lock().views.range((at, Stamp::default())..).next().is_some_and(|((found, _), _)| *found == at)
    }

    /// Tells those that a row with this expiry has been given another.
    pub fn note_renewal(&self, at: PartitionId, expiry: i64) {
        let views = &mut self.0.kept.lock().views;
        for (_, (_, view)) in views.range_mut((at, Stamp::default())..).take_while(|((found, _), _)| *found == at) {
            view.renewed = view.renewed.min(expiry);
        }
    }

    /// A partition's state in a snapshot, if that has been kept.
    pub fn find(&self, at: PartitionId, stamp: Stamp) -> Option<View> {
        let kept = self.0.kept.lock();
        let ((found, _), (start, view)) = kept.views.range((at, stamp.next())..).next()?;
        (*found == at && *start <= stamp).then(|| view.clone())
    }

    /// Whether a reader may still ask for any partition in a snapshot below this stamp.
    pub fn is_lasting_below(&self, stamp: Stamp) -> bool {
        self.0.kept.lock().lasting.has_below(stamp)
    }

    /// Gives up the views that only readers of some age need, since writers need the memory of their dead rows.
    pub fn shed(&self) {
        let _freed = self.0.kept.lock().remove(Stamp::default(), |kept, stamps| kept.open.has_below(stamps.end));
    }
}

impl View {
    /// Whether a snapshot of this time may miss any of its rows, as expired.
    pub fn may_miss_by(&self, time: i64) -> bool {
        self.rows.may_be_due(time) || !self.prepared.is_empty() && self.rows.expires()
    }
}

impl Held {
    pub fn stamp(&self) -> Stamp {
        self.stamp
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // Freed outside the lock, which writers take.
        let _freed = {
            let kept = &mut *self.holds.0.kept.lock();
            kept.count -= 1;
            kept.count_in(self.hold, |counts| counts.remove(self.stamp));
            kept.remove(self.stamp, Kept::is_wanted)
        };
    }
}

impl Kept {
    fn count_in(&mut self, hold: Hold, change: impl Fn(&mut Counts)) {
        change(if matches!(hold, Hold::FromNow) { &mut self.open } else { &mut self.fixed });
        if matches!(hold, Hold::Lasting(_)) {
            change(&mut self.lasting);
        }
    }

    fn is_wanted(&self, stamps: &Range<Stamp>) -> bool {
        self.open.has_below(stamps.end) || self.fixed.0.range(stamps.clone()).next().is_some()
    }

    /// Takes out the views that end above `stamp`, but for those that stay.
    fn remove(&mut self, stamp: Stamp, stays: impl Fn(&Self, &Range<Stamp>) -> bool) -> Vec<View> {
        let newer = self.by_end.iter().rev().take_while(|(end, _)| *end > stamp);
        let gone: Vec<_> =
            newer.filter(|&&(end, at)| !stays(self, &(self.views[&(at, end)].0..end))).copied().collect();
        let remove = |(end, at)| {
            self.by_end.remove(&(end, at));
            self.views.remove(&(at, end)).map(|(_, view)| view)
        };
        gone.into_iter().filter_map(remove).collect()
    }
}

impl Counts {
    fn add(&mut self, stamp: Stamp) {
        *self.0.entry(stamp).or_default() += 1;
    }

    fn remove(&mut self, stamp: Stamp) {
        if let Entry::Occupied(mut count) = self.0.entry(stamp) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    fn has_below(&self, stamp: Stamp) -> bool {
        self.0.first_key_value().is_some_and(|(first, _)| *first < stamp)
    }
}

#[cfg(test)]
mod tests {
    use wasmgrid_model::{GroupId, Memory};
    use wasmgrid_store::Partition;

    use super::*;

    fn stamp(counter: u64) -> Stamp {
        Stamp { map_index: 0, counter }
    }

    fn view(seq: u64) -> View {
        View {
            rows: Partition::new(&Memory::unlimited()).snapshot(),
            prepared: Vec::new(),
            last: (1, seq),
            renewed: i64::MAX,
            swept: i64::MIN,
        }
    }

    #[test]
    fn every_held_snapshot_is_found_as_it_was_and_nothing_else_is_kept() {
        for seed in 0..200 {
            let (mut random, holds) = (fastrand::Rng::with_seed(seed), Holds::new(&LogicalClock::default()));
            // The stamps of each partition's entries.
            let (mut logs, mut held) = (vec![vec![stamp(0)]; 3], Vec::<Held>::new());
            let at = |number: usize| PartitionId::new(GroupId(1), number as u32);
            for _ in 0..100 {
                let now = holds.clock().now();
                match random.u8(..6) {
                    0 => held.push(holds.take(Hold::FromNow)),
                    1 if !held.is_empty() => drop(held.swap_remove(random.usize(..held.len()))),
                    2 if let Some(open) = held.iter_mut().find(|held| matches!(held.hold, Hold::FromNow)) => {
                        *open = holds.take(Hold::At(stamp(random.u64(open.stamp.counter..=now.counter))));
                    }
                    3 => holds.clock().pass(now),
                    _ => {
                        let number = random.usize(..logs.len());
                        let log = &mut logs[number];
                        if log[log.len() - 1] < now {
                            holds.offer(at(number), log[log.len() - 1]..now, || view(log.len() as u64));
                        }
                        log.push(now);
                    }
                }
                let mut needed = BTreeSet::new();
                for held in &held {
                    let last = if matches!(held.hold, Hold::FromNow) { now } else { held.stamp };
                    for wanted in (held.stamp.counter..=last.counter).map(stamp) {
                        for (number, log) in logs.iter().enumerate().filter(|(_, log)| log[log.len() - 1] > wanted) {
                            let seq = log.partition_point(|&entry| entry <= wanted) as u64;
                            let found = holds.find(at(number), wanted).map(|view| view.last.1);
                            assert_eq!(found, Some(seq), "seed {seed}");
                            needed.insert((number, seq));
                        }
                    }
                }
                assert_eq!(holds.0.kept.lock().views.len(), needed.len(), "seed {seed}");
            }
        }
    }

    #[test]
    fn holds_are_limited_and_only_old_readers_lose_their_views_to_writers() {
        let (holds, at) = (Holds::new(&LogicalClock::default()), PartitionId::new(GroupId(1), 0));
        let mut held: Vec<_> = (0..HOLDS_MAX).map(|_| holds.admit(Hold::Lasting(stamp(0))).unwrap()).collect();
        assert!(holds.admit(Hold::FromNow).is_err_and(|error| error.message().contains("limit of 3000")));
        held.truncate(1);
        holds.offer(at, stamp(0)..stamp(1), || view(1));
        holds.clock().observe(stamp(1));
        let _young = holds.admit(Hold::FromNow).unwrap();
        holds.offer(at, stamp(1)..stamp(2), || view(2));
        holds.shed();
        assert_eq!([0, 1].map(|counter| holds.find(at, stamp(counter)).is_some()), [false, true]);
    }
}
