//! Functions of values of any type.

use arrow_array::{Array, ArrayRef, BooleanArray};
use arrow_buffer::BooleanBuffer;
use arrow_select::zip::zip;
use wasmgrid_model::Result;

use super::overload::{ANY, ARRAY, Overload, derived, function, rewrite};
use crate::SqlType::{Bytes, Float, Int, Interval};
use crate::coerce::{self, to_family, unify_all};
use crate::eval::{self, Call, Datum, arrow};
use crate::fold::{apply, share};
use crate::{Comparison, Constant, Expr, Function, Numeric, Places, SqlType, time, unify};

/// See [`Expr::key`].
pub(crate) const KEY: &str = "sort key";

pub(super) static ALL: &[Overload] = &[
    rewrite("coalesce", &[ANY], |args| {
        unify_all(args, "COALESCE").map(|(args, ty)| apply(Function::Coalesce, args, ty))
    })
    .variadic(),
    rewrite("nullif", &[ANY, ANY], nullif),
    derived("greatest", &[ANY], |args| unified(args, "GREATEST"), |call| extreme(call, Comparison::Gt))
        .variadic()
        .takes_nulls()
        .fails_if(|_, ty| ty.element().is_some()),
    derived("least", &[ANY], |args| unified(args, "LEAST"), |call| extreme(call, Comparison::Lt))
        .variadic()
        .takes_nulls()
        .fails_if(|_, ty| ty.element().is_some()),
    function("num_nulls", &[ANY], Int, |call| count(call, true)).variadic().takes_nulls().safe(),
    function("num_nonnulls", &[ANY], Int, |call| count(call, false)).variadic().takes_nulls().safe(),
    function(KEY, &[Float], Float, |call| Ok(call.unary(eval::float_key))).safe(),
    function(KEY, &[Interval], SqlType::Numeric(Numeric::new(23, 0, Places::Fixed)), |call| {
        Ok(call.unary(time::length))
    })
    .safe(),
    function(KEY, &[ARRAY], Bytes, |call| call.map(|array: Constant| eval::key_bytes(array.items()))),
];

fn nullif(mut arguments: Vec<Expr>) -> Result<Expr> {
    // The result is the first argument, as `=` takes it. That compares a date with a timestamp as they are.
    let (common, first) = (unify(arguments.iter().map(Expr::ty), "NULLIF")?, arguments.remove(0));
    let is_kept = matches!(first.ty(), SqlType::Date | SqlType::Timestamp);
    let first = if is_kept { first } else { to_family(first, common)? };
    share(vec![first], |mut first| {
        let first = first.swap_remove(0);
        let (ty, equal) = (first.ty(), coerce::compare(Comparison::Eq, first.clone(), arguments.swap_remove(0))?);
        Ok(apply(Function::Case, vec![equal, Expr::null(ty), first], ty))
    })
}

/// Brings the arguments to their common type.
pub(super) fn unified(arguments: &mut Vec<Expr>, construct: &str) -> Result<SqlType> {
    let (values, ty) = unify_all(std::mem::take(arguments), construct)?;
    *arguments = values;
    Ok(ty)
}

/// The first of the values that no other one beats. Nulls are passed over.
fn extreme(call: &Call<'_>, beats: Comparison) -> Result<ArrayRef> {
    if call.ty.element().is_some() {
        return call.each(|row| extreme_array(call, beats, row));
    }
    let mut best = call.args[0].clone().expand(call.rows, call.ty, call.budget)?;
    for other in &call.args[1..] {
        call.budget.work(call.rows)?;
        let wins = eval::compare(beats, other, &Datum::column(best.clone()))?;
        let replaced = |row| best.is_null(row) || (wins.is_valid(row) && wins.value(row));
        let replaced = BooleanArray::new(BooleanBuffer::collect_bool(call.rows, replaced), None);
        best = arrow(zip(&replaced, other, &best))?;
    }
    Ok(best)
}

fn extreme_array(call: &Call<'_>, beats: Comparison, row: usize) -> Result<Option<Constant>> {
    let mut best: Option<(Vec<u8>, Constant)> = None;
    for array in (0..call.args.len()).map(|at| call.cell(at, row)).filter(|array| !array.is_null()) {
        let key = eval::key_bytes(array.items());
        call.budget.work(key.len())?;
        if best.as_ref().is_none_or(|(best, _)| if beats == Comparison::Gt { key > *best } else { key < *best }) {
            best = Some((key, array));
        }
    }
    Ok(best.map(|(_, array)| array))
}

fn count(call: &Call<'_>, nulls: bool) -> Result<ArrayRef> {
    call.each(|row| {
        call.budget.work(call.args.len())?;
        Ok(Some(call.args.iter().filter(|arg| arg.array.is_null(arg.cell(row)) == nulls).count() as i64))
    })
}
