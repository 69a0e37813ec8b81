//! A query as a tree of operators. The same tree is bound, optimized, sent to other nodes and run.
//!
//! Every column has an id of its own, so no rewrite depends on a name or a position. An expression may use a column that
//! its operator's inputs do not give: that is a reference to an outer query, and a constant for each run of the subquery.

mod calls;
#[cfg(feature = "cluster")]
mod display;
mod exprs;
mod join;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wasmgrid_expr::{ColumnId, Expr, SqlType};
use wasmgrid_model::{CacheDef, GroupId};

pub use self::calls::{Aggregate, AggregateCall, Aggregator, Phase, Statistic};
pub use self::calls::{Bound, Exclusion, Frame, Window, WindowCall, WindowFunction};
pub use self::exprs::{ColumnSet, ExprExt, conjuncts};
pub use self::join::{Join, JoinKey, JoinKind, Method};
use crate::write::Write;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub op: Op,
    pub inputs: Vec<Plan>,
    /// What it gives: all that the operator has, until pruning leaves only what is used.
    pub columns: Vec<Column>,
    /// About how many rows it gives, once the optimizer has judged that.
    pub rows: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub id: ColumnId,
    pub ty: SqlType,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Op {
    Scan(Scan),
    /// A view in `sys` or a table of `pg_catalog`, by its name with the schema's, and all its columns.
    View(String, Vec<Column>),
    Values(Vec<Column>, Vec<Vec<Expr>>),
    /// Repeats each row for every value that some functions give for it.
    Expand(Expand),
    /// A condition is tested only on the rows that passed those before it.
    Filter(Vec<Expr>),
    /// Adds columns.
    Compute(Vec<(Column, Expr)>),
    Join(Join),
    Aggregate(Aggregate),
    Window(Window),
    /// With a limit, it may drop the rows that the limit will not want.
    Sort(Vec<SortKey>, Option<Limit>),
    /// Rows past the limit that equal the last one by these keys are given too.
    Limit(Limit, Vec<SortKey>),
    Union(Renaming),
    /// Runs its input once on each node, however often it is read there. Copies of it have the same id.
    Keep(ColumnId, Renaming),
    /// Gives its first input, then its second again and again, until that has no rows. With keys, it drops repeats.
    Recursive(ColumnId, Renaming, Option<Vec<Expr>>),
    /// The rows that the recursion with this id gave last.
    Work(ColumnId, Vec<Column>),
    /// Gives its input in one lane of the cluster, and nothing in the others.
    Once,
    /// Runs its input for each of the lane's partitions of this group in turn.
    EachPartition(GroupId),
    /// Writes its input, and gives a row for each that it has written. It is added once the plan is optimized.
    Write(Box<Write>),
    /// Moves rows between lanes. Its input is a stage, which runs by itself.
    Exchange(Exchange),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scan {
    pub cache: Arc<CacheDef>,
    /// Each with its position in the cache.
    pub read: Vec<(Column, u16)>,
    pub filters: Vec<Expr>,
    /// Whether a transaction locks its rows as for a write.
    pub exclusive: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Expand {
    /// They give their values side by side, and those that end early give nulls.
    pub series: Vec<Series>,
    /// Counts each row's values from 1.
    pub ordinal: Column,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Series {
    /// One array; or a start, a stop, a step, and the time zone that steps are taken in unless that is UTC.
    pub arguments: Vec<Expr>,
    pub value: Column,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SortKey {
    /// In the form that `Expr::key` gives.
    pub value: Expr,
    pub descending: bool,
    pub nulls_first: bool,
}

/// A null offset is none, and a null count is all.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Limit {
    pub offset: Expr,
    pub count: Expr,
}

/// New columns, and the column of each input that each of them takes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Renaming {
    pub columns: Vec<Column>,
    pub sources: Vec<Vec<ColumnId>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exchange {
    pub stage: u32,
    /// Whether the stage runs in every lane, or only once, on the coordinator.
    pub spread: bool,
    pub route: Route,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Route {
    /// To the coordinator.
    Gather,
    /// Likewise, keeping the order that each lane has.
    Merge(Vec<SortKey>),
    /// To every node.
    Broadcast,
    /// To the lane that these keys choose.
    Hash(Vec<Expr>),
}

/// Hands out column ids, and remembers a name for each, for messages and `EXPLAIN`.
#[derive(Debug, Default)]
pub struct Labels(Vec<String>);

impl Labels {
    pub fn column(&mut self, label: impl Into<String>, ty: SqlType) -> Column {
        self.0.push(label.into());
        Column { id: ColumnId(self.0.len() as u32 - 1), ty }
    }

    /// An id that is no column's.
    pub fn id(&mut self) -> ColumnId {
        self.column("", SqlType::Unknown).id
    }

    pub fn of(&self, id: ColumnId) -> &str {
        &self.0[id.0 as usize]
    }
}

impl Column {
    pub fn expr(self) -> Expr {
        Expr::Column(self.id, self.ty)
    }
}

/// The ids of these columns.
pub fn ids(columns: &[Column]) -> Vec<ColumnId> {
    columns.iter().map(|column| column.id).collect()
}

impl Plan {
    pub fn new(op: Op, inputs: impl Into<Vec<Self>>) -> Self {
        let mut plan = Self { op, inputs: inputs.into(), columns: Vec::new(), rows: 1.0 };
        plan.columns = plan.available();
        plan.rows = plan.inputs.first().map_or(1.0, |input| input.rows);
        plan
    }

    /// One row with no columns.
    pub fn one_row() -> Self {
        Self::new(Op::Values(Vec::new(), vec![Vec::new()]), [])
    }

    /// This plan as the only input of an operator.
    pub fn under(self, op: Op) -> Self {
        Self::new(op, [self])
    }

    pub fn filter(self, conditions: Vec<Expr>) -> Self {
        if conditions.is_empty() { self } else { self.under(Op::Filter(conditions)) }
    }

    pub fn compute(self, columns: Vec<(Column, Expr)>) -> Self {
        if columns.is_empty() { self } else { self.under(Op::Compute(columns)) }
    }

    pub fn join(self, kind: JoinKind, right: Self, condition: Vec<Expr>) -> Self {
        Self::new(Op::Join(Join { kind, condition, method: Method::BuildRight }), [self, right])
    }

    /// The plan under an id, with its columns unchanged.
    pub fn keep(self, id: ColumnId) -> Self {
        let renaming = Renaming { columns: self.columns.clone(), sources: vec![ids(&self.columns)] };
        self.under(Op::Keep(id, renaming))
    }

    /// The same operator over changed inputs.
    pub fn map_inputs(self, change: impl FnMut(Self) -> Self) -> Self {
        Self { rows: self.rows, ..Self::new(self.op, self.inputs.into_iter().map(change).collect::<Vec<_>>()) }
    }

    /// Every column that the operator can give.
    pub fn available(&self) -> Vec<Column> {
        let passed = match &self.op {
            Op::Join(join) if !join.kind.pairs() => 1,
            Op::Aggregate(_) | Op::Union(_) | Op::Keep(..) | Op::Recursive(..) | Op::Write(_) => 0,
            _ => self.inputs.len(),
        };
        self.inputs[..passed].iter().flat_map(|input| input.columns.iter().copied()).chain(self.op.defines()).collect()
    }

    pub fn column_set(&self) -> ColumnSet {
        self.columns.iter().map(|column| column.id).collect()
    }

    /// This plan and all below it.
    pub fn nodes(&self) -> impl Iterator<Item = &Self> {
        let mut waiting = vec![self];
        std::iter::from_fn(move || {
            let node = waiting.pop()?;
            waiting.extend(node.inputs.iter().rev());
            Some(node)
        })
    }

    #[cfg(feature = "cluster")]
    pub fn scans(&self) -> impl Iterator<Item = &Scan> {
        self.nodes().filter_map(|node| if let Op::Scan(scan) = &node.op { Some(scan) } else { None })
    }

    pub fn is_volatile(&self) -> bool {
        self.nodes().any(|node| node.op.is_volatile())
    }

    /// The outer columns that it uses, and the ids of the recursions whose work it reads from outside.
    pub fn free(&self) -> ColumnSet {
        let (mut used, mut defined) = (ColumnSet::new(), ColumnSet::new());
        for node in self.nodes() {
            node.op.exprs().into_iter().for_each(|expr| expr.collect_columns(&mut used));
            defined.extend(node.op.defines().iter().map(|column| column.id));
            match node.op {
                Op::Work(id, _) => used.insert(id),
                Op::Recursive(id, ..) => defined.insert(id),
                _ => false,
            };
        }
        &used - &defined
    }

    /// Changes every expression in the whole plan.
    pub fn rewrite(&mut self, change: &mut dyn FnMut(&mut Expr)) {
        self.op.exprs_mut().into_iter().for_each(&mut *change);
        self.inputs.iter_mut().for_each(|input| input.rewrite(change));
    }
}

impl Op {
    /// The columns that it makes itself.
    pub fn defines(&self) -> Vec<Column> {
        fn firsts<T>(pairs: &[(Column, T)]) -> Vec<Column> {
            pairs.iter().map(|(column, _)| *column).collect()
        }
        match self {
            Self::Scan(scan) => firsts(&scan.read),
            Self::View(_, columns) | Self::Values(columns, _) | Self::Work(_, columns) => columns.clone(),
            Self::Write(write) => write.returned.clone(),
            Self::Expand(expand) => expand.series.iter().map(|it| it.value).chain([expand.ordinal]).collect(),
            Self::Compute(columns) => firsts(columns),
            Self::Join(Join { kind: JoinKind::Mark(mark, _), .. }) => vec![*mark],
            Self::Aggregate(aggregate) => [firsts(&aggregate.keys), firsts(&aggregate.calls)].concat(),
            Self::Window(window) => firsts(&window.calls),
            Self::Union(renaming) | Self::Keep(_, renaming) | Self::Recursive(_, renaming, _) => {
                renaming.columns.clone()
            }
            Self::Filter(_)
            | Self::Join(_)
            | Self::Sort(..)
            | Self::Limit(..)
            | Self::Once
            | Self::EachPartition(_)
            | Self::Exchange(_) => Vec::new(),
        }
    }

    pub fn is_volatile(&self) -> bool {
        self.exprs().into_iter().any(Expr::is_volatile)
    }

    /// Whether two runs over the same rows, in any order, give the same rows.
    pub fn is_repeatable(&self) -> bool {
        !self.is_volatile()
            && match self {
                Self::Limit(..) | Self::Window(_) | Self::View(..) => false,
                Self::Aggregate(aggregate) => aggregate.calls.iter().all(|(_, call)| call.is_orderless()),
                _ => true,
            }
    }
}
