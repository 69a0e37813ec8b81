//! All the segments of one cache in one partition.

use std::cmp::Reverse;
use std::sync::Arc;

use super::Held;
use crate::cell::{Cell, Owned};

/// It never changes: whoever adds or replaces a segment makes another.
pub(crate) struct Runs {
    /// The one with the most rows first. None is empty.
    pub list: Vec<Run>,
    /// By position, whether any segment holds the column.
    used: Vec<bool>,
    /// The rows that are not marked dead.
    pub rows: usize,
    /// The decoded size of all rows, and of those marked dead.
    pub plain_bytes: usize,
    pub dead_bytes: usize,
}

/// Segments in order, whose keys do not overlap.
#[derive(Clone, Default)]
pub(crate) struct Run {
    pub segments: Vec<Arc<Held>>,
    /// The [`Cell::rank`] of each one's last affinity key.
    ends: Vec<i128>,
    pub rows: usize,
}

impl Runs {
    pub const NONE: &Self = &Self { list: Vec::new(), used: Vec::new(), rows: 0, plain_bytes: 0, dead_bytes: 0 };

    /// These runs with each segment as `change` leaves it, and some more. Those with no live row are dropped, and
    /// each goes to the largest run that it fits in, so rows that arrive in order are never merged.
    pub fn rebuilt(&self, mut change: impl FnMut(&Arc<Held>) -> Option<Arc<Held>>, added: Vec<Arc<Held>>) -> Self {
        let mut changed: Vec<Vec<_>> =
            self.list.iter().map(|run| run.segments.iter().filter_map(&mut change).collect()).collect();
        // What was merged takes the place that its sources left in a large run, before a smaller run's segment can.
        let (mut list, mut added) = (Vec::<Run>::new(), added);
        added.retain(|held| !held.segment.is_empty());
        for segments in &mut changed {
            let mut own = Run::default();
            for held in segments.drain(..).filter(|held| !held.segment.is_empty()) {
                list.iter_mut().chain([&mut own]).any(|run| run.take(&held));
            }
            if own.rows > 0 {
                added.retain(|held| !own.take(held));
                list.push(own);
            }
        }
        while !added.is_empty() {
            let mut run = Run::default();
            added.retain(|held| !run.take(held));
            list.push(run);
        }
        list.sort_by_key(|run| Reverse(run.rows));
        Self::counted(list)
    }

    pub fn segments(&self) -> impl Iterator<Item = &Arc<Held>> {
        self.list.iter().flat_map(|run| &run.segments)
    }

    /// Whether the column may be anything but null in some row.
    #[inline]
    pub fn uses(&self, position: u16) -> bool {
        self.used.get(usize::from(position)).is_some_and(|&used| used)
    }

    fn counted(list: Vec<Run>) -> Self {
        let (mut used, mut plain_bytes, mut dead_bytes) = (Vec::new(), 0, 0);
        for held in list.iter().flat_map(|run| &run.segments) {
            used.resize(used.len().max(held.segment.columns.len()), false);
            held.segment.packed().for_each(|(at, _)| used[usize::from(at)] = true);
            plain_bytes += held.plain_bytes();
            dead_bytes += held.dead_bytes;
        }
        Self { rows: list.iter().map(|run| run.rows).sum(), list, used, plain_bytes, dead_bytes }
    }
}

impl Run {
    /// How many segments lie wholly before a key, or before the first cells of one.
    #[inline]
    pub fn segments_before(&self, key: &[Cell<'_>]) -> usize {
        let rank = key[0].rank();
        let before = self.ends.partition_point(|&end| end < rank);
        if self.ends.get(before) != Some(&rank) {
            return before;
        }
        let is_before = |last: &[Owned]| last.iter().map(Owned::cell).take(key.len()).lt(key.iter().copied());
        self.segments.partition_point(|held| is_before(&held.fixed.last))
    }

    /// Where a segment would go, if it overlaps none of these.
    pub fn place_for(&self, held: &Held) -> Option<usize> {
        let at = self.segments.partition_point(|other| other.fixed.last < held.fixed.first);
        self.segments.get(at).is_none_or(|next| held.fixed.last < next.fixed.first).then_some(at)
    }

    fn take(&mut self, held: &Arc<Held>) -> bool {
        let Some(at) = self.place_for(held) else { return false };
        self.segments.insert(at, held.clone());
        self.ends.insert(at, held.fixed.last[0].cell().rank());
        self.rows += held.segment.len();
        true
    }
}
