//! From a syntax tree to an [`Expr`]. Every part of every node is either used or refused.

mod calls;
mod literals;
mod names;
mod predicates;
mod typed;

use recursive::recursive;
use sqlparser::ast::{self, BinaryOperator, TrimWhereField, UnaryOperator};
use wasmgrid_model::{Error, Result};

pub use self::names::column_name;
use crate::coerce::{self, unify_all};
use crate::fold::{apply, share};
use crate::functions::{ARRAY_OF, SLICE, SUBSCRIPT};
use crate::{Comparison, Expr, Function, SqlType, brief, call};

/// What an expression can refer to.
pub trait Scope {
    /// A column, by a name of one or more parts.
    fn column(&mut self, name: &[ast::Ident]) -> Result<Expr>;
    /// `$1` is number 0.
    fn parameter(&mut self, number: u16) -> Result<Expr>;
    /// Asked first about every call. It answers for aggregates, windows and `grouping()`, and leaves others to [`bind`].
    fn function(&mut self, call: &ast::Function) -> Result<Option<Expr>>;
    /// What a subquery gives, when it is used in this way.
    fn subquery(&mut self, query: &ast::Query, usage: Usage) -> Result<Expr>;
    /// The query's count of `COLLATE`s so far. The scope adds to it when it gives a value that may be under one.
    fn collations(&mut self) -> &mut usize;
}

/// How an expression uses a subquery.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Usage {
    /// Its one value.
    Value,
    /// `EXISTS`.
    Exists,
    /// `ARRAY(…)`.
    Array,
    /// Whether these values compare so with any row. `IN` is `Any(Eq)`, and `ALL` is the negation of an `Any`.
    Any(Comparison, Vec<Expr>),
    /// Whether these values compare so with its one row.
    Row(Comparison, Vec<Expr>),
}

/// Resolves an expression's names, functions and types.
pub fn bind(expr: &ast::Expr, scope: &mut dyn Scope) -> Result<Expr> {
    Binder { scope }.expr(expr)
}

struct Binder<'a> {
    scope: &'a mut dyn Scope,
}

impl Binder<'_> {
    #[recursive]
    fn expr(&mut self, expr: &ast::Expr) -> Result<Expr> {
        use ast::Expr as Node;
        match expr {
            Node::Identifier(name) => self.scope.column(std::slice::from_ref(name)),
            Node::CompoundIdentifier(name) => self.scope.column(name),
            Node::CompoundFieldAccess { root, access_chain } => self.access(root, access_chain),
            Node::Nested(inner) => self.expr(inner),
            Node::Value(value) => self.literal(&value.value),
            Node::TypedString(ast::TypedString { data_type, value, uses_odbc_syntax: false }) => {
                typed::cast(self.string(&value.value)?, data_type, false)
            }
            Node::Interval(interval) => self.interval(interval),
            Node::Cast { kind, expr, data_type, array: false, format: None } => self.cast(kind, expr, data_type),
            Node::UnaryOp { op, expr } => self.unary(op, expr),
            Node::BinaryOp { left, op, right } => self.binary(left, op, right),
            Node::Function(function) => self.function(function),
            Node::Case { case_token: _, end_token: _, operand, conditions, else_result } => {
                self.case(operand.as_deref(), conditions, else_result.as_deref())
            }
            Node::AtTimeZone { timestamp, time_zone } => self.call("timezone", [&**time_zone, timestamp]),
            Node::Extract { field, syntax: _, expr } => call("extract", vec![literals::field(field), self.expr(expr)?]),
            Node::Position { expr, r#in } => self.call("strpos", [&**r#in, expr]),
            Node::Substring { expr, substring_from: None, substring_for: Some(count), special: _, shorthand: _ } => {
                call("substr", vec![self.expr(expr)?, Expr::int(1), self.expr(count)?])
            }
            Node::Substring { expr, substring_from, substring_for, special: _, shorthand } => {
                let rest = [substring_from, substring_for].into_iter().filter_map(Option::as_deref);
                self.call(if *shorthand { "substr" } else { "substring" }, [&**expr].into_iter().chain(rest))
            }
            Node::Trim { trim_where, trim_what, expr, trim_characters: None } => {
                self.call(trim_name(trim_where), [&**expr].into_iter().chain(trim_what.as_deref()))
            }
            Node::Overlay { expr, overlay_what, overlay_from, overlay_for } => {
                self.call("overlay", [&**expr, overlay_what, overlay_from].into_iter().chain(overlay_for.as_deref()))
            }
            Node::Collate { expr, collation } => self.collate(expr, collation),
            Node::Array(ast::Array { elem, named: true }) if elem.is_empty() => {
                Err(Error::refused("an empty ARRAY[] has no type; write array[]::int[]"))
            }
            Node::Array(ast::Array { elem, named: true }) => self.call(ARRAY_OF, elem),
            Node::Subquery(query) => self.scope.subquery(query, Usage::Value),
            Node::Exists { subquery, negated } => Ok(negate(self.scope.subquery(subquery, Usage::Exists)?, *negated)),
            _ => self.predicate(expr),
        }
    }

    fn all<'a>(&mut self, exprs: impl IntoIterator<Item = &'a ast::Expr>) -> Result<Vec<Expr>> {
        exprs.into_iter().map(|expr| self.expr(expr)).collect()
    }

    fn call<'a>(&mut self, name: &str, arguments: impl IntoIterator<Item = &'a ast::Expr>) -> Result<Expr> {
        let before = *self.scope.collations();
        let arguments = self.all(arguments)?;
        self.check_collation(name, before)?;
        call(name, arguments)
    }

    /// Under `COLLATE "C"`, PostgreSQL knows the case and the kind of ASCII letters only.
    fn check_collation(&mut self, name: &str, before: usize) -> Result<()> {
        let minds = matches!(name, "lower" | "upper" | "initcap" | "ilike" | "~" | "~*") || name.starts_with("regexp_");
        if minds && *self.scope.collations() > before {
            return Err(Error::refused(format!(
                "{name} of text that may be under a COLLATE is not supported; leave the COLLATE out"
            )));
        }
        Ok(())
    }

    fn collate(&mut self, value: &ast::Expr, collation: &ast::ObjectName) -> Result<Expr> {
        let name = calls::plain_name(collation).map(str::to_ascii_lowercase);
        if !matches!(name.as_deref(), Some("c" | "posix" | "ucs_basic")) {
            let name = brief(collation);
            return Err(Error::refused(format!("COLLATE {name} is not supported; text is ordered by its bytes")));
        }
        *self.scope.collations() += 1;
        let value = self.expr(value)?;
        if matches!(value.ty(), SqlType::Unknown | SqlType::Array(crate::Element::Text)) {
            Ok(value)
        } else {
            value.coerce(SqlType::Text)
        }
    }

    fn unary(&mut self, operator: &UnaryOperator, operand: &ast::Expr) -> Result<Expr> {
        match (operator, bare(operand)) {
            (UnaryOperator::Not, _) => Ok(self.expr(operand)?.condition("NOT")?.not()),
            (
                UnaryOperator::Minus,
                ast::Expr::Value(ast::ValueWithSpan { value: ast::Value::Number(digits, false), .. }),
            ) => literals::number(&format!("-{digits}")),
            _ => self.call(&operator.to_string(), [operand]),
        }
    }

    fn binary(&mut self, left: &ast::Expr, operator: &BinaryOperator, right: &ast::Expr) -> Result<Expr> {
        let symbol = operator.to_string();
        match operator {
            BinaryOperator::And | BinaryOperator::Or => {
                let parts = vec![self.expr(left)?.condition(&symbol)?, self.expr(right)?.condition(&symbol)?];
                Ok(if *operator == BinaryOperator::And { Expr::and(parts) } else { Expr::or(parts) })
            }
            BinaryOperator::Overlaps => {
                Err(Error::refused("OVERLAPS is not supported; write start1 < end2 and start2 < end1"))
            }
            BinaryOperator::Spaceship => Err(Error::refused("there is no operator <=>; write IS NOT DISTINCT FROM")),
            _ if symbol.starts_with(char::is_alphabetic) => {
                Err(Error::refused(format!("the operator {} is not supported", brief(symbol))))
            }
            _ => match (Comparison::named(&symbol), predicates::matcher(&symbol)) {
                (Some(comparison), _) => self.comparison(left, comparison, right),
                (_, Some((name, negated))) => Ok(negate(self.call(name, [left, right])?, negated)),
                _ => self.call(&symbol, [left, right]),
            },
        }
    }

    fn case(
        &mut self,
        operand: Option<&ast::Expr>,
        arms: &[ast::CaseWhen],
        otherwise: Option<&ast::Expr>,
    ) -> Result<Expr> {
        let typed = |value: Expr| if value.ty() == SqlType::Unknown { value.coerce(SqlType::Text) } else { Ok(value) };
        let operand = operand.map(|operand| self.expr(operand).and_then(typed)).transpose()?;
        let (mut tests, mut results) = (Vec::new(), Vec::new());
        for ast::CaseWhen { condition, result } in arms {
            tests.push(self.expr(condition)?);
            results.push(self.expr(result)?);
        }
        results.push(otherwise.map_or(Ok(Expr::null(SqlType::Unknown)), |result| self.expr(result))?);
        let (mut results, ty) = unify_all(results, "CASE")?;
        let last = results.pop();
        share(operand.into_iter().collect(), |operand| {
            let mut arguments = Vec::new();
            for (test, result) in tests.into_iter().zip(results) {
                let test = match operand.first() {
                    Some(operand) => coerce::compare(Comparison::Eq, operand.clone(), test)?,
                    None => test.condition("WHEN")?,
                };
                arguments.extend([test, result]);
            }
            arguments.extend(last);
            Ok(apply(Function::Case, arguments, ty))
        })
    }

    /// `t.a[1]` and `(a)[2:3]`.
    fn access(&mut self, root: &ast::Expr, chain: &[ast::AccessExpr]) -> Result<Expr> {
        let refuse = || Error::refused("only an array has parts, and it takes one subscript, as in a[1] or a[2:3]");
        let Some((ast::AccessExpr::Subscript(subscript), fields)) = chain.split_last() else { return Err(refuse()) };
        let array = if fields.is_empty() {
            self.expr(root)?
        } else {
            let name = |part: Option<&ast::Expr>| match part {
                Some(ast::Expr::Identifier(name)) => Ok(name.clone()),
                _ => Err(refuse()),
            };
            let parts = [Some(root)].into_iter().chain(fields.iter().map(names::field));
            self.scope.column(&parts.map(name).collect::<Result<Vec<_>>>()?)?
        };
        array.ty().element().ok_or_else(refuse)?;
        let mut index = |index: Option<&ast::Expr>, missing| match index {
            Some(index) => crate::cast(self.expr(index)?, SqlType::Int),
            None => Ok(Expr::int(missing)),
        };
        match subscript {
            ast::Subscript::Index { index: at } => call(SUBSCRIPT, vec![array, index(Some(at), 1)?]),
            ast::Subscript::Slice { lower_bound, upper_bound, stride: None } => {
                call(SLICE, vec![array, index(lower_bound.as_ref(), 1)?, index(upper_bound.as_ref(), i64::MAX)?])
            }
            ast::Subscript::Slice { stride: Some(_), .. } => Err(refuse()),
        }
    }
}

fn trim_name(side: &Option<TrimWhereField>) -> &'static str {
    match side {
        None | Some(TrimWhereField::Both) => "btrim",
        Some(TrimWhereField::Leading) => "ltrim",
        Some(TrimWhereField::Trailing) => "rtrim",
    }
}

/// Without its parentheses.
fn bare(mut expr: &ast::Expr) -> &ast::Expr {
    while let ast::Expr::Nested(inner) = expr {
        expr = inner;
    }
    expr
}

fn negate(test: Expr, negated: bool) -> Expr {
    if negated { test.not() } else { test }
}

/// The error for syntax that has no meaning here.
fn unsupported(expr: &ast::Expr) -> Error {
    use ast::Expr as Node;
    Error::refused(match expr {
        Node::Tuple(_) => "a row such as (a, b) can only be compared; list its values one by one".into(),
        Node::Array(_) => "an array is written ARRAY[a, b], and has one dimension".into(),
        Node::RLike { .. } => "RLIKE and REGEXP are not supported; write text ~ pattern".into(),
        Node::InUnnest { .. } => "IN UNNEST is not supported; write = ANY (array)".into(),
        Node::GroupingSets(_) | Node::Cube(_) | Node::Rollup(_) => {
            "ROLLUP, CUBE and GROUPING SETS can only be items of GROUP BY".into()
        }
        Node::Wildcard(_) | Node::QualifiedWildcard(..) => "* is not a value; name a column".into(),
        Node::OuterJoin(_) => "(+) is not supported; write LEFT JOIN".into(),
        _ => format!("`{}` is not supported", brief(expr)),
    })
}
