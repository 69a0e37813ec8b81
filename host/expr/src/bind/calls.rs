//! Calls that are written `name(arguments)`.

use sqlparser::ast::{self, FunctionArg, FunctionArgExpr, FunctionArgOperator, FunctionArguments};
use wasmgrid_model::{Error, Result, SqlState};

use super::{Binder, Usage, unsupported};
use crate::functions::{JSON_STRING, exists};
use crate::{Expr, PgKind, SqlType, brief, call, cast, unknown_function};

const INTERVAL_ARGUMENTS: [&str; 7] = ["years", "months", "weeks", "days", "hours", "mins", "secs"];

impl Binder<'_> {
    pub(super) fn function(&mut self, function: &ast::Function) -> Result<Expr> {
        if let Some(bound) = self.scope.function(function)? {
            return Ok(self.scoped(bound));
        }
        let name = plain_name(&function.name).ok_or_else(|| unknown_function(&function.name.to_string(), &[]))?;
        match (name, &function.args) {
            ("array", FunctionArguments::Subquery(query)) => {
                return self.scope.subquery(query, Usage::Array).map(|array| self.scoped(array));
            }
            ("row", _) => return Err(unsupported(&ast::Expr::Tuple(Vec::new()))),
            ("pg_typeof" | "json_build_object", _) => {}
            _ if !exists(name) => return Err(unknown_function(name, &self.scope.function_names())),
            _ => {}
        }
        let arguments = arguments(function).map_err(|what| {
            Error::refused(format!("{name} does not take {what}")).with_state(SqlState::WRONG_OBJECT_TYPE)
        })?;
        if name == "make_interval" {
            return self.make_interval(arguments);
        }
        let refuse = || Error::refused(format!("{name} takes plain values, in order, with no names and no *"));
        let arguments =
            arguments.iter().map(|argument| unnamed(argument).ok_or_else(refuse)).collect::<Result<Vec<_>>>()?;
        match (name, &arguments[..]) {
            ("pg_typeof", [value]) => self.expr(value).map(|_| {
                self.stated = Some(PgKind::RegType.into());
                Expr::int(self.last().oid().into())
            }),
            ("pg_typeof", _) => {
                Err(Error::refused("pg_typeof takes one value").with_state(SqlState::UNDEFINED_FUNCTION))
            }
            ("json_build_object", _) => self.json_object(&arguments),
            _ => self.call(name, arguments),
        }
    }

    /// The text of an object, which clients are told is JSON.
    fn json_object(&mut self, arguments: &[&ast::Expr]) -> Result<Expr> {
        let refuse = || {
            Error::refused(
                "json_build_object takes up to 50 pairs of a key and a bool, int, decimal, text, uuid or date",
            )
            .with_state(SqlState::FEATURE_NOT_SUPPORTED)
        };
        if arguments.len() > 100 || !arguments.len().is_multiple_of(2) {
            return Err(refuse());
        }
        let mut object = Expr::text("{");
        for (at, argument) in arguments.iter().enumerate() {
            let (value, declared, is_key) = (self.expr(argument)?, self.last(), at % 2 == 0);
            let is_quoted = match value.ty() {
                _ if declared.kind.names_object() => return Err(refuse()),
                SqlType::Bool | SqlType::Int | SqlType::Numeric(_) => is_key,
                SqlType::Unknown | SqlType::Text | SqlType::Uuid | SqlType::Date => declared.kind != PgKind::Json,
                _ => return Err(refuse()),
            };
            let text = cast(value, SqlType::Text)?;
            let text = if is_quoted { call(JSON_STRING, vec![text])? } else { text };
            let text = if is_key { text } else { call("coalesce", vec![text, Expr::text("null")])? };
            let before = Expr::text(if at == 0 {
                ""
            } else if is_key {
                ", "
            } else {
                " : "
            });
            object = call("||", vec![object, call("||", vec![before, text])?])?;
        }
        self.stated = Some(PgKind::Json.into());
        call("||", vec![object, Expr::text("}")])
    }

    /// The one function whose arguments are usually named.
    fn make_interval(&mut self, arguments: &[FunctionArg]) -> Result<Expr> {
        let mut values: [Option<Expr>; 7] = Default::default();
        for (at, argument) in arguments.iter().enumerate() {
            let (at, value) = match argument {
                FunctionArg::Named {
                    name,
                    arg: FunctionArgExpr::Expr(value),
                    operator: FunctionArgOperator::RightArrow | FunctionArgOperator::Assignment,
                } => (INTERVAL_ARGUMENTS.iter().position(|known| *known == name.value), Some(value)),
                other => (Some(at), unnamed(other)),
            };
            let (Some(slot @ None), Some(value)) = (at.and_then(|at| values.get_mut(at)), value) else {
                let (names, given) = (INTERVAL_ARGUMENTS.join(", "), brief(argument));
                return Err(Error::refused(format!("make_interval takes {names}, each once, and not `{given}`")));
            };
            *slot = Some(self.expr(value)?);
        }
        call("make_interval", values.into_iter().map(|value| value.unwrap_or(Expr::int(0))).collect())
    }
}

/// A name that is bare, or in `pg_catalog`.
pub(super) fn plain_name(name: &ast::ObjectName) -> Option<&str> {
    match &name.0[..] {
        [name] => Some(&name.as_ident()?.value),
        [schema, name] if schema.as_ident()?.value == "pg_catalog" => Some(&name.as_ident()?.value),
        _ => None,
    }
}

/// The arguments, if this is a call of `name` with nothing else to it.
pub(super) fn plain_call<'a>(expr: &'a ast::Expr, name: &str) -> Option<Vec<&'a ast::Expr>> {
    let ast::Expr::Function(function) = expr else { return None };
    plain_name(&function.name).filter(|own| *own == name)?;
    arguments(function).ok()?.iter().map(unnamed).collect()
}

fn unnamed(argument: &FunctionArg) -> Option<&ast::Expr> {
    if let FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) = argument { Some(value) } else { None }
}

/// The arguments of a scalar call, or the clause that only another kind of call may have.
fn arguments(function: &ast::Function) -> Result<&[FunctionArg], &'static str> {
    let ast::Function { name: _, uses_odbc_syntax, parameters, args, filter, null_treatment, over, within_group } =
        function;
    let clauses = [
        (*uses_odbc_syntax, "{fn …}"),
        (*parameters != FunctionArguments::None, "two lists of arguments"),
        (filter.is_some(), "FILTER, which is for aggregates"),
        (null_treatment.is_some(), "IGNORE NULLS or RESPECT NULLS, which are for window functions"),
        (over.is_some(), "OVER, which is for aggregates and window functions"),
        (!within_group.is_empty(), "WITHIN GROUP, which is for aggregates"),
    ];
    if let Some((_, clause)) = clauses.into_iter().find(|(present, _)| *present) {
        return Err(clause);
    }
    match args {
        FunctionArguments::None => Ok(&[]),
        FunctionArguments::Subquery(_) => Err("a subquery without parentheses of its own"),
        FunctionArguments::List(ast::FunctionArgumentList { duplicate_treatment: None, args, clauses })
            if clauses.is_empty() =>
        {
            Ok(args)
        }
        FunctionArguments::List(_) => Err("DISTINCT, ORDER BY or other clauses, which are for aggregates"),
    }
}
