//! Reading a snapshot's rows, a batch at a time.

use std::ops::Range;
use std::sync::Arc;

use wasmgrid_model::{CacheDef, Error, Result};
use wasmgrid_record::{Batch, Type};

use crate::cell::{Cell, width};
use crate::pick::{Filter, Picker, check_position};
use crate::segment::{NONE, RowId, Segment, Segments, offset_of};
use crate::snapshot::Layers;
use crate::table::Version;
use crate::{BATCH_BYTES, Rows};

/// A scan in progress. It holds its snapshot's rows, but no lock between calls.
pub struct Cursor {
    cache: Arc<CacheDef>,
    columns: Vec<u16>,
    filter: Filter,
    /// The table being read.
    version: Version,
    /// A draft, which hides some of that table's rows and is read after it.
    draft: Option<Version>,
    /// The next row to consider, if that is known yet; [`NONE`] at the end.
    next: Option<RowId>,
    /// Set if it goes family by family: the next key of the family that it is in, or [`NONE`].
    member: Option<RowId>,
    /// Rows chosen but not yet copied: a run within one segment, or a list.
    run: Range<RowId>,
    picked: Vec<RowId>,
    copied: usize,
}

impl Cursor {
    pub(crate) fn new(cache: &Arc<CacheDef>, layers: &Layers, columns: &[u16], rows: &Rows) -> Result<Self> {
        columns.iter().try_for_each(|&at| check_position(cache, at))?;
        let grouped = *rows == Rows::Grouped;
        if grouped && layers.draft.as_ref().is_some_and(|draft| draft.extent.live > 0) {
            return Err(Error::refused(format!(
                "`{}` cannot be read by affinity key once the job has put rows in it; read first, then write",
                cache.name
            )));
        }
        let member = (grouped && layers.base.table.read().scattered).then_some(NONE);
        Ok(Self { filter: Filter::new(cache, rows)?, member, ..Self::all(cache, layers, columns.to_vec()) })
    }

    pub(crate) fn all(cache: &Arc<CacheDef>, layers: &Layers, columns: Vec<u16>) -> Self {
        Self {
            cache: cache.clone(),
            columns,
            filter: Filter::default(),
            version: layers.base.clone(),
            draft: layers.draft.clone(),
            next: None,
            member: None,
            run: 0..0,
            picked: Vec::new(),
            copied: 0,
        }
    }

    /// The whole rows of one table that are alive at `version`, from the id `start` on.
    pub(crate) fn since(cache: &Arc<CacheDef>, version: &Version, start: RowId, columns: Vec<u16>) -> Self {
        Self { next: Some(start), ..Self::all(cache, &Layers { base: version.clone(), draft: None }, columns) }
    }

    /// A batch with no rows, of the types that [`Cursor::fill`] appends.
    pub fn batch(&self) -> Batch {
        Batch::new(self.columns.iter().map(|&at| self.cache.schema.column(at).ty))
    }

    /// Appends up to `rows_max` more rows to `out`, and up to about [`BATCH_BYTES`]. Returns whether there may be
    /// more. Panics unless `out` has the types of the scan's columns.
    pub fn fill(&mut self, out: &mut Batch, rows_max: usize) -> bool {
        assert_eq!(out.columns.len(), self.columns.len(), "a batch of other columns than the scan's");
        let (mut rows_left, bytes_max) = (rows_max, out.bytes() + BATCH_BYTES);
        while self.choose() {
            let bytes_left = bytes_max.saturating_sub(out.bytes());
            if rows_left == 0 || bytes_left < BATCH_BYTES / 2 {
                return true;
            }
            rows_left -= self.copy(out, rows_left, bytes_left);
        }
        false
    }

    /// The rest of the rows, in batches that are not empty.
    pub fn batches(mut self) -> impl Iterator<Item = Batch> + Send + 'static {
        std::iter::from_fn(move || {
            let mut batch = self.batch();
            self.fill(&mut batch, usize::MAX);
            (!batch.is_empty()).then_some(batch)
        })
    }

    /// How many rows are left, without copying them.
    pub fn count(mut self) -> u64 {
        let mut count = 0;
        while self.choose() {
            count += (self.run.len() + self.picked.len() - self.copied) as u64;
            (self.run, self.copied) = (0..0, self.picked.len());
        }
        count
    }

    /// See [`Snapshot::rows_examined`](crate::Snapshot::rows_examined).
    pub(crate) fn rows_examined(&self) -> u64 {
        let table = self.version.table.read();
        let in_segment = |segment: &Segment| match self.filter.search(segment) {
            Some((found, covered)) => found.len() + segment.len() - covered,
            None => segment.len(),
        };
        let rows = match &self.filter.affinity {
            Some(affinity) => table.members(&self.cache.schema, Cell::of(affinity, 0)) as usize,
            None => table.segments.list().iter().map(in_segment).sum(),
        };
        rows as u64 + self.draft.as_ref().map_or(0, |draft| u64::from(draft.extent.live))
    }

    /// Chooses more rows unless some wait to be copied. Returns false at the end.
    fn choose(&mut self) -> bool {
        while self.run.is_empty() && self.copied == self.picked.len() {
            if self.next == Some(NONE) {
                let Some(draft) = self.draft.take() else { return false };
                (self.version, self.next) = (draft, None);
            }
            self.picked.clear();
            self.copied = 0;
            let draft = self.draft.as_ref().filter(|draft| draft.extent.hidden > 0);
            let draft = draft.map(|draft| (draft.table.read(), draft.extent));
            let table = self.version.table.read();
            let picker = Picker { table: &table, extent: self.version.extent, filter: &self.filter };
            let (schema, from) = (&self.cache.schema, self.next.unwrap_or(0));
            self.next = Some(match (&self.filter.affinity, &mut self.member) {
                (Some(affinity), _) => {
                    let next = self.next.unwrap_or_else(|| table.first_member(schema, Cell::of(affinity, 0)));
                    picker.members(schema, next, &mut self.picked)
                }
                (None, Some(member)) => picker.families(schema, from, member, &mut self.picked),
                (None, None) => picker.in_order(from, &mut self.run, &mut self.picked, draft.is_none()),
            });
            if let Some((draft, extent)) = &draft {
                self.picked.retain(|&row| !draft.hides(row, *extent));
            }
        }
        true
    }

    /// Copies at least one of the chosen rows, and returns how many.
    fn copy(&mut self, out: &mut Batch, rows_max: usize, bytes_max: usize) -> usize {
        let table = self.version.table.read();
        let row_width: usize = out.columns.iter().map(|column| width(column.ty())).sum();
        let mut count =
            rows_max.min(bytes_max / row_width.max(1)).min(self.run.len() + self.picked.len() - self.copied);
        while count > 1 && count * row_width + self.data_bytes(&table.segments, count) > bytes_max {
            count = count * 3 / 4;
        }
        let targets = self.columns.iter().zip(&mut out.columns);
        if self.run.is_empty() {
            let rows = &self.picked[self.copied..][..count];
            targets.for_each(|(&at, out)| table.segments.gather(at, rows, out));
            self.copied += count;
            return count;
        }
        let (segment, start) = (table.segments.of(self.run.start), offset_of(self.run.start));
        for (&at, out) in targets {
            match segment.column(at) {
                Some(column) => out.extend_from(column, start..start + count),
                None => out.extend_nulls(count),
            }
        }
        self.run.start += count as RowId;
        count
    }

    /// The text and bytes in the next `count` chosen rows.
    fn data_bytes(&self, segments: &Segments, count: usize) -> usize {
        let in_column = |at: u16| {
            let from = |row: RowId, count: usize| {
                let offsets = offset_of(row)..offset_of(row) + count;
                segments.of(row).column(at).map_or(0, |column| column.data_bytes(offsets))
            };
            if self.run.is_empty() {
                self.picked[self.copied..][..count].iter().map(|&row| from(row, 1)).sum()
            } else {
                from(self.run.start, count)
            }
        };
        let varies = |at: &u16| matches!(self.cache.schema.column(*at).ty, Type::Text | Type::Bytes);
        self.columns.iter().copied().filter(varies).map(in_column).sum()
    }
}
