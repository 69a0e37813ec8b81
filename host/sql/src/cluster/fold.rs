//! Finds the parts of a plan that need no rows from another partition, and folds each into a leaf.
//!
//! This is the only rule that knows about placement. Whatever it leaves unfolded, the engine shuffles, so a case
//! that it misses is slower but no less right.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchemaRef, JoinType, NullEquality};
use datafusion::logical_expr::{Aggregate, Expr, Extension, Join, LogicalPlan, UserDefinedLogicalNodeCore, Window};
use wasmgrid_model::{ClusterMap, GroupId};

use crate::error::Fused;
use crate::table::CacheTable;

/// The aggregates whose value is the same on every copy of a replicated cache, in whatever order its rows lie.
const ORDERLESS: [&str; 5] = ["count", "sum", "min", "max", "avg"];

/// A folded part of a plan. It has no inputs, so that nothing is ever moved into or out of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Leaf {
    pub number: usize,
    /// The group whose partitions it reads, unless it reads only replicated caches.
    pub group: Option<GroupId>,
    pub plan: LogicalPlan,
}

/// Where the rows of a part of a plan can be made.
#[derive(Clone)]
enum Place {
    /// All of them, on any node.
    Anywhere,
    /// Each in one partition of a group, from that partition's rows alone.
    Partitioned {
        group: GroupId,
        /// The columns that hold the affinity key of the row's partition, wherever they are not null.
        affinity: Vec<usize>,
    },
    /// Only by bringing rows together.
    Apart,
}

/// The plan with its leaves folded, and a line about each of its joins.
pub fn fold(plan: LogicalPlan, map: &ClusterMap) -> Fused<(LogicalPlan, Vec<String>)> {
    let mut folder = Folder { map, joins: Vec::new(), leaves: 0 };
    let (plan, place) = folder.fold(plan)?;
    Ok((folder.close(plan, &place)?, folder.joins))
}

struct Folder<'a> {
    map: &'a ClusterMap,
    joins: Vec<String>,
    leaves: usize,
}

impl Folder<'_> {
    fn fold(&mut self, plan: LogicalPlan) -> Fused<(LogicalPlan, Place)> {
        let mut inputs = Vec::new();
        let plan = plan
            .map_children(|input| {
                let (input, place) = self.fold(input)?;
                inputs.push(place);
                Ok(Transformed::yes(input))
            })?
            .data;
        match self.place(&plan, &inputs) {
            // Each stream would draw other random values for what must be the same rows.
            Place::Anywhere if is_volatile(&plan) && inputs.is_empty() => {
                return Ok((self.close(plan, &Place::Anywhere)?, Place::Apart));
            }
            Place::Anywhere if is_volatile(&plan) => {}
            Place::Apart => {}
            place => return Ok((plan, place)),
        }
        let mut places = inputs.iter();
        let close = |input| Ok(Transformed::yes(self.close(input, places.next().unwrap_or(&Place::Apart))?));
        Ok((plan.map_children(close)?.data, Place::Apart))
    }

    /// Makes a leaf of a part that cannot grow any further.
    fn close(&mut self, plan: LogicalPlan, place: &Place) -> Fused<LogicalPlan> {
        let group = match place {
            Place::Partitioned { group, .. } => Some(*group),
            Place::Anywhere if plan.exists(|node| Ok(matches!(node, LogicalPlan::TableScan(_))))? => None,
            _ => return Ok(plan),
        };
        self.leaves += 1;
        Ok(LogicalPlan::Extension(Extension { node: Arc::new(Leaf { number: self.leaves, group, plan }) }))
    }

    fn place(&mut self, plan: &LogicalPlan, inputs: &[Place]) -> Place {
        match (plan, inputs) {
            (LogicalPlan::TableScan(scan), _) => match CacheTable::of(scan).map(|table| &table.cache) {
                None => Place::Apart,
                Some(cache) if self.map.group(cache.group).is_ok_and(|group| group.replicated) => Place::Anywhere,
                Some(cache) => {
                    let name = &cache.schema.affinity_column().name;
                    let affinity =
                        scan.projected_schema.fields().iter().position(|field| field.name().eq_ignore_ascii_case(name));
                    Place::Partitioned { group: cache.group, affinity: Vec::from_iter(affinity) }
                }
            },
            (LogicalPlan::Values(_) | LogicalPlan::EmptyRelation(_), _) => Place::Anywhere,
            (LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_), [input]) => input.clone(),
            (LogicalPlan::Projection(projection), [input]) => input.through(&projection.input, &projection.expr),
            (LogicalPlan::Aggregate(aggregate), [input]) => grouped(aggregate, input),
            (LogicalPlan::Window(window), [input]) => windowed(window, input),
            (LogicalPlan::Union(_), _) => inputs.iter().cloned().reduce(united).unwrap_or(Place::Apart),
            (LogicalPlan::Join(join), [left, right]) => {
                let (place, why) = self.joined(join, left, right);
                let how = if matches!(place, Place::Apart) { "shuffled" } else { "local" };
                self.joins.push(format!("{}: {how}, as {why}", describe(join)));
                place
            }
            _ => Place::Apart,
        }
    }

    /// Where a join can run, and why.
    fn joined(&self, join: &Join, left: &Place, right: &Place) -> (Place, String) {
        use JoinType::*;
        let apart = |why: &str| (Place::Apart, why.to_owned());
        let name = |group: &GroupId| self.map.group(*group).map_or("", |group| &group.name);
        let (group, why) = match (left, right) {
            (Place::Apart, _) | (_, Place::Apart) => return apart("the rows of one side have left their partitions"),
            (Place::Anywhere, Place::Anywhere) => return (Place::Anywhere, "both sides are replicated".to_owned()),
            (Place::Partitioned { group, .. }, Place::Anywhere)
                if matches!(join.join_type, Inner | Left | LeftSemi | LeftAnti | LeftMark) =>
            {
                (group, "one side is replicated".to_owned())
            }
            _ if join.null_aware => return apart("NOT IN must know of a null in any partition"),
            (Place::Anywhere, Place::Partitioned { group, .. })
                if matches!(join.join_type, Inner | Right | RightSemi | RightAnti | RightMark) =>
            {
                (group, "one side is replicated".to_owned())
            }
            (Place::Anywhere, _) | (_, Place::Anywhere) => {
                return apart("it keeps rows of the replicated side, whose matches may be in any partition");
            }
            (Place::Partitioned { group, .. }, Place::Partitioned { group: other, .. }) if group != other => {
                return apart(&format!("groups `{}` and `{}` are not colocated", name(group), name(other)));
            }
            (Place::Partitioned { group, .. }, _) => {
                let nulls_match = join.null_equality == NullEquality::NullEqualsNull;
                let placed = |(a, b): &(Expr, Expr)| {
                    left.is_by(&join.left, a, nulls_match) && right.is_by(&join.right, b, nulls_match)
                };
                if !join.on.iter().any(placed) {
                    return apart("it does not equate the two sides' affinity columns, uncast");
                }
                (group, format!("both sides are colocated in group `{}`", name(group)))
            }
        };
        let affinity = match join.join_type {
            LeftSemi | LeftAnti | LeftMark => left.affinity().to_vec(),
            RightSemi | RightAnti | RightMark => right.affinity().to_vec(),
            Inner | Left | Right | Full => {
                let width = join.left.schema().fields().len();
                left.affinity().iter().copied().chain(right.affinity().iter().map(|at| width + at)).collect()
            }
        };
        (Place::Partitioned { group: *group, affinity }, why)
    }
}

impl Place {
    fn affinity(&self) -> &[usize] {
        match self {
            Self::Partitioned { affinity, .. } => affinity,
            _ => &[],
        }
    }

    /// Whether equal values of `expr` are all in one partition. The nulls that an outer join adds are in any.
    fn is_by(&self, plan: &LogicalPlan, expr: &Expr, nulls_match: bool) -> bool {
        let column = match expr {
            Expr::Alias(alias) => return self.is_by(plan, &alias.expr, nulls_match),
            other => other.try_as_col().and_then(|column| plan.schema().maybe_index_of_column(column)),
        };
        column
            .is_some_and(|at| self.affinity().contains(&at) && !(nulls_match && plan.schema().field(at).is_nullable()))
    }

    /// The place of rows that start with these expressions of `input`.
    fn through(&self, input: &LogicalPlan, exprs: &[Expr]) -> Self {
        let Self::Partitioned { group, .. } = *self else { return self.clone() };
        Self::Partitioned {
            group,
            affinity: (0..exprs.len()).filter(|&at| self.is_by(input, &exprs[at], false)).collect(),
        }
    }
}

fn grouped(aggregate: &Aggregate, input: &Place) -> Place {
    let orderless = |expr: &Expr| matches!(expr.clone().unalias(), Expr::AggregateFunction(call) if ORDERLESS.contains(&call.func.name()));
    let local = match input {
        Place::Anywhere => aggregate.aggr_expr.iter().all(orderless),
        _ => aggregate.group_expr.iter().any(|key| input.is_by(&aggregate.input, key, true)),
    };
    if local { input.through(&aggregate.input, &aggregate.group_expr) } else { Place::Apart }
}

fn windowed(window: &Window, input: &Place) -> Place {
    let local = |expr: &Expr| match expr.clone().unalias() {
        Expr::WindowFunction(call) => call.params.partition_by.iter().any(|key| input.is_by(&window.input, key, true)),
        _ => false,
    };
    if window.window_expr.iter().all(local) { input.clone() } else { Place::Apart }
}

fn united(first: Place, second: Place) -> Place {
    match (first, second) {
        (Place::Anywhere, Place::Anywhere) => Place::Anywhere,
        (Place::Partitioned { group, mut affinity }, Place::Partitioned { group: other, affinity: others })
            if group == other =>
        {
            affinity.retain(|at| others.contains(at));
            Place::Partitioned { group, affinity }
        }
        _ => Place::Apart,
    }
}

fn is_volatile(plan: &LogicalPlan) -> bool {
    plan.expressions().iter().any(Expr::is_volatile)
}

fn describe(join: &Join) -> String {
    let keys = join.on.iter().map(|(left, right)| format!("{} = {}", left.schema_name(), right.schema_name()));
    let conditions: Vec<String> =
        keys.chain(join.filter.iter().map(|filter| filter.schema_name().to_string())).collect();
    match &conditions[..] {
        [] => format!("{} join with no condition", join.join_type),
        _ => format!("{} join on {}", join.join_type, conditions.join(" and ")),
    }
}

impl PartialOrd for Leaf {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self.number, self.group, &self.plan).partial_cmp(&(other.number, other.group, &other.plan))
    }
}

impl UserDefinedLogicalNodeCore for Leaf {
    fn name(&self) -> &str {
        "Leaf"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        Vec::new()
    }

    fn schema(&self) -> &DFSchemaRef {
        self.plan.schema()
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Leaf {}", self.number)
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, _: Vec<LogicalPlan>) -> Fused<Self> {
        Ok(self.clone())
    }
}
