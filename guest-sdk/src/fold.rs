//! Folding the rows of each affinity key, which a grouped scan gives one after another.

use wasmgrid_record::ValueError;

use crate::{Context, Error, Field, Record, Result, Scan};

/// An iterator over affinity keys, each with the value of its rows.
pub(crate) struct Folded<'a, T, K, A, F> {
    rows: Scan<'a, T>,
    start: A,
    add: F,
    /// The key of the last row that was read, and its value so far.
    open: Option<(K, A)>,
}

impl<'a, T: Record, K: Field + PartialEq, A: Clone, F: FnMut(&mut A, T)> Folded<'a, T, K, A, F> {
    #[inline]
    pub fn new(scan_grouped: impl FnOnce() -> Result<Scan<'a, T>>, start: A, add: F) -> Result<Self> {
        affinity_position::<T>()?;
        Ok(Self { rows: scan_grouped()?, start, add, open: None })
    }

    #[inline(always)]
    fn begin(&mut self, key: K, row: T) -> (K, A) {
        let mut total = self.start.clone();
        (self.add)(&mut total, row);
        (key, total)
    }

    /// The open key, or else that of the next row.
    #[inline(always)]
    fn resume(&mut self) -> Option<(K, A)> {
        if let Some(open) = self.open.take() {
            return Some(open);
        }
        let row = self.rows.next()?;
        Some(self.begin(key_of(self.rows.context(), &row), row))
    }
}

impl<T: Record, K: Field + PartialEq, A: Clone, F: FnMut(&mut A, T)> Iterator for Folded<'_, T, K, A, F> {
    type Item = (K, A);

    #[inline]
    fn next(&mut self) -> Option<(K, A)> {
        let (cx, (current, mut total)) = (self.rows.context(), self.resume()?);
        while let Some(row) = self.rows.next() {
            let key = key_of(cx, &row);
            if key != current {
                self.open = Some(self.begin(key, row));
                break;
            }
            (self.add)(&mut total, row);
        }
        Some((current, total))
    }

    #[inline]
    fn fold<B, G: FnMut(B, (K, A)) -> B>(mut self, folded: B, mut take: G) -> B {
        let Some(open) = self.resume() else { return folded };
        let (cx, Self { rows, start, mut add, .. }) = (self.rows.context(), self);
        let (folded, last) = rows.fold((folded, open), |(folded, (current, mut total)), row| {
            let key = key_of(cx, &row);
            if key == current {
                add(&mut total, row);
                return (folded, (current, total));
            }
            let mut first = start.clone();
            add(&mut first, row);
            (take(folded, (current, total)), (key, first))
        });
        take(folded, last)
    }
}

#[inline(always)]
fn key_of<T: Record, K: Field>(cx: &Context, row: &T) -> K {
    // As a constant, it spares each row a jump by field.
    let at = const { affinity_field::<T>() };
    match K::from_value(row.value(at)) {
        Some(key) => key,
        None => cx.fail(ValueError::misread::<K>(T::FIELDS[at].name, row.value(at))),
    }
}

/// The place of the record's `#[affinity]` field.
#[inline]
pub(crate) fn affinity_position<T: Record>() -> Result<usize> {
    match const { affinity_field::<T>() } {
        at if at < T::FIELDS.len() => Ok(at),
        _ => Err(Error::refused("to go by affinity key, mark the record's field for it #[affinity]")),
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
