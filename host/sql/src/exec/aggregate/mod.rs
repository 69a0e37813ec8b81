//! Grouping and aggregates.

mod collected;
mod groups;
mod moments;
mod table;
mod totals;

use std::ops::Range;
use std::sync::Arc;

use arrow_array::{ArrayRef, Int64Array};
use async_trait::async_trait;
use wasmgrid_expr::{Expr, SqlType};
use wasmgrid_model::Result;

use self::collected::Collected;
pub use self::collected::holistic;
pub use self::groups::Groups;
pub use self::totals::{accumulator, length};
use super::coded::all_plain;
use super::evaluate::Evaluated;
use super::rows::Ready;
use super::sort::Order;
use super::{Chunk, Env, Operator, Rows, SLICE_BYTES_MAX, positions};
use crate::budget::Held;
use crate::plan::{Aggregate, AggregateCall, Column, ExprExt, Phase, Plan};

/// A partial aggregate gives what it has once it has this many groups, since more would not repay their memory.
const PARTIAL_GROUPS_MAX: usize = 256 << 10;

/// The running value of one aggregate for every group. `groups` has each row's group, and there are `count` so far.
pub trait Accumulator: Send {
    fn update(&mut self, arguments: &[ArrayRef], groups: &[usize], count: usize) -> Result<()>;

    /// Takes in what [`states`](Self::states) gave.
    fn merge(&mut self, states: &ArrayRef, groups: &[usize], count: usize) -> Result<()> {
        self.update(std::slice::from_ref(states), groups, count)
    }

    fn states(self: Box<Self>, count: usize) -> Result<ArrayRef> {
        self.finish(count)
    }

    fn finish(self: Box<Self>, count: usize) -> Result<ArrayRef>;

    /// What it takes with this many groups, beyond what it has reserved itself.
    fn bytes(&self, count: usize) -> usize;
}

struct Aggregating<'a> {
    aggregate: &'a Aggregate,
    /// None once it has ended.
    input: Option<Evaluated<'a>>,
    /// In the final phase, where the states are in the input.
    states: Vec<usize>,
    ready: Option<Rows<'a>>,
    env: Env,
}

/// The groups so far.
struct State {
    groups: Groups,
    calls: Vec<Running>,
    held: Held,
}

struct Running {
    accumulator: Box<dyn Accumulator>,
    /// Where its arguments and order are among the evaluated values, and the keys of its `DISTINCT`.
    values: Range<usize>,
    distinct: Range<usize>,
    /// The pairs of a group and a value that it has had.
    seen: Option<Groups>,
}

pub async fn open<'a>(input: &'a Plan, aggregate: &'a Aggregate, env: &Env) -> Result<Rows<'a>> {
    let (mut exprs, mut states): (Vec<&Expr>, _) = (aggregate.keys.iter().map(|(_, key)| key).collect(), Vec::new());
    for (_, call) in &aggregate.calls {
        match aggregate.phase {
            Phase::Final => states.extend(positions(&input.columns, call.arguments[0].as_column())?),
            _ => {
                exprs.extend(call.arguments.iter().chain(call.order.iter().map(|key| &key.value)).chain(&call.distinct))
            }
        }
    }
    let input = Some(Evaluated::open_coded(input, exprs, env).await?);
    Ok(Box::new(Aggregating { aggregate, input, states, ready: None, env: env.clone() }))
}

#[async_trait]
impl Operator for Aggregating<'_> {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        loop {
            if let Some(ready) = &mut self.ready
                && let Some(chunk) = ready.next().await?
            {
                return Ok(Some(chunk));
            }
            self.ready = None;
            let Some(mut input) = self.input.take() else { return Ok(None) };
            let (mut state, phase) = (State::new(self.aggregate, &self.env)?, self.aggregate.phase);
            while let Some((chunk, values)) = input.next().await? {
                let values = Chunk { columns: values, rows: chunk.rows }.with(chunk.select(&self.states).columns);
                for slice in values.slices(SLICE_BYTES_MAX) {
                    self.env.pause().await;
                    state.update(&slice, self.aggregate)?;
                }
                if phase == Phase::Partial && state.groups.len() >= PARTIAL_GROUPS_MAX {
                    self.input = Some(input);
                    break;
                }
            }
            self.ready = Some(state.finish(self.aggregate)?);
        }
    }
}

impl State {
    fn new(aggregate: &Aggregate, env: &Env) -> Result<Self> {
        let mut next = aggregate.keys.len();
        let start = |(column, call): &(Column, AggregateCall)| {
            let values = next..next + call.arguments.len() + call.order.len();
            let distinct = values.end..values.end + call.distinct.len();
            next = distinct.end;
            let accumulator = match call.function.is_holistic() {
                true => Box::new(Collected::new(
                    call.function,
                    call.arguments.len(),
                    Order::of(&call.order),
                    column.ty,
                    env,
                )),
                false => accumulator(call.function, call.arguments.first().map(Expr::ty), env.budget())?,
            };
            let pair = [SqlType::Int].into_iter().chain(call.distinct.iter().map(Expr::ty));
            let seen = (!distinct.is_empty()).then(|| Groups::new(pair, env.budget())).transpose()?;
            Ok(Running { accumulator, values, distinct, seen })
        };
        let calls = aggregate.calls.iter().map(start).collect::<Result<_>>()?;
        Ok(Self {
            groups: Groups::new(aggregate.keys.iter().map(|(_, key)| key.ty()), env.budget())?,
            calls,
            held: env.budget().nothing(),
        })
    }

    fn update(&mut self, values: &Chunk, aggregate: &Aggregate) -> Result<()> {
        self.groups.assign(&values.columns[..aggregate.keys.len()], values.rows)?;
        let (groups, count) = (self.groups.assigned(), self.groups.len());
        self.held.set(self.calls.iter().map(|call| call.accumulator.bytes(count)).sum())?;
        for call in &mut self.calls {
            let arguments = &all_plain(&values.columns[call.values.clone()])?[..];
            match &mut call.seen {
                _ if aggregate.phase == Phase::Final => call.accumulator.merge(&arguments[0], groups, count)?,
                None => call.accumulator.update(arguments, groups, count)?,
                Some(seen) => {
                    let numbers = Arc::new(Int64Array::from_iter_values(groups.iter().map(|group| *group as i64)));
                    let pairs = Chunk { columns: vec![numbers], rows: values.rows }
                        .with(values.columns[call.distinct.clone()].to_vec());
                    let new = seen.first_seen(pairs)?;
                    let groups: Vec<usize> = new.values().set_indices().map(|row| groups[row]).collect();
                    let arguments = Chunk { columns: arguments.to_vec(), rows: values.rows }.filter(&new)?;
                    call.accumulator.update(&arguments.columns, &groups, count)?;
                }
            }
        }
        Ok(())
    }

    fn finish<'a>(mut self, aggregate: &Aggregate) -> Result<Rows<'a>> {
        let is_partial = aggregate.phase == Phase::Partial;
        let rows = self.groups.len().max(usize::from(aggregate.keys.is_empty() && !is_partial));
        if rows == 0 {
            return Ok(Ready::of(Chunk::default(), self.held));
        }
        let mut chunk = Chunk { columns: self.groups.finish()?, rows };
        for Running { accumulator, .. } in self.calls {
            chunk.columns.push(if is_partial { accumulator.states(rows)? } else { accumulator.finish(rows)? });
            self.held.set(chunk.bytes())?;
        }
        self.held.set(chunk.bytes())?;
        Ok(Ready::of(chunk, self.held))
    }
}
