//! Puts an exchange wherever an operator needs rows that are in other lanes.
//!
//! Only this and `place_joins` know about placement. What they cannot show to be local they move, so a case that they
//! miss is slower but no less right.

use std::collections::HashMap;

use wasmgrid_expr::{ColumnId, Expr, SqlType};
use wasmgrid_model::ClusterMap;

use super::layout::{Layout, Place};
use crate::plan::{Aggregate, AggregateCall, Exchange, Join, Labels, Method, Op, Phase, Plan, Renaming, Route};
use crate::write::{Action, Write};

/// The coordinator merges the partial totals of up to this many groups, sparing them a shuffle.
const MERGED_GROUPS_MAX: f64 = 20_000.0;
/// An insert of fewer rows sends them through the coordinator.
const SPREAD_INSERT_ROWS_MIN: f64 = 16_384.0;

pub struct Placer<'a> {
    pub(super) map: &'a ClusterMap,
    pub(super) labels: &'a mut Labels,
    /// A line about each join.
    pub(super) joins: Vec<String>,
    /// The input of each `Keep`, so that its copies share their stages.
    kept: HashMap<ColumnId, Plan>,
    stages: u32,
}

/// A plan and where its rows are.
pub type Placed = (Plan, Place);

/// The plan with its exchanges and all its rows on the coordinator, and a line about each of its joins.
pub fn place(plan: Plan, write: Option<Write>, map: &ClusterMap, labels: &mut Labels) -> (Plan, Vec<String>) {
    let mut placer = Placer { map, labels, joins: Vec::new(), kept: HashMap::new(), stages: 0 };
    let mut placed = placer.place(plan);
    if let Some(write) = write {
        // Lanes take no locks, so for an insert they need all of the cache locked, which is fair only to many rows.
        let is_plain = matches!(write.edit.action, Action::Insert { conflict: None, .. });
        if write.needs_all_rows() || write.is_insert() && !(is_plain && placed.0.rows > SPREAD_INSERT_ROWS_MIN) {
            placed = (placer.gather(placed), Place::Single);
        }
        placed.0 = placed.0.under(Op::Write(Box::new(write)));
    }
    let mut plan = placer.gather(placed);
    super::piecewise::split(&mut plan, map);
    (plan, placer.joins)
}

impl Placer<'_> {
    fn place(&mut self, mut plan: Plan) -> Placed {
        let place = match &plan.op {
            Op::Keep(id, _) => {
                let (id, input) = (*id, plan.inputs.remove(0));
                let input = self.kept.get(&id).cloned().unwrap_or_else(|| self.for_every_node(input));
                plan.inputs.push(self.kept.entry(id).or_insert(input).clone());
                Place::Anywhere
            }
            Op::Recursive(..) | Op::Join(Join { method: Method::Apply(_), .. }) => self.repeating(&mut plan),
            _ => {
                let mut inputs: Vec<Placed> =
                    std::mem::take(&mut plan.inputs).into_iter().map(|it| self.place(it)).collect();
                match (&plan.op, inputs.len()) {
                    (Op::Union(_), _) => self.union(&mut plan, inputs),
                    (_, 0) => self.source(&plan),
                    (_, 1) => self.above(&mut plan, inputs.remove(0)),
                    _ => self.join(&mut plan, inputs.remove(0), inputs.remove(0)),
                }
            }
        };
        // Each lane would work out other values for what must be the same rows.
        let differs = matches!(place, Place::Anywhere) && (!plan.op.is_repeatable() || matches!(plan.op, Op::Sort(..)));
        (plan, if differs { Place::Single } else { place })
    }

    fn source(&self, plan: &Plan) -> Place {
        match &plan.op {
            Op::Scan(scan) if self.map.group(scan.cache.group).is_ok_and(|group| !group.replicated) => {
                let affinity = scan.read.iter().find(|(_, at)| *at == scan.cache.schema.affinity);
                Place::Spread(Layout::by(Some(scan.cache.group), affinity.map(|(column, _)| column.expr())))
            }
            _ => Place::Anywhere,
        }
    }

    /// Gives an operator its one input.
    fn above(&mut self, plan: &mut Plan, (input, place): Placed) -> Place {
        let Place::Spread(layout) = place.clone() else {
            plan.inputs.push(input);
            return place;
        };
        let (input, place) = match &mut plan.op {
            Op::Compute(columns) => {
                (input, Place::Spread(layout.copied(columns.iter().map(|(column, value)| (column.expr(), value)))))
            }
            Op::Aggregate(aggregate) => self.aggregate(aggregate, plan.rows, input, layout),
            Op::Window(window) => self.bring_together((input, layout), window.partition.clone()),
            Op::Sort(keys, _) => {
                let route = Route::Merge(keys.clone());
                plan.inputs.push(input);
                *plan = self.exchange((std::mem::replace(plan, Plan::one_row()), place), route);
                return Place::Single;
            }
            Op::Limit(limit, _) => {
                (self.gather((input.under(Op::Sort(Vec::new(), Some(limit.clone()))), place)), Place::Single)
            }
            _ => (input, place),
        };
        plan.inputs.push(input);
        place
    }

    /// Rows that agree on the keys, in one lane.
    fn bring_together(&mut self, (plan, layout): (Plan, Layout), keys: Vec<Expr>) -> Placed {
        match layout.gathers(keys.iter()) {
            true => (plan, Place::Spread(layout)),
            false if keys.is_empty() || keys.iter().any(Expr::is_volatile) => {
                (self.gather((plan, Place::Spread(layout))), Place::Single)
            }
            false => (
                self.exchange((plan, Place::Spread(layout)), Route::Hash(keys.clone())),
                Place::Spread(Layout::by(None, keys)),
            ),
        }
    }

    /// The input that an aggregate is to have, and the place of its groups. It may be left to merge partial totals.
    fn aggregate(&mut self, aggregate: &mut Aggregate, groups: f64, mut input: Plan, mut layout: Layout) -> Placed {
        let keys = |aggregate: &Aggregate| aggregate.keys.iter().map(|(_, key)| key.clone()).collect::<Vec<_>>();
        if !layout.gathers(keys(aggregate).iter())
            && let Some(distinct) = self.split_distinct(aggregate)
        {
            let mut plan = Plan { rows: input.rows, ..Plan::new(Op::Aggregate(distinct), []) };
            match self.above(&mut plan, (input, Place::Spread(layout))) {
                Place::Spread(spread) => (input, layout) = (plan, spread),
                place => return (plan, place),
            }
        }
        let merges = aggregate.calls.iter().all(|(_, call)| call.distinct.is_empty() && !call.function.is_holistic());
        let (input, place) = if merges && !layout.gathers(keys(aggregate).iter()) {
            let partial = Plan { rows: groups, ..input.under(Op::Aggregate(self.split_partial(aggregate))) };
            self.bring_together(
                (partial, Layout::default()),
                if groups > MERGED_GROUPS_MAX { keys(aggregate) } else { Vec::new() },
            )
        } else {
            self.bring_together((input, layout), keys(aggregate))
        };
        let Place::Spread(layout) = place else { return (input, place) };
        let columns: Vec<_> = aggregate.keys.iter().map(|(column, _)| *column).collect();
        (
            input,
            Place::Spread(
                layout.copied(aggregate.keys.iter().map(|(column, key)| (column.expr(), key))).only(&columns),
            ),
        )
    }

    /// New columns for an aggregate's keys, which it is left to group by.
    fn split_keys(&mut self, aggregate: &mut Aggregate) -> Aggregate {
        let mut keys = Vec::new();
        for (column, key) in &mut aggregate.keys {
            let inner = self.labels.column(self.labels.of(column.id).to_owned(), column.ty);
            keys.push((inner, std::mem::replace(key, inner.expr())));
        }
        Aggregate { keys, calls: Vec::new(), phase: Phase::Whole }
    }

    /// The partial aggregate whose states this one is left to merge.
    fn split_partial(&mut self, aggregate: &mut Aggregate) -> Aggregate {
        let mut partial = Aggregate { phase: Phase::Partial, ..self.split_keys(aggregate) };
        for (column, call) in &mut aggregate.calls {
            let ty = call.arguments.first().map_or(SqlType::Int, Expr::ty);
            let state = self.labels.column(self.labels.of(column.id).to_owned(), ty);
            let merging = AggregateCall::new(call.function, [state.expr()]);
            partial.calls.push((state, std::mem::replace(call, merging)));
        }
        aggregate.phase = Phase::Final;
        partial
    }

    /// If every call takes the distinct values of one expression, the aggregate that finds those for this one.
    fn split_distinct(&mut self, aggregate: &mut Aggregate) -> Option<Aggregate> {
        let value = aggregate.calls.first()?.1.distinct.first()?.clone();
        let only = std::slice::from_ref(&value);
        if !aggregate.calls.iter().all(|(_, it)| it.distinct == only && it.arguments == only && it.order.is_empty())
            || value.is_volatile()
        {
            return None;
        }
        let (mut inner, column) = (self.split_keys(aggregate), self.labels.column("distinct", value.ty()));
        inner.keys.push((column, value));
        aggregate.calls.iter_mut().for_each(|(_, call)| *call = AggregateCall::new(call.function, [column.expr()]));
        Some(inner)
    }

    fn union(&mut self, plan: &mut Plan, inputs: Vec<Placed>) -> Place {
        let any = |test: fn(&Place) -> bool| inputs.iter().any(|(_, place)| test(place));
        let (single, spread) = (any(|it| matches!(it, Place::Single)), any(|it| matches!(it, Place::Spread(_))));
        if single || !spread {
            plan.inputs = inputs.into_iter().map(|input| self.gather(input)).collect();
            return if single { Place::Single } else { Place::Anywhere };
        }
        let Op::Union(Renaming { columns, sources }) = &plan.op else { return Place::Single };
        let mut united: Option<Layout> = None;
        for ((input, place), sources) in inputs.into_iter().zip(sources) {
            let values: Vec<Expr> = sources
                .iter()
                .filter_map(|id| input.columns.iter().find(|it| it.id == *id))
                .map(|it| it.expr())
                .collect();
            let (input, layout) = match place {
                Place::Spread(layout) => {
                    (input, layout.copied(columns.iter().map(|it| it.expr()).zip(&values)).only(columns))
                }
                _ => (input.under(Op::Once), Layout::default()),
            };
            united = Some(united.map_or(layout.clone(), |united| united.united(&layout)));
            plan.inputs.push(input);
        }
        Place::Spread(united.unwrap_or_default())
    }

    /// The second input of these runs whole wherever the first's rows are, so all that it reads is brought there.
    fn repeating(&mut self, plan: &mut Plan) -> Place {
        let (mut first, mut place) = self.place(plan.inputs.remove(0));
        if let Op::Join(join) = &plan.op {
            self.joins.push(format!("{}: its subquery is run for each distinct outer value", self.labels.join(join)));
        }
        if matches!(plan.op, Op::Recursive(..)) || matches!(place, Place::Anywhere) {
            (first, place) = (self.gather((first, place)), Place::Single);
        }
        self.supply(&mut plan.inputs[0], matches!(place, Place::Single));
        plan.inputs.insert(0, first);
        place
    }

    fn supply(&mut self, plan: &mut Plan, to_coordinator: bool) {
        if !matches!(plan.op, Op::Keep(..)) {
            return plan.inputs.iter_mut().for_each(|input| self.supply(input, to_coordinator));
        }
        let input = plan.inputs.remove(0);
        plan.inputs.push(if to_coordinator { self.place_and_gather(input) } else { self.for_every_node(input) });
    }

    fn place_and_gather(&mut self, plan: Plan) -> Plan {
        let placed = self.place(plan);
        self.gather(placed)
    }

    /// All of a plan's rows, for each node to read once.
    fn for_every_node(&mut self, plan: Plan) -> Plan {
        match self.place(plan) {
            (plan, Place::Anywhere) => plan,
            placed => self.exchange(placed, Route::Broadcast),
        }
    }

    /// All the rows, on the coordinator.
    pub(super) fn gather(&mut self, placed: Placed) -> Plan {
        if matches!(placed.1, Place::Spread(_)) { self.exchange(placed, Route::Gather) } else { placed.0 }
    }

    pub(super) fn exchange(&mut self, (mut plan, place): Placed, route: Route) -> Plan {
        self.stages += 1;
        let wanted = plan.columns.clone();
        // The keys of a merge may have been of no use to anything above the sort.
        if matches!(route, Route::Merge(_)) {
            plan.columns = plan.available();
        }
        let exchange = Exchange { stage: self.stages, spread: matches!(place, Place::Spread(_)), route };
        Plan { columns: wanted, ..plan.under(Op::Exchange(exchange)) }
    }
}
