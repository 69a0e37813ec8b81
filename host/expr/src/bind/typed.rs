//! The names of types, and casts to them.

use sqlparser::ast::{self, ArrayElemTypeDef, CastKind, CharacterLength, DataType, ExactNumberInfo, TimezoneInfo};
use wasmgrid_model::{Error, Result, SqlState};

use super::calls::plain_name;
use super::declare::before_cast;
use super::{Binder, bare};
use crate::coerce::{LOOSE_NUMERIC, convert, to_numeric};
use crate::fold::{apply, share};
use crate::functions::{ARRAY_OF, REAL, ROUND_TIME, SMALLINT};
use crate::numeric::DIGITS_MAX;
use crate::{Constant, Conversion, Expr, Function, PgKind, PgType, SqlType, brief, call};

impl Binder<'_> {
    pub(super) fn cast(&mut self, kind: &CastKind, value: &ast::Expr, to: &DataType) -> Result<Expr> {
        let lenient = match kind {
            CastKind::Cast | CastKind::DoubleColon => false,
            CastKind::TryCast => true,
            CastKind::SafeCast => return Err(Error::refused("there is no SAFE_CAST; write try_cast")),
        };
        // A cast of `ARRAY[…]` is one of each element, which need then have no common type.
        if let (ast::Expr::Array(ast::Array { elem, named: true }), Some(element)) = (bare(value), element_of(to)) {
            let (element, mut items) = (named(element)?, Vec::new());
            for item in elem {
                let item = self.expr(item)?;
                items.push(self.cast_to(item, self.last(), element, lenient)?);
                self.stated = None;
            }
            let ty = self.cast_to(Expr::null(SqlType::Unknown), PgKind::Unknown.into(), element, lenient)?.ty();
            self.stated = Some(element.array());
            if items.is_empty() {
                return Ok(Expr::Constant(Constant::Array([].into()), ty.array()?));
            }
            return call(ARRAY_OF, items);
        }
        let (value, to) = (self.expr(value)?, named(to)?);
        self.cast_to(value, self.last(), to, lenient)
    }

    /// `lenient` gives null for a value that does not convert.
    pub(super) fn cast_to(&mut self, value: Expr, from: PgType, to: PgType, lenient: bool) -> Result<Expr> {
        let value = before_cast(value, from, to.sql_type(), self.scope)?;
        let value = match value.ty() {
            SqlType::Unknown | SqlType::Text if to.kind.names_object() => {
                self.scope.object(to.kind, value.coerce(SqlType::Text)?)?
            }
            _ => converted(value, to, lenient)?,
        };
        if from.kind == PgKind::Unknown {
            self.scope.infer(&value, &[to]);
        }
        // A vector's elements keep their numbers.
        self.stated = Some(if from.kind.is_vector() && from.element() == to.element() { from } else { to });
        Ok(value)
    }
}

fn converted(value: Expr, to: PgType, lenient: bool) -> Result<Expr> {
    let plain = |value, ty| if lenient { convert(value, ty, Conversion::Try) } else { crate::cast(value, ty) };
    if to == PgType::from(PgKind::Numeric) && lenient && !matches!(value.ty(), SqlType::Int | SqlType::Numeric(_)) {
        return plain(value, LOOSE_NUMERIC);
    }
    if to.kind == PgKind::Numeric && to.digits().is_none() {
        return to_numeric(value, to.is_array);
    }
    let value = plain(value, to.sql_type())?;
    let within = |value: Expr, low: Expr, high: Expr| {
        share(vec![value], |value| {
            let (value, null) = (&value[0], Expr::null(value[0].ty()));
            let fits = Expr::and(vec![call(">=", vec![value.clone(), low])?, call("<=", vec![value.clone(), high])?]);
            Ok(apply(Function::Case, vec![fits, value.clone(), null], value.ty()))
        })
    };
    let float = |bound: f32| Expr::Constant(Constant::float(bound.into()), SqlType::Float);
    match (to.kind, to.length()) {
        _ if to.is_array => Ok(value),
        (PgKind::Int2, _) if lenient => within(value, Expr::int(i16::MIN.into()), Expr::int(i16::MAX.into())),
        (PgKind::Int2, _) => call(SMALLINT, vec![value]),
        (PgKind::Float4, _) if lenient => call(REAL, vec![within(value, float(f32::MIN), float(f32::MAX))?]),
        (PgKind::Float4, _) => call(REAL, vec![value]),
        (PgKind::Char, _) => call("left", vec![value, Expr::int(1)]),
        (PgKind::RegProc, _) => call("replace", vec![value, Expr::text("pg_catalog."), Expr::text("")]),
        (_, Some(length)) => call("left", vec![value, Expr::int(length)]),
        (PgKind::Time | PgKind::Timestamp | PgKind::TimestampTz, _) if to.modifier >= 0 => {
            call(ROUND_TIME, vec![value, Expr::int(to.modifier.into())])
        }
        _ => Ok(value),
    }
}

fn element_of(ty: &DataType) -> Option<&DataType> {
    if let DataType::Array(ArrayElemTypeDef::SquareBracket(element, _)) = ty { Some(element) } else { None }
}

/// A type as it was written.
pub(super) fn named(ty: &DataType) -> Result<PgType> {
    use DataType as Name;
    let refuse = |hint: &str| {
        Error::refused(format!("the type {} is not supported; {hint}", brief(ty).to_lowercase()))
            .with_state(SqlState::FEATURE_NOT_SUPPORTED)
    };
    let unknown = || {
        refuse(
            "there are bool, int, decimal(p,s), float, text, bytes, uuid, date, time, timestamp, timestamptz, interval and their arrays",
        )
    };
    let timed = |kind: PgKind, places: &Option<u64>| {
        Ok(PgType { modifier: places.map_or(-1, |places| places.min(6) as i32), ..kind.into() })
    };
    Ok(PgType::from(match ty {
        Name::Bool | Name::Boolean => PgKind::Bool,
        Name::SmallInt(None) | Name::Int2(None) => PgKind::Int2,
        Name::Int(None) | Name::Integer(None) | Name::Int4(None) => PgKind::Int4,
        Name::BigInt(None) | Name::Int8(None) => PgKind::Int8,
        Name::Real | Name::Float4 | Name::Float(ExactNumberInfo::Precision(1..=24)) => PgKind::Float4,
        Name::Float(ExactNumberInfo::None | ExactNumberInfo::Precision(25..=53))
        | Name::Double(ExactNumberInfo::None)
        | Name::Float8
        | Name::DoublePrecision => PgKind::Float8,
        Name::Numeric(size) | Name::Decimal(size) | Name::Dec(size) => {
            return decimal(size).ok_or_else(|| refuse("a decimal has 1 to 38 digits, and from 0 to that many places"));
        }
        Name::Text => PgKind::Text,
        Name::Varchar(size) | Name::CharacterVarying(size) | Name::CharVarying(size) => match size {
            None => PgKind::Varchar,
            Some(CharacterLength::IntegerLength { length: length @ 1.., unit: None }) => {
                return Ok(PgType::varchar(*length));
            }
            Some(_) => return Err(refuse("write text")),
        },
        Name::Char(_) | Name::Character(_) | Name::String(_) => return Err(refuse("write text or varchar(n)")),
        Name::Bytea | Name::Bytes(None) => PgKind::Bytea,
        Name::Uuid => PgKind::Uuid,
        Name::Date => PgKind::Date,
        Name::Time(places, TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) => return timed(PgKind::Time, places),
        Name::Timestamp(places, TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) => {
            return timed(PgKind::Timestamp, places);
        }
        Name::Timestamp(places, _) => return timed(PgKind::TimestampTz, places),
        Name::Interval { fields: None, precision: None } => PgKind::Interval,
        Name::Interval { .. } => return Err(refuse("cast to interval, and use date_trunc")),
        Name::Regclass => PgKind::RegClass,
        Name::Array(ArrayElemTypeDef::SquareBracket(element, _)) => {
            let element = named(element)?;
            element.sql_type().array()?;
            if element.kind.is_internal() || element.modifier >= 0 && element.kind != PgKind::Numeric {
                return Err(refuse("give the elements a plain type with no length"));
            }
            return Ok(element.array());
        }
        Name::Custom(name, modifiers) if modifiers.is_empty() => {
            let is_castable = |kind: &PgKind| {
                !(kind.is_vector() || matches!(kind, PgKind::Unknown | PgKind::Json | PgKind::Bpchar | PgKind::Record))
            };
            plain_name(name).and_then(PgKind::named).filter(is_castable).ok_or_else(unknown)?
        }
        _ => return Err(unknown()),
    }))
}

fn decimal(size: &ExactNumberInfo) -> Option<PgType> {
    let (precision, scale): (u8, u8) = match *size {
        ExactNumberInfo::None => return Some(PgKind::Numeric.into()),
        ExactNumberInfo::Precision(precision) => (precision.try_into().ok()?, 0),
        ExactNumberInfo::PrecisionAndScale(precision, scale) => (precision.try_into().ok()?, scale.try_into().ok()?),
    };
    ((1..=DIGITS_MAX).contains(&precision) && scale <= precision).then(|| PgType::numeric(precision, scale))
}

/// What PostgreSQL calls a column that is cast to this type.
pub(super) fn column_name(ty: &DataType) -> String {
    named(element_of(ty).unwrap_or(ty)).map_or("?column?", |ty| ty.kind.name()).into()
}
