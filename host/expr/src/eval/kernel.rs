//! What a function's kernel is given, and the loops that turn a function of cells into one of arrays.

use std::any::Any;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BooleanArray, UInt32Array};
use arrow_buffer::{BooleanBuffer, NullBuffer};
use arrow_schema::ArrowError;
use parking_lot::Mutex;
use wasmgrid_model::Result;

use super::Budget;
pub(crate) use super::cells::Native;
use super::cells::{Cell, Outcome, Output};
use crate::{Constant, SqlType, Zone, fail};

/// The compiled patterns that one call keeps.
const PREPARED_MAX: usize = 16;

/// A value for each row, or one for them all.
#[derive(Clone, Debug)]
pub(crate) struct Datum {
    pub array: ArrayRef,
    pub constant: bool,
}

/// One call of a function over a batch. Unless `rows` is 1 or there are no arguments, some argument is not constant.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub args: &'a [Datum],
    pub types: &'a [SqlType],
    /// The result's type.
    pub ty: SqlType,
    pub rows: usize,
    pub budget: &'a Budget<'a>,
    pub prepared: &'a Prepared,
    /// Whether a row that fails gives null instead.
    pub lenient: bool,
}

/// What a call has compiled from its patterns, which is kept from batch to batch.
#[derive(Debug, Default)]
pub(crate) struct Prepared(Mutex<Vec<Arc<dyn Any + Send + Sync>>>);

/// Compiles a pattern only when it differs from the last row's, and from those that the call has kept.
pub(crate) struct Memo<'a, T> {
    call: &'a Call<'a>,
    last: Option<Arc<Compiled<T>>>,
}

struct Compiled<T> {
    pattern: String,
    options: String,
    value: T,
}

impl Datum {
    pub fn column(array: ArrayRef) -> Self {
        Self { array, constant: false }
    }

    pub fn constant(array: ArrayRef) -> Self {
        Self { array, constant: true }
    }

    /// Where in the array a row's value is.
    #[inline]
    pub fn cell(&self, row: usize) -> usize {
        if self.constant { 0 } else { row }
    }

    /// A cell for each row.
    pub fn expand(self, rows: usize, ty: SqlType, budget: &Budget<'_>) -> Result<ArrayRef> {
        if !self.constant || rows == 1 {
            return Ok(self.array);
        }
        budget.spend(self.repeated_bytes(rows, ty))?;
        arrow(arrow_select::take::take(&self.array, &UInt32Array::from(vec![0; rows]), None))
    }

    /// What a constant of no fixed width comes to, once each row has its own copy.
    pub(super) fn repeated_bytes(&self, rows: usize, ty: SqlType) -> usize {
        match ty {
            SqlType::Unknown | SqlType::Text | SqlType::Bytes | SqlType::Array(_) => {
                Constant::from_cell(&self.array, 0, ty).bytes().saturating_mul(rows)
            }
            _ => 0,
        }
    }
}

impl arrow_array::Datum for Datum {
    fn get(&self) -> (&dyn Array, bool) {
        (&*self.array, self.constant)
    }
}

/// A function of cells. `Cells` tells apart those of different arguments.
pub(crate) trait RowFunction<'a, Cells> {
    fn map(self, call: &Call<'a>) -> Result<ArrayRef>;
}

macro_rules! row_function {
    ($($Cell:ident $cell:ident $at:tt),+) => {
        impl<'a, F: FnMut($($Cell),+) -> R, R: Outcome, $($Cell: Cell<'a>),+> RowFunction<'a, ($($Cell,)+)> for F {
            #[inline]
            fn map(mut self, call: &Call<'a>) -> Result<ArrayRef> {
                let (readers, valid) = (($($Cell::reader(call, $at),)+), call.valid());
                call.each(|row| {
                    if valid.as_ref().is_some_and(|valid| valid.is_null(row)) {
                        return Ok(None);
                    }
                    $(let $cell = $Cell::get(&readers.$at, row);)+
                    call.budget.work(1 $(+ $cell.weight())+)?;
                    self($($cell),+).into_cell()
                })
            }
        }
    };
}

row_function!(A a 0);
row_function!(A a 0, B b 1);
row_function!(A a 0, B b 1, C c 2);
row_function!(A a 0, B b 1, C c 2, D d 3);
row_function!(A a 0, B b 1, C c 2, D d 3, E e 4, G g 5);
row_function!(A a 0, B b 1, C c 2, D d 3, E e 4, G g 5, H h 6);

impl<'a> Call<'a> {
    /// Calls `function` for each row that has no null argument. It may give a value, an `Option` or a `Result`, and
    /// takes an argument that may be left out as an `Option`.
    pub fn map<Cells>(&self, function: impl RowFunction<'a, Cells>) -> Result<ArrayRef> {
        function.map(self)
    }

    /// Calls `function` with the number of every row.
    #[inline]
    pub fn each<T: Output>(&self, mut function: impl FnMut(usize) -> Result<Option<T>>) -> Result<ArrayRef> {
        let mut builder = T::builder(self);
        for row in 0..self.rows {
            let cell = match function(row) {
                Err(_) if self.lenient && !self.budget.is_spent() => None,
                outcome => outcome?,
            };
            T::push(&mut builder, cell, row, self.budget)?;
        }
        Ok(T::finish(builder, self.ty))
    }

    /// A tight loop for a function that cannot fail or panic, whatever lies under a null.
    #[inline]
    pub fn unary<A: Native, R: Native>(&self, function: impl Fn(A) -> R) -> ArrayRef {
        let array = &self.args[0].array;
        R::array(A::values(array).iter().map(|cell| function(*cell)).collect(), array.nulls().cloned(), self.ty)
    }

    /// A tight loop in which `quick` also says whether its answer is in doubt. If any is, `sure` does the batch again.
    #[inline]
    pub fn binary<T: Native + Output + Cell<'a>>(
        &self,
        quick: impl Fn(T, T) -> (T, bool),
        sure: impl FnMut(T, T) -> Result<T>,
    ) -> Result<ArrayRef>
    where
        Result<T>: Outcome,
    {
        let (left, right) = (T::values(&self.args[0].array), T::values(&self.args[1].array));
        let (mut cells, mut doubt) = (Vec::with_capacity(self.rows), false);
        let mut step = |left: T, right: T| {
            let (value, doubtful) = quick(left, right);
            doubt |= doubtful;
            value
        };
        match (left, right) {
            (&[left], _) => cells.extend(right.iter().map(|right| step(left, *right))),
            (_, &[right]) => cells.extend(left.iter().map(|left| step(*left, right))),
            _ => cells.extend(left.iter().zip(right).map(|(left, right)| step(*left, *right))),
        }
        if doubt { self.map(sure) } else { Ok(T::array(cells, self.valid(), self.ty)) }
    }

    /// A tight loop for a test of the first argument, when that is text and the others are constant.
    #[inline]
    pub fn test_text(&self, test: impl Fn(&str) -> bool) -> Result<ArrayRef> {
        let cells = self.args[0].array.as_string_view();
        self.budget.work(cells.lengths().map(|length| length as usize).sum())?;
        let passed = BooleanBuffer::collect_bool(cells.len(), |row| test(cells.value(row)));
        Ok(Arc::new(BooleanArray::new(passed, cells.nulls().cloned())))
    }

    /// The rows that have no null argument, unless that is all of them.
    fn valid(&self) -> Option<NullBuffer> {
        let columns = self.args.iter().filter(|arg| arg.array.null_count() > 0);
        columns.fold(None, |valid, arg| match arg.constant {
            true => Some(NullBuffer::new_null(self.rows)),
            false => NullBuffer::union(valid.as_ref(), arg.array.nulls()),
        })
    }

    /// The scale of a decimal argument.
    pub fn scale(&self, at: usize) -> u8 {
        self.types[at].numeric().scale
    }

    /// One cell of any type, which may be null.
    pub fn cell(&self, at: usize, row: usize) -> Constant {
        Constant::from_cell(&self.args[at].array, self.args[at].cell(row), self.types[at])
    }

    /// One cell of text, unless it is null or the argument was left out.
    #[inline]
    pub fn text(&self, at: usize, row: usize) -> Option<&'a str> {
        let arg = self.args.get(at)?;
        let (cells, row) = (arg.array.as_string_view(), arg.cell(row));
        cells.is_valid(row).then(|| cells.value(row))
    }

    /// The session's time zone, which is the argument at this place unless it is UTC.
    pub fn zone(&self, at: usize) -> Result<Zone> {
        self.text(at, 0).map_or(Ok(Zone::UTC), Zone::named)
    }

    pub fn memo<T>(&'a self) -> Memo<'a, T> {
        Memo { call: self, last: None }
    }
}

impl<T: Send + Sync + 'static> Memo<'_, T> {
    #[inline]
    pub fn get(&mut self, pattern: &str, options: &str, compile: impl FnOnce() -> Result<T>) -> Result<&T> {
        let fits = |compiled: &Arc<Compiled<T>>| compiled.pattern == pattern && compiled.options == options;
        let kept = || self.call.prepared.0.lock().iter().filter_map(|it| it.clone().downcast().ok()).find(fits);
        let compiled = match self.last.take().filter(fits).or_else(kept) {
            Some(compiled) => compiled,
            None => {
                self.call.budget.work(1000 + 100 * pattern.len())?;
                let compiled =
                    Arc::new(Compiled { pattern: pattern.into(), options: options.into(), value: compile()? });
                let mut all = self.call.prepared.0.lock();
                all.truncate(PREPARED_MAX - 1);
                all.insert(0, compiled.clone());
                compiled
            }
        };
        Ok(&self.last.insert(compiled).value)
    }
}

/// Arrow's kernels fail only on arrays that do not match, or that outgrow their offsets.
pub(crate) fn arrow<T>(result: Result<T, ArrowError>) -> Result<T> {
    result.map_err(|error| fail(error.to_string()))
}
