//! The side of a join that is held, and the matching of rows against it.

use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, UInt32Array};
use arrow_buffer::NullBuffer;
use wasmgrid_expr::Expr;
use wasmgrid_model::Result;

use super::index::{Index, NONE, findable};
use crate::budget::Held;
use crate::exec::chunk::Kept;
use crate::exec::coded::suits;
use crate::exec::evaluate::{Evaluator, all_of};
use crate::exec::{CHUNK_ROWS, Chunk, Env};
use crate::plan::{Column, ExprExt, JoinKey};

pub struct Table {
    pub rows: Arc<Kept>,
    /// By all the keys.
    pub index: Index,
    /// For an `ANY` whose test has keys, by the other keys alone: all rows, and those that have a null among the test's.
    pub loose: Option<[Index; 2]>,
    /// For each column, whether its cells can be the values of a coded one.
    pub few_values: Vec<bool>,
    pub widest_row: usize,
    _held: Held,
}

/// A join's keys, as each side computes them. Those of an `ANY`'s test come last.
#[derive(Default)]
pub struct Keys {
    pub streamed: Vec<Expr>,
    pub held: Vec<Expr>,
    pub nulls_match: Vec<bool>,
    pub of_test: usize,
}

impl Keys {
    pub fn push(&mut self, key: JoinKey) {
        self.streamed.push(key.left);
        self.held.push(key.right);
        self.nulls_match.push(key.nulls_match);
    }

    /// How many are not the test's.
    pub fn of_condition(&self) -> usize {
        self.held.len() - self.of_test
    }
}

impl Table {
    /// With `in_order`, the rows that stream past it are expected to come mostly in the order of their key.
    pub async fn new(rows: Arc<Kept>, columns: &[Column], keys: &Keys, in_order: bool, env: &Env) -> Result<Self> {
        let (count, mut held) = (rows.chunk.rows, env.budget().nothing());
        let mut evaluator = Evaluator::new(&keys.held, columns, env)?;
        let values = match count {
            0 => keys.held.iter().map(|key| arrow_array::new_empty_array(&key.ty().arrow())).collect(),
            _ => evaluator.values(&rows.chunk).await?,
        };
        let index = match in_order.then(|| Index::ascending(&values, &mut held)).transpose()?.flatten() {
            Some(index) => index,
            None => Index::new(&values, keys.nulls_match.clone(), count, None, &mut held)?,
        };
        let (plain, mut loose) = (keys.of_condition(), None);
        if keys.of_test > 0 {
            let complete = findable(&values[plain..], &keys.nulls_match[plain..]);
            let with_null = complete.map_or(NullBuffer::new_null(count), |complete| NullBuffer::new(!complete.inner()));
            let mut index =
                |included| Index::new(&values[..plain], keys.nulls_match[..plain].to_vec(), count, included, &mut held);
            loose = Some([index(None)?, index(Some(with_null))?]);
        }
        let few_values = rows.chunk.columns.iter().map(suits).collect();
        Ok(Self { widest_row: rows.chunk.widest_row(), few_values, rows, index, loose, _held: held })
    }
}

/// Pairs of a streamed row and a held one.
#[derive(Default)]
pub struct Pairs {
    pub streamed: Vec<u32>,
    pub held: Vec<u32>,
}

/// A condition on pairs.
pub struct Test {
    /// None if every pair passes.
    evaluator: Option<Evaluator>,
    /// The columns of each side that it uses.
    streamed: Vec<usize>,
    held: Vec<usize>,
}

impl Test {
    pub fn new(conditions: Vec<Expr>, streamed: &[Column], held: &[Column], env: &Env) -> Result<Self> {
        let (needed, condition) = (!conditions.is_empty(), all_of(&conditions));
        let used = condition.columns();
        let of = |side: &[Column]| -> (Vec<usize>, Vec<Column>) {
            side.iter().copied().enumerate().filter(|(_, column)| used.contains(&column.id)).unzip()
        };
        let ((streamed, first), (held, second)) = (of(streamed), of(held));
        let evaluator = needed.then(|| Evaluator::new([&condition], &[first, second].concat(), env)).transpose()?;
        Ok(Self { evaluator, streamed, held })
    }

    pub fn passes_all(&self) -> bool {
        self.evaluator.is_none()
    }

    /// The pairs that pass.
    pub async fn filter(&mut self, pairs: Pairs, chunk: &Chunk, table: &Table, env: &Env) -> Result<Pairs> {
        let Some(evaluator) = self.evaluator.as_mut().filter(|_| !pairs.held.is_empty()) else { return Ok(pairs) };
        let (streamed, held) = (UInt32Array::from(pairs.streamed), UInt32Array::from(pairs.held));
        let other = table.rows.chunk.select(&self.held).take(&held, env.budget())?;
        let passed =
            evaluator.passed(&chunk.select(&self.streamed).take(&streamed, env.budget())?.with(other.columns)).await?;
        let kept = |rows: &UInt32Array| passed.values().set_indices().map(|at| rows.value(at)).collect();
        Ok(Pairs { streamed: kept(&streamed), held: kept(&held) })
    }

    /// Whether each row has a pair that passes, among the chain that starts at its candidate. A row stops at its first.
    pub async fn any(
        &mut self,
        mut candidates: Vec<u32>,
        index: &Index,
        chunk: &Chunk,
        table: &Table,
        env: &Env,
    ) -> Result<Vec<bool>> {
        if self.passes_all() {
            return Ok(candidates.iter().map(|row| *row != NONE).collect());
        }
        let (mut found, mut open, mut quota) = (vec![false; chunk.rows], (0..chunk.rows).collect::<Vec<_>>(), 1);
        loop {
            open.retain(|&row| !found[row] && candidates[row] != NONE);
            if open.is_empty() {
                return Ok(found);
            }
            let mut pairs = Pairs::default();
            quota = (quota * 2).min(CHUNK_ROWS.div_ceil(open.len()));
            for &row in &open {
                for _ in 0..quota {
                    if candidates[row] == NONE {
                        break;
                    }
                    pairs.streamed.push(row as u32);
                    pairs.held.push(candidates[row]);
                    candidates[row] = index.after(candidates[row]);
                }
            }
            self.filter(pairs, chunk, table, env).await?.streamed.iter().for_each(|&row| found[row as usize] = true);
        }
    }

    /// For each row, true if it is `certain`, or else null if this test passes for some pair that `ANY` could not decide.
    pub async fn undecided(
        &mut self,
        certain: Vec<bool>,
        (chunk, values): (&Chunk, &[ArrayRef]),
        keys: &Keys,
        table: &Table,
        env: &Env,
    ) -> Result<BooleanArray> {
        let plain = keys.of_condition();
        let complete = findable(&values[plain..], &keys.nulls_match[plain..]);
        let is_complete = |row| complete.as_ref().is_none_or(|complete| complete.is_valid(row));
        // An equality is null only if one of its sides is.
        let passes = match &table.loose {
            Some([all, with_null]) => vec![(all, false), (with_null, true)],
            None => vec![(&table.index, true)],
        };
        let mut known = vec![true; chunk.rows];
        for (index, for_complete) in passes {
            let mut candidates = index.find(&values[..plain], chunk.rows)?;
            (0..chunk.rows)
                .filter(|&row| certain[row] || is_complete(row) != for_complete)
                .for_each(|row| candidates[row] = NONE);
            let found = self.any(candidates, index, chunk, table, env).await?;
            known.iter_mut().zip(found).for_each(|(known, found)| *known &= !found);
        }
        Ok(BooleanArray::new(certain.into(), Some(known.into())))
    }
}
