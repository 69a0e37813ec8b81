//! Turns a subquery that refers to the outer row into a plain join, in the shapes where that is known to be right.
//!
//! The shapes are those in which every reference is in a condition that can be lifted to the top of the subquery. Any
//! other is run once for each distinct outer value.

use wasmgrid_expr::{Comparison, Constant, Expr, Function, SqlType};

use crate::plan::{ColumnSet, ExprExt, Join, JoinKey, JoinKind, Labels, Limit, Method, Op, Plan};

pub fn decorrelate(plan: Plan, labels: &mut Labels) -> Plan {
    let mut plan = plan.map_inputs(|input| decorrelate(input, labels));
    let (Op::Join(join), [left, right]) = (&mut plan.op, &mut plan.inputs[..]) else { return plan };
    if matches!(join.kind, JoinKind::Semi | JoinKind::Anti | JoinKind::Mark(_, None)) && join.condition.is_empty() {
        *right = for_existence(std::mem::replace(right, Plan::one_row()));
    }
    let outer = &right.free() & &left.column_set();
    if outer.is_empty() {
        return plan;
    }
    let mut lifter = Lifter { outer: &outer, labels };
    if !right.is_volatile()
        && let Some(flat) = lifter.flatten(left, join.clone(), right.clone())
    {
        return flat;
    }
    join.method = Method::Apply(left.columns.iter().filter(|column| outer.contains(&column.id)).copied().collect());
    plan
}

/// A plan that has a row exactly when this one has.
fn for_existence(mut plan: Plan) -> Plan {
    let takes_first = |limit: &Limit| {
        limit.offset == Expr::int(0) && matches!(limit.count, Expr::Constant(Constant::Int(1..) | Constant::Null, _))
    };
    match &plan.op {
        Op::Limit(limit, _) if takes_first(limit) => for_existence(plan.inputs.remove(0)),
        Op::Compute(_) | Op::Sort(..) | Op::Window(_) => for_existence(plan.inputs.remove(0)),
        _ => plan,
    }
}

struct Lifter<'a> {
    outer: &'a ColumnSet,
    labels: &'a mut Labels,
}

impl Lifter<'_> {
    fn flatten(&mut self, left: &Plan, mut join: Join, mut right: Plan) -> Option<Plan> {
        let is_inner = join.kind == JoinKind::Inner;
        let has_one_row = matches!(&right.op, Op::Aggregate(it) if it.keys.is_empty());
        match right.op {
            // What is computed for each row of the subquery is computed for each row of the join instead.
            Op::Compute(columns) if is_inner => {
                let after = std::mem::take(&mut join.condition);
                Some(self.flatten(left, join, right.inputs.remove(0))?.compute(columns).filter(after))
            }
            Op::Expand(expand) if is_inner => {
                let after = std::mem::take(&mut join.condition);
                Some(self.flatten(left, join, right.inputs.remove(0))?.under(Op::Expand(expand)).filter(after))
            }
            Op::Values(columns, mut rows) if is_inner && rows.len() == 1 => {
                Some(left.clone().compute(columns.into_iter().zip(rows.remove(0)).collect()).filter(join.condition))
            }
            Op::Aggregate(_) if is_inner && has_one_row => Some(self.totals(left, right)?.filter(join.condition)),
            _ => {
                let (right, lifted) = self.lift(right)?;
                Some(left.clone().join(join.kind, right, [lifted, join.condition].concat()))
            }
        }
    }

    /// Joins an aggregate with no keys. It has a row even for an outer row that nothing matches.
    fn totals(&mut self, left: &Plan, mut right: Plan) -> Option<Plan> {
        let Op::Aggregate(aggregate) = &mut right.op else { return None };
        let mut totals = Vec::new();
        for (column, call) in &mut aggregate.calls {
            let matched = self.labels.column(self.labels.of(column.id).to_owned(), column.ty);
            totals.push((std::mem::replace(column, matched), call.or_empty(matched)));
        }
        let (right, lifted) = self.lift_over_groups(right)?;
        Some(left.clone().join(JoinKind::Left, right, lifted).compute(totals))
    }

    fn refers(&self, expr: &Expr) -> bool {
        !expr.columns().is_disjoint(self.outer)
    }

    /// A plan with no outer reference, and the conditions under which its rows are this one's.
    fn lift(&mut self, mut plan: Plan) -> Option<(Plan, Vec<Expr>)> {
        if plan.free().is_disjoint(self.outer) {
            return Some((plan, Vec::new()));
        }
        let mut own = Vec::new();
        let through = match &mut plan.op {
            Op::Filter(condition) | Op::Join(Join { kind: JoinKind::Inner, condition, .. }) => {
                own.extend(condition.extract_if(.., |part| self.refers(part)));
                plan.inputs.len()
            }
            Op::Join(join) if join.kind != JoinKind::Full && plan.inputs[1].free().is_disjoint(self.outer) => 1,
            Op::Compute(_) | Op::Expand(_) | Op::Sort(_, None) => 1,
            Op::Aggregate(aggregate) if !aggregate.keys.is_empty() => return self.lift_over_groups(plan),
            Op::Window(_) => return self.lift_over_groups(plan),
            _ => return None,
        };
        if plan.op.exprs().into_iter().any(|expr| self.refers(expr)) {
            return None;
        }
        let (mut lifted, mut inputs) = (Vec::new(), Vec::new());
        for (at, input) in plan.inputs.into_iter().enumerate() {
            let (input, conditions) = if at < through { self.lift(input)? } else { (input, Vec::new()) };
            lifted.extend(conditions);
            inputs.push(input);
        }
        Some((Plan::new(plan.op, inputs), [lifted, own].concat()))
    }

    /// An equality with an outer value picks whole groups or partitions, once its inner value is one of their keys.
    fn lift_over_groups(&mut self, mut plan: Plan) -> Option<(Plan, Vec<Expr>)> {
        if plan.op.exprs().into_iter().any(|expr| self.refers(expr)) {
            return None;
        }
        let (input, mut lifted) = self.lift(plan.inputs.remove(0))?;
        let inner = input.column_set();
        for condition in lifted.iter_mut().filter(|condition| !condition.columns().is_disjoint(&inner)) {
            let JoinKey { left, right, nulls_match } = JoinKey::of(condition, &inner)?;
            match &mut plan.op {
                Op::Aggregate(aggregate) => {
                    let label = right.display(&|id| self.labels.of(id).to_owned());
                    let key = aggregate.keys.push_mut((self.labels.column(label, right.ty()), right)).0;
                    let equals = if nulls_match { Function::Same } else { Function::Compare(Comparison::Eq) };
                    *condition = Expr::Call(equals, vec![left, key.expr()], SqlType::Bool);
                }
                Op::Window(window) => window.partition.push(right),
                _ => return None,
            }
        }
        Some((input.under(plan.op), lifted))
    }
}
