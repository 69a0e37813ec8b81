//! Scans whose rows the node picks.

use wasmgrid_record::cells;

use crate::fold::Folded;
#[cfg(target_family = "wasm")]
use crate::host::Host;
use crate::sums::Sums;
use crate::{AsValue, Batches, Cache, Decimal, Field, Record, Result, Scan, Shape};

/// The rows of a cache that pass some conditions.
#[must_use = "a filter reads nothing until it is scanned"]
pub struct Filtered<'a, T> {
    cache: Cache<'a, T>,
    conditions: Vec<Condition>,
}

/// A test of one column, made with [`col`].
#[derive(Clone, Debug)]
#[cfg_attr(not(target_family = "wasm"), allow(dead_code, reason = "natively only `testing` reads one"))]
pub struct Condition {
    pub(crate) column: String,
    /// As the WIT's `condition` numbers them.
    pub(crate) test: u32,
    pub(crate) values: Vec<u8>,
}

/// A column to be tested. A null passes only [`is_null`](Self::is_null), and values must fit the column exactly.
#[derive(Clone, Copy, Debug)]
pub struct Col<'a>(&'a str);

/// Begins a condition: `col("total").ge(500)`. The column need not be one of the record's.
pub fn col(name: &str) -> Col<'_> {
    Col(name)
}

impl<'a, T: Shape> Filtered<'a, T> {
    pub(crate) fn new(cache: Cache<'a, T>, condition: Condition) -> Self {
        Self { cache, conditions: vec![condition] }
    }

    /// Those that pass this as well. Conditions are tested in order, so put first the one that leaves the fewest rows.
    pub fn filter(mut self, condition: Condition) -> Self {
        self.conditions.push(condition);
        self
    }

    /// As [`Cache::scan`]. It fails if a condition does not fit its column.
    #[inline]
    pub fn scan(&self) -> Result<Scan<'a, T>> {
        self.batches().map(Scan::new)
    }

    /// As [`Cache::batches`].
    pub fn batches(&self) -> Result<Batches<'a>> {
        self.start(false)
    }

    fn start(&self, grouped: bool) -> Result<Batches<'a>> {
        let Self { cache, conditions } = self;
        Ok(cache.batches_from(cache.cx.host.scan_where(cache.handle, conditions, grouped)?))
    }
}

impl<'a, T: Record> Filtered<'a, T> {
    /// As [`Cache::fold_by_affinity`]. A key with no row that passes is left out.
    #[inline]
    pub fn fold_by_affinity<K: Field + PartialEq, A: Clone, F: FnMut(&mut A, T)>(
        &self,
        start: A,
        add: F,
    ) -> Result<impl Iterator<Item = (K, A)> + use<'a, T, K, A, F>> {
        Folded::new(|| self.start(true).map(Scan::new), start, add)
    }

    /// As [`Cache::sum_by_affinity`]. A key with no row that passes is left out.
    #[inline]
    pub fn sum_by_affinity<K: Field + PartialEq>(
        &self,
        column: &str,
    ) -> Result<impl Iterator<Item = (K, Decimal)> + use<'a, T, K>> {
        Sums::new::<T>(|| self.start(true), column)
    }
}

impl Col<'_> {
    /// The cell equals `value`.
    pub fn eq(self, value: impl AsValue) -> Condition {
        self.test(1, [value])
    }

    /// The cell differs from `value`.
    pub fn ne(self, value: impl AsValue) -> Condition {
        self.test(2, [value])
    }

    /// The cell equals one of `values`.
    pub fn is_in(self, values: impl IntoIterator<Item = impl AsValue>) -> Condition {
        self.test(1, values)
    }

    /// The cell equals none of `values`.
    pub fn is_not_in(self, values: impl IntoIterator<Item = impl AsValue>) -> Condition {
        self.test(2, values)
    }

    /// The cell is below `value`.
    pub fn lt(self, value: impl AsValue) -> Condition {
        self.test(3, [value])
    }

    /// The cell is at most `value`.
    pub fn le(self, value: impl AsValue) -> Condition {
        self.test(4, [value])
    }

    /// The cell is above `value`.
    pub fn gt(self, value: impl AsValue) -> Condition {
        self.test(5, [value])
    }

    /// The cell is at least `value`.
    pub fn ge(self, value: impl AsValue) -> Condition {
        self.test(6, [value])
    }

    /// The cell is null.
    pub fn is_null(self) -> Condition {
        self.test(7, None::<i64>)
    }

    /// The cell is not null.
    pub fn is_not_null(self) -> Condition {
        self.test(8, None::<i64>)
    }

    /// The cell begins with `text`.
    pub fn starts_with(self, text: &str) -> Condition {
        self.test(9, [text])
    }

    /// The cell ends with `text`.
    pub fn ends_with(self, text: &str) -> Condition {
        self.test(10, [text])
    }

    /// The cell has `text` in it.
    pub fn contains(self, text: &str) -> Condition {
        self.test(11, [text])
    }

    fn test(self, test: u32, given: impl IntoIterator<Item = impl AsValue>) -> Condition {
        let mut values = Vec::new();
        given.into_iter().for_each(|value| cells::push(&mut values, value.as_value()));
        Condition { column: self.0.to_owned(), test, values }
    }
}
