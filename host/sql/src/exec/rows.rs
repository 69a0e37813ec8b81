//! The operators that look at one row at a time.

use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_array::cast::AsArray;
use async_trait::async_trait;
use futures::FutureExt;
use futures::future::BoxFuture;
use wasmgrid_expr::{ColumnId, Expr, array_of};
use wasmgrid_model::Result;

use super::chunk::{Gathering, Kept, concat};
use super::evaluate::{Evaluated, all_of, constants, count};
use super::sort::Order;
use super::{CHUNK_ROWS, Chunk, Env, Operator, Rows, open_as, open_coded, positions};
use crate::budget::Held;
use crate::plan::{Column, Limit, Plan, Renaming, SortKey, ids};

/// Rows that are already there.
pub struct Ready {
    rows: Arc<Kept>,
    given: usize,
}

impl Ready {
    pub fn of<'a>(chunk: Chunk, held: Held) -> Rows<'a> {
        Self::shared(Arc::new(Kept { chunk, held }))
    }

    pub fn shared<'a>(rows: Arc<Kept>) -> Rows<'a> {
        Box::new(Self { rows, given: 0 })
    }
}

#[async_trait]
impl Operator for Ready {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        let (start, rows) = (self.given, CHUNK_ROWS.min(self.rows.chunk.rows - self.given));
        self.given += rows;
        Ok((rows > 0).then(|| self.rows.chunk.slice(start, rows)))
    }
}

/// Some of an input's columns.
pub struct Selected<'a>(Rows<'a>, Vec<usize>);

impl<'a> Selected<'a> {
    pub fn of(rows: Rows<'a>, given: &[Column], wanted: &[ColumnId]) -> Result<Rows<'a>> {
        if given.iter().map(|column| &column.id).eq(wanted) {
            return Ok(rows);
        }
        Ok(Box::new(Self(rows, positions(given, wanted.iter().copied())?)))
    }
}

#[async_trait]
impl Operator for Selected<'_> {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        Ok(self.0.next().await?.map(|chunk| chunk.select(&self.1)))
    }
}

pub async fn values<'a>(columns: &[Column], rows: &[Vec<Expr>], env: &Env) -> Result<Rows<'a>> {
    const ROWS_AT_ONCE: usize = 256;
    let mut all = Gathering::new(env.budget());
    for rows in rows.chunks(ROWS_AT_ONCE) {
        let mut chunk = Chunk { columns: Vec::new(), rows: rows.len() };
        for (at, column) in columns.iter().enumerate() {
            let cells = rows.iter().map(|row| env.resolve(&row[at])).collect::<Result<Vec<_>>>()?;
            let literals = cells.iter().map(|cell| if let Expr::Constant(it, _) = cell { Some(it) } else { None });
            chunk.columns.push(match literals.collect::<Option<Vec<_>>>() {
                Some(literals) => array_of(&literals, column.ty),
                None => concat(&constants(&cells, env).await?)?,
            });
        }
        env.pause().await;
        all.push(chunk)?;
    }
    Ok(Ready::shared(Arc::new(all.finish(columns.iter().map(|column| column.ty), env.budget())?)))
}

struct Filter<'a>(Evaluated<'a>, Vec<usize>);

pub async fn filter<'a>(plan: &'a Plan, conditions: &[Expr], env: &Env) -> Result<Rows<'a>> {
    filtered(open_coded(&plan.inputs[0], env).await?, &plan.inputs[0].columns, conditions, &plan.columns, env)
}

/// The `wanted` columns of the rows that pass.
pub fn filtered<'a>(
    rows: Rows<'a>,
    given: &[Column],
    conditions: &[Expr],
    wanted: &[Column],
    env: &Env,
) -> Result<Rows<'a>> {
    if conditions.is_empty() {
        return Selected::of(rows, given, &ids(wanted));
    }
    Ok(Box::new(Filter(Evaluated::new(rows, given, [&all_of(conditions)], env)?, positions(given, ids(wanted))?)))
}

#[async_trait]
impl Operator for Filter<'_> {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        while let Some((chunk, passed)) = self.0.next().await? {
            let kept = chunk.select(&self.1).filter(passed[0].as_boolean())?;
            if kept.rows > 0 {
                return Ok(Some(kept));
            }
        }
        Ok(None)
    }
}

pub async fn compute<'a>(input: &'a Plan, columns: &[(Column, Expr)], env: &Env) -> Result<Rows<'a>> {
    Ok(Box::new(Evaluated::open_coded(input, columns.iter().map(|(_, value)| value).collect(), env).await?))
}

/// As an operator, it gives the values as further columns.
#[async_trait]
impl Operator for Evaluated<'_> {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        Ok(Evaluated::next(self).await?.map(|(chunk, values)| chunk.with(values)))
    }
}

struct Limited<'a> {
    input: Option<Evaluated<'a>>,
    skip: usize,
    left: usize,
    /// If ties are wanted: their order, and the keys of the last row that was counted.
    ties: Option<(Order, Vec<ArrayRef>)>,
}

/// The rows that a limit skips, and those that it then takes.
pub async fn bounds(limit: &Limit, env: &Env) -> Result<(usize, usize)> {
    let skip = count(&limit.offset, "OFFSET", env).await?.unwrap_or(0);
    Ok((skip, count(&limit.count, "LIMIT", env).await?.unwrap_or(usize::MAX)))
}

pub async fn limit<'a>(input: &'a Plan, limit: &Limit, ties: &[SortKey], env: &Env) -> Result<Rows<'a>> {
    limited(input, bounds(limit, env).await?, ties, env).await
}

pub async fn limited<'a>(
    input: &'a Plan,
    (skip, left): (usize, usize),
    ties: &[SortKey],
    env: &Env,
) -> Result<Rows<'a>> {
    let keys = ties.iter().map(|key| &key.value).collect();
    let input = if left > 0 { Some(Evaluated::open(input, keys, env).await?) } else { None };
    Ok(Box::new(Limited { input, skip, left, ties: (!ties.is_empty()).then(|| (Order::of(ties), Vec::new())) }))
}

#[async_trait]
impl Operator for Limited<'_> {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        while let Some(input) = &mut self.input
            && let Some((chunk, keys)) = input.next().await?
        {
            let start = self.skip.min(chunk.rows);
            let mut end = start + self.left.min(chunk.rows - start);
            (self.skip, self.left) = (self.skip - start, self.left - (end - start));
            if let (0, Some((order, last))) = (self.left, &mut self.ties) {
                if end > start {
                    *last = keys.iter().map(|key| key.slice(end - 1, 1)).collect();
                }
                let compare = order.comparator(&keys, last)?;
                end += (end..chunk.rows).take_while(|&row| compare(row, 0).is_eq()).count();
            }
            if self.left == 0 && (self.ties.is_none() || end < chunk.rows) {
                self.input = None;
            }
            if end > start {
                return Ok(Some(chunk.slice(start, end - start)));
            }
        }
        Ok(None)
    }
}

/// The rows of several operators, each of which is started once the one before has ended.
struct InTurn<'a, F> {
    waiting: std::ops::Range<usize>,
    start: F,
    current: Option<Rows<'a>>,
}

pub fn union<'a>(inputs: &'a [Plan], renaming: &'a Renaming, env: &Env) -> Rows<'a> {
    let env = env.clone();
    let start = move |at: usize| {
        let env = env.clone();
        async move { open_as(&inputs[at], &renaming.sources[at], &env).await }.boxed()
    };
    Box::new(InTurn { waiting: 0..inputs.len(), start, current: None })
}

pub fn each_partition<'a>(input: &'a Plan, count: usize, env: &Env) -> Rows<'a> {
    let env = env.clone();
    let start = move |at: usize| {
        let mut env = env.clone();
        env.partition = Some(at);
        async move { open_coded(input, &env).await }.boxed()
    };
    Box::new(InTurn { waiting: 0..count, start, current: None })
}

#[async_trait]
impl<'a, F: Fn(usize) -> BoxFuture<'a, Result<Rows<'a>>> + Send> Operator for InTurn<'a, F> {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        loop {
            if let Some(rows) = &mut self.current
                && let Some(chunk) = rows.next().await?
            {
                return Ok(Some(chunk));
            }
            self.current = None;
            let Some(next) = self.waiting.next() else { return Ok(None) };
            let started = (self.start)(next);
            self.current = Some(started.await?);
        }
    }
}
