//! A bound expression: every name is resolved, and every cast is written out.

use arrow_array::Array;
use recursive::recursive;
use serde::{Deserialize, Serialize};
use wasmgrid_model::Result;
use wasmgrid_record::{Date, Decimal, Timestamp, Type, Uuid, Value, ValueRef};

use crate::numeric::{self, DIGITS_MAX};
use crate::time::MICROS_PER_DAY;
use crate::{Builtin, Constant, Conversion, Numeric, Places, SqlType, cast, fold, functions};

/// Names a column within one query.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ColumnId(pub u32);

/// A scalar expression and its type.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Expr {
    /// A column of the input.
    Column(ColumnId, SqlType),
    /// A value.
    Constant(Constant, SqlType),
    /// `$1` is number 0.
    Parameter(u16, SqlType),
    /// All of an expression's children are the arguments of its call.
    Call(Function, Vec<Expr>, SqlType),
}

/// `=`, `<>`, `<`, `<=`, `>` or `>=`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Comparison {
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
}

/// What a call does with its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Function {
    /// Of two or more. An argument is not evaluated for a row that an earlier one, or one that cannot fail, has settled.
    And,
    /// Like `And`.
    Or,
    /// `NOT`.
    Not,
    /// `IS NULL`.
    IsNull,
    /// Both arguments have the same Arrow type.
    Compare(Comparison),
    /// `IS NOT DISTINCT FROM`. Both arguments have the same Arrow type.
    Same,
    /// A value, and then one or more items of its Arrow type.
    InList,
    /// `when, then, when, then …, else`, each evaluated only for the rows that reach it.
    Case,
    /// Each argument is evaluated only for the rows that reach it.
    Coalesce,
    /// A subquery's value and its count of rows. It fails if that is above one.
    OneRow,
    /// Compares a value with each element of an array, as `ANY` does.
    Any(Comparison),
    /// To the call's type. A second argument is the time zone that it depends on, unless that is UTC.
    Cast(Conversion),
    /// A named function or operator.
    Builtin(Builtin),
    /// The query's start, until [`Expr::resolve`] puts it in.
    Now,
    /// Values, and last a body that uses them. It stands in for copying a large or volatile value.
    With,
    /// One of the values of the nearest `With` in whose body it is. It must not be moved out of that.
    Bound(u16),
}

impl Comparison {
    /// The same test with its sides exchanged.
    pub fn swapped(self) -> Self {
        match self {
            Self::Lt => Self::Gt,
            Self::Le => Self::Ge,
            Self::Gt => Self::Lt,
            Self::Ge => Self::Le,
            Self::Eq | Self::Ne => self,
        }
    }

    /// The test that is true where this one is false.
    pub fn negated(self) -> Self {
        match self {
            Self::Eq => Self::Ne,
            Self::Ne => Self::Eq,
            Self::Lt => Self::Ge,
            Self::Le => Self::Gt,
            Self::Gt => Self::Le,
            Self::Ge => Self::Lt,
        }
    }

    /// As SQL writes it.
    pub fn symbol(self) -> &'static str {
        match self {
            Self::Eq => "=",
            Self::Ne => "<>",
            Self::Lt => "<",
            Self::Le => "<=",
            Self::Gt => ">",
            Self::Ge => ">=",
        }
    }

    pub(crate) fn named(symbol: &str) -> Option<Self> {
        [Self::Eq, Self::Ne, Self::Lt, Self::Le, Self::Gt, Self::Ge].into_iter().find(|it| it.symbol() == symbol)
    }
}

impl Function {
    pub(crate) fn is_strict(self) -> bool {
        match self {
            Self::Not | Self::Compare(_) | Self::Cast(_) => true,
            Self::Builtin(builtin) => builtin.overload().strict,
            _ => false,
        }
    }

    pub(crate) fn is_volatile(self) -> bool {
        matches!(self, Self::Builtin(builtin) if builtin.overload().volatile)
    }

    /// Whether the call itself can fail, given that its arguments did not.
    pub(crate) fn can_fail(self, arguments: &[Expr], ty: SqlType) -> bool {
        match self {
            Self::OneRow => true,
            Self::Cast(Conversion::Try) => false,
            Self::Cast(conversion) => arguments.len() > 1 || cast::can_fail(arguments[0].ty(), ty, conversion),
            Self::Builtin(builtin) => {
                let overload = builtin.overload();
                overload.zone_at.is_some_and(|at| at < arguments.len()) || (overload.can_fail)(arguments, ty)
            }
            _ => false,
        }
    }
}

impl Expr {
    /// The type of its values.
    pub fn ty(&self) -> SqlType {
        match self {
            Self::Column(_, ty) | Self::Constant(_, ty) | Self::Parameter(_, ty) | Self::Call(_, _, ty) => *ty,
        }
    }

    /// A null of this type.
    pub fn null(ty: SqlType) -> Self {
        Self::Constant(Constant::Null, ty)
    }

    /// A constant.
    pub fn bool(value: bool) -> Self {
        Self::Constant(Constant::Bool(value), SqlType::Bool)
    }

    /// A constant.
    pub fn int(value: i64) -> Self {
        Self::Constant(Constant::Int(value), SqlType::Int)
    }

    /// A constant.
    pub fn text(value: &str) -> Self {
        Self::Constant(Constant::Text(value.into()), SqlType::Text)
    }

    /// A constant with just the digits that it needs.
    pub fn decimal(digits: i128, scale: u8, places: Places) -> Self {
        let whole = numeric::digit_count(digits).saturating_sub(scale);
        Self::Constant(Constant::Numeric(digits), SqlType::Numeric(Numeric::new(whole, scale, places)))
    }

    /// A decimal whose type leaves out its size, so that one plan serves all parameters of its scale.
    pub fn parameter_decimal(digits: i128, scale: u8) -> Result<Self> {
        let digits = numeric::fit(Some(digits).filter(|_| scale <= DIGITS_MAX))?;
        Ok(Self::Constant(Constant::Numeric(digits), SqlType::Numeric(Numeric::new(DIGITS_MAX, scale, Places::Fixed))))
    }

    /// A bound parameter's value. Text and null have no type yet, like literals.
    pub fn value(value: ValueRef<'_>) -> Result<Self> {
        let (constant, ty) = match value {
            ValueRef::Null => (Constant::Null, SqlType::Unknown),
            ValueRef::Bool(value) => (Constant::Bool(value), SqlType::Bool),
            ValueRef::Int(value) => (Constant::Int(value), SqlType::Int),
            ValueRef::Float(value) => (Constant::float(value), SqlType::Float),
            ValueRef::Decimal(value) => return Self::parameter_decimal(value.mantissa(), value.scale()),
            ValueRef::Text(text) => (Constant::Text(text.into()), SqlType::Unknown),
            ValueRef::Bytes(bytes) => (Constant::Bytes(bytes.into()), SqlType::Bytes),
            ValueRef::Uuid(uuid) => (Constant::Bytes(uuid.to_bytes().into()), SqlType::Uuid),
            ValueRef::Date(date) => (Constant::Date(date.days()), SqlType::Date),
            ValueRef::Timestamp(time) => (Constant::Micros(time.micros()), SqlType::TimestampTz),
        };
        Ok(Self::Constant(constant, ty))
    }

    /// A constant other than null, if it is exactly a value of that column type.
    pub fn to_value(&self, ty: Type) -> Option<Value> {
        let Self::Constant(constant, own) = self else { return None };
        let decimal = |digits| numeric::fit(Some(digits)).ok().map(|digits| Decimal::new(digits, own.numeric().scale));
        let column = |digits, precision, scale| {
            let value: Decimal = decimal(digits)?.rescale(scale)?;
            (numeric::digit_count(value.mantissa()) <= precision).then_some(Value::Decimal(value))
        };
        match (constant, ty) {
            (Constant::Bool(value), Type::Bool) => Some(Value::Bool(*value)),
            (Constant::Int(value), Type::Int) => Some(Value::Int(*value)),
            (Constant::Int(value), Type::Decimal { precision, scale }) => column((*value).into(), precision, scale),
            (Constant::Numeric(digits), Type::Int) => decimal(*digits)?.rescale(0)?.to_i64().map(Value::Int),
            (Constant::Numeric(digits), Type::Decimal { precision, scale }) => column(*digits, precision, scale),
            (Constant::Float(bits), Type::Float) => Some(Value::Float(f64::from_bits(*bits))),
            (Constant::Text(text), Type::Text) => Some(Value::Text(text.to_string())),
            (Constant::Bytes(bytes), Type::Bytes) => Some(Value::Bytes(bytes.to_vec())),
            (Constant::Bytes(bytes), Type::Uuid) => Some(Value::Uuid(Uuid::from_bytes((**bytes).try_into().ok()?))),
            (Constant::Date(days), Type::Date) => Date::from_days(*days).map(Value::Date),
            (Constant::Date(days), Type::Timestamp) => {
                Timestamp::from_micros(i64::from(*days).checked_mul(MICROS_PER_DAY)?).map(Value::Timestamp)
            }
            (Constant::Micros(micros), Type::Timestamp) if *own != SqlType::Time => {
                Timestamp::from_micros(*micros).map(Value::Timestamp)
            }
            _ => None,
        }
    }

    /// One cell of an array of `ty.arrow()`, as a constant.
    pub fn from_cell(array: &dyn Array, row: usize, ty: SqlType) -> Self {
        Self::Constant(Constant::from_cell(array, row, ty), ty)
    }

    /// True if there are no parts.
    pub fn and(parts: Vec<Self>) -> Self {
        fold::apply(Function::And, parts, SqlType::Bool)
    }

    /// False if there are no parts.
    pub fn or(parts: Vec<Self>) -> Self {
        fold::apply(Function::Or, parts, SqlType::Bool)
    }

    /// `NOT`.
    #[allow(clippy::should_implement_trait, reason = "it builds an expression, beside `and` and `or`")]
    pub fn not(self) -> Self {
        fold::apply(Function::Not, vec![self], SqlType::Bool)
    }

    /// `IS NULL`.
    pub fn is_null(self) -> Self {
        fold::apply(Function::IsNull, vec![self], SqlType::Bool)
    }

    /// A value whose bits order, hash and compare in Arrow as this one does in SQL. An interval becomes a decimal,
    /// and an array bytes.
    pub fn key(self) -> Result<Self> {
        match self.ty() {
            SqlType::Float | SqlType::Interval | SqlType::Array(_) => functions::call(functions::KEY, vec![self]),
            _ => Ok(self),
        }
    }

    /// Whether it may give another value each time, as `random()` does.
    pub fn is_volatile(&self) -> bool {
        self.any(&mut |expr| matches!(expr, Self::Call(function, ..) if function.is_volatile()))
    }

    /// False only if no values of its columns can make it fail.
    pub fn can_fail(&self) -> bool {
        self.any(&mut |expr| matches!(expr, Self::Call(function, arguments, ty) if function.can_fail(arguments, *ty)))
    }

    /// Whether it is a call that gives null whenever any argument is null.
    pub fn is_strict_call(&self) -> bool {
        matches!(self, Self::Call(function, ..) if function.is_strict())
    }

    /// Whether it, or any part of it, passes the test.
    #[recursive]
    pub fn any(&self, test: &mut dyn FnMut(&Self) -> bool) -> bool {
        test(self) || matches!(self, Self::Call(_, arguments, _) if arguments.iter().any(|part| part.any(test)))
    }

    pub(crate) fn constant(&self) -> Option<&Constant> {
        if let Self::Constant(constant, _) = self { Some(constant) } else { None }
    }

    pub(crate) fn constant_text(&self) -> Option<&str> {
        if let Self::Constant(Constant::Text(text), _) = self { Some(text) } else { None }
    }

    pub(crate) fn is_null_constant(&self) -> bool {
        matches!(self, Self::Constant(Constant::Null, _))
    }
}
