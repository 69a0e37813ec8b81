//! Which types meet in which, and the casts that bring them there.

use wasmgrid_model::{Error, ErrorKind, Result, SqlState};

use crate::fold::{apply, share};
use crate::numeric::{DIGITS_MAX, Digits};
use crate::{Comparison, Constant, Conversion, Expr, Function, Numeric, Places, SqlType, Zone, text_form};

/// What a plain `numeric` is when only the rows can tell its scale. It holds the 15 digits of any float from 0.0001 up.
pub(crate) const LOOSE_NUMERIC: SqlType = SqlType::Numeric(Numeric::new(DIGITS_MAX, 18, Places::Varying));

/// The common type of `UNION`, `CASE`, `VALUES` and their like. `construct` names it in the error.
pub fn unify(types: impl IntoIterator<Item = SqlType>, construct: &str) -> Result<SqlType> {
    let mut types = types.into_iter();
    let first = types.next().unwrap_or(SqlType::Unknown);
    let common = types.try_fold(first, |left, right| {
        common(left, right).ok_or_else(|| {
            Error::refused(format!("{construct} cannot mix {left} and {right}; cast one to the other's type"))
                .with_state(SqlState::DATATYPE_MISMATCH)
        })
    })?;
    Ok(if common == SqlType::Unknown { SqlType::Text } else { common })
}

fn common(left: SqlType, right: SqlType) -> Option<SqlType> {
    use SqlType::{Array, Date, Float, Int, Timestamp, TimestampTz, Unknown};
    Some(match (left, right) {
        _ if left == right => left,
        // The literal may be larger, and have other zeros.
        (Unknown, SqlType::Numeric(it)) | (SqlType::Numeric(it), Unknown) => {
            SqlType::Numeric(Numeric::new(DIGITS_MAX, it.scale, it.places.max(Places::Varying)))
        }
        (Unknown, known) | (known, Unknown) => known,
        (Int | SqlType::Numeric(_), Int | SqlType::Numeric(_)) => {
            let (left, right) = (left.numeric(), right.numeric());
            let least = if left.scale == right.scale { Places::Fixed } else { Places::Varying };
            let places = least.max(left.places).max(right.places);
            SqlType::Numeric(Numeric::new(left.whole().max(right.whole()), left.scale.max(right.scale), places))
        }
        (Int | SqlType::Numeric(_), Float) | (Float, Int | SqlType::Numeric(_)) => Float,
        (Date, Timestamp) | (Timestamp, Date) => Timestamp,
        (Date | Timestamp, TimestampTz) | (TimestampTz, Date | Timestamp) => TimestampTz,
        (Array(left), Array(right)) => common(left.ty(), right.ty())?.array().ok()?,
        _ => return None,
    })
}

/// Whether a cast keeps every value, or at worst its order.
pub(crate) fn is_widening(from: SqlType, to: SqlType) -> bool {
    use SqlType::{Date, Float, Int, Timestamp, TimestampTz};
    match (from, to) {
        (Int | SqlType::Numeric(_), SqlType::Numeric(to)) => {
            let from = from.numeric();
            to.scale >= from.scale && (to.whole() >= from.whole() || to.precision == DIGITS_MAX)
        }
        (Int, Float) | (Date | Timestamp | TimestampTz, Timestamp | TimestampTz) => true,
        _ => false,
    }
}

/// Brings expressions to their common type. Unlike [`unify`], it can see the digits of literals.
pub(crate) fn unify_all(mut values: Vec<Expr>, construct: &str) -> Result<(Vec<Expr>, SqlType)> {
    let rough = unify(values.iter().map(Expr::ty), construct)?;
    if let SqlType::Numeric(_) = rough.element().unwrap_or(rough) {
        let typed = |value: Expr| if value.is_null_constant() { Ok(value) } else { to_family(value, rough) };
        values = values.into_iter().map(typed).collect::<Result<_>>()?;
    }
    let known = values.iter().filter(|value| !(value.is_null_constant() && value.ty() == SqlType::Unknown));
    let ty = unify(known.map(Expr::ty), construct)?;
    Ok((values.into_iter().map(|value| value.coerce(ty)).collect::<Result<_>>()?, ty))
}

/// Coerces to `ty`, except that a decimal keeps the scale that is natural to it.
pub(crate) fn to_family(value: Expr, ty: SqlType) -> Result<Expr> {
    match ty.element().unwrap_or(ty) {
        SqlType::Numeric(_) => to_numeric(value, ty.element().is_some()),
        _ => value.coerce(ty),
    }
}

/// A cast to `numeric` or `numeric[]`, with no scale given.
pub(crate) fn to_numeric(value: Expr, array: bool) -> Result<Expr> {
    let from = value.ty();
    let shaped = |ty: SqlType| if array { ty.array() } else { Ok(ty) };
    let own_scale = |text: &str| {
        let (digits, scale) = Digits::parse(text).and_then(|it| it.exact()).map_err(refuse)?;
        Ok(Expr::decimal(digits, scale, Places::Fixed))
    };
    match (&value, from.element().unwrap_or(from)) {
        (_, SqlType::Numeric(_)) if array == from.element().is_some() => Ok(value),
        (Expr::Constant(Constant::Int(int), _), _) if !array => Ok(Expr::decimal((*int).into(), 0, Places::Fixed)),
        (Expr::Constant(Constant::Text(text), SqlType::Unknown), _) if !array => own_scale(text),
        (Expr::Constant(Constant::Text(text), _), _) if !array && own_scale(text).is_ok() => own_scale(text),
        (Expr::Constant(Constant::Float(bits), _), _) if !array => {
            match Digits::of_float(f64::from_bits(*bits)).and_then(|it| it.exact()) {
                Ok((digits, scale)) => Ok(Expr::decimal(digits, scale, Places::Fixed)),
                Err(_) => convert(value, LOOSE_NUMERIC, Conversion::Exact),
            }
        }
        (Expr::Constant(Constant::Null, _), SqlType::Unknown) => {
            Ok(Expr::null(shaped(SqlType::Numeric(Numeric::INT))?))
        }
        (_, SqlType::Int) => convert(value, shaped(SqlType::Numeric(Numeric::INT))?, Conversion::Round),
        _ => convert(value, shaped(LOOSE_NUMERIC)?, Conversion::Exact),
    }
}

impl Expr {
    /// Casts as SQL does unasked: a literal to any type, an int to a decimal or float, a date to a timestamp.
    pub fn coerce(self, ty: SqlType) -> Result<Self> {
        let from = self.ty();
        let inner = |ty: SqlType| ty.element().unwrap_or(ty);
        let allowed = match (common(from, ty).map(inner), inner(ty)) {
            (Some(SqlType::Numeric(_)), SqlType::Numeric(_)) => true,
            (Some(common), ty) => common == ty || (common, ty) == (SqlType::TimestampTz, SqlType::Timestamp),
            (None, _) => false,
        };
        if !allowed {
            return Err(Error::refused(format!("{ty} is needed here, not {from}; cast it"))
                .with_state(SqlState::DATATYPE_MISMATCH));
        }
        convert(self, ty, if from == SqlType::Unknown { Conversion::Exact } else { Conversion::Round })
    }

    /// As the argument of `WHERE`, `ON` or their like, which `clause` names.
    pub fn condition(self, clause: &str) -> Result<Self> {
        match self.ty() {
            SqlType::Bool | SqlType::Unknown => self.coerce(SqlType::Bool),
            ty => Err(Error::refused(format!(
                "the argument of {clause} must be boolean, not {ty}; compare it with something"
            ))
            .with_state(SqlState::DATATYPE_MISMATCH)),
        }
    }
}

/// An explicit `CAST`.
pub fn cast(value: Expr, to: SqlType) -> Result<Expr> {
    let value = if let SqlType::Numeric(to) = to { with_places_needed(value, to.scale.into()) } else { value };
    convert(value, to, Conversion::Round)
}

/// A plain `::numeric` need not keep every digit if it is about to be rounded. Rounding looks at only one more.
pub(crate) fn with_places_needed(value: Expr, places: i64) -> Expr {
    match value {
        Expr::Call(Function::Cast(Conversion::Exact), arguments, LOOSE_NUMERIC) if places < DIGITS_MAX.into() => {
            let ty = Numeric::new(DIGITS_MAX, (places.max(-1) + 1) as u8, Places::Varying);
            apply(Function::Cast(Conversion::Truncate), arguments, SqlType::Numeric(ty))
        }
        value => value,
    }
}

pub(crate) fn convert(value: Expr, to: SqlType, conversion: Conversion) -> Result<Expr> {
    let from = value.ty();
    match value {
        _ if from == to => Ok(value),
        Expr::Constant(Constant::Null, SqlType::Unknown) => Ok(Expr::null(to)),
        Expr::Constant(Constant::Text(text), SqlType::Unknown) if conversion != Conversion::Try => {
            Ok(Expr::Constant(text_form::read_in(&text, to, conversion, Zone::in_force()).map_err(refuse)?, to))
        }
        Expr::Parameter(number, SqlType::Unknown) => match to.element().unwrap_or(to) {
            SqlType::Numeric(_) => convert(Expr::Parameter(number, SqlType::Text), to, conversion),
            // Its value is read when no zone is in force.
            SqlType::TimestampTz if Zone::in_force() != Zone::UTC => {
                convert(Expr::Parameter(number, SqlType::Text), to, conversion)
            }
            _ if conversion == Conversion::Try => convert(Expr::Parameter(number, SqlType::Text), to, conversion),
            _ => Ok(Expr::Parameter(number, to)),
        },
        _ => {
            crate::cast::check(from, to)?;
            let zone = crate::cast::needs_zone(from, to).then(Zone::argument).flatten();
            Ok(apply(Function::Cast(conversion), [value].into_iter().chain(zone).collect(), to))
        }
    }
}

fn refuse(error: Error) -> Error {
    error.with_kind(ErrorKind::Refused)
}

/// Brings the sides of a comparison to one Arrow type.
pub(crate) fn comparable(left: Expr, right: Expr, operator: &str) -> Result<Vec<Expr>> {
    let (left_ty, right_ty) = (left.ty(), right.ty());
    let ty = unify([left_ty, right_ty], operator).map_err(|_| {
        Error::refused(format!(
            "{left_ty} and {right_ty} cannot be compared with {operator}; cast one to the other's type"
        ))
        .with_state(SqlState::UNDEFINED_FUNCTION)
    })?;
    match ty {
        SqlType::Numeric(_) => {
            let sides = [to_numeric(left, false)?, to_numeric(right, false)?];
            let scale = sides[0].ty().numeric().scale.max(sides[1].ty().numeric().scale);
            let rescale = |side: Expr| match side.ty().numeric() {
                own if own.scale == scale => Ok(side),
                own => {
                    convert(side, SqlType::Numeric(Numeric::new(own.whole(), scale, own.places)), Conversion::Saturate)
                }
            };
            sides.into_iter().map(rescale).collect()
        }
        SqlType::Array(_) => unify_all(vec![left, right], operator)?.0.into_iter().map(Expr::key).collect(),
        _ => Ok(vec![left.coerce(ty)?, right.coerce(ty)?]),
    }
}

pub(crate) fn compare(comparison: Comparison, left: Expr, right: Expr) -> Result<Expr> {
    Ok(apply(Function::Compare(comparison), comparable(left, right, comparison.symbol())?, SqlType::Bool))
}

/// `IS NOT DISTINCT FROM`.
pub(crate) fn same(left: Expr, right: Expr) -> Result<Expr> {
    Ok(match (left.is_null_constant(), right.is_null_constant()) {
        (_, true) => left.is_null(),
        (true, _) => right.is_null(),
        _ => apply(Function::Same, comparable(left, right, "IS DISTINCT FROM")?, SqlType::Bool),
    })
}

/// `value IN (items)`.
pub(crate) fn in_list(value: Expr, items: Vec<Expr>) -> Result<Expr> {
    let is_plain = |item: &Expr| matches!(item, Expr::Constant(..) | Expr::Parameter(..));
    if items.len() > 1 && items.iter().all(is_plain) && value.ty().element().is_none() {
        let (arguments, _) = unify_all([value].into_iter().chain(items).collect(), "IN")?;
        return Ok(apply(Function::InList, arguments, SqlType::Bool));
    }
    // As in PostgreSQL, the value meets each of these in a type of their own.
    share(vec![value], |value| {
        let tests = items.into_iter().map(|item| compare(Comparison::Eq, value[0].clone(), item));
        Ok(Expr::or(tests.collect::<Result<_>>()?))
    })
}

/// Compares rows of one or more values, as `(a, b) < (c, d)` does.
pub fn compare_rows(comparison: Comparison, left: Vec<Expr>, right: Vec<Expr>) -> Result<Expr> {
    let width = same_width(&left, &right)?;
    if width == 1 || matches!(comparison, Comparison::Eq | Comparison::Ne) {
        let tests = left.into_iter().zip(right).map(|(left, right)| compare(comparison, left, right));
        let tests = tests.collect::<Result<_>>()?;
        return Ok(if comparison == Comparison::Ne { Expr::or(tests) } else { Expr::and(tests) });
    }
    // The first pair that is not equal decides, also if it has a null.
    share(left.into_iter().chain(right).collect(), |values| {
        let pair = |comparison, at: usize| compare(comparison, values[at].clone(), values[width + at].clone());
        let mut arms = Vec::new();
        for at in 0..width - 1 {
            arms.extend([same(pair(Comparison::Eq, at)?, Expr::bool(true))?.not(), pair(comparison, at)?]);
        }
        arms.push(pair(comparison, width - 1)?);
        Ok(apply(Function::Case, arms, SqlType::Bool))
    })
}

pub(crate) fn same_width(left: &[Expr], right: &[Expr]) -> Result<usize> {
    const WIDTH_MAX: usize = 1024;
    match (left.len(), right.len()) {
        (left, right) if left != right => {
            Err(Error::refused(format!("a row of {left} values cannot be compared with a row of {right}"))
                .with_state(SqlState::SYNTAX_ERROR))
        }
        (width @ 1..=WIDTH_MAX, _) => Ok(width),
        _ => Err(Error::refused(format!("a row in a comparison has 1 to {WIDTH_MAX} values"))),
    }
}
