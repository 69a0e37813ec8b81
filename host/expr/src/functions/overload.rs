//! How the tables of functions describe an overload.

use arrow_array::ArrayRef;
use wasmgrid_model::Result;

use crate::eval::Call;
use crate::{Element, Expr, Numeric, SqlType};

/// Among an overload's arguments, a decimal of any scale.
pub(super) const NUMERIC: SqlType = SqlType::Numeric(Numeric::INT);
/// Among an overload's arguments, an array of any type.
pub(super) const ARRAY: SqlType = SqlType::Array(Element::Text);
/// Among an overload's arguments, any value, which is not coerced.
pub(super) const ANY: SqlType = SqlType::Unknown;

type Kernel = fn(&Call<'_>) -> Result<ArrayRef>;

pub(crate) struct Overload {
    pub name: &'static str,
    pub takes: &'static [SqlType],
    /// How many of the last arguments may be left out.
    optional: usize,
    /// Whether the last argument may be repeated.
    variadic: bool,
    pub binding: Binding,
    /// Whether any null argument gives null.
    pub strict: bool,
    pub volatile: bool,
    /// With this many arguments, it gets the session's time zone as one more, unless that is UTC.
    pub zone_at: Option<usize>,
    /// Given the arguments and the result's type.
    pub can_fail: fn(&[Expr], SqlType) -> bool,
}

pub(crate) enum Binding {
    Gives(SqlType, Kernel),
    /// A function works out the type. It may also check or change the arguments.
    Derives(fn(&mut Vec<Expr>) -> Result<SqlType>, Kernel),
    /// The call stands for another expression.
    Rewrites(fn(Vec<Expr>) -> Result<Expr>),
}

pub(super) const fn function(
    name: &'static str,
    takes: &'static [SqlType],
    gives: SqlType,
    kernel: Kernel,
) -> Overload {
    Overload::new(name, takes, Binding::Gives(gives, kernel))
}

pub(super) const fn derived(
    name: &'static str,
    takes: &'static [SqlType],
    derive: fn(&mut Vec<Expr>) -> Result<SqlType>,
    kernel: Kernel,
) -> Overload {
    Overload::new(name, takes, Binding::Derives(derive, kernel))
}

pub(super) const fn rewrite(
    name: &'static str,
    takes: &'static [SqlType],
    to: fn(Vec<Expr>) -> Result<Expr>,
) -> Overload {
    Overload::new(name, takes, Binding::Rewrites(to))
}

impl Overload {
    const fn new(name: &'static str, takes: &'static [SqlType], binding: Binding) -> Self {
        Self {
            name,
            takes,
            optional: 0,
            variadic: false,
            binding,
            strict: true,
            volatile: false,
            zone_at: None,
            can_fail: |_, _| true,
        }
    }

    pub const fn optional(self, optional: usize) -> Self {
        Self { optional, ..self }
    }

    pub const fn variadic(self) -> Self {
        Self { variadic: true, ..self }
    }

    /// Its kernel sees null arguments.
    pub const fn takes_nulls(self) -> Self {
        Self { strict: false, ..self }
    }

    pub const fn volatile(self) -> Self {
        Self { volatile: true, ..self }
    }

    pub const fn zoned(self, at: usize) -> Self {
        Self { zone_at: Some(at), ..self }
    }

    /// It never fails.
    pub const fn safe(self) -> Self {
        self.fails_if(|_, _| false)
    }

    pub const fn fails_if(self, can_fail: fn(&[Expr], SqlType) -> bool) -> Self {
        Self { can_fail, ..self }
    }

    pub fn takes_count(&self, count: usize) -> bool {
        count + self.optional >= self.takes.len() && (self.variadic || count <= self.takes.len())
    }

    pub fn takes_at(&self, at: usize) -> SqlType {
        self.takes[at.min(self.takes.len() - 1)]
    }
}
