//! An open cache.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::{Bound, Deref, RangeBounds};

use wasmgrid_record::cells;

use crate::fold::Folded;
#[cfg(target_family = "wasm")]
use crate::host::Host;
use crate::host::{self, HostRef, Page};
use crate::lane::Lane;
use crate::row::Names;
use crate::sums::Sums;
use crate::{
    AsValue, Batches, Condition, Context, Decimal, Error, Field, Filtered, Key, Record, Result, Row, Scan, Shape,
    ValueRef,
};

/// A cache's rows in the job's scope, read as `T`.
pub struct Cache<'a, T> {
    pub(crate) cx: &'a Context,
    pub(crate) handle: u32,
    names: Names,
    /// Whether the cache is known to be placed as an `AffinityKey` expects.
    takes_affinity_keys: Cell<bool>,
    shape: PhantomData<fn() -> T>,
}

/// A [`Cache`] that can be written to as well. A write sets the columns that `T` names, and leaves the others.
pub struct CacheMut<'a, T>(pub(crate) Cache<'a, T>);

impl<'a, T: Shape> Cache<'a, T> {
    pub(crate) fn new(cx: &'a Context, handle: u32, names: Names) -> Self {
        Self { cx, handle, names, takes_affinity_keys: Cell::new(false), shape: PhantomData }
    }

    /// The row with this key. A key outside the scope is an error, not `None`.
    pub fn get(&self, key: impl Key) -> Result<Option<T>> {
        let row = self.call(Some(key), None, |host, key, _| host.get(self.handle, key))?;
        if row.is_empty() {
            return Ok(None);
        }
        T::from_cells(&self.names, cells::Reader::new(&row)).map(Some).map_err(Error::refused)
    }

    /// What [`get`](Self::get) gives for each key, in order. It leaves the sandbox once for many keys.
    pub fn get_all<K: Key>(&self, keys: impl IntoIterator<Item = K>) -> Result<Vec<Option<T>>> {
        const CALL_KEYS_MAX: usize = 1024;
        self.check_key_type::<K>()?;
        let (mut keys, mut rows) = (keys.into_iter().fuse(), Vec::new());
        let (mut packed, mut lengths) = (Vec::new(), Vec::new());
        loop {
            for key in keys.by_ref().take(CALL_KEYS_MAX - lengths.len()) {
                let start = packed.len();
                pack_key(&key, &mut packed);
                lengths.push((packed.len() - start) as u32);
            }
            if lengths.is_empty() {
                return Ok(rows);
            }
            let (found, page) = self.cx.host.get_many(self.handle, &packed, &lengths)?;
            packed.drain(..lengths.drain(..found.len()).sum::<u32>() as usize);
            let (lanes, mut row) = (Lane::all(page.columns, T::FIELDS), 0);
            for found in found {
                rows.push(
                    found.then(|| T::from_columns(&self.names, &lanes, row)).transpose().map_err(Error::refused)?,
                );
                row += usize::from(found);
            }
        }
    }

    /// Every row in the scope, in no order. It does not see writes made after it began.
    ///
    /// A value that does not fit its field, such as a null in one that is no `Option`, stops the job.
    #[inline]
    pub fn scan(&self) -> Scan<'a, T> {
        Scan::new(self.batches())
    }

    /// The rows of [`scan`](Self::scan) as whole columns, some thousands at a time, for tight loops.
    pub fn batches(&self) -> Batches<'a> {
        self.batches_from(self.cx.host.scan(self.handle).unwrap_or_else(|error| self.cx.fail(error)))
    }

    /// The rows that pass a test. The node applies it, so the others never enter the sandbox.
    pub fn filter(&self, condition: Condition) -> Filtered<'a, T> {
        Filtered::new(Self::new(self.cx, self.handle, self.names.clone()), condition)
    }

    /// The rows whose `column` equals `value`. An index on the column makes this fast.
    pub fn find(&self, column: &str, value: impl AsValue) -> Result<Scan<'a, T>> {
        self.range(column, value.as_value()..=value.as_value())
    }

    /// The rows whose `column` lies in `range`, in no order. An index on the column makes this fast.
    /// The column need not be one of `T`'s, and a null is in no range.
    pub fn range<V: AsValue>(&self, column: &str, range: impl RangeBounds<V>) -> Result<Scan<'a, T>> {
        let pack = |bound: Bound<&V>| {
            let mut packed = Vec::new();
            if let Bound::Included(value) | Bound::Excluded(value) = bound {
                cells::push(&mut packed, value.as_value());
            }
            packed
        };
        let (low, high) = (range.start_bound(), range.end_bound());
        let first = self.cx.host.lookup(self.handle, column, &pack(low), &pack(high), host::exclusive(low, high))?;
        Ok(Scan::new(self.batches_from(first)))
    }

    /// How many rows are in the scope. It reads none of them.
    pub fn len(&self) -> u64 {
        self.cx.host.count(self.handle).unwrap_or_else(|error| self.cx.fail(error))
    }

    /// Whether no row is in the scope.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(crate) fn batches_from(&self, first: Page) -> Batches<'a> {
        Batches::new(self.cx, self.names.clone(), first)
    }

    /// Packs a key and a row for a host function.
    #[inline]
    fn call<K: Key, R>(
        &self,
        key: Option<K>,
        row: Option<&T>,
        function: impl FnOnce(&HostRef, &[u8], &[u8]) -> Result<R>,
    ) -> Result<R> {
        self.check_key_type::<K>()?;
        let mut packed = self.cx.scratch.take();
        packed.clear();
        if let Some(key) = key {
            pack_key(&key, &mut packed);
        }
        let key_bytes = packed.len();
        if let Some(row) = row {
            row.pack(&self.names, &mut packed)?;
        }
        let result = function(&self.cx.host, &packed[..key_bytes], &packed[key_bytes..]);
        self.cx.scratch.set(packed);
        result
    }

    #[inline]
    fn check_key_type<K: Key>(&self) -> Result<()> {
        K::AFFINITY_PART
            .filter(|_| !self.takes_affinity_keys.get())
            .map_or(Ok(()), |part| self.check_affinity_part(part))
    }

    /// The host sees only a key's values, so it cannot tell that these would be taken the wrong way round.
    fn check_affinity_part(&self, part: usize) -> Result<()> {
        let columns = self.cx.host.describe(self.handle)?;
        if let Some(other) = columns.iter().find(|column| column.affinity_part.is_some_and(|at| at != part)) {
            return Err(Error::refused(format!(
                "the cache is placed by `{}`, not by an `AffinityKey`'s second value; give the key's values in order",
                other.name
            )));
        }
        self.takes_affinity_keys.set(true);
        Ok(())
    }
}

impl<'a, T: Record + Shape> Cache<'a, T> {
    /// Folds the rows of each affinity key into one value, and yields each key with its value, in no order.
    ///
    /// The node hands over a key's rows together, so this needs no map, and no memory that grows with the keys.
    /// `T` must have an `#[affinity]` field.
    #[inline]
    pub fn fold_by_affinity<K: Field + PartialEq, A: Clone>(
        &self,
        start: A,
        add: impl FnMut(&mut A, T),
    ) -> Result<impl Iterator<Item = (K, A)>> {
        Folded::new(|| self.grouped().map(Scan::new), start, add)
    }

    /// Yields each affinity key with its exact sum of a column, in no order. It is faster than a fold that adds.
    ///
    /// `T` must have an `#[affinity]` field, and an integer or `Decimal` field for the column. If that is an `Option`,
    /// a null adds nothing.
    #[inline]
    pub fn sum_by_affinity<K: Field + PartialEq>(
        &self,
        column: &str,
    ) -> Result<impl Iterator<Item = (K, Decimal)> + use<'a, T, K>> {
        Sums::new::<T>(|| self.grouped(), column)
    }

    fn grouped(&self) -> Result<Batches<'a>> {
        Ok(self.batches_from(self.cx.host.scan_grouped(self.handle)?))
    }
}

impl<T: Shape> CacheMut<'_, T> {
    /// Writes a row whose fields include the key. Its other columns keep their values, or are null in a new row.
    pub fn put(&self, row: &T) -> Result<()> {
        self.call(None::<ValueRef>, Some(row), |host, key, row| host.put(self.handle, key, row))
    }

    /// As [`put`](Self::put), for a row whose fields do not include the key.
    pub fn put_at(&self, key: impl Key, row: &T) -> Result<()> {
        self.call(Some(key), Some(row), |host, key, row| host.put(self.handle, key, row))
    }

    /// As [`put`](Self::put), but it fails with [`AlreadyExists`](crate::ErrorKind::AlreadyExists) if the key exists.
    pub fn insert(&self, row: &T) -> Result<()> {
        self.call(None::<ValueRef>, Some(row), |host, key, row| host.insert(self.handle, key, row))
    }

    /// As [`insert`](Self::insert), for a row whose fields do not include the key.
    pub fn insert_at(&self, key: impl Key, row: &T) -> Result<()> {
        self.call(Some(key), Some(row), |host, key, row| host.insert(self.handle, key, row))
    }

    /// Removes the row with this key, and tells whether there was one.
    pub fn delete(&self, key: impl Key) -> Result<bool> {
        self.call(Some(key), None, |host, key, _| host.delete(self.handle, key))
    }
}

impl CacheMut<'_, Row> {
    /// A row of the open columns, all null, to fill in and write.
    pub fn new_row(&self) -> Row {
        Row::blank(&self.names)
    }
}

impl<'a, T> Deref for CacheMut<'a, T> {
    type Target = Cache<'a, T>;

    fn deref(&self) -> &Cache<'a, T> {
        &self.0
    }
}

#[inline]
fn pack_key(key: &impl Key, packed: &mut Vec<u8>) {
    (0..key.parts()).for_each(|at| cells::push(packed, key.part(at)));
}
