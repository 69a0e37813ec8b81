//! The general way to run a subquery: once for each distinct value of the outer columns that it uses.
//!
//! Each value gets a number. The subquery's rows for it and the outer rows that have it are then joined on that number.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::{ArrayRef, Int64Array};
use async_trait::async_trait;
use wasmgrid_expr::{ColumnId, Expr, SqlType, call};
use wasmgrid_model::Result;

use super::{Shape, Table};
use crate::exec::chunk::Gathering;
use crate::exec::rows::Ready;
use crate::exec::{CHUNK_ROWS, Chunk, Env, Operator, Rows, positions};
use crate::plan::{Column, Join, JoinKind, Method, Plan, ids};

/// The number of a row's outer value, on each side.
const NUMBERS: [Column; 2] =
    [Column { id: ColumnId(u32::MAX), ty: SqlType::Int }, Column { id: ColumnId(u32::MAX - 1), ty: SqlType::Int }];
/// Once the subquery has given this many rows, they are joined before it is run again.
const RESULT_ROWS_MAX: usize = 8 * CHUNK_ROWS;
/// The outer rows that are taken at once, as their values are copied.
const OUTER_BYTES_MAX: usize = 4 << 20;

struct Applying<'a> {
    plan: &'a Plan,
    /// The join of the numbered rows.
    join: Join,
    input: Rows<'a>,
    /// The outer columns, each with its position in the input.
    outer: Vec<(Column, usize)>,
    /// Whether the subquery is run for every row, as it is random.
    every_row: bool,
    /// Whether it only matters if the subquery has a row.
    first_only: bool,
    /// Outer rows, the next of them last.
    waiting: Vec<Chunk>,
    joined: Option<Rows<'a>>,
    env: Env,
}

pub async fn open<'a>(plan: &'a Plan, join: &Join, outer: &[Column], env: &Env) -> Result<Rows<'a>> {
    let same_number = call("=", NUMBERS.map(Column::expr).into())?;
    let condition = [vec![same_number], join.condition.clone()].concat();
    Ok(Box::new(Applying {
        plan,
        first_only: join.condition.is_empty()
            && matches!(join.kind, JoinKind::Semi | JoinKind::Anti | JoinKind::Mark(_, None)),
        join: Join { kind: join.kind.clone(), condition, method: Method::BuildRight },
        outer: outer.iter().copied().zip(positions(&plan.inputs[0].columns, ids(outer))?).collect(),
        input: crate::exec::open(&plan.inputs[0], env).await?,
        every_row: plan.inputs[1].is_volatile(),
        waiting: Vec::new(),
        joined: None,
        env: env.clone(),
    }))
}

#[async_trait]
impl Operator for Applying<'_> {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        loop {
            if let Some(joined) = &mut self.joined
                && let Some(chunk) = joined.next().await?
            {
                return Ok(Some(chunk));
            }
            self.joined = None;
            if self.waiting.is_empty() {
                self.waiting
                    .extend(self.input.next().await?.into_iter().flat_map(|chunk| chunk.slices(OUTER_BYTES_MAX)));
                self.waiting.reverse();
            }
            let Some(chunk) = self.waiting.pop() else { return Ok(None) };
            self.joined = Some(self.run(chunk).await?);
        }
    }
}

impl<'a> Applying<'a> {
    /// Joins the first rows of a chunk, and leaves the others waiting.
    async fn run(&mut self, chunk: Chunk) -> Result<Rows<'a>> {
        let (env, subquery) = (self.env.clone(), &self.plan.inputs[1]);
        let (mut known, mut numbers, mut results) =
            (HashMap::<Vec<Expr>, i64>::new(), Vec::new(), Gathering::new(env.budget()));
        while numbers.len() < chunk.rows && results.rows < RESULT_ROWS_MAX {
            let row = numbers.len();
            let values: Vec<Expr> =
                self.outer.iter().map(|(column, at)| Expr::from_cell(&chunk.columns[*at], row, column.ty)).collect();
            if let Some(number) = known.get(&values).filter(|_| !self.every_row) {
                numbers.push(*number);
                continue;
            }
            let mut inner = env.clone();
            inner.outer.extend(self.outer.iter().map(|(column, _)| column.id).zip(values.iter().cloned()));
            inner.pause().await;
            let mut rows = crate::exec::open(subquery, &inner).await?;
            while let Some(found) = rows.next().await? {
                let found = if self.first_only { found.slice(0, 1) } else { found };
                let number = Arc::new(Int64Array::from_value(row as i64, found.rows)) as ArrayRef;
                results.push(found.with([number]))?;
                if self.first_only {
                    break;
                }
            }
            known.insert(values, row as i64);
            numbers.push(row as i64);
        }
        let done = numbers.len();
        self.waiting.extend((done < chunk.rows).then(|| chunk.slice(done, chunk.rows - done)));
        let [streamed, held] = [0, 1].map(|side| [&self.plan.inputs[side].columns[..], &[NUMBERS[side]]].concat());
        let shape = Shape::new(&self.join, &held);
        let results = Arc::new(results.finish(held.iter().map(|column| column.ty), env.budget())?);
        let table = Arc::new(Table::new(results, &held, &shape.keys, false, &env).await?);
        let rows = Ready::of(
            chunk.slice(0, done).with([Arc::new(Int64Array::from(numbers)) as ArrayRef]),
            env.budget().nothing(),
        );
        shape.start(rows, &streamed, table, &held, &self.plan.columns, &env)
    }
}
