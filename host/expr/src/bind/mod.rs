//! From a syntax tree to an [`Expr`]. Every part of every node is either used or refused.

mod calls;
mod declare;
mod literals;
mod names;
mod predicates;
mod typed;

use recursive::recursive;
use sqlparser::ast::{self, BinaryOperator, TrimWhereField, UnaryOperator};
use wasmgrid_model::{Error, Result, SqlState};

pub use self::declare::{before_cast, exported};
pub use self::names::column_name;
use crate::coerce::{self, unify_all};
use crate::fold::{apply, share};
use crate::functions::{ARRAY_OF, SLICE, SUBSCRIPT};
use crate::{Comparison, Expr, Function, PgKind, PgType, SqlType, brief, call};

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

    /// PostgreSQL's type for the value that the scope gave last, if that says more than the value's own.
    fn declared(&mut self) -> Option<PgType> {
        None
    }

    /// Shows the scope a value that may have given a parameter its type, and the types that stood beside that.
    fn infer(&mut self, _value: &Expr, _near: &[PgType]) {}

    /// The name of the object with an OID, or the OID of the one with a name, as a `regclass` or its like needs.
    fn object(&mut self, kind: PgKind, _value: Expr) -> Result<Expr> {
        Err(Error::refused(format!("{} is not supported here", kind.name()))
            .with_state(SqlState::FEATURE_NOT_SUPPORTED))
    }

    /// The names that [`function`](Self::function) answers for, to suggest for one that is misspelt.
    fn function_names(&self) -> Vec<&'static str> {
        Vec::new()
    }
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
    bind_declared(expr, scope).map(|(value, _)| value)
}

/// The same, with the type that PostgreSQL gives it.
pub fn bind_declared(expr: &ast::Expr, scope: &mut dyn Scope) -> Result<(Expr, PgType)> {
    let mut binder = Binder { scope, operands: Vec::new(), stated: None };
    Ok((binder.expr(expr)?, binder.last()))
}

struct Binder<'a> {
    scope: &'a mut dyn Scope,
    /// The types of the operands so far, of each node that is being bound.
    operands: Vec<PgType>,
    /// The type of the node that has just been bound, where it does not follow from its operands'.
    stated: Option<PgType>,
}

impl Binder<'_> {
    #[recursive]
    fn expr(&mut self, expr: &ast::Expr) -> Result<Expr> {
        let first = self.operands.len();
        let value = self.node(expr)?;
        self.declare(expr, value, first)
    }

    fn column(&mut self, name: &[ast::Ident]) -> Result<Expr> {
        self.scope.column(name).map(|value| self.scoped(value))
    }

    fn node(&mut self, expr: &ast::Expr) -> Result<Expr> {
        use ast::Expr as Node;
        match expr {
            Node::Identifier(name) => self.column(std::slice::from_ref(name)),
            Node::CompoundIdentifier(name) => self.column(name),
            Node::CompoundFieldAccess { root, access_chain } => self.access(root, access_chain),
            Node::Nested(inner) => self.expr(inner),
            Node::Value(value) => self.literal(&value.value),
            Node::TypedString(ast::TypedString { data_type, value, uses_odbc_syntax: false }) => {
                let text = self.string(&value.value)?;
                self.cast_to(text, PgKind::Unknown.into(), typed::named(data_type)?, false)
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
                Err(Error::refused("an empty ARRAY[] has no type; write array[]::int[]")
                    .with_state(SqlState::INDETERMINATE_DATATYPE))
            }
            Node::Array(ast::Array { elem, named: true }) => self.call(ARRAY_OF, elem),
            Node::Subquery(query) => self.scope.subquery(query, Usage::Value).map(|value| self.scoped(value)),
            Node::Exists { subquery, negated } => Ok(negate(self.scope.subquery(subquery, Usage::Exists)?, *negated)),
            _ => self.predicate(expr),
        }
    }

    fn all<'a>(&mut self, exprs: impl IntoIterator<Item = &'a ast::Expr>) -> Result<Vec<Expr>> {
        exprs.into_iter().map(|expr| self.expr(expr)).collect()
    }

    fn call<'a>(&mut self, name: &str, arguments: impl IntoIterator<Item = &'a ast::Expr>) -> Result<Expr> {
        let before = *self.scope.collations();
        let first = self.operands.len();
        let mut arguments = self.all(arguments)?;
        self.check_collation(name, before)?;
        let types = &self.operands[first..];
        let joins_text = name == "||" && arguments.iter().all(|value| value.ty().element().is_none());
        if joins_text || matches!(name, "concat" | "concat_ws" | "format") {
            let printed = arguments.into_iter().zip(types).map(|(value, ty)| declare::printed(value, *ty, self.scope));
            arguments = printed.collect::<Result<_>>()?;
        }
        let counts_from_zero = matches!(name, "array_lower" | "array_upper" | "array_position")
            && types.first().is_some_and(|ty| ty.kind.is_vector());
        let value = call(name, arguments)?;
        if counts_from_zero { call("-", vec![value, Expr::int(1)]) } else { Ok(value) }
    }

    /// Under `COLLATE "C"`, PostgreSQL knows the case and the kind of ASCII letters only.
    fn check_collation(&mut self, name: &str, before: usize) -> Result<()> {
        let minds = matches!(name, "lower" | "upper" | "initcap" | "ilike" | "~" | "~*") || name.starts_with("regexp_");
        if minds && *self.scope.collations() > before {
            return Err(Error::refused(format!(
                "{name} of text that may be under a COLLATE is not supported; leave the COLLATE out"
            ))
            .with_state(SqlState::FEATURE_NOT_SUPPORTED));
        }
        Ok(())
    }

    fn collate(&mut self, value: &ast::Expr, collation: &ast::ObjectName) -> Result<Expr> {
        let name = calls::plain_name(collation).map(str::to_ascii_lowercase);
        if name.as_deref() == Some("default") {
            return self.expr(value);
        }
        if !matches!(name.as_deref(), Some("c" | "posix" | "ucs_basic")) {
            let name = brief(collation);
            return Err(Error::refused(format!("COLLATE {name} is not supported; text is ordered by its bytes"))
                .with_state(SqlState::FEATURE_NOT_SUPPORTED));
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
        let symbol = match operator {
            BinaryOperator::PGCustomBinaryOperator(parts) => {
                parts.join(".").trim_start_matches("pg_catalog.").to_owned()
            }
            _ => operator.to_string(),
        };
        match operator {
            BinaryOperator::And | BinaryOperator::Or => {
                let parts = vec![self.expr(left)?.condition(&symbol)?, self.expr(right)?.condition(&symbol)?];
                Ok(if *operator == BinaryOperator::And { Expr::and(parts) } else { Expr::or(parts) })
            }
            BinaryOperator::Overlaps => {
                Err(Error::refused("OVERLAPS is not supported; write start1 < end2 and start2 < end1")
                    .with_state(SqlState::FEATURE_NOT_SUPPORTED))
            }
            BinaryOperator::Spaceship => Err(Error::refused("there is no operator <=>; write IS NOT DISTINCT FROM")
                .with_state(SqlState::UNDEFINED_FUNCTION)),
            _ if symbol.starts_with(char::is_alphabetic) => {
                Err(Error::refused(format!("the operator {} is not supported", brief(symbol)))
                    .with_state(SqlState::FEATURE_NOT_SUPPORTED))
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
        let (mut tests, mut results, mut declared) = (Vec::new(), Vec::new(), Vec::new());
        for ast::CaseWhen { condition, result } in arms {
            tests.push(self.expr(condition)?);
            results.push(self.expr(result)?);
            declared.push(self.last());
        }
        results.push(otherwise.map_or(Ok(Expr::null(SqlType::Unknown)), |result| self.expr(result))?);
        declared.push(otherwise.map_or(PgKind::Unknown.into(), |_| self.last()));
        self.stated = declared.into_iter().reduce(PgType::common);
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

    /// `t.a[1]`, `(a)[2:3]`, and the `x` or `n` of what `_pg_expandarray` gives.
    fn access(&mut self, root: &ast::Expr, chain: &[ast::AccessExpr]) -> Result<Expr> {
        let refuse = || Error::refused("only an array has parts, and it takes one subscript, as in a[1] or a[2:3]");
        let Some((ast::AccessExpr::Subscript(subscript), fields)) = chain.split_last() else {
            let [ast::AccessExpr::Dot(ast::Expr::Identifier(name))] = chain else { return Err(refuse()) };
            let (at, pair) =
                (["x", "n"].iter().position(|own| *own == name.value).ok_or_else(refuse)?, self.expr(root)?);
            return match self.last().kind {
                PgKind::Record => call(SUBSCRIPT, vec![pair, Expr::int(at as i64 + 1)]),
                _ => Err(refuse()),
            };
        };
        let (array, ty) = if fields.is_empty() {
            (self.expr(root)?, self.last())
        } else {
            let name = |part: Option<&ast::Expr>| match part {
                Some(ast::Expr::Identifier(name)) => Ok(name.clone()),
                _ => Err(refuse()),
            };
            let parts = [Some(root)].into_iter().chain(fields.iter().map(names::field));
            let array = self.scope.column(&parts.map(name).collect::<Result<Vec<_>>>()?)?;
            let ty = self.scope.declared().unwrap_or(PgType::of(array.ty()));
            (array, ty)
        };
        array.ty().element().ok_or_else(refuse)?;
        let mut index = |index: Option<&ast::Expr>, missing| match index {
            Some(index) if ty.kind.is_vector() => {
                call("+", vec![crate::cast(self.expr(index)?, SqlType::Int)?, Expr::int(1)])
            }
            Some(index) => crate::cast(self.expr(index)?, SqlType::Int),
            None => Ok(Expr::int(missing)),
        };
        let value = match subscript {
            ast::Subscript::Index { index: at } => call(SUBSCRIPT, vec![array, index(Some(at), 1)?]),
            ast::Subscript::Slice { lower_bound, upper_bound, stride: None } => {
                call(SLICE, vec![array, index(lower_bound.as_ref(), 1)?, index(upper_bound.as_ref(), i64::MAX)?])
            }
            ast::Subscript::Slice { stride: Some(_), .. } => Err(refuse()),
        }?;
        self.stated = ty.element().map(|element| PgType { is_array: value.ty().element().is_some(), ..element });
        Ok(value)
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
    .with_state(SqlState::FEATURE_NOT_SUPPORTED)
}
