//! Comparisons. Arrow's are right for every type but floats, intervals and arrays, which are compared by keys.

use std::borrow::Cow;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BooleanArray};
use arrow_buffer::{BooleanBuffer, NullBuffer};
use arrow_ord::cmp;
use arrow_schema::DataType;
use foldhash::HashSet;
use wasmgrid_model::Result;

use super::{Call, Datum, Native, arrow};
use crate::time::{self, Interval};
use crate::{Comparison, Constant, Expr, Numeric, SqlType};

/// A list of up to this many constants is quicker to compare one by one than to hash.
const SCANNED_ITEMS_MAX: usize = 6;

pub(crate) fn compare(comparison: Comparison, left: &Datum, right: &Datum) -> Result<BooleanArray> {
    let kernel = match comparison {
        Comparison::Eq => cmp::eq,
        Comparison::Ne => cmp::neq,
        Comparison::Lt => cmp::lt,
        Comparison::Le => cmp::lt_eq,
        Comparison::Gt => cmp::gt,
        Comparison::Ge => cmp::gt_eq,
    };
    arrow(kernel(&*keyed(left), &*keyed(right)))
}

pub(super) fn same(left: &Datum, right: &Datum) -> Result<ArrayRef> {
    arrow(cmp::not_distinct(&*keyed(left), &*keyed(right))).map(shared)
}

fn keyed(datum: &Datum) -> Cow<'_, Datum> {
    let (cells, nulls) = (&datum.array, || datum.array.nulls().cloned());
    let array = match cells.data_type() {
        DataType::Float64 => {
            f64::array(f64::values(cells).iter().map(|it| float_key(*it)).collect(), nulls(), SqlType::Float)
        }
        DataType::Interval(_) => {
            let lengths = Interval::values(cells).iter().map(|span| time::length(*span));
            i128::array(lengths.collect(), nulls(), SqlType::Numeric(Numeric::INT))
        }
        _ => return Cow::Borrowed(datum),
    };
    Cow::Owned(Datum { array, constant: datum.constant })
}

/// Arrow orders floats by their bits, so there must be one zero, and one NaN that is above infinity.
#[inline]
pub(crate) fn float_key(value: f64) -> f64 {
    if value.is_nan() { f64::from_bits(0x7ff8 << 48) } else { value + 0.0 }
}

/// A number that orders as a value of fixed width does.
fn rank(value: &Constant) -> Option<i128> {
    Some(match *value {
        Constant::Bool(value) => value.into(),
        Constant::Int(value) | Constant::Micros(value) => value.into(),
        Constant::Numeric(digits) => digits,
        Constant::Float(bits) => float_rank(f64::from_bits(bits)),
        Constant::Date(days) => days.into(),
        Constant::Interval(months, days, micros) => time::length(Interval::new(months, days, micros)),
        Constant::Null | Constant::Text(_) | Constant::Bytes(_) | Constant::Array(_) => return None,
    })
}

fn float_rank(value: f64) -> i128 {
    let size = i128::from(float_key(value).abs().to_bits());
    if value < 0.0 { -size } else { size }
}

fn bytes(value: &Constant) -> Option<&[u8]> {
    match value {
        Constant::Text(text) => Some(text.as_bytes()),
        Constant::Bytes(bytes) => Some(bytes),
        _ => None,
    }
}

/// Bytes that order as an array does: by its elements, with null last.
pub(crate) fn key_bytes(items: &[Constant]) -> Vec<u8> {
    let mut key = Vec::new();
    for item in items {
        key.push(item.is_null().into());
        if let Some(rank) = rank(item) {
            key.extend((rank ^ i128::MIN).to_be_bytes());
        } else if let Some(bytes) = bytes(item) {
            for byte in bytes {
                key.push(*byte);
                key.extend((*byte == 0).then_some(1));
            }
            key.extend([0, 0]);
        }
    }
    key
}

pub(super) fn shared(array: BooleanArray) -> ArrayRef {
    Arc::new(array)
}

pub(super) fn not(array: &ArrayRef) -> ArrayRef {
    shared(BooleanArray::new(!array.as_boolean().values(), array.nulls().cloned()))
}

pub(super) fn is_null(array: &ArrayRef) -> ArrayRef {
    let nulls = array.nulls().map_or_else(|| BooleanBuffer::new_unset(array.len()), |valid| !valid.inner());
    shared(BooleanArray::new(nulls, None))
}

pub(super) fn in_list(call: &Call<'_>) -> Result<ArrayRef> {
    let (mut found, mut known) = (BooleanBuffer::new_unset(call.rows), BooleanBuffer::new_set(call.rows));
    for item in &call.args[1..] {
        call.budget.work(call.rows)?;
        let constant = call.args[0].constant && item.constant;
        let equal = Datum { array: shared(compare(Comparison::Eq, &call.args[0], item)?), constant };
        let equal = equal.expand(call.rows, SqlType::Bool, call.budget)?;
        let equal = equal.as_boolean();
        match equal.nulls() {
            Some(valid) => (found, known) = (&found | &(equal.values() & valid.inner()), &known & valid.inner()),
            None => found = &found | equal.values(),
        }
    }
    let valid = Some(NullBuffer::new(&known | &found)).filter(|valid| valid.null_count() > 0);
    Ok(shared(BooleanArray::new(found, valid)))
}

pub(super) fn any(comparison: Comparison, call: &Call<'_>) -> Result<ArrayRef> {
    let (values, lists) = (&call.args[0], &call.args[1]);
    call.each(|row| {
        if lists.array.is_null(lists.cell(row)) {
            return Ok(None);
        }
        let items = Datum::column(lists.array.as_list::<i32>().value(lists.cell(row)));
        call.budget.work(64 + items.array.len())?;
        let passed = compare(comparison, &Datum::constant(values.array.slice(values.cell(row), 1)), &items)?;
        Ok(if passed.true_count() > 0 { Some(true) } else { (passed.null_count() == 0).then_some(false) })
    })
}

/// The constants of a long `IN` list.
#[derive(Debug)]
pub(super) struct Set {
    ranks: HashSet<i128>,
    bytes: HashSet<Box<[u8]>>,
    has_null: bool,
}

impl Set {
    pub fn suits(items: &[Expr]) -> bool {
        items.len() > SCANNED_ITEMS_MAX && items.iter().all(|item| item.constant().is_some())
    }

    pub fn new(items: &[Expr]) -> Self {
        let items = || items.iter().filter_map(Expr::constant);
        Self {
            ranks: items().filter_map(rank).collect(),
            bytes: items().filter_map(bytes).map(Box::from).collect(),
            has_null: items().any(Constant::is_null),
        }
    }

    pub fn test(&self, datum: &Datum, ty: SqlType) -> Datum {
        let array = &datum.array;
        let found = match ty {
            SqlType::Unknown | SqlType::Text => {
                let cells = array.as_string_view();
                BooleanBuffer::collect_bool(array.len(), |row| self.bytes.contains(cells.value(row).as_bytes()))
            }
            SqlType::Bytes | SqlType::Uuid => {
                let cells = array.as_binary_view();
                BooleanBuffer::collect_bool(array.len(), |row| self.bytes.contains(cells.value(row)))
            }
            SqlType::Int | SqlType::Time | SqlType::Timestamp | SqlType::TimestampTz => {
                self.find::<i64>(array, i128::from)
            }
            SqlType::Numeric(_) => self.find(array, |digits: i128| digits),
            SqlType::Date => self.find::<i32>(array, i128::from),
            SqlType::Float => self.find(array, float_rank),
            SqlType::Interval => self.find(array, time::length),
            SqlType::Bool | SqlType::Array(_) => BooleanBuffer::collect_bool(array.len(), |row| {
                rank(&Constant::from_cell(array, row, ty)).is_some_and(|rank| self.ranks.contains(&rank))
            }),
        };
        let valid = NullBuffer::union(array.nulls(), self.has_null.then(|| NullBuffer::new(found.clone())).as_ref());
        Datum { array: shared(BooleanArray::new(found, valid)), constant: datum.constant }
    }

    fn find<T: Native>(&self, array: &dyn Array, rank: impl Fn(T) -> i128) -> BooleanBuffer {
        let cells = T::values(array);
        BooleanBuffer::collect_bool(cells.len(), |row| self.ranks.contains(&rank(cells[row])))
    }
}
