//! Tests: comparisons of values and rows, `IS`, `IN`, `BETWEEN`, `LIKE`, `ANY` and `ALL`.

use sqlparser::ast;
use wasmgrid_model::{Error, Result, SqlState};

use super::calls::plain_call;
use super::{Binder, Usage, bare, negate, unsupported};
use crate::coerce::{self, same_width};
use crate::fold::{apply, share};
use crate::functions::{ARRAY_OF, array_and_element};
use crate::{Comparison, Constant, Expr, Function, PgKind, SqlType, call, compare_rows};

/// The function behind an operator that matches a pattern, and whether the operator negates it.
pub(super) fn matcher(symbol: &str) -> Option<(&'static str, bool)> {
    let name = match symbol.trim_start_matches('!') {
        "~~" => "like",
        "~~*" => "ilike",
        "~" => "~",
        "~*" => "~*",
        _ => return None,
    };
    Some((name, symbol.starts_with('!')))
}

impl Binder<'_> {
    pub(super) fn predicate(&mut self, expr: &ast::Expr) -> Result<Expr> {
        use ast::Expr as Node;
        let (test, negated) = match expr {
            Node::IsNull(value) => (Expr::and(self.row(value)?.into_iter().map(Expr::is_null).collect()), false),
            Node::IsNotNull(value) => (Expr::or(self.row(value)?.into_iter().map(Expr::is_null).collect()), true),
            Node::IsTrue(value) => (self.is(value, Expr::bool(true))?, false),
            Node::IsNotTrue(value) => (self.is(value, Expr::bool(true))?, true),
            Node::IsFalse(value) => (self.is(value, Expr::bool(false))?, false),
            Node::IsNotFalse(value) => (self.is(value, Expr::bool(false))?, true),
            Node::IsUnknown(value) => (self.is(value, Expr::null(SqlType::Bool))?, false),
            Node::IsNotUnknown(value) => (self.is(value, Expr::null(SqlType::Bool))?, true),
            Node::IsNotDistinctFrom(left, right) => (self.same(left, right)?, false),
            Node::IsDistinctFrom(left, right) => (self.same(left, right)?, true),
            Node::InList { expr, list, negated } => (self.in_list(expr, list)?, *negated),
            Node::InSubquery { expr, subquery, negated } => {
                let usage = Usage::Any(Comparison::Eq, self.row(expr)?);
                (self.scope.subquery(subquery, usage)?, *negated)
            }
            Node::Between { expr, negated, low, high } => (self.between(expr, low, high)?, *negated),
            Node::Like { negated, any, expr, pattern, escape_char } => {
                (self.like("like", *negated, *any, expr, pattern, escape_char)?, false)
            }
            Node::ILike { negated, any, expr, pattern, escape_char } => {
                (self.like("ilike", *negated, *any, expr, pattern, escape_char)?, false)
            }
            Node::SimilarTo { negated, expr, pattern, escape_char } => {
                (self.like("similar to", *negated, false, expr, pattern, escape_char)?, false)
            }
            Node::AnyOp { left, compare_op, right, is_some: _ } => (self.any(left, compare_op, right, false)?, false),
            Node::AllOp { left, compare_op, right } => (self.any(left, compare_op, right, true)?, true),
            _ => return Err(unsupported(expr)),
        };
        Ok(negate(test, negated))
    }

    /// The values of `(a, b)` or `ROW(a, b)`, or else the one value.
    fn row(&mut self, expr: &ast::Expr) -> Result<Vec<Expr>> {
        self.all(row_items(expr).unwrap_or_else(|| vec![expr]))
    }

    fn is(&mut self, value: &ast::Expr, truth: Expr) -> Result<Expr> {
        coerce::same(self.expr(value)?.condition("IS TRUE, IS FALSE or IS UNKNOWN")?, truth)
    }

    fn same(&mut self, left: &ast::Expr, right: &ast::Expr) -> Result<Expr> {
        check_shapes(left, right)?;
        let (left, right) = (self.row(left)?, self.row(right)?);
        same_width(&left, &right)?;
        Ok(Expr::and(
            left.into_iter().zip(right).map(|(left, right)| coerce::same(left, right)).collect::<Result<_>>()?,
        ))
    }

    pub(super) fn comparison(&mut self, left: &ast::Expr, comparison: Comparison, right: &ast::Expr) -> Result<Expr> {
        if let (Some(_), ast::Expr::Subquery(query)) = (row_items(left), bare(right)) {
            let usage = Usage::Row(comparison, self.row(left)?);
            return self.scope.subquery(query, usage);
        }
        check_shapes(left, right)?;
        if row_items(left).is_none() {
            let sides = self.all([left, right])?;
            let is_quoted = |side: &Expr| side.ty() == SqlType::Unknown;
            return call(comparison.symbol(), self.beside_real(sides, is_quoted)?);
        }
        compare_rows(comparison, self.row(left)?, self.row(right)?)
    }

    fn in_list(&mut self, value: &ast::Expr, items: &[ast::Expr]) -> Result<Expr> {
        if row_items(value).is_none() {
            let mut values = self.all([value].into_iter().chain(items))?;
            if items.len() > 1 && self.operands.iter().rev().take(values.len()).all(|ty| ty.kind <= PgKind::Float4) {
                values = self.beside_real(values, |item| item.constant().is_some())?;
            }
            return coerce::in_list(values.remove(0), values);
        }
        let value_row = self.row(value)?;
        let rows = items.iter().map(|item| check_shapes(value, item).and_then(|()| self.row(item)));
        let rows: Vec<Vec<Expr>> = rows.collect::<Result<_>>()?;
        share(value_row, |value| {
            let tests = rows.into_iter().map(|row| compare_rows(Comparison::Eq, value.clone(), row));
            Ok(Expr::or(tests.collect::<Result<_>>()?))
        })
    }

    fn between(&mut self, value: &ast::Expr, low: &ast::Expr, high: &ast::Expr) -> Result<Expr> {
        let (low, symmetric) = match low {
            ast::Expr::Prefixed { prefix, value } if prefix.value.ends_with("symmetric") => {
                (&**value, prefix.value == "symmetric")
            }
            _ => (low, false),
        };
        let within = |value: &Expr, low: Expr, high: Expr| {
            let above = coerce::compare(Comparison::Ge, value.clone(), low)?;
            Ok(Expr::and(vec![above, coerce::compare(Comparison::Le, value.clone(), high)?]))
        };
        let (value, low, high) = (self.expr(value)?, self.expr(low)?, self.expr(high)?);
        if !symmetric {
            return share(vec![value], |value| within(&value[0], low, high));
        }
        share(vec![value, low, high], |it| {
            Ok(Expr::or(vec![
                within(&it[0], it[1].clone(), it[2].clone())?,
                within(&it[0], it[2].clone(), it[1].clone())?,
            ]))
        })
    }

    fn like(
        &mut self,
        name: &str,
        negated: bool,
        any: bool,
        text: &ast::Expr,
        pattern: &ast::Expr,
        escape: &Option<ast::ValueWithSpan>,
    ) -> Result<Expr> {
        // The parser takes `ALL (array)` and `SOME (array)` here for calls.
        let listed = |name| plain_call(pattern, name).filter(|items| items.len() == 1).map(|items| items[0]);
        match (any.then_some(pattern).or_else(|| listed("some")), listed("all"), escape) {
            (Some(patterns), _, None) => return self.matches_any(name, negated, text, patterns),
            (_, Some(patterns), None) => return Ok(self.matches_any(name, !negated, text, patterns)?.not()),
            (None, None, _) => {}
            _ => return Err(Error::refused("ESCAPE cannot follow ANY or ALL")),
        }
        let before = *self.scope.collations();
        let mut arguments = self.all([text, pattern])?;
        arguments.extend(escape.as_ref().map(|escape| self.literal(&escape.value)).transpose()?);
        self.check_collation(name, before)?;
        Ok(negate(call(name, arguments)?, negated))
    }

    /// `ANY`, of the operator's negation if `inverted`.
    fn any(
        &mut self,
        left: &ast::Expr,
        operator: &ast::BinaryOperator,
        right: &ast::Expr,
        inverted: bool,
    ) -> Result<Expr> {
        let symbol = operator.to_string();
        let Some(comparison) = Comparison::named(&symbol) else {
            let (name, negated) = matcher(&symbol).ok_or_else(|| {
                Error::refused(format!("{symbol} ANY is not supported")).with_state(SqlState::FEATURE_NOT_SUPPORTED)
            })?;
            return self.matches_any(name, negated != inverted, left, right);
        };
        let comparison = if inverted { comparison.negated() } else { comparison };
        if let ast::Expr::Subquery(query) = bare(right) {
            let usage = Usage::Any(comparison, self.row(left)?);
            return self.scope.subquery(query, usage);
        }
        let (value, array) = (self.expr(left)?, self.expr(right)?);
        if array.ty().element().is_none() && array.ty() != SqlType::Unknown {
            return Err(Error::refused(format!("ANY and ALL take an array or a subquery, not {}", array.ty())));
        }
        if let (Comparison::Eq, Ok(items)) = (comparison, elements(array.clone()))
            && !items.is_empty()
        {
            return coerce::in_list(value, items);
        }
        let mut arguments = vec![array, value];
        array_and_element(&mut arguments)?;
        arguments.reverse();
        Ok(apply(Function::Any(comparison), arguments, SqlType::Bool))
    }

    fn matches_any(&mut self, name: &str, negated: bool, text: &ast::Expr, patterns: &ast::Expr) -> Result<Expr> {
        let refuse = || {
            Error::refused("a pattern's ANY or ALL takes a list such as ARRAY['a%', 'b%']; or write EXISTS")
                .with_state(SqlState::FEATURE_NOT_SUPPORTED)
        };
        if let ast::Expr::Subquery(_) = bare(patterns) {
            return Err(refuse());
        }
        let before = *self.scope.collations();
        let (text, patterns) = (self.expr(text)?, self.expr(patterns)?.coerce(SqlType::Text.array()?)?);
        self.check_collation(name, before)?;
        let patterns = elements(patterns).map_err(|_| refuse())?;
        share(vec![text], |text| {
            let test = |pattern| Ok(negate(call(name, vec![text[0].clone(), pattern])?, negated));
            Ok(Expr::or(patterns.into_iter().map(test).collect::<Result<_>>()?))
        })
    }
}

fn row_items(expr: &ast::Expr) -> Option<Vec<&ast::Expr>> {
    match bare(expr) {
        ast::Expr::Tuple(items) => Some(items.iter().collect()),
        other => plain_call(other, "row"),
    }
}

fn check_shapes(left: &ast::Expr, right: &ast::Expr) -> Result<()> {
    if row_items(left).is_some() != row_items(right).is_some() {
        return Err(Error::refused("a row can only be compared with another row, or with a subquery on its right"));
    }
    Ok(())
}

/// The elements of an array that is written out, or else the array.
fn elements(array: Expr) -> Result<Vec<Expr>, Expr> {
    match array {
        Expr::Constant(Constant::Array(items), SqlType::Array(element)) => {
            Ok(items.iter().map(|item| Expr::Constant(item.clone(), element.ty())).collect())
        }
        Expr::Call(Function::Builtin(builtin), items, _) if builtin.name() == ARRAY_OF => Ok(items),
        other => Err(other),
    }
}
