//! Which rows to rewrite next.

use std::sync::Arc;

use wasmgrid_model::Schema;

use crate::cell::{Key, Owned};
use crate::encoding::Effort;
use crate::layers::{Layers, Sizes};
use crate::part::PART_ROWS_MAX;
use crate::sealed::{Held, Run, Runs};
use crate::snapshot::Budget;

/// Less dead data than this is not worth a rewrite.
const DEAD_BYTES_MIN: usize = 8 << 10;
/// Dead rows are dropped once one byte in this many is dead.
const DEAD_SHARE: usize = 3;
/// The same, on a node that is nearly full, where deletes must free room soon.
const DEAD_SHARE_WHEN_FULL: usize = 32;
/// A cache has settled once fewer than one row in this many is dead, unsealed or outside its largest run.
const SETTLED_SHARE: usize = 256;
/// Fewer rows than this are smaller and faster unsealed.
const SEALED_ROWS_MIN: usize = 64;
/// An ordered index covers only sealed rows, so a cache with one is sealed when it has this many others,
const UNINDEXED_ROWS_MAX: usize = 4096;
/// or when they are one in this many.
const UNINDEXED_SHARE: usize = 16;
/// On a node that is short of memory, a table of this size is sealed.
const TABLE_BYTES_WHEN_SHORT: usize = 64 << 10;
/// A run or a segment of fewer rows is always worth merging with another.
const SMALL_ROWS: usize = 2048;
/// Runs are merged into a larger one once they have this many times its rows, so each row is rewritten once each
/// time that its cache triples.
const MERGE_RATIO: usize = 2;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Goal {
    KeepUp,
    Settle,
}

/// Rows to be sealed anew, together.
pub(super) struct Step {
    /// Whether the mutable part is among them.
    pub seals: bool,
    /// Segments, each with how many of its first rows are taken.
    pub takes: Vec<(Arc<Held>, usize)>,
    pub effort: Effort,
    /// About the memory that it needs meanwhile.
    pub bytes: usize,
}

pub(super) struct Planner<'a> {
    schema: &'a Schema,
    layers: &'a Layers,
    runs: &'a Runs,
    budget: &'a Budget,
    settles: bool,
    sizes: Sizes,
}

impl<'a> Planner<'a> {
    pub fn new(schema: &'a Schema, layers: &'a Layers, budget: &'a Budget, goal: Goal) -> Self {
        Self {
            schema,
            layers,
            runs: layers.runs(),
            budget,
            settles: goal == Goal::Settle,
            sizes: layers.read().sizes(),
        }
    }

    /// The next step, if any is due. `merging` remembers the run into which the smaller ones are being merged. Unless
    /// it is the `first`, only a mutable part that is full is sealed, so that writes do not keep the rest waiting.
    pub fn next(&self, first: bool, merging: &mut Option<usize>) -> Option<Step> {
        if let Some(step) = self.seal(first) {
            return Some(step);
        }
        *merging = merging.filter(|target| target + 1 < self.runs.list.len()).or_else(|| self.merge_target());
        let takes = merging.map(|target| self.merge(target)).or_else(|| self.clean()).or_else(|| self.coalesce())?;
        Some(self.step(None, takes))
    }

    fn seal(&self, first: bool) -> Option<Step> {
        let version = self.layers.tables.last()?;
        let (table, extent) = (version.table.read(), version.extent);
        let (live, changed) = (extent.live as usize, (extent.live.max(extent.hidden) + extent.deaths) as usize);
        let memory = &self.budget.memory;
        let is_short = memory.room_for_writes() < memory.max() / 8;
        let is_full =
            table.heap_bytes() as usize >= if is_short { TABLE_BYTES_WHEN_SHORT } else { self.budget.segment_bytes() };
        let wastes = self.is_wasteful() && (table.pages.dead_bytes + table.hidden_bytes) * 4 >= self.sizes.dead_bytes;
        let unindexed_max = (self.runs.rows / UNINDEXED_SHARE).clamp(SEALED_ROWS_MIN, UNINDEXED_ROWS_MAX);
        let lacks_index = live > unindexed_max && self.schema.indexes.iter().any(|&at| table.pages.uses(at));
        let unsettled = self.settles && changed >= SEALED_ROWS_MIN && changed * SETTLED_SHARE >= self.runs.rows;
        let has_dropped = self.has_dropped(|at| table.pages.uses(at));
        if !(is_full || first && (wastes || has_dropped || lacks_index || unsettled || self.layers.len == 0)) {
            return None;
        }
        // The smallest runs come along where they would soon be merged with it anyway.
        let small_bytes =
            (table.pages.written_bytes - table.pages.large_bytes) * live / (live + extent.deaths as usize).max(1);
        let (mut takes, mut rows, mut bytes) = (Vec::new(), changed, small_bytes);
        for run in self.runs.list.iter().rev() {
            bytes += run.segments.iter().map(|held| held.fixed.small_bytes).sum::<usize>();
            let rows_max = match () {
                () if self.settles => rows * SETTLED_SHARE,
                () if wastes => rows * 4,
                () => rows / 2,
            };
            if run.rows > rows_max.max(SMALL_ROWS) || bytes > 3 * self.budget.segment_bytes() {
                break;
            }
            rows += run.rows;
            takes.extend(run.segments.iter().map(whole));
        }
        Some(self.step(Some(small_bytes), takes))
    }

    /// The largest run into which those after it are due to be merged.
    fn merge_target(&self) -> Option<usize> {
        let mut after = self.runs.rows;
        let last = self.runs.list.len().checked_sub(1)?;
        self.runs.list[..last].iter().position(|run| {
            after -= run.rows;
            after >= MERGE_RATIO * run.rows
                || run.rows < SMALL_ROWS
                || self.settles && after * SETTLED_SHARE >= run.rows
        })
    }

    /// The first rows of the runs after `target`, with the segment of it among whose rows they belong.
    fn merge(&self, target: usize) -> Vec<(Arc<Held>, usize)> {
        let (into, others) = (&self.runs.list[target].segments, &self.runs.list[target + 1..]);
        let key_after = |run: &Run, bytes| self.key_after(run, bytes);
        let low = others.iter().filter_map(|run| key_after(run, 0)).min().expect("a run has a live row");
        let at = into.partition_point(|held| held.fixed.first <= low).saturating_sub(1);
        let share = (2 * self.budget.segment_bytes()).div_ceil(others.len());
        let next = into.get(at + 1).map(|held| held.fixed.first.clone());
        let high = others.iter().filter_map(|run| key_after(run, share)).chain(next).min();
        let high: Option<Key<'_>> = high.as_ref().map(|key| key.iter().map(Owned::cell).collect());
        let take = |held: &Arc<Held>| {
            let rows = high.as_ref().map_or(held.segment.rows, |high| held.rows_before(self.schema, high));
            (rows > 0).then(|| (held.clone(), rows))
        };
        let taken = others.iter().flat_map(|run| run.segments.iter().map_while(take));
        Some(&into[at]).filter(|held| low <= held.fixed.last).map(whole).into_iter().chain(taken).collect()
    }

    /// The key that lies about this many bytes after a run's first live row, and at least one row if they are any.
    fn key_after(&self, run: &Run, mut bytes: usize) -> Option<Box<[Owned]>> {
        for held in &run.segments {
            let (segment, row_bytes) = (&held.segment, held.fixed.small_bytes.div_ceil(held.segment.rows));
            let first = (0..segment.rows).find(|&row| !segment.is_dead(row))?;
            let row = first + bytes.div_ceil(row_bytes);
            if row < segment.rows {
                return Some(held.key(self.schema, row));
            }
            bytes = bytes.saturating_sub((segment.rows - first) * row_bytes);
        }
        None
    }

    /// A segment that is worth rewriting by itself.
    fn clean(&self) -> Option<Vec<(Arc<Held>, usize)>> {
        let held = if self.has_dropped(|at| self.runs.uses(at)) {
            self.runs.segments().find(|held| self.has_dropped(|at| held.segment.column(at).is_some()))?
        } else if self.is_wasteful() && self.runs.dead_bytes * 2 > self.sizes.dead_bytes {
            self.runs.segments().max_by_key(|held| held.dead_bytes * 1024 / held.plain_bytes())?
        } else {
            let is_loose = |held: &&Arc<Held>| {
                held.dead_bytes * SETTLED_SHARE >= held.plain_bytes()
                    || held.segment.packed().any(|(_, packed)| packed.is_hasty())
            };
            self.settles.then(|| self.runs.segments().find(is_loose))??
        };
        Some(vec![whole(held)])
    }

    /// Two neighbours of like size that would fill no more than one segment.
    fn coalesce(&self) -> Option<Vec<(Arc<Held>, usize)>> {
        let is_due = |pair: &&[Arc<Held>]| {
            let (a, b) = (pair[0].segment.len(), pair[1].segment.len());
            let bytes: usize = pair.iter().map(|held| held.plain_bytes() - held.dead_bytes).sum();
            let fits = a + b <= PART_ROWS_MAX / 2 && bytes <= self.budget.segment_bytes() / 2;
            fits && a.max(b) <= (4 * a.min(b)).max(SMALL_ROWS)
        };
        let pair = self.runs.list.iter().flat_map(|run| run.segments.windows(2)).find(is_due)?;
        Some(pair.iter().map(whole).collect())
    }

    /// Whether some rows still hold cells of a column that was dropped.
    fn has_dropped(&self, uses: impl Fn(u16) -> bool) -> bool {
        (0..).zip(&self.schema.columns).any(|(at, column)| column.is_dropped() && uses(at))
    }

    fn is_wasteful(&self) -> bool {
        let (Sizes { written_bytes, dead_bytes }, memory) = (self.sizes, &self.budget.memory);
        let is_dead = |share| dead_bytes * share >= written_bytes;
        let nearly_full = || memory.room_for_writes() < memory.max() / 16;
        dead_bytes >= DEAD_BYTES_MIN && (is_dead(DEAD_SHARE) || is_dead(DEAD_SHARE_WHEN_FULL) && nearly_full())
    }

    fn step(&self, table_bytes: Option<usize>, takes: Vec<(Arc<Held>, usize)>) -> Step {
        let taken = |(held, rows): &(Arc<Held>, usize)| {
            held.fixed.small_bytes * held.segment.len().min(*rows) / held.segment.rows
        };
        // The rows decoded, and then encoded. A table that has outgrown its limit must be sealed all the same.
        let bytes =
            2 * (table_bytes.unwrap_or(0).min(self.budget.segment_bytes()) + takes.iter().map(taken).sum::<usize>());
        let memory = &self.budget.memory;
        let thorough = self.settles || memory.room_for_writes() < memory.max() / 8;
        Step { seals: table_bytes.is_some(), takes, effort: if thorough { Effort::Full } else { Effort::Hasty }, bytes }
    }
}

fn whole(held: &Arc<Held>) -> (Arc<Held>, usize) {
    (held.clone(), held.segment.rows)
}
