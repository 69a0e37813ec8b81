//! Numbers, strings, parameters and intervals.

use sqlparser::ast::{self, DateTimeField, Value};
use wasmgrid_model::{Error, ErrorKind, Result, SqlState};

use super::Binder;
use crate::numeric::Digits;
use crate::time::{self, Unit};
use crate::{Constant, Expr, Places, SqlType, brief, cast, text_form};

impl Binder<'_> {
    pub(super) fn literal(&mut self, value: &Value) -> Result<Expr> {
        match value {
            Value::Null => Ok(Expr::null(SqlType::Unknown)),
            Value::Boolean(value) => Ok(Expr::bool(*value)),
            Value::Number(digits, false) => number(digits),
            Value::Placeholder(name) => {
                let number = name.strip_prefix('$').and_then(|digits| digits.parse::<u16>().ok()?.checked_sub(1));
                let refuse = || Error::refused(format!("`{}` is not a parameter; write $1, $2 and so on", brief(name)));
                self.scope.parameter(number.ok_or_else(refuse)?).map(|value| self.scoped(value))
            }
            _ => self.string(value),
        }
    }

    pub(super) fn string(&mut self, value: &Value) -> Result<Expr> {
        match value {
            Value::SingleQuotedString(text)
            | Value::EscapedStringLiteral(text)
            | Value::UnicodeStringLiteral(text)
            | Value::DollarQuotedString(ast::DollarQuotedString { value: text, tag: _ }) => {
                Ok(Expr::Constant(Constant::Text(text.as_str().into()), SqlType::Unknown))
            }
            Value::HexStringLiteral(_) | Value::SingleQuotedByteStringLiteral(_) => Err(Error::refused(
                "bit strings and hexadecimal numbers are not supported; write bytes as '\\x1f'::bytea, or a number in decimal",
            ).with_state(SqlState::FEATURE_NOT_SUPPORTED)),
            _ => Err(Error::refused(format!("a string in plain single quotes is needed here, not {}", brief(value)))),
        }
    }

    pub(super) fn interval(&mut self, interval: &ast::Interval) -> Result<Expr> {
        let ast::Interval { value, leading_field, leading_precision, last_field, fractional_seconds_precision } =
            interval;
        let (ast::Expr::Value(value), None, None) = (&**value, leading_precision, fractional_seconds_precision) else {
            return Err(Error::refused(
                "INTERVAL takes a string, with no precision; for a value write x * interval '1 day'",
            )
            .with_state(SqlState::FEATURE_NOT_SUPPORTED));
        };
        let text = self.string(&value.value).map_err(|error| error.context("INTERVAL"))?;
        let first = leading_field.as_ref().map(qualifier).transpose()?;
        let last = last_field.as_ref().map(qualifier).transpose()?;
        match first {
            Some(first) => qualified_interval(&text, (first, last.unwrap_or(first))),
            None => cast(text, SqlType::Interval),
        }
    }
}

pub(super) fn number(text: &str) -> Result<Expr> {
    let refuse = |error: Error| error.with_kind(ErrorKind::Refused);
    if text.contains(['e', 'E']) {
        return Ok(Expr::Constant(Constant::float(text_form::read_float(text).map_err(refuse)?), SqlType::Float));
    }
    if let Ok(value) = text.parse() {
        return Ok(Expr::int(value));
    }
    let (digits, scale) = Digits::parse(text).and_then(|digits| digits.exact()).map_err(refuse)?;
    Ok(Expr::decimal(digits, scale, Places::Fixed))
}

/// The name of what `extract` is to give.
pub(super) fn field(field: &DateTimeField) -> Expr {
    match field {
        DateTimeField::Custom(name) => Expr::text(&name.value),
        known => Expr::text(&known.to_string().to_ascii_lowercase()),
    }
}

/// PostgreSQL would take any other word for an alias, and the number for seconds.
fn qualifier(field: &DateTimeField) -> Result<Unit> {
    Ok(match field {
        DateTimeField::Year => Unit::Year,
        DateTimeField::Month => Unit::Month,
        DateTimeField::Day => Unit::Day,
        DateTimeField::Hour => Unit::Hour,
        DateTimeField::Minute => Unit::Minute,
        DateTimeField::Second => Unit::Second,
        other => {
            let unit = other.to_string().to_ascii_lowercase();
            return Err(Error::refused(format!(
                "put `{unit}` within the interval's quotes, as in interval '2 {unit}'"
            )));
        }
    })
}

fn qualified_interval(text: &Expr, range: (Unit, Unit)) -> Result<Expr> {
    let span = time::read_interval(text.constant_text().unwrap_or_default(), Some(range));
    Ok(Expr::Constant(
        Constant::interval(span.map_err(|error| error.with_kind(ErrorKind::Refused))?),
        SqlType::Interval,
    ))
}
