//! One cache's rows at one moment: its sealed runs, and the tables that lie over them.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::RwLockReadGuard;
use smallvec::SmallVec;
use wasmgrid_model::Schema;
use wasmgrid_record::Column;

use crate::cell::Cell;
use crate::expiry::{Cutoff, Soonest};
use crate::mutable::{Extent, Table, Version};
use crate::part::{NONE, Part, Place, RowId, offset_of, row_id};
use crate::recency::Recency;
use crate::sealed::{Dead, Held, Runs, ascend};

/// A key is alive in at most one place, since a table hides each row beneath it that it replaces or deletes.
#[derive(Clone, Default)]
pub(crate) struct Layers {
    pub sealed: Option<Arc<Runs>>,
    /// The lowest first: one that is being sealed, the partition's own, and those of overlays and drafts.
    pub tables: SmallVec<[Version; 2]>,
    /// Whether writes go to the last table. Otherwise the next write starts another.
    pub open: bool,
    pub len: u64,
    /// How often it has been emptied. Upkeep that began before that must not bring rows back.
    pub truncations: u64,
    pub soonest: Soonest,
    /// Set only in a reader's own clone, whose `len` still counts the rows that it hides.
    pub cutoff: Option<Cutoff>,
    /// For a cache that evicts.
    pub recency: Option<Arc<Recency>>,
}

/// [`Layers`] with their tables locked. Whoever locks several tables starts with the highest.
pub(crate) struct Reader<'a> {
    pub runs: &'a Runs,
    /// The highest first.
    pub tables: SmallVec<[(RwLockReadGuard<'a, Table>, Extent); 2]>,
    cutoff: Option<Cutoff>,
}

/// How large a cache is. Rows are counted at their decoded size.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sizes {
    pub written_bytes: usize,
    pub dead_bytes: usize,
}

impl Layers {
    #[inline]
    pub fn runs(&self) -> &Runs {
        self.sealed.as_deref().unwrap_or(Runs::NONE)
    }

    #[inline]
    pub fn read(&self) -> Reader<'_> {
        let mut reader = Reader::new(self.runs(), &self.tables);
        reader.cutoff = self.cutoff;
        reader
    }

    /// Its memory, without the large cells.
    pub fn heap_bytes(&self) -> u64 {
        let tables = self.tables.iter().map(|version| version.table.read().heap_bytes());
        self.runs().segments().map(|held| held.heap_bytes()).chain(tables).sum()
    }

    /// About what its live rows take, with their large cells.
    pub fn live_bytes(&self) -> u64 {
        let tables = self.tables.iter().map(|version| version.table.read().pages.large_bytes);
        let large: usize = self.runs().segments().map(|held| held.fixed.large_bytes).chain(tables).sum();
        let Sizes { written_bytes, dead_bytes } = self.read().sizes();
        let share = written_bytes.saturating_sub(dead_bytes) as f64 / written_bytes.max(1) as f64;
        ((self.heap_bytes() + large as u64) as f64 * share) as u64
    }

    /// See [`Snapshot::lacking`](crate::Snapshot::lacking).
    pub fn lacking(&self, schema: &Schema, values: &Column) -> Vec<u32> {
        const ROWS_PER_LOCK: usize = 8192;
        let (mut lacking, mut last) = (Vec::new(), None);
        let is_sorted = values.len() > 1 && !values.has_nulls() && ascend(&[values], false);
        let sealed = is_sorted.then(|| self.read().sealed_matches(schema, &[values])).flatten().unwrap_or_default();
        let is_open = |&row: &usize| sealed.get(row) != Some(&true) && !values.is_null(row);
        for start in (0..values.len()).step_by(ROWS_PER_LOCK) {
            let reader = self.read();
            for row in (start..values.len().min(start + ROWS_PER_LOCK)).filter(is_open) {
                // A parent's children tend to come together.
                let value = Cell::of(values, row);
                let found = match last {
                    Some((before, found)) if before == value => found,
                    _ => last.insert((value, reader.has_member(schema, value))).1,
                };
                if !found {
                    lacking.push(row as u32);
                }
            }
        }
        lacking
    }
}

impl<'a> Reader<'a> {
    #[inline]
    pub fn new(runs: &'a Runs, versions: &'a [Version]) -> Self {
        let mut tables = SmallVec::new();
        versions.iter().rev().for_each(|version| tables.push((version.table.read(), version.extent)));
        Self { runs, tables, cutoff: None }
    }

    pub fn is_empty(&self) -> bool {
        self.runs.list.is_empty() && self.tables.is_empty()
    }

    /// Whether the column may be anything but null in some row.
    #[inline]
    pub fn uses(&self, position: u16) -> bool {
        self.runs.uses(position) || self.tables.iter().any(|(table, _)| table.pages.uses(position))
    }

    pub fn sizes(&self) -> Sizes {
        let mut sizes = Sizes { written_bytes: self.runs.plain_bytes, dead_bytes: self.runs.dead_bytes };
        for (table, _) in &self.tables {
            sizes.written_bytes += table.pages.written_bytes;
            sizes.dead_bytes += table.pages.dead_bytes + table.hidden_bytes;
        }
        sizes
    }

    /// The live row with this key.
    #[inline]
    pub fn find(&self, schema: &Schema, key: &[Cell<'_>]) -> Option<Place<'_>> {
        self.find_where(schema, key, &[], |_| true)
    }

    /// The same, under one more table, which says whether it `sees` a row. The `wanted` columns are about to be read.
    #[inline]
    pub fn find_where(
        &self,
        schema: &Schema,
        key: &[Cell<'_>],
        wanted: &[u16],
        mut sees: impl FnMut(Place<'_>) -> bool,
    ) -> Option<Place<'_>> {
        for (table, extent) in &self.tables {
            if let Some(place) = table.find(schema, key, *extent).map(|row| table.pages.place(row))
                && !self.hides(place)
                && sees(place)
            {
                return Some(place);
            }
        }
        for run in &self.runs.list {
            if let Some(held) = run.segments.get(run.segments_before(key))
                && let Some(offset) = held.find(schema, key, wanted).filter(|&row| self.is_alive(held, row))
                && sees(Place { part: Part::Sealed(held), offset })
            {
                return Some(Place { part: Part::Sealed(held), offset });
            }
        }
        None
    }

    #[inline]
    pub fn hides(&self, place: Place<'_>) -> bool {
        self.tables.iter().any(|(table, extent)| table.hides(place, *extent))
            || self.cutoff.is_some_and(|cutoff| cutoff.hides(place))
    }

    #[inline]
    pub fn is_alive(&self, held: &Held, offset: usize) -> bool {
        !held.segment.is_dead(offset) && !self.hides(Place { part: Part::Sealed(held), offset })
    }

    /// The rows of a part that the tables hide, in no order.
    pub fn hidden_in(&self, part: Part<'_>) -> impl Iterator<Item = usize> {
        let id = part.id();
        self.tables.iter().flat_map(move |(table, extent)| table.hidden_in(id, extent.hidden).0).map(|&row| row.into())
    }

    /// The rows of a segment that are dead, hidden or expired, if there are any.
    pub fn dead_in(&self, held: &Held) -> Option<Arc<Dead>> {
        let expired = self.cutoff.map(|cutoff| cutoff.hidden_in(held)).unwrap_or_default();
        let mut hidden = self.hidden_in(Part::Sealed(held)).chain(expired.into_iter().map(usize::from)).peekable();
        if hidden.peek().is_none() {
            return held.segment.dead.clone();
        }
        let mut dead = held.dead();
        hidden.for_each(|row| dead.add(row));
        Some(Arc::new(dead))
    }

    /// The table that is this far from the lowest.
    #[inline]
    pub fn table(&self, level: usize) -> (&Table, Extent) {
        let (table, extent) = &self.tables[self.tables.len() - 1 - level];
        (table, *extent)
    }

    /// Appends the live ones among some rows of one page of a table.
    pub fn list_alive(&self, level: usize, page: usize, offsets: Range<usize>, out: &mut Vec<RowId>) {
        let ((table, extent), first) = (self.table(level), out.len());
        let rows = row_id(page, offsets.start)..row_id(page, offsets.end).min(extent.end);
        let (page, marked) = (&table.pages.list()[page], offsets.start..offsets.start + rows.len());
        let stamps = page.died.among(marked);
        out.extend(rows.clone().zip(stamps).filter(|&(_, &died)| died >= extent.deaths).map(|(row, _)| row));
        out.extend(rows.skip(stamps.len()));
        if self.cutoff.is_some() || self.hidden_in(Part::Page(page)).next().is_some() {
            let is_seen = |&row: &RowId| !self.hides(Place { part: Part::Page(page), offset: offset_of(row) });
            let seen: Vec<RowId> = out.drain(first..).filter(is_seen).collect();
            out.extend(seen);
        }
    }

    /// Whether a live row has this affinity key.
    #[inline]
    fn has_member(&self, schema: &Schema, affinity: Cell<'_>) -> bool {
        if schema.key.len() == 1 {
            return self.find(schema, &[affinity]).is_some();
        }
        let in_runs = self.runs.list.iter().any(|run| {
            let later = run.segments[run.segments_before(&[affinity])..].iter();
            let mut holders = later.take_while(|held| held.fixed.first[0].cell() <= affinity);
            holders.any(|held| held.family(schema, affinity).any(|row| self.is_alive(held, row)))
        });
        in_runs || (0..self.tables.len()).any(|depth| self.table_has_member(depth, schema, affinity))
    }

    fn table_has_member(&self, depth: usize, schema: &Schema, affinity: Cell<'_>) -> bool {
        let (table, extent) = &self.tables[depth];
        let hidden: u32 = self.tables[..depth].iter().map(|(_, above)| above.hidden).sum();
        // Today's count settles it, unless what was appended, killed or hidden could account for all of it.
        let (members, now) = (table.members(schema, affinity), table.extent);
        if self.cutoff.is_none() && members > hidden.saturating_add(now.end - extent.end) {
            return true;
        }
        if members == 0 && now.deletes == extent.deletes {
            return false;
        }
        let mut at = table.first_member(schema, affinity);
        while at != NONE {
            if table.next_member(schema, &mut at, *extent).is_some_and(|row| !self.hides(table.pages.place(row))) {
                return true;
            }
        }
        false
    }
}
