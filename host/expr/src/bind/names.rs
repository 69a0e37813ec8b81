//! The name of a result's column that has no alias.

use sqlparser::ast::{self, Expr, SelectItem, SetExpr};

use super::{trim_name, typed};

/// What PostgreSQL calls the column that this expression gives, or `?column?`.
pub fn column_name(expr: &Expr) -> String {
    own_name(expr).or_else(|| fallback(expr)).unwrap_or_else(|| "?column?".into())
}

/// A name that also shows through a cast or a `CASE` around it.
fn own_name(expr: &Expr) -> Option<String> {
    let name = match expr {
        Expr::Identifier(name) => &name.value,
        Expr::CompoundIdentifier(parts) => &parts.last()?.value,
        Expr::CompoundFieldAccess { root, access_chain } => {
            return own_name(access_chain.iter().rev().find_map(field).unwrap_or(root));
        }
        Expr::Function(function) => &function.name.0.last()?.as_ident()?.value,
        Expr::Nested(inner) | Expr::Cast { expr: inner, .. } | Expr::Collate { expr: inner, .. } => {
            return own_name(inner);
        }
        Expr::Case { else_result, .. } => return own_name(else_result.as_deref()?),
        Expr::Subquery(query) => return first_column(&query.body),
        Expr::Exists { negated: false, .. } => "exists",
        Expr::Array(_) => "array",
        Expr::AtTimeZone { .. } => "timezone",
        Expr::Extract { .. } => "extract",
        Expr::Position { .. } => "position",
        Expr::Substring { .. } => "substring",
        Expr::Overlay { .. } => "overlay",
        Expr::Trim { trim_where, .. } => trim_name(trim_where),
        _ => return None,
    };
    Some(name.into())
}

/// What follows a dot.
pub(super) fn field(step: &ast::AccessExpr) -> Option<&Expr> {
    if let ast::AccessExpr::Dot(field) = step { Some(field) } else { None }
}

fn fallback(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Nested(inner) | Expr::Collate { expr: inner, .. } => fallback(inner),
        Expr::Cast { data_type, .. } | Expr::TypedString(ast::TypedString { data_type, .. }) => {
            Some(typed::column_name(data_type))
        }
        Expr::Interval(_) => Some("interval".into()),
        Expr::Case { .. } => Some("case".into()),
        _ => None,
    }
}

fn first_column(body: &SetExpr) -> Option<String> {
    match body {
        SetExpr::Select(select) => match select.projection.first()? {
            SelectItem::UnnamedExpr(expr) => Some(column_name(expr)),
            SelectItem::ExprWithAlias { alias, .. } => Some(alias.value.clone()),
            _ => None,
        },
        SetExpr::Query(query) => first_column(&query.body),
        SetExpr::SetOperation { left, .. } => first_column(left),
        SetExpr::Values(_) => Some("column1".into()),
        _ => None,
    }
}
