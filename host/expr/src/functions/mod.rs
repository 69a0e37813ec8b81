//! The named functions and operators, and the choice among a name's overloads.

mod arithmetic;
mod arrays;
mod conditional;
mod encodings;
mod formats;
mod like;
mod math;
mod overload;
mod powers;
mod regexes;
mod rounding;
mod slices;
mod system;
mod text;
mod times;
mod unknown;

use std::fmt;
use std::sync::LazyLock;

use arrow_array::ArrayRef;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use wasmgrid_model::{Error, ErrorKind, Result, SqlState};

pub(crate) use self::arrays::{ARRAY_OF, SLICE, SUBSCRIPT, array_and_element};
pub(crate) use self::conditional::KEY;
use self::overload::{ANY, ARRAY, Binding, NUMERIC, Overload};
pub(crate) use self::rounding::SMALLINT;
pub(crate) use self::system::{
    JSON_STRING, LOOK_UP, REAL, REAL_DIGITS, REAL_TEXT, WITHOUT_EXCESS_SPACES, looked_up, to_real,
};
pub use self::system::{Sought, look_up, quote_name, reserved_words};
pub(crate) use self::text::{lower_letter, upper_letter};
pub(crate) use self::times::ROUND_TIME;
pub use self::unknown::unknown_function;
use crate::eval::Call;
use crate::{Comparison, Expr, Function, SqlType, Zone, brief, coerce, fail, fold};

static OVERLOADS: LazyLock<Vec<&Overload>> = LazyLock::new(|| {
    let groups = [
        arithmetic::ALL,
        arrays::ALL,
        conditional::ALL,
        encodings::ALL,
        formats::ALL,
        like::ALL,
        math::ALL,
        powers::ALL,
        regexes::ALL,
        rounding::ALL,
        slices::ALL,
        system::ALL,
        text::ALL,
        times::ALL,
    ];
    groups.into_iter().flatten().collect()
});

static BY_NAME: LazyLock<HashMap<&str, Vec<Builtin>>> = LazyLock::new(|| {
    let mut names: HashMap<&str, Vec<Builtin>> = HashMap::default();
    for (at, overload) in OVERLOADS.iter().enumerate() {
        names.entry(overload.name).or_default().push(Builtin(at as u16));
    }
    for (alias, name) in ALIASES {
        names.insert(alias, names.get(name).cloned().unwrap_or_default());
    }
    names
});

const ALIASES: [(&str, &str); 13] = [
    ("log10", "log"),
    ("ceiling", "ceil"),
    ("char_length", "length"),
    ("character_length", "length"),
    ("mod", "%"),
    ("pow", "^"),
    ("power", "^"),
    ("^@", "starts_with"),
    ("@", "abs"),
    ("|/", "sqrt"),
    ("||/", "cbrt"),
    ("transaction_timestamp", "now"),
    ("statement_timestamp", "now"),
];

/// One overload of a function or operator. It travels by its name and its arguments' types.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "(String, Vec<SqlType>)", try_from = "(String, Vec<SqlType>)")]
pub struct Builtin(u16);

impl Builtin {
    /// Its name or symbol.
    pub fn name(self) -> &'static str {
        self.overload().name
    }

    pub(crate) fn overload(self) -> &'static Overload {
        OVERLOADS[usize::from(self.0)]
    }

    pub(crate) fn is_operator(self) -> bool {
        is_operator(self.name())
    }

    pub(crate) fn run(self, call: &Call<'_>) -> Result<ArrayRef> {
        match self.overload().binding {
            Binding::Gives(_, kernel) | Binding::Derives(_, kernel) => kernel(call),
            Binding::Rewrites(_) => Err(fail(format!("{} is not bound", self.name()))),
        }
    }
}

impl fmt::Debug for Builtin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl From<Builtin> for (String, Vec<SqlType>) {
    fn from(builtin: Builtin) -> Self {
        (builtin.name().into(), builtin.overload().takes.into())
    }
}

impl TryFrom<(String, Vec<SqlType>)> for Builtin {
    type Error = Error;

    fn try_from((name, takes): (String, Vec<SqlType>)) -> Result<Self> {
        let found = overloads(&name).iter().find(|builtin| builtin.overload().takes == takes);
        found.copied().ok_or_else(|| Error::refused(format!("this node has no function `{name}`; upgrade it")))
    }
}

fn overloads(name: &str) -> &'static [Builtin] {
    BY_NAME.get(name).map_or(&[], Vec::as_slice)
}

fn is_operator(name: &str) -> bool {
    !name.starts_with(|first: char| first.is_alphabetic() || first == '_')
}

/// Calls a function or operator by its SQL name, and coerces the arguments as the overload that fits best needs.
pub fn call(name: &str, mut arguments: Vec<Expr>) -> Result<Expr> {
    if let (Some(comparison), 2) = (Comparison::named(name), arguments.len()) {
        let right = arguments.swap_remove(1);
        return coerce::compare(comparison, arguments.swap_remove(0), right);
    }
    let types: Vec<SqlType> = arguments.iter().map(Expr::ty).collect();
    let builtin = choose(name, &types).ok_or_else(|| no_overload(name, &types))?;
    let overload = builtin.overload();
    let coerced = arguments.into_iter().enumerate().map(|(at, argument)| match overload.takes_at(at) {
        ANY => Ok(argument),
        ARRAY if argument.ty() != SqlType::Unknown => Ok(argument),
        ty => coerce::to_family(argument, ty),
    });
    let mut arguments = coerced.collect::<Result<_>>()?;
    let refuse = |error: Error| error.with_kind(ErrorKind::Refused);
    let ty = match overload.binding {
        Binding::Gives(ty, _) => ty,
        Binding::Derives(derive, _) => derive(&mut arguments).map_err(refuse)?,
        Binding::Rewrites(rewrite) => return rewrite(arguments).map_err(refuse),
    };
    if overload.zone_at == Some(arguments.len()) {
        arguments.extend(Zone::argument());
    }
    Ok(fold::apply(Function::Builtin(builtin), arguments, ty))
}

/// PostgreSQL's choice: most exact matches, then most casts to preferred types, and then text for a literal.
fn choose(name: &str, types: &[SqlType]) -> Option<Builtin> {
    let candidates = || overloads(name).iter().copied().filter(|builtin| builtin.overload().takes_count(types.len()));
    if is_operator(name)
        && let [SqlType::Unknown, known] | [known, SqlType::Unknown] = types
        && let Some(same) = candidates().find(|builtin| builtin.overload().takes == [family(*known); 2])
    {
        return Some(same);
    }
    let scored = |builtin: Builtin| {
        let mut score = (0, 0, 0);
        for (at, given) in types.iter().enumerate() {
            let wanted = builtin.overload().takes_at(at);
            let preferred = usize::from(matches!(wanted, SqlType::Float | SqlType::TimestampTz | SqlType::Interval));
            match (family(*given), wanted) {
                (_, ANY) => {}
                (SqlType::Unknown, SqlType::Text) => score.2 += 2,
                (SqlType::Unknown, _) => score.2 += preferred,
                (given, _) if given == wanted => score.0 += 1,
                (SqlType::Int, NUMERIC)
                | (SqlType::Int | NUMERIC, SqlType::Float)
                | (SqlType::Date, SqlType::Timestamp)
                | (SqlType::Date | SqlType::Timestamp, SqlType::TimestampTz) => score.1 += preferred,
                _ => return None,
            }
        }
        Some((score, builtin))
    };
    candidates().rev().filter_map(scored).max_by_key(|(score, _)| *score).map(|(_, builtin)| builtin)
}

/// A type as an overload lists it.
fn family(ty: SqlType) -> SqlType {
    match ty {
        SqlType::Numeric(_) => NUMERIC,
        SqlType::Array(_) => ARRAY,
        ty => ty,
    }
}

fn no_overload(name: &str, types: &[SqlType]) -> Error {
    let list = |types: &[SqlType], show: &dyn Fn(SqlType) -> String| {
        types.iter().map(|ty| show(*ty)).collect::<Vec<_>>().join(", ")
    };
    let listed = |ty| match ty {
        ANY => "any".into(),
        ARRAY => "array".into(),
        ty => ty.to_string(),
    };
    Error::refused(match (overloads(name), types) {
        (_, [left, right]) if is_operator(name) => {
            format!("there is no operator {left} {name} {right}; cast an operand")
        }
        (_, [only]) if is_operator(name) => format!("there is no operator {name} {only}; cast the operand"),
        ([], _) => return unknown_function(name, &[]),
        (known, _) => {
            let known: Vec<String> =
                known.iter().map(|it| format!("({})", list(it.overload().takes, &listed))).collect();
            format!("{name} does not take ({}), but {}", brief(list(types, &|ty| ty.to_string())), known.join(" or "))
        }
    })
    .with_state(SqlState::UNDEFINED_FUNCTION)
}

pub(crate) fn exists(name: &str) -> bool {
    !overloads(name).is_empty()
}
