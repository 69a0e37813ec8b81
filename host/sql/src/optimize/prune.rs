//! Drops the columns that nothing uses, and what computes them.

use crate::plan::{Column, ColumnSet, ExprExt, Join, Method, Op, Plan};

pub fn prune(mut plan: Plan, wanted: &ColumnSet) -> Plan {
    let is_wanted = |column: &Column| wanted.contains(&column.id);
    match &mut plan.op {
        Op::Scan(scan) => {
            let tested: ColumnSet = scan.filters.iter().flat_map(ExprExt::columns).collect();
            scan.read.retain(|(column, _)| is_wanted(column) || tested.contains(&column.id));
        }
        Op::Compute(columns) => columns.retain(|(column, _)| is_wanted(column)),
        Op::Aggregate(aggregate) => aggregate.calls.retain(|(column, _)| is_wanted(column)),
        Op::Window(window) => window.calls.retain(|(column, _)| is_wanted(column)),
        Op::Union(renaming) => {
            for sources in &mut renaming.sources {
                let mut columns = renaming.columns.iter();
                sources.retain(|_| columns.next().is_some_and(is_wanted));
            }
            renaming.columns.retain(is_wanted);
        }
        _ => {}
    }
    if matches!(plan.op, Op::Compute(_) | Op::Window(_)) && plan.op.defines().is_empty()
        || matches!(&plan.op, Op::Filter(conditions) if conditions.is_empty())
    {
        return prune(plan.inputs.remove(0), wanted);
    }
    let mut needed = match &plan.op {
        Op::Union(renaming) | Op::Keep(_, renaming) | Op::Recursive(_, renaming, _) => {
            renaming.sources.iter().flatten().copied().collect()
        }
        Op::Aggregate(_) => ColumnSet::new(),
        _ => wanted.clone(),
    };
    plan.op.exprs().into_iter().for_each(|expr| expr.collect_columns(&mut needed));
    if let Op::Join(Join { method: Method::Apply(outer), .. }) = &plan.op {
        needed.extend(outer.iter().map(|column| column.id));
    }
    let mut plan = plan.map_inputs(|input| prune(input, &needed));
    plan.columns.retain(is_wanted);
    plan
}
