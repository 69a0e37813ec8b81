//! One step of upkeep: some live rows are sealed anew, and then take the place of their sources.

use std::sync::Arc;

use wasmgrid_model::Schema;

use super::plan::Step;
use crate::Segment;
use crate::cell::{Key, Owned};
use crate::cells::Cells;
use crate::encoding::Effort;
use crate::layers::{Layers, Reader};
use crate::part::{Part, row_id};
use crate::picks::Picks;
use crate::sealed::{Dead, Held, Runs, seal};
use crate::snapshot::Budget;

/// New segments, and the moment at which their rows were alive.
pub(super) struct Rewrite<'a> {
    step: &'a Step,
    before: Layers,
    made: Vec<Arc<Held>>,
}

/// Rows from several pages and segments, decoded, in the columns that are in use.
pub(crate) struct Gathered {
    positions: Vec<u16>,
    columns: Vec<Cells>,
}

impl<'a> Rewrite<'a> {
    /// Does the work, during which writes go on. If the step seals, the only table of `before` is closed to them.
    pub fn new(schema: &Schema, before: Layers, step: &'a Step, budget: &Budget) -> Self {
        let mut gathered = Gathered::new(schema, &before);
        for (held, rows) in &step.takes {
            let alive = before.read().dead_in(held).map(|dead| dead.alive(0..*rows));
            gathered.add(Part::Sealed(held), &alive.as_deref().map_or(Picks::Run(0..*rows), Picks::list));
        }
        if step.seals {
            (0..before.tables[0].pages()).for_each(|page| gathered.add_page(&before, 0, page));
        }
        let hold = |segment| Arc::new(Held::new(schema, segment, budget).with_indexes(schema, budget));
        let made = gathered.seal(schema, budget.segment_bytes(), step.effort).into_iter().map(hold).collect();
        Self { step, before, made }
    }

    /// Puts the new segments in the place of their sources, in layers that may have been written since.
    pub fn install(&self, schema: &Schema, layers: &mut Layers, budget: &Budget) {
        if layers.truncations != self.before.truncations {
            return;
        }
        let made = self.without_late_deaths(schema, &layers.read(), budget);
        let sealed = self.step.seals.then(|| layers.tables.remove(0));
        // What the sealed table hid is now marked in the segments themselves.
        let over = Reader::new(Runs::NONE, sealed.as_slice());
        let change = |held: &Arc<Held>| {
            let taken = self.step.takes.iter().find(|(taken, _)| taken.id == held.id).map_or(0, |(_, rows)| *rows);
            let mut dying = over.hidden_in(Part::Sealed(held)).peekable();
            if taken == held.segment.rows {
                return None;
            } else if taken == 0 && dying.peek().is_none() {
                return Some(held.clone());
            }
            let mut dead = held.dead();
            dying.chain(0..taken).for_each(|row| dead.add(row));
            Some(Arc::new(held.with_dead(dead, budget)))
        };
        let runs = layers.runs().rebuilt(change, made);
        layers.sealed = (!runs.list.is_empty()).then(|| Arc::new(runs));
    }

    /// The new segments, in which the rows that were replaced or deleted meanwhile are dead.
    fn without_late_deaths(&self, schema: &Schema, now: &Reader<'_>, budget: &Budget) -> Vec<Arc<Held>> {
        let mut dead: Vec<Option<Dead>> = vec![None; self.made.len()];
        let mut kill = |key: Key<'_>| {
            let at = self.made.partition_point(|held| held.fixed.last.iter().map(Owned::cell).lt(key.iter().copied()));
            if let Some(row) = self.made.get(at).and_then(|held| held.find(schema, &key, &[])) {
                dead[at].get_or_insert_with(|| self.made[at].dead()).add(row);
            }
        };
        // Writes go to one table, so only the highest can have hidden anything since.
        let is_closed = self.step.seals && now.tables.len() == 1;
        if let Some((table, _)) = now.tables.first().filter(|_| !is_closed) {
            let known =
                self.before.tables.last().filter(|_| !self.step.seals).map_or(0, |version| version.extent.hidden);
            let late = |id| table.hidden_in(id, known).1.iter().map(|&row| usize::from(row));
            for (held, _) in &self.step.takes {
                late(held.id).for_each(|row| kill(held.key(schema, row).iter().map(Owned::cell).collect()));
            }
            if let Some((closed, _)) = now.tables.get(1) {
                for (number, page) in closed.pages.list().iter().enumerate() {
                    late(page.id).for_each(|row| kill(closed.pages.key(schema, row_id(number, row)).collect()));
                }
            }
        }
        let finish = |(held, dead): (&Arc<Held>, Option<Dead>)| match dead {
            Some(dead) => Arc::new(held.with_dead(dead, budget)),
            None => held.clone(),
        };
        self.made.iter().zip(dead).map(finish).collect()
    }
}

impl Gathered {
    pub fn new(schema: &Schema, layers: &Layers) -> Self {
        let reader = layers.read();
        let mut positions = schema.stored();
        positions.retain(|at| reader.uses(*at) || schema.key.contains(at));
        Self { columns: positions.iter().map(|&at| Cells::new(schema.column(at).ty)).collect(), positions }
    }

    /// Adds the live rows of one page of a table. It holds the table's lock for a column at a time.
    pub fn add_page(&mut self, layers: &Layers, level: usize, page: usize) {
        let (table, mut rows) = (&layers.tables[level].table, Vec::new());
        let offsets = 0..table.read().pages.list()[page].len();
        layers.read().list_alive(level, page, offsets, &mut rows);
        let picks = match rows.last() {
            Some(&last) if last + 1 == row_id(page, rows.len()) => Picks::Run(0..rows.len()),
            _ => Picks::List { rows: &rows, base: row_id(page, 0) },
        };
        for (&at, out) in self.positions.iter().zip(&mut self.columns) {
            out.extend(Part::Page(&table.read().pages.list()[page]).column(at), &picks);
        }
    }

    pub fn seal(self, schema: &Schema, bytes_max: usize, effort: Effort) -> Vec<Segment> {
        seal(schema, &self.positions, &self.columns, bytes_max, effort)
    }

    fn add(&mut self, part: Part<'_>, picks: &Picks<'_>) {
        self.positions.iter().zip(&mut self.columns).for_each(|(&at, out)| out.extend(part.column(at), picks));
    }
}
