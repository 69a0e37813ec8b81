//! The rows that a scan reads from one run or one table, chosen some at a time.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use wasmgrid_model::{CacheDef, Schema};
use wasmgrid_record::Column;

use super::filter::{Candidates, Filter};
use super::test::{Check, keep_passed, list_passed};
use crate::layers::{Layers, Reader};
use crate::part::{NONE, PART_ROWS_MAX, Part, RowId, offset_of, page_of, row_id};
use crate::picks::Picks;
use crate::sealed::{Dead, Held, sorted_rows};

/// How many rows are tested at a time, and so before a table's lock is released.
const WINDOW_ROWS: usize = 8192;
/// For fewer rows than this, each is looked up among the hidden ones.
const BITMAP_ROWS_MIN: usize = 128;

/// What a scan reads.
pub(super) struct Scope {
    pub cache: Arc<CacheDef>,
    pub layers: Layers,
    pub filter: Filter,
    /// How many rows were looked at.
    pub examined: AtomicU64,
}

pub(super) struct Stream {
    source: Source,
    /// Rows chosen but not yet read: a run within one page or segment, or else a list.
    run: Range<RowId>,
    picked: Vec<RowId>,
    taken: usize,
    flags: Vec<bool>,
}

enum Source {
    Run {
        number: usize,
        /// The segment that it is in, and those to come.
        current: usize,
        later: Range<usize>,
        /// The rows of that segment that are yet to be tested, and which are dead.
        rest: Range<usize>,
        dead: Option<Arc<Dead>>,
    },
    /// `next` is the next row to consider, or the next key of the wanted family, once that is known.
    Table { level: usize, next: Option<RowId> },
}

impl Scope {
    pub fn schema(&self) -> &Schema {
        &self.cache.schema
    }

    fn examine(&self, rows: usize) {
        self.examined.store(self.examined.load(Relaxed) + rows as u64, Relaxed);
    }

    /// How many streams it has: the runs, and then the tables.
    pub fn streams(&self) -> usize {
        self.layers.runs().list.len() + self.layers.tables.len()
    }
}

impl Stream {
    pub fn new(scope: &Scope, number: usize) -> Self {
        let runs = &scope.layers.runs().list;
        let source = match runs.get(number) {
            Some(run) => {
                let later = scope.filter.segments(scope.schema(), run);
                Source::Run { number, current: 0, later, rest: 0..0, dead: None }
            }
            None => Source::Table { level: number - runs.len(), next: None },
        };
        Self { source, run: 0..0, picked: Vec::new(), taken: 0, flags: Vec::new() }
    }

    /// The same rows in the order of their affinity keys, as a run's are anyway.
    pub fn sorted(mut self, scope: &Scope) -> Self {
        if matches!(self.source, Source::Run { .. }) {
            return self;
        }
        let (mut rows, mut keys) = (Vec::new(), Column::new(scope.schema().affinity_column().ty));
        while self.choose(scope) {
            self.read(scope, scope.schema().affinity, self.len(), &mut keys);
            rows.extend(self.run.clone().chain(self.picked.iter().copied()));
            self.skip(self.len());
        }
        self.picked = sorted_rows(&[&keys]).into_iter().map(|at| rows[at as usize]).collect();
        self.taken = 0;
        self
    }

    /// How many chosen rows wait to be read.
    #[inline]
    pub fn len(&self) -> usize {
        self.run.len() + self.picked.len() - self.taken
    }

    /// Chooses more rows unless some wait. Returns false at the end.
    pub fn choose(&mut self, scope: &Scope) -> bool {
        while self.len() == 0 {
            self.picked.clear();
            self.taken = 0;
            let more = match self.source {
                Source::Run { .. } => self.choose_sealed(scope),
                Source::Table { .. } => self.choose_written(scope),
            };
            if !more {
                return false;
            }
        }
        true
    }

    /// Passes over some of the chosen rows.
    pub fn skip(&mut self, count: usize) {
        if self.run.is_empty() { self.taken += count } else { self.run.start += count as RowId }
    }

    /// Appends one column of the next `count` chosen rows.
    pub fn read(&self, scope: &Scope, position: u16, count: usize, out: &mut Column) {
        self.for_each_piece(scope, count, |part, picks| part.read(position, &picks, out));
    }

    /// The segment of the next `count` chosen rows, and where they lie in it, if they are sealed.
    pub fn sealed<'a>(&'a self, scope: &'a Scope, count: usize) -> Option<(&'a Held, Picks<'a>)> {
        let Source::Run { number, current, .. } = self.source else { return None };
        let picks =
            if self.run.is_empty() { Picks::list(&self.picked[self.taken..][..count]) } else { self.next_run(count) };
        Some((&scope.layers.runs().list[number].segments[current], picks))
    }

    /// Calls `visit` with each stretch of the next `count` chosen rows that lies in one part.
    #[inline]
    pub fn for_each_piece(&self, scope: &Scope, count: usize, mut visit: impl FnMut(Part<'_>, Picks<'_>)) {
        let Source::Table { level, .. } = self.source else {
            return self.sealed(scope, count).into_iter().for_each(|(held, picks)| visit(Part::Sealed(held), picks));
        };
        let pages = &scope.layers.tables[level].table.read().pages;
        if self.run.is_empty() {
            pages.for_each_piece(&self.picked[self.taken..][..count], visit);
        } else {
            visit(Part::Page(pages.of(self.run.start)), self.next_run(count));
        }
    }

    fn next_run(&self, count: usize) -> Picks<'static> {
        Picks::Run(offset_of(self.run.start)..offset_of(self.run.start) + count)
    }

    /// Chooses among some rows, perhaps none of them. Returns false at the end.
    fn choose_sealed(&mut self, scope: &Scope) -> bool {
        let Source::Run { number, current, later, rest, dead } = &mut self.source else { return false };
        let (segments, checks) = (&scope.layers.runs().list[*number].segments, &scope.filter.checks[..]);
        if Range::is_empty(rest) {
            let Some(next) = later.next() else { return false };
            let (held, reader) = (&*segments[next], scope.layers.read());
            *current = next;
            match scope.filter.candidates(scope.schema(), held) {
                Candidates::Run(rows) if rows.len() >= BITMAP_ROWS_MIN => (*rest, *dead) = (rows, reader.dead_in(held)),
                Candidates::Run(rows) if rows.clone().all(|row| reader.is_alive(held, row)) => {
                    (*rest, *dead) = (rows, None)
                }
                Candidates::Run(rows) => self.picked.extend(rows.start as u32..rows.end as u32),
                Candidates::Indexed(rows) => self.picked.extend(rows.iter().map(|&row| u32::from(row))),
            }
            if Range::is_empty(rest) {
                scope.examine(self.picked.len());
                self.picked.retain(|&row| reader.is_alive(held, row as usize));
                self.picked.sort_unstable();
                drop(reader);
                self.refine(checks, Part::Sealed(held), 0);
                return true;
            }
        }
        let part = Part::Sealed(&segments[*current]);
        let whole = checks.is_empty() && dead.is_none();
        let window =
            rest.start..if whole { rest.end } else { rest.end.min((rest.start / WINDOW_ROWS + 1) * WINDOW_ROWS) };
        rest.start = window.end;
        scope.examine(window.len());
        let dead = dead.clone().filter(|dead| dead.any_near(window.clone()));
        match (&dead, checks) {
            (Some(dead), []) => dead.list_alive(window, 0, &mut self.picked),
            _ => self.test_run(checks, part, window, 0, dead.as_deref()),
        }
        true
    }

    fn choose_written(&mut self, scope: &Scope) -> bool {
        let Source::Table { level, next } = &mut self.source else { return false };
        if *next == Some(NONE) || scope.layers.tables[*level].extent.live == 0 {
            return false;
        }
        let (level, reader, checks) = (*level, scope.layers.read(), &scope.filter.checks[..]);
        let (table, extent) = reader.table(level);
        if let Some(affinity) = &scope.filter.affinity {
            let from = next.unwrap_or_else(|| table.first_member(scope.schema(), affinity.cell()));
            *next = Some(members(&reader, level, scope.schema(), from, &mut self.picked));
            scope.examine(self.picked.len());
            for check in checks {
                self.flags.clear();
                let test =
                    |part: Part<'_>, picks: Picks<'_>| check.test(part.column(check.position), &picks, &mut self.flags);
                table.pages.for_each_piece(&self.picked, test);
                keep_passed(&self.flags, &mut self.picked);
            }
            return true;
        }
        let from = next.unwrap_or(0);
        let (page, base) = (table.pages.of(from), row_id(page_of(from), 0));
        let end = page.len().min(PART_ROWS_MAX.min((extent.end - base) as usize));
        let window = offset_of(from)..end.min(offset_of(from) + WINDOW_ROWS);
        let after = if window.end == end { row_id(page_of(from) + 1, 0) } else { base + window.end as RowId };
        *next = Some(if after >= extent.end { NONE } else { after });
        reader.list_alive(level, page_of(from), window.clone(), &mut self.picked);
        scope.examine(self.picked.len());
        if self.picked.len() == window.len() {
            self.picked.clear();
            self.test_run(checks, Part::Page(page), window, base, None);
        } else {
            self.refine(checks, Part::Page(page), base);
        }
        true
    }

    /// Chooses those of some rows that pass and are not dead, as a run for as long as that is all of them.
    fn test_run(&mut self, checks: &[Check], part: Part<'_>, rows: Range<usize>, base: RowId, dead: Option<&Dead>) {
        for (done, check) in checks.iter().enumerate() {
            self.flags.clear();
            check.test(part.column(check.position), &Picks::Run(rows.clone()), &mut self.flags);
            if dead.is_some() || !self.flags.iter().fold(true, |all, &flag| all & flag) {
                list_passed(&self.flags, base + rows.start as RowId, &mut self.picked);
                dead.inspect(|dead| self.picked.retain(|&row| !dead.has(offset_of(row))));
                return self.refine(&checks[done + 1..], part, base);
            }
        }
        self.run = base + rows.start as RowId..base + rows.end as RowId;
    }

    /// Keeps those of the listed rows that pass.
    fn refine(&mut self, checks: &[Check], part: Part<'_>, base: RowId) {
        for check in checks {
            if self.picked.is_empty() {
                return;
            }
            self.flags.clear();
            check.test(part.column(check.position), &Picks::List { rows: &self.picked, base }, &mut self.flags);
            keep_passed(&self.flags, &mut self.picked);
        }
    }
}

/// Picks among the keys of a family from `next` on, and returns where to go on.
fn members(reader: &Reader<'_>, level: usize, schema: &Schema, mut next: RowId, picked: &mut Vec<RowId>) -> RowId {
    let (table, extent) = reader.table(level);
    for _ in 0..WINDOW_ROWS {
        if next == NONE {
            break;
        }
        picked
            .extend(table.next_member(schema, &mut next, extent).filter(|&row| !reader.hides(table.pages.place(row))));
    }
    // The chain runs from new to old, and memory is read faster forwards.
    picked.reverse();
    next
}
