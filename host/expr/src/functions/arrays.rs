//! Arrays of one dimension.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, UInt32Array};
use arrow_select::take::take;
use foldhash::HashSet;
use wasmgrid_model::Result;

use super::call;
use super::conditional::unified;
use super::overload::{ANY, ARRAY, Overload, derived, function, rewrite};
use crate::SqlType::{Bool, Int, Text};
use crate::coerce::to_family;
use crate::eval::{Call, Native, arrow, key_bytes};
use crate::{Constant, Expr, SqlType, cast, fail, text_form, unify};

/// `ARRAY[a, b]`.
pub(crate) const ARRAY_OF: &str = "array";
/// `a[i]`.
pub(crate) const SUBSCRIPT: &str = "array element";
/// `a[i:j]`.
pub(crate) const SLICE: &str = "array slice";

pub(super) static ALL: &[Overload] = &[
    derived(ARRAY_OF, &[ANY], |args| unified(args, "ARRAY")?.array(), array_of).variadic().takes_nulls(),
    derived(SUBSCRIPT, &[ARRAY, Int], |args| Ok(args[0].ty().element().unwrap_or(Text)), element).safe(),
    derived(
        SLICE,
        &[ARRAY, Int, Int],
        |args| Ok(args[0].ty()),
        |call| {
            call.map(|array: Constant, from: i64, to: i64| {
                list(array.items().iter().take(to.max(0) as usize).skip(from.max(1) as usize - 1).cloned())
            })
        },
    ),
    function("cardinality", &[ARRAY], Int, |call| call.map(|array: Constant| array.items().len() as i64)).safe(),
    function("array_length", &[ARRAY, Int], Int, |call| call.map(extent)).safe(),
    function("array_upper", &[ARRAY, Int], Int, |call| call.map(extent)).safe(),
    function("array_lower", &[ARRAY, Int], Int, |call| {
        call.map(|array: Constant, axis: i64| extent(array, axis).map(|_| 1i64))
    })
    .safe(),
    derived("array_cat", &[ANY, ANY], arrays, concatenate).takes_nulls(),
    rewrite("array_append", &[ANY, ANY], |args| with_element_at(1, args)),
    rewrite("array_prepend", &[ANY, ANY], |args| with_element_at(0, args)),
    derived(
        "array_position",
        &[ARRAY, ANY],
        |args| array_and_element(args).map(|_| Int),
        |call| {
            call.each(|row| {
                let (array, key) = (counted(call, row)?, key(&call.cell(1, row)));
                Ok(array.items().iter().position(|item| self::key(item) == key).map(|at| at as i64 + 1))
            })
        },
    )
    .takes_nulls(),
    derived("array_remove", &[ARRAY, ANY], array_and_element, |call| {
        call.each(|row| {
            let (array, key) = (counted(call, row)?, key(&call.cell(1, row)));
            Ok((!array.is_null()).then(|| list(array.items().iter().filter(|item| self::key(item) != key).cloned())))
        })
    })
    .takes_nulls(),
    derived(
        "@>",
        &[ANY, ANY],
        |args| arrays(args).map(|_| Bool),
        |call| call.map(|all: Constant, some: Constant| found_in(&all, &some).all(|found| found)),
    ),
    derived(
        "&&",
        &[ANY, ANY],
        |args| arrays(args).map(|_| Bool),
        |call| call.map(|all: Constant, some: Constant| found_in(&all, &some).any(|found| found)),
    ),
    rewrite("<@", &[ANY, ANY], |args| call("@>", args.into_iter().rev().collect())),
    derived("array_to_string", &[ARRAY, Text, Text], shown, to_string).optional(1).takes_nulls(),
    function("string_to_array", &[Text, Text, Text], ARRAY, from_string).optional(1).takes_nulls(),
];

fn list(items: impl Iterator<Item = Constant>) -> Constant {
    Constant::Array(items.collect())
}

fn key(item: &Constant) -> Vec<u8> {
    key_bytes(std::slice::from_ref(item))
}

/// The first argument, with the work of reading it counted.
fn counted(call: &Call<'_>, row: usize) -> Result<Constant> {
    let array = call.cell(0, row);
    call.budget.work(array.bytes()).map(|()| array)
}

fn arrays(arguments: &mut Vec<Expr>) -> Result<SqlType> {
    let ty = unified(arguments, "an operator of arrays")?;
    ty.element().map(|_| ty).ok_or_else(|| fail(format!("an array is needed here, not {ty}")))
}

/// Brings an array's elements and a value to one type, and gives the array's.
pub(crate) fn array_and_element(arguments: &mut Vec<Expr>) -> Result<SqlType> {
    let own = arguments[0].ty().element().unwrap_or(SqlType::Unknown);
    let value = arguments.swap_remove(1);
    let rough = unify([own, value.ty()], "an array")?;
    let (array, value) = (to_family(arguments.swap_remove(0), rough.array()?)?, to_family(value, rough)?);
    let ty = unify([array.ty().element().unwrap_or(own), value.ty()], "an array")?;
    *arguments = vec![array.coerce(ty.array()?)?, value.coerce(ty)?];
    ty.array()
}

fn with_element_at(at: usize, mut arguments: Vec<Expr>) -> Result<Expr> {
    arguments.rotate_left(1 - at);
    array_and_element(&mut arguments)?;
    let single = call(ARRAY_OF, arguments.split_off(1))?;
    arguments.insert(at, single);
    call("array_cat", arguments)
}

fn array_of(call: &Call<'_>) -> Result<ArrayRef> {
    call.each(|row| {
        let (mut items, mut bytes) = (Vec::new(), 0);
        for at in 0..call.args.len() {
            let item = call.cell(at, row);
            bytes += item.bytes();
            call.budget.room(bytes)?;
            items.push(item);
        }
        Ok(Some(Constant::Array(items.into())))
    })
}

fn element(call: &Call<'_>) -> Result<ArrayRef> {
    let (lists, numbers) = (&call.args[0], &call.args[1]);
    let (arrays, positions) = (lists.array.as_list::<i32>(), i64::values(&numbers.array));
    let pick = |row| {
        let (list, number) = (lists.cell(row), numbers.cell(row));
        let within = (1..=arrays.value_length(list).into()).contains(&positions[number]);
        let found = within && arrays.is_valid(list) && numbers.array.is_valid(number);
        found.then(|| arrays.value_offsets()[list] as u32 + positions[number] as u32 - 1)
    };
    let picks: UInt32Array = (0..call.rows).map(pick).collect();
    if picks.null_count() == call.rows {
        return Ok(arrow_array::new_null_array(&call.ty.arrow(), call.rows));
    }
    arrow(take(arrays.values(), &picks, None))
}

/// An empty array has no dimension.
fn extent(array: Constant, dimension: i64) -> Option<i64> {
    Some(array.items().len() as i64).filter(|length| dimension == 1 && *length > 0)
}

fn concatenate(call: &Call<'_>) -> Result<ArrayRef> {
    call.each(|row| {
        let (left, right) = (call.cell(0, row), call.cell(1, row));
        Ok((!left.is_null() || !right.is_null()).then(|| list(left.items().iter().chain(right.items()).cloned())))
    })
}

/// For each element of `some`, whether it equals one of `all`.
fn found_in(all: &Constant, some: &Constant) -> impl Iterator<Item = bool> {
    let keys: HashSet<Vec<u8>> = all.items().iter().filter(|item| !item.is_null()).map(key).collect();
    some.items().iter().map(move |item| keys.contains(&key(item)))
}

fn shown(arguments: &mut Vec<Expr>) -> Result<SqlType> {
    if arguments[0].ty().element() == Some(SqlType::TimestampTz) {
        let texts = cast(arguments.remove(0), Text.array()?)?;
        arguments.insert(0, texts);
    }
    cast::check_shown(arguments[0].ty()).map(|()| Text)
}

fn to_string(call: &Call<'_>) -> Result<ArrayRef> {
    let ty = call.types[0].element().unwrap_or(Text);
    call.each(|row| {
        let (array, for_null) = (counted(call, row)?, call.text(2, row));
        let Some(separator) = call.text(1, row).filter(|_| !array.is_null()) else { return Ok(None) };
        call.budget.room(array.items().len().saturating_mul(separator.len() + for_null.map_or(0, str::len)))?;
        let show =
            |item: &Constant| if item.is_null() { for_null.map(String::from) } else { Some(text_form::show(item, ty)) };
        Ok(Some(array.items().iter().filter_map(show).collect::<Vec<_>>().join(separator)))
    })
}

fn from_string(call: &Call<'_>) -> Result<ArrayRef> {
    call.each(|row| {
        let Some(text) = call.text(0, row) else { return Ok(None) };
        let parts: Box<dyn Iterator<Item = &str>> = match call.text(1, row) {
            _ if text.is_empty() => Box::new(std::iter::empty()),
            None => Box::new(text.split_inclusive(|_| true)),
            Some("") => Box::new(std::iter::once(text)),
            Some(separator) => Box::new(text.split(separator)),
        };
        let null = call.text(2, row);
        texts(call, parts.map(|part| Some(part).filter(|_| Some(part) != null))).map(Some)
    })
}

/// An array of text, built within the budget.
pub(super) fn texts<'a>(call: &Call<'_>, parts: impl Iterator<Item = Option<&'a str>>) -> Result<Constant> {
    let mut bytes = 0;
    let item = |part: Option<&str>| {
        let item = part.map_or(Constant::Null, |part| Constant::Text(part.into()));
        bytes += item.bytes();
        call.budget.work(1).and_then(|()| call.budget.room(bytes)).map(|()| item)
    };
    Ok(Constant::Array(parts.map(item).collect::<Result<_>>()?))
}
