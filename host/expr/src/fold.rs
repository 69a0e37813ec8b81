//! Folding constants, and the few rewrites that hold for every value, null included. No rewrite changes a type.

use recursive::recursive;
use wasmgrid_model::{Error, ErrorKind, Result};

use crate::functions::{LOOK_UP, looked_up};
use crate::numeric::{DIGITS_MAX, POWERS};
use crate::time::MICROS_PER_DAY;
use crate::{ColumnId, Comparison, Constant, Conversion, Expr, Function, Numeric, SqlType, coerce, eval};

/// A value of more nodes is shared rather than copied, or nested rewrites would double it at each level.
const COPIED_NODES_MAX: usize = 16;

impl Expr {
    /// Puts in the parameters' values, the query's start and the constants that `column` gives, and then folds.
    #[recursive]
    pub fn resolve(
        &self,
        parameters: &[Self],
        now_micros: i64,
        column: &dyn Fn(ColumnId) -> Option<Self>,
    ) -> Result<Self> {
        Ok(match self {
            Self::Column(id, _) => column(*id).unwrap_or_else(|| self.clone()),
            Self::Constant(..) => self.clone(),
            Self::Parameter(number, ty) => {
                let name = || format!("${}", usize::from(*number) + 1);
                let value = parameters.get(usize::from(*number));
                let value = value.ok_or_else(|| Error::refused(format!("{} has no value; bind one", name())))?;
                value.clone().coerce(*ty).map_err(|error| error.context(name()).with_kind(ErrorKind::Refused))?
            }
            Self::Call(Function::Now, _, ty) => Self::Constant(Constant::Micros(now_micros), *ty),
            Self::Call(function, arguments, ty) => {
                let arguments = arguments.iter().map(|part| part.resolve(parameters, now_micros, column));
                apply(*function, arguments.collect::<Result<_>>()?, *ty)
            }
        })
    }

    /// Folds constants. A call that fails is left to fail when a row needs it.
    #[recursive]
    pub fn fold(self) -> Self {
        match self {
            Self::Call(function, arguments, ty) => apply(function, arguments.into_iter().map(Self::fold).collect(), ty),
            leaf => leaf,
        }
    }
}

/// A call of arguments that are already folded.
pub(crate) fn apply(function: Function, mut arguments: Vec<Expr>, ty: SqlType) -> Expr {
    match function {
        Function::And | Function::Or => return connective(function, arguments),
        Function::Case => return case(arguments, ty),
        Function::Coalesce => return coalesce(arguments, ty),
        Function::With if arguments.last().is_some_and(|body| body.constant().is_some()) => {
            return arguments.swap_remove(arguments.len() - 1);
        }
        Function::Now | Function::With | Function::Bound(_) => return Expr::Call(function, arguments, ty),
        _ => {}
    }
    if function.is_strict() && arguments.iter().any(Expr::is_null_constant) {
        return Expr::null(ty);
    }
    if matches!(function, Function::Builtin(builtin) if builtin.name() == LOOK_UP)
        && let Some(found) = looked_up(&arguments)
    {
        return Expr::Constant(found, ty);
    }
    if !function.is_volatile()
        && let Some(constant) = eval::constant_call(function, &arguments, ty)
    {
        return Expr::Constant(constant, ty);
    }
    match function {
        Function::Not => not(arguments),
        Function::Compare(comparison) => compare(comparison, arguments),
        Function::InList => in_list(arguments),
        Function::Any(Comparison::Eq) => match &arguments[..] {
            [_, Expr::Constant(Constant::Array(items), SqlType::Array(element))] if !items.is_empty() => {
                let items: Vec<Expr> = items.iter().map(|item| Expr::Constant(item.clone(), element.ty())).collect();
                arguments.splice(1.., items);
                in_list(arguments)
            }
            _ => Expr::Call(function, arguments, ty),
        },
        _ => Expr::Call(function, arguments, ty),
    }
}

/// Builds something that may use each of `values` several times, though each is evaluated once and written once.
/// The values must not come from an enclosing `share`.
pub(crate) fn share(values: Vec<Expr>, build: impl FnOnce(Vec<Expr>) -> Result<Expr>) -> Result<Expr> {
    let mut shared = Vec::new();
    let stand_in = |value: Expr| {
        let mut nodes = 0;
        let large = value.any(&mut |_| {
            nodes += 1;
            nodes > COPIED_NODES_MAX
        });
        if !large && !value.is_volatile() {
            return value;
        }
        let bound = Expr::Call(Function::Bound(shared.len() as u16), Vec::new(), value.ty());
        shared.push(value);
        bound
    };
    let body = build(values.into_iter().map(stand_in).collect())?;
    if shared.is_empty() {
        return Ok(body);
    }
    let ty = body.ty();
    shared.push(body);
    Ok(apply(Function::With, shared, ty))
}

fn connective(function: Function, arguments: Vec<Expr>) -> Expr {
    let decisive = function == Function::Or;
    let mut parts = Vec::new();
    for argument in arguments {
        match argument {
            Expr::Constant(Constant::Bool(value), _) if value == decisive => return Expr::bool(decisive),
            Expr::Constant(Constant::Bool(_), _) => {}
            Expr::Call(inner, more, _) if inner == function && parts.is_empty() => parts = more,
            Expr::Call(inner, more, _) if inner == function => parts.extend(more),
            part => parts.push(part),
        }
    }
    match parts.len() {
        0 => Expr::bool(!decisive),
        1 => parts.swap_remove(0),
        _ if parts.iter().all(Expr::is_null_constant) => Expr::null(SqlType::Bool),
        _ => Expr::Call(function, parts, SqlType::Bool),
    }
}

fn case(arguments: Vec<Expr>, ty: SqlType) -> Expr {
    let (mut kept, mut rest) = (Vec::new(), arguments.into_iter());
    while let Some(first) = rest.next() {
        match (first, rest.next()) {
            (Expr::Constant(Constant::Bool(true), _), Some(last)) | (last, None) => {
                kept.push(last);
                break;
            }
            (Expr::Constant(..), Some(_)) => {}
            (when, Some(then)) => kept.extend([when, then]),
        }
    }
    if kept.len() == 1 { kept.swap_remove(0) } else { Expr::Call(Function::Case, kept, ty) }
}

fn coalesce(mut arguments: Vec<Expr>, ty: SqlType) -> Expr {
    arguments.retain(|argument| !argument.is_null_constant());
    if let Some(last) = arguments.iter().position(|argument| argument.constant().is_some()) {
        arguments.truncate(last + 1);
    }
    match arguments.len() {
        0 => Expr::null(ty),
        1 => arguments.swap_remove(0),
        _ => Expr::Call(Function::Coalesce, arguments, ty),
    }
}

fn not(mut arguments: Vec<Expr>) -> Expr {
    match arguments.pop() {
        Some(Expr::Call(Function::Not, mut inner, _)) if inner.len() == 1 => inner.swap_remove(0),
        Some(Expr::Call(Function::Compare(comparison), sides, ty)) => {
            Expr::Call(Function::Compare(comparison.negated()), sides, ty)
        }
        other => Expr::Call(Function::Not, other.into_iter().collect(), SqlType::Bool),
    }
}

/// Moves a constant to the type of what it is compared with, which leaves a column bare for its index.
fn compare(comparison: Comparison, mut sides: Vec<Expr>) -> Expr {
    for (at, facing) in [(0, comparison), (1, comparison.swapped())] {
        let Some(inner) = widened(&sides[at]) else { continue };
        let Some((floor, exact)) = narrow(&sides[1 - at], inner.ty()) else { continue };
        let facing = match facing {
            _ if exact => facing,
            Comparison::Lt | Comparison::Le => Comparison::Le,
            Comparison::Gt | Comparison::Ge => Comparison::Gt,
            Comparison::Eq | Comparison::Ne => continue,
        };
        return compare(facing, vec![unwrap(sides.swap_remove(at)), floor]);
    }
    Expr::Call(Function::Compare(comparison), sides, SqlType::Bool)
}

fn in_list(mut arguments: Vec<Expr>) -> Expr {
    if arguments.len() == 2 {
        return apply(Function::Compare(Comparison::Eq), arguments, SqlType::Bool);
    }
    if let Some(ty) = widened(&arguments[0]).map(Expr::ty) {
        let narrowed =
            |item: &Expr| if item.is_null_constant() { Some((Expr::null(ty), true)) } else { narrow(item, ty) };
        if let Some(items) = arguments[1..].iter().map(narrowed).collect::<Option<Vec<_>>>()
            && items.iter().any(|(_, exact)| *exact)
        {
            let items = items.into_iter().filter_map(|(item, exact)| exact.then_some(item));
            return in_list([unwrap(arguments.swap_remove(0))].into_iter().chain(items).collect());
        }
    }
    Expr::Call(Function::InList, arguments, SqlType::Bool)
}

/// The argument of a cast that keeps its values' order. Of those, `narrow` knows which keep them apart.
fn widened(expr: &Expr) -> Option<&Expr> {
    let Expr::Call(Function::Cast(Conversion::Round | Conversion::Saturate), arguments, to) = expr else { return None };
    arguments.first().filter(|inner| arguments.len() == 1 && coerce::is_widening(inner.ty(), *to))
}

fn unwrap(cast: Expr) -> Expr {
    match cast {
        Expr::Call(_, mut arguments, _) => arguments.swap_remove(0),
        other => other,
    }
}

/// The greatest value of type `to` that is not above a constant, and whether the two are equal.
fn narrow(constant: &Expr, to: SqlType) -> Option<(Expr, bool)> {
    /// Below this, each int is a float of its own.
    const EXACT_FLOAT_MAX: f64 = (1u64 << 53) as f64;
    let (floor, exact) = match (constant.constant()?, to) {
        (Constant::Numeric(digits), SqlType::Int | SqlType::Numeric(_)) => {
            let unit = POWERS[usize::from(constant.ty().numeric().scale.checked_sub(to.numeric().scale)?)];
            let (floor, exact) = (digits.div_euclid(unit), digits % unit == 0);
            if let SqlType::Numeric(Numeric { scale, places, .. }) = to {
                let ty = SqlType::Numeric(Numeric::new(DIGITS_MAX, scale, places));
                return Some((Expr::Constant(Constant::Numeric(floor), ty), exact));
            }
            (Constant::Int(floor.try_into().ok()?), exact)
        }
        (Constant::Float(bits), SqlType::Int) => {
            let value = Some(f64::from_bits(*bits)).filter(|value| value.abs() < EXACT_FLOAT_MAX)?;
            (Constant::Int(value.floor() as i64), value == value.floor())
        }
        (Constant::Micros(micros), SqlType::Date) => {
            (Constant::Date(micros.div_euclid(MICROS_PER_DAY) as i32), micros % MICROS_PER_DAY == 0)
        }
        (Constant::Micros(micros), SqlType::Timestamp | SqlType::TimestampTz) => (Constant::Micros(*micros), true),
        _ => return None,
    };
    Some((Expr::Constant(floor, to), exact))
}
