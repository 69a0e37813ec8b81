//! The names of types, and casts to them.

use sqlparser::ast::{self, ArrayElemTypeDef, CastKind, CharacterLength, DataType, ExactNumberInfo, TimezoneInfo};
use wasmgrid_model::{Error, Result};

use super::calls::plain_name;
use super::{Binder, bare};
use crate::coerce::{LOOSE_NUMERIC, convert, to_numeric};
use crate::fold::{apply, share};
use crate::functions::{ROUND_TIME, SMALLINT};
use crate::numeric::DIGITS_MAX;
use crate::{Constant, Conversion, Expr, Function, Numeric, Places, SqlType, brief, call};

/// A type as it was written.
#[derive(Clone, Copy, PartialEq)]
enum Target {
    Plain(SqlType),
    /// `numeric` or `numeric[]`, with no scale.
    Loose {
        array: bool,
    },
    SmallInt,
    Varchar(i64),
    /// A time or timestamp with this many places of seconds.
    Rounded(SqlType, i64),
}

impl Binder<'_> {
    pub(super) fn cast(&mut self, kind: &CastKind, value: &ast::Expr, to: &DataType) -> Result<Expr> {
        let lenient = match kind {
            CastKind::Cast | CastKind::DoubleColon => false,
            CastKind::TryCast => true,
            CastKind::SafeCast => return Err(Error::refused("there is no SAFE_CAST; write try_cast")),
        };
        // A cast of `ARRAY[…]` is one of each element, which need then have no common type.
        if let (ast::Expr::Array(ast::Array { elem, named: true }), Some(element)) = (bare(value), element_of(to)) {
            let items = elem.iter().map(|item| cast(self.expr(item)?, element, lenient)).collect::<Result<Vec<_>>>()?;
            if items.is_empty() {
                let ty = cast(Expr::null(SqlType::Unknown), element, lenient)?.ty();
                return Ok(Expr::Constant(Constant::Array([].into()), ty.array()?));
            }
            return call(crate::functions::ARRAY_OF, items);
        }
        cast(self.expr(value)?, to, lenient)
    }
}

/// `lenient` gives null for a value that does not convert.
pub(super) fn cast(value: Expr, to: &DataType, lenient: bool) -> Result<Expr> {
    let plain = |value, ty| if lenient { convert(value, ty, Conversion::Try) } else { crate::cast(value, ty) };
    match target(to)? {
        Target::Plain(ty) => plain(value, ty),
        Target::Loose { array: false } if lenient && !matches!(value.ty(), SqlType::Int | SqlType::Numeric(_)) => {
            plain(value, LOOSE_NUMERIC)
        }
        Target::Loose { array } => to_numeric(value, array),
        Target::SmallInt if lenient => share(vec![plain(value, SqlType::Int)?], |int| {
            let bound = |symbol, bound: i16| call(symbol, vec![int[0].clone(), Expr::int(bound.into())]);
            let fits = Expr::and(vec![bound(">=", i16::MIN)?, bound("<=", i16::MAX)?]);
            Ok(apply(Function::Case, vec![fits, int[0].clone(), Expr::null(SqlType::Int)], SqlType::Int))
        }),
        Target::SmallInt => call(SMALLINT, vec![plain(value, SqlType::Int)?]),
        Target::Varchar(length) => call("left", vec![plain(value, SqlType::Text)?, Expr::int(length)]),
        Target::Rounded(ty, places) => call(ROUND_TIME, vec![plain(value, ty)?, Expr::int(places)]),
    }
}

fn element_of(ty: &DataType) -> Option<&DataType> {
    if let DataType::Array(ArrayElemTypeDef::SquareBracket(element, _)) = ty { Some(element) } else { None }
}

fn target(ty: &DataType) -> Result<Target> {
    use DataType as Name;
    let refuse = |hint: &str| Error::refused(format!("the type {} is not supported; {hint}", brief(ty).to_lowercase()));
    let timed = |ty, places: &Option<u64>| places.map_or(Target::Plain(ty), |it| Target::Rounded(ty, it.min(6) as i64));
    let plain = match ty {
        Name::Bool | Name::Boolean => SqlType::Bool,
        Name::Int(None) | Name::Integer(None) | Name::BigInt(None) | Name::Int4(None) | Name::Int8(None) => {
            SqlType::Int
        }
        Name::SmallInt(None) | Name::Int2(None) => return Ok(Target::SmallInt),
        Name::Float(ExactNumberInfo::None | ExactNumberInfo::Precision(25..=53))
        | Name::Double(ExactNumberInfo::None)
        | Name::Float8
        | Name::DoublePrecision => SqlType::Float,
        Name::Real | Name::Float4 | Name::Float(_) => return Err(refuse("every float has 64 bits, so write float")),
        Name::Numeric(size) | Name::Decimal(size) | Name::Dec(size) => {
            return decimal(size).ok_or_else(|| refuse("a decimal has 1 to 38 digits, and from 0 to that many places"));
        }
        Name::Text | Name::Varchar(None) | Name::CharacterVarying(None) | Name::CharVarying(None) => SqlType::Text,
        Name::Varchar(Some(size)) | Name::CharacterVarying(Some(size)) | Name::CharVarying(Some(size)) => {
            let CharacterLength::IntegerLength { length: length @ 1.., unit: None } = size else {
                return Err(refuse("write text"));
            };
            return Ok(Target::Varchar((*length).try_into().unwrap_or(i64::MAX)));
        }
        Name::Char(_) | Name::Character(_) | Name::String(_) => return Err(refuse("write text or varchar(n)")),
        Name::Bytea | Name::Bytes(None) => SqlType::Bytes,
        Name::Date => SqlType::Date,
        Name::Time(places, TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) => {
            return Ok(timed(SqlType::Time, places));
        }
        Name::Timestamp(places, TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) => {
            return Ok(timed(SqlType::Timestamp, places));
        }
        Name::Timestamp(places, _) => return Ok(timed(SqlType::TimestampTz, places)),
        Name::Interval { fields: None, precision: None } => SqlType::Interval,
        Name::Interval { .. } => return Err(refuse("cast to interval, and use date_trunc")),
        Name::Array(ArrayElemTypeDef::SquareBracket(element, _)) => match target(element)? {
            Target::Plain(element) => element.array()?,
            Target::Loose { array: false } => return Ok(Target::Loose { array: true }),
            _ => return Err(refuse("give the elements a type with no length")),
        },
        Name::Custom(name, modifiers)
            if modifiers.is_empty() && name.0.len() == 2 && plain_name(name) == Some("text") =>
        {
            SqlType::Text
        }
        _ => {
            return Err(refuse(
                "there are bool, int, decimal(p,s), float, text, bytes, date, time, timestamp, timestamptz, interval and their arrays",
            ));
        }
    };
    Ok(Target::Plain(plain))
}

fn decimal(size: &ExactNumberInfo) -> Option<Target> {
    let (precision, scale): (u8, u8) = match *size {
        ExactNumberInfo::None => return Some(Target::Loose { array: false }),
        ExactNumberInfo::Precision(precision) => (precision.try_into().ok()?, 0),
        ExactNumberInfo::PrecisionAndScale(precision, scale) => (precision.try_into().ok()?, scale.try_into().ok()?),
    };
    let ty = SqlType::Numeric(Numeric { precision, scale, places: Places::Fixed });
    ((1..=DIGITS_MAX).contains(&precision) && scale <= precision).then_some(Target::Plain(ty))
}

/// What PostgreSQL calls a column that is cast to this type.
pub(super) fn column_name(ty: &DataType) -> String {
    match (element_of(ty), ty, target(ty)) {
        (Some(element), ..) => return column_name(element),
        (_, DataType::Int(_) | DataType::Integer(_) | DataType::Int4(_), _) => "int4",
        (_, DataType::Varchar(_) | DataType::CharacterVarying(_) | DataType::CharVarying(_), _) => "varchar",
        (.., Ok(Target::SmallInt)) => "int2",
        (.., Ok(Target::Plain(SqlType::Int))) => "int8",
        (.., Ok(Target::Plain(SqlType::Float))) => "float8",
        (.., Ok(Target::Plain(SqlType::Bool))) => "bool",
        (.., Ok(Target::Plain(ty) | Target::Rounded(ty, _))) => return ty.to_string(),
        _ => "numeric",
    }
    .into()
}
