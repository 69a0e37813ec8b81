//! The expressions in a plan: finding them, and what rewrites need to know of one.

use std::collections::BTreeSet;

use wasmgrid_expr::{ColumnId, Constant, Expr, Function};

use super::{Bound, Exchange, JoinKind, Op, Route};

pub type ColumnSet = BTreeSet<ColumnId>;

/// Writes `exprs` and `exprs_mut` from one list, so that they cannot differ.
macro_rules! exprs {
    ($name:ident $(, $mutable:tt)?) => {
        /// The operator's own expressions.
        pub fn $name(&$($mutable)? self) -> Vec<&$($mutable)? Expr> {
            let (mut found, mut keys) = (Vec::new(), Vec::new());
            match self {
                Self::Scan(scan) => found.extend(&$($mutable)? scan.filters),
                Self::Values(_, rows) => found.extend(rows.into_iter().flatten()),
                Self::Expand(expand) => {
                    for series in &$($mutable)? expand.series {
                        found.extend(&$($mutable)? series.arguments);
                    }
                }
                Self::Filter(exprs)
                | Self::Recursive(_, _, Some(exprs))
                | Self::Exchange(Exchange { route: Route::Hash(exprs), .. }) => found.extend(exprs),
                Self::Compute(columns) => found.extend(columns.into_iter().map(|(_, value)| value)),
                Self::Join(join) => {
                    found.extend(&$($mutable)? join.condition);
                    if let JoinKind::Mark(_, test) = &$($mutable)? join.kind {
                        found.extend(test);
                    }
                }
                Self::Aggregate(aggregate) => {
                    for (_, key) in &$($mutable)? aggregate.keys {
                        found.push(key);
                    }
                    for (_, call) in &$($mutable)? aggregate.calls {
                        found.extend(&$($mutable)? call.arguments);
                        found.extend(&$($mutable)? call.distinct);
                        keys.extend(&$($mutable)? call.order);
                    }
                }
                Self::Window(window) => {
                    found.extend(&$($mutable)? window.partition);
                    keys.extend(&$($mutable)? window.order);
                    for (_, call) in &$($mutable)? window.calls {
                        found.extend(&$($mutable)? call.arguments);
                        for bound in [&$($mutable)? call.frame.start, &$($mutable)? call.frame.end] {
                            match bound {
                                Bound::Unbounded => {}
                                Bound::Rows { offset, .. } | Bound::Groups { offset, .. } => found.push(offset),
                                Bound::Range { key, limit, valid } => found.extend([key, limit, valid]),
                            }
                        }
                    }
                }
                Self::Sort(order, Some(limit)) | Self::Limit(limit, order) => {
                    found.extend([&$($mutable)? limit.offset, &$($mutable)? limit.count]);
                    keys.extend(order);
                }
                Self::Sort(order, None) | Self::Exchange(Exchange { route: Route::Merge(order), .. }) => keys.extend(order),
                Self::View(..) | Self::Union(_) | Self::Keep(..) | Self::Recursive(..) | Self::Work(..) => {}
                Self::Once | Self::EachPartition(_) | Self::Write(_) | Self::Exchange(_) => {}
            }
            found.extend(keys.into_iter().map(|key| &$($mutable)? key.value));
            found
        }
    };
}

#[allow(clippy::into_iter_on_ref, reason = "the macro needs one spelling for both kinds of reference")]
impl Op {
    exprs!(exprs);
    exprs!(exprs_mut, mut);
}

pub trait ExprExt {
    fn collect_columns(&self, into: &mut ColumnSet);
    fn columns(&self) -> ColumnSet;
    /// The column that it is, if it is nothing more.
    fn as_column(&self) -> Option<ColumnId>;
    fn is_true(&self) -> bool;
    /// Its calls and values.
    fn size(&self) -> usize;
    /// Replaces the largest parts for which `with` has a replacement.
    fn replace(&mut self, with: &mut dyn FnMut(&Expr) -> Option<Expr>);
    /// Whether it cannot be true when all these columns are null.
    fn rejects_nulls(&self, columns: &ColumnSet) -> bool;
}

impl ExprExt for Expr {
    fn collect_columns(&self, into: &mut ColumnSet) {
        match self {
            Self::Column(id, _) => drop(into.insert(*id)),
            Self::Call(_, arguments, _) => arguments.iter().for_each(|argument| argument.collect_columns(into)),
            Self::Constant(..) | Self::Parameter(..) => {}
        }
    }

    fn columns(&self) -> ColumnSet {
        let mut found = ColumnSet::new();
        self.collect_columns(&mut found);
        found
    }

    fn as_column(&self) -> Option<ColumnId> {
        if let Self::Column(id, _) = self { Some(*id) } else { None }
    }

    fn is_true(&self) -> bool {
        matches!(self, Self::Constant(Constant::Bool(true), _))
    }

    fn size(&self) -> usize {
        1 + if let Self::Call(_, arguments, _) = self { arguments.iter().map(Self::size).sum() } else { 0 }
    }

    fn replace(&mut self, with: &mut dyn FnMut(&Expr) -> Option<Expr>) {
        if let Some(replacement) = with(self) {
            *self = replacement;
        } else if let Self::Call(_, arguments, _) = self {
            arguments.iter_mut().for_each(|argument| argument.replace(with));
        }
    }

    fn rejects_nulls(&self, columns: &ColumnSet) -> bool {
        match self {
            Self::Call(Function::And, parts, _) => parts.iter().any(|part| part.rejects_nulls(columns)),
            Self::Call(Function::Or, parts, _) => parts.iter().all(|part| part.rejects_nulls(columns)),
            Self::Call(Function::Not, parts, _) if matches!(parts[0], Self::Call(Function::IsNull, ..)) => {
                matches!(&parts[0], Self::Call(_, tested, _) if is_null_with(&tested[0], columns))
            }
            _ => is_null_with(self, columns),
        }
    }
}

fn is_null_with(expr: &Expr, nulls: &ColumnSet) -> bool {
    match expr {
        Expr::Column(id, _) => nulls.contains(id),
        Expr::Call(Function::InList, arguments, _) => is_null_with(&arguments[0], nulls),
        Expr::Call(_, arguments, _) => expr.is_strict_call() && arguments.iter().any(|it| is_null_with(it, nulls)),
        Expr::Constant(..) | Expr::Parameter(..) => false,
    }
}

/// The conditions that must all hold for one to. What every branch of an `OR` demands is taken out of it.
pub fn conjuncts(condition: Expr) -> Vec<Expr> {
    match condition {
        Expr::Call(Function::And, parts, _) => parts.into_iter().flat_map(conjuncts).collect(),
        Expr::Call(Function::Or, branches, _) => {
            let mut branches: Vec<Vec<Expr>> = branches.into_iter().map(conjuncts).collect();
            // One that can fail may be guarded by another in its branch.
            let is_shared = |part: &&Expr| {
                !part.is_volatile() && !part.can_fail() && branches[1..].iter().all(|branch| branch.contains(part))
            };
            let mut shared: Vec<Expr> = branches[0].iter().filter(is_shared).cloned().collect();
            branches.iter_mut().for_each(|branch| branch.retain(|part| !shared.contains(part)));
            if !branches.iter().any(Vec::is_empty) {
                shared.push(Expr::or(branches.into_iter().map(Expr::and).collect()));
            }
            shared
        }
        _ if condition.is_true() => Vec::new(),
        _ => vec![condition],
    }
}
