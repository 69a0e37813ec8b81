//! Functions that return rows.

use wasmgrid_expr::{Constant, Expr, PgKind, PgType, SqlType, Zone, call, reserved_words, unify};
use wasmgrid_model::{Error, Result, SqlState};

use super::{Binder, Field, Typed, quote, unsupported};
use crate::plan::{Expand, Series};

pub const EXPANDING: [&str; 6] = [
    "generate_series",
    "generate_subscripts",
    "unnest",
    "_pg_expandarray",
    "pg_get_keywords",
    "pg_partition_ancestors",
];

impl Binder<'_> {
    /// A call of one, and its columns. A lone column is named after the function.
    pub(super) fn expansion(&mut self, name: &str, arguments: Vec<Typed>) -> Result<(Expand, Vec<Field>)> {
        let wrong = |takes: &str| wrong_arguments(name, takes);
        let elements = |column, (array, ty): &Typed| match ty.element() {
            Some(element) => Ok((column, vec![array.clone()], element)),
            None => Err(wrong("an array")),
        };
        let numbers = |column, first, last| (column, vec![first, last, Expr::int(1)], PgType::from(PgKind::Int4));
        let listed = |column, items: Vec<Constant>, ty: PgType| {
            (column, vec![Expr::Constant(Constant::Array(items.into()), ty.array().sql_type())], ty)
        };
        let all: Vec<(&str, Vec<Expr>, PgType)> = match (name, &arguments[..]) {
            ("unnest", [_, ..]) => arguments.iter().map(|array| elements(name, array)).collect::<Result<_>>()?,
            ("generate_series", [_, _] | [_, _, _]) => {
                let ty = arguments.iter().fold(arguments[0].1, |common, (_, ty)| common.common(*ty));
                let near: Vec<PgType> = arguments.iter().map(|(_, ty)| *ty).collect();
                let bounds = series(arguments.iter().map(|(value, _)| value.clone()).collect())?;
                bounds.iter().for_each(|bound| self.parameters.note(bound, &near));
                vec![(name, bounds, ty.plain())]
            }
            ("generate_subscripts", [(array, ty), (axis, _)]) => {
                let shift = Expr::int(ty.kind.is_vector().into());
                let end = |end| call("-", vec![call(end, vec![array.clone(), axis.clone()])?, shift.clone()]);
                vec![numbers(name, end("array_lower")?, end("array_upper")?)]
            }
            ("_pg_expandarray", [array]) => {
                vec![elements("x", array)?, numbers("n", Expr::int(1), call("cardinality", vec![array.0.clone()])?)]
            }
            ("pg_get_keywords", []) => {
                vec![listed(
                    "word",
                    reserved_words().map(|word| Constant::Text(word.into())).collect(),
                    PgKind::Text.into(),
                )]
            }
            // No table is a partition of another.
            ("pg_partition_ancestors", [_]) => vec![listed(name, Vec::new(), PgKind::RegClass.into())],
            ("generate_series", _) => return Err(wrong(SERIES)),
            _ if EXPANDING.contains(&name) => return Err(wrong("other arguments")),
            _ => {
                let known = "there are `generate_series`, `generate_subscripts` and `unnest`";
                return Err(unsupported(format_args!("the function {} in FROM", quote(name)), known));
            }
        };
        let (mut series, mut fields) = (Vec::new(), Vec::new());
        for (column, arguments, declared) in all {
            let value = self.labels.column(column, arguments[0].ty().element().unwrap_or(arguments[0].ty()));
            fields.push(Field::typed(column, (value.expr(), declared)));
            series.push(Series { arguments, value });
        }
        Ok((Expand { series, ordinal: self.labels.column("ordinality", SqlType::Int) }, fields))
    }
}

const SERIES: &str = "a start, a stop and a step: numbers, or two times and an interval";

/// The arguments of `generate_series`, as [`Series`] has them.
fn series(mut arguments: Vec<Expr>) -> Result<Vec<Expr>> {
    let timed = |ty| matches!(ty, SqlType::Date | SqlType::Timestamp | SqlType::TimestampTz);
    let (ty, step) = match unify([arguments[0].ty(), arguments[1].ty()], "generate_series")? {
        SqlType::Timestamp if arguments.len() == 3 => (SqlType::Timestamp, SqlType::Interval),
        ty if timed(ty) && arguments.len() == 3 => (SqlType::TimestampTz, SqlType::Interval),
        _ => {
            arguments.resize(3, Expr::int(1));
            let ty = unify(arguments.iter().map(Expr::ty), "generate_series")?;
            let is_number = matches!(ty, SqlType::Int | SqlType::Numeric(_));
            is_number.then_some((ty, ty)).ok_or_else(|| wrong_arguments("generate_series", SERIES))?
        }
    };
    let zone = Zone::argument().filter(|_| ty == SqlType::TimestampTz);
    arguments.into_iter().zip([ty, ty, step]).map(|(it, ty)| it.coerce(ty)).chain(zone.map(Ok)).collect()
}

fn wrong_arguments(name: &str, takes: &str) -> Error {
    Error::refused(format!("`{name}` takes {takes}")).with_state(SqlState::UNDEFINED_FUNCTION)
}
