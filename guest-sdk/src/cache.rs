//! An open cache.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::{Bound, Deref, RangeBounds};

use wasmgrid_record::{ValueError, cells};

#[cfg(target_family = "wasm")]
use crate::host::Host;
use crate::host::{self, HostRef};
use crate::row::Names;
use crate::{AsValue, Batches, Context, Error, Field, Key, Record, Result, Row, Scan, Shape, ValueRef};

/// A cache's rows in the job's scope, read as `T`.
pub struct Cache<'a, T> {
    cx: &'a Context,
    handle: u32,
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

    /// Every row in the scope, in no order. It does not see writes made after it began.
    ///
    /// A value that does not fit its field, such as a null in one that is no `Option`, stops the job.
    #[inline]
    pub fn scan(&self) -> Scan<'a, T> {
        Scan::new(self.batches())
    }

    /// The rows of [`scan`](Self::scan) as whole columns, some thousands at a time, for tight loops.
    pub fn batches(&self) -> Batches<'a> {
        let first = self.cx.host.scan(self.handle).unwrap_or_else(|error| self.cx.fail(error));
        Batches::new(self.cx, self.names.clone(), first)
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
        Ok(Scan::new(Batches::new(self.cx, self.names.clone(), first)))
    }

    /// How many rows are in the scope. It reads none of them.
    pub fn len(&self) -> u64 {
        self.cx.host.count(self.handle).unwrap_or_else(|error| self.cx.fail(error))
    }

    /// Whether no row is in the scope.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Packs a key and a row for a host function.
    #[inline]
    fn call<K: Key, R>(
        &self,
        key: Option<K>,
        row: Option<&T>,
        function: impl FnOnce(&HostRef, &[u8], &[u8]) -> Result<R>,
    ) -> Result<R> {
        if let Some(part) = K::AFFINITY_PART.filter(|_| !self.takes_affinity_keys.get()) {
            self.check_affinity_part(part)?;
        }
        let mut packed = self.cx.scratch.take();
        packed.clear();
        if let Some(key) = key {
            (0..key.parts()).for_each(|at| cells::push(&mut packed, key.part(at)));
        }
        let key_bytes = packed.len();
        if let Some(row) = row {
            row.pack(&self.names, &mut packed)?;
        }
        let result = function(&self.cx.host, &packed[..key_bytes], &packed[key_bytes..]);
        self.cx.scratch.set(packed);
        result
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
    /// `T` must have an `#[affinity]` field. A job that writes must call this before it puts rows in the cache.
    #[inline]
    pub fn fold_by_affinity<K: Field + PartialEq, A: Clone>(
        &self,
        start: A,
        mut add: impl FnMut(&mut A, T),
    ) -> Result<impl Iterator<Item = (K, A)>> {
        if const { affinity_field::<T>() } == <T as Record>::FIELDS.len() {
            return Err(Error::refused("to fold by affinity key, mark the record's field for it #[affinity]"));
        }
        let (cx, first) = (self.cx, self.cx.host.scan_grouped(self.handle)?);
        let key_of = move |row: &T| {
            // As a constant, it spares each row a jump by field.
            let at = const { affinity_field::<T>() };
            let misread = || ValueError::misread::<K>(<T as Record>::FIELDS[at].name, row.value(at));
            K::from_value(row.value(at)).unwrap_or_else(|| cx.fail(misread()))
        };
        let mut rows = Scan::<T>::new(Batches::new(cx, self.names.clone(), first));
        let mut open = None::<(K, A)>;
        Ok(std::iter::from_fn(move || {
            for row in rows.by_ref() {
                let key = key_of(&row);
                if let Some((_, total)) = open.as_mut().filter(|(current, _)| *current == key) {
                    add(total, row);
                    continue;
                }
                let mut total = start.clone();
                add(&mut total, row);
                if let Some(done) = open.replace((key, total)) {
                    return Some(done);
                }
            }
            open.take()
        }))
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

/// The place of the record's `#[affinity]` field, or the number of its fields if it has none.
const fn affinity_field<T: Record>() -> usize {
    let mut at = 0;
    while at < T::FIELDS.len() && !T::FIELDS[at].affinity {
        at += 1;
    }
    at
}
