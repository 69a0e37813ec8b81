//! Values on their way in: from a client's text to a parameter, and from an expression to a column.

use wasmgrid_model::{ColumnDef, Declared, Error, Result, SqlState};

use crate::coerce::convert;
use crate::functions::{REAL, WITHOUT_EXCESS_SPACES, to_real};
use crate::numeric::{DIGITS_MAX, Digits};
use crate::text_form::{self, split_array};
use crate::{Constant, Conversion, Expr, Numeric, PgKind, PgType, Places, SqlType, Zone, call, cast, fail, time};

/// The cast that `INSERT` and `UPDATE` make unasked. Whether the value is within the column's range is the store's to say.
pub fn assign(value: Expr, column: &ColumnDef) -> Result<Expr> {
    use SqlType::{Date, Float, Int, Text, Timestamp, TimestampTz, Unknown};
    let (from, to) = (value.ty(), SqlType::of(column));
    match (from, to) {
        (Unknown, _)
        | (_, Text)
        | (Int | SqlType::Numeric(_) | Float, Int | SqlType::Numeric(_) | Float)
        | (Date | Timestamp | TimestampTz, Date | Timestamp | TimestampTz) => {}
        _ if from == to => {}
        _ => {
            let (name, ty) = (&column.name, PgType::of_column(column));
            let message = format!("the column `{name}` is {ty}, but its value is {from}; cast the value");
            return Err(Error::refused(message).with_state(SqlState::DATATYPE_MISMATCH));
        }
    }
    let is_rounded = matches!(from, Float | SqlType::Numeric(Numeric { places: Places::Rounded | Places::Mean, .. }));
    match column.declared {
        // PostgreSQL would keep every place.
        Some(Declared::Numeric) if !is_rounded => convert(value, to, Conversion::Exact),
        Some(Declared::Real) => call(REAL, vec![cast(value, to)?]),
        Some(Declared::Varchar(Some(length))) => {
            call(WITHOUT_EXCESS_SPACES, vec![cast(value, to)?, Expr::int(length.into())])
        }
        _ => cast(value, to),
    }
}

/// The constant that a client means by some text, when it sends that as a value of this type.
pub fn read_parameter(text: &str, ty: PgType, zone: Zone) -> Result<Expr> {
    let Some(element) = ty.element() else {
        return match ty.kind {
            PgKind::Numeric => {
                Digits::parse(text)?.exact().and_then(|(digits, scale)| Expr::parameter_decimal(digits, scale))
            }
            _ => Ok(Expr::Constant(read_value(text, ty, zone)?, ty.sql_type())),
        };
    };
    let (items, mut element) = (split_array(text)?, element);
    if element.kind == PgKind::Numeric {
        let scale = |most: u8, item: &String| Digits::parse(item)?.exact().map(|(_, scale)| scale.max(most));
        element = PgType::numeric(DIGITS_MAX, items.iter().flatten().try_fold(0, scale)?);
    }
    let item = |item: Option<String>| item.map_or(Ok(Constant::Null), |text| read_value(&text, element, zone));
    Ok(Expr::Constant(Constant::Array(items.into_iter().map(item).collect::<Result<_>>()?), element.array().sql_type()))
}

fn read_value(text: &str, ty: PgType, zone: Zone) -> Result<Constant> {
    let value = match ty.kind {
        // Drivers add their own offset to every time, and count on PostgreSQL to drop it.
        PgKind::Timestamp => return time::read_wall_clock(text).map(Constant::Micros),
        PgKind::Time => return time::read_time(text.split(['+', '-']).next().unwrap_or(text)).map(Constant::Micros),
        _ => text_form::read_in(text, ty.sql_type(), Conversion::Round, zone)?,
    };
    match value {
        Constant::Int(int) if !ty.kind.holds(int) => {
            Err(fail(format!("{int} is out of range for {ty}")).with_state(SqlState::NUMERIC_VALUE_OUT_OF_RANGE))
        }
        Constant::Float(bits) if ty.kind == PgKind::Float4 => to_real(f64::from_bits(bits)).map(Constant::float),
        value => Ok(value),
    }
}
