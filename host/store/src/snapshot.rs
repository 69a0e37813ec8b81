//! A partition as it was at one moment.

use std::borrow::Cow;
use std::sync::Arc;

use wasmgrid_model::{CacheDef, CacheId, Change, Error, Memory, Reservation, Result};
use wasmgrid_record::Column;

use crate::cell::Cell;
use crate::encoding::Effort;
use crate::expiry::Times;
use crate::layers::Layers;
use crate::sealed::Held;
use crate::upkeep::Gathered;
use crate::{Condition, Cursor, Rows, SEGMENT_BYTES, Segment};

/// All caches of a partition at one moment. It holds whatever is written, compacted or dropped afterwards.
#[derive(Clone)]
pub struct Snapshot(pub(crate) Arc<View>, pub(crate) Times);

#[derive(Clone)]
pub(crate) struct View {
    /// In order of id.
    pub caches: Vec<Arc<CacheDef>>,
    /// The same, as upkeep [sees](crate::expiry::indexed) them.
    pub upkept: Arc<[Arc<CacheDef>]>,
    /// The rows of each.
    pub layers: Vec<Layers>,
    pub budget: Arc<Budget>,
}

/// What a partition's rows count against.
pub(crate) struct Budget {
    pub memory: Memory,
    /// The same, with a tally of the large cells, which belong to no one page or segment.
    pub large: Memory,
}

impl Snapshot {
    /// The group's caches at that moment, parents before their children.
    pub fn caches(&self) -> &[Arc<CacheDef>] {
        &self.0.caches
    }

    /// One of those caches.
    pub fn cache(&self, cache: CacheId) -> Result<&Arc<CacheDef>> {
        Ok(self.open_stored(cache)?.0)
    }

    /// How many rows a cache has; 0 if it is not there.
    pub fn len(&self, cache: CacheId) -> u64 {
        self.0.position(cache).map_or(0, |at| self.0.layers[at].len_at(&self.0.caches[at], self.time()))
    }

    /// Starts reading these columns of some rows.
    pub fn scan(&self, cache: CacheId, columns: &[u16], rows: Rows) -> Result<Cursor> {
        self.scan_where(cache, columns, rows, &[])
    }

    /// The same, for only those that meet all the conditions, which are tried in the order given.
    pub fn scan_where(&self, cache: CacheId, columns: &[u16], rows: Rows, conditions: &[Condition]) -> Result<Cursor> {
        let (cache, layers) = self.open(cache)?;
        if let (Some(_), Rows::Affinity(key) | Rows::Range { affinity: Some(key), .. }) = (&layers.recency, &rows)
            && let Ok(key) = Cell::from_value(cache.schema.affinity_column().ty, key.as_ref())
        {
            if cache.schema.key.len() == 1 { layers.note_read(&[key]) } else { layers.note_family_read(key) }
        }
        Cursor::new(cache, &layers, columns, &rows, conditions)
    }

    /// About how many rows a scan of `rows` would look at, to be weighed against [`Snapshot::len`].
    /// It is small for a narrow range of a column whose index is built.
    pub fn rows_examined(&self, cache: CacheId, rows: Rows) -> Result<u64> {
        Ok(self.scan(cache, &[], rows)?.rows_examined())
    }

    /// The positions in `values` of those that no row of the cache has as its affinity key. Nulls are passed over.
    pub fn lacking(&self, cache: CacheId, values: &Column) -> Result<Vec<u32>> {
        let (cache, layers) = self.open(cache)?;
        if values.ty() != cache.schema.affinity_column().ty {
            return Err(Error::refused(format!("`{}` is not placed by a {} column", cache.name, values.ty())));
        }
        Ok(layers.lacking(&cache.schema, values))
    }

    /// All rows of a cache. The sealed ones come as they are, and then the others, which are sealed on the way.
    pub fn segments(&self, cache: CacheId) -> Result<impl Iterator<Item = Segment> + Send + 'static + use<>> {
        let (cache, layers) = self.open(cache).map(|(cache, layers)| (cache.clone(), Arc::new(layers.into_owned())))?;
        let pages = |level: usize| (0..layers.tables[level].pages()).map(move |page| (level, page));
        let pages: Vec<(usize, usize)> = (0..layers.tables.len()).flat_map(pages).collect();
        let (held, above): (Vec<_>, _) = (layers.runs().segments().cloned().collect(), layers.clone());
        let sealed =
            held.into_iter().map(move |held| Segment { dead: above.read().dead_in(&held), ..held.segment.clone() });
        let others = pages.into_iter().flat_map(move |(level, page)| {
            let mut gathered = Gathered::new(&cache.schema, &layers);
            gathered.add_page(&layers, level, page);
            gathered.seal(&cache.schema, SEGMENT_BYTES, Effort::Hasty)
        });
        Ok(sealed.filter(|segment| !segment.is_empty()).chain(others))
    }

    /// The [`segments`](Self::segments) of every cache, parents first, to make another copy from. Those that are largely
    /// dead are encoded again.
    pub fn all_segments(&self) -> impl Iterator<Item = (CacheId, Segment)> + Send + 'static + use<> {
        let snapshot = self.clone();
        (0..self.caches().len()).flat_map(move |at| {
            let cache = snapshot.caches()[at].id;
            let lean =
                |segment: Segment| if segment.dead() * 3 > segment.len() { segment.without_dead() } else { segment };
            snapshot.segments(cache).into_iter().flatten().map(move |segment| (cache, lean(segment)))
        })
    }

    /// These columns of all rows of a cache, for a reader elsewhere: the segments that have no dead row, as they are, and
    /// a scan of the rest. Nothing is encoded, and no row that was deleted or replaced is given away.
    pub fn parts(&self, cache: CacheId, columns: &[u16]) -> Result<(Vec<Segment>, Cursor)> {
        let (cache, layers) = self.open(cache)?;
        let (reader, mut whole) = (layers.read(), Vec::new());
        let keep = |held: &Arc<Held>| {
            let is_whole = reader.dead_in(held).is_none();
            whole.extend(is_whole.then(|| held.segment.project(columns)));
            (!is_whole).then(|| held.clone())
        };
        let rest = Layers { sealed: Some(Arc::new(layers.runs().rebuilt(keep, Vec::new()))), ..Layers::clone(&layers) };
        drop(reader);
        Ok((whole, Cursor::new(cache, &rest, columns, &Rows::All, &[])?))
    }

    /// As [`Partition::check`](crate::Partition::check), against these rows.
    pub fn check(&self, changes: &[Change]) -> Result<u64> {
        crate::check::check(self.clone(), changes)
    }

    /// The partition as it would be with these changes, which must have passed [`Change::check`]. Those to caches
    /// that it does not have are skipped, and none builds on a row that has expired.
    pub fn overlaid(&self, changes: &[Change]) -> Self {
        let mut view = View::clone(&self.0);
        view.layers.iter_mut().for_each(|layers| layers.open = false);
        let removals: Vec<Change> = changes.iter().filter_map(|change| self.in_the_way(change)).collect();
        for change in removals.iter().chain(changes).filter(|change| !change.is_void()) {
            let Some(at) = view.position(change.cache) else { continue };
            view.layers[at].note_expiries(&view.caches[at], change);
            view.layers[at].change(&view.caches[at].schema, change, &view.budget);
        }
        Self(Arc::new(view), self.1)
    }

    /// A cache, and its rows without those that have expired.
    #[inline]
    pub(crate) fn open(&self, cache: CacheId) -> Result<(&Arc<CacheDef>, Cow<'_, Layers>)> {
        self.open_stored(cache).map(|(cache, layers)| (cache, layers.judged(cache, self.time())))
    }

    #[inline]
    pub(crate) fn open_stored(&self, cache: CacheId) -> Result<(&Arc<CacheDef>, &Layers)> {
        let at = self.0.position(cache).ok_or_else(|| {
            Error::not_found("the cache was dropped, or was created after this read began; open it again")
        })?;
        Ok((&self.0.caches[at], &self.0.layers[at]))
    }
}

impl View {
    #[inline]
    pub fn position(&self, cache: CacheId) -> Option<usize> {
        self.caches.binary_search_by_key(&cache, |cache| cache.id).ok()
    }
}

impl Budget {
    /// Counts memory that is taken already.
    pub fn take(&self, bytes: usize) -> Reservation {
        let mut reservation = self.memory.reservation();
        reservation.set(bytes as u64);
        reservation
    }

    /// The decoded size of a new segment. A small node makes small ones, so that it has room to rewrite one.
    pub fn segment_bytes(&self) -> usize {
        (self.memory.max() / 64).clamp(64 << 10, SEGMENT_BYTES as u64) as usize
    }
}
