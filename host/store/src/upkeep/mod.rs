//! Sealing, merging and index builds, done beside the writes a step at a time.

mod plan;
mod rewrite;

use std::sync::Arc;

use wasmgrid_model::{CacheDef, CacheId};

use self::plan::{Goal, Planner, Step};
pub(crate) use self::rewrite::Gathered;
use self::rewrite::Rewrite;
use crate::Partition;
use crate::layers::Layers;
use crate::sealed::Held;
use crate::snapshot::Budget;

/// A rewrite may pass the memory budget by the budget over this, since nothing else frees a full node.
const OVERDRAFT_SHARE: u64 = 5;

impl Partition {
    /// Whether [`Partition::upkeep`] has work to do.
    pub fn needs_upkeep(&self) -> bool {
        self.has_work(Goal::KeepUp)
    }

    /// Whether [`Partition::settle`] has work to do.
    pub fn needs_settling(&self) -> bool {
        self.has_work(Goal::Settle)
    }

    /// Does [`Partition::compact`], and brings ordered indexes up to date.
    pub fn upkeep(&self) {
        self.compact();
        self.build_indexes();
    }

    /// Does what cannot wait for writes to pause, as far as there is memory for: it seals a mutable part that has
    /// grown, merges runs of like size, and drops dead rows once they are many. Says whether it did anything.
    ///
    /// It holds reads and writes back only while it puts a few new segments in place.
    pub fn compact(&self) -> bool {
        self.work(Goal::KeepUp)
    }

    /// For when writes have paused. Brings each cache to one run without dead rows, which is its smallest and fastest
    /// state, unless only a small share of its rows is out of place. It gives up on a cache that is written meanwhile.
    pub fn settle(&self) {
        self.work(Goal::Settle);
        self.build_indexes();
    }

    fn has_work(&self, goal: Goal) -> bool {
        let view = self.view.lock();
        view.upkept.iter().zip(&view.layers).any(|(cache, layers)| {
            let schema = &cache.schema;
            Planner::new(schema, layers, &view.budget, goal).next(true, &mut None).is_some()
                || layers.runs().segments().any(|held| !held.has_indexes(schema))
        })
    }

    fn work(&self, goal: Goal) -> bool {
        let _alone = self.upkeeping.lock();
        self.ids().into_iter().filter(|&id| self.work_on(id, goal)).count() > 0
    }

    fn ids(&self) -> Vec<CacheId> {
        self.view.lock().caches.iter().map(|cache| cache.id).collect()
    }

    fn current(&self, id: CacheId) -> Option<(Arc<CacheDef>, Layers, Arc<Budget>)> {
        let view = self.view.lock();
        view.position(id).map(|at| (view.upkept[at].clone(), view.layers[at].clone(), view.budget.clone()))
    }

    /// Says whether it took any step. Their number is bounded, since writes may keep making work.
    fn work_on(&self, id: CacheId, goal: Goal) -> bool {
        let (mut steps, mut most, mut merging, mut written) = (0, 0, None, None);
        while steps <= most {
            let Some((cache, layers, budget)) = self.current(id) else { break };
            let open = layers.tables.last().filter(|_| layers.open).map(|version| version.extent);
            if steps == 0 {
                (most, written) = (16 + 4 * layers.runs().segments().count(), open);
            } else if goal == Goal::Settle && open.is_some() && open != written {
                break;
            }
            let step = Planner::new(&cache.schema, &layers, &budget, goal).next(steps == 0, &mut merging);
            let truncations = layers.truncations;
            drop(layers);
            if step.and_then(|step| self.take_step(id, truncations, &step, &budget)).is_none() {
                break;
            }
            steps += 1;
        }
        steps > 0
    }

    /// Gives up if there is no memory for it, or if the cache is dropped or emptied meanwhile.
    fn take_step(&self, id: CacheId, truncations: u64, step: &Step, budget: &Budget) -> Option<()> {
        let memory = &budget.memory;
        let ceiling = memory.max().saturating_add(memory.max() / OVERDRAFT_SHARE);
        // A node is past the ceiling only if it was started with too small a budget, and then must still shrink.
        if ceiling.checked_sub(memory.used()).is_some_and(|spare| spare < step.bytes as u64) {
            return None;
        }
        let working = budget.take(step.bytes);
        let (cache, before) = self.change(id, |cache, layers| {
            (layers.truncations == truncations).then(|| {
                // Later writes start another table, so this one no longer changes.
                layers.open &= !step.seals;
                (cache.clone(), layers.clone())
            })
        })??;
        let rewrite = Rewrite::new(&cache.schema, before, step, budget);
        drop(working);
        // What it replaces is freed with `rewrite`, after the lock is released.
        self.change(id, |cache, layers| rewrite.install(&cache.schema, layers, budget))
    }

    fn build_indexes(&self) {
        let _alone = self.upkeeping.lock();
        for (cache, layers, budget) in self.ids().into_iter().filter_map(|id| self.current(id)) {
            for held in layers.runs().segments().filter(|held| !held.has_indexes(&cache.schema)) {
                let indexed = Arc::new(held.with_indexes(&cache.schema, &budget));
                let swap = |other: &Arc<Held>| Some(if other.id == held.id { &indexed } else { other }.clone());
                self.change(cache.id, |_, now| now.sealed = Some(Arc::new(now.runs().rebuilt(swap, Vec::new()))));
            }
        }
    }

    pub(crate) fn change<T>(&self, id: CacheId, change: impl FnOnce(&Arc<CacheDef>, &mut Layers) -> T) -> Option<T> {
        let mut view = self.view.lock();
        let (at, view) = (view.position(id)?, Arc::make_mut(&mut view));
        Some(change(&view.upkept[at], &mut view.layers[at]))
    }
}
