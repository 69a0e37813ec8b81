//! A scan in progress.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use wasmgrid_model::{CacheDef, Result};
use wasmgrid_record::{Batch, Column, Type};

use super::filter::{Candidates, Filter, check_position};
use super::stream::{Scope, Stream};
use super::weave::Weave;
use super::{Condition, Rows};
use crate::BATCH_BYTES;
use crate::cell::width;
use crate::layers::Layers;
use crate::part::Part;
use crate::picks::Picks;

/// A scan in progress. It holds its snapshot's rows, but no lock between calls.
pub struct Cursor {
    pub(super) scope: Scope,
    pub(super) columns: Vec<u16>,
    pub(super) feed: Feed,
    /// The streams that it has yet to begin.
    later: Range<usize>,
    grouped: bool,
    #[cfg(feature = "arrow")]
    pub(super) dictionaries: super::arrays::Dictionaries,
}

/// Where the next rows come from.
pub(super) enum Feed {
    Nothing,
    Stream(Stream),
    Weave(Weave),
}

impl Cursor {
    pub(crate) fn new(
        cache: &Arc<CacheDef>,
        layers: &Layers,
        columns: &[u16],
        rows: &Rows,
        conditions: &[Condition],
    ) -> Result<Self> {
        columns.iter().try_for_each(|&at| check_position(cache, at))?;
        let filter = Filter::new(cache, rows, conditions)?;
        let mut cursor = Self::all(cache, layers, columns.to_vec());
        (cursor.scope.filter, cursor.grouped) = (filter, *rows == Rows::Grouped);
        Ok(cursor)
    }

    pub(crate) fn all(cache: &Arc<CacheDef>, layers: &Layers, columns: Vec<u16>) -> Self {
        let scope =
            Scope { cache: cache.clone(), layers: layers.clone(), filter: Filter::default(), examined: 0.into() };
        Self {
            later: 0..scope.streams(),
            scope,
            columns,
            feed: Feed::Nothing,
            grouped: false,
            #[cfg(feature = "arrow")]
            dictionaries: Default::default(),
        }
    }

    /// A batch with no rows, of the types that [`Cursor::fill`] appends.
    pub fn batch(&self) -> Batch {
        Batch::new(self.types())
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
            let count = self.fit(rows_left, bytes_left);
            self.read(count, &mut out.columns);
            self.skip(count);
            rows_left -= count;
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
        self.grouped = false;
        while self.choose() {
            count += self.len() as u64;
            self.skip(self.len());
        }
        count
    }

    /// How many rows it has looked at so far, whether or not they met its conditions. Those that an index or a
    /// segment's least and greatest values let it pass over do not count.
    pub fn examined(&self) -> u64 {
        self.scope.examined.load(Relaxed)
    }

    /// See [`Snapshot::rows_examined`](crate::Snapshot::rows_examined).
    pub(crate) fn rows_examined(&self) -> u64 {
        let (Scope { layers, filter, .. }, schema) = (&self.scope, self.scope.schema());
        let segments =
            layers.runs().list.iter().flat_map(|run| filter.segments(schema, run).map(|at| &run.segments[at]));
        let sealed = segments.map(|held| match filter.candidates(schema, held) {
            Candidates::Run(rows) => rows.len() as u64,
            Candidates::Indexed(rows) => rows.len() as u64,
        });
        let written = layers.tables.iter().map(|version| match &filter.affinity {
            Some(affinity) => version.table.read().members(schema, affinity.cell()),
            None => version.extent.live,
        });
        sealed.chain(written.map(u64::from)).sum()
    }

    pub(super) fn types(&self) -> impl Iterator<Item = Type> {
        self.columns.iter().map(|&at| self.scope.schema().column(at).ty)
    }

    /// Chooses more rows unless some wait to be read. Returns false at the end.
    pub(super) fn choose(&mut self) -> bool {
        let scope = &self.scope;
        loop {
            let chose = match &mut self.feed {
                Feed::Nothing => false,
                Feed::Stream(stream) => stream.choose(scope),
                Feed::Weave(weave) => weave.choose(scope),
            };
            if chose || self.later.is_empty() {
                return chose;
            }
            if !self.grouped {
                self.feed = Feed::Stream(Stream::new(scope, self.later.start));
                self.later.start += 1;
                continue;
            }
            let mut streams: Vec<Stream> = self.later.by_ref().map(|at| Stream::new(scope, at).sorted(scope)).collect();
            streams.retain_mut(|stream| stream.choose(scope));
            self.feed = match streams.len() {
                0 | 1 => streams.pop().map_or(Feed::Nothing, Feed::Stream),
                _ => Feed::Weave(Weave::new(scope, streams)),
            };
        }
    }

    /// How many of the chosen rows to read next: at least one.
    pub(super) fn fit(&self, rows_max: usize, bytes_max: usize) -> usize {
        let row_width: usize = self.types().map(width).sum();
        let mut count = rows_max.min(bytes_max / row_width.max(1)).min(self.len()).max(1);
        while count > 1 && self.types().any(|ty| matches!(ty, Type::Text | Type::Bytes)) {
            let mut bytes = count * row_width;
            self.for_each_piece(count, |part, picks| {
                bytes += self.columns.iter().map(|&at| part.data_bytes(at, &picks)).sum::<usize>();
            });
            if bytes <= bytes_max {
                break;
            }
            count = ((count as f64 * bytes_max as f64 / bytes as f64 * 0.95) as usize).max(1);
        }
        count
    }

    /// Appends the next `count` chosen rows.
    pub(super) fn read(&self, count: usize, out: &mut [Column]) {
        if let Feed::Weave(weave) = &self.feed {
            return weave.read(&self.scope, &self.columns, count, out);
        }
        self.for_each_piece(count, |part, picks| {
            self.columns.iter().zip(&mut *out).for_each(|(&at, out)| part.read(at, &picks, out));
        });
    }

    pub(super) fn skip(&mut self, count: usize) {
        match &mut self.feed {
            Feed::Nothing => {}
            Feed::Stream(stream) => stream.skip(count),
            Feed::Weave(weave) => weave.skip(count),
        }
    }

    fn len(&self) -> usize {
        match &self.feed {
            Feed::Nothing => 0,
            Feed::Stream(stream) => stream.len(),
            Feed::Weave(weave) => weave.len(),
        }
    }

    fn for_each_piece(&self, count: usize, visit: impl FnMut(Part<'_>, Picks<'_>)) {
        match &self.feed {
            Feed::Nothing => {}
            Feed::Stream(stream) => stream.for_each_piece(&self.scope, count, visit),
            Feed::Weave(weave) => weave.for_each_piece(&self.scope, count, visit),
        }
    }
}
