//! The type that PostgreSQL gives each expression. Clients are told it, and a few meanings depend on it.

use sqlparser::ast;
use wasmgrid_model::{Error, Result, SqlState};

use super::calls::plain_name;
use super::{Binder, Scope};
use crate::functions::{REAL, REAL_DIGITS, REAL_TEXT};
use crate::{Constant, Expr, PgKind, PgType, SqlType, call};

/// The functions that give the common type of their arguments.
const OF_ARGUMENTS: [&str; 12] = [
    "abs",
    "array_append",
    "array_cat",
    "array_prepend",
    "array_remove",
    "coalesce",
    "gcd",
    "greatest",
    "lcm",
    "least",
    "mod",
    "nullif",
];

/// A value as a client gets it, and its type there: what only the catalogs use becomes text.
pub fn exported(value: Expr, ty: PgType, scope: &mut dyn Scope) -> Result<(Expr, PgType)> {
    if !ty.kind.is_internal() {
        return Ok((value, ty));
    }
    Ok((printed(value, ty, scope)?.coerce(SqlType::Text)?, PgKind::Text.into()))
}

/// A value that is ready for a cast which knows only the type that holds it.
pub fn before_cast(value: Expr, from: PgType, to: SqlType, scope: &mut dyn Scope) -> Result<Expr> {
    match (from.kind, to) {
        (_, SqlType::Text) => printed(value, from, scope),
        (PgKind::Float4, SqlType::Numeric(_)) if !from.is_array => call(REAL_DIGITS, vec![value]),
        _ => Ok(value),
    }
}

/// A value as text, if it prints otherwise than the type that holds it does.
pub(super) fn printed(value: Expr, ty: PgType, scope: &mut dyn Scope) -> Result<Expr> {
    match ty.kind {
        kind if kind == PgKind::Record || kind.names_object() && ty.is_array => {
            let message = format!("a value of type {ty} cannot be shown; select its parts, or cast each to text");
            Err(Error::refused(message).with_state(SqlState::FEATURE_NOT_SUPPORTED))
        }
        kind if kind.names_object() => scope.object(kind, value),
        kind if kind.is_vector() => call("array_to_string", vec![value, Expr::text(" ")]),
        PgKind::Float4 if !ty.is_array => call(REAL_TEXT, vec![value]),
        _ => Ok(value),
    }
}

impl Binder<'_> {
    /// The type of the expression that was bound last.
    pub(super) fn last(&self) -> PgType {
        self.operands.last().copied().unwrap_or(PgKind::Unknown.into())
    }

    /// A value that the scope has just given.
    pub(super) fn scoped(&mut self, value: Expr) -> Expr {
        self.stated = Some(self.scope.declared().unwrap_or(PgType::of(value.ty())));
        value
    }

    /// Replaces the types of a node's operands, which start at `first`, with its own.
    pub(super) fn declare(&mut self, node: &ast::Expr, mut value: Expr, first: usize) -> Result<Expr> {
        use ast::Expr as Node;
        let operands = &self.operands[first..];
        if operands.contains(&PgKind::Unknown.into()) {
            // `varchar` has no operators of its own, and a function's int is most often an `integer`.
            let near = |ty: &PgType| if ty.kind == PgKind::Varchar { PgKind::Text.into() } else { *ty };
            let mut near: Vec<PgType> = operands.iter().map(near).collect();
            near.extend(
                (!near.iter().any(|ty| ty.sql_type() == SqlType::Int || ty.is_array))
                    .then_some(PgType::from(PgKind::Int4)),
            );
            self.scope.infer(&value, &near);
        }
        let common = operands.iter().copied().reduce(PgType::common).unwrap_or(PgKind::Unknown.into());
        let is_real = operands.iter().all(|ty| matches!(ty.kind, PgKind::Float4 | PgKind::Unknown));
        let ty = match (self.stated.take(), node, value.ty()) {
            (Some(stated), ..) => stated,
            (_, Node::Nested(_) | Node::Collate { .. }, _) => common,
            (_, Node::Array(_), _) => common.array(),
            (_, Node::Function(it), _) if plain_name(&it.name).is_some_and(|name| OF_ARGUMENTS.contains(&name)) => {
                common
            }
            (_, Node::UnaryOp { .. } | Node::BinaryOp { .. }, ty) => match (ty, common.kind) {
                (SqlType::Float, PgKind::Float4) if is_real && !is_power(node) => {
                    value = call(REAL, vec![value])?;
                    common
                }
                (SqlType::Int, PgKind::Unknown | PgKind::Date) => PgKind::Int4.into(),
                (SqlType::Int | SqlType::Array(_), PgKind::Int2 | PgKind::Int4) => common,
                _ => PgType::of(ty),
            },
            (.., SqlType::Int) => PgKind::Int4.into(),
            (.., ty) => PgType::of(ty),
        };
        let fits = !matches!(value, Expr::Constant(Constant::Int(int), _) if !ty.kind.holds(int));
        self.operands.truncate(first);
        self.operands.push(if fits { ty.fitted(value.ty()) } else { PgKind::Int8.into() });
        Ok(value)
    }

    /// Reads the literals among the values that were bound last as `real`s, if one of them is that.
    pub(super) fn beside_real(&self, values: Vec<Expr>, is_literal: fn(&Expr) -> bool) -> Result<Vec<Expr>> {
        if !self.operands.iter().rev().take(values.len()).any(|ty| *ty == PgKind::Float4.into()) {
            return Ok(values);
        }
        values.into_iter().map(|value| if is_literal(&value) { call(REAL, vec![value]) } else { Ok(value) }).collect()
    }
}

fn is_power(node: &ast::Expr) -> bool {
    use ast::{BinaryOperator, UnaryOperator};
    matches!(
        node,
        ast::Expr::BinaryOp { op: BinaryOperator::PGExp, .. }
            | ast::Expr::UnaryOp { op: UnaryOperator::PGSquareRoot | UnaryOperator::PGCubeRoot, .. }
    )
}
