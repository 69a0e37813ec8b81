//! Functions that build text.

use arrow_array::{Array, ArrayRef};
use foldhash::HashMap;
use wasmgrid_model::Result;

use super::call;
use super::overload::{ANY, Overload, derived, function, rewrite};
use super::slices::{boundary, length, substring};
use crate::SqlType::{Bytes, Int, Text};
use crate::eval::Call;
use crate::fold::{apply, share};
use crate::{Expr, Function, SqlType, cast, fail};

pub(super) static ALL: &[Overload] = &[
    function("||", &[Text, Text], Text, |call| {
        call.map(|left: &str, right: &str| call.budget.room(left.len() + right.len()).map(|()| [left, right].concat()))
    }),
    function("||", &[Bytes, Bytes], Bytes, |call| {
        call.map(|left: &[u8], right: &[u8]| {
            call.budget.room(left.len() + right.len()).map(|()| [left, right].concat())
        })
    }),
    rewrite("||", &[ANY, ANY], join_others),
    derived("concat", &[ANY], printed, |call| join(call, 0)).variadic().takes_nulls(),
    derived("concat_ws", &[Text, ANY], printed, |call| join(call, 1)).variadic().takes_nulls(),
    function("lower", &[Text], Text, |call| call.map(lower)),
    function("upper", &[Text], Text, |call| call.map(upper)),
    function("initcap", &[Text], Text, |call| call.map(initcap)),
    function("reverse", &[Text], Text, |call| call.map(|text: &str| text.chars().rev().collect::<String>())),
    function("repeat", &[Text, Int], Text, |call| {
        call.map(|text: &str, count: i64| {
            let count = if text.is_empty() { 0 } else { count.max(0) as usize };
            call.budget.room(text.len().saturating_mul(count)).map(|()| text.repeat(count))
        })
    }),
    function("lpad", &[Text, Int, Text], Text, |call| pad(call, true)).optional(1),
    function("rpad", &[Text, Int, Text], Text, |call| pad(call, false)).optional(1),
    function("replace", &[Text, Text, Text], Text, replace),
    function("translate", &[Text, Text, Text], Text, translate),
    function("overlay", &[Text, Text, Int, Int], Text, |call| call.map(overlay)).optional(1),
    function("ascii", &[Text], Int, |call| call.map(|text: &str| text.chars().next().map_or(0, |first| first as i64)))
        .safe(),
    function("chr", &[Int], Text, |call| {
        call.map(|code: i64| {
            let letter = u32::try_from(code).ok().and_then(char::from_u32).filter(|letter| *letter != '\0');
            letter.map(String::from).ok_or_else(|| fail(format!("{code} is not the number of a character")))
        })
    }),
    function("to_hex", &[Int], Text, |call| call.map(|value: i64| format!("{value:x}"))),
    function("levenshtein", &[Text, Text], Int, levenshtein),
];

/// `||` of arrays, or of text and something else.
fn join_others(arguments: Vec<Expr>) -> Result<Expr> {
    let (left, right) = (arguments[0].ty(), arguments[1].ty());
    let is_array = |ty: SqlType| ty.element().is_some();
    let is_list = |ty: SqlType| is_array(ty) || ty == SqlType::Unknown;
    match (left, right) {
        _ if is_array(left) && !is_list(right) => call("array_append", arguments),
        _ if is_array(right) && !is_list(left) => call("array_prepend", arguments),
        _ if is_array(left) || is_array(right) => call("array_cat", arguments),
        (Text | SqlType::Unknown, _) | (_, Text | SqlType::Unknown) => {
            call("||", arguments.into_iter().map(|argument| cast(argument, Text)).collect::<Result<_>>()?)
        }
        _ => Err(fail(format!("there is no operator {left} || {right}; cast an operand to text"))),
    }
}

/// Turns each argument into the text that it prints as. That is its cast, but for a bool's `t` or `f`.
pub(super) fn printed(arguments: &mut Vec<Expr>) -> Result<SqlType> {
    let print = |value: Expr| match value.ty() {
        SqlType::Bool => share(vec![value], |value| {
            let arms =
                vec![value[0].clone(), Expr::text("t"), value[0].clone().not(), Expr::text("f"), Expr::null(Text)];
            Ok(apply(Function::Case, arms, Text))
        }),
        _ => cast(value, Text),
    };
    *arguments = arguments.drain(..).map(print).collect::<Result<_>>()?;
    Ok(Text)
}

/// Joins the arguments from `first` on that are not null. Before them may be a separator.
fn join(call: &Call<'_>, first: usize) -> Result<ArrayRef> {
    let mut parts = Vec::new();
    call.each(|row| {
        if first > 0 && call.args[0].array.is_null(call.args[0].cell(row)) {
            return Ok(None);
        }
        let separator = if first > 0 { call.text(0, row).unwrap_or_default() } else { "" };
        parts.clear();
        parts.extend((first..call.args.len()).filter_map(|at| call.text(at, row)));
        call.budget.work(call.args.len())?;
        call.budget.room(parts.iter().map(|part| part.len() + separator.len()).sum())?;
        Ok(Some(parts.join(separator)))
    })
}

/// One character for one, as the C library maps them.
pub(crate) fn lower_letter(letter: char) -> char {
    letter.to_lowercase().next().unwrap_or(letter)
}

pub(crate) fn upper_letter(letter: char) -> char {
    let mut upper = letter.to_uppercase();
    match (letter as u32, upper.len()) {
        (_, 1) => upper.next(),
        // Greek with an iota below, whose full mapping has two letters.
        (code @ (0x1f80..=0x1f87 | 0x1f90..=0x1f97 | 0x1fa0..=0x1fa7), _) => char::from_u32(code + 8),
        (code @ (0x1fb3 | 0x1fc3 | 0x1ff3), _) => char::from_u32(code + 9),
        _ => None,
    }
    .unwrap_or(letter)
}

pub(super) fn lower(text: &str) -> String {
    if text.is_ascii() { text.to_ascii_lowercase() } else { text.chars().map(lower_letter).collect() }
}

fn upper(text: &str) -> String {
    if text.is_ascii() { text.to_ascii_uppercase() } else { text.chars().map(upper_letter).collect() }
}

fn initcap(text: &str) -> String {
    let mut in_word = false;
    let next = |letter: char| {
        let follows = std::mem::replace(&mut in_word, letter.is_alphabetic() || letter.is_ascii_digit());
        if follows { lower_letter(letter) } else { upper_letter(letter) }
    };
    text.chars().map(next).collect()
}

fn pad(call: &Call<'_>, before: bool) -> Result<ArrayRef> {
    call.map(|text: &str, width: i64, fill: Option<&str>| {
        let (text, fill) = (&text[..boundary(text, width.max(0))], fill.unwrap_or(" "));
        let missing = if fill.is_empty() { 0 } else { width.max(0) - length(text) };
        let (whole, rest) = ((missing / length(fill).max(1)) as usize, missing % length(fill).max(1));
        call.budget.room(fill.len().saturating_mul(whole).saturating_add(text.len())).map(|()| {
            let (padding, rest) = (fill.repeat(whole), &fill[..boundary(fill, rest)]);
            if before { [&padding, rest, text].concat() } else { [text, &padding, rest].concat() }
        })
    })
}

fn replace(call: &Call<'_>) -> Result<ArrayRef> {
    call.map(|text: &str, from: &str, to: &str| {
        if from.is_empty() {
            return Ok(text.to_owned());
        }
        let growth = if to.len() > from.len() { text.matches(from).count() * (to.len() - from.len()) } else { 0 };
        call.budget.room(text.len() + growth).map(|()| text.replace(from, to))
    })
}

fn translate(call: &Call<'_>) -> Result<ArrayRef> {
    let mut tables = call.memo();
    call.map(|text: &str, from: &str, to: &str| {
        let table = tables.get(from, to, || {
            let (mut table, mut to) = (HashMap::<char, Option<char>>::default(), to.chars());
            from.chars().for_each(|letter| _ = table.entry(letter).or_insert(to.next()));
            Ok(table)
        });
        table.map(|table| text.chars().filter_map(|it| table.get(&it).copied().unwrap_or(Some(it))).collect::<String>())
    })
}

fn overlay(text: &str, new: &str, start: i64, count: Option<i64>) -> Result<String> {
    let after = start.saturating_add(count.unwrap_or_else(|| length(new)));
    let (head, tail) = (substring(text, 1, Some(start.saturating_sub(1)))?, substring(text, after, None)?);
    Ok([&text[head], new, &text[tail]].concat())
}

/// It takes the product of the lengths, so it checks the meter as it goes.
fn levenshtein(call: &Call<'_>) -> Result<ArrayRef> {
    let mut costs: Vec<u32> = Vec::new();
    call.map(|left: &str, right: &str| {
        let (short, long) = if left.len() < right.len() { (left, right) } else { (right, left) };
        call.budget.room(4 * short.len())?;
        costs.clear();
        costs.extend(1..=length(short) as u32);
        let mut last = length(short) as u32;
        for (done, letter) in (0..).zip(long.chars()) {
            call.budget.work(costs.len())?;
            let mut diagonal = done;
            last = done + 1;
            for (cost, other) in costs.iter_mut().zip(short.chars()) {
                last = (diagonal + u32::from(letter != other)).min(last.min(*cost) + 1);
                diagonal = std::mem::replace(cost, last);
            }
        }
        Result::Ok(i64::from(last))
    })
}
