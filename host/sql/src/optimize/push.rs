//! Moves each condition as far down as it means the same, and makes inner joins of the outer ones that it leaves no padded row of.

use wasmgrid_expr::{Expr, Function};

use crate::plan::{Column, ColumnSet, ExprExt, Join, JoinKind, Method, Op, Plan, conjuncts};

/// A condition is not moved below the computing of its columns if that would make it larger than this.
const SUBSTITUTED_SIZE_MAX: usize = 256;

pub fn push_all(plan: Plan) -> Plan {
    Pusher { everywhere: true }.push(plan, Vec::new())
}

/// Adds conditions to a plan whose own are already in place.
pub fn push_more(plan: Plan, conditions: Vec<Expr>) -> Plan {
    Pusher { everywhere: false }.push(plan, conditions)
}

struct Pusher {
    /// Whether to visit the parts that no condition is on its way to.
    everywhere: bool,
}

impl Pusher {
    fn push(&self, mut plan: Plan, mut conditions: Vec<Expr>) -> Plan {
        if conditions.is_empty() && !self.everywhere {
            return plan;
        }
        let mut below = vec![Vec::new(); plan.inputs.len()];
        match &mut plan.op {
            Op::Filter(own) => {
                let mut all: Vec<Expr> = std::mem::take(own).into_iter().flat_map(conjuncts).collect();
                add(&mut all, conditions);
                // A random condition stays, and so do those that it may guard.
                let first_random = all.iter().position(Expr::is_volatile).unwrap_or(all.len());
                let stay = all.extract_if(first_random.., |it| it.is_volatile() || it.can_fail()).collect();
                return self.push(plan.inputs.remove(0), all).filter(stay);
            }
            Op::Scan(scan) => {
                let own = plan.columns.iter().map(|column| column.id).collect();
                add(&mut scan.filters, take_within(&mut conditions, &own));
            }
            Op::Compute(columns) => below[0] = take_substituted(&mut conditions, columns),
            Op::Aggregate(aggregate) if !aggregate.keys.is_empty() => {
                let totals = aggregate.calls.iter().map(|(column, _)| column.id).collect();
                let mut of_keys: Vec<Expr> =
                    conditions.extract_if(.., |it| it.columns().is_disjoint(&totals)).collect();
                below[0] = take_substituted(&mut of_keys, &aggregate.keys);
                conditions.extend(of_keys);
            }
            Op::Window(window) => {
                below[0] = take_within(&mut conditions, &window.partition.iter().filter_map(Expr::as_column).collect());
            }
            Op::Expand(_) | Op::Sort(_, None) => below[0] = take_within(&mut conditions, &plan.inputs[0].column_set()),
            Op::Union(renaming) => {
                for ((sources, input), below) in renaming.sources.iter().zip(&plan.inputs).zip(&mut below) {
                    let source = |id| input.columns.iter().find(|column| column.id == id).map(|column| column.expr());
                    let values: Vec<_> =
                        renaming.columns.iter().zip(sources).filter_map(|(to, id)| Some((*to, source(*id)?))).collect();
                    *below = conditions.iter().map(|condition| substituted(condition, &values)).collect();
                }
                conditions.clear();
            }
            Op::Join(join) => below = split(join, &plan.inputs, &mut conditions).into(),
            _ => {}
        }
        let mut below = below.into_iter();
        plan.map_inputs(|input| self.push(input, below.next().unwrap_or_default())).filter(conditions)
    }
}

/// The conditions for each side of a join, from its own and from those `above` it.
fn split(join: &mut Join, inputs: &[Plan], above: &mut Vec<Expr>) -> [Vec<Expr>; 2] {
    let (left, right) = (inputs[0].column_set(), inputs[1].column_set());
    let rejects = |side: &ColumnSet| above.iter().any(|condition| condition.rejects_nulls(side));
    join.kind = match std::mem::replace(&mut join.kind, JoinKind::Inner) {
        JoinKind::Left if rejects(&right) => JoinKind::Inner,
        JoinKind::Full if rejects(&left) && rejects(&right) => JoinKind::Inner,
        JoinKind::Full if rejects(&left) => JoinKind::Left,
        kind => kind,
    };
    if join.kind == JoinKind::Full {
        return [Vec::new(), Vec::new()];
    }
    let both = &left | &right;
    let mark = if let JoinKind::Mark(mark, _) = &join.kind { Some(mark.id) } else { None };
    if join.kind == JoinKind::Inner {
        add(&mut join.condition, std::mem::take(above));
    }
    let (mut for_left, mut for_right) = (Vec::new(), Vec::new());
    let avoids = |condition: &Expr, side: &ColumnSet| !condition.is_volatile() && condition.columns().is_disjoint(side);
    let filters_left = matches!(join.kind, JoinKind::Inner | JoinKind::Semi);
    if filters_left {
        for_left.extend(join.condition.extract_if(.., |condition| avoids(condition, &right)));
    }
    for_left
        .extend(above.extract_if(.., |it| avoids(it, &right) && mark.is_none_or(|mark| !it.columns().contains(&mark))));
    for_right.extend(join.condition.extract_if(.., |it| avoids(it, &left) && !it.columns().is_disjoint(&both)));
    if !matches!(join.method, Method::Apply(_)) {
        for_left.extend(join.condition.iter().filter(|_| filters_left).filter_map(|it| implied(it, &left)));
        for_right.extend(join.condition.iter().filter_map(|it| implied(it, &right)));
    }
    [for_left, for_right]
}

/// What an `OR` demands of one side's columns, if each of its branches demands something.
fn implied(condition: &Expr, side: &ColumnSet) -> Option<Expr> {
    let Expr::Call(Function::Or, branches, _) = condition else { return None };
    let demand = |branch: &Expr| {
        let mut parts = conjuncts(branch.clone());
        parts.retain(|part| !part.is_volatile() && !part.can_fail() && part.columns().is_subset(side));
        (!parts.is_empty()).then(|| Expr::and(parts))
    };
    Some(Expr::or(branches.iter().map(demand).collect::<Option<_>>()?))
}

fn add(conditions: &mut Vec<Expr>, more: Vec<Expr>) {
    for condition in more {
        if condition.is_volatile() || !conditions.contains(&condition) {
            conditions.push(condition);
        }
    }
}

/// Takes out the conditions that use only these columns. One that can fail stays behind any that may guard it.
fn take_within(conditions: &mut Vec<Expr>, columns: &ColumnSet) -> Vec<Expr> {
    let mut guarded = false;
    let movable = |condition: &mut Expr| {
        let moves = condition.columns().is_subset(columns) && !(guarded && condition.can_fail());
        guarded |= !moves;
        moves
    };
    conditions.extract_if(.., movable).collect()
}

/// Takes out the conditions that can have these values in place of their columns, and puts those in.
fn take_substituted(conditions: &mut Vec<Expr>, values: &[(Column, Expr)]) -> Vec<Expr> {
    let mut taken = Vec::new();
    conditions.retain(|condition| {
        let new = substituted(condition, values);
        let moves = !new.is_volatile() && new.size() <= SUBSTITUTED_SIZE_MAX.max(condition.size());
        taken.extend(moves.then(|| conjuncts(new)).into_iter().flatten());
        !moves
    });
    taken
}

fn substituted(condition: &Expr, values: &[(Column, Expr)]) -> Expr {
    let mut condition = condition.clone();
    let value = |id| values.iter().find(|(column, _)| column.id == id).map(|(_, value)| value.clone());
    condition.replace(&mut |part| value(part.as_column()?));
    condition.fold()
}
