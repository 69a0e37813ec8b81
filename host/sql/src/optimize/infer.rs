//! From `a = b` and `a = 47` follows `b = 47`, which lets both sides of a join be read by key.

use wasmgrid_expr::{Comparison, Expr, Function};

use super::push::push_more;
use crate::plan::{ExprExt, Join, JoinKind, Method, Op, Plan};

pub fn copy_constants(plan: Plan) -> Plan {
    // What is known at one end of a chain of joins has to travel down, and at the other end, up.
    across(across(plan).map_inputs(copy_constants))
}

fn across(mut plan: Plan) -> Plan {
    let Op::Join(join) = &plan.op else { return plan };
    if join.kind == JoinKind::Full || matches!(join.method, Method::Apply(_)) {
        return plan;
    }
    let to_right = copied(join, &plan.inputs[0], &plan.inputs[1]);
    let filters_left = matches!(join.kind, JoinKind::Inner | JoinKind::Semi);
    let to_left = if filters_left { copied(join, &plan.inputs[1], &plan.inputs[0]) } else { Vec::new() };
    let sides = std::mem::take(&mut plan.inputs).into_iter().zip([to_left, to_right]);
    plan.inputs = sides.map(|(side, conditions)| push_more(side, conditions)).collect();
    plan
}

/// The conditions on one side's columns, said of the other side's columns that the join equates them with.
fn copied(join: &Join, from: &Plan, to: &Plan) -> Vec<Expr> {
    let (mut known, mut copies, targets) = (Vec::new(), Vec::new(), to.column_set());
    collect(from, &mut known);
    for condition in &join.condition {
        let Expr::Call(Function::Compare(Comparison::Eq), sides, _) = condition else { continue };
        for (source, target) in [(&sides[0], &sides[1]), (&sides[1], &sides[0])] {
            if source.as_column().is_none() || !target.as_column().is_some_and(|id| targets.contains(&id)) {
                continue;
            }
            for mut copy in known.iter().filter(|it| it.columns() == source.columns()).map(|it| Expr::clone(it)) {
                copy.replace(&mut |part| part.as_column().map(|_| target.clone()));
                copies.push(copy);
            }
        }
    }
    copies
}

/// The comparisons of a column with constants that hold for every row of a plan in which that column is not null.
fn collect<'a>(plan: &'a Plan, known: &mut Vec<&'a Expr>) {
    let is_simple = |condition: &&Expr| match condition {
        Expr::Call(Function::Compare(_) | Function::InList, values, _) => {
            values
                .iter()
                .filter(|value| !value.columns().is_empty())
                .map(Expr::as_column)
                .map(|id| id.is_some())
                .eq([true])
                && !condition.is_volatile()
        }
        _ => false,
    };
    match &plan.op {
        Op::Scan(scan) => known.extend(scan.filters.iter().filter(is_simple)),
        Op::Compute(_) | Op::Filter(_) | Op::Sort(..) | Op::Limit(..) | Op::Window(_) | Op::Expand(_) | Op::Join(_) => {
            plan.inputs.iter().for_each(|input| collect(input, known));
        }
        _ => {}
    }
}
