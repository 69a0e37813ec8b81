//! What PostgreSQL's types and catalogs need: `real`, UUIDs, names, and finding a value in a list.

use std::cmp::Ordering;
use std::fmt::Write;
use std::sync::LazyLock;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, UInt32Array};
use arrow_select::take::take;
use foldhash::HashSet;
use wasmgrid_model::{Result, SqlState};
use wasmgrid_record::Uuid;

use super::arithmetic::checked_float;
use super::call;
use super::overload::{ANY, ARRAY, Overload, derived, function};
use super::slices::boundary;
use crate::SqlType::{Float, Int, Text};
use crate::eval::{Call, Native, arrow};
use crate::text_out::{write_real, written};
use crate::{Constant, Expr, PgType, SqlType, brief, fail};

/// The rounding of a cast to `real`.
pub(crate) const REAL: &str = "as real";
/// A `real` as it prints.
pub(crate) const REAL_TEXT: &str = "real as text";
/// The six digits of a `real` that a cast to `numeric` keeps.
pub(crate) const REAL_DIGITS: &str = "digits of real";
/// Text without the spaces at its end that are past a length.
pub(crate) const WITHOUT_EXCESS_SPACES: &str = "as varchar";
/// Text as a string of JSON.
pub(crate) const JSON_STRING: &str = "as json";
pub(crate) const LOOK_UP: &str = "look up";
const REQUIRED: &str = "must exist";

/// The words that cannot be a column's name unless they are quoted.
const RESERVED: &str = "all analyse analyze and any array as asc asymmetric authorization between bigint binary bit \
    boolean both case cast char character check coalesce collate collation column concurrently constraint create cross \
    current_catalog current_date current_role current_schema current_time current_timestamp current_user dec decimal \
    default deferrable desc distinct do else end except exists extract false fetch float for foreign freeze from full \
    grant greatest group grouping having ilike in initially inner inout int integer intersect interval into is isnull \
    join lateral leading least left like limit localtime localtimestamp national natural nchar none normalize not \
    notnull null nullif numeric offset on only or order out outer overlaps overlay placing position precision primary \
    real references returning right row select session_user setof similar smallint some substring symmetric table \
    tablesample then time timestamp to trailing treat trim true union unique user using values varchar variadic verbose \
    when where window with";
static RESERVED_WORDS: LazyLock<HashSet<&str>> = LazyLock::new(|| reserved_words().collect());

pub(super) static ALL: &[Overload] = &[
    function(REAL, &[Float], Float, |call| call.map(to_real)),
    function(REAL_TEXT, &[Float], Text, |call| call.map(|value: f64| written(|out| write_real(out, value as f32)))),
    function(REAL_DIGITS, &[Float], Float, |call| call.map(|value: f64| format!("{value:.5e}").parse::<f64>().ok()))
        .safe(),
    function(WITHOUT_EXCESS_SPACES, &[Text, Int], Text, |call| {
        call.map(|text: &str, length: i64| {
            let end = if text.ends_with(' ') { boundary(text, length) } else { text.len() };
            0..if text[end..].bytes().all(|byte| byte == b' ') { end } else { text.len() }
        })
    }),
    function(JSON_STRING, &[Text], Text, |call| call.map(json_string)),
    function("gen_random_uuid", &[], SqlType::Uuid, random_uuids).volatile(),
    function("quote_ident", &[Text], Text, |call| call.map(quote_name)),
    function("format_type", &[Int, Int], Text, format_type).takes_nulls(),
    derived(LOOK_UP, &[ANY, ARRAY, ARRAY], |args| Ok(args[2].ty().element().unwrap_or(Text)), find).safe(),
    derived(REQUIRED, &[ANY, Text, Int], |args| Ok(args[0].ty()), required).takes_nulls(),
];

/// The value that a list has for a key, or null. The keys are all ints or all text, as `key` is.
pub fn look_up(key: Expr, mut entries: Vec<(Constant, Constant)>, ty: SqlType) -> Result<Expr> {
    entries.sort_by(|(left, _), (right, _)| by_key(left, right));
    let (keys, values): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
    let keys = Expr::Constant(Constant::Array(keys.into()), key.ty().array()?);
    call(LOOK_UP, vec![key, keys, Expr::Constant(Constant::Array(values.into()), ty.array()?)])
}

/// The answer of [`look_up`] for a constant key, which need not make arrays of the list.
pub(crate) fn looked_up(arguments: &[Expr]) -> Option<Constant> {
    let [key, keys, values] = [0, 1, 2].map(|at| arguments[at].constant());
    let (key, keys, values) = (key?, keys?.items(), values?.items());
    Some(keys.binary_search_by(|other| by_key(other, key)).map_or(Constant::Null, |at| values[at].clone()))
}

fn by_key(left: &Constant, right: &Constant) -> Ordering {
    match (left, right) {
        (Constant::Int(left), Constant::Int(right)) => left.cmp(right),
        (Constant::Text(left), Constant::Text(right)) => left.cmp(right),
        _ => Ordering::Equal,
    }
}

/// What is looked up by its name.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Sought {
    Table,
    Schema,
    User,
    Type,
    Setting,
    /// A setting that already has the value that it is to get.
    SettingAsItIs,
}

/// For each kind of [`Sought`], in order, the error if it is missing.
const MISSING: [(&str, SqlState); 6] = [
    ("there is no table", SqlState::UNDEFINED_TABLE),
    ("there is no schema", SqlState::INVALID_SCHEMA_NAME),
    ("there is no user", SqlState::UNDEFINED_OBJECT),
    ("there is no type", SqlState::UNDEFINED_OBJECT),
    ("there is no setting", SqlState::UNDEFINED_OBJECT),
    ("set_config changes nothing within a query; use SET for", SqlState::FEATURE_NOT_SUPPORTED),
];

impl Sought {
    /// What was found, which fails where it is null though its name is not.
    pub fn required(self, found: Expr, name: Expr) -> Result<Expr> {
        call(REQUIRED, vec![found, name, Expr::int(self as i64)])
    }
}

/// The words that a name must be quoted to be.
pub fn reserved_words() -> impl Iterator<Item = &'static str> {
    RESERVED.split_whitespace()
}

/// A name as a statement must write it.
pub fn quote_name(name: &str) -> String {
    let is_plain = name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    if is_plain && !RESERVED_WORDS.contains(name) { name.into() } else { format!("\"{}\"", name.replace('"', "\"\"")) }
}

pub(crate) fn to_real(value: f64) -> Result<f64> {
    checked_float((value as f32).into(), value.is_infinite(), value == 0.0)
}

fn json_string(text: &str) -> String {
    let mut json = String::from('"');
    for letter in text.chars() {
        match "\"\\\x08\x0c\n\r\t".find(letter) {
            Some(at) => json.extend(['\\', char::from(b"\"\\bfnrt"[at])]),
            None if letter < ' ' => _ = write!(json, "\\u{:04x}", u32::from(letter)),
            None => json.push(letter),
        }
    }
    json + "\""
}

/// People use these as secrets, so they come from the system's generator.
fn random_uuids(call: &Call<'_>) -> Result<ArrayRef> {
    let mut random = vec![[0; 16]; call.rows];
    getrandom::fill(random.as_flattened_mut()).map_err(|_| fail("the system gave no random bytes"))?;
    call.each(|row| Ok(Some(Uuid::v4(random[row]).to_bytes().to_vec())))
}

fn format_type(call: &Call<'_>) -> Result<ArrayRef> {
    call.each(|row| {
        let Constant::Int(oid) = call.cell(0, row) else { return Ok(None) };
        let modifier = if let Constant::Int(modifier) = call.cell(1, row) { modifier as i32 } else { -1 };
        Ok(Some(match PgType::all().find(|ty| i64::from(ty.oid()) == oid) {
            Some(ty) => PgType { modifier, ..ty }.to_string(),
            None => if oid == 0 { "-" } else { "???" }.into(),
        }))
    })
}

fn find(call: &Call<'_>) -> Result<ArrayRef> {
    let [keys, values] = [1, 2].map(|at| call.args[at].array.as_list::<i32>().value(0));
    let wanted = &call.args[0].array;
    let places: UInt32Array = match wanted.as_string_view_opt() {
        Some(wanted) => {
            let keys: Vec<Option<&str>> = keys.as_string_view().iter().collect();
            wanted.iter().map(|key| keys.binary_search(&key).ok().map(|at| at as u32)).collect()
        }
        None => {
            let (keys, ints) = (i64::values(&keys), i64::values(wanted));
            let place = |row| keys.binary_search(&ints[row]).ok().filter(|_| wanted.is_valid(row)).map(|at| at as u32);
            (0..ints.len()).map(place).collect()
        }
    };
    call.budget.work(keys.len())?;
    if values.is_empty() {
        return Ok(arrow_array::new_null_array(&call.ty.arrow(), call.rows));
    }
    arrow(take(&values, &places, None))
}

fn required(call: &Call<'_>) -> Result<ArrayRef> {
    let (message, state) = MISSING[i64::values(&call.args[2].array)[0] as usize];
    call.each(|row| match (call.cell(0, row), call.text(1, row)) {
        (Constant::Null, Some(name)) => Err(fail(format!("{message} `{}`", brief(name))).with_state(state)),
        (found, _) => Ok(Some(found)),
    })
}
