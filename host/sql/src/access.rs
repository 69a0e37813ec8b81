//! Which rows a scan's filters let it pass over. It only ever narrows the reading: the filters are still applied.

use std::collections::HashSet;
use std::ops::Bound::{self, Excluded, Included, Unbounded};

use datafusion::common::ScalarValue;
use datafusion::logical_expr::utils::{split_binary, split_conjunction};
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use wasmgrid_model::{CacheDef, Result, Schema};
use wasmgrid_record::{Type, Value};
use wasmgrid_store::{Rows, Snapshot};

use crate::parameters::value;

/// A longer list of values is left to the filter.
const LOOKUPS_MAX: usize = 1024;
/// An index is used where it leaves at most one row in this many to look at.
const INDEX_SHARE: u64 = 4;

/// The ways to find the rows that can pass some filters.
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
    pub fn new(schema: &Schema, filters: &[Expr]) -> Self {
        let mut access = Self::default();
        let mut bounded: Vec<(u16, Bound<Value>, Bound<Value>)> = Vec::new();
        for filter in filters.iter().flat_map(split_conjunction) {
            if let Some((column, values)) = listed(schema, filter) {
                let point = |value: &Value| range(column, Included(value.clone()), Included(value.clone()));
                access.ranges.push((column, values.iter().map(point).collect()));
                if column == schema.affinity {
                    access.keys = Some(values);
                }
            } else if let Some((column, low, high)) = bounds(schema, filter) {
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

fn range(column: u16, low: Bound<Value>, high: Bound<Value>) -> Rows {
    Rows::Range { column, low, high, affinity: None }
}

/// The column and the distinct values of `column = 1`, `column in (1, 2)` or several of those joined by `or`.
fn listed(schema: &Schema, filter: &Expr) -> Option<(u16, Vec<Value>)> {
    let mut literals: Vec<(u16, &ScalarValue)> = Vec::new();
    for choice in split_binary(filter, Operator::Or) {
        if let Expr::InList(list) = choice
            && !list.negated
        {
            let column = position(schema, &list.expr)?;
            for item in &list.list {
                literals.push((column, item.as_literal()?));
            }
        } else if let (column, Operator::Eq, literal) = comparison(schema, choice)? {
            literals.push((column, literal));
        } else {
            return None;
        }
    }
    let (column, _) = *literals.first()?;
    let ty = schema.column(column).ty;
    // The two zeros of a float differ as literals, but an index finds the same rows for each.
    if literals.len() > LOOKUPS_MAX || ty == Type::Float || literals.iter().any(|(other, _)| *other != column) {
        return None;
    }
    let mut seen = HashSet::new();
    let distinct = literals.iter().map(|(_, literal)| *literal).filter(|literal| seen.insert(*literal));
    Some((column, distinct.map(|literal| value(literal, ty)).collect::<Option<_>>()?))
}

/// The column and the bounds of a comparison with a literal.
fn bounds(schema: &Schema, filter: &Expr) -> Option<(u16, Bound<Value>, Bound<Value>)> {
    let (column, operator, literal) = comparison(schema, filter)?;
    let end = value(literal, schema.column(column).ty)?;
    // A strict bound of one zero of a float would hide the other from the filter.
    let strict = |end| if matches!(end, Value::Float(_)) { Included(end) } else { Excluded(end) };
    match operator {
        Operator::Eq => Some((column, Included(end.clone()), Included(end))),
        Operator::Lt => Some((column, Unbounded, strict(end))),
        Operator::LtEq => Some((column, Unbounded, Included(end))),
        Operator::Gt => Some((column, strict(end), Unbounded)),
        Operator::GtEq => Some((column, Included(end), Unbounded)),
        _ => None,
    }
}

/// The parts of `column < 1`, or of `1 > column` turned around.
pub fn comparison<'a>(schema: &Schema, filter: &'a Expr) -> Option<(u16, Operator, &'a ScalarValue)> {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = filter else { return None };
    match right.as_literal() {
        Some(literal) => Some((position(schema, left)?, *op, literal)),
        None => Some((position(schema, right)?, op.swap()?, left.as_literal()?)),
    }
}

fn position(schema: &Schema, expr: &Expr) -> Option<u16> {
    schema.find(&expr.try_as_col()?.name)
}
