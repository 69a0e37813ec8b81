//! Summing a column for each affinity key.
//!
//! A fold runs the job's code for each row, with a branch at each new key. This has no call or branch for a row, if
//! the keys are ints and the amounts are small enough.

use std::ops::Range;

use wasmgrid_record::{Column, FieldDef, FieldType, Type, ValueError, Values};

use crate::fold::affinity_position;
use crate::row::Names;
use crate::{Batches, Context, Decimal, Error, Field, Record, Result, ValueRef};

/// The rows that are summed in 64 bits at a time. A `u8` counts their keys, so it indexes them without a check.
const BLOCK_ROWS: usize = 256;
/// A block of amounts with this many digits cannot overflow.
const DIGITS_MAX: u8 = 16;
/// The host checks for a time-out at each turn of a loop, so a turn does this many rows.
const TURN_ROWS: usize = 8;

/// An iterator over the affinity keys of a grouped scan, each with its sum of one column.
pub(crate) struct Sums<'a, K> {
    batches: Batches<'a>,
    fields: &'static [FieldDef<'static>],
    key_field: usize,
    amount_field: usize,
    scale: u8,
    /// The batch that is being summed by blocks, and where its next block begins.
    keys: Vec<i64>,
    amounts: Vec<i64>,
    row: usize,
    /// Each key of the last block, with the block's total up to the key's last row.
    ends: Box<[(i64, i64); BLOCK_ROWS]>,
    /// Those of the `ends` that are yet to be given. The first and last never are, since their keys may span blocks.
    inner: Range<usize>,
    /// The other sums that are yet to be given.
    finished: Vec<(K, Decimal)>,
    /// The last key so far, which may have more rows.
    open: Option<(K, Decimal)>,
}

impl<'a, K: Field + PartialEq> Sums<'a, K> {
    pub fn new<T: Record>(scan_grouped: impl FnOnce() -> Result<Batches<'a>>, column: &str) -> Result<Self> {
        let (key_field, amount_field) = (affinity_position::<T>()?, Names::Fields(T::FIELDS).position(column)?);
        let (FieldType::AnyDecimal | FieldType::Exactly(Type::Int | Type::Decimal { .. })) = T::FIELDS[amount_field].ty
        else {
            return Err(Error::refused(format!("to sum `{column}`, its field must be an integer or a `Decimal`")));
        };
        Ok(Self {
            batches: scan_grouped()?,
            fields: T::FIELDS,
            key_field,
            amount_field,
            scale: 0,
            keys: Vec::new(),
            amounts: Vec::new(),
            row: 0,
            ends: Box::new([(0, 0); BLOCK_ROWS]),
            inner: 0..0,
            finished: Vec::new(),
            open: None,
        })
    }

    /// Sums some more rows. Returns false at the end.
    #[inline(never)]
    fn advance(&mut self) -> bool {
        if self.row < self.keys.len() {
            self.add_block();
            return true;
        }
        // The next batch takes this one's memory, which is still in the processor's cache.
        (self.keys, self.amounts, self.row) = (Vec::new(), Vec::new(), 0);
        let mut columns = self.batches.fetch();
        if columns.is_empty() {
            self.finished.extend(self.open.take());
            return !self.finished.is_empty();
        }
        let mut take = |at: usize| std::mem::replace(&mut columns[at], Column::new(Type::Int));
        let keys = take(self.key_field);
        let amounts = if self.amount_field == self.key_field { keys.clone() } else { take(self.amount_field) };
        self.add_batch(keys, amounts);
        true
    }

    /// Sums a batch, or else keeps it to be summed by blocks.
    fn add_batch(&mut self, keys: Column, amounts: Column) {
        let field = &self.fields[self.amount_field];
        if amounts.has_nulls() && !field.nullable {
            self.batches.cx.fail(ValueError::misread::<Decimal>(field.name, ValueRef::Null));
        }
        self.scale = if let Type::Decimal { scale, .. } = amounts.ty() { scale } else { 0 };
        if keys.ty() == Type::Int && are_small(&amounts) {
            (self.keys, self.amounts) = (into_ints(keys), into_ints(amounts));
            return;
        }
        // A null holds zero.
        let scale = self.scale;
        let amount = |row: usize| match amounts.values() {
            Values::I64(cells) => Decimal::from_digits(cells[row], scale),
            Values::I128(cells) => Decimal::new(cells[row], scale),
            _ => unreachable!("the field's type was checked"),
        };
        let mut start = 0;
        while start < keys.len() {
            let key = keys.get(start);
            let end = (start + 1..keys.len()).find(|&row| keys.get(row) != key).unwrap_or(keys.len());
            self.add(key, (start..end).map(amount).sum());
            start = end;
        }
    }

    fn add_block(&mut self) {
        let rows = self.row..self.keys.len().min(self.row + BLOCK_ROWS);
        self.row = rows.end;
        let last = running_totals(&self.keys[rows.clone()], &self.amounts[rows], &mut self.ends);
        self.add(ValueRef::Int(self.ends[0].0), Decimal::from_digits(self.ends[0].1, self.scale));
        if last > 0 {
            let ((_, before), (key, after)) = (self.ends[last - 1], self.ends[last]);
            self.add(ValueRef::Int(key), Decimal::from_digits(after - before, self.scale));
            self.inner = 1..last;
        }
    }

    fn add(&mut self, key: ValueRef<'_>, amount: Decimal) {
        let key = read_key(self.batches.cx, &self.fields[self.key_field], key);
        match &mut self.open {
            Some((last, sum)) if *last == key => *sum += amount,
            open => self.finished.extend(open.replace((key, amount))),
        }
    }

    /// Makes a key's sum from the total before it, and its entry in `ends`.
    #[inline(always)]
    fn reader(&self) -> impl Fn(i64, (i64, i64)) -> (K, Decimal) + use<'a, K> {
        let (cx, field, scale) = (self.batches.cx, &self.fields[self.key_field], self.scale);
        move |before, (key, after)| {
            (read_key(cx, field, ValueRef::Int(key)), Decimal::from_digits(after.wrapping_sub(before), scale))
        }
    }
}

impl<K: Field + PartialEq> Iterator for Sums<'_, K> {
    type Item = (K, Decimal);

    #[inline]
    fn next(&mut self) -> Option<(K, Decimal)> {
        loop {
            if let Some(at) = self.inner.next() {
                return Some(self.reader()(self.ends[at - 1].1, self.ends[at]));
            }
            if !self.finished.is_empty() || !self.advance() {
                return self.finished.pop();
            }
        }
    }

    #[inline]
    fn fold<B, F: FnMut(B, (K, Decimal)) -> B>(mut self, mut folded: B, mut take: F) -> B {
        loop {
            let (inner, read) = (std::mem::take(&mut self.inner), self.reader());
            let mut before = self.ends[inner.start.saturating_sub(1)].1;
            for &end in &self.ends[inner] {
                folded = take(folded, read(std::mem::replace(&mut before, end.1), end));
            }
            while let Some(sum) = self.finished.pop() {
                folded = take(folded, sum);
            }
            if !self.advance() {
                return folded;
            }
        }
    }
}

#[inline(always)]
fn read_key<K: Field>(cx: &Context, field: &FieldDef<'_>, key: ValueRef<'_>) -> K {
    K::from_value(key).unwrap_or_else(|| cx.fail(ValueError::misread::<K>(field.name, key)))
}

/// Whether no amount has more than [`DIGITS_MAX`].
fn are_small(amounts: &Column) -> bool {
    const END: i64 = 10i64.pow(DIGITS_MAX as u32);
    let fits = |amount: i64| (-END..END).contains(&amount);
    match (amounts.values(), amounts.ty()) {
        (_, Type::Decimal { precision: ..=DIGITS_MAX, .. }) => true,
        (Values::I64(cells), _) => cells.iter().all(|&amount| fits(amount)),
        (Values::I128(cells), _) => cells.iter().all(|&amount| i64::try_from(amount).is_ok_and(fits)),
        _ => false,
    }
}

fn into_ints(column: Column) -> Vec<i64> {
    match column.into_parts().0 {
        Values::I64(cells) => cells,
        Values::I128(cells) => cells.iter().map(|&cell| cell as i64).collect(),
        _ => unreachable!("the column's type was checked"),
    }
}

/// Fills `ends` for a block, and returns the place of its last key there.
#[inline(never)]
fn running_totals(keys: &[i64], amounts: &[i64], ends: &mut [(i64, i64); BLOCK_ROWS]) -> usize {
    let (mut at, mut last, mut total) = (0u8, keys[0], 0i64);
    let mut step = |(&key, &amount): (&i64, &i64)| {
        (at, last, total) = (at.wrapping_add((key != last).into()), key, total.wrapping_add(amount));
        ends[usize::from(at)] = (key, total);
    };
    let (keys, amounts) = (keys.as_chunks::<TURN_ROWS>(), amounts.as_chunks::<TURN_ROWS>());
    for (keys, amounts) in keys.0.iter().zip(amounts.0) {
        keys.iter().zip(amounts).for_each(&mut step);
    }
    keys.1.iter().zip(amounts.1).for_each(step);
    at.into()
}
