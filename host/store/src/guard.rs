//! What a guarded write of one row comes to, given the rows.

use wasmgrid_model::{CacheDef, Change, ChangeKind, Error, Guard, PackedRow, Result, Ruling, SqlState};
use wasmgrid_record::{Decimal, Type, ValueRef};

use crate::Snapshot;
use crate::cell::Keys;
use crate::part::Place;

impl Snapshot {
    /// The ruling on a checked change of one row and, if it is a sum, the put that takes its place.
    pub fn rule(&self, change: &Change, guard: &Guard) -> Result<(Ruling, Option<PackedRow>)> {
        let (cache, layers) = self.open(change.cache)?;
        let (key, reader) = (Keys::within(&cache.schema, &change.columns, &change.rows).key(0), layers.read());
        let stored = reader.find(&cache.schema, &key);
        let holds = match guard {
            Guard::Absent => stored.is_none(),
            Guard::Matches(cells) => matches(cache, stored, cells)?,
            Guard::Add(column) => return add(cache, stored, change, *column),
        };
        if holds {
            return Ok((Ruling::Applied((change.kind.adds() || stored.is_some()).into()), None));
        }
        let whole = |place: Place<'_>| {
            layers.note_read(&key);
            let mut row = PackedRow::new(cache.id, ChangeKind::Put, std::iter::empty());
            cache.schema.shown().for_each(|(at, column)| place.with_value(at, |cell| row.push(at, column.ty, cell)));
            row
        };
        Ok((Ruling::Unmet(stored.map(whole)), None))
    }
}

fn matches(cache: &CacheDef, stored: Option<Place<'_>>, cells: &PackedRow) -> Result<bool> {
    let mut holds = stored.is_some();
    for cell in cells.cells() {
        let (at, ty, wanted) = cell?;
        if !cache.schema.columns.get(usize::from(at)).is_some_and(|column| column.ty == ty && column.is_shown()) {
            return Err(Error::refused(format!("the condition names a column that `{}` does not have", cache.name)));
        }
        let is_wanted = |cell: ValueRef<'_>| match (cell, wanted) {
            (ValueRef::Float(ours), ValueRef::Float(theirs)) => ours == theirs || ours.is_nan() && theirs.is_nan(),
            _ => cell == wanted,
        };
        holds = holds && stored.is_some_and(|place| place.with_value(at, is_wanted));
    }
    Ok(holds)
}

fn add(cache: &CacheDef, stored: Option<Place<'_>>, change: &Change, at: u16) -> Result<(Ruling, Option<PackedRow>)> {
    let amount = change.column(at).filter(|_| change.kind == ChangeKind::Put);
    let amount = amount.ok_or_else(|| Error::refused("a sum is a put that names its column"))?.get(0);
    cache.check_addable(at, amount)?;
    let column = cache.schema.column(at);
    let total = match stored {
        Some(place) => place.with_value(at, |old| sum(old, amount, column.ty)),
        None => sum(ValueRef::Null, amount, column.ty),
    };
    let (total, number) = total.ok_or_else(|| {
        let message =
            format!("the sum does not fit column `{}` of `{}`, which is {}", column.name, cache.name, column.ty);
        Error::refused(message).with_state(SqlState::NUMERIC_VALUE_OUT_OF_RANGE)
    })?;
    let cells = change.columns.iter().zip(&change.rows.columns);
    let cells = cells.map(|(&other, cells)| (other, cells.ty(), if other == at { total } else { cells.get(0) }));
    Ok((Ruling::Applied(number), Some(PackedRow::new(cache.id, ChangeKind::Put, cells))))
}

/// The sum of two cells of one column, also as a [`Ruling`] has it, unless it does not fit.
fn sum(old: ValueRef<'_>, amount: ValueRef<'_>, ty: Type) -> Option<(ValueRef<'static>, i128)> {
    match (amount, ty) {
        (ValueRef::Int(amount), _) => {
            let total = if let ValueRef::Int(old) = old { old.checked_add(amount)? } else { amount };
            Some((ValueRef::Int(total), total.into()))
        }
        (ValueRef::Float(amount), _) => {
            let total = if let ValueRef::Float(old) = old { old + amount } else { amount };
            total.is_finite().then_some((ValueRef::Float(total), total.to_bits().cast_signed().into()))
        }
        (ValueRef::Decimal(amount), Type::Decimal { precision, scale }) => {
            let old = if let ValueRef::Decimal(old) = old { old.mantissa() } else { 0 };
            let total =
                old.checked_add(amount.mantissa()).filter(|it| it.unsigned_abs() < 10u128.pow(precision.into()))?;
            Some((ValueRef::Decimal(Decimal::new(total, scale)), total))
        }
        _ => None,
    }
}
