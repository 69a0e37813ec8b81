//! The values of `$1`, `$2` and so on, and values to and from DataFusion's.

use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, lit};
use wasmgrid_model::{Error, Result};
use wasmgrid_record::{Decimal, Type, Value, ValueRef};
use wasmgrid_store::arrow::{UTC, from_array};

use crate::error::{Fused, wrap};

/// A query's parameters, in order.
pub type Parameters = Arc<[ScalarValue]>;

/// A value as DataFusion has it.
pub fn scalar(value: ValueRef<'_>) -> Result<ScalarValue> {
    Ok(match value {
        ValueRef::Null => ScalarValue::Null,
        ValueRef::Bool(flag) => flag.into(),
        ValueRef::Int(number) => number.into(),
        ValueRef::Float(number) => number.into(),
        ValueRef::Text(text) => text.into(),
        ValueRef::Bytes(bytes) => ScalarValue::Binary(Some(bytes.to_vec())),
        ValueRef::Date(date) => ScalarValue::Date32(Some(date.days())),
        ValueRef::Timestamp(time) => ScalarValue::TimestampMicrosecond(Some(time.micros()), Some(UTC.into())),
        ValueRef::Decimal(number) => {
            let digits = number.mantissa().unsigned_abs().checked_ilog10().unwrap_or(0) as u8 + 1;
            let precision = digits.max(number.scale());
            if precision > Decimal::DIGITS_MAX {
                return Err(Error::refused(format!("a parameter has at most {} digits", Decimal::DIGITS_MAX)));
            }
            ScalarValue::Decimal128(Some(number.mantissa()), precision, number.scale() as i8)
        }
    })
}

/// A literal as a value of a column of this type, if it is one and is not null.
pub fn value(scalar: &ScalarValue, ty: Type) -> Option<Value> {
    let column = from_array(&scalar.to_array().ok()?, ty).ok()?;
    Some(column.get(0).to_value()).filter(|value| *value != Value::Null)
}

/// Whether an expression has a parameter in it.
pub fn has_parameter(expr: &Expr) -> bool {
    expr.exists(|part| Ok(matches!(part, Expr::Placeholder(_)))).unwrap_or(true)
}

/// The expression with each parameter's value in its place.
pub fn substitute(expr: Expr, parameters: &[ScalarValue]) -> Fused<Expr> {
    let fill = |part| {
        let Expr::Placeholder(placeholder) = &part else { return Ok(Transformed::no(part)) };
        let number = placeholder.id.strip_prefix('$').and_then(|digits| digits.parse::<usize>().ok());
        let value = number.and_then(|number| parameters.get(number.checked_sub(1)?));
        let value = value.ok_or_else(|| wrap(Error::refused(format!("{} has no value; bind one", placeholder.id))))?;
        Ok(Transformed::yes(lit(value.clone())))
    };
    Ok(expr.transform_up(fill)?.data)
}
