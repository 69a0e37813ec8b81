//! The types of `$1`, `$2` and so on, and inferring those that a client left open.

use std::cell::{Cell, RefCell};

use wasmgrid_expr::{Conversion, Expr, Function, PgKind, PgType, SqlType};
use wasmgrid_model::{Error, Result, SqlState};

use crate::plan::Plan;

/// What binding knows of a statement's parameters.
pub struct Parameters {
    types: RefCell<Vec<(SqlType, PgType)>>,
    /// How many are still to be inferred.
    open: Cell<usize>,
}

impl Parameters {
    /// For a run with values of these types. Text that has none takes one from each use, as a quoted literal does.
    pub fn of(types: impl IntoIterator<Item = SqlType>) -> Self {
        Self { types: RefCell::new(types.into_iter().map(|ty| (ty, PgType::of(ty))).collect()), open: Cell::new(0) }
    }

    /// With the types that the statement was prepared for.
    pub fn declared(mut self, declared: &[PgType]) -> Self {
        self.types.get_mut().iter_mut().zip(declared).for_each(|((ty, own), declared)| *own = declared.fitted(*ty));
        self
    }

    /// Binds a statement that has no values yet. As in PostgreSQL, a parameter that is given no type takes that of its
    /// first use that needs one. With none, it is text.
    pub fn infer<T>(given: &[Option<PgType>], mut bind: impl FnMut(&Self) -> Result<T>) -> Result<(Vec<PgType>, T)> {
        let typed = |types: &[PgType]| Self::of(types.iter().map(|ty| ty.sql_type())).declared(types);
        let mut types: Vec<PgType> = given.iter().map(|ty| ty.unwrap_or(PgKind::Unknown.into())).collect();
        if given.contains(&None) {
            let first = Self { open: Cell::new(given.iter().filter(|ty| ty.is_none()).count()), ..typed(&types) };
            bind(&first)?;
            let or_text = |(_, ty): (_, PgType)| if ty.kind == PgKind::Unknown { PgKind::Text.into() } else { ty };
            types = first.types.into_inner().into_iter().map(or_text).collect();
        }
        bind(&typed(&types)).map(|bound| (types, bound))
    }

    pub(super) fn get(&self, number: u16) -> Result<(Expr, PgType)> {
        let found = self.types.borrow().get(usize::from(number)).copied();
        let missing =
            || Error::refused(format!("${} has no value", u32::from(number) + 1)).with_state(SqlState::SYNTAX_ERROR);
        found.map(|(ty, declared)| (Expr::Parameter(number, ty), declared)).ok_or_else(missing)
    }

    /// Takes note of the types that a value has given to open parameters, beside values of the types `near`.
    pub(super) fn note(&self, value: &Expr, near: &[PgType]) {
        if self.open.get() == 0 {
            return;
        }
        value.any(&mut |part| {
            let (number, ty) = match part {
                Expr::Parameter(number, ty) => (number, *ty),
                // A decimal is bound as text, since its places are not known yet, and so is a time that needs a zone.
                Expr::Call(Function::Cast(conversion), arguments, ty) => match (&arguments[..], PgType::of(*ty).kind) {
                    ([Expr::Parameter(number, SqlType::Text), ..], PgKind::Numeric | PgKind::TimestampTz)
                        if *conversion != Conversion::Try =>
                    {
                        (number, *ty)
                    }
                    _ => return false,
                },
                _ => return false,
            };
            let known = &mut self.types.borrow_mut()[usize::from(*number)];
            if known.0 == SqlType::Unknown && ty != SqlType::Unknown {
                let declared = PgType::near(ty, near);
                *known = (declared.sql_type(), declared);
                self.open.set(self.open.get() - 1);
            }
            false
        });
    }

    /// The same for what clauses have coerced, such as `LIMIT` and `UNION`.
    pub(super) fn note_plan(&self, plan: &Plan) {
        for node in plan.nodes().take_while(|_| self.open.get() > 0) {
            node.op.exprs().into_iter().for_each(|value| self.note(value, &[]));
        }
    }
}
