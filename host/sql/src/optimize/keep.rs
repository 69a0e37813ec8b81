//! Decides what is run once and kept: a `WITH` with several uses, and what a repeated part of a plan would repeat in vain.

use std::collections::HashMap;

use wasmgrid_expr::{ColumnId, Expr};

use crate::plan::{ExprExt, Join, JoinKey, JoinKind, Labels, Method, Op, Plan};

/// Whether an operator runs its second input many times.
fn repeats(op: &Op) -> bool {
    matches!(op, Op::Recursive(..) | Op::Join(Join { method: Method::Apply(_), .. }))
}

/// Lets the rewrites reach into each `WITH` that is read only once.
pub fn release_single_uses(plan: Plan) -> Plan {
    fn release(plan: Plan, uses: &HashMap<ColumnId, usize>, repeated: bool) -> Plan {
        let mut repeated_inputs = [repeated, repeated || repeats(&plan.op)].into_iter();
        let mut plan = plan.map_inputs(|input| release(input, uses, repeated_inputs.next().unwrap_or(repeated)));
        match &plan.op {
            Op::Keep(id, renaming) if uses[id] == 1 && !(repeated && plan.is_volatile()) => {
                let values = renaming.columns.iter().zip(&renaming.sources[0]);
                let values = values.map(|(column, source)| (*column, Expr::Column(*source, column.ty))).collect();
                plan.inputs.remove(0).compute(values)
            }
            _ => plan,
        }
    }
    let mut uses = HashMap::new();
    for node in plan.nodes() {
        if let Op::Keep(id, _) = node.op {
            *uses.entry(id).or_default() += 1;
        }
    }
    if uses.is_empty() { plan } else { release(plan, &uses, false) }
}

/// Afterwards, a repeated part reads caches and views only through `Keep`s.
pub fn keep_invariants(plan: Plan, labels: &mut Labels) -> Plan {
    visit(plan, labels, false)
}

fn visit(mut plan: Plan, labels: &mut Labels, repeated: bool) -> Plan {
    let is_invariant = || matches!(plan.op, Op::Keep(..)) || plan.free().is_empty() && !plan.is_volatile();
    let is_trivial = matches!(&plan.op, Op::Values(columns, _) if columns.is_empty());
    if repeated && !is_trivial && is_invariant() {
        return visit(plan, labels, false).keep(labels.id());
    }
    let repeated_inputs = [repeated, repeated || repeats(&plan.op)];
    let inputs = std::mem::take(&mut plan.inputs).into_iter().zip(repeated_inputs);
    plan.inputs = inputs.map(|(input, repeated)| visit(input, labels, repeated)).collect();
    if repeated { look_up(plan) } else { plan }
}

/// Has kept rows found through a hash table, which is kept too.
fn look_up(mut plan: Plan) -> Plan {
    let kept: Vec<bool> = plan.inputs.iter().map(|input| matches!(input.op, Op::Keep(..))).collect();
    match (&mut plan.op, &kept[..]) {
        (Op::Filter(conditions), [true]) => {
            let inner = plan.inputs[0].column_set();
            if conditions.iter().filter_map(|it| JoinKey::of(it, &inner)).any(|key| !key.left.columns().is_empty()) {
                let join = Plan::one_row().join(JoinKind::Inner, plan.inputs.remove(0), std::mem::take(conditions));
                return Plan { columns: plan.columns, rows: plan.rows, ..join };
            }
        }
        (Op::Join(Join { method: Method::Apply(_), .. }), _) => {}
        (Op::Join(join), [_, true]) => join.method = Method::BuildRight,
        (Op::Join(join), [true, false]) if join.kind == JoinKind::Inner => join.method = Method::BuildLeft,
        _ => {}
    }
    plan
}
