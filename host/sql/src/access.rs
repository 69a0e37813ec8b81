//! Which rows a scan's filters let it pass over, and which of those filters the store can apply by itself.

use std::collections::HashSet;
use std::ops::Bound::{self, Excluded, Included, Unbounded};

use wasmgrid_expr::{Comparison, Constant, Expr, Function};
use wasmgrid_model::{CacheDef, Result};
use wasmgrid_record::{Type, Value};
use wasmgrid_store::{Condition, Rows, Snapshot, Test};

use crate::plan::{ExprExt, Scan};

/// A longer list of values is left to the filter.
const LOOKUPS_MAX: usize = 1024;
/// The store gets shorter lists as conditions. It prepares each for every key that is looked up.
const LISTED_MAX: usize = 16;
/// An index is used where it leaves at most one row in this many to look at.
const INDEX_SHARE: u64 = 4;

/// The ways to find the rows that can pass some filters. They only narrow the reading: the filters are still applied.
#[derive(Debug, Default)]
pub struct Access {
    /// The only affinity keys that those rows can have.
    pub keys: Option<Vec<Value>>,
    /// For some columns, ranges that hold them all and do not overlap.
    ranges: Vec<(u16, Vec<Rows>)>,
}

/// An index that is worth using on one snapshot.
pub struct IndexUse<'a> {
    pub column: u16,
    /// About how many rows it leaves to look at.
    pub rows: u64,
    ranges: &'a [Rows],
}

impl Access {
    /// `filters` are the scan's, with their parameters filled in.
    pub fn new(scan: &Scan, filters: &[Expr]) -> Self {
        let mut access = Self::default();
        let mut bounded: Vec<(u16, Bound<Value>, Bound<Value>)> = Vec::new();
        for filter in filters {
            if let Some((column, values)) = listed(scan, filter) {
                let point = |value: &Value| range(column, Included(value.clone()), Included(value.clone()));
                access.ranges.push((column, values.iter().map(point).collect()));
                if column == scan.cache.schema.affinity {
                    access.keys = Some(values);
                }
            } else if let Some((column, low, high)) = bounds(scan, filter) {
                match bounded.iter_mut().find(|(other, ..)| *other == column) {
                    None => bounded.push((column, low, high)),
                    Some((_, end @ Unbounded, _)) if low != Unbounded => *end = low,
                    Some((_, _, end @ Unbounded)) => *end = high,
                    Some(_) => {}
                }
            }
        }
        access.ranges.extend(bounded.into_iter().map(|(column, low, high)| (column, vec![range(column, low, high)])));
        access
    }

    /// What to read of a snapshot.
    pub fn rows(&self, cache: &CacheDef, snapshot: &Snapshot) -> Result<Vec<Rows>> {
        if let Some(keys) = &self.keys {
            return Ok(keys.iter().cloned().map(Rows::Affinity).collect());
        }
        Ok(self.index(cache, snapshot)?.map_or_else(|| vec![Rows::All], |index| index.ranges.to_vec()))
    }

    /// The snapshot's best index, if one is cheaper than reading all rows.
    pub fn index(&self, cache: &CacheDef, snapshot: &Snapshot) -> Result<Option<IndexUse<'_>>> {
        let indexed = &snapshot.cache(cache.id)?.schema.indexes;
        let mut best: Option<IndexUse<'_>> = None;
        for (column, ranges) in self.ranges.iter().filter(|(column, _)| indexed.contains(column)) {
            let examined = |rows: &Rows| snapshot.rows_examined(cache.id, rows.clone());
            let rows = ranges.iter().map(examined).sum::<Result<u64>>()?;
            if rows <= best.as_ref().map_or(snapshot.len(cache.id) / INDEX_SHARE, |best| best.rows) {
                best = Some(IndexUse { column: *column, rows, ranges });
            }
        }
        Ok(best)
    }
}

/// Takes out the filters that the store can apply, which then skips segments and tests rows before it decodes them.
/// None of them can fail, so they may be tested before the rest.
pub fn conditions(scan: &Scan, filters: &mut Vec<Expr>) -> Vec<Condition> {
    let mut conditions: Vec<Condition> = Vec::new();
    filters.retain(|filter| {
        let Some((column, test)) = test(scan, filter) else { return true };
        let earlier = conditions.iter_mut().find(|other| other.column == column).map(|other| &mut other.test);
        match (earlier, test) {
            (Some(Test::Range { high: end @ Unbounded, .. }), Test::Range { low: Unbounded, high }) => *end = high,
            (Some(Test::Range { low: end @ Unbounded, .. }), Test::Range { low, high: Unbounded }) => *end = low,
            (_, test) => conditions.push(Condition { column, test }),
        }
        false
    });
    conditions.sort_by_key(|it| matches!(it.test, Test::Prefix(_) | Test::Suffix(_) | Test::Contains(_)));
    conditions
}

fn test(scan: &Scan, filter: &Expr) -> Option<(u16, Test)> {
    let short = |filter| listed(scan, filter).filter(|(_, values)| values.len() <= LISTED_MAX);
    let Expr::Call(function, arguments, _) = filter else { return None };
    let (column, test) = match (function, &arguments[..]) {
        (Function::IsNull, [value]) => return Some((position(scan, value)?, Test::Null)),
        (Function::Not, [Expr::Call(Function::IsNull, value, _)]) => {
            return Some((position(scan, &value[0])?, Test::NotNull));
        }
        (Function::Not, [list]) => short(list).map(|(column, values)| (column, Test::NotIn(values)))?,
        (Function::Compare(Comparison::Ne), _) => {
            let (column, _, constant) = comparison(scan, filter)?;
            (column, Test::NotIn(vec![constant.to_value(scan.cache.schema.column(column).ty)?]))
        }
        (Function::Compare(_), _) => {
            bounds(scan, filter).map(|(column, low, high)| (column, Test::Range { low, high }))?
        }
        (Function::Builtin(builtin), [text, Expr::Constant(Constant::Text(pattern), _)])
            if builtin.name() == "like" =>
        {
            (position(scan, text)?, like(pattern)?)
        }
        _ => short(filter).map(|(column, values)| (column, Test::In(values)))?,
    };
    // The store tells NaNs apart.
    (scan.cache.schema.column(column).ty != Type::Float).then_some((column, test))
}

/// A pattern that is plain text with a `%` at one end or both.
fn like(pattern: &str) -> Option<Test> {
    let text = Some(pattern.trim_matches('%')).filter(|text| !text.is_empty() && !text.contains(['%', '_', '\\']))?;
    match (pattern.starts_with('%'), pattern.ends_with('%')) {
        (true, true) => Some(Test::Contains(text.into())),
        (true, false) => Some(Test::Suffix(text.into())),
        (false, true) => Some(Test::Prefix(text.into())),
        (false, false) => None,
    }
}

fn range(column: u16, low: Bound<Value>, high: Bound<Value>) -> Rows {
    Rows::Range { column, low, high, affinity: None }
}

/// The column and the distinct values of `column = 1`, `column in (1, 2)` or several of those joined by `or`.
fn listed(scan: &Scan, filter: &Expr) -> Option<(u16, Vec<Value>)> {
    let choices =
        if let Expr::Call(Function::Or, choices, _) = filter { choices } else { std::slice::from_ref(filter) };
    let mut constants: Vec<(u16, &Expr)> = Vec::new();
    for choice in choices {
        if let Expr::Call(Function::InList, values, _) = choice {
            let column = position(scan, &values[0])?;
            constants.extend(values[1..].iter().map(|item| (column, item)));
        } else if let (column, Comparison::Eq, constant) = comparison(scan, choice)? {
            constants.push((column, constant));
        } else {
            return None;
        }
    }
    let (column, _) = *constants.first()?;
    let ty = scan.cache.schema.column(column).ty;
    // The two zeros of a float differ as constants, but an index finds the same rows for each.
    if constants.len() > LOOKUPS_MAX || ty == Type::Float || constants.iter().any(|(other, _)| *other != column) {
        return None;
    }
    let mut values: Vec<Value> = constants.iter().map(|(_, constant)| constant.to_value(ty)).collect::<Option<_>>()?;
    if values.len() > 1 {
        let mut seen = HashSet::new();
        values.retain(|value| seen.insert(value.to_string()));
    }
    Some((column, values))
}

/// The column and the bounds of a comparison with a constant.
fn bounds(scan: &Scan, filter: &Expr) -> Option<(u16, Bound<Value>, Bound<Value>)> {
    let (column, comparison, constant) = comparison(scan, filter)?;
    let end = constant.to_value(scan.cache.schema.column(column).ty)?;
    // A strict bound of one zero of a float would hide the other from the filter.
    let strict = |end| if matches!(end, Value::Float(_)) { Included(end) } else { Excluded(end) };
    match comparison {
        Comparison::Eq => Some((column, Included(end.clone()), Included(end))),
        Comparison::Lt => Some((column, Unbounded, strict(end))),
        Comparison::Le => Some((column, Unbounded, Included(end))),
        Comparison::Gt => Some((column, strict(end), Unbounded)),
        Comparison::Ge => Some((column, Included(end), Unbounded)),
        Comparison::Ne => None,
    }
}

/// The parts of `column < 1`, or of `1 > column` turned around.
fn comparison<'a>(scan: &Scan, filter: &'a Expr) -> Option<(u16, Comparison, &'a Expr)> {
    let Expr::Call(Function::Compare(comparison), sides, _) = filter else { return None };
    match position(scan, &sides[0]) {
        Some(column) => Some((column, *comparison, &sides[1])),
        None => Some((position(scan, &sides[1])?, comparison.swapped(), &sides[0])),
    }
}

fn position(scan: &Scan, value: &Expr) -> Option<u16> {
    scan.read.iter().find(|(column, _)| value.as_column() == Some(column.id)).map(|(_, at)| *at)
}
